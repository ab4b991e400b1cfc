"""Reads a command line, an environment and a batch script into a Request, with the SLURM_* variables that follow."""

import math
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.pod import gpu_binding
from moorage.integrations.slurm.pod.step_variables import folded
from moorage.integrations.slurm.pod.times import time_limit
from moorage.integrations.slurm.request import Array, Constraint, Dependency, Export, Request, parse_array, stated_step
from moorage.integrations.slurm.sbatch import start, values
from moorage.integrations.slurm.sbatch.choices import Choices
from moorage.integrations.slurm.sbatch.constraint import constraint
from moorage.integrations.slurm.sbatch.options import BY_NAME
from moorage.integrations.slurm.sbatch.shape import Layout, Resources, lay_out, node_resources, read_gpus
from moorage.integrations.slurm.sbatch.words import (
    HETEROGENEOUS,
    Given,
    Scanner,
    UnknownOptionError,
    Word,
    checked,
    read_directives,
    shown,
)

__all__ = ["CommandLine", "Given", "given", "read_request", "split_command_line", "wrapped"]

MOST_PODS = 100_000
LONGEST_NAME = 1024

_COMMAND_LINE = "command line"
# Where the caller has an option for one of these, Slurm's other spellings lead to it too.
_ABOUT_THE_COMMAND = {"help": "help", "usage": "help", "version": "version"}


class CommandLine(msgspec.Struct, frozen=True):
    """sbatch's command line, split into options, script and arguments.

    Attributes:
        extra: The caller's own options that were given. One that takes no value has an empty string for each time.
    """

    options: tuple[Given, ...]
    extra: dict[str, list[str]]
    script: str | None
    arguments: tuple[str, ...]
    wrap: str | None


def split_command_line(words: Sequence[str], extra: Mapping[str, bool]) -> CommandLine:
    """Split sbatch's command line. `extra` has the caller's own long options, and whether each takes a value."""
    scanner = Scanner([Word(word, _COMMAND_LINE) for word in words], extra)
    scanner.scan()
    options, wrap = [], None
    for option in scanner.options:
        if (own := _ABOUT_THE_COMMAND.get(option.name)) and own in extra:
            scanner.own_values.setdefault(own, []).append("")
            continue
        options.append(option)
        if option.name == "wrap":
            wrap = option.value
    script, *arguments = [word.text for word in scanner.rest] or [""]
    if script == ":":
        raise MoorageError(f"{_COMMAND_LINE}: {HETEROGENEOUS}")
    if scanner.rest and wrap is not None:
        problem = f"--wrap takes the place of a script, yet '{shown(script)}' follows; quote the whole command"
        raise MoorageError(f"{_COMMAND_LINE}: {problem}")
    return CommandLine(tuple(options), scanner.own_values, script if scanner.rest else None, tuple(arguments), wrap)


def given(name: str, value: str | None) -> Given:
    """Make an option from its long name, to count as if it were on the command line."""
    if name not in BY_NAME:
        raise UnknownOptionError(f"--{name}", "options")
    option = BY_NAME[name]
    return checked(Given(option.name, value, "options"), option.takes)


def wrapped(command: str) -> bytes:
    """Return the script that --wrap makes of a command."""
    try:
        return f"#!/bin/sh\n{command}\n".encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise MoorageError(f"--wrap={shown(command)}: is not valid text") from None


def read_request(
    script: bytes,
    source: str,
    options: Sequence[Given],
    environment: Mapping[str, str],
    *,
    ignore_unknown: bool = False,
) -> Request:
    """Return all that a submission asks for. `source` is the script's path as it was typed, or - for standard input."""
    notes: list[str] = []
    unnamed = source in ("", "-")
    directives = read_directives(script, "script" if unnamed else source, notes, ignore_unknown=ignore_unknown)
    choices = Choices(directives, environment, options, notes)
    choices.forbid_together("exclusive", "oversubscribe")
    choices.forbid_together("quiet", "verbose")
    choices.read("exclusive", values.exclusive_mode)
    choices.read("requeue", values.requeue_mode)
    only_nodes, excluded_nodes = _node_lists(choices)
    layout = lay_out(choices, read_gpus(choices), len(only_nodes))
    resources = node_resources(choices, layout)
    array = _array(choices, len(layout.tasks))
    name = _name(choices, "sbatch" if unnamed else source.rpartition("/")[2])
    seconds = choices.read("time", time_limit)
    alarm = choices.read("signal", values.alarm)
    return Request(
        name=name,
        partition=choices.text("partition"),
        array=array,
        tasks=layout.tasks,
        cpus_per_task=resources.cpus_per_task,
        cpus=resources.cpus,
        memory_bytes=resources.mebibytes and resources.mebibytes * values.MIB,
        gpus=resources.gpus,
        # A script that has whole nodes in Slurm may start more tasks than it asked for.
        overcommit="overcommit" in choices or "exclusive" in choices,
        exclusive="exclusive" in choices,
        all_memory="exclusive" in choices and choices.read("mem", values.mebibytes) == 0,
        constraint=choices.read("constraint", lambda text: constraint(text, len(layout.tasks))) or Constraint(),
        container=tuple((each, choices.text(each), choices[each].origin) for each in choices if "container-" in each),
        reservation=choices.text("reservation"),
        commands={"slurm-commands": True, "no-slurm-commands": False}.get(
            choices.latest("slurm-commands", "no-slurm-commands")
        ),
        only_nodes=only_nodes,
        excluded_nodes=excluded_nodes,
        seconds=seconds,
        alarm=alarm,
        requeue=choices.latest("requeue", "no-requeue") != "no-requeue",
        dependency=_dependency(choices),
        nice=choices.read("nice", start.nice) or 0,
        begin=choices.read("begin", start.checked_begin) or "",
        hold="hold" in choices,
        chdir=choices.text("container-workdir") or choices.text("chdir"),
        input=values.file_pattern(choices.text("input")),
        output=values.file_pattern(choices.text("output")),
        error=values.file_pattern(choices.text("error")),
        append=choices.read("open-mode", values.appends) or False,
        export=choices.read("export", values.export) or Export(),
        variables=script_variables(choices, name, array, layout, resources),
        parsable="parsable" in choices,
        quiet="quiet" in choices,
        wait="wait" in choices,
        test_only="test-only" in choices,
        given=frozenset(choices),
        notes=tuple(notes),
    )


def _dependency(choices: Choices) -> Dependency:
    kills = bool(choices.read("kill-on-invalid-dep", start.kills_if_invalid))
    return replace(choices.read("dependency", start.dependency) or Dependency(), kills=kills)


def _name(choices: Choices, file_name: str) -> str:
    name = choices.text("job-name")
    if len(name) > LONGEST_NAME:
        raise choices["job-name"].error(f"a name has at most {LONGEST_NAME:,} characters")
    return name or ("wrap" if "wrap" in choices else file_name)


def _node_lists(choices: Choices) -> tuple[tuple[str, ...], tuple[str, ...]]:
    only, excluded = choices.read("nodelist", values.hosts) or (), choices.read("exclude", values.hosts) or ()
    if both := set(only) & set(excluded):
        raise choices["nodelist"].error(f"{shown(min(both))} is also in --exclude")
    return only, excluded


def _array(choices: Choices, nodes: int) -> Array | None:
    if not choices.text("array"):
        return None
    # It is the controller that reads an array, so one that was overridden need not be valid.
    try:
        array = parse_array(choices.text("array"))
    except MoorageError as problem:
        raise choices["array"].error(str(problem)) from None
    if (pods := len(array.indexes) * nodes) > MOST_PODS:
        raise choices["array"].error(f"with {nodes} nodes each, that is {pods:,} pods, and the limit is {MOST_PODS:,}")
    return array


_AS_TYPED = {
    "JOB_ACCOUNT": "account",
    "JOB_DEPENDENCY": "dependency",
    "JOB_PARTITION": "partition",
    "JOB_QOS": "qos",
    "JOB_RESERVATION": "reservation",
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
