"""`moorage list` and `moorage describe`."""

import base64
import itertools
import json
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import click
import yaml

from moorage.adapters.cli.jobs.lookup import (
    ALL_MODES,
    Filters,
    Found,
    config_map_of,
    find,
    if_allowed,
    mode_of,
    modes_named,
    one_target,
    pods_of,
    resource_of,
    select,
    workloads_of,
)
from moorage.adapters.cli.jobs.outcomes import Outcome, outcomes_of
from moorage.adapters.cli.jobs.tracker import part_progress
from moorage.adapters.cli.printing.kubectl_style import age, aligned, short_duration
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.remote.cluster import Cluster
from moorage.adapters.remote.paths import Manifest
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.pods import (
    annotations,
    condition,
    failure_code,
    labels,
    obstacle,
    order,
    seconds_at,
    state,
    status,
)
from moorage.integrations.kjob.status import progress, queue_of, time_of
from moorage.integrations.slurm import keys as slurm
from moorage.integrations.slurm.elements import cancelled_in
from moorage.integrations.slurm.request import format_indexes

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
    """Print a table for each mode, or the objects. An empty namespace means every namespace."""
    roots = list(select(cluster, namespace, modes_named(mode) if mode else ALL_MODES, filters))
    if output in ("json", "yaml"):
        for root in roots:
            root["metadata"].pop("managedFields", None)
        document = {"apiVersion": "v1", "kind": "List", "items": roots}
        click.echo(json.dumps(document, indent=2) if output == "json" else yaml.safe_dump(document).rstrip("\n"))
    elif not roots:
        _say_none_found(namespace)
    elif output == "name":
        click.echo("\n".join(f"{resource_of(mode_of(root))}/{root['metadata']['name']}" for root in roots))
    else:
        groups, outcomes = itertools.groupby(roots, key=mode_of), outcomes_of(cluster, roots)
        click.echo("\n\n".join(_table(list(group), outcomes, not namespace, not mode) for _, group in groups))


def _say_none_found(namespace: str) -> None:
    click.echo(printable(f"No jobs found in namespace {namespace}.") if namespace else "No jobs found.", err=True)


def _kind_columns(root: Manifest) -> dict[str, object]:
    """Return the columns that only this job's kind has."""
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
    return short_duration((seconds_at(end) if end else time.time()) - seconds_at(start))


def _table(roots: Sequence[Manifest], outcomes: Mapping[str, Outcome], with_namespace: bool, with_mode: bool) -> str:
    def row(root: Manifest) -> dict[str, object]:
        metadata = root["metadata"]
        return {
            **({"Namespace": metadata["namespace"]} if with_namespace else {}),
            "Name": f"{mode_of(root).name.lower()}/{metadata['name']}" if with_mode else metadata["name"],
            **({"Job Name": annotations(root).get(slurm.JOB_NAME, "")} if mode_of(root) is keys.SLURM else {}),
            "Profile": labels(root).get(keys.PROFILE, ""),
            "Local Queue": queue_of(root),
            **_kind_columns(root),
            **({"State": outcome.state, "Exit": outcome.code} if (outcome := outcomes.get(metadata["uid"])) else {}),
            "Age": age(metadata["creationTimestamp"]),
        }

    rows = [row(root) for root in roots]
    # No cell is empty, so that awk counts them right.
    cells = (["-" if cell == "" else cell for cell in each.values()] for each in rows)
    return "\n".join(aligned([[title.upper() for title in rows[0]], *cells]))


def describe(cluster: Cluster, namespace: str, words: Sequence[str], filters: Filters) -> None:
    """Describe the named job, or all those of a mode. An empty namespace means every namespace."""
    if len(words) == 1 and words[0].lower() in keys.MODES:
        jobs = [Found(root) for root in select(cluster, namespace, modes_named(words[0]), filters)]
    elif namespace and filters == Filters():
        jobs = [find(cluster, namespace, one_target(words))]
    else:
        raise click.UsageError("-p, -l and -A choose among a mode's jobs, so they cannot go with a name")
    if not jobs:
        _say_none_found(namespace)
    namespaces = {job.root["metadata"]["namespace"] for job in jobs}
    events = {each: if_allowed(cluster.list("v1", "Event", each)) for each in namespaces}
    for position, job in enumerate(jobs):
        lines = _lines(cluster, job, events[job.root["metadata"]["namespace"]])
        click.echo("\n" * bool(position) + "\n".join(lines))


def _lines(cluster: Cluster, job: Found, all_events: Sequence[Manifest]) -> Iterator[str]:
    """Yield the description of one job."""
    root = job.root
    pods = sorted(filter(job.has, pods_of(cluster, root)), key=order)
    uids = {each["metadata"]["uid"] for each in (root, *pods)}
    events = sorted((each for each in all_events if each["involvedObject"].get("uid") in uids), key=time_of)
    own_events = [each for each in events if each["involvedObject"]["uid"] == root["metadata"]["uid"]]
    config_map = config_map_of(cluster, root) if mode_of(root) is keys.SLURM else None
    created = root["metadata"]["creationTimestamp"]
    whole = progress(root, pods, [*own_events, *workloads_of(cluster, root)])
    facts = {
        "Name": root["metadata"]["name"],
        "Namespace": root["metadata"]["namespace"],
        "Mode": mode_of(root).name,
        "Profile": labels(root).get(keys.PROFILE),
        "Queue": queue_of(root),
        "Priority": labels(root).get(keys.PRIORITY_CLASS) or _pod_spec(root).get("priorityClassName"),
        "Time Limit": _time_limit(root),
        "Job Id": labels(root).get(slurm.JOB_ID),
        "Job Name": annotations(root).get(slurm.JOB_NAME),
        "User": annotations(root).get(slurm.USER),
        "Nodes": annotations(root).get(slurm.NODES),
        "Array": annotations(root).get(slurm.ARRAY),
        "Cancelled": format_indexes(cancelled_in(config_map)),
        "Entrypoint": root.get("spec", {}).get("entrypoint"),
        "Created": f"{created} ({age(created)} ago)",
        **_kind_columns(root),
        "Status": str(whole if job.positions is None else part_progress(job, pods, whole)),
    }
    yield from aligned((f"{title}:", value) for title, value in facts.items() if value not in (None, ""))
    containers = _pod_spec(root).get("containers", ())
    yield from _section("Containers", ["NAME", "IMAGE", "RESOURCES", "COMMAND"], map(_container_row, containers))
    yield from _section("Pods", ["NAME", "STATUS", "NODE", "AGE", "WHY"], map(_pod_row, pods))
    yield from _section("Events", ["AGE", "TYPE", "REASON", "OBJECT", "MESSAGE"], map(_event_row, events))
    if script := _script(config_map or {}):
        yield "\nScript:"
        for line in script.removesuffix("\n").split("\n"):
            yield f"  {printable(line.expandtabs())}".rstrip()


def _section(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    if listed := list(rows):
        yield f"\n{title}:"
        yield from (f"  {line}" for line in aligned([headers, *listed]))


def _pod_spec(root: Manifest) -> Manifest:
    spec: Manifest = root["spec"]["template"]["spec"] if root["kind"] == "Job" else root.get("spec", {})
    return spec


def _time_limit(root: Manifest) -> str:
    limit = annotations(root).get(keys.TIME_LIMIT) or labels(root).get(keys.MAX_SECONDS, "")
    return f"{limit}s" if limit.isdecimal() else limit


def _container_row(container: Manifest) -> Sequence[object]:
    stated = container.get("resources", {})
    amounts = stated.get("limits", {}) | stated.get("requests", {})
    resources = ",".join(f"{name}={amount}" for name, amount in amounts.items())
    command = shlex.join([*container.get("command", ()), *container.get("args", ())])
    return container["name"], container.get("image", ""), resources or "-", command


def _pod_row(pod: Manifest) -> Sequence[object]:
    why = obstacle(pod)[1] or (f"exit code {code}" if (code := failure_code(pod)) else "")
    metadata = pod["metadata"]
    return metadata["name"], state(pod), pod["spec"].get("nodeName", "-"), age(metadata["creationTimestamp"]), why


def _event_row(event: Manifest) -> Sequence[object]:
    about = f"{event['involvedObject'].get('kind', '').lower()}/{event['involvedObject'].get('name', '')}"
    return age(time_of(event)), event.get("type", ""), event.get("reason", ""), about, event.get("message", "")


def _script(config_map: Manifest) -> str:
    if encoded := config_map.get("binaryData", {}).get(slurm.SCRIPT_KEY):
        return base64.b64decode(encoded).decode(errors="replace")
    data = config_map.get("data", {})
    # The second is kjob's own key.
    return str(data.get(slurm.SCRIPT_KEY) or data.get("script", ""))
