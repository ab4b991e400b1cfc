import pytest

from moorage.adapters.testing import JobBuilder, RayClusterBuilder, simulate
from moorage.core.errors import MoorageError
from moorage.integrations.shared.policies import water_fill
from moorage.integrations.volcano.status import statuses
from tests.support.dialects import (
    node,
    priority_class,
    volcano_conf,
    volcano_gang,
    volcano_group,
    volcano_pod,
    volcano_queue,
)
from tests.support.kueue import thing
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

FIRST = ["priority", "gang", "conformance"]
ALL = "enqueue, allocate, preempt, reclaim, backfill"
UNSPARING = {"name": "gang", "enablePreemptable": False}


def conf(actions="enqueue, allocate, backfill", first=FIRST, second=("proportion",)):
    return volcano_conf(actions, first, ["predicates", *second])


def backlog(queue, count, cpu=10, at=0):
    return volcano_pod(queue, queue=queue, cpu=cpu).arrives(at).replicas(count)


def shares(result, *names):
    return [int(result.queues[f"volcano/{name}"].fair_share["cpu"]) for name in names]


def shown(scene):
    """Plan, and give each object's status as it would then be written."""
    scene.plan()
    return {patch.name: patch.body.get("status", patch.body) for patch in statuses(scene.planner.view(scene.state))}


def test_example_1_proportion_goes_by_weight_within_capability_and_request():
    queues = [volcano_queue("a"), volcano_queue("b", weight=2, capability={"cpu": 30}), volcano_queue("c", weight=2)]
    result = simulate(node(cpu=100), queues, backlog("a", 1), backlog("b", 10), backlog("c", 10))
    assert [running(result, name) * 10 for name in "abc"] == [10, 30, 60]


def test_example_2_a_guarantee_is_not_lent():
    queues = [volcano_queue("a", guarantee={"resource": {"cpu": 40}}), volcano_queue("b")]
    result = simulate(node(cpu=100), queues, backlog("a", 1), backlog("b", 10))
    assert (shares(result, "a", "b"), running(result, "b")) == ([40, 60], 6)


@pytest.mark.parametrize(
    ("total", "parts", "amounts"),
    [
        (100, [(0, 10, 1), (0, 30, 2), (0, 100, 2)], [10, 30, 60]),
        (100, [(40, 100, 1), (0, 100, 1), (0, 100, 1)], [40, 30, 30]),
        (10, [(8, 9, 1), (8, 9, 1)], [8, 8]),
        (100, [(0, 10, 1), (20, 5, 1)], [10, 20]),
    ],
)
def test_filling(total, parts, amounts):
    assert [share.amount for share in water_fill(total, parts)] == amounts


def test_freed_room_is_kept_for_the_gang_of_a_queue_below_its_share():
    stream = [volcano_pod(f"a-{at:02}", queue="a").runs_for(10 + at) for at in range(40)]
    result = simulate(node(cpu=8), map(volcano_queue, "ab"), stream, volcano_gang("g", 4, queue="b", at=1))
    assert (result["g-0"].started, result.evictions) == (13, ())


def test_gangs_that_are_larger_than_their_shares_still_take_turns():
    gangs = [volcano_gang(name, 6, queue=name) for name in "ab"]
    assert running(simulate(node(cpu=8), map(volcano_queue, "ab"), gangs)) == 6


@pytest.mark.parametrize(("cpu", "phase"), [(8, "Inqueue"), (9, "Pending")])
def test_example_3_a_queue_enqueues_by_what_is_allocated_and_in_it_less_what_is_elastic(cpu, phase):
    short = volcano_gang("short", 1, cpu=6, queue="q", minResources={"cpu": 8, "memory": "16Gi"})
    elastic = volcano_gang("elastic", 1, members=2, cpu=4, queue="q", minResources={"cpu": 4})
    scene = Scene(node(cpu=100, memory="1Ti"), volcano_queue("q", capability={"cpu": 20}), short, elastic)
    scene.plan()
    (queue,) = (each for each in scene.planner.view(scene.state).queues() if each.spec.name == "volcano/q")
    assert [each["cpu"] // 1000 for each in (queue.allocated, queue.elastic, queue.in_queue)] == [14, 4, 2]
    scene.add(volcano_group("new", queue="q", minResources={"cpu": cpu}))
    assert shown(scene)["new"]["phase"] == phase


@pytest.mark.parametrize(("cpu", "phase"), [(10, "Inqueue"), (11, "Pending")])
def test_example_3_overcommit(cpu, phase):
    others = volcano_pod("other", cpu=90).scheduler("other").on("n")
    scene = Scene(node(cpu=100), others, volcano_group("first", minResources={"cpu": 20}))
    scene.plan()
    scene.add(volcano_group("new", minResources={"cpu": cpu}))
    assert shown(scene)["new"]["phase"] == phase


def test_a_group_that_is_refused_blocks_nobody_and_is_enqueued_once_there_is_room():
    groups = [
        volcano_group(name, queue="q", minResources={"cpu": cpu}) for name, cpu in zip("abc", (3, 3, 1), strict=True)
    ]
    scene = Scene(node(cpu=100), volcano_queue("q", capability={"cpu": 4}), groups, volcano_pod("p", "b"))
    status = shown(scene)
    assert [status[name]["phase"] for name in "abc"] == ["Inqueue", "Pending", "Inqueue"]
    assert {name: status["q"][name] for name in ("state", "pending", "inqueue")} == {
        "state": "Open",
        "pending": 1,
        "inqueue": 2,
    }
    assert scene.cause("p").message.startswith("queue volcano/q has 4 cpu, of which")
    scene.delete(scene.state.objects("PodGroup.scheduling.volcano.sh")["default/a"])
    assert scene.plan() == {"p": "n"}


def test_phases_and_conditions():
    scene = Scene(node(cpu=1), volcano_gang("g", 2))
    waiting = shown(scene)["g"]
    assert (waiting["phase"], waiting["conditions"][0]["reason"]) == ("Inqueue", "NotEnoughResources")
    assert waiting["conditions"][0]["message"].startswith("2/2 tasks in gang unschedulable: ")
    for name in ("g-0", "g-1"):
        scene.change(scene.pod(name), node="n")
    assert [shown(scene)["g"][field] for field in ("phase", "running")] == ["Running", 2]
    for name in ("g-0", "g-1"):
        scene.finish(name)
    assert [shown(scene)["g"][field] for field in ("phase", "running", "succeeded")] == ["Completed", 0, 2]


@pytest.mark.parametrize(
    ("state", "groups", "becomes"), [("Closing", 0, "Closed"), ("Closing", 1, None), ("Closed", 1, None)]
)
def test_a_queue_that_is_not_open_gets_nothing(state, groups, becomes):
    closed = volcano_queue("q").merge({"status": {"state": state}})
    scene = Scene(node(cpu=9), closed, volcano_pod("p", queue="q"), [volcano_group("g", queue="q")] * groups)
    assert (shown(scene)["q"].get("state"), scene.cause("p").reason) == (becomes, "QueueClosed")


@pytest.mark.parametrize(("tasks", "started"), [({"ps": 1, "worker": 1}, 0), ({"ps": 2, "worker": 1}, 2)])
def test_a_minimum_for_each_task_counts_unless_they_add_up_to_too_many(tasks, started):
    workers = volcano_pod("w", "g").label("volcano.sh/task-spec", "worker").replicas(2)
    assert running(simulate(node(cpu=9), volcano_group("g", 2, minTaskMember=tasks), workers)) == started


def test_a_pod_waits_for_its_group():
    result = simulate(node(cpu=9), volcano_pod("p", "late"), volcano_group("late").arrives(5), volcano_pod("q", "none"))
    assert (result["p"].started, result["q"].message) == (5, "there is no PodGroup default/none")


def test_groups_for_bare_pods_go_by_their_owner_and_their_namespace():
    job = JobBuilder("j").parallelism(3).requests(cpu=1).scheduler("volcano").suspend(False)
    namespace = thing("v1", "Namespace", "default").annotation("scheduling.volcano.sh/queue-name", "q")
    given = [node(cpu=2), volcano_queue("q"), namespace]
    assert running(simulate(given, job.annotation("scheduling.volcano.sh/group-min-member", "3"))) == 0
    assert (running(result := simulate(given, job)), result["j-0"].queue) == (2, "volcano/q")


def test_a_job_asks_for_it_by_label_and_is_a_gang():
    cluster = RayClusterBuilder("r").workers("g", 2).requests(cpu=1).suspend(False).label("volcano.sh/queue-name", "q")
    result = simulate(node(cpu=9), volcano_queue("q", capability={"cpu": 2}), cluster)
    assert {result[pod].reason for pod in result.nodes} == {"OverLimit"}


def test_its_own_job_is_expanded():
    task = {"name": "t", "replicas": 4, "template": {"spec": volcano_pod("p").scheduler("").build()["spec"]}}
    job = thing(
        "batch.volcano.sh/v1alpha1", "Job", "j", "default", spec={"minAvailable": 3, "queue": "q", "tasks": [task]}
    )
    results = [simulate(node(cpu=cpu), volcano_queue("q"), job) for cpu in (2, 3)]
    assert ([running(each) for each in results], results[1]["j-t-0"].queue) == ([0, 3], "volcano/q")


def test_by_default_nothing_is_evicted():
    broken = [volcano_group("broken", 2), volcano_pod("half", "broken").on("n")]
    late = [volcano_gang("high", 2, priorityClassName="high", at=1), backlog("b", 1, cpu=1, at=1)]
    result = simulate(node(cpu=4), volcano_queue("b"), priority_class("high", 9), broken, volcano_gang("low", 3), late)
    assert (result.evictions, running(result)) == ((), 4)


@pytest.mark.parametrize(("arguments", "started"), [({"sla-waiting-time": "1m"}, 105), ({}, 1025)])
def test_only_sla_holds_room_for_a_group_that_has_waited(arguments, started):
    stream = [volcano_pod(f"s-{at}").arrives(at * 10).runs_for(35) for at in range(100)]
    sla = {"name": "sla", "arguments": arguments}
    assert simulate(node(cpu=4), conf(second=[sla]), stream, volcano_gang("g", 4, at=15))["g-0"].started == started


@pytest.mark.parametrize(
    ("first", "cpu", "victims"), [(FIRST, 10, 1), (FIRST, 20, 0), (["priority", UNSPARING, "conformance"], 20, 4)]
)
def test_example_5_gang_offers_only_what_is_beyond_the_minimum(first, cpu, victims):
    high = volcano_gang("high", 1, cpu=cpu, priorityClassName="high", at=1)
    given = [node(cpu=40), priority_class("high", 9), volcano_gang("low", 3, members=4, cpu=10), high]
    assert len(simulate(conf(ALL, first), given).evictions) == victims


@pytest.mark.parametrize(
    ("spec", "change", "victims"),
    [
        ({}, lambda pod: pod, 2),
        ({"reclaimable": False}, lambda pod: pod, 0),
        ({}, lambda pod: pod.label("volcano.sh/preemptable", "no"), 0),
    ],
)
def test_reclaim(spec, change, victims):
    queues = [volcano_queue("a", **spec), volcano_queue("b")]
    assert (
        len(evicted(simulate(node(cpu=40), conf(ALL), queues, map(change, backlog("a", 4)), backlog("b", 4, at=1))))
        == victims
    )


def test_capacity_lends_and_reclaims_what_is_deserved():
    queues = [volcano_queue("a", deserved={"cpu": 10}), volcano_queue("b", deserved={"cpu": 30})]
    result = simulate(node(cpu=40), conf(ALL, second=["capacity"]), queues, backlog("a", 4), backlog("b", 4, at=1))
    assert (running(result, "a"), running(result, "b")) == (1, 3)


@pytest.mark.parametrize(("hierarchy", "started"), [(True, 2), (False, 9)])
def test_a_parent_counts_only_with_a_hierarchy(hierarchy, started):
    queues = [volcano_queue("top", capability={"cpu": 30}), volcano_queue("a", parent="top")]
    queues.append(volcano_queue("b", parent="top", guarantee={"resource": {"cpu": 10}}))
    capacity = conf(second=[{"name": "capacity", "enableHierarchy": hierarchy}])
    assert running(simulate(node(cpu=100), capacity, queues, backlog("a", 10))) == started


def test_the_order_of_queues_and_of_a_groups_pods():
    queues = [volcano_queue("a"), volcano_queue("b", priority=1)]
    first, second = volcano_pod("b", "g").replicas(2)
    pods = [volcano_pod("a", queue="a"), first, second.annotation("volcano.sh/task-priority", "5")]
    assert simulate(node(cpu=1), queues, volcano_group("g", queue="b"), pods).nodes == {
        "a": None,
        "b-0": None,
        "b-1": "n",
    }


@pytest.mark.parametrize(
    ("plugin", "chosen"),
    [
        ("nodeorder", "empty"),
        ({"name": "nodeorder", "arguments": {"leastrequested.weight": 0, "mostrequested.weight": 1}}, "cpus"),
        ({"name": "binpack", "arguments": {"binpack.resources": "nvidia.com/gpu"}}, "cpus"),
        (
            {
                "name": "binpack",
                "arguments": {"binpack.resources": "nvidia.com/gpu", "binpack.resources.nvidia.com/gpu": 2},
            },
            "gpus",
        ),
    ],
)
def test_example_4_node_scores(plugin, chosen):
    nodes = [node(name, cpu=16, memory="64Gi", gpus=8) for name in ("cpus", "empty", "gpus")]
    there = [
        volcano_pod("c", cpu=9, memory="36Gi").on("cpus"),
        volcano_pod("g", cpu=4, memory="16Gi", gpus=4).on("gpus"),
    ]
    assert (
        simulate(nodes, conf(second=[plugin]), there, volcano_pod("p", cpu=4, memory="16Gi", gpus=2))["p"].node
        == chosen
    )


def hyper_node(name, tier, kind, **selector):
    spec = {"tier": tier, "tierName": f"t{tier}", "members": [{"type": kind, "selector": selector}]}
    return thing("topology.volcano.sh/v1alpha1", "HyperNode", name, spec=spec)


@pytest.mark.parametrize(
    ("size", "topology", "nodes"),
    [
        (2, {"highestTierAllowed": 1}, ["b0", "b1"]),
        (3, {"highestTierAllowed": 1}, []),
        (3, {"highestTierName": "t2"}, ["a0", "b0", "b1"]),
        (4, {"highestTierAllowed": 2}, []),
        (2, {"mode": "soft"}, ["b0", "b1"]),
        (4, {"mode": "soft"}, ["a0", "b0", "b1", "c0"]),
    ],
)
def test_hyper_nodes(size, topology, nodes):
    cluster = [node(name, cpu=1).label("leaf", name[0]) for name in ("a0", "b0", "b1", "c0")]
    network = [
        hyper_node("leaf-a", 1, "Node", exactMatch={"name": "a0"}),
        hyper_node("leaf-b", 1, "Node", regexMatch={"pattern": "^b"}),
        hyper_node("apart", 1, "Node", labelMatch={"matchLabels": {"leaf": "c"}}),
        hyper_node("spine", 2, "HyperNode", regexMatch={"pattern": "^leaf-"}),
    ]
    result = simulate(cluster, network, volcano_gang("g", size, networkTopology=topology))
    assert sorted(filter(None, result.nodes.values())) == nodes


def test_a_waiting_gang_follows_an_edit_of_the_network():
    leaves = [hyper_node("l", 1, "Node", regexMatch={"pattern": text}).arrives(at) for text, at in (("a", 0), (".", 9))]
    gang = volcano_gang("g", 2, networkTopology={"highestTierAllowed": 1})
    assert simulate(node("a", cpu=1), node("b", cpu=1), leaves, gang)["g-0"].started == 9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (volcano_conf("tiers: []"), "volcano-scheduler.conf: .*actions"),
        (volcano_conf("actions: [a"), r"line 1: did not find expected ','"),
        (conf(second=["proportion", "capacity"]), r"tiers\[1\].plugins\[2\]: capacity replaces proportion"),
        (
            conf(second=[{"name": "drf", "enablePreemptable": "maybe"}]),
            r"plugins\[1\].enablePreemptable: expected true",
        ),
        (
            conf(second=[{"name": "binpack", "arguments": {"binpack.cpu": "x"}}]),
            "arguments.binpack.cpu: expected a number",
        ),
        (volcano_queue("q", capability={"cpu": "lots"}), "capability.cpu: 'lots' is not a quantity"),
    ],
)
def test_what_is_invalid_is_refused_with_its_path(given, message):
    with pytest.raises(MoorageError, match=message):
        simulate(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (conf("enqueue, allocate, shuffle"), "the action shuffle is not implemented"),
        (conf(second=["tdm"]), "the plugin tdm is not implemented"),
        (conf(second=[{"name": "proportion", "enabledOverused": False}]), "enabledOverused is not implemented"),
        (conf(second=[{"name": "nodeorder", "arguments": {"imagelocality.weight": 2}}]), "imagelocality.weight is not"),
        (
            volcano_group("g", minTaskMember={"t": 1}, subGroupPolicy=[{"name": "a"}]),
            "minTaskMember, beside a subGroup",
        ),
        (volcano_queue("q").annotation("volcano.sh/nodegroup-resource-limits", "{}"), "resource-limits is not"),
    ],
)
def test_what_is_not_implemented_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        simulate(given)


def test_a_group_that_comes_and_goes_between_two_plans_gives_its_place_back():
    groups = [volcano_group(name, queue="q", minResources={"cpu": 2}) for name in "ab"]
    scene = Scene(node(cpu=9), volcano_queue("q", capability={"cpu": 3}), groups)
    assert shown(scene)["b"]["phase"] == "Pending"
    scene.add(volcano_pod("p", "a").on("n").phase("Succeeded"))
    assert shown(scene)["b"]["phase"] == "Inqueue"


def test_the_default_queue_respects_guarantees_without_an_object():
    guaranteed = volcano_queue("a", guarantee={"resource": {"cpu": 4}})
    assert running(simulate(node(cpu=8), guaranteed, volcano_pod("p").replicas(8))) == 4


def test_the_root_has_a_capability_and_default_can_be_a_parent_without_an_object():
    nested = conf(second=[{"name": "capacity", "enableHierarchy": True}])
    queues = [volcano_queue("root", capability={"cpu": 2}), volcano_queue("a", parent="default")]
    assert running(simulate(node(cpu=8), nested, queues, backlog("a", 6, cpu=1))) == 2


@pytest.mark.parametrize(("highest", "started"), [(1, 0), (2, 2)])
def test_the_cluster_is_one_tier_above_the_hyper_nodes(highest, started):
    def rack(name):
        members = [{"type": "Node", "selector": {"regexMatch": {"pattern": f"^{name}[[:digit:]]+$"}}}]
        return thing("topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": 1, "members": members})

    cluster = [node("a1", cpu=1), node("b1", cpu=1), rack("a"), rack("b")]
    asked = {"mode": "hard", "highestTierAllowed": highest}
    task = {"name": "t", "replicas": 2, "template": {"spec": {"containers": [{"resources": {"requests": {"cpu": 1}}}]}}}
    job = thing("batch.volcano.sh/v1alpha1", "Job", "j", "default", spec={"tasks": [task], "networkTopology": asked})
    assert running(simulate(cluster, volcano_gang("g", 2, networkTopology=asked))) == started
    assert running(simulate(cluster, job)) == started
    assert running(simulate(cluster, volcano_gang("g", 1, networkTopology=asked))) == 1


def test_a_job_that_needs_fewer_pods_than_its_tasks_do_goes_by_its_own_minimum():
    template = {"spec": {"containers": [{"resources": {"requests": {"cpu": 1}}}]}}
    spec = {"minAvailable": 3, "tasks": [{"name": "t", "replicas": 6, "minAvailable": 6, "template": template}]}
    assert running(simulate(node(cpu=4), thing("batch.volcano.sh/v1alpha1", "Job", "j", "default", spec=spec))) == 4
