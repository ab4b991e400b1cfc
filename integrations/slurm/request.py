"""What sbatch's options ask for, and a script as it is submitted with them."""

from collections.abc import Mapping
from datetime import UTC, datetime
from fractions import Fraction

import msgspec


class Array(msgspec.Struct, frozen=True):
    # Rising, with none twice.
    indexes: tuple[int, ...]
    # How many may run at once. None means all.
    throttle: int | None = None


class Gpus(msgspec.Struct, frozen=True):
    per_node: int
    # A model or a MIG profile, as it was typed.
    type: str = ""
    # kjob's spelling names the resource instead, as in nvidia.com/gpu.
    resource: str = ""
    # Above 0 where each task is to see only so many.
    per_task: int = 0


class Export(msgspec.Struct, frozen=True):
    # Whether to copy the whole of the submitter's environment, and which names to copy in any case.
    everything: bool = False
    names: tuple[str, ...] = ()
    values: Mapping[str, str] = {}


class Alarm(msgspec.Struct, frozen=True):
    """A signal before the time limit."""

    signal: int
    seconds_before: int
    # It goes to the script, and not to the tasks of srun.
    to_script: bool


class Request(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    partition: str = ""
    array: Array | None = None
    # The number of tasks on each node.
    tasks: tuple[int, ...] = (1,)
    cpus_per_task: Fraction = Fraction(1)
    # For the fullest node, as every pod is alike. None leaves it to the template.
    cpus: Fraction | None = None
    memory_bytes: int | None = None
    gpus: tuple[Gpus, ...] = ()
    # A step may have more tasks than there are CPUs.
    overcommit: bool = False
    only_nodes: tuple[str, ...] = ()
    excluded_nodes: tuple[str, ...] = ()
    seconds: int | None = None
    alarm: Alarm | None = None
    requeue: bool = True
    # Paths and patterns as they were typed. Empty where none was given.
    chdir: str = ""
    input: str = ""
    output: str = ""
    error: str = ""
    append: bool = False
    export: Export = Export()
    # The SLURM_* variables of the script that follow from the options alone.
    variables: Mapping[str, str] = {}
    # What sbatch itself is to do.
    parsable: bool = False
    quiet: bool = False
    wait: bool = False
    test_only: bool = False
    # The long names of the options that were given, wherever that was.
    given: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


_EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """A submission: the script, what its options ask for, and who submitted it.

    Attributes:
        environment: The submitter's.
    """

    script: bytes
    arguments: tuple[str, ...]
    request: Request
    job_id: int
    user: str
    environment: Mapping[str, str]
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
