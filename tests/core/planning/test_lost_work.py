"""Victims are priced by the work that they would lose, and an eviction without a guarantee must be worth that."""

import re
from pathlib import Path

import pytest

from moorage.adapters.testing import NodeBuilder, QueueBuilder, simulate
from moorage.core.planning.preemption.lost_work import Review
from tests.support import dialects
from tests.support.scene import Scene
from tests.support.shorthand import AT_ONCE, GPU, JOB, each, evicted, gang, gpu_nodes, gpu_pod, settings

HOUR = 3600
INTERVAL, LAST = "moorage.dev/checkpoint-interval", "moorage.dev/last-checkpoint"
OWNER = [QueueBuilder("owner").guarantee(gpus=8), QueueBuilder("a"), QueueBuilder("b")]
OLD = gpu_pod("old", 8)
URGENT = gpu_pod("urgent", 8).priority(9).arrives(10 * HOUR)


def reclaim(gpus=8, at=10 * HOUR):
    return gpu_pod("own", gpus, "owner").arrives(at)


def eviction_times(*objects, **options):
    return [eviction.time for eviction in simulate(*objects, **options).evictions]


class TestWorth:
    def test_a_short_pod_leaves_a_gang_its_last_hour(self):
        big = each(gang("big", 4, 8, "a"), lambda pod: pod.runs_for(72 * HOUR))
        result = simulate(gpu_nodes(4), OWNER[1:], big, gpu_pod("tiny", 1, "b").arrives(71 * HOUR))
        assert (evicted(result), result["tiny"].started) == ([], 72 * HOUR)

    def test_a_pod_in_its_first_five_minutes_goes_at_once(self):
        assert eviction_times(gpu_nodes(1), OLD, gpu_pod("urgent").priority(9).arrives(300)) == [300]

    def test_small_pods_do_not_keep_restarting_a_large_gang(self):
        big = each(gang("big", 4, 8), lambda pod: pod.owner(JOB).runs_for(HOUR))
        stream = [gpu_pod(f"tiny{at}").priority(9).arrives(280 * at).runs_for(10) for at in range(1, 12)]
        assert evicted(simulate(gpu_nodes(4), big, stream)) == []

    def test_its_own_young_pod_goes_where_another_queues_gang_is_too_dear(self):
        low, high = (
            gpu_pod("low", 8, "b").arrives(70 * HOUR),
            gpu_pod("high", 8, "b").priority(9).arrives(70 * HOUR + 9),
        )
        assert evicted(simulate(gpu_nodes(5), OWNER[1:], gang("big", 4, 8, "a"), low, high)) == ["low"]

    @pytest.mark.parametrize("age", [HOUR, 10 * HOUR, 1000 * HOUR])
    def test_a_long_wait_wins_in_the_end(self, age):
        (time,) = eviction_times(gpu_nodes(1), OLD, gpu_pod("urgent").priority(9).arrives(age))
        assert age + HOUR < time < age + 100 * HOUR

    def test_a_guarantee_does_not_wait(self):
        assert eviction_times(gpu_nodes(1), OWNER, OLD.queue("a"), reclaim(1)) == [10 * HOUR]

    def test_nor_does_a_parents_guarantee(self):
        team, own = QueueBuilder("team").spec(parent="owner"), gpu_pod("own", 1, "team").arrives(10 * HOUR)
        assert eviction_times(gpu_nodes(1), OWNER, team, OLD.queue("a"), own) == [10 * HOUR]

    def test_nor_a_queue_that_asks_not_to(self):
        assert eviction_times(gpu_nodes(1), AT_ONCE, OLD, URGENT) == [10 * HOUR]

    def test_nor_a_dialect(self):
        low, high = (dialects.kai_pod(name, gpus=8) for name in ("low", "high"))
        classes = [dialects.priority_class(name, value) for name, value in (("low", 10), ("high", 90))]
        pods = low.priority_class("low"), high.priority_class("high").arrives(10 * HOUR)
        assert eviction_times(gpu_nodes(1), dialects.kai_queue("q", 8), classes, pods) == [10 * HOUR]

    @pytest.mark.parametrize(("key", "value"), [(INTERVAL, "5m"), (LAST, "1970-01-01T09:58:00Z"), (LAST, "9h58m")])
    def test_work_that_is_saved_is_not_waited_for(self, key, value):
        assert eviction_times(gpu_nodes(1), OLD.annotation(key, value), URGENT) == [10 * HOUR]

    def test_moving_a_pod_must_be_worth_it_too(self):
        def moved_at(arrival):
            halves = [gpu_pod(f"half{at}", 4).owner(JOB).on(f"n{at}") for at in range(2)]
            config = settings("consolidation")
            return eviction_times(gpu_nodes(2), halves, gpu_pod("whole", 8).arrives(arrival), config=config)

        assert moved_at(60) == [60]
        assert moved_at(10 * HOUR)[0] > 11 * HOUR

    def test_a_busy_cluster_does_not_keep_the_wait_from_winning(self):
        cpus = NodeBuilder("cpus").allocatable(cpu=1)
        churn = [gpu_pod(f"c{at}", 0).requests(cpu=1).arrives(HOUR + 100 * at).runs_for(7) for at in range(400)]
        pods = OLD, gpu_pod("urgent", 8).priority(9).arrives(HOUR)
        assert eviction_times(gpu_nodes(1), cpus, pods, churn) == eviction_times(gpu_nodes(1), cpus, pods)

    def test_the_message_has_the_figures(self):
        scene = Scene(gpu_nodes(1), OLD)
        scene.plan()
        scene.now = 10 * HOUR
        scene.add(URGENT)
        scene.plan()
        said = scene.cause("urgent").message
        assert f"would destroy work equal to 80 {GPU} hours, and its wait justifies 0.93. If nothing changes" in said
        assert said.endswith("it evicts them at 1970-01-01T18:32:00Z.")

    def test_the_manuals_table_is_right(self):
        manual = (Path(__file__).parents[3] / "docs" / "preemption.md").read_text()
        table = manual[manual.index("| After waiting") :].partition("\n\n")[0]
        stated = [float(each.replace(",", "")) for each in re.findall(r"\| ([0-9.,]+)(?: GPU-hours)? \|\n", table)]
        waits = (0, 16 * 60, 64 * 60, 256 * 60, 1024 * 60)
        assert stated == pytest.approx([8 * Review.at(0, wait).seconds_justified / HOUR for wait in waits], rel=0.05)


class TestChoice:
    def test_the_least_work_goes_whatever_the_other_queues_priorities(self):
        small = each(gpu_pod("small", 1, "b").replicas(8), lambda pod: pod.priority(100))
        result = simulate(gpu_nodes(5), OWNER, gang("gang", 4, 8, "a"), small, reclaim(1))
        assert [name[:5] for name in evicted(result)] == ["small"]

    def test_two_small_pods_go_before_a_large_one(self):
        queues = QueueBuilder("owner").guarantee(gpus=3), QueueBuilder("a").guarantee(gpus=5)
        pods = gpu_pod("big", 5, "a"), gpu_pod("small", 1, "a").replicas(2)
        assert evicted(simulate(gpu_nodes(1), queues, pods, reclaim(3))) == ["small-0", "small-1"]

    @pytest.mark.parametrize(("key", "value"), [(INTERVAL, "30m"), (LAST, "9h")])
    def test_an_older_pod_that_saves_goes_before_a_younger_that_does_not(self, key, value):
        pods = gpu_pod("saves", 8, "a").annotation(key, value), gpu_pod("young", 8, "a").arrives(5 * HOUR)
        assert evicted(simulate(gpu_nodes(2), OWNER, pods, reclaim())) == ["saves"]

    def test_it_is_found_among_many_nodes(self):
        pods = gpu_pod("saves", 8, "a").annotation(INTERVAL, "1m"), gpu_pod("young", 8, "a").arrives(60).replicas(79)
        assert evicted(simulate(gpu_nodes(80), OWNER, pods, reclaim())) == ["saves"]

    @pytest.mark.parametrize(("key", "value"), [(INTERVAL, "999d"), (LAST, "1900-01-01T00:00:00Z"), (LAST, "0")])
    def test_no_annotation_makes_a_pod_dearer(self, key, value):
        pods = gpu_pod("honest", 8, "a"), gpu_pod("liar", 8, "a").annotation(key, value).arrives(9 * HOUR)
        assert evicted(simulate(gpu_nodes(2), OWNER, pods, reclaim())) == ["liar"]

    @pytest.mark.parametrize(("grace", "age"), [(1800, 600), (86_400, 100 * HOUR)])
    def test_a_pod_that_is_slow_to_leave_goes_last(self, grace, age):
        pods = gpu_pod("quick", 8, "a"), gpu_pod("slow", 8, "a").grace(grace).arrives(age - 10)
        patient = QueueBuilder("a").spec(maxGracePeriod="1d")
        assert evicted(simulate(gpu_nodes(2), OWNER[0], patient, pods, reclaim(at=age))) == ["quick"]

    def test_a_long_grace_period_does_not_put_a_gang_in_its_place(self):
        slow = gpu_pod("slow", 8, "a").grace(HOUR).arrives(69 * HOUR)
        result = simulate(gpu_nodes(5), OWNER, gang("big", 4, 8, "a"), slow, reclaim(at=69 * HOUR + 10))
        assert evicted(result) == ["slow"]

    @pytest.mark.parametrize(("key", "value"), [(INTERVAL, "often"), (LAST, "yesterday"), (LAST, "2026-03-01T14:20")])
    def test_a_malformed_annotation_is_named(self, key, value):
        result = simulate(gpu_nodes(1), OLD.annotation(key, value))["old"]
        assert (result.reason, f"has a bad {key}" in result.message) == ("InvalidWorkload", True)


class TestAGuaranteeComesBack:
    TREE = (
        QueueBuilder("team").guarantee(gpus=8),
        QueueBuilder("owner").guarantee(gpus=8).spec(parent="team"),
        QueueBuilder("sibling").spec(parent="team"),
        QueueBuilder("outsider"),
    )

    def test_from_a_sibling_and_an_outsider_together(self):
        result = simulate(
            gpu_nodes(1), self.TREE, [gpu_pod(name, 4, name) for name in ("sibling", "outsider")], reclaim()
        )
        assert (evicted(result), result["own"].started) == (["outsider", "sibling"], 10 * HOUR + 30)

    def test_from_the_sibling_alone_if_that_is_enough(self):
        pods = gpu_pod("sibling", 8, "sibling"), gpu_pod("outsider", 8, "outsider").arrives(9 * HOUR)
        assert evicted(simulate(gpu_nodes(2), self.TREE, pods, reclaim())) == ["sibling"]

    def test_through_a_borrowers_reservation(self):
        borrowed = each(gpu_pod("borrow", 8, "sibling").replicas(4), lambda pod: pod.time_limit("10h"))
        starved = each(gang("big", 4, 8, "outsider"), lambda pod: pod.arrives(1))
        assert simulate(gpu_nodes(4), self.TREE, borrowed, starved, reclaim(at=1000))["own"].started == 1030
