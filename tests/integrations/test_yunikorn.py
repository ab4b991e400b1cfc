"""YuniKorn's order, its preemption and its gangs."""

import pytest

from moorage.adapters.testing import RayClusterBuilder, simulate
from moorage.core.errors import MoorageError
from tests.support.dialects import Y, in_task_group, node, priority_class, task_group
from tests.support.dialects import yunikorn_config as config
from tests.support.dialects import yunikorn_pod as pod
from tests.support.dialects import yunikorn_queue as queue
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

FENCE = {"preemption.policy": "fence"}
OFFSET = "priority.offset"


@pytest.mark.parametrize(
    ("a", "b", "root", "order"),
    [
        ({}, {}, {}, "bca"),
        ({OFFSET: 100}, {OFFSET: 50, "priority.policy": "fence"}, {}, "abc"),
        ({OFFSET: 100}, {OFFSET: 50}, {"application.sort.priority": "disabled"}, "bca"),
    ],
)
def test_example_2_the_order_of_queues(a, b, root, order):
    given = config(
        queue("a", guaranteed=20, properties=a),
        queue("b", guaranteed=40, properties=b),
        queue("c"),
        root={"properties": root},
    )
    there = [pod(f"{name}-there", name, cpu=cpu).on("n") for name, cpu in zip("abc", (10, 10, 30), strict=True)]
    waiting = [
        pod(name, name).priority(priority if a else 0) for name, priority in zip("abc", (5, 1000, 0), strict=True)
    ]
    assert "".join(Scene(node(cpu=100), given, there, waiting).plan()) == order


@pytest.mark.parametrize(
    ("properties", "started"),
    [
        ({}, ["late-0", "late-1", "late-2"]),
        ({"application.sort.priority": "disabled"}, ["old-0", "old-1", "old-2"]),
        ({"application.sort.policy": "fair", "application.sort.priority": "disabled"}, ["late-0", "late-1", "old-0"]),
    ],
)
def test_the_order_of_applications(properties, started):
    pods = [pod("old", "a").replicas(3), pod("late", "a").priority(1).arrives(1).replicas(3)]
    result = simulate(node(cpu=3).arrives(2), config(queue("a", properties=properties)), pods)
    assert [name for name, at in result.nodes.items() if at] == started


@pytest.mark.parametrize(
    ("policy", "chosen"),
    [({}, "n1"), ({"type": "binpacking"}, "n2"), ({"resourceweights": {"vcore": 4, "memory": 1}}, "n2")],
)
def test_example_3_the_order_of_nodes(policy, chosen):
    nodes = [node(name, cpu=100, memory=100) for name in ("n1", "n2")]
    there = [pod("x", "a", cpu=50, memory=25).on("n1"), pod("y", "a", cpu=20, memory=70).on("n2")]
    assert simulate(nodes, config(queue("a"), nodesortpolicy=policy), there, pod("p", "a"))["p"].node == chosen


@pytest.mark.parametrize(
    ("a", "b", "priority", "times"),
    [
        ({}, {"guaranteed": 4}, 0, [31] * 4),
        ({}, {}, 0, []),
        ({}, {"guaranteed": 4, "properties": FENCE}, 0, []),
        ({}, {"guaranteed": 4}, -1, []),
        ({"properties": FENCE}, {"guaranteed": 4, "properties": {"preemption.delay": "5s"}}, 0, [6] * 4),
        ({"properties": {"preemption.policy": "disabled"}}, {"guaranteed": 4}, 0, []),
        ({"properties": {OFFSET: 1}}, {"guaranteed": 4}, 0, []),
        ({}, {"guaranteed": 4, "properties": {OFFSET: 1}}, -1, [31] * 4),
        ({"properties": {"priority.policy": "fence", OFFSET: -1}}, {"guaranteed": 4}, -1, [31] * 4),
    ],
)
def test_example_4_preemption(a, b, priority, times):
    given = config(queue("a", guaranteed=4, **a), queue("b", **b))
    result = simulate(
        node(cpu=10), given, pod("a", "a").replicas(10), pod("b", "b").priority(priority).arrives(1).replicas(6)
    )
    assert ([each.time for each in result.evictions], running(result, "b")) == (times, len(times))


def test_nothing_is_evicted_within_a_leaf_or_with_preemption_off():
    pods = [pod("low", "a").replicas(2), pod("high", "a").priority(9).arrives(1), pod("b", "b").arrives(1)]
    assert simulate(node(cpu=2), config(queue("a", guaranteed=2), queue("b")), pods).evictions == ()
    assert (
        simulate(
            node(cpu=2), config(queue("a"), queue("b", guaranteed=1), preemption={"enabled": False}), pods
        ).evictions
        == ()
    )


def test_a_leaf_reclaims_by_its_parents_guarantee_but_not_from_its_sibling():
    given = config(queue("top", queue("a"), queue("b"), guaranteed=3), queue("c"))
    pods = [pod("b", "root.top.b"), pod("c", "c"), pod("a", "root.top.a").arrives(1).replicas(2)]
    assert evicted(simulate(node(cpu=2), given, pods)) == ["c"]


@pytest.mark.parametrize("how", ["pod", "class"])
def test_a_pod_that_opts_out_goes_last(how):
    key = f"{Y}allow-preemption"
    dear = pod("dear", "a").annotation(key, "false") if how == "pod" else pod("dear", "a").priority_class("dear")
    given = [
        node(cpu=2),
        priority_class("dear", 0).annotation(key, "false"),
        config(queue("a"), queue("b", guaranteed=2)),
    ]
    pods = [pod("cheap", "a"), dear.arrives(1), pod("b", "b").arrives(2), pod("c", "b").arrives(99)]
    assert [each.name for each in simulate(given, pods).evictions] == ["cheap", "dear"]


def spark(timeout=60, style="Soft", executors=3, name="driver", **fields):
    groups = [task_group("driver", 1), task_group("executor", executors, **fields)]
    parameters = f"placeholderTimeoutInSeconds={timeout} gangSchedulingStyle={style}"
    return in_task_group(pod(name), "driver", *groups, parameters=parameters)


def executors(count, at):
    return in_task_group(pod("e", app="driver"), "executor").arrives(at).replicas(count)


def test_room_is_held_for_pods_that_do_not_exist_yet():
    result = simulate(node(cpu=4), spark(), pod("other").arrives(1), executors(3, at=10))
    assert ([result[f"e-{at}"].started for at in range(3)], result["other"].node) == ([10] * 3, None)


def test_held_room_counts_against_the_queue_and_goes_at_the_timeout():
    given = config(queue("default", most=4))
    result = simulate(node(cpu=99), given, spark(style="Hard"), executors(1, at=10), pod("other").arrives(1))
    assert (result["other"].started, result["e-0"].started, result.evictions) == (60, 10, ())


def test_a_gang_that_has_gathered_holds_no_room_for_members_that_it_loses():
    scene = Scene(node(cpu=4), spark(), executors(3, at=0))
    for name, at in scene.plan().items():
        scene.change(scene.pod(name), node=at)
    scene.delete(scene.pod("e-0"))
    scene.add(pod("other"))
    assert scene.plan() == {"other": "n"}


def test_a_task_group_has_its_placement_fields():
    nodes = [
        node("a", cpu=9),
        node("b", cpu=1).label("for", "e").taint("t"),
        node("c", cpu=9).label("for", "e").taint("t"),
    ]
    apart = {"labelSelector": {"matchLabels": {"role": "e"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    fields = {
        "NodeSelector": {"for": "e"},
        "tolerations": [{"key": "t", "operator": "Exists"}],
        "labels": {"role": "e"},
    }
    scene = Scene(nodes, spark(executors=2, affinity=affinity, **fields))
    assert sorted(scene.plan().values()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("style", "outcome"), [("Soft", (65, None)), ("Hard", (None, "ResourceReservationTimeout")), ("hard", (65, None))]
)
def test_the_timeout_runs_from_when_there_is_room_for_any_member(style, outcome):
    driver = simulate(node(cpu=2), pod("a-first", cpu=2).runs_for(5), spark(style=style))["driver"]
    assert (driver.started, driver.reason) == outcome


def test_the_gangs_of_a_queue_time_out_one_after_the_other():
    result = simulate(node(cpu=2), spark(name="a"), spark(name="b"))
    assert [result[name].started for name in "ab"] == [60, 120]


def test_a_gang_that_is_beyond_its_queues_max_never_starts():
    assert simulate(node(cpu=9), config(queue("default", most=3)), spark())["driver"].reason == "OverLimit"


def test_an_empty_group_is_left_out_and_a_malformed_one_is_named():
    assert simulate(node(cpu=1), spark(executors=0))["driver"].started == 0
    result = simulate(node(cpu=9), in_task_group(pod("p"), "g", task_group("g", 1, cpu="lots")))
    assert "task-groups: group g: " in result["p"].message
    assert "'lots' is not a quantity" in result["p"].message


def test_gangs_can_be_switched_off():
    off = config(queue("default"), data={"service.disableGangScheduling": "true"})
    assert simulate(node(cpu=1), off, spark())["driver"].started == 0


@pytest.mark.parametrize(("gang", "started"), [("true", 900), ("false", 0)])
def test_a_ray_cluster_asks_for_it_by_label(gang, started):
    cluster = RayClusterBuilder("r").workers("g", 2).requests(cpu=1).suspend(False).label(f"{Y}queue", "root.a")
    result = simulate(node(cpu=2), config(queue("a")), cluster.label("ray.io/gang-scheduling-enabled", gang))
    assert (running(result), result["r-head-0"].queue) == (2, "yunikorn/root.a")
    assert {result[name].started for name in result.nodes} == {started, None}


def test_a_pod_asks_with_its_own_priority_and_not_that_of_its_fellows():
    queues = config(queue("a"), queue("b", guaranteed=2))
    there = [pod("victim", "a").priority(5), pod("driver", "b", app="b").priority(9)]
    for priority, victims in ((0, []), (5, ["victim"])):
        asker = pod("executor", "b", app="b").priority(priority).arrives(1)
        assert evicted(simulate(node(cpu=2), queues, there, asker)) == victims


def test_applications_go_by_the_priority_of_their_pending_pods():
    there = [pod("filler", "a").runs_for(10), pod("driver", "a", app="spark").priority(9).arrives(2)]
    waiting = [pod("other", "a").priority(5).arrives(3), pod("executor", "a", app="spark").arrives(3)]
    result = simulate(node(cpu=2), config(queue("a")), there, waiting)
    assert (result["other"].started, result["executor"].started) == (10, None)


def test_a_reused_application_id_is_a_gang_again():
    def run(name, at):
        return in_task_group(pod(name, "a", app="nightly"), "g", task_group("g", 4)).arrives(at).runs_for(5).replicas(4)

    result = simulate(
        node(cpu=4),
        config(queue("a")),
        run("first", 0),
        pod("x", "a", cpu=2).arrives(50).runs_for(100),
        run("second", 100),
    )
    assert {result[f"second-{index}"].started for index in range(4)} == {150}


def test_a_member_that_succeeds_early_still_counts_towards_its_gang():
    member = in_task_group(pod("m", "a", app="app"), "g", task_group("g", 3))
    members = [member.named("quick").runs_for(2), member.named("slow").arrives(1), member.named("late").arrives(5)]
    result = simulate(node(cpu=3), config(queue("a")), members, pod("next", "a").arrives(6))
    assert (result["late"].started, result["next"].started) == (5, 6)


def test_an_application_keeps_its_queue_when_its_first_pod_ends():
    driver, executors = pod("driver", "a", app="app").runs_for(10), pod("executor", app="app").arrives(1).replicas(3)
    queues = config(queue("a", most=4), queue("default"))
    result = simulate(node(cpu=9), queues, driver, executors, pod("later", "a").arrives(20).replicas(3))
    assert (result["executor-0"].queue, running(result, "later")) == ("yunikorn/root.a", 1)


def test_a_rejected_pod_does_not_hold_up_the_application_of_its_namespace():
    pods = [pod("typo", "prdo", app=""), pod("right", "prod", app="").arrives(600)]
    assert simulate(node(cpu=2), config(queue("prod")), pods)["right"].started == 600


def test_an_edit_of_an_acl_leaves_running_applications_in_their_queue():
    def allowing(user):
        queues = queue("a", guaranteed=4, submitacl=user), queue("b", guaranteed=2, submitacl="*")
        return config(*queues, root={"submitacl": ""})

    pods = [pod("hers", "a", app="hers", user="ann").replicas(4), pod("other", "b").arrives(1).replicas(2)]
    result = simulate(
        node(cpu=4), allowing("ann"), allowing("bob").arrives(100), pods, pod("new", "a", user="ann").arrives(101)
    )
    assert (evicted(result), result["new"].reason) == ([], "ApplicationRejected")


@pytest.mark.parametrize(
    ("partition", "problem"),
    [
        ({"placementrules": [{"name": "fixed", "value": "root.b"}]}, "there is no queue root.b, and create is false"),
        ({"placementrules": [{"name": "fixed", "value": "root"}]}, "root is not a leaf"),
        ({"placementrules": [{"name": "fixed", "value": "root.a.x", "create": True}]}, "would be below a leaf"),
        (
            {
                "limits": [{"users": ["u"], "maxapplications": 1}],
                "root": {"limits": [{"users": ["v"], "maxapplications": 1}]},
            },
            "limits: they differ",
        ),
        ({"data": {"queues.yaml": "partitions: [{name: default}]"}}, "queues: required"),
    ],
)
def test_a_config_that_would_reject_everything_or_lose_a_limit_is_refused(partition, problem):
    with pytest.raises(MoorageError, match=problem):
        simulate(node(cpu=1), config(queue("a"), **partition))


def test_a_native_queue_cannot_join_its_tree():
    native = {"apiVersion": "moorage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "q"}}
    result = simulate(node(cpu=1), config(queue("a")), native | {"spec": {"parent": "yunikorn/root.a"}}, pod("p", "a"))
    assert result["p"].node
    assert "another system's tree" in result.queues["q"].message
