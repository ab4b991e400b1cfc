"""`moorage migrate` between a real Kueue, with its webhooks on, and a running Moorage.

KUEUE names Kueue's binary, and KUEUE_CRDS the folder config/components/crd/bases of its source.
"""

import asyncio
import base64
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder
from tests.support import job_manifests
from tests.support.actors import acting, kubelets, loose_crd
from tests.support.control_plane import ControlPlane, free_port, running
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually
from tests.support.kueue import VERSION, K, flavor, group, queue, thing
from tests.support.migration import (
    CONFIGURATION,
    HOME,
    KUEUE,
    KUEUE_POD,
    install_moorage,
    kueue_installation,
    kueue_pod,
    labelled,
    migrate,
    register_api,
    report_replicas,
    run_migrate,
)
from tests.support.process import moorage_running
from tests.support.programs import find_programs
from tests.support.webhook import attempt, printed, put, service

pytestmark = pytest.mark.skipif(not {"KUEUE", "KUEUE_CRDS"} <= os.environ.keys(), reason="needs KUEUE and KUEUE_CRDS")

JOBS, WORKLOADS = collection("batch/v1", "Job", "default"), collection(VERSION, "Workload", "default")
HOSTNAME, LOOPBACK = "kubernetes.io/hostname", {"type": "ExternalName", "externalName": "localhost"}
KUBEFLOW = {
    "TFJob": ("tf", "v1", "PS", "Worker"),
    "PyTorchJob": ("pytorch", "v1", "Master", "Worker"),
    "PaddleJob": ("paddle", "v1", "Master", "Worker"),
    "XGBoostJob": ("xgb", "v1", "Master", "Worker"),
    "JAXJob": ("jax", "v1", "Worker"),
    "MPIJob": ("mpi", "v2beta1", "Launcher", "Worker"),
}
OTHER_KINDS = {
    **{kind: f"kubeflow.org/{version}" for kind, (_, version, *_) in KUBEFLOW.items()},
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "RayCluster": "ray.io/v1",
    "RayJob": "ray.io/v1",
}


class RealKueue:
    """Installs Kueue, and plays the Deployment controller and the kubelet for it. It listens only on loopback."""

    def __init__(self, plane):
        self._plane, self._port, self._process, self._started = plane, free_port(), ExitStack(), False
        self._certificates = plane.directory / "kueue-certificates"
        self._certificates.mkdir()
        frameworks = [f"{version.partition('/')[0]}/{kind.lower()}" for kind, version in OTHER_KINDS.items()]
        self._configuration = CONFIGURATION | {
            "namespace": HOME,
            "health": {"healthProbeBindAddress": "0"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": "127.0.0.1", "port": self._port, "certDir": str(self._certificates)},
            "leaderElection": {"leaderElect": False},
            "featureGates": {"VisibilityOnDemand": False},
            "integrations": {"frameworks": ["batch/job", "pod", "statefulset", *frameworks]},
        }

    def manifests(self):
        crds, address = (
            Path(os.environ["KUEUE_CRDS"]),
            {"namespace": HOME, "name": "kueue-webhook-service", "port": self._port},
        )
        yield thing("v1", "Namespace", HOME)
        yield thing("v1", "Secret", "kueue-webhook-server-cert", HOME)
        yield thing("v1", "Service", address["name"], HOME, spec=LOOPBACK)
        for crd in (yaml.load(path.read_text(), yaml.CSafeLoader) for path in sorted(crds.glob("*.yaml"))):
            if crd["spec"]["names"]["kind"] in (
                "LocalQueue",
                "ClusterQueue",
                "Cohort",
                "Workload",
                "MultiKueueCluster",
            ):
                webhook = {
                    "clientConfig": {"service": address | {"path": "/convert"}},
                    "conversionReviewVersions": ["v1"],
                }
                crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
            yield labelled(crd)
        spared = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", HOME]}
        for configuration in documents((crds.parents[1] / "webhook" / "manifests.yaml").read_text()):
            configuration["metadata"]["name"] = f"kueue-{configuration['metadata']['name']}"
            for webhook in configuration["webhooks"]:
                webhook["clientConfig"]["service"] |= address
                webhook["namespaceSelector"] = {"matchExpressions": [spared]}
            yield labelled(configuration)
        yield from kueue_installation(self._configuration)

    async def play(self, kube):
        secret = await kube.request("GET", f"{collection('v1', 'Secret', HOME)}/kueue-webhook-server-cert")
        for name, data in secret.get("data", {}).items():
            if not (self._certificates / name).exists():
                (self._certificates / name).write_bytes(base64.b64decode(data))
        wanted = bool((await kube.request("GET", KUEUE))["spec"]["replicas"])
        if wanted and not self._started:
            await kube.create(kueue_pod())
            (path := self._plane.directory / "kueue.yaml").write_text(yaml.safe_dump(self._configuration))
            command, env = [os.environ["KUEUE"], f"--config={path}"], {"KUBECONFIG": str(self._plane.admin_kubeconfig)}
            self._process.enter_context(running(command, self._plane.directory / "kueue.log", env=env))
        elif self._started and not wanted:
            self.close()
            await kube.request("DELETE", KUEUE_POD, gracePeriodSeconds="0")
        self._started = wanted
        await report_replicas(kube, KUEUE, int(self.is_ready()))

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
            return True
        return False

    def close(self):
        self._process.close()


def job(name, queue, pods=1, cpu=1):
    return JobBuilder(name).parallelism(pods).completions(pods).requests(cpu=cpu).queue(queue).suspend(False)


def work(side):
    """One job of each sort, all of which have quota but for the last."""
    yield job(f"{side}-plain", "roomy", 2)
    yield job(f"{side}-evicted", "roomy")
    yield job(f"{side}-racked", "racks", 2).template(
        {"metadata": {"annotations": {f"{K}podset-required-topology": "rack"}}}
    )
    yield job(f"{side}-anywhere", "racks", 2)
    yield job(f"{side}-partial", f"{side}-small", 4).annotation(f"{K}job-min-parallelism", "1")
    for name in ("lone", "group-0", "group-1"):
        pod = (
            PodBuilder(f"{side}-{name}").scheduler("default-scheduler").requests(cpu=1).label(f"{K}queue-name", "roomy")
        )
        if name != "lone":
            pod = pod.label(f"{K}pod-group-name", f"{side}-group").annotation(f"{K}pod-group-total-count", "2")
        yield pod
    others = [job_manifests.job_set(job_manifests.replicated("b", 2, 2), job_manifests.replicated("a", 1))]
    for kind, (field, version, *roles) in KUBEFLOW.items():
        others.append(job_manifests.kubeflow(kind, field, version, {"runPolicy": {}}, **dict.fromkeys(roles, 1)))
    workers = {"groupName": "W", "replicas": 2, "numOfHosts": 2, "template": job_manifests.template()}
    ray = {"headGroupSpec": {"template": job_manifests.template()}, "workerGroupSpecs": [workers]}
    submitted = {"rayClusterSpec": ray, "submissionMode": "K8sJobMode", "shutdownAfterJobFinishes": True}
    others += [
        job_manifests.manifest("ray.io/v1", "RayCluster", **ray),
        job_manifests.manifest("ray.io/v1", "RayJob", **submitted),
    ]
    for each in (each.label(f"{K}queue-name", "roomy").build() for each in others):
        each["metadata"]["name"] = f"{side}-{each['kind'].lower()}"
        yield each
    yield job(f"{side}-waits", f"{side}-small", cpu=2)


def queues():
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": HOSTNAME}]
    for name in ("a0", "a1", "a2"):
        node = NodeBuilder(name).allocatable(cpu=40, memory="64Gi").label("rack", "a").label("for", "all").build()
        node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
        yield node
    yield thing(VERSION, "Topology", "t", spec={"levels": levels})
    yield flavor(nodeLabels={"for": "all"}, tolerations=[{"key": "spot", "operator": "Exists"}])
    yield flavor("racked", nodeLabels={"for": "all"}, topologyName="t")
    quotas = [{"name": "cpu", "nominalQuota": 90}, {"name": "memory", "nominalQuota": "9Gi"}]
    roomy = {"coveredResources": ["cpu", "memory"], "flavors": [{"name": "any", "resources": quotas}]}
    yield (
        queue("roomy", groups=[roomy]),
        queue("racks", groups=[group(racked=9)]),
        queue("k-small", 2),
        queue("m-small", 2),
    )


class Watched:
    """The work in the cluster, as far as a switch must leave it alone."""

    def __init__(self, kube):
        self.kube = kube

    async def workloads(self):
        """By the name of the job, or of the pod group."""
        items = (await self.kube.request("GET", WORKLOADS))["items"]
        owners = (
            each["metadata"]["ownerReferences"][0]["name"].removesuffix("-0").removesuffix("-1") for each in items
        )
        return dict(zip(owners, items, strict=True))

    async def admitted(self):
        return {name for name, each in (await self.workloads()).items() if "admission" in each.get("status", {})}

    async def job(self, name):
        return await self.kube.request("GET", f"{JOBS}/{name}")

    async def running(self, job=""):
        pods = (await self.kube.request("GET", collection("v1", "Pod", "default")))["items"]
        live = (
            pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        )
        return {
            pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in live if pod["metadata"]["name"].startswith(job)
        }

    async def until_running(self, job, count):
        async def reached():
            return len(await self.running(job)) == count

        await eventually(reached, 60, 0.3)

    async def untouched(self):
        """The uids of running pods and of Workloads, and each job's generation, which a suspend would raise."""
        jobs = {}
        for kind, version in {"Job": "batch/v1", **OTHER_KINDS}.items():
            for each in (await self.kube.request("GET", collection(version, kind, "default")))["items"]:
                jobs[each["metadata"]["name"]] = each["metadata"]["generation"]
        uids = {
            name: (each["metadata"]["uid"], "admission" in each["status"])
            for name, each in (await self.workloads()).items()
        }
        return await self.running(), jobs, uids

    async def submit(self, side):
        *fitting, waiting = work(side)
        await self.kube.create(fitting)
        await self.until_running(f"{side}-", 12)
        await self.kube.create(waiting)

        async def settled():
            found = [each for name, each in (await self.workloads()).items() if name.startswith(f"{side}-")]
            admitted = sum("admission" in each.get("status", {}) for each in found)
            return (len(found), admitted) == (17, 16) and all("status" in each for each in found)

        await eventually(settled, 120, 0.3)
        await self.prove_in_charge(f"{side}-probe")

    async def prove_in_charge(self, name):
        """Run a new job, by which time whoever is in charge has been through the older ones."""
        await eventually(lambda: attempt(self.kube.create(job(name, "roomy"))), 60, 0.5)
        await self.until_running(name, 1)
        await asyncio.sleep(5)
        await self.kube.request("DELETE", f"{JOBS}/{name}", propagationPolicy="Background")
        await self.until_running(name, 0)

        async def is_gone():
            return name not in await self.workloads()

        await eventually(is_gone, 60, 0.3)

    async def goes_on(self, side):
        """Have whoever is in charge deal with the jobs that this side admitted."""
        name = f"{side}-evicted"
        path = f"{WORKLOADS}/{(await self.workloads())[name]['metadata']['name']}"
        await self.kube.patch(path, {"spec": {"active": False}})

        async def is_restored():
            spec = (await self.job(name))["spec"]["template"]["spec"]
            return not (spec.get("nodeSelector") or spec.get("tolerations") or name in await self.admitted())

        await eventually(is_restored, 60, 0.3)
        await self.until_running(name, 0)
        await self.kube.patch(path, {"spec": {"active": True}})
        await self.until_running(name, 1)

        for name in (f"{side}-racked", f"{side}-anywhere", "served"):
            await self.kube.delete_pod(max(await self.running(name)))
            await self.until_running(name, 2)

        path = f"{WORKLOADS}/{(await self.workloads())[f'{side}-partial']['metadata']['name']}"
        await self.kube.patch(path, {"spec": {"active": False}})
        await self.until_running(f"{side}-waits", 1)
        assert (await self.job(f"{side}-partial"))["spec"]["parallelism"] == 4

        await self.kube.request("DELETE", f"{collection('v1', 'Pod', 'default')}/{side}-lone")

        async def lone_is_gone():
            return f"{side}-lone" not in await self.workloads()

        await eventually(lone_is_gone, 60, 0.3)


async def test_from_kueue_to_moorage_and_back_no_pod_restarts(tmp_path):
    with ControlPlane(find_programs(), tmp_path) as plane, ExitStack() as programs:
        programs.callback((kueue := RealKueue(plane)).close)
        async with administering(plane) as kube:
            await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()))
            await kube.create(loose_crd(version, kind) for kind, version in OTHER_KINDS.items())
            await kube.create(kueue.manifests())
            programs.enter_context(plane.controller_manager("job", "statefulset", "garbagecollector"))
            programs.enter_context(plane.kube_scheduler("default-scheduler"))
            async with acting(kube, kubelets, kueue.play):
                await eventually(lambda: attempt(kube.create(flavor("probe"))), 180, 1)
                await kube.create(queues())
                served_pod = {"containers": job_manifests.template()["spec"]["containers"]}
                stateful = service("StatefulSet", "served", {f"{K}queue-name": "roomy"}, **served_pod)
                stateful["spec"]["replicas"] = 2
                await kube.create(stateful)
                await (watched := Watched(kube)).until_running("served", 2)
                await watched.submit("k")
                assert "Moorage is not installed" in (await run_migrate(plane, "--apply")).stderr

                config, ports = tmp_path / "moorage-config.yaml", (free_port(), free_port())
                config.write_text(await install_moorage(kube, await migrate(plane, "--values")))
                served = ["--serve", "kueue", "--config", config]
                await put(kube, *printed("webhooks", *served, "--url", f"https://127.0.0.1:{ports[0]}"))
                await kube.create(thing("v1", "Service", "moorage-api", "moorage-system", spec=LOOPBACK))
                await register_api(kube, service={"port": ports[1]})
                flags = [*served, "--webhook", f"127.0.0.1:{ports[0]}", "--api", f"127.0.0.1:{ports[1]}"]
                async with moorage_running(plane.moorage_kubeconfig, tmp_path / "data", flags) as moorage:
                    await moorage.says("not serving")
                    await there_and_back(plane, kube, watched)


async def there_and_back(plane, kube, watched):
    async def can_take_over():
        return not (await migrate(plane))["problems"]

    async def switch(flag):
        before = await watched.untouched()
        print((await run_migrate(plane)).output)
        result = await run_migrate(plane, flag)
        print(result.output)
        assert result.exit_code == 0, result.output
        await watched.prove_in_charge(f"after{flag[1:]}")
        assert await watched.untouched() == before
        assert (await kube.request("GET", collection(f"{K}v1beta1", "Workload")))["items"]

    await eventually(can_take_over, 60, 1)
    plan = await migrate(plane)
    assert (plan["evicted"], plan["admitted"], list(plan["waiting"])) == ({}, {}, ["Job default/k-waits"])
    await switch("--apply")
    pending = await kube.request("GET", f"/apis/visibility.{VERSION}/clusterqueues/k-small/pendingworkloads")
    assert len(pending["items"]) == 1
    await watched.goes_on("k")
    await watched.submit("m")
    await switch("--undo")
    await watched.goes_on("m")
    await switch("--apply")
