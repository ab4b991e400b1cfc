"""The plugin nodegroup: a queue's affinity to groups of nodes, as node affinity that its pods get."""

from moorage.core.api import Lookup, NodeTerm, Requirement
from moorage.integrations.volcano.conf import Conf
from moorage.integrations.volcano.keys import ROOT, theirs
from moorage.integrations.volcano.objects import QUEUE, Affinity

_LABEL = "volcano.sh/nodegroup-name"
# Volcano's scores for a group that is required, preferred, and to be avoided.
_REQUIRED, _PREFERRED, _AVOIDED = 100, 50, -1


def affinity_of(
    queue: str, conf: Conf, lookup: Lookup
) -> tuple[tuple[NodeTerm, ...], tuple[tuple[int, NodeTerm], ...]]:
    """Return the terms of which a node must match one, and those that it should match, each after its weight."""
    if "nodegroup" not in conf.plugins:
        return (), ()
    affinity = _inherited(theirs(queue), conf, lookup)
    liked, disliked = affinity.node_group_affinity, affinity.node_group_anti_affinity
    if not (liked.required or liked.preferred or disliked.required or disliked.preferred):
        return (NodeTerm() if conf.strict_groups else NodeTerm((Requirement(_LABEL, "DoesNotExist"),)),), ()
    scores = dict.fromkeys(liked.required, float(_REQUIRED))
    for at, group in enumerate(preferred := dict.fromkeys(liked.preferred)):
        scores[group] = scores.get(group, 0) + _PREFERRED * (1 - at / len(preferred) if conf.ranks_groups else 1)
    scores = {group: score for group, score in scores.items() if group not in disliked.required}
    scores |= dict.fromkeys(disliked.preferred, _AVOIDED)
    weights = {group: round(100 * score / (_REQUIRED + _PREFERRED)) for group, score in scores.items() if score > 0}
    preferences = tuple((max(weight, 1), _within(group)) for group, weight in weights.items())
    return (_within(*scores) if scores else NodeTerm(),), preferences if len(set(scores.values())) > 1 else ()


def _inherited(name: str, conf: Conf, lookup: Lookup) -> Affinity:
    """Return the queue's affinity or, with a hierarchy, that of the nearest queue above it that has one."""
    seen = set[str]()
    while name not in seen and (found := lookup.get(QUEUE, name)) and found.body:
        if found.body.spec.affinity is not None:
            return found.body.spec.affinity
        seen.add(name)
        if conf.on("nodegroup", "enableHierarchy", default=False):
            name = found.body.spec.parent or ROOT
    return Affinity()


def _within(*groups: str) -> NodeTerm:
    return NodeTerm((Requirement(_LABEL, "In", groups),))
