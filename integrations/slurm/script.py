"""Gives a job's container what the script itself names, and refuses a script that the container could not run."""

import posixpath
import re
from collections.abc import Callable
from typing import Any

from moorage.core.errors import MoorageError
from moorage.integrations.slurm import environment, pyxis
from moorage.integrations.slurm.pod.containers import IMAGES
from moorage.integrations.slurm.request import Batch
from moorage.integrations.slurm.sbatch import body, shell
from moorage.integrations.slurm.sizing import Size


def provide(
    pod: dict[str, Any], container: dict[str, Any], batch: Batch, size: Size | None, note: Callable[[str], None]
) -> dict[str, str]:
    """Set the container's image and mounts, check the script's commands, and return the variables to copy."""
    request, text = batch.request, batch.script.decode(errors="surrogateescape")
    source = "script" if batch.script_name in ("", "-") else batch.script_name
    site = {
        each["name"]: each["value"] if "$" not in str(each.get("value", "$")) else shell.UNKNOWN
        for each in container.get("env", ())
        if each["name"] not in batch.weak_variables
    }
    copied = environment.copied(f"{text}\n{pyxis.variables_named(request)}", request, batch.environment, site, note)
    known = {name: str(value) for name, value in {**site, **copied, **request.export.values}.items()}
    folders = _folders(text, container, request.chdir)
    commands = shell.commands(text, known | folders)
    steps = body.steps(commands)

    image = pyxis.image_of(request, steps, source, known.get(IMAGES, ""), note)
    if image and container.get("image") not in (None, "", image):
        note(f"the whole script runs in {image}, and not in {container['image']}")
    if not (image := image or container.get("image", "")):
        raise MoorageError("no profile specified; give --profile, or --image to do without one")
    container["image"] = image
    if not pyxis.is_overridden(request, source):
        # srun holds a step's --container-image against it.
        container["env"] = [*container.get("env", ()), {"name": "SLURM_AGENT_IMAGE", "value": image}]
    pyxis.mount(container, request, steps, source, folders.get("PWD", ""))
    pyxis.check_root(pod, container, request, steps, source)
    for remark in pyxis.remarks(pod, container, request, steps, source):
        note(remark)
    if unread := pyxis.unread_variables(text, batch.environment):
        note(f"pyxis's variables have no effect, so give the options of those names: {', '.join(unread)}")

    problems = [
        *body.step_problems(steps, text, request, size),
        *body.command_problems(text, commands, known, has_account="serviceAccountName" in pod),
    ]
    remarks = [f"{source}, line {each.line}: {each.text}" for each in sorted(problems)]
    if remarks and not batch.is_lenient:
        raise MoorageError("\n".join([*remarks[:10], "--ignore-unknown-flags submits it even so"]))
    for remark in remarks:
        note(remark)
    return copied


def _folders(script: str, container: dict[str, Any], chdir: str) -> dict[str, str]:
    """Return the variables that name the working directory, where that is known. Mounts are often written with them."""
    start = container.get("workingDir", "")
    stays = not re.search(r"\b(cd|pushd)\b", script)
    found = {"SLURM_SUBMIT_DIR": start, "PWD": posixpath.join(start, chdir).rstrip("/") if stays else ""}
    return {name: path for name, path in found.items() if path.startswith("/")}
