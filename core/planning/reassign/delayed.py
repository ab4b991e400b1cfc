"""Chooses the topology domains of a job whose nodes came only with its admission checks, like Kueue's second pass."""

from msgspec.structs import replace

from moorage.core.events import Reassign
from moorage.core.model.checks import CheckVerdict
from moorage.core.model.pod import Binding
from moorage.core.model.queue import NodeReservation
from moorage.core.model.workload import WHOLE
from moorage.core.planning.flavor_topology import in_flavors, in_groups, located
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.reassign.stand_ins import model_of, stand_ins
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.state.jobs import JobState


def assign_delayed(
    cache: SchedulerCache, job_state: JobState, verdict: CheckVerdict, barring: tuple[NodeReservation, ...]
) -> Reassign | None:
    """Place the whole job on the nodes that its checks allow, or return None if it does not fit them yet."""
    terms, grants = job_state.resolved.terms, tuple(job_state.overrides.grants.values())
    checked = {grant.role: grant for grant in verdict.applied(grants)}
    pod_classes, keys, shortfall = [], dict[str, str](), dict[str, int]()
    for slot, expected in job_state.expected.items():
        role, indexes = slot.partition("#")[0], range(expected.first, expected.end)
        pod_classes.append(stand_ins(cache, model_of(cache, job_state, slot, checked[role]), role, indexes, barring))
        keys |= {
            pod.key: job_state.expected_key(slot, at) for pod, at in zip(pod_classes[-1].pods, indexes, strict=True)
        }
        shortfall[role] = shortfall.get(role, 0) + len(indexes)
    grants = tuple(replace(grant, awaits_domain=False) for grant in grants)
    if not keys:
        return Reassign(job_state.key, grants)
    policy = cache.quota_cache.queue_node(job_state.overrides.queue).queue.admission
    granted = {name for grant in grants for name in grant.flavors.values()}
    flavors = [each for group in (policy.groups if policy else ()) for each in group.flavors if each.name in granted]
    topology, exempt = None, tuple[str, ...]()
    if asked := in_groups(terms, job_state.resolved.job):
        topology, exempt = in_flavors(asked, [grant for grant in grants if grant.role in shortfall], flavors)
    request = PlacementRequest(pod_classes, {WHOLE: len(keys), **shortfall}, topology, exempt=exempt)
    if (found := cache.node_finder.fit(request)) is None:
        return None
    members = cache.state.members
    places = (Binding(keys[each.pod], members[keys[each.pod]].pod.uid, each.node, each.allotment) for each in found)
    return Reassign(job_state.key, located(grants, request, found, cache.state.nodes, flavors, terms), tuple(places))
