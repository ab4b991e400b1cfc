"""Why an attempt failed, and which changes could make it worth repeating."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from moorage.core.extensions import NodeRule, Rule
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources
from moorage.core.planning.answers import things_used
from moorage.core.planning.memo import Changes


@dataclass(eq=False)
class Failure:
    # Candidates with the same signature fail together.
    signature: Hashable
    reason: str
    # None for a lack of nodes, whose wording is dear and seldom needed.
    message: str | None = None
    # For a precheck's message: the place of the batch that it is about.
    blocked_batch: int | None = None
    # For a lack of nodes: how many members fitted, the place of one that did not, and why.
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
            self.retry_on |= things_used(rule)
            self.undeclared |= rule.reads is None or (isinstance(rule, NodeRule) and rule.depends is None)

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
