"""What only one kind's operator does."""

import pytest

from tests.operators.bed import PATIENCE
from tests.operators.containers import labels
from tests.operators.kinds import KINDS, of
from tests.operators.operators import MPI_WITH_VOLCANO
from tests.support.kube import collection, eventually

both_queues = pytest.mark.parametrize("queues", ["native", "kueue"])


def launcher_last(job):
    job["spec"]["launcherCreationPolicy"] = "WaitForWorkersReady"


async def take_turns(bed, change):
    """Of two such jobs that do not fit together, one runs whole, and the other once it has finished."""
    first = await bed.submit("first", change=change)
    pods = await first.runs()
    second = await bed.submit("second", change=change)
    await second.waits()
    assert first.ever_bound() == pods
    await first.finish()
    await second.runs()


@both_queues
@of("JobSet", pods=4)
async def test_each_job_of_a_job_set_with_exclusive_topology_gets_a_rack(bed):
    def exclusive(job):
        job["metadata"]["annotations"]["alpha.jobset.sigs.k8s.io/exclusive-topology"] = "rack"
        job["spec"]["replicatedJobs"] = [job["spec"]["replicatedJobs"][1] | {"replicas": 2}]

    await bed.open(8, racks=2)
    job = await bed.submit("job", change=exclusive)
    await job.runs()
    places = {(labels(pod)["jobset.sigs.k8s.io/job-index"], pod["spec"]["nodeName"]) for pod in job.pods()}
    assert len(places) == len({node for _, node in places}) == 2
    await job.finish()


@both_queues
@of("JobSet")
async def test_room_is_held_for_the_later_jobs_of_a_job_set(bed):
    def in_order(job):
        job["spec"]["replicatedJobs"][1]["dependsOn"] = [{"name": "leader", "status": "Ready"}]

    await bed.open(5)
    await take_turns(bed, in_order)


@both_queues
@of("MPIJob.v2beta1")
async def test_room_is_held_for_a_launcher_that_waits_for_its_workers(bed):
    await bed.open(5)
    await take_turns(bed, launcher_last)


@both_queues
@of("PyTorchJob")
async def test_a_job_that_its_operator_fails_for_a_lost_worker_leaves_its_room(bed):
    await bed.open(3)
    job = await bed.submit("job")
    await job.runs()
    await bed.nodes.exit(job.pods("worker")[0], 1)
    await job.ends("Failed")
    await (await bed.submit("next")).runs()
    assert len(job.ever_bound()) == 3


@pytest.mark.parametrize("queues", ["volcano"])
@of("MPIJob.v2beta1", operators=(MPI_WITH_VOLCANO,))
async def test_a_launcher_that_waits_for_its_workers_starts_in_the_operators_pod_group(bed):
    await bed.open(3)
    job = await bed.submit("job", change=launcher_last)
    await job.runs()
    groups = collection("scheduling.volcano.sh/v1beta1", "PodGroup", "default")
    assert (await bed.kube.request("GET", f"{groups}/{job.name}"))["spec"]["minMember"] == 3
    await job.finish()


@both_queues
@of("LeaderWorkerSet", pods=6)
async def test_each_group_of_a_leader_worker_set_with_exclusive_topology_gets_a_rack(bed):
    def exclusive(job):
        job["metadata"]["annotations"]["leaderworkerset.sigs.k8s.io/exclusive-topology"] = "rack"
        job["spec"]["replicas"] = 2

    await bed.open(12, racks=2)
    job = await bed.submit("job", change=exclusive)
    await job.runs()
    places = {(labels(pod)["leaderworkerset.sigs.k8s.io/group-index"], pod["spec"]["nodeName"]) for pod in job.pods()}
    assert len(places) == len({node for _, node in places}) == 2


@both_queues
@of("LeaderWorkerSet", pods=6)
async def test_a_rolling_update_replaces_one_group_at_a_time(bed):
    await bed.open(6, release_after=3)
    job = await bed.submit("job", workers=1, change=lambda job: job["spec"].update(replicas=3))
    before = await job.runs()
    await job.edit("/spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/resources/requests/memory", "1Gi")

    async def replaced():
        running = [pod for pod in job.pods() if pod["status"]["phase"] == "Running"]
        assert len(running) >= 4
        return len(running) == 6 and not job.uids() & before

    await eventually(replaced, PATIENCE)
    assert len(job.ever_bound()) == 12
    assert "Reverted" not in {each["reason"] for each in await bed.kube.items("Event")}


@pytest.mark.parametrize("queues", ["native"])
@of("RayCluster")
async def test_a_ray_cluster_that_is_scaled_beyond_the_room_keeps_running(bed):
    await bed.open(3, release_after=2)
    job = await bed.submit("job")
    pods = await job.runs()
    await job.add_worker()
    await job.keeps(lambda: job.uids() >= pods, 6)
    assert len(job.pods()) == 4


@pytest.mark.parametrize("queues", ["kueue"])
@pytest.mark.parametrize("kind", [KINDS["RayCluster"], KINDS["RayJob"]], ids=lambda kind: kind.name)
async def test_rays_autoscaler_gets_workers_as_far_as_the_quota_goes(bed):
    """The test scales the RayCluster as the autoscaler would, since no container runs."""

    def autoscaling(job):
        job["metadata"]["annotations"]["kueue.x-k8s.io/elastic-job"] = "true"
        options = {"resources": {"requests": {"cpu": "0"}}}
        job["spec"].get("rayClusterSpec", job["spec"]).update(enableInTreeAutoscaling=True, autoscalerOptions=options)

    async def scale(workers, to_delete=()):
        (cluster,) = (await bed.kube.request("GET", path := collection("ray.io/v1", "RayCluster", "default")))["items"]
        fields = {"replicas": workers, "scaleStrategy": {"workersToDelete": list(to_delete)}}
        patch = [{"op": "add", "path": f"/spec/workerGroupSpecs/0/{name}", "value": fields[name]} for name in fields]
        await bed.kube.request("PATCH", f"{path}/{cluster['metadata']['name']}", patch, "application/json-patch+json")

    await bed.open(bed.kind.pods + 1)
    job = await bed.submit("job", change=autoscaling)
    first = await job.runs()
    await scale(3)
    grown = await job.runs(bed.kind.pods + 1)
    await scale(5)
    assert first < grown == await job.runs(bed.kind.pods + 1, waiting=2)
    await job.keeps(lambda: job.ever_bound() == grown, 3)
    await scale(2, [pod["metadata"]["name"] for pod in job.pods() if pod["metadata"]["uid"] not in first])
    assert await job.runs() == first
    await scale(3)
    assert first < await job.runs(bed.kind.pods + 1)


@both_queues
@of("SparkApplication")
async def test_a_spark_application_with_a_node_selector_starts(bed):
    await bed.open(6, racks=2)
    job = await bed.submit("job", change=lambda job: job["spec"].update(nodeSelector={"rack": "r1"}))
    await job.runs()
    assert {pod["spec"]["nodeName"] for pod in job.pods()} == {"ours-1"}
