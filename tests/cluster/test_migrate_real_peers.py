"""`moorage migrate` from the real Volcano, KAI and YuniKorn to a running Moorage, and back, with work on both sides.

The variables of `real_volcano.py`, `real_kai.py` and `real_yunikorn.py` name the programs. KAI's and YuniKorn's
webhooks listen on every address, so those two tests run only in a network namespace of their own.
"""

import asyncio
import base64
import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from moorage.adapters.testing import PodBuilder
from moorage.core.api import RESERVATIONS
from tests.support import dialects as d
from tests.support import job_manifests, real_kai, real_volcano, real_yunikorn
from tests.support.actors import acting, kubelets
from tests.support.control_plane import ControlPlane, free_port, running
from tests.support.device_plugin import device_plugin
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually, pod_path
from tests.support.kueue import thing
from tests.support.migration import install_moorage
from tests.support.peer_installations import (
    Deployments,
    deployment,
    migrate,
    run_migrate,
    volcano_scheduler,
    webhook_configuration,
)
from tests.support.process import moorage_running
from tests.support.programs import find_programs
from tests.support.webhook import attempt, printed, put

KAI, KAI_RESERVATIONS = "kai-scheduler", "kai-resource-reservation"
needs_own_network = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] != [], reason="needs `unshare --net`"
)


def ready_node(name, **resources):
    node = d.node(name, **resources).label("kubernetes.io/hostname", name).build()
    node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    node["status"]["capacity"] = node["status"]["allocatable"]
    return node


class Rehearsal:
    """A cluster with 4 cores, and with one of the systems installed. Each job is two pods of one core."""

    def __init__(self, name, plane, kube, stack):
        self.name, self.plane, self.kube, self.stack = name, plane, kube, stack

    async def play(self, namespace, programs, *actors):
        self.deployments = Deployments(namespace, programs)
        self.stack.push_async_callback(self.deployments.aclose)
        await self.stack.enter_async_context(acting(self.kube, self.deployments.play))
        await self.stack.enter_async_context(acting(self.kube, kubelets, *actors))

    async def pods(self, prefix="", namespace="default"):
        listed = (await self.kube.request("GET", collection("v1", "Pod", namespace)))["items"]
        return [pod for pod in listed if pod["metadata"]["name"].startswith(prefix)]

    async def until(self, prefix, count, *, bound=True, namespace="default"):
        async def is_so():
            pods = await self.pods(prefix, namespace)
            return sum(("nodeName" in pod["spec"]) == bound for pod in pods) == count

        await eventually(is_so, 180, 0.3)

    async def finish(self, prefix):
        for pod in await self.pods(prefix):
            await self.kube.finish(pod["metadata"]["name"])

    async def start_moorage(self):
        config, port = self.plane.directory / "moorage-config.yaml", free_port()
        config.write_text(await install_moorage(self.kube, await migrate(self.plane, self.name, "--values")))
        served = ["--serve", self.name, "--config", config]
        await put(self.kube, *printed("webhooks", *served, "--url", f"https://127.0.0.1:{port}"))
        flags, data = [*served, "--webhook", f"127.0.0.1:{port}"], self.plane.directory / "data"
        self.moorage = await self.stack.enter_async_context(moorage_running(self.plane.moorage_kubeconfig, data, flags))

        async def can_take_over():
            return self.moorage.logged("not serving") and not (await migrate(self.plane, self.name))["problems"]

        await eventually(can_take_over, 240, 1)

    async def switch(self, flag, *options):
        result = await run_migrate(self.plane, self.name, flag, *options)
        print(result.output)
        assert result.exit_code == 0, result.output
        assert not (await migrate(self.plane, self.name, flag))["changes"]

    async def there_and_back(self, job, under_moorage=None, differing=()):
        """`first` and `second` run already. `differing` are the objects that need `--force`."""
        kube, started = self.kube, await self._started("first", "second")
        await kube.create(job("third"))
        await self.until("third", 2, bound=False)
        plan = await migrate(self.plane, self.name)
        assert (plan["inCharge"], plan["evicted"], plan["admitted"], len(plan["waiting"]) > 0) == (
            self.name,
            {},
            {},
            True,
        )
        assert {each["object"] for each in plan["differences"]} == set(differing)
        await self.switch("--apply", *(["--force"] if differing else []))
        assert not any("scheduler" in name for name in self.deployments.running)
        await self.finish("first")
        await self.until("third", 2)
        started |= await self._started("third")
        await kube.create(job("fourth"))
        await self.until("fourth", 2, bound=False)
        if under_moorage:
            await under_moorage()
        await self.switch("--undo")
        await self.until("fourth", 2, bound=False)
        assert started.items() >= (await self._started("second", "third")).items()
        await self.finish("second")
        await self.until("fourth", 2)
        assert [started[name] for name in await self._started("third")] == list((await self._started("third")).values())
        assert "moorage" not in {each["reportingComponent"] for each in await self._binds("fourth")}

    async def _started(self, *jobs):
        pods = [pod for job in jobs for pod in await self.pods(job)]
        assert len(pods) == 2 * len(jobs)
        assert not any("deletionTimestamp" in pod["metadata"] or pod["status"]["phase"] == "Failed" for pod in pods)
        return {pod["metadata"]["name"]: (pod["metadata"]["uid"], pod["spec"]["nodeName"]) for pod in pods}

    async def _binds(self, job):
        events = await self.kube.items("Event", fieldSelector="reason=Scheduled")
        return [each for each in events if each["involvedObject"]["name"].startswith(job)]


@asynccontextmanager
async def rehearsing(name, namespace, directory):
    with ControlPlane(find_programs(), directory) as plane:
        async with administering(plane) as kube, AsyncExitStack() as stack:
            await kube.create(thing("v1", "Namespace", each) for each in ("moorage-system", namespace))
            await kube.create(documents(widest_rbac()), ready_node("n", cpu=4, memory="8Gi"))
            yield Rehearsal(name, plane, kube, stack)


def volcano_job(name):
    template = job_manifests.template()
    template["spec"] = {"containers": template["spec"]["containers"], "restartPolicy": "Never"}
    spec = {"queue": "team", "tasks": [{"name": "main", "replicas": 2, "template": template}]}
    return thing("batch.volcano.sh/v1alpha1", "Job", name, "default", spec=spec)


@real_volcano.needs_volcano
async def test_volcano_keeps_its_controllers_and_its_admission(tmp_path):
    async with rehearsing("volcano", "volcano-system", tmp_path) as cluster:
        kube, plane = cluster.kube, cluster.plane
        conf = d.volcano_conf(
            "enqueue, allocate, backfill", ["priority", "gang", "conformance"], ["predicates", "nodeorder"]
        )
        await real_volcano.install_volcano(kube)
        await kube.create(conf, volcano_scheduler(), d.volcano_queue("team", parent="root"))
        await real_volcano.open_queues(kube)
        cluster.stack.enter_context(real_volcano.controllers_running(plane))
        await cluster.stack.enter_async_context(real_volcano.admission_running(plane, kube))
        scheduler = partial(real_volcano.volcano_running, plane, real_volcano.conf_text(conf), install=False)
        await cluster.play("volcano-system", {"volcano-scheduler": scheduler})
        for name in ("first", "second"):
            await eventually(lambda name=name: attempt(kube.create(volcano_job(name))), 60, 0.5)
            await cluster.until(name, 2)
        await cluster.start_moorage()
        await cluster.there_and_back(volcano_job)


def yunikorn_job(name):
    """Those of `third` name the scheduler, and the admission controller gives it to the others."""
    pod = d.yunikorn_pod(name, "root.team").scheduler("yunikorn" if name == "third" else "default-scheduler")
    return d.in_task_group(pod, "main", d.task_group("main", 2), parameters="gangSchedulingStyle=Hard").replicas(2)


@needs_own_network
@pytest.mark.skipif(not real_yunikorn.program("yunikorn-admission"), reason="YUNIKORN names no folder of programs")
async def test_yunikorn_keeps_its_admission_controller_and_loses_its_placeholders(tmp_path):
    async with rehearsing("yunikorn", "yunikorn", tmp_path) as cluster:
        kube, plane, names = cluster.kube, cluster.plane, ("yunikorn-scheduler", "yunikorn-admission-controller")
        await real_yunikorn.install_yunikorn(kube, interval="300ms")
        await kube.create(d.yunikorn_config(d.yunikorn_queue("team")))
        await kube.create(deployment("yunikorn", name, {"app": "yunikorn", "component": name}) for name in names)
        await cluster.stack.enter_async_context(real_yunikorn.admission_running(plane, kube))
        await cluster.play("yunikorn", {"yunikorn-scheduler": partial(real_yunikorn.scheduler_running, plane)})
        for name in ("first", "second"):
            await kube.create(yunikorn_job(name))
            await cluster.until(name, 2)
        await cluster.start_moorage()

        async def under_moorage():
            assert not await cluster.pods("tg-")
            await kube.create(d.yunikorn_pod("named", "root.team", user="forged").requests(cpu=9))
            assert '"admin"' in (await kube.pod("named"))["metadata"]["annotations"][f"{d.Y}user.info"]
            await kube.delete_pod("named")

        # It has the test's settings for YuniKorn's log and its client.
        await cluster.there_and_back(yunikorn_job, under_moorage, ["ConfigMap yunikorn/yunikorn-defaults"])


def kai_job(name):
    return PodBuilder(name).scheduler(KAI).requests(cpu=1).label("kai.scheduler/queue", "team").replicas(2)


def share(name):
    return PodBuilder(name).scheduler(KAI).label("kai.scheduler/queue", "team").annotation("gpu-fraction", "0.5")


async def kai_webhooks(plane, kube):
    """Register the webhooks of KAI's admission and queue controller, and return how to run those."""
    ports, folder = {"admission": free_port(), "queue-controller": 9443}, plane.directory / "kai-tmp"
    (certificates := folder / "k8s-webhook-server/serving-certs").mkdir(parents=True)
    certificate = plane.authority.issue_cert(*(f"{name}.{KAI}.svc" for name in ports))
    for name in ("tls.crt", "tls.key"):
        certificate.private_key_and_cert_chain_pem.write_to_path(certificates / name)

    def configuration(name, app, path, *rule, kind="Validating"):
        service = {"namespace": KAI, "name": app, "port": ports[app], "path": path}
        client = {"service": service, "caBundle": base64.b64encode(plane.ca.read_bytes()).decode()}
        return webhook_configuration(name, app, rule, client, kind)

    @asynccontextmanager
    async def program(name, port, *options):
        async def listens():
            with suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return True

        variables = {"KUBECONFIG": str(plane.admin_kubeconfig), "TMPDIR": str(folder)}
        with running([Path(os.environ["KAI"], name), *options], plane.directory / f"{name}.log", env=variables):
            await eventually(listens, 120, 0.2)
            yield

    loopback, queues = {"type": "ExternalName", "externalName": "localhost"}, ("scheduling.run.ai", "v2", "queues")
    await kube.create(
        (thing("v1", "Service", name, KAI, spec=loopback) for name in ports),
        configuration("mutating-kai-admission", "admission", "/mutate--v1-pod", "", "v1", "pods", kind="Mutating"),
        configuration("validating-kai-admission", "admission", "/validate--v1-pod", "", "v1", "pods"),
        configuration("kai-queue-validation-v2", "queue-controller", "/validate-scheduling-run-ai-v2-queue", *queues),
    )
    quiet = ["--metrics-bind-address=0", "--health-probe-bind-address=0", "--gpu-sharing-enabled"]
    return {
        "admission": partial(
            program, "kai-admission", ports["admission"], f"--webhook-addr={ports['admission']}", *quiet
        ),
        "queue-controller": partial(program, "kai-queuecontroller", 9443, "--metrics-listen-address=0"),
    }


async def kai_operator_and_reservations(kube):
    """Restore the other Deployments while the operator's pod exists, and have reservation pods report their GPU."""
    path = collection("apps/v1", "Deployment", KAI)
    others = [each for each in (await kube.request("GET", path))["items"] if each["metadata"]["name"] != "kai-operator"]
    for each in others:
        if not each["spec"]["replicas"] and await attempt(kube.pod("kai-operator-0", KAI)):
            await kube.patch(f"{path}/{each['metadata']['name']}", {"spec": {"replicas": 1}})
    for pod in (await kube.request("GET", collection("v1", "Pod", KAI_RESERVATIONS)))["items"]:
        reported = {"metadata": {"annotations": {"run.ai/reserve_for_gpu_index": "0"}}}
        await kube.patch(pod_path(pod["metadata"]["name"], KAI_RESERVATIONS), reported)


@needs_own_network
@real_kai.needs_kai
async def test_kai_keeps_its_grouper_and_no_shared_gpu_is_lost_or_given_twice(tmp_path):
    async with rehearsing("kai", KAI, tmp_path) as cluster:
        kube, plane = cluster.kube, cluster.plane
        await real_kai.install_kai(kube)
        gpu_node = ready_node("dead-gpus", cpu="500m", memory="8Gi", gpus=2)
        gpu_node["metadata"]["labels"] |= {"nvidia.com/gpu.memory": "16000", "nvidia.com/gpu.count": "2"}
        runtime = thing("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="nvidia")
        await kube.create(gpu_node, runtime, thing("v1", "Namespace", KAI_RESERVATIONS))
        await kube.create(d.kai_queue("all", 2), d.kai_queue("team", 2, parentQueue="all"))
        for each in (d.priority_class("moorage-gpu-reservation", 10**9), thing("v1", "Namespace", RESERVATIONS)):
            await attempt(kube.create(each))
        programs = await kai_webhooks(plane, kube) | {
            "kai-scheduler-default": partial(real_kai.scheduler_running, plane),
            "binder": partial(real_kai.binder_running, plane),
            "pod-grouper": partial(real_kai.grouper_running, plane),
        }
        await kube.create(deployment(KAI, name) for name in ("kai-operator", *programs))
        await cluster.play(KAI, programs, kai_operator_and_reservations)
        plugin = await cluster.stack.enter_async_context(device_plugin(kube, "dead-gpus", 2))
        await eventually(lambda: attempt(kube.create(share("before"))), 120, 0.5)
        await kube.create(kai_job("first"), kai_job("second"))
        for name, count in (("first", 2), ("second", 2), ("before", 1)):
            await cluster.until(name, count)
        await cluster.start_moorage()

        async def device_variable(name):
            variables = (await kube.pod(name))["spec"]["containers"][0]["env"]
            return next(iter(next(each["valueFrom"] for each in variables if each["name"] == "NVIDIA_VISIBLE_DEVICES")))

        async def whole_gpu_waits_for(sharers, name, namespace):
            await kube.create(d.kai_pod(name, "team"))
            await asyncio.sleep(4)
            await cluster.until(name, 1, bound=False)
            await cluster.finish(sharers)
            await cluster.until(name, 1)
            await cluster.until("", 0, namespace=namespace)

        async def under_moorage():
            assert {"pod-grouper", "admission"} == cluster.deployments.running.keys()
            await kube.create(d.kai_queue("new", parentQueue="all"), share("during"))
            await cluster.until("during", 1)
            assert await device_variable("during") == "fieldRef"
            await whole_gpu_waits_for("before", "whole-a", KAI_RESERVATIONS)

        await kube.create(share("before-too"))
        await cluster.until("before", 2)
        assert await device_variable("before-too") == "configMapKeyRef"
        await cluster.there_and_back(kai_job, under_moorage)
        await whole_gpu_waits_for("during", "whole-b", RESERVATIONS)
        await cluster.finish("whole-a")
        await kube.create(share("after"))
        await cluster.until("after", 1)
        assert (await device_variable("after"), plugin.rejected) == ("configMapKeyRef", [])
