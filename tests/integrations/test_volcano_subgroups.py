"""Volcano's subgroups, which are also the partitions of a Job's task."""

import pytest

from moorage.adapters.testing import simulate
from moorage.core.errors import MoorageError
from tests.integrations.test_volcano import ALL, conf, hyper_node
from tests.support.dialects import node, priority_class, volcano_gang, volcano_group, volcano_pod
from tests.support.invariants import check_cache_is_disposable
from tests.support.scene import Scene
from tests.support.shorthand import running

HIGH = priority_class("high", 9)


def partitioned(count, size, least, *, tasks=None, **policy):
    """A group and its pods as Volcano's controller makes them for a task with a partitionPolicy."""
    selector = {"matchLabels": {"volcano.sh/task-spec": "w"}}
    policy |= {"name": "w", "subGroupSize": size, "minSubGroups": least, "labelSelector": selector}
    tasks = {"w": least * size, **(tasks or {})}
    policies = [policy | {"matchLabelKeys": ["volcano.sh/partition-id"]}]
    pods = (volcano_pod(f"w-{at}", "g").label("volcano.sh/task-spec", "w") for at in range(count * size))
    labelled = [pod.label("volcano.sh/partition-id", str(at // size)) for at, pod in enumerate(pods)]
    return [volcano_group("g", sum(tasks.values()), minTaskMember=tasks, subGroupPolicy=policies), *labelled]


@pytest.mark.parametrize(
    ("cpu", "least", "started"), [(3, 2, 0), (5, 2, 4), (7, 2, 6), (9, 2, 8), (1, 0, 0), (3, 0, 2)]
)
def test_subgroups_start_whole(cpu, least, started):
    result = simulate(node(cpu=cpu), partitioned(4, 2, least))
    assert [name for name, found in result.nodes.items() if found] == [f"w-{at}" for at in range(started)]


def test_a_subgroup_that_lacks_a_pod_is_passed_over_and_another_task_counts_too():
    group, _, *pods = partitioned(3, 2, 1, tasks={"ps": 1})
    server = volcano_pod("ps", "g").label("volcano.sh/task-spec", "ps").arrives(5)
    result = simulate(node(cpu=9), group, pods, server)
    assert (running(result), result["w-2"].started, result["w-1"].reason) == (5, 5, "WaitingForGang")
    assert "subgroup w/0" in result["w-1"].message


@pytest.mark.parametrize("least", [1, 2])
def test_each_subgroup_has_a_hyper_node_of_its_own(least):
    cluster = [node(f"{leaf}{at}", cpu=1) for leaf in "ab" for at in range(3)]
    network = [hyper_node(leaf, 1, "Node", regexMatch={"pattern": f"^{leaf}"}) for leaf in "ab"]
    result = simulate(cluster, network, partitioned(3, 2, least, networkTopology={"highestTierAllowed": 1}))
    leaves = "".join((found or "-")[0] for found in result.nodes.values())
    assert leaves in ("aabb--", "bbaa--")


def test_a_subgroup_beyond_the_minimum_is_evicted_whole_and_alone():
    scene = Scene(node(cpu=6), conf(ALL), HIGH, partitioned(3, 2, 2))
    scene.plan()
    scene.add(volcano_gang("high", 1, priorityClassName="high"))
    check_cache_is_disposable(scene.state, scene.now, scene.policy, scene.planner.decide(scene.state, scene.now))
    scene.plan()
    assert scene.evicting() in (["w-0", "w-1"], ["w-2", "w-3"], ["w-4", "w-5"])


def test_two_policies_cannot_have_one_name():
    with pytest.raises(MoorageError, match="each policy needs a name of its own"):
        simulate(volcano_group("g", subGroupPolicy=[{"name": "a"}, {"name": "a"}]))


def test_a_lost_member_is_replaced_within_its_subgroups_hyper_node():
    cluster = [node(f"{leaf}{at}", cpu=1) for leaf in "ab" for at in range(3)]
    network = [hyper_node(leaf, 1, "Node", regexMatch={"pattern": f"^{leaf}"}) for leaf in "ab"]
    group, *pods = partitioned(2, 2, 1, networkTopology={"highestTierAllowed": 1})
    scene = Scene(cluster, network, group, pods)
    nodes = scene.plan()
    for at in range(4):
        scene.delete(scene.pod(f"w-{at}"))
        scene.add(pods[at])
        check_cache_is_disposable(scene.state, scene.now, scene.policy, scene.planner.decide(scene.state, scene.now))
        assert scene.plan()[f"w-{at}"][0] == nodes[f"w-{at}"][0]
