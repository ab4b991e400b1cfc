"""--env. A value that is taken from the submitter's environment may be a token, so it goes in a Secret."""

import base64
import re
from collections.abc import Mapping

from moorage.core.errors import MoorageError
from moorage.integrations.kjob.profiles import Manifest
from moorage.integrations.slurm.sbatch.words import shown


def set_variables(
    pods: list[Manifest], wanted: Mapping[str, str | None], environment: Mapping[str, str], job_name: str
) -> list[Manifest]:
    """Set them in every container, over the profile's. Return the Secret, if one is needed."""
    secret, copied, entries = f"{job_name}-env", {}, list[Manifest]()
    for name, value in wanted.items():
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_.-]*", name):
            raise MoorageError(f"--env: '{shown(name)}' is not the name of a variable")
        if value is not None:
            # The kubelet would expand $(NAME).
            entries.append({"name": name, "value": value.replace("$", "$$")})
        elif name in environment:
            copied[name] = base64.b64encode(environment[name].encode(errors="surrogateescape")).decode()
            entries.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}})
        else:
            raise MoorageError(f"--env {name}: it is not set here; export it, or give {name}=VALUE")
    for pod in pods:
        for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())):
            # First, so that the profile's other variables can refer to them.
            container["env"] = [*entries, *(each for each in container.get("env", ()) if each["name"] not in wanted)]
    return [{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": secret}, "data": copied}] if copied else []
