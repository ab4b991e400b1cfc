"""squeue's rows, and the % fields of its formats."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from moorage.core.errors import MoorageError
from moorage.core.model.quantity import parse_amount, parse_seconds
from moorage.integrations.kjob import keys as kjob
from moorage.integrations.kjob.pods import Manifest, annotations, condition, labels, ran_between, seconds_at
from moorage.integrations.kjob.status import nodes_of, queue_of
from moorage.integrations.shared.gpus import GPU
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.elements import ACTIVE, Element, State, array_of, element_id, id_of
from moorage.integrations.slurm.request import format_indexes

DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"

START_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"

_WITH_A_REASON = (State.PENDING, State.FAILED, State.TIMEOUT, State.OUT_OF_MEMORY)


class Row(NamedTuple):
    """A row of squeue: one element, or the first of several that wait.

    Attributes:
        indexes: As in 4 or [5-9%2]. Empty outside an array.
        expected: When it should start, if it waits and that was asked for.
    """

    element: Element
    indexes: str
    now: float
    expected: float | None = None

    @property
    def job(self) -> Manifest:
        return self.element.job

    @property
    def span(self) -> tuple[float | None, float | None]:
        """When it started and ended. Where its pods are gone, the Job tells what it can."""
        element = self.element
        if element.state is State.PENDING:
            return None, None
        start, end = ran_between(element.pods)
        start = start or (element.run.start if element.run else None)
        end = end or (element.run.end if element.run and element.state not in ACTIVE else None) or None
        verdict = (
            condition(self.job, "FailureTarget") or condition(self.job, "Failed") or condition(self.job, "Complete")
        )
        if not end and element.state not in ACTIVE and (at := verdict.get("lastTransitionTime")):
            end = seconds_at(at)
        if not start and end and element.state is State.TIMEOUT and self.limit:
            start = max(end - self.limit, self.submitted)
        return start, end

    @property
    def submitted(self) -> float:
        return seconds_at(self.job["metadata"]["creationTimestamp"])

    @property
    def used(self) -> float:
        start, end = self.span
        return 0 if start is None else max((end or self.now) - start, 0)

    @property
    def limit(self) -> float | None:
        with suppress(ValueError):
            stated = annotations(self.job).get(kjob.TIME_LIMIT) or labels(self.job).get(kjob.MAX_SECONDS, "")
            return parse_seconds(stated)
        return None

    @property
    def end(self) -> float | None:
        start, end = self.span
        start = start or self.expected
        return end or (start + self.limit if start and self.limit else None)

    @property
    def hosts(self) -> list[str]:
        placed = () if self.element.state is State.PENDING else self.element.pods
        hosts = [pod["spec"]["nodeName"] for pod in placed if pod["spec"].get("nodeName")]
        return self.element.run.hosts if self.element.run else hosts

    def field(self, letter: str) -> str:
        """Return what squeue prints for this letter of a format."""
        return str(_FIELDS[letter][1](self))

    def asks(self, resource: str) -> int:
        """Return how much of the resource it requests on each node."""
        stated = (each.get("resources", {}) for each in self.job["spec"]["template"]["spec"]["containers"])
        amounts = ((each.get("limits", {}) | each.get("requests", {})).get(resource, 0) for each in stated)
        return sum(parse_amount(resource, amount) for amount in amounts)


def rows_of(elements: Sequence[Element], now: float, *, fold: bool) -> Iterator[Row]:
    """Yield the rows of one job's elements. With `fold`, those that wait share one."""
    array = array_of(elements[0].job) if elements else None
    folded = [each for each in elements if each.state is State.PENDING] if array and fold else []
    if array and folded:
        listed = format_indexes(each.array_index or 0 for each in folded)
        yield Row(folded[0], f"[{listed}%{array.throttle}]" if array.throttle else f"[{listed}]", now)
    for each in elements:
        if not (folded and each.state is State.PENDING):
            yield Row(each, "" if each.array_index is None else str(each.array_index), now)


def clock(seconds: float | None) -> str:
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def host_list(hosts: Iterable[str]) -> str:
    """Write gpu01, gpu02 and gpu04 as gpu[01-02,04]."""
    stems = {host: host.rstrip("0123456789") for host in hosts}
    ordered = sorted(stems, key=lambda host: (stems[host], len(host), host))
    lists = []
    for (stem, _), group in itertools.groupby(ordered, key=lambda host: (stems[host], host == stems[host])):
        runs: list[list[str]] = []
        for number in (host.removeprefix(stem) for host in group):
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1].append(number)
            else:
                runs.append([number])
        ranges = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs)
        lists.append(f"{stem}[{ranges}]" if runs[1:] or runs[0][1:] else stem + ranges)
    return ",".join(lists)


def _date(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(seconds)) if seconds else "N/A"


def _raw_id(row: Row) -> int:
    array = None if "[" in row.indexes else array_of(row.job)
    return element_id(row.job, row.element.position, len(array.indexes)) if array else id_of(row.job)


def _memory(row: Row) -> str:
    mebibytes = math.ceil(row.asks("memory") / 2**20)
    return f"{mebibytes}M" if mebibytes % 1024 else f"{mebibytes // 1024}G" if mebibytes else "0"


def _where_or_why(row: Row) -> str:
    return f"({row.element.reason or None})" if row.element.state in _WITH_A_REASON else host_list(row.hosts)


_FIELDS: dict[str, tuple[str, Callable[[Row], object]]] = {
    "A": ("JOBID", _raw_id),
    "b": ("TRES_PER_NODE", lambda row: f"gres/gpu:{gpus}" if (gpus := row.asks(GPU)) else "N/A"),
    "B": ("EXEC_HOST", lambda row: next(iter(row.hosts), "n/a")),
    "C": ("CPUS", lambda row: nodes_of(row.job) * max(math.ceil(row.asks("cpu") / 1000), 1)),
    "D": ("NODES", lambda row: nodes_of(row.job)),
    "e": ("END_TIME", lambda row: _date(row.end)),
    "F": ("ARRAY_JOB_ID", lambda row: id_of(row.job)),
    "i": ("JOBID", lambda row: f"{id_of(row.job)}_{row.indexes}".rstrip("_")),
    "j": ("NAME", lambda row: annotations(row.job).get(keys.JOB_NAME, "")),
    "K": ("ARRAY_TASK_ID", lambda row: row.indexes.strip("[]") or "N/A"),
    "l": ("TIME_LIMIT", lambda row: clock(row.limit)),
    "L": ("TIME_LEFT", lambda row: clock(row.limit and max(row.limit - row.used, 0))),
    "m": ("MIN_MEMORY", _memory),
    "M": ("TIME", lambda row: clock(row.used)),
    "N": ("NODELIST", lambda row: host_list(row.hosts)),
    "o": ("COMMAND", lambda row: annotations(row.job).get(kjob.SCRIPT, "(null)")),
    "P": ("PARTITION", lambda row: queue_of(row.job) or "default"),
    "r": ("REASON", lambda row: row.element.reason or None),
    "R": ("NODELIST(REASON)", _where_or_why),
    "S": ("START_TIME", lambda row: _date(row.span[0] or row.expected)),
    "t": ("ST", lambda row: row.element.state.value),
    "T": ("STATE", lambda row: row.element.state.name),
    "u": ("USER", lambda row: annotations(row.job).get(keys.USER, "")),
    "V": ("SUBMIT_TIME", lambda row: _date(row.submitted)),
    "Y": ("SCHEDNODES", lambda row: "(null)"),
}
_FIELD = re.compile(r"%(\.?)([0-9]{0,4})(all|.?)", re.DOTALL)
_NEVER_CUT = "NR"


class Format:
    """A format of squeue, such as `%.18i %R`."""

    def __init__(self, text: str, escape: Callable[[str], str]) -> None:
        """Each value goes through `escape` before it is measured."""
        for match in _FIELD.finditer(text):
            if match[3] not in (*_FIELDS, "%"):
                raise MoorageError(f"the format has {match[0]!r}, but the fields are %{' %'.join(_FIELDS)}")
        self._text = text
        self._escape = escape

    def header(self) -> str:
        return self._fill(lambda letter: _FIELDS[letter][0])

    def line(self, row: Row) -> str:
        return self._fill(lambda letter: self._escape(row.field(letter)))

    def _fill(self, value_of: Callable[[str], str]) -> str:
        def cell(match: re.Match[str]) -> str:
            right, width, letter = match[1], int(match[2] or 0), match[3]
            value = "%" if letter == "%" else value_of(letter)
            value = value[:width] if width and letter not in _NEVER_CUT else value
            return value.rjust(width) if right else value.ljust(width)

        return _FIELD.sub(cell, self._text)
