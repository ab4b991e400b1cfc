"""Kueue's labels and annotations, and the names that its objects have in our model."""

from typing import Any

from moorage.core.api import Object

GROUP = "kueue.x-k8s.io"

QUEUE_NAME = f"{GROUP}/queue-name"
PRIORITY_CLASS = f"{GROUP}/priority-class"
MAX_EXEC_TIME = f"{GROUP}/max-exec-time-seconds"
MIN_PARALLELISM = f"{GROUP}/job-min-parallelism"
GATE = f"{GROUP}/admission"
TOPOLOGY_GATE = f"{GROUP}/topology"
# An annotation of a job and of its Workload, and a scheduling gate.
ELASTIC = f"{GROUP}/elastic-job"
MANAGED = f"{GROUP}/managed"
POD_GROUP = f"{GROUP}/pod-group-name"
PREBUILT = f"{GROUP}/prebuilt-workload-name"
ROLE_HASH = f"{GROUP}/role-hash"
# The label and the annotation that Kueue's job framework puts on the pods that it starts.
POD_SET, WORKLOAD_NAME = f"{GROUP}/podset", f"{GROUP}/workload"
JOB_UID = f"{GROUP}/job-uid"
PARENT = f"{GROUP}/pod-suspending-parent"
MULTI_KUEUE = f"{GROUP}/multikueue"
WRAPPER = "workload.codeflare.dev/appwrapper"

# Moorage's own. Unlike MANAGED, which Kueue leaves in templates, the second is only on pods whose gate we lifted.
NATIVE_QUEUE = "moorage.dev/queue"
ADMITTED = "moorage.dev/admitted"
# On a Workload that we wrote: a hash of what its spec was made from, since the pod templates are not watched.
DIGEST = "moorage.dev/digest"

# No name of a Kubernetes object has a slash, so these collide with nobody's.
_PREFIX = "kueue/"


def is_elastic(marked: Object[Any]) -> bool:
    return marked.annotations.get(ELASTIC) == "true"


def ours(name: str) -> str:
    """Return our name of a ClusterQueue or a ResourceFlavor."""
    return _PREFIX + name


def theirs(name: str) -> str:
    """Undo `ours`."""
    return name.removeprefix(_PREFIX)


def cohort_name(name: str) -> str:
    return f"{_PREFIX}cohort/{name}" if name else ""
