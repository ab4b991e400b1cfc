"""Finds the jobs that a command line names, and the objects that belong to them. Only objects with the mode label are
jobs.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

import click

from moorage.adapters.remote.cluster import Cluster
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest
from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.kjob import keys
from moorage.integrations.kjob.keys import MODES, Mode
from moorage.integrations.kjob.pods import JOB_UID, annotations, index_of, labels, selections
from moorage.integrations.kjob.status import nodes_of, queue_of
from moorage.integrations.slurm.elements import JobId, array_of, id_of, is_finished
from moorage.integrations.slurm.keys import JOB_ID, JOB_NAME, job_name

ALL_MODES = tuple(MODES.values())
# Keeps a selector well within what proxies take for a URL.
_JOBS_PER_LIST = 50
_SLURM_ID = re.compile(r"[0-9]{1,18}(_([0-9]+|\[[^]]*\]))?")


class NoSuchJobError(MoorageError):
    """A name matches no job, or several."""


class AmbiguousJobError(NoSuchJobError):
    """A name matches several jobs."""


class Target(NamedTuple):
    """A job's name as it was typed, and the kjob modes in which to look for it."""

    modes: Sequence[Mode]
    name: str


class Found(NamedTuple):
    """A job that was named. `positions` are those of an array's elements, if only some were."""

    root: Manifest
    positions: Collection[int] | None = None

    def has(self, pod: Manifest) -> bool:
        """Say whether this pod of the job is among those meant."""
        return self.positions is None or (index_of(pod) or 0) // nodes_of(self.root) in self.positions

    def whole(self, advice: str) -> Manifest:
        """Return the job, for a command that cannot act on part of an array."""
        if self.positions is not None:
            raise NoSuchJobError(f"that is part of the array {id_of(self.root)}; {advice}")
        return self.root


class Filters(NamedTuple):
    """The flags that narrow a list of jobs."""

    profile: str | None = None
    localqueue: str | None = None
    selector: str | None = None
    field_selector: str | None = None


def resource_of(mode: Mode) -> str:
    """Name a mode's kind as kubectl does: job.batch."""
    return ".".join(filter(None, (mode.kind.lower(), mode.api_version.rpartition("/")[0])))


def mode_of(root: Manifest) -> Mode:
    return MODES[labels(root)[keys.MODE].lower()]


def modes_named(word: str) -> Sequence[Mode]:
    """Return the modes for a word, which is a mode's name or a resource as `-o name` prints it."""
    if word.lower() in MODES:
        return [MODES[word.lower()]]
    if modes := [mode for mode in ALL_MODES if resource_of(mode) == word]:
        return modes
    raise click.UsageError(f"{word!r} is not one of the modes {', '.join(MODES)}{did_you_mean(word, MODES)}")


def parse_targets(words: Sequence[str]) -> list[Target]:
    """Read MODE NAME..., a lone NAME, or words that are each MODE/NAME or an id."""
    # Were several bare names allowed, a misspelt mode would pass for one, and the rest be deleted in any mode.
    if words[0].lower() in MODES or (words[1:] and "/" not in words[0] and not _SLURM_ID.fullmatch(words[0])):
        if not words[1:]:
            raise click.UsageError(f"give the name of the {words[0]} too")
        return [Target(modes_named(words[0]), name) for name in words[1:]]
    parts = (word.partition("/") for word in words)
    return [Target(modes_named(head), name) if slash else Target(ALL_MODES, head) for head, slash, name in parts]


def one_target(words: Sequence[str]) -> Target:
    target, *others = parse_targets(words)
    if others:
        raise click.UsageError("name one job")
    return target


def find(cluster: Cluster, namespace: str, target: Target, *, guess: bool = True) -> Found:
    """Return the one job that the target names: by its object's name, or else by a Slurm id or job name.

    With `guess`, a job name that several have means the only one that has not ended, or else the latest.
    """
    found: list[Manifest] = []
    errors, hint = [], ""
    for mode in target.modes:
        is_id = mode is keys.SLURM and target.name.isascii() and target.name.isdecimal() and len(target.name) < 19
        try:
            name = job_name(int(target.name)) if is_id else target.name
            root = cluster.get(mode.api_version, mode.kind, name, namespace)
        except RemoteError as error:
            errors.append(_raise_unless_per_mode(error))
            continue
        if root and (actual := labels(root).get(keys.MODE)) == mode.name:
            found.append(root)
        elif root:
            hint = f"; the {mode.kind} of that name " + (f"has the mode {actual}" if actual else "has no mode label")
    if len(found) == 1:
        return Found(found[0])
    if found:
        choices = " or ".join(f"{mode_of(root).name.lower()}/{root['metadata']['name']}" for root in found)
        raise AmbiguousJobError(f"several jobs are named {target.name}: say {choices}")
    if len(errors) == len(target.modes):
        raise errors[0]
    may_be_slurms = keys.SLURM in target.modes or (keys.JOB in target.modes and not hint)
    if may_be_slurms and (slurms := _find_slurm_job(cluster, namespace, target.name, guess=guess)):
        return slurms
    what = "job" if target.modes[1:] or target.modes[0] is keys.JOB else f"{target.modes[0].name.lower()} job"
    raise NoSuchJobError(f"no {what} {target.name!r} in namespace {namespace}{hint}")


def slurm_jobs(cluster: Cluster, namespace: str) -> list[Manifest]:
    """Return the namespace's Slurm jobs, in the order of their ids."""
    found = cluster.list(keys.SLURM.api_version, keys.SLURM.kind, namespace, f"{keys.MODE}={keys.SLURM.name},{JOB_ID}")
    return sorted(filter(id_of, found), key=id_of)


def _find_slurm_job(cluster: Cluster, namespace: str, name: str, *, guess: bool) -> Found | None:
    jobs = slurm_jobs(cluster, namespace)
    if _SLURM_ID.fullmatch(name):
        if (named := JobId.parse(name).positions(jobs)) is None:
            return None
        job, positions = named
        array = array_of(job)
        return Found(dict(job), positions if array and len(positions) < len(array.indexes) else None)
    jobs = [job for job in jobs if annotations(job).get(JOB_NAME) == name]
    if guess:
        jobs = [job for job in jobs if not is_finished(job)] or jobs[-1:]
    if jobs[1:]:
        ids = ", ".join(str(id_of(job)) for job in jobs[-10:])
        raise AmbiguousJobError(f"{len(jobs)} jobs are named {name}: say which by its id, as in {ids}")
    return Found(jobs[0]) if jobs else None


def select(cluster: Cluster, namespace: str, modes: Sequence[Mode], filters: Filters) -> Iterator[Manifest]:
    """Yield the jobs of these modes that pass the filters."""
    errors = []
    for mode in modes:
        selector = ",".join(filter(None, (f"{keys.MODE}={mode.name}", filters.selector)))
        try:
            roots = list(cluster.list(mode.api_version, mode.kind, namespace, selector, filters.field_selector or ""))
        except RemoteError as error:
            errors.append(_raise_unless_per_mode(error))
            continue
        # Not by selector: the queue has two labels, and a name must not be read as a selector.
        yield from (
            root
            for root in roots
            if filters.profile in (None, labels(root).get(keys.PROFILE))
            and filters.localqueue in (None, queue_of(root))
        )
    if len(errors) == len(modes):
        raise errors[0]


def _raise_unless_per_mode(error: RemoteError) -> RemoteError:
    """Return an error that concerns only one mode, and raise any other.

    A mode may be forbidden, as Ray's are where it is not installed, or lack a selected field.
    """
    if error.status == HTTPStatus.FORBIDDEN or str(error).startswith("field label"):
        return error
    if error.status == HTTPStatus.BAD_REQUEST:
        raise MoorageError(f"a selector is wrong: {error}")
    raise error


# A cluster's Kueue serves one or both.
WORKLOAD_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")


def pods_of(cluster: Cluster, root: Manifest) -> list[Manifest]:
    namespace = root["metadata"]["namespace"]
    return [pod for each in selections(root) for pod in cluster.list("v1", "Pod", namespace, each.labels, each.fields)]


def pods_by_job(cluster: Cluster, jobs: Sequence[Manifest]) -> Mapping[str, list[Manifest]]:
    """Return the pods of many Jobs in few requests, by each Job's uid."""
    pods: dict[str, list[Manifest]] = {job["metadata"]["uid"]: [] for job in jobs}
    for namespace in {job["metadata"]["namespace"] for job in jobs}:
        uids = [job["metadata"]["uid"] for job in jobs if job["metadata"]["namespace"] == namespace]
        for start in range(0, len(uids), _JOBS_PER_LIST):
            selector = f"{JOB_UID} in ({','.join(uids[start : start + _JOBS_PER_LIST])})"
            for pod in cluster.list("v1", "Pod", namespace, selector):
                pods[labels(pod)[JOB_UID]].append(pod)
    return pods | {job["metadata"]["uid"]: pods_of(cluster, job) for job in jobs if job["spec"].get("manualSelector")}


def workload_selector(root: Manifest) -> str:
    return f"kueue.x-k8s.io/job-uid={root['metadata']['uid']}"


def workloads_of(cluster: Cluster, root: Manifest) -> list[Manifest]:
    """Return the job's Kueue Workloads, in whichever version is served."""
    namespace, selector = root["metadata"]["namespace"], workload_selector(root)
    found = (if_allowed(cluster.list(version, "Workload", namespace, selector)) for version in WORKLOAD_VERSIONS)
    return next(filter(None, found), [])


def config_map_of(cluster: Cluster, job: Manifest) -> Manifest | None:
    """Return a Slurm job's ConfigMap. One of the same name that the job does not own is ignored."""
    metadata = job["metadata"]
    found = cluster.get("v1", "ConfigMap", metadata["name"], metadata["namespace"])
    owners = found["metadata"].get("ownerReferences", ()) if found else ()
    return found if any(owner["uid"] == metadata["uid"] for owner in owners) else None


def if_allowed(listing: Iterable[Manifest]) -> list[Manifest]:
    """Return the list, or an empty one if it is forbidden. It is for what only adds detail."""
    try:
        return list(listing)
    except RemoteError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return []
