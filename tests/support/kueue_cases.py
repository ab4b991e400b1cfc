"""Seeded random trees of Kueue's queues, and the jobs that come to them one at a time.

An even seed is about preemption: a job that is evicted, or is not admitted on arrival, is deleted, so that no outcome
depends on who asks first. An odd seed is about order: nobody preempts, jobs wait, and then the oldest that run end.
From seed 1000 on, each ClusterQueue has three LocalQueues, which take turns by their past usage.
"""

import random
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from moorage.adapters.testing import JobBuilder, NodeBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Admit
from tests.support.invariants import check_cache_is_disposable
from tests.support.kueue import cluster_queue, cohort, flavor, kueue_settings, local_queue, priorities
from tests.support.scene import Scene

FLAVORS = ("x", "y")
RESOURCES = ("cpu", "example.com/gpu")
PRIORITIES = (1, 2, 3)
JOBS, ENDINGS = 9, 3
FIRST_BY_USAGE = 1000
# An admission counts for half of its size, and the minutes that a case takes count for nearly nothing.
BY_USAGE = {"usageHalfLifeTime": "1000h", "usageSamplingInterval": "1000h", "resourceWeights": {RESOURCES[1]: 2}}
# No two of these give nearly equal scores, whose order would go by the clock.
_WEIGHTS = ("1", "1.13", "2.71")


class Arrival(NamedTuple):
    name: str
    queue: str
    priority: int
    requests: dict


@dataclass
class Case:
    seed: int
    objects: list
    arrivals: list

    @property
    def preempts(self):
        return self.seed % 2 == 0

    @property
    def steps(self):
        return JOBS if self.preempts else JOBS + ENDINGS


def shares_fairly(seed):
    return seed % 4 >= 2


def case_of(seed):
    return _case_of_cohorts(seed) if seed < FIRST_BY_USAGE else _case_of_local_queues(seed)


def _case_of_local_queues(seed):
    dice, name = random.Random(seed), f"s{seed}-q"
    spec = {"admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}
    if seed % 2:
        spec["queueingStrategy"] = dice.choice(["StrictFIFO", "BestEffortFIFO"])
    else:
        spec["preemption"] = {"withinClusterQueue": "LowerPriority"}
    quotas = [{"name": each, "nominalQuota": dice.choice([4, 5, 6])} for each in RESOURCES]
    groups = [{"coveredResources": list(RESOURCES), "flavors": [{"name": FLAVORS[0], "resources": quotas}]}]
    objects = [cluster_queue(name, groups=groups, **spec)]
    objects += [local_queue(f"{name}{at}", name, fairSharing={"weight": each}) for at, each in enumerate(_WEIGHTS)]
    arrivals = []
    for index in range(JOBS):
        requests = {each: dice.choice([1, 1, 2]) for each in RESOURCES[: dice.choice([1, 1, 2])]}
        local = f"{name}{dice.randrange(len(_WEIGHTS))}"
        arrivals.append(Arrival(f"s{seed}-j{index}", local, dice.choice(PRIORITIES), requests))
    return Case(seed, objects, arrivals)


def _case_of_cohorts(seed):
    dice, prefix = random.Random(seed), f"s{seed}-"
    flavors, resources = FLAVORS[: dice.choice([1, 2])], RESOURCES[: dice.choice([1, 1, 2])]

    def groups(nominals, *, limits):
        def quota(name):
            made = {"name": name, "nominalQuota": dice.choice(nominals)}
            if limits and dice.random() < 0.15:
                made["borrowingLimit"] = dice.randint(0, 4)
            if limits and dice.random() < 0.15:
                made["lendingLimit"] = dice.randint(0, made["nominalQuota"])
            return made

        listed = [{"name": name, "resources": [quota(each) for each in resources]} for name in flavors]
        return [{"coveredResources": list(resources), "flavors": listed}]

    def weight():
        return {"weight": dice.choice([1, 1, 2, 3])}

    cohorts = [f"{prefix}c{index}" for index in range(dice.choice([1, 1, 2, 3]))]
    objects = [cohort(cohorts[0], resourceGroups=groups([0, 0, 2], limits=False))]
    for name in cohorts[1:]:
        quotas = groups([0, 0, 2], limits=True)
        objects.append(cohort(name, parentName=cohorts[0], resourceGroups=quotas, fairSharing=weight()))
    queues = [f"{prefix}q{index}" for index in range(dice.choice([2, 3, 3, 4]))]
    for name in queues:
        spec = _preemption(dice) if seed % 2 == 0 else {}
        if seed % 2 and dice.random() < 0.25:
            spec["queueingStrategy"] = "StrictFIFO"
        spec["flavorFungibility"] = {
            "whenCanBorrow": dice.choice(["MayStopSearch", "TryNextFlavor"]),
            "whenCanPreempt": dice.choice(["MayStopSearch", "TryNextFlavor", "TryNextFlavor"]),
        }
        if set(spec["flavorFungibility"].values()) == {"TryNextFlavor"} and dice.random() < 0.5:
            spec["flavorFungibility"]["preference"] = "PreemptionOverBorrowing"
        quotas = groups([0, 2, 3, 4] if len(flavors) == 1 else [0, 1, 2, 3], limits=True)
        made = cluster_queue(name, cohort=dice.choice(cohorts), groups=quotas, fairSharing=weight(), **spec)
        objects += [made, local_queue(name)]
    arrivals = []
    for index in range(JOBS):
        requests = {name: dice.choice([1, 1, 2, 2, 3]) for name in resources[: dice.randint(1, len(resources))]}
        arrivals.append(Arrival(f"{prefix}j{index}", dice.choice(queues), dice.choice(PRIORITIES), requests))
    return Case(seed, objects, arrivals)


def _preemption(dice):
    reclaim = dice.choice(["Never", "LowerPriority", "Any", "Any", "Any"])
    borrowing = {"policy": "Never"}
    if reclaim != "Never" and dice.random() < 0.4:
        borrowing = {"policy": "LowerPriority"} | dice.choice([{}, {"maxPriorityThreshold": 1}])
    within = dice.choice(["Never", "LowerPriority", "LowerPriority"])
    return {
        "preemption": {"withinClusterQueue": within, "reclaimWithinCohort": reclaim, "borrowWithinCohort": borrowing}
    }


def outcome(before, after):
    """Say what a step did, given each running job's flavor: `+3x -1` admits job 3 in flavor x, and stops job 1."""
    admitted = [f"+{name[-1]}{flavor}" for name, flavor in sorted(after.items()) if name not in before]
    return " ".join([*admitted, *(f"-{name[-1]}" for name in sorted(before) if name not in after)])


@cache
def _policy(fair, by_usage):
    return policy_with(
        kueue_settings(fairSharing={} if fair else None, admissionFairSharing=BY_USAGE if by_usage else None)
    )


def moorage_outcomes(case, *, thorough=False):
    """Yield what Moorage does at each step, on nodes that have room for everything.

    If `thorough`, a planner with a cold cache must make each decision too.
    """
    nodes = NodeBuilder("big").allocatable(dict.fromkeys(RESOURCES, 1000))
    setup = [nodes, [flavor(name) for name in FLAVORS], priorities(*PRIORITIES), case.objects]
    scene, before = Scene(setup, policy=_policy(shares_fairly(case.seed), case.seed >= FIRST_BY_USAGE)), {}

    def delete(name):
        scene.delete(scene.state.jobs[f"default/Job/{name}"].resolved.source)

    for step in range(case.steps):
        scene.now += 10
        if step < JOBS:
            name, queue, priority, requests = case.arrivals[step]
            made = JobBuilder(name).requests(requests).queue(queue).workload_priority_class(f"p{priority}")
            scene.add(made.suspend())
        elif before:
            delete(min(before))
        after = dict(before) if step < JOBS else dict(sorted(before.items())[1:])
        while decision := scene.planner.decide(scene.state, scene.now):
            if thorough:
                check_cache_is_disposable(scene.state, scene.now, scene.policy, decision)
            scene.record(decision)
            if isinstance(decision, Admit):
                after[decision.workload.rpartition("/")[2]] = decision.grants[0].flavors["cpu"].rpartition("/")[2]
            for victim in [each for each in after if scene.state.jobs[f"default/Job/{each}"].admission_status.stop]:
                delete(victim)
                del after[victim]
        if thorough:
            check_cache_is_disposable(scene.state, scene.now, scene.policy, None)
        if case.preempts and name not in after:
            delete(name)
        yield outcome(before, after)
        before = after
