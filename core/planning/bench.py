"""The parts of the memo, in the order in which they catch up with a state."""

from moorage.core.framework.systems import NodeLabeller
from moorage.core.planning.admission.deadlines import Deadlines
from moorage.core.planning.bare import BareCluster
from moorage.core.planning.changes import Changes
from moorage.core.planning.fitter import Fitter
from moorage.core.planning.judge import Judge
from moorage.core.planning.memo import Memo
from moorage.core.planning.placer import Placer
from moorage.core.planning.queues.queues import Queues
from moorage.core.planning.queues.votes import Votes
from moorage.core.planning.room.holds import Holds
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState


class Bench:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.memo = Memo(policy.pool, ((name, each) for name, each in policy.systems if isinstance(each, NodeLabeller)))
        self.queues = Queues(self.memo, policy)
        self.ledger = self.queues.ledger
        self.votes = Votes(policy, self.queues.view)
        self.fitter = Fitter(self.memo, Judge(self.memo, self.queues.view))
        self.holds = Holds(self.fitter, self.ledger)
        self.placer = Placer(self.fitter, policy, self.ledger.sizes)
        self.bare = BareCluster(self.memo, self.queues, policy.pool)
        self.deadlines = Deadlines()

    @property
    def state(self) -> ClusterState:
        return self.memo.state

    def catch_up(self, state: ClusterState) -> Changes:
        changes = self.memo.catch_up(state)
        self.queues.catch_up(changes)
        self.holds.catch_up(changes)
        self.placer.catch_up(changes)
        self.bare.catch_up(changes)
        self.deadlines.catch_up(state, changes)
        if not changes.affect_eviction:
            # A victim has the priority and the minimum of all its workload's members.
            each_workload_pods = (state.workloads.get(key) for key, pods in changes.workloads.items() if pods)
            changes.victims = any(workload_pods and workload_pods.allocated for workload_pods in each_workload_pods)
        return changes
