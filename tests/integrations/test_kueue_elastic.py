"""Elastic jobs, and jobs that shrink and grow without being elastic."""

import random

import pytest
from msgspec.structs import replace

from moorage.adapters.testing import NodeBuilder, RayClusterBuilder, RayJobBuilder, TFJobBuilder, simulate
from moorage.adapters.testing.builders import ObjectBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Admit, Evict, Phase
from moorage.core.fold.snapshot import audit
from moorage.core.planning.planner import Planner
from tests.support.foreign import controlled, workload
from tests.support.kueue import (
    VERSION,
    K,
    admission_check,
    checked_by,
    flavor,
    group,
    job,
    kueue_settings,
    priorities,
    queue,
    roomy,
    thing,
)
from tests.support.kueue_mirror import Mirrored
from tests.support.shorthand import evicted, running, started

ELASTIC = f"{K}elastic-job"
WITHIN = {"preemption": {"withinClusterQueue": "LowerOrNewerEqualPriority"}}


def elastic(pods, at=0, name="j", **more):
    made = job(name, pods=pods, at=at, **more).completions(1000).uid(name)
    return made.annotation(ELASTIC, "true")


class Resizing(Mirrored):
    """A scene whose jobs are scaled, and whose Workloads are written."""

    def resize(self, pods, name="j", kind="Job.batch", role="main"):
        found = self.state.objects(kind)[f"default/{name}"]
        roles = tuple(replace(each, count=pods, left=pods) if each.name == role else each for each in found.job.roles)
        self.change(found, job=replace(found.job, roles=roles))
        self.settle()
        assert not audit(self.state, self.policy)

    def granted(self, name="j"):
        assignments = self.status(name)["admission"]["podSetAssignments"]
        return {each["name"]: each["count"] for each in assignments}


def starts(result, name="j"):
    return sorted(started(result, name).values())


def test_it_grows_whole_or_not_at_all_and_its_pods_run_on():
    result = simulate(roomy(), queue("q", 8), elastic(3), elastic(10, at=10))
    assert (starts(result), evicted(result)) == ([0] * 3, [])
    assert "7 more of its pods wait for admission: queue kueue/q could never hold them" in result["j-9"].message
    result = simulate(roomy(), queue("q", 8), elastic(3), elastic(10, at=10), elastic(8, at=20))
    assert (starts(result), evicted(result)) == ([0] * 3 + [20] * 5, [])


def test_its_growth_waits_its_turn_for_quota_and_for_nodes():
    cluster = [NodeBuilder("n").allocatable(cpu=4), flavor(), queue("q", 9)]
    others = [
        job("first", pods=2).runs_for(100),
        job("second", pods=2, at=5).runs_for(100),
        job("third", pods=2, at=15),
    ]
    result = simulate(cluster, elastic(2), others, elastic(4, at=10))
    assert (starts(result), starts(result, "second"), starts(result, "third")) == ([0, 0, 200, 200], [100, 100], [])


def test_what_it_gives_back_goes_to_others_and_must_be_admitted_again():
    other = job("other", pods=3, at=5).runs_for(100)
    result = simulate(roomy(), queue("q", 4), elastic(4), other, elastic(1, at=10), elastic(4, at=20))
    assert (starts(result, "other"), starts(result), evicted(result)) == ([10] * 3, [0, 110, 110, 110], [])


def test_a_job_that_is_not_elastic_cannot_take_back_the_quota_that_it_gave_up():
    plain = job("j", pods=4).completions(100).uid("j")
    edits = [plain.parallelism(1).arrives(10), plain.arrives(30)]
    result = simulate(roomy(), queue("q", 4), plain, edits, job("other", pods=3, at=20))
    assert (running(result, "other"), running(result, "j")) == (3, 0)


def test_it_grows_only_in_the_flavor_that_it_runs_in():
    nodes = [NodeBuilder(name).allocatable(cpu=9).label("pool", name) for name in "ab"]
    flavors = [flavor(name, nodeLabels={"pool": name}) for name in "ab"]
    cluster = [nodes, flavors, queue("q", groups=[group(a=3, b=9)]), job("other", at=1).runs_for(100)]
    result = simulate(cluster, elastic(2), elastic(3, at=10))
    assert (starts(result), set(result.nodes.values())) == ([0, 0, 101], {"a"})


def test_its_growth_preempts_lower_priorities_and_never_its_own_job():
    cluster = [roomy(), priorities(5), queue("q", 4, **WITHIN)]
    sizes = [elastic(2, priority=5), elastic(4, at=10, priority=5)]
    result = simulate(cluster, sizes, job("low", pods=2))
    assert (starts(result), evicted(result)) == ([0, 0, 10, 10], ["low-0", "low-1"])
    result = simulate(cluster, sizes, job("equal", pods=2, priority=5))
    assert (starts(result), evicted(result)) == ([0, 0], [])


def test_it_is_preempted_whole_and_returns_at_its_new_size():
    high = job("high", pods=4, priority=5, at=20).runs_for(50)
    result = simulate(roomy(), priorities(5), queue("q", 4, **WITHIN), elastic(2), elastic(3, at=10), high)
    assert (len(result.evictions), starts(result)) == (3, [70] * 3)


def test_growth_that_can_never_be_admitted_holds_up_no_strict_queue_and_evicts_nobody_for_unreadiness():
    config = kueue_settings(waitForPodsReady={"timeout": "1m", "recoveryTimeout": "1m"})
    cluster = [roomy(), queue("q", 8, queueingStrategy="StrictFIFO")]
    result = simulate(cluster, elastic(3), elastic(10, at=10), job("later", at=20), config=config)
    assert (starts(result), starts(result, "later"), evicted(result)) == ([0] * 3, [20], [])


def test_its_workload_follows_its_size_and_a_restart_goes_on_from_that():
    scene = Resizing(roomy(), queue("q", 4), elastic(2), job("other"))
    scene.settle()
    scene.resume("j")
    scene.resize(4)
    assert (scene.granted(), scene.conditions("j")["ScaleUpPending"]) == ({"main": 2}, ("True", "OverLimit"))
    scene.resize(3)
    scene.restart()
    scene.settle()
    assert (scene.granted(), scene.workload("j")["spec"]["podSets"][0]["count"]) == ({"main": 3}, 3)
    assert "ScaleUpPending" not in scene.conditions("j")
    scene.resize(4)
    assert (scene.job("j").phase, scene.granted(), len(scene.all("Workload"))) == (Phase.ADMITTED, {"main": 3}, 2)


def test_it_does_not_grow_past_its_admission_checks():
    scene = Resizing(roomy(), admission_check("a"), queue("q", 9, **checked_by("a")), elastic(2))
    scene.settle()
    scene.answer("j", "a", "Ready")
    scene.settle()
    scene.resume("j")
    scene.resize(3)
    assert (scene.job("j").phase, scene.granted()) == (Phase.ADMITTED, {"main": 2})
    assert "the admission check a has passed only" in str(scene.status("j")["conditions"])


def test_kueues_slices_are_taken_over():
    def slice_of(name, pods, **status):
        made = controlled(workload(name, pods=pods), "Job", "j", "batch/v1", "j").annotation(ELASTIC, "true")
        return made.merge({"status": status}).build()

    def admission(pods):
        assignment = {"name": "main", "count": pods, "flavors": {"cpu": "any"}, "resourceUsage": {"cpu": str(pods)}}
        return {"clusterQueue": "q", "podSetAssignments": [assignment]}

    replaced = {"type": "Finished", "status": "True", "reason": "WorkloadSliceReplaced"}
    scene = Resizing(roomy(), queue("q", 4), elastic(4))
    scene.resume("j")
    scene.publish(slice_of("c", 1, admission=admission(1), conditions=[replaced]))
    scene.publish(slice_of("b", 2, admission=admission(2)))
    scene.publish(slice_of("a", 4))
    scene.settle()
    assert not audit(scene.state, scene.policy)
    assert {each["metadata"]["name"]: each["spec"]["podSets"][0]["count"] for each in scene.all("Workload")} == {
        "b": 4,
        "c": 1,
    }
    assert scene.job("j").admission_status.stop is None


@pytest.mark.parametrize("seed", range(6))
def test_random_scaling_oversells_nothing_and_leaves_nothing_waiting_that_fits(seed):
    rng, names = random.Random(seed), "abcd"
    jobs = [elastic(1, name=name, priority=5 * (name == "a")) for name in names]
    scene = Resizing(NodeBuilder("n").allocatable(cpu=10), flavor(), priorities(0, 5), queue("q", 8, **WITHIN), jobs)
    sizes = dict.fromkeys(names, 1)
    for _ in range(25):
        scene.now += 1
        sizes[name := rng.choice(names)] = rng.randint(1, 6)
        if rng.random() < 0.15:
            scene.restart()
        scene.resize(sizes[name], name)
        assert not list(Planner(scene.policy).plan(scene.state, scene.now))
        granted = {name: scene.granted(name)["main"] for name in names if scene.job(name).phase is Phase.ADMITTED}
        free = 8 - sum(granted.values())
        assert free >= 0
        assert all(size == granted.get(name) or size - granted.get(name, 0) > free for name, size in sizes.items())
    events = [record.event for record in scene.records]
    assert any(isinstance(each, Admit) and each.workload.endswith("+more") for each in events)
    assert all(each.ground == "Preempted" for each in events if isinstance(each, Evict))


def ray(builder):
    sized = builder.workers("w", 1, least=0, most=9).requests(cpu=1).autoscaling().queue("q")
    return sized.annotation(ELASTIC, "true").uid("r")


CPU_ONLY = kueue_settings(resources={"quotaCheckStrategy": "IgnoreUndeclared"})


def test_rays_autoscaler_is_charged_and_its_workers_are_gated():
    sizes = [ray(RayClusterBuilder("r")).workers("w", count, least=0, most=9) for count in (1, 3, 2)]
    edits = [each.requests(cpu=1).arrives(10 * at) for at, each in enumerate(sizes)]
    result = simulate(roomy(), queue("q", 4), edits, config=CPU_ONLY)
    assert (starts(result, "r"), evicted(result)) == ([0, 0, 20], [])
    assert result.queues["kueue/q"].allocated["cpu"] == "3500m"


def test_a_ray_job_has_the_size_of_its_cluster():
    made = ray(RayJobBuilder("r")).submission_mode("HTTPMode").merge({"status": {"rayClusterName": "its"}})
    scene = Resizing(roomy(), queue("q", 5), made, policy=policy_with(CPU_ONLY))
    scene.settle()
    found = scene.state.objects("RayJob.ray.io")["default/r"]
    scene.change(found, job=replace(found.job, suspended=False))
    scene.add(controlled(ray(RayClusterBuilder("its")).uid("its"), "RayJob", "r", "ray.io/v1", "r"))
    for workers, granted in ((3, 3), (4, 3), (0, 0), (2, 2)):
        scene.resize(workers, "its", "RayCluster.ray.io", "w")
        assert scene.granted("r") == {"head": 1, "w": granted}


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (TFJobBuilder("j").replicas("Worker", 1).queue("q").annotation(ELASTIC, "true"), "is only for a Job"),
        (elastic(2).annotation(f"{K}job-min-parallelism", "1"), "cannot go with"),
        (elastic(2).annotation(ELASTIC, "yes"), 'must be "true" or "false"'),
    ],
)
def test_a_job_that_cannot_be_elastic_says_why(made, message):
    result = simulate(roomy(), queue("q", 4), made)
    assert message in result[next(iter(result.nodes))].message


def asking(made, kind, value="rack"):
    return made.template({"metadata": {"annotations": {f"{K}podset-{kind}-topology": value}}})


def racks():
    nodes = [NodeBuilder(name).allocatable(cpu=3).label("rack", name).label("pool", "tas") for name in "ab"]
    levels = thing(VERSION, "Topology", "t", spec={"levels": [{"nodeLabel": "rack"}]})
    flavors = [flavor("tas", topologyName="t", nodeLabels={"pool": "tas"}), flavor("plain")]
    return [nodes, levels, flavors, queue("q", groups=[group(tas=9, plain=9)])]


def test_it_grows_within_its_domain_though_its_queue_has_a_flavor_without_topology():
    sizes = [asking(elastic(pods, at=at), "required") for pods, at in ((2, 0), (4, 10), (3, 20))]
    result = simulate(racks(), sizes)
    assert (starts(result), result.nodes["j-2"]) == ([0, 0, 20], "a")


def test_a_domain_that_it_could_not_keep_to_is_refused():
    result = simulate(racks(), asking(elastic(2), "preferred"))
    assert f"cannot go with {K}podset-preferred-topology" in result["j-0"].message
    cluster = ray(RayClusterBuilder("r")).workers("w", 0, least=0, most=9).requests(cpu=1).build()
    cluster["spec"]["workerGroupSpecs"][0]["template"]["metadata"] = {
        "annotations": {f"{K}podset-required-topology": "rack"}
    }
    result = simulate(racks(), ObjectBuilder(cluster), config=CPU_ONLY)
    assert "w must start with at least one pod" in result["r-head-0"].message


def test_it_is_admitted_anew_if_it_grows_while_it_waits_for_its_checks():
    scene = Resizing(roomy(), admission_check("a"), queue("q", 9, **checked_by("a")), elastic(2))
    scene.settle()
    scene.resize(4)
    assert (scene.granted(), scene.checks("j")["a"]["state"]) == ({"main": 4}, "Pending")
