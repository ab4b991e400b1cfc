"""A pod's shape: the rules that apply to it, and its values of the fields that those rules read.

Pods of one shape get the same answers from every rule, so they share cached answers, and fit or fail together.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec

from moorage.core.errors import PluginError
from moorage.core.framework.rules import (
    SELECTED_LABELS,
    Allotter,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Filter,
    NodeRule,
    Precheck,
    Rule,
    Scorer,
)
from moorage.core.model.pod import Pod
from moorage.core.policy import Contributed, Policy

R = TypeVar("R", bound=Rule, covariant=True)

_ALL_FIELDS = Pod.__struct_fields__
_RECENT_SHAPES = 1024

_encode: Callable[[Any], bytes] = msgspec.msgpack.Encoder(order="deterministic").encode


@dataclass(slots=True, eq=False)
class Applied(Generic[R]):
    """A plugin's rule as it applies to one shape.

    `cache_key` is the rule and what it reads of the pod, or None if its answers cannot be cached node by node.
    """

    plugin: str
    rule: R
    cache_key: tuple[Rule, bytes] | None


AppliedFilter = Applied[Filter | ArrayFilter]
AppliedScorer = Applied[Scorer | ArrayScorer]


@dataclass(frozen=True, eq=False)
class Shape:
    """The rules for some interchangeable pods. Shapes are interned, so they compare by identity.

    `is_declared`: each of the rules says what it reads of the pod and of the cluster.
    """

    prechecks: tuple[Applied[Precheck], ...]
    filters: tuple[AppliedFilter, ...]
    scorers: tuple[AppliedScorer, ...]
    allotters: tuple[Applied[Allotter], ...] = ()
    is_declared: bool = False


@dataclass(frozen=True, eq=False)
class _RuleSet:
    """The rules that apply to a pod, by their `when`. Many shapes share one.

    Attributes:
        fields: The fields of a pod that tell its shapes apart.
        cached: The rules whose answers can be cached node by node, each with the fields that it reads.
    """

    fields: tuple[str, ...]
    cached: Mapping[Rule, Iterable[str]]
    prechecks: Contributed[Precheck]
    filters: Contributed[Filter | ArrayFilter]
    scorers: Contributed[Scorer | ArrayScorer]
    allotters: Contributed[Allotter]

    def shape(self, pod: Pod, label_keys: frozenset[str]) -> Shape:
        keys = {rule: (rule, _inputs(pod, reads, label_keys)) for rule, reads in self.cached.items()}

        def applied(rules: Contributed[R]) -> tuple[Applied[R], ...]:
            return tuple([Applied(plugin, rule, keys.get(rule)) for plugin, rule in rules])

        is_declared = all(rule.reads is not None and rule.depends for _, rule in (*self.filters, *self.scorers))
        return Shape(
            applied(self.prechecks), applied(self.filters), applied(self.scorers), applied(self.allotters), is_declared
        )


class Shapes:
    """Gives each pod its shape. A shape lives while it is in use, or is one of the most recent."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rules: Contributed[Rule] = (*policy.prechecks, *policy.filters, *policy.scorers, *policy.allotters)
        self._conditional = [(plugin, rule, rule.when) for plugin, rule in self._rules if rule.when]
        # A filter that looks at other pods can tell two pods apart even if it applies to neither.
        self._always_read = _fields_read(rule for _, rule in policy.filters if rule.depends is not Depends.NODE)
        self._rule_sets: dict[tuple[Rule, ...], _RuleSet] = {}
        self._interned: WeakValueDictionary[tuple[_RuleSet, bytes], Shape] = WeakValueDictionary()
        self._recent: deque[Shape] = deque(maxlen=_RECENT_SHAPES)

    def of(self, pod: Pod, selected_label_keys: frozenset[str]) -> Shape:
        exempt = self._rules_not_for(pod)
        if (rule_set := self._rule_sets.get(exempt)) is None:
            rule_set = self._rule_sets[exempt] = self._new_rule_set(exempt)
        key = (rule_set, _inputs(pod, rule_set.fields, selected_label_keys))
        if (shape := self._interned.get(key)) is None:
            shape = self._interned[key] = rule_set.shape(pod, selected_label_keys)
            self._recent.append(shape)
        return shape

    def _new_rule_set(self, exempt: tuple[Rule, ...]) -> _RuleSet:
        def applying(rules: Contributed[R]) -> Contributed[R]:
            return tuple((plugin, rule) for plugin, rule in rules if rule not in exempt)

        policy, rules = self._policy, [rule for _, rule in applying(self._rules)]
        return _RuleSet(
            tuple(sorted(_fields_read(rules) | self._always_read)),
            {rule: rule.reads for rule in rules if rule.reads is not None and _is_local(rule)},
            applying(policy.prechecks),
            applying(policy.filters),
            applying(policy.scorers),
            applying(policy.allotters),
        )

    def _rules_not_for(self, pod: Pod) -> tuple[Rule, ...]:
        exempt = []
        for plugin, rule, when in self._conditional:
            try:
                if not when(pod):
                    exempt.append(rule)
            except Exception as error:
                raise PluginError(plugin, error) from error
        return tuple(exempt)


def _fields_read(rules: Iterable[Rule]) -> set[str]:
    return {field for rule in rules for field in (_ALL_FIELDS if rule.reads is None else rule.reads)}


def inputs_of(rule: Rule, pod: Pod, selected_label_keys: frozenset[str]) -> bytes:
    """Encode what the rule reads of the pod. Pods with equal bytes look the same to it."""
    return _inputs(pod, _ALL_FIELDS if rule.reads is None else rule.reads, selected_label_keys)


def _is_local(rule: Rule) -> bool:
    """Say whether the rule's answer for a node depends on no other node."""
    return isinstance(rule, NodeRule) and rule.depends in (Depends.NODE, Depends.LOAD)


def _inputs(pod: Pod, fields: Iterable[str], label_keys: frozenset[str]) -> bytes:
    return _encode([_selected(pod, label_keys) if name == SELECTED_LABELS else getattr(pod, name) for name in fields])


def _selected(pod: Pod, label_keys: frozenset[str]) -> dict[str, str]:
    return {key: pod.labels[key] for key in label_keys.intersection(pod.labels)}
