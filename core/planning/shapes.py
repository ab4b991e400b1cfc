"""A pod's shape: the rules that apply to it, and its values of the fields that they read."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec

from moorage.core.errors import PluginError
from moorage.core.extensions.rules import (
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


@dataclass(frozen=True, slots=True, eq=False)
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


class Shapes:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._rules: Contributed[Rule] = (*policy.prechecks, *policy.filters, *policy.scorers, *policy.allotters)
        self._conditional = [(plugin, rule, rule.when) for plugin, rule in self._rules if rule.when]
        # A filter that looks at other pods can tell two pods apart even if it applies to neither.
        self._always_read = _fields_read(rule for _, rule in policy.filters if rule.depends is not Depends.NODE)
        self._fields: dict[tuple[Rule, ...], tuple[str, ...]] = {}
        self._interned: WeakValueDictionary[tuple[tuple[Rule, ...], bytes], Shape] = WeakValueDictionary()
        self._recent: deque[Shape] = deque(maxlen=_RECENT_SHAPES)

    def of(self, pod: Pod, selected_label_keys: frozenset[str]) -> Shape:
        exempt = self._rules_not_for(pod)
        if (fields := self._fields.get(exempt)) is None:
            read = _fields_read(rule for _, rule in self._rules if rule not in exempt)
            fields = self._fields[exempt] = tuple(sorted(read | self._always_read))
        key = (exempt, _inputs(pod, fields, selected_label_keys))
        if (shape := self._interned.get(key)) is None:
            shape = self._interned[key] = self._new_shape(pod, exempt, selected_label_keys)
            self._recent.append(shape)
        return shape

    def _new_shape(self, pod: Pod, exempt: tuple[Rule, ...], label_keys: frozenset[str]) -> Shape:
        def applied(rules: Contributed[R]) -> tuple[Applied[R], ...]:
            fitting = ((plugin, rule) for plugin, rule in rules if rule not in exempt)
            return tuple(Applied(plugin, rule, _cache_key(rule, pod, label_keys)) for plugin, rule in fitting)

        policy = self._policy
        return Shape(
            applied(policy.prechecks), applied(policy.filters), applied(policy.scorers), applied(policy.allotters)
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


def _cache_key(rule: Rule, pod: Pod, selected_label_keys: frozenset[str]) -> tuple[Rule, bytes] | None:
    if rule.reads is None or not isinstance(rule, NodeRule) or rule.depends not in (Depends.NODE, Depends.LOAD):
        return None
    return rule, _inputs(pod, rule.reads, selected_label_keys)


def _inputs(pod: Pod, fields: Iterable[str], selected_label_keys: frozenset[str]) -> bytes:
    selected = {key: value for key, value in pod.labels.items() if key in selected_label_keys}
    return _encode([selected if field == SELECTED_LABELS else getattr(pod, field) for field in fields])
