"""Job kinds in other versions, kinds that are not read, and operators' own webhooks, on a real API server."""

import asyncio
import base64
import json
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import jsonpatch
import pytest
from aiohttp import web

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder
from moorage.adapters.tls.certificates import Identity, bundle_with
from moorage.core.api import get_path
from tests.support.actors import loose_crd
from tests.support.control_plane import free_port
from tests.support.kube import collection, eventually
from tests.support.kueue import VERSION, K, flavor, queue, thing
from tests.support.process import moorage
from tests.support.webhook import (
    CONFIGURATIONS,
    CRDS,
    attempt,
    delete_kueue_objects,
    dry_run,
    install_kueue_crds,
    path_of,
    put,
    webhook_called,
)

KUBEFLOW, TRAINER, JOB_SET = "kubeflow.org/v1", "trainer.kubeflow.org/v1alpha1", "jobset.x-k8s.io/v1alpha2"
SPARK, VOLCANO = "sparkoperator.k8s.io/v1beta2", "scheduling.volcano.sh/v1beta1"
QUEUE_NAME, GROUP_NAME = f"{K}queue-name", "scheduling.k8s.io/group-name"
SERVE = ("--serve", "kueue")


@pytest.fixture
async def install(kube):
    """Give a function that installs a CRD for the length of the test. `spec` is the schema of that field."""
    installed = []

    async def remove(name):
        await attempt(kube.request("DELETE", f"{CRDS}/{name}"))

        async def gone():
            return not await attempt(kube.request("GET", f"{CRDS}/{name}"))

        await eventually(gone)

    async def install(api_version, kind, spec=None):
        crd = loose_crd(api_version, kind)
        # Spark's group ends in k8s.io, and so needs it.
        crd["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for a test"}
        if spec:
            crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {"type": "object", "properties": {"spec": spec}}
        installed.append(crd["metadata"]["name"])
        await remove(installed[-1])
        await put(kube, crd)
        await eventually(lambda: attempt(kube.request("GET", collection(api_version, kind))))

    await install_kueue_crds(kube)
    yield install
    for name in installed:
        await remove(name)
    await delete_kueue_objects(kube)


def template(**spec):
    return {"spec": {"containers": [{"name": "c", "image": "i", "resources": {"requests": {"cpu": "1"}}}], **spec}}


def custom(api_version, kind, name="j", **spec):
    return thing(api_version, kind, name, "default", spec=spec)


def pod_of(job, name):
    metadata = job["metadata"]
    owner = OwnerBuilder(job["kind"], metadata["name"], job["apiVersion"]).uid(metadata["uid"])
    return PodBuilder(name).requests(cpu=1).owner(owner)


async def until(kube, job, path, value):
    """Wait until the job has this value, and return the job."""

    async def found():
        live = await kube.request("GET", path_of(job))
        return get_path(live, path) == value and live

    return await eventually(found)


async def warnings(kube, name, reason):
    async def found():
        return [message for *said, message in await kube.events(name) if said == ["Warning", reason]]

    return await eventually(found)


def mpi_job():
    specs = {"Launcher": {"replicas": 1, "template": template()}, "Worker": {"replicas": 2, "template": template()}}
    return custom(KUBEFLOW, "MPIJob", mpiReplicaSpecs=specs)


async def test_the_training_operators_mpi_job_gets_our_scheduler_and_its_gang(kube, start, install):
    await install(KUBEFLOW, "MPIJob")
    async with webhook_called(kube, start) as webhook:
        _, job = await kube.create(NodeBuilder("a").allocatable(cpu=2), mpi_job().label("moorage.dev/queue", "default"))
        assert job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["schedulerName"] == "moorage"
        names = {"j-launcher": "launcher", "j-worker-0": "worker", "j-worker-1": "worker"}
        await kube.create(pod_of(job, name).label("training.kubeflow.org/replica-type", r) for name, r in names.items())
        await kube.waiting("j-worker-1")
        assert set((await kube.nodes_of_pods()).values()) == {None}
        await kube.create(NodeBuilder("b").allocatable(cpu=1))
        assert sorted(await kube.bound(*names)) == ["a", "a", "b"]
        await webhook.process.stop()
        webhook.process.replayed()


async def test_the_training_operators_mpi_job_is_queued_and_released(plane, kube, start, install):
    await install(KUBEFLOW, "MPIJob")
    suspend = ("spec", "runPolicy", "suspend")
    await kube.create(NodeBuilder("a").allocatable(cpu=8), flavor(), queue("q", 3))
    async with webhook_called(kube, start, *SERVE) as webhook:
        (first,) = await kube.create(mpi_job().label(QUEUE_NAME, "q"))
        assert get_path(first, suspend) is True
        await until(kube, first, suspend, False)
        (workload,) = (await kube.request("GET", collection(VERSION, "Workload")))["items"]
        assert workload["metadata"]["ownerReferences"][0]["apiVersion"] == KUBEFLOW
        (second,) = await kube.create(mpi_job().merge({"metadata": {"name": "second"}}).label(QUEUE_NAME, "q"))
        await webhook.process.stop()
    assert get_path(await kube.request("GET", path_of(second)), suspend) is True
    result = await asyncio.to_thread(moorage, "release", "--kubeconfig", plane.admin_kubeconfig)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "second" in result.stdout
    await until(kube, second, suspend, False)


async def test_pods_of_an_unknown_kind_start_and_their_owner_is_told_once(kube, start, install):
    await install("example.com/v1", "Solver")
    process = await start()
    solvers = [custom("example.com/v1", "Solver", name) for name in ("plain", "ganged")]
    _, plain, ganged = await kube.create(NodeBuilder("n").allocatable(cpu=8), solvers)
    await kube.create(pod_of(ganged, "g").gang("g", 2).replicas(2), pod_of(plain, "p").replicas(3))
    await kube.bound("g-0", "g-1", "p-0", "p-1", "p-2")
    await process.stop()
    (message,) = await warnings(kube, "plain", "UnknownJobKind")
    assert "Solver.example.com" in message
    assert "moorage.dev/gang" in message
    assert await kube.events("ganged") == []
    assert len(process.logged("a kind or version is not read", kind="Solver.example.com")) == 1


async def test_a_crd_that_serves_only_unknown_versions_is_named(kube, start, install):
    await install("jobset.x-k8s.io/v9", "JobSet")
    process = await start()
    (message,) = await warnings(kube, "jobsets.jobset.x-k8s.io", "UnknownVersion")
    assert f"serves JobSet as jobset.x-k8s.io/v9, and Moorage reads only {JOB_SET}" in message
    await process.says("a kind or version is not read", detail=message)
    await kube.create(pod_of(*await kube.create(custom("jobset.x-k8s.io/v9", "JobSet")), "p"))
    assert "this one is jobset.x-k8s.io/v9" in (await warnings(kube, "j", "UnknownVersion"))[0]


async def test_a_queue_label_on_an_unknown_kind_is_warned_about_and_never_blocks_it(kube, start, install):
    await install("example.com/v1", "Solver")

    async def warned(builder):
        manifest = builder.build()
        async with kube.session.post(
            path_of(manifest).rpartition("/")[0], json=manifest, params={"dryRun": "All"}
        ) as r:
            assert r.status == 201
            return " ".join(r.headers.getall("Warning", ()))

    solver = custom("example.com/v1", "Solver")
    async with webhook_called(kube, start, *SERVE) as webhook:
        for label in ("moorage.dev/queue", QUEUE_NAME):
            assert f"its label {label}" in await warned(solver.label(label, "q"))
        assert (
            await warned(solver) == await warned(thing("v1", "ConfigMap", "c", "default").label(QUEUE_NAME, "q")) == ""
        )
        await webhook.process.kill()
        assert await warned(solver.label(QUEUE_NAME, "q")) == ""


OWN, SPOT = {"key": "own", "operator": "Exists"}, {"key": "spot", "operator": "Exists"}
OVERRIDES = {
    "podSpecOverrides": (0,),
    "podTemplateOverrides": (0, "spec"),
    "runtimePatches": (0, "trainingRuntimeSpec", "template", "spec", "replicatedJobs", 0, *("template", "spec") * 2),
}


async def submit_train_job(kube, install, fields):
    kept = {name: {"x-kubernetes-preserve-unknown-fields": True} for name in ("suspend", "runtimeRef", *fields)}
    await install(TRAINER, "TrainJob", {"type": "object", "properties": kept})
    await install(JOB_SET, "JobSet")
    spot = flavor(nodeLabels={"pool": "spot"}, tolerations=[SPOT])
    await kube.create(NodeBuilder("n").allocatable(cpu=8).label("pool", "spot"), spot, queue("q", 4))
    (job,) = await kube.create(
        custom(TRAINER, "TrainJob", suspend=True, runtimeRef={"name": "r"}).label(QUEUE_NAME, "q")
    )
    nodes = {"name": "node", "template": {"spec": {"template": template(tolerations=[OWN])}}}
    owner = OwnerBuilder("TrainJob", "j", TRAINER).uid(job["metadata"]["uid"])
    await kube.create(custom(JOB_SET, "JobSet", suspend=True, replicatedJobs=[nodes]).owner(owner))
    return job


@pytest.mark.parametrize("field", OVERRIDES)
async def test_a_train_job_gets_its_flavor_in_the_field_that_is_served(kube, start, install, field):
    job = await submit_train_job(kube, install, [field])
    await start(*SERVE)
    pod_spec = get_path((await until(kube, job, ("spec", "suspend"), False))["spec"][field], OVERRIDES[field])
    assert (pod_spec["nodeSelector"], pod_spec["tolerations"]) == ({"pool": "spot"}, [OWN, SPOT])
    await kube.patch(f"{collection(VERSION, 'ClusterQueue')}/q", {"spec": {"stopPolicy": "HoldAndDrain"}})
    await until(kube, job, ("spec",), job["spec"])


async def test_a_train_job_that_cannot_keep_its_flavor_stays_suspended_and_says_so(kube, start, install):
    job = await submit_train_job(kube, install, [])
    await start(*SERVE)
    assert "did not keep its flavor" in (await warnings(kube, "j", "WriteFailed"))[0]
    assert (await kube.request("GET", path_of(job)))["spec"]["suspend"] is True


async def test_a_spark_application_never_has_a_node_selector_in_both_places(kube, start, install):
    """The CRD's rule stands in for the operator's validating webhook."""
    selector = {"nodeSelector": {"type": "object", "additionalProperties": {"type": "string"}}}
    role = {"type": "object", "properties": selector}
    rule = {"rule": "!has(self.nodeSelector) || !(has(self.driver.nodeSelector) || has(self.executor.nodeSelector))"}
    fields = {**selector, "driver": role, "executor": role, "suspend": {"type": "boolean"}}
    await install(
        SPARK, "SparkApplication", {"type": "object", "properties": fields, "x-kubernetes-validations": [rule]}
    )
    builder = custom(SPARK, "SparkApplication", suspend=True, nodeSelector={"zone": "a"}, driver={}, executor={})
    assert not await attempt(dry_run(kube, builder.merge({"spec": {"driver": {"nodeSelector": {"a": "b"}}}}).build()))
    node = NodeBuilder("n").allocatable(cpu=8, memory="16Gi").label("zone", "a").label("pool", "spot")
    quota = [
        {"name": "any", "resources": [{"name": "cpu", "nominalQuota": 8}, {"name": "memory", "nominalQuota": "9Gi"}]}
    ]
    groups = [{"coveredResources": ["cpu", "memory"], "flavors": quota}]
    await kube.create(node, flavor(nodeLabels={"pool": "spot"}), queue("q", groups=groups))
    (job,) = await kube.create(builder.label(QUEUE_NAME, "q"))
    await start(*SERVE)
    moved = {"nodeSelector": {"zone": "a", "pool": "spot"}}
    await until(kube, job, ("spec",), {"suspend": False, "driver": moved, "executor": moved})
    await kube.patch(f"{collection(VERSION, 'ClusterQueue')}/q", {"spec": {"stopPolicy": "HoldAndDrain"}})
    await until(kube, job, ("spec",), job["spec"])


def spark_driver():
    pod = PodBuilder("j-driver").scheduler("default-scheduler").label("spark-role", "driver")
    return pod.label("sparkoperator.k8s.io/app-name", "j")


@asynccontextmanager
async def naming_scheduler(kube, scratch, configuration, scheduler):
    """Play the Spark operator's pod webhook, which sets the scheduler name. Configurations run in order of name."""

    async def answer(request):
        asked = (await request.json())["request"]
        named = {**asked["object"], "spec": {**asked["object"]["spec"], "schedulerName": scheduler}}
        patch = base64.b64encode(jsonpatch.make_patch(asked["object"], named).to_string().encode()).decode()
        response = {"uid": asked["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        return web.json_response({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    app, port = web.Application(), free_port()
    app.router.add_post("/", answer)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity = Identity.issue(frozenset(["127.0.0.1"]), now := datetime.now(UTC), timedelta(hours=1))
    identity.load_into(tls, scratch)
    bundle = bundle_with(b"", [identity.certificate], now)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    hook = {
        "name": "pods.spark.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{port}/", "caBundle": base64.b64encode(bundle).decode()},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        "objectSelector": {"matchLabels": {"spark-role": "driver"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }

    async def names(wanted):
        pod = await attempt(dry_run(kube, PodBuilder("probe").scheduler("none").label("spark-role", "driver").build()))
        return pod and pod["spec"]["schedulerName"] == wanted

    try:
        kind = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")
        await kube.create(thing(*kind, configuration, webhooks=[hook]))
        await eventually(lambda: names(scheduler))
        yield
    finally:
        await kube.request("DELETE", f"{CONFIGURATIONS}/{configuration}")
        await eventually(lambda: names("none"))
        await runner.cleanup()


@pytest.mark.parametrize("configuration", ["before-ours", "runs-after-ours"])
async def test_sparks_pods_are_prepared_whichever_webhook_runs_first(kube, start, install, tmp_path, configuration):
    await install(SPARK, "SparkApplication")
    await install(VOLCANO, "PodGroup")
    async with webhook_called(kube, start, "--delegate", "volcano", "--serve", "yunikorn"):
        await kube.create(custom(SPARK, "SparkApplication", driver={}, executor={}).label("volcano.sh/queue-name", "a"))
        async with naming_scheduler(kube, tmp_path, configuration, "volcano"):
            pod = await dry_run(kube, spark_driver().build())
            assert pod["metadata"]["annotations"] == {GROUP_NAME: "spark-j-pg", "volcano.sh/task-spec": "driver"}
        sharing = spark_driver().annotation("gpu-fraction", "0.5").build()
        async with naming_scheduler(kube, tmp_path, configuration, "moorage"):
            assert "NVIDIA_VISIBLE_DEVICES" in json.dumps((await dry_run(kube, sharing))["spec"])
        async with naming_scheduler(kube, tmp_path, configuration, "yunikorn"):
            pod = await dry_run(kube, spark_driver().annotation("yunikorn.apache.org/user.info", "forged").build())
            assert "system:masters" in pod["metadata"]["annotations"]["yunikorn.apache.org/user.info"]
        untouched = await dry_run(kube, sharing)
        assert untouched["metadata"]["annotations"] == {"gpu-fraction": "0.5"}
        assert "env" not in untouched["spec"]["containers"][0]


async def test_jobs_of_one_name_and_different_kinds_get_a_pod_group_each(kube, start, install):
    for kind in ((KUBEFLOW, "JAXJob"), (KUBEFLOW, "PyTorchJob"), (VOLCANO, "PodGroup")):
        await install(*kind)

    def job(kind, field, replicas):
        specs = {f"{field}ReplicaSpecs": {"Worker": {"replicas": replicas, "template": template()}}}
        return custom(KUBEFLOW, kind, **specs).label("volcano.sh/queue-name", field)

    async def group_of(job):
        pod = await dry_run(kube, pod_of(job, "p").scheduler("volcano").build())
        path = f"{collection(VOLCANO, 'PodGroup', 'default')}/{pod['metadata']['annotations'][GROUP_NAME]}"
        group = await eventually(lambda: attempt(kube.request("GET", path)))
        return group["metadata"]["name"], group["spec"]["queue"], group["spec"]["minMember"]

    async with webhook_called(kube, start, "--delegate", "volcano"):
        (first,) = await kube.create(job("PyTorchJob", "pytorch", 2))
        assert await group_of(first) == ("j", "pytorch", 2)
        (second,) = await kube.create(job("JAXJob", "jax", 3))
        name, *spec = await group_of(second)
        assert (name.rpartition("-")[0], spec) == ("jaxjob-j", ["jax", 3])
        assert await group_of(first) == ("j", "pytorch", 2)
        await kube.request("DELETE", path_of(first))
        await kube.request("DELETE", f"{collection(VOLCANO, 'PodGroup', 'default')}/j")
        assert (await group_of(second))[0] == name
