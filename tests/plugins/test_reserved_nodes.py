"""Reservations by the calendar: for maintenance, and for some queues."""

import pytest

from moorage.adapters.testing import JobBuilder, QueueBuilder, simulate
from moorage.core.errors import MoorageError
from tests.support import kueue
from tests.support.scene import Scene
from tests.support.shorthand import evicted, gang, gpu_nodes, gpu_pod, reservation, started

NODES = [node.label("rack", rack) for node, rack in zip(gpu_nodes(2), "ab", strict=True)]
MAINTENANCE = reservation("firmware", 1000, 2000)
DEADLINE = reservation("deadline", 1000, 2000, {"rack": "a"}, queues=["lab"])
QUEUES = QueueBuilder("lab"), QueueBuilder("team").spec(parent="lab"), QueueBuilder("other")


@pytest.mark.parametrize(("limit", "start"), [(1000, 0), (1001, 2000), (None, 2000)])
def test_work_backfills_up_to_maintenance(limit, start):
    pod = gpu_pod("p").time_limit(limit) if limit else gpu_pod("p")
    assert simulate(NODES, MAINTENANCE, pod.runs_for(5))["p"].started == start


def test_work_that_no_longer_ends_in_time_waits_though_room_frees():
    first, second = gpu_pod("p", 8).time_limit(600).runs_for(500).replicas(2)
    assert started(simulate(NODES[0], MAINTENANCE, first, second)) == {"p-0": 0, "p-1": 2000}


def test_other_nodes_stay_open():
    assert simulate(NODES, reservation("r", 1000, 2000, {"rack": "a"}), gpu_pod("p"))["p"].node == "n1"


def test_the_wait_is_explained_and_asks_no_autoscaler_for_nodes():
    scene = Scene(NODES, MAINTENANCE, gpu_pod("p"))
    scene.plan()
    assert scene.cause("p").reason == "NodesReserved"
    assert "reserved for maintenance from 1970-01-01T00:16:40Z to 1970-01-01T00:33:20Z" in scene.cause("p").message


def test_deleting_it_frees_the_nodes():
    scene = Scene(NODES, MAINTENANCE, gpu_pod("p"))
    assert scene.plan() == {}
    scene.delete(scene.state.objects("Reservation.moorage.dev")["firmware"])
    assert list(scene.plan()) == ["p"]


def test_maintenance_evicts_nothing():
    late = MAINTENANCE | {"metadata": {"name": "late", "annotations": {"moorage.dev/simulate-arrival": "5"}}}
    assert evicted(simulate(NODES, late, gpu_pod("p").runs_for(3000))) == []


def test_its_queue_and_that_queues_children_find_the_nodes_free():
    others = gpu_pod("other", 8, "other").runs_for(5000).replicas(2)
    result = simulate(NODES, QUEUES, DEADLINE, others, gpu_pod("paper", 8, "team").arrives(1000).runs_for(1500))
    assert (started(result), evicted(result)) == ({"other-0": 0, "other-1": 2500, "paper": 1000}, [])


def test_its_queue_evicts_what_was_there_before_it_was_made():
    late = DEADLINE | {"metadata": {"name": "late", "annotations": {"moorage.dev/simulate-arrival": "5"}}}
    others = [gpu_pod(rack, 8, "other").node_selector("rack", rack) for rack in "ab"]
    result = simulate(NODES, QUEUES, late, others, gpu_pod("paper", 8, "team").arrives(1000))
    assert ([(each.name, each.time) for each in result.evictions], result["paper"].node) == ([("a", 1000)], "n0")


def test_a_guarantee_evicts_nobody_from_nodes_that_it_may_not_use():
    pods = gpu_pod("paper", 8, "team"), gpu_pod("p", 8, "owner").arrives(1100)
    result = simulate(NODES[0], QUEUES, QueueBuilder("owner").guarantee(gpus=8), DEADLINE, pods)
    assert [each.time for each in result.evictions] == [2000]


@pytest.mark.parametrize(("grace", "victims"), [(99, ["victim"]), (101, [])])
def test_nobody_is_evicted_for_work_that_would_be_too_late_once_they_had_gone(grace, victims):
    pods = gpu_pod("victim", 8).time_limit(1000).runs_for(999).grace(grace), gpu_pod("p", 8, "owner").time_limit(800)
    queue = QueueBuilder("owner").guarantee(gpus=8)
    assert evicted(simulate(NODES[0], queue, MAINTENANCE, pods[0], pods[1].runs_for(5).arrives(100))) == victims


def test_a_date_that_cannot_be_shown_is_named():
    ancient = MAINTENANCE | {"spec": MAINTENANCE["spec"] | {"start": "0001-01-01T00:00:00+14:00"}}
    with pytest.raises((ValueError, MoorageError), match="years 1970 to 9000"):
        simulate(NODES, ancient, gpu_pod("p"))


def test_a_gang_waits_whole():
    assert set(started(simulate(NODES, QUEUES, DEADLINE, gang("g", 2, 8, "other"))).values()) == {2000}


def test_it_binds_jobs_in_kueues_queues_too():
    job = JobBuilder("j").queue("q").requests(cpu=1).runs_for(5)
    assert set(started(simulate(NODES, MAINTENANCE, kueue.flavor(), kueue.queue("q", cpu=8), job)).values()) == {2000}


def test_its_status_flags_a_missing_queue_and_missing_nodes():
    patches = simulate(NODES, reservation("r", 1, 2, {"rack": "z"}, queues=["nobody"])).patches
    (status,) = (each.body for each in patches if each.name == "r")
    assert status["message"] == "there is no queue nobody; no node has its labels"
