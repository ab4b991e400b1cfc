"""Makes a Job a multi-node PyTorch job with no operator: a gang of indexed pods that find the first by its name.

torchrun reads the PET_* variables as its options. A program that is started without it reads the others, as env://.
"""

from moorage.core.errors import MoorageError
from moorage.core.model.quantity import parse_amount
from moorage.integrations.kjob.profiles import Manifest
from moorage.integrations.slurm.sizing import is_gpu

_MOST_NODES = 2048
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def distribute(job: Manifest, nodes: int) -> list[Manifest]:
    """Change the Job, and return its children."""
    if not 1 <= nodes <= _MOST_NODES:
        raise MoorageError(f"--nodes must be from 1 to {_MOST_NODES:,}")
    name, spec, pod = job["metadata"]["name"], job["spec"], job["spec"]["template"]["spec"]
    container = pod["containers"][0]
    if nodes > 1 and "--standalone" in (words := container.get("command", ())) and "torchrun" in words:
        raise MoorageError("torchrun --standalone is for one node; leave it out, since the job sets torchrun's options")
    job["metadata"]["labels"]["moorage.dev/gang"] = name
    # One failure ends all the nodes' programs, so each node has the retries. Two pods must never have one rank.
    retries = spec.get("backoffLimitPerIndex", spec.get("backoffLimit", 0))
    for field in ("backoffLimit", "successPolicy"):
        spec.pop(field, None)
    spec |= {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    spec |= {"backoffLimitPerIndex": retries, "maxFailedIndexes": 0, "podReplacementPolicy": "Failed"}
    evicted = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    spec.setdefault("podFailurePolicy", {"rules": [evicted]})
    pod["restartPolicy"] = "Never"
    _add_variables(container, nodes, f"{name}-0.{name}" if nodes > 1 else "localhost")
    if nodes == 1:
        return []
    pod["subdomain"] = name
    headless = {"clusterIP": "None", "selector": {"batch.kubernetes.io/job-name": name}}
    service = {**headless, "publishNotReadyAddresses": True}
    return [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service}]


def _add_variables(container: Manifest, nodes: int, first: str) -> None:
    limits = container.get("resources", {}).get("limits", {})
    gpus = sum(parse_amount(name, amount) for name, amount in limits.items() if is_gpu(name))
    values = {
        "MASTER_ADDR": first,
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(nodes),
        # With several GPUs it is left to a launcher, so that a program which needs one does not run on just the first.
        **({"LOCAL_RANK": "0"} if gpus < 2 else {}),
        "PET_MASTER_ADDR": "$(MASTER_ADDR)",
        "PET_MASTER_PORT": "$(MASTER_PORT)",
        "PET_NNODES": str(nodes),
        "PET_NPROC_PER_NODE": str(gpus or 1),
    }
    added: list[Manifest] = [{"name": name, "value": value} for name, value in values.items()]
    ranks = ("RANK", "NODE_RANK", "PET_NODE_RANK")
    added += [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": _INDEX}}} for name in ranks]
    own = container.get("env", [])
    container["env"] = own + [each for each in added if all(each["name"] != other["name"] for other in own)]
