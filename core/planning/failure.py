"""Why pods found no nodes, and which changes could make it worth looking again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import NodeRule, Rule
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources
from moorage.core.planning.changes import Changes


@dataclass(eq=False)
class Failure:
    # How many members fitted, the place of one that did not, and why. The wording is dear and seldom needed.
    dead_end: tuple[int, int, str] | None = None
    # A search that gave up proved nothing, and a rule that declared nothing may read anything.
    gave_up: bool = False
    undeclared: bool = False
    retry_on_room: bool = False
    # Narrows that: each node refused the pod by itself, so only one that changed and has this much free can help.
    needs_free: Resources | None = None
    retry_on: set[str] = field(default_factory=set)
    retry_on_arrival: list[tuple[Callable[[Pod, Pod], bool], Pod]] = field(default_factory=list)

    def watch(self, rules: Iterable[Rule]) -> None:
        for rule in rules:
            self.retry_on |= names_of(rule.uses)
            self.undeclared |= rule.reads is None or (isinstance(rule, NodeRule) and rule.depends is None)

    def whatever_ends(self) -> "Failure":
        """Return it for pods that would not fit even if every other had ended."""
        return replace(self, retry_on_room=False, needs_free=None)

    @property
    def restless(self) -> bool:
        """Whether anything but freed room could change it."""
        return bool(self.gave_up or self.undeclared or self.retry_on or self.retry_on_arrival)

    def worth_retrying(self, changes: Changes) -> bool:
        if self.gave_up or self.undeclared or self.retry_on & changes.touched or self._has_room_now(changes):
            return True
        try:
            return any(helped_by(pod, other) for helped_by, pod in self.retry_on_arrival for other in changes.arrivals)
        except Exception:  # noqa: BLE001 - a needless retry is harmless
            return True

    def _has_room_now(self, changes: Changes) -> bool:
        if self.needs_free is None:
            return self.retry_on_room and changes.loosened
        needs = self.needs_free.items()
        return any(all(free.get(name, 0) >= amount for name, amount in needs) for free in changes.freed)
