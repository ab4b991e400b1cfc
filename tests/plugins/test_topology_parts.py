"""Slices, a domain for each role, and rank order, in native gangs."""

import random
from collections import Counter
from itertools import combinations

import pytest

from moorage.adapters.testing import NodeBuilder, TFJobBuilder, simulate
from tests.support.scene import Scene
from tests.support.shorthand import evicted, gpu_pod, settings

SLICES, ROLES = "moorage.dev/topology-slices", "moorage.dev/topology-roles"


def racks(**sizes):
    """Nodes of one GPU. The rack `a1` is the rack 1 of the zone a, and its nodes are a1-0, a1-1 and so on."""
    return [
        NodeBuilder(f"{rack}-{at}").allocatable(gpus=1).label("zone", rack[0]).label("rack", rack).label("row", rack[1])
        for rack, size in sizes.items()
        for at in range(size)
    ]


def ranked(size, slices, *, ranks=True):
    pods = [gpu_pod(f"g-{rank}").gang("g", size).annotation(SLICES, slices) for rank in range(size)]
    index = "batch.kubernetes.io/job-completion-index"
    return [pod.label(index, str(rank)) if ranks else pod for rank, pod in enumerate(pods)]


def racks_by_rank(result, size):
    return [node and node[:2] for node in (result.nodes[f"g-{rank}"] for rank in range(size))]


@pytest.mark.parametrize(
    ("sizes", "slices", "expected"),
    [
        ({"a1": 3, "a2": 3}, "rack=2", ["a1", "a1", "a2", "a2"]),
        ({"a1": 3, "a2": 1, "a3": 1}, "rack=2", [None] * 4),
        ({"a1": 5, "a2": 2}, "rack=2", ["a2", "a2", "a1", "a1"]),
        ({"a1": 3, "a2": 1, "b1": 3, "b2": 3}, "zone=4; rack=2", ["b1", "b1", "b2", "b2"]),
    ],
)
def test_each_slice_has_one_domain(sizes, slices, expected):
    assert racks_by_rank(simulate(racks(**sizes), ranked(4, slices)), 4) == expected


def test_slices_go_by_rank_and_not_by_name_and_ranks_follow_the_nodes():
    result = simulate(racks(a1=6, a2=6), ranked(12, "rack=6"))
    expected = [f"{rack}-{at}" for rack in ("a1", "a2") for at in range(6)]
    assert [result.nodes[f"g-{rank}"] for rank in range(12)] == expected


def test_a_gang_without_slices_is_in_rank_order_too():
    pods = [pod.annotation(SLICES, None).topology(preferred="rack") for pod in ranked(12, "")]
    assert racks_by_rank(simulate(racks(a1=5, a2=7), pods), 12) == ["a1"] * 5 + ["a2"] * 7


def test_configured_levels_tell_apart_domains_of_one_name():
    nodes, pods = racks(a1=1, b1=1), ranked(2, "row=2")
    assert racks_by_rank(simulate(nodes, pods), 2) == ["a1", "b1"]
    assert racks_by_rank(simulate(nodes, pods, config=settings("topology", levels=["zone", "row"])), 2) == [None] * 2


@pytest.mark.parametrize("ranks", [True, False])
def test_a_replacement_joins_its_own_slice(ranks):
    first, second, third, fourth = ranked(4, "rack=2", ranks=ranks)
    result = simulate(racks(a1=3, a2=5, a3=1), first.on("a1-0"), second.on("a1-1"), third, fourth.on("a2-0"))
    assert result["g-2"].node.startswith("a2")


def test_a_gang_that_lacks_a_slice_says_so():
    message = simulate(racks(a1=3, a2=1, a3=1), ranked(4, "rack=2"))["g-0"].message
    assert "has room for 3 of the 4 pod(s)" in message
    assert "were not in the rack with the most room" in message


def test_a_reservation_holds_whole_slices():
    busy = [gpu_pod(f"busy-{at}").on(node).time_limit(700) for at, node in enumerate(("a1-0", "a2-0"))]
    scene = Scene(racks(a1=2, a2=2, a3=1, a4=1), busy, ranked(4, "rack=2"))
    scene.now = 600
    scene.plan()
    assert scene.state.holds["default/gang/g"].nodes == {"a1-0", "a1-1", "a2-0", "a2-1"}


@pytest.mark.parametrize("seed", range(12))
def test_preemption_for_slices_succeeds_if_it_can_and_evicts_nobody_needlessly(seed):
    rng = random.Random(seed)
    sizes = {f"a{at}": rng.randint(1, 4) for at in range(4)}
    names = [f"{rack}-{at}" for rack, size in sizes.items() for at in range(size)]
    priorities = {name: rng.choice([0, 0, 0, 9]) for name in names if rng.random() < 0.8}
    others = [gpu_pod(f"on-{name}").priority(priority).on(name) for name, priority in priorities.items()]
    result = simulate(racks(**sizes), others, [pod.priority(5) for pod in ranked(4, "rack=2")])

    def fits(without):
        free = Counter(name[:2] for name in names if name not in priorities or name in without)
        return sum(count // 2 for count in free.values()) >= 2

    victims, placed = [name.removeprefix("on-") for name in evicted(result)], racks_by_rank(result, 4)
    assert all(placed) == fits([name for name, priority in priorities.items() if not priority])
    assert (placed[0], placed[2]) == (placed[1], placed[3])
    assert not victims or (all(placed) and not any(map(fits, combinations(victims, len(victims) - 1))))


def two_roles(roles):
    job = TFJobBuilder("t").suspend(False).annotation(ROLES, roles)
    return job.replicas("PS", 2).replicas("Worker", 3).requests(gpus=1).scheduler("moorage")


def racks_of(result, role):
    return {node and node[:2] for name, node in result.nodes.items() if role in name}


def test_each_role_has_a_domain_of_its_own_and_a_group_shares_one():
    nodes = racks(a1=2, a2=3, a3=1)
    apart = simulate(nodes, two_roles("ps=rack; worker=rack"))
    assert (racks_of(apart, "ps"), racks_of(apart, "worker")) == ({"a1"}, {"a2"})
    assert racks_of(simulate(nodes, two_roles("ps+worker=rack")), "t") == {None}


def test_a_role_leaves_the_tightest_domain_if_another_needs_it():
    # The workers fit the zone a more tightly, but it has the only rack of two nodes.
    nodes = racks(a1=2, a2=1, b1=1, b2=1, b3=1, b4=1)
    result = simulate(nodes, two_roles("ps=rack; worker=zone"))
    assert (racks_of(result, "ps"), {rack[0] for rack in racks_of(result, "worker")}) == ({"a1"}, {"b"})


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        (SLICES, "rack", "entries such as rack=4"),
        (SLICES, "rack=0", "no number of pods"),
        (SLICES, "zone=3; rack=2", "cannot be cut into slices of 2"),
        (ROLES, "chief=rack", "'chief' is no role"),
        (ROLES, "ps=rack; ps=zone", "only one group"),
    ],
)
def test_a_bad_annotation_holds_the_gang_back(key, value, problem):
    result = simulate(racks(a1=5), two_roles("ps=rack").annotation(key, value))
    assert problem in result["t-ps-0"].message
