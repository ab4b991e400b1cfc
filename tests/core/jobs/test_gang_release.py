"""A gang is released only if it can neither work nor be made whole."""

import pytest

from moorage.adapters.testing import OwnerBuilder, PodBuilder, RayClusterBuilder, RayJobBuilder, simulate
from moorage.core.api import Started
from moorage.core.fold.jobs.desired import pods_to_ungate
from moorage.core.fold.snapshot import audit
from tests.support import kueue
from tests.support.job_manifests import (
    batch,
    job_set,
    leader_workers,
    node,
    ours,
    replicated,
    spark_application,
    template,
)
from tests.support.scene import Scene
from tests.support.shorthand import evicted, running

LWS = "leaderworkerset.sigs.k8s.io/"
HOUR = 3600


def pod_of(kind, api_version, name, cpu=1):
    owner = OwnerBuilder(kind, "j", api_version).uid(f"{kind}.{api_version.partition('/')[0]}/default/j")
    return PodBuilder(name).requests(cpu=cpu).owner(owner)


def job_pod(name):
    return pod_of("Job", "batch/v1", name)


def evicted_by(scene, time):
    scene.plan()
    scene.now = time
    scene.plan()
    assert audit(scene.state, scene.policy) == []
    return scene.evicting()


def ray_pods(kind, workers):
    head = pod_of(kind, "ray.io/v1", "head").label("ray.io/node-type", "head")
    return [head, *pod_of(kind, "ray.io/v1", "w").label("ray.io/group", "g").replicas(workers)]


class TestWorkThatNeedsItsMinimumOnlyToStart:
    def test_spark_goes_on_without_an_executor_and_gets_them_back_one_by_one(self):
        def spark(name, role):
            return (
                PodBuilder(name).requests(cpu=1).label("sparkoperator.k8s.io/app-name", "j").label("spark-role", role)
            )

        placed = [spark("driver", "driver").on("n"), spark("e-0", "executor").on("n")]
        scene = Scene(node(2), spark_application(3), placed, spark("e-1", "executor"), spark("e-2", "executor"))
        assert evicted_by(scene, HOUR) == []
        scene.add(node(1, "spare"))
        assert scene.plan() == {"e-1": "spare"}

    def test_a_ray_cluster_that_is_scaled_up_takes_what_there_is(self):
        cluster = ours(RayClusterBuilder("j").workers("g", 1))
        result = simulate(node(3), cluster, cluster.workers("g", 5).arrives(100))
        assert (evicted(result), running(result)) == ([], 3)

    @pytest.mark.parametrize(("status", "released"), [("Running", []), ("Initializing", ["head"])])
    def test_a_ray_job_is_released_only_before_anything_is_submitted_to_it(self, status, released):
        job = ours(RayJobBuilder("j").workers("g", 1).submission_mode("HTTPMode"))
        head, worker = ray_pods("RayJob", 1)
        scene = Scene(node(1), job.merge({"status": {"jobDeploymentStatus": status}}), head.on("n"), worker)
        assert evicted_by(scene, 60) == released

    @pytest.mark.parametrize(("tolerant", "released"), [("false", ["w-0", "w-1"]), ("true", [])])
    def test_ray_s_workers_are_released_without_their_head_unless_they_outlive_it(self, tolerant, released):
        cluster = ours(RayClusterBuilder("j").workers("g", 2)).annotation("ray.io/ft-enabled", tolerant)
        head, *workers = ray_pods("RayCluster", 2)
        assert evicted_by(Scene(node(2), cluster, [each.on("n") for each in workers], head), 60) == released


class TestARaisedMinimum:
    def test_a_job_that_is_widened_runs_on_and_grows_when_there_is_room(self):
        job = batch(2).completions(9).gang()
        result = simulate(node(3), job, job.parallelism(4).arrives(100), node(1, "late").arrives(HOUR))
        assert (evicted(result), running(result), result["j-3"].started) == ([], 4, HOUR)

    def test_no_room_is_held_for_new_pods_that_may_never_be_created(self):
        scene = Scene(node(4), batch(2).gang(), job_pod("a").on("n"), job_pod("b").on("n"))
        scene.add(batch(4).gang(), PodBuilder("other").requests(cpu=1))
        assert (scene.plan(), evicted_by(scene, HOUR)) == ({"other": "n"}, [])

    def test_a_later_loss_still_releases_it(self):
        scene = Scene(node(1), node(1, "m"), batch(2).gang(), job_pod("a").on("n"), job_pod("b").on("m"))
        scene.add(batch(4).gang())
        assert evicted_by(scene, HOUR) == []
        scene.delete(scene.state.nodes["m"])
        scene.delete(scene.pod("b"))
        assert evicted_by(scene, 2 * HOUR) == ["a"]

    @pytest.mark.parametrize(("bound_with", "released"), [("2", []), ("4", ["a", "b"])])
    def test_without_the_log_the_pods_say_what_the_minimum_was(self, bound_with, released):
        placed = [job_pod(name).on("n").annotation("moorage.dev/gang-minimum", bound_with) for name in "ab"]
        scene = Scene(node(2), placed, batch(4).gang(), job_pod("c"), job_pod("d"))
        scene.record(Started(scene.policy.record))
        assert evicted_by(scene, 60) == released


class TestAMemberThatIsYetToBeReplaced:
    @pytest.fixture(params=["on the job", "in its template"])
    def member(self, request):
        """A gang Job of two, and how its pods are made."""
        if request.param == "on the job":
            return batch(2).gang(), job_pod
        keys = {"labels": {"moorage.dev/gang": "g"}, "annotations": {"moorage.dev/gang-size": "2"}}
        return batch(2).template({"metadata": keys}), lambda name: job_pod(name).gang("g", 2)

    def test_its_room_is_held_through_the_backoff_on_a_full_cluster(self, member):
        job, pod = member
        scene = Scene(node(2), job, pod("a").on("n"), pod("b").on("n"), PodBuilder("other").requests(cpu=1))
        scene.change(scene.pod("b"), finished=True)
        assert evicted_by(scene, 360) == []
        scene.add(pod("c"))
        assert (scene.plan(), scene.cause("other").reason) == ({"c": "n"}, "Unschedulable")

    def test_nobody_is_evicted_for_it_and_with_no_room_the_gang_is_released(self, member):
        job, pod = member
        low = PodBuilder("low").requests(cpu=1).priority(-1).on("n")
        assert evicted_by(Scene(node(2), job, low, pod("a").on("n")), 60) == ["a"]

    def test_a_member_with_a_long_grace_period_is_waited_for(self, member):
        job, pod = member
        scene = Scene(node(2), job, pod("a").on("n"), pod("b").on("n"))
        scene.change(scene.pod("b"), terminating=True, leaves=300.0)
        assert evicted_by(scene, 300) == []
        scene.delete(scene.pod("b"))
        assert evicted_by(scene, 899) == []

    def test_a_replacement_that_never_comes_is_given_up_after_a_quarter_of_an_hour(self, member):
        job, pod = member
        scene = Scene(node(2), job, pod("a").on("n"))
        assert (evicted_by(scene, 899), evicted_by(scene, 900)) == ([], ["a"])

    def test_a_job_that_any_stop_would_fail_is_not_released(self):
        rule = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}
        job = batch(2).gang().merge({"spec": {"podFailurePolicy": {"rules": [rule]}}})
        assert evicted_by(Scene(node(1), job, job_pod("a").on("n")), HOUR) == []

    def test_no_room_is_held_for_a_member_that_succeeded_and_was_deleted(self):
        labels = {"jobset.sigs.k8s.io/jobset-name": "j", "jobset.sigs.k8s.io/replicatedjob-name": "w"}
        pods = [PodBuilder(name).requests(cpu=1).merge({"metadata": {"labels": labels}}).on("n") for name in "ab"]
        scene = Scene(node(2), job_set(replicated("w", 1, 2)), pods)
        scene.finish("b")
        scene.delete(scene.pod("b"))
        scene.add(PodBuilder("other").requests(cpu=1))
        assert (scene.plan(), evicted_by(scene, HOUR)) == ({"other": "n"}, [])

    def test_an_admitted_job_waits_a_quarter_of_an_hour_for_its_operator(self):
        job = kueue.job("j", pods=2).gang().scheduler()
        scene = Scene(kueue.roomy(), kueue.queue("q", 2), job)
        scene.plan()
        scene.add(job_pod("a").on("big"), job_pod("b").on("big"))
        scene.change(scene.pod("b"), finished=True)
        for time, phase in ((899, "ADMITTED"), (900, "STOPPING")):
            evicted_by(scene, time)
            assert scene.state.jobs["default/Job/j"].phase.name == phase

    def test_an_index_that_has_failed_for_good_is_not_waited_for(self):
        job = batch(4).indexed().gang().merge({"status": {"failedIndexes": "0,2-3"}})
        scene = Scene(node(4), job, job_pod("a").on("n"))
        assert (evicted_by(scene, HOUR), list(scene.state.members)) == ([], ["default/a"])


class TestAnEditedLeaderWorkerSet:
    @staticmethod
    def group(size, cpu=1):
        labels = {f"{LWS}name": "j", f"{LWS}group-index": "0"}
        pods = (PodBuilder(f"j-0-{index}").label(f"{LWS}worker-index", str(index)) for index in range(size))
        return [
            pod.merge({"metadata": {"labels": labels}}).annotation(f"{LWS}size", str(size)).requests(cpu=cpu)
            for pod in pods
        ]

    @pytest.mark.parametrize("size", [1, 4])
    def test_a_group_keeps_the_size_that_it_was_made_with(self, size):
        scene = Scene(node(2), leader_workers(1, size), [pod.on("n") for pod in self.group(2)])
        assert evicted_by(scene, HOUR) == []
        assert {each.membership.minimum for each in scene.state.members.values()} == {2}

    @pytest.mark.parametrize("leader_cpu", [2, 1], ids=["its leader grows too", "only its workers grow"])
    def test_under_kueue_a_group_is_admitted_anew_only_when_its_own_pods_grow(self, leader_cpu):
        def edited(cpu):
            made = leader_workers(1, 2).build()
            made["metadata"]["labels"] = {f"{kueue.K}queue-name": "q"}
            made["spec"]["leaderWorkerTemplate"]["leaderTemplate"] = template(min(cpu, leader_cpu))
            made["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"][0]["resources"] = {
                "requests": {"cpu": cpu}
            }
            return made

        def gated(pods):
            return [pod.label(f"{kueue.K}managed", "true").gate(f"{kueue.K}admission") for pod in pods]

        scene = Scene(kueue.roomy(), kueue.queue("q", 9), edited(1), gated(self.group(2)))
        scene.plan()
        for name in ("j-0-0", "j-0-1"):
            pod = scene.pod(name)
            scene.change(pod, node="big", gates=(), labels={**pod.labels, "moorage.dev/admitted": "true"})
        scene.add(edited(2))
        scene.plan()
        assert scene.state.jobs["default/LeaderWorkerSet/j-0"].phase.name == "ADMITTED"
        scene.delete(scene.pod("j-0-0"))
        scene.change(scene.pod("j-0-1"), terminating=True)
        scene.add(gated(self.group(2, cpu=leader_cpu))[0])
        job_state = scene.state.jobs["default/LeaderWorkerSet/j-0"]
        assert list(pods_to_ungate(job_state, scene.state)) == []
        assert job_state.resolved.source.owners[0].name == "j-0-0"
        scene.plan()
        assert scene.state.jobs["default/LeaderWorkerSet/j-0"].admission_status.stop.reason == "OutOfSync"
