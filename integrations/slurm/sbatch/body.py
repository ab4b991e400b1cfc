"""Checks a script's commands at submission, since one that is bound to fail would do so only after the wait."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from moorage.integrations.slurm.pod import step_options
from moorage.integrations.slurm.pod.steps import Allocation
from moorage.integrations.slurm.request import Request
from moorage.integrations.slurm.sbatch.shell import UNKNOWN, UNKNOWN_OPTIONS, Command, assignments
from moorage.integrations.slurm.sbatch.words import shown
from moorage.integrations.slurm.sizing import Size

# An option whose value is not known yet passes if it would with one of these.
_STAND_INS = ("1", "none", "block")
_SITE_FOLDER = re.compile(r"\$(?:\{(?=\w+\}))?([A-Z_]*SCRATCH|WORK|PROJECT|STORE)\b")
# As in `echo WORK=$WORK` or `export WORK="${WORK}/a"`, which leave it no better set.
_ITS_OWN_VALUE = re.compile(r'\b(\w+)=(?="?\$(?:\1\b|\{\1\}))')
_DEFINES_MODULE = re.compile(r"\bmodule[ \t]*\(\)|\b(function|type|command -v|which|hash)[ \t]+(-\w+ )?module\b")
# With these srun may need no program.
_ASKING = ("mpi", "version")


class Problem(NamedTuple):
    """What is wrong with a line, and its remedy."""

    line: int
    text: str


class Step(NamedTuple):
    """An srun line.

    Attributes:
        options: By their long names, up to the first word that is not known before the script runs.
        problem: Why srun would refuse it, if it would.
        is_whole: No option can be hidden in a variable.
    """

    line: int
    options: dict[str, str]
    problem: str = ""
    is_whole: bool = False


def steps(commands: Sequence[Command]) -> list[Step]:
    """Read each srun line with the parser that the pod will use."""
    found = []
    for command in commands:
        if command.words[0] == "srun":
            options: dict[str, str] = {}
            try:
                is_whole = _read_options(list(command.words[1:]), options)
            except step_options.UsageError as error:
                found.append(Step(command.line, options, str(error)))
            else:
                found.append(Step(command.line, options, is_whole=is_whole))
    return found


def _read_options(words: list[str], options: dict[str, str]) -> bool:
    """Fill in the options, and return whether those are all."""
    is_whole = True
    while words and words[0].startswith(("-", UNKNOWN_OPTIONS)) and (word := words.pop(0)) != "--":
        if word.startswith(UNKNOWN_OPTIONS):
            is_whole = False
            continue
        if UNKNOWN in word.partition("=")[0][: None if word.startswith("--") else 2]:
            return False
        errors = []
        for stand_in in _STAND_INS:
            pair = [re.sub(f"(?s){UNKNOWN}.*", stand_in, word), *(_known(each, stand_in) for each in words[:1])]
            try:
                options |= _option(word, pair, words)
                break
            except step_options.UsageError as error:
                errors.append(error)
        else:
            raise errors[0]
    if not words:
        step_options.split(
            [f"--{name}={_known(value, 'none')}" for name, value in options.items() if name in _ASKING], {}
        )
    return is_whole and not (words and words[0].startswith(UNKNOWN))


def _known(word: str, stand_in: str) -> str:
    return stand_in if UNKNOWN in word else word


def _option(word: str, pair: list[str], rest: list[str]) -> dict[str, str]:
    """Read one option. If its value is the next word, take that off `rest`."""
    if word.startswith("--container-") and "=" in word:
        # What these name is judged for the whole job.
        pair[0] = word
    try:
        read, typed = step_options.split([pair[0], "program"], {})[0], word.partition("=")[2] or word[2:]
    except step_options.UsageError:
        if not rest or "=" in word:
            raise
        read = step_options.split([*pair, "program"], {})[0]
        typed = rest.pop(0)
    return dict.fromkeys(read, typed) if UNKNOWN in typed else read


def step_problems(found: Sequence[Step], script: str, request: Request, size: Size | None) -> Iterator[Problem]:
    """Yield why srun would refuse each step. `size` is that of a node, if it is known."""
    nodes = len(request.tasks)
    variables = {**request.variables, **({"SLURM_OVERCOMMIT": "1"} if request.overcommit else {})}
    # With these the script changes what its steps ask for.
    if any(name.startswith(("SLURM_", "SRUN_")) for name in assignments(script)):
        size = None
    for step in found:
        # The names of the nodes are not known yet.
        known = {
            name: value
            for name, value in step.options.items()
            if UNKNOWN not in value and name not in ("nodelist", "exclude")
        }
        problem = step.problem
        try:
            step_options.time_limit(known)
            job = {**variables, "SLURM_GPUS_ON_NODE": str(size.gpus if size else 0)}
            want = step_options.want_of(known, job, [str(number) for number in range(nodes)])
            is_certain = step.is_whole and known == step.options and not problem
            if want.nodes > nodes and is_certain:
                problem = f"it asks for more nodes than the job's {nodes}"
            elif size and is_certain and not Allocation(nodes, size.cpus, size.gpus).could_ever_take(want):
                problem = (
                    f"it asks for more than the job's {nodes} node(s) of {size.cpus} CPU(s) and {size.gpus} GPU(s)"
                )
        except step_options.UsageError as error:
            problem = problem or str(error)
        if problem:
            yield Problem(step.line, f"srun would fail: {_printable(problem)}; change its options, or the job's")


def _printable(text: str) -> str:
    return " ".join(map(shown, text.replace(UNKNOWN, "$").split()))


def command_problems(
    script: str, commands: Sequence[Command], variables: Collection[str], *, has_account: bool
) -> Iterator[Problem]:
    """Yield what the script needs and the pod lacks. `variables` are those that the pod is known to have."""
    sourced = [each for each in commands if each.words[0] in ("source", ".")]
    is_bash = not script.startswith("#!") or "bash" in script.partition("\n")[0]
    has_module = (
        (is_bash and "BASH_ENV" in variables)
        or _DEFINES_MODULE.search(script)
        or any(re.search("(?i)modul|lmod|/etc/profile", " ".join(each.words)) for each in sourced)
    )
    for command in commands:
        if command.words[0] in ("module", "ml") and not has_module:
            remedy = "use a profile whose BASH_ENV defines it" if is_bash else "source the file that defines it"
            yield Problem(
                command.line, f"nothing provides module; {remedy}, or an image with the software and no such line"
            )
            break
    for command in commands:
        if command.words[0] == "salloc" and not has_account:
            remedy = "run it outside the job, or use a profile with a serviceAccountName and an image that has it"
            yield Problem(command.line, f"salloc cannot reach the cluster from this job; {remedy}")
    if commands:
        assigned = assignments(_ITS_OWN_VALUE.sub("", script))
        yield from _unset_folders(script, {*variables, *assigned}, sourced[0].line if sourced else None)


def _unset_folders(script: str, variables: set[str], first_sourced: int | None) -> Iterator[Problem]:
    """Slurm sites set these for every user. Unset, $SCRATCH/run is /run. A sourced file may set any."""
    for number, line in enumerate(script.split("\n")[:first_sourced], start=1):
        for name in _SITE_FOLDER.findall(re.sub(r"(^|\s)#.*", "", line)):
            # A script that tests for it copes without.
            if name not in variables and not re.search(rf'-[znd] +"?\$\{{?{name}\b', script):
                variables.add(name)
                yield Problem(number, f"${name} would be empty; set it where you submit, or in the profile")
