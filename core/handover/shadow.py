"""What Moorage would do with a cluster in its first moments in charge, by the controller's own fold and planner."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from moorage.core.events import Bind, Event, Evict
from moorage.core.fold.jobs.building import job_info
from moorage.core.fold.jobs.desired import EditAction, desired_edit, pods_to_delete
from moorage.core.framework.jobs import Lookup, Phase
from moorage.core.framework.takeover import Difference, Takeover
from moorage.core.framework.view import Projector, View
from moorage.core.handover.snapshot import Snapshot, job_title
from moorage.core.model.meta import object_key
from moorage.core.model.objects import warnings_for
from moorage.core.model.workload import Member
from moorage.core.paths import get_path
from moorage.core.planning.planner import Planner
from moorage.core.release.plan import title
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState


class Shadow(NamedTuple):
    """The differences, and by job: why it would be evicted, where it would be admitted, or why it would wait."""

    differences: list[Difference]
    evicted: dict[str, str]
    admitted: dict[str, str]
    waiting: dict[str, str]


def shadow_plan(snapshot: Snapshot, takeover: Takeover, kinds: Collection[str], scheduler: str = "") -> Shadow:
    """Plan until nothing more can happen. `kinds` are the ids of the system's own, and `scheduler` its name, if any."""
    planner, state = Planner(snapshot.policy), snapshot.state
    view = planner.view(state, snapshot.now)
    differences = [*_warnings(snapshot, kinds), *_lost_conditions(snapshot, view, kinds)]
    if takeover.differences:
        differences += takeover.differences(view, Lookup(state.objects))
    differences += snapshot.pod_findings(scheduler, takeover.pod_difference)
    shadow = Shadow(differences, {}, {}, {})
    for state, record in planner.plan(snapshot.state, snapshot.now):  # noqa: B007 - the last state is wanted below
        _note_pods(shadow, record.event, snapshot.state, scheduler)
    if scheduler:
        _note_waiting(shadow, state, scheduler)
        return shadow
    for key, after in sorted(state.jobs.items()):
        if not after.resolved.terms.queue or after.phase is Phase.FINISHED:
            continue
        name, before, status = job_title(after), snapshot.state.jobs[key], after.admission_status
        if why := _why_evicted(before, after, state):
            shadow.evicted[name] = why
        elif status and status.holds_quota and before.phase is not Phase.ADMITTED:
            shadow.admitted[name] = status.queue
        elif after.phase is Phase.WAITING:
            cause = job_info(after, state).cause
            shadow.waiting[name] = cause.message if cause else "it waits for its turn"
    return shadow


def _note_pods(shadow: Shadow, decision: Event, before: ClusterState, scheduler: str) -> None:
    """Note the workloads of a scheduler whose pods a decision binds or evicts."""
    if not isinstance(decision, Bind | Evict):
        return
    for binding in decision.victims if isinstance(decision, Evict) else decision.bindings:
        member = before.members.get(binding.pod)
        if member and member.membership and member.pod.scheduler == scheduler and not member.pod.expected:
            if isinstance(decision, Evict):
                shadow.evicted[_workload_title(member)] = decision.message
            else:
                shadow.admitted[_workload_title(member)] = member.membership.queue


def _note_waiting(shadow: Shadow, state: ClusterState, scheduler: str) -> None:
    for key, cause in sorted(state.causes.items()):
        member = state.members.get(key)
        if member and member.membership and member.pod.scheduler == scheduler and not member.pod.node:
            shadow.waiting.setdefault(_workload_title(member), cause.message)


def _workload_title(member: Member) -> str:
    assert member.membership is not None
    return f"{member.membership.kind} {member.pod.namespace}/{member.membership.name}"


def _why_evicted(before: JobState, after: JobState, state: ClusterState) -> str:
    """Say why a job would lose its quota or its pods, unless the other system is evicting it already."""
    recorded, status = before.resolved.terms.recorded, after.admission_status
    if recorded and recorded.stop:
        return ""
    if status and status.stop:
        return status.stop.message
    if (edit := desired_edit(after)) and not after.resolved.job.suspended:
        return edit.message if edit.action is EditAction.STOP else "its templates have the flavors of another admission"
    return "its pods run, and it is not admitted" if pods_to_delete(after, state) else ""


def _warnings(snapshot: Snapshot, kinds: Collection[str]) -> Iterator[Difference]:
    """Yield the Events that the controller would give the system's objects."""
    for kind in (snapshot.policy.kinds[each] for each in sorted(kinds)):
        for _, found in sorted(snapshot.state.objects(kind.id).items()):
            yield from (Difference(title(kind.name, found), what, blocks=True) for _, what in warnings_for(found, kind))


def _lost_conditions(snapshot: Snapshot, view: View, kinds: Collection[str]) -> Iterator[Difference]:
    """Yield each condition that is true now, and that Moorage would write as false, such as a queue's `Active`."""
    projectors = (each for _, each in snapshot.policy.projectors if isinstance(each, Projector))
    for patch in (patch for each in projectors for patch in each.project(view) if patch.kind.id in kinds):
        key = object_key(patch.namespace, patch.name)
        known = get_path(snapshot.manifests.get((patch.kind.id, key)), ("status", "conditions")) or ()
        true = {each.get("type") for each in known if each.get("status") == "True"}
        for each in patch.body.get("conditions", ()) if patch.status else ():
            if each["type"] in true and each["status"] == "False":
                what = f"it would no longer be {each['type']}: {each['message']}"
                yield Difference(f"{patch.kind.name} {key}", what, blocks=True)
