"""The totals for chargeback and budgets, on a real API server, against a sum of the pods' own times."""

import asyncio
import json
import shutil
import time
from collections import Counter
from datetime import UTC, datetime

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from tests.support.kube import collection, condition, eventually, pod_path
from tests.support.process import moorage
from tests.support.tenancy import VERSION, install_crds, status_shows

GPU = "nvidia.com/gpu"
# Pods' times are whole seconds, so the runs begin this long ago. 0.1% of it is less than any outage below.
AGE = 1200
RUNS = {
    "steady": ("vision", "ann", 4),
    "ends-watched": ("vision", "bob", 2),
    "ends-in-outage": ("speech", "ann", 1),
    "ends-with-no-log": ("speech", "bob", 8),
}


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%FT%TZ")


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


async def finish(kube, name):
    """End it on a whole second, as its kubelet will report it."""
    end = int(time.time()) + 1
    await asyncio.sleep(end - time.time())
    state = {"terminated": {"exitCode": 0, "finishedAt": stamp(end)}}
    container = {"name": "main", "image": "pause", "imageID": "", "ready": False, "restartCount": 0, "state": state}
    await kube.patch(f"{pod_path(name)}/status", {"status": {"phase": "Succeeded", "containerStatuses": [container]}})


def gpu_hours(pods, until):
    hours = Counter()
    for pod in pods:
        metadata, (container,) = pod["metadata"], pod["spec"]["containers"]
        ends = (
            seconds(each["state"]["terminated"]["finishedAt"]) for each in pod["status"].get("containerStatuses", ())
        )
        held = next(ends, until) - seconds(condition(pod)["lastTransitionTime"])
        key = metadata["labels"]["moorage.dev/queue"], metadata["annotations"]["moorage.dev/user"]
        hours[key] += int(container["resources"]["requests"][GPU]) * held / 3600
    return hours


async def checked_report(process, pods, *options):
    server = f"http://127.0.0.1:{(await process.says('listening'))['port']}"
    result = await asyncio.to_thread(moorage, "usage", "--by", "queue,user", "-o", "json", "--server", server, *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    expected = gpu_hours(pods, seconds(report["until"]))
    for (_, user), hours in list(expected.items()):
        expected["research", user] += hours
    found = {(each["queue"], each["user"]): each["gpuHours"] for each in report["items"]}
    assert found == pytest.approx(expected, rel=0.001)
    return report


def lacks(report, moment):
    return any(seconds(each["since"]) <= moment <= seconds(each["until"]) for each in report["lacks"])


async def test_totals_and_budgets_outlast_a_crash_and_the_loss_of_the_log(kube, start):
    await install_crds(kube)
    began = int(time.time()) - AGE
    record = {"apiVersion": VERSION, "kind": "UsageRecord", "metadata": {"name": stamp(began)[:10]}}
    await kube.create(
        NodeBuilder("n").allocatable(gpus=16),
        QueueBuilder("research").spec(budget={"period": "Month", "hours": {GPU: 100}}),
        [QueueBuilder(name).spec(parent="research") for name in ("vision", "speech")],
        record | {"spec": {"since": began, "through": began}},
    )
    for name, (queue, user, gpus) in RUNS.items():
        await kube.create(
            PodBuilder(name).queue(queue).annotation("moorage.dev/user", user).requests(gpus=gpus).on("n")
        )
        bound = {"type": "PodScheduled", "status": "True", "lastTransitionTime": stamp(began)}
        await kube.patch(f"{pod_path(name)}/status", {"status": {"phase": "Running", "conditions": [bound]}})
    process = await start()
    await finish(kube, "ends-watched")
    await status_shows(kube, "Queue", "research", lambda status: status["running"] == 3)
    deleted = await kube.pod("ends-watched")
    await kube.delete_pod("ends-watched")

    await process.kill()
    await finish(kube, "ends-in-outage")
    outage = time.time()
    await asyncio.sleep(1.5)
    process = await start()
    report = await checked_report(process, [deleted, *await kube.items("Pod")])
    assert lacks(report, outage)

    async def recorded_through():
        records = (await kube.request("GET", collection(VERSION, "UsageRecord")))["items"]
        return (through := max(each["spec"]["through"] for each in records)) > outage and through

    watched = await eventually(recorded_through) - 1
    await process.kill()
    shutil.rmtree(process.data_dir)
    await finish(kube, "ends-with-no-log")
    loss = time.time()
    await asyncio.sleep(1.5)
    process = await start()
    pods = [deleted, *await kube.items("Pod")]
    report = await checked_report(process, pods, "--since", stamp(began - 3600))
    assert [lacks(report, each) for each in (began - 1800, outage, watched, loss)] == [True, True, False, True]

    if stamp(began)[:7] == stamp(time.time() + 60)[:7]:
        await finish(kube, "steady")
        await status_shows(kube, "Queue", "research", lambda status: not status["running"])
        used = gpu_hours([deleted, *await kube.items("Pod")], 0).total()
        # This would fit the budget but for the deleted pod, of which only the record knows.
        limit = (100 - used + gpu_hours([deleted], 0).total() / 2) * 3600
        await kube.create(PodBuilder("next").queue("speech").requests(gpus=1).time_limit(int(limit)))
        await kube.waiting("next", "OverBudget")
        status = await status_shows(kube, "Queue", "research", lambda status: status["waiting"])
        assert float(status["budgetUsed"][GPU]) == pytest.approx(used, abs=0.1)
    await process.stop()
    assert not [line for line in process.lines if "forbidden" in line.lower()]
    process.replayed()
