"""Everything that acts on jobs in a simulation: their operators, and a stand-in for the `JobReconciler`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import FieldError
from moorage.core.events import Evict, Observed
from moorage.core.fold.jobs.admission import awaited_checks
from moorage.core.fold.jobs.building import wait_cause
from moorage.core.fold.jobs.desired import (
    MISDIRECTED,
    JobEdit,
    desired_edit,
    edit_for_eviction,
    placeholder_to_adopt,
    pods_to_delete,
    pods_to_fail,
    pods_to_replace,
    pods_to_ungate,
)
from moorage.core.fold.jobs.mutations import Mutation
from moorage.core.fold.jobs.ownership import is_job_itself, is_part_of_a_job
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import Grant
from moorage.core.model.meta import kind_id
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Member, Membership
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.reasons import SUSPENDED
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.cluster import Cluster
from moorage.core.simulation.operator import Operator, StoredJob
from moorage.core.simulation.state_operator import StateOperator, has_object
from moorage.core.state.cluster import JOB, ClusterState
from moorage.core.state.jobs import InheritedMetadata, JobId, JobState


class JobControllers:
    """Runs an `Operator` for each job that has a manifest, and the `StateOperator` for the others.

    It also makes the edits, releases and deletions that are due to each job, as the controller would. Jobs are kept by
    kind and key. `_dirty` is the work queue of operators.
    """

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster = cluster
        self._policy = policy
        self._stored: dict[tuple[str, str], StoredJob] = {}
        self._operators: dict[tuple[str, str], Operator] = {}
        self._by_pod: dict[str, Operator] = {}
        self._arrived: list[StoredJob] = []
        self._unadopted: list[str] = []
        self._dirty: dict[Operator, None] = {}
        self._seen = cluster.state
        self.state_operator = StateOperator(cluster)

    def arrive(self, arrival: Arrival) -> None:
        """Store a new job, or a new version of one."""
        stored = StoredJob(arrival, self._policy.job_kinds[arrival.object.kind])
        if former := self._stored.get(identity := (stored.object.kind, stored.object.key)):
            stored.object = replace(stored.object, created=former.object.created)
        self._stored[identity] = stored
        self._arrived.append(stored)
        self._cluster.record(Observed(stored.object))

    def pods_of(self, kind: str, key: str) -> list[str]:
        return operator.pod_keys if (operator := self._operators.get((kind, key))) else []

    def forget(self, kind: str, key: str) -> None:
        self._stored.pop((kind, key), None)
        if operator := self._operators.pop((kind, key), None):
            self._dirty.pop(operator, None)
            for pod in operator.pod_keys:
                self._by_pod.pop(pod, None)

    def replaces(self, gone: Member) -> bool:
        """Say whether a job decides if this pod is replaced. Otherwise the simulation replaces it."""
        job_state = self._cluster.state.jobs.get(gone.job)
        if job_state and job_state.resolved.is_placeholder and job_state.phase is not Phase.ADMITTED:
            # A new pod would only be deleted again.
            return True
        job = job_state.resolved.job if job_state and has_object(job_state) else None
        return gone.pod.key in self._by_pod or bool(job and (job.suspended or job.outcome))

    def resync(self) -> None:
        """Have the next step reconcile every job, and not only those that changed."""
        self._seen = ClusterState()

    def offer(self, pod: Pod) -> None:
        """Let a pod from the manifests count as one of its job's, if that is among them too."""
        if pod.key in self._cluster.state.ownerships:
            self._unadopted.append(pod.key)

    def see(self, pod: Pod, *, gone: bool = False, for_good: bool = False) -> None:
        """Tell a pod's operator that the pod has changed."""
        if operator := self._by_pod.get(pod.key):
            operator.see(pod, gone=gone, for_good=for_good)
            self._dirty[operator] = None

    def evicting(self, job: str, evict: Evict) -> None:
        """Make the edit that an eviction calls for, such as requeuing the job."""
        job_state = self._cluster.state.jobs[job]
        self._edit(job_state, edit_for_eviction(job_state, evict, self._cluster.state.time))

    def step(self) -> bool:
        """Do one round of work, and say whether it changed the state."""
        before = self._cluster.state
        while self._arrived:
            self._start_operator(self._arrived.pop(0))
        while self._unadopted:
            self._adopt(self._unadopted.pop())
        changes, self._seen = self._cluster.state.change_log.since(self._seen.change_log), self._cluster.state
        changed = self._seen.jobs if changes is None else (key for kind, key in changes if kind == JOB)
        for key in sorted(changed):
            if job_state := self._cluster.state.jobs.get(key):
                self._reconcile(job_state)
        for operator in list(self._dirty):
            del self._dirty[operator]
            self._operate(operator)
        return self._cluster.state is not before

    def uncreated(self) -> Iterator[tuple[Member, Cause]]:
        """Yield each pod that an operator has yet to create, and why."""
        for operator in self._operators.values():
            source, job = operator.job.object, operator.pod_owner.object.job
            templates = {role.name: role.template for role in (job.roles if job else ())}
            for role_key, name in operator.uncreated(self._cluster.is_taken):
                job_state = self._job_state(operator, role_key.part)
                pod = InheritedMetadata.of([source]).merged_into(replace(templates[role_key.role], name=name))
                title = job_state.resolved.id.title if job_state else source.name
                membership = self._policy.annotated(pod, Membership(kind=operator.job.kind.name, name=title))
                queue = (job_state.overrides.queue if job_state else "") or membership.queue
                yield Member(pod, replace(membership, queue=queue)), _why_uncreated(job_state, self._cluster.state)

    def _start_operator(self, stored: StoredJob) -> None:
        if stored.kind.wraps and stored.spec.apart:
            self._unwrap(stored, stored.kind.wraps(stored.manifest.content))
        if is_part_of_a_job(stored.object.controller, self._policy) or (
            stored.kind.encloses and not is_job_itself(stored.object, self._policy)
        ):
            return
        child = self._child(stored) if stored.kind.spawn else stored
        if child is not stored and not stored.kind.child_kind:
            return
        operator = self._operators.setdefault((stored.object.kind, stored.object.key), Operator(stored, child))
        operator.job, operator.pod_owner = stored, child
        self._dirty[operator] = None

    def _child(self, parent: StoredJob) -> StoredJob:
        """Return the job that a parent job spawns, creating it if need be."""
        assert parent.kind.spawn is not None
        for stored in self._stored.values():
            if (owner := stored.object.controller) and owner.uid == parent.object.uid:
                return stored
        others = [each.content for each in parent.api_server.manifests if each.kind_id in parent.kind.draws_on]
        with parent.manifest.blamed():
            try:
                content = dict(parent.kind.spawn(parent.manifest.content, others))
            except ValueError as error:
                raise FieldError("", str(error)) from None
        self.arrive(parent.create_child(content))
        return self._arrived[-1]

    def _unwrap(self, wrapper: StoredJob, wrapped: Sequence[Mapping[str, Any]]) -> None:
        """Create the pods and the jobs in a wrapper that is no job itself."""
        for content in wrapped:
            kind = kind_id(str(get_path(content, ("apiVersion",))), str(get_path(content, ("kind",))))
            if kind == POD.id:
                self._cluster.create(wrapper.create_child(content))
            elif kind in self._policy.job_kinds:
                self.arrive(wrapper.create_child(content))

    def _adopt(self, key: str) -> None:
        state = self._cluster.state
        claim = state.ownerships.get(key)
        operators = (self._operators.get(read) for read in sorted(claim.reads if claim else ()))
        if operator := next((each for each in operators if each and each.pod_owner.spec.roles), None):
            self._by_pod[key] = operator
            operator.adopt(state.pods[key])
            self.see(state.pods[key])

    def _reconcile(self, job_state: JobState) -> None:
        """Make the writes that are due to a job and its pods."""
        cluster, terms, before = self._cluster, job_state.resolved.terms, self._cluster.state
        self._edit(job_state, desired_edit(job_state))
        if due := placeholder_to_adopt(job_state, cluster.state):
            self._adopt_placeholder(*due)
        source = job_state.resolved.source
        if (operator := self._operators.get((source.kind, source.key))) and operator.job.kind.placeholder:
            may_run = job_state.phase is Phase.ADMITTED and not awaited_checks(job_state)
            operator.granted = {name: grant.count for name, grant in job_state.overrides.grants.items() if may_run}
            self._dirty[operator] = None
        for pod, grant in list(pods_to_ungate(job_state, cluster.state)):
            gates = tuple(gate for gate in pod.gates if gate not in terms.gates)
            labels, annotations = {**pod.labels, **terms.marks}, {**pod.annotations, **grant.annotations}
            cluster.update(
                cluster.ours(replace(grant.confine(pod), gates=gates, labels=labels, annotations=annotations))
            )
        for pod in pods_to_delete(job_state, cluster.state):
            cluster.delete(pod, _why_stopped(job_state))
        for pod in pods_to_replace(job_state, before):
            cluster.delete(pod, MISDIRECTED)
        for pod, cause in list(pods_to_fail(job_state, cluster.state)):
            cluster.fail(pod, cause)
        if self._lacks_manifest(job_state) and (current := cluster.state.jobs.get(job_state.key)):
            self.state_operator.reconcile(current)

    def _adopt_placeholder(self, found: Object[Any], change: Mutation) -> None:
        if stored := self._stored.get((found.kind, found.key)):
            stored.edit(change)
            self.forget(found.kind, found.key)
            self._cluster.record(Observed(stored.object))

    def _lacks_manifest(self, job_state: JobState) -> bool:
        source = job_state.resolved.source
        return has_object(job_state) and (source.kind, source.key) not in self._operators

    def _edit(self, job_state: JobState, edit: JobEdit | None) -> None:
        source = job_state.resolved.source
        if edit and (operator := self._operators.get((source.kind, source.key))):
            operator.job.edit(edit.change)
            self._publish(operator)
            self._dirty[operator] = None
        elif edit and self._lacks_manifest(job_state):
            self.state_operator.edit(job_state, edit)

    def _operate(self, operator: Operator) -> None:
        """Update a job's status, delete its surplus pods, and create the missing ones."""
        cluster = self._cluster
        self._publish(operator)
        for pod in list(operator.surplus()):
            if operator.outcome == "Succeeded" and pod.node:
                cluster.update(replace(pod, finished=True, succeeded=True))
            else:
                cluster.delete(pod, _why_stopped(self._job_state(operator)))
        for (part, role), arrival in operator.missing(cluster.is_taken):
            assert isinstance(arrival.object, Pod)
            pod, job_state = arrival.object, self._job_state(operator, part)
            if job_state and (grant := job_state.overrides.grants.get(role)):
                kind = operator.job.kind
                pod = cluster.ours(_overridden(pod, grant) if kind.child_kind or kind.encloses else pod)
            if job_state:
                pod = job_state.resolved.terms.as_created(role, pod)
            self._by_pod[pod.key] = operator
            operator.adopt(pod)
            cluster.create(dataclasses.replace(arrival, object=pod))

    def _publish(self, operator: Operator) -> None:
        """Record the operator's objects where they differ from the state's."""
        for stored in operator.objects():
            if self._cluster.state.objects(stored.kind).get(stored.key) != stored:
                self._cluster.record(Observed(stored))

    def _job_state(self, operator: Operator, part: int = 0) -> JobState | None:
        kind, source = operator.job.kind, operator.job.object
        job_id = JobId(kind.name, source.namespace, source.name, str(part) if kind.part else "")
        return self._cluster.state.jobs.get(job_id.key)


def _overridden(pod: Pod, grant: Grant) -> Pod:
    """Return a child job's pod with what its parent's operator would pass on."""
    return replace(grant.confine(pod), gates=(*pod.gates, grant.topology.gate) if grant.topology else pod.gates)


def _why_uncreated(job_state: JobState | None, state: ClusterState) -> Cause:
    if job_state and (cause := wait_cause(job_state, state)):
        return cause
    if job_state and job_state.resolved.job.suspended:
        return Cause(SUSPENDED, f"{job_state.resolved.id.kind} {job_state.resolved.source.key} is suspended")
    return Cause("NotCreated", "its operator creates it only after other pods of its job")


def _why_stopped(job_state: JobState | None) -> Cause:
    if job_state and job_state.admission_status and (stop := job_state.admission_status.stop):
        return Cause(stop.ground.value, stop.message)
    return Cause("Ended", "its job had no more use for it")
