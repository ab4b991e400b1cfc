"""Kueue's own Configuration file, and the settings that say which work is queued and when."""

import hashlib

import pytest
import yaml

from moorage.adapters.registry import load_policy
from moorage.adapters.testing import JobBuilder, PodBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core.errors import MoorageError
from moorage.core.planning.planner import Planner
from moorage.core.webhooks.submission import submit
from tests.support import kueue as k
from tests.support.scene import Scene
from tests.support.shorthand import running


@pytest.fixture
def read(tmp_path):
    def settings(version="v1beta2", **fields):
        path = tmp_path / "kueue.yaml"
        path.write_text(yaml.safe_dump({"apiVersion": f"config.{k.K}{version}", "kind": "Configuration", **fields}))
        (found,) = (each for each in load_policy(path, serve=["kueue"])[1].record.plugins if each.name == "kueue")
        return found.settings

    return settings


def test_what_concerns_only_kueues_process_changes_nothing(read):
    process = {
        "webhook": {"port": 9443},
        "metrics": {"bindAddress": ":8443", "enableClusterQueueResources": True},
        "leaderElection": {"leaderElect": True},
        "clientConnection": {"qps": 50},
        "featureGates": {
            "PartialAdmission": True,
            "ConcurrentAdmission": False,
            "MultiKueue": False,
            "LendingLimit": True,
            "RemoveFinalizersWithStrictPatch": True,
        },
        "resources": None,
        "objectRetentionPolicies": {"workloads": {"afterFinished": None, "afterDeactivatedByKueue": None}},
        "waitForPodsReady": {"requeuingStrategy": {"timestamp": "Eviction", "backoffLimitCount": None}},
    }
    assert read(**process) == read()
    assert read()["integrations"]["frameworks"] == ["batch/job"]


def test_each_version_has_its_own_defaults(read):
    assert read()["waitForPodsReady"]["timeout"] == "30m"
    assert read(featureGates={"DisableWaitForPodsReady": True})["waitForPodsReady"] is None
    assert read(waitForPodsReady={"recoveryTimeout": "0s"})["waitForPodsReady"]["recoveryTimeout"] == "never"
    off = read("v1beta1", waitForPodsReady={"enable": False, "timeout": "1m"}, fairSharing={"enable": False})
    assert (off["waitForPodsReady"]["timeout"], off["fairSharing"]) == ("never", None)
    on = read("v1beta1", waitForPodsReady={"enable": True}, fairSharing={"enable": True})
    assert (on["waitForPodsReady"]["timeout"], on["waitForPodsReady"]["blockAdmission"]) == ("5m", True)
    assert on["fairSharing"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"featureGates": {"PartialAdmission": False}}, "featureGates.PartialAdmission"),
        ({"featureGates": {"Unheard": True}}, "featureGates.Unheard"),
        ({"featureGates": ["PartialAdmission"]}, "featureGates"),
        ({"integrations": {"externalFrameworks": ["Foo"]}}, "integrations.externalFrameworks"),
        ({"objectRetentionPolicies": {"workloads": {"afterDeactivatedByKueue": "0s"}}}, "afterDeactivatedByKueue"),
        ({"objectRetentionPolicies": {"workloads": {"afterFinished": "soon"}}}, "soon"),
        ({"metrics": {"customLabels": [{"name": "a-b"}]}}, "customLabels"),
        ({"metrics": {"customLabels": [{"name": "a", "sourceKind": "Workload"}]}}, "trackedValues"),
        ({"admissionFairSharing": {"usageHalfLifeTime": "-1h"}}, "admissionFairSharing"),
        ({"resources": {"transformations": [{"input": "cpu", "divideBy": "gpu"}]}}, "divideBy"),
        ({"waitForPodsReady": {"timeout": "never", "blockAdmission": True}}, "blockAdmission"),
        ({"managedJobsNamespaceSelector": {"matchLabel": {"a": "b"}}}, "matchLabel"),
        ({"integrations": {"frameworks": ["batch/jobs"]}}, "did you mean batch/job"),
        ({"integrations": {"frameworks": ["pods"]}}, "there is no pods"),
        ({"featureGates": {"DisableWaitForPodsReady": "true"}}, "DisableWaitForPodsReady"),
        ({"resources": {"transformations": [{"input": "cpu"}, {"input": "cpu"}]}}, "only one"),
        ({"webhok": {}}, "webhok"),
        ({"version": "v2"}, "apiVersion"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(read, fields, name):
    with pytest.raises(MoorageError, match=name):
        read(**fields)


def test_a_transformations_rate_may_be_finer_than_a_thousandth():
    rule = {"input": "memory", "strategy": "Replace", "outputs": {"credits": "1n"}}
    jobs = [JobBuilder(name).requests(memory="2G").queue("q") for name in "abc"]
    queue = k.queue("q", groups=[k.group("credits", any=4)])
    assert (
        running(simulate(k.roomy(), queue, jobs, config=k.kueue_settings(resources={"transformations": [rule]}))) == 2
    )


def test_only_jobs_that_name_no_queue_at_all_are_held_back():
    jobs = [JobBuilder("none"), JobBuilder("native").moorage_queue("default"), JobBuilder("own", "kueue-system")]
    result = simulate(
        k.roomy(),
        [each.suspend(False).scheduler() for each in jobs],
        config=k.kueue_settings(manageJobsWithoutQueueName=True),
    )
    assert running(result) == 2
    assert result["native-0"].node


@pytest.mark.parametrize(("frameworks", "gated"), [(None, False), (["batch/job"], False), (["deployment"], True)])
def test_pods_that_name_no_queue_are_gated_only_if_pods_are_asked_for(frameworks, gated):
    config = k.kueue_settings(manageJobsWithoutQueueName=True, integrations={"frameworks": frameworks})
    submit(pod := PodBuilder("p").scheduler("default-scheduler").build(), {}, policy_with(config))
    assert bool(pod["spec"].get("schedulingGates")) == gated


def admitted(scene):
    return sorted(job.source.name for job in scene.planner.view(scene.state).jobs() if job.admission_status)


def test_with_block_admission_the_next_job_is_admitted_once_the_last_is_ready():
    policy = policy_with(k.kueue_settings(waitForPodsReady={"blockAdmission": True}))
    scene = Scene(k.roomy(), k.queue("q", 9), [k.job(name).uid(name) for name in "abc"], policy=policy)
    scene.plan()
    assert admitted(scene) == ["a"]
    assert {cause.reason for cause in scene.state.causes.values()} == {"WaitingForPodsReady"}
    resumed = k.job("a").uid("a").suspend(False).build()
    resumed["metadata"]["resourceVersion"] = "2"
    scene.add(resumed)
    scene.plan()
    assert admitted(scene) == ["a"]
    scene.add(resumed | {"status": {"ready": 1}})
    scene.plan()
    assert admitted(scene) == ["a", "b"]
    assert Planner(policy).decide(scene.state, scene.now) is None


def test_a_job_keeps_its_quota_when_its_namespace_is_no_longer_selected():
    policy = policy_with(k.kueue_settings(managedJobsNamespaceSelector={"matchLabels": {"batch": "yes"}}))
    job = k.job("a").uid("u").build()
    scene = Scene(k.roomy(), k.queue("q", 9), job, policy=policy)
    assert scene.planner.view(scene.state).jobs() == []
    name = "job-a-" + hashlib.sha1(b"Job\nbatch\na\nu").hexdigest()[:5]
    admission = {"clusterQueue": "q", "podSetAssignments": [{"name": "main", "count": 1, "flavors": {"cpu": "any"}}]}
    workload = k.thing(k.VERSION, "Workload", name, "default", spec={"queueName": "q"}, status={"admission": admission})
    manifest = workload.build()
    manifest["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "a", "uid": "u"}]
    scene.add(manifest)
    assert admitted(scene) == ["a"]
