from itertools import islice
from types import SimpleNamespace

import pytest

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder, simulate
from moorage.core.api import Binding, EvictFailed, Grouper, Membership, PodSet, Started, hookimpl
from tests.support.scene import Scene
from tests.support.shorthand import (
    GRABBING,
    JOB,
    budget,
    each,
    evicted,
    gang,
    gpu_nodes,
    gpu_pod,
    running,
    settings,
    started,
)


def high(gpus=1, queue=None):
    return gpu_pod("high", gpus, queue).priority(10).arrives(100)


def on(node, pods):
    return each(pods, lambda pod: pod.on(node))


class TestChoice:
    def test_the_lowest_priority_goes(self):
        pods = [gpu_pod(f"p{priority}", 4).priority(priority) for priority in (3, 1, 2, 4)]
        result = simulate(gpu_nodes(2), pods, high(4))
        assert (evicted(result), result["p1"].finished, result["high"].started) == (["p1"], 130, 130)
        assert (result["p1"].reason, result["high"].devices) == ("Preempted", result["p1"].devices)

    def test_of_equals_the_fewest_go(self):
        pods = [on("n0", gpu_pod("small").replicas(8)), on("n1", [gpu_pod("large", 4), *gpu_pod("bit").replicas(4)])]
        assert evicted(simulate(gpu_nodes(2), pods, high(4))) == ["large"]

    def test_of_those_the_youngest_goes(self):
        pods = [gpu_pod(name, 8).arrives(time) for name, time in (("old", 0), ("young", 50), ("middling", 20))]
        assert evicted(simulate(gpu_nodes(3), pods, high(8))) == ["young"]

    def test_a_cheap_pod_is_spared_if_a_dearer_one_must_go_anyway(self):
        pods = [
            gpu_pod(name, gpus, "q").priority(rank) for rank, (name, gpus) in enumerate([("a", 2), ("b", 5), ("c", 3)])
        ]
        assert evicted(simulate(gpu_nodes(1, gpus=10), QueueBuilder("q"), pods, high(5, "q"))) == ["b"]
        assert evicted(simulate(gpu_nodes(4), QueueBuilder("q").limit(gpus=10), pods, high(5, "q"))) == ["b"]

    def test_nobody_goes_for_a_plan_that_would_not_place(self):
        pods = [gpu_pod("low", 4), gpu_pod("peer", 4).priority(10)]
        assert not simulate(gpu_nodes(1), pods, high(8)).evictions

    def test_a_gang_victim_that_frees_two_nodes_spares_the_others(self):
        pods = [gpu_pod("single", 8).on("n0"), each(gang("pair", 2, gpus=8), lambda pod: pod.priority(1))]
        asker = each(gang("high", 2, gpus=8), lambda pod: pod.priority(10).arrives(1))
        assert evicted(simulate(gpu_nodes(3), pods, asker)) == ["pair-0", "pair-1"]

    def test_two_preemptors_share_one_victims_room(self):
        result = simulate(gpu_nodes(2), gpu_pod("low", 8).replicas(2), high(4).replicas(2))
        assert (len(result.evictions), started(result, "high")) == (1, {"high-0": 130, "high-1": 130})

    @pytest.mark.parametrize("clash", [lambda pod: pod.host_port(80), lambda pod: pod.anti_affinity({"app": "x"})])
    def test_only_the_pod_in_the_way_goes(self, clash):
        pods = [gpu_pod("bystander").replicas(3), clash(gpu_pod("rival").label("app", "x"))]
        assert evicted(simulate(gpu_nodes(1), pods, clash(high()))) == ["rival"]

    def test_priority_gives_no_right_in_another_queue(self):
        queues = [QueueBuilder("a").guarantee(gpus=8), QueueBuilder("b")]
        assert not simulate(gpu_nodes(1), queues, gpu_pod("low", 8, "a"), high(1, "b")).evictions

    def test_borrowed_room_goes_before_the_queues_own_work(self):
        pods = [gpu_pod("own", 2, "a"), gpu_pod("b", 2, "b").priority(99).replicas(3)]
        result = simulate(gpu_nodes(1), QueueBuilder("a"), QueueBuilder("b"), pods, high(2, "a"))
        assert evicted(result) == ["b-0"]

    def test_it_replaces_its_own_work_and_reclaims_in_one_plan(self):
        pods = [gpu_pod("own", 2, "a"), gpu_pod("b", 2, "b").owner(JOB).replicas(3)]
        queues = [QueueBuilder(name).guarantee(gpus=4) for name in "ab"]
        assert evicted(simulate(gpu_nodes(1), queues, pods, high(4, "a"))) == ["b-0", "own"]

    @pytest.mark.parametrize(
        ("policy", "victims"), [("WithinQueue", ["own"]), ("AcrossQueues", ["b-0"]), ("Never", [])]
    )
    def test_a_queue_names_whom_it_may_evict(self, policy, victims):
        pods = [gpu_pod("own", 2, "a"), gpu_pod("b", 2, "b").replicas(3)]
        queues = [QueueBuilder("a").spec(preemption=policy), QueueBuilder("b")]
        assert evicted(simulate(gpu_nodes(1), queues, pods, high(2, "a"))) == victims


class TestGangs:
    def test_a_gang_goes_whole(self):
        assert evicted(simulate(gpu_nodes(1, gpus=3), gang("g", 3), high())) == ["g-0", "g-1", "g-2"]

    def test_extras_go_first_and_one_by_one(self):
        result = simulate(gpu_nodes(1), gang("g", 4, members=6), gpu_pod("single", 2), high(2))
        assert (running(result, "g"), running(result, "single")) == (4, 1)

    def test_even_before_a_whole_workload_of_lower_priority(self):
        elastic = each(gang("g", 4, members=6), lambda pod: pod.priority(1))
        assert running(simulate(gpu_nodes(1), elastic, gpu_pod("single", 2), high(2)), "single") == 1

    def test_a_victim_that_exits_cleanly_does_not_let_a_replacement_start_alone(self):
        scene = Scene(gpu_nodes(1, gpus=3), on("n0", gang("g", 2)), high(2))
        scene.plan()
        scene.change(scene.pod("g-0"), terminating=True, finished=True, succeeded=True)
        scene.delete(scene.pod("g-1"))
        scene.add(gang("g", 2)[1])
        assert (scene.plan(), scene.cause("g-1").reason) == ({"high": "n0"}, "WaitingForGang")

    def test_release_spares_system_pods_and_no_others(self):
        half = gang("g", 2)[0].on("n0")
        assert evicted(simulate(gpu_nodes(1), half.non_preemptible())) == ["g-0"]
        assert evicted(simulate(gpu_nodes(1), half.priority_class("system-node-critical"))) == []

    def test_it_goes_whole_once_its_extras_are_too_few(self):
        assert len(simulate(gpu_nodes(1, gpus=6), gang("g", 4, members=6), high(3)).evictions) == 6

    def test_each_role_keeps_its_own_minimum(self):
        roles = (PodSet("ps", 1), PodSet("worker", 2))
        grouper = Grouper(
            lambda pod: (
                Membership(kind="job", name="j", minimum=3, pod_sets=roles, pod_set=pod.labels["role"])
                if "role" in pod.labels
                else None
            )
        )
        plugins = {"roles": SimpleNamespace(moorage_groupers=hookimpl(lambda: [grouper]))}
        pods = [gpu_pod("ps", 2).label("role", "ps"), gpu_pod("worker").label("role", "worker").replicas(4)]
        result = simulate(gpu_nodes(1, gpus=6), pods, high(2), plugins=plugins)
        assert (running(result, "ps"), running(result, "worker")) == (1, 2)

    def test_minimums_start_before_extras(self):
        result = simulate(gpu_nodes(1, gpus=4), gang("a", 2, members=4), gang("b", 2))
        assert (running(result, "a"), running(result, "b")) == (2, 2)

    def test_a_gang_that_stays_below_its_minimum_is_released(self):
        first, second, third = gang("g", 3, gpus=4)
        result = simulate(gpu_nodes(1), first.on("n0"), second.on("n0"), third, gpu_pod("next", 8))
        assert [(each.time, each.name, each.reason, each.for_) for each in result.evictions] == [
            (60, "g-0", "GangReleased", None),
            (60, "g-1", "GangReleased", None),
        ]
        assert result["next"].started == 90

    @pytest.mark.parametrize(("after", "victims"), [("2m", []), (None, []), (10, ["g-0"])])
    def test_one_that_is_completed_in_time_is_not(self, after, victims):
        first, second = gang("g", 2)
        result = simulate(
            gpu_nodes(1), first.on("n0"), second.arrives(100), config=settings("elastic", releaseAfter=after)
        )
        assert evicted(result) == victims

    def test_nor_is_one_whose_succeeded_members_were_cleaned_up(self):
        scene = Scene(gpu_nodes(1), on("n0", gang("g", 2)))
        scene.finish("g-0")
        scene.delete(scene.pod("g-0"))
        scene.record(Started(scene.policy.record))
        scene.now += 1000
        scene.plan()
        assert scene.evicting() == []


LOW = gpu_pod("low", 8).on("n0")
SAFE = {
    "non-preemptible": LOW.non_preemptible(),
    "a DaemonSet's": LOW.owner(OwnerBuilder("DaemonSet", "d", "apps/v1")),
    "static": LOW.owner(OwnerBuilder("Node", "n0")),
    "in kube-system": LOW.merge({"metadata": {"namespace": "kube-system"}}),
    "system-critical": LOW.priority_class("system-cluster-critical"),
    "another scheduler's": LOW.scheduler("default-scheduler"),
    "in a gang with a safe member": [LOW.gang("g", 2), PodBuilder("fellow").gang("g", 2).non_preemptible().on("n0")],
    "under a spent budget": [LOW.label("app", "x"), budget({"app": "x"}, minAvailable=1)],
    "under two budgets": [
        LOW.label("app", "x").label("tier", "y"),
        [budget(labels, maxUnavailable=1) for labels in ({"app": "x"}, {"tier": "y"})],
    ],
}


class TestShields:
    @pytest.mark.parametrize("low", SAFE.values(), ids=SAFE)
    def test_it_is_never_a_victim(self, low):
        asker = high().priority(2_000_001_000)
        assert evicted(simulate(gpu_nodes(1), LOW, asker)) == ["low"]
        assert not simulate(gpu_nodes(1), low, asker).evictions

    def test_a_pod_that_never_preempts_does_not(self):
        polite = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "polite"}}
        polite |= {"value": 10, "preemptionPolicy": "Never"}
        assert not simulate(gpu_nodes(1), polite, LOW, gpu_pod("high").priority_class("polite")).evictions

    def test_a_victim_has_its_queues_minimum_runtime(self):
        queues = [QueueBuilder("org").spec(minRuntime="5m"), QueueBuilder("q").spec(parent="org")]
        (eviction,) = simulate(gpu_nodes(1), queues, gpu_pod("low", 8, "q").arrives(20), high(1, "q")).evictions
        assert eviction.time == 320

    @pytest.mark.parametrize(("spec", "victims"), [({"maxUnavailable": 2}, 0), ({"minAvailable": "60%"}, 3)])
    def test_a_budget_is_checked_over_all_victims(self, spec, victims):
        guarded = gpu_pod("low").label("app", "x").replicas(8)
        assert len(simulate(gpu_nodes(1), guarded, budget({"app": "x"}, **spec), high(3)).evictions) == victims

    def test_a_budget_is_not_spent_twice_before_its_status_catches_up(self):
        allowing_one = budget({"app": "x"}) | {"status": {"disruptionsAllowed": 1}}
        scene = Scene(
            gpu_nodes(1), on("n0", gpu_pod("low").label("app", "x").replicas(8)), allowing_one, high().replicas(2)
        )
        scene.plan()
        assert len(scene.evicting()) == 1


class TestWhileVictimsLeave:
    def preempting(self):
        scene = Scene(
            gpu_nodes(2), on("n0", gpu_pod("low", 4).replicas(2)), gpu_pod("mid", 8).priority(1).on("n1"), high(8)
        )
        scene.plan()
        assert scene.evicting() == ["low-0", "low-1"]
        return scene

    def test_the_room_of_the_first_to_go_is_held_and_nobody_else_is_evicted(self):
        scene = self.preempting()
        scene.delete(scene.pod("low-0"))
        scene.add(gpu_pod("thief", 4))
        scene.now += 200
        assert (scene.plan(), scene.evicting()) == ({}, ["low-1"])
        assert scene.cause("thief").message == "the room that it would fit is held for pod default/high"
        scene.delete(scene.pod("low-1"))
        assert scene.plan() == {"high": "n0"}

    def test_what_the_preemptor_does_not_need_is_not_held(self):
        scene = self.preempting()
        scene.add(PodBuilder("cpu-only").requests(cpu=64).replicas(2))
        assert len(scene.plan()) == 2

    def test_a_refused_eviction_means_a_new_plan(self):
        scene = self.preempting()
        victims = tuple(Binding(pod.key, pod.uid, "n0") for pod in map(scene.pod, ("low-0", "low-1")))
        scene.record(EvictFailed(victims, ("default/low-1",), "no"))
        scene.plan()
        assert scene.evicting() == ["mid"]

    def test_a_foreign_pod_in_the_held_room_means_a_new_plan(self):
        scene = self.preempting()
        scene.delete(scene.pod("low-0"))
        scene.add(gpu_pod("foreign").scheduler("other").on("n0"))
        scene.plan()
        assert (scene.evicting(), scene.state.holds["default/high"].nodes) == (["low-1", "mid"], {"n1"})

    def test_a_victim_that_is_stuck_means_a_new_plan(self):
        scene = self.preempting()
        scene.change(scene.pod("low-0"), terminating=True, leaves=30.0)
        scene.plan()
        scene.now = scene.planner.next_timer
        scene.plan()
        assert (scene.now, "mid" in scene.evicting()) == (330, True)

    def test_a_pod_with_a_grace_period_of_a_day_is_not_waited_for_if_another_can_go(self):
        scene = Scene(gpu_nodes(2), gpu_pod("slow", 8).on("n0"), gpu_pod("low", 8).on("n1"), high(8))
        scene.change(scene.pod("slow"), terminating=True, leaves=86400.0)
        scene.plan()
        assert scene.evicting() == ["low"]

    def test_a_holder_may_change_its_workload(self):
        scene = self.preempting()
        scene.add(gpu_pod("parked", 8))
        scene.plan()
        scene.add(high(8).gang("renamed", 1))
        scene.plan()
        assert [hold.workload for hold in scene.state.holds.values()] == ["default/gang/renamed"]

    def test_the_hold_goes_with_its_pod(self):
        scene = self.preempting()
        scene.delete(scene.pod("high"))
        scene.plan()
        assert len(scene.state.holds) == 0

    def test_without_the_log_a_nominated_pod_gets_its_hold_back(self):
        leaving = gpu_pod("low", 4, "b").on("n0").merge({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
        nominated = gpu_pod("z", 8, "z").merge({"status": {"nominatedNodeName": "n0"}})
        scene = Scene(
            gpu_nodes(1),
            QueueBuilder("b"),
            QueueBuilder("z").guarantee(gpus=8),
            leaving,
            nominated,
            gpu_pod("b", 4, "b"),
        )
        assert (scene.plan(), scene.cause("z").reason) == ({}, "Preempting")


class TestConsolidation:
    ON = settings("consolidation")

    def scattered(self, change=lambda pod: pod.owner(JOB), gpus=2):
        pods = [change(gpu_pod(f"p{at}", gpus).on(f"n{at}")) for at in range(2)]
        return [gpu_nodes(2), pods, gpu_pod("whole", 8).arrives(1)]

    def test_it_is_off_by_default(self):
        assert not simulate(self.scattered()).evictions

    def test_a_pod_is_moved_to_open_a_node(self):
        result = simulate(self.scattered(), config=self.ON)
        assert [(each.name, each.reason, each.for_) for each in result.evictions] == [
            ("p0", "Consolidated", "default/whole")
        ]
        assert result.nodes == {"p0": "n1", "p1": "n1", "whole": "n0"}

    @pytest.mark.parametrize(
        "change",
        [
            lambda pod: pod,
            lambda pod: pod.owner(JOB).non_preemptible(),
            lambda pod: pod.owner(JOB).priority(1),
            lambda pod: pod.owner(JOB).host_port(80),
        ],
        ids=["no owner", "non-preemptible", "higher priority", "fits nowhere else"],
    )
    def test_such_a_pod_is_not(self, change):
        assert not simulate(self.scattered(change), config=self.ON).evictions

    def test_the_moved_pods_must_fit_together(self):
        pods = [gpu_pod(f"p{at}", 3).owner(JOB).on(node) for at, node in enumerate(("n0", "n0"))]
        fixed = [gpu_pod(f"f{at}", gpus).on(f"n{at}") for at, gpus in ((1, 4), (2, 6))]
        assert not simulate(gpu_nodes(3), pods, fixed, gpu_pod("whole", 8), config=self.ON).evictions

    def test_nor_is_a_pod_moved_to_room_that_a_waiting_one_would_take(self):
        pods = [gpu_pod("a", 4).owner(JOB).on("n0"), gpu_pod("fixed", 4).on("n1")]
        small = gpu_pod("small", 4).node_selector("kubernetes.io/hostname", "n1")
        result = simulate(gpu_nodes(2), pods, gpu_pod("big", 8), small, config=self.ON)
        assert (evicted(result), result["small"].node) == ([], "n1")

    def test_it_moves_no_more_than_it_may(self):
        pods = [gpu_pod(f"p{at}").owner(JOB).on(f"n{at % 2}") for at in range(4)]
        for most, moved in ((1, 0), (2, 2)):
            result = simulate(gpu_nodes(2), pods, gpu_pod("whole", 8), config=settings("consolidation", maxMoves=most))
            assert len(result.evictions) == moved


def test_a_victim_with_an_owner_returns_and_starts_over():
    low = gpu_pod("low", 8).owner(JOB).runs_for(500).grace(5)
    result = simulate(NodeBuilder("n").allocatable(gpus=8), low, high().runs_for(50))
    assert (result["high"].started, result["low"].started, result["low"].finished) == (105, 155, 655)


class TestLoops:
    def test_a_victim_is_not_taken_if_it_could_come_back_and_evict_the_asker(self):
        """Once the gang has gone too, the small pod is within its guarantee."""
        pods = [
            gpu_pod("small", 1, "a").owner(JOB),
            each(gang("g", 3, queue="a"), lambda pod: pod.owner(JOB).priority(1)),
        ]
        queues = [QueueBuilder("a").guarantee(gpus=1), QueueBuilder("b").spec(priority=1)]
        result = simulate(gpu_nodes(1, gpus=4), queues, pods, gpu_pod("b", 3, "b").owner(JOB).arrives(1))
        assert evicted(result) == ["g-0", "g-1", "g-2"]

    def test_holds_do_not_change_hands_for_ever(self):
        """By priority `prep` outranks `train`, and by claim `train` outranks `other`, and `other` outranks `prep`."""
        node, queues = (
            NodeBuilder("n").allocatable(cpu=4, gpus=4),
            [QueueBuilder("a").spec(weight=99), QueueBuilder("b").guarantee(gpus=2)],
        )
        pods = [
            gpu_pod("train", 1, "b").requests(cpu=3),
            PodBuilder("prep").queue("b").priority(1).requests(cpu=3),
            PodBuilder("other").queue("a").requests(cpu=3),
        ]
        scene = Scene(node, queues, PodBuilder("going").requests(cpu=4).on("n"), pods)
        scene.change(scene.pod("going"), terminating=True)
        assert len(list(islice(scene.planner.plan(scene.state, 0), 50))) < 20

    def test_whatever_the_claims_say_trading_places_ends_until_something_else_happens(self):
        pods = [gpu_pod(name, 8, name).owner(JOB).arrives(time) for time, name in enumerate("ab")]
        objects, policy = (
            [gpu_nodes(1), [*map(QueueBuilder, "ab")], pods],
            {"config": {"order": ["grabbing"]}, "plugins": GRABBING},
        )
        result = simulate(objects, **policy)
        assert len(result.evictions) <= 5
        assert "traded places with other work too often" in "".join(result[name].message or "" for name in "ab")
        later = simulate(objects, PodBuilder("news").arrives(200), **policy).evictions
        assert min(eviction.time for eviction in later if eviction.time > 200) >= 600


def _owner(name):
    return OwnerBuilder("ReplicaSet", name, "apps/v1").uid(name)


def test_work_that_newcomers_keep_preempting_still_gets_its_guarantee_back():
    queues = [QueueBuilder("a").guarantee(gpus=8), QueueBuilder("b")]
    borrowers = gpu_pod("b", 1, "b").owner(_owner("b")).grace(1).replicas(8)
    train = gpu_pod("train", 8, "a").owner(_owner("train")).arrives(10).grace(1)
    urgent = [gpu_pod(f"u{at}", 1, "a").priority(10).arrives(100 + 300 * at).runs_for(20) for at in range(4)]
    assert simulate(gpu_nodes(1), queues, borrowers, train, urgent)["train"].started == 1022


def test_a_victim_gets_no_credit_for_lower_priorities_that_it_could_never_evict():
    firm = gpu_pod("firm", 8, "a").non_preemptible().on("n0")
    borrower = gpu_pod("borrower", 8, "a").priority(5).owner(JOB).on("n1")
    queues = [QueueBuilder("a").guarantee(gpus=8), QueueBuilder("b")]
    assert evicted(simulate(gpu_nodes(2), queues, firm, borrower, gpu_pod("ask", 4, "b").arrives(10))) == ["borrower"]
