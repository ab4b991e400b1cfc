"""What every job kind goes through with its real operator, in Moorage's own queues and in Kueue's."""

import pytest

from tests.operators.kinds import KINDS
from tests.support.kube import pod_path

pytestmark = [
    pytest.mark.parametrize("queues", ["native", "kueue"]),
    pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS),
]

# Short, so that a gang which would wrongly be released is released within the test.
RELEASE_AFTER = 3


def one_pod_short_of_two(kind):
    return 2 * kind.pods - 1


async def test_a_job_starts_whole_and_the_next_waits_until_it_has_finished(bed, kind):
    await bed.open(one_pod_short_of_two(kind))
    first = await bed.submit("first")
    pods = await first.runs()
    second = await bed.submit("second")
    await second.waits()
    assert first.uids() == first.ever_bound() == pods
    await first.finish()
    await second.runs()


async def test_a_preempted_job_that_has_no_retries_returns_and_finishes(bed, kind):
    await bed.open(kind.pods if kind.sheds_workers else one_pod_short_of_two(kind))
    low = await bed.submit("low")
    before = await low.runs()
    high = await bed.submit("high", urgent=True)
    pods = await high.runs()
    await low.keeps(lambda: low.ever_bound() == before and not low.uids() & before, 2)
    assert high.ever_bound() == pods
    await high.finish()
    await low.runs(without=before)
    await low.finish()


async def test_a_lost_worker_is_replaced(bed, kind):
    await bed.open(kind.pods, release_after=RELEASE_AFTER)
    job = await bed.submit("job", retries=True)
    before = await job.runs()
    lost = job.pods("worker")[-1]["metadata"]
    await bed.kube.request("DELETE", pod_path(lost["name"]))
    gone = before if kind.restarts_whole else {lost["uid"]}
    after = await job.runs(without=gone)
    assert before - after == gone
    await job.finish()


async def test_a_running_job_is_edited(bed, kind, queues):
    await bed.open(kind.pods + 1, release_after=RELEASE_AFTER)
    job = await bed.submit("job", retries=True)
    before = await job.runs()
    await bed.kube.patch(job.path, {"metadata": {"annotations": {"note": "mine"}}})
    await job.keeps(lambda: job.uids() == before, 1)
    if kind.workers:
        await job.add_worker()
        if queues == "kueue" or kind.growth == "restarts":
            await job.runs(kind.pods + 1, without=before)
        elif kind.growth == "adds":
            assert await job.runs(kind.pods + 1) > before
        else:
            await job.keeps(lambda: job.uids() == before, RELEASE_AFTER + 2)
    await job.finish()


async def test_a_cancelled_job_harms_no_other_and_leaves_its_room(bed, kind):
    await bed.open(one_pod_short_of_two(kind))
    running = await bed.submit("running")
    pods = await running.runs()
    waiting, last = await bed.submit("waiting"), await bed.submit("last")
    await waiting.waits()
    await waiting.cancel()
    await last.waits()
    assert (running.uids(), waiting.ever_bound()) == (pods, set())
    await running.cancel()
    await last.runs()


async def test_a_job_is_stopped_at_its_time_limit(bed, kind, queues):
    await bed.open(kind.pods)
    job = await bed.submit("job", retries=True, time_limit=kind.seconds)
    pods = await job.runs()
    if kind.restarts_whole and queues == "native":
        # A service's pods are only evicted, and return.
        await job.runs(without=pods)
        return
    await (await bed.submit("next")).runs()
    assert job.ever_bound() == pods
    if queues == "native":
        assert "time limit" in (await job.read_workload())["metadata"]["annotations"]["moorage.dev/ended"]
        if kind.fails_at_time_limit:
            await job.ends("Failed")
    if not kind.restarts_whole:
        await job.has_no_pods()
        await job.keeps(lambda: not job.pods(), 2)
