"""`moorage slurm-commands`, which writes a script for each of Slurm's commands, for clients to find on a PATH."""

import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from moorage.core.errors import MoorageError

_HEAD = "#!/bin/sh\n# Written by `moorage slurm-commands`.\n"
_SLURMS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
# Clients need these to exist. Snakemake takes an empty list of accounts as no objection.
ONLY_ANSWERS = {
    "sacctmgr": ("sacctmgr: error: Moorage has no accounts; see `moorage queues`", 1),
    "sshare": ("sshare: Moorage has no accounts; `moorage queues` shows the queues' shares", 0),
}


def write_commands(folder: Path, available: Collection[str]) -> list[str]:
    """Write the scripts, and return their names. No file is replaced but one that this wrote."""
    program = shlex.join(
        [sys.executable, "-P", "-c", "from moorage.adapters.cli.main import main; main(prog_name='moorage')"]
    )
    bodies = {name: f"echo {shlex.quote(text)} >&2\nexit {code}\n" for name, (text, code) in ONLY_ANSWERS.items()}
    bodies |= {name: f'exec {program} {name} "$@"\n' for name in _SLURMS if name in available}
    try:
        for path in (folder / name for name in bodies):
            if path.is_symlink() or (path.exists() and not path.read_bytes().startswith(_HEAD.encode())):
                raise MoorageError(f"{path} exists and is not Moorage's; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for name, body in bodies.items():
            (folder / name).write_text(_HEAD + body)
            (folder / name).chmod(0o755)
    except OSError as error:
        raise MoorageError(f"{error.filename or folder}: {error.strerror}") from None
    return sorted(bodies)
