"""What jobs and their pods get for another scheduler, offline and from the webhook."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.registry import load_policy
from moorage.adapters.testing import (
    JobBuilder,
    OwnerBuilder,
    PodBuilder,
    RayClusterBuilder,
    RayJobBuilder,
    TFJobBuilder,
)
from moorage.adapters.webhook.address import DELEGATE_PATH
from moorage.adapters.webhook.reviews import AdmissionRequest
from moorage.adapters.webhook.steps import steps
from tests.support.webhook import service

Y, GROUP_NAME = "yunikorn.apache.org/", "scheduling.k8s.io/group-name"


def run(system, *objects):
    text = yaml.safe_dump_all(each if isinstance(each, dict) else each.build() for each in objects)
    return CliRunner().invoke(main, ["annotate", "--for", system, "-"], input=text, catch_exceptions=False)


def annotated(system, *objects):
    result = run(system, *objects)
    assert result.exit_code == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def template(**spec):
    return {"spec": {"containers": [{"name": "c", "image": "i", "resources": {"limits": {"cpu": 1}}}], **spec}}


def thing(version, kind, name="j", labels=None, **spec):
    metadata = {"name": name, "namespace": "default", "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def ray(*groups, labels=None, **spec):
    workers = [{"template": template(), **each} for each in groups]
    return thing(
        "ray.io/v1", "RayCluster", "j", labels, headGroupSpec={"template": template()}, workerGroupSpecs=workers, **spec
    )


def head_keys(cluster):
    return cluster["spec"]["headGroupSpec"]["template"]["metadata"].get("annotations", {})


def job_set(**pod):
    first = {"name": "first", "replicas": 2, "template": {"spec": {"template": template(**pod)}}}
    last = {**first, "name": "last", "dependsOn": [{"name": "first", "status": "Complete"}]}
    return thing("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=[first, last])


WORKERS = {"groupName": "w", "replicas": 4, "minReplicas": 1, "numOfHosts": 2}
RAY_JOB = thing("ray.io/v1", "RayJob", rayClusterSpec=ray()["spec"])
SPARK = thing("sparkoperator.k8s.io/v1beta2", "SparkApplication", driver={}, executor={"instances": 2})


@pytest.mark.parametrize(
    ("job", "name", "members", "cpu"),
    [
        (ray(WORKERS), "ray-j-pg", 9, "9"),
        (ray(WORKERS, enableInTreeAutoscaling=True), "ray-j-pg", 3, "3500m"),
        (RAY_JOB, "ray-j-pg", 1, "1500m"),
        (SPARK, "spark-j-pg", 1, "3"),
        (job_set(), "jobset-j-pg", 2, "2"),
        (TFJobBuilder("j").replicas("Worker", 5).min_available(3).requests(cpu=1).suspend(False), "j", 3, "3"),
        (JobBuilder("j").parallelism(3).requests(cpu=1).suspend(False), "job-j-pg", 1, "1"),
    ],
)
def test_volcanos_group(job, name, members, cpu):
    group, prepared = annotated("volcano", job)
    assert (group["metadata"]["name"], group["spec"]["minMember"]) == (name, members)
    assert group["spec"]["minResources"]["cpu"] == cpu
    assert f'"{GROUP_NAME}": "{name}"' in json.dumps(prepared)
    assert annotated("volcano", group, prepared) == [group, prepared]


def test_a_group_takes_its_settings_from_labels_and_nothing_of_argos():
    topology = {"volcano.sh/network-topology-mode": "Soft", "volcano.sh/network-topology-highest-tier-allowed": "2"}
    job = ray(labels={"ray.io/priority-class-name": "high", "app.kubernetes.io/instance": "argo", **topology})
    job["metadata"]["annotations"] = {"argocd.argoproj.io/tracking-id": "x", "volcano.sh/sla-waiting-time": "1h"}
    group, _ = annotated("volcano", job)
    assert group["spec"]["priorityClassName"] == "high"
    assert group["spec"]["networkTopology"] == {"mode": "soft", "highestTierAllowed": 2}
    assert ("argo" in str(group), group["metadata"]["annotations"]["volcano.sh/sla-waiting-time"]) == (False, "1h")


def test_a_job_that_names_its_own_group_or_scheduler_gets_none():
    own, other = JobBuilder("j").pod_annotation(GROUP_NAME, "own"), JobBuilder("k").scheduler("other").build()
    first, second = annotated("volcano", own, other)
    assert (first["spec"]["template"]["metadata"]["annotations"], second) == ({GROUP_NAME: "own"}, other)


def test_a_group_of_the_users_own_is_kept_even_if_it_has_our_name():
    own = thing("scheduling.volcano.sh/v1beta1", "PodGroup", "ray-j-pg", minMember=7)
    assert annotated("volcano", own, ray())[:-1] == [own]


def test_what_cannot_be_done_offline_is_noted():
    unnamed = {**ray(), "metadata": {"generateName": "j-"}}
    result = run("volcano", unnamed, JobBuilder("k").annotation("moorage.dev/gang-size", "many"))
    assert GROUP_NAME not in str(next(yaml.safe_load_all(result.stdout)))
    assert "document 1: its gangs get their names only in a cluster" in result.stderr
    assert "moorage.dev/gang-size 'many'" in result.stderr


def test_task_groups_are_never_empty_and_have_valid_names_and_all_placement_fields():
    placement = {
        "nodeSelector": {"a": "b"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
    }
    odd = {"groupName": "GPU_big", "minReplicas": 2, "template": template(**placement)}
    (cluster,) = annotated("yunikorn", ray(odd, {"groupName": "idle", "minReplicas": 0}))
    head, workers = json.loads(head_keys(cluster)[f"{Y}task-groups"])
    assert head == {"name": "headgroup", "minMember": 1, "minResource": {"cpu": "1"}}
    assert re.fullmatch("gpu-big-[0-9a-f]+", workers["name"])
    assert workers == {"name": workers["name"], "minMember": 2, "minResource": {"cpu": "1"}, **placement}
    keys = [each["template"]["metadata"]["annotations"] for each in cluster["spec"]["workerGroupSpecs"]]
    assert [each.get(f"{Y}task-group-name") for each in keys] == [workers["name"], None]


@pytest.mark.parametrize(
    ("job", "names"),
    [
        (RAY_JOB, {"headgroup", "submittergroup"}),
        (SPARK, {"driver", "executor"}),
        (job_set(), {"first"}),
        (JobBuilder("j").parallelism(3), set()),
        (service("Deployment", "j"), set()),
        (ray(WORKERS, labels={"ray.io/gang-scheduling-enabled": "false"}), set()),
    ],
)
def test_which_roles_have_task_groups(job, names):
    text = json.dumps(annotated("yunikorn", job))
    assert set(re.findall(r'\\"name\\":\\"(\w+)', text)) == names
    assert '"applicationId": "j-' in text


def test_a_jobs_own_task_groups_win():
    job = ray(WORKERS)
    job["metadata"]["annotations"] = {f"{Y}task-groups": "[own]"}
    assert head_keys(*annotated("yunikorn", job)) == {f"{Y}task-groups": "[own]", f"{Y}task-group-name": "headgroup"}


def test_kai_and_kueue_and_what_is_no_job():
    pod = PodBuilder("p").build()
    same, cluster = annotated("kai", pod, RayClusterBuilder("j").label("kai.scheduler/queue", "team"))
    head = cluster["spec"]["headGroupSpec"]["template"]
    assert (same, head["spec"]["schedulerName"]) == (pod, "kai-scheduler")
    assert head["metadata"]["labels"] == {"kai.scheduler/queue": "team"}
    (job,) = annotated("kueue", RayJobBuilder("j").shutdown_after_job_finishes(True).moorage_queue("main"))
    assert (job["spec"]["suspend"], job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (True, "main")


@pytest.mark.parametrize(
    ("system", "job", "cause"),
    [
        ("volcan", ray(), "did you mean volcano?"),
        ("kai", {"apiVersion": "batch/v1", "kind": "Job"}, "document 1: metadata: required"),
        ("kai", thing("batch/v1", "Job"), "spec.template.spec.containers: required"),
        ("volcano", ray(labels={"volcano.sh/queue-name": "My_Q"}), "'My_Q' cannot be a Queue's name"),
        ("volcano", ray(labels={"volcano.sh/network-topology-mode": "firm"}), "'firm' is neither hard nor soft"),
    ],
)
def test_bad_input_prints_nothing_but_its_cause(system, job, cause):
    result = run(system, job)
    assert (result.exit_code, result.stdout, cause in result.stderr) == (1, "", True)


async def decorated(system, pod, *jobs):
    async def read(kind, namespace, name):
        return next((each for each in jobs if (each["kind"], each["metadata"]["name"]) == (kind.name, name)), None)

    step = steps(load_policy(None, delegate=[system])[1], None, read, None)[DELEGATE_PATH]
    await step(AdmissionRequest("u", "CREATE", "default"), manifest := pod.scheduler(system).build())
    return manifest["metadata"]


async def test_a_pod_is_traced_through_its_owners_to_the_top_job():
    top, middle = thing("trainer.kubeflow.org/v1alpha1", "TrainJob"), job_set(schedulerName="volcano")
    child, pod = (
        JobBuilder("j-first-0").build(),
        PodBuilder("p").label("jobset.sigs.k8s.io/replicatedjob-name", "first"),
    )
    for each, owner in ((middle, top), (child, middle)):
        each["metadata"]["ownerReferences"] = [OwnerBuilder(owner["kind"], "j", owner["apiVersion"]).uid("u").build()]
    for each in (top, middle, child):
        each["metadata"]["uid"] = "u"
    pod = pod.owner(OwnerBuilder("Job", "j-first-0", "batch/v1").uid("u"))
    found = await decorated("volcano", pod, top, middle, child)
    assert found["annotations"] == {GROUP_NAME: "trainjob-j-pg", "volcano.sh/task-spec": "first"}
    assert not (await decorated("volcano", pod)).get("annotations")


async def test_each_group_of_a_leader_worker_set_is_a_gang_of_its_own():
    prefix = "leaderworkerset.sigs.k8s.io/"
    workers = [PodBuilder("p").label(f"{prefix}name", "j").label(f"{prefix}group-index", index) for index in "01"]
    found = {}
    for system in ("volcano", "yunikorn"):
        group = {"size": 3, "workerTemplate": template(schedulerName=system)}
        job = thing(
            "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "j", {f"{Y}app-id": "a"}, leaderWorkerTemplate=group
        )
        found[system] = [await decorated(system, pod, job) for pod in workers]
    assert [each["annotations"][GROUP_NAME] for each in found["volcano"]] == [f"leaderworkerset-j-{i}-pg" for i in "01"]
    assert len({each["labels"]["applicationId"] for each in found["yunikorn"]}) == 2
    assert [each["minMember"] for each in json.loads(found["yunikorn"][0]["annotations"][f"{Y}task-groups"])] == [1, 2]


def test_a_template_with_task_groups_of_its_own_shares_the_application_of_the_others():
    groups = json.dumps([{"name": "g", "minMember": 2, "minResource": {"cpu": "1"}}])
    cluster = ray({"groupName": "g", "replicas": 1})
    cluster["spec"]["headGroupSpec"]["template"]["metadata"] = {"annotations": {f"{Y}task-groups": groups}}
    spec = annotated("yunikorn", cluster)[-1]["spec"]
    head, worker = (
        each["template"]["metadata"]["labels"] for each in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    )
    assert head["applicationId"] == worker["applicationId"]


def test_a_task_group_has_the_labels_that_its_affinity_selects_by():
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "x"}}}
    pod = template(affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    pod["metadata"] = {"labels": {"app": "x", "other": "y"}}
    cluster = annotated("yunikorn", ray({"groupName": "g", "replicas": 2, "template": pod}))[-1]
    assert json.loads(head_keys(cluster)[f"{Y}task-groups"])[1]["labels"] == {"app": "x"}


def test_a_ray_jobs_submitter_is_kept_from_kai():
    job = annotated("kai", thing("ray.io/v1", "RayJob", rayClusterSpec=ray()["spec"]))[-1]
    assert job["spec"]["submitterPodTemplate"]["spec"]["schedulerName"] == "default-scheduler"


def test_no_submitter_is_written_whose_image_is_unknown():
    job = annotated("volcano", thing("ray.io/v1", "RayJob", clusterSelector={"ray.io/cluster": "c"}))[-1]
    assert "submitterPodTemplate" not in job["spec"]


def test_a_templates_network_topology_reaches_the_group():
    keys = {"volcano.sh/network-topology-mode": "hard", "volcano.sh/network-topology-highest-tier": "1"}
    group, _ = annotated("volcano", thing("batch/v1", "Job", template=template() | {"metadata": {"annotations": keys}}))
    assert group["spec"]["networkTopology"] == {"mode": "hard", "highestTierAllowed": 1}
