"""Admission checks whose controllers are other programs."""

import copy

import pytest

from moorage.adapters.testing import PodBuilder
from moorage.core.api import Grant, Phase, get_path
from moorage.core.fold.jobs.building import wait_cause
from moorage.core.fold.jobs.desired import pods_to_ungate
from moorage.core.fold.jobs.mutations import start, stop
from moorage.core.fold.snapshot import audit
from tests.integrations.test_kueue_objects import status_of
from tests.support.kueue import K, admission_check, checked_by, flavor, group, job, priorities, queue, roomy
from tests.support.kueue_mirror import Mirrored
from tests.support.scene import default_policy

UPDATE = {"name": "main", "annotations": {"ticket": "7"}, "nodeSelector": {"zone": "a"}}


def reserved(*jobs, checks=("a",), **spec):
    scene = Mirrored(roomy(), priorities(1), [admission_check(name) for name in checks])
    scene.now = 100.5
    scene.add(queue("q", 1, **checked_by(*checks), **spec), jobs or job("j"))
    scene.settle()
    return scene


def answered(scene, *answer, **fields):
    scene.answer("j", *answer, **fields)
    scene.settle()
    assert not audit(scene.state, scene.policy)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_job_holds_its_quota_and_starts_once_every_check_is_ready(restarts):
    scene = reserved(job("j"), job("later"), checks=("a", "b"))
    answered(scene, "a", "Ready", podSetUpdates=[UPDATE])
    if restarts:
        scene.restart()
        scene.settle()
    assert (scene.starts("j"), scene.job("later").phase) == (False, Phase.WAITING)
    assert scene.conditions("j")["Admitted"] == ("False", "UnsatisfiedAdmissionChecks")
    assert wait_cause(scene.job("j"), scene.state).message.endswith("check(s) b")
    for kind in ("ClusterQueue", "LocalQueue"):
        shown = status_of(scene, "q", kind)
        assert (shown["reservingWorkloads"], shown["admittedWorkloads"]) == (1, 0)
        assert [shown[key][0]["resources"][0]["total"] for key in ("flavorsReservation", "flavorsUsage")] == ["1", "0"]
    answered(scene, "b", "Ready")
    if restarts:
        scene.restart()
    assert (scene.starts("j"), scene.conditions("j")["Admitted"][0]) == (True, "True")
    (grant,) = scene.job("j").admission_status.grants
    assert (grant.annotations, grant.node_labels) == ({"ticket": "7"}, {"zone": "a"})


def test_no_time_limit_or_readiness_timeout_runs_during_the_checks():
    scene = reserved(job("j").label(f"{K}max-exec-time-seconds", "60"))
    scene.now = 10_000
    answered(scene, "a", "Ready")
    scene.now = 10_059
    scene.settle()
    assert scene.starts("j")
    scene.now = 10_060
    scene.settle()
    assert scene.workload("j")["spec"]["active"] is False


@pytest.mark.parametrize("restarts", [False, True])
def test_a_retry_frees_the_quota_for_as_long_as_it_says_and_resets_all_checks(restarts):
    scene = reserved(checks=("a", "b"))
    answered(scene, "b", "Ready", podSetUpdates=[UPDATE])
    answered(scene, "a", "Retry", requeueAfterSeconds=50)
    assert scene.conditions("j")["Evicted"] == ("True", "AdmissionCheck")
    assert [
        (each["state"], each.get("retryCount"), "podSetUpdates" in each) for each in scene.checks("j").values()
    ] == [
        ("Pending", 1, False),
        ("Pending", None, False),
    ]
    if restarts:
        scene.restart()
    for scene.now, phase in ((149, Phase.WAITING), (150, Phase.ADMITTED)):
        scene.settle()
        assert (scene.job("j").phase, scene.starts("j")) == (phase, False)


def test_an_answer_to_one_reservation_does_not_count_for_the_next_in_the_same_second():
    scene = reserved(preemption={"withinClusterQueue": "LowerPriority"})
    answered(scene, "a", "Ready")
    scene.add(job("urgent", priority=1))
    scene.plan()
    scene.delete(scene.state.objects("Job.batch")["default/urgent"])
    scene.plan()
    assert not scene.starts("j")
    scene.settle()
    assert (scene.job("j").phase, scene.starts("j"), scene.checks("j")["a"]["state"]) == (
        Phase.ADMITTED,
        False,
        "Pending",
    )


def test_a_rejection_wins_and_deactivates_the_workload_until_somebody_activates_it():
    scene = reserved(checks=("a", "b"))
    scene.answer("j", "a", "Retry")
    answered(scene, "b", "Rejected", message="no budget")
    assert (scene.workload("j")["spec"]["active"], scene.conditions("j")["Evicted"][1]) == (False, "Deactivated")
    assert "no budget" in scene.checks("j")["b"]["message"]
    scene.workload("j")["spec"]["active"] = True
    scene.publish(scene.workload("j"))
    scene.settle()
    assert (scene.job("j").phase, scene.starts("j")) == (Phase.ADMITTED, False)


@pytest.mark.parametrize(
    ("own", "other", "says"),
    [({}, {"ticket": "8"}, "second value for ticket"), ({"zone": "b"}, {}, "contradicts its own")],
)
def test_updates_that_contradict_each_other_or_the_job_deactivate_it(own, other, says):
    selector = {"spec": {"template": {"spec": {"nodeSelector": own}}}}
    scene = Mirrored(roomy()[0].label("zone", "b"), flavor(), admission_check("a"), admission_check("b"))
    scene.now = 100
    scene.add(queue("q", 1, **checked_by("a", "b")), job("j").merge(selector))
    scene.settle()
    scene.answer("j", "a", "Ready", podSetUpdates=[UPDATE])
    answered(scene, "b", "Ready", podSetUpdates=[{"name": "main", "annotations": other}])
    assert scene.workload("j")["spec"]["active"] is False
    assert says in scene.job("j").admission_status.stop.message


@pytest.mark.parametrize("fields", [{"state": "ready"}, {"state": "Ready", "podSetUpdates": "all"}])
def test_a_state_that_cannot_be_read_is_pending(fields):
    scene = reserved()
    answered(scene, "a", **fields)
    assert (scene.job("j").phase, scene.starts("j")) == (Phase.ADMITTED, False)


def test_a_job_that_its_owner_resumes_during_the_checks_is_stopped():
    scene = reserved()
    scene.resume("j")
    scene.plan()
    assert scene.job("j").phase is Phase.STOPPING


def test_a_pod_stays_gated_until_its_check_is_ready():
    scene = reserved(PodBuilder("j").requests(cpu=1).label(f"{K}queue-name", "q"))
    assert not list(pods_to_ungate(scene.job("j"), scene.state))
    answered(scene, "a", "Ready")
    assert len(list(pods_to_ungate(scene.job("j"), scene.state))) == 1


def test_a_check_applies_only_to_its_flavors():
    groups = [group(any=1, spot=1)]
    scene = Mirrored(roomy(), flavor("spot"), admission_check("a"))
    scene.add(queue("q", groups=groups, **checked_by("a", onFlavors=["spot"])), job("first"), job("second"))
    scene.settle()
    assert [(scene.starts(name), list(scene.checks(name))) for name in ("first", "second")] == [
        (True, []),
        (False, ["a"]),
    ]


def test_a_check_that_is_added_evicts_nobody_and_one_that_is_removed_is_not_waited_for():
    scene = reserved()
    scene.add(queue("q", 1))
    scene.settle()
    assert (scene.starts("j"), scene.checks("j")) == (True, {})
    scene.resume("j")
    scene.add(queue("q", 1, **checked_by("a")))
    scene.settle()
    scene.restart()
    scene.settle()
    assert (scene.conditions("j")["Admitted"][0], list(scene.checks("j"))) == ("True", ["a"])


def test_deleting_the_cluster_queue_skips_no_check():
    scene = reserved()
    scene.delete(scene.state.objects("ClusterQueue.kueue.x-k8s.io")["q"])
    scene.settle()
    assert (scene.starts("j"), list(scene.checks("j"))) == (False, ["a"])


def test_others_conditions_and_fields_are_kept():
    scene = reserved(checks=())
    scene.status("j")["conditions"].append(
        {"type": "Billed", "status": "True", "reason": "Paid", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    )
    scene.status("j")["clusterName"] = "west"
    scene.workload("j")["spec"]["active"] = False
    scene.publish(scene.workload("j"))
    scene.settle()
    assert {"Evicted", "Billed"} <= scene.conditions("j").keys()
    assert scene.status("j")["clusterName"] == "west"


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        ([], "AdmissionCheckNotFound"),
        (admission_check("a", active=None), "AdmissionCheckInactive"),
        (admission_check("a", active="False"), "AdmissionCheckInactive"),
        (admission_check("a", f"{K}multikueue"), "NotSupported"),
        (admission_check("a"), "Ready"),
    ],
)
def test_a_queue_is_active_only_if_its_checks_are(check, reason):
    scene = Mirrored(roomy(), check, queue("q", 1, **checked_by("a")))
    assert status_of(scene, "q")["conditions"][0]["reason"] == reason


def test_updates_are_written_into_the_template_and_taken_out_again():
    kind, manifest = default_policy().job_kinds["Job.batch"], job("j").suspend().build()
    manifest["spec"]["template"]["metadata"] = {"labels": {"own": "1"}}
    before = copy.deepcopy(manifest["spec"])
    start(manifest, kind, [Grant(role="main", count=1, labels={"a": "b"}, annotations={"c": "d"})], ())
    assert get_path(manifest, ("spec", "template", "metadata")) == {
        "labels": {"own": "1", "a": "b"},
        "annotations": {"c": "d"},
    }
    while stop(manifest, kind):
        pass
    assert manifest["spec"] == before
