"""Named cases for each filter. tests/cluster/test_differential.py holds them all against kube-scheduler."""

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate

N, P = NodeBuilder("n"), PodBuilder("p")
WEB = PodBuilder("web").label("app", "web")
X = P.label("app", "x")
ZONES = [NodeBuilder(zone).label("zone", zone) for zone in "abc"]


def residents(counts):
    return [X.named(f"r-{node}-{index}").on(node) for node, count in counts.items() for index in range(count)]


def spread_with(**fields):
    constraint = X.spread({"app": "x"}, "zone").build()["spec"]["topologySpreadConstraints"][0]
    return X.merge({"spec": {"topologySpreadConstraints": [constraint | fields]}})


PLACED = {
    "an exact fit": ([N.allocatable(cpu=1), P.requests(cpu="1000m")], "n"),
    "a request of zero on an overcommitted node": ([N, WEB.requests(cpu=1).on("n"), P.requests(cpu=0)], "n"),
    "beside a finished pod": ([N.allocatable(pods=1), WEB.on("n").phase("Failed"), P], "n"),
    "a tolerated cordon": ([N.cordoned(), P.tolerates("node.kubernetes.io/unschedulable")], "n"),
    "a toleration of everything": ([N.taint("a", "b", "NoExecute"), P.tolerates()], "n"),
    "the second of two terms": (
        [N.label("a", "7"), P.node_affinity("b", "Exists").node_affinity("a", "Gt", ["6"])],
        "n",
    ),
    "NotIn an absent label": ([N, P.node_affinity("a", "NotIn", ["b"])], "n"),
    "a port on another address": (
        [N, WEB.host_port(80, address="10.0.0.1").on("n"), P.host_port(80, address="10.0.0.2")],
        "n",
    ),
    "a port of another protocol": ([N, WEB.host_port(80, "UDP").on("n"), P.host_port(80)], "n"),
    "the first of its own kind": ([ZONES, X.affinity({"app": "x"}, "zone")], "a"),
    "company that comes later": (
        [ZONES, P.affinity({"app": "web"}, "zone"), WEB.node_selector("zone", "b").arrives(5)],
        "b",
    ),
    "anti-affinity on a node without the key": ([N, WEB.on("n"), P.anti_affinity({"app": "web"}, "zone")], "n"),
    "the emptiest zone": ([ZONES, residents({"a": 2, "b": 2, "c": 1}), spread_with()], "c"),
}

REFUSED = {
    "an absent resource": ([N, P.requests(gpus=1)], "GPUs"),
    "too many pods": ([N.allocatable(pods=1), WEB.on("n"), P], "resources: pods"),
    "a terminating pod's room": (
        [N.allocatable(pods=1), WEB.on("n").merge({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}), P],
        "resources: pods",
    ),
    "a cordon": ([N.cordoned(), P], "were unschedulable"),
    "a toleration of another value": ([N.taint("a", "b"), P.tolerates("a", "c")], "untolerated taint {a: b}"),
    "a selector and a term that disagree": (
        [N.label("a", "1"), P.node_selector("b", "1").node_affinity("a", "Exists")],
        "node affinity",
    ),
    "Gt on text": ([N.label("a", "new"), P.node_affinity("a", "Gt", ["1"])], "node affinity"),
    "NotIn nothing, which is malformed": ([N, P.node_affinity("a", "NotIn", [])], "node affinity"),
    "a port taken on every address": (
        [N, WEB.host_port(80).on("n"), P.host_port(80, address="10.0.0.2")],
        "free ports",
    ),
    "company in another namespace": (
        [N, PodBuilder("web", "other").label("app", "web").on("n"), P.affinity({"app": "web"})],
        "pod affinity",
    ),
    "anti-affinity": ([N, WEB.on("n"), P.anti_affinity({"app": "web"})], "match pod anti-affinity"),
    "a placed pod's anti-affinity": ([N, WEB.on("n").anti_affinity({"app": "x"}), X], "existing pods anti-affinity"),
    "too few domains": (
        [ZONES, residents({"a": 2, "b": 2, "c": 1}), spread_with(minDomains=4)],
        "3 node(s) didn't match pod topology",
    ),
    "a node without the spread key": ([N, spread_with()], "missing required label"),
}


@pytest.mark.parametrize(("objects", "node"), PLACED.values(), ids=PLACED)
def test_placed(objects, node):
    assert simulate(objects)["p"].node == node


@pytest.mark.parametrize(("objects", "reason"), REFUSED.values(), ids=REFUSED)
def test_refused(objects, reason):
    pod = simulate(objects)["p"]
    assert (pod.node, pod.reason) == (None, "Unschedulable")
    assert reason in pod.message
