"""What it means for a workload to start, in a fork."""

from typing import NamedTuple

from moorage.core.insight.targets import LONE_POD, Target, key_of, target_of
from moorage.core.model.hold import Purpose
from moorage.core.model.workload import Member
from moorage.core.simulation.fork import Fork
from moorage.core.state.cluster import ClusterState

# Victims take their grace period to leave, and their going may have to be followed by others'.
LEAVING_SECONDS = 90.0


class Goal(NamedTuple):
    """Some pod of a workload, or this one pod, is given a node that it did not have. Admission counts as that."""

    workload: str
    pod: str
    placed: frozenset[str]

    @classmethod
    def of(cls, target: Target, state: ClusterState) -> "Goal":
        waiting = next((each for each in target.members if not (each.pod.node or each.pod.finished)), None)
        alone = waiting and (target.ref.kind == LONE_POD or key_of(waiting) != target.key)
        goal = cls(
            key_of(waiting) if waiting else target.key, waiting.pod.key if waiting and alone else "", frozenset()
        )
        return goal._replace(placed=frozenset(each.pod.uid for each in goal.members(state) if each.pod.node))

    def members(self, state: ClusterState) -> list[Member]:
        if self.pod:
            return list(filter(None, [state.members.get(self.pod)]))
        return target.members if (target := target_of(self.workload, state)) else []

    def is_met(self, state: ClusterState) -> bool:
        pods = (member.pod for member in self.members(state))
        return any(pod.node and not pod.terminating and pod.uid not in self.placed for pod in pods)

    def is_met_now(self, fork: Fork) -> bool:
        """It may wait for its own victims to leave, but for nothing else."""
        fork.settle()
        if not self.is_met(fork.state) and self.is_preempting(fork.state):
            return any(self.is_met(fork.state) for _ in fork.running(until=fork.now + LEAVING_SECONDS))
        return self.is_met(fork.state)

    def is_preempting(self, state: ClusterState) -> bool:
        held = {
            place.pod for hold in state.holds.values() if hold.purpose is Purpose.PREEMPTION for place in hold.places
        }
        return bool(held) and any(member.pod.key in held for member in self.members(state))
