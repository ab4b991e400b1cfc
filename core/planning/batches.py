"""A gang's interchangeable members, and which of them can make way for which."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from moorage.core.errors import PluginError
from moorage.core.framework.rules import Depends, Rule, nobody
from moorage.core.model.pod import Pod
from moorage.core.planning.shapes import AppliedFilter, Shape, inputs_of


@dataclass(eq=False)
class Batch:
    """Interchangeable members: one shape, in the same pod sets."""

    shape: Shape
    sets: tuple[str, ...]
    pods: list[Pod] = field(default_factory=list)
    placed: int = 0
    # The batches whose placing might lift each filter's refusals.
    helpers: dict[AppliedFilter, list["Batch"]] = field(default_factory=dict)
    helps: bool = False

    @property
    def left(self) -> int:
        return len(self.pods) - self.placed

    @property
    def next_pod(self) -> Pod:
        return self.pods[self.placed]

    @property
    def order_matters(self) -> bool:
        return self.helps or bool(self.helpers)

    def filters_not_helped(self, except_by: Container["Batch"] = ()) -> list[AppliedFilter]:
        """Return the filters whose refusals no member that is still to be placed, bar these, can lift."""
        return [
            applied
            for applied in self.shape.filters
            if not any(helper.left and helper not in except_by for helper in self.helpers.get(applied, ()))
        ]


def can_be_helped(applied: AppliedFilter) -> bool:
    return applied.rule.depends is not Depends.NODE and applied.rule.helped_by is not nobody


def find_helpers(batches: Sequence[Batch], label_keys: frozenset[str]) -> None:
    subjects: dict[Rule, list[tuple[Batch, AppliedFilter]]] = defaultdict(list)
    for batch in batches:
        for applied in filter(can_be_helped, batch.shape.filters):
            subjects[applied.rule].append((batch, applied))
    for rule, applications in subjects.items():
        # Members with a volume each are a batch each, yet look alike to most rules, which are then asked only once.
        looks = {batch: inputs_of(rule, batch.pods[0], label_keys) for batch in batches}
        alike: dict[bytes, list[Batch]] = defaultdict(list)
        for batch, look in looks.items():
            alike[look].append(batch)
        found: dict[bytes, list[Batch]] = {}
        for batch, applied in applications:
            if (look := looks[batch]) not in found:
                found[look] = _helpers_of(batch.pods[0], applied, alike.values())
            if found[look]:
                batch.helpers[applied] = found[look]


def _helpers_of(pod: Pod, applied: AppliedFilter, kinds: Iterable[list[Batch]]) -> list[Batch]:
    try:
        helping = [kind for kind in kinds if applied.rule.helped_by(pod, kind[-1].pods[-1])]
    except Exception as error:
        raise PluginError(applied.plugin, error) from error
    helpers = [batch for kind in helping for batch in kind]
    for helper in helpers:
        helper.helps = True
    return helpers
