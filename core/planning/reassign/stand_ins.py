"""The pods that stand for an admitted job's missing ones in a search for nodes."""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from moorage.core.fold.jobs.domains import selector_of
from moorage.core.model.admission import Grant
from moorage.core.model.pod import Pod
from moorage.core.model.queue import NodeReservation
from moorage.core.model.ranks import with_rank
from moorage.core.model.selectors import NodeTerm, Requirement, Selector
from moorage.core.model.terms import Placement
from moorage.core.model.workload import WHOLE, Member
from moorage.core.planning.placement.request import PodClass
from moorage.core.planning.placement.reserved_nodes import Calendar, calendar_for
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.state.jobs import JobState, PodPhase


def stand_ins(
    cache: SchedulerCache, model: Member, role: str, ranks: Iterable[int], barring: tuple[NodeReservation, ...] = ()
) -> PodClass:
    """Return a pod like the model for each of these ranks. They may not use the nodes reserved in `barring`."""
    (found,) = cache.placer.classify([model], barring)
    sized = found.pods[0]
    pods = [with_rank(replace(sized, name=f"{sized.name} of rank {rank}"), rank) for rank in ranks]
    return PodClass(found.shape, (role, WHOLE), pods)


def model_of(cache: SchedulerCache, job_state: JobState, slot: str, grant: Grant) -> Member:
    """Return the slot's expected pod, free to go to any node that has a domain of the grant's assignment."""
    member, keys = job_state.expected[slot].prototype, grant.topology.keys if grant.topology else ()
    pod = replace(grant.confine(member.pod), name=f"{job_state.resolved.id.title}:{slot}")
    if not job_state.resolved.job.suspendable:
        # Its template was read from a pod, which may have been sent to a domain. What a gated pod asks for is its own.
        gated = (cache.state.pods[key] for key in job_state.pods.keys_in(PodPhase.GATED))
        own = next((selector_of(each) for each in gated if job_state.pods.by_key[each.key].slot == slot), {})
        pod = _without_selector(
            pod, {key: value for key, value in selector_of(pod).items() if key in keys and key not in own}
        )
    labelled = NodeTerm(tuple(Requirement(key, "Exists") for key in keys))
    return replace(member, pod=Placement(node_terms=((labelled,),)).applied(pod) if keys else pod)


def calendar_of(cache: SchedulerCache, job_state: JobState, now: float) -> Calendar:
    """Return the Reservations that bear on the job. One that runs is kept only off the nodes that are reserved now."""
    queue_node, status = cache.quota_cache.queue_node(job_state.overrides.queue), job_state.admission_status
    runs_for = (job_state.resolved.terms.time_limit or math.inf) if status and status.awaits_checks else 0
    reservations = cache.quota_cache.declared.reservations.values()
    return calendar_for(reservations, [each.name for each in queue_node.path], runs_for, now)


def _without_selector(pod: Pod, labels: Mapping[str, str]) -> Pod:
    dropped = Selector.of(labels).requirements

    def is_kept(each: Requirement) -> bool:
        return each not in dropped

    terms = [
        NodeTerm(tuple(filter(is_kept, each.match_expressions)), each.match_fields) for each in pod.node_terms or ()
    ]
    return replace(pod, node_terms=tuple(terms) if terms and NodeTerm() not in terms else None)
