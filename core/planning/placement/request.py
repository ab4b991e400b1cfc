"""The pods that a unit asks to have placed, in classes of interchangeable ones.

One class helps another if placing its pods might lift a filter's refusal of the other's, as with pod affinity.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from moorage.core.errors import blame
from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import Depends, Rule, nobody
from moorage.core.model.gpus import cost_of, total_cost
from moorage.core.model.pod import Pod
from moorage.core.model.ranks import PodIndex, index_of
from moorage.core.model.resources import Resources
from moorage.core.model.workload import WHOLE, Topology
from moorage.core.planning.cache.lazy import lazy
from moorage.core.planning.placement.shapes import AppliedFilter, Shape, inputs_of


@dataclass(eq=False)
class PodClass:
    """A unit's interchangeable pods: they have one shape, and are in the same pod sets.

    Attributes:
        sets: Those pod sets, the innermost first.
        placed: How many of them a search has placed so far.
        helpers: For each filter, the classes whose placing might lift its refusals.
        helps: It is among the helpers of some class.
    """

    shape: Shape
    sets: tuple[str, ...]
    pods: list[Pod] = field(default_factory=list)
    placed: int = 0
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

    def filters_never_helped(self) -> list[AppliedFilter]:
        """Return the filters whose refusals the placing of no pod at all can lift."""
        return [applied for applied in self.shape.filters if not can_be_helped(applied)]


def enforce_requests(filters: Iterable[AppliedFilter]) -> bool:
    """Say whether one of these filters refuses every node on which a pod's requests are not free."""
    return any(applied.rule.enforces_requests for applied in filters)


def can_be_helped(applied: AppliedFilter) -> bool:
    """Say whether placing another pod might lift the filter's refusal."""
    return applied.rule.depends is not Depends.NODE and applied.rule.helped_by is not nobody


def find_helpers(pod_classes: Sequence[PodClass], label_keys: frozenset[str]) -> None:
    """Fill in `helpers` and `helps` for a gang's classes."""
    applications_of: dict[Rule, list[tuple[PodClass, AppliedFilter]]] = defaultdict(list)
    for pod_class in pod_classes:
        for applied in filter(can_be_helped, pod_class.shape.filters):
            applications_of[applied.rule].append((pod_class, applied))
    for rule, applications in applications_of.items():
        # Pods with a volume each are a class each, yet look alike to most rules, which are then asked only once.
        inputs = {pod_class: inputs_of(rule, pod_class.pods[0], label_keys) for pod_class in pod_classes}
        alike: dict[bytes, list[PodClass]] = defaultdict(list)
        for pod_class, key in inputs.items():
            alike[key].append(pod_class)
        found: dict[bytes, list[PodClass]] = {}
        for pod_class, applied in applications:
            if (key := inputs[pod_class]) not in found:
                found[key] = _helpers_of(pod_class.pods[0], applied, alike.values())
            if found[key]:
                pod_class.helpers[applied] = found[key]


def _helpers_of(pod: Pod, applied: AppliedFilter, groups: Iterable[list[PodClass]]) -> list[PodClass]:
    with blame(applied.plugin):
        helping = [group for group in groups if applied.rule.helped_by(pod, group[-1].pods[-1])]
    helpers = [pod_class for group in helping for pod_class in group]
    for helper in helpers:
        helper.helps = True
    return helpers


class Anchor(NamedTuple):
    """A running member, whose topology domain others must join. Only parts need to know its pod sets and its index."""

    node: str
    sets: tuple[str, ...] = ()
    pod_index: PodIndex | None = None


@dataclass(eq=False)
class PlacementRequest:
    """The pods to place, and how many of them must fit.

    Attributes:
        pod_classes: Never changed. A search counts its placements in the copies that `fresh` makes.
        shortfall: How many pods must start together in each pod set. It is empty for one pod alone.
        anchors: The workload's other members, if it has a topology.
        exempt: The pod sets that the topology does not apply to.
        room_for: Only for a slice: how many more pods it will have, which may be more than are here yet.
    """

    pod_classes: Sequence[PodClass]
    shortfall: Mapping[str, int]
    topology: Topology | None = None
    anchors: tuple[Anchor, ...] = ()
    exempt: tuple[str, ...] = ()
    room_for: int = 0

    @property
    def has_parts(self) -> bool:
        """Whether some of its pods need a domain of their own: see `parts.py`."""
        return self.topology is not None and self.topology.has_parts

    @lazy
    def signature(self) -> Hashable:
        """A cache key: requests with equal signatures fit or fail together."""
        pod_classes = ((pod_class.shape, pod_class.sets, len(pod_class.pods)) for pod_class in self.pod_classes)
        indexes = tuple(map(index_of, self.pods())) if self.has_parts else ()
        return (tuple(self.shortfall.items()), self.topology, self.anchors, self.exempt, indexes, *pod_classes)

    @lazy
    def confined(self) -> "PlacementRequest":
        """The part that the topology applies to. A request with exempt sets always needs all of its pods."""
        if not self.exempt:
            return self
        pod_classes = [each for each in self.pod_classes if each.sets[0] not in self.exempt]
        shortfall = {WHOLE: sum(len(each.pods) for each in pod_classes)}
        return PlacementRequest(pod_classes, shortfall, self.topology, self.anchors)

    @property
    def missing(self) -> Mapping[str, int]:
        return self.shortfall or {WHOLE: 1}

    @property
    def size(self) -> int:
        """The least number of pods that must be placed."""
        return max(self.missing.values())

    def pods(self) -> Iterator[Pod]:
        return (pod for pod_class in self.pod_classes for pod in pod_class.pods)

    def samples(self) -> Iterator[Pod]:
        """Yield one pod of each class."""
        return (each.pods[0] for each in self.pod_classes)

    def rules(self) -> Iterator[Rule]:
        shapes = (pod_class.shape for pod_class in self.pod_classes)
        return (applied.rule for shape in shapes for applied in (*shape.prechecks, *shape.filters, *shape.allotters))

    def uses(self) -> set[str]:
        """Name the kinds and the slices that its rules read."""
        return set().union(*(names_of(rule.uses) for rule in self.rules()))

    def fresh(
        self, quota_filter: AppliedFilter | None = None, domain_filter: AppliedFilter | None = None
    ) -> list[PodClass]:
        """Return copies of the classes for one search, with these filters added."""
        pod_classes = []
        for each in self.pod_classes:
            more = tuple(filter(None, (quota_filter, None if each.sets[0] in self.exempt else domain_filter)))
            shape = replace(each.shape, filters=(*each.shape.filters, *more)) if more else each.shape
            pod_classes.append(PodClass(shape, each.sets, each.pods))
        return pod_classes

    def minimum(self, resource: str = "pods", *, largest: bool = False) -> list[Pod]:
        """Choose the members that meet the minimum with the least or the most of a resource, innermost sets first."""
        members = [(pod, pod_class.sets) for pod_class in self.pod_classes for pod in pod_class.pods]
        members.sort(key=lambda member: cost_of(member[0]).get(resource, 0), reverse=largest)
        depths = {name: len(each.sets) - at for each in self.pod_classes for at, name in enumerate(each.sets)}
        missing, chosen = Counter(self.missing), dict[str, Pod]()
        for name in sorted(missing, key=lambda name: -depths.get(name, 0)):
            for pod, sets in members:
                if missing[name] > 0 and name in sets and pod.name not in chosen:
                    missing.subtract(sets)
                    chosen[pod.name] = pod
        return list(chosen.values())

    def needed_of(self, pod_class: PodClass) -> int:
        """Return how many of the class must start, even if all the others do."""
        others = [other for other in self.pod_classes if other is not pod_class]
        return max(
            self.missing.get(name, 0) - sum(len(other.pods) for other in others if name in other.sets)
            for name in pod_class.sets
        )

    @property
    def requests(self) -> Resources:
        """The least quota that it could take, resource by resource."""
        return self._least if self.shortfall else cost_of(self.pod_classes[0].pods[0])

    @lazy
    def most(self) -> Resources:
        """The quota that all of its pods together would take."""
        return total_cost(self.pods())

    @lazy
    def largest(self) -> Resources:
        """The most quota that the pods that start together could take, resource by resource."""
        return self._of_minimum(largest=True) if self.shortfall else self.requests

    @lazy
    def _least(self) -> Resources:
        return self._of_minimum(largest=False)

    def _of_minimum(self, *, largest: bool) -> Resources:
        if self.size >= sum(len(pod_class.pods) for pod_class in self.pod_classes):
            return self.most
        chosen = ((name, self.minimum(name, largest=largest)) for name in self.most)
        return {name: amount for name, pods in chosen if (amount := total_cost(pods).get(name, 0))}
