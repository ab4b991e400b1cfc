"""Holds room at each place of an assignment whose pod is missing, and moves the places that have failed.

A place has failed if its pod could not start there: the node is gone, cordoned, tainted or filled by others. It moves
within the required domains of its role and its slices, which the places that stay pin down. No running pod is touched.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from moorage.core.events import Reassign
from moorage.core.fold.jobs.domains import Places, refuses
from moorage.core.model.admission import Domain, Grant, TopologyAssignment, domain_name
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.queue import NodeReservation
from moorage.core.model.ranks import PodIndex
from moorage.core.model.workload import WHOLE, PodSetGroup, Topology, within_levels
from moorage.core.planning.flavor_topology import in_groups
from moorage.core.planning.placement.request import Anchor, PlacementRequest
from moorage.core.planning.placement.topology import filter_for_domain
from moorage.core.planning.reassign.stand_ins import model_of, stand_ins
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.state.jobs import LIVE, JobState, PodPhase


@dataclass(eq=False)
class _Place:
    """A place whose pod has no node, and where no room is held.

    Attributes:
        needs_hold: False if its pod is pending with us. That is bound before any other, and a hold would be in its way.
        found: Where its pod would run.
    """

    role: str
    rank: int
    domain: Domain
    needs_hold: bool
    found: Binding | None = None


class Repair:
    """One look at one admitted job.

    Attributes:
        searched: The answer depends on other nodes than the job's own.
        draining: The failed domains that some of the job's pods have yet to leave.
        _staying: The node of each place that has a pod or a hold, by role and rank.
        _loose: By role, the expected pods that hold no place, and so can.
    """

    def __init__(self, cache: SchedulerCache, job_state: JobState) -> None:
        self._cache, self._state, self._job = cache, cache.state, job_state
        self._grants = {role: grant for role, grant in job_state.overrides.grants.items() if grant.topology}
        self._staying: dict[tuple[str, int], str] = {}
        self._open: list[_Place] = []
        self._loose: dict[str, list[str]] = {}
        self.draining: set[Domain] = set()
        for grant in self._grants.values():
            self._survey(grant)
        self.searched = bool(self._open)

    def decide(self, barring: tuple[NodeReservation, ...]) -> Reassign | None:
        """Return what must change, if anything."""
        node_cache, status = self._cache.node_cache, self._job.admission_status
        assert status is not None
        misplaced = [key for keys in self._loose.values() for key in keys if key in self._state.assumed]
        with node_cache.trial_removal(), node_cache.trial():
            node_cache.remove_pods(self._state.members[key].pod for key in misplaced)
            failed = [place for place in self._open if not self._fit_where_it_is(place)]
            # Until then it is not known how many must move together, and no expected pod could hold their new room.
            batches = () if self.draining else self._batches(failed)
            moved = next((batch for batch in batches if self._move(batch, barring)), ())
        lacking = (place for place in failed if place.found is None and self._has_begun(place.role))
        unhealthy = {*self.draining, *(place.domain for place in lacking)}
        grants = tuple(self._with_moves(grant, moved) for grant in status.grants) if moved else ()
        decision = Reassign(self._job.key, grants, tuple(self._holds()), tuple(sorted(map(domain_name, unhealthy))))
        is_on_record = decision.unhealthy == status.unhealthy and bool(unhealthy) == (
            status.lacks_nodes_since is not None
        )
        return decision if grants or decision.places or not is_on_record else None

    def _has_begun(self, name: str) -> bool:
        """Say whether the role's pods are due. Until they are, its failed places hold up nothing, and only move."""
        role = next(each for each in self._job.resolved.job.roles if each.name == name)
        return not (role.later or role.after) or bool(self._job.pods.count(*LIVE, role=name))

    def _survey(self, grant: Grant) -> None:
        """Sort one role's places into those that stay and those that are open."""
        places, role, nodes = Places(self._job, grant, self._state), grant.role, self._state.nodes
        for pod in (*places.pods(PodPhase.PLACED), *(leaving := places.pods(PodPhase.LEAVING))):
            if (rank := places.take(pod, places.domain_of(pod))) is not None:
                node = self._staying[role, rank] = places.node_of(pod)
                if node not in nodes or (pod in leaving and places.is_closed(rank, pod)):
                    self.draining.add(places.by_rank[rank])
        if (expected := self._job.expected.get(role)) is None:
            return
        model, kept = expected.prototype.pod, set[str]()
        for rank, needs_hold in self._wanted(places, model, expected.end - expected.first):
            held = places.held[places.by_rank[rank]] if needs_hold else []
            if held and self._is_sound(self._state.assumed[held[-1]], model, role):
                self._staying[role, rank] = self._state.assumed[held[-1]]
                kept.add(held.pop())
            else:
                self._open.append(_Place(role, rank, places.by_rank[rank], needs_hold))
        keys = (self._job.expected_key(role, index) for index in range(expected.first, expected.end))
        self._loose[role] = [key for key in keys if key not in kept]

    def _wanted(self, places: Places, model: Pod, missing: int) -> list[tuple[int, bool]]:
        """List the places of so many missing pods, each with whether it needs a hold."""
        wanted = []
        for pod in places.pods(PodPhase.PENDING):
            if (rank := places.take(pod, domain := places.domain_of(pod))) is not None:
                wanted.append((rank, not self._job.pods.by_key[pod.key].ours))
            missing -= domain is None
        gated = places.give(places.pods(PodPhase.GATED), {})
        wanted += [(rank, True) for _, rank in gated if rank is not None]
        if len(wanted) < missing:
            wanted += [(rank, True) for rank in places.spare(model)]
        return wanted[: max(missing, 0)]

    def _is_sound(self, name: str, model: Pod, role: str) -> bool:
        """Say whether the room that is held on a node is still there. Another scheduler does not know of the hold."""
        node, requested = self._state.nodes[name], self._state.loads.get(name, NO_USAGE).requested
        # Not its claims: kube-scheduler allocates those before it binds, so that for a moment they count twice.
        asked = next(each.template.requests for each in self._job.resolved.job.roles if each.name == role)
        is_oversold = any(requested.get(each, 0) > node.allocatable.get(each, 0) for each in asked)
        return not (is_oversold or refuses(node, model))

    def _fit_where_it_is(self, place: _Place) -> bool:
        """Place a stand-in in the place's own domain, for the rest of the trial."""
        cache, grant = self._cache, self._grants[place.role]
        table, tentative = cache.node_cache.table, cache.node_cache.tentative
        columns = zip(map(table.label, _assignment(grant).keys), place.domain, strict=True)
        within = np.all(
            [column.codes == column.numbers.get(value, len(column.numbers)) for column, value in columns], 0
        )
        pod_class = stand_ins(cache, model_of(self._cache, self._job, place.role, grant), place.role, [place.rank])
        request = PlacementRequest([pod_class], {WHOLE: 1})
        if cache.node_finder.search(request, None, filter_for_domain(within)).run():
            place.found = Binding.of(tentative[-1])
            self._staying[place.role, place.rank] = place.found.node
        return place.found is not None

    def _batches(self, failed: list[_Place]) -> Iterator[list[_Place]]:
        """Yield all the failed places, and then the least sets of them that can move by themselves.

        On a full cluster nodes come free one at a time, and each must be taken as it does.
        """
        if not failed:
            return
        yield failed
        groups = {role: group for group in self._groups() for role in group.sets}
        pinned = {scope for role, rank in self._staying for scope in _scopes(groups.get(role), role, rank)}
        batches: dict[Hashable, list[_Place]] = {}
        for place in failed:
            scopes = _scopes(groups.get(place.role), place.role, place.rank)
            if free := next((scope for scope in scopes if scope not in pinned), None):
                batches.setdefault(free, []).append(place)
            else:
                batches.setdefault((place.role, *scopes), [place])
        yield from (batch for batch in batches.values() if batch != failed)

    def _move(self, batch: Sequence[_Place], barring: tuple[NodeReservation, ...]) -> bool:
        """Find new nodes for all of these places, or for none."""
        pod_classes, by_pod = [], dict[str, _Place]()
        for role in dict.fromkeys(place.role for place in batch):
            own, model = (
                [place for place in batch if place.role == role],
                model_of(self._cache, self._job, role, self._grants[role]),
            )
            pod_classes.append(stand_ins(self._cache, model, role, (place.rank for place in own), barring))
            by_pod |= {pod.key: place for pod, place in zip(pod_classes[-1].pods, own, strict=True)}
        anchors = (Anchor(node, (role, WHOLE), PodIndex(0, rank)) for (role, rank), node in self._staying.items())
        topology = Topology(groups=groups) if (groups := self._groups()) else None
        found = self._cache.node_finder.fit(
            PlacementRequest(pod_classes, {WHOLE: len(batch)}, topology, tuple(anchors))
        )
        for binding in found or ():
            place, labels = by_pod[binding.pod], self._state.nodes[binding.node].labels
            place.found, place.needs_hold = binding, True
            place.domain = tuple(labels[key] for key in _assignment(self._grants[place.role]).keys)
        return found is not None

    def _groups(self) -> tuple[PodSetGroup, ...]:
        """Return what the job's roles ask for, in the levels of their assignments."""
        asked, groups = in_groups(self._job.resolved.terms, self._job.resolved.job), []
        for group in asked.groups if asked else ():
            levels = next((_assignment(self._grants[role]).levels for role in group.sets if role in self._grants), ())
            is_known = set(group.topology.labels) <= set(levels)
            groups.append(replace(group, topology=within_levels(group.topology, levels)) if is_known else group)
        return tuple(groups)

    def _with_moves(self, grant: Grant, moved: Sequence[_Place]) -> Grant:
        if not (own := {place.rank: place.domain for place in moved if place.role == grant.role}):
            return grant
        former = _assignment(grant)
        return replace(grant, topology=former.of(own.get(rank, each) for rank, each in enumerate(former.by_rank)))

    def _holds(self) -> Iterator[Binding]:
        """Yield each expected pod whose node changes. The last are used first, since real pods replace the first."""
        assumed, members = self._state.assumed, self._state.members
        for role, loose in self._loose.items():
            found = [place.found for place in self._open if place.role == role and place.found and place.needs_hold]
            unchanged = set()
            for key in loose:
                if (
                    same := next((each for each in found if each.node == assumed[key]), None)
                    if key in assumed
                    else None
                ):
                    found.remove(same)
                    unchanged.add(key)
            for key in (key for key in reversed(loose) if key not in unchanged):
                if found:
                    yield replace(found.pop(), pod=key, uid=members[key].pod.uid)
                elif key in assumed:
                    yield Binding(key, members[key].pod.uid, "")


def _assignment(grant: Grant) -> TopologyAssignment:
    assert grant.topology is not None
    return grant.topology


def _scopes(group: PodSetGroup | None, role: str, rank: int) -> list[Hashable]:
    """Name the sets of places with which this one must share a domain, the widest first."""
    if group is None:
        return []
    slices: list[Hashable] = [(role, each, rank // each.size) for each in group.topology.slices]
    return [group.sets, *slices] if group.topology.required else slices
