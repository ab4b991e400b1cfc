"""The shape of a job: its GPUs, how many nodes it takes, the tasks on each, and their CPUs and memory.

Slurm fills nodes whose sizes it knows. Here the nodes are chosen later, so a job takes the fewest that its options
allow, and its tasks are spread evenly over them.
"""

import math
import re
from collections.abc import Callable, Sequence
from fractions import Fraction

import msgspec

from moorage.integrations.slurm.request import Gpus
from moorage.integrations.slurm.sbatch import values
from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.words import shown

_COUNTED = re.compile(r"([0-9]{1,9})|([\w./+-]{1,317})(?::([0-9]{1,9}))?", re.ASCII)
_RESOURCE = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


class GpuDemand(msgspec.Struct, frozen=True):
    """The GPUs that the options ask for. Each count is 0 where it was not given.

    Attributes:
        resources: kjob's spelling: counts for each task by resource name.
    """

    type: str
    total: int
    per_node: int
    per_task: int
    resources: dict[str, int]


def read_gpus(choices: Choices) -> GpuDemand:
    readers: dict[str, Callable[[str], dict[str, int]]] = {
        "gres": _gres,
        "gpus": _models,
        "gpus-per-node": _models,
        "gpus-per-task": _counts,
    }
    asked = {name: counts for name, reader in readers.items() if (counts := choices.read(name, reader))}
    if "gres" in asked and "gpus-per-node" in asked:
        choices.forbid_together("gpus-per-node", "gres")
    if any("/" in kind for kind in asked.get("gpus-per-task", ())):
        choices.forbid_together("gpus-per-task", *(name for name in asked if name != "gpus-per-task"))
        return GpuDemand("", 0, 0, 0, asked["gpus-per-task"])
    models = {model: name for name, counts in asked.items() for model in counts if model}
    if len(models) > 1:
        raise choices[list(models.values())[-1]].error(f"a job has GPUs of one model, not {' and '.join(models)}")
    gres, total, per_node, per_task = (sum(asked.get(name, {}).values()) for name in readers)
    return GpuDemand(next(iter(models), ""), total, gres or per_node, per_task, {})


def _counts(text: str) -> dict[str, int]:
    """Read 2, a100, a100:2 or nvidia.com/gpu:2, or a list of them, in which the last count of a kind holds."""
    counts = {}
    for item in filter(None, text.split(",")):
        match = _COUNTED.fullmatch(item)
        if not match or item.startswith("-") or re.fullmatch(r"[0-9]*\.[0-9]+|[0-9]{10,}", item):
            raise ValueError("expected a whole number of GPUs, such as 2 or a100:2")
        kind = match[2] or ""
        if "/" in kind and not _RESOURCE.fullmatch(kind):
            raise ValueError(f"{shown(kind)} is not the name of a resource, such as nvidia.com/gpu")
        counts[kind] = int(match[1] or match[3] or 1)
    counts = {kind: count for kind, count in counts.items() if count}
    if len(counts) > 1 and not all("/" in kind for kind in counts):
        raise ValueError(f"a job has GPUs of one model, not {shown(' and '.join(kind or 'any' for kind in counts))}")
    return counts


def _models(text: str) -> dict[str, int]:
    if "/" in text:
        raise ValueError("only --gpus-per-task takes the name of a resource")
    return _counts(text)


def _gres(text: str) -> dict[str, int]:
    if text.lower() == "none":
        return {}
    items = []
    for item in filter(None, text.split(",")):
        name, colon, rest = re.sub("^gres[/:]", "", item).partition(":")
        if name != "gpu":
            raise ValueError(f"{shown(name)} is not supported, only gpu; request other resources in the template")
        if colon and not rest:
            raise ValueError("expected a count after the colon")
        items.append(rest or "1")
    return _models(",".join(items))


MOST_NODES = 2048
MOST_TASKS_PER_NODE = 512
_USUAL_GPUS_PER_NODE = 8

_SHAPING = ("nodes", "ntasks", "nodelist", "ntasks-per-node", "ntasks-per-gpu", "gpus")


class Layout(msgspec.Struct, frozen=True):
    """The shape of a job.

    Attributes:
        tasks: How many run on each node.
        gpus: The GPUs that were asked for, with any that --ntasks-per-gpu implies.
    """

    tasks: tuple[int, ...]
    gpus: GpuDemand


def spread(total: int, nodes: int) -> tuple[int, ...]:
    each, spare = divmod(total, nodes)
    return (each + 1,) * spare + (each,) * (nodes - spare)


def lay_out(choices: Choices, gpus: GpuDemand, listed_nodes: int) -> Layout:
    total = choices.read("ntasks", values.count) or 0
    per_node = choices.read("ntasks-per-node", values.count) or 0
    if per_gpu := choices.read("ntasks-per-gpu", values.count):
        gpus = _gpus_for_tasks(choices, gpus, total, per_gpu)
        total, per_node = _agreed(choices, total, per_gpu * gpus.total), per_gpu * gpus.per_node
    if gpus.total and gpus.per_task:
        total = _agreed(choices, total, _quotient(choices, "gpus", gpus.total, gpus.per_task, "GPUs for each task"))
    most_tasks = _most_tasks_per_node(choices, gpus, per_node)
    needed = -(-total // most_tasks) if most_tasks else 1
    if "nodes" in choices:
        needed = max(needed, -(-total // MOST_TASKS_PER_NODE))
    nodes = _nodes(choices, gpus, total, needed, listed_nodes)
    tasks = spread(total or nodes * (per_node or 1), nodes)
    if tasks[0] > MOST_TASKS_PER_NODE:
        problem = f"{tasks[0]:,} tasks on a node are over the limit of {MOST_TASKS_PER_NODE}; ask for more --nodes"
        raise choices.first("ntasks-per-node", "ntasks", "ntasks-per-gpu", "gpus").error(problem)
    if nodes == 1 and not (most_tasks or listed_nodes or "nodes" in choices):
        _note_one_node(choices, tasks[0], gpus)
    return Layout(tasks, gpus)


def _note_one_node(choices: Choices, tasks: int, gpus: GpuDemand) -> None:
    if tasks > 1:
        choices.notes.append(choices.first(*_SHAPING).remark(f"all {tasks} tasks go on one node; --nodes spreads them"))
    elif gpus.total > _USUAL_GPUS_PER_NODE and not gpus.per_node:
        choices.notes.append(choices["gpus"].remark("all go on one node; --nodes spreads them"))


def _quotient(choices: Choices, name: str, number: int, divisor: int, unit: str) -> int:
    if number % divisor:
        raise choices[name].error(f"is not a multiple of the {divisor} {unit}")
    return number // divisor


def _agreed(choices: Choices, stated: int, implied: int) -> int:
    if stated and implied and stated != implied:
        raise choices["ntasks"].error(f"the GPU options make {implied} tasks")
    return stated or implied


def _gpus_for_tasks(choices: Choices, gpus: GpuDemand, tasks: int, per_gpu: int) -> GpuDemand:
    choices.forbid_together("ntasks-per-gpu", "gpus-per-task", "ntasks-per-node")
    if gpus.total or gpus.per_node:
        return gpus
    if tasks:
        return msgspec.structs.replace(gpus, total=_quotient(choices, "ntasks", tasks, per_gpu, "tasks for each GPU"))
    if "nodes" in choices:
        return msgspec.structs.replace(gpus, per_node=1)
    raise choices["ntasks-per-gpu"].error("needs GPUs, --ntasks or --nodes")


def _most_tasks_per_node(choices: Choices, gpus: GpuDemand, per_node: int) -> int:
    """Return the most tasks that a node may have, or 0 if nothing says."""
    if not (gpus.per_node and gpus.per_task):
        return per_node
    if (needed := gpus.per_task * (per_node or 1)) > gpus.per_node:
        raise choices["gpus-per-task"].error(f"a node's tasks need {needed} GPUs, and it is to have {gpus.per_node}")
    return per_node or gpus.per_node // gpus.per_task


def _nodes(choices: Choices, gpus: GpuDemand, tasks: int, needed: int, listed: int) -> int:
    sizes = choices.read("nodes", values.node_counts)
    if gpus.total and gpus.per_node:
        nodes = _quotient(choices, "gpus", gpus.total, gpus.per_node, "GPUs for each node")
        if nodes < needed or 0 < tasks < nodes or (sizes and not any(nodes in each for each in sizes)):
            raise choices["gpus"].error(f"makes {nodes} node(s), which does not suit the nodes and tasks asked for")
    elif sizes:
        # Slurm takes every listed node, unless the job is to have fewer.
        nodes = _least(choices, sizes, max(needed, min(listed, max(each[-1] for each in sizes))))
    else:
        nodes = max(needed, listed, 1)
    if 0 < tasks < nodes:
        remark = f"the job takes {tasks} node(s), as it has no more tasks than that"
        choices.notes.append(choices.first("nodes", "nodelist").remark(remark))
        nodes = tasks
    elif sizes and any(each[-1] > nodes for each in sizes) and "use-min-nodes" not in choices:
        choices.notes.append(choices["nodes"].remark(f"the job takes {nodes} node(s), the fewest that will do"))
    if nodes > MOST_NODES:
        raise choices.first(*_SHAPING).error(f"{nodes:,} nodes are over the limit of {MOST_NODES:,}")
    if 0 < gpus.total < nodes:
        raise choices.first("gpus", "ntasks-per-gpu").error(f"leaves some of the {nodes} nodes without a GPU")
    return nodes


def _least(choices: Choices, sizes: Sequence[range], needed: int) -> int:
    fitting = [each[max(0, -((each.start - needed) // each.step))] for each in sizes if each[-1] >= needed]
    if not fitting:
        raise choices["nodes"].error(f"the tasks need {needed} nodes, with as many on each as are allowed")
    return min(fitting)


MOST_GPUS_PER_NODE = 1024


class Resources(msgspec.Struct, frozen=True):
    """What the fullest node needs.

    Attributes:
        whole_cpus: For each node, as Slurm counts: a task with part of a CPU has a whole one.
    """

    cpus_per_task: Fraction
    cpus: Fraction | None
    mebibytes: int | None
    gpus: tuple[Gpus, ...]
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
    if not size and not (name == "mem" and "exclusive" in choices):
        remark = "without --exclusive a node's whole memory is not known, so the template's figure holds"
        choices.notes.append(choices[name].remark(remark))
    if size * units[name] * values.MIB > values.MOST_BYTES:
        raise choices[name].error("a node's memory must be at most 1024T")
    return size * units[name] or None
