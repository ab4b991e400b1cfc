"""Time limits, holds against starvation, and backfill."""

import pytest

from moorage.adapters.testing import OwnerBuilder, PodBuilder, QueueBuilder, simulate
from moorage.core.api import Started
from tests.support.scene import Scene
from tests.support.shorthand import JOB, budget, each, evicted, gang, gpu_nodes, gpu_pod, settings, started


def timed(name, seconds, gpus=8, queue=None):
    return gpu_pod(name, gpus, queue).time_limit(seconds).runs_for(seconds)


def starved(*objects):
    scene = Scene(*objects)
    scene.plan()
    scene.now = 600
    scene.plan()
    return scene


class TestTimeLimits:
    def test_a_pod_is_ended_for_good_whatever_shields_it(self):
        pod = gpu_pod("p").time_limit("1m30s").owner(JOB).non_preemptible().label("app", "x").arrives(10)
        result = simulate(gpu_nodes(1), pod, budget({"app": "x"}, minAvailable=1))
        assert [(each.time, each.reason, each.for_) for each in result.evictions] == [(100, "TimeLimitExceeded", None)]
        assert (result["p"].finished, result["p"].message) == (130, "pod default/p reached its time limit of 1m30s")

    def test_the_clock_starts_with_the_pod_and_not_with_its_wait(self):
        result = simulate(gpu_nodes(1), gpu_pod("a", 8).runs_for(500.1), timed("b", 100.2))
        assert (result["b"].finished, evicted(result)) == (600.3, [])

    def test_a_gang_ends_together(self):
        first, late = each(gang("g", 1, members=2), lambda pod: pod.time_limit(100))
        assert [each.time for each in simulate(gpu_nodes(1), first, late.arrives(50)).evictions] == [100, 100]

    def test_without_the_log_the_start_is_read_from_the_pod(self):
        scene = Scene(gpu_nodes(1), gpu_pod("p").time_limit(100))
        scene.now = 5000
        scene.change(scene.pod("p"), node="n0", started=4950.0)
        scene.plan()
        assert scene.planner.next_timer == 5050


class TestHolding:
    def test_it_holds_the_nodes_that_free_soonest_and_says_when(self):
        pods = [timed(f"p{at}", seconds).on(f"n{at}") for at, seconds in enumerate((9000, 3600, 7200, 1800))]
        scene = starved(gpu_nodes(4), pods, gang("g", 2, gpus=8))
        assert scene.state.holds["default/gang/g"].nodes == {"n1", "n3"}
        assert scene.cause("g-0").reason == "Unschedulable"
        assert scene.cause("g-0").message.endswith("is held for it, expected to start by 1970-01-01T01:00:00Z.")

    def test_it_holds_nothing_before_it_is_starved(self):
        pods = [timed("hog", 1000).on("n0"), gang("g", 2, gpus=8), gpu_pod("small").arrives(599).runs_for(2000)]
        assert simulate(gpu_nodes(2), pods)["small"].started == 599
        assert simulate(gpu_nodes(2), pods, config=settings("reservation", after="5m"))["small"].started is None

    @pytest.mark.parametrize(("limit", "start"), [(300, 700), (301, 1100), (None, 1100)])
    def test_another_may_use_the_room_only_if_its_limit_ends_first(self, limit, start):
        small = gpu_pod("small").arrives(700).runs_for(1)
        big = each(gang("g", 2, gpus=8), lambda pod: pod.arrives(1).runs_for(100))
        result = simulate(gpu_nodes(2), timed("hog", 1000), big, small.time_limit(limit) if limit else small)
        assert (result["small"].started, result["g-0"].started) == (start, 1000)

    def test_what_the_holder_will_not_need_stays_open_to_all(self):
        pods = [timed("hog", 1000, gpus=4), gpu_pod("big", 6).arrives(1), gpu_pod("small").arrives(700).replicas(3)]
        assert started(simulate(gpu_nodes(1), pods)) == {"hog": 0, "big": 1000, "small-0": 700, "small-1": 700}

    def test_the_window_shrinks_when_pods_end_before_their_limits(self):
        hogs = [gpu_pod("early", 8).time_limit(5000).runs_for(610), timed("punctual", 1000)]
        big = each(gang("g", 2, gpus=8), lambda pod: pod.arrives(1))
        result = simulate(gpu_nodes(2), hogs, big, timed("small", 2000, gpus=1).arrives(620))
        assert (result["g-0"].started, result["small"].started) == (1000, None)

    def test_it_moves_to_nodes_that_come_to_free_sooner(self):
        limits = [(2000, 2000), (3000, 3000), (9000, 700)]
        hogs = [
            gpu_pod(f"hog{at}", 8).time_limit(limit).runs_for(run).on(f"n{at}")
            for at, (limit, run) in enumerate(limits)
        ]
        result = simulate(gpu_nodes(3), hogs, gang("g", 2, gpus=8), timed("small", 9000).arrives(710))
        assert result["g-0"].started == 2000

    def test_with_no_time_limits_the_nodes_are_drained(self):
        stream = [gpu_pod(f"s{at}").arrives(at * 50).runs_for(400) for at in range(60)]
        result = simulate(gpu_nodes(1), stream, gpu_pod("big", 8).arrives(10).runs_for(1))
        assert (result["big"].started, result["big"].expected_start) == (1000, None)

    def test_a_gang_that_waits_for_quota_holds_quota_and_no_nodes(self):
        stream = [timed(f"s{at}", 400, gpus=1, queue="q").arrives(at * 100) for at in range(30)]
        big = each(gang("g", 4, queue="q"), lambda pod: pod.arrives(10).runs_for(1))
        result = simulate(gpu_nodes(1), QueueBuilder("q").limit(gpus=4), stream, big, gpu_pod("other", 4).arrives(700))
        assert (result["g-0"].started, result["other"].started) == (1000, 700)

    @pytest.mark.parametrize(
        "objects",
        [
            [gang("g", 3, gpus=8)],
            [gang("g", 2, gpus=8), gpu_pod("agent").owner(OwnerBuilder("DaemonSet", "d", "apps/v1")).on("n0")],
            [gang("g", 2, gpus=8), gpu_pod("server").owner(OwnerBuilder("ReplicaSet", "r", "apps/v1")).on("n0")],
            [gang("g", 2, gpus=8), gpu_pod("foreign").scheduler("other").on("n0")],
            [gang("g", 2, gpus=8, queue="q"), QueueBuilder("q").limit(gpus=15)],
            [gang("g", 3, gpus=4, members=2)],
        ],
        ids=[
            "too large",
            "beside a DaemonSet",
            "beside a service",
            "beside a foreign pod",
            "over its limit",
            "incomplete",
        ],
    )
    def test_what_could_never_start_holds_nothing(self, objects):
        scene = starved(gpu_nodes(2), timed("hog", 1000).on("n1"), objects)
        assert (len(scene.state.holds), scene.cause("g-0") is not None) == (0, True)

    def test_starved_workloads_take_turns_unless_their_nodes_differ(self):
        nodes = [node.label("side", side) for side in "lr" for node in gpu_nodes(2, prefix=side)]
        hogs = [timed(f"hog-{side}{at}", 1000, gpus=1).on(f"{side}{at}") for side in "lr" for at in range(2)]
        waiting = [gpu_pod(side, 8).node_selector("side", side).replicas(2) for side in "lr"]
        assert sorted(starved(nodes, hogs, waiting).state.holds) == ["default/l-0", "default/r-0"]

    def test_a_higher_priority_or_a_better_claim_takes_held_room(self):
        for taker in (gpu_pod("taker").priority(1), gpu_pod("taker", queue="owner")):
            scene = starved(
                gpu_nodes(2), QueueBuilder("owner").guarantee(gpus=1), timed("hog", 1000).on("n0"), gang("g", 2, gpus=8)
            )
            scene.add(taker)
            assert (scene.plan(), scene.evicting()) == ({"taker": "n1"}, [])

    def test_a_gang_larger_than_its_share_gets_its_turn_and_then_gives_way(self):
        stream = [timed(f"s{at}", 400, queue="small").owner(JOB).arrives(at * 100) for at in range(60)]
        big = [
            each(gang(name, 4, gpus=8, queue="big"), lambda pod, at=at: pod.arrives(at).runs_for(500).time_limit(500))
            for name, at in (("g", 250), ("h", 1000))
        ]
        result = simulate(gpu_nodes(4), map(QueueBuilder, ("big", "small")), stream, big)
        assert (result["g-0"].started, result["s9"].started, evicted(result)) == (1200, 1700, [])
        assert result["h-0"].started < 3000

    def test_a_hold_with_no_end_in_sight_pauses_and_then_lasts_twice_as_long(self):
        scene = starved(gpu_nodes(2), gpu_pod("notebook").on("n0"), gang("g", 2, gpus=8))
        hours = []
        for _ in range(4):
            scene.now = scene.planner.next_timer
            scene.plan()
            hours.append(((scene.now - 600) / 3600, len(scene.state.holds)))
        assert hours == [(12, 0), (24, 1), (48, 0), (72, 1)]

    def test_a_reservation_outlives_a_restart(self):
        scene = starved(gpu_nodes(2), timed("hog", 1000).on("n0"), gang("g", 2, gpus=8))
        scene.record(Started(scene.policy.record))
        scene.add(gpu_pod("small"), PodBuilder("cpu-only"))
        assert list(scene.plan()) == ["cpu-only"]
        assert "held for gang default/g, expected to start by 1970-01-01T00:16:40Z" in scene.cause("small").message
