"""Waits that more nodes would not end, and that must therefore not be called Unschedulable."""

import pytest

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, simulate

NODES = [NodeBuilder("a"), NodeBuilder("b")]
P = PodBuilder("p")
SCRATCH = P.uid("u").merge({"spec": {"volumes": [{"name": "tmp", "ephemeral": {}}]}})
ON_B = {
    "nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["b"]}]}]
}
VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "disk"},
    "spec": {"nodeAffinity": {"required": ON_B}},
}


def claim(name="data", volume="disk", phase="Bound", **metadata):
    metadata = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}, **metadata}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": {"volumeName": volume},
        "status": {"phase": phase},
    }


WAITS = {
    "no claim": ([P.claim("data")], "WaitingForVolume", '"data" not found'),
    "an unbound claim": ([P.claim("data"), claim(volume="")], "WaitingForVolume", "is not bound"),
    "a claim that only names its volume": (
        [P.claim("data"), claim(annotations={}), VOLUME],
        "WaitingForVolume",
        "is not bound",
    ),
    "a lost claim": ([P.claim("data"), claim(phase="Lost")], "WaitingForVolume", "has lost"),
    "a claim on its way out": (
        [P.claim("data"), claim(deletionTimestamp="2026-01-01T00:00:00Z"), VOLUME],
        "WaitingForVolume",
        "being deleted",
    ),
    "no volume": ([P.claim("data"), claim()], "WaitingForVolume", '"disk", which does not exist'),
    "somebody else's ephemeral claim": (
        [SCRATCH, claim("p-tmp"), VOLUME],
        "WaitingForVolume",
        "not created for this pod",
    ),
    "a fellow member's claim": (
        [P.gang("g", 2), PodBuilder("q").gang("g", 2).claim("data")],
        "WaitingForVolume",
        "not found",
    ),
    "a DRA claim": ([P.resource_claim("gpu")], "WaitingForDevice", 'resourceclaim "gpu" not found'),
    "a gang with no size": (
        [P.label("moorage.dev/gang", "g")],
        "InvalidWorkload",
        "no annotation moorage.dev/gang-size",
    ),
    "a size with no gang": (
        [P.annotation("moorage.dev/gang-size", "2")],
        "InvalidWorkload",
        "no label moorage.dev/gang",
    ),
    "a size as a label": ([P.label("moorage.dev/gang-size", "2")], "InvalidWorkload", "no label moorage.dev/gang"),
    "a size of zero": ([P.gang("g", 0)], "InvalidWorkload", "'0', which is no number from 1"),
    "a size in words": ([P.gang("g", "two")], "InvalidWorkload", "'two'"),
    "two sizes": ([P.gang("g", 1), PodBuilder("q").gang("g", 2)], "InvalidWorkload", "disagree on its size: 1, 2"),
    "an absurd size": ([P.gang("g", 999_999_999)], "InvalidWorkload", "a gang may have 150,000"),
    "a gate": ([P.gate("example.com/quota")], "SchedulingGated", "example.com/quota"),
    "another scheduler": ([P.scheduler("default-scheduler")], "OtherScheduler", "is default-scheduler, not moorage"),
}


@pytest.mark.parametrize(("objects", "reason", "message"), WAITS.values(), ids=WAITS)
def test_the_reason_is_true_and_others_go_on(objects, reason, message):
    result = simulate(NODES, objects, PodBuilder("unrelated"))
    assert (result["p"].node, result["p"].reason, result["unrelated"].node) == (None, reason, "a")
    assert message in result["p"].message


@pytest.mark.parametrize(
    "objects",
    [
        [P.claim("data"), claim()],
        [SCRATCH, claim("p-tmp", ownerReferences=[OwnerBuilder("Pod", "p").uid("u").build()])],
    ],
    ids=["a claim", "an ephemeral claim"],
)
def test_a_pod_goes_to_its_bound_volume(objects):
    assert simulate(NODES, objects, VOLUME)["p"].node == "b"


def test_the_reason_changes_when_the_obstacle_does():
    late = claim(annotations={"pv.kubernetes.io/bind-completed": "yes", "moorage.dev/simulate-arrival": "5"})
    result = simulate(NODES[0], P.claim("data").replicas(3), late, VOLUME)
    assert {result[name].reason for name in result.nodes} == {"Unschedulable"}
    assert "PersistentVolume's node affinity" in result["p-2"].message
