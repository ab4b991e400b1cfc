"""sacct's rows and fields. There is a row for each job or element, and none for its steps."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.kjob.status import nodes_of
from moorage.integrations.shared.gpus import GPU
from moorage.integrations.slurm.cancelling import is_cancelled
from moorage.integrations.slurm.columns import Row, rows_of
from moorage.integrations.slurm.elements import ACTIVE, Element, State, as_ranges

DEFAULT_FIELDS = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF_FIELDS = "JobID,State,ExitCode"
CLUSTER = "moorage"


def accounted(element: Element) -> Element:
    """Return the element in the state that sacct gives it, which is never COMPLETING."""
    if element.state is not State.COMPLETING:
        return element
    return element._replace(state=State.CANCELLED if is_cancelled(element.job) else State.RUNNING)


def accounting_rows(elements: Sequence[Element], now: float, *, fold: bool) -> list[Row]:
    """Return one job's rows. Those that wait come last, and their list has no steps, which submitit cannot read."""
    rows = sorted(rows_of(elements, now, fold=fold), key=lambda row: "[" in row.indexes)
    if rows and "[" in rows[-1].indexes:
        waiting = as_ranges([each.array_index or 0 for each in elements if each.state is State.PENDING])
        rows[-1] = rows[-1]._replace(indexes=re.sub("[-0-9,:]+", waiting, rows[-1].indexes, count=1))
    return rows


def duration(seconds: float | None) -> str:
    """Write [D-]HH:MM:SS."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def exit_code(row: Row) -> str:
    return "0:125" if row.element.state is State.OUT_OF_MEMORY else f"{row.element.exit_code}:0"


def resources(row: Row) -> str:
    """Write what the job asks for as a list of Slurm's TRES."""
    nodes = nodes_of(row.job)
    mebibytes = -(-nodes * row.asks("memory") // 2**20)
    memory = f"{mebibytes}M" if mebibytes % 1024 else f"{mebibytes // 1024}G" if mebibytes else ""
    amounts = {"cpu": row.field("C"), "gres/gpu": nodes * row.asks(GPU), "mem": memory, "node": nodes}
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def _has_run(row: Row) -> bool:
    return row.span[0] is not None


def _start(row: Row) -> str:
    return row.field("S") if _has_run(row) else "Unknown" if row.element.state in ACTIVE else "None"


def _as_squeue(letter: str) -> Callable[[Row], object]:
    return lambda row: row.field(letter)


def _blank(row: Row) -> str:
    return ""


# Each has Slurm's width, which is negative for a field that is aligned to the left.
_FIELDS: dict[str, tuple[int, Callable[[Row], object]]] = {
    "Account": (10, _blank),
    "AllocCPUS": (10, lambda row: row.field("C") if _has_run(row) else 0),
    "AllocNodes": (10, lambda row: row.field("D") if _has_run(row) else 0),
    "AllocTRES": (10, lambda row: resources(row) if _has_run(row) else ""),
    "Cluster": (10, lambda row: CLUSTER),
    "CPUTime": (10, lambda row: duration(int(row.used) * int(row.field("C")))),
    "CPUTimeRAW": (10, lambda row: int(row.used) * int(row.field("C"))),
    "Elapsed": (10, lambda row: duration(row.used)),
    "ElapsedRaw": (10, lambda row: int(row.used)),
    "End": (19, lambda row: row.field("e") if row.span[1] and row.element.state not in ACTIVE else "Unknown"),
    "ExitCode": (8, exit_code),
    "JobID": (-12, _as_squeue("i")),
    "JobIDRaw": (-12, _as_squeue("A")),
    "JobName": (10, _as_squeue("j")),
    "NCPUS": (10, _as_squeue("C")),
    "NNodes": (8, _as_squeue("D")),
    "NodeList": (15, lambda row: row.field("N") or "None assigned"),
    "Partition": (10, _as_squeue("P")),
    "Reason": (22, _as_squeue("r")),
    "ReqCPUS": (8, _as_squeue("C")),
    "ReqMem": (10, lambda row: match[1] if (match := re.search(r"mem=(\w+)", resources(row))) else "0"),
    "ReqNodes": (8, _as_squeue("D")),
    "ReqTRES": (10, resources),
    "Start": (19, _start),
    "State": (10, _as_squeue("T")),
    "Submit": (19, _as_squeue("V")),
    "Timelimit": (10, lambda row: duration(row.limit)),
    "User": (9, _as_squeue("u")),
    # Slurm has these only in the rows of steps.
    **dict.fromkeys(("AveCPU", "AveRSS", "AveVMSize", "MaxRSS", "MaxVMSize"), (10, _blank)),
    "NTasks": (8, _blank),
}


class Column(NamedTuple):
    """A field of sacct, and its width."""

    name: str
    width: int

    @classmethod
    def parse(cls, text: str) -> "Column":
        """Read NAME or NAME%WIDTH. As in Slurm, case does not matter, and the start of a name will do."""
        match = re.fullmatch(r"\s*(\w+)(?:%(-?[1-9][0-9]{0,3}))?\s*", text)
        name = next((each for each in _FIELDS if match and each.lower().startswith(match[1].lower())), None)
        if not (match and name):
            hint = did_you_mean(text, _FIELDS) or f"; the fields are {', '.join(sorted(_FIELDS))}"
            raise MoorageError(f"Invalid field requested: {text!r}{hint}")
        return cls(name, int(match[2] or _FIELDS[name][0]))

    def padded(self, text: str) -> str:
        return (text.rjust(self.width) if self.width > 0 else text.ljust(-self.width)) + " "

    def cell(self, value: str) -> str:
        return self.padded(value if len(value) <= abs(self.width) else f"{value[: abs(self.width) - 1]}+")


class Table(NamedTuple):
    """sacct's output.

    Attributes:
        delimiter: What parts the fields, or None for columns of fixed widths.
        trailing: The delimiter ends each line too.
    """

    columns: Sequence[Column]
    delimiter: str | None = None
    trailing: bool = False

    def header(self) -> Iterator[str]:
        if self.delimiter is not None:
            yield self._joined([each.name for each in self.columns])
            return
        yield "".join(each.padded(each.name[: abs(each.width)]) for each in self.columns)
        yield "".join(each.padded("-" * abs(each.width)) for each in self.columns)

    def line(self, row: Row, escape: Callable[[str], str]) -> str:
        values = [escape(str(_FIELDS[each.name][1](row))) for each in self.columns]
        return "".join(map(Column.cell, self.columns, values)) if self.delimiter is None else self._joined(values)

    def _joined(self, values: Sequence[str]) -> str:
        return (self.delimiter or "").join([*values, *[""] * self.trailing])
