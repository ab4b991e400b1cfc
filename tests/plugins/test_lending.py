"""Lending limits in native queues. Those of Kueue's queues are in tests/integrations."""

import random

import pytest

from moorage.adapters.testing import NodeBuilder, PoolBuilder, QueueBuilder, simulate
from moorage.core.api import Bind
from moorage.core.planning.planner import Planner
from tests.support.scene import Scene
from tests.support.shorthand import GPU, evicted, gang, gpu_nodes, gpu_pod, running

OWNER = QueueBuilder("owner").guarantee(gpus=6).lending_limit(gpus=2)
GUEST = QueueBuilder("guest")
GUESTS = gpu_pod("guest", queue="guest").replicas(8)


def test_others_leave_free_what_is_not_lent_and_are_told_why():
    result = simulate(gpu_nodes(1), OWNER, GUEST, GUESTS)
    assert running(result) == 4
    assert result["guest-7"].reason == "OverLimit"
    assert result["guest-7"].message == (
        f"the cluster has 8 {GPU}, of which 8 are taken or kept by other queues' lending limits, and 1 more are needed"
    )


@pytest.mark.parametrize(("wanted", "evictions"), [(4, 0), (6, 2)])
def test_the_owner_evicts_only_for_what_it_lent(wanted, evictions):
    own = [pod.arrives(60) for pod in gang("own", wanted, queue="owner")]
    result = simulate(gpu_nodes(1), OWNER, GUEST, GUESTS, own)
    assert (running(result, "own"), len(evicted(result))) == (wanted, evictions)


def test_what_the_owner_frees_is_kept_for_it_again():
    own = [pod.runs_for(60) for pod in gang("own", 6, queue="owner")]
    result = simulate(gpu_nodes(1), OWNER, GUEST, own, [pod.arrives(10) for pod in GUESTS])
    assert running(result, "guest") == 4


def test_it_keeps_no_queue_from_its_own_guarantee():
    assert running(simulate(gpu_nodes(1), OWNER, GUEST.guarantee(gpus=5), GUESTS)) == 5


def test_another_guarantee_evicts_borrowers_rather_than_use_what_is_kept():
    other, late = QueueBuilder("other").guarantee(gpus=2), gpu_pod("other", 2, "other").arrives(60)
    result = simulate(gpu_nodes(1), OWNER, GUEST, other, GUESTS, late)
    assert (running(result, "other"), running(result, "guest")) == (1, 2)


def test_a_guarantee_holds_below_a_limit_and_through_a_parent():
    org = QueueBuilder("org").limit(gpus=8)
    queues = org, OWNER.spec(parent="org"), GUEST.guarantee(gpus=5).spec(parent="org")
    assert running(simulate(gpu_nodes(2), queues, GUESTS)) == 5
    assert running(simulate(gpu_nodes(1), OWNER, org.guarantee(gpus=5), GUEST.spec(parent="org"), GUESTS)) == 5


def test_a_guarantee_that_lacks_nodes_asks_the_autoscaler_for_them():
    assert simulate(OWNER, GUEST.guarantee(gpus=1), GUESTS[0])["guest-0"].reason == "Unschedulable"


def test_an_invalid_queue_keeps_nothing():
    assert running(simulate(gpu_nodes(1), OWNER.spec(parent="missing"), GUEST, GUESTS)) == 8


def test_a_parents_limit_binds_other_trees_and_not_its_children():
    child, own = QueueBuilder("child").spec(parent="owner"), gpu_pod("own", queue="child").replicas(8)
    assert running(simulate(gpu_nodes(1), OWNER, child, own)) == 8
    assert running(simulate(gpu_nodes(1), OWNER, child, GUEST, GUESTS)) == 4


def test_a_limit_in_a_pool_leaves_the_other_nodes_to_be_lent():
    nodes = [NodeBuilder(model).label("model", model).allocatable(gpus=4) for model in ("a100", "h100")]
    owner = QueueBuilder("owner").guarantee(pool="h100", gpus=4).lending_limit(pool="h100", gpus=1)
    result = simulate(nodes, PoolBuilder("h100", {"model": "h100"}), owner, GUEST, GUESTS)
    assert sorted(filter(None, result.nodes.values())) == ["a100"] * 4 + ["h100"]


def test_setting_one_evicts_nothing_and_lifting_it_starts_what_waits():
    lends_all = QueueBuilder("owner").guarantee(gpus=6)
    assert running(simulate(gpu_nodes(1), lends_all, OWNER.arrives(10), GUEST, GUESTS)) == 8
    assert running(simulate(gpu_nodes(1), OWNER, lends_all.arrives(10), GUEST, GUESTS)) == 8


@pytest.mark.parametrize("seed", range(20))
def test_no_bind_borrows_what_is_kept_and_no_pod_waits_for_less(seed):
    pick = random.Random(seed)
    guarantee = {name: pick.randint(0, 5) for name in "abc"}
    lending = {name: pick.randint(0, most) for name, most in guarantee.items()}
    queues = [QueueBuilder(name).guarantee(gpus=guarantee[name]).lending_limit(gpus=lending[name]) for name in "abc"]
    scene = Scene(gpu_nodes(2), [queue.spec(preemption="Never") for queue in queues])

    def usage(state):
        pods = [member for member in state.members.values() if member.pod.node]
        return {name: sum(member.membership.queue == name for member in pods) for name in "abc"}

    def may_start(queue, used):
        kept = sum(max(guarantee[name] - lending[name] - used[name], 0) for name in "abc" if name != queue)
        return sum(used.values()) + (kept if used[queue] >= guarantee[queue] else 0) < 16

    for step in range(60):
        placed = sorted(key for key, member in scene.state.members.items() if member.pod.node)
        if placed and pick.random() < 0.35:
            scene.delete(scene.state.pods[pick.choice(placed)])
        else:
            scene.add(gpu_pod(f"p{step}", queue=pick.choice("abc")).replicas(pick.randint(1, 3)))
        while decision := scene.planner.decide(scene.state, scene.now):
            assert decision == Planner(scene.policy).decide(scene.state, scene.now)
            if isinstance(decision, Bind):
                queue = scene.state.members[decision.bindings[0].pod].membership.queue
                assert may_start(queue, usage(scene.state))
            scene.record(decision)
        waiting = {member.membership.queue for member in scene.state.members.values() if not member.pod.node}
        assert not any(may_start(queue, usage(scene.state)) for queue in waiting)
