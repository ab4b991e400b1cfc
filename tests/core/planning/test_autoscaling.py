import pytest

from moorage.adapters.testing import PodBuilder, PoolBuilder, QueueBuilder, simulate
from tests.support.scene import Scene
from tests.support.shorthand import AT_ONCE, GPU, each, gang, gpu_nodes, gpu_pod, started

POOL = PoolBuilder("cloud", {"pool": "cloud"}).scales_to(gpus=16, timeout="10m")
NODES = [node.label("pool", "cloud") for node in gpu_nodes(2)]


def reasons(scene):
    scene.plan()
    return [cause.reason for _, cause in sorted(scene.state.causes.items())]


def test_no_more_pods_ask_for_nodes_than_the_limit_would_let_run():
    scene = Scene(gpu_nodes(1, gpus=1), QueueBuilder("q").limit(gpus=3), gpu_pod("p", queue="q").replicas(5))
    assert reasons(scene) == ["Unschedulable"] * 2 + ["OverLimit"] * 2
    scene.delete(scene.pod("p-1"))
    assert reasons(scene) == ["Unschedulable"] * 2 + ["OverLimit"]


def test_a_pod_stops_asking_when_others_use_up_its_quota():
    scene = Scene(gpu_nodes(1, gpus=2), QueueBuilder("q").limit(gpus=4), gpu_pod("wide", 4, "q"))
    assert reasons(scene) == ["Unschedulable"]
    scene.add(gpu_pod("small", queue="q"))
    assert reasons(scene) == ["OverLimit"]


def test_every_unplaced_member_of_a_gang_within_quota_asks():
    scene = Scene(gpu_nodes(1, gpus=2), QueueBuilder("q").limit(gpus=4), gang("g", 4, queue="q"))
    assert reasons(scene) == ["Unschedulable"] * 4


def test_from_zero_nodes_work_is_admitted_up_to_the_pools_maximum():
    scene = Scene(POOL, gpu_pod("p", 8).replicas(3))
    assert reasons(scene) == ["Unschedulable", "Unschedulable", "PoolAtMaximum"]
    assert "waits for pool cloud to grow" in scene.cause("p-0").message
    assert (
        scene.cause("p-2").message
        == f"pool cloud can grow to 16 {GPU}, of which 16 are taken or promised, and 8 more are needed"
    )
    scene.add(NODES)
    assert (scene.plan(), len(scene.state.holds), reasons(scene)) == ({"p-0": "n0", "p-1": "n1"}, 0, ["PoolAtMaximum"])


def test_the_first_node_to_come_is_not_taken_by_work_beyond_the_maximum():
    nodes = [node.arrives(200 + at) for at, node in enumerate(NODES)]
    assert started(simulate(POOL, nodes, gang("g", 2, gpus=8), gpu_pod("late").arrives(1))) == {"g-0": 201, "g-1": 201}


def test_admission_on_quota_takes_that_quota():
    queue = QueueBuilder("q").limit(pool="cloud", gpus=8).spec(maxRunning=5)
    assert reasons(Scene(POOL, queue, gpu_pod("p", 8, "q").replicas(2))) == ["Unschedulable", "OverLimit"]


def test_queues_share_the_maximum_fairly():
    scene = Scene(POOL, [QueueBuilder(name) for name in "ab"], [gpu_pod(name, 4, name).replicas(4) for name in "ab"])
    assert reasons(scene) == (["Unschedulable"] * 2 + ["PoolAtMaximum"] * 2) * 2


def test_if_no_nodes_come_it_is_requeued_with_a_growing_pause_and_others_get_their_turn():
    scene = Scene(POOL, gang("a", 2, gpus=8), gpu_pod("b", 8))
    history = []
    for _ in range(6):
        history.append((scene.now, reasons(scene)[1:]))
        scene.now = scene.planner.next_timer
    assert history == [
        (0, ["Unschedulable", "PoolAtMaximum"]),
        (600, ["Requeued", "Unschedulable"]),
        (660, ["PoolAtMaximum", "Unschedulable"]),
        (1200, ["Unschedulable", "Requeued"]),
        (1260, ["Unschedulable", "PoolAtMaximum"]),
        (1800, ["Requeued", "Unschedulable"]),
    ]
    assert scene.planner.next_timer == 1920


def test_a_requeued_workload_still_takes_nodes_that_come_late():
    late = each(NODES, lambda node: node.arrives(630))
    assert started(simulate(POOL, late, gang("g", 2, gpus=8))) == {"g-0": 630, "g-1": 630}


def test_a_simulation_in_which_none_ever_come_ends():
    assert simulate(POOL, gpu_pod("p"))["p"].reason == "Requeued"


def test_growing_is_tried_before_evicting():
    result = simulate(POOL, NODES[0], gpu_pod("low", 8), gpu_pod("high", 8).priority(1).arrives(1), AT_ONCE)
    assert [eviction.time for eviction in result.evictions] == [601]


@pytest.mark.parametrize(
    "pod",
    [
        gpu_pod("p").node_selector("pool", "other"),
        PodBuilder("p").requests(cpu=1),
        gpu_pod("p").requests({"example.com/fpga": 1}),
    ],
    ids=["another pool's", "wants nothing of it", "wants a device that it lacks"],
)
def test_a_pod_that_the_pool_does_not_suit_is_not_admitted_to_it(pod):
    scene = Scene(POOL, pod)
    assert (reasons(scene), len(scene.state.holds)) == (["Unschedulable"], 0)


def test_a_pool_that_is_promised_to_its_maximum_still_allows_preemption():
    pool = PoolBuilder("p", {"p": "x"}).scales_to(gpus=16)
    queues = [QueueBuilder(name).guarantee(gpus=8) for name in "ab"]
    scene = Scene(
        gpu_nodes(1)[0].label("p", "x"), pool, queues, gpu_pod("low", 8, "a").on("n0"), gpu_pod("grow", 8, "b")
    )
    scene.plan()
    scene.add(gpu_pod("high", 8, "a").priority(10))
    scene.plan()
    assert scene.evicting() == ["low"]


def test_a_reservation_that_gave_up_does_not_keep_a_pool_from_growing():
    scene = Scene(gpu_nodes(1), gpu_pod("long", 4).on("n0"), gpu_pod("big", 8))
    for scene.now in (0, 601, 601 + 12 * 3600):
        scene.plan()
    assert scene.state.requeued
    scene.add(PoolBuilder("p", {"p": "x"}).scales_to(gpus=64))
    scene.plan()
    assert [hold.pool for hold in scene.state.holds.values()] == ["p"]
