"""Which of the submitter's variables go with a job.

Slurm copies them all. Here they are stored in a Secret and land in another system's image, so by default only those
that the script names are copied.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from moorage.integrations.slurm.request import Request

# A pod has its own.
_OF_THE_POD = """
    _ BASH* CUDA_VISIBLE_DEVICES EUID HOME HOSTNAME JOB_COMPLETION_INDEX KUBERNETES_* LOGNAME MOORAGE_IMAGE
    MOORAGE_PROFILE NVIDIA_* OLDPWD PATH PPID PWD SHELL SHELLOPTS SHLVL SLURM* TERM UID
"""
# In a container they would be wrong.
_OF_THIS_MACHINE = """
    CONDA_* DISPLAY DYLD_* ENV KUBECONFIG LANG LC_* LD_* PYTHONHOME SSH_* TMPDIR VIRTUAL_ENV XDG_*
"""
# Any mention but an assignment counts, since $((N + 1)) and os.environ["N"] read a variable too.
_MENTION = re.compile(r"(?<!\w)[A-Za-z_]\w*+(?!=[^=])|(?<=\$)\w+|(?<=\$\{)\w+", re.ASCII)


def portable(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that mean the same in a pod."""
    return {name: value for name, value in environment.items() if not _among(name, _OF_THE_POD + _OF_THIS_MACHINE)}


def copied(
    script: str, request: Request, environment: Mapping[str, str], site: Collection[str], note: Callable[[str], None]
) -> dict[str, str]:
    """Return what to copy. `site` has the names that the profile sets, which only a name in --export overrides."""
    export, by_default = request.export, "export" not in request.given
    # The pod sets USER to the same.
    named = set(_MENTION.findall(re.sub(r"(?m)^[ \t]*#.*", "", script))) & environment.keys() - {"USER"}
    wanted = set(environment) if export.everything else named if by_default else set()
    wanted -= {*export.names, *export.values}
    taken = wanted.intersection(portable(environment)).difference(site)

    def say(text: str, names: Iterable[str]) -> None:
        if listed := ", ".join(sorted(names)):
            note(f"{text}: {listed}")

    say("copied from your environment, as the script names them", taken if by_default else ())
    say("not copied, as the profile sets them (--export=ALL,NAME overrides it)", (wanted & named).intersection(site))
    local = (name for name in (wanted & named).difference(site) if _among(name, _OF_THIS_MACHINE))
    say("not copied, as they describe this machine (--export=ALL,NAME copies one)", local)
    return {name: value for name, value in environment.items() if name in taken or name in export.names}


def _among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
