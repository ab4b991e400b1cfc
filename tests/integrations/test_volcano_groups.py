"""Volcano's groups beyond a plain gang: no minimum, node groups, and what is enqueued."""

import pytest

from moorage.adapters.testing import JobBuilder, OwnerBuilder, simulate
from tests.integrations.test_volcano import ALL, FIRST, UNSPARING, conf, hyper_node, shown
from tests.support.dialects import node, priority_class, volcano_gang, volcano_group, volcano_pod, volcano_queue
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

PREEMPTING = conf(ALL, ["priority", UNSPARING, "conformance"], ["overcommit", "proportion"])
HIGH = priority_class("high", 9)


@pytest.mark.parametrize(("minimum", "victims"), [(0, 2), (1, 0)])
def test_gang_spares_no_pod_of_a_group_without_a_minimum(minimum, victims):
    low, high = volcano_gang("low", minimum, members=2), volcano_gang("high", 2, priorityClassName="high", at=1)
    assert len(simulate(node(cpu=2), conf(ALL), HIGH, low, high).evictions) == victims


@pytest.mark.parametrize(
    ("minimum", "gang", "victims"),
    [(0, UNSPARING, 0), (1, UNSPARING, 1), (2, UNSPARING, 2), (1, UNSPARING | {"enableJobStarving": False}, 3)],
)
def test_a_group_evicts_only_for_its_minimum(minimum, gang, victims):
    high = volcano_gang("high", minimum, members=3, priorityClassName="high", at=1)
    given = [node(cpu=4), conf(ALL, ["priority", gang, "conformance"]), HIGH]
    assert len(simulate(given, volcano_gang("low", 1, members=4), high).evictions) == victims


def test_another_pod_preempts_when_the_one_that_did_is_deleted():
    scene = Scene(node(cpu=3), PREEMPTING, HIGH, volcano_pod("small"), volcano_pod("big", cpu=2))
    scene.plan()
    first, second = volcano_pod("high-0", "high"), volcano_pod("high-1", "high", cpu=3)
    scene.add(volcano_group("high", priorityClassName="high"), first, second)
    scene.plan()
    assert len(scene.evicting()) == 1
    scene.delete(scene.pod("high-0"))
    scene.plan()
    assert scene.evicting() == ["big", "small"]


@pytest.mark.parametrize(
    ("given", "size", "phase"),
    [(PREEMPTING, 2, "Inqueue"), (PREEMPTING, 3, "Pending"), (conf(ALL, FIRST), 2, "Pending"), (conf(), 2, "Pending")],
)
@pytest.mark.parametrize(("cpu", "spec"), [(9, {"capability": {"cpu": 2}}), (2, {})])
@pytest.mark.parametrize("pods", [0, 2])
def test_a_group_is_enqueued_if_it_could_preempt_for_its_room(given, size, phase, cpu, spec, pods):
    low = [volcano_group("low", 2, queue="q", minResources={"cpu": 2}), volcano_pod("low", "low").replicas(pods)]
    scene = Scene(node(cpu=cpu), given, HIGH, volcano_queue("q", **spec), low)
    scene.plan()
    scene.add(volcano_group("equal", queue="q", minResources={"cpu": size}))
    scene.add(volcano_group("high", queue="q", minResources={"cpu": size}, priorityClassName="high"))
    assert [shown(scene)[name]["phase"] for name in ("high", "equal")] == [phase, "Pending"]


def test_a_suspended_jobs_group_is_promised_nothing_until_it_is_resumed():
    job, spec = JobBuilder("j").uid("u").scheduler("other"), {"queue": "q", "minResources": {"cpu": 3}}
    left = volcano_group("left", **spec).owner(OwnerBuilder("Job", "j", "batch/v1").uid("u"))
    queue = volcano_queue("q", capability={"cpu": 4})
    scene = Scene(node(cpu=9), queue, job.suspend(False), left.merge({"status": {"phase": "Inqueue"}}))
    scene.add(volcano_group("next", **spec))
    assert shown(scene)["next"]["phase"] == "Pending"
    scene.add(job.suspend())
    status = shown(scene)
    assert [status[name]["phase"] for name in ("left", "next")] == ["Pending", "Inqueue"]
    assert status["left"]["conditions"][0]["message"].endswith("Job default/j is suspended")


def test_two_queues_below_their_shares_do_not_hold_each_other_back_unless_one_could_stay_within_its_own():
    def started(cpu):
        first = [volcano_pod(name, queue=name) for name in "ab"]
        more = [
            volcano_pod("more-a", queue="a", cpu=7).arrives(1),
            volcano_pod("more-b", queue="b", cpu=cpu).arrives(1),
        ]
        result = simulate(node(cpu=10), volcano_queue("a", priority=1), volcano_queue("b"), first, more)
        return [name for name in ("more-a", "more-b") if result[name].node]

    assert (started(5), started(4)) == (["more-a"], ["more-b"])


def test_the_queue_that_is_furthest_beyond_its_share_loses_first_whatever_its_priorities():
    queues = [volcano_queue(name, deserved={"cpu": 2}) for name in "abc"]
    there = [
        volcano_gang("a", 1, members=3, queue="a"),
        volcano_gang("b", 1, members=5, queue="b", priorityClassName="high"),
    ]
    result = simulate(
        node(cpu=8), conf(ALL, second=["capacity"]), HIGH, queues, there, volcano_gang("c", 1, queue="c", at=1)
    )
    assert [name[0] for name in evicted(result)] == ["b"]


def test_volcanos_gate_is_reported():
    pod = volcano_pod("p", "g").gate("scheduling.volcano.sh/queue-allocation-gate")
    assert shown(Scene(volcano_group("g"), pod))["g"]["conditions"][0]["reason"] == "NotImplemented"


def test_a_tier_name_that_no_hyper_node_has_confines_nothing():
    network = [hyper_node(name, 1, "Node", exactMatch={"name": name}) for name in "ab"]
    gang = volcano_gang("g", 2, networkTopology={"highestTierName": "none"})
    assert running(simulate(node("a", cpu=1), node("b", cpu=1), network, gang)) == 2


def groups(required=(), preferred=()):
    return {
        "requiredDuringSchedulingIgnoredDuringExecution": list(required),
        "preferredDuringSchedulingIgnoredDuringExecution": list(preferred),
    }


GROUPED = [node("plain", cpu=1), [node(name, cpu=1).label("volcano.sh/nodegroup-name", name) for name in "abc"]]


@pytest.mark.parametrize(
    ("affinity", "arguments", "order"),
    [
        (None, {}, []),
        (None, {"strict": False}, ["plain"]),
        ({"nodeGroupAffinity": groups("b")}, {"strict": False}, ["b"]),
        ({"nodeGroupAffinity": groups("bc", "ac")}, {}, ["c", "b", "a"]),
        ({"nodeGroupAffinity": groups("", "cab")}, {"enablePreferredOrder": True}, ["c", "a", "b"]),
        ({"nodeGroupAffinity": groups("bc"), "nodeGroupAntiAffinity": groups("b", "a")}, {}, ["c", "a"]),
        ({"nodeGroupAntiAffinity": groups("a")}, {}, []),
    ],
)
def test_a_queue_uses_its_node_groups_in_order(affinity, arguments, order):
    given = conf(second=[{"name": "nodegroup", "arguments": arguments}])
    result = simulate(GROUPED, given, volcano_queue("q", affinity=affinity), volcano_pod("p", queue="q").replicas(4))
    assert list(filter(None, result.nodes.values())) == order


@pytest.mark.parametrize(
    ("plugins", "started"), [([], 4), (["nodegroup"], 0), ([{"name": "nodegroup", "enableHierarchy": True}], 1)]
)
def test_affinity_needs_the_plugin_and_is_inherited_only_with_its_hierarchy(plugins, started):
    queues = [volcano_queue("top", affinity={"nodeGroupAffinity": groups("a")}), volcano_queue("q", parent="top")]
    assert running(simulate(GROUPED, conf(second=plugins), queues, volcano_pod("p", queue="q").replicas(4))) == started


def test_a_waiting_pod_follows_an_edit_of_its_queues_affinity_and_keeps_its_own():
    edits = [
        volcano_queue("q", affinity={"nodeGroupAffinity": groups(names)}).arrives(at)
        for at, names in ((0, "a"), (9, "abc"))
    ]
    pod = volcano_pod("p", queue="q").node_selector("volcano.sh/nodegroup-name", "c")
    result = simulate(GROUPED, conf(second=["nodegroup"]), edits, pod)
    assert (result["p"].node, result["p"].started) == ("c", 9)


@pytest.mark.parametrize(
    ("given", "name", "size", "victims"),
    [(PREEMPTING, "high", 1, 1), (PREEMPTING, "high", 2, 2), (PREEMPTING, "", 1, 0), (conf(), "high", 1, 0)],
)
def test_a_queue_at_its_share_evicts_its_own_lower_priorities_beside_idle_room(given, name, size, victims):
    queues = volcano_queue("a"), volcano_queue("b")
    scene = Scene(node(cpu=6), given, HIGH, queues, volcano_gang("low", 1, members=3, queue="a"))
    scene.plan()
    scene.add(volcano_gang("owed", 4, queue="b"), volcano_gang("new", size, queue="a", priorityClassName=name))
    assert (len(scene.plan()), len(scene.evicting())) == (victims, victims)
    assert victims or scene.cause("new-0").reason == "OverShare"
