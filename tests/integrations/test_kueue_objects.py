"""What is written to Workloads and to the queues' status."""

import pytest

from moorage.adapters.testing import TFJobBuilder
from moorage.core.api import Lookup
from moorage.core.fold.jobs.building import job_info
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.status import statuses
from moorage.integrations.kueue.workloads import workload_of
from tests.integrations.test_job_kinds import job_set, replicated
from tests.support.kueue import K, job, kueue_settings, queue, roomy
from tests.support.scene import Scene, policy_with


def status_of(scene, name, kind="ClusterQueue"):
    patches = statuses(scene.planner.view(scene.state), Settings())
    return next(patch.body for patch in patches if (patch.kind.name, patch.name) == (kind, name))


def used(status):
    return status["flavorsUsage"][0]["resources"][0]


def test_a_workload_has_the_name_and_the_pod_sets_that_kueue_gives_it():
    tf = TFJobBuilder("mnist").uid("u-1").default_replicas().parallelism(4, 2).queue("q")
    tf = tf.requests("Worker", cpu=3).requests("PS", cpu=2).requests("Chief", cpu=1)
    scene = Scene(roomy(), queue("q", 20), tf.label("app.kubernetes.io/instance", "argo"))
    scene.plan()
    info = job_info(scene.state.jobs["default/TFJob/mnist"], scene.state)
    workload = workload_of(info, Lookup(scene.state.objects), Settings())
    body = workload.body({role: {"spec": {}} for role in ("chief", "ps", "worker")})
    assert workload.name == "tfjob-mnist-3d824"
    assert [(each["name"], each["count"]) for each in body["spec"]["podSets"]] == [
        ("chief", 1),
        ("ps", 2),
        ("worker", 4),
    ]
    assert [each["resourceUsage"]["cpu"] for each in workload.status["admission"]["podSetAssignments"]] == [
        "1",
        "4",
        "12",
    ]
    assert body["metadata"]["labels"] == {f"{K}job-uid": "u-1"}


def test_a_queue_shows_what_it_has_admitted_and_borrowed():
    scene = Scene(roomy(), queue("a", 10, lend=4, cohort="c"), queue("b", 6, borrow=5, cohort="c"))
    scene.add(job("x", 9, "b"), job("y", 11, "b"))
    scene.plan()
    cluster, local = status_of(scene, "b"), status_of(scene, "b", "LocalQueue")
    assert (used(cluster), used(local)) == (
        {"name": "cpu", "total": "9", "borrowed": "3"},
        {"name": "cpu", "total": "9"},
    )
    assert [(each["admittedWorkloads"], each["pendingWorkloads"]) for each in (cluster, local)] == [(1, 1)] * 2


def test_the_weighted_share_is_kueues():
    queues = [
        queue(name, 10, cohort="c", fairSharing={"weight": weight})
        for name, weight in zip("abc", (2, 1, 1), strict=True)
    ]
    scene = Scene(
        roomy(), queues, job("x", 16, "a"), job("y", 14, "b"), policy=policy_with(kueue_settings(fairSharing={}))
    )
    scene.plan()
    assert [status_of(scene, name)["fairSharing"]["weightedShare"] for name in "abc"] == [100, 134, 0]


def test_an_unsupported_setting_makes_its_queue_inactive():
    scene = Scene(roomy(), queue("q", 1, concurrentAdmissionPolicy={}))
    conditions = [status_of(scene, "q", kind)["conditions"][0] for kind in ("ClusterQueue", "LocalQueue")]
    assert [(each["status"], each["reason"]) for each in conditions] == [
        ("False", "NotSupported"),
        ("False", "ClusterQueueIsInactive"),
    ]


def kueue_object(kind, name, **spec):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ([], "FlavorNotFound"),
        ([kueue_object("ResourceFlavor", "f", topologyName="t")], "TopologyNotFound"),
        ([kueue_object("ResourceFlavor", "f", novelty=1)], "NotSupported"),
        ([kueue_object("ResourceFlavor", "f", nodeLabels=1)], "Invalid"),
        ([kueue_object("ResourceFlavor", "f"), kueue_object("Cohort", "c", novelty=1)], "NotSupported"),
    ],
)
def test_an_inactive_queue_has_kueues_reason(others, reason):
    flavor = {"name": "f", "resources": [{"name": "cpu", "nominalQuota": 1}]}
    groups = [{"coveredResources": ["cpu"], "flavors": [flavor]}]
    scene = Scene(kueue_object("ClusterQueue", "q", cohortName="c", resourceGroups=groups), *others)
    assert status_of(scene, "q")["conditions"][0]["reason"] == reason


def test_field_fault_12_a_job_set_that_restarts_is_charged_in_full_again():
    def seen(succeeded):
        status = {"replicatedJobsStatus": [{"name": "w", "succeeded": succeeded}]}
        scene.add(whole.merge({"spec": {"suspend": False}, "metadata": {"resourceVersion": "1"}, "status": status}))
        scene.plan()
        return used(status_of(scene, "q"))["total"]

    whole = job_set(replicated("w", 3, cpu=16)).label(f"{K}queue-name", "q")
    scene = Scene(roomy(), queue("q", 48), whole)
    scene.plan()
    assert [seen(0), seen(2), seen(0)] == ["48", "16", "48"]
