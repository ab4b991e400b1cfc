"""Provisioning checks, in a cluster that has no nodes, with the test as its autoscaler."""

import pytest

from moorage.adapters.testing import NodeBuilder, TFJobBuilder
from moorage.core.api import Phase
from moorage.integrations.kueue.objects import PROVISIONING_REQUEST
from tests.integrations.test_kueue_objects import status_of
from tests.support.kueue import K, checked_by, flavor, job, provisioning_check, queue
from tests.support.kueue_mirror import Mirrored

GPUS = {"key": "gpu", "operator": "Exists"}


def requested(made=None, *more, **config):
    scene = Mirrored(flavor(nodeLabels={"pool": "new"}, tolerations=[GPUS]), provisioning_check(**config))
    scene.add(more)
    scene.now = 100
    scene.add(queue("q", 9, **checked_by("grow")), made or job("j", pods=2))
    scene.settle()
    return scene


def autoscaled(scene, *true, **status):
    (request,) = scene.all("ProvisioningRequest")
    conditions = [{"type": each, "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"} for each in true]
    scene.publish(request | {"status": {"conditions": conditions, **status}}, PROVISIONING_REQUEST)
    scene.settle()
    return request["metadata"]["name"]


def test_a_job_that_fits_no_node_asks_for_some_and_starts_on_them():
    rule = {"key": "booking", "valueFromProvisioningClassDetail": "Name"}
    made = job("j", pods=2).annotation(f"provreq.{K}maxRunDurationSeconds", "60")
    scene = requested(made, parameters={"a": "b", "maxRunDurationSeconds": "1"}, podSetUpdates={"nodeSelector": [rule]})
    (request,), (template,) = scene.all("ProvisioningRequest"), scene.all("PodTemplate")
    name = f"{scene.workload('j')['metadata']['name']}-grow-1"
    assert request["spec"] == {
        "provisioningClassName": "queued",
        "parameters": {"a": "b", "maxRunDurationSeconds": "60"},
        "podSets": [{"podTemplateRef": {"name": f"ppt-{name}-main"}, "count": 2}],
    }
    spec = template["template"]["spec"]
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"pool": "new"}, [GPUS])
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "1"}
    scene.restart()
    autoscaled(scene, "Accepted")
    assert not scene.starts("j")
    autoscaled(scene, "Provisioned", provisioningClassDetails={"Name": "b-1"})
    (grant,) = scene.job("j").admission_status.grants
    assert (scene.starts("j"), grant.node_labels) == (True, {"pool": "new", "booking": "b-1"})
    assert set(grant.annotations.values()) == {name, "queued"}


@pytest.mark.parametrize("failure", ["Failed", "BookingExpired"])
def test_four_requests_are_tried_with_backoff_and_then_the_job_is_deactivated(failure):
    scene = requested()
    for attempt, wait in enumerate((60, 120, 240), 1):
        assert autoscaled(scene, failure).endswith(f"-{attempt}")
        scene.restart()
        scene.now += wait - 1
        scene.settle()
        assert scene.all("ProvisioningRequest") == scene.all("PodTemplate") == []
        scene.now += 1
        scene.settle()
    autoscaled(scene, failure)
    assert (scene.workload("j")["spec"]["active"], scene.all("ProvisioningRequest")) == (False, [])


def test_a_job_that_has_started_outlasts_its_booking_and_its_config_but_not_its_capacity():
    scene = requested()
    autoscaled(scene, "Provisioned")
    scene.add(provisioning_check(provisioningClassName="other"))
    autoscaled(scene, "Provisioned", "BookingExpired")
    assert scene.starts("j")
    autoscaled(scene, "Provisioned", "CapacityRevoked")
    assert scene.workload("j")["spec"]["active"] is False


def test_a_new_config_replaces_a_request_that_still_waits():
    scene = requested()
    scene.add(provisioning_check(provisioningClassName="other"))
    scene.settle()
    assert [each["spec"]["provisioningClassName"] for each in scene.all("ProvisioningRequest")] == ["other"]


@pytest.mark.parametrize(
    "metadata", [{"annotations": {"moorage.dev/quota-reservation": "an earlier one"}}, {"ownerReferences": []}]
)
def test_a_request_for_another_reservation_or_workload_starts_nothing(metadata):
    scene = requested()
    scene.all("ProvisioningRequest")[0]["metadata"] |= metadata
    autoscaled(scene, "Provisioned")
    assert not scene.starts("j")


def test_a_job_with_no_managed_resource_passes_at_once():
    scene = requested(managedResources=["nvidia.com/gpu"])
    assert (scene.starts("j"), scene.all("ProvisioningRequest")) == (True, [])


@pytest.mark.parametrize(
    ("policy", "counts"),
    [(None, [1, 3]), ("IdenticalPodTemplates", [4]), ("IdenticalWorkloadSchedulingRequirements", [4])],
)
def test_roles_that_are_alike_are_merged_if_the_config_says_so(policy, counts):
    made = TFJobBuilder("j").replicas("Chief", 1).replicas("Worker", 3).requests(cpu=1).queue("q")
    scene = requested(made, podSetMergePolicy=policy)
    assert [each["count"] for each in scene.all("ProvisioningRequest")[0]["spec"]["podSets"]] == counts
    assert len(scene.all("PodTemplate")) == len(counts)
    autoscaled(scene, "Provisioned")
    assert all(grant.annotations for grant in scene.job("j").admission_status.grants)


def test_no_node_that_exists_is_held_meanwhile():
    scene = requested(None, NodeBuilder("n").allocatable(cpu=9).label("pool", "new"))
    assert (scene.job("j").phase, len(scene.state.assumed)) == (Phase.ADMITTED, 0)


@pytest.mark.parametrize(("config", "says"), [([], "there is no"), (provisioning_check(retries=1)[1], "spec.retries")])
def test_a_check_without_a_good_config_is_inactive_and_so_is_its_queue(config, says):
    scene = Mirrored(flavor(), provisioning_check()[0], config, queue("q", 1, **checked_by("grow")))
    for name, kind in (("grow", "AdmissionCheck"), ("q", "ClusterQueue")):
        (active,) = status_of(scene, name, kind)["conditions"]
        assert active["status"] == "False"
        assert says in active["message"]
