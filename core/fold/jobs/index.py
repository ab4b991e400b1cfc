"""Keeps the state's `ownerships`, `jobs` and `members` up to date as events arrive.

The fold calls the functions at the top, and most of those end in `update_job`, which redoes only what has changed.
`rebuild_jobs`, at the bottom, gets the same result from the facts alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import Admit, Deferred, Evict
from moorage.core.fold.indexes import put, put_member
from moorage.core.fold.jobs.admission import (
    admission_status_of,
    has_yet_to_start,
    status_after_admit,
    status_after_evict,
    status_after_failure,
    status_after_observation,
)
from moorage.core.fold.jobs.building import (
    is_made_of_pods,
    is_read_from_oldest_pod,
    job_pod_of,
    job_pods_of,
    job_state_of,
    resolve_job,
)
from moorage.core.fold.jobs.domains import suits
from moorage.core.fold.jobs.expected_pods import (
    budget_request_of,
    expected_member,
    jobs_within_budget,
    replace_request,
    with_budget_obstacle,
    with_replacement_slots,
)
from moorage.core.fold.jobs.gang_timeout import find_oldest, next_stage, oldest_pod_of
from moorage.core.fold.jobs.growth import growth_of, status_after_growth, status_after_resize
from moorage.core.fold.jobs.members import member_of_job, member_without_job, pods_with_other_prerequisites
from moorage.core.fold.jobs.ownership import affects_ownership, may_have_job, ownership_of, record_orphan, update_orphan
from moorage.core.framework.jobs import Lookup, Phase, controlled_index
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.checks import checks_for
from moorage.core.model.objects import Object
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.stage import PinnedQueue, Stage, Step
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import DEFERRAL, EMPTY, JOB, ClusterState
from moorage.core.state.jobs import (
    BudgetQueue,
    BudgetRequest,
    JobId,
    JobPods,
    JobState,
    OwnerId,
    PodPhase,
    Reads,
    ResolvedJob,
)

_NO_READS: Reads = frozenset()


def index_pod(state: ClusterState, key: str, policy: Policy, *, find_job: bool = False) -> ClusterState:
    """Update a pod's member and its job, after the pod has changed or gone. With `find_job`, its job may differ too."""
    pod, old = state.pods.get(key), state.ownerships.get(key)
    if old is None and not (pod and find_job and may_have_job(pod, policy)):
        return put_member(state, key, member_without_job(pod, state, policy, ever_owned=False) if pod else None, policy)
    new = old if pod else None
    if pod and find_job:
        new = ownership_of(pod, policy, Lookup(state.objects), state.orphans.get(key))
    if new != old:
        state = update_orphan(state, key, old, new)
        state = _move_dependent(state, key, old.reads if old else _NO_READS, new.reads if new else _NO_READS)
        state = replace(state, ownerships=put(state.ownerships, key, new))
    job = new.job if new else None
    if key in state.nominated_nodes and not (pod and job and not pod.node):
        state = replace(state, nominated_nodes=state.nominated_nodes.remove(key))
    if old and old.job and old.job != job:
        state = update_job(state, old.job, policy, removed_pod=key)
    if job:
        return update_job(state, job, policy, pod=pod)
    return put_member(state, key, member_without_job(pod, state, policy) if pod else None, policy)


def index_object(
    state: ClusterState, kind: str, old: Object[Any] | None, new: Object[Any] | None, policy: Policy
) -> ClusterState:
    """Update the job that a changed object is, and the jobs and pods that were worked out from it."""
    changed = new or old
    assert changed is not None
    dependents = {*state.dependents.get((kind, changed.key), ()), *state.dependents.get((kind, ""), ())}
    if kind in policy.job_kinds and policy.job_kinds[kind].placeholder:
        state = _index_by_controller(state, old, new)
        indexes = (controlled_index(kind, each.controller.uid) for each in (old, new) if each and each.controller)
        dependents.update(key for index in indexes for key in state.dependents.get((index, ""), ()))
    jobs = {state.jobs[key].resolved.id for key in dependents if key in state.jobs}
    if (job_kind := policy.job_kinds.get(kind)) and not job_kind.part:
        jobs.add(own := JobId(job_kind.name, changed.namespace, changed.name))
    has_pods = any(key in state.ownerships for key in dependents)
    owned = dependents if has_pods and affects_ownership(old, new, policy) else ()
    pods = sorted(key for key in owned if key in state.ownerships)
    if new and new.terminating:
        # Updating the job takes the pods' flavors away, so their terms are recorded first.
        owner = OwnerId(kind, new.name)
        for key in pods:
            if owner in state.ownerships[key].owners:
                state = record_orphan(state, key, owner)
    placeholder = state.jobs.get(own.key) if job_kind and job_kind.placeholder else None
    if placeholder and new and new.owners:
        state = _hand_over_admission(state, placeholder, new, jobs, policy)
    for job in sorted(jobs):
        state = update_job(state, job, policy, resolve_again=True)
    for key in pods:
        # A pod that was deferred to wait for its job is tried again at once.
        workload = state.members[key].workload_key if state.ownerships[key].orphan else None
        if workload and workload in state.deferrals:
            change_log = state.change_log.then(DEFERRAL, workload)
            state = replace(state, deferrals=state.deferrals.remove(workload), change_log=change_log)
        state = index_pod(state, key, policy, find_job=True)
    return state


def _index_by_controller(state: ClusterState, old: Object[Any] | None, new: Object[Any] | None) -> ClusterState:
    for found, stays in ((old, None), (new, new)):
        if found and found.controller:
            index = controlled_index(found.kind, found.controller.uid)
            objects = put(state.objects(index), found.key, stays)
            state = replace(state, controlled=put(state.controlled, index, objects or None))
    return state


def _hand_over_admission(
    state: ClusterState, placeholder: JobState, found: Object[Any], readers: Iterable[JobId], policy: Policy
) -> ClusterState:
    """If a job has adopted the placeholder, give it that one's admission and nodes, so that nobody gets in between."""
    status, owners = placeholder.admission_status, {owner.uid for owner in found.owners}
    for job_state in filter(None, (state.jobs.get(job.key) for job in sorted(readers))):
        resolved = job_state.resolved
        if status and resolved.terms.adopts and any(owner.uid in owners for owner in resolved.source.owners):
            adopted = _set_status(state, job_state.key, replace(status, uid=resolved.source.uid))
            adopted = update_job(adopted, resolved.id, policy, resolve_again=True)
            for key, slot, index in placeholder.expected_keys():
                if node := state.assumed.get(key):
                    place = Binding(job_state.expected_key(slot, index), "", node, state.allotments.get(key, ()))
                    adopted = _place_if_expected(adopted, place, policy)
            return adopted
    return state


def _place_if_expected(state: ClusterState, place: Binding, policy: Policy) -> ClusterState:
    """Give an expected pod, if its job has that one, a node that was decided for another."""
    member = state.members.get(place.pod)
    return place_expected(state, replace(place, uid=member.pod.uid), place.node, policy) if member else state


def set_assumed(state: ClusterState, binding: Binding, node: str | None) -> ClusterState:
    """Record the node that was decided for a pod, or with None forget it. The caller updates the pod's member."""
    allotments = state.allotments
    if node and binding.allotment:
        allotments = allotments.insert(binding.pod, binding.allotment)
    return replace(state, assumed=put(state.assumed, binding.pod, node), allotments=allotments)


def place_expected(state: ClusterState, binding: Binding, node: str | None, policy: Policy) -> ClusterState:
    """Give an expected pod capacity on a node, or with None take that away."""
    member = state.members.get(binding.pod)
    if member is None or member.pod.uid != binding.uid:
        return state
    state, job_state = set_assumed(state, binding, node), state.jobs[member.job]
    slot, index = job_state.parse_expected_key(binding.pod)
    return put_member(state, binding.pod, expected_member(job_state, slot, index, state), policy)


def unplace_expected_if_idle(state: ClusterState, pod: str, policy: Policy) -> ClusterState:
    """After this pod's bind has failed, free the nodes of its job's expected pods if no real pod is placed.

    They would otherwise keep capacity that they cannot use, while the pod that is to create them waits for some.
    """
    member = state.members.get(pod)
    job_state = state.jobs.get(member.job) if member else None
    if job_state and job_state.phase is Phase.FREE and not job_state.pods.count(PodPhase.PLACED):
        for key in [key for key, _, _ in job_state.expected_keys() if key in state.assumed]:
            state = place_expected(state, Binding(key, state.members[key].pod.uid, ""), None, policy)
    return state


def admit_job(state: ClusterState, admit: Admit, policy: Policy) -> ClusterState:
    job_state = state.jobs.get(admit.workload)
    if job_state is None or job_state.phase is not Phase.WAITING:
        return state
    if job_state.resolved.id.is_growth:
        return _admit_growth(state, state.jobs[job_state.resolved.id.of_whole.key], admit, policy)
    awaits_nodes = any(check.brings_nodes for check in checks_for(job_state.resolved.terms.checks, admit.grants))
    for place in () if awaits_nodes else admit.places:
        state = set_assumed(state, place, place.node)
    state = _set_status(state, job_state.key, status_after_admit(job_state, admit, state.time))
    return update_job(state, job_state.resolved.id, policy)


def _admit_growth(state: ClusterState, whole: JobState, admit: Admit, policy: Policy) -> ClusterState:
    """Add the growth's grants to its job's. The job then expects those pods itself, on the same nodes."""
    assert whole.admission_status is not None
    state = _set_status(state, whole.key, status_after_growth(whole.admission_status, admit.grants))
    state = update_job(state, whole.resolved.id, policy)
    for place in admit.places:
        role, index = whole.parse_expected_key(place.pod)
        key = whole.expected_key(role, whole.overrides.grants[role].count + index)
        state = _place_if_expected(state, replace(place, pod=key), policy)
    return state


def give_up_admission(state: ClusterState, deferred: Deferred, policy: Policy) -> ClusterState:
    """End an admission that could not be written. A job that has started keeps its own, whatever cannot be written."""
    job_state = state.jobs.get(deferred.workload)
    if not (job_state and has_yet_to_start(job_state)):
        return state
    state = _set_status(state, job_state.key, status_after_failure(job_state, deferred, state.time))
    return update_job(state, job_state.resolved.id, policy)


def stop_evicted_jobs(state: ClusterState, evict: Evict, policy: Policy) -> ClusterState:
    """End the admission of each admitted job that the eviction hits."""
    if evict.spares_job:
        return state
    jobs = {member.job for victim in evict.victims if (member := state.members.get(victim.pod))}
    preemptor_queue = ""
    if evict.hold is None:
        jobs.add(evict.workload)
    elif preemptor := state.workloads.get(evict.workload):
        preemptor_queue = preemptor.workload().queue
    for key in sorted(jobs):
        if (job_state := state.jobs.get(key)) and job_state.phase is Phase.ADMITTED:
            state = _set_status(state, key, status_after_evict(job_state, evict, preemptor_queue, state.time))
            state = update_job(state, job_state.resolved.id, policy)
    return state


def set_stage(state: ClusterState, workload: str, step: Step, policy: Policy) -> ClusterState:
    stages = state.stages.insert(workload, Stage(step, state.time))
    state = replace(state, stages=stages, change_log=state.change_log.then(DEFERRAL, workload))
    return update_jobs(state, [workload], policy)


def before_bind(state: ClusterState, job_state: JobState, policy: Policy) -> ClusterState:
    """At the first bind of a dialect's job, pin its queue and start its gang timeout.

    The queue is pinned no sooner because, until the watches have synced, its pods may resolve to the wrong one. The
    timeout starts now because the capacity that is held for the remaining pods must expire if they never arrive.
    """
    oldest, resolved = job_state.oldest_pod, job_state.resolved
    if oldest is None:
        return state
    if is_read_from_oldest_pod(resolved.id, policy) and job_state.key not in state.pinned_queues:
        pinned = PinnedQueue(resolved.source.created, oldest.reading.queue, oldest.reading.accounts)
        state = replace(state, pinned_queues=state.pinned_queues.insert(job_state.key, pinned))
    if job_state.expected and oldest.reading.conduct.gathers and not oldest.stage:
        state = set_stage(state, job_state.key, Step.GATHERING, policy)
    return state


def update_jobs(state: ClusterState, keys: Iterable[str], policy: Policy) -> ClusterState:
    """Update the jobs with these keys, as far as they exist."""
    for key in keys:
        if key in state.jobs:
            state = update_job(state, state.jobs[key].resolved.id, policy)
    return state


def update_job(
    state: ClusterState,
    job: JobId,
    policy: Policy,
    *,
    pod: Pod | None = None,
    removed_pod: str = "",
    resolve_again: bool = False,
) -> ClusterState:
    """Bring one job's `JobState` and members up to date, or remove the job if it no longer exists.

    The keywords say what has changed: `pod` is new or different, `removed_pod` has left the job, or with
    `resolve_again` an object that the job was read from has changed. With none, only facts in the state have.
    """
    old = state.jobs.get(job.key)
    job_pods = old.pods if old else JobPods()
    job_pods = job_pods.with_pod(removed_pod, None) if removed_pod else job_pods
    oldest_key = _oldest_key(old, job_pods, pod, state)

    # 1. Resolve the job's object and settings, if they may have changed.
    resolved = old.resolved if old else None
    if is_read_from_oldest_pod(job, policy):
        if job.key in state.pinned_queues and (not oldest_key or state.pods[oldest_key].finished):
            state = replace(state, pinned_queues=state.pinned_queues.remove(job.key))
        same_oldest = old and old.oldest_pod and old.oldest_pod.pod == oldest_key
        if resolve_again or not same_oldest or (pod and pod.key == oldest_key):
            resolved = _reuse(resolved, resolve_job(job, filter(None, [oldest_key]), state, policy))
    elif old is None or resolve_again or is_made_of_pods(job, policy):
        resolved = _reuse(resolved, resolve_job(job, _keys_with(job_pods, pod), state, policy))
    if resolved is None:
        return _remove_job(state, old, policy) if old else state
    state, resolved = (
        _keep_notes(state, old, resolved, policy) if resolved.terms.notes or state.notes else (state, resolved)
    )
    status = admission_status_of(resolved, state)
    resolved = with_replacement_slots(resolved, status)

    # 2. Count its pods.
    recounted = old is not None and _counting_rules(old.resolved) != _counting_rules(resolved)
    job_pods = job_pods_of(job_pods.by_key, resolved, state, policy) if recounted else job_pods
    job_pods = job_pods.with_pod(pod.key, job_pod_of(pod, resolved, state, policy)) if pod else job_pods

    # 3. Update the facts that follow from those: its readiness, its size, its request for budget, and its gang's stage.
    if status and (observed := status_after_observation(status, resolved, job_pods, state.time)) is not status:
        state, status = _set_status(state, job.key, observed), observed
    if status and (resized := status_after_resize(status, resolved, job_pods, state.time)) is not status:
        state, status = _set_status(state, job.key, resized), resized
    request = budget_request_of(resolved, job_pods, status)
    state, displaced = _request_budget(state, job, old, request)
    over_budget = request is not None and job.key not in jobs_within_budget(state.budget_queues[job.namespace])
    resolved = with_budget_obstacle(resolved, over_budget=over_budget)
    oldest = oldest_pod_of(job.key, oldest_key, state)
    if oldest and (stage := next_stage(oldest, resolved, job_pods, state)) != oldest.stage:
        state, oldest = replace(state, stages=put(state.stages, job.key, stage)), oldest._replace(stage=stage)

    # 4. Build its state, and update the members that differ.
    same_inputs = old and pod is None and old.resolved is resolved and old.pods is job_pods
    if old and same_inputs and (old.admission_status, old.oldest_pod) == (status, oldest):
        # An object that mirrors the job may have changed all the same.
        return replace(state, change_log=state.change_log.then(JOB, job.key))
    new = job_state_of(resolved, job_pods, status, oldest, policy, old)
    state = _update_expected(_put_job(state, job.key, old, new), old, new, pod, policy)
    for key in sorted(job_pods.by_key) if recounted else _stale_pods(old, new, pod, state):
        state = put_member(state, key, member_of_job(state.pods[key], new, state, policy), policy)
    return update_jobs(_update_growth(state, old, new, policy), displaced, policy)


def _stale_pods(old: JobState | None, new: JobState, changed: Pod | None, state: ClusterState) -> list[str]:
    """List the job's pods whose members may differ now."""
    stale = [changed.key] if changed else []
    if old and old.overrides != new.overrides:
        return sorted(new.pods.by_key)
    if old and old.resolved is not new.resolved:
        return sorted({*stale, *pods_with_other_prerequisites(old, new, state)})
    return stale


def _keep_notes(
    state: ClusterState, old: JobState | None, resolved: ResolvedJob, policy: Policy
) -> tuple[ClusterState, ResolvedJob]:
    """Keep a job's new notes until its object has them, and read the job again as translators will from now on."""
    uid, notes = resolved.source.uid, resolved.terms.notes
    if old and old.resolved.source.uid != uid:
        state = replace(state, notes=state.notes.discard(old.resolved.source.uid))
    if notes.items() <= resolved.source.annotations.items():
        return replace(state, notes=state.notes.discard(uid)) if uid in state.notes else state, resolved
    if notes == state.notes.get(uid) or is_made_of_pods(resolved.id, policy):
        return state, resolved
    state = replace(state, notes=state.notes.insert(uid, notes))
    return state, resolve_job(resolved.id, (), state, policy) or resolved


def _update_growth(state: ClusterState, old: JobState | None, new: JobState | None, policy: Policy) -> ClusterState:
    """Create, update or remove the growth of a job that has changed."""
    for each in (old, new):
        if each and each.admission_status and each.admission_status.outgrown is not None:
            return update_job(state, each.resolved.id.of_growth, policy, resolve_again=True)
    return state


def _oldest_key(old: JobState | None, job_pods: JobPods, pod: Pod | None, state: ClusterState) -> str:
    """Find the job's oldest pod. All its pods are searched only if the former oldest has changed or gone."""
    former = old.oldest_pod.pod if old and old.oldest_pod else ""
    if former and (former not in job_pods.by_key or (pod and pod.key == former)):
        return find_oldest(_keys_with(job_pods, pod), state)
    return find_oldest(filter(None, [former, pod.key]), state) if pod else former


def _keys_with(job_pods: JobPods, pod: Pod | None) -> Iterator[str]:
    yield from job_pods.by_key
    if pod and pod.key not in job_pods.by_key:
        yield pod.key


def _reuse(former: ResolvedJob | None, new: ResolvedJob | None) -> ResolvedJob | None:
    """Keep the former object if the two are equal, so that later comparisons can go by identity."""
    return former if new == former else new


def _counting_rules(resolved: ResolvedJob) -> object:
    """Return what `job_pod_of` depends on. When that changes, all the job's pods are counted again."""
    labels = [(role.name, role.labels, role.exclusive) for role in resolved.job.roles if role.labels or role.exclusive]
    return bool(resolved.terms.queue), labels, resolved.since


def _set_status(state: ClusterState, job: str, status: AdmissionStatus) -> ClusterState:
    return replace(state, admission_statuses=state.admission_statuses.insert(job, status))


def _request_budget(
    state: ClusterState, job: JobId, old: JobState | None, request: BudgetRequest | None
) -> tuple[ClusterState, list[str]]:
    """Replace the job's request. Also name the other jobs that have thereby come within the budget, or left it."""
    former = budget_request_of(old.resolved, old.pods, old.admission_status) if old else None
    if former == request:
        return state, []
    before = state.budget_queues.get(job.namespace, ())
    after = replace_request(before, former, request)
    displaced = (jobs_within_budget(before) ^ jobs_within_budget(after)) - {job.key}
    return replace(state, budget_queues=put(state.budget_queues, job.namespace, after or None)), sorted(displaced)


def _remove_job(state: ClusterState, old: JobState, policy: Policy) -> ClusterState:
    """Remove the job and its expected pods. The caller then finds the ownership of any real pods anew."""
    state, displaced = _request_budget(state, old.resolved.id, old, None)
    if state.notes and not old.resolved.id.is_growth:
        state = replace(state, notes=state.notes.discard(old.resolved.source.uid))
    statuses, stages = state.admission_statuses.discard(old.key), state.stages.discard(old.key)
    state = _put_job(replace(state, admission_statuses=statuses, stages=stages), old.key, old, None)
    for key, _, _ in old.expected_keys():
        state = put_member(replace(state, assumed=state.assumed.discard(key)), key, None, policy)
    return update_jobs(_update_growth(state, old, None, policy), displaced, policy)


def _put_job(state: ClusterState, key: str, old: JobState | None, new: JobState | None) -> ClusterState:
    before, after = (each.resolved.reads if each else _NO_READS for each in (old, new))
    state = _move_dependent(state, key, before, after)
    return replace(state, jobs=put(state.jobs, key, new), change_log=state.change_log.then(JOB, key))


def _move_dependent(state: ClusterState, key: str, old: Reads, new: Reads) -> ClusterState:
    """Record that the job or pod with this key now depends on other objects."""
    dependents = state.dependents
    for read in old - new:
        rest = dependents[read].remove(key)
        dependents = dependents.insert(read, rest) if rest else dependents.remove(read)
    for read in new - old:
        dependents = dependents.insert(read, dependents.get(read, EMPTY).insert(key, True))
    return state if dependents is state.dependents else replace(state, dependents=dependents)


def _update_expected(
    state: ClusterState, old: JobState | None, new: JobState, arrived: Pod | None, policy: Policy
) -> ClusterState:
    """Update the members of the job's expected pods. A pod that `arrived` is nominated to the node that one frees."""
    job_pod = new.pods.by_key[arrived.key] if arrived else None
    awaits_bind = job_pod and job_pod.phase is PodPhase.PENDING and (job_pod.ours or job_pod.grouped)
    for slot, index in _changed_expected(old, new):
        key, expected = new.expected_key(slot, index), new.expected.get(slot)
        keeps_node = expected and max(expected.first, expected.yielded) <= index < expected.end
        if (node := state.assumed.get(key)) and (not keeps_node or new.phase is Phase.WAITING):
            if arrived and job_pod and slot == job_pod.slot and _is_assigned(new, job_pod.role):
                state = _exchange_nodes(state, new, slot, key, arrived, policy)
                node = state.assumed[key]
            state = replace(state, assumed=state.assumed.remove(key))
            if arrived and job_pod and awaits_bind and slot == job_pod.slot:
                state = replace(state, nominated_nodes=state.nominated_nodes.insert(arrived.key, node))
        state = put_member(state, key, expected_member(new, slot, index, state), policy)
    return state


def _is_assigned(job_state: JobState, role: str) -> bool:
    grant = job_state.overrides.grants.get(role)
    return bool(job_state.phase is Phase.ADMITTED and grant and grant.topology)


def _exchange_nodes(
    state: ClusterState, job_state: JobState, slot: str, leaving: str, arrived: Pod, policy: Policy
) -> ClusterState:
    """Give the expected pod that is `leaving` the node that the real one needs, and its own to the one that had that.

    Expected pods leave in order, while real ones come in any order, each for a domain of its own.
    """
    expected = job_state.expected.get(slot)
    if expected is None or suits(arrived, state.nodes.get(state.assumed[leaving])):
        return state
    for index in range(max(expected.first, expected.yielded), expected.end):
        other = job_state.expected_key(slot, index)
        if other in state.assumed and suits(arrived, state.nodes.get(state.assumed[other])):
            ours, theirs = (
                Binding(taker, "", state.assumed[giver], state.allotments.get(giver, ()))
                for taker, giver in ((leaving, other), (other, leaving))
            )
            state = set_assumed(set_assumed(state, ours, ours.node), theirs, theirs.node)
            return put_member(state, other, expected_member(job_state, slot, index, state), policy)
    return state


def _changed_expected(old: JobState | None, new: JobState) -> Iterator[tuple[str, int]]:
    """Yield the slot and index of each expected pod that may have come, gone or changed."""
    before = old.expected if old else {}
    same_job = old and old.resolved.source.uid == new.resolved.source.uid
    for slot in dict.fromkeys([*before, *new.expected]):
        was, now = before.get(slot), new.expected.get(slot)
        if same_job and was and now and was.prototype == now.prototype:
            # Only the pods that a bound has moved past.
            bounds = ((was.first, now.first), (was.yielded, now.yielded), (was.end, now.end))
            ranges = [range(min(pair), max(pair)) for pair in bounds]
        else:
            ranges = [range(each.first, each.end) for each in (was, now) if each]
        yield from ((slot, index) for index in sorted({index for each in ranges for index in each}))


def rebuild_jobs(state: ClusterState, policy: Policy) -> ClusterState:
    """Work out `ownerships`, `jobs`, `members`, `dependents` and `budget_queues` from the facts alone."""
    ownerships = {
        key: ownership
        for key, pod in state.pods.items()
        if (ownership := ownership_of(pod, policy, Lookup(state.objects), state.orphans.get(key)))
    }
    controlled = {index: HashTrieMap(objects) for index, objects in _rebuild_controlled(state, policy).items()}
    state = replace(state, ownerships=HashTrieMap(ownerships), members=EMPTY, controlled=HashTrieMap(controlled))
    job_states, budget_queues = _rebuild_job_states(state, policy)
    members: dict[str, Member] = {}
    for job_state in job_states:
        members |= {key: member_of_job(state.pods[key], job_state, state, policy) for key in job_state.pods.by_key}
        for key, slot, index in job_state.expected_keys():
            members[key] = expected_member(job_state, slot, index, state) or members[key]
    for key, pod in state.pods.items():
        members[key] = members.get(key) or member_without_job(pod, state, policy)
    jobs = {job_state.key: job_state for job_state in job_states}
    reads = {key: ownership.reads for key, ownership in ownerships.items()}
    reads |= {key: job_state.resolved.reads for key, job_state in jobs.items()}
    dependents: dict[tuple[str, str], dict[str, bool]] = defaultdict(dict)
    for key, objects in reads.items():
        for read in objects:
            dependents[read][key] = True
    return replace(
        state,
        members=HashTrieMap(members),
        jobs=HashTrieMap(jobs),
        dependents=HashTrieMap({read: HashTrieMap(keys) for read, keys in dependents.items()}),
        budget_queues=HashTrieMap(budget_queues),
    )


def _rebuild_controlled(state: ClusterState, policy: Policy) -> dict[str, dict[str, Object[Any]]]:
    controlled: dict[str, dict[str, Object[Any]]] = defaultdict(dict)
    for kind in (kind.kind.id for kind in policy.job_kinds.values() if kind.placeholder):
        for key, found in state.objects(kind).items():
            if owner := found.controller:
                controlled[controlled_index(kind, owner.uid)][key] = found
    return controlled


def _rebuild_job_states(state: ClusterState, policy: Policy) -> tuple[list[JobState], dict[str, BudgetQueue]]:
    """It takes two passes, since whether a job is within its namespace's budget depends on all the others."""
    pods_by_job: dict[JobId, list[str]] = {
        JobId(kind.name, each.namespace, each.name): []
        for kind in policy.job_kinds.values()
        if not kind.part
        for each in state.objects(kind.kind.id).values()
    }
    for key, ownership in state.ownerships.items():
        if ownership.job:
            pods_by_job.setdefault(ownership.job, []).append(key)
    found = []
    requests: dict[str, list[BudgetRequest]] = defaultdict(list)
    for job, keys in pods_by_job.items():
        oldest_key = find_oldest(keys, state)
        if resolved := resolve_job(job, [oldest_key] if is_read_from_oldest_pod(job, policy) else keys, state, policy):
            status = admission_status_of(resolved, state)
            resolved = with_replacement_slots(resolved, status)
            job_pods = job_pods_of(keys, resolved, state, policy)
            if request := budget_request_of(resolved, job_pods, status):
                requests[job.namespace].append(request)
            found.append((resolved, job_pods, status, oldest_pod_of(job.key, oldest_key, state), request))
            if growth := growth_of(resolved, status):
                if request := budget_request_of(growth, JobPods(), None):
                    requests[job.namespace].append(request)
                found.append((growth, JobPods(), None, None, request))
    budget_queues = {namespace: tuple(sorted(each)) for namespace, each in requests.items()}
    within_budget = {key for queue in budget_queues.values() for key in jobs_within_budget(queue)}
    job_states = []
    for resolved, job_pods, status, oldest, request in found:
        resolved = with_budget_obstacle(resolved, over_budget=request is not None and request.job not in within_budget)
        job_states.append(job_state_of(resolved, job_pods, status, oldest, policy, None))
    return job_states, budget_queues
