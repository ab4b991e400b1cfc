"""The reasons that the core gives for a wait. Prechecks and voters add their own."""

# Autoscalers add nodes for this reason alone, so nothing but a lack of nodes may carry it.
UNSCHEDULABLE = "Unschedulable"
WAITING_FOR_GANG = "WaitingForGang"
INVALID_WORKLOAD = "InvalidWorkload"
INVALID_QUEUE = "InvalidQueue"
OVER_LIMIT = "OverLimit"
WAITING_IN_LINE = "WaitingInLine"
PREEMPTING = "Preempting"
POOL_AT_MAXIMUM = "PoolAtMaximum"
REQUEUED = "Requeued"
SCHEDULER_ERROR = "SchedulerError"
