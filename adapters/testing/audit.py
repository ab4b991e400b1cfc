"""Finds rules that read more than they declare, and so would be given stale answers by the cache.

Each is stripped of its declarations, so that it is asked every time. Two answers to what it declares to be the same
question prove it wrong. Comparing the outcomes with and without the cache would not: the planner may use a declaration
to search better.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moorage.adapters.testing.scenario import run
from moorage.core.framework.plugin import StateSlice
from moorage.core.framework.rules import (
    SELECTED_LABELS,
    ArrayFilter,
    ArrayScorer,
    Depends,
    Filter,
    Precheck,
    Refusal,
    Scorer,
)
from moorage.core.framework.view import View
from moorage.core.model.objects import NAMESPACE
from moorage.core.model.pod import Pod
from moorage.core.nodes.arrays import NodeInfo, Nodes
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.policy import Contributed, Policy
from moorage.core.simulation.manifest import Manifest

Audited = Precheck | Filter | ArrayFilter | Scorer | ArrayScorer
R = TypeVar("R", bound=Audited)


class _Contradiction(BaseException):
    """Ends a run that an impure rule could keep from ever settling. The planner would survive an Exception."""


def contradiction(scenario: Iterable[Manifest], policy: Policy, plugins: Collection[str]) -> str | None:
    """Describe the first answer of these plugins that belies its rule's declarations."""
    audited = dataclasses.replace(
        policy,
        prechecks=_stand_ins(policy.prechecks, plugins),
        filters=_stand_ins(policy.filters, plugins),
        scorers=_stand_ins(policy.scorers, plugins),
    )
    try:
        if audited != policy:
            run(scenario, audited)
    except _Contradiction as found:
        return str(found)
    return None


def _stand_ins(rules: Contributed[R], plugins: Collection[str]) -> Contributed[R]:
    def stand_in(plugin: str, rule: R) -> R:
        if plugin not in plugins or rule.reads is None or not (isinstance(rule, Precheck) or rule.depends):
            return rule
        return dataclasses.replace(rule, reads=None, **_Auditor(plugin, rule).replacements())

    return tuple((plugin, stand_in(plugin, rule)) for plugin, rule in rules)


class _Answer(NamedTuple):
    value: object
    pod: str
    time: float

    def __str__(self) -> str:
        return f"{getattr(self.value, 'reason', self.value)!r} for {self.pod} at {self.time:g} s"


class _Auditor:
    def __init__(self, plugin: str, rule: Audited) -> None:
        self._plugin = plugin
        self._rule: Any = rule
        self._answers: dict[int, _Answer] = {}

    def replacements(self) -> dict[str, Any]:
        match self._rule:
            case Precheck():
                return {"check": self._precheck}
            case Filter():
                return {"check": self._of_one, "depends": None}
            case Scorer():
                return {"score": self._of_one, "depends": None}
            case ArrayFilter():
                return {"check": self._array_filter, "depends": None}
        return {"score": self._array_scorer, "depends": None}

    def _precheck(self, pod: Pod, view: View) -> object:
        answer = self._rule.check(pod, view)
        self._note(pod, view, [(None, answer)])
        return answer

    def _of_one(self, pod: Pod, info: NodeInfo, view: View) -> object:
        answer = (self._rule.check if isinstance(self._rule, Filter) else self._rule.score)(pod, info, view)
        self._note(pod, view, [(info, answer)])
        return answer

    def _array_filter(self, pod: Pod, nodes: Nodes, view: View) -> list[tuple[Refusal, Mask]]:
        masks = list(self._rule.check(pod, nodes, view))
        first = (next((refusal for refusal, mask in masks if mask[row]), None) for row in range(len(nodes)))
        self._note(pod, view, zip(nodes, first, strict=True))
        return masks

    def _array_scorer(self, pod: Pod, nodes: Nodes, view: View) -> IntArray | None:
        scores: IntArray | None = self._rule.score(pod, nodes, view)
        each = [0] * len(nodes) if scores is None else np.asarray(scores).tolist()
        self._note(pod, view, zip(nodes, each, strict=True))
        return scores

    def _note(self, pod: Pod, view: View, answers: Iterable[tuple[NodeInfo | None, object]]) -> None:
        shared = hash(repr(self._declared(pod, view)))
        for info, value in answers:
            of_node = info.node if info and self._rule.depends is Depends.NODE else info
            answer = _Answer(value, pod.name, view.time)
            earlier = self._answers.setdefault(hash((shared, repr(of_node))), answer)
            if earlier.value != value:
                raise _Contradiction(
                    f"plugin {self._plugin} reads more than it declares, or is not pure: "
                    f"{f'on {info.node.name}, ' if info else ''}its {type(self._rule).__name__} "
                    f"gave {earlier} and {answer}"
                )

    def _declared(self, pod: Pod, view: View) -> list[object]:
        """It may take in more than was declared, which can hide a fault but never invents one."""
        rule = self._rule
        known: list[object] = [getattr(pod, "labels" if field == SELECTED_LABELS else field) for field in rule.reads]
        known += [view.slice(used) if isinstance(used, StateSlice) else view.objects(used) for used in rule.uses]
        if getattr(rule, "depends", None) is Depends.TOPOLOGY:
            known += [list(view.nodes), view.pods(), view.objects(NAMESPACE)]
        return known
