"""All of the planner's caches, and the order in which they catch up with a state."""

from collections.abc import Hashable
from functools import partial

from moorage.core.framework.eviction import Action
from moorage.core.framework.systems import NodeLabeller
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.deadlines import Deadlines
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.cache.unready import UnreadyJobs
from moorage.core.planning.placement.empty_cluster import EmptyCluster
from moorage.core.planning.placement.placer import NodeFinder, Placer
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.quota.holds import HoldCache
from moorage.core.planning.quota.queues import LiveView, Queues
from moorage.core.planning.quota.votes import Votes
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_MOST_FUTILE_SEARCHES = 4096


class SchedulerCache:
    """What the planner keeps between cycles. All of it follows from the state, and only saves time.

    `futile_searches` has the searches for victims that failed, each with the time at which to try it again.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        labellers = ((name, each) for name, each in policy.systems if isinstance(each, NodeLabeller))
        self.node_cache = NodeCache(policy.node_selector, labellers, policy.devices.gpu.resource)
        self.queues = Queues(self.node_cache, policy)
        self.quota_cache = self.queues.quota_cache
        self.votes = Votes(policy, self.queues.view)
        self.node_finder = NodeFinder(self.node_cache, RuleRunner(self.node_cache, self.queues.view))
        self.holds = HoldCache(self.node_finder, self.quota_cache)
        self.placer = Placer(self.node_finder, policy, self.quota_cache.sizes)
        self.empty_cluster = EmptyCluster(self.node_cache, partial(LiveView, queues=self.queues), policy.node_selector)
        self.deadlines = Deadlines()
        self.unready_jobs = UnreadyJobs()
        self.plugin_actions = [(plugin, each) for plugin, each in policy.tactics if isinstance(each, Action)]
        self.futile_searches: dict[Hashable, float] = {}

    @property
    def state(self) -> ClusterState:
        return self.node_cache.state

    def catch_up(self, state: ClusterState, now: float, *, went_back: bool = False) -> Changes:
        """Bring every part up to date, and return what changed. `went_back`: the time is earlier than before."""
        changes = self.node_cache.catch_up(state)
        self.queues.catch_up(changes, now)
        self.holds.catch_up(changes)
        self.placer.catch_up(changes)
        self.empty_cluster.catch_up(changes)
        self.deadlines.catch_up(state, changes)
        self.unready_jobs.catch_up(state, changes)
        if not changes.affect_eviction:
            # A victim's priority and minimum depend on all its workload's members, even the pending ones.
            changed = (state.workloads.get(key) for key, pods in changes.workloads.items() if pods)
            changes.victims_changed = any(each and each.allocated for each in changed)
        # A search that failed at a later time may succeed at an earlier one.
        changes.victims_changed |= went_back
        if self.futile_searches and (changes.affect_eviction or len(self.futile_searches) > _MOST_FUTILE_SEARCHES):
            self.futile_searches.clear()
        return changes
