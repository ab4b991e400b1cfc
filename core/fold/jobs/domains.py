"""Matches the pods of an admitted job to the places of its roles' `TopologyAssignment`s.

The job reconciler sends each gated pod to its place. The planner keeps the places usable: see `planning/reassign/`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from moorage.core.model.admission import Domain, Grant, domain_name
from moorage.core.model.node import Node
from moorage.core.model.pod import Pod
from moorage.core.model.ranks import rank_in_role, rank_order
from moorage.core.model.selectors import NodeTerm
from moorage.core.model.workload import WHOLE
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase

# On a pod whose gate we lifted: its domain. No other pod is deleted for being in the wrong one.
SENT_TO = "moorage.dev/sent-to"


class Places:
    """The places of one role's assignment, by rank, and which of them its pods have taken so far.

    Attributes:
        by_rank: Each place's domain.
        held: By domain, the role's expected pods that hold room there.
    """

    def __init__(self, job_state: JobState, grant: Grant, state: ClusterState) -> None:
        assert grant.topology is not None
        self._job, self._grant, self._assignment, self._state = job_state, grant, grant.topology, state
        self.by_rank = grant.topology.by_rank
        self._free = defaultdict[Domain | None, dict[int, None]](dict)
        for rank, domain in enumerate(self.by_rank):
            self._free[domain][rank] = None
        self.held = defaultdict[Domain | None, list[str]](list)
        for key, slot, _ in job_state.expected_keys():
            if slot == grant.role and key in state.assumed:
                self.held[self._domain_at(state.assumed[key])].append(key)
        self._spoken_for = Counter[Domain | None]()

    def pods(self, *phases: PodPhase) -> list[Pod]:
        """List the role's pods that are in these phases."""
        job_pods = self._job.pods
        keys = job_pods.keys_in(*phases) if job_pods.count(*phases, role=self._grant.role) else ()
        return [self._state.pods[key] for key in keys if job_pods.by_key[key].role == self._grant.role]

    def node_of(self, pod: Pod) -> str:
        return pod.node or self._state.assumed.get(pod.key, "")

    def domain_of(self, pod: Pod) -> Domain | None:
        """Return the domain that the pod is in, or else the one that its node selector names."""
        return self._domain_at(self.node_of(pod)) or self._domain(selector_of(pod))

    def take(self, pod: Pod, domain: Domain | None) -> int | None:
        """Take a free place in this domain, the pod's own if possible, and return its rank."""
        if not (free := self._free.get(domain)):
            return None
        own = self._rank_of(pod)
        rank = own if own is not None and own in free else next(reversed(free))
        del free[rank]
        self._spoken_for[domain] += not self.node_of(pod)
        return rank

    def give(self, gated: Sequence[Pod], sent: Mapping[str, Grant]) -> Iterator[tuple[Pod, int | None]]:
        """Take a place for each gated pod. Rank r gets the r-th, and the other pods get what is `spare`."""
        unranked = []
        for pod in sorted(gated, key=lambda pod: (pod.uid not in sent, rank_order(pod))):
            domain = self._domain(sent[pod.uid].node_labels) if pod.uid in sent else None
            if domain is None and (own := self._rank_of(pod)) is not None and own < len(self.by_rank):
                domain = self.by_rank[own]
            if (rank := self.take(pod, domain)) is None:
                unranked.append(pod)
            else:
                yield pod, rank
        spare = iter(self.spare(unranked[0]) if unranked else ())
        for pod in unranked:
            # A job that was admitted when some of its pods were done has no places for those, and may restart them.
            yield pod, None if (rank := next(spare, None)) is None else self.take(pod, self.by_rank[rank])

    def spare(self, pod: Pod) -> list[int]:
        """List the free places: first those where room is held, and last those of ranks that are done or are closed."""
        done = {self._rank_of(each) for each in self.pods(PodPhase.SUCCEEDED)}
        order = []
        for domain, ranks in self._free.items():
            held = len(self.held.get(domain, ())) - self._spoken_for[domain]
            for at, rank in enumerate(sorted(ranks, key=done.__contains__)):
                order.append(
                    (False, False, False, rank) if at < held else (True, rank in done, self.is_closed(rank, pod), rank)
                )
        return [rank for *_, rank in sorted(order)]

    def is_closed(self, rank: int, pod: Pod) -> bool:
        """Say whether the place is on a node that is gone, or takes no such pod."""
        if not self._assignment.names_nodes:
            return False
        (name,) = domain = self.by_rank[rank]
        node = self._state.nodes[name] if self._domain_at(name) == domain else self._by_hostname.get(domain)
        return refuses(node, self._grant.confine(pod))

    def _rank_of(self, pod: Pod) -> int | None:
        return rank_in_role(pod, self._grant.count, self._job.resolved.terms.rank_keys)

    def _domain(self, labels: Mapping[str, str]) -> Domain | None:
        keys = self._assignment.keys
        return tuple(labels[key] for key in keys) if all(key in labels for key in keys) else None

    def _domain_at(self, node: str) -> Domain | None:
        return self._domain(self._state.nodes[node].labels) if node in self._state.nodes else None

    @cached_property
    def _by_hostname(self) -> dict[Domain | None, Node]:
        return {self._domain(node.labels): node for _, node in sorted(self._state.nodes.items())}


def with_domains(
    job_state: JobState,
    grant: Grant,
    gated: Sequence[Pod],
    others: Sequence[Pod],
    state: ClusterState,
    sent: Mapping[str, Grant],
) -> Iterator[tuple[Pod, Grant]]:
    """Yield each gated pod of a role with the role's grant, narrowed to the pod's domain.

    A pod whose place has failed is left out, and so are all the pods of a gang that cannot run without that one.
    `others` are the role's other live pods. `sent` has, by uid, what was given to pods that may still look gated.
    """
    if grant.topology is None:
        yield from ((pod, grant) for pod in gated)
        return
    unhealthy = job_state.admission_status.unhealthy if job_state.admission_status else ()
    if unhealthy and needs_every_pod(job_state):
        return
    places, plain = Places(job_state, grant, state), replace(grant, topology=None)
    for pod in others:
        places.take(pod, places.domain_of(pod))
    for pod, rank in places.give(gated, sent):
        if rank is None:
            yield pod, plain
        elif not (domain_name(places.by_rank[rank]) in unhealthy or places.is_closed(rank, pod)):
            own = zip(grant.topology.keys, places.by_rank[rank], strict=True)
            annotations = {**grant.annotations, SENT_TO: domain_name(places.by_rank[rank])}
            yield pod, replace(plain, node_labels={**grant.node_labels, **dict(own)}, annotations=annotations)


def misdirected_pods(job_state: JobState, state: ClusterState) -> Iterator[Pod]:
    """Yield the pending pods that were sent to a place that has since moved. Their node selectors cannot change."""
    for grant in job_state.overrides.grants.values():
        if grant.topology and job_state.pods.count(PodPhase.PENDING, role=grant.role):
            places = Places(job_state, grant, state)
            for pod in (*places.pods(PodPhase.PLACED), *places.pods(PodPhase.PENDING)):
                has_place = places.take(pod, places.domain_of(pod)) is not None
                if SENT_TO in pod.annotations and not (has_place or places.node_of(pod)):
                    yield pod


def needs_every_pod(job_state: JobState) -> bool:
    """Say whether the job's other pods can do no work while one is missing."""
    job, overrides = job_state.resolved.job, job_state.overrides
    early = (role for role in job.roles if role.name in overrides.grants and not (role.later or role.after))
    pods = sum(min(role.left, overrides.grants[role.name].count) for role in early)
    return not job.start_only and overrides.memberships[WHOLE].minimum >= pods


def refuses(node: Node | None, pod: Pod) -> bool:
    """Say whether the node is gone or cordoned, or has a taint that keeps the pod off."""
    if node is None or node.unschedulable:
        return True
    return any(taint.effect != "PreferNoSchedule" and not taint.tolerated_by(pod) for taint in node.taints)


def selector_of(pod: Pod) -> dict[str, str]:
    """Return the labels to which the pod is confined: those of its node selector, or of all its affinity's terms."""
    first, *others = (term.match_expressions for term in pod.node_terms or (NodeTerm(),))
    common = (each for each in first if all(each in other for other in others))
    return {each.key: each.values[0] for each in common if each.operator == "In" and len(each.values) == 1}


def suits(pod: Pod, node: Node | None) -> bool:
    """Say whether this is the pod's node or, if it has none, one that its selector allows."""
    if node is None or pod.node:
        return node is not None and node.name == pod.node
    return pod.node_terms is None or any(term.matches(node.name, node.labels) for term in pod.node_terms)
