"""A planner that places runs of pods ahead decides as one that runs a cycle for each."""

import random

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder
from moorage.core.planning import lookahead
from moorage.core.planning.planner import Planner
from moorage.core.planning.scheduler_cache import SchedulerCache
from tests.support.scene import Scene

HOST = "kubernetes.io/hostname"


def nodes(count, cpu=8):
    return [NodeBuilder(f"n{each}").label(HOST, f"n{each}").allocatable(cpu=cpu, gpus=2) for each in range(count)]


def some_pod(name, rng, traits):
    pod = PodBuilder(name).requests(cpu=rng.choice([1, 2])).label("app", rng.choice("ab"))
    rare = [
        pod.requests(gpus=1),
        pod.annotation("gpu-fraction", "0.5"),
        pod.requests(cpu=99),
        pod.time_limit(2),
        pod.priority(5),
        pod.queue("other"),
        pod.gang("pair", 2),
        pod.anti_affinity({"app": "a"}),
        pod.affinity({"app": "b"}, HOST),
        pod.annotation("moorage.dev/not-before", "1970-01-01T00:00:03Z"),
        pod.owner(OwnerBuilder("Job", "job", "batch/v1")),
    ]
    return rare[rng.choice(traits)] if rng.random() < 0.3 else pod


def disagreement(seed):
    """Return the first decision that differs without runs, while pods come and go and the clock moves."""
    rng = random.Random(seed)
    traits = [seed % 11, rng.randrange(11)]
    queues = [
        QueueBuilder("other"),
        {0: QueueBuilder("default").limit(cpu=20), 1: QueueBuilder("default").spec(maxRunning=9)}.get(seed % 7, []),
    ]
    job = JobBuilder("job").suspend(False).scheduler().parallelism(9)
    scene = Scene(nodes(rng.choice([4, 9])), queues, job, [some_pod(f"p{each:02}", rng, traits) for each in range(30)])
    plain = Planner(scene.policy)
    plain._lookahead.follow = lambda *_: None
    for step in range(45):
        ahead, one_by_one = (each.decide(scene.state, scene.now) for each in (scene.planner, plain))
        if ahead != one_by_one:
            return ahead, one_by_one
        if ahead and rng.random() < 0.97:
            scene.record(ahead)
        match rng.randrange(40):
            case 0:
                scene.add(some_pod(f"late{step}", rng, traits).priority(9))
            case 1:
                scene.delete(scene.state.pods[rng.choice(sorted(scene.state.pods))])
            case 2 | 3:
                scene.now += 2
    return None


@pytest.mark.parametrize("seed", range(22))
def test_it_changes_no_decision(seed):
    assert disagreement(seed) is None


@pytest.mark.parametrize(
    ("guard", "answer"), [("_is_only_bound", True), ("_is_steady", True), ("_is_voted_on_by_usage", False)]
)
def test_the_check_fails_without_a_guard(monkeypatch, guard, answer):
    monkeypatch.setattr(lookahead, guard, lambda *_: answer)
    assert any(map(disagreement, range(22)))


def test_the_caches_catch_up_once_for_each_run(monkeypatch):
    times, catch_up = [], SchedulerCache.catch_up
    monkeypatch.setattr(
        SchedulerCache, "catch_up", lambda *given, **named: times.append(1) or catch_up(*given, **named)
    )
    scene = Scene(nodes(4, cpu=64), PodBuilder("big").requests(cpu=99), PodBuilder("p").requests(cpu=1).replicas(200))
    assert len(scene.plan()) == 200
    assert len(times) < 20
