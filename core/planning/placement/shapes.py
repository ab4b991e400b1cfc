"""A pod's shape: the rules that apply to it, and its values of the fields that they read."""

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
    """A rule as it applies to one shape."""

    plugin: str
    rule: R
    # The rule and what it reads of the pod, if its answers can be kept node by node.
    cache_key: tuple[Rule, bytes] | None


AppliedFilter = Applied[Filter | ArrayFilter]
AppliedScorer = Applied[Scorer | ArrayScorer]


@dataclass(frozen=True, eq=False)
class Shape:
    """Pods of one shape are interchangeable. Shapes are interned, so they compare by identity."""

    prechecks: tuple[Applied[Precheck], ...]
    filters: tuple[AppliedFilter, ...]
    scorers: tuple[AppliedScorer, ...]
    allotters: tuple[Applied[Allotter], ...] = ()


@dataclass(frozen=True, eq=False)
class _Family:
    """The shapes to which the same rules apply."""

    fields: tuple[str, ...]
    # What each of those rules reads whose answers can be kept node by node.
    cached: Mapping[Rule, Iterable[str]]
    prechecks: Contributed[Precheck]
    filters: Contributed[Filter | ArrayFilter]
    scorers: Contributed[Scorer | ArrayScorer]
    allotters: Contributed[Allotter]

    def shape(self, pod: Pod, label_keys: frozenset[str]) -> Shape:
        keys = {rule: (rule, _inputs(pod, reads, label_keys)) for rule, reads in self.cached.items()}

        def applied(rules: Contributed[R]) -> tuple[Applied[R], ...]:
            return tuple([Applied(plugin, rule, keys.get(rule)) for plugin, rule in rules])

        return Shape(applied(self.prechecks), applied(self.filters), applied(self.scorers), applied(self.allotters))


class Shapes:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rules: Contributed[Rule] = (*policy.prechecks, *policy.filters, *policy.scorers, *policy.allotters)
        self._conditional = [(plugin, rule, rule.when) for plugin, rule in self._rules if rule.when]
        # A filter that looks at other pods can tell two pods apart even if it applies to neither.
        self._always_read = _fields_read(rule for _, rule in policy.filters if rule.depends is not Depends.NODE)
        self._families: dict[tuple[Rule, ...], _Family] = {}
        self._interned: WeakValueDictionary[tuple[_Family, bytes], Shape] = WeakValueDictionary()
        self._recent: deque[Shape] = deque(maxlen=_RECENT_SHAPES)

    def of(self, pod: Pod, selected_label_keys: frozenset[str]) -> Shape:
        exempt = self._rules_not_for(pod)
        if (family := self._families.get(exempt)) is None:
            family = self._families[exempt] = self._new_family(exempt)
        key = (family, _inputs(pod, family.fields, selected_label_keys))
        if (shape := self._interned.get(key)) is None:
            shape = self._interned[key] = family.shape(pod, selected_label_keys)
            self._recent.append(shape)
        return shape

    def _new_family(self, exempt: tuple[Rule, ...]) -> _Family:
        def applying(rules: Contributed[R]) -> Contributed[R]:
            return tuple((plugin, rule) for plugin, rule in rules if rule not in exempt)

        policy, rules = self._policy, [rule for _, rule in applying(self._rules)]
        return _Family(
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
    return _inputs(pod, _ALL_FIELDS if rule.reads is None else rule.reads, selected_label_keys)


def _is_local(rule: Rule) -> bool:
    return isinstance(rule, NodeRule) and rule.depends in (Depends.NODE, Depends.LOAD)


def _inputs(pod: Pod, fields: Iterable[str], label_keys: frozenset[str]) -> bytes:
    return _encode([_selected(pod, label_keys) if name == SELECTED_LABELS else getattr(pod, name) for name in fields])


def _selected(pod: Pod, label_keys: frozenset[str]) -> dict[str, str]:
    return {key: pod.labels[key] for key in label_keys.intersection(pod.labels)}
