"""Fits out the pods that ask for it, and keeps what only a bind may write on a pod from being written otherwise."""

import json
from typing import Any

from moorage.adapters.webhook import cel
from moorage.core.errors import FieldError
from moorage.core.framework.webhooks import Outfitter
from moorage.core.model.meta import Manifest
from moorage.core.model.pod import ALLOTTED
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import refuse_on_error

_ANNOTATIONS = ("metadata", "annotations")


def outfitters(policy: Policy) -> list[tuple[str, Outfitter]]:
    return [(plugin, each) for plugin, each in policy.webhooks if isinstance(each, Outfitter)]


def outfit(pod: dict[str, Any], former: Manifest | None, policy: Policy) -> None:
    given, before = (get_path(each, _ANNOTATIONS) or {} for each in (pod, former))
    if not (isinstance(given, dict) and isinstance(before, dict)):
        raise FieldError("metadata.annotations", "expected a mapping")
    for key in sorted(key for key in {*given, *before} if key.startswith(ALLOTTED)):
        set_path(pod, (*_ANNOTATIONS, key), before.get(key))
    for plugin, each in (
        outfitters(policy) if get_path(pod, ("spec", "schedulerName")) in policy.record.scheduler_names else ()
    ):
        if former is None and not given.keys().isdisjoint(each.annotations):
            with refuse_on_error(plugin):
                each.outfit(pod)
        elif former and (changed := [key for key in each.annotations if given.get(key) != before.get(key)]):
            raise FieldError(f"metadata.annotations.{changed[0]}", "it cannot be changed once the pod exists")


def condition(policy: Policy) -> str:
    new, old = (
        cel.at("object", _ANNOTATIONS, {}),
        f"(oldObject == null ? {{}} : {cel.at('oldObject', _ANNOTATIONS, {})})",
    )
    asking = json.dumps(sorted({key for _, each in outfitters(policy) for key in each.annotations}))
    ours = cel.may_come_to_name(policy.record.scheduler_names, policy)
    matters = f"(k.startsWith({json.dumps(ALLOTTED)}) || (k in {asking} && {ours}))"
    kept = f"k in {old} && {old}[k] == {new}[k]"
    return f"{new}.exists(k, {matters} && !({kept})) || {old}.exists(k, {matters} && !(k in {new}))"
