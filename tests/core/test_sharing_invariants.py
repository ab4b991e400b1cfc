"""All the invariants over random histories with queues, evictions and holds, and proof that each checker can fail."""

from collections import Counter

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import OwnerBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Bind, Binding, Evict, Ground, Held, Hold, Purpose, Wait
from moorage.core.fold import preemption_backoff
from moorage.core.replay import Replay
from tests.support import sharing
from tests.support.scene import Scene, stored
from tests.support.seeds import seeds
from tests.support.shared_history import SharedHistory
from tests.support.shorthand import GRABBING, budget, gang, gpu_nodes, gpu_pod

OUTCOMES = """
    Bind Preempted minimal Consolidated GangReleased TimeLimitExceeded Reservation Provisioning Released
    Unschedulable OverLimit WaitingInLine InvalidQueue TooManyRunning Requeued
"""
# These come only after the cases that CI plays.
RARE = {"Consolidated", "Provisioning", "InvalidQueue", "Requeued"}


def test_invariants_hold_over_random_histories(tmp_path):
    seen = Counter()
    for seed in (played := seeds(24, in_ci=10)):
        print("seed", seed)
        history = SharedHistory(seed)
        history.run(changes=40)
        scene, seen = history.scene, seen + history.seen
        with stored(scene, tmp_path / str(seed), snapshot_at=scene.state.seq // 2) as store:
            verification = Replay(store, lambda _, policy=scene.policy: policy).verify()
            resumed = Replay(store, lambda _, policy=scene.policy: policy).run()
        assert (verification.mismatches, verification.unsound_indexes) == ([], [])
        assert replace(resumed, change_log=scene.state.change_log) == scene.state
    assert {outcome for outcome in OUTCOMES.split() if not seen[outcome]} <= (RARE if len(played) < 24 else set())


def test_crowded_clusters_settle():
    """Loops are rare, so this has many more cases, with no input but arrivals and none of the dearer checks."""
    evictions = 0
    for seed in (played := seeds(150, in_ci=50)):
        print("seed", seed)
        history = SharedHistory(seed, checking=False)
        history.crowd(arrivals=8)
        evictions += history.seen["Preempted"]
    assert evictions > len(played) * 2 / 3


def places(scene, *names):
    return tuple(Binding(pod.key, pod.uid, pod.node or "n0") for pod in map(scene.pod, names))


def hold(scene, purpose, *awaits):
    return Hold(
        key="default/p",
        workload="default/pod/p",
        purpose=purpose,
        places=places(scene, "p"),
        awaits=places(scene, *awaits),
    )


def eviction(scene, *victims):
    return Evict(
        "default/pod/p", places(scene, *victims), Ground.PREEMPTED, "", hold(scene, Purpose.PREEMPTION, *victims)
    )


class TestEachCheckerCanFail:
    def full(self, *more, low=lambda pod: pod, wanted=4):
        pods = [low(pod).on("n0") for pod in gpu_pod("low", 4).replicas(2)]
        return Scene(gpu_nodes(1), pods, gpu_pod("p", wanted).priority(1), more)

    @pytest.mark.parametrize(
        ("queue", "pod", "message"),
        [
            (QueueBuilder("q").limit(gpus=1), gpu_pod("p", 2, "q"), "the limit q"),
            (QueueBuilder("q").spec(state="Closed"), gpu_pod("p", 2, "q"), "not admitted"),
            (QueueBuilder("q"), gpu_pod("p", 9, "q"), "n0 is oversold"),
            (QueueBuilder("q"), gpu_pod("p", 1, "q").topology(required="rack"), "leaves its domain"),
        ],
    )
    def test_overselling(self, queue, pod, message):
        scene = Scene(gpu_nodes(1), queue, pod)
        with pytest.raises(AssertionError, match=message):
            sharing.check_within_limits(scene.state, Bind("default/pod/p", places(scene, "p")))

    def test_cutting_a_gang(self):
        scene = self.full(low=lambda pod: pod.gang("g", 2))
        with pytest.raises(AssertionError, match="cut below"):
            sharing.check_gangs_stay_whole(scene.state, eviction(scene, "low-0"))

    def test_a_lingering_gang(self):
        scene = Scene(gpu_nodes(1), gang("g", 2)[0].on("n0"))
        with pytest.raises(AssertionError, match="lingers"):
            sharing.check_no_gang_lingers(scene.state, 60, {"default/gang/g": 0})

    @pytest.mark.parametrize(
        ("more", "low", "message"),
        [
            ([], lambda pod: pod.scheduler("other"), "not ours"),
            ([], lambda pod: pod.non_preemptible(), "not preemptible"),
            ([], lambda pod: pod.priority(1), "not of lower priority"),
            ([QueueBuilder("default").spec(minRuntime=5)], lambda pod: pod, "too young"),
            ([QueueBuilder("q").guarantee(gpus=8)], lambda pod: pod.queue("q").requests(cpu=1), "within its guarantee"),
            ([budget({"app": "x"})], lambda pod: pod.label("app", "x"), "overspent"),
        ],
    )
    def test_a_protected_victim(self, more, low, message):
        scene = self.full(*more, low=low)
        with pytest.raises(AssertionError, match=message):
            sharing.check_victims_are_fair_game(scene.state, eviction(scene, "low-0"), 0)

    def test_a_plan_that_does_not_place(self):
        scene = self.full(wanted=8)
        with pytest.raises(AssertionError, match="does not place"):
            sharing.check_plan_places(scene.state, eviction(scene, "low-0"))

    def test_a_victim_too_many(self):
        scene = self.full()
        with pytest.raises(AssertionError, match="could be spared"):
            sharing.check_none_could_be_spared(scene.state, eviction(scene, "low-0", "low-1"))

    def test_taking_held_room(self):
        scene = Scene(gpu_nodes(1), gpu_pod("low", 4).on("n0"), gpu_pod("p", 8), gpu_pod("thief"))
        scene.record(Held("default/pod/p", hold(scene, Purpose.RESERVATION, "low")))
        with pytest.raises(AssertionError, match="takes default/p's room"):
            sharing.check_held_room_is_kept(scene.state, Bind("default/pod/thief", places(scene, "thief")), 0)

    def test_a_guarantee_that_is_not_returned(self):
        scene = Scene(
            gpu_nodes(1), QueueBuilder("q").guarantee(gpus=4), gpu_pod("low", 8).on("n0"), gpu_pod("p", 4, "q")
        )
        scene.record(Wait("default/pod/p", ("default/p",), "Unschedulable", "no"))
        with pytest.raises(AssertionError, match="not given its guarantee"):
            sharing.check_guarantees_are_returned(scene.state, 0)

    def test_idling(self):
        scene = Scene(gpu_nodes(1), gpu_pod("p"))
        scene.record(Wait("default/pod/p", ("default/p",), "Unschedulable", "no"))
        with pytest.raises(AssertionError, match="waits though it fits"):
            sharing.check_nothing_entitled_waits(scene.state)

    def test_asking_for_nodes_beyond_a_limit(self):
        scene = Scene(QueueBuilder("q").limit(gpus=1), gpu_pod("p", 2, "q"))
        scene.record(Wait("default/pod/p", ("default/p",), "Unschedulable", "no"))
        with pytest.raises(AssertionError, match="beyond its limit"):
            sharing.check_only_nodes_are_asked_for(scene.state)

    def test_an_eviction_loop(self, monkeypatch):
        monkeypatch.setattr(preemption_backoff, "_MOST_ROUNDS", 1000)
        pods = [gpu_pod(name, 8, name).owner(OwnerBuilder("ReplicaSet", name, "apps/v1")) for name in "ab"]
        history = SharedHistory(0)
        history.scene = Scene(
            gpu_nodes(1), map(QueueBuilder, "ab"), pods, policy=policy_with({"order": ["grabbing"]}, GRABBING)
        )
        with pytest.raises(AssertionError, match="never settles"):
            history.check_that_it_settles()
