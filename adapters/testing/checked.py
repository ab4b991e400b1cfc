"""The simulator for a plugin's tests. It brings out the faults that a controller would survive in silence."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from moorage.adapters.manifests import read_manifests
from moorage.adapters.registry import installed
from moorage.adapters.testing.audit import contradiction
from moorage.adapters.testing.scenario import Item, Result, manifests, policy_with, refuse, run
from moorage.core.counters import plugin_failures
from moorage.core.errors import MoorageError
from moorage.core.framework.hookspecs import PROJECT
from moorage.core.policy import Policy
from moorage.core.simulation.manifest import Manifest, manifests_of

_MOST_SHOWN = 40


class CheckedSimulator:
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
            outsiders = _outsiders(policy)
            with _logged_errors():
                if found := contradiction(scenario, policy, outsiders):
                    raise AssertionError(found)
            result = _run_without_faults(scenario, policy)
        except MoorageError as error:
            # The fault is in the input or in its cause, and not in our frames.
            raise error.with_traceback(None) from error.__cause__
        self._show("\n".join([f"Plugins that are not built in: {', '.join(outsiders) or 'none'}", *_table(result)]))
        return result

    def _read(self, objects: Iterable[Item | Iterable[Item] | str | PathLike[str]]) -> Iterator[Manifest]:
        for number, each in enumerate(objects, start=1):
            if isinstance(each, str | PathLike):
                yield from read_manifests([self._directory / each], refuse)
            else:
                yield from manifests_of(manifests([each]), f"argument {number}")


def _run_without_faults(scenario: list[Manifest], policy: Policy) -> Result:
    """A plugin that raises leaves its pod waiting, which a test could take for the refusal that it expects."""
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
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException | None] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.errors.append(record.exc_info[1])


@contextmanager
def _logged_errors() -> Iterator[list[BaseException | None]]:
    """They are kept from the test's own log, which would repeat a traceback for each retry."""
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


def _outsiders(policy: Policy) -> list[str]:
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
