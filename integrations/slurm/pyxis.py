"""pyxis's options, which give a step a container. A pod has one, so one image and one set of mounts serve the job."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from moorage.integrations.slurm.request import Request
from moorage.integrations.slurm.sbatch.body import Step
from moorage.integrations.slurm.sbatch.shell import UNKNOWN
from moorage.integrations.slurm.sbatch.words import Given

_IMAGE = re.compile(r"(?:docker://)?(?:[^@#/]+@(?=.*#))?(\w[-\w.:]*[#/])?(\w[-\w./:@]*)", re.ASCII)
_INSTEAD = "give sbatch --container-image=IMAGE, with a registry's image to take its place"


def _given(name: str, request: Request, steps: Sequence[Step], source: str) -> list[Given]:
    """Return sbatch's own option of that name, and then those of the srun lines."""
    own = [Given(name, value, origin) for option, value, origin in request.container if option == name]
    lines = [(step.options[name], step.line) for step in steps if step.options.get(name)]
    return own + [Given(name, value.replace(UNKNOWN, "$"), f"{source}, line {line}") for value, line in lines]


def is_overridden(request: Request, source: str) -> bool:
    """Return whether the command line names an image, which then takes the place of those in the script."""
    return any(
        not each.origin.startswith(f"{source}, line ") for each in _given("container-image", request, (), source)
    )


def image_of(request: Request, steps: Sequence[Step], source: str) -> str:
    """Return the image that the script names, if any."""
    named = _given("container-image", request, () if is_overridden(request, source) else steps, source)
    images: dict[str, Given] = {}
    for option in named:
        text = option.value or ""
        if "$" in text:
            raise option.error(f"is not known until the script runs; {_INSTEAD}")
        if not (match := _IMAGE.fullmatch(text)) or text.endswith((".sqsh", ".squashfs", ".sif")):
            raise option.error(f"Kubernetes cannot run an image from a file; {_INSTEAD}")
        images.setdefault((match[1] or "").replace("#", "/") + match[2], option)
        if len(images) > 1:
            raise option.error(f"one image serves a job, and {named[0].origin} names another; submit a job for each")
    return next(iter(images), "")


def mount(container: dict[str, Any], request: Request, steps: Sequence[Step], source: str) -> None:
    """Mount folders of the profile's volumes where the script wants them. A machine's own stay out of reach."""
    volumes = sorted(container.get("volumeMounts", ()), key=lambda each: -len(each["mountPath"]))
    for option in _given("container-mounts", request, steps, source):
        for item in filter(None, (option.value or "").split(",")):
            origin, target, flags = [*item.split(":", 2), "", ""][:3]
            target, is_read_only = target or origin, "ro" in flags.split("+")
            if "$" in origin and origin == target and not is_read_only:
                # The step sees what the script sees, wherever that is.
                continue
            if "$" in item or not (origin.startswith("/") and target.startswith("/")):
                raise option.error("mounts are made before the script runs, so write each as /FROM:/TO in full")
            origin, target = posixpath.normpath(origin), posixpath.normpath(target)
            holder = next((each for each in volumes if _is_within(origin, each["mountPath"])), None)
            if holder is None and any(posixpath.normpath(each["mountPath"]) == target for each in volumes):
                # The profile's volume stands for the folder of the Slurm site.
                continue
            if holder is None:
                raise option.error(f"no volume has {origin}; use a profile that mounts one there")
            if origin != target or (is_read_only and not holder.get("readOnly")):
                _add(container, _part_of(holder, origin, target, is_read_only=is_read_only), option)


def check_root(pod: dict[str, Any], container: dict[str, Any], steps: Sequence[Step], source: str) -> None:
    """Refuse a step that wants another user or root file system than the profile gives."""
    security = {**pod.get("securityContext", {}), **container.get("securityContext", {})}
    unmet = {
        "container-remap-root": security.get("runAsNonRoot") or security.get("runAsUser"),
        "container-writable": security.get("readOnlyRootFilesystem"),
        "container-readonly": not security.get("readOnlyRootFilesystem"),
    }
    for step in steps:
        for name in filter(unmet.get, step.options):
            problem = "the pod's securityContext says otherwise; remove the option, or use another profile"
            raise Given(name, None, f"{source}, line {step.line}").error(problem)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _part_of(holder: dict[str, Any], origin: str, target: str, *, is_read_only: bool) -> dict[str, Any]:
    field = "subPathExpr" if "subPathExpr" in holder else "subPath"
    part = posixpath.normpath(posixpath.join(holder.get(field, ""), posixpath.relpath(origin, holder["mountPath"])))
    flags = {"readOnly": True} if is_read_only else {}
    return {**holder, "mountPath": target, **({} if part == "." else {field: part}), **flags}


def _add(container: dict[str, Any], new: dict[str, Any], option: Given) -> None:
    path = new["mountPath"]
    there = next((each for each in container["volumeMounts"] if posixpath.normpath(each["mountPath"]) == path), None)
    if there is None and path != "/" and not _is_within(path, "/slurm"):
        container["volumeMounts"].append(new)
    elif there is not None and {**there, "mountPath": path, "readOnly": True} == new:
        there["readOnly"] = True
    elif there != new:
        raise option.error(f"something else is mounted at {path}, and all steps share the job's mounts")
