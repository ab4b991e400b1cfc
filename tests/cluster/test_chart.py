"""The chart on a real API server. It is one of their own, since an uninstall takes the other tests' rights along."""

import asyncio
import base64
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.control_plane import ControlPlane, write_kubeconfig
from tests.support.helm import CHART, SYSTEMS, helm, one, rendered
from tests.support.kube import KubeError, administering, collection, eventually
from tests.support.process import PROGRAM, Running
from tests.support.programs import find_programs, skipping_if_missing
from tests.support.webhook import CONFIGURATION, CRDS, attempt, dry_run, job

QUEUES = collection("moorage.dev/v1alpha1", "Queue")
DEPLOYMENT = f"{collection('apps/v1', 'Deployment', 'ops')}/moorage"
API_SERVICE = f"{collection('apiregistration.k8s.io/v1', 'APIService')}/v1.insight.moorage.dev"
EVERYTHING = {
    "serve": SYSTEMS,
    "shards": [{"name": "a100"}],
    "image": {"digest": f"sha256:{'0' * 64}", "pullSecrets": ["images"]},
    "webhook": {"readyBeforeSync": True},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "batch"}],
    "envFrom": [{"secretRef": {"name": "libpq"}}],
    "volumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    "podLabels": {"team": "platform"},
    "podAnnotations": {"team": "platform"},
    "podSecurityContext": {"runAsUser": 1000680000, "fsGroup": None},
    "serviceAccountAnnotations": {"team": "platform"},
    "nodeSelector": {"role": "system"},
    "tolerations": [{"operator": "Exists"}],
}


@pytest.fixture(scope="module")
def own_plane(tmp_path_factory):
    with skipping_if_missing():
        programs = find_programs()
    with ControlPlane(programs, tmp_path_factory.mktemp("chart")) as plane:
        yield plane


@pytest.fixture
async def admin(own_plane):
    async with administering(own_plane) as kube:
        yield kube


def restricted(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def pod_of(controller):
    """Make its pod as its controller would."""
    template, claims = controller["spec"]["template"], controller["spec"].get("volumeClaimTemplates", ())
    claimed = [{"name": each["metadata"]["name"], "persistentVolumeClaim": {"claimName": "data"}} for each in claims]
    metadata = template["metadata"] | {"generateName": "moorage-", "namespace": controller["metadata"]["namespace"]}
    spec = template["spec"] | {"volumes": template["spec"]["volumes"] + claimed}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


async def test_its_objects_are_valid_and_its_pods_are_restricted_and_need_no_webhook(admin):
    variants = [{}, EVERYTHING | {"storage": {"persistent": True}}, {"postgres": {"secretName": "log"}}]
    renderings = [rendered(values, "strict") for values in variants]
    # With no Service, as in an outage, the API server refuses whatever these webhooks match.
    await admin.create(restricted("strict"), one(renderings[1], "MutatingWebhookConfiguration"))
    await admin.create(one(renderings[0], "PriorityClass"))

    async def is_in_force():
        return not await attempt(dry_run(admin, job("probe", {"moorage.dev/queue": "default"})))

    try:
        await eventually(is_in_force)
        objects = [each for rendering in renderings for each in rendering]
        for each in (each for each in objects if each["metadata"].get("namespace") == "strict"):
            path = collection(each["apiVersion"], each["kind"], "strict")
            await admin.request("POST", path, each, dryRun="All", fieldValidation="Strict")
        pods = [pod_of(each) for each in objects if each["kind"] in ("Deployment", "StatefulSet")]
        made = [(pod["spec"]["schedulerName"], pod["spec"]["priority"]) for pod in await admin.create(pods)]
        assert made == [("default-scheduler", 10**9)] * 4

        del pods[0]["spec"]["containers"][0]["securityContext"]["capabilities"]
        with pytest.raises(KubeError, match='violates PodSecurity "restricted'):
            await admin.create(pods[0])
    finally:
        await admin.request("DELETE", collection("v1", "Pod", "strict"))
        await admin.request("DELETE", f"{collection('scheduling.k8s.io/v1', 'PriorityClass')}/moorage")
        await admin.request("DELETE", CONFIGURATION)


@asynccontextmanager
async def container_running(plane, admin, directory):
    """Run the installed pod's command as its service account, with its mounts in a folder and its ports on loopback."""
    spec = (await admin.request("GET", DEPLOYMENT))["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    arguments = [each.replace("=/", f"={directory}/") for each in container["args"]]
    for port in container["ports"]:
        arguments = [each.replace(f"=:{port['containerPort']}", "=127.0.0.1:0") for each in arguments]
    volumes = {each["name"]: each for each in spec["volumes"]}
    for mount in container["volumeMounts"]:
        (folder := directory / mount["mountPath"].lstrip("/")).mkdir(parents=True)
        if source := volumes[mount["name"]].get("configMap"):
            files = await admin.request("GET", f"{collection('v1', 'ConfigMap', 'ops')}/{source['name']}")
            for name, text in files["data"].items():
                (folder / name).write_text(text)
    account = f"{collection('v1', 'ServiceAccount', 'ops')}/{spec['serviceAccountName']}"
    token = (await admin.request("POST", f"{account}/token", {"spec": {}}))["status"]["token"]
    env = {"KUBECONFIG": str(write_kubeconfig(directory / "kubeconfig", plane.url, token, plane.ca))}
    process = await asyncio.create_subprocess_exec(PROGRAM, *arguments, stderr=asyncio.subprocess.PIPE, env=env)
    running = Running(process, directory)
    try:
        await running.ready()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert await running.status(container[probe]["httpGet"]["path"]) == 200
        yield running
    finally:
        await running.kill()
        print(*running.lines, sep="")


async def bundles(admin):
    """By the name of each webhook, of a CRD that is converted, and of the API."""
    found = {each["name"]: each["clientConfig"] for each in (await admin.request("GET", CONFIGURATION))["webhooks"]}
    conversion = (await admin.request("GET", f"{CRDS}/workloads.kueue.x-k8s.io"))["spec"]["conversion"]
    found |= {
        "workloads": conversion["webhook"]["clientConfig"],
        "api": (await admin.request("GET", API_SERVICE))["spec"],
    }
    return {name: config.get("caBundle") for name, config in found.items()}


async def test_it_installs_schedules_upgrades_and_leaves_the_queues_behind(own_plane, admin, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "discovery"))

    async def release(verb, values=None):
        chart = [] if values is None else [CHART]
        options = ["--kubeconfig", own_plane.admin_kubeconfig, "--namespace", "ops", "--qps", 1000]
        await asyncio.to_thread(helm, verb, "moorage", *chart, *options, values=values)

    async def published():
        found = await bundles(admin)
        return all(found.values()) and found

    values = {"serve": ["kueue", "kai"], "crds": {"dialects": ["kueue"]}, "config": {"schedulerNames": ["batch"]}}
    await admin.create(restricted("ops"))
    await release("install", values)
    queue = {"apiVersion": "moorage.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "research"}, "spec": {}}
    await eventually(lambda: attempt(admin.create(queue)))
    pod = PodBuilder("p").build()
    pod["spec"]["schedulerName"] = "batch"
    await admin.create(NodeBuilder("n"), pod)

    async with container_running(own_plane, admin, tmp_path) as scheduler:
        assert await admin.bound("p") == ["n"]
        lease = await admin.request("GET", f"{collection('coordination.k8s.io/v1', 'Lease', 'ops')}/moorage")
        assert lease["spec"]["holderIdentity"] == (await scheduler.says("connecting"))["identity"]
        before = await eventually(published)
        trust = ssl.create_default_context(cadata=base64.b64decode(before["workloads"]).decode())
        url = f"https://127.0.0.1:{(await scheduler.says('serving webhooks'))['port']}/moorage/mutate"
        async with (
            aiohttp.ClientSession() as session,
            session.post(url, ssl=trust, server_hostname="moorage.ops.svc") as reply,
        ):
            assert reply.status == 400
        await scheduler.stop()
        assert [line for line in scheduler.lines if "forbidden" in line] == []

    # Nothing runs now that could put a bundle back.
    await release("upgrade", values | {"serve": ["kueue", "volcano"], "replicas": 3})
    after = await bundles(admin)
    assert (await admin.request("GET", DEPLOYMENT))["spec"]["replicas"] == 3
    assert {name: bundle for name, bundle in after.items() if "volcano" not in name} == {
        name: bundle for name, bundle in before.items() if "kai" not in name
    }

    await release("upgrade", values | {"serve": []})
    versions = (await admin.request("GET", f"{CRDS}/workloads.kueue.x-k8s.io"))["spec"]["versions"]
    assert [each["name"] for each in versions] == ["v1beta2"]

    await release("uninstall")
    assert [await attempt(admin.request("GET", path)) for path in (CONFIGURATION, DEPLOYMENT, API_SERVICE)] == [
        None
    ] * 3
    for path in (f"{CRDS}/queues.moorage.dev", f"{QUEUES}/research", "/api/v1/namespaces/moorage-gpu-reservations"):
        assert "deletionTimestamp" not in (await admin.request("GET", path))["metadata"]
