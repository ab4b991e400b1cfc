"""pyxis's options, which give a step a container. A pod has one, so one image and one set of mounts serve the job."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from moorage.integrations.slurm.pod.containers import IMAGES, is_file, stand_in
from moorage.integrations.slurm.request import Request
from moorage.integrations.slurm.sbatch.body import Step
from moorage.integrations.slurm.sbatch.options import BY_NAME, Takes
from moorage.integrations.slurm.sbatch.shell import UNKNOWN, assignments
from moorage.integrations.slurm.sbatch.words import Given, shown

_IMAGE = re.compile(r"(?:docker://)?(?:[^@#/]+@(?=.*#))?(\w[-\w.:]*[#/])?(\w[-\w./:@]*)", re.ASCII)
_INSTEAD = "give sbatch --container-image=IMAGE, with a registry's image to take its place"


def _given(name: str, request: Request, steps: Sequence[Step], source: str) -> list[Given]:
    """Return sbatch's own option of that name, and then those of the srun lines."""
    found = [(value, origin) for option, value, origin in request.container if option == name]
    found += [(step.options[name], f"{source}, line {step.line}") for step in steps if name in step.options]
    if BY_NAME[name].takes is Takes.NOTHING:
        return [Given(name, None, origin) for _, origin in found]
    return [Given(name, value.replace(UNKNOWN, "$"), origin) for value, origin in found if value]


def is_overridden(request: Request, source: str) -> bool:
    """Return whether the command line names an image, which then takes the place of those in the script."""
    return any(
        not each.origin.startswith(f"{source}, line ") for each in _given("container-image", request, (), source)
    )


def image_of(request: Request, steps: Sequence[Step], source: str, stand_ins: str, note: Callable[[str], None]) -> str:
    """Return the image that the script names, if any. `stand_ins` is the profile's list of images for files."""
    named = _given("container-image", request, () if is_overridden(request, source) else steps, source)
    images: dict[str, Given] = {}
    for option in named:
        text = option.value or ""
        if "$" in (posixpath.basename(text) if is_file(text) else text):
            raise option.error(f"is not known until the script runs; {_INSTEAD}")
        if is_file(text) and (image := stand_in(text, stand_ins)):
            note(f"the profile has {image} in place of the file {shown(posixpath.basename(text))}")
            text = image
        if is_file(text) or not (match := _IMAGE.fullmatch(text)):
            problem = f"Kubernetes cannot run an image from a file; {_INSTEAD}, or list one in the profile's {IMAGES}"
            raise option.error(problem)
        images.setdefault((match[1] or "").replace("#", "/") + match[2], option)
        if len(images) > 1:
            raise option.error(f"one image serves a job, and {named[0].origin} names another; submit a job for each")
    return next(iter(images), "")


def mount(container: dict[str, Any], request: Request, steps: Sequence[Step], source: str, folder: str) -> None:
    """Mount folders of the profile's volumes where the script wants them. A machine's own stay out of reach.

    `folder` is the script's working directory, if that is known.
    """
    volumes = sorted(container.get("volumeMounts", ()), key=lambda each: -len(each["mountPath"]))
    for option in _given("container-mounts", request, steps, source):
        for item in filter(None, (option.value or "").split(",")):
            origin, target, flags = [*item.split(":", 2), "", ""][:3]
            target, is_read_only = target or origin, "ro" in flags.split("+")
            if "$" in origin and origin == target and not is_read_only:
                # The step sees what the script sees, wherever that is.
                continue
            if origin.startswith(".") and target.startswith("/"):
                origin = posixpath.join(folder, origin)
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


def variables_named(request: Request) -> str:
    """Return sbatch's own --container-env. An srun line's is in the script, which thus names them already."""
    return " ".join(value for option, value, _ in request.container if option == "container-env")


def check_root(
    pod: dict[str, Any], container: dict[str, Any], request: Request, steps: Sequence[Step], source: str
) -> None:
    """Refuse a job or a step that wants another user or root file system than the profile gives."""
    security = _security(pod, container)
    unmet = {
        "container-remap-root": _is_not_root(security),
        "container-writable": security.get("readOnlyRootFilesystem"),
        "container-readonly": not security.get("readOnlyRootFilesystem"),
    }
    for name in filter(unmet.get, unmet):
        for option in _given(name, request, steps, source):
            raise option.error("the pod's securityContext says otherwise; remove the option, or use another profile")


def remarks(
    pod: dict[str, Any], container: dict[str, Any], request: Request, steps: Sequence[Step], source: str
) -> Iterator[str]:
    """Yield a note for each option that the pod does not honour in full, though the job can run without."""
    home = next((str(each.get("value", "")) for each in container.get("env", ()) if each["name"] == "HOME"), "")
    mounts = [each["mountPath"] for each in container.get("volumeMounts", ())]
    holders = [path for path in mounts if home and _is_within(home, path)]
    homes = holders or [path for path in mounts if _is_within(path, "/home") or _is_within(path, "/root")]
    unmet = {"container-name": "all of this job's steps share one container, but no other job does"}
    if not holders:
        unmet["container-mount-home"] = "has no effect, as the profile does not set HOME to a folder on a volume"
    if homes:
        unmet["no-container-mount-home"] = f"has no effect, as the profile mounts {homes[0]} for the whole job"
    if not _is_not_root(_security(pod, container)):
        unmet["no-container-remap-root"] = "has no effect, as the job runs as the image's user, which may be root"
    for name, text in unmet.items():
        yield from (option.remark(text) for option in _given(name, request, steps, source)[:1])


def unread_variables(script: str, environment: Mapping[str, str]) -> list[str]:
    """Return the variables that pyxis would take for options, whether the script sets them or its submitter has."""
    return sorted(name for name in {*assignments(script), *environment} if name.startswith("PYXIS_CONTAINER_"))


def _security(pod: dict[str, Any], container: dict[str, Any]) -> dict[str, Any]:
    return {**pod.get("securityContext", {}), **container.get("securityContext", {})}


def _is_not_root(security: Mapping[str, Any]) -> bool:
    return bool(security.get("runAsNonRoot") or security.get("runAsUser"))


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
