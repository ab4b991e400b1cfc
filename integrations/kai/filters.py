"""The nodes that KAI keeps a pod from, beyond Kubernetes' own rules."""

from collections.abc import Iterator

from moorage.core.api import (
    GPU,
    ArrayFilter,
    Depends,
    Filter,
    Mask,
    NodeInfo,
    Nodes,
    NodeTerm,
    Pod,
    Refusal,
    Requirement,
    View,
    cost_of,
)
from moorage.integrations.kai.keys import NODE_POOL, SCHEDULER
from moorage.integrations.shared.amounts import MIG_PREFIX

_MIG_ENABLED, _STRATEGY = "node-role.kubernetes.io/mig-enabled", "nvidia.com/mig.strategy"
_OTHER_POOL = Refusal("node(s) were in another node pool")


def _names_a_pool(pod: Pod) -> bool:
    return pod.scheduler == SCHEDULER and pod.labels.get(NODE_POOL, "") not in ("", "default")


def _check_pool(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    yield _OTHER_POOL, ~nodes.matching([NodeTerm((Requirement(NODE_POOL, "In", (pod.labels[NODE_POOL],)),))])


def _wants_a_gpu(pod: Pod) -> bool:
    return pod.scheduler == SCHEDULER and GPU in cost_of(pod)


def _check_strategy(pod: Pod, node: NodeInfo, view: View) -> Refusal | None:
    """A MIG node serves one sort of request."""
    labels, asks_for_profile = node.node.labels, any(name.startswith(MIG_PREFIX) for name in pod.requests)
    has_profiles = any(name.startswith(MIG_PREFIX) for name in node.node.allocatable)
    if labels.get(_MIG_ENABLED, str(has_profiles)).lower() != "true":
        return None
    strategy = labels.get(_STRATEGY)
    if (strategy == "mixed" and not asks_for_profile) or (strategy == "single" and GPU not in pod.requests):
        return Refusal(f"node(s) had the MIG strategy {strategy}, which does not serve this request")
    return None


FILTERS = (
    ArrayFilter(_check_pool, when=_names_a_pool, reads=("labels",), depends=Depends.NODE),
    Filter(_check_strategy, when=_wants_a_gpu, reads=("requests", "share"), depends=Depends.NODE),
)
