"""What a cluster has beside its control plane: kubelets, and an operator for TFJobs."""

import asyncio
from contextlib import asynccontextmanager, suppress

from tests.support.kube import KubeError, collection, pod_path

TF_JOBS = collection("kubeflow.org/v1", "TFJob", "default")
_TRAINING = "training.kubeflow.org/"


def loose_crd(api_version, kind):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [served]},
    }


@asynccontextmanager
async def acting(kube, *actors):
    async def keep_at_it():
        while True:
            for actor in actors:
                with suppress(KubeError):
                    await actor(kube)
            await asyncio.sleep(0.1)

    task = asyncio.create_task(keep_at_it())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def kubelets(kube):
    """Start each pod that is bound, and remove each that is deleted. A node whose name begins `dead` does neither."""
    for pod in await kube.items("Pod"):
        if pod["spec"].get("nodeName", "").startswith("dead"):
            continue
        path, phase = pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"]), pod["status"]["phase"]
        if "deletionTimestamp" in pod["metadata"]:
            # A container that is told to stop exits with an error.
            if phase in ("Pending", "Running"):
                await kube.patch(f"{path}/status", {"status": {"phase": "Failed"}})
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
            await kube.request("DELETE", path, options)
        elif pod["spec"].get("nodeName") and phase == "Pending":
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            patch = {"metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]}, "status": status}
            await kube.request("PATCH", f"{path}/status", patch, "application/strategic-merge-patch+json")


async def tf_operator(kube):
    """As Kubeflow's: a suspended job has no pods, and one has succeeded once its chief has."""
    pods = await kube.items("Pod")
    for job in (await kube.request("GET", TF_JOBS))["items"]:
        name, suspended = job["metadata"]["name"], job["spec"]["runPolicy"].get("suspend")
        own = {
            pod["metadata"]["name"]: pod
            for pod in pods
            if pod["metadata"].get("labels", {}).get(f"{_TRAINING}job-name") == name
        }
        phases = [pod["status"]["phase"] for _, pod in sorted(own.items())]
        known = [each["type"] for each in job.get("status", {}).get("conditions", ())]
        done = "Succeeded" in known or phases[:1] == ["Succeeded"]
        now = "Succeeded" if done else "Suspended" if suspended else "Running" if "Running" in phases else "Created"
        if known != [now]:
            await kube.patch(f"{TF_JOBS}/{name}/status", {"status": {"conditions": [{"type": now, "status": "True"}]}})
        if suspended or done:
            for pod in (pod for pod in own if "deletionTimestamp" not in own[pod]["metadata"]):
                await kube.request("DELETE", pod_path(pod))
        else:
            await kube.create(pod for pod in _pods_of(job) if pod["metadata"]["name"] not in own)


def _pods_of(job):
    name = job["metadata"]["name"]
    owner = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "TFJob",
        "name": name,
        "uid": job["metadata"]["uid"],
        "controller": True,
    }
    for role, spec in job["spec"]["tfReplicaSpecs"].items():
        labels = {f"{_TRAINING}job-name": name, f"{_TRAINING}replica-type": role.lower()}
        for index in range(spec["replicas"]):
            metadata = {"name": f"{name}-{role.lower()}-{index}", "namespace": "default", "labels": labels}
            yield {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata | {"ownerReferences": [owner]},
                "spec": spec["template"]["spec"],
            }
