"""The simulated operator of jobs that have no manifest, as in a fork: the log keeps only decoded objects."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from msgspec.structs import replace

from moorage.core.decode.gpus import pod_with_devices
from moorage.core.events import Observed
from moorage.core.fold.jobs.desired import EditAction, JobEdit
from moorage.core.framework.jobs import JobKind
from moorage.core.model.admission import grants_digest
from moorage.core.model.job import REQUEUED, Outcome, Role
from moorage.core.model.meta import object_key
from moorage.core.model.pod import Cause, Pod
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.cluster import Cluster
from moorage.core.simulation.operator import MOST_PODS
from moorage.core.state.jobs import LIVE, JobState, PodPhase


class StateOperator:
    """Creates and deletes pods for such jobs, from the roles that the state has. Its pods run for ever.

    `_due` has the jobs whose pods are yet to be created, and `_made` those whose pods were, and that end with them.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._due: set[str] = set()
        self._made: set[str] = set()

    def start(self, job: str) -> None:
        """Let a job have its pods as soon as it is not suspended."""
        self._due.add(job)

    def edit(self, job_state: JobState, edit: JobEdit) -> None:
        """Apply an edit to the decoded job. `edit.change` is of no use here, as it works on a manifest."""
        match edit.action:
            case EditAction.START:
                assert job_state.admission_status is not None
                self.start(job_state.key)
                digest = grants_digest(job_state.admission_status.grants)
                self._rewrite(job_state, suspended=False, edited=digest, ready=True)
            case EditAction.STOP:
                self._rewrite(job_state, suspended=True, edited="", ready=False)
            case EditAction.HAND_OVER:
                self._rewrite(job_state, suspended=True)
            case EditAction.RESUME:
                self.start(job_state.key)
                self._rewrite(job_state, suspended=False)
            case EditAction.ANNOTATE:
                self._rewrite(job_state, requeued=job_state.resolved.source.annotations.get(REQUEUED, ""))
            case EditAction.END:
                self.end(job_state, "Failed")
            case EditAction.REQUEUE:
                self._rewrite(job_state, requeued=edit.message, suspended=True)

    def end(self, job_state: JobState, outcome: Outcome) -> None:
        if has_object(job_state) and not job_state.resolved.job.outcome:
            self._made.discard(job_state.key)
            self._rewrite(job_state, outcome=outcome, presumed=True)

    def reconcile(self, job_state: JobState) -> None:
        """Delete a stopped job's pods, create a started one's, or end a job whose pods have all succeeded."""
        cluster, job, job_pods = self._cluster, job_state.resolved.job, job_state.pods
        if job.suspended or job.outcome == "Failed":
            for key in job_pods.keys_in(*LIVE):
                cluster.delete(cluster.state.pods[key], Cause("Ended", "its job had no more use for it"))
        elif job_state.key in self._due and not job.outcome:
            self._due.remove(job_state.key)
            self._made.add(job_state.key)
            for role in (role for role in job.roles if not role.after):
                for pod in islice(self._missing(job_state, role), MOST_PODS):
                    cluster.create(Arrival(pod))
        elif job_state.key in self._made and job_pods.count(PodPhase.SUCCEEDED) and not job_pods.count(*LIVE):
            self.end(job_state, "Succeeded")

    def _missing(self, job_state: JobState, role: Role) -> Iterator[Pod]:
        """Yield the pods that a role lacks."""
        resolved, grant, cluster = job_state.resolved, job_state.overrides.grants.get(role.name), self._cluster
        kind, source = resolved.kind, resolved.source
        label = {kind.label: source.name} if kind.label and not kind.name_of else {}
        pod = replace(
            resolved.terms.as_created(role.name, role.template),
            labels={**role.template.labels, **label, **role.labels},
            owners=source.owners,
            priority=resolved.terms.implied_priority,
        )
        pod = pod_with_devices(pod, cluster.policy.devices)
        pod = cluster.ours(grant.confine(pod)) if grant else pod
        names = (f"{source.name}-{role.name}-{index}" for index in count())
        free = (name for name in names if not cluster.is_taken(object_key(source.namespace, name)))
        wanted = min(role.left, grant.count) if grant else role.left
        for _ in range(wanted - job_state.pods.count(*LIVE, role=role.name)):
            yield replace(pod, name=(name := next(free)), uid=f"Pod/{source.namespace}/{name}")

    def _rewrite(self, job_state: JobState, requeued: str = "", **fields: Any) -> None:
        """Record the job's object with these fields of its `Job` changed, and with `requeued` as that annotation."""
        source = job_state.resolved.source
        stored = self._cluster.state.objects(source.kind)[source.key]
        annotations = {key: value for key, value in stored.annotations.items() if key != REQUEUED}
        annotations |= job_state.resolved.terms.notes
        changed = replace(
            stored,
            labels={**stored.labels, **job_state.resolved.terms.hand_over},
            annotations=annotations | ({REQUEUED: requeued} if requeued else {}),
            job=replace(stored.job, **fields),
        )
        self._cluster.record(Observed(changed))


def has_object(job_state: JobState) -> bool:
    """Say whether the job has an object to itself, from which an operator creates its pods."""
    resolved = job_state.resolved
    is_whole = not (resolved.id.part or resolved.id.is_growth)
    return isinstance(resolved.kind, JobKind) and is_whole and bool(resolved.job.roles)
