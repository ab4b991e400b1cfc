"""kjob's kinds, modes and keys."""

from typing import NamedTuple

API_VERSION = "kjobctl.x-k8s.io/v1alpha1"

# A job that was made from an image has the second label alone.
PROFILE = "kjobctl.x-k8s.io/profile"
MODE = "kjobctl.x-k8s.io/mode"
SCRIPT = "kjobctl.x-k8s.io/script"

LOCAL_QUEUE = "kueue.x-k8s.io/queue-name"
PRIORITY_CLASS = "kueue.x-k8s.io/priority-class"
MAX_SECONDS = "kueue.x-k8s.io/max-exec-time-seconds"

QUEUE = "moorage.dev/queue"
TIME_LIMIT = "moorage.dev/time-limit"


class Mode(NamedTuple):
    """A kind of job that kjob can make.

    Attributes:
        api_version, kind: Those of its root object.
    """

    name: str
    api_version: str
    kind: str
    template_kind: str


JOB = Mode("Job", "batch/v1", "Job", "JobTemplate")
# Moorage's own. kjob's profiles cannot name it, so it takes the template of their mode Job.
PYTORCH = Mode("PyTorch", "batch/v1", "Job", "JobTemplate")
INTERACTIVE = Mode("Interactive", "v1", "Pod", "PodTemplate")
RAY_JOB = Mode("RayJob", "ray.io/v1", "RayJob", "RayJobTemplate")
RAY_CLUSTER = Mode("RayCluster", "ray.io/v1", "RayCluster", "RayClusterTemplate")
SLURM = Mode("Slurm", "batch/v1", "Job", "JobTemplate")

# By the name that the command line has for it.
MODES = {mode.name.lower(): mode for mode in (JOB, PYTORCH, INTERACTIVE, RAY_JOB, RAY_CLUSTER, SLURM)}
