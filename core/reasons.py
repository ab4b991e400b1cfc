"""The reasons that the core gives for a wait. Prechecks and voters add their own."""

# Autoscalers add nodes for this reason alone, so nothing but a lack of nodes may carry it.
UNSCHEDULABLE = "Unschedulable"
WAITING_FOR_GANG = "WaitingForGang"
WAITING_FOR_OWNER = "WaitingForOwner"
INVALID_WORKLOAD = "InvalidWorkload"
INVALID_QUEUE = "InvalidQueue"
OVER_LIMIT = "OverLimit"
OVER_SHARE = "OverShare"
OVER_USER_LIMIT = "OverUserLimit"
OVER_BUDGET = "OverBudget"
OVER_TIME_LIMIT = "OverTimeLimit"
NODES_RESERVED = "NodesReserved"
HELD = "Held"
DEPENDENCY = "Dependency"
DEPENDENCY_NEVER_SATISFIED = "DependencyNeverSatisfied"
BEGIN_TIME = "BeginTime"
WAITING_FOR_DEVICE = "WaitingForDevice"
WAITING_IN_LINE = "WaitingInLine"
WAITING_FOR_PODS_READY = "WaitingForPodsReady"
PREEMPTING = "Preempting"
POOL_AT_MAXIMUM = "PoolAtMaximum"
REQUEUED = "Requeued"
STOPPING = "Stopping"
SUSPENDED = "Suspended"
NOT_ADMITTED = "NotAdmitted"
NO_FLAVOR = "NoFlavor"
SCHEDULER_ERROR = "SchedulerError"

# With these, waiting never starts a stuck workload. A plugin's veto is stuck too, but may pass as others end.
LASTING = frozenset(
    [
        DEPENDENCY_NEVER_SATISFIED,
        HELD,
        INVALID_QUEUE,
        INVALID_WORKLOAD,
        NO_FLAVOR,
        OVER_LIMIT,
        OVER_TIME_LIMIT,
        UNSCHEDULABLE,
    ]
)
