"""Nothing that a tenant writes on its own pods lifts its quota, or keeps another queue from its guarantee."""

import pytest

from moorage.adapters.testing import OwnerBuilder, PodBuilder, PoolBuilder, QueueBuilder, simulate
from tests.support.scene import Scene
from tests.support.shorthand import GPU, budget, evicted, gang, gpu_nodes, gpu_pod, running

QUEUES = [QueueBuilder("owner").guarantee(gpus=8), QueueBuilder("borrower")]
BORROWED = gpu_pod("borrowed", 8, "borrower")
RECLAIM = gpu_pod("reclaim", 8, "owner").arrives(100)


def edit(scene, name, labels=None, annotations=None):
    """Confirm the pod's bind, and set these keys. None removes one."""
    pod = scene.pod(name)
    labels, annotations = (
        {key: value for key, value in {**old, **(new or {})}.items() if value is not None}
        for old, new in ((pod.labels, labels), (pod.annotations, annotations))
    )
    scene.change(pod, node=pod.node or scene.state.assumed[pod.key], labels=labels, annotations=annotations)


class TestEditsAfterTheStart:
    @pytest.mark.parametrize("label", ["other", None])
    def test_a_running_pod_stays_in_its_queue(self, label):
        queues = QueueBuilder("mine").limit(gpus=4), QueueBuilder("other")
        scene = Scene(gpu_nodes(2), queues, gpu_pod("p", 4, "mine").replicas(2))
        assert list(scene.plan()) == ["p-0"]
        edit(scene, "p-0", labels={"moorage.dev/queue": label})
        assert (scene.plan(), scene.cause("p-1").reason) == ({}, "OverLimit")

    def test_a_running_pod_stays_preemptible(self):
        scene = Scene(gpu_nodes(1), QUEUES, BORROWED)
        scene.plan()
        edit(scene, "borrowed", annotations={"moorage.dev/preemptible": "false"})
        scene.add(gpu_pod("reclaim", 8, "owner"))
        scene.plan()
        assert scene.evicting() == ["borrowed"]

    @pytest.mark.parametrize(("limit", "ends"), [("10h", 100), (None, 100), ("never", 100), ("50", 50)])
    def test_a_time_limit_may_only_be_shortened(self, limit, ends):
        scene = Scene(gpu_nodes(1), gpu_pod("p").time_limit(100))
        scene.plan()
        edit(scene, "p", annotations={"moorage.dev/time-limit": limit})
        for scene.now, evicting in ((ends - 1, []), (ends, ["p"])):
            scene.plan()
            assert scene.evicting() == evicting


class TestBorrowedWorkIsTakenBack:
    @pytest.mark.parametrize(
        "guarded",
        [
            [BORROWED.owner(OwnerBuilder("DaemonSet", "made-up", "apps/v1"))],
            [BORROWED.owner(OwnerBuilder("Node", "n0"))],
            [BORROWED.priority(2_000_001_000)],
            [BORROWED.label("app", "x"), budget({"app": "x"}, maxUnavailable=0)],
            [BORROWED.label("a", "1").label("b", "2"), *(budget({k: v}, minAvailable=0) for k, v in ("a1", "b2"))],
        ],
        ids=["a DaemonSet", "a node", "a system priority", "a disruption budget", "two of those"],
    )
    def test_whatever_it_claims_to_be(self, guarded):
        result = simulate(gpu_nodes(1), QUEUES, guarded, RECLAIM)
        assert (evicted(result), result["reclaim"].node) == (["borrowed"], "n0")

    def test_a_disruption_budget_steers_the_choice(self):
        guarded = gpu_pod("guarded", 8, "borrower").label("app", "x").arrives(99), budget({"app": "x"}, minAvailable=1)
        assert evicted(simulate(gpu_nodes(2), QUEUES, BORROWED, guarded, RECLAIM)) == ["borrowed"]

    def test_a_disruption_budget_still_stops_a_higher_priority(self):
        guarded = BORROWED.label("app", "x"), budget({"app": "x"}, minAvailable=1)
        assert (
            evicted(simulate(gpu_nodes(1), QUEUES, guarded, gpu_pod("urgent", 8, "borrower").priority(9).arrives(1)))
            == []
        )

    @pytest.mark.parametrize(("spec", "wait"), [({}, 600), ({"maxGracePeriod": "1m"}, 60)])
    def test_its_grace_period_is_capped(self, spec, wait):
        queues = QUEUES[0], QueueBuilder("borrower").spec(**spec)
        assert simulate(gpu_nodes(1), queues, BORROWED.grace(86_400), RECLAIM)["reclaim"].started == 100 + wait

    def test_so_is_the_grace_period_at_its_time_limit(self):
        pods = BORROWED.grace(86_400).time_limit(50), gpu_pod("next", 8, "borrower").arrives(1)
        assert simulate(gpu_nodes(1), QUEUES, pods)["next"].started == 650

    @pytest.mark.parametrize(
        ("queues", "wait"),
        [([QueueBuilder("default")], 600), ([QueueBuilder("default").guarantee(gpus=8)], 3000), ([], 3000)],
    )
    def test_in_its_own_queue_only_a_borrowers_is(self, queues, wait):
        result = simulate(
            gpu_nodes(1), queues, gpu_pod("slow", 8).grace(3000), gpu_pod("urgent", 8).priority(9).arrives(1)
        )
        assert result["urgent"].started == 1 + wait

    def test_one_safe_member_does_not_protect_its_gang(self):
        queues = QUEUES[0], QueueBuilder("borrower").guarantee(cpu=1)
        safe = PodBuilder("safe").queue("borrower").gang("g", 2).requests(cpu=1).non_preemptible().arrives(5)
        result = simulate(gpu_nodes(1), queues, gang("g", 2, 4, "borrower"), safe, RECLAIM)
        assert result["reclaim"].node == "n0"

    def test_nor_does_a_member_within_another_queues_guarantee(self):
        pods = gpu_pod("anchor", 1, "mine"), gpu_pod("borrowed", 7, "borrower")
        scene = Scene(gpu_nodes(1), QueueBuilder("owner").guarantee(gpus=7), QUEUES[1], pods)
        scene.add(QueueBuilder("mine").guarantee(gpus=1))
        for name in scene.plan():
            edit(scene, name, {"moorage.dev/gang": "g"}, {"moorage.dev/gang-size": "2"})
        scene.add(gpu_pod("reclaim", 7, "owner"))
        scene.plan()
        assert scene.evicting() == ["anchor", "borrowed"]

    def test_a_launcher_that_borrows_cpu_does_not_condemn_workers_within_their_guarantee(self):
        queues = QueueBuilder("other"), QueueBuilder("borrower").guarantee(gpus=8)
        launcher = PodBuilder("launcher").queue("borrower").gang("g", 3).requests(cpu=60)
        workers = [pod.gang("g", 3) for pod in gang("g", 2, 4, "borrower")]
        fair = PodBuilder("fair").queue("other").requests(cpu=2).arrives(100).replicas(20)
        result = simulate(gpu_nodes(1), queues, launcher, workers, fair)
        assert evicted(result) == []


class TestTheDefaultQueue:
    GREEDY = gpu_pod("greedy", 8).non_preemptible()

    def test_it_takes_anything_where_there_are_no_queues(self):
        assert simulate(gpu_nodes(1), self.GREEDY)["greedy"].node == "n0"

    def test_it_takes_no_non_preemptible_work_beside_a_guarantee(self):
        result = simulate(gpu_nodes(1), QUEUES, self.GREEDY, RECLAIM)
        assert (result["greedy"].reason, result["reclaim"].started) == ("OverGuarantee", 100)

    def test_a_namespace_that_requires_a_queue_cannot_name_it(self):
        pod = gpu_pod("p", queue="default")
        metadata = {"name": "default", "labels": {"moorage.dev/require-queue": "true"}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        assert simulate(gpu_nodes(1), QUEUES, namespace, pod)["p"].reason == "NamespaceNotAllowed"


class TestServices:
    QUEUE = QueueBuilder("serving").guarantee(gpus=4)

    def replicas(self, replica_set, count):
        pod = gpu_pod(replica_set, 2, "serving").non_preemptible()
        return pod.owner(OwnerBuilder("ReplicaSet", replica_set, "apps/v1")).replicas(count)

    def test_a_deployment_rolls_out_at_its_guarantee(self):
        new = [pod.arrives(10) for pod in self.replicas("web-b", 3)]
        result = simulate(gpu_nodes(2), self.QUEUE, self.replicas("web-a", 2), new)
        assert (running(result, "web-b"), result["web-b-2"].reason) == (2, "OverGuarantee")

    def test_another_deployment_gains_nothing_by_that(self):
        result = simulate(
            gpu_nodes(2), self.QUEUE, self.replicas("web-a", 2), self.replicas("other-b", 1)[0].arrives(10)
        )
        assert result["other-b-0"].reason == "OverGuarantee"

    def test_a_rollout_that_never_ends_does_not_keep_what_it_borrowed(self):
        new = [pod.arrives(10) for pod in self.replicas("web-b", 2)]
        queues = self.QUEUE, QueueBuilder("owner").guarantee(gpus=4)
        result = simulate(gpu_nodes(1), queues, self.replicas("web-a", 2), new, gpu_pod("back", 4, "owner").arrives(99))
        assert (evicted(result), result["back"].node) == (["web-b-0", "web-b-1"], "n0")

    def test_a_gpu_model_reaches_the_guarantee_in_its_pool(self):
        labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
        node = gpu_nodes(1)[0].label(*next(iter(labels.items())))
        queue = QueueBuilder("serving").guarantee(pool="h100", gpus=2)
        pod = gpu_pod("p", 2, "serving").non_preemptible().annotation("moorage.dev/gpu-model", "H100")
        assert running(simulate(node, PoolBuilder("h100", labels), queue, pod.replicas(2))) == 1


@pytest.mark.parametrize(
    ("queues", "warning"),
    [
        ([QueueBuilder("q").limit({"nvidia.com/gpus": 4})], f"no node offers nvidia.com/gpus (did you mean {GPU}?)"),
        (
            [QueueBuilder("q").guarantee(gpus=9)],
            f"all queues together are guaranteed 9 {GPU}, and the nodes offer 8 {GPU}",
        ),
        (
            [QueueBuilder("q").limit(gpus=2), QueueBuilder("child").guarantee(gpus=4).spec(parent="q")],
            f"its children are guaranteed 4 {GPU}, above its limit of 2 {GPU}",
        ),
    ],
)
def test_a_doubtful_queue_is_flagged(queues, warning):
    (status,) = (each.body for each in simulate(gpu_nodes(1), queues).patches if each.name == "q" and each.status)
    assert status["warnings"] == [warning]
