"""How many nodes a job takes, and how many tasks run on each.

Slurm fills nodes whose sizes it knows. Here the nodes are chosen later, so a job takes the fewest that its options
allow, and its tasks are spread evenly over them.
"""

from collections.abc import Sequence

import msgspec

from moorage.integrations.slurm.sbatch import values
from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.gpus import GpuDemand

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
    if 0 < listed < nodes:
        raise choices["nodelist"].error(f"the job runs only on listed nodes, so list all {nodes} that it needs")
    if 0 < gpus.total < nodes:
        raise choices.first("gpus", "ntasks-per-gpu").error(f"leaves some of the {nodes} nodes without a GPU")
    return nodes


def _least(choices: Choices, sizes: Sequence[range], needed: int) -> int:
    fitting = [each[max(0, -((each.start - needed) // each.step))] for each in sizes if each[-1] >= needed]
    if not fitting:
        raise choices["nodes"].error(f"the tasks need {needed} nodes, with as many on each as are allowed")
    return min(fitting)
