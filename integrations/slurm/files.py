"""The files that a job's pods get: the script, the runtime, and what is particular to the job."""

import base64
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from shlex import join, quote
from typing import Any

from moorage.core.errors import MoorageError
from moorage.integrations.slurm import keys
from moorage.integrations.slurm.pod import patterns
from moorage.integrations.slurm.pod.step_variables import NO_INDEX, folded
from moorage.integrations.slurm.request import Batch, format_indexes
from moorage.integrations.slurm.sizing import Size

# Of a ConfigMap's or a Secret's values together.
MOST_BYTES = 2**20

_COMMANDS = ("srun.sh", "scontrol.sh")
_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")


def config_map_fields(batch: Batch, size: Size) -> dict[str, Any]:
    contents = {**dict(_runtime()), "job.sh": _bytes("\n".join(_settings(batch, size)) + "\n")}
    spare_bytes = MOST_BYTES - sum(map(len, contents.values()))
    if len(batch.script) > spare_bytes:
        raise MoorageError(
            f"the script has {len(batch.script):,} bytes, and beside its arguments a ConfigMap has room for "
            f"{max(spare_bytes, 0):,}; put the bulk of it in the image or on a volume"
        )
    fields: dict[str, dict[str, str]] = {}
    for name, content in {keys.SCRIPT_KEY: batch.script, **contents}.items():
        try:
            fields.setdefault("data", {})[name] = content.decode()
        except UnicodeDecodeError:
            fields.setdefault("binaryData", {})[name] = base64.b64encode(content).decode()
    return fields


def copied_environment(copied: Mapping[str, str]) -> bytes:
    """Return the shell lines that export the variables that are copied from the submitter's environment."""
    content = _bytes("".join(f"{line}\n" for line in _exports(copied)))
    if len(content) > MOST_BYTES - 1024:
        raise MoorageError("--export: the variables are too large for a Secret, which holds 1 MiB")
    return content


def output_pattern(batch: Batch) -> str:
    return batch.request.output or ("slurm-%A_%a.out" if batch.request.array else "slurm-%j.out")


def _runtime() -> Iterator[tuple[str, bytes]]:
    for file in sorted(files(patterns.__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith((".py", ".sh")):
            yield file.name.removesuffix(".sh") if file.name in _COMMANDS else file.name, file.read_bytes()


def _settings(batch: Batch, size: Size) -> Iterator[str]:
    """Yield the lines of job.sh. It is POSIX sh, as an init image may have no other shell."""
    request, alarm = batch.request, batch.request.alarm
    yield from _exports(_variables(batch, size))
    numbers = {
        "first_id": batch.job_id,
        "cpus": size.cpus,
        "gpus": size.gpus,
        "seconds": request.seconds or 0,
        "append": request.append,
        "requeue": request.requeue,
        "output_is_default": not request.output,
        "alarm": alarm.signal if alarm else 0,
        "alarm_seconds": alarm.seconds_before if alarm else 0,
        "alarm_to_script": bool(alarm and alarm.to_script),
    }
    yield from (f"slurm_{name}={number:d}" for name, number in numbers.items())
    yield f"slurm_array={quote(' '.join(_ranges(batch)))}"
    yield "slurm_settings() {"
    yield f"    slurm_chdir={quote(request.chdir)}"
    for name, pattern in (
        ("input", request.input or "/dev/null"),
        ("output", output_pattern(batch)),
        ("error", request.error),
    ):
        yield f"    slurm_{name}={_word(pattern)}"
    yield "}"
    yield "slurm_start() {"
    yield from (f"    {line}" for line in _exports(request.export.values))
    interpreter = "" if batch.script.startswith(b"#!") else '"$BASH" '
    yield '    export PATH="$slurm_here:$PATH"'
    yield f'    exec {interpreter}"$slurm_here/{keys.SCRIPT_KEY}" {join(batch.arguments)}'
    yield "}"


def _variables(batch: Batch, size: Size) -> dict[str, str]:
    devices = ",".join(map(str, range(size.gpus)))
    return {
        **batch.request.variables,
        "SLURM_JOB_NUM_NODES": str(batch.nodes),
        "SLURM_JOB_USER": batch.user,
        "SLURM_CLUSTER_NAME": "moorage",
        "SLURM_CPUS_ON_NODE": str(size.cpus),
        "SLURM_JOB_CPUS_PER_NODE": folded([size.cpus] * batch.nodes),
        "SLURM_FIRST_NODE_TIMEOUT": f"{batch.first_node_timeout:g}",
        **({"SLURM_OVERCOMMIT": "1"} if batch.request.overcommit else {}),
        **({"SLURM_GPUS_ON_NODE": str(size.gpus), "SLURM_JOB_GPUS": devices} if size.gpus else {}),
        **({"SLURM_GPU_VARIABLE": size.gpu_variable, size.gpu_variable: devices} if size.gpu_variable else {}),
    }


def _ranges(batch: Batch) -> Iterator[str]:
    if not batch.request.array:
        return
    for part in format_indexes(batch.request.array.indexes).split(","):
        first, last, step = (
            int(each) for each in [*re.split("[-:]", part if "-" in part else f"{part}-{part}"), "1"][:3]
        )
        yield f"{first}:{step}:{(last - first) // step + 1}"


def _word(pattern: str) -> str:
    """Return the shell word that gives a file's name."""
    index = f"${{SLURM_ARRAY_TASK_ID-{NO_INDEX}}}"
    values = {"A": "$slurm_first_id", "a": index, "b": f"$(({index} % 10))", "J": "$SLURM_JOB_ID", "j": "$SLURM_JOB_ID"}
    values |= {"N": "$SLURM_SUBMIT_HOST", "s": "batch", "u": "$SLURM_JOB_USER", "x": "$SLURM_JOB_NAME"}

    def shell_text(piece: str | patterns.Field) -> str:
        if isinstance(piece, str):
            return quote(piece)
        value = f'"{values.get(piece.letter, 0)}"'
        return f'"$(printf %0{piece.width}d {value})"' if piece.width and piece.letter != "s" else value

    return "".join(map(shell_text, patterns.pieces(pattern)))


def _exports(variables: Mapping[str, str]) -> Iterator[str]:
    return (f"export {name}={quote(value)}" for name, value in variables.items() if _NAME.fullmatch(name))


def _bytes(text: str) -> bytes:
    if "\0" in text:
        raise MoorageError("no name, argument or variable can hold a NUL")
    return text.encode(errors="surrogateescape")
