"""`moorage submit --wait` and `submit interactive`: what happens once the job has been created."""

import signal
from collections.abc import Mapping
from typing import Any

from moorage.adapters.cli.jobs.attach import attach
from moorage.adapters.cli.jobs.follow import follow, remove
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote import Cluster


def wait_for(cluster: Cluster, root: dict[str, Any], flags: Mapping[str, Any]) -> int:
    """Wait for the job or attach to its pod, delete it if `--rm` applies, and return the exit status."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    interactive = root["kind"] == "Pod"
    ended = False
    try:
        if interactive:
            status = attach(cluster, root, timeout=flags["pod_running_timeout"])
        else:
            timeout, stream = flags["wait_timeout"] or None, not flags.get("silent")
            status = follow(cluster, root, timeout=timeout, stream=stream, containers=flags["stream_container"])
        ended = True
    finally:
        if flags["rm"] and (interactive or not ended):
            remove(cluster, root)
            note(f"deleted {root['metadata']['name']}")
        elif not ended:
            note(f"{root['metadata']['name']} is still in the cluster; `moorage delete` ends it")
    return status
