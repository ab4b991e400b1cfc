"""Jobs prepared for other schedulers, and labels passed on by updates, with the webhook and the real controllers."""

import asyncio
import json

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder, RayClusterBuilder
from moorage.core.api import get_path
from tests.support.actors import loose_crd
from tests.support.kube import KubeError, administering, collection, eventually, pod_path
from tests.support.webhook import CRDS, attempt, dry_run, install_kueue_crds, job, path_of, put, service, webhook_called

VOLCANO, LWS, Y = "scheduling.volcano.sh/v1beta1", "leaderworkerset.x-k8s.io/v1", "yunikorn.apache.org/"
GROUPS, GROUP_NAME = collection(VOLCANO, "PodGroup", "default"), "scheduling.k8s.io/group-name"
LOCAL_QUEUE = "kueue.x-k8s.io/queue-name"
CUSTOM = [(VOLCANO, "PodGroup"), ("ray.io/v1", "RayCluster"), ("ray.io/v1", "RayService"), (LWS, "LeaderWorkerSet")]
BUILT_IN = [("batch/v1", "Job"), ("batch/v1", "CronJob"), *(("apps/v1", k) for k in ("Deployment", "ReplicaSet"))]


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    with plane.controller_manager("job-controller", "deployment-controller", "replicaset-controller"):
        yield

    async def remove_crds():
        async with administering(plane) as kube:
            for kind in CUSTOM:
                await attempt(kube.request("DELETE", f"{CRDS}/{loose_crd(*kind)['metadata']['name']}"))

            async def gone():
                return not any([await attempt(kube.request("GET", collection(*kind))) for kind in CUSTOM])

            await eventually(gone)

    asyncio.run(remove_crds())


@pytest.fixture(autouse=True)
async def _cluster(kube):
    for kind in CUSTOM:
        await put(kube, loose_crd(*kind))
    for kind in CUSTOM:
        await eventually(lambda kind=kind: attempt(kube.request("GET", collection(*kind))))
    yield
    for kind in [*BUILT_IN, *reversed(CUSTOM)]:
        await kube.request("DELETE", collection(*kind, "default"), propagationPolicy="Background")
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


def gang(name):
    return JobBuilder(name).parallelism(2).completions(9).requests(cpu=1).gang().suspend(False)


async def pods_of(kube, name, count):
    async def made():
        pods = [pod for pod in await kube.items("Pod") if pod["metadata"]["name"].startswith(f"{name}-")]
        return len(pods) == count and pods

    return await eventually(made)


async def group(kube, name, **spec):
    async def agrees():
        found = await attempt(kube.request("GET", f"{GROUPS}/{name}"))
        return found and found["spec"] == spec and found

    return await eventually(agrees)


async def test_volcano_gets_a_group_that_follows_its_job(kube, start):
    await install_kueue_crds(kube)
    labelled = gang("v").label("volcano.sh/queue-name", "team").label("app.kubernetes.io/instance", "argo")
    async with webhook_called(kube, start, "--delegate", "volcano", "--serve", "kueue"):
        _, made = await kube.create(NodeBuilder("n").allocatable(cpu=8), labelled)
        found = await group(kube, "job-v-pg", minMember=2, minResources={"cpu": "2"}, queue="team")
        assert [each["uid"] for each in found["metadata"]["ownerReferences"]] == [made["metadata"]["uid"]]
        assert "labels" not in found["metadata"]

        await kube.patch(path_of(made), {"spec": {"parallelism": 3}})
        await group(kube, "job-v-pg", minMember=3, minResources={"cpu": "3"}, queue="team")
        for pod in await pods_of(kube, "v", 3):
            assert pod["metadata"]["annotations"] == {GROUP_NAME: "job-v-pg", "volcano.sh/task-spec": "main"}
            assert (pod["spec"]["schedulerName"], pod["spec"].get("nodeName")) == ("volcano", None)

        await kube.request("DELETE", f"{GROUPS}/job-v-pg")
        await group(kube, "job-v-pg", minMember=3, minResources={"cpu": "3"}, queue="team")
        await kube.patch(path_of(made), {"spec": {"suspend": True}})
        await group(kube, "job-v-pg", minMember=3, queue="team")

        (short,) = await kube.create(gang("f").completions(2).scheduler("volcano"))
        await group(kube, "job-f-pg", minMember=2, minResources={"cpu": "2"})
        for pod in await pods_of(kube, "f", 2):
            await kube.finish(pod["metadata"]["name"])
        await group(kube, "job-f-pg", minMember=0)
        assert "WriteFailed" not in [reason for _, reason, _ in await kube.events(short["metadata"]["name"])]

        theirs = {"apiVersion": VOLCANO, "kind": "PodGroup", "spec": {"minMember": 7}}
        await kube.create({**theirs, "metadata": {"name": "ray-a-pg", "namespace": "default"}})
        await kube.create(RayClusterBuilder(name).suspend(False).scheduler("volcano") for name in "ab")
        await eventually(lambda: attempt(kube.request("GET", f"{GROUPS}/ray-b-pg")))
        assert (await kube.request("GET", f"{GROUPS}/ray-a-pg"))["spec"] == {"minMember": 7}


async def test_yunikorn_and_kai_get_their_keys_and_an_outage_stops_no_other_pod(kube, start):
    names = [each for name in ("yunikorn", "kai", "volcano") for each in ("--delegate", name)]
    async with webhook_called(kube, start, *names) as webhook:
        y, *_ = await kube.create(
            gang("y").label(f"{Y}queue", "root.team").node_selector("zone", "a"),
            gang("k").label("kai.scheduler/queue", "team"),
            service("Deployment", "web", {"kai.scheduler/queue": "serving"}),
            NodeBuilder("n").allocatable(cpu=8).label("zone", "a"),
        )
        first, second = (pod["metadata"] for pod in await pods_of(kube, "y", 2))
        assert (first["labels"]["queue"], first["labels"]["applicationId"][:2]) == ("root.team", "y-")
        assert first["labels"]["applicationId"] == second["labels"]["applicationId"]
        main = {"name": "main", "minMember": 2, "minResource": {"cpu": "1"}, "nodeSelector": {"zone": "a"}}
        assert json.loads(first["annotations"][f"{Y}task-groups"]) == [main]
        assert first["annotations"][f"{Y}task-group-name"] == "main"
        for name, count, queue in (("k", 2, "team"), ("web", 1, "serving")):
            for pod in await pods_of(kube, name, count):
                assert (pod["spec"]["schedulerName"], pod["metadata"]["labels"]["kai.scheduler/queue"]) == (
                    "kai-scheduler",
                    queue,
                )
        assert set((await kube.nodes_of_pods()).values()) == {None}

        await webhook.process.kill()
        owned = PodBuilder("p").owner(OwnerBuilder("Job", "y", "batch/v1").uid(y["metadata"]["uid"]))
        for pod in (
            owned.scheduler("default-scheduler"),
            owned.scheduler("volcano").annotation(GROUP_NAME, "own"),
            owned.scheduler("yunikorn").annotation(f"{Y}task-groups", "[]").label("applicationId", "own"),
            PodBuilder("p").scheduler("volcano"),
            PodBuilder("p").scheduler("volcano").owner(OwnerBuilder("DaemonSet", "d", "apps/v1").uid("u")),
        ):
            assert (await dry_run(kube, pod.build()))["metadata"]["name"] == "p"
        with pytest.raises(KubeError, match="failed calling webhook"):
            await dry_run(kube, owned.scheduler("yunikorn").build())


def services(labels):
    """Yield each kind that passes labels on, with where it has the template that gets them."""
    web, pod = service("Deployment", "web", labels), job("")["spec"]["template"]
    cron = {"schedule": "@daily", "jobTemplate": {"spec": {"template": pod}}}
    groups = {"leaderWorkerTemplate": {"workerTemplate": pod}}
    cluster = {"headGroupSpec": {"template": pod}, "workerGroupSpecs": [{"groupName": "w", "template": pod}]}
    yield web, ("template",)
    for version, kind, spec, path in (
        ("batch/v1", "CronJob", cron, ("jobTemplate",)),
        (LWS, "LeaderWorkerSet", groups, ("leaderWorkerTemplate", "workerTemplate")),
        (
            "ray.io/v1",
            "RayService",
            {"rayClusterConfig": cluster},
            ("rayClusterConfig", "workerGroupSpecs", 0, "template"),
        ),
    ):
        yield {**web, "apiVersion": version, "kind": kind, "spec": spec}, path


async def replace(kube, manifest):
    async def attempted():
        version = (await kube.request("GET", path_of(manifest)))["metadata"]["resourceVersion"]
        current = {**manifest, "metadata": {**manifest["metadata"], "resourceVersion": version}}
        try:
            return await kube.request("PUT", path_of(manifest), current)
        except KubeError as error:
            if ": 409 " not in str(error):
                raise

    return await eventually(attempted)


async def test_an_update_keeps_a_service_on_quota_and_scaling_outlives_the_webhook(kube, start):
    await install_kueue_crds(kube)
    async with webhook_called(kube, start, "--serve", "kueue") as webhook:
        for manifest, template in services({}):
            await kube.create(manifest)
            for key, value in ((LOCAL_QUEUE, "first"), (LOCAL_QUEUE, "q"), ("kueue.x-k8s.io/priority-class", "p")):
                labelled = await kube.patch(path_of(manifest), {"metadata": {"labels": {key: value}}})
                assert get_path(labelled["spec"], (*template, "metadata", "labels", key)) == value
        for manifest, template in services({LOCAL_QUEUE: "q"}):
            replaced = await replace(kube, manifest)
            assert get_path(replaced["spec"], (*template, "metadata", "labels", LOCAL_QUEUE)) == "q"
            assert not replaced["spec"].get("suspend")
        native = service("Deployment", "native", {"moorage.dev/queue": "default"})
        (created,) = await kube.create(native)
        assert (await replace(kube, native))["spec"]["template"] == created["spec"]["template"]

        await webhook.process.kill()
        image = {"template": {"spec": {"containers": [{"name": "main", "image": "newer"}]}}}
        web = path_of(service("Deployment", "web"))
        for path in (web, path_of(native)):
            assert (await kube.patch(path, {"spec": {"replicas": 2, **image}}))["spec"]["replicas"] == 2
        for manifest, _ in services({}):
            assert (await kube.patch(path_of(manifest), {"metadata": {"labels": {"a": "b"}}}))["metadata"]["labels"][
                "a"
            ]
        with pytest.raises(KubeError, match="failed calling webhook"):
            await kube.patch(web, {"spec": {"template": {"metadata": {"labels": {LOCAL_QUEUE: None}}}}})
