"""The SLURM_* variables of a batch script that follow from its options alone."""

import math

from moorage.integrations.slurm.arrays import stated_step
from moorage.integrations.slurm.pod import gpu_binding
from moorage.integrations.slurm.pod.step_variables import folded
from moorage.integrations.slurm.request import Array
from moorage.integrations.slurm.sbatch import values
from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.layout import Layout
from moorage.integrations.slurm.sbatch.resources import Resources

_AS_TYPED = {
    "JOB_ACCOUNT": "account",
    "JOB_PARTITION": "partition",
    "JOB_QOS": "qos",
    "GPUS": "gpus",
    "GPUS_PER_NODE": "gpus-per-node",
}
_COUNTS = {
    "CPUS_PER_GPU": "cpus-per-gpu",
    "NTASKS_PER_CORE": "ntasks-per-core",
    "NTASKS_PER_GPU": "ntasks-per-gpu",
    "NTASKS_PER_NODE": "ntasks-per-node",
    "NTASKS_PER_SOCKET": "ntasks-per-socket",
    "THREADS_PER_CORE": "threads-per-core",
}
# Without one of these Slurm leaves SLURM_NTASKS unset, which launchers take as a sign.
_TASK_COUNTING = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task")


def script_variables(
    choices: Choices, name: str, array: Array | None, layout: Layout, resources: Resources
) -> dict[str, str]:
    found: dict[str, object] = {
        "JOB_NAME": name,
        "NNODES": len(layout.tasks),
        "JOB_NUM_NODES": len(layout.tasks),
        "CPUS_ON_NODE": resources.whole_cpus[0],
        "JOB_CPUS_PER_NODE": folded(resources.whole_cpus),
        "GPUS_ON_NODE": sum(each.per_node for each in resources.gpus),
        "GPU_BIND": choices.read("gpu-bind", gpu_binding.checked),
        "OVERCOMMIT": int("overcommit" in choices),
        "OPEN_MODE": choices.text("open-mode")[:1].lower(),
        "DISTRIBUTION": choices.text("distribution"),
        "EXPORT_ENV": "" if choices.text("export").upper() == "ALL" else choices.text("export"),
    }
    found |= {variable: choices.text(option) for variable, option in _AS_TYPED.items()}
    found |= {variable: choices.read(option, values.count) for variable, option in _COUNTS.items()}
    found |= _for_each_task(choices, resources) | _memory(choices, resources)
    if any(option in choices for option in _TASK_COUNTING):
        found["NTASKS"] = found["NPROCS"] = sum(layout.tasks)
        found["TASKS_PER_NODE"] = folded(layout.tasks)
    else:
        # Slurm then gives the room for tasks, which mpirun fills, though srun starts one on each node.
        found["TASKS_PER_NODE"] = folded(cpus // math.ceil(resources.cpus_per_task) for cpus in resources.whole_cpus)
    if array:
        found["ARRAY_TASK_COUNT"] = len(array.indexes)
        found["ARRAY_TASK_MIN"], found["ARRAY_TASK_MAX"] = str(array.indexes[0]), str(array.indexes[-1])
        found["ARRAY_TASK_STEP"] = stated_step(choices.text("array"))
    return {f"SLURM_{variable}": str(value) for variable, value in found.items() if value}


def _for_each_task(choices: Choices, resources: Resources) -> dict[str, object]:
    found: dict[str, object] = {}
    trackable = []
    if "cpus-per-task" in choices:
        found["CPUS_PER_TASK"] = cpus = math.ceil(resources.cpus_per_task)
        trackable.append(f"cpu={cpus}")
    if gpus := sum(each.per_task for each in resources.gpus):
        model = resources.gpus[0].type
        # Current Slurm has only SLURM_TRES_PER_TASK, but scripts written for older ones read this.
        found["GPUS_PER_TASK"] = f"{model}:{gpus}" if model else gpus
        trackable.append(f"gres/gpu:{model}={gpus}" if model else f"gres/gpu={gpus}")
    return found | {"TRES_PER_TASK": ",".join(trackable)}


def _memory(choices: Choices, resources: Resources) -> dict[str, object]:
    for variable, option in (("MEM_PER_CPU", "mem-per-cpu"), ("MEM_PER_GPU", "mem-per-gpu")):
        if option in choices:
            return {variable: choices.read(option, values.mebibytes)}
    return {"MEM_PER_NODE": resources.mebibytes}
