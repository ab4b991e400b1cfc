"""Slurm jobs that run again, with the real Job controller."""

import asyncio
from functools import partial

import pytest

from moorage.adapters.testing import NodeBuilder
from tests.support.actors import acting, kubelets
from tests.support.followed import JOBS
from tests.support.kube import collection, eventually, pod_path
from tests.support.kueue import VERSION, flavor, queue
from tests.support.webhook import install_kueue_crds

AGAIN = 199
# So the Job controller's backoff has passed.
LONG_AGO = "2020-01-01T00:00:00Z"


class Jobs:
    def __init__(self, kube, researcher):
        self._kube = kube
        self._researcher = researcher

    def submit(self, *options):
        return self._researcher.run("sbatch", "--image=lab", "--parsable", *options, "--wrap=true").stdout.strip()

    async def running(self, job_id, *restarts):
        """Wait until its pods that run have these counts, in the order of their indexes. Return their names."""

        async def probe():
            found = {
                pod["metadata"]["name"]: int(pod["metadata"]["annotations"]["moorage.dev/restarts"])
                for pod in sorted(await self._kube.items("Pod"), key=lambda pod: pod["metadata"]["name"])
                if pod["metadata"]["name"].startswith(f"slurm-{job_id}-") and pod["status"]["phase"] == "Running"
            }
            return tuple(found.values()) == restarts and list(found)

        return await eventually(probe)

    async def end(self, pods, *codes):
        async def end(name, code):
            (container,) = (await self._kube.pod(name))["spec"]["containers"]
            state = {"terminated": {"exitCode": code, "finishedAt": LONG_AGO}}
            ended = {"name": container["name"], "image": "lab", "imageID": "", "ready": False, "state": state}
            status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
            await self._kube.patch(f"{pod_path(name)}/status", {"status": status})

        await asyncio.gather(*map(end, pods, codes))


@pytest.fixture
async def jobs(plane, kube, researcher, start):
    await install_kueue_crds(kube)
    await kube.create(NodeBuilder("n").allocatable(cpu=2, memory="1Ti"), flavor(), queue("q", 2))
    await start("--serve", "kueue")
    with plane.controller_manager("job"):
        async with acting(kube, kubelets):
            yield Jobs(kube, researcher)
    for kind in (("LocalQueue", "default"), ("ClusterQueue",), ("ResourceFlavor",)):
        await kube.request("DELETE", collection(VERSION, *kind))


async def test_jobs_come_again_in_their_turn_and_know_how_often(kube, jobs):
    async def waits(job_id):
        job = await kube.request("GET", f"{JOBS}/slurm-{job_id}")
        pods = [pod for pod in await kube.items("Pod") if pod["metadata"]["name"].startswith(f"slurm-{job_id}-")]
        return job["spec"].get("suspend") or sum(pod["status"]["phase"] == "Pending" for pod in pods) == 2

    async def has_failed(job_id):
        return (await kube.request("GET", f"{JOBS}/slurm-{job_id}"))["status"].get("failedIndexes") == "0,1"

    for options in (["-N2"], ["-N2", "-pq"]):
        first = jobs.submit(*options)
        pods = await jobs.running(first, 0, 0)
        second, third = jobs.submit(*options), jobs.submit(*options)
        # Ages are in whole seconds.
        await asyncio.sleep(1)
        await jobs.end(pods, AGAIN, AGAIN)
        # The second takes the room while the first has no pods. The third must get it by being older.
        pods = await jobs.running(second, 0, 0)
        await eventually(partial(waits, first))
        await jobs.end(pods, 0, 0)
        await jobs.end(await jobs.running(third, 0, 0), 0, 0)
        await jobs.end(await jobs.running(first, 1, 1), 0, 0)

    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "now"}, "value": 9**9}
    await kube.create(urgent)
    try:
        array = jobs.submit("-N2", "-a0")
        await jobs.running(array, 0, 0)
        await jobs.end(await jobs.running(jobs.submit("--priority=now"), 0), 0)
    finally:
        await kube.request("DELETE", collection("scheduling.k8s.io/v1", "PriorityClass") + "/now")
    # One node runs out of memory. The other comes again, and must not wait for it for ever.
    await jobs.end(await jobs.running(array, 1, 1), 137, AGAIN)
    await eventually(lambda: has_failed(array))
