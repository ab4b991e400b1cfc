"""YuniKorn's labels and annotations, and the names that its queues have in our model."""

SCHEDULER = "yunikorn"
PREFIX = "yunikorn.apache.org/"

APP_ID, LEGACY_APP_ID = f"{PREFIX}app-id", "applicationId"
QUEUE, LEGACY_QUEUE = f"{PREFIX}queue", "queue"
TASK_GROUPS, TASK_GROUP = f"{PREFIX}task-groups", f"{PREFIX}task-group-name"
PARAMETERS = f"{PREFIX}schedulingPolicyParameters"
USER_INFO = f"{PREFIX}user.info"
RAY_GANG = "ray.io/gang-scheduling-enabled"

# The labels that send a job to this scheduler, and the webhook tier at which they count.
ROUTING_LABELS, ROUTING_TIER = (QUEUE, APP_ID), 8

ROOT = "root"


def ours(path: str) -> str:
    """Return a queue's name in our tree. No Kubernetes name has a slash, so it collides with no other queue's."""
    return f"yunikorn/{path}"


def theirs(queue: str) -> str:
    """Undo `ours`."""
    return queue.removeprefix("yunikorn/")
