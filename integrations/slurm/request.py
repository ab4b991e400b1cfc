"""What sbatch's options ask for, a script as it is submitted with them, and a job array's indexes."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from fractions import Fraction
from typing import NamedTuple

import msgspec

from moorage.core.errors import MoorageError


class Array(msgspec.Struct, frozen=True):
    """A job array.

    Attributes:
        indexes: Rising, with none twice.
        throttle: How many may run at once. None means all.
    """

    indexes: tuple[int, ...]
    throttle: int | None = None


class Gpus(msgspec.Struct, frozen=True):
    """The GPUs of one kind that each node needs.

    Attributes:
        type: A model or a MIG profile, as it was typed.
        resource: kjob's spelling names the resource instead, as in nvidia.com/gpu.
        per_task: Above 0 where each task is to see only so many.
    """

    per_node: int
    type: str = ""
    resource: str = ""
    per_task: int = 0


class Export(msgspec.Struct, frozen=True):
    """What --export asks for.

    Attributes:
        everything: Whether to copy the whole of the submitter's environment.
        names: The variables to copy in any case.
    """

    everything: bool = False
    names: tuple[str, ...] = ()
    values: Mapping[str, str] = {}


class Alarm(msgspec.Struct, frozen=True):
    """A signal before the time limit, as --signal asks.

    Attributes:
        to_script: It goes to the script, and not to the tasks of srun.
    """

    signal: int
    seconds_before: int
    to_script: bool


class Constraint(msgspec.Struct, frozen=True):
    """What --constraint asks of each node.

    Attributes:
        models: Its GPUs must be of one of these.
        labels: It must have all the labels of one of these. Each is KEY or KEY=VALUE.
        shared_label: All nodes must have the same value of it.
    """

    models: tuple[str, ...] = ()
    labels: tuple[tuple[str, ...], ...] = ()
    shared_label: str = ""


class Awaited(NamedTuple):
    """One term of --dependency: a type such as afterok, a job or one of its elements, and a delay."""

    kind: str
    job_id: int
    array_index: int | None = None
    minutes: int = 0


class Dependency(msgspec.Struct, frozen=True):
    """What --dependency waits for.

    Attributes:
        needs_one: Any one of its terms is enough.
        singleton: It waits for the user's earlier jobs of the same name too.
        kills: The job is cancelled if they can no longer be met.
    """

    terms: tuple[Awaited, ...] = ()
    needs_one: bool = False
    singleton: bool = False
    kills: bool = False


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """All that sbatch's options ask for.

    Attributes:
        tasks: The number of tasks on each node.
        cpus, memory_bytes: For the fullest node, as every pod is alike. None leaves it to the template.
        partition: One name, or several with commas.
        exclusive: Each node is a whole machine. With `all_memory` that includes its memory.
        container: The name, value and origin of each of pyxis's options.
        commands: Whether the job gets sbatch and the other commands. None leaves that to what the script names.
        overcommit: A step may have more tasks than there are CPUs.
        chdir, input, output, error: Paths and patterns as they were typed. Empty where none was given.
        variables: The SLURM_* variables of the script that follow from the options alone.
        parsable, quiet, wait, test_only: What sbatch itself is to do.
        given: The long names of the options that were given, wherever that was.
    """

    name: str
    partition: str = ""
    array: Array | None = None
    tasks: tuple[int, ...] = (1,)
    cpus_per_task: Fraction = Fraction(1)
    cpus: Fraction | None = None
    memory_bytes: int | None = None
    gpus: tuple[Gpus, ...] = ()
    overcommit: bool = False
    exclusive: bool = False
    all_memory: bool = False
    constraint: Constraint = Constraint()
    container: tuple[tuple[str, str, str], ...] = ()
    reservation: str = ""
    commands: bool | None = None
    only_nodes: tuple[str, ...] = ()
    excluded_nodes: tuple[str, ...] = ()
    seconds: int | None = None
    alarm: Alarm | None = None
    requeue: bool = True
    dependency: Dependency = Dependency()
    begin: str = ""
    hold: bool = False
    nice: int = 0
    chdir: str = ""
    input: str = ""
    output: str = ""
    error: str = ""
    append: bool = False
    export: Export = Export()
    variables: Mapping[str, str] = {}
    parsable: bool = False
    quiet: bool = False
    wait: bool = False
    test_only: bool = False
    given: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """A submission: the script, what its options ask for, and who submitted it.

    Attributes:
        environment: The submitter's.
        weak_variables: Those of the container that the profile did not set, which the submitter's may replace.
        is_lenient: A line of the script that would fail gives a note, and not an error.
    """

    script: bytes
    script_name: str
    arguments: tuple[str, ...]
    request: Request
    job_id: int
    user: str
    environment: Mapping[str, str]
    weak_variables: frozenset[str]
    is_lenient: bool
    container: str
    init_image: str
    first_node_timeout: float

    @property
    def nodes(self) -> int:
        return len(self.request.tasks)

    @property
    def elements(self) -> int:
        return len(self.request.array.indexes) if self.request.array else 1


def earliest_id(time: datetime) -> int:
    """Return the lowest job id for this time. Ids rise with the clock, so that no counter need be kept."""
    return max(int(time.timestamp() - _EPOCH.timestamp()), 1)


MOST_ELEMENTS = 100_000
# Ranges may overlap, so their sizes only bound the work of merging them.
_MOST_LISTED = 10 * MOST_ELEMENTS

_NUMBER = "([0-9]{1,9})"
_PART = re.compile(rf"\s*\[?{_NUMBER}(?:-{_NUMBER}(?::{_NUMBER})?)?\]?")


def parse_array(text: str) -> Array:
    listed, throttled, throttle = text.partition("%")
    if throttled and not re.fullmatch(rf"{_NUMBER}\]?", throttle):
        raise MoorageError("% comes last, with the number of elements that may run at once, as in 0-15%4")
    ranges = [_range(part) for part in listed.split(",") if part]
    if not ranges:
        raise MoorageError("expected indexes, such as 0,6,16-32:4")
    sizes = [len(each) for each in ranges]
    too_many = MoorageError(f"an array has at most {MOST_ELEMENTS:,} elements")
    if max(sizes) > MOST_ELEMENTS or sum(sizes) > _MOST_LISTED:
        raise too_many
    indexes = set[int]().union(*ranges)
    if len(indexes) > MOST_ELEMENTS:
        raise too_many
    return Array(tuple(sorted(indexes)), int(throttle.rstrip("]") or 0) or None)


def _range(part: str) -> range:
    match = _PART.fullmatch(part)
    if not match:
        raise MoorageError(f"{part[:40]!r} is not an index of up to nine digits, nor a range such as 0-15 or 0-15:4")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise MoorageError(f"the range {first}-{last} runs backwards")
    if not step:
        raise MoorageError("a step is at least 1")
    return range(first, last + 1, step)


def stated_step(text: str) -> int:
    """Return SLURM_ARRAY_TASK_STEP, which is the first step written, whatever the gaps between the indexes."""
    match = re.search(f":{_NUMBER}", text)
    return int(match[1]) if match else 1


def format_indexes(indexes: Iterable[int]) -> str:
    rising = sorted(set(indexes))
    parts = []
    start = 0
    while start < len(rising):
        end = _end_of_run(rising, start)
        step = rising[start + 1] - rising[start] if end > start else 0
        if step == 1:
            parts.append(f"{rising[start]}-{rising[end]}")
        elif end - start >= 2:
            parts.append(f"{rising[start]}-{rising[end]}:{step}")
        else:
            parts.append(str(rising[start]))
            end = start
        start = end + 1
    return ",".join(parts)


def _end_of_run(rising: list[int], start: int) -> int:
    """Return the last position up to which the indexes are evenly spaced."""
    end = min(start + 1, len(rising) - 1)
    while end + 1 < len(rising) and rising[end + 1] - rising[end] == rising[start + 1] - rising[start]:
        end += 1
    return end
