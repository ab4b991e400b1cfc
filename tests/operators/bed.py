"""A cluster with real operators and Moorage, and a job in it as its owner sees it."""

import asyncio
import itertools
import time
from contextlib import ExitStack

import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.operators.containers import is_live, labels
from tests.operators.kinds import JOB, PART, Order
from tests.operators.operators import Installation, install_crds
from tests.support.control_plane import ControlPlane
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually
from tests.support.kueue import VERSION, K, flavor, group, priorities, queue, thing
from tests.support.webhook import attempt, path_of, printed, webhook_called

# An operator may wait out a backoff, and spark-submit starts a JVM.
PATIENCE = 120
_CONTROLLERS = ("job-controller", "statefulset-controller", "garbage-collector-controller")
_NUMBERS = itertools.count()


class Cluster(ExitStack):
    """A control plane with some operators, which stays up from test to test."""

    def __init__(self, operators, home, programs, directory):
        super().__init__()
        self.operators = operators
        with ExitStack() as stack:
            self.plane = stack.enter_context(ControlPlane(programs, directory))
            self.installations = [Installation(each, home, self.plane) for each in operators]
            asyncio.run(self._install(stack))
            self.push(stack.pop_all())

    async def _install(self, stack):
        async with administering(self.plane) as kube:
            await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()))
            await kube.create(thing("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=9))
            await install_crds(kube, [*printed("crds"), *printed("crds", "kueue"), *printed("crds", "volcano")])
            for installation in self.installations:
                await installation.prepare(kube)
            # After the CRDs, or the garbage collector would take half a minute to notice them.
            stack.enter_context(self.plane.controller_manager(*_CONTROLLERS))
            stack.enter_context(self.plane.kube_scheduler("default-scheduler"))
            for installation in self.installations:
                installation.start(stack)
            for installation in self.installations:
                await installation.register_webhooks(kube)


class Bed:
    """What one test has. `queues` is `native`, `kueue` or `volcano`."""

    def __init__(self, kube, nodes, start, stack, folder, kind, queues):
        self.kube, self.nodes, self.kind, self.queues = kube, nodes, kind, queues
        self._start, self._stack, self._folder = start, stack, folder
        self._made = []
        self.moorage = None
        self.scheduler = {"native": "moorage", "kueue": "default-scheduler", "volcano": "volcano"}[queues]

    async def open(self, cpus, racks=1, release_after="1m"):
        """Start Moorage with room for so many pods.

        With Kueue's queues the room is quota, kube-scheduler binds, and only a flavor's label and toleration lead to
        the right nodes. Otherwise it is all that the nodes have.
        """
        kueue = self.queues == "kueue"
        for index in range(racks):
            node = NodeBuilder(f"ours-{index}").label("rack", f"r{index}")
            node = node.allocatable(cpu=cpus // racks * (4 if kueue else 1), memory="1Ti").allocatable(
                {"ephemeral-storage": "1Ti"}
            )
            await self._create(node.label("for", "batch").taint("batch") if kueue else node)
        if kueue:
            await self._create(
                NodeBuilder("other").allocatable(cpu=999, memory="9Ti").label("rack", "other"),
                flavor("batch", nodeLabels={"for": "batch"}, tolerations=[{"key": "batch", "operator": "Exists"}]),
                priorities(9),
                queue("q", groups=[_quota(cpus)], preemption={"withinClusterQueue": "LowerPriority"}),
            )
        elif self.queues == "native":
            await self._create(thing("moorage.dev/v1alpha1", "Queue", "q", spec={}))
        config = self._folder / "moorage.yaml"
        config.write_text(yaml.safe_dump({"plugins": {"elastic": {"settings": {"releaseAfter": release_after}}}}))
        arguments = ["--config", config, *(() if self.queues == "native" else ("--serve", self.queues))]
        webhook = await self._stack.enter_async_context(webhook_called(self.kube, self._start, *arguments))
        self.moorage = webhook.process

    async def submit(self, name, *, urgent=False, time_limit=0, change=None, **wishes):
        """Submit a job that has only its queue's label, and leave the rest to the webhooks."""
        kueue = self.queues == "kueue"
        order = Order(
            f"{name}{next(_NUMBERS)}", self.scheduler, priority_class="urgent" if urgent and not kueue else "", **wishes
        )
        *needs, job = self.kind.manifests(order)
        own = job["metadata"]
        if kueue:
            own["labels"] |= {f"{K}queue-name": "q"} | ({f"{K}priority-class": "p9"} if urgent else {})
            own["labels"] |= {f"{K}max-exec-time-seconds": str(time_limit)} if time_limit else {}
        elif self.queues == "native":
            own["labels"]["moorage.dev/queue"] = "q"
            own["annotations"] |= {"moorage.dev/time-limit": str(time_limit)} if time_limit else {}
        if change:
            change(job)
        if needs:
            await self._create(*needs)
            # The operator's webhook looks for them in a cache.
            path = path_of(job).rpartition("/")[0]
            await eventually(lambda: attempt(self.kube.request("POST", path, job, dryRun="All")))
        await self._create(job)
        return Job(self, job)

    async def intrude(self):
        """Start an urgent pod of one CPU in the native queue, and return its path once it has a node."""
        pod = PodBuilder(f"intruder{next(_NUMBERS)}").requests(cpu=1).label("moorage.dev/queue", "q")
        await self._create(pod.merge({"spec": {"priorityClassName": "urgent"}}))
        made = self._made[-1]

        async def bound():
            return made["metadata"]["uid"] in self.nodes.bound

        await eventually(bound, PATIENCE)
        return _path(made)

    async def describe(self):
        """Say what a person needs to understand a failure."""
        lines = []
        for made in self._made:
            if (now := await attempt(self.kube.request("GET", _path(made)))) and "namespace" in made["metadata"]:
                lines += [f"{made['kind']} {now['metadata']['name']} {now['metadata'].get('annotations')}"]
                lines += [f"  {now.get('status')}"]
        for pod in await self.kube.items("Pod"):
            where = pod["spec"].get("nodeName") or pod["status"].get("conditions")
            lines += [f"Pod {pod['metadata']['name']} {pod['status']['phase']} {pod['spec']['schedulerName']} {where}"]
        events = sorted(await self.kube.items("Event"), key=lambda each: int(each["metadata"]["resourceVersion"]))
        lines += [
            f"Event {e['involvedObject']['kind']} {e['involvedObject'].get('name')} {e['reason']}: {e.get('message')}"
            for e in events
        ]
        return "\n".join(lines)

    async def clear(self):
        nodes = [each for each in self._made if each["kind"] == "Node"]
        for made in reversed([each for each in self._made if each not in nodes]):
            await attempt(self.kube.request("DELETE", _path(made), propagationPolicy="Background"))

        async def emptied():
            await self.kube.request("DELETE", collection("v1", "Pod", "default"))
            return not await self.kube.items("Pod")

        await eventually(emptied, PATIENCE, every=0.3)
        for path in (
            collection("v1", "Node"),
            collection("v1", "Event", "default"),
            collection(VERSION, "Workload", "default"),
        ):
            await self.kube.request("DELETE", path)

    async def _create(self, *objects):
        self._made += await self.kube.create(*objects)


class Job:
    def __init__(self, bed, manifest):
        self._bed, self._kube, self._kind = bed, bed.kube, bed.kind
        self.name, self.path = manifest["metadata"]["name"], path_of(manifest)

    async def read(self):
        return await self._kube.request("GET", self.path)

    async def read_workload(self):
        """Return the object that Moorage suspends."""
        job = await self.read()
        if not self._kind.acts_through:
            return job
        made = await self._kube.request("GET", collection(job["apiVersion"], self._kind.acts_through, "default"))
        (own,) = (each for each in made["items"] if each["metadata"]["ownerReferences"][0]["name"] == self.name)
        return own

    def pods(self, *parts):
        """Its pods that are neither finished nor being deleted."""
        own = (pod for pod in self._bed.nodes.pods if labels(pod).get(JOB) == self.name and is_live(pod))
        return [pod for pod in own if not parts or labels(pod)[PART] in parts]

    def uids(self):
        return {pod["metadata"]["uid"] for pod in self.pods()}

    def ever_bound(self):
        return {uid for uid, pod in self._bed.nodes.bound.items() if labels(pod).get(JOB) == self.name}

    async def outcome(self):
        return self._kind.outcome(await self.read()) if self._kind.outcome else ""

    async def runs(self, count=None, without=frozenset(), waiting=0):
        """Wait until so many pods run, none of those given, and so many more wait. Return the uids of the former."""
        count = count or self._kind.pods

        async def running():
            assert not await self.outcome()
            phases = sorted(pod["status"]["phase"] for pod in self.pods())
            return phases == ["Pending"] * waiting + ["Running"] * count and not self.uids() & without

        await eventually(running, PATIENCE, every=0.2)
        placed = [pod for pod in self.pods() if pod["spec"].get("nodeName")]
        assert [pod["spec"]["nodeName"].startswith("ours") for pod in placed] == [True] * count
        assert {pod["spec"]["schedulerName"] for pod in self.pods()} == {self._bed.scheduler}
        return {pod["metadata"]["uid"] for pod in placed}

    async def waits(self):
        """Wait until Moorage has said that there is no room for it, and see that it has started nothing."""
        earlier = self.ever_bound()

        async def told():
            assert self.ever_bound() == earlier
            said = [each for each in self._bed.moorage.logged("waiting") if f"/{self.name}-" in f"{each['workload']}-"]
            return any(each["reason"] in ("Unschedulable", "OverLimit") for each in said)

        await eventually(told, PATIENCE, every=0.3)
        await self.keeps(
            lambda: self.ever_bound() == earlier and not any(p["spec"].get("nodeName") for p in self.pods()), 1
        )

    async def keeps(self, holds, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert holds(), [(pod["metadata"]["name"], pod["status"]["phase"]) for pod in self.pods()]
            await asyncio.sleep(0.1)

    async def has_no_pods(self):
        async def gone():
            return not self.pods()

        await eventually(gone, PATIENCE)

    async def ends(self, outcome):
        assert await eventually(self.outcome, PATIENCE, every=0.2) == outcome

    async def finish(self):
        """Let its work succeed or, if it is of a kind that never ends, delete it."""
        if not self._kind.outcome:
            return await self.cancel()
        for pod in self.pods(*self._kind.exiting):
            await attempt(self._bed.nodes.exit(pod))
        await self.ends("Succeeded")
        return await self.has_no_pods()

    async def cancel(self):
        await self._kube.request("DELETE", self.path, propagationPolicy="Background")
        await self.has_no_pods()

    async def edit(self, pointer, value):
        patch = [{"op": "add", "path": pointer, "value": value}]
        await self._kube.request("PATCH", self.path, patch, "application/json-patch+json")

    async def add_worker(self):
        count = await self.read()
        for step in self._kind.workers.split("/")[1:]:
            count = count[int(step) if step.isdecimal() else step]
        await self.edit(self._kind.workers, count + 1)


def _quota(cpus):
    quota = group(batch=cpus)
    quota["coveredResources"].append("memory")
    quota["flavors"][0]["resources"].append({"name": "memory", "nominalQuota": "1Ti"})
    return quota


def _path(made):
    metadata = made["metadata"]
    return f"{collection(made['apiVersion'], made['kind'], metadata.get('namespace'))}/{metadata['name']}"
