import msgspec
import pytest

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, ResourceListBuilder
from moorage.core.api import NODE, POD
from moorage.core.decode.decoder import Decoder
from moorage.core.errors import FieldError
from tests.support.scene import decoded

POD_ = PodBuilder("p")


def spec(pod, **fields):
    return pod.merge({"spec": fields})


def resizing(actual, allocated, reason):
    seen = {"name": "main", "resources": {"requests": {"cpu": actual}}, "allocatedResources": {"cpu": allocated}}
    status = {"containerStatuses": [seen], "conditions": [{"type": "PodResizePending", "reason": reason}]}
    return POD_.requests(cpu=3).on("n").merge({"status": status})


def resizing_whole(actual, allocated, reason):
    status = {"resources": {"requests": {"cpu": actual, "memory": 9}}, "allocatedResources": {"cpu": allocated}}
    status["conditions"] = [{"type": "PodResizePending", "reason": reason}]
    return spec(POD_.requests(memory=1), resources={"requests": {"cpu": 3}}).on("n").merge({"status": status})


SIZES = {
    "nothing": (POD_, {}),
    "containers add up": (POD_.requests(cpu=1).container(cpu="500m", memory=1), {"cpu": 1500, "memory": 1}),
    "the largest init container, per resource": (
        POD_.requests(cpu=2, memory=1).init_container(cpu=1, memory=5).init_container(cpu=1, memory=3),
        {"cpu": 2000, "memory": 5},
    ),
    "a sidecar counts for the init containers after it, with overhead on top": (
        spec(
            POD_.init_container(cpu=3).sidecar(cpu=1).init_container(cpu=4).requests(cpu=2).container(cpu=1),
            overhead={"cpu": "250m"},
        ),
        {"cpu": 5250},
    ),
    "but not for those before it": (POD_.init_container(cpu=3).sidecar(cpu=1).requests(cpu=1), {"cpu": 3000}),
    "sums are rounded, not their parts": (POD_.requests(memory="400m").container(memory="400m"), {"memory": 1}),
    "a limit stands in for an absent request": (
        spec(POD_, containers=[{"resources": {"limits": {"cpu": 2, "memory": 9}, "requests": {"memory": 0}}}]),
        {"cpu": 2000},
    ),
    "a pod-level request replaces the containers'": (
        spec(POD_.requests(cpu=1, memory=7, gpus=1), resources={"requests": {"cpu": 3}}),
        {"cpu": 3000, "memory": 7, "nvidia.com/gpu": 1},
    ),
    "a pod-level limit counts only where no container asks": (
        spec(POD_.requests(cpu=1), resources={"limits": {"cpu": 3, "memory": 8}}),
        {"cpu": 1000, "memory": 8},
    ),
    "asking for 0 is asking": (spec(POD_.requests(memory=0), resources={"limits": {"memory": 8}}), {}),
    "a resize counts the largest": (resizing(1, 4, "Deferred"), {"cpu": 4000}),
    "a deferred resize counts its spec": (resizing(1, 2, "Deferred"), {"cpu": 3000}),
    "an infeasible one does not": (resizing(1, 2, "Infeasible"), {"cpu": 2000}),
    "a pod that shrinks counts what it has": (resizing_whole(6, 3, ""), {"cpu": 6000, "memory": 1}),
    "a pod that grows counts its spec": (resizing_whole(1, 2, "Deferred"), {"cpu": 3000, "memory": 1}),
    "unless that is infeasible": (resizing_whole(1, 2, "Infeasible"), {"cpu": 2000, "memory": 1}),
}


@pytest.mark.parametrize(("pod", "requests"), SIZES.values(), ids=SIZES)
def test_sizing(pod, requests):
    assert decoded(pod).requests == requests | {"pods": 1}


@pytest.mark.parametrize(
    ("pod", "message"),
    [
        (POD_.container(cpu="2 cores"), "spec.containers[1].resources.requests.cpu: '2 cores' is not a quantity"),
        (POD_.init_container(memory="-1"), "spec.initContainers[0].resources.requests.memory: -1 is negative"),
        (POD_.requests(memory="9Ei"), "spec: the request for memory is over the limit of 8Pi"),
        (
            POD_.tolerates("a", effect="Never"),
            "spec.tolerations[0].effect: 'Never' is not one of NoExecute, NoSchedule, PreferNoSchedule",
        ),
        (POD_.spread({}, max_skew=0), "spec.topologySpreadConstraints[0].maxSkew: expected `int` >= 1"),
    ],
)
def test_a_bad_field_is_named(pod, message):
    with pytest.raises(FieldError) as raised:
        decoded(pod)
    assert str(raised.value).startswith(message)


def test_an_undecodable_running_pod_still_occupies_its_node():
    raw = msgspec.json.encode(POD_.requests(cpu=2).on("n").tolerates("a", effect="FromTheFuture").build())
    pod = Decoder(POD).decode_or_salvage(raw).object
    assert (pod.node, pod.requests["cpu"]) == ("n", 2000)
    assert "FromTheFuture" in pod.problem


def test_owners_and_resource_lists():
    pod = decoded(
        POD_.owner(OwnerBuilder("Job", "train", "batch/v1").uid("u")).requests(ResourceListBuilder().cpu(1).gpus(2))
    )
    (owner,) = pod.owners
    assert (owner.api_version, owner.kind, owner.name, owner.uid, owner.controller) == (
        "batch/v1",
        "Job",
        "train",
        "u",
        True,
    )
    assert pod.requests == {"cpu": 1000, "nvidia.com/gpu": 2, "pods": 1}


def test_a_resource_list_also_describes_a_node():
    node = NodeBuilder("n").allocatable(ResourceListBuilder().memory("1Ki").pods(3).resource("example.com/fpga", 2))
    assert decoded(node, NODE).allocatable == {"memory": 1024, "pods": 3, "example.com/fpga": 2}


def test_a_node_without_allocatable_offers_its_capacity_and_absurd_amounts_are_capped():
    node = NodeBuilder("n").allocatable(cpu=2, memory="8Ei").merge({"status": {"allocatable": None}})
    assert decoded(node, NODE).allocatable == {"cpu": 2000, "memory": 2**53, "pods": 110}
