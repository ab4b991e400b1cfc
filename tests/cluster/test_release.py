"""`moorage release` on a real API server, with the real Job controller."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder
from moorage.core.api import ALLOTTED, RESERVATIONS
from tests.support.absurd import JSON, nested, tf_job
from tests.support.actors import TF_JOBS, acting, kubelets, loose_crd
from tests.support.helm import one, rendered
from tests.support.kube import collection, eventually, pod_path
from tests.support.kueue import VERSION, K, flavor, group, queue, thing
from tests.support.proxy import refusal
from tests.support.tenants import API_SERVICE
from tests.support.webhook import CRDS, attempt, install_kueue_crds, put, service, webhook_called

JOBS, WORKLOADS = collection("batch/v1", "Job", "default"), collection(VERSION, "Workload", "default")
LEASES = collection("coordination.k8s.io/v1", "Lease", "default")
GATE, UNDO, REQUEUED = f"{K}admission", "moorage.dev/undo", "moorage.dev/requeued"
SCALE_DOWN, KARPENTER = "cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"


@pytest.fixture(autouse=True)
async def _cluster(kube):
    await install_kueue_crds(kube)
    yield
    await install_kueue_crds(kube)
    queues = [collection(VERSION, "LocalQueue", "default"), collection(VERSION, "ClusterQueue")]
    others = [LEASES, collection("apps/v1", "Deployment", "default"), collection(VERSION, "ResourceFlavor")]
    for path in (JOBS, WORKLOADS, *queues, *others):
        await kube.request("DELETE", path, propagationPolicy="Background")
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


async def run_release(kubeconfig, *options):
    arguments = ["release", "--kubeconfig", str(kubeconfig), *options]
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


@pytest.fixture
def admin(plane, tmp_path):
    return as_admin(plane, plane.moorage_kubeconfig, tmp_path / "admin.yaml")


def as_admin(plane, kubeconfig, path):
    config = yaml.safe_load(kubeconfig.read_text())
    config["users"][0]["user"] = {"token": plane.admin_token}
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture
def release(admin):
    async def release(*options):
        result = await run_release(admin, "-o", "json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return release


def actions(report):
    return {each["object"]: each["action"] for each in report["changes"] if "Definition" not in each["object"]}


def reasons(report):
    return {each["object"]: each["why"] for each in report["left"]}


async def jobs(kube):
    return {job["metadata"]["name"]: job for job in (await kube.request("GET", JOBS))["items"]}


async def suspended(kube):
    return {name for name, job in (await jobs(kube)).items() if job["spec"]["suspend"]}


async def running(kube):
    return {pod["metadata"]["name"] for pod in await kube.items("Pod") if pod["status"]["phase"] == "Running"}


async def workload_path(kube, job):
    async def found():
        names = (each["metadata"]["name"] for each in (await kube.request("GET", WORKLOADS))["items"])
        return next((name for name in names if name.startswith(f"job-{job}-")), None)

    return f"{WORKLOADS}/{await eventually(found)}"


async def until(probe, wanted):
    async def reached():
        return wanted(await probe())

    await eventually(reached)


def queued(name, cpu=1):
    return JobBuilder(name).requests(cpu=cpu).queue("q").suspend(False)


def requeued(name):
    return JobBuilder(name).suspend().annotation(REQUEUED, "it was preempted")


async def test_after_a_kill_everything_is_handed_back_and_nothing_is_evicted(plane, kube, start, release):
    node = NodeBuilder("n").allocatable(cpu=8).label("for", "batch")
    await kube.create(node, flavor("batch", nodeLabels={"for": "batch"}), queue("q", groups=[group(batch=2)]))
    gated = PodBuilder("gated").scheduler("default-scheduler").requests(cpu=3).label(f"{K}queue-name", "q")
    with plane.controller_manager("job-controller"):
        async with acting(kube, kubelets), webhook_called(kube, start, "--serve", "kueue") as webhook:
            await kube.create(queued("admitted").scheduler(), queued("paused").scheduler())
            await until(lambda: running(kube), lambda names: len(names) == 2)
            waiting, *_ = await kube.create(queued("waiting"), queued("inactive"), gated.gate("example.com/own"))
            await kube.create(JobBuilder("own").suspend(), PodBuilder("large").requests(cpu=9))
            await kube.create(service("Deployment", "web", {"moorage.dev/queue": "default"}))
            await kube.patch(await workload_path(kube, "inactive"), {"spec": {"active": False}})
            await until(
                lambda: kube.request("GET", f"{collection(VERSION, 'ClusterQueue')}/q"), lambda q: "status" in q
            )
            await webhook.process.kill()
            await install_kueue_crds(kube, "--url", webhook.url)
            await kube.patch(f"{JOBS}/paused", {"spec": {"suspend": True}})
            await kube.create(requeued("preempted"), requeued("ended").annotation("moorage.dev/ended", "time is up"))
            await until(lambda: running(kube), lambda names: len(names) == 1)
            await until(lambda: jobs(kube), lambda found: found["paused"]["status"].get("conditions"))
            survivor, before = await running(kube), await jobs(kube)

            plan = await release("--dry-run")
            assert await webhook.state() == "failing"
            assert [job["spec"] for job in (await jobs(kube)).values()] == [job["spec"] for job in before.values()]
            report = await release()
            assert report == plan | {"dryRun": False}
            await webhook.until("absent")

            assert actions(report) == {
                "MutatingWebhookConfiguration moorage": "delete",
                "Job default/admitted": "add moorage.dev/released",
                "Job default/ended": f"remove {REQUEUED}",
                "Job default/paused": "restore",
                "Job default/preempted": "resume",
                "Job default/waiting": "resume",
                "Pod default/gated": f"lift the gate {GATE}",
            }
            assert reasons(report).keys() == {f"Job default/{name}" for name in ("admitted", "inactive", "paused")}
            assert {each["owner"]: each["pendingPods"] for each in report["resubmit"]} == {
                "Deployment default/web": [],
                "Job default/admitted": [],
                "Job default/paused": [],
                "Pod default/large": ["large"],
            }
            after = await jobs(kube)
            assert await suspended(kube) == {"ended", "inactive", "own", "paused"}
            assert after["admitted"]["spec"] == before["admitted"]["spec"]
            assert after["waiting"]["spec"]["template"] == waiting["spec"]["template"]
            assert before["paused"]["spec"]["template"]["spec"].pop("nodeSelector") == {"for": "batch"}
            assert after["paused"]["spec"] == before["paused"]["spec"]
            assert UNDO not in after["paused"]["metadata"]["annotations"]
            assert not [job for job in after.values() if "finalizers" in job["metadata"]]
            assert (await kube.pod("gated"))["spec"]["schedulingGates"] == [{"name": "example.com/own"}]
            assert await running(kube) == survivor
            crd = (await kube.request("GET", f"{CRDS}/workloads.kueue.x-k8s.io"))["spec"]
            assert crd["conversion"] == {"strategy": "None"}
            assert [each["name"] for each in crd["versions"] if each["served"]] == ["v1beta2"]

            await kube.patch(f"{JOBS}/waiting", {"spec": {"suspend": True}})
            assert (await release())["changes"] == []


async def test_nodes_lose_only_our_protection_and_only_unused_reservations_go(kube, release):
    def reservation(slot):
        return PodBuilder(f"n-gpu-{slot}", RESERVATIONS).label("moorage.dev/gpu-slot", str(slot)).on("n").grace(0)

    node = NodeBuilder("n").allocatable(gpus=2).annotation(SCALE_DOWN, "true").annotation(KARPENTER, "true")
    sharer = PodBuilder("sharer").gpu_fraction(0.5).on("n")
    sharer = sharer.annotation(f"{ALLOTTED}gpu-slots", "0").annotation(f"{ALLOTTED}gpu-part", "1/2")
    await kube.create(node.annotation("moorage.dev/held", SCALE_DOWN), sharer, reservation(0), reservation(1))
    assert "in use" in reasons(await release())[f"Pod {RESERVATIONS}/n-gpu-0"]
    assert (await kube.nodes_of_pods()).keys() == {"sharer", "n-gpu-0"}
    assert (await kube.items("Node"))[0]["metadata"]["annotations"] == {KARPENTER: "true"}
    await kube.finish("sharer")
    assert actions(await release()) == {f"Pod {RESERVATIONS}/n-gpu-0": "delete"}


async def test_what_a_real_kueue_manages_is_left_to_it(kube, release):
    gated = PodBuilder("gated").scheduler("default-scheduler").label(f"{K}queue-name", "q").gate(GATE)
    await kube.create(queued("waiting").suspend(), requeued("preempted").queue("q"), gated)
    assert actions(await release("--dry-run")) == {"Job default/preempted": "resume"}
    as_served = actions(await release("--dry-run", "--serve", "kueue"))
    assert as_served.keys() == {"Job default/preempted", "Job default/waiting", "Pod default/gated"}

    await attempt(kube.create(thing("v1", "Namespace", "kueue-system")))
    real = PodBuilder("kueue", "kueue-system").scheduler("other").label("control-plane", "controller-manager")
    await kube.create(real)
    assert "kueue-system/kueue" in reasons(await release("--serve", "kueue"))["kueue"]
    assert await suspended(kube) == {"waiting", "preempted"}
    assert (await kube.pod("gated"))["spec"]["schedulingGates"]


async def test_it_refuses_while_a_lease_is_renewed(kube, admin):
    def spec(seconds_ago):
        renewed = (datetime.now(UTC) - timedelta(seconds=seconds_ago)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"holderIdentity": "replica-1", "leaseDurationSeconds": 3600, "renewTime": renewed}

    lease = thing("coordination.k8s.io/v1", "Lease", "moorage-gpus", "default", spec=spec(0))
    await kube.create(lease.label("app.kubernetes.io/name", "moorage"), requeued("j"))
    refused = await run_release(admin)
    assert (refused.exit_code, await suspended(kube)) == (1, {"j"})
    assert "replica-1 holds the Lease default/moorage-gpus" in refused.stderr
    assert (await run_release(admin, "--force")).exit_code == 0
    assert await suspended(kube) == set()
    await kube.patch(f"{LEASES}/moorage-gpus", {"spec": spec(3601)})
    assert (await run_release(admin)).stdout.startswith("Changed nothing.\n")


async def test_a_job_that_is_nested_too_deep_hides_no_other(kube, admin):
    await put(kube, loose_crd("kubeflow.org/v1", "TFJob"))
    await eventually(lambda: attempt(kube.request("GET", TF_JOBS)))
    bad, good = (tf_job(1, name=name).annotation(REQUEUED, "it was preempted").build() for name in ("bad", "good"))
    try:
        await kube.create(good)
        async with kube.session.post(TF_JOBS, data=msgspec.json.encode(bad | {"junk": nested(5000)}), headers=JSON):
            result = await run_release(admin)
        assert result.stderr == "Error: TFJob default/bad: the object is nested too deep to be read\n"
        assert "TFJob default/good" in result.stdout
    finally:
        await kube.session.delete(TF_JOBS)


async def test_it_goes_on_past_a_failure_and_loses_no_other_change(plane, kube, proxy, tmp_path):
    async def overtaken(call, forward):
        await kube.patch(f"{JOBS}/c", {"metadata": {"labels": {"note": "mine"}}})
        return await forward()

    garbled = json.dumps({"grants": "x", "fields": [[["spec", "parallelism"], "many", None]]})
    await kube.create(requeued("a"), JobBuilder("b").suspend().annotation(UNDO, garbled), requeued("c"))
    proxy.inject("PUT a", refusal(403))
    proxy.inject("PUT c", overtaken)
    result = await run_release(as_admin(plane, proxy.kubeconfig, tmp_path / "proxied.yaml"))
    assert result.exit_code == 1
    assert [line.split(":")[1] for line in result.stderr.splitlines()] == [" Job default/a", " Job default/b"]
    assert await suspended(kube) == {"a", "b"}
    assert (await jobs(kube))["c"]["metadata"]["labels"]["note"] == "mine"


async def test_the_api_service_goes_since_it_would_hold_up_the_deletion_of_namespaces(kube, release):
    await kube.create(one(rendered(only=["api"]), "APIService", "v1.insight.moorage.dev"))
    try:
        assert actions(await release()) == {"APIService v1.insight.moorage.dev": "delete"}
        assert await attempt(kube.request("GET", API_SERVICE)) is None
    finally:
        await attempt(kube.request("DELETE", API_SERVICE))


async def test_kueues_api_service_goes_only_if_it_leads_to_us(kube, release):
    chart = rendered({"serve": ["kueue"], "api": {"kueueVisibility": True}}, only=["api"])
    ours, theirs = (one(chart, "APIService", f"{each}.visibility.kueue.x-k8s.io") for each in ("v1beta2", "v1beta1"))
    service = {"namespace": "kueue-system", "name": "kueue-visibility-server"}
    await kube.create(ours, theirs | {"spec": theirs["spec"] | {"service": service}})
    try:
        assert actions(await release()) == {"APIService v1beta2.visibility.kueue.x-k8s.io": "delete"}
    finally:
        for each in (ours, theirs):
            await attempt(kube.request("DELETE", f"{API_SERVICE.rpartition('/')[0]}/{each['metadata']['name']}"))
