"""Plays what would run on the nodes: the kubelet, a Spark driver, and Ray's dashboard."""

import re
import time
import uuid
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from aiohttp import web

from tests.operators.operators import DASHBOARD_PORT
from tests.support.kube import KubeError, collection, pod_path

_TERMINATED = 143
# How long a deleted pod is left as Failed, so that its operator sees it so.
_LINGER_SECONDS = 1


def is_live(pod):
    return pod["status"]["phase"] in ("Pending", "Running") and "deletionTimestamp" not in pod["metadata"]


def labels(pod):
    return pod["metadata"].get("labels", {})


class Nodes:
    """Runs every bound pod until a test ends it. Unlike the kubelet of other tests, it reports on each container."""

    def __init__(self, kube):
        self._kube = kube
        # As last listed.
        self.pods = []
        # Each pod that ever had a node, by uid.
        self.bound = {}
        self._stopped = {}

    async def __call__(self, kube):
        self.pods = await kube.items("Pod")
        for pod in self.pods:
            if pod["spec"].get("nodeName"):
                self.bound[pod["metadata"]["uid"]] = pod
                with suppress(KubeError):
                    await self._tend(pod)

    async def exit(self, pod, code=0):
        state = {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": _now()}}
        await self._report(pod, "Failed" if code else "Succeeded", state)

    async def _tend(self, pod):
        phase, now = pod["status"]["phase"], time.monotonic()
        if "deletionTimestamp" in pod["metadata"]:
            if phase in ("Pending", "Running"):
                await self.exit(pod, _TERMINATED)
            elif now > self._stopped.setdefault(pod["metadata"]["uid"], now) + _LINGER_SECONDS:
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
                await self._kube.request("DELETE", pod_path(pod["metadata"]["name"]), options)
        elif phase == "Pending":
            await self._report(pod, "Running", {"running": {"startedAt": _now()}})
        elif labels(pod).get("spark-role") == "driver":
            await self._drive(pod)

    async def _report(self, pod, phase, state):
        ready = phase == "Running"
        containers = [
            {"name": each["name"], "image": each["image"], "imageID": "", "restartCount": 0, "ready": ready}
            | {"state": state}
            for each in pod["spec"]["containers"]
        ]
        status = {
            "phase": phase,
            "podIP": "127.0.0.1",
            "startTime": pod["status"].get("startTime", _now()),
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": _now()}],
            "containerStatuses": containers,
        }
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": status}
        path = f"{pod_path(pod['metadata']['name'])}/status"
        await self._kube.request("PATCH", path, patch, "application/strategic-merge-patch+json")

    async def _drive(self, driver):
        """Keep as many executors as spark-submit wrote into the driver's ConfigMap, and delete them at the end."""
        application = labels(driver)["spark-app-selector"]
        own = [
            pod
            for pod in self.pods
            if labels(pod).items() >= {"spark-app-selector": application, "spark-role": "executor"}.items()
            and is_live(pod)
        ]
        if driver["status"]["phase"] != "Running":
            for pod in own:
                await self._kube.request("DELETE", pod_path(pod["metadata"]["name"]))
            return
        (volume,) = (each for each in driver["spec"]["volumes"] if each["name"] == "spark-conf-volume-driver")
        path = f"{collection('v1', 'ConfigMap', 'default')}/{volume['configMap']['name']}"
        conf = _properties((await self._kube.request("GET", path))["data"]["spark.properties"])
        for _ in range(int(conf["spark.executor.instances"]) - len(own)):
            await self._kube.create(_executor(driver, conf))


def _properties(text):
    pairs = (line.partition("=") for line in text.splitlines() if not line.startswith("#"))
    return {key: re.sub(r"\\(.)", r"\1", value) for key, _, value in pairs}


def _executor(driver, conf):
    def under(prefix):
        prefix = f"spark.kubernetes.{prefix}."
        return {key.removeprefix(prefix): value for key, value in conf.items() if key.startswith(prefix)}

    owner = {"apiVersion": "v1", "kind": "Pod", "controller": True}
    owner |= {key: driver["metadata"][key] for key in ("name", "uid")}
    own = {"spark-app-selector": labels(driver)["spark-app-selector"], "spark-role": "executor"}
    # Spark adds at least 384 MiB to the heap.
    memory = f"{int(conf['spark.executor.memory'].removesuffix('m')) + 384}Mi"
    container = {
        "name": "spark-kubernetes-executor",
        "image": conf["spark.kubernetes.container.image"],
        "resources": {"requests": {"cpu": conf["spark.executor.cores"], "memory": memory}},
    }
    metadata = {
        "name": f"{driver['metadata']['name'].removesuffix('-driver')}-exec-{uuid.uuid4().hex[:5]}",
        "namespace": "default",
        "labels": under("executor.label") | own,
        "annotations": under("executor.annotation"),
        "ownerReferences": [owner],
    }
    spec = {
        "restartPolicy": "Never",
        "containers": [container],
        "nodeSelector": under("node.selector") | under("executor.node.selector"),
        "schedulerName": under("executor.scheduler").get("name") or under("scheduler").get("name", ""),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@asynccontextmanager
async def ray_dashboards(nodes):
    """Answer for every Ray cluster. A job runs while its submitter does, and has succeeded once that has."""

    async def job(request):
        for pod in nodes.bound.values():
            variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0].get("env", ())}
            if variables.get("RAY_JOB_SUBMISSION_ID") == request.match_info["id"]:
                return web.json_response(
                    {"status": "SUCCEEDED" if pod["status"]["phase"] == "Succeeded" else "RUNNING"}
                )
        raise web.HTTPNotFound

    async def stop(request):
        return web.json_response({"stopped": True})

    application = web.Application()
    application.add_routes([web.get("/api/jobs/{id}", job), web.post("/api/jobs/{id}/stop", stop)])
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", DASHBOARD_PORT).start()
        yield
    finally:
        await runner.cleanup()


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
