"""The job that `salloc` and `srun` make, and the division of their options between that job and its step.

It is a batch job whose script only waits. Its client keeps signalling the script, which exits once the signals stop.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moorage.core.errors import MoorageError
from moorage.integrations.slurm.pod import step_options
from moorage.integrations.slurm.pod.step_options import UsageError
from moorage.integrations.slurm.sbatch.options import BY_LETTER, BY_NAME
from moorage.integrations.slurm.sbatch.reading import split_command_line

# SIGURG on Linux. It is ignored until the script has set its trap.
RENEWAL_SIGNAL = 23
RENEWAL_SECONDS = 30
SCRIPT = b"""#!/usr/bin/env bash
deadline=$((SECONDS + 120))
trap 'deadline=$((SECONDS + 300))' URG
trap : USR1 USR2
while ((SECONDS < deadline)); do sleep 5 & wait; done
echo "slurm: error: the salloc or srun that held this job has gone" >&2
exit 1
"""

_KEYWORDS = ("ALL", "NONE")
_OF_BATCH_JOBS = {"array", "error", "input", "open-mode", "output", "parsable", "requeue", "test-only", "wait", "wrap"}
# sbatch has these too, but to srun they describe the step.
_OF_THE_STEP = {"chdir", "container-workdir", "error", "input", "open-mode", "output", "wait", "distribution"}
# A terminal is one task on the first node, with all that the job has there.
_NOT_WITH_A_TERMINAL = {"container-workdir", "error", "input", "label", "output", "relative"}
_WITH_A_JOBS_TERMINAL = {"chdir", "jobid", "overlap", "preserve-env", "quiet", "unbuffered", "whole"}


class Call(NamedTuple):
    """A command line of salloc or srun.

    Attributes:
        own: Moorage's own options, as `split_command_line` gives them.
        job: Options of sbatch, for a job that is to be made.
        step: srun's options, by their long names.
        only_for_job: The names of those that no step could honour.
    """

    own: dict[str, list[str]]
    job: list[str]
    step: dict[str, str]
    only_for_job: list[str]
    command: list[str]


def read_salloc(words: Sequence[str], own: Mapping[str, bool]) -> Call:
    line = split_command_line(words, own)
    for option in line.options:
        if option.name in _OF_BATCH_JOBS:
            raise option.error("it is for batch jobs; use sbatch")
    job = [_word(option.name, option.value) for option in line.options]
    return Call(line.extra, job, {}, [], [] if line.script is None else [line.script, *line.arguments])


def read_srun(words: Sequence[str], own: Mapping[str, bool]) -> Call:
    call = Call({}, [], {}, [], list(words))
    rest = call.command
    while rest and rest[0].startswith("-"):
        if rest[0] == "--":
            del rest[0]
            break
        long = rest[0][2:].partition("=")[0] if rest[0].startswith("--") else ""
        if long in own or (long in BY_NAME and not step_options.is_known(long)) or rest[0][1:2] in ("b", "d", "H"):
            takes_value = own[long] if long in own else (BY_NAME.get(long) or BY_LETTER[rest[0][1]]).takes.value == "="
            is_joined = "=" in rest[0] if long else len(rest[0]) > 2
            one = read_salloc([rest.pop(0) for _ in rest[: 2 if takes_value and not is_joined else 1]], own)
            for name, values in one.own.items():
                call.own.setdefault(name, []).extend(values)
            call.job.extend(one.job)
            call.only_for_job.extend(word.partition("=")[0] for word in one.job)
            continue
        try:
            name, value = step_options.take_option(rest)
        except UsageError as error:
            raise MoorageError(str(error)) from None
        call.step[name] = value
        if _describes_job(name):
            call.job.append(_word(name, value or None))
    return call


def step_words(call: Call, *, in_own_job: bool) -> list[str]:
    """Return the arguments for the srun in the pod. Raise MoorageError for any that it would refuse."""
    # A step inherits these from a job that was made for it.
    options = {name: value for name, value in call.step.items() if not (in_own_job and _describes_job(name))}
    if bare := [each for each in options.get("export", "ALL").split(",") if "=" not in each and each not in _KEYWORDS]:
        raise MoorageError(f"--export={bare[0]}: a step has its job's variables; give {bare[0]}=VALUE")
    words = [*(_word(name, value or None) for name, value in options.items()), "--", *call.command]
    try:
        step_options.split(words, {})
    except UsageError as error:
        raise MoorageError(str(error)) from None
    # Without options it needs no Python in the image.
    return words if options or call.command[0].startswith("-") else call.command


def check_terminal(call: Call, *, in_own_job: bool) -> None:
    """Refuse what --pty would not honour."""
    for name, value in call.step.items():
        is_one = name in ("nodes", "ntasks") and value == "1"
        if name in _NOT_WITH_A_TERMINAL or not (in_own_job or is_one or name in _WITH_A_JOBS_TERMINAL):
            raise MoorageError(f"--{name}: --pty starts one task on the job's first node, with all that it has there")


def job_environment(environment: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Return the submitter's variables as sbatch is to see them: with this command's defaults in place of its own."""
    defaults = {
        f"SBATCH_{name}": environment[f"{prefix}_{name}"]
        for name in ("CONSTRAINT", "EXCLUSIVE", "GPUS", "GPUS_PER_NODE", "GRES", "PARTITION", "TIMELIMIT")
        if f"{prefix}_{name}" in environment
    }
    return {name: value for name, value in environment.items() if not name.startswith("SBATCH_")} | defaults


def _describes_job(name: str) -> bool:
    return name in BY_NAME and name not in _OF_THE_STEP


def _word(name: str, value: str | None) -> str:
    return f"--{name}" if value is None else f"--{name}={value}"
