"""Asks Cluster Autoscaler and Karpenter to leave nodes alone while room on them is held."""

from collections.abc import Iterator

from moorage.core.api import NODE, About, Patch, Projector, View, hookimpl

_PROTECTIONS = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
# Lists those that we set, so that somebody else's are never taken off, even after a restart with no log.
_OURS = "moorage.dev/held"


@hookimpl
def moorage_about() -> About:
    return About(rank=340)


@hookimpl
def moorage_projectors() -> list[Projector]:
    return [Projector(_project)]


def _project(view: View) -> Iterator[Patch]:
    held = {place.node for hold in view.holds() for place in hold.places}
    for info, in_pool in zip(view.nodes, view.nodes.in_pool().tolist(), strict=True):
        node, annotations = info.node, dict[str, str | None]()
        if node.name in held and _OURS not in node.annotations:
            missing = [key for key in _PROTECTIONS if key not in node.annotations]
            annotations = {_OURS: ",".join(missing), **dict.fromkeys(missing, "true")}
        elif node.name not in held and _OURS in node.annotations and in_pool:
            annotations = dict.fromkeys([_OURS, *(key for key in _PROTECTIONS if key in node.annotations[_OURS])])
        if annotations:
            yield Patch(kind=NODE, name=node.name, uid=node.uid, body={"metadata": {"annotations": annotations}})
