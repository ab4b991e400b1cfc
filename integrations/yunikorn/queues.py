"""The queues of the file, and those that placement rules make, as a tree of ours."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import msgspec

from moorage.core.api import NAMESPACE, Lookup, Queue, in_cluster
from moorage.integrations.shared.amounts import Quantities, amounts
from moorage.integrations.shared.schema import whole_number
from moorage.integrations.yunikorn.config import Config, Site
from moorage.integrations.yunikorn.keys import PREFIX, ROOT, ours, theirs
from moorage.integrations.yunikorn.source import InForce, Source

# It ends the name of a parent that a rule has made. That has no template, and another rule may make a leaf of its name.
_MADE_PARENT = "."


def declared(lookup: Lookup, source: Source) -> Iterator[Queue]:
    if (in_force := source.read(lookup)).given:
        yield from (_queue(site, in_force) for site in in_force.config.sites.values())


def dynamic(name: str, lookup: Lookup, source: Source) -> Queue | None:
    if (path := theirs(name)) == name or not f"{path}.".startswith(f"{ROOT}."):
        return None
    in_force = source.read(lookup)
    if path.endswith(_MADE_PARENT):
        return _queue(Site(path.removesuffix(_MADE_PARENT), leaf=False), in_force)
    site = in_force.config.site(path)
    try:
        return _queue(site if path == ROOT else _with_quota(site, lookup), in_force)
    except ValueError as error:
        return replace(_queue(site, in_force), problem=str(error))


def _queue(site: Site, in_force: InForce) -> Queue:
    queue = Queue(
        name=ours(site.path),
        parent=_parent(site.path, in_force.config),
        guarantee=in_cluster(
            {name: min(amount, site.most.get(name, amount)) for name, amount in site.guaranteed.items()}
        ),
        limit=in_cluster(site.most),
        max_running=site.applications or None,
        order="Fair" if site.fair else "FIFO",
        details=site,
    )
    if site.path != ROOT:
        return queue
    preemption = "AcrossQueues" if in_force.config.preempts else "Never"
    return replace(queue, apart=True, sharing="YuniKorn", preemption=preemption, problem=in_force.problem)


def _parent(path: str, config: Config) -> str:
    parent = path.rpartition(".")[0]
    return parent and ours(parent if parent in config.sites else parent + _MADE_PARENT)


def _with_quota(site: Site, lookup: Lookup) -> Site:
    """A queue that has a namespace's name takes what the annotations of that say, in the template's place."""
    if (namespace := lookup.get(NAMESPACE, site.path.rpartition(".")[2])) is None:
        return site
    said = {key.removeprefix(f"{PREFIX}namespace."): value for key, value in namespace.annotations.items()}
    legacy = {name: said[f"max.{name}"] for name in ("cpu", "memory") if f"max.{name}" in said}
    where = f"namespace {namespace.name}: {PREFIX}namespace."
    return replace(
        site,
        most=_resources(said.get("quota"), f"{where}quota") or amounts(legacy, f"{where}max") or site.most,
        guaranteed=_resources(said.get("guaranteed"), f"{where}guaranteed") or site.guaranteed,
        applications=max(whole_number(said.get("maxApps"), 0), 0) or site.applications,
    )


def _resources(text: str | None, where: str) -> dict[str, int]:
    with suppress(msgspec.DecodeError):
        return amounts(msgspec.json.decode(text or "{}", type=Quantities), where)
    raise ValueError(f'{where}: expected JSON such as {{"cpu": "4", "memory": "8Gi"}}')
