"""Jobs that would wait for ever: behind a dead node, at the back of their queue, or for pods that cannot come."""

import hashlib

import pytest

from moorage.adapters.testing import (
    ClaimBuilder,
    NodeBuilder,
    OwnerBuilder,
    PodBuilder,
    QueueBuilder,
    RayClusterBuilder,
    VolumeBuilder,
    simulate,
)
from moorage.core.api import BindFailed, Binding, Overdue
from moorage.core.fold.jobs.building import wait_cause
from moorage.core.fold.jobs.desired import desired_edit
from moorage.core.fold.snapshot import audit
from tests.support import dialects, kueue
from tests.support.job_manifests import (
    batch,
    job_set,
    kubeflow,
    leader_workers,
    node,
    ours,
    replicated,
    spark_application,
    tf_job,
)
from tests.support.scene import Scene
from tests.support.shorthand import GPU, evicted, running, started

UNREACHABLE = "node.kubernetes.io/unreachable"
SPARK = "sparkoperator.k8s.io/app-name"


class TestADeadNode:
    @staticmethod
    def dies(name, at, cpu=1):
        return node(cpu, name).taint(UNREACHABLE, effect="NoExecute").taint(UNREACHABLE).arrives(at)

    def test_a_stopped_job_frees_its_quota_a_minute_after_its_grace_period(self):
        queue = kueue.queue("q", 1, preemption={"withinClusterQueue": "LowerPriority"})
        low, high = kueue.job("low").grace(30), kueue.job("high", priority=9, at=100).runs_for(10)
        nodes = [node(1, "a"), self.dies("a", 50), node(1, "b").arrives(60)]
        result = simulate(nodes, kueue.flavor(), queue, kueue.priorities(9), low, high)
        assert (result["high-0"].started, result["low-0"].finished, result["low-1"].started) == (190, None, 200)

    def test_a_requeued_gang_starts_again_elsewhere(self):
        nodes = [node(1, "a"), node(1, "b"), self.dies("a", 50), node(1, "c").arrives(1000)]
        urgent = PodBuilder("urgent").requests(cpu=1).priority(9).arrives(100).runs_for(10)
        result = simulate(nodes, batch(2).gang(), urgent)
        assert sorted(result[name].node for name, time in started(result).items() if time == 1000) == ["b", "c"]

    def test_a_pod_goes_once_its_node_is_back(self):
        limited = PodBuilder("p").requests(cpu=1).time_limit(100)
        assert simulate(node(1), self.dies("n", 50), node(1).arrives(500), limited)["p"].finished == 500

    @pytest.mark.parametrize(("down", "overdue"), [(True, 90), (False, 330)])
    def test_an_overdue_pod_keeps_its_room_and_leaves_its_queue(self, down, overdue):
        stuck = PodBuilder("stuck").requests(cpu=1).queue("a").on("n")
        scene = Scene(node(1).taint(UNREACHABLE) if down else node(1), QueueBuilder("a").limit(cpu=1), stuck)
        scene.change(scene.pod("stuck"), terminating=True, leaves=30.0)
        scene.add(PodBuilder("next").requests(cpu=1).queue("a").tolerates(UNREACHABLE))
        for scene.now, reason in ((overdue - 1, "OverLimit"), (overdue, "Unschedulable")):
            assert (scene.plan(), scene.cause("next").reason) == ({}, reason)
        assert [each.event.workload for each in scene.records if isinstance(each.event, Overdue)] == [
            "default/pod/stuck"
        ]
        assert audit(scene.state, scene.policy) == []

    @pytest.mark.parametrize("old", [{"finished": True}, {}], ids=["failed", "on a dead node"])
    def test_a_job_that_reuses_its_pods_names_is_not_resumed_while_one_is_there(self, old):
        owner = OwnerBuilder("TFJob", "j", "kubeflow.org/v1").uid("TFJob.kubeflow.org/default/j")
        job = tf_job(1).suspend().annotation("moorage.dev/requeued", "preempted")
        scene = Scene(node(1).taint(UNREACHABLE), job, PodBuilder("j-chief-0").owner(owner).on("n"))
        scene.change(scene.pod("j-chief-0"), terminating=True, leaves=30.0, **old)
        scene.now = 1000
        scene.plan()
        assert desired_edit(scene.state.jobs["default/TFJob/j"]) is None
        scene.delete(scene.pod("j-chief-0"))
        assert desired_edit(scene.state.jobs["default/TFJob/j"]).reason == "Requeued"

    @pytest.mark.parametrize(
        ("job", "labels", "resumed"),
        [
            (spark_application(1), {SPARK: "j", "spark-role": "driver"}, False),
            (spark_application(1), {SPARK: "j", "spark-role": "executor"}, True),
            (ours(RayClusterBuilder("j").workers("g", 1)), {"ray.io/cluster": "j", "ray.io/group": "g"}, False),
        ],
    )
    def test_nor_is_one_whose_operator_would_wait_for_the_old_pod(self, job, labels, resumed):
        requeued = job.merge({"spec": {"suspend": True}}).annotation("moorage.dev/requeued", "preempted")
        old = PodBuilder("old").merge({"metadata": {"labels": labels}}).on("n")
        scene = Scene(node(1).taint(UNREACHABLE), requeued, old)
        scene.change(scene.pod("old"), terminating=True, leaves=30.0)
        scene.now = 1000
        scene.plan()
        assert [bool(desired_edit(job_state)) for job_state in scene.state.jobs.values()] == [resumed]

    def test_an_admitted_job_gives_its_quota_back_if_a_pod_that_has_ended_never_goes(self):
        owner = OwnerBuilder("TFJob", "j", "kubeflow.org/v1").uid("TFJob.kubeflow.org/default/j")
        job, old = tf_job(1).suspend().queue("q"), PodBuilder("j-chief-0").owner(owner).on("n")
        scene = Scene(kueue.roomy(), kueue.queue("q", 9), node(1).taint(UNREACHABLE), job, old)
        scene.change(scene.pod("j-chief-0"), terminating=True, leaves=30.0, finished=True)
        for scene.now, phase in ((89, "ADMITTED"), (90, "WAITING")):
            scene.plan()
            assert scene.state.jobs["default/TFJob/j"].phase.name == phase

    def test_nor_is_it_admitted_and_its_cause_names_the_pod_and_the_node(self):
        owner = OwnerBuilder("TFJob", "j", "kubeflow.org/v1").uid("TFJob.kubeflow.org/default/j")
        job, old = tf_job(1).suspend().queue("q"), PodBuilder("j-chief-0").owner(owner).on("n")
        scene = Scene(kueue.roomy(), kueue.queue("q", 9), node(1).taint(UNREACHABLE), job, old)
        scene.change(scene.pod("j-chief-0"), terminating=True, leaves=30.0)
        scene.now = 90
        scene.plan()
        assert (
            "j-chief-0 on node n cannot finish" in wait_cause(scene.state.jobs["default/TFJob/j"], scene.state).message
        )
        scene.delete(scene.pod("j-chief-0"))
        scene.plan()
        assert scene.state.jobs["default/TFJob/j"].phase.name == "ADMITTED"


class TestAge:
    URGENT = PodBuilder("urgent").requests(cpu=2).priority(9).arrives(100).runs_for(10)

    @pytest.mark.parametrize("first", [batch(2, "first").gang(), batch(2, "first"), tf_job(1, "first")])
    def test_a_preempted_job_keeps_its_place(self, first):
        result = simulate(node(2), first, batch(2, "later").gang().arrives(50), self.URGENT)
        assert (running(result, "first"), started(result, "later")) == (2, {})

    def test_so_does_one_that_its_owner_resumes(self):
        first = batch(2, "first").gang()
        blocker = PodBuilder("blocker").requests(cpu=2).runs_for(100)
        result = simulate(node(2), blocker, first.suspend(), batch(2, "later").arrives(10), first.arrives(20))
        assert (running(result, "first"), started(result, "later")) == (2, {})

    def test_so_does_one_whose_pods_run_one_after_another(self):
        result = simulate(node(1), batch(1, "first").completions(3).runs_for(10), batch(1, "later").arrives(5))
        assert started(result) == {"first-0": 0, "first-1": 10, "first-2": 20, "later-0": 30}

    def test_and_so_does_one_whose_old_pod_has_ended_but_is_not_yet_deleted(self):
        owner = OwnerBuilder("TFJob", "j", "kubeflow.org/v1").uid("TFJob.kubeflow.org/default/j")
        old = PodBuilder("j-chief-0").requests(cpu=1).owner(owner).on("n")
        scene = Scene(kueue.roomy(), kueue.queue("q", 2), node(1), tf_job(1).suspend().queue("q"), old)
        scene.now = 10
        scene.add(kueue.job("later"))
        scene.change(scene.pod("j-chief-0"), terminating=True, leaves=30.0, finished=True)
        scene.plan()
        first = scene.state.jobs["default/TFJob/j"]
        assert (first.phase.name, desired_edit(first)) == ("ADMITTED", None)
        scene.delete(scene.pod("j-chief-0"))
        assert desired_edit(scene.state.jobs["default/TFJob/j"]).reason == "Started"

    def test_a_pod_group_s_age_is_that_of_its_pods_however_often_they_are_made(self):
        def member(name):
            return (
                PodBuilder(name).scheduler("volcano").requests(cpu=2).annotation("scheduling.k8s.io/group-name", name)
            )

        groups = [dialects.volcano_group("first", 1), dialects.volcano_group("later", 1).arrives(10)]
        blocker = PodBuilder("blocker").requests(cpu=2).runs_for(100)
        result = simulate(node(2), blocker, groups, member("later").arrives(10), member("first").arrives(20))
        assert started(result) == {"blocker": 0, "first": 100}


def test_the_room_of_executors_is_freed_when_their_driver_s_bind_is_refused():
    driver = PodBuilder("driver").requests(cpu=1).label(SPARK, "j").label("spark-role", "driver")
    scene = Scene(node(3), spark_application(2), driver)
    assert len(scene.plan()) == 3
    scene.record(BindFailed(Binding("default/driver", scene.pod("driver").uid, "n"), "no", refused=True))
    assert (dict(scene.state.assumed), audit(scene.state, scene.policy)) == ({}, [])
    assert len(scene.plan()) == 3


class TestWhatTheApiServerAdds:
    def test_an_expected_pod_tolerates_the_taint_of_its_extended_resource(self):
        gpus = NodeBuilder("n").allocatable(cpu=8, gpus=1).taint(GPU, "present")
        queue = kueue.queue("q", groups=[kueue.group(GPU, any=1)])
        job = kueue.job("j", cpu=0).requests(gpus=1)
        assert running(simulate(gpus, kueue.flavor(), queue, job)) == 1

    def test_it_goes_where_its_runtime_class_says(self):
        scheduling = {"nodeSelector": {"sandbox": "yes"}, "tolerations": [{"key": "sandbox", "operator": "Exists"}]}
        runtime = kueue.thing("node.k8s.io/v1", "RuntimeClass", "box", handler="box", scheduling=scheduling)
        job = kueue.job("j").template({"spec": {"runtimeClassName": "box"}})
        boxed = node(1, "boxed").label("sandbox", "yes").taint("sandbox").arrives(100)
        result = simulate(kueue.roomy(), kueue.queue("q", 1), runtime, boxed, job)
        assert (result["j-0"].node, result["j-0"].started) == ("boxed", 100)

    def test_a_job_is_admitted_to_the_flavor_that_reaches_its_volume(self):
        nodes = [node(8, zone).label("zone", zone) for zone in "ab"]
        flavors = [kueue.flavor(zone, nodeLabels={"zone": zone}) for zone in "ab"]
        storage = [VolumeBuilder("v", "disk").reached_from("zone", ["b"]), ClaimBuilder("data", "disk").bound_to("v")]
        job = kueue.job("j").template(
            {"spec": {"volumes": [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]}}
        )
        scene = Scene(nodes, flavors, storage, kueue.queue("q", groups=[kueue.group(a=8, b=8)]), job)
        scene.plan()
        assert scene.state.jobs["default/Job/j"].admission_status.grants[0].node_labels == {"zone": "b"}


class TestExclusiveTopology:
    JOB_KEY = "jobset.sigs.k8s.io/job-key"

    @staticmethod
    def racks(**sizes):
        return [node(1, f"{rack}{index}").label("rack", rack) for rack, size in sizes.items() for index in range(size)]

    @staticmethod
    def job_set(replicas, pods):
        made = job_set(replicated("w", replicas, pods)).build()
        made["metadata"]["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
        return made

    def pod(self, job, index):
        """As JobSet's webhook leaves it: the first pod of each Job has the affinity."""
        key = hashlib.sha1(f"default/j-w-{job}".encode()).hexdigest()
        labels = {
            "jobset.sigs.k8s.io/jobset-name": "j",
            "jobset.sigs.k8s.io/replicatedjob-name": "w",
            self.JOB_KEY: key,
        }
        pod = PodBuilder(f"j-w-{job}-{index}").requests(cpu=1).merge({"metadata": {"labels": labels}})

        def term(*expressions):
            listed = [{"key": self.JOB_KEY, **each} for each in expressions]
            own = {"labelSelector": {"matchExpressions": listed}, "topologyKey": "rack", "namespaceSelector": {}}
            return {"requiredDuringSchedulingIgnoredDuringExecution": [own]}

        affinity = {
            "podAffinity": term({"operator": "In", "values": [key]}),
            "podAntiAffinity": term({"operator": "Exists"}, {"operator": "NotIn", "values": [key]}),
        }
        return pod if index else pod.merge({"spec": {"affinity": affinity}})

    @pytest.mark.parametrize("queued", [False, True])
    def test_leaders_start_in_domains_that_have_room_for_their_followers(self, queued):
        made = self.job_set(2, 3)
        scene = Scene(self.racks(a=2, b=3, c=1, d=4), kueue.flavor(), kueue.queue("q", 9))
        made["metadata"]["labels"] = {f"{kueue.K}queue-name": "q"} if queued else {}
        scene.add(made)
        scene.plan()
        scene.add(self.pod(0, 0), self.pod(1, 0))
        racks = {name: place[0] for name, place in scene.plan().items() if "expected" not in name}
        assert sorted(racks.values()) == ["b", "d"]
        scene.add(PodBuilder("other").requests(cpu=1).replicas(9))
        assert len(scene.plan()) == 4
        for job, index in ((1, 2), (0, 1), (1, 1), (0, 2)):
            rack = racks[f"j-w-{job}-0"]
            scene.add(self.pod(job, index).node_selector("rack", rack))
            assert scene.plan()[f"j-w-{job}-{index}"][0] == rack
        assert audit(scene.state, scene.policy) == []

    def test_none_starts_unless_each_job_has_a_domain(self):
        scene = Scene(self.racks(a=6, b=2), self.job_set(2, 3), self.pod(0, 0), self.pod(1, 0))
        assert (scene.plan(), scene.cause("j-w-0-0").reason) == ({}, "Unschedulable")

    @pytest.mark.parametrize("queued", [False, True])
    @pytest.mark.parametrize("kind", ["JobSet", "LeaderWorkerSet"])
    def test_the_simulated_operator_gives_each_group_a_domain(self, kind, queued):
        made = self.job_set(2, 3)
        if kind == "LeaderWorkerSet":
            made = leader_workers(2, 3).build()
            made["metadata"]["annotations"] = {"leaderworkerset.sigs.k8s.io/exclusive-topology": "rack"}
        made["metadata"]["labels"] = {f"{kueue.K}queue-name": "q"} if queued else {}
        result = simulate(self.racks(a=2, b=3, c=1, d=6), kueue.flavor(), kueue.queue("q", 9), made)
        assert "".join(place[0] for _, place in sorted(result.nodes.items())) in ("bbbddd", "dddbbb")

    def test_many_jobs_find_the_few_domains_that_are_whole(self):
        sizes = {f"r{index:02}-": 8 if index % 3 == 2 else 7 for index in range(48)}
        scene = Scene(self.racks(**sizes), self.job_set(16, 8), [self.pod(job, 0) for job in range(16)])
        assert len(scene.plan()) == 16 * 8


class TestPodsThatComeLater:
    @staticmethod
    def mpi(**metadata):
        made = kubeflow(
            "MPIJob", "mpi", "v2beta1", {"launcherCreationPolicy": "WaitForWorkersReady"}, Launcher=1, Worker=2
        )
        made = made.build()
        for spec in made["spec"]["mpiReplicaSpecs"].values():
            spec["template"]["metadata"] = metadata
        return made

    @pytest.mark.parametrize(("cpu", "pods"), [(3, 3), (2, 0)])
    def test_a_launcher_counts_in_a_gang_that_the_templates_name(self, cpu, pods):
        job = self.mpi(labels={"moorage.dev/gang": "g"}, annotations={"moorage.dev/gang-size": "3"})
        assert running(simulate(node(cpu), job)) == pods

    @pytest.mark.parametrize(("cpu", "pods"), [(3, 3), (2, 0)])
    def test_and_in_a_pod_group_with_a_minimum_for_each_task(self, cpu, pods):
        job = self.mpi()
        for task, spec in job["spec"]["mpiReplicaSpecs"].items():
            annotations = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": task.lower()}
            spec["template"] = {
                "metadata": {"annotations": annotations},
                "spec": spec["template"]["spec"] | {"schedulerName": "volcano"},
            }
        group = dialects.volcano_group("g", 3, minTaskMember={"launcher": 1, "worker": 2})
        assert running(simulate(node(cpu), job, group)) == pods

    POOL = kueue.thing(
        "moorage.dev/v1alpha1",
        "Pool",
        "cloud",
        spec={"nodeLabels": {"pool": "cloud"}, "scaling": {"maximum": {"cpu": 9}}},
    )

    @pytest.mark.parametrize(("job", "first"), [(spark_application(2), 1), (None, 2)], ids=["Spark", "MPI"])
    def test_where_a_pool_can_grow_the_first_pods_start_so_that_the_rest_can_ask_for_nodes(self, job, first):
        nodes = [node(first).label("pool", "cloud"), node(8, "new").label("pool", "cloud").arrives(300)]
        result = simulate(nodes, self.POOL, job or self.mpi())
        assert (sorted(started(result).values()), evicted(result)) == ([0] * first + [300] * (3 - first), [])

    def test_not_beyond_the_pool_s_maximum(self):
        assert started(simulate(node(1).label("pool", "cloud"), self.POOL, spark_application(20))) == {}

    def test_without_a_pool_the_wait_says_what_an_autoscaler_cannot_see(self):
        assert "2 of its pods are created only later" in simulate(node(1), spark_application(2))["j-driver-0"].message
