"""The invariants over random histories, and proof that each checker can fail."""

import random
from collections import Counter
from functools import cache

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.events import Bind, BindFailed, BindSucceeded, Deferred, Started
from moorage.core.model.pod import Binding
from moorage.core.replay import Replay
from tests.support import invariants
from tests.support.cases import Cases, namespaces
from tests.support.reference import World
from tests.support.scene import Scene, stored
from tests.support.seeds import seeds


@cache
def without_eviction():
    """The filters are at their richest here. test_sharing_invariants.py has the histories with queues and holds."""
    return policy_with({"plugins": {name: {"enabled": False} for name in ("preemption", "reservation", "elastic")}})


class History:
    """Random changes, with the planner interrupted at random points and its binds confirmed, refused or lost."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.cases = Cases(self.rng, strictness=self.rng.choice([0.2, 0.6, 1.0]))
        self.scene = Scene(namespaces(), [self.cases.node(index) for index in range(3)], policy=without_eviction())
        self.seen = Counter()

    def run(self, changes):
        weights = {
            self.submit_pod: 6, self.submit_gang: 4, self.foreign_pod: 1, self.end_pod: 8, self.relabel_pod: 1,
            self.change_node: 2, self.relabel_namespace: 1, self.settle_bind: 6, self.restart: 0.5, self.defer: 0.5,
        }  # fmt: skip
        for change in self.rng.choices(list(weights), list(weights.values()), k=changes):
            self.scene.now += self.rng.choice([0, 1])
            change()
            self.plan(steps=self.rng.choice([0, 1, 100, 100]))
        self.scene.now += 10
        self.plan(steps=1000)

    def plan(self, steps):
        scene = self.scene
        for _ in range(steps):
            state, decision = scene.state, scene.planner.decide(scene.state, scene.now)
            invariants.check_cache_is_disposable(state, scene.now, scene.policy, decision)
            if decision is None:
                invariants.check_nothing_waits_that_fits(state, scene.now)
                break
            if isinstance(decision, Bind):
                invariants.check_not_oversold(state, decision)
                invariants.check_whole(state, decision)
                invariants.check_partly_bound_first(state, decision, scene.now)
                self.seen["gang" if len(decision.bindings) > 1 else "pod"] += 1
                self.seen["completion"] += invariants.groups(state)[decision.workload].partly_bound
            else:
                self.seen[decision.reason] += 1
            scene.record(decision)
        invariants.check_indexes(scene.state, scene.policy)

    def some(self, mapping):
        return [mapping[self.rng.choice(sorted(mapping))]] if mapping else []

    def new_pod(self, suffix="", namespace=None):
        return self.cases.pod(f"p{self.scene.state.seq}{suffix}", namespace).priority(self.rng.choice([0, 0, 5]))

    def submit_pod(self):
        pod = self.new_pod()
        self.scene.add(pod.gate("later") if self.cases.chance(0.1) else pod.replicas(self.rng.choice([1, 1, 3])))

    def submit_gang(self):
        size = self.rng.choice([2, 2, 3])
        roles = [self.new_pod(role, "red").gang(f"g{self.scene.state.seq}", size) for role in "ab"]
        members = range(size + self.rng.choice([-1, 0, 0, 0, 1]))
        first, *rest = (self.rng.choice(roles).named(f"m{self.scene.state.seq}-{index}") for index in members)
        # As after a crash between two binds.
        self.scene.add(first.on(self.cases.node_name(0)) if self.cases.chance(0.25) else first, rest)

    def foreign_pod(self):
        self.scene.add(self.new_pod().scheduler("other").on(self.cases.node_name(self.rng.randrange(4))))

    def end_pod(self):
        for pod in self.some(self.scene.state.pods):
            fate = self.rng.choice(["deleted", "deleted", "terminating", "succeeded", "failed"])
            if fate == "terminating":
                self.scene.change(pod, terminating=True)
            elif fate == "deleted" or not pod.node:
                self.scene.delete(pod)
            else:
                self.scene.change(pod, finished=True, succeeded=fate == "succeeded")

    def relabel_pod(self):
        for pod in self.some(self.scene.state.pods):
            self.scene.change(pod, labels={**pod.labels, "app": self.rng.choice("ab")}, gates=())

    def change_node(self):
        if self.cases.chance(0.7):
            self.scene.add(self.cases.node(self.rng.randrange(4)))
        else:
            for node in self.some(self.scene.state.nodes):
                self.scene.delete(node)

    def relabel_namespace(self):
        for namespace in self.some(self.scene.state.objects("Namespace")):
            self.scene.change(namespace, labels={**namespace.labels, "team": self.rng.choice(["warm", "cold"])})

    def settle_bind(self):
        for key, node in sorted(self.scene.state.assumed.items())[: self.rng.choice([1, 2, 5])]:
            pod = self.scene.pod(key)
            if self.cases.chance(0.3):
                self.scene.record(BindFailed(Binding(key, pod.uid, node), "no", refused=self.cases.chance(0.5)))
                continue
            if self.cases.chance(0.5):
                self.scene.record(BindSucceeded(Binding(key, pod.uid, node)))
            self.scene.change(pod, node=node)

    def restart(self):
        self.scene.record(Started(self.scene.policy.record))

    def defer(self):
        for key in sorted(self.scene.state.workloads)[-1:]:
            self.scene.record(Deferred(key, 2, costly=self.cases.chance(0.5)))


@pytest.mark.parametrize("batch", seeds(8, in_ci=3))
def test_invariants_hold_over_random_histories(batch, tmp_path):
    seen = Counter()
    for seed in range(batch * 10, batch * 10 + 10):
        print("seed", seed)
        history = History(seed)
        history.run(changes=40)
        scene, seen = history.scene, seen + history.seen
        with stored(scene, tmp_path / str(seed), snapshot_at=scene.state.seq // 2) as store:
            verification = Replay(store, lambda _, policy=scene.policy: policy).verify()
            resumed = Replay(store, lambda _, policy=scene.policy: policy).run()
        assert (verification.mismatches, verification.unsound_indexes) == ([], [])
        assert verification.decisions == history.seen.total() - history.seen["completion"]
        assert replace(resumed, change_log=scene.state.change_log) == scene.state
    assert all(seen[outcome] for outcome in ("pod", "gang", "completion", "Unschedulable", "WaitingForGang")), seen


@pytest.mark.parametrize("batch", seeds(6, in_ci=3))
def test_a_gang_is_placed_exactly_when_brute_force_can_place_it(batch):
    verdicts = Counter()
    for seed in range(batch * 60, batch * 60 + 60):
        rng = random.Random(seed)
        cases = Cases(rng, strictness=rng.choice([0, 0.3, 0.7]))
        count = rng.randint(2, 6)
        size = rng.choice([count, count, max(2, count - 1)])
        roles = [cases.pod(f"role{index}", "red").gang("g", size) for index in range(rng.randint(1, count))]
        members = [roles[index % len(roles)].named(f"m{index}") for index in range(count)]
        scene = Scene(namespaces(), [cases.node(index) for index in range(rng.randint(2, 4))], members)
        fits = World.of(scene.state).can_start(list(scene.state.pods.values()), size)

        decision = scene.planner.decide(scene.state, 0)

        assert isinstance(decision, Bind) == fits, f"seed {seed}"
        if fits:
            invariants.check_not_oversold(scene.state, decision)
        verdicts[fits] += 1
    assert min(verdicts[True], verdicts[False]) >= 10


class TestEachCheckerCanFail:
    node = NodeBuilder("n").allocatable(cpu=4)
    gang = PodBuilder("g").gang("g", 2).requests(cpu=2)

    def bind(self, scene, workload, *names):
        return Bind(
            f"default/{workload}", tuple(Binding(f"default/{name}", scene.pod(name).uid, "n") for name in names)
        )

    def test_overselling(self):
        careless = policy_with({"plugins": {"resources": {"enabled": False}}})
        scene = Scene(self.node, PodBuilder("big").requests(cpu=5), policy=careless)
        with pytest.raises(AssertionError, match="oversold"):
            invariants.check_not_oversold(scene.state, scene.planner.decide(scene.state, 0))

    def test_half_a_gang(self):
        scene = Scene(self.node, self.gang.replicas(2))
        with pytest.raises(AssertionError, match="below its minimum"):
            invariants.check_whole(scene.state, self.bind(scene, "gang/g", "g-0"))

    def test_overtaking_a_partly_bound_gang(self):
        scene = Scene(self.node, self.gang.named("g-0").on("n"), self.gang.named("g-1"), PodBuilder("other"))
        with pytest.raises(AssertionError, match="overtook"):
            invariants.check_partly_bound_first(scene.state, self.bind(scene, "pod/other", "other"), 0)

    def test_idling(self):
        with pytest.raises(AssertionError, match="waits though it fits"):
            invariants.check_nothing_waits_that_fits(Scene(self.node, self.gang.replicas(2)).state, 0)

    @pytest.mark.parametrize("index", ["members", "workloads", "loads", "selected_label_keys"])
    def test_a_stale_index(self, index):
        scene = Scene(self.node, self.gang.named("g-0").on("n"))
        before = getattr(scene.state, index)
        scene.add(self.gang.named("g-0").on("n").requests(cpu=1).affinity({"a": "b"}))
        with pytest.raises(AssertionError, match=index):
            invariants.check_indexes(replace(scene.state, **{index: before}), scene.policy)

    def test_a_cache_that_decides(self):
        scene = Scene(self.node, PodBuilder("a"))
        with pytest.raises(AssertionError, match="cold cache"):
            invariants.check_cache_is_disposable(scene.state, 0, scene.policy, None)

    def test_a_log_that_the_planner_did_not_write(self, tmp_path):
        scene = Scene(self.node, PodBuilder("a"), PodBuilder("b"))
        scene.record(self.bind(scene, "pod/b", "b"))
        with stored(scene, tmp_path) as store:
            (mismatch,) = Replay(store, lambda _: scene.policy).verify().mismatches
        assert mismatch.replanned == self.bind(scene, "pod/a", "a")
