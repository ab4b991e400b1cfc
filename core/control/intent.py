"""Whether a decision should still be carried out, after waiting for its turn while the cluster moved on."""

from collections.abc import Iterable, Mapping

from moorage.core.control.mirror import Mirror
from moorage.core.events import Bind
from moorage.core.model.job import GANG_MINIMUM
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding
from moorage.core.model.resources import add
from moorage.core.model.workload import WHOLE, MemberPhase, enclosing_sets, minimums
from moorage.core.sharding import SHARD
from moorage.core.state.cluster import ClusterState


class Intent:
    """A decision is void as a whole if any of its nodes or pods has changed before its first bind is sent.

    From then on a gang is committed, and a member is dropped only if its bind could not work or would oversell.
    """

    def __init__(self, bind: Bind, decided: ClusterState, mirror: Mirror, unsent: set[Binding]) -> None:
        """`unsent` is shared by all intents."""
        self.workload = bind.workload
        self._bindings = bind.bindings
        self._decided = decided
        self._mirror = mirror
        self._unsent = unsent
        self._committed = self._void = False
        # By pod, what its preparation wants written with its bind.
        self.annotations: dict[str, dict[str, str]] = {}
        unsent.update(bind.bindings)

    def annotations_of(self, binding: Binding) -> Mapping[str, str]:
        """Return what is written on the pod with its bind. A gang's minimum lets a later controller tell an edit."""
        annotations, membership = self.annotations.get(binding.pod, {}), self._decided.members[binding.pod].membership
        if membership is None or membership.minimum <= 1:
            return annotations
        return {**annotations, GANG_MINIMUM: str(membership.minimum)}

    def allows(self, binding: Binding) -> bool:
        """Ask just before each request."""
        if self._committed:
            allowed = self._fits(binding, self._mirror.latest(binding.node))
        else:
            self._void = self._void or not self._holds()
            allowed = not self._void
            self._committed = allowed and len(self._bindings) > 1
        if allowed:
            self._unsent.discard(binding)
        return allowed

    def stands(self) -> bool:
        """Ask while it is being prepared."""
        return self._holds()

    def abandon(self) -> tuple[Binding, ...]:
        """Give up all, of which none has been sent."""
        self._unsent.difference_update(self._bindings)
        return self._bindings

    def withdraw(self, binding: Binding) -> tuple[Binding, ...]:
        """Name the bindings to give up now that this one is not allowed.

        A void gang's go together, and once: if they went one by one, the planner would take it for partly bound.
        """
        withdrawn: tuple[Binding, ...] = (binding,)
        if self._void:
            withdrawn, self._bindings = self._bindings, ()
        self._unsent.difference_update(withdrawn)
        return withdrawn

    def would_strand(self, refused: Iterable[Binding], state: ClusterState) -> bool:
        """Say whether giving up these members would leave others started, and below the minimum."""
        lost = [binding.pod for binding in refused if state.assumed.get(binding.pod) == binding.node]
        return bool(lost) and self._is_partial(state, lost[0], without=lost)

    def _is_partial(self, state: ClusterState, member: str, without: Iterable[str] = ()) -> bool:
        declared = state.members[member].membership
        if declared is None or (workload_pods := state.workloads.get(self.workload)) is None:
            return False
        started = workload_pods.count(MemberPhase.STARTED)
        # Where a pool can grow, the first pods start before there is room for those that come later.
        for later, group in workload_pods.having(MemberPhase.PENDING):
            started.update(dict.fromkeys(enclosing_sets(later), sum(each.pod.expected for each in group.values())))
        for membership in filter(None, (state.members[pod].membership for pod in without)):
            started.subtract(enclosing_sets(membership))
        return started[WHOLE] > 0 and any(started[name] < least for name, least in minimums(declared).items())

    def _holds(self) -> bool:
        if self._mirror.lagging:
            return False
        for binding in self._bindings:
            state = self._mirror.latest(binding.node)
            if not self._fits(binding, state):
                return False
            then, now = self._decided.nodes[binding.node], state.nodes[binding.node]
            if (now.labels, now.taints, now.unschedulable) != (then.labels, then.taints, then.unschedulable):
                return False
        # A member beyond the minimum was decided on the strength of the others, whose decision may have been voided.
        membership = state.members[binding.pod].membership
        alone = membership is None or membership.start_only or not membership.is_gang
        return alone or not self._is_partial(state, binding.pod)

    def _fits(self, binding: Binding, state: ClusterState) -> bool:
        node, pod = state.nodes.get(binding.node), state.pods.get(binding.pod)
        if node is None or pod is None or pod.uid != binding.uid or state.assumed.get(binding.pod) != binding.node:
            return False
        moved = node.labels.get(SHARD) != self._decided.nodes[node.name].labels.get(SHARD)
        if moved or state.members[binding.pod].pod.terminating:
            return False
        load = state.loads.get(node.name, NO_USAGE)
        if all(load.requested.get(name, 0) <= node.allocatable.get(name, 0) for name in pod.requests):
            return True
        excess, before = add(load.requested, node.allocatable, times=-1), self._decided.loads[node.name]
        # Later decisions that are still unsent must yield first, and will when their own turn comes.
        earlier = {other.uid for other in before.pods}
        for other in load.pods:
            if other.uid not in earlier and Binding.of(other) in self._unsent:
                excess = add(excess, other.requests, times=-1)
        # With the resources filter off, a decision may overcommit on purpose.
        meant = add(before.requested, self._decided.nodes[node.name].allocatable, times=-1)
        return all(excess.get(name, 0) <= max(meant.get(name, 0), 0) for name in pod.requests)
