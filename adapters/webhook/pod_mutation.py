"""Runs the plugins' pod mutators (`Outfitter`), and protects the annotations that only a bind may write."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from moorage.adapters.webhook import cel
from moorage.adapters.webhook.rivals import HasRival, no_rival
from moorage.core.errors import FieldError
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.webhooks import Outfitter
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import ALLOTTED
from moorage.core.paths import get_path, set_path
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import refuse_on_error

_ANNOTATIONS = ("metadata", "annotations")

# Gives a kind's objects by key.
ListObjects = Callable[[Kind[Any]], Awaitable[Mapping[str, Object[Any]]]]


def outfitters(policy: Policy) -> list[tuple[str, Outfitter]]:
    return [(plugin, each) for plugin, each in policy.webhooks if isinstance(each, Outfitter)]


async def mutate_pod(
    pod: dict[str, Any],
    former: Manifest | None,
    policy: Policy,
    list_objects: ListObjects,
    has_rival: HasRival = no_rival,
) -> None:
    """Undo any change to a bind's annotations, and mutate a new pod whose annotations ask for it.

    `former` is the pod before an update, which may not change the annotations that ask.
    """
    given, before = (get_path(each, _ANNOTATIONS) or {} for each in (pod, former))
    if not (isinstance(given, dict) and isinstance(before, dict)):
        raise FieldError("metadata.annotations", "expected a mapping")
    for key in sorted(key for key in {*given, *before} if key.startswith(ALLOTTED)):
        set_path(pod, (*_ANNOTATIONS, key), before.get(key))
    scheduler = get_path(pod, ("spec", "schedulerName"))
    if scheduler not in policy.record.scheduler_names or (former is None and await has_rival(scheduler)):
        return
    for plugin, each in outfitters(policy):
        if former is None and not given.keys().isdisjoint(each.annotations):
            with refuse_on_error(plugin):
                each.outfit(pod)
            if each.adapt:
                lookup = await _lookup(each, list_objects)
                with refuse_on_error(plugin):
                    each.adapt(pod, lookup)
        elif former and (changed := [key for key in each.annotations if given.get(key) != before.get(key)]):
            raise FieldError(f"metadata.annotations.{changed[0]}", "it cannot be changed once the pod exists")


async def _lookup(outfitter: Outfitter, list_objects: ListObjects) -> Lookup:
    listed = await asyncio.gather(*map(list_objects, outfitter.reads))
    by_kind = {kind.id: objects for kind, objects in zip(outfitter.reads, listed, strict=True)}
    return Lookup(lambda kind: by_kind.get(kind, {}))


def condition(policy: Policy) -> str:
    """Return CEL for whether a request adds, changes or removes an annotation that `mutate_pod` cares about."""
    new = cel.at("object", _ANNOTATIONS, {})
    old = f"(oldObject == null ? {{}} : {cel.at('oldObject', _ANNOTATIONS, {})})"
    asking = json.dumps(sorted({key for _, each in outfitters(policy) for key in each.annotations}))
    ours = cel.may_come_to_name(policy.record.scheduler_names, policy)
    matters = f"(k.startsWith({json.dumps(ALLOTTED)}) || (k in {asking} && {ours}))"
    kept = f"k in {old} && {old}[k] == {new}[k]"
    return f"{new}.exists(k, {matters} && !({kept})) || {old}.exists(k, {matters} && !(k in {new}))"
