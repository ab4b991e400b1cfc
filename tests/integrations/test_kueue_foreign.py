"""Workloads that others make, jobs that take them over, and AppWrappers."""

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, TFJobBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Phase
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.building import wait_cause
from moorage.core.fold.jobs.desired import pods_to_delete
from moorage.core.fold.snapshot import audit
from tests.support.foreign import WRAPPER, controlled, template, workload, wrapper
from tests.support.kueue import K, flavor, job, kueue_settings, priorities, queue, roomy, thing
from tests.support.scene import Scene
from tests.support.shorthand import evicted, started

WITHIN = {"preemption": {"withinClusterQueue": "LowerPriority"}}


def runs_for(builder, seconds):
    return builder.annotation("moorage.dev/simulate-runtime", str(seconds))


def phases(scene):
    assert not audit(scene.state, scene.policy)
    return {each.resolved.id.name: each.phase for each in scene.state.jobs.values() if each.resolved.terms.queue}


def condition(kind, reason="Set"):
    listed = [{"type": kind, "status": "True", "reason": reason, "lastTransitionTime": "1970-01-01T00:00:00Z"}]
    return {"status": {"conditions": listed}}


def labelled_pod(name, cpu=1):
    pod = PodBuilder(name).requests(cpu=cpu).scheduler("default-scheduler").on("big")
    return pod.label(f"{K}podset", "main").annotation(f"{K}workload", "w")


def test_a_workload_with_no_job_holds_quota_until_it_finishes():
    result = simulate(roomy(), queue("q", 2), runs_for(workload("w", pods=2), 100), job("j", at=1))
    assert started(result) == {"w-0": 0, "w-1": 0, "j-0": 100}


@pytest.mark.parametrize(
    "done", [condition("Finished"), {"status": {"reclaimablePods": [{"name": "main", "count": 1}]}}]
)
def test_its_controller_says_when_it_needs_less(done):
    made = controlled(workload("w", pods=2)).uid("w")
    scene = Scene(roomy(), queue("q", 2), made)
    scene.plan()
    scene.add(job("j"))
    scene.plan()
    assert phases(scene) == {"w": Phase.ADMITTED, "j": Phase.WAITING}
    scene.add(made.merge(done))
    scene.plan()
    assert phases(scene)["j"] is Phase.ADMITTED


def test_its_own_priority_and_minimum_count_are_honoured():
    high = runs_for(workload("w", pods=9, priority=5, minCount=1), 10).arrives(5)
    scene = Scene(roomy(), queue("q", 2, **WITHIN), job("j", pods=2))
    scene.plan()
    scene.add(high)
    scene.plan()
    assert scene.state.jobs["default/Workload/w"].admission_status.grants[0].count == 2
    assert phases(scene)["j"] is Phase.WAITING


@pytest.mark.parametrize(("make", "deleted"), [(controlled, []), (lambda each: each, ["p"])])
def test_its_pods_take_the_room_that_it_held_and_keep_its_quota_until_they_have_gone(make, deleted):
    cluster = [NodeBuilder("big").allocatable(cpu=2), flavor(), priorities(9), queue("q", 2, **WITHIN)]
    scene = Scene(cluster, make(workload("w")))
    scene.plan()
    scene.add(labelled_pod("p"), job("beside", priority=9))
    scene.plan()
    assert phases(scene) == {"w": Phase.ADMITTED, "beside": Phase.ADMITTED}
    scene.add(job("high", priority=9))
    scene.plan()
    assert (phases(scene)["w"], phases(scene)["high"]) == (Phase.STOPPING, Phase.WAITING)
    assert [pod.name for pod in pods_to_delete(scene.state.jobs["default/Workload/w"], scene.state)] == deleted
    scene.delete(scene.pod("p"))
    scene.plan()
    assert phases(scene)["high"] is Phase.ADMITTED


@pytest.mark.parametrize(
    "mirror",
    [
        controlled(workload("w"), "Job", "gone", "batch/v1"),
        controlled(workload("w"), "Pod", "gone", "v1"),
        workload("w").label(f"{K}job-uid", "orphaned"),
    ],
)
def test_a_workload_that_mirrors_a_job_is_none_itself(mirror):
    assert phases(Scene(roomy(), queue("q", 2), mirror, labelled_pod("p"))) == {}


@pytest.mark.parametrize("names", [JobBuilder.prebuilt_workload_label, JobBuilder.prebuilt_workload_annotation])
def test_a_job_takes_over_the_quota_and_the_nodes_of_its_prebuilt_workload(names):
    cluster = [NodeBuilder("n").allocatable(cpu=2), flavor(), priorities(9), queue("q", 9)]
    rivals = [job("older", pods=2, priority=9, at=5), PodBuilder("native").requests(cpu=1).arrives(5)]
    result = simulate(cluster, workload("w", pods=2), rivals, names(job("j", pods=2, at=10), "w").scheduler())
    assert (started(result), evicted(result)) == ({"j-0": 10, "j-1": 10}, [])
    assert result.queues["kueue/q"].allocated["cpu"] == "2"


def test_a_job_waits_for_its_prebuilt_workload_and_goes_by_that_ones_queue_and_priority():
    later = workload("w", queue="other", priority=5).arrives(10)
    prebuilt = job("j").prebuilt_workload_label("w").workload_priority_class("only-on-the-manager")
    result = simulate(roomy(), queue("q", 9), queue("other", 1, **WITHIN), job("low", queue="other"), prebuilt, later)
    assert (result["j-0"].started, result["j-0"].queue, evicted(result)) == (10, "kueue/other", ["low-0"])


def test_a_pod_group_takes_over_its_prebuilt_workload():
    pod = PodBuilder("p").requests(cpu=1).label(f"{K}queue-name", "q").label(f"{K}pod-group-name", "g").arrives(5)
    pod = pod.annotation(f"{K}pod-group-total-count", "2").annotation(f"{K}role-hash", "main")
    result = simulate(
        roomy(), queue("q", 2), workload("w", pods=2), pod.label(f"{K}prebuilt-workload-name", "w").replicas(2)
    )
    assert started(result) == {"p-0": 5, "p-1": 5}


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([], "there is no prebuilt Workload w"),
        ([workload("w")], "is for the pods 1 of main, and it has 2 of main"),
        ([workload("w", pods=2), job("first", pods=2).prebuilt_workload_label("w")], "belongs to Job first"),
        ([workload("w", pods=2).merge(condition("Finished"))], "its Workload w has finished"),
        ([workload("w", pods=2).merge(condition("DeactivationTarget"))], "is to be deactivated"),
    ],
)
def test_a_job_that_cannot_have_its_prebuilt_workload_says_why(others, message):
    result = simulate(roomy(), queue("q", 9), others, job("j", pods=2, at=1).prebuilt_workload_label("w"))
    assert result["j-0"].started is None
    assert message in result["j-0"].message


def test_a_small_prebuilt_workload_buys_no_large_job_its_way_past_the_quota():
    result = simulate(roomy(), queue("q", 2), workload("w"), job("j", cpu=8, at=1).prebuilt_workload_label("w"))
    assert started(result) == {}


def test_a_service_cannot_have_a_prebuilt_workload():
    service = thing("apps/v1", "StatefulSet", "s", "default", spec={"template": template()})
    with pytest.raises(MoorageError, match="is not admitted as one job"):
        simulate(roomy(), queue("q", 2), service.label(f"{K}queue-name", "q").label(f"{K}prebuilt-workload-name", "w"))


def plain(name, pods=1):
    return JobBuilder(name).parallelism(pods).completions(pods).requests(cpu=1).grace(0).suspend(False)


def test_an_app_wrapper_is_admitted_whole_in_its_flavor():
    nodes = [NodeBuilder(name).allocatable(cpu=9).label("pool", name) for name in "ab"]
    solver = thing("example.com/v1", "Solver", "s", spec={"groups": [{"pod": template()}]})
    wrapped = wrapper("aw", plain("x", 2), (solver, [{"path": "template.spec.groups[0].pod", "replicas": 1}]))
    result = simulate(nodes, flavor(nodeLabels={"pool": "b"}), queue("q", 3), job("j").runs_for(50), wrapped.arrives(1))
    assert started(result, "aw") == {"aw-aw-0-0": 50, "aw-aw-0-1": 50, "aw-aw-1-0": 50}
    assert set(result.nodes.values()) == {"b"}


def test_declaring_fewer_pods_than_a_component_has_saves_no_quota():
    declared = (plain("x", 5), [{"path": "template.spec.template", "replicas": 1}])
    assert started(simulate(roomy(), queue("q", 3), wrapper("aw", declared))) == {}


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ((plain("x"), [{"path": "spec.template"}]), r"podSets\[0\].path: expected a path"),
        ((plain("x"), [{"path": "template.spec"}]), "it leaves out"),
        (thing("v1", "ConfigMap", "c"), "none of its components has podSets"),
    ],
)
def test_an_app_wrapper_whose_pods_are_unknown_is_refused(component, message):
    with pytest.raises(MoorageError, match=message):
        simulate(roomy(), queue("q", 3), wrapper("aw", component))


def test_the_components_of_an_admitted_app_wrapper_are_not_queued_again():
    scene = Scene(roomy(), queue("q", 1), queue("default", 9), wrapper("aw", plain("x")).uid("aw"))
    scene.plan()
    injected = {"workload.codeflare.dev/appwrapper": "aw", f"{K}podset": "aw-0"}
    child = controlled(plain("x").queue("q").uid("x"), "AppWrapper", "aw", WRAPPER, "aw")
    pod = controlled(PodBuilder("x-0").requests(cpu=1).on("big"), "Job", "x", "batch/v1", "x")
    scene.add(child.template({"metadata": {"labels": injected}}), pod.merge({"metadata": {"labels": injected}}))
    assert phases(scene) == {"aw": Phase.ADMITTED}
    assert not scene.state.objects("Job.batch")["default/x"].job.suspended
    assert scene.state.members["default/x-0"].charges == ((("kueue/any", "cpu"), 1000),)
    assert not scene.state.jobs["default/AppWrapper/aw"].expected


def test_the_components_of_an_app_wrapper_without_a_queue_are_jobs_of_their_own():
    gang = TFJobBuilder("t").replicas("Worker", 3).requests(cpu=1).scheduler()
    node, queued = NodeBuilder("n").allocatable(cpu=2), plain("x").queue("q")
    assert started(simulate(node, flavor(), queue("q", 1), wrapper("aw", gang, queued, queue=None))) == {"x-0": 0}


@pytest.mark.parametrize(("uid", "queued"), [("u", ["w"]), ("another", ["w", "x"])])
def test_a_job_that_an_outside_controller_makes_for_its_workload_is_not_queued_again(uid, queued):
    policy = policy_with(kueue_settings(integrations={"externalFrameworks": ["Solver.v1.example.com"]}))
    keys = {"labels": {f"{K}podset": "main"}, "annotations": {f"{K}workload": "w"}}
    child = controlled(plain("x").queue("q").template({"metadata": keys}), uid=uid)
    scene = Scene(roomy(), queue("q", 1), controlled(workload("w")), child, policy=policy)
    assert sorted(phases(scene)) == queued
    assert not scene.state.objects("Job.batch")["default/x"].job.suspended


def test_an_unreadable_workload_says_so():
    scene = Scene(roomy(), queue("q", 2), workload("w"))
    scene.change(scene.state.objects("Workload.kueue.x-k8s.io")["default/w"], job=None, body=None, problem="it is odd")
    assert "it is odd" in wait_cause(scene.state.jobs["default/Workload/w"], scene.state).message


def test_a_workload_cannot_take_back_the_pods_that_it_has_called_reclaimable():
    made = controlled(workload("w", pods=4)).uid("w")
    scene = Scene(roomy(), queue("q", 4), made)
    scene.plan()
    scene.add(made.merge({"status": {"reclaimablePods": [{"name": "main", "count": 3}]}}), job("j", pods=3))
    scene.plan()
    scene.add(made)
    scene.plan()
    assert phases(scene) == {"w": Phase.WAITING, "j": Phase.ADMITTED}


def test_a_pod_that_the_webhook_has_gated_is_queued_by_itself_whichever_workload_it_names():
    pod = PodBuilder("p").requests(cpu=1).label(f"{K}podset", "main").annotation(f"{K}workload", "w")
    assert started(simulate(roomy(), queue("q", 2), workload("w"), pod.label(f"{K}queue-name", "q"))) == {"p": 0}


def test_an_app_wrappers_labels_alone_do_not_keep_a_job_out_of_the_default_queue():
    injected = {"workload.codeflare.dev/appwrapper": "none", f"{K}podset": "main"}
    made = plain("x", 3).template({"metadata": {"labels": injected}})
    assert phases(Scene(roomy(), queue("default", 2), made)) == {"x": Phase.WAITING}
