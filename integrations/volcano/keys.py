"""Volcano's labels and annotations, and the names that its queues have in our model."""

SCHEDULER = "volcano"

GROUP_NAME = "scheduling.k8s.io/group-name"
QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"
QUEUE_LABEL = "volcano.sh/queue-name"
MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
TASK = "volcano.sh/task-spec"
TOPOLOGY_MODE = "volcano.sh/network-topology-mode"
# On pods, and as KubeRay has it on jobs.
HIGHEST_TIER, HIGHEST_TIER_ALLOWED = (
    "volcano.sh/network-topology-highest-tier",
    "volcano.sh/network-topology-highest-tier-allowed",
)

# The labels by which a job asks for it, and where those stand among the other systems'.
ASKING, TIER = (QUEUE_LABEL,), 6

ROOT, DEFAULT = "root", "default"


def ours(queue: str) -> str:
    """No name of a Kubernetes object has a slash, so these collide with nobody's."""
    return f"volcano/{queue}"
