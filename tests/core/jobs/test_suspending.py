"""What the controller does when a victim's suspend does not make its pods go. It runs on a virtual clock."""

import asyncio
import random

import pytest

from tests.support.full_cluster import clock
from tests.support.full_cluster.cluster import Queue
from tests.support.full_cluster.jobs import Job, is_suspended
from tests.support.full_cluster.objects import node_of, uid_of
from tests.support.full_cluster.trial import Trial, policy

LONG = 99_999


def told(story, nodes, *queues):
    """Run the story in a cluster with Moorage, and return what it returns."""

    async def run():
        trial = Trial(random.Random(0), nodes, queues)
        trial.start()
        result = await story(trial.cluster)
        await trial.scheduler.stop()
        return result

    policy()
    return clock.run(run())


def uids(cluster, job):
    return {uid_of(pod) for pod in cluster.pods_of(job)}


def urgent(queue="a", **fields):
    return Job("j09", queue=queue, priority=2, size=1, completions=1, gpus=4, seconds=LONG, **fields)


def test_a_stalled_operator_does_not_make_one_preemption_cost_two_jobs():
    async def story(cluster):
        jobs = [Job(f"j0{index}", "PyTorchJob", seconds=LONG) for index in range(3)]
        for job in jobs:
            cluster.submit(job)
            await asyncio.sleep(20)
        before = [uids(cluster, job) for job in jobs]
        cluster.operators["PyTorchJob"].stall(700)
        cluster.submit(urgent())
        await asyncio.sleep(800)
        return [uids(cluster, job) == pods for job, pods in zip(jobs, before, strict=True)]

    assert sorted(told(story, 3, Queue("a", 12, 12, immediate=True))) == [False, True, True]


def test_a_borrower_that_undoes_its_suspend_still_gives_way_to_a_guarantee():
    async def story(cluster):
        cluster.submit(borrower := Job("j00", "PyTorchJob", seconds=LONG))
        await asyncio.sleep(20)
        cluster.operators["PyTorchJob"].stall(LONG)
        cluster.api.listen(
            "PyTorchJob", lambda change: is_suspended(change.new) and clock.later(0, cluster.suspend, borrower, False)
        )
        cluster.submit(guaranteed := urgent("b"))
        await asyncio.sleep(200)
        return [node_of(pod) for pod in cluster.pods_of(guaranteed)]

    assert told(story, 1, Queue("a", 0, 4), Queue("b", 4, 4)) == ["n0"]


@pytest.mark.parametrize("kueue", [False, True])
def test_the_pods_of_a_job_with_a_failure_policy_are_marked_before_it_is_suspended(kueue):
    async def story(cluster):
        cluster.submit(victim := Job("j00", kueue=kueue, seconds=LONG))
        rules = [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
        cluster.api.patch(cluster.manifest_of(victim), {"spec": {"podFailurePolicy": {"rules": rules}}}, "owner")
        await asyncio.sleep(20)
        marked = []

        def note(change):
            if change.old and is_suspended(change.new) and not is_suspended(change.old):
                marked.extend("DisruptionTarget" in str(pod["status"]) for pod in cluster.pods_of(victim))

        cluster.api.listen("Job", note)
        cluster.submit(urgent(kueue=kueue))
        await asyncio.sleep(20)
        return marked

    assert told(story, 1, Queue("a", 4, 4, kueue=kueue)) == [True, True]
