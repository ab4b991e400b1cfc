"""An administrator upgrades Moorage and later removes it, while containers run that must not notice."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tests.node.cluster import GPU, PATIENCE_SECONDS
from tests.node.images import RELEASED_COMMIT
from tests.node.jobs import JOBS, queue
from tests.node.people import NAMESPACE

KUEUE = {"serve": ["kueue"], "crds": {"dialects": ["kueue"]}}
# A value whose change replaces the pods. The test after the rollout keeps it, to spare another.
ROLLED = {"podAnnotations": {"example.com/rollout": "again"}}
IN_KUEUE = {"kueue.x-k8s.io/queue-name": "team"}
LONG = "echo began >>/shared/{0}; await {0}-done; echo ended >>/shared/{0}"


def kueue_queues(gpus):
    flavors = [{"name": "any", "resources": [{"name": GPU, "nominalQuota": gpus}, {"name": "cpu", "nominalQuota": 1}]}]
    quota = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": [GPU, "cpu"], "flavors": flavors}]}
    specs = [
        ("ResourceFlavor", "any", {}),
        ("ClusterQueue", "team", quota),
        ("LocalQueue", "team", {"clusterQueue": "team"}),
    ]
    return [
        {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, name, spec in specs
    ]


@pytest.fixture
def released(builds, cluster, new):
    if version := builds[1].result():
        cluster.load(version.archive)
        return version
    warnings.warn(f"git has no commit {RELEASED_COMMIT}, so this tree is upgraded to itself", stacklevel=1)
    return new


def test_an_upgrade_under_load_loses_nothing(cluster, admin, released, new, jobs):
    admin.install(released, **KUEUE, podAnnotations={"example.com/before": "upgrade"})
    admin.apply(queue("limited", limit={GPU: 2}), *kueue_queues(gpus=1))
    limited = {"moorage.dev/queue": "limited"}
    admin.create(
        jobs.manifest("native", LONG.format("native"), pods=2, gpus=1, labels=limited),
        jobs.manifest("admitted", LONG.format("admitted"), gpus=1, labels=IN_KUEUE),
    )
    jobs.written("native", 2)
    jobs.written("admitted")
    # A GPU is free, so only their quotas hold these back.
    admin.create(
        jobs.manifest("over-limit", "echo >>/shared/late", gpus=1, labels=limited),
        jobs.manifest("over-quota", "echo >>/shared/late", gpus=1, labels=IN_KUEUE),
    )
    jobs.waiting("over-limit", 1, "OverLimit")
    old_replicas = {pod["metadata"]["uid"] for pod in admin.replicas()}

    # Short gangs are submitted meanwhile. The webhook fails closed, so a gap in it would refuse a probe.
    short = []
    with ThreadPoolExecutor(1) as thread:
        upgrade = thread.submit(admin.install, new, **KUEUE)

        def upgraded():
            probe = cluster.post(JOBS, jobs.manifest("probe", "true"), dryRun="All")
            assert probe["spec"]["template"]["spec"]["schedulerName"] == "moorage"
            if len(jobs.lines("short")) == 2 * len(short):
                short.append(f"short-{len(short)}")
                cluster.post(JOBS, jobs.manifest(short[-1], "sleep 3; echo >>/shared/short", pods=2))
            return upgrade.done()

        cluster.until("the upgrade is done", upgraded, 3 * PATIENCE_SECONDS)
        upgrade.result()

    assert old_replicas.isdisjoint(pod["metadata"]["uid"] for pod in admin.replicas())
    assert {jobs.outcome(name) for name in short} == {"Complete"}
    assert len(jobs.lines("short")) == 2 * len(short) > 2
    assert jobs.lines("late") == []
    assert "OverLimit" in admin.explain("job/over-limit")

    jobs.let_go("native-done")
    jobs.let_go("admitted-done")
    assert {jobs.outcome(name) for name in ("native", "admitted", "over-limit", "over-quota")} == {"Complete"}
    assert jobs.lines("native") == ["began", "began", "ended", "ended"]
    assert jobs.lines("admitted") == ["began", "ended"]
    # The new release gave terms to the pods that it found running, and their kubelets kept them.
    for pod in jobs.pods("native"):
        (terms,) = (each for each in pod["status"]["conditions"] if each["type"] == "moorage.dev/StartTerms")
        assert json.loads(terms["message"])["queue"] == "limited"


@pytest.fixture
def answer(cluster, admin):
    def answer(*question):
        """Ask until it is answered, since the API server may still be calling a replica that has gone."""
        return json.loads(cluster.until("it is answered", lambda: admin.try_moorage(*question, "-o", "json").stdout))

    return answer


def test_history_outlasts_a_rollout(cluster, admin, new, jobs, answer):
    def history():
        return answer("history", "job/early")["items"]

    admin.install(new, **KUEUE)
    admin.create(jobs.manifest("early", "sleep 1", pods=2, gpus=1))
    cluster.until("its end is logged", lambda: jobs.outcome("early") and history()[-1]["state"] == "Finished")
    usage = ("usage", "--until", datetime.now(UTC).isoformat())
    totals = (*usage, "--by", "queue,user")
    before = history(), answer(*usage), answer(*totals)
    assert "Placed" in [each["type"] for each in before[0]]
    assert before[1]["total"]["started"] > 0
    assert any(each["user"] and each["gpuHours"] for each in before[2]["items"])
    old_replicas = {pod["metadata"]["uid"] for pod in admin.replicas()}

    admin.install(new, **KUEUE, **ROLLED)

    assert old_replicas.isdisjoint(pod["metadata"]["uid"] for pod in admin.replicas())
    assert (history(), answer(*usage), answer(*totals)) == before


def test_totals_hold_across_a_crash_of_every_replica(cluster, admin, new, jobs, answer):
    def replicas():
        return [each for pod in admin.replicas() for each in pod["status"]["containerStatuses"]]

    admin.install(new, **KUEUE, **ROLLED)
    admin.create(jobs.manifest("billed", LONG.format("billed"), pods=3, gpus=1))
    jobs.written("billed", 3)
    since = datetime.now(UTC)
    for pod in admin.replicas():
        cluster.kill(pod)
    cluster.until("both are back", lambda: all(each["restartCount"] and each["ready"] for each in replicas()))
    # Only a leader starts a job.
    admin.create(jobs.manifest("after-the-crash", "true"))
    assert jobs.outcome("after-the-crash") == "Complete"
    until = datetime.now(UTC)

    report = answer("usage", "--by", "queue,user", "--since", since.isoformat(), "--until", until.isoformat())
    expected = 3 * (until - since).total_seconds() / 3600
    assert report["total"]["gpuHours"] == pytest.approx(expected, rel=0.001)


def test_release_and_uninstall_hand_the_cluster_back(cluster, admin, new, jobs, tmp_path):
    admin.install(new, **KUEUE, **ROLLED)
    admin.apply(*kueue_queues(gpus=1))
    admin.create(
        jobs.manifest("native", LONG.format("native"), pods=2, gpus=1),
        jobs.manifest("admitted", LONG.format("admitted"), gpus=1, labels=IN_KUEUE),
    )
    jobs.written("native", 2)
    jobs.written("admitted")
    admin.create(
        jobs.manifest("over-quota", "echo >>/shared/late", gpus=1, labels=IN_KUEUE),
        jobs.manifest("too-large", "true", gpus=8),
    )
    jobs.waiting("too-large", 1, "Unschedulable")

    # The steps of docs/leaving.md.
    ours = [f"--namespace={NAMESPACE}", "--selector=app.kubernetes.io/name=moorage"]
    config = tmp_path / "config.yaml"
    config.write_text(admin.kubectl("get", "configmap", "moorage", ours[0], r"--output=jsonpath={.data.config\.yaml}"))
    release = ["release", "--config", config, "--serve", "kueue"]
    assert "over-quota" in admin.moorage(*release, "--dry-run")
    refusal = admin.try_moorage(*release)
    assert (refusal.returncode, "Lease" in refusal.stderr) == (1, True)
    assert jobs.get("over-quota")["spec"]["suspend"]
    admin.kubectl("scale", "deployment", *ours, "--replicas=0")
    admin.kubectl("wait", "pod", *ours, "--for=delete", "--timeout=2m")
    report = json.loads(admin.moorage(*release, "-o", "json"))
    admin.helm("uninstall", "moorage")

    assert report["failed"] == []
    assert "too-large" in json.dumps(report["resubmit"])
    assert jobs.outcome("over-quota") == "Complete"
    admin.create(jobs.manifest("afterwards", "true"))
    assert jobs.outcome("afterwards") == "Complete"
    assert [pod["spec"]["schedulerName"] for pod in jobs.pods("afterwards")] == ["default-scheduler"]
    jobs.let_go("native-done")
    jobs.let_go("admitted-done")
    assert (jobs.outcome("native"), jobs.outcome("admitted")) == ("Complete", "Complete")
    assert jobs.lines("native") == ["began", "began", "ended", "ended"]
    assert jobs.lines("admitted") == ["began", "ended"]
    # An APIService with nobody behind it would hold this up for ever.
    admin.kubectl("delete", "namespace", NAMESPACE, "--timeout=3m")
