"""The installations that `moorage migrate` finds in a cluster, and the command itself."""

import asyncio
import json

import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from tests.support.helm import one, rendered
from tests.support.kube import collection, pod_path
from tests.support.kueue import thing
from tests.support.webhook import attempt, put

HOME = "kueue-system"
LABELS = {"app.kubernetes.io/name": "kueue", "control-plane": "controller-manager"}
KUEUE = f"{collection('apps/v1', 'Deployment', HOME)}/kueue-controller-manager"
KUEUE_POD = pod_path("kueue-0", HOME)
MOORAGE = f"{collection('apps/v1', 'Deployment', 'moorage-system')}/moorage"
CONFIGURATION = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration"}


def labelled(manifest):
    manifest["metadata"]["labels"] = {**manifest["metadata"].get("labels", {}), **LABELS}
    return manifest


def kueue_installation(configuration):
    """Kueue's ConfigMap, Deployment and APIServices, in the shape of its own manifests."""
    mount = {"name": "config", "mountPath": "/manager.yaml", "subPath": "manager.yaml"}
    container = {"name": "manager", "image": "kueue", "args": ["--config=/manager.yaml"], "volumeMounts": [mount]}
    pod = {"containers": [container], "volumes": [{"name": "config", "configMap": {"name": "kueue-manager-config"}}]}
    spec = {
        "replicas": 1,
        "selector": {"matchLabels": LABELS},
        "template": {"metadata": {"labels": LABELS}, "spec": pod},
    }
    yield thing("v1", "ConfigMap", "kueue-manager-config", HOME, data={"manager.yaml": yaml.safe_dump(configuration)})
    yield labelled(thing("apps/v1", "Deployment", "kueue-controller-manager", HOME, spec=spec).build())
    for version in ("v1beta1", "v1beta2"):
        service = {"name": "kueue-visibility-server", "namespace": HOME}
        group = {"group": "visibility.kueue.x-k8s.io", "groupPriorityMinimum": 100, "versionPriority": 100}
        spec = {**group, "version": version, "insecureSkipTLSVerify": True, "service": service}
        yield thing("apiregistration.k8s.io/v1", "APIService", f"{version}.{group['group']}", spec=spec)


async def install_moorage(kube, values):
    """Make the chart's ConfigMap and Deployment what these values say, and report the second as rolled out."""
    chart = rendered(values, only=["config", "schedulers"])
    for each in (one(chart, "ConfigMap"), one(chart, "Deployment")):
        await attempt(
            kube.request("DELETE", f"{collection(each['apiVersion'], each['kind'], 'moorage-system')}/moorage")
        )
        await kube.create(each)
    await report_replicas(kube, MOORAGE, 2)
    return one(chart, "ConfigMap")["data"]["config.yaml"]


async def register_api(kube, **spec):
    """Apply the chart's APIService."""
    registration = one(rendered(only=["api"]), "APIService", "v1.insight.moorage.dev")
    registration["spec"]["service"] |= spec.pop("service", {})
    registration["spec"] |= spec
    await put(kube, registration)


async def report_replicas(kube, path, ready):
    generation = (await kube.request("GET", path))["metadata"]["generation"]
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), ready)
    await kube.patch(f"{path}/status", {"status": {"observedGeneration": generation, **counts}})


def kueue_pod():
    """Its node is one whose kubelet the tests do not play."""
    spec = {"nodeName": "dead-control", "containers": [{"name": "manager", "image": "kueue"}]}
    return labelled(thing("v1", "Pod", "kueue-0", HOME, spec=spec).build())


async def run_migrate(plane, *options):
    arguments = ["migrate", "kueue", "--kubeconfig", str(plane.admin_kubeconfig), *options]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


async def migrate(plane, *options):
    result = await run_migrate(plane, "-o", "json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
