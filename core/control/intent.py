"""Whether a decision should still be carried out, after waiting for its turn while the cluster moved on."""

from collections.abc import Callable, Iterable

from moorage.core.events import Bind, Binding
from moorage.core.model.node import NO_LOAD
from moorage.core.model.resources import Resources, add
from moorage.core.model.workload import WHOLE, Standing, enclosing_sets, minimums
from moorage.core.state import ClusterState


class Intent:
    """A decision is void as a whole if any of its nodes or pods has changed before its first bind is sent.

    From then on a gang is committed, and a member is dropped only if its bind could not work or would oversell.
    """

    def __init__(
        self, bind: Bind, decided: ClusterState, current: Callable[[], ClusterState], in_sync: Callable[[], bool]
    ) -> None:
        self.workload = bind.workload
        self._bindings = bind.bindings
        self._decided = decided
        self._current = current
        self._in_sync = in_sync
        self._committed = self._void = False

    def allows(self, binding: Binding) -> bool:
        """Ask just before each request."""
        state = self._current()
        if self._committed:
            return self._fits(binding, state)
        self._void = self._void or not self._in_sync() or not all(self._holds(each, state) for each in self._bindings)
        self._committed = not self._void and len(self._bindings) > 1
        return not self._void

    def withdraw(self, binding: Binding) -> tuple[Binding, ...]:
        """Name the bindings to give up now that this one is not allowed.

        A void gang's go together, and once: if they went one by one, the planner would take it for partly bound.
        """
        if not self._void:
            return (binding,)
        withdrawn, self._bindings = self._bindings, ()
        return withdrawn

    def would_strand(self, refused: Iterable[Binding]) -> bool:
        """Say whether giving up these members would leave others started, and below the minimum."""
        state = self._current()
        lost = [state.members[binding.pod] for binding in refused if state.assumed.get(binding.pod) == binding.node]
        if not lost or (roster := state.workloads.get(self.workload)) is None:
            return False
        started = roster.count(Standing.STARTED)
        started.subtract(name for member in lost if member.membership for name in enclosing_sets(member.membership))
        declared = (minimums(member.membership) for member in lost if member.membership)
        return started[WHOLE] > 0 and any(started[name] < least for each in declared for name, least in each.items())

    def _holds(self, binding: Binding, state: ClusterState) -> bool:
        if not self._fits(binding, state):
            return False
        then, now = self._decided.nodes[binding.node], state.nodes[binding.node]
        return now is then or (now.labels, now.taints, now.unschedulable) == (
            then.labels,
            then.taints,
            then.unschedulable,
        )

    def _fits(self, binding: Binding, state: ClusterState) -> bool:
        node, pod = state.nodes.get(binding.node), state.pods.get(binding.pod)
        if node is None or pod is None or pod.uid != binding.uid or state.assumed.get(binding.pod) != binding.node:
            return False
        requested = state.loads.get(node.name, NO_LOAD).requested
        excess = {
            name: over for name in pod.requests if (over := requested.get(name, 0) - node.allocatable.get(name, 0)) > 0
        }
        return not excess or self._was_decided_so(node.name, excess)

    def _was_decided_so(self, node: str, excess: Resources) -> bool:
        """With the resources filter off, a decision may overcommit on purpose. Only a further excess counts."""
        then = add(self._decided.loads[node].requested, self._decided.nodes[node].allocatable, times=-1)
        return all(amount <= then.get(name, 0) for name, amount in excess.items())
