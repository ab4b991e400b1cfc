"""srun's command line. Its options end at the program, whose arguments are never looked at."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from . import gpu_binding, hostlists, times
from .steps import Want

# Each is NAME or NAME/LETTER; with = it takes a value, and with ? it may have one joined to it.
_HONOURED = """
    chdir/D= cpus-per-task/c= error/e= exclude/x= export= gpu-bind= gpus/G= gpus-per-node= gpus-per-task= gres=
    input/i= kill-on-bad-exit/K? label/l mpi= nodelist/w= nodes/N= ntasks/n= ntasks-per-gpu= ntasks-per-node=
    open-mode= output/o= overcommit/O overlap relative/r= tasks-per-node= unbuffered/u distribution/m= preserve-env/E
    time/t= wait/W= external-launcher jobid= version/V
"""
# pyxis's. containers.py holds them against the pod.
_OF_THE_CONTAINER = """
    container-env= container-image= container-mount-home container-mounts= container-name= container-readonly
    container-remap-root container-workdir= container-writable no-container-entrypoint no-container-mount-home
    no-container-remap-root
"""
# They tune what a pod does not divide, or describe the job.
_IGNORED = """
    accel-bind= account/A= comment= constraint/C= cores-per-socket= cpu-bind= cpu_bind= cpu-freq= cpus-per-gpu=
    disable-status/X exact exclusive? gpu-freq= gres-flags= hint= job-name/J= mail-type= mail-user= mem=
    mem-bind= mem_bind= mem-per-cpu= mem-per-gpu= network= no-kill/k? ntasks-per-core= ntasks-per-socket=
    oversubscribe/s partition/p= profile= propagate? qos/q= quiet/Q reservation= resv-ports? sockets-per-node=
    threads-per-core= verbose/v wckey= whole
"""
_SPECS = re.findall(r"([\w-]+)(?:/(\w))?([=?]?)", _HONOURED + _OF_THE_CONTAINER + _IGNORED)
_TAKES = {name: takes for name, _, takes in _SPECS}
_BY_LETTER = {letter: name for name, letter, _ in _SPECS if letter}
_DEFAULTS = {
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_WAIT": "wait",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_EXPORT_ENV": "export",
}


class UsageError(Exception):
    pass


def split(words: Sequence[str], environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the options by their long names, and the program with its arguments."""
    options: dict[str, str] = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        if rest[0] == "--":
            del rest[0]
            break
        name, value = take_option(rest)
        options[name] = value
    if not rest and "version" not in options and options.get("mpi") != "list":
        raise UsageError("no program to run")
    options = {**{name: environment[each] for each, name in _DEFAULTS.items() if each in environment}, **options}
    _check(options)
    return options, rest


def take_option(words: list[str]) -> tuple[str, str]:
    """Remove the first option from the words, and return its long name and its value."""
    word = words.pop(0)
    if word.startswith("--"):
        typed, joined, value = word[2:].partition("=")
        name = _long_name(typed)
    else:
        name, value = _BY_LETTER.get(word[1:2], ""), word[2:]
        if not name:
            raise UsageError(f"{word[:2]} is not supported")
        if value and not _TAKES[name]:
            words.insert(0, f"-{value}")
            value = ""
        joined = value
    if _TAKES[name] == "=" and not joined:
        if not words:
            raise UsageError(f"--{name} needs a value")
        value = words.pop(0)
    return "ntasks-per-node" if name == "tasks-per-node" else name, value


def is_known(long_name: str) -> bool:
    return long_name in _TAKES


def _long_name(typed: str) -> str:
    names = [typed] if typed in _TAKES else [name for name in _TAKES if name.startswith(typed)]
    if len(names) != 1:
        raise UsageError(f"--{typed} is {'ambiguous' if len(names) > 1 else 'not supported'}")
    return names[0]


def _check(options: Mapping[str, str]) -> None:
    if not re.fullmatch("[0-9]{1,7}", options.get("wait", "0")):
        raise UsageError("--wait needs a number of seconds")
    try:
        gpu_binding.checked(options.get("gpu-bind", ""))
    except ValueError as error:
        raise UsageError(f"--gpu-bind: {error}") from None
    if not re.fullmatch("list|none|pmi2|pmix(_v[0-9])?", options.get("mpi", "none")):
        raise UsageError(f"--mpi={options['mpi']} is not supported: expected pmi2, pmix or none")
    if not re.match(r"(block|\*)(:|,|$)", options.get("distribution", "block")):
        raise UsageError("only --distribution=block is supported")


def want_of(options: Mapping[str, str], environment: Mapping[str, str], nodes: Sequence[str]) -> Want:
    """What the options leave open is as the job has it."""

    def number(name: str, variable: str = "") -> int:
        return _count(name, options.get(name) or environment.get(variable) or "0")

    candidates = _candidates(options, nodes)
    count = number("nodes") or (len(candidates) if "nodelist" in options or "exclude" in options else 0)
    if most := options.get("nodes", "").partition("-")[2]:
        count = max(count, min(_count("nodes", most), len(candidates)))
    per_node = number("ntasks-per-node", "SLURM_NTASKS_PER_NODE")
    tasks = number("ntasks")
    gpus_per_node = number("gpus-per-node") or sum(_count("gres", each) for each in _gpu_gres(options))
    usable = count or min(_count("nodes", environment.get("SLURM_NNODES", "1")), len(candidates))
    gpus_per_node = gpus_per_node or -(-number("gpus") // min(usable, tasks or usable))
    if "ntasks-per-gpu" in options and not tasks:
        per_node = number("ntasks-per-gpu") * (gpus_per_node or number("", "SLURM_GPUS_ON_NODE"))
    if not tasks and per_node and (count or not {"ntasks-per-node", "ntasks-per-gpu"}.isdisjoint(options)):
        tasks = per_node * usable
    tasks = tasks or number("ntasks", "SLURM_NTASKS") or usable
    if "ntasks-per-node" in options and not count:
        usable = min(usable, -(-tasks // max(per_node, 1)))
    # An MPI launcher's daemons take no room, since the ranks that they start are not tasks.
    launcher = "external-launcher" in options
    overcommit = launcher or "overcommit" in options or "SLURM_OVERCOMMIT" in environment
    return Want(
        tasks=tasks,
        nodes=min(usable, tasks),
        candidates=candidates,
        most_per_node=per_node if "ntasks-per-node" in options and per_node else tasks,
        cpus_per_task=0 if overcommit else number("cpus-per-task", "SLURM_CPUS_PER_TASK") or 1,
        gpus_per_task=number("gpus-per-task", "" if gpus_per_node or launcher else "SLURM_GPUS_PER_TASK"),
        gpus_per_node=gpus_per_node,
        # A step within a step would otherwise wait for the room that its own parent has.
        overlap=launcher or "overlap" in options or "SLURM_OVERLAP" in environment or "SLURM_STEP_ID" in environment,
    )


def time_limit(options: Mapping[str, str]) -> int | None:
    try:
        return times.time_limit(options["time"]) if "time" in options else None
    except ValueError as error:
        raise UsageError(f"--time: {error}") from None


def exported(choice: str, environment: Mapping[str, str]) -> dict[str, str]:
    items = choice.split(",")
    everything = "ALL" in map(str.upper, items)
    kept = {
        name: value
        for name, value in environment.items()
        if everything or name in items or name.startswith(("SLURM", "MOORAGE_SLURM_"))
    }
    return {**kept, **dict(item.split("=", 1) for item in items if "=" in item[1:])}


def _candidates(options: Mapping[str, str], nodes: Sequence[str]) -> list[int]:
    # `hostname` gives only the first part of a node's name.
    numbers = {name: number for number, node in enumerate(nodes) for name in (node.partition(".")[0], node)}
    try:
        listed, excluded = (hostlists.expand(options.get(name, "")) for name in ("nodelist", "exclude"))
    except ValueError as error:
        raise UsageError(f"bad list of nodes: {error}") from None
    for name in listed:
        if name not in numbers:
            raise UsageError(f"{name} is no node of this job, which has {','.join(nodes)}")
    every = range(_count("relative", options.get("relative", "0")), len(nodes))
    found = sorted(
        {*(map(numbers.__getitem__, listed) if listed else every)} - {numbers.get(name) for name in excluded}
    )
    if not found:
        raise UsageError("no node of this job is left to use")
    return found[: _count("nodes", options["nodes"])] if "relative" in options and "nodes" in options else found


def _gpu_gres(options: Mapping[str, str]) -> list[str]:
    each = (item for item in options.get("gres", "").split(",") if re.match(r"(gres[/:])?gpu(:|$)", item))
    return [item if re.search(r":[0-9]+$", item) else "1" for item in each]


def _count(option: str, text: str) -> int:
    """Of a range the least is taken, and of a type with a count, the count."""
    match = re.fullmatch(r"(?:.*:)?([0-9]{1,7})(?:-[0-9]+)?", text)
    if match is None:
        raise UsageError(f"--{option} needs a number, not {text!r}")
    return int(match[1])
