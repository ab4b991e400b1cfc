"""Stays with a job that has just been submitted."""

import signal
from collections.abc import Mapping
from typing import Any

from moorage.adapters.cli.jobs.attach import attach
from moorage.adapters.cli.jobs.wait import follow, remove
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote import Cluster


def stay_with(cluster: Cluster, root: dict[str, Any], flags: Mapping[str, Any]) -> int:
    """Return the status to exit with."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    interactive = root["kind"] == "Pod"
    ended = False
    try:
        if interactive:
            status = attach(cluster, root, timeout=flags["pod_running_timeout"])
        else:
            stream = not flags.get("silent")
            status = follow(
                cluster,
                root,
                timeout=flags["wait_timeout"] or None,
                stream=stream,
                containers=flags["stream_container"],
            )
        ended = True
    finally:
        if flags["rm"] and (interactive or not ended):
            remove(cluster, root)
            note(f"deleted {root['metadata']['name']}")
        elif not ended:
            note(f"{root['metadata']['name']} is still in the cluster; `moorage delete` ends it")
    return status
