"""Takes back what plugins have put on nodes: annotations, and pods of their own.

The plugins are shown a cluster in which nothing is held or decided, and say themselves what is then not needed.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from moorage.core.events import AnyObject, Observed, Started
from moorage.core.fold.events import advance
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.view import Projector
from moorage.core.model.gpus import RESERVATIONS, RESERVED_SLOT
from moorage.core.model.objects import NODE, POD
from moorage.core.paths import get_path, set_path
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.release.steps import Left, Step, title
from moorage.core.state.cluster import ClusterState
from moorage.core.state.site import ClusterSite


def for_nodes(seen: ClusterState, policy: Policy) -> Iterator[Step | Left]:
    state, _ = advance(ClusterState(), Started(policy.record), 0.0, policy)
    pods = (pod for pod in seen.pods.values() if pod.allotted or pod.namespace == RESERVATIONS)
    objects: list[AnyObject] = [*seen.nodes.values(), *pods]
    for each in objects:
        state, _ = advance(state, Observed(each), 0.0, policy)
    yield from sorted(_annotations(state, policy), key=lambda step: step.target.name)
    yield from _own_pods(state, policy)


def _annotations(state: ClusterState, policy: Policy) -> Iterator[Step]:
    view = Planner(policy).view(state)
    projectors = (each for _, each in policy.projectors if isinstance(each, Projector))
    for patch in (patch for projector in projectors for patch in projector.project(view) if patch.kind == NODE):
        node, asked = state.nodes[patch.name], get_path(patch.body, ("metadata", "annotations")) or {}
        if ours := {key: value for key, value in node.annotations.items() if key in asked and asked[key] is None}:
            yield Step(NODE, node, f"remove {', '.join(sorted(ours))}", partial(_remove, annotations=ours))


def _remove(node: dict[str, Any], annotations: Mapping[str, str]) -> Changed | None:
    """One that somebody has given another value since is theirs."""
    paths = {("metadata", "annotations", key): value for key, value in annotations.items()}
    unchanged = [path for path, value in paths.items() if get_path(node, path) == value]
    for path in unchanged:
        set_path(node, path, None)
    return Changed.OBJECT if unchanged else None


def _own_pods(state: ClusterState, policy: Policy) -> Iterator[Step | Left]:
    site = ClusterSite(state, policy.node_selector)
    unused = {pod.key for _, preparer in policy.preparers if preparer.sweep for pod in preparer.sweep(site)}
    for key, pod in sorted(state.pods.items()):
        if key in unused:
            yield Step(POD, pod, "delete")
        elif pod.namespace == RESERVATIONS and RESERVED_SLOT in pod.labels and not pod.terminating:
            yield Left(title(POD.name, pod), "its GPU is in use; release again once the pods that share it have ended")
