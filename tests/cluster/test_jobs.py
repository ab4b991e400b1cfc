"""Jobs on a real API server, with the real Job controller and kube-scheduler."""

import asyncio
import json
import shutil

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, TFJobBuilder
from moorage.integrations.kjob.pods import condition
from moorage.integrations.slurm.cancelling import cancellation
from tests.support.actors import TF_JOBS, acting, kubelets, loose_crd, tf_operator
from tests.support.followed import JOBS, WORKLOADS, Followed
from tests.support.kube import collection, eventually, pod_path
from tests.support.kueue import VERSION, K, flavor, group, priorities, queue, thing
from tests.support.process import moorage
from tests.support.proxy import refusal
from tests.support.webhook import attempt, install_kueue_crds, put, webhook_called

SERVE = ("--serve", "kueue")
TOLERATION = {"key": "batch", "operator": "Exists"}


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    with plane.controller_manager("job-controller"), plane.kube_scheduler("default-scheduler"):
        yield


@pytest.fixture(autouse=True)
async def _cluster(kube):
    await install_kueue_crds(kube)
    await put(kube, loose_crd("kubeflow.org/v1", "TFJob"))
    await eventually(lambda: attempt(kube.request("GET", TF_JOBS)))
    async with acting(kube, kubelets, tf_operator):
        yield
    everything = [JOBS, TF_JOBS, WORKLOADS, collection(VERSION, "LocalQueue", "default")]
    for path in everything + [
        collection(VERSION, kind) for kind in ("ClusterQueue", "ResourceFlavor", "WorkloadPriorityClass", "Topology")
    ]:
        await kube.request("DELETE", path, propagationPolicy="Background")
    await attempt(kube.request("DELETE", collection("scheduling.k8s.io/v1", "PriorityClass") + "/urgent"))
    for pod in await kube.items("Pod"):
        await attempt(
            kube.patch(f"/api/v1/namespaces/default/pods/{pod['metadata']['name']}", {"metadata": {"finalizers": None}})
        )


def batch(name):
    return JobBuilder(name).parallelism(2).completions(2).backoff_limit(0).requests(cpu=1).suspend(False)


def training(name):
    return TFJobBuilder(name).replicas("Chief", 1).replicas("Worker", 1).requests(cpu=1).suspend(False)


def suspended(job):
    return job["spec"].get("runPolicy", job["spec"])["suspend"]


def pod_specs(job):
    templates = job["spec"].get("tfReplicaSpecs", {"main": job["spec"]})
    return [each["template"]["spec"] for each in templates.values()]


async def with_queue(kube, cpu=2):
    nodes = [
        NodeBuilder("other").allocatable(cpu=64),
        NodeBuilder("ours").allocatable(cpu=8).label("for", "batch").taint("batch"),
    ]
    kinds = flavor("batch", nodeLabels={"for": "batch"}, tolerations=[TOLERATION])
    await kube.create(
        nodes,
        kinds,
        priorities(9),
        queue("q", groups=[group(batch=cpu)], preemption={"withinClusterQueue": "LowerPriority"}),
    )


@pytest.mark.parametrize("queued", [False, True])
async def test_a_job_waits_for_another_and_that_stays_met_without_the_other_or_the_log(kube, start, tmp_path, queued):
    await with_queue(kube, cpu=8)
    async with webhook_called(kube, start, *SERVE) as webhook:
        first, second = [await Followed.submitted(kube, batch(name).scheduler()) for name in ("first", "second")]
        made = batch("last").annotation("moorage.dev/after", "first,second")
        last = await Followed.submitted(kube, made.queue("q") if queued else made.scheduler())
        await first.runs(2)
        await second.runs(2)
        await first.succeed()

        async def noted():
            return (await last.read())["metadata"]["annotations"].get("moorage.dev/after-met", "").endswith(" first")

        await eventually(noted)
        await webhook.process.kill()
        await kube.request("DELETE", first.path, propagationPolicy="Background")
        shutil.rmtree(tmp_path / "data")
        await webhook.restart()
        witness = await Followed.submitted(kube, batch("witness").scheduler())
        await witness.runs(2)
        assert not any(pod["spec"].get("nodeName") for pod in await last.pods())
        await second.succeed()
        await last.runs(2)


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("per_index", [False, True])
async def test_a_job_that_is_not_to_be_requeued_never_runs_a_pod_twice(kube, start, queued, per_index):
    await with_queue(kube)
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    await kube.create(urgent)
    await kube.patch("/api/v1/nodes/other", {"spec": {"unschedulable": True}})
    low = batch("low").indexed().completions(3).merge({"spec": {"podReplacementPolicy": "Failed"}})
    if per_index:
        low = low.merge({"spec": {"backoffLimit": 99, "backoffLimitPerIndex": 0}})
    low, high = low.annotation("moorage.dev/requeue", "false"), batch("high")
    if queued:
        low, high = low.queue("q"), high.queue("q").workload_priority_class("p9")
    else:
        on_ours = {"spec": {"template": {"spec": {"tolerations": [TOLERATION]}}}}
        low = low.scheduler().merge(on_ours)
        high = high.scheduler().merge(on_ours).requests(cpu=4).priority_class("urgent")
    async with webhook_called(kube, start, *SERVE):
        low = await Followed.submitted(kube, low)
        await low.runs(2)
        high = await Followed.submitted(kube, high)
        await high.runs(2)
        await high.succeed()
        if per_index:
            await low.runs(1)
            assert [pod["metadata"]["name"][:5] for pod in await low.pods()] == ["low-2"]
            await low.succeed()

        async def failed():
            status = (await low.read())["status"]
            return any(each["type"] == "Failed" for each in status.get("conditions", ())) and status

        status = await eventually(failed)
        assert (status["failed"], status.get("completedIndexes", "")) == (2, "2" if per_index else "")


async def table(kube, path):
    accept = {"Accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}
    async with kube.session.get(path, headers=accept) as response:
        reply = await response.json()
    return [
        dict(zip((column["name"] for column in reply["columnDefinitions"]), row["cells"], strict=True))
        for row in reply["rows"]
    ]


async def shows(kube, path, cells):
    async def shown():
        return any(row.items() >= cells.items() for row in await table(kube, path))

    await eventually(shown)


@pytest.mark.parametrize("scheduler", ["default-scheduler", "moorage"])
@pytest.mark.parametrize("kind", [batch, training])
async def test_a_job_is_admitted_preempted_requeued_and_finished_across_restarts(
    kube, start, tmp_path, kind, scheduler
):
    await with_queue(kube)
    async with webhook_called(kube, start, *SERVE) as webhook:
        low = await Followed.submitted(
            kube, kind("low").scheduler(scheduler).queue("q").label("argocd.argoproj.io/instance", "a")
        )
        assert suspended(low.created)
        first = await low.runs(2)
        assert set(first.values()) == {"ours"}
        assert all(TOLERATION in spec["tolerations"] for spec in pod_specs(await low.read()))
        workload = await low.workload(Admitted=True, PodsReady=True)
        assert list(workload["metadata"]["labels"]) == [f"{K}job-uid"]
        await shows(kube, WORKLOADS, {"Queue": "q", "Reserved in": "q", "Admitted": "True"})

        await webhook.process.kill()
        shutil.rmtree(tmp_path / "data")
        await webhook.restart()
        late = await Followed.submitted(kube, kind("late").queue("q"))
        assert "has 0 left of its 2" in (await late.workload(QuotaReserved=False))["status"]["conditions"][0]["message"]
        await shows(kube, collection(VERSION, "ClusterQueue"), {"Pending Workloads": 1, "Admitted Workloads": 1})
        assert await low.runs(2) == first

        high = await Followed.submitted(
            kube, kind("high").scheduler(scheduler).queue("q").workload_priority_class("p9")
        )
        await high.runs(2)
        assert await low.pods() == []
        await low.workload(Evicted="Preempted", Preempted="InClusterQueue", QuotaReserved=False, Requeued=True)
        assert pod_specs(await low.read()) == pod_specs(low.created)

        await webhook.restart()
        await high.succeed()
        await high.workload(Finished="Succeeded")
        assert (await low.runs(2)).keys().isdisjoint(first)
        await low.succeed()
        await low.workload(Finished="Succeeded")
        assert not (await low.read())["status"].get("failed")
        await late.runs(2)
        await shows(
            kube, collection(VERSION, "LocalQueue", "default"), {"Pending Workloads": 0, "Admitted Workloads": 1}
        )
        await webhook.process.stop()
        assert not webhook.process.logged("cannot update a job")
        webhook.process.replayed()


async def test_without_the_webhook_a_job_that_runs_unadmitted_is_suspended(kube, start):
    await with_queue(kube, cpu=1)
    job = await Followed.submitted(kube, batch("j").queue("q"))
    await job.runs(2)
    await start(*SERVE)
    await job.runs(0)
    assert "not admitted" in await job.told("Stopped")
    await kube.patch(f"{collection(VERSION, 'ClusterQueue')}/q", {"spec": {"resourceGroups": [group(batch=2)]}})
    assert set((await job.runs(2)).values()) == {"ours"}


async def test_a_partly_admitted_job_shrinks_and_is_restored_when_its_workload_is_deactivated(kube, start):
    await with_queue(kube)
    await start(*SERVE)
    wide = batch("j").parallelism(5).completions(5).annotation(f"{K}job-min-parallelism", "1")
    job = await Followed.submitted(kube, wide.queue("q").suspend())
    await job.runs(2)
    path = f"{WORKLOADS}/{(await job.workload(Admitted=True))['metadata']['name']}"
    await kube.patch(path, {"spec": {"active": False}})
    await job.workload(Evicted="Deactivated", QuotaReserved=False)
    assert (await job.read())["spec"]["parallelism"] == 5
    await kube.patch(path, {"spec": {"active": True}})
    await job.runs(2)


async def test_a_job_that_has_used_its_execution_time_stays_ended_after_a_restart(kube, start, tmp_path):
    await with_queue(kube)
    process = await start(*SERVE)
    job = await Followed.submitted(kube, batch("j").queue("q").suspend().label(f"{K}max-exec-time-seconds", "1"))
    workload = await job.workload(Evicted="DeactivatedDueToMaximumExecutionTimeExceeded", QuotaReserved=False)
    assert workload["spec"]["active"] is False
    await process.kill()
    shutil.rmtree(tmp_path / "data")
    await start(*SERVE)
    await (await Followed.submitted(kube, batch("next").queue("q").suspend())).runs(2)
    assert suspended(await job.read())


async def test_kube_scheduler_binds_ranks_to_their_slices_also_after_a_restart_and_a_failed_node(kube, start, tmp_path):
    hostname, names = "kubernetes.io/hostname", ("a0", "a1", "b0", "b1", "b2")
    nodes = [NodeBuilder(name).allocatable(cpu=1).label("rack", name[0]).label(hostname, name) for name in names]
    topology = thing(VERSION, "Topology", "t", spec={"levels": [{"nodeLabel": "rack"}, {"nodeLabel": hostname}]})
    racked = flavor(topologyName="t", nodeLabels={"for": "batch"})
    await kube.create([node.label("for", "batch") for node in nodes], topology, racked, queue("q", 4))
    made = JobBuilder("j").parallelism(4).completions(4).requests(cpu=1).scheduler("default-scheduler").queue("q")
    made = made.pod_annotation(f"{K}podset-slice-required-topology", "rack").pod_annotation(
        f"{K}podset-slice-size", "2"
    )

    async def by_rank(expected):
        async def placed():
            nodes = await kube.nodes_of_pods()
            return [node for _, node in sorted(nodes.items())] == expected

        await eventually(placed)

    process = await start(*SERVE)
    job = await Followed.submitted(kube, made.merge({"spec": {"completionMode": "Indexed"}}))
    await by_rank(["a0", "a1", "b0", "b1"])
    admission = (await job.workload(Admitted=True))["status"]["admission"]
    (only,) = admission["podSetAssignments"][0]["topologyAssignment"]["slices"]
    assert only["valuesPerLevel"] == [{"individual": {"roots": ["a0", "a1", "b0", "b1"]}}]

    await process.kill()
    shutil.rmtree(tmp_path / "data")
    await kube.patch("/api/v1/nodes/b0", {"spec": {"unschedulable": True}})
    await kube.create(NodeBuilder("a2").allocatable(cpu=64).label("rack", "a").label("for", "batch"))
    await start(*SERVE)
    # Without its finalizer the pod counts as no failure, and is replaced at once.
    (lost,) = (name for name, node in (await kube.nodes_of_pods()).items() if node == "b0")
    await kube.patch(pod_path(lost), {"metadata": {"finalizers": None}})
    await kube.delete_pod(lost)
    await by_rank(["a0", "a1", "b2", "b1"])
    admission = (await job.workload(Admitted=True))["status"]["admission"]
    (only,) = admission["podSetAssignments"][0]["topologyAssignment"]["slices"]
    assert only["valuesPerLevel"] == [{"individual": {"roots": ["a0", "a1", "b2", "b1"]}}]


async def test_a_pod_that_was_sent_to_a_node_that_then_fails_waits_for_a_replacement_and_fails_no_job(kube, start):
    def node(name):
        return NodeBuilder(name).allocatable(cpu=1).label("kubernetes.io/hostname", name)

    async def sent_to(name):
        pods = await eventually(job.pods)
        return [pod["spec"].get("nodeSelector") for pod in pods] == [{"for": "batch", "kubernetes.io/hostname": name}]

    topology = thing(VERSION, "Topology", "t", spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})
    racked = flavor(topologyName="t", nodeLabels={"for": "batch"})
    await kube.create(node("first").label("for", "batch"), topology, racked, queue("q", 4))
    process = await start(*SERVE)
    # No such scheduler runs, so the pod stays unbound.
    made = JobBuilder("j").backoff_limit(0).requests(cpu=1).scheduler("absent").queue("q").suspend()
    job = await Followed.submitted(kube, made)
    await eventually(lambda: sent_to("first"))
    await kube.request("DELETE", "/api/v1/nodes/first")
    assert (await job.workload(WaitingForNodes="NodeFailures"))["status"]["unhealthyNodes"] == [{"name": "first"}]
    await kube.create(node("second").label("for", "batch"))
    await eventually(lambda: sent_to("second"))
    assert "unhealthyNodes" not in (await job.workload(Admitted=True))["status"]
    assert "failed before it was bound" in await job.told("NodeFailures")
    assert not (await job.read())["status"].get("failed")
    await process.stop()
    process.replayed()


async def test_a_pod_group_is_gated_until_it_is_admitted_whole(kube, start):
    await with_queue(kube)
    pod = PodBuilder("p").scheduler("default-scheduler").requests(cpu=1).label(f"{K}queue-name", "q")
    first, second = pod.label(f"{K}pod-group-name", "g").annotation(f"{K}pod-group-total-count", "2").replicas(2)
    async with webhook_called(kube, start, *SERVE):
        await kube.create(first)
        await shows(kube, WORKLOADS, {"Name": "g"})
        assert (await kube.pod("p-0"))["spec"]["schedulingGates"] == [{"name": f"{K}admission"}]
        await kube.create(second)
        assert await kube.bound("p-0", "p-1") == ["ours", "ours"]
        await kube.create(batch("high").queue("q").workload_priority_class("p9"))

        async def replaced():
            return {name.partition("-")[0] for name in await kube.nodes_of_pods()} == {"high"}

        await eventually(replaced)


async def test_a_job_whose_workload_is_refused_gives_its_quota_to_the_next(kube, start, proxy):
    async def refuse_the_first(call, forward):
        return await (refusal(422)(call, forward) if b"job-first" in call.body else forward())

    await with_queue(kube)
    proxy.inject("POST workloads", refuse_the_first, times=100)
    first = await Followed.submitted(kube, batch("first").queue("q").suspend().workload_priority_class("p9"))
    second = await Followed.submitted(kube, batch("second").queue("q").suspend())
    process = await start(*SERVE, via=proxy)
    await second.runs(2)
    assert "cannot write Workload" in await first.told("WriteFailed")
    assert suspended(await first.read())
    await process.stop()
    process.replayed()


async def test_a_change_that_the_watch_has_not_shown_survives_the_admission(kube, start, proxy):
    await with_queue(kube, cpu=1)
    job = await Followed.submitted(kube, batch("j").queue("q").suspend())
    await start(*SERVE, via=proxy)
    await job.workload(QuotaReserved=False)
    await proxy.cut_watch("watch jobs", refusal(503), times=100)
    await kube.patch(job.path, {"metadata": {"annotations": {"note": "mine"}}})
    await kube.patch(f"{collection(VERSION, 'ClusterQueue')}/q", {"spec": {"resourceGroups": [group(batch=2)]}})
    await job.runs(2)
    assert (await job.read())["metadata"]["annotations"]["note"] == "mine"
    assert [call.verb for call in proxy.calls if call.path == job.path][:3] == ["PUT j", "GET j", "PUT j"]


async def test_an_admitted_job_does_not_wait_while_a_backlog_is_mirrored(kube, start, proxy):
    admitted = asyncio.Event()

    async def slowly(call, forward):
        await admitted.wait()
        await asyncio.sleep(0.5)
        return await forward()

    await with_queue(kube)
    await kube.create((batch(f"big-{index}").requests(cpu=9).queue("q").suspend() for index in range(320)), at_once=16)
    proxy.inject("POST workloads", slowly, times=320)
    scheduler = await start(*SERVE, via=proxy)
    job = await Followed.submitted(kube, batch("j").queue("q").suspend())
    await scheduler.says("admitted")
    admitted.set()
    await job.runs(2)
    verbs = [call.verb for call in proxy.writes()]
    assert verbs[: verbs.index("PUT j")].count("POST workloads") < 320


async def test_a_writer_that_keeps_reverting_us_is_reported_and_not_fought(kube, start):
    async def argo(kube):
        if not suspended(await job.read()):
            reverts.append(
                await kube.request(
                    "PATCH",
                    job.path,
                    {"spec": {"suspend": True}},
                    "application/merge-patch+json",
                    fieldManager="argocd",
                )
            )

    await with_queue(kube)
    await start(*SERVE)
    job, reverts = await Followed.submitted(kube, batch("j").queue("q").suspend()), []
    async with acting(kube, argo):
        assert "argocd keeps undoing" in await job.told("Reverted")
        await (await Followed.submitted(kube, JobBuilder("other").queue("q"))).runs(1)
    assert len(reverts) == 3


@pytest.mark.parametrize("kind", [batch, training])
async def test_a_preempted_gang_is_suspended_and_comes_back_with_its_retries_unspent(kube, start, kind):
    await kube.create(
        NodeBuilder("n").allocatable(cpu=2), thing("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=9)
    )
    await start()
    job = await Followed.submitted(kube, kind("j").scheduler().label("moorage.dev/gang", "true"))
    first = await job.runs(2)
    await kube.create(PodBuilder("urgent").requests(cpu=1).priority_class("urgent"))
    await kube.bound("urgent")
    await job.told("Requeued")
    await kube.delete_pod("urgent")
    assert (await job.runs(2)).keys().isdisjoint(first)
    assert not (await job.read())["status"].get("failed")


async def test_a_time_limit_fails_a_job_for_good(kube, start):
    await kube.create(NodeBuilder("n").allocatable(cpu=2))
    await start()
    job = await Followed.submitted(kube, batch("j").scheduler().backoff_limit(6).time_limit(1))

    async def failed():
        return [each for each in (await job.read())["status"].get("conditions", ()) if each["type"] == "Failed"]

    assert (await eventually(failed))[0]["reason"] == "DeadlineExceeded"
    assert "time limit of 1s" in (await job.read())["metadata"]["annotations"]["moorage.dev/ended"]


async def test_pods_outlive_their_time_limit_however_slow_one_is_and_through_a_restart(kube, start):
    await with_queue(kube)
    process = await start(*SERVE)
    free = await Followed.submitted(kube, batch("free").scheduler())
    queued = await Followed.submitted(kube, batch("queued").scheduler().queue("q").suspend())
    await kube.create(PodBuilder("alone").requests(cpu=1))
    await asyncio.gather(free.runs(2), queued.runs(2), kube.bound("alone"))
    names = sorted(await kube.nodes_of_pods())

    async def report(names, **status):
        for name in names:
            await kube.patch(f"{pod_path(name)}/status", {"status": status})

    async def have_deadlines():
        return [pod["spec"].get("activeDeadlineSeconds") for pod in await kube.items("Pod")] == [1] * 5

    async def are_replaced():
        return len(await kube.items("Pod")) == 7

    async def failures():
        found = [condition(await job.read(), "Failed").get("reason") for job in (free, queued)]
        return all(found) and found

    await report(names, phase="Running", startTime="2026-01-01T00:00:00Z")
    for path in (free.path, queued.path, pod_path("alone")):
        await kube.patch(path, {"metadata": {"annotations": {"moorage.dev/time-limit": "1"}}})
    await eventually(have_deadlines)
    await report(names[::2], phase="Failed", reason="DeadlineExceeded")
    await eventually(are_replaced)
    await process.kill()
    await report(names[1::2], phase="Failed", reason="DeadlineExceeded")
    await start(*SERVE)

    assert await eventually(failures) == ["DeadlineExceeded"] * 2
    placed = [pod["metadata"] for pod in await kube.items("Pod") if pod["spec"].get("nodeName")]
    assert [(pod["name"], "deletionTimestamp" in pod) for pod in placed] == [(name, False) for name in names]


async def test_a_waiting_job_has_the_short_answer_as_one_event(kube, start):
    await with_queue(kube)
    process = await start(*SERVE)
    server = f"127.0.0.1:{(await process.says('listening'))['port']}"
    separate, queued = batch("separate").requests(cpu=99).scheduler(), batch("queued").requests(cpu=2).queue("q")
    for builder, reason in ((separate, "Unschedulable"), (queued.suspend(), "OverLimit")):
        job = await Followed.submitted(kube, builder)
        message = await job.told(reason)
        result = await asyncio.to_thread(moorage, "explain", f"job/{job.name}", "--server", server, "-o", "json")
        told = json.loads(result.stdout)
        assert (told["reason"], told["message"]) == (reason, message)
        assert [each for each in await kube.events(job.name) if each[1] == reason] == [("Warning", reason, message)]


async def test_an_elastic_job_grows_and_shrinks_under_quota_across_a_restart_and_keeps_its_pods(kube, start, tmp_path):
    async def scale(pods):
        await kube.patch(job.path, {"spec": {"parallelism": pods}})

    async def on_nodes(count):
        async def found():
            bound = {pod["metadata"]["uid"] for pod in await job.pods() if pod["spec"].get("nodeName")}
            return len(bound) == count and bound

        return await eventually(found)

    await with_queue(kube, cpu=4)
    elastic = batch("j").completions(100).queue("q").annotation(f"{K}elastic-job", "true").suspend()
    process, job = await start(*SERVE), await Followed.submitted(kube, elastic)
    first = await on_nodes(2)
    other = await Followed.submitted(kube, batch("other").queue("q").suspend())
    await other.runs(2)
    await scale(4)
    await job.workload(Admitted=True, ScaleUpPending="OverLimit")
    server = f"127.0.0.1:{(await process.says('listening'))['port']}"
    answer = await asyncio.to_thread(moorage, "explain", "job/j", "--server", server)
    assert "2 more of its pods wait for admission" in " ".join(answer.stdout.split())

    await process.kill()
    shutil.rmtree(tmp_path / "data")
    process = await start(*SERVE)
    assert await on_nodes(2) == first
    await other.succeed()
    assert first < (await job.runs(4)).keys()
    await scale(1)
    last = await Followed.submitted(kube, batch("last").parallelism(3).completions(3).queue("q").suspend())
    await last.runs(3)
    workload = await job.workload(Admitted=True)
    sets = (workload["spec"]["podSets"], workload["status"]["admission"]["podSetAssignments"])
    assert [each[0]["count"] for each in sets] == [1, 1]
    assert "failed" not in (await job.read())["status"]
    await process.stop()
    assert not process.logged("cannot update a job")
    process.replayed()


async def test_a_cancelled_job_leaves_its_queue_whether_it_ran_or_waited(kube, start):
    await with_queue(kube)
    await start(*SERVE)
    running = await Followed.submitted(kube, batch("running").queue("q").suspend())
    await running.runs(2)
    await Followed.submitted(kube, batch("waiting").queue("q").suspend())
    last = await Followed.submitted(kube, batch("last").queue("q").suspend())
    await last.workload(QuotaReserved=False)
    for name in ("waiting", "running"):
        job = await kube.request("GET", f"{JOBS}/{name}")
        await kube.patch(
            f"{JOBS}/{name}/status", cancellation(job, {}, "cancelled", job["metadata"]["creationTimestamp"])
        )
    await last.runs(2)
    assert {pod["metadata"]["name"][:4] for pod in await kube.items("Pod")} == {"last"}
