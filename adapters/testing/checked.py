"""The simulator for a plugin's tests. It brings out the faults that a controller would survive in silence.

Finds rules that read more than they declare, and so would be given stale answers by the cache.

Each is stripped of its declarations, so that it is asked every time. Two answers to what it declares to be the same
question prove it wrong. Comparing the outcomes with and without the cache would not: the planner may use a declaration
to search better.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moorage.adapters.manifests import read_manifests
from moorage.adapters.registry import installed
from moorage.adapters.testing.scenario import Item, Result, manifests, policy_with, refuse, run
from moorage.core.counters import plugin_failures
from moorage.core.errors import MoorageError
from moorage.core.framework import rules
from moorage.core.framework.hookspecs import PROJECT
from moorage.core.framework.plugin import StateSlice
from moorage.core.framework.rules import ArrayFilter, ArrayScorer, Depends, Filter, Precheck, Refusal, Scorer
from moorage.core.framework.view import View
from moorage.core.model.objects import NAMESPACE
from moorage.core.model.pod import Pod
from moorage.core.nodes.arrays import NodeInfo, Nodes
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.policy import Contributed, Policy
from moorage.core.simulation.manifest import Manifest, manifests_of

_MOST_SHOWN = 40


class CheckedSimulator:
    """Simulates, and fails the test if a plugin raises, or reads more than it declares."""

    def __init__(self, directory: Path, show: Callable[[str], None]) -> None:
        self._directory = directory
        self._show = show

    def __call__(
        self,
        *objects: Item | Iterable[Item] | str | PathLike[str],
        config: Mapping[str, Any] | None = None,
        plugins: Mapping[str, object] | None = None,
    ) -> Result:
        """As `simulate`, and it takes files and folders too, by their path from the test's own folder."""
        __tracebackhide__ = True
        try:
            scenario, policy = list(self._read(objects)), policy_with(config, plugins)
            third_party = _third_party_plugins(policy)
            with _logged_errors():
                if found := contradiction(scenario, policy, third_party):
                    raise AssertionError(found)
            result = _run_without_faults(scenario, policy)
        except MoorageError as error:
            # The fault is in the input or in its cause, and not in our frames.
            raise error.with_traceback(None) from error.__cause__
        self._show("\n".join([f"Plugins that are not built in: {', '.join(third_party) or 'none'}", *_table(result)]))
        return result

    def _read(self, objects: Iterable[Item | Iterable[Item] | str | PathLike[str]]) -> Iterator[Manifest]:
        for number, each in enumerate(objects, start=1):
            if isinstance(each, str | PathLike):
                yield from read_manifests([self._directory / each], refuse)
            else:
                yield from manifests_of(manifests([each]), f"argument {number}")


def _run_without_faults(scenario: list[Manifest], policy: Policy) -> Result:
    """Run, and raise if a plugin did. Its pod would wait, which a test could take for the refusal it expects."""
    __tracebackhide__ = True
    before = plugin_failures.copy()
    with _logged_errors() as errors:
        result = run(scenario, policy)
    if failed := plugin_failures - before:
        error = next(iter(errors), None)
        detail = f": {type(error).__name__}: {error}" if error else ""
        raise AssertionError(f"plugin {next(iter(failed))} failed{detail}") from error
    return result


class _ErrorCollector(logging.Handler):
    """Keeps the exceptions of the records that are logged."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException | None] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.errors.append(record.exc_info[1])


@contextmanager
def _logged_errors() -> Iterator[list[BaseException | None]]:
    """Collect the exceptions that core logs. They are kept from the test's log, which would repeat them at each
    retry.
    """
    core, collector = logging.getLogger("moorage.core"), _ErrorCollector()
    level, propagate = core.level, core.propagate
    core.setLevel(logging.DEBUG)
    core.propagate = False
    core.addHandler(collector)
    try:
        yield collector.errors
    finally:
        core.removeHandler(collector)
        core.propagate = propagate
        core.setLevel(level)


def _third_party_plugins(policy: Policy) -> list[str]:
    built_in = {name for name, point in installed().items() if point.dist and point.dist.name == PROJECT}
    return [plugin.name for plugin in policy.record.plugins if plugin.name not in built_in]


def _table(result: Result) -> Iterator[str]:
    pods = list(result.nodes)
    for pod in pods[:_MOST_SHOWN]:
        entry = result[pod]
        fate = f"starts on {entry.node} at {entry.started:g} s" if entry.node else "never starts"
        yield f"{pod} {fate}" + (f": {entry.reason}: {entry.message}" if entry.reason else "")
    if len(pods) > _MOST_SHOWN:
        yield f"and {len(pods) - _MOST_SHOWN} more"


Audited = Precheck | Filter | ArrayFilter | Scorer | ArrayScorer
R = TypeVar("R", bound=Audited)


class _Contradiction(BaseException):
    """Ends a run that an impure rule could keep from ever settling. The planner would survive an Exception."""


def contradiction(scenario: Iterable[Manifest], policy: Policy, plugins: Collection[str]) -> str | None:
    """Describe the first answer of these plugins that contradicts its rule's declarations, if there is one."""
    audited = dataclasses.replace(
        policy,
        prechecks=_audited(policy.prechecks, plugins),
        filters=_audited(policy.filters, plugins),
        scorers=_audited(policy.scorers, plugins),
    )
    try:
        if audited != policy:
            run(scenario, audited)
    except _Contradiction as found:
        return str(found)
    return None


def _audited(given: Contributed[R], plugins: Collection[str]) -> Contributed[R]:
    """Replace these plugins' cached rules with audited ones."""

    def audited(plugin: str, rule: R) -> R:
        if plugin not in plugins or rule.reads is None or not (isinstance(rule, Precheck) or rule.depends):
            return rule
        return dataclasses.replace(rule, reads=None, **_Auditor(plugin, rule).replacements())

    return tuple((plugin, audited(plugin, rule)) for plugin, rule in given)


class _Answer(NamedTuple):
    """What a rule returned, for which pod, and when."""

    value: object
    pod: str
    time: float

    def __str__(self) -> str:
        return f"{getattr(self.value, 'reason', self.value)!r} for {self.pod} at {self.time:g} s"


class _Auditor:
    """Wraps one rule, and remembers its answers by the inputs that it declares."""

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
        """Return the rule's declared inputs. It may return more, which can hide a fault but never invents one."""
        rule = self._rule
        known: list[object] = [
            getattr(pod, "labels" if field == rules.SELECTED_LABELS else field) for field in rule.reads
        ]
        known += [view.slice(used) if isinstance(used, StateSlice) else view.objects(used) for used in rule.uses]
        if getattr(rule, "depends", None) is Depends.TOPOLOGY:
            known += [list(view.nodes), view.pods(), view.objects(NAMESPACE)]
        return known
