"""Moorage with Volcano's own controllers and admission: in the place of its scheduler, and delegating to that."""

import asyncio

import pytest

from moorage.adapters.testing import JobBuilder, PodBuilder
from tests.support import dialects as d
from tests.support.actors import acting, kubelets
from tests.support.control_plane import ControlPlane
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually, pod_path
from tests.support.kueue import thing
from tests.support.programs import find_programs
from tests.support.real_volcano import (
    QUEUES,
    admission_running,
    controllers_running,
    install_volcano,
    needs_volcano,
    volcano_running,
)
from tests.support.webhook import attempt, webhook_called

pytestmark = needs_volcano

BATCH = "batch.volcano.sh/v1alpha1"
JOBS, GROUPS = collection(BATCH, "Job", "default"), collection(d.VOLCANO, "PodGroup", "default")
PATIENCE = 120
PREEMPTING = d.volcano_conf(
    "enqueue, allocate, preempt, backfill",
    ["priority", {"name": "gang", "enablePreemptable": False}, "conformance"],
    ["overcommit", {"name": "drf", "enablePreemptable": False}, "predicates", "proportion", "nodeorder"],
)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """One of its own, since the other tests have other CRDs of the same names."""

    async def install(plane):
        async with administering(plane) as kube:
            await kube.create(thing("v1", "Namespace", name) for name in ("moorage-system", "volcano-system"))
            await kube.create(documents(widest_rbac()), PREEMPTING, d.priority_class("high", 9))
            await install_volcano(kube)

    with ControlPlane(find_programs(), tmp_path_factory.mktemp("plane")) as plane:
        asyncio.run(install(plane))
        with controllers_running(plane), plane.controller_manager("job-controller"):
            yield plane


@pytest.fixture(autouse=True)
async def _cluster(plane, kube):
    async with admission_running(plane, kube), acting(kube, kubelets):
        yield
    for path in (JOBS, collection("batch/v1", "Job", "default"), GROUPS):
        await kube.request("DELETE", path, propagationPolicy="Background")
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


def volcano_job(name, queue, replicas, task=None, **spec):
    pod = PodBuilder(name).requests(cpu=1).build()["spec"]
    template = {"spec": {"containers": pod["containers"], "restartPolicy": "Never"}}
    tasks = [{"name": "w", "replicas": replicas, "template": template, **(task or {})}]
    return thing(BATCH, "Job", name, "default", spec={"queue": queue, "tasks": tasks, **spec})


async def until(kube, path, *keys, value):
    async def reached():
        found = await attempt(kube.request("GET", path)) or {}
        for key in keys:
            found = found.get(key, {})
        return found == value

    await eventually(reached, PATIENCE, 0.2)


async def in_phase(kube, job, phase):
    await until(kube, f"{JOBS}/{job}", "status", "state", "phase", value=phase)


async def open_queue(kube, name, **spec):
    """Create it, and wait until Volcano's admission takes jobs for it."""
    await kube.create(d.volcano_queue(name, **spec))
    probe = volcano_job("probe", name, 1).build()
    await eventually(lambda: attempt(kube.request("POST", JOBS, probe, dryRun="All")), PATIENCE, 0.2)


async def placed(kube, job, count):
    """Wait until just so many of the job's pods run, and return their nodes by name."""

    async def found():
        pods = [pod for pod in await kube.items("Pod") if pod["metadata"]["name"].startswith(f"{job}-")]
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        return len(running) == count and [{pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in running}]

    return (await eventually(found, PATIENCE, 0.2))[0]


async def test_a_volcano_job_is_preempted_in_a_full_queue_and_still_completes(kube, start):
    process = await start("--serve", "volcano")
    await kube.create(d.node(cpu=8))
    await open_queue(kube, "full", capability={"cpu": "2"})
    await kube.create(volcano_job("low", "full", 2))
    await in_phase(kube, "low", "Running")

    await kube.create(volcano_job("high", "full", 2, priorityClassName="high"))
    await in_phase(kube, "high", "Running")
    await in_phase(kube, "low", "Pending")
    await until(kube, f"{QUEUES}/full", "status", "allocated", "cpu", value="2")
    for job in ("high", "low"):
        for pod in await placed(kube, job, 2):
            await kube.finish(pod)
        await in_phase(kube, job, "Completed")
    await until(kube, f"{QUEUES}/full", "status", "allocated", "cpu", value={})
    assert not [line for line in process.lines if '"level":"error"' in line.replace(" ", "")]
    await process.stop()
    process.replayed()


async def test_a_job_beyond_its_queue_gets_no_pods_until_an_aborted_one_has_gone(kube, start):
    await start("--serve", "volcano")
    await kube.create(d.node(cpu=8))
    await open_queue(kube, "small", capability={"cpu": "3"})
    (first,) = await kube.create(volcano_job("first", "small", 2))
    await in_phase(kube, "first", "Running")
    (second,) = await kube.create(volcano_job("second", "small", 2))
    await until(kube, f"{GROUPS}/second-{second['metadata']['uid']}", "status", "phase", value="Pending")
    assert sorted(await kube.nodes_of_pods()) == ["first-w-0", "first-w-1"]

    target = {"apiVersion": BATCH, "kind": "Job", "name": "first", "uid": first["metadata"]["uid"]}
    await kube.create(thing("bus.volcano.sh/v1alpha1", "Command", "abort", "default", action="AbortJob", target=target))
    await in_phase(kube, "first", "Aborted")
    await in_phase(kube, "second", "Running")


async def test_each_partition_starts_whole_in_a_hyper_node(kube, start):
    def leaf(name):
        members = [{"type": "Node", "selector": {"regexMatch": {"pattern": f"^{name}"}}}]
        return thing("topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": 1, "members": members})

    await start("--serve", "volcano")
    await kube.create([d.node(f"{name}{at}", cpu=1) for name in "xy" for at in range(3)], map(leaf, "xy"))
    await open_queue(kube, "parts")
    close = {"mode": "hard", "highestTierAllowed": 1}
    policy = {"totalPartitions": 3, "partitionSize": 2, "minPartitions": 1, "networkTopology": close}
    await kube.create(volcano_job("parts", "parts", 6, {"partitionPolicy": policy}))
    await placed(kube, "parts", 4)
    await kube.create(d.node("x3", cpu=1))
    leaves = [node[0] for _, node in sorted((await placed(kube, "parts", 6)).items())]
    assert leaves[::2] == leaves[1::2]


async def test_the_group_that_the_controller_makes_for_bare_pods_is_a_gang(kube, start):
    await start("--serve", "volcano")
    job = JobBuilder("bare").parallelism(3).requests(cpu=1).scheduler("volcano").suspend(False)
    _, made = await kube.create(d.node("a", cpu=2), job.annotation("scheduling.volcano.sh/group-min-member", "3"))
    group = f"{GROUPS}/podgroup-{made['metadata']['uid']}"
    await until(kube, group, "status", "phase", value="Pending")
    assert not any((await kube.nodes_of_pods()).values())
    await kube.create(d.node("b", cpu=1))
    await placed(kube, "bare", 3)
    await until(kube, group, "status", "phase", value="Running")


async def test_the_controller_closes_and_opens_a_queue(kube, start):
    await start("--serve", "volcano")
    await kube.create(d.node(cpu=8))
    await open_queue(kube, "door")
    uid = (await kube.request("GET", f"{QUEUES}/door"))["metadata"]["uid"]
    target = {"apiVersion": d.VOLCANO, "kind": "Queue", "name": "door", "uid": uid}

    async def command(action, state):
        await kube.create(
            thing("bus.volcano.sh/v1alpha1", "Command", action.lower(), "default", action=action, target=target)
        )
        await until(kube, f"{QUEUES}/door", "status", "state", value=state)

    await command("CloseQueue", "Closed")
    await kube.create(d.volcano_pod("p", queue="door"))
    await kube.waiting("p", "QueueClosed")
    await command("OpenQueue", "Open")
    await kube.bound("p")


async def test_the_real_scheduler_runs_a_delegated_job_as_a_gang_in_its_queue(plane, kube, start):
    def gang(name):
        job = JobBuilder(name).parallelism(3).completions(3).requests(cpu=1).gang().suspend(False)
        return job.label("volcano.sh/queue-name", "team")

    await open_queue(kube, "team", capability={"cpu": "4"})
    async with (
        volcano_running(plane, period="100ms", install=False) as volcano,
        webhook_called(kube, start, "--delegate", "volcano"),
    ):
        # Together they have room for its minResources, but only for two of its pods.
        await kube.create(d.node("a", cpu="1500m"), d.node("b", cpu="1500m"), gang("one"))
        await until(kube, f"{GROUPS}/job-one-pg", "status", "phase", value="Inqueue")
        await until(kube, f"{collection('batch/v1', 'Job', 'default')}/one", "status", "active", value=3)
        await volcano.cycle()
        assert not any((await kube.nodes_of_pods()).values())
        await kube.create(d.node("c", cpu=8))
        await placed(kube, "one", 3)

        await kube.create(gang("two"))
        await until(kube, f"{GROUPS}/job-two-pg", "status", "phase", value="Pending")
        await kube.patch(f"{collection('batch/v1', 'Job', 'default')}/one", {"spec": {"suspend": True}})
        for pod in await placed(kube, "two", 3):
            await kube.finish(pod)
        await kube.patch(f"{collection('batch/v1', 'Job', 'default')}/one", {"spec": {"suspend": False}})
        await placed(kube, "one", 3)
        groups = (await kube.request("GET", GROUPS))["items"]
        assert sorted(each["metadata"]["name"] for each in groups) == ["job-one-pg", "job-two-pg"]
