"""Finds the installed plugins and reads the config file."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import EntryPoint, entry_points, version
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.adapters.documents import read_file
from moorage.core.config import Config, parse_config
from moorage.core.errors import FieldError, MoorageError
from moorage.core.events import PolicyRecord
from moorage.core.framework.hookspecs import PROJECT
from moorage.core.framework.systems import System
from moorage.core.policy import Policy
from moorage.core.registry import Registry, blaming, refuse_unknown
from moorage.plugins.vendors import BUILT_IN_DEVICES


def installed() -> dict[str, EntryPoint]:
    """Return the entry points of the installed plugins by name, without importing them."""
    points: dict[str, EntryPoint] = {}
    for point in entry_points(group=PROJECT):
        if points.setdefault(point.name, point).value != point.value:
            raise MoorageError(f"two plugins are named {point.name}: {points[point.name].value} and {point.value}")
    return points


def registry_of(points: Iterable[EntryPoint]) -> Registry:
    """Import and register these plugins."""
    registry = Registry(version(PROJECT), BUILT_IN_DEVICES)
    # Reading a version parses all of a package's metadata, and one package has all the built-in plugins.
    version_of = cache(lambda package: package.version if package else "")
    for point in points:
        with blaming(point.name):
            plugin = point.load()
        registry.register(point.name, plugin, version_of(point.dist))
    return registry


def load_registry(config: Config, also_known: Iterable[str] = ()) -> Registry:
    """Register the installed plugins. One that the config disables is not imported, since it may be broken."""
    points = installed()
    for field, names in (("plugins", config.plugins), ("order", config.order)):
        refuse_unknown(names, [*points, *also_known], field, "no such plugin is installed")
    disabled = {name for name, section in config.plugins.items() if section.enabled is False}
    return registry_of(point for name, point in points.items() if name not in disabled)


@contextmanager
def reading_config(path: Path | None) -> Iterator[Config]:
    """Yield the parsed config, and add the file's name to any FieldError that the block raises."""
    documents = [document for document in read_file(path, keep_nulls=True) if document is not None] if path else []
    if len(documents) > 1:
        raise MoorageError(f"{path}: a config file holds one document, not {len(documents)}")
    try:
        yield parse_config(as_ours(documents[0]) if documents else {})
    except FieldError as error:
        raise MoorageError(f"{path or 'config'}: {error}") from None


def as_ours(document: Any) -> Any:
    """Turn another system's config file, such as Kueue's, into one that has it as the settings of its plugin."""
    if not (isinstance(document, dict) and (group := str(document.get("apiVersion", "")).rpartition("/")[0])):
        return document
    registry = registry_of((points := installed()).values())
    plugin = next((name for name in points if registry.about(name).config_group == group), None)
    return {"plugins": {plugin: {"settings": document}}} if plugin else document


def load_policy(
    path: Path | None,
    node_selector: str = "",
    *,
    serve: Collection[str] | None = (),
    delegate: Collection[str] = (),
    shard: str | None = None,
) -> tuple[Config, Policy]:
    """Read the config file and build the policy from the installed plugins. `serve=None` serves every dialect."""
    with reading_config(path) as config:
        registry = load_registry(config)
        record = registry.resolve(config, node_selector, also=registry.take_up(serve, delegate))
        return config, registry.build(replace(record, shard=shard))


def without_systems(names: Collection[str], policy: Policy) -> Policy:
    """Return the policy as it would be had these systems not been served."""
    systems = [(plugin, each) for plugin, each in policy.systems if isinstance(each, System) and each.name in names]
    if not systems:
        return policy
    record = replace(
        policy.record,
        plugins=tuple(each for each in policy.record.plugins if each.name not in dict(systems)),
        scheduler_names=tuple(
            name for name in policy.record.scheduler_names if all(name != each.scheduler for _, each in systems)
        ),
    )
    points = installed()
    return registry_of(points[each.name] for each in record.plugins).build(record)


def logged_policy(record: PolicyRecord, note: Callable[[str], None], *, exact: bool = False) -> Policy:
    """Build the policy that a log names, from the plugins that are installed here."""
    return _logged_policy(msgspec.json.encode(record), note, exact=exact)


@cache
def _logged_policy(encoded: bytes, note: Callable[[str], None], *, exact: bool) -> Policy:
    record, points = msgspec.json.decode(encoded, type=PolicyRecord), installed()
    if missing := ", ".join(plugin.name for plugin in record.plugins if plugin.name not in points):
        if exact:
            raise MoorageError(f"the log was written with plugins that are not installed here: {missing}")
        note(f"the log was written with plugins that are not installed here: {missing}")
    present = tuple(plugin for plugin in record.plugins if plugin.name in points)
    registry = registry_of(points[plugin.name] for plugin in present)
    if exact and (changed := [plugin.name for plugin in present if registry.version(plugin.name) != plugin.version]):
        note(f"the log was written by other versions of these plugins, so decisions may differ: {', '.join(changed)}")
    return registry.build(replace(record, plugins=present))
