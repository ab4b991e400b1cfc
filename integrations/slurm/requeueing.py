"""Has a Job run its pods again when they are evicted, lose one another, or call `scontrol requeue`."""

from typing import Any

from moorage.core.model.restarts import REQUEUE_CODE, RESTARTS

# `slurm_again` in pod/entrypoint.sh.
_EXIT_CODE = 199


def allow(spec: dict[str, Any], container: dict[str, Any]) -> None:
    """Change the Job's spec, and the container in it that runs the script."""
    evicted = {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    asked = {"onExitCodes": {"containerName": container["name"], "operator": "In", "values": [_EXIT_CODE]}}
    spec["podFailurePolicy"] = {"rules": [{"action": "Ignore", **rule} for rule in (evicted, asked)]}
    spec["template"]["metadata"]["annotations"][REQUEUE_CODE] = str(_EXIT_CODE)
    count = {"fieldRef": {"fieldPath": f"metadata.annotations['{RESTARTS}']"}}
    container["env"] = [*container.get("env", ()), {"name": "SLURM_RESTART_COUNT", "valueFrom": count}]
