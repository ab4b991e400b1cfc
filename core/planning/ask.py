"""What a candidate asks of the nodes. Equal asks fit or fail together."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import Rule
from moorage.core.model.gpus import cost_of
from moorage.core.model.pod import Pod
from moorage.core.model.resources import Resources, total
from moorage.core.model.workload import WHOLE, Topology
from moorage.core.planning.batches import Batch
from moorage.core.planning.shapes import AppliedFilter


@dataclass(eq=False)
class Ask:
    # Templates, from which no pod is ever placed.
    batches: Sequence[Batch]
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
    def confined(self) -> "Ask":
        """The part that the topology binds. Only an ask for all of its members has another."""
        if not self.exempt:
            return self
        batches = [batch for batch in self.batches if batch.sets[0] not in self.exempt]
        return Ask(batches, {WHOLE: sum(len(batch.pods) for batch in batches)}, self.topology, self.anchors)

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

    def fresh(self, fence: AppliedFilter | None = None, confining: AppliedFilter | None = None) -> list[Batch]:
        """Return batches to search with, which these filters bind too."""
        batches = []
        for each in self.batches:
            more = tuple(filter(None, (fence, None if each.sets[0] in self.exempt else confining)))
            shape = replace(each.shape, filters=(*each.shape.filters, *more)) if more else each.shape
            batches.append(Batch(shape, each.sets, each.pods))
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

    def needed_of(self, batch: Batch) -> int:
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
