"""The reasons that the core gives for a wait. Prechecks add their own."""

# Autoscalers add nodes for this reason alone, so nothing but a lack of nodes may carry it.
UNSCHEDULABLE = "Unschedulable"
WAITING_FOR_GANG = "WaitingForGang"
INVALID_WORKLOAD = "InvalidWorkload"
SCHEDULER_ERROR = "SchedulerError"
