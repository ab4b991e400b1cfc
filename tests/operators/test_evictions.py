"""No eviction fails a job: what each operator makes of losing some of its pods, or of settings that resist a stop."""

import pytest

from tests.operators.bed import PATIENCE
from tests.operators.containers import labels
from tests.operators.kinds import KINDS, of
from tests.support.kube import eventually

pytestmark = pytest.mark.parametrize("queues", ["native"])

KUBEFLOW = [name for name in KINDS if name.partition(".")[0].endswith("Job") and name not in ("TrainJob", "RayJob")]
REPLACE_WORKERS = ("PyTorchJob", "PaddleJob", "JAXJob")


async def yields_a_pod(bed, job, *, alone):
    """An urgent pod takes one CPU of a full cluster for a while. The job loses one pod `alone`, or starts anew."""
    before = await job.runs()
    intruder = await bed.intrude()
    during = await job.runs(len(before) - 1, without=frozenset() if alone else before, waiting=1)
    assert during < before or not alone
    await job.keeps(lambda: {pod["metadata"]["uid"] for pod in job.pods() if pod["spec"].get("nodeName")} == during, 2)
    await bed.kube.request("DELETE", intruder)
    assert await job.runs(len(before)) > during
    await job.finish()


def two_suffice(job):
    job["spec"]["runPolicy"]["schedulingPolicy"] = {"minAvailable": 2}


@pytest.mark.parametrize("retries", [False, True], ids=["Never", "retries"])
@pytest.mark.parametrize("kind", [KINDS[name] for name in KUBEFLOW], ids=KUBEFLOW)
async def test_a_kubeflow_job_loses_an_extra_worker_alone_only_if_its_operator_replaces_that(bed, kind, retries):
    await bed.open(3)
    job = await bed.submit("job", retries=retries, change=two_suffice)
    await yields_a_pod(bed, job, alone=retries and kind.name in REPLACE_WORKERS)


@pytest.mark.parametrize("kind", [KINDS["PyTorchJob"], KINDS["MPIJob.v2beta1"]], ids=["PyTorchJob", "MPIJob.v2beta1"])
async def test_a_kubeflow_job_with_a_backoff_limit_of_zero_is_preempted_whole(bed):
    def strict(job):
        two_suffice(job)
        job["spec"]["runPolicy"]["backoffLimit"] = 0

    await bed.open(3)
    await yields_a_pod(bed, await bed.submit("job", retries=True, change=strict), alone=False)


@of("PyTorchJob")
async def test_an_elastic_pytorch_job_loses_a_worker_alone(bed):
    def elastic(job):
        del job["spec"]["pytorchReplicaSpecs"]["Master"]
        job["spec"]["elasticPolicy"] = {"minReplicas": 2, "maxReplicas": 3}

    await bed.open(3)
    await yields_a_pod(bed, await bed.submit("job", workers=3, retries=True, change=elastic), alone=True)


@of("TFJob")
async def test_a_tf_job_with_dynamic_workers_loses_one_alone(bed):
    def dynamic(job):
        two_suffice(job)
        job["spec"]["enableDynamicWorker"] = True

    await bed.open(3)
    await yields_a_pod(bed, await bed.submit("job", change=dynamic), alone=True)


@of("JobSet")
async def test_a_job_set_without_retries_loses_a_pod_alone(bed):
    def two_in_a_gang(job):
        for each in job["spec"]["replicatedJobs"]:
            metadata = each["template"]["spec"]["template"]["metadata"]
            metadata["labels"]["moorage.dev/gang"] = job["metadata"]["name"]
            metadata["annotations"] = {"moorage.dev/gang-size": "2"}

    await bed.open(3)
    await yields_a_pod(bed, await bed.submit("job", change=two_in_a_gang), alone=True)


@of("RayJob")
async def test_a_ray_job_that_scales_loses_a_worker_alone(bed):
    def scaling(job):
        options = {"resources": {"requests": {"cpu": "0"}}}
        job["spec"]["rayClusterSpec"] |= {"enableInTreeAutoscaling": True, "autoscalerOptions": options}

    await bed.open(4)
    await yields_a_pod(bed, await bed.submit("job", change=scaling), alone=True)


@of("SparkApplication")
async def test_a_spark_application_with_dynamic_allocation_loses_an_executor_alone(bed):
    def dynamic(job):
        job["spec"]["dynamicAllocation"] = {"enabled": True, "minExecutors": 1, "maxExecutors": 2}

    await bed.open(3)
    await yields_a_pod(bed, await bed.submit("job", change=dynamic), alone=True)


@of("RayJob")
async def test_a_ray_job_that_keeps_its_cluster_is_preempted_and_gets_its_settings_back(bed):
    await bed.open(4)
    job = await bed.submit("job", change=lambda job: job["spec"].update(shutdownAfterJobFinishes=False))
    before = await job.runs()
    intruder = await bed.intrude()
    await bed.kube.request("DELETE", intruder)
    await job.runs(without=before)
    assert not (await job.read())["spec"].get("shutdownAfterJobFinishes")


@of("RayJob")
async def test_a_preempted_ray_job_cleans_up_in_redis_and_returns(bed):
    def tolerant(job):
        job["spec"]["rayClusterSpec"]["gcsFaultToleranceOptions"] = {"redisAddress": "redis:6379"}

    async def cleaners():
        running = (pod for pod in job.pods() if pod["status"]["phase"] == "Running")
        return [pod for pod in running if labels(pod).get("ray.io/node-type") == "redis-cleanup"]

    await bed.open(4)
    job = await bed.submit("job", change=tolerant)
    before = await job.runs()
    intruder = await bed.intrude()
    (cleaner,) = await eventually(cleaners, PATIENCE)
    await bed.nodes.exit(cleaner)
    await bed.kube.request("DELETE", intruder)
    await job.runs(without=before | {cleaner["metadata"]["uid"]})


@of("PyTorchJob")
async def test_a_job_whose_operator_cleans_up_nothing_leaves_its_room_at_its_time_limit(bed):
    await bed.open(3)
    job = await bed.submit("job", time_limit=5, change=lambda job: job["spec"].update(runPolicy={}))
    await job.runs()
    await job.ends("Failed")
    await (await bed.submit("next")).runs()
    assert not job.pods()
