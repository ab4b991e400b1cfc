"""Volcano's, KAI's and YuniKorn's Deployments and webhooks, in the shape that their installers give them."""

import asyncio
import json
from contextlib import AbstractContextManager, AsyncExitStack

from click.testing import CliRunner

from moorage.adapters.cli.main import main
from tests.support.kube import collection, pod_path
from tests.support.kueue import thing
from tests.support.migration import report_replicas

WEBHOOKS = "admissionregistration.k8s.io/v1"


def deployment(namespace, name, labels=None, arguments=(), **pod):
    labels = labels or {"app": name}
    mounts = [{"name": each["name"], "mountPath": f"/{each['name']}"} for each in pod.get("volumes", ())]
    container = {"name": "main", "image": name, "args": list(arguments), "volumeMounts": mounts}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], **pod}}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return thing("apps/v1", "Deployment", name, namespace, spec=spec).build()


def volcano_scheduler(*arguments, namespace="volcano-system", config_map="volcano-scheduler-configmap"):
    arguments = ["--scheduler-conf=/conf/volcano-scheduler.conf", *arguments]
    volumes = [{"name": "conf", "configMap": {"name": config_map}}]
    return deployment(namespace, "volcano-scheduler", arguments=arguments, volumes=volumes)


def webhook_configuration(name, app, rule, client_config, kind="Validating"):
    """It fails closed. `rule` is an API group, a version and a resource."""
    rules = [dict(zip(("apiGroups", "apiVersions", "resources"), ([each] for each in rule), strict=True))]
    rules[0]["operations"] = ["CREATE"] if kind == "Mutating" else ["CREATE", "UPDATE"]
    spared = {
        "key": "kubernetes.io/metadata.name",
        "operator": "NotIn",
        "values": [client_config["service"]["namespace"]],
    }
    webhook = {"name": f"{app}.example.com", "rules": rules, "clientConfig": client_config, "sideEffects": "None"}
    webhook |= {"admissionReviewVersions": ["v1"], "namespaceSelector": {"matchExpressions": [spared]}}
    return thing(WEBHOOKS, f"{kind}WebhookConfiguration", name, webhooks=[webhook]).label("app", app).build()


class Deployments:
    """Plays the Deployment controller and the kubelet for one namespace.

    `programs` has, by a Deployment's name, a function that returns a context manager in which its program runs.
    """

    def __init__(self, namespace, programs):
        self._namespace, self._programs, self.running = namespace, programs, {}

    async def play(self, kube):
        path = collection("apps/v1", "Deployment", self._namespace)
        for each in (await kube.request("GET", path))["items"]:
            name, wanted, template = each["metadata"]["name"], each["spec"]["replicas"], each["spec"]["template"]
            if wanted and name not in self.running:
                pod = thing("v1", "Pod", f"{name}-0", self._namespace, spec=template["spec"]).build()
                pod["metadata"]["labels"], pod["spec"]["nodeName"] = template["metadata"]["labels"], "dead-control"
                await kube.create(pod)
                await self._start(name)
            elif name in self.running and not wanted:
                await self.running[name].aclose()
                await kube.request("DELETE", pod_path(f"{name}-0", self._namespace), gracePeriodSeconds="0")
                del self.running[name]
            if each["status"].get("observedGeneration") != each["metadata"]["generation"]:
                await report_replicas(kube, f"{path}/{name}", wanted)

    async def _start(self, name):
        self.running[name] = stack = AsyncExitStack()
        if isinstance(program := self._programs.get(name, AsyncExitStack)(), AbstractContextManager):
            stack.enter_context(program)
        else:
            await stack.enter_async_context(program)

    async def aclose(self):
        for stack in self.running.values():
            await stack.aclose()


async def run_migrate(plane, name, *options):
    arguments = ["migrate", name, "--kubeconfig", str(plane.admin_kubeconfig), *options]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


async def migrate(plane, name, *options):
    result = await run_migrate(plane, name, "-o", "json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
