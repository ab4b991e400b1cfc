import pytest

from moorage.adapters.testing import JobBuilder, RayJobBuilder, TFJobBuilder, simulate
from moorage.integrations.kai.queues import Part, divide
from moorage.integrations.kai.status import statuses
from tests.support.dialects import OWNER, kai_group, kai_pod, kai_queue, node, priority_class
from tests.support.kueue import thing
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

LEVELS = thing(
    "kai.scheduler/v1alpha1", "Topology", "t", spec={"levels": [{"nodeLabel": "zone"}, {"nodeLabel": "rack"}]}
)
IN_A_RACK = {"topology": "t", "requiredTopologyLevel": "rack"}


def backlog(queue, count, at=0):
    return kai_pod(queue, queue).arrives(at).replicas(count)


def gang(name, size, queue="q", at=0, **spec):
    return [kai_group(name, size, queue, **spec), *kai_pod(name, group=name).arrives(at).replicas(size)]


@pytest.mark.parametrize(
    ("total", "parts", "amounts"),
    [
        (20, [(20, 4, 100, 1), (20, 4, 100, 2), (2, 6, 100, 1)], [7, 11, 2]),
        (20, [(3, 0, 100, 1), (20, 0, 100, 1), (20, 0, 100, 2)], [3, 6, 11]),
        (16, [(12, 2, 200, 1), (12, 2, 100, 1)], [12, 4]),
        (4, [(9, 3, 100, 1), (9, 3, 100, 1)], [3, 3]),
        (4, [(9, 1, 100, 0), (1, 0, 100, 1)], [1, 1]),
    ],
    ids=["example 1", "example 2", "example 3", "quotas are not scaled down", "no weight"],
)
def test_division(total, parts, amounts):
    assert divide(total, [Part(*part) for part in parts]) == amounts


def test_past_usage_is_set_against_the_weights():
    assert divide(12, [Part(12, 0, 100, 1, used) for used in (0.75, 0.25)], past_weight=1) == [3, 9]


def test_the_queue_that_would_use_the_least_of_its_share_goes_first():
    queues = [kai_queue("a", 3), kai_queue("b", 4)]
    assert simulate(node(gpus=4), queues, kai_pod("a", "a", 3), kai_pod("b", "b", 2)).nodes == {"a": None, "b": "n"}


def test_example_1_as_it_is_scheduled():
    queues = [kai_queue("a", 4), kai_queue("b", 4, weight=2), kai_queue("c", 6)]
    result = simulate(node(gpus=20), queues, backlog("a", 20), backlog("b", 20), backlog("c", 2))
    assert ([running(result, name) for name in "abc"], result.evictions) == ([7, 11, 2], ())


@pytest.mark.parametrize(("size", "victims"), [(3, 3), (5, 0)])
def test_example_4_reclaim_stays_within_the_fair_share(size, victims):
    result = simulate(node(gpus=8), kai_queue("a", 4), kai_queue("b", 4), backlog("a", 8), gang("g", size, "b", at=1))
    assert (len(result.evictions), running(result, "g")) == (victims, victims)


def test_units_and_an_omitted_limit():
    resources = {"cpu": {"quota": 0, "limit": 1500}, "memory": {"quota": 0, "limit": 100}}
    queue = thing("scheduling.run.ai/v2", "Queue", "q", spec={"resources": resources})
    asks = {"a": {"cpu": "1500m", "memory": "100M"}, "b": {"cpu": "1m"}, "c": {"memory": 1}, "d": {"gpus": 1}}
    result = simulate(
        node(cpu=9, memory="1Gi", gpus=8),
        queue,
        (kai_pod(name, gpus=0).requests(**each) for name, each in asks.items()),
    )
    assert [result[name].reason for name in asks] == [None, "OverLimit", "OverLimit", "OverLimit"]


@pytest.mark.parametrize(
    ("change", "started"),
    [
        (lambda pod: pod, 3),
        (lambda pod: pod.label("priorityClassName", "build"), 1),
        (lambda pod: pod.priority_class("mine"), 1),
        (lambda pod: pod.label("priorityClassName", "nonsense"), 3),
        (lambda pod: pod.label("kai.scheduler/preemptibility", "non-preemptible"), 1),
        (
            lambda pod: pod.label("priorityClassName", "inference").label(
                "kai.scheduler/preemptibility", "preemptible"
            ),
            3,
        ),
    ],
)
def test_non_preemptible_work_stays_within_the_quota_of_each_queue_above_it(change, started):
    queues = [kai_queue("top", 1), kai_queue("q", 2, parentQueue="top")]
    result = simulate(node(gpus=8), priority_class("mine", 100), queues, map(change, backlog("q", 3)))
    assert running(result) == started
    assert {result[pod].reason for pod in result.nodes} <= {None, "NonPreemptibleOverQuota"}


def test_preemption_within_a_queue_spares_what_is_not_preemptible():
    pods = [kai_pod(name).label("priorityClassName", name) for name in ("train", "build")]
    urgent = kai_pod("urgent").label("priorityClassName", "inference").arrives(1).replicas(2)
    assert evicted(simulate(node(gpus=2), kai_queue("q", 9), pods, urgent)) == ["train"]


@pytest.mark.parametrize(("asker", "time"), [("a1", 10), ("a2", 20), ("b", 30)])
def test_minimum_runtimes(asker, time):
    top = kai_queue("a", 1 if asker != "b" else 0, reclaimMinRuntime="30s", preemptMinRuntime="10s")
    queues = [
        top,
        kai_queue("a1", parentQueue="a", reclaimMinRuntime="20s"),
        kai_queue("a2", 1, parentQueue="a"),
        kai_queue("b", 1),
    ]
    urgent = kai_pod("urgent", asker).label("priorityClassName", "build-preemptible").arrives(1)
    assert [each.time for each in simulate(node(gpus=1), queues, kai_pod("p", "a1"), urgent).evictions] == [time]


def test_the_owners_keys_go_before_the_pods():
    job = JobBuilder("j").parallelism(3).requests(gpus=1).suspend(False).label("kai.scheduler/queue", "owner")
    job = job.template({"metadata": {"labels": {"kai.scheduler/queue": "pod"}}})
    legacy = kai_pod("old", "", gpus=0).label("project", "p").label("kai.scheduler/node-pool", "x")
    result = simulate(node(gpus=2), kai_queue("owner"), job, legacy, kai_pod("plain", "", gpus=0))
    assert (running(result, "j"), [result[pod].queue for pod in ("j-0", "old", "plain")]) == (
        2,
        ["kai/owner", "kai/p-x", "kai/default-queue"],
    )


@pytest.mark.parametrize(
    "job", [TFJobBuilder("j").replicas("Worker", 3), RayJobBuilder("j").workers("g", 1)], ids=["TFJob", "RayJob"]
)
def test_the_grouper_makes_a_gang_of_a_job(job):
    job = job.requests(gpus=1).suspend(False).label("kai.scheduler/queue", "q")
    assert [running(simulate(node(gpus=gpus), kai_queue("q"), job)) for gpus in (2, 3)] == [0, 3]


def test_a_deployment_is_inference():
    template = {"metadata": {"labels": {"a": "b"}}, "spec": kai_pod("p").build()["spec"]}
    web = thing("apps/v1", "Deployment", "web", "default", spec={"replicas": 2, "template": template})
    result = simulate(node(gpus=8), kai_queue("q", 1), web.label("kai.scheduler/queue", "q"))
    assert [result[pod].reason for pod in result.nodes] == [None, "NonPreemptibleOverQuota"]


def test_subgroups_each_have_a_minimum_and_a_topology():
    nodes = [
        node(f"{rack}{at}", gpus=1).label("zone", "z").label("rack", rack)
        for rack, size in zip("abc", (1, 2, 2), strict=True)
        for at in range(size)
    ]
    subgroups = [
        {"name": "all"},
        *({"name": name, "minMember": 2, "parent": "all", "topologyConstraint": IN_A_RACK} for name in "xy"),
    ]
    pods = [kai_pod(name, group="g").label("kai.scheduler/subgroup-name", name).replicas(2) for name in "xy"]
    given = [nodes, LEVELS, kai_queue("q"), kai_group("g", subGroups=subgroups)]
    result = simulate(given, pods, kai_pod("stray", group="g"))
    assert sorted("".join(result[f"{name}-{at}"].node[0] for at in (0, 1)) for name in "xy") == ["bb", "cc"]
    assert "must name a subgroup" in result["stray"].message
    assert running(simulate(given, pods[0])) == 0


def test_a_domain_is_told_by_all_the_levels_above_it():
    nodes = [node(zone, gpus=1).label("zone", zone).label("rack", "r") for zone in "ab"]
    job = TFJobBuilder("j").replicas("Worker", 2).requests(gpus=1).suspend(False).label("kai.scheduler/queue", "q")
    job = job.annotation("kai.scheduler/topology", "t").annotation("kai.scheduler/topology-required-placement", "rack")
    assert running(simulate(nodes, LEVELS, kai_queue("q"), job, gang("g", 2, topologyConstraint=IN_A_RACK))) == 0
    assert simulate(nodes, kai_queue("q"), job)["j-worker-0"].message == "there is no Topology t"


@pytest.mark.parametrize(("priority", "reasons"), [("train", ["Consolidated"]), ("build", [])])
def test_consolidation_is_on_for_what_is_preemptible(priority, reasons):
    spread = [kai_pod(name, "a").owner(OWNER).on(name) for name in "mn"]
    whole = kai_pod("whole", gpus=2).label("priorityClassName", priority)
    result = simulate(node("m", gpus=2), node("n", gpus=2), kai_queue("a", 2), kai_queue("q", 2), spread, whole)
    assert [each.reason for each in result.evictions] == reasons


@pytest.mark.parametrize(("after", "times"), [("1m", [60]), (None, [])])
def test_a_stale_gang_is_evicted(after, times):
    config = {"plugins": {"kai": {"settings": {"staleAfter": after}}}}
    result = simulate(
        node(gpus=1), kai_queue("q"), kai_group("g", 2), kai_pod("half", group="g").on("n"), config=config
    )
    assert [each.time for each in result.evictions] == times


def test_gpus_are_packed_and_a_lack_of_them_is_worded_as_it_words_it():
    nodes = [node("a", gpus=8, memory="1Gi"), node("b", gpus=2, memory="8Gi")]
    result = simulate(nodes, kai_queue("q"), kai_pod("p"), kai_pod("big", gpus=9).requests(memory="4Gi"))
    assert result["p"].node == "b"
    assert result["big"].message == (
        "no nodes with enough resources were found: 1 node(s) didn't have enough resources: memory. \n"
        "2 node(s) didn't have enough resources: GPUs."
    )


def test_status():
    queues = [kai_queue("top", 1), kai_queue("q", 1, limit=2, parentQueue="top")]
    firm = [kai_group("firm", priorityClassName="build"), kai_pod("firm", group="firm").on("n")]
    scene = Scene(node(gpus=8), queues, firm, gang("big", 2), gang("lost", 1, "nowhere"))
    scene.plan()
    shown = {patch.name: patch.body for patch in statuses(scene.planner.view(scene.state))}
    one, three = ({"nvidia.com/gpu": count} for count in "13")
    assert shown["top"] == {"childQueues": ["q"], "allocated": one, "allocatedNonPreemptible": one, "requested": three}
    assert shown["firm"] == {
        "resourcesStatus": dict.fromkeys(("allocated", "allocatedNonPreemptible", "requested"), one),
        "schedulingConditions": [],
    }
    assert [shown[name]["schedulingConditions"][0]["reasons"][0]["reason"] for name in ("big", "lost")] == [
        "OverLimit",
        "QueueDoesNotExist",
    ]


@pytest.mark.parametrize("quota", [4, 8, -1])
def test_a_reclaim_compares_only_the_queues_where_the_paths_part(quota):
    teams = [kai_queue(name, quota, parentQueue="da") for name in ("a1", "a2")]
    queues = [kai_queue("da", 4), kai_queue("db", 4), kai_queue("b", 4, parentQueue="db"), *teams]
    result = simulate(node(gpus=8), queues, backlog("a1", 4), backlog("a2", 4), backlog("b", 4, at=1))
    assert (len(evicted(result)), running(result, "b")) == (4, 4)


@pytest.mark.parametrize("pool", ["blue", ""])
def test_each_node_pool_is_divided_among_its_own_queues(pool):
    def inside(each, name=pool):
        return each.label("kai.scheduler/node-pool", name) if name else each

    other = "" if pool else "blue"
    nodes = [inside(node("small", gpus=4)), inside(node("idle", gpus=20), other)]
    queues = [inside(kai_queue("a")), inside(kai_queue("b", weight=3)), inside(kai_queue("c"), other)]
    pods = [map(inside, backlog("a", 6)), map(inside, backlog("b", 6, at=1)), inside(kai_pod("stray", "c"))]
    result = simulate(nodes, queues, pods)
    assert (running(result, "a"), running(result, "b"), set(result.nodes.values())) == (1, 3, {"small", None})
    assert result["stray"].message.startswith(f"queue c is in node pool {other or 'default'}")
