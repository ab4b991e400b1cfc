"""Recognises work that is meant for a dialect that is installed, but that this controller does not serve."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from moorage.core.framework.jobs import JobKind
from moorage.core.framework.systems import System
from moorage.core.policy import Policy


@dataclass(frozen=True)
class InstalledDialects:
    """Finds the name of the dialect that some work is meant for, or "". Its two functions load the plugins.

    `serving_all` gives the policy that serves every dialect, if that loads. `delegated_by` names the dialects that a
    policy delegates to.
    """

    serving_all: Callable[[], Policy | None]
    delegated_by: Callable[[Policy], set[str]]

    def with_scheduler(self, name: str) -> str:
        return next((system.name for _, _, system in self._systems() if system.scheduler == name), "")

    def with_label(self, labels: Iterable[str]) -> str:
        """Name the dialect that admits jobs that have one of these labels."""
        keys = set(labels)
        for policy, plugin, system in self._systems():
            if any(translator.label in keys for owner, translator in policy.translators if owner == plugin):
                return system.name
        return ""

    def with_kind(self, matches: Callable[[JobKind], bool]) -> str:
        for policy, plugin, system in self._systems():
            if any(isinstance(kind, JobKind) and matches(kind) for owner, kind in policy.jobs if owner == plugin):
                return system.name
        return ""

    def _systems(self) -> Iterator[tuple[Policy, str, System]]:
        if policy := self.serving_all():
            yield from ((policy, plugin, each) for plugin, each in policy.systems if isinstance(each, System))
