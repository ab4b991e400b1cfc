"""Kueue's part in `moorage migrate`: its settings, and what differs once Moorage has its place."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from moorage.core.api import INVALID_WORKLOAD, Difference, Lookup, MovedJob, Path, Takeover, View, get_path
from moorage.integrations.kueue.configuration import CONFIG_GROUP
from moorage.integrations.kueue.hand_back import IN_USE, amendments, objection, pod_sets_of
from moorage.integrations.kueue.keys import GROUP, MANAGED, theirs
from moorage.integrations.kueue.objects import WORKLOAD
from moorage.integrations.kueue.queues import SCALABLE
from moorage.integrations.kueue.terms import find_workload

# The tag of a Kueue before v0.19, which evicts nobody for unready pods unless its file says so.
_BEFORE_DEFAULT_READINESS = re.compile(r":v?0\.(1[0-8]|[0-9])\.[^/]*$")


def _settings(
    configuration: dict[str, Any] | None, namespace: str, image: str, flag: Callable[[str], list[str]]
) -> dict[str, Any]:
    defaults = {"apiVersion": f"{CONFIG_GROUP}/v1beta2", "kind": "Configuration", "namespace": namespace}
    # Kueue's chart passes its gates by this flag. Kueue refuses to start if its file has some too.
    pairs = (each.partition("=") for given in flag("feature-gates")[-1:] for each in given.split(",") if each.strip())
    gates = {name.strip(): value.strip().lower() in ("1", "t", "true") for name, _, value in pairs}
    settings = defaults | (configuration or {})
    if _BEFORE_DEFAULT_READINESS.search(image) and settings.get("waitForPodsReady") is None:
        gates["DisableWaitForPodsReady"] = True
    in_file = settings.get("featureGates") or {}
    return settings | ({"featureGates": in_file | gates} if gates and isinstance(in_file, dict) else {})


def _differences(view: View, lookup: Lookup) -> Iterator[Difference]:
    yield from _workloads(view, lookup)
    admissions = filter(None, (queue.spec.admission for queue in view.queues()))
    flavors = (flavor for admission in admissions for group in admission.groups for flavor in group.flavors)
    # With a topology, Kueue too admits only what fits the nodes.
    for name in sorted({theirs(flavor.name) for flavor in flavors if not (flavor.scalable or flavor.levels)}):
        what = f'jobs would also have to fit its present nodes. If it is autoscaled, annotate it {SCALABLE}: "true"'
        yield Difference(f"ResourceFlavor {name}", what)


def _workloads(view: View, lookup: Lookup) -> Iterator[Difference]:
    """Yield the unfinished Workloads whose jobs Moorage refuses, or does not see."""
    jobs = {found.key: job for job in view.jobs() if (found := find_workload(job.source, lookup))}
    for found in lookup.all(WORKLOAD):
        conditions = found.body.status.get("conditions", ()) if found.body else ()
        if found.terminating or any(
            (each.get("type"), each.get("status")) == ("Finished", "True") for each in conditions
        ):
            continue
        if (job := jobs.get(found.key)) is None:
            of = f" for its {found.owners[0].kind}" if found.owners else ""
            what = f"Moorage finds no job to queue{of}, so it would never be admitted, or count in its queue"
            yield Difference(f"Workload {found.key}", what, blocks=True)
        elif job.terms.obstacle and job.terms.obstacle.reason == INVALID_WORKLOAD:
            what = f"its job, and any like it, would not be admitted: {job.terms.obstacle.message}"
            yield Difference(f"Workload {found.key}", what, blocks=True)


def _before_admission(job: MovedJob) -> Iterator[tuple[Path, Any]]:
    """Yield what Kueue itself would put back on an eviction, from the Workload's pod sets."""
    pod_sets, status = pod_sets_of(job), job.info.admission_status
    if not (job.kind and job.manifest and status) or job.kind.child_kind or job.kind.wraps:
        return
    for role in job.roles:
        if role.name not in pod_sets or role.path[-1:] != ("spec",) or get_path(job.manifest, role.path) is None:
            continue
        former, metadata = pod_sets[role.name]["template"], (*role.path[:-1], "metadata")
        for field in ("nodeSelector", "tolerations", "schedulingGates"):
            yield (*role.path, field), get_path(former, ("spec", field))
        yield (*metadata, "annotations"), get_path(former, ("metadata", "annotations"))
        # A pod set lacks the labels by which a Job selects its pods.
        labels, own = (
            get_path(job.manifest, (*metadata, "labels")) or {},
            get_path(former, ("metadata", "labels")) or {},
        )
        yield (
            (*metadata, "labels"),
            {key: value for key, value in labels.items() if key in own or GROUP not in key} or None,
        )
    if job.info.terms.least and (asked := get_path(pod_sets, ("main", "count"))) and asked > status.grants[0].count:
        yield ("spec", "parallelism"), asked
        if job.info.source.annotations.get(f"{GROUP}/job-completions-equal-parallelism", "").lower() == "true":
            yield ("spec", "completions"), asked


TAKEOVER = Takeover(
    labels={"app.kubernetes.io/name": "kueue"},
    settings=_settings,
    own_settings=("scalable",),
    finalizers=(IN_USE, MANAGED),
    differences=_differences,
    before_admission=_before_admission,
    objection=objection,
    hand_back=amendments,
)
