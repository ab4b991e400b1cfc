"""The invariants of docs/architecture.md, checked from a state's facts alone."""

from collections import defaultdict
from dataclasses import dataclass, field

from moorage.core.fold.snapshot import audit
from moorage.core.planning.planner import Planner
from tests.support.reference import World


@dataclass
class Group:
    size: int = 1
    started: int = 0
    pending: list = field(default_factory=list)

    @property
    def missing(self):
        return max(self.size - self.started, 0)

    @property
    def partly_bound(self):
        return self.started > 0 and self.missing > 0

    def fits(self, world):
        return world.can_start(self.pending, self.missing or 1)


def groups(state):
    found = defaultdict(Group)
    for key, pod in state.pods.items():
        if pod.scheduler != "moorage":
            continue
        gang = pod.labels.get("moorage.dev/gang")
        group = found[f"{pod.namespace}/gang/{gang}" if gang else f"{pod.namespace}/pod/{pod.name}"]
        group.size = int(pod.annotations.get("moorage.dev/gang-size", 1))
        if pod.succeeded or ((pod.node or key in state.assumed) and not pod.finished and not pod.terminating):
            group.started += 1
        elif not (pod.node or pod.finished or pod.terminating or pod.gates):
            group.pending.append(pod)
    return found


def entitled(state, now):
    """A deferred workload is not. When one may be deferred is tested in test_planner.py and test_binding.py."""
    return {key: group for key, group in groups(state).items() if state.deferred_until(key) <= now}


def check_not_oversold(state, bind):
    """No overselling: each pod has room, and meets every other rule, given the ones before it."""
    world = World.of(state)
    for binding in bind.bindings:
        pod = state.pods[binding.pod]
        assert world.has_room(pod, world.nodes[binding.node]), f"{binding.node} is oversold"
        assert world.admits(pod, binding.node), f"{binding.pod} breaks a rule on {binding.node}"
        world = world.with_pod(pod, binding.node)


def check_whole(state, bind):
    """Whole gangs: a decision brings its gang to its minimum."""
    group = groups(state)[bind.workload]
    assert {binding.pod for binding in bind.bindings} <= {pod.key for pod in group.pending}
    assert len(bind.bindings) >= group.missing, f"{bind.workload} is left below its minimum"


def check_partly_bound_first(state, bind, now):
    """Whole gangs: nothing else is placed while a partly bound gang could be completed."""
    waiting, world = entitled(state, now), World.of(state)
    if not waiting[bind.workload].partly_bound:
        overtaken = [key for key, group in waiting.items() if group.partly_bound and group.fits(world)]
        assert not overtaken, f"{bind.workload} overtook {overtaken}"


def check_nothing_waits_that_fits(state, now):
    """No idling, and whatever waits has been told why."""
    world = World.of(state)
    for key, group in entitled(state, now).items():
        assert not group.fits(world), f"{key} waits though it fits"
        reason = "WaitingForGang" if len(group.pending) < group.missing else "Unschedulable"
        assert all(state.causes[pod.key].reason == reason for pod in group.pending)


def check_indexes(state, policy):
    """Determinism."""
    assert not (unsound := audit(state, policy)), f"{unsound} differ from a rebuild"


def check_cache_is_disposable(state, now, policy, decision):
    """Determinism."""
    assert Planner(policy).decide(state, now) == decision, "a cold cache decides otherwise"
