"""One tenant's absurd object gets its reason, goes into the log, and harms nobody else."""

import msgspec
import pytest

from moorage.adapters.testing import PodBuilder, QueueBuilder
from moorage.core.events import Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.framework.view import Projector
from tests.support import absurd
from tests.support.absurd import JOB, OF_JOB, OF_JOB_SET, OF_TF_JOB, POD, TEMPLATE, asking, pod_with, queued, tf_job
from tests.support.dialects import (
    Y,
    kai_group,
    kai_pod,
    kai_queue,
    task_group,
    volcano_group,
    volcano_pod,
    yunikorn_pod,
)
from tests.support.kueue import VERSION, K, queue, thing

BILLIONS, HUGE = 2_000_000_000, "1e308"
LONG, DEEP = "9" * 2**18, "[" * 100_000 + "]" * 100_000
GANG, HELD, AMOUNT = "a gang may have", "room held for at most", "over the limit"
LWS, SPARK = "leaderworkerset.sigs.k8s.io/", "sparkoperator.k8s.io/"
DRIVER = POD.label("spark-role", "driver")
SUBMITTED = DRIVER.label("spark-app-selector", "x")
GROUPED = POD.label(f"{K}queue-name", "q").label(f"{K}pod-group-name", "g").gate(f"{K}admission")


def custom(api_version, kind, **spec):
    return thing(api_version, kind, "x", "default", spec=spec)


def spark(**spec):
    return [custom(f"{SPARK}v1beta2", "SparkApplication", **spec), DRIVER.label(f"{SPARK}app-name", "x")]


def ray(size):
    workers = {"groupName": "w", "replicas": size, "numOfHosts": size, "template": TEMPLATE}
    cluster = custom("ray.io/v1", "RayCluster", headGroupSpec={"template": TEMPLATE}, workerGroupSpecs=[workers])
    return [cluster, POD.label("ray.io/cluster", "x").label("ray.io/node-type", "head")]


def leader_with(size):
    group = {"size": size, "workerTemplate": TEMPLATE}
    leader = POD.label(f"{LWS}name", "x").label(f"{LWS}group-index", "0").label(f"{LWS}worker-index", "0")
    return [custom("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", leaderWorkerTemplate=group), leader]


def volcano(**spec):
    return [volcano_group("g", **spec), volcano_pod("x", "g")]


def coscheduled(size):
    group = custom("scheduling.x-k8s.io/v1alpha1", "PodGroup", minMember=size)
    return [group, POD.label("scheduling.x-k8s.io/pod-group", "x")]


# With no reason, nothing need be refused.
CASES = {
    "our gang": (lambda: POD.gang("g", BILLIONS), "no number from 1"),
    "a Job's gang": (lambda: [JOB.parallelism(BILLIONS).gang(), OF_JOB], GANG),
    "a Job on quota": (lambda: queued(JOB.parallelism(BILLIONS)), HELD),
    "a JobSet past 64 bits": (lambda: [absurd.job_set(9, BILLIONS), OF_JOB_SET], GANG),
    "a JobSet on quota": (lambda: queued(absurd.job_set(9, BILLIONS)), HELD),
    "a TFJob": (lambda: [tf_job(BILLIONS), OF_TF_JOB], GANG),
    "replicas past 64 bits": (lambda: [tf_job(10**30), OF_TF_JOB], "expected `int` <="),
    "a RayCluster": (lambda: ray(BILLIONS), GANG),
    "a SparkApplication": (lambda: spark(executor={"instances": BILLIONS}), HELD),
    "spark-submit": (lambda: SUBMITTED.annotation("moorage.dev/spark-executors", "999999999"), HELD),
    "a LeaderWorkerSet": (lambda: leader_with(BILLIONS), HELD),
    "a coscheduling group": (lambda: coscheduled(BILLIONS), GANG),
    "a Volcano group": (lambda: volcano(size=BILLIONS), GANG),
    "a KAI group": (lambda: [kai_group("g", BILLIONS), kai_pod("x", group="g")], GANG),
    "a task group": (lambda: absurd.with_task_groups(task_group("g0", BILLIONS)), HELD),
    "a Kueue group": (lambda: GROUPED.annotation(f"{K}pod-group-total-count", "999999999"), "the limit is"),
    "a huge request": (lambda: pod_with(**asking(cpu=HUGE)), AMOUNT),
    "a negative request": (lambda: pod_with(**asking(cpu="-1")), "negative"),
    "a huge template": (lambda: [tf_job(1, **asking(cpu=1e308)), OF_TF_JOB], AMOUNT),
    "a negative template": (lambda: [tf_job(1, **asking(cpu=-1)), OF_TF_JOB], "negative"),
    "huge minResources": (lambda: volcano(minResources={"cpu": HUGE}), "its minResources are"),
    "negative minResources": (lambda: volcano(minResources={"cpu": "-1"}), "negative"),
    "minResources raised once enqueued": (
        lambda: volcano_group("g", minResources={"cpu": HUGE}).merge({"status": {"phase": "Inqueue"}}),
        "",
    ),
    "a huge task group": (lambda: absurd.with_task_groups(task_group("g0", 1, HUGE)), AMOUNT),
    "huge executors": (lambda: SUBMITTED.annotation("moorage.dev/spark-executor-requests", f"cpu={HUGE}"), "room for"),
    "a huge overhead": (lambda: spark(memoryOverheadFactor=HUGE), "cannot be read"),
    "huge quotas": (lambda: [QueueBuilder("z").guarantee(cpu=HUGE), queue("z", HUGE), kai_queue("z", 1e308)], ""),
    "a negative quota": (lambda: [QueueBuilder("z").limit(cpu="-1"), POD.queue("z")], "negative"),
    "a priority past 64 bits": (lambda: thing(VERSION, "WorkloadPriorityClass", "p", value=10**30), "expected `int`"),
    "a node's sum past 64 bits": (lambda: PodBuilder("x").requests(gpus=2**53).on("spare").replicas(1100), ""),
    "a gang's sum past 64 bits": (lambda: POD.requests(memory=2**53).gang("g", 1100).replicas(1100), "room for 0"),
    "a selector in every term": (
        lambda: pod_with(nodeSelector=absurd.keys(5000), affinity=absurd.node_terms(5000)),
        "25,005,000 rules",
    ),
    "containers that run": (lambda: pod_with(nodeName="spare", containers=absurd.containers(10_000)), ""),
    "a long time limit": (lambda: POD.time_limit(LONG), "neither seconds nor"),
    "a long share": (lambda: POD.gpu_fraction(LONG), "must be a number"),
    "a long message": (lambda: [JOB.annotation("moorage.dev/ended", LONG), OF_JOB], "999..."),
    "a deep record of changes": (lambda: JOB.annotation("moorage.dev/undo", f'{{"x": {DEEP}}}'), ""),
    "deep task groups": (lambda: yunikorn_pod("x").annotation(f"{Y}task-groups", f'[{{"x": {DEEP}}}]'), "too deep"),
    "a lone surrogate": (lambda: absurd.with_task_groups(task_group("\ud800", 1)), "malformed"),
    "a costly expression": (
        lambda: thing(
            "topology.volcano.sh/v1alpha1",
            "HyperNode",
            "h",
            spec={"tier": 1, "members": [{"type": "Node", "selector": {"regexMatch": {"pattern": "((.*)*)*x"}}}]},
        ),
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_harms_nobody(case):
    objects, reason = CASES[case]
    scene = absurd.Watched(objects())
    assert reason in scene.says()
    innocent = [
        PodBuilder("plain").requests(gpus=1),
        volcano_pod("of-volcano", "fine"),
        kai_pod("of-kai"),
        yunikorn_pod("of-yunikorn"),
    ]
    scene.watch(volcano_group("fine", minResources={"cpu": "1"}), innocent, queued(JOB.named("admitted")))
    assert {pod.build()["metadata"]["name"] for pod in innocent} <= {key.split("/")[1] for key in scene.state.assumed}
    assert "default/Job/admitted" in scene.state.admission_statuses

    logged = msgspec.json.decode(msgspec.json.encode(scene.records), type=list[Record])
    assert len(logged) == len(scene.records)
    assert msgspec.json.decode(msgspec.json.encode(Snapshot.of(scene.state)), type=Snapshot)
    view = scene.planner.view(scene.state)
    projectors = (each for _, each in scene.policy.projectors if isinstance(each, Projector))
    assert msgspec.json.encode([patch.body for each in projectors for patch in each.project(view)])


def test_a_huge_default_size_is_the_fault_of_the_job():
    defaults = {"limits": [{"type": "Container", "default": {"memory": HUGE}}]}
    scene = absurd.Watched(thing("v1", "LimitRange", "l", "default", spec=defaults), queued(JOB))
    assert "with its namespace's defaults, job x cannot be sized" in scene.says()


def test_what_a_template_hides_among_its_resources_stays_out_of_the_log():
    scene = absurd.Watched(tf_job(1, resources={"junk": absurd.nested(500)}), OF_TF_JOB)
    assert "default/x" in scene.state.assumed
    assert b"junk" not in msgspec.json.encode(scene.records)
