"""Who goes first in a cohort, which flavor a job takes, and whom it evicts."""

import pytest

from moorage.adapters.testing import NodeBuilder, simulate
from tests.support.kueue import cohort, flavor, group, job, kueue_settings, priorities, queue
from tests.support.shorthand import GPU, evicted, started

FAIR = kueue_settings(fairSharing={})
RECLAIMS = {"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"}


def simulated(*objects, config=None):
    node = NodeBuilder("big").allocatable(cpu=1000, gpus=16)
    return simulate(node, [flavor(name) for name in ("any", "x", "y")], priorities(1, 2, 3), *objects, config=config)


def with_gpus(cpu, gpus):
    resources = [{"name": "cpu", "nominalQuota": cpu}, {"name": GPU, "nominalQuota": gpus}]
    return [{"coveredResources": ["cpu", GPU], "flavors": [{"name": "any", "resources": resources}]}]


@pytest.mark.parametrize("config", [None, FAIR], ids=["classical", "fair"])
def test_a_cohorts_quota_goes_to_its_own_queue_before_an_older_outsider(config):
    queues = [cohort("team", parentName="top", resourceGroups=[group(any=4)]), queue("q", 0, cohort="team")]
    queues += [queue(name, 0, cohort="top") for name in "az"]
    jobs = [job("first", 4, "z").runs_for(100), job("outsider", 4, "a", at=1), job("member", 4, at=2)]
    assert started(simulated(queues, jobs, config=config)) == {"first-0": 0, "member-0": 100}


@pytest.mark.parametrize(
    ("newer", "winner"),
    [({"cpu": 4}, "older"), ({"cpu": 4, "priority": 1}, "newer"), ({"cpu": 3}, "newer")],
    ids=["age", "priority", "share"],
)
def test_fair_sharing_goes_by_the_share_with_the_job_and_then_by_priority_and_age(newer, winner):
    queues = [cohort("c", resourceGroups=[group(any=4)]), [queue(name, 0, cohort="c") for name in "abz"]]
    jobs = [job("first", 4, "z").runs_for(100), job("older", 4, "b", at=1), job("newer", queue="a", at=2, **newer)]
    assert started(simulated(queues, jobs, config=FAIR)) == {"first-0": 0, f"{winner}-0": 100}


def test_a_job_takes_the_flavor_that_it_borrows_from_the_nearest_cohort():
    cohorts = [
        cohort("top", resourceGroups=[group(x=4, y=0)]),
        cohort("team", parentName="top", resourceGroups=[group(x=0, y=4)]),
    ]
    picky = queue("q", groups=[group(x=0, y=0)], cohort="team", flavorFungibility={"whenCanBorrow": "TryNextFlavor"})
    other = queue("r", groups=[group(x=0)], cohort="top")
    assert started(simulated(cohorts, picky, other, job("a", 4), job("b", 4, "r", at=1))) == {"a-0": 0, "b-0": 1}


@pytest.mark.parametrize(("when_can_preempt", "spared"), [("TryNextFlavor", True), ("MayStopSearch", False)])
def test_a_job_reclaims_a_later_flavor_before_it_evicts_its_own_queues(when_can_preempt, spared):
    fungibility = {"whenCanPreempt": when_can_preempt}
    owner = queue("q", groups=[group(x=4, y=4)], cohort="c", preemption=RECLAIMS, flavorFungibility=fungibility)
    jobs = [job("own", 4), job("guest", 4, "r", at=1), job("high", 4, priority=1, at=2)]
    result = simulated(owner, queue("r", groups=[group(x=0, y=0)], cohort="c"), jobs)
    assert (result["high-0"].started, "own-0" not in evicted(result)) == (2, spared)


@pytest.mark.parametrize("config", [None, FAIR], ids=["classical", "fair"])
def test_borrowing_cpu_that_is_idle_does_not_keep_a_queue_from_reclaiming_its_gpus(config):
    queues = [
        queue("q", groups=with_gpus(4, 4), cohort="c", preemption=RECLAIMS),
        queue("r", groups=with_gpus(20, 0), cohort="c"),
    ]
    jobs = [job("cpu", 5), job("guest", 1, "r").requests(gpus=4), job("late", 1, at=10).requests(gpus=4)]
    result = simulated(queues, jobs, config=config)
    assert (evicted(result), result["late-0"].started) == (["guest-0"], 10)


def test_a_job_that_borrows_one_resource_evicts_its_own_queues_for_another():
    queues = [
        queue("q", groups=with_gpus(1, 4), cohort="c", preemption=RECLAIMS),
        queue("r", groups=with_gpus(20, 0), cohort="c"),
    ]
    jobs = [job("low").requests(gpus=4), job("high", 5, priority=1, at=10).requests(gpus=4)]
    assert evicted(simulated(queues, jobs)) == ["low-0"]


def test_with_fair_sharing_a_job_lowers_its_share_by_its_own_victims_and_then_evicts_a_borrower():
    queues = [queue("q", 3, cohort="c", preemption=RECLAIMS), queue("r", 3, cohort="c"), queue("idle", 3, cohort="c")]
    jobs = [job("r0", 3, "r"), job("r1", 3, "r", at=1), job("q0", 1, at=2), job("q1", 2, at=3)]
    result = simulated(queues, jobs, job("high", 4, priority=1, at=10), config=FAIR)
    assert (sorted(evicted(result)), result["high-0"].started) == (["q1-0", "r1-0"], 10)


def test_with_fair_sharing_the_victim_is_from_the_queue_with_the_highest_share_within_its_cohort():
    queues = [queue("q", 4, cohort="top", preemption=RECLAIMS), cohort("team", parentName="top")]
    queues += [queue(name, 0, cohort="team") for name in ("much", "little")]
    jobs = [job(f"much{at}", 1, "much", priority=2, at=at) for at in range(3)]
    assert evicted(simulated(queues, jobs, job("little", 1, "little"), job("new", at=10), config=FAIR)) == ["much2-0"]


@pytest.mark.parametrize(("strategy", "start"), [("StrictFIFO", 100), ("BestEffortFIFO", 250)])
def test_a_strict_head_that_cannot_reclaim_keeps_its_own_quota_from_new_borrowers(strategy, start):
    queues = [queue("q", 4, cohort="c", queueingStrategy=strategy), queue("r", 0, cohort="c")]
    guests = [job(f"guest{at}", 2, "r", at=at).runs_for(100) for at in (0, 50, 100, 150)]
    assert simulated(queues, guests, job("owner", 4, at=10))["owner-0"].started == start


@pytest.mark.parametrize(("priority", "expected"), [(1, {"head-0": 100}), (3, {"small-0": 2})])
def test_a_strict_head_that_would_borrow_keeps_quota_from_later_borrowers_and_has_nobody_evicted(priority, expected):
    within = {"withinClusterQueue": "LowerPriority"}
    queues = [queue("q", 2, cohort="c", queueingStrategy="StrictFIFO"), queue("r", 0, cohort="c", preemption=within)]
    running = [job("own", 2), job("brief", 1, "r", priority=3).runs_for(100), job("lowest", 2, "r")]
    waiting = [job("head", 2, priority=2, at=1), job("small", 1, "r", priority=priority, at=2)]
    result = simulated(cohort("c", resourceGroups=[group(any=4)]), queues, running, waiting)
    assert {name: time for name, time in started(result).items() if time} == expected
    assert not evicted(result)


def test_what_a_strict_head_kept_is_lent_once_it_has_gone():
    queues = [queue("q", 4, cohort="c", queueingStrategy="StrictFIFO"), queue("r", 0, cohort="c")]
    jobs = [job("guest", 2, "r"), job("owner", 4, at=10), job("late", 2, "r", at=20), job("owner", 9, at=30)]
    assert started(simulated(queues, jobs)) == {"guest-0": 0, "late-0": 30}
