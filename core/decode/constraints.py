"""Decodes a pod's affinity and spread constraints, and refuses those that are too large to place cheaply."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import msgspec

from moorage.core.decode.metadata import Wire
from moorage.core.model.limits import MOST_ENTRIES, MOST_VALUES, at_most
from moorage.core.model.pod import AffinityTerm, NodePreference, SpreadConstraint
from moorage.core.model.selectors import NodeTerm, Requirement, Selector

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Weight = Annotated[int, msgspec.Meta(ge=1, le=100)]
InclusionPolicy = Literal["Honor", "Ignore"]


class LabelSelector(Wire):
    """A label selector as Kubernetes writes it, for schemas."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def __post_init__(self) -> None:
        for requirement in self.match_expressions:
            if requirement.operator in ("Gt", "Lt", "Spells") or not requirement.well_formed:
                raise ValueError(f"{requirement.key}: In and NotIn take values, Exists and DoesNotExist take none")

    def selector(self) -> Selector:
        return Selector(Selector.of(self.match_labels).requirements + self.match_expressions)


class NodeSelector(Wire):
    node_selector_terms: tuple[NodeTerm, ...] | None = None


class WeightedNodeTerm(Wire):
    weight: Weight
    preference: NodeTerm = NodeTerm()


class NodeAffinity(Wire):
    required: NodeSelector | None = msgspec.field(default=None, name=_REQUIRED)
    preferred: tuple[WeightedNodeTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class PodTerm(Wire):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None

    def term(self, namespace: str, *, anti: bool, weight: int | None) -> AffinityTerm:
        return AffinityTerm(
            topology_key=self.topology_key,
            selector=self.label_selector.selector() if self.label_selector else None,
            namespaces=self.namespaces if self.namespaces or self.namespace_selector else (namespace,),
            namespace_selector=self.namespace_selector.selector() if self.namespace_selector else None,
            anti=anti,
            weight=weight,
        )


class WeightedPodTerm(Wire):
    weight: Weight
    pod_affinity_term: PodTerm


class PodAffinity(Wire):
    required: tuple[PodTerm, ...] = msgspec.field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodTerm, ...] = msgspec.field(default=(), name=_PREFERRED)


class Affinity(Wire):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None

    def node_terms(self, node_selector: Mapping[str, str]) -> tuple[NodeTerm, ...] | None:
        """Combine the node selector and the required node affinity, as `Pod.node_terms` has them."""
        demanded = Selector.of(node_selector).requirements
        if self.node_affinity is None or self.node_affinity.required is None:
            return (NodeTerm(demanded),) if demanded else None
        # An empty term matches nothing, and must not come to match through the selector's requirements.
        terms = (term for term in self.node_affinity.required.node_selector_terms or () if term != NodeTerm())
        return tuple(NodeTerm(demanded + term.match_expressions, term.match_fields) for term in terms)

    def node_preferences(self) -> tuple[NodePreference, ...]:
        preferred = self.node_affinity.preferred if self.node_affinity else ()
        return tuple(NodePreference(term.weight, term.preference) for term in preferred)

    def pod_terms(self, namespace: str) -> Iterator[AffinityTerm]:
        for anti, terms in ((False, self.pod_affinity), (True, self.pod_anti_affinity)):
            if terms is not None:
                for required in terms.required:
                    yield required.term(namespace, anti=anti, weight=None)
                for preferred in terms.preferred:
                    yield preferred.pod_affinity_term.term(namespace, anti=anti, weight=preferred.weight)


class Spread(Wire):
    """An entry of `spec.topologySpreadConstraints`."""

    max_skew: Positive
    topology_key: str
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"]
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: Positive = 1
    node_affinity_policy: InclusionPolicy = "Honor"
    node_taints_policy: InclusionPolicy = "Ignore"

    def constraint(self, labels: Mapping[str, str]) -> SpreadConstraint:
        own = Selector.of({key: labels[key] for key in self.match_label_keys if key in labels}).requirements
        return SpreadConstraint(
            topology_key=self.topology_key,
            max_skew=self.max_skew,
            required=self.when_unsatisfiable == "DoNotSchedule",
            selector=Selector(self.label_selector.selector().requirements + own) if self.label_selector else None,
            min_domains=self.min_domains,
            honor_node_affinity=self.node_affinity_policy == "Honor",
            honor_taints=self.node_taints_policy == "Honor",
        )


def check_placement(node_selector: int, affinity: Affinity, spread: Sequence[Spread]) -> None:
    """Raise ValueError if a pod has too many rules or values. `node_selector` is the number of its labels.

    The JSON is counted, and not the model, which has a copy of the node selector in each required term.
    """
    nodes = affinity.node_affinity
    required = (nodes.required.node_selector_terms if nodes and nodes.required else None) or ()
    rules, values = node_selector * max(len(required), 1), 0
    terms = [*required, *(each.preference for each in (nodes.preferred if nodes else ()))]
    for count, requirements, names in (*map(_node_term_size, terms), *_pod_term_sizes(affinity, spread)):
        rules += max(count + len(requirements), 1)
        values += names + sum(len(each.values) for each in requirements)
    at_most(MOST_ENTRIES, rules, "rules in its node selector, affinity and spread constraints")
    at_most(MOST_VALUES, values, "values in its affinity and spread constraints")


# Of one term: how many labels it demands outright, its other requirements, and how many namespaces it names.
_Size = tuple[int, Sequence[Requirement], int]


def _node_term_size(term: NodeTerm) -> _Size:
    requirements = term.match_expressions + term.match_fields
    if any(each.operator == "Spells" for each in requirements):
        # This operator is our own, and costly. No API server keeps it out of a custom resource's templates.
        raise ValueError("Spells is no operator of node affinity")
    return 0, requirements, 0


def _pod_term_sizes(affinity: Affinity, spread: Sequence[Spread]) -> Iterator[_Size]:
    for side in filter(None, (affinity.pod_affinity, affinity.pod_anti_affinity)):
        for term in (*side.required, *(each.pod_affinity_term for each in side.preferred)):
            yield *_selector_sizes(term.label_selector, term.namespace_selector), len(term.namespaces)
    for constraint in spread:
        labels, requirements = _selector_sizes(constraint.label_selector)
        yield labels + len(constraint.match_label_keys), requirements, 0


def _selector_sizes(*selectors: LabelSelector | None) -> tuple[int, list[Requirement]]:
    given = [each for each in selectors if each]
    return sum(len(each.match_labels) for each in given), [one for each in given for one in each.match_expressions]
