"""pyxis's options on an srun line. A step runs in its node's pod, so they can only describe what that already has."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

# A profile's variable: FILE=IMAGE,... names the registry's image that stands for each squashfs file of the site.
IMAGES = "MOORAGE_SLURM_IMAGES"


def is_file(image: str) -> bool:
    return image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".squashfs", ".sif"))


def stand_in(file: str, images: str) -> str:
    """Return the image that the list has for a file, if any. Its patterns are held against the file's name alone."""
    pairs = (item.partition("=") for item in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", images)))
    return next((image for pattern, _, image in pairs if image and fnmatchcase(Path(file).name, pattern)), "")


def unmet(options: Mapping[str, str], image: str) -> Iterator[str]:
    """Yield what the options ask for that this pod, which runs that image, does not have.

    With no image, the submitter has said that the job's takes the place of any step's.
    """
    wanted = options.get("container-image", image)
    if is_file(wanted):
        wanted = stand_in(wanted, os.environ.get(IMAGES, "")) or wanted
    if image and _full_name(wanted) != _full_name(image):
        yield f"--container-image: the job runs in {image}, and a step cannot have another image"
    for mount in filter(None, options.get("container-mounts", "").split(",")):
        source, target = [*mount.split(":"), mount][:2]
        if not _is_mounted(Path(source), Path(target)):
            yield f"--container-mounts: the job's pod does not have {source} at {target}; add a volume to its profile"
    if "container-remap-root" in options and os.geteuid():
        yield "--container-remap-root: the job's pod does not run as root"
    if "container-writable" in options and _is_read_only("/"):
        yield "--container-writable: the job's pod has a read-only root"
    if "container-readonly" in options and not _is_read_only("/"):
        yield "--container-readonly: the job's pod has a writable root"


def left_writable(options: Mapping[str, str]) -> list[str]:
    """Return the mounts that are asked for as read-only and are not. The step can run, but unprotected."""
    mounts = (mount.split(":") for mount in options.get("container-mounts", "").split(","))
    return [each[1] for each in mounts if each[2:] and "ro" in each[2].split("+") and not _is_read_only(each[1])]


def _is_mounted(source: Path, target: Path) -> bool:
    """A source that is on none of the pod's volumes is the Slurm site's. A volume at the target stands for it."""
    if not target.exists():
        return False
    if source.exists() and (source.samefile(target) or source.stat().st_dev != Path("/").stat().st_dev):
        return source.samefile(target)
    return os.path.ismount(target)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _full_name(image: str) -> str:
    """Spell pyxis's [USER@][REGISTRY#]IMAGE[:TAG] and Kubernetes' name of the same image alike."""
    name = re.sub(r"^(docker://)?([^@/#:]+@(?!sha256:))?", "", image).replace("#", "/")
    name = re.sub(r"^((registry-1\.|index\.)?docker\.io/)?(library/)?", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
