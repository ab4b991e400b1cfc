"""Who submitted a pod, on a real API server whose controllers are trusted."""

import json
from contextlib import asynccontextmanager

import pytest

from moorage.adapters.testing import OwnerBuilder, PodBuilder
from moorage.core.api import get_path, set_path
from tests.support.kube import KubeError, administering, collection, eventually, pod_path
from tests.support.tenancy import trusted_controllers
from tests.support.webhook import attempt, dry_run, job, path_of, service, webhook_called

INFO, CONTROLLER = "yunikorn.apache.org/user.info", "system:kube-controller-manager"
SAID, FORGED = ("metadata", "annotations", INFO), '{"user":"boss"}'
TEMPLATE = ("spec", "template")


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    with trusted_controllers(plane, "job-controller", "deployment-controller", "replicaset-controller"):
        yield


@pytest.fixture
async def webhook(kube, start):
    async with webhook_called(kube, start, "--serve", "yunikorn") as webhook:
        yield webhook
    for kind in (("batch/v1", "Job"), ("apps/v1", "Deployment"), ("apps/v1", "ReplicaSet")):
        await kube.request("DELETE", collection(*kind, "default"), propagationPolicy="Background")
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


@asynccontextmanager
async def acting_as(plane, name):
    async with administering(plane) as kube:
        kube.session.headers.update({"Impersonate-User": name, "Impersonate-Group": "system:masters"})
        yield kube


def claiming(manifest, place=TEMPLATE, scheduler="yunikorn", said=FORGED):
    set_path(manifest, (*place, "spec", "schedulerName"), scheduler)
    set_path(manifest, (*place, *SAID), said)
    return manifest


def user(manifest, place=()):
    return json.loads(get_path(manifest, (*place, *SAID)) or "{}").get("user")


async def test_whatever_is_created_says_who_did_it(plane, webhook):
    pod, nested = PodBuilder("p").scheduler("yunikorn"), ("spec", "jobTemplate", *TEMPLATE)
    cron = {**job("c"), "kind": "CronJob", "spec": {"schedule": "@daily", "jobTemplate": {"spec": job("")["spec"]}}}
    old = {**service("ReplicationController", "r"), "apiVersion": "v1"}
    old["spec"]["selector"] = {"app": "r"}
    owned = pod.owner(OwnerBuilder("Job", "j", "batch/v1").uid("u")).label("batch.kubernetes.io/job-name", "j")
    operators = pod.owner(OwnerBuilder("TFJob", "j", "kubeflow.org/v1").uid("u"))
    everything = [
        *((each.build(), ()) for each in (pod, owned, PodBuilder("p", "kube-system"))),
        *((service(kind, "s"), TEMPLATE) for kind in ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet")),
        *((job("j"), TEMPLATE), (old, TEMPLATE), (cron, nested)),
    ]
    async with acting_as(plane, "ann") as ann, acting_as(plane, CONTROLLER) as controller:
        for manifest, place in everything:
            assert user(await dry_run(ann, claiming(manifest, place)), place) == "ann"
        assert "system:masters" in json.loads(get_path(await dry_run(ann, pod.build()), SAID))["groups"]
        assert user(await dry_run(ann, claiming(pod.build(), (), "other"))) == "ann"
        assert user(await dry_run(ann, PodBuilder("p").scheduler("other").build())) is None

        assert user(await dry_run(controller, claiming(owned.build(), ()))) == "boss"
        assert user(await dry_run(controller, owned.build())) == CONTROLLER
        assert user(await dry_run(controller, claiming(operators.build(), ()))) == CONTROLLER
        assert user(await dry_run(controller, claiming(job("j"), said=None)), TEMPLATE) is None


async def test_it_reaches_the_pods_and_outlasts_updates_and_an_outage(plane, kube, webhook):
    web, other = claiming(service("Deployment", "web"), said=None), claiming(service("Deployment", "o"), scheduler="x")
    async with acting_as(plane, "ann") as ann, acting_as(plane, "bob") as bob:
        created, *_ = await ann.create(web, other, claiming(job("j")), PodBuilder("p").scheduler("yunikorn"))

        async def users(count):
            found = [user(pod) for pod in await kube.items("Pod") if pod["spec"]["schedulerName"] == "yunikorn"]
            return len(found) == count and set(found)

        assert await eventually(lambda: users(3)) == {"ann"}
        for path in (pod_path("p"), f"{pod_path('p')}/status"):
            for said in (FORGED, None):
                assert user(await bob.patch(path, {"metadata": {"annotations": {INFO: said}}})) == "ann"
        assert (await ann.request("PUT", path_of(web), web))["spec"] == created["spec"]
        turned = await bob.patch(path_of(other), {"spec": {"template": {"spec": {"schedulerName": "yunikorn"}}}})
        assert user(turned, TEMPLATE) == "bob"
        forgery = {"spec": {"template": {"metadata": {"annotations": {INFO: FORGED}}}}}
        assert user(await bob.patch(path_of(other), forgery), TEMPLATE) == "bob"
        assert await eventually(lambda: users(4)) == {"ann", "bob"}

        await webhook.process.kill()
        await bob.patch(path_of(web), {"spec": {"replicas": 2}})
        await bob.patch(pod_path("p"), {"metadata": {"labels": {"a": "b"}}})
        await kube.finish("p")
        assert await eventually(lambda: users(5)) == {"ann", "bob"}
        with pytest.raises(KubeError, match="failed calling webhook"):
            await bob.patch(path_of(web), forgery)


async def test_a_cron_job_whose_jobs_ask_by_label_says_who_made_it(plane, webhook):
    nested, asking = ("spec", "jobTemplate", *TEMPLATE), {"labels": {"yunikorn.apache.org/queue": "root.a"}}
    spec = {"schedule": "@daily", "jobTemplate": {"metadata": asking, "spec": job("")["spec"]}}
    cron = claiming({**job("c"), "kind": "CronJob", "spec": spec}, nested, scheduler="default-scheduler")
    async with acting_as(plane, "ann") as ann:
        assert user(await dry_run(ann, cron), nested) == "ann"
