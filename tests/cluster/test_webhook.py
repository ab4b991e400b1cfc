"""The webhooks, called by a real API server."""

import asyncio
import base64
import secrets
import ssl
from contextlib import AsyncExitStack
from datetime import timedelta

import aiohttp
import pytest
from cryptography import x509

from moorage.adapters.kubernetes.client import connect
from moorage.adapters.testing import OwnerBuilder, PodBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.adapters.tls import rotation
from moorage.adapters.webhook.server import LARGEST_ADMISSION, serving_webhooks
from tests.support.control_plane import free_port
from tests.support.kube import KubeError, collection, eventually
from tests.support.webhook import (
    CONFIGURATION,
    CRDS,
    Webhook,
    attempt,
    dry_run,
    install_kueue_crds,
    job,
    printed,
    put,
    webhook_called,
)

QUEUE, LOCAL_QUEUE = "moorage.dev/queue", "kueue.x-k8s.io/queue-name"
OLD, NEW = "kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"
JOBS = collection("batch/v1", "Job", "default")
GATES = [{"name": "kueue.x-k8s.io/admission"}]


@pytest.fixture(autouse=True)
async def _tidy(kube):
    yield
    await kube.request("DELETE", JOBS, propagationPolicy="Background")
    for kind, where in (("Workload", "default"), ("LocalQueue", "default"), ("ClusterQueue", None)):
        await attempt(kube.request("DELETE", collection(NEW, kind, where)))


@pytest.fixture
async def webhook(kube, start):
    """It is neither configured nor started."""
    webhook = Webhook(kube, start, ())
    yield webhook
    await webhook.remove()


async def namespace(kube, **labels):
    """No controller here could delete it, so each has a name of its own."""
    name = f"team-{secrets.token_hex(4)}"
    labels = {f"moorage.dev/{key.replace('_', '-')}": value for key, value in labels.items()}
    await kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    return name


def cron_job(labels, namespace):
    spec = {"schedule": "@daily", "jobTemplate": {"spec": job("")["spec"]}}
    return {**job("nightly", labels, namespace), "kind": "CronJob", "spec": spec}


def scheduler(found):
    return found["spec"]["template"]["spec"]["schedulerName"]


async def bundle(kube):
    """Every webhook of the configuration has the same one."""
    (text,) = {each["clientConfig"].get("caBundle") for each in (await kube.request("GET", CONFIGURATION))["webhooks"]}
    return base64.b64decode(text or "")


async def certificates(kube):
    return x509.load_pem_x509_certificates(pem) if (pem := await bundle(kube)) else []


async def presented(kube, port):
    """Return the server's certificate, having checked it against the bundle."""
    context = ssl.create_default_context(cadata=(await bundle(kube)).decode())
    _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    writer.transport.abort()
    return x509.load_der_x509_certificate(certificate)


async def test_labelled_work_is_held_back_or_sent_to_us(kube, start):
    async with webhook_called(kube, start, "--serve", "kueue"):
        pod = PodBuilder("p").label(LOCAL_QUEUE, "main").build()
        pod["metadata"] = {"generateName": "p-", "labels": pod["metadata"]["labels"]}
        gated = await kube.request("POST", collection("v1", "Pod", "default"), pod)
        assert gated["spec"]["schedulingGates"] == GATES

        theirs, ours = await kube.create(job("theirs", {LOCAL_QUEUE: "main"}), job("ours", {QUEUE: "default"}))
        assert (theirs["spec"]["suspend"], scheduler(theirs)) == (True, "default-scheduler")
        assert (ours["spec"]["suspend"], scheduler(ours)) == (False, "moorage")

        assert (await dry_run(kube, job("trial", {LOCAL_QUEUE: "main"})))["spec"]["suspend"]
        assert not await attempt(kube.request("GET", f"{JOBS}/trial"))
        assert not (await dry_run(kube, job("exempt", {LOCAL_QUEUE: "main"}, "kube-system")))["spec"]["suspend"]


async def test_a_namespace_gives_or_requires_a_queue_from_the_moment_that_it_is_made(kube, start):
    async with webhook_called(kube, start, "--serve", "kueue"):
        giving = await namespace(kube, default_queue="research")
        given = await dry_run(kube, job("j", namespace=giving))
        assert (given["metadata"]["labels"][QUEUE], scheduler(given)) == ("research", "moorage")
        assert (await dry_run(kube, job("j", {QUEUE: "own"}, giving)))["metadata"]["labels"][QUEUE] == "own"
        assert (await dry_run(kube, PodBuilder("p", giving).build()))["metadata"]["labels"] == {QUEUE: "research"}
        await kube.patch(f"/api/v1/namespaces/{giving}", {"metadata": {"labels": {"moorage.dev/default-queue": "new"}}})
        assert (await dry_run(kube, job("j", namespace=giving)))["metadata"]["labels"][QUEUE] == "new"

        local = await dry_run(kube, job("j", namespace=await namespace(kube, default_local_queue="main")))
        assert (local["metadata"]["labels"][LOCAL_QUEUE], local["spec"]["suspend"]) == ("main", True)

        strict = await namespace(kube, require_queue="true")
        for unnamed in (job("j", namespace=strict), PodBuilder("p", strict).build()):
            with pytest.raises(KubeError, match=r"403 .*must name its queue, with the label moorage\.dev/queue"):
                await dry_run(kube, unnamed)
        assert scheduler(await dry_run(kube, job("j", {QUEUE: "own"}, strict))) == "moorage"
        assert (await dry_run(kube, job("j", {LOCAL_QUEUE: "main"}, strict)))["spec"]["suspend"]


async def test_an_outage_stops_only_new_work_of_ours_and_a_restart_ends_it(kube, start):
    strict, lax = await namespace(kube, require_queue="true"), await namespace(kube, require_queue="false")
    labelled = PodBuilder("p", strict).label(LOCAL_QUEUE, "main")
    parent = OwnerBuilder("JobSet", "set", "jobset.x-k8s.io/v1alpha2").uid("u").build()
    child = job("child", {LOCAL_QUEUE: "main"}, strict)
    child["metadata"]["ownerReferences"] = [parent]
    unaffected = [
        job("plain"),
        job("plain", namespace=lax),
        job("system", {QUEUE: "default"}, "moorage-system"),
        child,
        PodBuilder("p").queue("default").build(),
        PodBuilder("p", strict).scheduler("default-scheduler").build(),
        labelled.owner(OwnerBuilder("Job", "admitted", "batch/v1").uid("u")).build(),
        labelled.label("training.kubeflow.org/job-name", "admitted").build(),
    ]
    async with webhook_called(kube, start, "--serve", "kueue") as webhook:
        (first,) = await certificates(kube)
        await webhook.process.kill()
        for manifest in unaffected:
            assert (await dry_run(kube, manifest))["metadata"]["name"] == manifest["metadata"]["name"]
        for manifest in (job("j", {LOCAL_QUEUE: "main"}), job("j", namespace=strict), labelled.build()):
            with pytest.raises(KubeError, match="failed calling webhook"):
                await dry_run(kube, manifest)

        process = await webhook.restart()
        assert await certificates(kube) == [first, await presented(kube, webhook.port)]
        await process.stop()


async def test_delegating_labels_and_suspends_with_and_without_the_webhook(kube, start):
    await install_kueue_crds(kube)
    queue = {"apiVersion": NEW, "kind": "LocalQueue", "spec": {"clusterQueue": "c"}}
    (queue,) = await kube.create({**queue, "metadata": {"name": "main", "namespace": "default"}})
    async with webhook_called(kube, start, "--delegate", "kueue"):
        (early,) = await kube.create(job("early", {QUEUE: "main"}))
        strict = await namespace(kube, require_queue="true")
        made = (await dry_run(kube, cron_job({QUEUE: "main"}, strict)))["spec"]["jobTemplate"]["metadata"]["labels"]
        assert (await dry_run(kube, job("run", made, strict)))["metadata"]["labels"] == {LOCAL_QUEUE: "main"}
    (late,) = await kube.create(job("late", {QUEUE: "main"}))
    assert not late["spec"]["suspend"]

    async def suspended():
        found = await kube.request("GET", f"{JOBS}/late")
        return found["spec"]["suspend"] and found

    for found in (early, await eventually(suspended)):
        assert (found["metadata"]["labels"][LOCAL_QUEUE], found["spec"]["suspend"]) == ("main", True)
        assert scheduler(found) == "default-scheduler"
    assert (await kube.request("GET", collection(NEW, "Workload")))["items"] == []
    assert await kube.request("GET", f"{collection(NEW, 'LocalQueue', 'default')}/main") == queue


async def test_a_configuration_that_comes_late_is_wiped_or_moves_to_a_service_is_mended(kube, webhook):
    process = await webhook.start()
    assert await process.status("/readyz/webhook") == 200
    assert not await attempt(kube.request("GET", CONFIGURATION))
    await webhook.configure()
    await webhook.until("called")
    published = await certificates(kube)

    await webhook.configure()
    assert await eventually(lambda: certificates(kube)) == published

    spec = {"type": "ExternalName", "externalName": "localhost"}
    metadata = {"name": "moorage", "namespace": await namespace(kube)}
    await kube.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    await webhook.configure("--service", f"{metadata['namespace']}/moorage:{webhook.port}")
    await process.says("certificate in use", hosts=[f"moorage.{metadata['namespace']}.svc"])
    await webhook.until("called")


async def test_two_replicas_are_both_trusted_through_their_rotations(plane, kube, webhook, tmp_path, monkeypatch):
    monkeypatch.setattr(rotation, "RESYNC_SECONDS", 0.05)
    monkeypatch.setattr(rotation, "PROPAGATION_DELAY", timedelta(seconds=0.3))
    await webhook.configure()
    ports = [webhook.port, free_port()]
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(plane.moorage_kubeconfig))
        replicas = [serving_webhooks("127.0.0.1", port, client, policy_with(), tmp_path) for port in ports]
        readiness = [await stack.enter_async_context(each) for each in replicas]

        async def ready():
            return all(is_ready() for is_ready in readiness)

        await eventually(ready)
        old = {await presented(kube, port) for port in ports}
        # The certificates that are in use have now less than half of a lifetime left.
        monkeypatch.setattr(rotation, "LIFETIME", 3 * rotation.LIFETIME)

        async def rotated():
            new = {await presented(kube, port) for port in ports}
            return new.isdisjoint(old) and new

        new = await eventually(rotated)
        assert set(await certificates(kube)) == old | new
        assert len(old | new) == 4
        await webhook.until("called")
    assert list(tmp_path.iterdir()) == []


async def test_it_answers_before_the_watches_are_in_sync_and_refuses_oversized_bodies(kube, start):
    # No role lets it list this kind.
    rules = f"{collection('rbac.authorization.k8s.io/v1', 'ClusterRole')}/moorage"
    granted = (await kube.request("GET", rules))["rules"]
    await kube.patch(rules, {"rules": [rule for rule in granted if "poddisruptionbudgets" not in rule["resources"]]})
    try:
        async with webhook_called(kube, start, ready=False) as webhook:
            assert [await webhook.process.status(path) for path in ("/readyz", "/readyz/webhook")] == [503, 200]
            context = ssl.create_default_context(cadata=(await bundle(kube)).decode())
            headers = {"Content-Length": str(LARGEST_ADMISSION + 1)}
            async with (
                aiohttp.ClientSession(webhook.url) as session,
                session.post("/moorage/mutate", data=b"{", headers=headers, ssl=context) as response,
            ):
                assert response.status == 413
            assert await webhook.state() == "called"
    finally:
        await kube.patch(rules, {"rules": granted})


async def test_v1beta1_goes_round_with_no_field_lost(kube, start):
    queue = {"cohort": "all", "namespaceSelector": {}, "queueingStrategy": "StrictFIFO", "stopPolicy": "Hold"}
    workload = {
        "active": False,
        "podSets": [{"name": "main", "count": 2, "template": job("")["spec"]["template"]}],
        "priorityClassName": "high",
        "priorityClassSource": "kueue.x-k8s.io/workloadpriorityclass",
    }
    try:
        async with webhook_called(kube, start, "--serve", "kueue") as webhook:
            await install_kueue_crds(kube, "--url", webhook.url)
            # Another system's conversion webhook is none of our business.
            foreign = printed("crds", "kueue", "--url", webhook.url)[3]
            foreign["spec"]["conversion"]["webhook"]["clientConfig"]["url"] = f"{webhook.url}/convert"
            await put(kube, foreign)
            stored = {}
            for kind, where, spec in (("ClusterQueue", None, queue), ("Workload", "default", workload)):
                manifest = {"apiVersion": OLD, "kind": kind, "metadata": {"name": "x"}, "spec": spec}
                old, new = (collection(version, kind, where) for version in (OLD, NEW))
                await eventually(lambda old=old, manifest=manifest: attempt(kube.request("POST", old, manifest)))
                assert (await kube.request("GET", f"{old}/x"))["spec"] == spec
                stored[kind] = (await kube.request("GET", f"{new}/x"))["spec"]
            assert (stored["ClusterQueue"]["cohortName"], "cohort" in stored["ClusterQueue"]) == ("all", False)
            assert stored["Workload"]["priorityClassRef"]["kind"] == "WorkloadPriorityClass"
            untouched = await kube.request("GET", f"{CRDS}/{foreign['metadata']['name']}")
            assert untouched["spec"]["conversion"] == foreign["spec"]["conversion"]
    finally:
        await install_kueue_crds(kube)
