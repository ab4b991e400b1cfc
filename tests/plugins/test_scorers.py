import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate

A, B = (NodeBuilder(name).allocatable(cpu=64, memory="256Gi").label("zone", name) for name in "ab")
P = PodBuilder("p").label("app", "x").requests(cpu=1)
BUSY = PodBuilder("busy").requests(cpu=32)
SPREAD = {"plugins": {"packing": {"settings": {"strategy": "spread"}}}}

# In each, bin-packing or the tie-break alone would choose node a.
PREFERS_B = {
    "the fuller node": [A, B, BUSY.on("b"), P],
    "fuller in GPUs over fuller in cores": [
        A.allocatable(gpus=8),
        B.allocatable(gpus=8),
        BUSY.on("a"),
        PodBuilder("g").requests(gpus=2).on("b"),
        P.requests(gpus=1),
    ],
    "no soft taint": [A.taint("old", effect="PreferNoSchedule"), B, BUSY.on("a"), P],
    "the heavier node preference": [
        A,
        B,
        P.node_affinity("zone", "In", ["a"], weight=1).node_affinity("zone", "In", ["b"], weight=2),
    ],
    "preferred company": [
        A,
        B,
        BUSY.on("a"),
        PodBuilder("db").label("app", "db").on("b"),
        P.affinity({"app": "db"}, weight=1),
    ],
    "preferred distance": [A, B, BUSY.label("app", "db").on("a"), P.anti_affinity({"app": "db"}, weight=1)],
    "a placed pod's preferred distance": [A, B, BUSY.on("a").anti_affinity({"app": "x"}, weight=1), P],
    "a placed pod's required company": [A, B, BUSY.on("a"), PodBuilder("fan").on("b").affinity({"app": "x"}), P],
    "the less crowded zone": [A, B, BUSY.label("app", "x").on("a"), P.spread({"app": "x"}, "zone", required=False)],
    "a node in some zone": [
        A.merge({"metadata": {"labels": {"zone": None}}}),
        B,
        P.spread({"app": "x"}, "zone", required=False),
    ],
}


@pytest.mark.parametrize("objects", PREFERS_B.values(), ids=PREFERS_B)
def test_preference(objects):
    assert simulate(objects)["p"].node == "b"


def test_a_preference_is_no_requirement():
    pod = (
        P.node_affinity("zone", "In", ["z"], weight=9)
        .affinity({"app": "none"}, weight=9)
        .spread({}, "rack", required=False)
    )
    assert simulate(A.taint("old", effect="PreferNoSchedule"), pod)["p"].node == "a"


@pytest.mark.parametrize(
    "pod", [PodBuilder("p").requests(cpu="100m"), PodBuilder("p")], ids=["tiny", "asking for nothing"]
)
def test_the_strategy_tells_even_for_the_smallest_pods(pod):
    assert list(simulate(A, B, pod.replicas(4)).nodes.values()) == list("aaaa")
    assert list(simulate(A, B, pod.replicas(4), config=SPREAD).nodes.values()) == list("abab")


def test_resources_can_be_weighed():
    objects = [A, B, BUSY.on("a"), PodBuilder("hungry").requests(memory="100Gi").on("b"), P.requests(memory="1Gi")]
    assert simulate(objects)["p"].node == "a"
    assert simulate(objects, config={"plugins": {"packing": {"settings": {"weights": {"memory": 2}}}}})["p"].node == "b"
