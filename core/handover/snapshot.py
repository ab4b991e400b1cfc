"""A cluster at one moment, as a controller that has just started would see it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from moorage.core.decode.job import read_job
from moorage.core.events import AnyObject, Observed, Started, Synced
from moorage.core.fold.events import advance
from moorage.core.fold.jobs.building import job_info
from moorage.core.fold.jobs.mutations import Mutation
from moorage.core.framework.jobs import JobKind, Lookup
from moorage.core.framework.takeover import Difference, MovedJob
from moorage.core.model.meta import Manifest, Meta, object_key
from moorage.core.model.objects import POD, Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.release.plan import ReleaseStep, title
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import LIVE, JobState


class Snapshot:
    """The folded `state`, and in `manifests` the whole objects that a migration may change, by kind id and key."""

    def __init__(
        self, policy: Policy, objects: Iterable[AnyObject], manifests: Mapping[tuple[str, str], Manifest], now: float
    ) -> None:
        self.policy, self.manifests, self.now = policy, manifests, now
        self.state, _ = advance(ClusterState(), Started(policy.record, shadow=True), now, policy)
        for each in objects:
            self.state, _ = advance(self.state, Observed(each), now, policy)
        self.state, _ = advance(self.state, Synced(), now, policy)

    def jobs(self) -> Iterator[tuple[str, MovedJob]]:
        """Yield the readable, unfinished jobs that need admission, each with its name for the user."""
        for _, job_state in sorted(self.state.jobs.items()):
            resolved = job_state.resolved
            is_over = resolved.job.outcome or resolved.source.terminating
            if resolved.terms.queue and not (is_over or resolved.source.problem or resolved.id.is_growth):
                yield job_title(job_state), self._moved(job_state)

    def pod_findings(self, scheduler: str, check: Callable[[Pod, Lookup], str] | None) -> Iterator[Difference]:
        """Yield what `check` says of the waiting pods that have this scheduler name."""
        for _, pod in sorted(self.state.pods.items()) if check else ():
            is_waiting = pod.scheduler == scheduler and not (pod.node or pod.finished or pod.terminating)
            if check and is_waiting and (why := check(pod, Lookup(self.state.objects))):
                yield Difference(title(POD.name, pod), why, blocks=True)

    def _moved(self, job_state: JobState) -> MovedJob:
        resolved, by_key = job_state.resolved, job_state.pods.by_key
        kind = resolved.kind if isinstance(resolved.kind, JobKind) and not resolved.terms.gate else None
        manifest = self.manifests.get((kind.kind.id, resolved.source.key)) if kind else None
        keys = () if kind else sorted(job_state.pods.keys_in(*LIVE))
        return MovedJob(
            info=job_info(job_state, self.state),
            kind=kind,
            manifest=manifest,
            roles=read_job(kind, manifest).roles if kind and manifest else (),
            pods=[(pod, by_key[key].role) for key in keys if (pod := self.manifests.get((POD.id, key)))],
            lookup=Lookup(self.state.objects),
            read=lambda kind, name: self.manifests.get((kind.id, object_key(resolved.id.namespace, name))),
        )


def job_title(job_state: JobState) -> str:
    name = title(job_state.resolved.kind.name, job_state.resolved.source)
    return f"{name}+more" if job_state.resolved.id.is_growth else name


def step_if_needed(kind: Kind[Any], manifest: Manifest, action: str, change: Mutation) -> Iterator[ReleaseStep]:
    """Yield the step, unless it would leave the object as it is."""
    if change(copy.deepcopy(dict(manifest))):
        yield ReleaseStep(kind, target_of(kind, manifest), action, change)


def target_of(kind: Kind[Any], manifest: Manifest) -> Meta:
    metadata = manifest["metadata"]
    identity = {"name": metadata["name"], "namespace": metadata.get("namespace", ""), "uid": metadata["uid"]}
    return Object(kind=kind.id, api_version=manifest["apiVersion"], **identity)
