"""KAI's labels and annotations, and the names that its queues have in our model."""

NODE_POOL = "kai.scheduler/node-pool"
SCHEDULER = "kai-scheduler"

QUEUE = "kai.scheduler/queue"
GROUP_NAME = "pod-group-name"
SUBGROUP = "kai.scheduler/subgroup-name"
TOPOLOGY = "kai.scheduler/topology"
PRIORITY_CLASS = "priorityClassName"
PREEMPTIBILITY = "kai.scheduler/preemptibility"

# The labels that send a job to this scheduler, and the webhook tier at which they count.
ROUTING_LABELS, ROUTING_TIER = (QUEUE,), 7


def ours(queue: str) -> str:
    """Return a queue's name in our tree. No Kubernetes name has a slash, so it collides with no other queue's."""
    return f"kai/{queue}"


def theirs(queue: str) -> str:
    """Undo `ours`."""
    return queue.removeprefix("kai/")


# KAI has no root, and no object can have this name.
ROOT = ours("*")
