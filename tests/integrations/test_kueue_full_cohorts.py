"""A full cohort that shares fairly: its backlog is not tried in vain, and skipping it changes no decision."""

import random

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.adapters.testing.scenario import policy_with
from tests.support import kueue as k
from tests.support.invariants import check_cache_is_disposable
from tests.support.kueue_cases import FLAVORS, PRIORITIES, RESOURCES, case_of
from tests.support.scene import Scene

POLICY = policy_with(k.kueue_settings(fairSharing={}, waitForPodsReady=None))


def test_jobs_that_would_put_their_queue_ahead_of_the_rest_are_not_tried_again():
    preemption = {"reclaimWithinCohort": "Any"}
    queues = [k.queue(name, 2, cohort="all", preemption=preemption) for name in "ab"]
    shared = k.cohort("all", resourceGroups=[k.group(any=8)])
    scene = Scene(k.roomy(), shared, queues, [k.job(f"{q}{at}", 1, q) for q in "ab" for at in range(6)], policy=POLICY)
    scene.plan()
    scene.add(k.job(f"big{cpu}", cpu, "a") for cpu in range(2, 8))
    scene.add(k.job("next", 1, "b"))
    scene.plan()
    scene.delete(scene.state.jobs["default/Job/b0"].resolved.source)
    tried = set()
    while name := scene.planner.up_next(scene.state, scene.now):
        tried.add(name)
        if decision := scene.planner.step(scene.state, scene.now):
            scene.record(decision)
    assert tried == {"default/Job/next"}


def check_history(seed):
    """Jobs of the random cohorts wait and are requeued, on nodes that are sometimes too few."""
    dice, case = random.Random(seed), case_of(seed)
    nodes = [NodeBuilder(f"n{at}").allocatable(dict.fromkeys(RESOURCES, 4)) for at in range(dice.choice([2, 3, 20]))]
    scene = Scene(nodes, map(k.flavor, FLAVORS), k.priorities(*PRIORITIES), case.objects, policy=POLICY)
    for step in range(24):
        scene.now += 10
        if scene.state.jobs and dice.random() < 0.3:
            scene.delete(scene.state.jobs[dice.choice(sorted(scene.state.jobs))].resolved.source)
        else:
            made = JobBuilder(f"j{step}").requests(dice.choice(case.arrivals).requests).suspend()
            made = made.queue(dice.choice(case.arrivals).queue)
            scene.add(made.workload_priority_class(f"p{dice.choice(PRIORITIES)}"))
        scene.plan()
        check_cache_is_disposable(scene.state, scene.now, POLICY, None)


@pytest.mark.parametrize("seed", range(2, 42, 4))
def test_a_new_planner_finds_nothing_more_to_do(seed):
    check_history(seed)
