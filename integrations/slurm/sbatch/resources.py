"""The CPUs, memory and GPUs of a job's nodes."""

import math
from fractions import Fraction

import msgspec

from moorage.integrations.slurm.request import Gpus
from moorage.integrations.slurm.sbatch import values
from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.layout import Layout

MOST_GPUS_PER_NODE = 1024


class Resources(msgspec.Struct, frozen=True):
    """What the fullest node needs."""

    cpus_per_task: Fraction
    cpus: Fraction | None
    mebibytes: int | None
    gpus: tuple[Gpus, ...]
    # For each node, as Slurm counts: a task with part of a CPU has a whole one.
    whole_cpus: tuple[int, ...]


def node_resources(choices: Choices, layout: Layout) -> Resources:
    gpus = _gpus(choices, layout)
    gpu_count = sum(each.per_node for each in gpus)
    per_task = choices.read("cpus-per-task", values.cpus) or Fraction(1)
    floor = max(choices.read("mincpus", values.count) or 0, _cpus_for_gpus(choices, gpu_count))
    # With --overcommit the tasks of a node share the CPUs of one.
    served = (1,) * len(layout.tasks) if "overcommit" in choices else layout.tasks
    whole_cpus = tuple(max(floor, tasks * math.ceil(per_task)) for tasks in served)
    if whole_cpus[0] > values.MOST_CPUS:
        blamed = choices.first("cpus-per-task", "cpus-per-gpu", "mincpus")
        raise blamed.error(f"{whole_cpus[0]:,} CPUs on a node are over the limit of {values.MOST_CPUS:,}")
    stated = floor or "cpus-per-task" in choices or "overcommit" in choices
    cpus = max(Fraction(floor), served[0] * per_task) if stated else None
    units = {"mem": 1, "mem-per-cpu": whole_cpus[0], "mem-per-gpu": gpu_count, "mem-per-task": layout.tasks[0]}
    return Resources(per_task, cpus, _mebibytes(choices, units), gpus, whole_cpus)


def _gpus(choices: Choices, layout: Layout) -> tuple[Gpus, ...]:
    asked, nodes, fullest = layout.gpus, len(layout.tasks), layout.tasks[0]
    per_node = asked.per_node or asked.per_task * fullest or -(-asked.total // nodes)
    gpus = [Gpus(count * fullest, resource=name, per_task=count) for name, count in asked.resources.items()]
    gpus += [Gpus(per_node, asked.type, per_task=asked.per_task)] if per_node else []
    if not gpus:
        return ()
    blamed = choices.first("gpus", "gpus-per-task", "gpus-per-node", "gres", "ntasks-per-gpu")
    if (most := max(each.per_node for each in gpus)) > MOST_GPUS_PER_NODE:
        raise blamed.error(f"{most:,} GPUs on a node are over the limit of {MOST_GPUS_PER_NODE:,}")
    taken = sum(each.per_node for each in gpus) * nodes
    wanted = asked.total or asked.per_node * nodes or sum(each.per_task for each in gpus) * sum(layout.tasks)
    if taken > wanted:
        choices.notes.append(blamed.remark(f"the job takes {taken} GPUs, not {wanted}, as all its nodes are alike"))
    return tuple(gpus)


def _cpus_for_gpus(choices: Choices, gpus: int) -> int:
    per_gpu = choices.read("cpus-per-gpu", values.count) or 0
    if per_gpu and not gpus:
        choices.notes.append(choices["cpus-per-gpu"].remark("has no effect, as the options ask for no GPU"))
    return per_gpu * gpus


def _mebibytes(choices: Choices, units: dict[str, int]) -> int | None:
    """`units` says of each memory option how many times a node needs its value. At most one is in force."""
    sizes = {name: size for name in units if (size := choices.read(name, values.mebibytes)) is not None}
    if not sizes:
        return None
    ((name, size),) = sizes.items()
    if not units[name]:
        raise choices[name].error("needs GPUs; ask for them with --gres or --gpus")
    if not size:
        choices.notes.append(choices[name].remark("a node's whole memory is not known, so the template's figure holds"))
    if size * units[name] * values.MIB > values.MOST_BYTES:
        raise choices[name].error("a node's memory must be at most 1024T")
    return size * units[name] or None
