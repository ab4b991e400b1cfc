"""`moorage run` with its webhooks really called by the API server."""

from contextlib import asynccontextmanager

import msgspec
import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from tests.support.control_plane import free_port
from tests.support.kube import KubeError, collection, eventually

CONFIGURATIONS = collection("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")
CONFIGURATION = f"{CONFIGURATIONS}/moorage"
CRDS = collection("apiextensions.k8s.io/v1", "CustomResourceDefinition")


def printed(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return list(yaml.load_all(result.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def job(name, labels=None, namespace="default"):
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "pause"}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {"template": {"spec": pod}},
    }


def service(kind, name, labels=None, **pod):
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "main", "image": "pause"}], **pod},
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {**job(name, labels), "apiVersion": "apps/v1", "kind": kind, "spec": spec}


def path_of(manifest):
    metadata = manifest["metadata"]
    return f"{collection(manifest['apiVersion'], manifest['kind'], metadata.get('namespace'))}/{metadata['name']}"


async def dry_run(kube, manifest):
    path = collection(manifest["apiVersion"], manifest["kind"], manifest["metadata"].get("namespace"))
    return await kube.request("POST", path, manifest, dryRun="All")


async def attempt(request):
    """Return None if the API server refuses. It does so in plain text for a group that it does not serve."""
    try:
        return await request
    except (KubeError, msgspec.DecodeError):
        return None


async def put(kube, manifest):
    """Create it or replace it whole, as `kubectl replace` does."""
    path, name = collection(manifest["apiVersion"], manifest["kind"]), manifest["metadata"]["name"]
    while known := await attempt(kube.request("GET", f"{path}/{name}")):
        metadata = {**manifest["metadata"], "resourceVersion": known["metadata"]["resourceVersion"]}
        try:
            return await kube.request("PUT", f"{path}/{name}", {**manifest, "metadata": metadata})
        except KubeError as error:
            if ": 409 " not in str(error):
                raise
    return await kube.request("POST", path, manifest, fieldValidation="Strict")


async def install_kueue_crds(kube, *options):
    """Make them what `moorage crds kueue` prints, whatever they were, and wait until they are served."""
    crds = printed("crds", "kueue", *options)
    for crd in crds:
        await put(kube, crd)
    for spec in (crd["spec"] for crd in crds):
        path = collection(f"{spec['group']}/v1beta2", spec["names"]["kind"])
        await eventually(lambda path=path: attempt(kube.request("GET", path)))


async def delete_kueue_objects(kube):
    scopes = {"Workload": "default", "LocalQueue": "default", "ClusterQueue": None, "ResourceFlavor": None}
    for kind, namespace in scopes.items():
        await kube.request("DELETE", collection("kueue.x-k8s.io/v1beta2", kind, namespace))


class Webhook:
    def __init__(self, kube, start, arguments):
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.process = None
        self._kube, self._start, self._arguments = kube, start, arguments

    async def configure(self, *address):
        (configuration,) = printed("webhooks", *self._arguments, *(address or ("--url", self.url)))
        await put(self._kube, configuration)

    async def start(self, **options):
        self.process = await self._start("--webhook", f"127.0.0.1:{self.port}", *self._arguments, **options)
        return self.process

    async def restart(self):
        """Kill it, start another in its place, and wait until that is called."""
        await self.process.kill()
        await self.start()
        await self.until("called")
        return self.process

    async def state(self):
        """Say what becomes of a job with our label: the webhook is `called`, is `failing`, or is `absent`."""
        answer = await attempt(dry_run(self._kube, job("webhook-probe", {"moorage.dev/queue": "default"})))
        if answer is None:
            return "failing"
        changed = (
            answer["spec"]["suspend"] or answer["spec"]["template"]["spec"]["schedulerName"] != "default-scheduler"
        )
        return "called" if changed else "absent"

    async def until(self, state):
        async def reached():
            return await self.state() == state

        await eventually(reached)

    async def remove(self):
        await attempt(self._kube.request("DELETE", CONFIGURATION))
        await self.until("absent")


@asynccontextmanager
async def webhook_called(kube, start, *arguments, **options):
    """Give a `Webhook`, whose `process` runs with the arguments, which `moorage webhooks` must take too."""
    webhook = Webhook(kube, start, arguments)
    try:
        await webhook.configure()
        await webhook.start(**options)
        await webhook.until("called")
        yield webhook
    finally:
        await webhook.remove()
