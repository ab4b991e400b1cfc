"""CEL that matches only those updates of a job in which a mutator would copy something to its pod templates."""

import json
from collections.abc import Iterable, Mapping, Sequence

from moorage.adapters.webhook import cel
from moorage.core.framework.jobs import JobKind
from moorage.core.model.meta import Path

# The paths of pod templates, since CEL cannot run a JobKind's Python. `_EACH` stands for each item of a list.
_EACH = "*"
_GROUP, _CLUSTER = ("spec", "leaderWorkerTemplate"), ("spec", "rayClusterConfig")
_TEMPLATES: Mapping[str, Sequence[Path]] = {
    "CronJob.batch": [("spec", "jobTemplate", "spec", "template")],
    "Deployment.apps": [("spec", "template")],
    "StatefulSet.apps": [("spec", "template")],
    "LeaderWorkerSet.leaderworkerset.x-k8s.io": [(*_GROUP, "leaderTemplate"), (*_GROUP, "workerTemplate")],
    "RayService.ray.io": [(*_CLUSTER, "headGroupSpec", "template"), (*_CLUSTER, "workerGroupSpecs", _EACH, "template")],
}
_NEW, _OLD, _TEMPLATE = cel.labels("object"), cel.labels("oldObject"), cel.labels("t")
_UNNAMED = f"{cel.at('t', ('spec', 'schedulerName'), '')} in ['', 'default-scheduler']"


def would_pass_on(kinds: Iterable[JobKind], label: str, copied: Sequence[str]) -> dict[str, str]:
    """Return the matchConditions.

    `label` selects the mutators' objects, and is empty if they select by namespace. `copied` are the labels that they
    copy to templates.
    """
    conditions = {"keeps-the-label": f"{json.dumps(label)} in {_NEW}"} if label else {}
    for kind in kinds:
        reasons = [*([_differs(_OLD, json.dumps(label))] if label else []), *_of_templates(kind, copied)]
        conditions[f"passes-on-from-{kind.name.lower()}"] = cel.for_kind(kind.kind.name, " || ".join(reasons))
    return conditions


def _of_templates(kind: JobKind, copied: Sequence[str]) -> list[str]:
    """Return CEL for each way in which an update can leave the templates in need of the mutator."""
    if (pods := _TEMPLATES.get(kind.kind.id)) is None:
        return [f"{cel.at('object', ('spec',), {})} != {cel.at('oldObject', ('spec',), {})}"]
    new, old = (_listed(root, [kind.child] if kind.child else pods) for root in ("object", "oldObject"))
    was_copied = f"{old}.all(t, k in {_TEMPLATE} && {_TEMPLATE}[k] == {_OLD}[k])"
    reasons = [
        f"{_OLD}.exists(k, {was_copied} && {new}.exists(t, !(k in {_TEMPLATE})))",
        f"(!{_listed('oldObject', pods)}.exists(t, {_UNNAMED}) && {_listed('object', pods)}.exists(t, {_UNNAMED}))",
    ]
    if copied:
        # One that has never had the label gets it with its next rollout, and not when it is only scaled.
        is_due = f"{new}.exists(t, {_differs(_TEMPLATE, 'k')}) && ({_differs(_OLD, 'k')} || {new} != {old})"
        reasons.append(f"{json.dumps(copied)}.exists(k, k in {_NEW} && {is_due})")
    return reasons


def _differs(labels: str, key: str) -> str:
    """CEL for whether a label differs from the new object's."""
    return f"{labels}[?{key}].orValue('') != {_NEW}[{key}]"


def _listed(root: str, paths: Sequence[Path]) -> str:
    """CEL for the list of the templates that exist at these paths."""
    lists = []
    for path in paths:
        if _EACH in path:
            index = path.index(_EACH)
            lists.append(f"{cel.at(root, path[:index], [])}.map(g, dyn({cel.at('g', path[index + 1 :], {})}))")
        else:
            lists.append(f"[dyn({cel.at(root, path, {})})]")
    return f"({' + '.join(lists)}).filter(t, size(t) > 0)"
