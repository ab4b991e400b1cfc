"""The invariants, device by device, over random days."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import GPU, Bind, Binding, GpuSeat
from moorage.core.fold.snapshot import Snapshot, audit
from moorage.core.planning.planner import Planner
from tests.support.scene import Scene
from tests.support.shorthand import JOB, settings

LIMIT = Fraction(5, 2)


def check(state):
    """By what the pods' annotations ask for, and not by what their seats say of their size."""
    limited = 0
    for name, load in state.loads.items():
        node, used = state.nodes[name], Counter()
        for pod in load.pods:
            cost = pod.requests.get(GPU, 0)
            if pod.share:
                memory, slots = pod.annotations.get("gpu-memory"), GpuSeat.of(pod).slots
                part = (
                    Fraction(int(memory), int(node.labels[f"{GPU}.memory"]))
                    if memory
                    else Fraction(pod.annotations["gpu-fraction"])
                )
                assert len(slots) == pod.share.devices
                used.update(dict.fromkeys(slots, part))
                cost = part * len(slots)
            limited += cost * (pod.labels.get("moorage.dev/queue") == "limited")
        assert max(used.values(), default=0) <= 1, f"a device of {name} is oversold"
        assert len(used) + load.requested.get(GPU, 0) <= node.allocatable[GPU], f"{name} is oversold"
    assert limited <= LIMIT, "the limit is oversold"


def some_pods(rng, name):
    pod = PodBuilder(name).queue(rng.choice(["a", "b", "limited"])).priority(rng.choice([0, 0, 5])).owner(JOB)
    pod, devices = pod.requests(cpu=rng.choice([1, 2])), rng.choice([1, 1, 1, 2])
    pod = rng.choice(
        [
            pod.requests(gpus=devices),
            pod.gpu_memory(rng.choice([3000, 7000]), devices),
            *[pod.gpu_fraction(rng.choice([0.2, 0.35, 0.5, 0.7]), devices)] * 2,
        ]
    )
    return pod.gang(name, 2).replicas(rng.choice([2, 3])) if rng.random() < 0.3 else [pod]


def live(seed):
    rng, seen = random.Random(seed), Counter()
    nodes = [
        NodeBuilder(f"n{at}").allocatable(cpu=12, gpus=rng.randint(1, 3)).gpu_memory(rng.choice([8000, 11_441]))
        for at in range(3)
    ]
    queues = [QueueBuilder("a").guarantee(gpus="1500m"), QueueBuilder("b"), QueueBuilder("limited").limit(gpus="2500m")]
    scene = Scene(nodes, queues, policy=policy_with(settings("consolidation")))
    for step in range(25):
        scene.now += rng.choice([1, 30, 400])
        scene.add(some_pods(rng, f"p{step}"))
        going = [key for key in sorted(scene.state.evicting) if rng.random() < 0.7]
        for key in sorted({*going, *(key for key in sorted(scene.state.assumed) if rng.random() < 0.1)}):
            scene.delete(scene.pod(key))
        for decisions in range(200):
            decision = scene.planner.decide(scene.state, scene.now)
            assert decision == Planner(scene.policy).decide(scene.state, scene.now), seed
            if decision is None:
                break
            assert decisions < 199, "it does not settle"
            scene.record(decision)
            check(scene.state)
            seen[type(decision).__name__] += 1
    assert audit(scene.state, scene.policy) == []
    assert dict(Snapshot.of(scene.state).restore(scene.policy).loads.items()) == dict(scene.state.loads.items())
    return seen


def test_no_device_or_limit_is_oversold_and_a_cold_cache_decides_as_a_warm_one():
    seen = sum(map(live, range(8)), Counter())
    assert all(seen[what] > 5 for what in ("Bind", "Evict", "Held", "Wait")), seen


@pytest.mark.parametrize(("slots", "fault"), [((0, 0), "a device of n"), ((0, 1), "n is oversold")])
def test_the_check_can_fail(slots, fault):
    scene = Scene(NodeBuilder("n").allocatable(gpus=1), PodBuilder("p").gpu_fraction(0.6).replicas(2))
    for at, slot in enumerate(slots):
        pod, seat = scene.pod(f"p-{at}"), GpuSeat((slot,), Fraction(3, 5))
        scene.record(
            Bind(f"default/pod/{pod.name}", (Binding(pod.key, pod.uid, "n", tuple(sorted(seat.allotment().items()))),))
        )
    with pytest.raises(AssertionError, match=fault):
        check(scene.state)
