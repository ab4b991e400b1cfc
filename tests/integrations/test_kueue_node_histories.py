"""A job with slices in a cluster whose nodes fail, return and fill at random. The test is its operator."""

import random
from collections import Counter

import pytest

from moorage.core.api import Phase
from moorage.core.fold.jobs.domains import misdirected_pods
from tests.integrations.test_kueue_failed_nodes import DOWN, Running, filler
from tests.integrations.test_kueue_topology import GATE, JOB, due, node, pod_of_job, sliced

NAMES = [f"{rack}{at}" for rack in "abc" for at in range(3)]


def own_pods(scene):
    return {pod.name: pod for pod in scene.state.pods.values() if pod.owners}


def disturb(scene, rng):
    name, state = rng.choice(NAMES), scene.state
    there = [pod for pod in state.pods.values() if pod.node == name]
    match rng.choice(["delete", "taint", "heal", "heal", "fill", "lose", "restart"]):
        case "delete" if name in state.nodes:
            scene.lose(name)
        case "taint":
            scene.add(node(name).taint(DOWN))
        case "heal":
            scene.add(node(name))
        case "fill" if not there:
            scene.add(filler(name))
        case "lose" if there:
            scene.delete(there[0])
        case "restart":
            scene.restart()


def operate(scene, scheduler):
    """Take each missing pod one step further: it is created, ungated, or bound if its node allows that."""
    for pod in list(misdirected_pods(scene.state.jobs[JOB], scene.state)):
        scene.delete(pod)
    granted, pods = due(scene), own_pods(scene)
    for rank in range(4):
        if (pod := pods.get(f"p{rank}")) is None:
            scene.add(pod_of_job(scene, f"p{rank}", rank).scheduler(scheduler).gate(GATE))
        elif pod.name in granted:
            scene.ungate(pod.name)
        elif not (pod.node or pod.gates) and scheduler != "moorage":
            (name,) = pod.node_terms[0].match_expressions[0].values
            is_free = all(other.node != name for other in scene.state.pods.values())
            if is_free and name in scene.state.nodes and not scene.state.nodes[name].taints:
                scene.change(pod, node=name)


def settle(scene):
    scene.settle()
    for key, name in list(scene.state.assumed.items()):
        if key in scene.state.pods:
            scene.change(scene.state.pods[key], node=name)
    scene.settle()


@pytest.mark.parametrize("scheduler", ["moorage", "default-scheduler"])
@pytest.mark.parametrize("seed", range(2))
def test_slices_stay_whole_no_room_is_oversold_and_the_job_recovers(seed, scheduler):
    rng, scene = random.Random(seed), Running(sliced().scheduler(scheduler), a=3, b=3, c=3)
    for _ in range(40):
        disturb(scene, rng)
        if rng.random() < 0.6:
            operate(scene, scheduler)
        settle(scene)
        assigned = scene.assigned()
        taken = Counter([*scene.held(), *(pod.node for pod in scene.state.pods.values() if pod.node)])
        assert max(taken.values(), default=0) <= 1
        assert all(pod.node in ("", assigned[int(name[1])]) for name, pod in own_pods(scene).items())
        for pair in (assigned[:2], assigned[2:]):
            assert len({name[0] for name in pair if name not in scene.job("j").admission_status.unhealthy}) <= 1
    scene.add(*map(node, NAMES))
    for pod in [pod for pod in scene.state.pods.values() if not pod.owners]:
        scene.delete(pod)
    for _ in range(5):
        settle(scene)
        operate(scene, scheduler)
    assert (scene.job("j").phase, scene.job("j").admission_status.unhealthy) == (Phase.ADMITTED, ())
    assert [pod.node for _, pod in sorted(own_pods(scene).items())] == scene.assigned()
