"""Plays one node's kubelet and device plugin: it gives each pod that asks any GPU that no living pod has."""

import asyncio
from contextlib import asynccontextmanager, suppress

from moorage.core.api import GPU, RESERVATIONS
from tests.support.kube import KubeError, pod_path


def uuid(number):
    return f"GPU-{number:08d}-0000-0000-0000-000000000000"


class DevicePlugin:
    """`gpus` has each pod's GPUs, by uid. A pod gets the first that are free in `order`, which a test may change."""

    def __init__(self, kube, node, count):
        self.order = [uuid(number) for number in range(count)]
        self.gpus = {}
        self.rejected = []
        self.reporting = True
        self._kube, self._node = kube, node

    async def gpus_of(self, name):
        return self.gpus.get((await self._kube.pod(name))["metadata"]["uid"])

    async def sync(self):
        pods = await self._kube.items("Pod", fieldSelector=f"spec.nodeName={self._node}")
        living = [pod for pod in pods if pod["status"]["phase"] not in ("Failed", "Succeeded")]
        uids = {pod["metadata"]["uid"] for pod in living}
        self.gpus = {uid: gpus for uid, gpus in self.gpus.items() if uid in uids}
        for pod in sorted(living, key=lambda pod: int(pod["metadata"]["resourceVersion"])):
            with suppress(KubeError):
                await self._sync(pod)

    async def _sync(self, pod):
        metadata = pod["metadata"]
        path, uid = pod_path(metadata["name"], metadata["namespace"]), metadata["uid"]
        if "deletionTimestamp" in metadata:
            await self._kube.request("DELETE", path, gracePeriodSeconds="0")
            return
        if uid not in self.gpus:
            asked = int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 0))
            free = [gpu for gpu in self.order if not any(gpu in gpus for gpus in self.gpus.values())]
            if asked > len(free):
                self.rejected.append(metadata["name"])
                await self._kube.patch(f"{path}/status", {"status": {"phase": "Failed"}})
                return
            self.gpus[uid] = free[:asked]
        if self.reporting and metadata["namespace"] == RESERVATIONS and pod["status"]["phase"] == "Pending":
            ended = {"terminated": {"exitCode": 0, "message": f"{self.gpus[uid][0]}\n"}}
            status = {"name": "report", "image": "i", "imageID": "", "ready": True, "restartCount": 0, "state": ended}
            body = {"metadata": {"uid": uid}, "status": {"phase": "Running", "initContainerStatuses": [status]}}
            await self._kube.patch(f"{path}/status", body)


@asynccontextmanager
async def device_plugin(kube, node, count):
    plugin = DevicePlugin(kube, node, count)

    async def run():
        while True:
            await plugin.sync()
            await asyncio.sleep(0.1)

    running = asyncio.create_task(run())
    try:
        yield plugin
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
