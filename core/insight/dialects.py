"""What the installed plugins could serve, by which to recognise work that is meant for a system that is not served."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from moorage.adapters.registry import installed, load_policy, registry_of
from moorage.core.errors import MoorageError
from moorage.core.framework.jobs import JobKind
from moorage.core.framework.systems import System
from moorage.core.policy import Policy


def system_with_scheduler(name: str) -> str:
    return next((system.name for _, _, system in _systems() if system.scheduler == name), "")


def system_with_label(labels: Iterable[str]) -> str:
    """Name the system that admits the jobs that have one of these."""
    keys = set(labels)
    for policy, plugin, system in _systems():
        if any(translator.label in keys for owner, translator in policy.translators if owner == plugin):
            return system.name
    return ""


def system_with_kind(matches: Callable[[JobKind], bool]) -> str:
    for policy, plugin, system in _systems():
        if any(isinstance(kind, JobKind) and matches(kind) for owner, kind in policy.jobs if owner == plugin):
            return system.name
    return ""


def delegated_systems(policy: Policy) -> set[str]:
    return _delegated(tuple(plugin.name for plugin in policy.record.plugins))


@cache
def _delegated(plugins: tuple[str, ...]) -> set[str]:
    points = installed()
    registry = registry_of(points[name] for name in plugins if name in points)
    return {system for name in plugins if name in points and (system := registry.about(name).delegates)}


def _systems() -> Iterator[tuple[Policy, str, System]]:
    if policy := _serving_all():
        yield from ((policy, plugin, each) for plugin, each in policy.systems if isinstance(each, System))


@cache
def _serving_all() -> Policy | None:
    # A plugin that does not load may be one that the config switches off.
    with suppress(MoorageError):
        return load_policy(None, serve=None)[1]
    return None
