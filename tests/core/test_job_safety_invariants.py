"""No job is lost or stranded, over random histories of a full cluster in which the real controller runs.

To run more seeds, or to print all that happens in one: `python -m tests.support.full_cluster --help`.
"""

import asyncio
import logging
import random
from collections import Counter
from functools import cache

import msgspec
import pytest

from moorage.core.api import Admit, Bind, Binding, Evict, Grant, Ground, Observed
from moorage.core.events import Record
from tests.support.full_cluster import clock
from tests.support.full_cluster.api_server import MOORAGE
from tests.support.full_cluster.cluster import Queue
from tests.support.full_cluster.final_checks import check_jobs_at_rest
from tests.support.full_cluster.findings import Check
from tests.support.full_cluster.history import run_history
from tests.support.full_cluster.jobs import Job
from tests.support.full_cluster.objects import JOB_TRACKING, is_active, name_of, node_of, uid_of
from tests.support.full_cluster.trial import Trial, errors_reported, policy

SEEDS = range(20)
HARD_CASES = [
    "Preempted in a native queue",
    "Preempted in Kueue",
    "PodsReadyTimeout in Kueue",
    "a node dies",
    "a job that can never start",
    "a bind beside orphaned pods",
    "a running job is scaled up",
    "a restart without the log",
    "background delete of a waiting job",
    "cancel during an eviction",
    "refuse writes during an eviction",
    "stall operator during an eviction",
    "the eviction of a Job's pod",
    "a preempted job starts while a younger one waits",
]

findings_of = cache(run_history)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_is_lost_or_stranded(seed):
    assert findings_of(seed).violations == {}


def test_the_histories_reach_the_hard_cases():
    reached = sum((findings_of(seed).reached for seed in SEEDS), Counter())
    assert [case for case in HARD_CASES if not reached[case]] == []


class FaultyScheduler:
    """Writes and decides in Moorage's name, with no controller, to show that each check can fail."""

    def __init__(self):
        self.trial = Trial(random.Random(0), nodes=3, queues=[Queue("a", 8, 8), Queue("k", 8, 8, kueue=True)])
        self.cluster, self.api = self.trial.cluster, self.trial.cluster.api

    async def submit(self, job, *nodes):
        """Return its pods, of which the first are bound to these nodes."""
        self.cluster.submit(job)
        await asyncio.sleep(10)
        self.see(job)
        await self.bind(job, *nodes)
        return self.cluster.pods_of(job)

    async def bind(self, job, *nodes):
        for node in nodes:
            pod = next(pod for pod in self.cluster.pods_of(job) if is_active(pod) and not node_of(pod))
            self.api.bind(pod, node, MOORAGE)
            await asyncio.sleep(10)

    def see(self, job):
        decoders = {(each.kind.api_version, each.kind.name): each for each in policy().decoders()}
        for manifest in (self.cluster.manifest_of(job), *self.cluster.pods_of(job)):
            decoder = decoders[manifest["apiVersion"], manifest["kind"]]
            self.log(Observed(decoder.decode(msgspec.json.encode(manifest)).object))

    def log(self, event):
        self.trial.decision_checks.saw(Record(0, clock.EPOCH + clock.now(), event))

    def release(self, job):
        self.log(Evict(job.name, bindings(self.cluster.pods_of(job)), Ground.GANG_RELEASED, ""))

    def tell(self, pods, reason, message):
        condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
        for pod in pods:
            self.api.patch(pod, {"status": {"conditions": [condition]}}, MOORAGE)

    def rest(self):
        check_jobs_at_rest(self.cluster, self.trial.findings)


def bindings(pods):
    return tuple(Binding(f"default/{name_of(pod)}", uid_of(pod), "n0") for pod in pods)


MISTAKES = []


def mistake(check, *arguments):
    """Register a story that must fail this check and no other, once for each argument."""

    def register(story):
        cases = [(each,) for each in arguments] or [()]
        MISTAKES.extend(pytest.param(story, case, check, id="-".join([story.__name__, *case])) for case in cases)
        return story

    return register


@mistake(Check.FAILED_JOB, "Job", "PyTorchJob", "RayCluster", "SparkApplication")
async def evicts_without_suspending(faulty, kind):
    first, *_ = await faulty.submit(Job("j00", kind), "n0", "n0")
    faulty.api.delete(first, MOORAGE)
    await asyncio.sleep(40)


@mistake(Check.FAILED_JOB)
async def resumes_before_the_pods_have_ended(faulty):
    await faulty.submit(job := Job("j00", "PyTorchJob", size=4, gpus=1), *["n0"] * 4)
    for suspended in (True, False):
        faulty.api.patch(faulty.cluster.manifest_of(job), job.suspension(suspended), MOORAGE)
        await asyncio.sleep(5)
    await asyncio.sleep(40)


@mistake(Check.UNTRACKED_POD)
async def removes_a_finalizer_and_evicts_nobody(faulty):
    first, _ = await faulty.submit(Job("j00", seconds=500), "n0", "n0")
    faulty.api.remove_finalizer(first, JOB_TRACKING, MOORAGE)
    await asyncio.sleep(100)


@mistake(Check.NEEDLESS_EVICTION, "cancelled", "suspended", "too-large")
async def preempts_for_a_job_that_is(faulty, what):
    victims = await faulty.submit(Job("j00"), "n0", "n0")
    await faulty.submit(job := Job("j01", gpus=8 if what == "too-large" else 2))
    if what == "cancelled":
        faulty.cluster.cancel(job, "Foreground")
    faulty.cluster.suspend(job, what == "suspended")
    faulty.see(job)
    faulty.log(Evict(job.name, bindings(victims), Ground.PREEMPTED, ""))


@mistake(Check.CANCELLED_BIND)
async def binds_for_a_cancelled_job(faulty):
    pods = await faulty.submit(job := Job("j00"))
    faulty.cluster.cancel(job, "Orphan")
    faulty.see(job)
    faulty.log(Bind(job.name, bindings(pods)))


@mistake(Check.OVER_LIMIT)
async def forgets_orphaned_pods(faulty):
    await faulty.submit(job := Job("j00", gpus=4), "n0", "n1")
    faulty.cluster.cancel(job, "Orphan")
    await faulty.submit(Job("j01"), "n2")


@mistake(Check.NEEDLESS_RELEASE, "Job", "RayCluster", "SparkApplication")
async def releases_a_gang_whose_pod_failed(faulty, kind):
    _, second = await faulty.submit(job := Job("j00", kind), "n0", "n0")
    faulty.cluster.nodes.crash(second)
    await asyncio.sleep(8)
    faulty.release(job)


@mistake(Check.NEEDLESS_RELEASE)
async def releases_a_gang_that_was_scaled_up(faulty):
    await faulty.submit(job := Job("j00", "PyTorchJob"), "n0", "n0")
    faulty.cluster.resize(job, 3)
    faulty.release(job)


@mistake(Check.STRANDED_JOB)
async def leaves_a_job_waiting_beside_empty_nodes(faulty):
    faulty.tell(await faulty.submit(Job("j00")), "Unschedulable", "no nodes")
    faulty.rest()


async def lose_a_node(faulty, job):
    """Return the job's waiting pods once its first is stuck on a dead node."""
    await faulty.submit(job, "n0", "n1")
    faulty.cluster.nodes.kill("n0", toleration_seconds=0)
    for suspended in (True, False):
        faulty.cluster.suspend(job, suspended)
        await asyncio.sleep(60)
    return list(filter(is_active, faulty.cluster.pods_of(job)))


@mistake(Check.WRONG_CAUSE)
async def does_not_name_the_stuck_pod(faulty):
    waiting = await lose_a_node(faulty, Job("j00", "PyTorchJob"))
    faulty.tell(waiting, "WaitingForGang", "it waits for pod j00-master-0 to go")
    faulty.rest()
    assert not faulty.trial.findings.violations
    faulty.tell(waiting, "WaitingForGang", "it has 1 of the 2 pods that it needs")
    faulty.rest()


@mistake(Check.QUOTA_HELD)
async def counts_a_stuck_pod_for_ever(faulty):
    faulty.tell(await lose_a_node(faulty, Job("j00", gpus=4)), "OverLimit", "4 of 8 are taken")
    faulty.rest()


@mistake(Check.FORCED_DELETE)
async def force_deletes_a_stuck_pod(faulty):
    await lose_a_node(faulty, Job("j00"))
    (stuck,) = filter(faulty.cluster.is_stuck, faulty.cluster.placed_pods())
    faulty.api.delete(stuck, MOORAGE, grace=0)


@mistake(Check.OVERSOLD_NODE)
async def gives_away_the_room_of_a_stuck_pod(faulty):
    await lose_a_node(faulty, job := Job("j00", gpus=4))
    await faulty.bind(job, "n0")


@mistake(Check.LOST_PLACE)
async def starts_the_younger_job_first(faulty):
    await faulty.submit(Job("j00"))
    faulty.log(Bind("j01", bindings(await faulty.submit(Job("j01")))))


@mistake(Check.LOST_PLACE)
async def admits_a_younger_job_before_the_preempted_one(faulty):
    for name in ("j00", "j01", "j02"):
        await faulty.submit(Job(name, queue="k", kueue=True))
    faulty.log(Evict("j02", (Binding("default/j00-000", "", "n0"),), Ground.PREEMPTED, ""))
    faulty.log(Admit("j01", (Grant(role="main", count=2),)))


@mistake(Check.CONTROLLER_ERROR)
async def logs_an_error(faulty):
    with errors_reported(faulty.trial.findings):
        logging.getLogger("moorage.core").error("planning failed")


@pytest.mark.parametrize(("story", "arguments", "check"), MISTAKES)
def test_each_check_can_fail(story, arguments, check):
    async def tell():
        await story(faulty := FaultyScheduler(), *arguments)
        return faulty.trial.findings

    assert list(clock.run(tell()).violations) == [check]


def test_no_check_lacks_a_story_in_which_it_fails():
    assert {each.values[-1] for each in MISTAKES} == set(Check)
