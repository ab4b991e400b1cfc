"""A Job or a TFJob on a real API server, as its owner follows it."""

from tests.support.actors import TF_JOBS
from tests.support.kube import collection, eventually
from tests.support.kueue import VERSION, K

JOBS, WORKLOADS = collection("batch/v1", "Job", "default"), collection(VERSION, "Workload", "default")


class Followed:
    """One job, as its owner sees it."""

    def __init__(self, kube, created):
        self._kube, self.created = kube, created
        self.name = created["metadata"]["name"]
        self.path = f"{JOBS if created['kind'] == 'Job' else TF_JOBS}/{self.name}"

    @classmethod
    async def submitted(cls, kube, builder):
        return cls(kube, *await kube.create(builder))

    async def read(self):
        return await self._kube.request("GET", self.path)

    async def pods(self):
        return [pod for pod in await self._kube.items("Pod") if pod["metadata"]["name"].startswith(f"{self.name}-")]

    async def runs(self, count, seconds=30):
        """Wait until it has so many pods, all running, and return the node of each by its uid."""

        async def running():
            pods = await self.pods()
            return [pod["status"]["phase"] for pod in pods] == ["Running"] * count and [pods]

        return {pod["metadata"]["uid"]: pod["spec"]["nodeName"] for pod in (await eventually(running, seconds))[0]}

    async def succeed(self):
        for pod in reversed(await self.pods()):
            await self._kube.finish(pod["metadata"]["name"])

    async def workload(self, **conditions):
        """Wait until each of these conditions is true or false, or is true for this reason."""

        async def found():
            selector = f"{K}job-uid={self.created['metadata']['uid']}"
            for each in (await self._kube.request("GET", WORKLOADS, labelSelector=selector))["items"]:
                known = {
                    c["type"]: c["status"] == "True" and c["reason"]
                    for c in each.get("status", {}).get("conditions", ())
                }
                if all(name in known and want in (known[name], bool(known[name])) for name, want in conditions.items()):
                    return each
            return None

        return await eventually(found)

    async def told(self, reason):
        async def found():
            return [message for _, said, message in await self._kube.events(self.name) if said == reason]

        return (await eventually(found))[0]
