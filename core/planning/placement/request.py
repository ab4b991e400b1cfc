"""A gang's interchangeable members, and which of them can make way for which.

What a candidate asks of the nodes. Equal asks fit or fail together.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from moorage.core.errors import PluginError
from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import Depends, Rule, nobody
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources, total
from moorage.core.model.workload import WHOLE, Topology
from moorage.core.planning.placement.shapes import AppliedFilter, Shape, inputs_of


@dataclass(eq=False)
class PodClass:
    """Interchangeable members: one shape, in the same pod sets."""

    shape: Shape
    sets: tuple[str, ...]
    pods: list[Pod] = field(default_factory=list)
    placed: int = 0
    # The batches whose placing might lift each filter's refusals.
    helpers: dict[AppliedFilter, list["PodClass"]] = field(default_factory=dict)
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

    def filters_not_helped(self, except_by: Container["PodClass"] = ()) -> list[AppliedFilter]:
        """Return the filters whose refusals no member that is still to be placed, bar these, can lift."""
        return [
            applied
            for applied in self.shape.filters
            if not any(helper.left and helper not in except_by for helper in self.helpers.get(applied, ()))
        ]


def can_be_helped(applied: AppliedFilter) -> bool:
    return applied.rule.depends is not Depends.NODE and applied.rule.helped_by is not nobody


def find_helpers(batches: Sequence[PodClass], label_keys: frozenset[str]) -> None:
    subjects: dict[Rule, list[tuple[PodClass, AppliedFilter]]] = defaultdict(list)
    for batch in batches:
        for applied in filter(can_be_helped, batch.shape.filters):
            subjects[applied.rule].append((batch, applied))
    for rule, applications in subjects.items():
        # Members with a volume each are a batch each, yet look alike to most rules, which are then asked only once.
        looks = {batch: inputs_of(rule, batch.pods[0], label_keys) for batch in batches}
        alike: dict[bytes, list[PodClass]] = defaultdict(list)
        for batch, look in looks.items():
            alike[look].append(batch)
        found: dict[bytes, list[PodClass]] = {}
        for batch, applied in applications:
            if (look := looks[batch]) not in found:
                found[look] = _helpers_of(batch.pods[0], applied, alike.values())
            if found[look]:
                batch.helpers[applied] = found[look]


def _helpers_of(pod: Pod, applied: AppliedFilter, kinds: Iterable[list[PodClass]]) -> list[PodClass]:
    try:
        helping = [kind for kind in kinds if applied.rule.helped_by(pod, kind[-1].pods[-1])]
    except Exception as error:
        raise PluginError(applied.plugin, error) from error
    helpers = [batch for kind in helping for batch in kind]
    for helper in helpers:
        helper.helps = True
    return helpers


@dataclass(eq=False)
class PlacementRequest:
    # Templates, from which no pod is ever placed.
    batches: Sequence[PodClass]
    # Empty for one pod alone.
    shortfall: Mapping[str, int]
    topology: Topology | None = None
    # Where the workload's other members run, if it has a topology.
    anchors: tuple[str, ...] = ()
    # The pod sets that the topology does not bind.
    exempt: tuple[str, ...] = ()

    @cached_property
    def signature(self) -> Hashable:
        batches = ((batch.shape, batch.sets, len(batch.pods)) for batch in self.batches)
        return (tuple(self.shortfall.items()), self.topology, self.anchors, self.exempt, *batches)

    @cached_property
    def confined(self) -> "PlacementRequest":
        """The part that the topology binds. Only an ask for all of its members has another."""
        if not self.exempt:
            return self
        batches = [batch for batch in self.batches if batch.sets[0] not in self.exempt]
        return PlacementRequest(
            batches, {WHOLE: sum(len(batch.pods) for batch in batches)}, self.topology, self.anchors
        )

    @property
    def missing(self) -> Mapping[str, int]:
        return self.shortfall or {WHOLE: 1}

    @property
    def size(self) -> int:
        return max(self.missing.values())

    def pods(self) -> Iterator[Pod]:
        return (pod for batch in self.batches for pod in batch.pods)

    def rules(self) -> Iterator[Rule]:
        shapes = (batch.shape for batch in self.batches)
        return (applied.rule for shape in shapes for applied in (*shape.prechecks, *shape.filters, *shape.allotters))

    def uses(self) -> set[str]:
        return set().union(*(names_of(rule.uses) for rule in self.rules()))

    def fresh(
        self, quota_filter: AppliedFilter | None = None, confining: AppliedFilter | None = None
    ) -> list[PodClass]:
        """Return batches to search with, which these filters bind too."""
        batches = []
        for each in self.batches:
            more = tuple(filter(None, (quota_filter, None if each.sets[0] in self.exempt else confining)))
            shape = replace(each.shape, filters=(*each.shape.filters, *more)) if more else each.shape
            batches.append(PodClass(shape, each.sets, each.pods))
        return batches

    def minimum(self, resource: str = "pods") -> list[Pod]:
        """Choose the members that meet the minimum with the least of a resource: the innermost sets first."""
        members = [(pod, batch.sets) for batch in self.batches for pod in batch.pods]
        members.sort(key=lambda member: cost_of(member[0]).get(resource, 0))
        depths = {name: len(batch.sets) - at for batch in self.batches for at, name in enumerate(batch.sets)}
        missing, chosen = Counter(self.missing), dict[str, Pod]()
        for name in sorted(missing, key=lambda name: -depths.get(name, 0)):
            for pod, sets in members:
                if missing[name] > 0 and name in sets and pod.name not in chosen:
                    missing.subtract(sets)
                    chosen[pod.name] = pod
        return list(chosen.values())

    def needed_of(self, batch: PodClass) -> int:
        """Return how many of the batch must start, even if all the others do."""
        others = [other for other in self.batches if other is not batch]
        return max(
            self.missing.get(name, 0) - sum(len(other.pods) for other in others if name in other.sets)
            for name in batch.sets
        )

    @property
    def requests(self) -> Resources:
        """The least quota that it could take, resource by resource."""
        return self._least if self.shortfall else cost_of(self.batches[0].pods[0])

    @cached_property
    def most(self) -> Resources:
        return total(map(cost_of, self.pods()))

    @cached_property
    def _least(self) -> Resources:
        if self.size >= sum(len(batch.pods) for batch in self.batches):
            return self.most
        least = {name: sum(cost_of(pod).get(name, 0) for pod in self.minimum(name)) for name in self.most}
        return {name: amount for name, amount in least.items() if amount}
