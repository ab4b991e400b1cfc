"""`moorage migrate` on a real API server. Neither controller runs: their installations and objects stand for them."""

import base64
import copy
import json

import pytest
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.cli.migrate import switch
from moorage.adapters.remote.connection import Connection
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder
from moorage.integrations.kueue.configuration import settings_of
from moorage.integrations.kueue.takeover import TAKEOVER
from moorage.integrations.kueue.terms import workload_name_of
from tests.support.actors import acting
from tests.support.control_plane import free_port
from tests.support.kube import collection, pod_path
from tests.support.kueue import VERSION, K, admission_check, checked_by, flavor, priorities, queue, thing
from tests.support.migration import (
    CONFIGURATION,
    HOME,
    KUEUE,
    KUEUE_POD,
    MOORAGE,
    install_moorage,
    kueue_installation,
    kueue_pod,
    labelled,
    migrate,
    register_api,
    report_replicas,
    run_migrate,
)
from tests.support.webhook import CRDS, attempt, delete_kueue_objects, install_kueue_crds, path_of, printed, put

JOBS, WORKLOADS = collection("batch/v1", "Job", "default"), collection(VERSION, "Workload", "default")
REGISTRATION, API_SERVICES = "admissionregistration.k8s.io/v1", collection("apiregistration.k8s.io/v1", "APIService")
PLACEHOLDER, IN_USE = pod_path(switch.MIGRATION_POD, HOME), f"{K}resource-in-use"
SETTINGS = CONFIGURATION | {"integrations": {"frameworks": ["batch/job", "pod"]}, "fairSharing": {}}
SINCE = {"reason": "Set", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"}


def true(*names):
    return [{"type": name, "status": "True", **SINCE} for name in names]


class Cluster:
    """Has what a Kueue left in it. `paths` are those of the objects that a migration might change."""

    def __init__(self, plane, kube):
        self.plane, self.kube, self.paths = plane, kube, []
        self._nowhere = f"https://127.0.0.1:{free_port()}"

    async def add(self, *objects):
        created = await self.kube.create(*objects)
        self.paths += map(path_of, created)
        return created

    async def install_kueue(self, settings):
        await attempt(self.kube.create(thing("v1", "Namespace", HOME)))
        rules = [{"operations": ["CREATE"], "apiGroups": ["example.com"], "apiVersions": ["v1"], "resources": ["x"]}]
        webhook = {"name": "v.kb.io", "clientConfig": {"url": self._nowhere}, "rules": rules, "sideEffects": "None"}
        webhooks = [webhook | {"admissionReviewVersions": ["v1"]}]
        await self.add(
            labelled(thing(REGISTRATION, "ValidatingWebhookConfiguration", "kueue", webhooks=webhooks).build())
        )
        await self.add(kueue_installation(settings))
        await self.kube.create(kueue_pod())
        conversion = {"clientConfig": {"url": f"{self._nowhere}/convert"}, "conversionReviewVersions": ["v1"]}
        injected = {"annotations": {"cert-manager.io/inject-ca-from": "kueue-system/kueue"}}
        spec = {"conversion": {"strategy": "Webhook", "webhook": conversion}}
        self.paths.append(
            path_of(await self.kube.patch(f"{CRDS}/cohorts.{K[:-1]}", {"metadata": injected, "spec": spec}))
        )

    async def install_moorage(self, values, tmp_path):
        (config := tmp_path / "config.yaml").write_text(await install_moorage(self.kube, values))
        trusted = {"caBundle": base64.b64encode(self.plane.ca.read_bytes()).decode()}
        (configuration,) = printed("webhooks", "--serve", "kueue", "--config", config, "--url", self._nowhere)
        for each in configuration["webhooks"]:
            each["clientConfig"] |= trusted
            each["failurePolicy"] = "Ignore"
        await put(self.kube, configuration)
        await register_api(self.kube, **trusted)

    async def workload(self, job, queue="q", *, admitted=False, ours=False):
        """Create a job or a pod, and the Workload that Kueue would have made of it, or Moorage."""
        (job,) = await self.add(job.label(f"{K}queue-name", queue))
        kind, metadata = "Pod" if job["kind"] == "Pod" else "Job.batch", job["metadata"]
        template = {"spec": copy.deepcopy(job["spec"].get("template", job)["spec"])}
        template["spec"].pop("nodeSelector", None)
        spec = {"queueName": queue, "podSets": [{"name": "main", "count": 1, "template": template}]}
        made = thing(
            VERSION, "Workload", workload_name_of(kind, metadata["name"], metadata["uid"]), "default", spec=spec
        ).build()
        owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": metadata["name"], "uid": metadata["uid"]}
        made["metadata"] |= {"annotations": {"moorage.dev/digest": "-"}} if ours else {"finalizers": [IN_USE]}
        made["metadata"]["ownerReferences"] = [owner]
        path = path_of((await self.add(made))[0])
        if admitted:
            assignment = {"name": "main", "count": 1, "flavors": {"cpu": "any"}, "resourceUsage": {"cpu": "1"}}
            status = {"admission": {"clusterQueue": queue, "podSetAssignments": [assignment]}}
            status["conditions"] = true("QuotaReserved", "Admitted", "PodsReady")
            manager = "moorage" if ours else "kueue-admission"
            await self.kube.request(
                "PATCH", f"{path}/status", {"status": status}, "application/merge-patch+json", fieldManager=manager
            )
        return path

    async def objects(self):
        found = {path: await self.kube.request("GET", path) for path in self.paths}
        for each in found.values():
            if each["kind"] in ("Deployment", "APIService"):
                del each["status"]
            for field in ("resourceVersion", "generation", "managedFields"):
                each["metadata"].pop(field, None)
        return found

    async def play_kueue(self, kube):
        """As the Deployment controller."""
        replicas = (await kube.request("GET", KUEUE))["spec"]["replicas"]
        if bool(replicas) != bool(await attempt(kube.request("GET", KUEUE_POD))):
            await (kube.create(kueue_pod()) if replicas else kube.request("DELETE", KUEUE_POD, gracePeriodSeconds="0"))
        await report_replicas(kube, KUEUE, replicas)


@pytest.fixture
async def cluster(plane, kube, monkeypatch):
    monkeypatch.setattr(switch, "STANDING_BACK_SECONDS", 0)
    await install_kueue_crds(kube)
    await kube.create(NodeBuilder("n").allocatable(cpu=8).label("for", "all"), flavor(nodeLabels={"for": "all"}))
    yield (cluster := Cluster(plane, kube))
    ours = [
        MOORAGE,
        f"{API_SERVICES}/v1.insight.moorage.dev",
        f"{collection(REGISTRATION, 'MutatingWebhookConfiguration')}/moorage",
    ]
    for path in (*ours, *(path for path in cluster.paths if not path.startswith(CRDS))):
        await attempt(kube.patch(path, {"metadata": {"finalizers": None}}))
        await attempt(kube.request("DELETE", path, propagationPolicy="Background"))
    await attempt(kube.request("DELETE", f"{collection('v1', 'ConfigMap', 'moorage-system')}/moorage"))
    await delete_kueue_objects(kube)
    await install_kueue_crds(kube)


@pytest.fixture
def writes(monkeypatch):
    """Lists the command's writes. With `interrupt` set, each is followed by a Ctrl-C."""

    class Writes(list):
        interrupt = False

    def request(connection, method, path, *arguments, **options):
        reply = send(connection, method, path, *arguments, **options)
        if method != "GET":
            made.append(f"{method} {path.rpartition('/')[2]}")
            if made.interrupt:
                raise KeyboardInterrupt
        return reply

    made, send = Writes(), Connection.request
    monkeypatch.setattr(Connection, "request", request)
    return made


def started(name):
    """A job as Kueue leaves it when it starts it."""
    return JobBuilder(name).requests(cpu=1).suspend(False).template({"spec": {"nodeSelector": {"for": "all"}}})


async def test_the_plan_lists_what_would_differ_and_a_harmful_switch_is_refused(plane, kube, cluster, writes, tmp_path):
    await cluster.install_kueue(SETTINGS | {"noSuchSetting": 1})
    await cluster.add(
        queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"}), queue("idle", 1), priorities(9)
    )
    await cluster.add(queue("far", 1, **checked_by("far")), admission_check("far", f"{K}multikueue", active=None))
    await kube.patch(f"{collection(VERSION, 'ClusterQueue')}/far/status", {"status": {"conditions": true("Active")}})
    await cluster.workload(started("low"), admitted=True)
    await cluster.workload(JobBuilder("high").requests(cpu=1).workload_priority_class("p9"))
    await cluster.workload(JobBuilder("fits").requests(cpu=1), "idle")
    odd = await cluster.workload(JobBuilder("odd").requests(cpu=1).annotation(f"{K}job-min-parallelism", "few"))

    plan = await migrate(plane)
    assert (plan["inCharge"], list(plan["evicted"])) == ("kueue", ["Job default/low"])
    assert plan["admitted"]["Job default/fits"] == "kueue/idle"
    assert {each["object"]: each["blocks"] for each in plan["differences"]} == {
        "setting noSuchSetting": True,
        "ClusterQueue far": True,
        f"Workload default/{odd.rpartition('/')[2]}": True,
        "ResourceFlavor any": False,
    }
    refused = await run_migrate(plane, "--apply", "--force")
    assert (refused.exit_code, "Moorage is not installed" in refused.stderr) == (1, True)

    values = await migrate(plane, "--values")
    assert values["config"]["plugins"]["kueue"]["settings"] == SETTINGS | {"namespace": HOME}
    await cluster.install_moorage({"serve": ["kueue"]}, tmp_path)
    refused = await run_migrate(plane, "--apply")
    assert (refused.exit_code, "give --force" in refused.stderr) == (1, True)
    assert "setting integrations.frameworks" in refused.stdout
    assert writes == []


async def test_the_plan_reads_gates_from_the_command_line_and_finds_pods_that_pass_for_kueues(plane, kube, cluster):
    await cluster.install_kueue(SETTINGS)
    pod = (await kube.request("GET", KUEUE))["spec"]["template"]["spec"]
    pod["containers"][0]["args"].append("--feature-gates=DisableWaitForPodsReady=true,PartialAdmission=false")
    await kube.patch(KUEUE, {"spec": {"template": {"spec": pod}}})
    other = kueue_pod()
    other["metadata"] |= {"name": "jobset", "labels": {"control-plane": "controller-manager"}}
    await kube.create(other)
    try:
        plan, values = await migrate(plane), await migrate(plane, "--values")
    finally:
        await kube.request("DELETE", pod_path("jobset", HOME), gracePeriodSeconds="0")
    assert values["config"]["plugins"]["kueue"]["settings"].get("featureGates") == {"DisableWaitForPodsReady": True}
    assert [each["object"] for each in plan["differences"]] == ["setting featureGates.PartialAdmission"]
    assert [each.split()[2] for each in plan["problems"] if "never begin" in each] == [f"{HOME}/jobset"]


async def test_each_way_can_be_interrupted_after_every_write_and_undo_restores_all(
    plane, kube, cluster, writes, tmp_path
):
    await cluster.install_kueue(SETTINGS)
    await cluster.add(queue("q", 2))
    theirs = await cluster.workload(started("runs"), admitted=True)
    pod = (
        PodBuilder("lone")
        .scheduler("default-scheduler")
        .requests(cpu=1)
        .label(f"{K}managed", "true")
        .gate(f"{K}admission")
    )
    await cluster.workload(pod)
    await kube.patch(pod_path("lone"), {"metadata": {"finalizers": [f"{K}managed", "example.com/own"]}})
    await cluster.install_moorage(await migrate(plane, "--values"), tmp_path)
    before, writes.interrupt = await cluster.objects(), True

    async def write_by_write(flag):
        writes.clear()
        while (result := await run_migrate(plane, flag)).exit_code:
            assert "Aborted" in result.stderr, result.output
            assert len(writes) < 20, writes
            is_last = writes[-1] == f"DELETE {switch.MIGRATION_POD}"
            assert is_last or await attempt(kube.request("GET", PLACEHOLDER)), "Moorage must stand back meanwhile"
        return [each.partition(" ")[2].partition(".")[0] for each in writes if switch.MIGRATION_POD not in each]

    async with acting(kube, cluster.play_kueue):
        order = await write_by_write("--apply")
        assert order[:6] == ["pods", "kueue", "kueue-controller-manager", "cohorts", "v1beta1", "v1beta2"]
        after = {(each["kind"], each["metadata"]["name"]): each for each in (await cluster.objects()).values()}
        assert after["Deployment", "kueue-controller-manager"]["spec"]["replicas"] == 0
        assert (
            after["ValidatingWebhookConfiguration", "kueue"]["webhooks"][0]["matchConditions"][0]["expression"]
            == "false"
        )
        assert after["APIService", f"v1beta1.visibility.{K[:-1]}"]["spec"]["service"]["name"] == "moorage-api"
        conversion = after["CustomResourceDefinition", f"cohorts.{K[:-1]}"]["spec"]["conversion"]
        assert conversion["webhook"]["clientConfig"]["url"].endswith("/moorage/convert")
        assert after["Pod", "lone"]["metadata"]["finalizers"] == ["example.com/own"]
        assert "finalizers" not in (await kube.request("GET", theirs))["metadata"]
        undo = json.loads(after["Job", "runs"]["metadata"]["annotations"]["moorage.dev/undo"])
        assert undo["fields"] == [[["spec", "template", "spec", "nodeSelector"], None, None]]

        order = await write_by_write("--undo")
        assert order[-5:] == ["cohorts", "v1beta1", "v1beta2", "kueue-controller-manager", "kueue"]
    assert await cluster.objects() == before


async def test_what_moorage_admitted_is_made_kueues_unless_kueue_would_restart_it(plane, kube, cluster, tmp_path):
    await cluster.install_kueue(SETTINGS)
    await cluster.add(queue("q", 9))
    await cluster.install_moorage(await migrate(plane, "--values"), tmp_path)
    async with acting(kube, cluster.play_kueue):
        await migrate(plane, "--apply")
        pod = PodBuilder("lone").scheduler("default-scheduler").requests(cpu=1).label(f"{K}managed", "true")
        ours = await cluster.workload(pod, admitted=True, ours=True)
        await cluster.workload(started("limited"), admitted=True, ours=True)
        await kube.patch(f"{JOBS}/limited", {"metadata": {"labels": {f"{K}max-exec-time-seconds": "60"}}})

        refused = await run_migrate(plane, "--undo", "-o", "json")
        assert (refused.exit_code, (report := json.loads(refused.stdout))["inCharge"]) == (1, "moorage")
        assert [each["object"] for each in report["differences"]] == ["Job default/limited"]
        assert (await migrate(plane, "--undo", "--force"))["inCharge"] == "kueue"

    # As Kueue ends an admission: by an apply that leaves it out.
    evicted = thing(
        VERSION, "Workload", ours.rpartition("/")[2], "default", status={"conditions": true("Evicted")}
    ).build()
    options = {"fieldManager": "kueue-admission", "force": "true"}
    workload = await kube.request("PATCH", f"{ours}/status", evicted, "application/apply-patch+yaml", **options)
    assert "admission" not in workload["status"]
    assert workload["metadata"]["ownerReferences"][0]["controller"]
    assert (await kube.pod("lone"))["metadata"]["finalizers"] == [f"{K}managed"]


@pytest.mark.parametrize(
    ("tag", "given", "is_on"),
    [
        ("v0.18.2@sha256:0a", {}, False),
        ("v0.18.2", {"waitForPodsReady": {"timeout": "5m"}}, True),
        ("v0.19.0", {}, True),
    ],
)
def test_an_older_kueues_jobs_get_no_readiness_timeout_that_they_did_not_have(tag, given, is_on):
    settings = TAKEOVER.settings(SETTINGS | given, HOME, f"example.com:5000/kueue:{tag}", lambda _: [])
    assert (settings_of(settings)["waitForPodsReady"] is not None) == is_on


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kueu"], "did you mean kueue?"),
        (["kueue", "--apply", "--undo"], "only one of"),
    ],
)
def test_what_cannot_be_migrated_is_refused_before_any_cluster_is_asked(arguments, message, tmp_path):
    (empty := tmp_path / "kubeconfig").touch()
    result = CliRunner().invoke(main, ["migrate", *arguments, "--kubeconfig", str(empty)], catch_exceptions=False)
    assert (result.exit_code > 0, message in result.stderr) == (True, True), result.output
