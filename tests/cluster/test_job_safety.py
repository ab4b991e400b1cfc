"""No job is lost or stranded on a full cluster, with the real Job controller and garbage collector."""

import asyncio
import json
import shutil
import signal
from contextlib import asynccontextmanager

import pytest
import yaml

from moorage.adapters.testing import JobBuilder, OwnerBuilder, PodBuilder, QueueBuilder, RayClusterBuilder
from tests.support import kueue
from tests.support.actors import acting, kubelets, loose_crd
from tests.support.followed import JOBS, WORKLOADS, Followed
from tests.support.job_manifests import job_set, kubeflow, leader_workers, node, ours, replicated, spark_application
from tests.support.kube import KubeError, collection, eventually, pod_path
from tests.support.process import moorage
from tests.support.webhook import attempt, delete_kueue_objects, install_kueue_crds, path_of, printed, put

FINALIZER = "batch.kubernetes.io/job-tracking"
UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
URGENT = kueue.thing("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=9)
WEBHOOKS = collection("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration")


@pytest.fixture(scope="module", autouse=True)
def controllers(plane):
    with plane.controller_manager("job-controller", "garbage-collector-controller") as process:
        yield process


@pytest.fixture(autouse=True)
async def made(kube):
    """Gives a function that creates objects, which are deleted after the test."""
    paths = []

    async def made(*objects):
        created = await kube.create(*objects)
        paths.extend(map(path_of, created))
        return created

    for crd in printed("crds"):
        await put(kube, crd)
        await served(kube, "moorage.dev/v1alpha1", crd["spec"]["names"]["kind"])
    await made(URGENT)
    async with acting(kube, kubelets):
        yield made
    await kube.request("DELETE", JOBS, propagationPolicy="Background")
    for path in reversed(paths):
        await attempt(kube.request("DELETE", path))
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


@pytest.fixture
async def with_kueue(kube):
    await install_kueue_crds(kube)
    yield ("--serve", "kueue")
    await kube.request("DELETE", WORKLOADS)
    await delete_kueue_objects(kube)


@pytest.fixture
def hasty(tmp_path):
    """The arguments for a Moorage that releases a gang after a second."""
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({"plugins": {"elastic": {"settings": {"releaseAfter": 1}}}}))
    return "--config", config


def job(name, pods=2):
    """It has no retry to spare."""
    return ours(JobBuilder(name).parallelism(pods).completions(pods).backoff_limit(0)).grace(1)


def urgent(name="urgent", cpu=1):
    return PodBuilder(name).requests(cpu=cpu).priority_class("urgent")


async def uids(followed):
    return {pod["metadata"]["uid"] for pod in await followed.pods() if "deletionTimestamp" not in pod["metadata"]}


async def has_no_failure(followed):
    status = (await followed.read())["status"]
    failing = [each for each in status.get("conditions", ()) if each["type"] in ("Failed", "FailureTarget")]
    return not (failing or status.get("failed") or status.get("uncountedTerminatedPods", {}).get("failed"))


async def pending(followed, count):
    async def told():
        pods = await followed.pods()
        return len(pods) == count and all(pod["status"].get("conditions") for pod in pods) and pods

    return [pod["metadata"]["name"] for pod in await eventually(told)]


async def settles(kube, seconds=3):
    """Let any release fall due, and wait until the scheduler has decided on all that came before."""
    await asyncio.sleep(seconds)
    await kube.create(PodBuilder("marker"))
    await kube.bound("marker")
    await kube.delete_pod("marker")


@asynccontextmanager
async def webhook_down(kube, followed):
    """Have the API server refuse every update of a Job, as it does while a webhook that fails closed is down."""
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["jobs"]}
    webhook = {
        "name": "down.example.com",
        "rules": [rule],
        "clientConfig": {"service": {"namespace": "default", "name": "nowhere"}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }

    async def refuses():
        try:
            await kube.request("PATCH", followed.path, {}, "application/merge-patch+json", dryRun="All")
        except KubeError as error:
            return "down.example.com" in str(error)

    await kube.create(
        kueue.thing("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "down", webhooks=[webhook])
    )
    try:
        await eventually(refuses)
        yield
    finally:
        await kube.request("DELETE", f"{WEBHOOKS}/down")


class TestADeletedJob:
    @pytest.mark.parametrize("policy", ["Background", "Foreground", "Orphan"])
    async def test_its_waiting_pods_neither_evict_nor_start(self, kube, start, made, policy):
        await made(node(3), QueueBuilder("ads").limit(cpu=0), QueueBuilder("vision"))
        await start()
        training = await Followed.submitted(kube, job("train").gang().moorage_queue("vision"))
        before = await training.runs(2)
        waiting = await Followed.submitted(kube, job("ads", 3).moorage_queue("ads"))
        names = await pending(waiting, 3)
        # A second owner keeps the pods there for as long as a slow garbage collector would.
        keeper = (
            await made(
                {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "keeper", "namespace": "default"}}
            )
        )[0]
        for name in names:
            owners = (await kube.pod(name))["metadata"]["ownerReferences"]
            kept = OwnerBuilder("ConfigMap", "keeper").uid(keeper["metadata"]["uid"]).controller(False).build()
            await kube.patch(pod_path(name), {"metadata": {"ownerReferences": [*owners, kept]}})
        await kube.request("DELETE", waiting.path, propagationPolicy=policy)
        for name in names:
            await kube.waiting(name, "WaitingForOwner")
        await settles(kube, 1)
        assert await training.runs(2) == before
        assert not any(pod["spec"].get("nodeName") for pod in await waiting.pods())

    async def test_its_orphaned_running_pods_stay_within_their_queue_s_limit(self, kube, start, made):
        await made(node(8), QueueBuilder("ads").limit(cpu=2))
        process = await start()
        first = await Followed.submitted(kube, job("first").moorage_queue("ads"))
        await first.runs(2)
        await kube.request("DELETE", first.path, propagationPolicy="Orphan")

        async def gone():
            return not await attempt(first.read())

        await eventually(gone)
        await process.stop()
        await start()
        await kube.create(PodBuilder("next").requests(cpu=1).queue("ads"))
        await kube.waiting("next", "OverLimit")
        process.replayed()


class TestAnEviction:
    async def test_a_suspend_that_is_refused_for_a_moment_is_tried_again(self, kube, start):
        await kube.create(node(2))
        process = await start()
        victim = await Followed.submitted(kube, job("j").gang())
        before = await victim.runs(2)
        async with webhook_down(kube, victim):
            await kube.create(urgent())
            await process.says("cannot update a job")
            await asyncio.sleep(2)
            assert await uids(victim) == before.keys()
        await kube.bound("urgent")
        await kube.delete_pod("urgent")
        await victim.runs(2)
        assert await has_no_failure(victim)

    async def test_one_that_stays_refused_stops_nobody_of_its_plan(self, kube, start):
        await kube.create(node(3), PodBuilder("bare").requests(cpu=1))
        process = await start()
        victim = await Followed.submitted(kube, job("j").gang())
        before = await victim.runs(2)
        async with webhook_down(kube, victim):
            await kube.create(urgent(cpu=3))
            assert "down.example.com" in await victim.told("WriteFailed")
            await process.says("eviction failed")
            await kube.waiting("urgent")
        assert await victim.runs(2) == before
        assert "deletionTimestamp" not in (await kube.pod("bare"))["metadata"]

    async def test_while_the_job_controller_stalls_the_pods_go_uncounted(self, kube, start, controllers):
        await kube.create(node(2))
        await start()
        victim = await Followed.submitted(kube, job("j").gang())
        await victim.runs(2)
        controllers.send_signal(signal.SIGSTOP)
        try:
            await kube.create(urgent())
            await asyncio.sleep(25)
            await kube.bound("urgent")
        finally:
            controllers.send_signal(signal.SIGCONT)
        await kube.delete_pod("urgent")
        await victim.runs(2, seconds=60)
        assert await has_no_failure(victim)

    @pytest.mark.parametrize("indexed", [False, True])
    async def test_a_plain_job_loses_some_pods_and_still_completes(self, kube, start, indexed):
        await kube.create(node(12))
        process = await start()
        plain = job("j", 12)
        per_index = plain.indexed().merge({"spec": {"backoffLimitPerIndex": 0}})
        victim = await Followed.submitted(kube, per_index if indexed else plain)
        before = await victim.runs(12)
        await kube.create(urgent(cpu=3))
        await kube.bound("urgent")
        await kube.delete_pod("urgent")
        assert len((await victim.runs(12)).keys() & before.keys()) == 9
        await victim.succeed()

        async def completed():
            return (await victim.read())["status"].get("succeeded") == 12

        await eventually(completed)
        assert await has_no_failure(victim)
        await process.stop()
        process.replayed()

    async def test_a_pod_that_lost_its_finalizer_before_a_crash_gets_it_back(self, kube, start):
        await kube.create(node(1))
        process = await start()
        victim = await Followed.submitted(kube, job("j", 1))
        await victim.runs(1)
        await process.kill()
        name = (await victim.pods())[0]["metadata"]["name"]
        await kube.patch(
            pod_path(name), {"metadata": {"finalizers": None, "annotations": {"moorage.dev/untracked": FINALIZER}}}
        )
        await start()

        async def tracked():
            return (await kube.pod(name))["metadata"].get("finalizers") == [FINALIZER]

        await eventually(tracked)

    async def test_even_its_owner_s_suspend_fails_a_job_with_such_a_policy_so_it_is_not_preempted(self, kube, start):
        await kube.create(node(1, "dead-slow"))
        await start()
        rule = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
        victim = await Followed.submitted(kube, job("j", 1).merge({"spec": {"podFailurePolicy": {"rules": [rule]}}}))
        (name,) = await pending(victim, 1)
        await kube.bound(name)
        await kube.create(urgent())
        await kube.waiting("urgent")
        await kube.patch(victim.path, {"spec": {"suspend": True}})

        async def deleted():
            return not await uids(victim)

        await eventually(deleted)
        container = (await kube.pod(name))["spec"]["containers"][0]
        killed = {"name": container["name"], "image": "i", "imageID": "", "state": {"terminated": {"exitCode": 143}}}
        await kube.patch(f"{pod_path(name)}/status", {"status": {"phase": "Failed", "containerStatuses": [killed]}})

        async def failed():
            return not await has_no_failure(victim)

        await eventually(failed)

    async def test_a_native_queue_leaves_kueue_s_jobs_alone(self, kube, start, made, with_kueue):
        await made(node(2), kueue.flavor(), kueue.queue("q", 2), QueueBuilder("native").guarantee(cpu=1))
        await start(*with_kueue)
        admitted = await Followed.submitted(kube, job("j").queue("q").suspend())
        before = await admitted.runs(2)
        await kube.create(urgent().queue("native"))
        await kube.waiting("urgent")
        assert await admitted.runs(2) == before

    async def test_a_preempted_job_starts_again_before_a_younger_one(self, kube, start):
        await kube.create(node(2))
        await start()
        first = await Followed.submitted(kube, job("older").gang())
        await first.runs(2)
        await asyncio.sleep(1)
        await pending(await Followed.submitted(kube, job("later").gang()), 2)
        await asyncio.sleep(1)
        await kube.create(urgent(cpu=2))
        await kube.bound("urgent")
        await first.told("Requeued")
        await pending(first, 2)
        await kube.delete_pod("urgent")
        await first.runs(2)


async def served(kube, api_version, kind):
    await eventually(lambda: attempt(kube.request("GET", collection(api_version, kind))))


@pytest.fixture
async def install(kube):
    """Gives a function that installs a CRD until the end of the test."""
    paths = []

    async def install(api_version, kind):
        paths.append(path_of(await put(kube, loose_crd(api_version, kind))))
        await served(kube, api_version, kind)

    async def removed():
        return not any([await attempt(kube.request("GET", path)) for path in paths])

    yield install
    for path in paths:
        await kube.request("DELETE", path)
    await eventually(removed)


def labelled(name, labels, cpu=1):
    return PodBuilder(name).requests(cpu=cpu).merge({"metadata": {"labels": labels}})


async def survivors(kube):
    pods = await kube.items("Pod")
    return sorted(
        each["metadata"]["name"]
        for each in pods
        if each["spec"].get("nodeName") and "deletionTimestamp" not in each["metadata"]
    )


class TestAGangBelowItsMinimum:
    async def test_a_job_in_backoff_keeps_its_healthy_pod_and_the_room_of_the_other(self, kube, start, hasty):
        await kube.create(node(2))
        await start(*hasty)
        gang = await Followed.submitted(kube, job("j").gang().backoff_limit(6))
        await gang.runs(2)
        await kube.create(PodBuilder("other").requests(cpu=1))
        failing, healthy = (pod["metadata"]["name"] for pod in await gang.pods())
        await kube.finish(failing, "Failed")

        async def replaced():
            return sorted(pod["status"]["phase"] for pod in await gang.pods()) == ["Failed", "Running", "Running"]

        await eventually(replaced)
        assert (healthy in await survivors(kube), (await kube.nodes_of_pods())["other"]) == (True, None)

    async def test_a_widened_job_runs_on_even_after_the_log_is_lost(self, kube, start, hasty, tmp_path):
        await kube.create(node(2))
        process = await start(*hasty)
        gang = await Followed.submitted(kube, job("j").completions(9).gang())
        before = await gang.runs(2)
        await kube.patch(gang.path, {"spec": {"parallelism": 4}})
        await settles(kube)
        await process.kill()
        shutil.rmtree(tmp_path / "data")
        await start(*hasty)
        await settles(kube)
        assert before.keys() <= await uids(gang)

    async def test_spark_ray_and_a_leader_worker_set_run_on(self, kube, start, made, install, hasty):
        ray = ours(RayClusterBuilder("j").workers("g", 1))
        for each in (spark_application(2).build(), ray.build(), leader_workers(1, 2).build()):
            await install(each["apiVersion"], each["kind"])
        spark, lws = {"sparkoperator.k8s.io/app-name": "j"}, "leaderworkerset.sigs.k8s.io/"
        group = [
            labelled(f"lws-{at}", {f"{lws}name": "j", f"{lws}group-index": "0", f"{lws}worker-index": at})
            for at in "01"
        ]
        pods = [
            labelled("driver", spark | {"spark-role": "driver"}),
            *labelled("executor", spark | {"spark-role": "executor"}).replicas(2),
            labelled("head", {"ray.io/cluster": "j", "ray.io/node-type": "head"}),
            labelled("worker", {"ray.io/cluster": "j", "ray.io/group": "g"}),
            *(pod.annotation(f"{lws}size", "2") for pod in group),
        ]
        _, _, cluster, groups = await made(node(7), spark_application(2), ray, leader_workers(1, 2))
        await start(*hasty)
        names = [pod["metadata"]["name"] for pod in await kube.create(pods)]
        await kube.bound(*names)
        await kube.patch("/api/v1/nodes/n/status", {"status": {"allocatable": {"cpu": "6"}}})
        await kube.delete_pod("executor-1")
        await kube.patch(path_of(cluster), {"spec": ray.workers("g", 5).build()["spec"]})
        await kube.patch(path_of(groups), {"spec": {"leaderWorkerTemplate": {"size": 4}}})
        await settles(kube)
        assert await survivors(kube) == sorted(set(names) - {"executor-1"})


async def test_jobs_get_past_their_pods_on_a_dead_node(kube, start, made, with_kueue):
    """One test has both a native gang and Kueue's quota, since each must wait for a minute."""
    queue = kueue.queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"})
    await made(node(2, "dead"), node(1, "alive"), kueue.flavor(), queue, kueue.priorities(9))
    process = await start(*with_kueue)
    low = await Followed.submitted(
        kube, job("low", 1).queue("q").suspend().node_selector("kubernetes.io/hostname", "dead")
    )
    await kube.bound(*await pending(low, 1))
    gang = await Followed.submitted(kube, job("gang").gang())
    await kube.bound(*await pending(gang, 2))
    await kube.patch("/api/v1/nodes/dead", {"spec": {"taints": [UNREACHABLE]}})
    await kube.create(urgent())
    await kube.bound("urgent")
    await kube.create(node(8, "spare"))
    high = await Followed.submitted(kube, job("high", 1).queue("q").suspend().workload_priority_class("p9"))

    server = f"127.0.0.1:{(await process.says('listening'))['port']}"

    async def explained():
        result = await asyncio.to_thread(moorage, "explain", "job/gang", "--server", server, "-o", "json")
        return not result.returncode and "node dead is down" in result.stdout and json.loads(result.stdout)

    told = await eventually(explained, seconds=50)
    assert told["reason"] == "Stopping"
    assert set((await high.runs(1, seconds=120)).values()) == {"spare"}

    async def restarted():
        return [pod["status"]["phase"] for pod in await gang.pods()].count("Running") == 2

    await eventually(restarted)
    assert "may still be running" in await gang.told("StuckTerminating")
    assert list((await kube.nodes_of_pods()).values()).count("dead") == 2
    assert await has_no_failure(gang)
    await process.stop()
    process.replayed()


class TestPodsThatComeLater:
    async def test_a_queued_job_is_admitted_where_its_runtime_class_lets_it_run(self, kube, start, made, with_kueue):
        scheduling = {"tolerations": [{"key": "sandbox", "operator": "Exists"}]}
        runtime = kueue.thing("node.k8s.io/v1", "RuntimeClass", "box", handler="box", scheduling=scheduling)
        await made(node(1).taint("sandbox"), runtime, kueue.flavor(), kueue.queue("q", 1))
        await start(*with_kueue)
        boxed = job("j", 1).queue("q").suspend().template({"spec": {"runtimeClassName": "box"}})
        await (await Followed.submitted(kube, boxed)).runs(1)

    async def test_the_leader_of_an_exclusive_job_starts_where_its_followers_fit(self, kube, start, made, install):
        await install("jobset.x-k8s.io/v1alpha2", "JobSet")
        exclusive = job_set(replicated("w", 1, 3)).annotation("alpha.jobset.sigs.k8s.io/exclusive-topology", "rack")
        await made(node(2, "small").label("rack", "a"), node(3, "large").label("rack", "b"), exclusive)
        await start()
        # The key is the SHA-1 of default/j-w-0.
        key, prefix = "156af813b783a7405395bea352c161cd645249bc", "jobset.sigs.k8s.io/"
        leader = labelled(
            "leader", {f"{prefix}jobset-name": "j", f"{prefix}replicatedjob-name": "w", f"{prefix}job-key": key}
        )
        term = {"labelSelector": {"matchLabels": {f"{prefix}job-key": key}}, "topologyKey": "rack"}
        await kube.create(
            leader.merge(
                {"spec": {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}}
            )
        )
        assert await kube.bound("leader") == ["large"]

    async def test_workers_start_in_a_gang_that_counts_their_late_launcher(self, kube, start, made, install):
        await install("kubeflow.org/v2beta1", "MPIJob")
        mpi = kubeflow(
            "MPIJob", "mpi", "v2beta1", {"launcherCreationPolicy": "WaitForWorkersReady"}, Launcher=1, Worker=2
        )
        keys = {"labels": {"moorage.dev/gang": "g"}, "annotations": {"moorage.dev/gang-size": "3"}}
        specs = {role: {"template": {"metadata": keys}} for role in ("Launcher", "Worker")}
        await made(node(3), mpi.merge({"spec": {"mpiReplicaSpecs": specs}}))
        await start()

        def member(role):
            return labelled(role, {"training.kubeflow.org/job-name": "j", "training.kubeflow.org/job-role": role}).gang(
                "g", 3
            )

        await kube.create(member("worker").replicas(2))
        await kube.bound("worker-0", "worker-1")
        await kube.create(PodBuilder("other").requests(cpu=1))
        await kube.waiting("other")
        await kube.create(member("launcher"))
        await kube.bound("launcher")

    async def test_a_driver_starts_where_a_pool_can_grow_and_its_executors_ask_for_nodes(
        self, kube, start, made, install
    ):
        await install("sparkoperator.k8s.io/v1beta2", "SparkApplication")
        spec = {"nodeLabels": {"pool": "cloud"}, "scaling": {"maximum": {"cpu": "9"}}}
        await made(
            node(1).label("pool", "cloud"),
            kueue.thing("moorage.dev/v1alpha1", "Pool", "cloud", spec=spec),
            spark_application(2),
        )
        await start()
        spark = {"sparkoperator.k8s.io/app-name": "j"}
        await kube.create(labelled("driver", spark | {"spark-role": "driver"}))
        await kube.bound("driver")
        await kube.create(labelled("executor", spark | {"spark-role": "executor"}))
        await kube.waiting("executor", "Unschedulable")
