"""`moorage list`."""

import itertools
import json
import time
from collections.abc import Sequence

import click
import yaml

from moorage.adapters.cli.jobs.lookup import ALL_MODES, Filters, mode_of, modes_named, resource_of, select
from moorage.adapters.cli.printing.kubectl_style import age, aligned, roughly
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.remote.cluster import Cluster
from moorage.adapters.remote.paths import Manifest
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.pods import condition, labels, seconds_at, state, status
from moorage.integrations.kjob.status import queue_of

_FROM_STATUS = {
    "RayJob": {
        "Ray Cluster Name": "rayClusterName",
        "Job Status": "jobStatus",
        "Deployment Status": "jobDeploymentStatus",
        "Start Time": "startTime",
        "End Time": "endTime",
    },
    "RayCluster": {
        "Desired Workers": "desiredWorkerReplicas",
        "Available Workers": "availableWorkerReplicas",
        "CPUs": "desiredCPU",
        "Memory": "desiredMemory",
        "GPUs": "desiredGPU",
        "Status": "state",
    },
}


def list_jobs(cluster: Cluster, namespace: str, mode: str | None, filters: Filters, output: str | None) -> None:
    """An empty namespace means all."""
    roots = list(select(cluster, namespace, modes_named(mode) if mode else ALL_MODES, filters))
    if output in ("json", "yaml"):
        for root in roots:
            root["metadata"].pop("managedFields", None)
        document = {"apiVersion": "v1", "kind": "List", "items": roots}
        click.echo(json.dumps(document, indent=2) if output == "json" else yaml.safe_dump(document).rstrip("\n"))
    elif not roots:
        say_none_found(namespace)
    elif output == "name":
        click.echo("\n".join(f"{resource_of(mode_of(root))}/{root['metadata']['name']}" for root in roots))
    else:
        groups = itertools.groupby(roots, key=mode_of)
        click.echo("\n\n".join(_table(list(group), not namespace, not mode) for _, group in groups))


def say_none_found(namespace: str) -> None:
    click.echo(printable(f"No jobs found in namespace {namespace}.") if namespace else "No jobs found.", err=True)


def particulars(root: Manifest) -> dict[str, object]:
    """The columns that only its kind has."""
    if root["kind"] == "Pod":
        return {"Status": state(root)}
    if root["kind"] == "Job":
        completions = f"{status(root).get('succeeded', 0)}/{root['spec'].get('completions', 1)}"
        return {"Completions": completions, "Duration": _duration(root)}
    columns = _FROM_STATUS[root["kind"]]
    return {title: status(root).get(key, 0 if key.endswith("Replicas") else "") for title, key in columns.items()}


def _duration(job: Manifest) -> str:
    if not (start := status(job).get("startTime")):
        return ""
    end = status(job).get("completionTime") or condition(job, "Failed").get("lastTransitionTime")
    return roughly((seconds_at(end) if end else time.time()) - seconds_at(start))


def _table(roots: Sequence[Manifest], with_namespace: bool, with_mode: bool) -> str:
    def row(root: Manifest) -> dict[str, object]:
        metadata = root["metadata"]
        return {
            **({"Namespace": metadata["namespace"]} if with_namespace else {}),
            "Name": f"{mode_of(root).name.lower()}/{metadata['name']}" if with_mode else metadata["name"],
            "Profile": labels(root).get(keys.PROFILE, ""),
            "Local Queue": queue_of(root),
            **particulars(root),
            "Age": age(metadata["creationTimestamp"]),
        }

    rows = [row(root) for root in roots]
    # No cell is empty, so that awk counts them right.
    cells = (["-" if cell == "" else cell for cell in each.values()] for each in rows)
    return "\n".join(aligned([[title.upper() for title in rows[0]], *cells]))
