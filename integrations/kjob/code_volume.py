"""Gives a pod the folder of --code. A Secret carries the archive, and an init container unpacks it into a volume."""

import base64

from moorage.core.errors import MoorageError
from moorage.integrations.kjob.code_archive import Archive
from moorage.integrations.kjob.profiles import Manifest

FOLDER = "/code"

_MOUNT = {"name": "moorage-code", "mountPath": FOLDER}
_PACKED = {"name": "moorage-code-archive", "mountPath": "/moorage-code"}
_FILE = "code.tar.gz"


def start_in_code(pod: Manifest, container: Manifest) -> None:
    """Mount the volume as the working directory. That comes first, since a Slurm script is checked against both."""
    if any(each["mountPath"].rstrip("/") == FOLDER for each in container.get("volumeMounts", ())):
        raise MoorageError(f"--code: the profile already mounts a volume at {FOLDER}")
    pod["volumes"] = [*pod.get("volumes", ()), {"name": _MOUNT["name"], "emptyDir": {}}]
    container |= {"volumeMounts": [*container.get("volumeMounts", ()), dict(_MOUNT)], "workingDir": FOLDER}


def unpack(pod: Manifest, container: Manifest, archive: Archive, job_name: str) -> Manifest:
    """Add the init container, and return the Secret. It has the container's image and user, who so owns the files."""
    name = f"{job_name}-code"
    # It ends before the container starts, so the same CPU and memory cost nothing. A ResourceQuota may demand some.
    sizes = {
        kind: {each: amount for each, amount in amounts.items() if each in ("cpu", "memory")}
        for kind, amounts in container.get("resources", {}).items()
        if kind in ("requests", "limits")
    }
    alike: Manifest = {
        field: container[field] for field in ("image", "imagePullPolicy", "securityContext") if field in container
    }
    init = {
        "name": "unpack-code",
        **alike,
        "command": ["tar", "-xzpf", f"{_PACKED['mountPath']}/{_FILE}", "-C", FOLDER],
        "resources": sizes,
        "volumeMounts": [dict(_MOUNT), dict(_PACKED)],
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), init]
    pod["volumes"].append({"name": _PACKED["name"], "secret": {"secretName": name}})
    data = {_FILE: base64.b64encode(archive.content).decode()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
