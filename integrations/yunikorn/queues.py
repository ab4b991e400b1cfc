"""The queues of the file, and those that placement rules make, as a tree of ours."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import msgspec

from moorage.core.api import NAMESPACE, Lookup, Queue, in_cluster
from moorage.integrations.shared.schema import Quantities, amounts, whole_number
from moorage.integrations.yunikorn.config import Config, QueueEntry
from moorage.integrations.yunikorn.keys import PREFIX, ROOT, ours, theirs
from moorage.integrations.yunikorn.source import ConfigSource, EffectiveConfig

# It ends the name of a parent that a rule has made. That has no template, and another rule may make a leaf of its name.
_MADE_PARENT = "."


def declared(lookup: Lookup, source: ConfigSource) -> Iterator[Queue]:
    if (effective := source.read(lookup)).given:
        yield from (_queue(entry, effective) for entry in effective.config.entries.values())


def dynamic(name: str, lookup: Lookup, source: ConfigSource) -> Queue | None:
    """Return a queue that a placement rule makes, and that the file does not have."""
    if (path := theirs(name)) == name or not f"{path}.".startswith(f"{ROOT}."):
        return None
    effective = source.read(lookup)
    if path.endswith(_MADE_PARENT):
        return _queue(QueueEntry(path.removesuffix(_MADE_PARENT), leaf=False), effective)
    entry = effective.config.entry(path)
    try:
        return _queue(entry if path == ROOT else _with_quota(entry, lookup), effective)
    except ValueError as error:
        return replace(_queue(entry, effective), problem=str(error))


def _queue(entry: QueueEntry, effective: EffectiveConfig) -> Queue:
    queue = Queue(
        name=ours(entry.path),
        parent=_parent(entry.path, effective.config),
        guarantee=in_cluster(
            {name: min(amount, entry.most.get(name, amount)) for name, amount in entry.guaranteed.items()}
        ),
        limit=in_cluster(entry.most),
        max_running=entry.applications or None,
        order="Fair" if entry.fair else "FIFO",
        details=entry,
    )
    if entry.path != ROOT:
        return queue
    preemption = "AcrossQueues" if effective.config.preempts else "Never"
    return replace(queue, apart=True, sharing="YuniKorn", preemption=preemption, problem=effective.problem)


def _parent(path: str, config: Config) -> str:
    parent = path.rpartition(".")[0]
    return parent and ours(parent if parent in config.entries else parent + _MADE_PARENT)


def _with_quota(entry: QueueEntry, lookup: Lookup) -> QueueEntry:
    """Give a queue that has a namespace's name the quota in that one's annotations, in place of the template's."""
    if (namespace := lookup.get(NAMESPACE, entry.path.rpartition(".")[2])) is None:
        return entry
    said = {key.removeprefix(f"{PREFIX}namespace."): value for key, value in namespace.annotations.items()}
    legacy = {name: said[f"max.{name}"] for name in ("cpu", "memory") if f"max.{name}" in said}
    where = f"namespace {namespace.name}: {PREFIX}namespace."
    return replace(
        entry,
        most=_resources(said.get("quota"), f"{where}quota") or amounts(legacy, f"{where}max") or entry.most,
        guaranteed=_resources(said.get("guaranteed"), f"{where}guaranteed") or entry.guaranteed,
        applications=max(whole_number(said.get("maxApps"), 0), 0) or entry.applications,
    )


def _resources(text: str | None, where: str) -> dict[str, int]:
    with suppress(msgspec.DecodeError):
        return amounts(msgspec.json.decode(text or "{}", type=Quantities), where)
    raise ValueError(f'{where}: expected JSON such as {{"cpu": "4", "memory": "8Gi"}}')
