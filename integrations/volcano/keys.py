"""Volcano's labels and annotations, and the names that its queues have in our model."""

SCHEDULER = "volcano"

GROUP_NAME = "scheduling.k8s.io/group-name"
QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"
QUEUE_LABEL = "volcano.sh/queue-name"
MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
QUEUE_GATE = "scheduling.volcano.sh/queue-allocation-gate"
TASK = "volcano.sh/task-spec"
TOPOLOGY_MODE = "volcano.sh/network-topology-mode"
# On pods, and as KubeRay has it on jobs.
HIGHEST_TIER = "volcano.sh/network-topology-highest-tier"
HIGHEST_TIER_ALLOWED = "volcano.sh/network-topology-highest-tier-allowed"

# Only the planner sees this label. Its pod's group has a minMember of 0, so even the last pod is beyond the minimum.
NO_MINIMUM = "volcano.moorage.dev/no-minimum"

# The labels that send a job to this scheduler, and the webhook tier at which they count.
ROUTING_LABELS, ROUTING_TIER = (QUEUE_LABEL,), 6

ROOT, DEFAULT = "root", "default"


def ours(queue: str) -> str:
    """Return a queue's name in our tree. No Kubernetes name has a slash, so it collides with no other queue's."""
    return f"volcano/{queue}"


def theirs(queue: str) -> str:
    return queue.removeprefix("volcano/")
