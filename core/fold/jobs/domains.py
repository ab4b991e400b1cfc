"""Gives each gated pod of an admitted job its topology domain, from its role's `TopologyAssignment`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from moorage.core.model.admission import Grant, TopologyAssignment
from moorage.core.model.node import NO_USAGE, Node
from moorage.core.model.pod import Pod
from moorage.core.model.ranks import rank_in_role, rank_order
from moorage.core.model.resources import total
from moorage.core.model.workload import Topology, within_levels
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState

_Values = tuple[str | None, ...]


def with_domains(
    job_state: JobState,
    grant: Grant,
    gated: Sequence[Pod],
    others: Sequence[Pod],
    state: ClusterState,
    sent: Mapping[str, Grant],
) -> Iterator[tuple[Pod, Grant]]:
    """Yield each gated pod of a role with the role's grant, narrowed to the pod's domain.

    Rank r gets the r-th place. A pod that has no rank, or whose place is taken, gets one that is free. `others` are the
    role's other live pods. `sent` has, by uid, what was given to pods that the state may still show as gated.
    """
    if grant.topology is None:
        yield from ((pod, grant) for pod in gated)
        return
    places = _Places(job_state, grant, grant.topology, state)
    for pod in others:
        node = state.nodes.get(pod.node)
        places.take(node.labels if node else _selector_of(pod))
    unranked = []
    for pod in sorted(gated, key=lambda pod: (pod.uid not in sent, rank_order(pod))):
        rank = places.rank_in(sent[pod.uid].node_labels) if pod.uid in sent else None
        rank = rank_in_role(pod, grant.count) if rank is None else rank
        if rank is not None and places.is_free(rank):
            yield pod, places.give(rank, pod)
        else:
            unranked.append(pod)
    free = places.free_ranks(unranked[0]) if unranked else iter(())
    for pod in unranked:
        # A job that was admitted when some of its pods were done has no places for those, and may restart them.
        yield pod, replace(grant, topology=None) if (rank := next(free, None)) is None else places.give(rank, pod)


class _Places:
    """The places of one role's assignment, by rank, and how many of each domain's are free."""

    def __init__(self, job_state: JobState, grant: Grant, assignment: TopologyAssignment, state: ClusterState) -> None:
        self._job, self._grant, self._assignment, self._state = job_state, grant, assignment, state
        self._by_rank = [values for values, count in assignment.domains for _ in range(count)]
        self._assigned = Counter[_Values](self._by_rank)
        self._free = self._assigned.copy()
        self._last_ranks: dict[_Values, int] = {values: rank for rank, values in enumerate(self._by_rank)}

    def take(self, labels: Mapping[str, str]) -> None:
        self._free[tuple(map(labels.get, self._assignment.keys))] -= 1

    def rank_in(self, labels: Mapping[str, str]) -> int | None:
        """Return the rank of some place in the domain that has these labels."""
        return self._last_ranks.get(tuple(map(labels.get, self._assignment.keys)))

    def is_free(self, rank: int) -> bool:
        return rank < len(self._by_rank) and self._free[self._by_rank[rank]] > 0

    def free_ranks(self, pod: Pod) -> Iterator[int]:
        """Yield free places as they are given. One on a failed node comes last: a pod may have left it for another."""
        ranks = [rank for rank in range(len(self._by_rank)) if self.is_free(rank)]
        return filter(self.is_free, sorted(ranks, key=lambda rank: self._has_failed(rank, pod)))

    def give(self, rank: int, pod: Pod) -> Grant:
        own = dict(zip(self._assignment.keys, self._by_rank[rank], strict=True))
        self.take(own)
        wider = self._around(rank) if self._has_failed(rank, pod) else None
        labels = own if wider is None else wider
        return replace(self._grant, node_labels={**self._grant.node_labels, **labels}, topology=None)

    def _has_failed(self, rank: int, pod: Pod) -> bool:
        """Say whether the place is on a node that is gone, is closed to the pod, or was filled by others' pods."""
        if not self._assignment.names_nodes:
            return False
        if (node := self._node(rank)) is None or node.unschedulable:
            return True
        tolerant = self._grant.confine(pod)
        if any(taint.effect != "PreferNoSchedule" and not taint.tolerated_by(tolerant) for taint in node.taints):
            return True
        there, members = self._state.loads.get(node.name, NO_USAGE).pods, self._state.members
        used = total(each.requests for each in there if members[each.key].job != self._job.key)
        count, offered = self._assigned[self._by_rank[rank]], node.allocatable
        return any(used.get(name, 0) + count * amount > offered.get(name, 0) for name, amount in pod.requests.items())

    def _around(self, rank: int) -> dict[str, str] | None:
        """Return the labels of the narrowest domain that the place must be in, or None if no node is left to tell."""
        whole, levels = self._job.resolved.terms.topology, self._assignment.levels
        asked = (whole and whole.of_set(self._grant.role)) or Topology()
        asked = replace(asked, preferred=())
        asked = within_levels(asked, levels) if set(asked.labels) <= set(levels) else asked
        size = asked.slices[-1].size if asked.slices else len(self._by_rank)
        first = rank // size * size
        peers = (self._node(each) for each in (rank, *range(first, min(first + size, len(self._by_rank)))))
        if (peer := next(filter(None, peers), None)) is None:
            # Without slices the role's one domain is among its grant's labels.
            return None if asked.slices else {}
        return {label: peer.labels[label] for label in asked.labels if label in peer.labels}

    def _node(self, rank: int) -> Node | None:
        (label,), (name,) = self._assignment.keys, self._by_rank[rank]
        node = self._state.nodes.get(name)
        return node if node and node.labels.get(label) == name else self._by_hostname.get(name)

    @cached_property
    def _by_hostname(self) -> dict[str | None, Node]:
        return {node.labels.get(self._assignment.keys[0]): node for _, node in sorted(self._state.nodes.items())}


def _selector_of(pod: Pod) -> dict[str, str]:
    """Return the labels to which the pod's node selector gives one value."""
    requirements = pod.node_terms[0].match_expressions if pod.node_terms else ()
    return {each.key: each.values[0] for each in requirements if each.operator == "In" and len(each.values) == 1}


def suits(pod: Pod, node: Node | None) -> bool:
    """Say whether this is the pod's node or, if it has none, one that its selector allows."""
    if node is None or pod.node:
        return node is not None and node.name == pod.node
    return pod.node_terms is None or any(term.matches(node.name, node.labels) for term in pod.node_terms)
