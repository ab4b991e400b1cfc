import random
from fractions import Fraction

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder, simulate
from moorage.plugins.fair_share import Part, divide
from tests.support.shorthand import GPU, JOB, each, evicted, gang, gpu_nodes, gpu_pod, running, settings

A, B, C = (QueueBuilder(name) for name in "abc")


def backlog(queue, count, **times):
    pod = gpu_pod(queue, queue=queue).owner(JOB).arrives(times.get("at", 0))
    return (pod.runs_for(times["lasting"]) if "lasting" in times else pod).replicas(count)


DIVISIONS = {
    "guarantees, then weights": (20, [Part(20, 4, 0, 1), Part(20, 4, 0, 2), Part(2, 6, 0, 1)], [7, 11, 2]),
    "a want caps a share": (20, [Part(3, 0, 0, 1), Part(20, 0, 0, 1), Part(20, 0, 0, 2)], [3, 6, 11]),
    "priority takes the rest": (16, [Part(12, 2, 200, 1), Part(12, 2, 100, 1)], [12, 4]),
    "past use": (12, [Part(12, 0, 0, 1, head_start=9), Part(12, 0, 0, 1, head_start=3)], [3, 9]),
    "weight 0 gets what is left": (8, [Part(8, 1, 5, 0), Part(5, 0, 0, 1)], [3, 5]),
    "guarantees beyond the total stand": (4, [Part(8, 4, 0, 1), Part(8, 4, 0, 1)], [4, 4]),
}


@pytest.mark.parametrize(("total", "parts", "amounts"), DIVISIONS.values(), ids=DIVISIONS)
def test_division(total, parts, amounts):
    assert [share.amount for share in divide(total, parts)] == amounts


def test_division_agrees_with_bisecting_the_level():
    rng = random.Random(1)
    for _ in range(300):
        parts = [
            Part(rng.randint(1, 30), 0, 0, rng.randint(1, 4), rng.choice([0, 0, 7])) for _ in range(rng.randint(1, 5))
        ]
        total = rng.randrange(sum(part.want for part in parts))

        def amounts(level, parts=parts):
            return [min(max(level * part.weight - part.head_start, 0), part.want) for part in parts]

        low, high = Fraction(0), Fraction(64)
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if sum(amounts(middle)) <= total else (low, middle)
        shares = divide(total, parts)
        assert sum(share.amount for share in shares) == total
        for share, exact in zip(shares, (round(amount, 6) for amount in amounts(low)), strict=True):
            assert exact // 1 <= share.least <= share.amount <= share.most <= -(-exact // 1)


def test_backlogs_fill_the_cluster_to_their_shares_with_no_eviction():
    queues = [A.guarantee(gpus=4), B.guarantee(gpus=4).spec(weight=2), C.guarantee(gpus=6)]
    result = simulate(gpu_nodes(5, gpus=4), queues, backlog("a", 20), backlog("b", 20), backlog("c", 2))
    assert [running(result, name) for name in "abc"] == [7, 11, 2]
    assert ([result.queues[name].fair_share[GPU] for name in "abc"], evicted(result)) == (["7", "11", "2"], [])


def test_a_latecomer_reclaims_the_same_share():
    queues = [A.guarantee(gpus=4), B.guarantee(gpus=4).spec(weight=2), C.guarantee(gpus=6)]
    result = simulate(gpu_nodes(5, gpus=4), queues, backlog("a", 20), backlog("b", 20, at=1), backlog("c", 2))
    assert ([running(result, name) for name in "abc"], len(result.evictions)) == ([7, 11, 2], 11)


def test_siblings_divide_their_parents_share():
    queues = [QueueBuilder("org"), A.spec(parent="org", weight=3), B.spec(parent="org"), C]
    result = simulate(gpu_nodes(2), queues, backlog("c", 16), backlog("a", 16, at=1), backlog("b", 16, at=100))
    assert [running(result, name) for name in "abc"] == [6, 2, 8]


def test_a_childs_guarantee_holds_under_a_parent_that_has_none():
    queues = [QueueBuilder("org"), A.spec(parent="org").guarantee(gpus=7), B.spec(weight=100)]
    assert running(simulate(gpu_nodes(1), queues, backlog("b", 8), backlog("a", 8, at=1)), "a") == 7


def test_order_goes_by_each_queues_dominant_resource():
    node = NodeBuilder("n").allocatable(cpu=9, memory="18Gi")
    a, b = (
        PodBuilder("a").queue("a").requests(cpu=1, memory="4Gi"),
        PodBuilder("b").queue("b").requests(cpu=3, memory="1Gi"),
    )
    result = simulate(node, A.spec(preemption="Never"), B.spec(preemption="Never"), a.replicas(9), b.replicas(9))
    assert (running(result, "a"), running(result, "b")) == (3, 2)


@pytest.mark.parametrize(("gpus", "victims"), [(3, 3), (5, 0)])
def test_a_queue_reclaims_only_within_its_share(gpus, victims):
    queues = [A.guarantee(gpus=4), B.guarantee(gpus=4)]
    result = simulate(gpu_nodes(1), queues, backlog("a", 8), gpu_pod("b", gpus, "b").arrives(1))
    assert len(result.evictions) == victims


def test_the_odd_unit_is_not_worth_an_eviction():
    assert not simulate(gpu_nodes(1, gpus=1), A, B, backlog("b", 1), backlog("a", 1, at=1)).evictions


def test_nothing_starts_only_to_be_reclaimed():
    result = simulate(gpu_nodes(1), A, B, gpu_pod("a", 8, "a"), gpu_pod("b", 1, "b"))
    assert (result["a"].node, result["b"].started, evicted(result)) == (None, 0, [])


def test_work_that_could_never_run_does_not_shrink_the_shares_of_others():
    late = each(gang("b", 4, queue="b"), lambda pod: pod.arrives(5))
    result = simulate(gpu_nodes(1), A, B, C, backlog("a", 8), gpu_pod("c", 100, "c"), late)
    assert (running(result, "a"), running(result, "b")) == (4, 4)


def test_a_guarantee_is_reclaimed_from_fragments_when_nothing_is_scarce():
    scattered = [gpu_pod(f"a{at}", queue="a").on(f"n{at}") for at in range(2)]
    result = simulate(gpu_nodes(2), A, B.guarantee(gpus=8), scattered, gpu_pod("b", 8, "b"))
    assert (len(result.evictions), result["b"].started) == (1, 30)


def test_a_guarantee_of_cpu_does_not_shelter_gpus():
    hog = gpu_pod("a", queue="a").requests(cpu=1).owner(JOB).replicas(8)
    result = simulate(gpu_nodes(1), A.guarantee(cpu=64), B.guarantee(gpus=8), hog, backlog("b", 8, at=1))
    assert (running(result, "b"), len(result.evictions)) == (8, 8)


@pytest.mark.parametrize("guarantee", [{"cpu": 32}, {"gpus": 4}])
def test_a_guarantee_of_gpus_does_not_shelter_cpus_from_another_guarantee(guarantee):
    hog = gpu_pod("a", queue="a").requests(cpu=16).owner(JOB).replicas(4)
    late = gpu_pod("b", int("gpus" in guarantee), "b").requests(cpu=1).arrives(1)
    assert running(simulate(gpu_nodes(1), A.guarantee(gpus=4), B.guarantee(guarantee), hog, late), "b") == 1
    assert running(simulate(gpu_nodes(1), A.guarantee(gpus=4), B, hog, late), "b") == 0


def test_a_bind_that_is_overtaken_in_the_same_instant_costs_no_eviction():
    pods = [gpu_pod("low", 2, "c"), gpu_pod("high", 4, "c").priority(5), gpu_pod("a", 4, "a")]
    result = simulate(gpu_nodes(1, gpus=4), A, C, pods)
    assert (result["high"].started, result["low"].started, evicted(result)) == (0, None, [])


def test_a_tie_goes_to_the_queue_that_has_waited_longest():
    pods = [gpu_pod("hog", 8).runs_for(10), gpu_pod("b", 8, "b").arrives(1), gpu_pod("a", 8, "a").arrives(2)]
    assert simulate(gpu_nodes(1), A, B, pods)["b"].started == 10


def test_other_schedulers_pods_come_off_what_is_shared():
    foreign = gpu_pod("other", 4).scheduler("other").on("n0")
    result = simulate(gpu_nodes(1), A, B, foreign, backlog("a", 8), backlog("b", 8, at=1))
    assert (running(result, "a"), running(result, "b"), result.queues["a"].fair_share[GPU]) == (2, 2, "2")


class TestPastUsage:
    def firsts(self, config, pause):
        """Queue a has the cluster to itself for ten hours. After the pause, both want all of it."""
        later = 36_000 + pause
        rush = [each(backlog(name, 8, at=later), lambda pod: pod.runs_for(10)) for name in "ab"]
        result = simulate(gpu_nodes(1), A, B, gpu_pod("past", 8, "a").runs_for(36_000), rush, config=config)
        assert not result.evictions
        return [sum(result[f"{name}-{at}"].started == later for at in range(8)) for name in "ab"]

    def test_it_is_forgotten_by_default(self):
        assert self.firsts(None, pause=0) == [4, 4]

    @pytest.mark.parametrize(("half_lives", "firsts"), [(0, [0, 8]), (1, [2, 6]), (2, [3, 5]), (10, [4, 4])])
    def test_it_counts_half_as_much_with_each_half_life(self, half_lives, firsts):
        assert self.firsts(settings("fair-share", halfLife="1h"), pause=3600 * half_lives) == firsts

    def test_it_causes_no_eviction_of_its_own(self):
        pods = [backlog("a", 8), backlog("b", 8, at=36_000)]
        result = simulate(gpu_nodes(1), A, B, pods, config=settings("fair-share", halfLife="1h"))
        assert len(result.evictions) == 4
