"""Gives a pod the folder of --code. A Secret carries the archive, and an init container unpacks it into a volume."""

import base64
import tarfile
from collections.abc import Mapping
from pathlib import Path

from moorage.core.errors import MoorageError
from moorage.integrations.kjob.code_archive import Archive
from moorage.integrations.kjob.profiles import Manifest
from moorage.integrations.slurm.inside import CALLED_IN, like_worker

FOLDER = "/code"

_MOUNT = {"name": "moorage-code", "mountPath": FOLDER}
_PACKED = {"name": "moorage-code-archive", "mountPath": "/moorage-code"}
_FILE = "code.tar.gz"


def inherited(environment: Mapping[str, str], root: Path = Path("/")) -> Archive | None:
    """Return this pod's own archive, if sbatch was called in its code. The new job starts there, so it needs it."""
    packed = root / _PACKED["mountPath"].lstrip("/") / _FILE
    if not (Path(environment.get(CALLED_IN, "")).is_relative_to(FOLDER) and packed.exists()):
        return None
    with tarfile.open(packed) as archive:
        files = len(archive.getnames())
    return Archive(packed.read_bytes(), files, ("--code: they are as this job got them, without what it has written",))


def start_in_code(pod: Manifest, container: Manifest) -> None:
    """Mount the volume as the working directory. That comes first, since a Slurm script is checked against both."""
    if any(each["mountPath"].rstrip("/") == FOLDER for each in container.get("volumeMounts", ())):
        raise MoorageError(f"--code: the profile already mounts a volume at {FOLDER}")
    pod["volumes"] = [*pod.get("volumes", ()), {"name": _MOUNT["name"], "emptyDir": {}}]
    container |= {"volumeMounts": [*container.get("volumeMounts", ()), dict(_MOUNT)], "workingDir": FOLDER}


def unpack(pod: Manifest, container: Manifest, archive: Archive, job_name: str) -> Manifest:
    """Add the init container, and return the Secret. It has the container's image and user, who so owns the files."""
    name = f"{job_name}-code"
    alike = like_worker({"resources": {}, **container})
    alike |= {field: container[field] for field in ("image", "imagePullPolicy") if field in container}
    alike.pop("workingDir")
    init = {
        "name": "unpack-code",
        **alike,
        "command": ["tar", "-xzpf", f"{_PACKED['mountPath']}/{_FILE}", "-C", FOLDER],
        "volumeMounts": [dict(_MOUNT), dict(_PACKED)],
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), init]
    container["volumeMounts"].append(dict(_PACKED))
    pod["volumes"].append({"name": _PACKED["name"], "secret": {"secretName": name}})
    data = {_FILE: base64.b64encode(archive.content).decode()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
