"""Quota, users and guards on a real API server. The tenants, ann and bob, have only `edit` in one namespace."""

import asyncio
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder, PoolBuilder, QueueBuilder
from tests.support.actors import acting, kubelets
from tests.support.kube import KubeError, collection, condition, eventually, pod_path
from tests.support.process import moorage
from tests.support.tenancy import (
    VERSION,
    editing,
    install_crds,
    kubeconfig_as,
    own_object,
    status_shows,
    trusted_controllers,
)
from tests.support.webhook import attempt, dry_run, job, path_of, service, webhook_called

QUEUE, USER, LIMIT = "moorage.dev/queue", "moorage.dev/user", "moorage.dev/time-limit"
PREEMPTIBLE, TERMS, IN_USE = "moorage.dev/preemptible", "moorage.dev/StartTerms", "moorage.dev/in-use"
CLASS, DEFAULT_QUEUE = "moorage.dev/priority-class", "moorage.dev/default-queue"
OTHERS, DAY = "other-tenant", 86_400
ONE_CPU = [{"name": "main", "image": "pause", "resources": {"requests": {"cpu": "1"}}}]


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    names = ("clusterrole-aggregation", "job", "cronjob", "deployment", "replicaset", "statefulset", "disruption")
    with trusted_controllers(plane, *(f"{name}-controller" for name in names)):
        yield


@pytest.fixture(autouse=True)
async def tenants(plane, kube):
    await install_crds(kube)
    await attempt(kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OTHERS}}))
    async with editing(plane, kube, "ann", "bob") as clients:
        yield clients
    kinds = {
        "batch/v1": ("CronJob", "Job"),
        "apps/v1": ("Deployment", "ReplicaSet", "StatefulSet", "ControllerRevision"),
        "v1": ("ResourceQuota",),
        "policy/v1": ("PodDisruptionBudget",),
    }
    for path in (collection(version, kind, "default") for version in kinds for kind in kinds[version]):
        await kube.request("DELETE", path, propagationPolicy="Background")
    await attempt(kube.request("DELETE", f"{collection('scheduling.k8s.io/v1', 'PriorityClass')}/pressing"))
    await kube.patch("/api/v1/namespaces/default", {"metadata": {"labels": {"moorage.dev/require-queue": None}}})
    await kube.patch("/api/v1/namespaces/default", {"metadata": {"labels": {DEFAULT_QUEUE: None}}})
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


@pytest.fixture
def ann(tenants):
    return tenants[0]


@pytest.fixture
def bob(tenants):
    return tenants[1]


def node(cpu):
    return NodeBuilder("n").allocatable(cpu=cpu)


def pod(name, queue="ours", namespace="default"):
    plain = PodBuilder(name, namespace).requests(cpu=1)
    return plain.queue(queue) if queue else plain


def batch(name):
    return JobBuilder(name).requests(cpu=1).backoff_limit(0).suspend(False).label(QUEUE, "ours").scheduler()


def edit(**metadata):
    return {"metadata": metadata}


def terms_in(found):
    conditions = found["status"].get("conditions", ())
    return next((json.loads(each["message"]) for each in conditions if each["type"] == TERMS), None)


async def terms(kube, name):
    async def recorded():
        return terms_in(await kube.pod(name))

    return await eventually(recorded)


async def pods_of(kube, prefix, count=1, holds=lambda pod: True):
    """Wait until just so many pods have names that begin so, and all satisfy the predicate."""

    pods = []

    async def found():
        pods[:] = [each for each in await kube.items("Pod") if each["metadata"]["name"].startswith(prefix)]
        return len(pods) == count and all(map(holds, pods)) and pods

    try:
        return await eventually(found)
    except AssertionError as error:
        amiss = {each["metadata"]["name"]: each["status"] for each in pods if not holds(each)}
        raise AssertionError(f"of {len(pods)} pods, these are amiss: {amiss}") from error


def is_running(found):
    return found["status"]["phase"] == "Running"


def is_leaving(found):
    return "deletionTimestamp" in found["metadata"]


def waits_for(reason):
    return lambda found: condition(found).get("reason") == reason


async def holds_cpu(kube, queue, cpu):
    return await status_shows(kube, "Queue", queue, lambda status: status["allocated"].get("cpu", "0") == str(cpu))


async def warned(kube, name, saying):
    async def found():
        return any(reason == "TermsUnchanged" and saying in text for _, reason, text in await kube.events(name))

    await eventually(found)


async def lose_the_log(process):
    await process.kill()
    shutil.rmtree(process.data_dir)


async def test_what_a_pod_started_with_binds_with_no_webhook_and_no_log(kube, ann, start):
    await kube.create(node(8), QueueBuilder("ours").limit(cpu=4), QueueBuilder("theirs").spec(namespaces=[OTHERS]))
    process = await start()
    await ann.create(pod("moved"), pod("raised").time_limit(8), pod("removed").time_limit(8), batch("job"))
    await pods_of(kube, "job", 1, terms_in)
    for name in ("moved", "raised", "removed"):
        assert (await terms(kube, name))["queue"] == "ours"
    await ann.create(pod("next"))
    await ann.patch(pod_path("moved"), edit(labels={QUEUE: "theirs"}))
    await ann.patch(pod_path("raised"), edit(annotations={LIMIT: "1h"}))
    await warned(kube, "moved", "it stays in queue ours")
    await warned(kube, "raised", "its time limit stays 8s")
    await kube.waiting("next", "OverLimit")
    with pytest.raises(KubeError, match="403"):
        await ann.patch(f"{pod_path('moved')}/status", {"status": {"conditions": []}})

    await lose_the_log(process)
    await ann.patch(pod_path("removed"), edit(labels={QUEUE: None}, annotations={LIMIT: None}))
    await ann.patch(path_of(job("job")), edit(labels={QUEUE: "theirs"}))
    await ann.create(pod("large").requests(cpu=3))
    await start()

    await pods_of(kube, "r", 2, is_leaving)
    for name in ("raised", "removed"):
        await kube.delete_pod(name)
    await kube.bound("next")
    await kube.waiting("large", "OverLimit")
    await holds_cpu(kube, "ours", 3)
    await holds_cpu(kube, "theirs", 0)


async def test_nothing_that_a_borrower_does_defeats_a_guarantee_or_shows_it_who_came(kube, ann, start):
    ours = QueueBuilder("ours").spec(maxGracePeriod="45s")
    await kube.create(node(8), ours, QueueBuilder("theirs").guarantee(cpu=8).spec(namespaces=[OTHERS]))
    await start()
    budget = {"maxUnavailable": 0, "selector": {"matchExpressions": [{"key": "guarded", "operator": "Exists"}]}}
    budgets = [
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name, "namespace": "default"}}
        | {"spec": spec}
        for name, spec in (("one", budget), ("two", budget | {"selector": {"matchLabels": {"guarded": "twice"}}}))
    ]
    slow_job = batch("b-job").merge({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": DAY}}}})
    async with acting(kube, kubelets):
        await ann.create(
            budgets,
            pod("b-daemon").owner(OwnerBuilder("DaemonSet", "made-up", "apps/v1").uid("u")),
            pod("b-critical").priority_class("system-node-critical"),
            pod("b-budget").label("guarded", "once"),
            pod("b-budgets").label("guarded", "twice"),
            pod("b-annotated"),
            pod("b-slow").grace(DAY),
            pod("b-placed").non_preemptible().on("n"),
            slow_job,
        )
        await pods_of(kube, "b-", 8, lambda each: is_running(each) and terms_in(each))
    await ann.patch(pod_path("b-annotated"), edit(annotations={PREEMPTIBLE: "false"}))
    await warned(kube, "b-annotated", "it stays preemptible")

    await kube.create(pod("secret-project", "theirs", OTHERS).requests(cpu=8))

    await pods_of(kube, "b-", 8, lambda each: each["metadata"].get("deletionGracePeriodSeconds", DAY) <= 45)
    await ann.create(pod("behind"))
    await pods_of(kube, "behind", 1, condition)

    async def readable():
        paths = (collection("v1", "Event", "default"), collection("v1", "Pod", "default"))
        text = json.dumps(
            [await ann.request("GET", path) for path in (*paths, collection("batch/v1", "Job", "default"))]
        )
        return text.count('"Preempted"') >= 8 and text

    assert "secret-project" not in await eventually(readable)
    async with acting(kube, kubelets):
        await pods_of(kube, "secret-project", 1, is_running)
    assert "failed" not in (await kube.request("GET", path_of(slow_job.build())))["status"]


async def test_there_is_no_way_round_the_queues_with_no_webhook(plane, kube, ann, start):
    theirs = QueueBuilder("theirs").guarantee(cpu=4).spec(namespaces=[OTHERS])
    await kube.create(node(8), QueueBuilder("ours").limit(cpu=2).spec(timeLimit={"max": "1h"}), theirs)
    # It is older than the controller, as one that an earlier leader bound would be.
    await ann.create(pod("early", "theirs").non_preemptible().on("n"))
    await asyncio.sleep(1)
    await start()
    assert await terms(kube, "early") == {"queue": "default"}
    await ann.create(pod("squatter", None).non_preemptible())
    await kube.waiting("squatter", "OverGuarantee")
    await kube.patch("/api/v1/namespaces/default", edit(labels={"moorage.dev/require-queue": "true"}))
    await ann.create(pod("named", "default").non_preemptible(), pod("unnamed", None))
    for name in ("named", "unnamed"):
        await kube.waiting(name, "NamespaceNotAllowed")

    forged = {"conditions": [{"type": TERMS, "status": "True", "message": '{"queue":"theirs"}'}]}
    await ann.create(
        pod("placed").time_limit("9h").on("n").merge({"status": forged}), pod("intruder", "theirs").on("n")
    )
    assert (await terms(kube, "placed")).items() >= {"queue": "ours", "timeLimit": 3600}.items()
    assert (await terms(kube, "intruder"))["queue"] == "default"
    with plane.kube_scheduler("default-scheduler"):
        await ann.create(pod("elsewhere").scheduler("default-scheduler"))
        await terms(kube, "elsewhere")
    await ann.patch(pod_path("elsewhere"), edit(labels={QUEUE: None}))
    await ann.create(pod("next"))
    await kube.waiting("next", "OverLimit")
    await holds_cpu(kube, "ours", 2)
    await holds_cpu(kube, "theirs", 0)


async def test_work_of_every_kind_belongs_to_who_submitted_it(kube, ann, bob, start):
    await kube.create(node(16), QueueBuilder("ours").spec(perUser={"limit": {"cpu": 6}}))
    queued, boss = {QUEUE: "ours"}, {USER: "boss"}
    web, stateful = (
        service(kind, f"a-{kind.lower()}", queued, containers=ONE_CPU) for kind in ("Deployment", "StatefulSet")
    )
    forged_job, forged_web = (
        batch("a-job").annotation(USER, "boss").build(),
        service("Deployment", "a-forged", queued, containers=ONE_CPU),
    )
    for metadata in (
        forged_web["metadata"],
        *(each["spec"]["template"].setdefault("metadata", {}) for each in (forged_job, forged_web)),
    ):
        metadata["annotations"] = boss
    template = {"metadata": {"labels": queued}, "spec": batch("").build()["spec"]}
    cron = {
        **job("a-cron"),
        "kind": "CronJob",
        "spec": {"schedule": "@daily", "concurrencyPolicy": "Forbid", "jobTemplate": template},
    }
    async with webhook_called(kube, start) as webhook, acting(kube, kubelets):
        unnamed = pod("a-pod").annotation(USER, "boss").scheduler(None)
        await ann.create(web, stateful, forged_job, forged_web, cron, unnamed)
        missed = (datetime.now(UTC) - timedelta(days=1)).strftime("%FT%TZ")
        await kube.patch(f"{path_of(cron)}/status", {"status": {"lastScheduleTime": missed}})
        await kube.patch(path_of(cron), {"spec": {"startingDeadlineSeconds": 2 * DAY}})
        pods = await pods_of(kube, "a-", 6, terms_in)
        users = {each["metadata"]["name"]: (each["spec"]["schedulerName"], terms_in(each).get("user")) for each in pods}
        assert users == dict.fromkeys(users, ("moorage", "ann"))

        await ann.create(pod("over").annotation(USER, "bob"))
        await bob.create(pod("within"))
        await kube.waiting("over", "OverUserLimit", "ann holds 6")
        assert (await terms(kube, "within"))["user"] == "bob"
        for path in (pod_path("over"), path_of(forged_job), path_of(stateful), path_of(cron)):
            for name in ("boss", None):
                assert (await bob.patch(path, edit(annotations={USER: name})))["metadata"]["annotations"][USER] == "ann"
        assert "boss" not in json.dumps(
            (await bob.patch(path_of(web), edit(annotations=boss)))["metadata"]["annotations"]
        )
        for manifest in (web, stateful, cron):
            before = (await kube.request("GET", path_of(manifest)))["spec"]
            after = (await bob.request("PUT", path_of(manifest), manifest))["spec"]
            assert after.get("template", after.get("jobTemplate")) == before.get("template", before.get("jobTemplate"))
        await kube.waiting("over", "OverUserLimit")

        # An outage stops forgeries and work that needs our scheduler name, and nothing else.
        await webhook.process.kill()
        await bob.patch(pod_path("over"), edit(labels={"a": "b"}))
        await bob.create(job("plain"), service("Deployment", "plain"), PodBuilder("plain"))
        for manifest in (web, stateful):
            await bob.patch(path_of(manifest), {"spec": {"replicas": 2}})
            await pods_of(kube, manifest["metadata"]["name"], 2)
        await bob.patch(path_of(web), {"spec": {"template": edit(annotations={"restarted": "now"})}})
        await pods_of(kube, "a-deployment", 3)
        for request in (
            bob.patch(pod_path("over"), edit(annotations=boss)),
            dry_run(bob, pod("new").scheduler(None).build()),
        ):
            with pytest.raises(KubeError, match="failed calling webhook"):
                await request


async def test_a_job_that_is_held_or_prioritized_keeps_its_place(plane, kube, ann, start):
    pressing = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "pressing"},
        "value": 9,
    }
    await kube.create(node(1), pressing, QueueBuilder("ours").spec(state="Closed"))
    await start()

    async def steer(*arguments):
        result = await asyncio.to_thread(moorage, *arguments, env={"KUBECONFIG": str(kubeconfig_as(plane, "ann"))})
        assert result.returncode == 0, result.stderr

    async def starts_next(name):
        (found,) = await pods_of(kube, name, 1, lambda each: each["spec"].get("nodeName"))
        return found["metadata"]["name"]

    # Ages count in seconds, and the names sort the other way.
    await ann.create(batch("old"))
    await pods_of(kube, "old")
    await asyncio.sleep(1)
    await ann.create(batch("middle"), batch("new"))
    await steer("hold", "job/old")
    await pods_of(kube, "old", 1, waits_for("Held"))
    await steer("prioritize", "job/new", "pressing")
    await kube.patch(f"{collection(VERSION, 'Queue')}/ours", {"spec": {"state": "Open"}})
    first = await starts_next("new")
    await steer("hold", "--release", "job/old")
    await pods_of(kube, "old", 1, waits_for("Unschedulable"))
    await kube.finish(first)
    await starts_next("old")


async def test_a_service_that_fills_its_guarantee_rolls_out(kube, ann, start):
    await kube.create(node(4), QueueBuilder("ours").guarantee(cpu=2))
    web = service("Deployment", "web", {QUEUE: "ours"}, containers=ONE_CPU, schedulerName="moorage")
    web["spec"]["replicas"] = 2
    web["spec"]["template"]["metadata"]["annotations"] = {PREEMPTIBLE: "false"}
    await start()
    async with acting(kube, kubelets):
        await ann.create(web)
        await pods_of(kube, "web", 2, is_running)
        await ann.patch(path_of(web), {"spec": {"template": edit(labels={"version": "2"})}})
        await pods_of(kube, "web", 2, lambda each: is_running(each) and "version" in each["metadata"]["labels"])
        await ann.create(pod("more").non_preemptible())
        await kube.waiting("more", "OverGuarantee")


async def test_edits_are_guarded_and_reservations_are_kept(plane, kube, ann, start):
    now = datetime.now(UTC)
    times = {
        "start": (now + timedelta(hours=1)).strftime("%FT%TZ"),
        "end": (now + timedelta(hours=2)).strftime("%FT%TZ"),
    }
    repair = {"apiVersion": VERSION, "kind": "Reservation", "metadata": {"name": "repair"}}
    await kube.create(
        node(4).label("rack", "a"),
        PoolBuilder("rack", {"rack": "a"}),
        QueueBuilder("department"),
        QueueBuilder("ours").spec(parent="department").guarantee(cpu=2, pool="rack"),
        QueueBuilder("odd").guarantee({"cpu": 9, "cpus": 1}).spec(parent="kept", order="FairByUser"),
        QueueBuilder("kept"),
        repair | {"spec": times | {"nodeLabels": {"rack": "a"}}},
    )
    with pytest.raises(KubeError, match="422"):
        await dry_run(kube, repair | {"spec": {"start": times["end"], "end": times["start"]}})
    process = await start()
    await ann.create(pod("short").time_limit("10m"), pod("long").time_limit("3h"))
    await kube.bound("short")
    await pods_of(kube, "long", 1, lambda each: "repair" in condition(each).get("message", ""))
    assert await status_shows(kube, "Reservation", "repair", bool) == {"state": "Ready", "nodes": 1}
    warnings = "\n".join((await status_shows(kube, "Queue", "odd", lambda status: "warnings" in status))["warnings"])
    for saying in ("no node offers cpus", "the nodes offer 4", "webhooks are not installed"):
        assert saying in warnings

    async def finalizers(*objects):
        return [(await own_object(kube, *each) or {"metadata": {}})["metadata"].get("finalizers") for each in objects]

    async def have(wanted, *objects):
        return await finalizers(*objects) == [wanted] * len(objects)

    in_use = [("Pool", "rack"), ("Queue", "department"), ("Queue", "ours")]
    await eventually(lambda: have([IN_USE], *in_use, ("Queue", "kept")))
    for kind, name in in_use:
        await kube.request("DELETE", f"{collection(VERSION, kind)}/{name}")
    await status_shows(kube, "Pool", "rack", lambda status: "ours" in status.get("message", ""))
    status = await status_shows(kube, "Queue", "ours", lambda status: "deleted" in str(status.get("warnings")))
    assert (status["state"], status["running"]) == ("Open", 1)
    for name in ("short", "long"):
        await kube.delete_pod(name)
    await eventually(lambda: have(None, *in_use))
    assert [await own_object(kube, *each) for each in in_use] == [None] * 3

    await process.stop()
    assert not [line for line in process.lines if "forbidden" in line.lower()]
    assert await have([IN_USE], ("Queue", "kept"))
    result = await asyncio.to_thread(moorage, "release", "--kubeconfig", plane.admin_kubeconfig)
    assert result.returncode == 0, result.stdout + result.stderr
    assert await have(None, ("Queue", "kept"))


async def test_the_webhook_holds_tenants_to_their_queues(plane, kube, ann, start):
    async def grace_of(client, each):
        return (await dry_run(client, each.build()))["spec"]["terminationGracePeriodSeconds"]

    gpus = NodeBuilder("gpus").allocatable(cpu=8, gpus=4)
    await kube.create(node(8), gpus, QueueBuilder("ours").limit(cpu=2, gpus=1).spec(maxGracePeriod="20m"))
    async with webhook_called(kube, start):
        # A node's name.
        terms = [{"matchExpressions": [{"key": "absent", "operator": each}]} for each in ("Exists", "DoesNotExist")]
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
        await ann.create(pod("placed").on("gpus"), pod("second").on("n").merge({"spec": {"affinity": affinity}}))
        assert await kube.bound("placed", "second") == ["gpus", "n"]
        await ann.create(pod("over").on("n"))
        await kube.waiting("over", "OverLimit")
        await kube.delete_pod("over")
        assert (await dry_run(kube, pod("admins").on("n").build()))["spec"]["nodeName"] == "n"

        # A long grace period.
        slow = pod("slow").grace(DAY)
        assert await grace_of(ann, slow) == DAY
        theirs = QueueBuilder("theirs").guarantee(cpu=8).spec(namespaces=[OTHERS], maxGracePeriod="9h")
        await kube.create(theirs)
        others = slow.scheduler("other")
        assert [await grace_of(*each) for each in ((ann, slow), (ann, others), (kube, slow))] == [1200, DAY, DAY]
        for path in (pod_path("placed"), collection("v1", "Pod", "default")):
            with pytest.raises(KubeError, match=r"403.*at most 1200"):
                await ann.request("DELETE", path, gracePeriodSeconds=str(DAY))
        await ann.request("DELETE", pod_path("placed"), gracePeriodSeconds="1200")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "second"}}
        await ann.request(
            "POST", f"{pod_path('second')}/eviction", eviction | {"deleteOptions": {"gracePeriodSeconds": DAY}}
        )
        for name in ("placed", "second"):
            assert (await kube.pod(name))["metadata"]["deletionGracePeriodSeconds"] == 1200
            await kube.delete_pod(name)

        # A priority class.
        scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["pressing"]}
        quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none", "namespace": "default"}}
        await kube.create(quota | {"spec": {"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [scope]}}})
        (plain,) = await ann.create(batch("plain").suspend().annotation(CLASS, "ordinary"))
        with pytest.raises(KubeError, match="ResourceQuota none limits the PriorityClass pressing"):
            await ann.create(batch("urgent").annotation(CLASS, "pressing"))
        with pytest.raises(KubeError, match="ResourceQuota none"):
            await ann.patch(path_of(plain), edit(annotations={CLASS: "pressing"}))
        await kube.patch(path_of(plain), edit(annotations={CLASS: "pressing"}))
        await ann.patch(path_of(plain), edit(labels={"unrelated": "edit"}))

        # Neither a queue nor Moorage.
        await kube.patch("/api/v1/namespaces/default", edit(labels={DEFAULT_QUEUE: "ours"}))
        nameless = pod("nameless", None).scheduler(None)

        async def is_taken_in():
            return (await dry_run(ann, nameless.requests(gpus=2).build()))["spec"]["schedulerName"] == "moorage"

        # The API server chooses webhooks by its cached copy of the namespace's labels.
        await eventually(is_taken_in)
        await ann.create(nameless.named("devices").requests(gpus=2).on("gpus"), nameless.on("n"))
        await kube.waiting("devices", "OverLimit")
        await holds_cpu(kube, "ours", 1)
