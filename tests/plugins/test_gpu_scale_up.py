"""Which pods ask autoscalers for nodes on behalf of waiting shares."""

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import NewPod, PodKeeper
from moorage.core.release.plan import plan_nodes
from moorage.core.state.keeper_site import ClusterKeeperSite
from tests.support.scene import Scene
from tests.support.shorthand import GPU, gpu_pod, settings

PRODUCT = "nvidia.com/gpu.product"


def share(name, fraction, devices=1):
    return PodBuilder(name).queue("q").gpu_fraction(fraction, devices)


def limited(gpus):
    return QueueBuilder("q").limit(gpus=gpus)


def changes(scene):
    scene.plan()
    state, policy = scene.state, scene.policy
    for keeper in (each for _, each in policy.projectors if isinstance(each, PodKeeper)):
        followed = [key for key, pod in state.pods.items() if keeper.follows(pod)]
        yield from keeper.reconcile(
            ClusterKeeperSite(state, policy.node_selector, followed, lambda: scene.planner.view(state))
        )


def wanted(scene):
    return [each.manifest for each in changes(scene) if isinstance(each, NewPod)]


def requests(*objects, **options):
    return [pod["spec"]["containers"][0]["resources"]["requests"] for pod in wanted(Scene(*objects, **options))]


def gpus(*objects, **options):
    return [int(each[GPU]) for each in requests(*objects, **options)]


def affinity(*objects):
    (pod,) = wanted(Scene(*objects))
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    (term,) = required["nodeSelectorTerms"]
    return [(each["key"], each["operator"], *each["values"]) for each in term["matchExpressions"]]


def full(name, product):
    return [NodeBuilder(name).label(PRODUCT, product).allocatable(gpus=1), gpu_pod(f"on-{name}").on(name)]


@pytest.mark.parametrize(
    ("pods", "asked"),
    [
        (share("p", 0.1).replicas(10), [1]),
        (share("p", 0.6).replicas(3), [1, 1, 1]),
        (share("p", 0.5, devices=2).replicas(2), [2]),
        (PodBuilder("p").queue("q").gpu_memory(6000).replicas(4), [1, 1]),
        (gpu_pod("p").queue("q"), []),
        (share("p", 0.5).gang("g", 2), []),
    ],
)
def test_shares_that_lack_only_nodes_are_packed_into_whole_gpus(pods, asked):
    assert gpus(QueueBuilder("q"), pods) == asked


class TestQuota:
    def test_shares_beyond_the_limit_ask_for_nothing(self):
        assert gpus(limited(2), share("p", 0.5).replicas(20)) == [1, 1]

    def test_tiny_shares_that_cannot_go_together_count_as_whole_gpus(self):
        apart = [share(f"p{at}", 0.001).node_selector("rack", str(at)) for at in range(10)]
        assert (gpus(limited(2), apart), gpus(limited(2), share("wide", 0.001, devices=8))) == ([1, 1], [])

    def test_so_do_those_that_run_alone_on_the_nodes_that_came(self):
        apart = [share(f"p{at}", 0.001).node_selector("rack", str(at)) for at in range(10)]
        came = [NodeBuilder(f"n{at}").label("rack", str(at)).allocatable(gpus=1) for at in range(2)]
        assert (gpus(limited(2), apart, came[0]), gpus(limited(2), apart, came)) == ([1], [])

    def test_the_limit_of_a_parent_binds_its_children_together(self):
        queues = [limited(1), *(QueueBuilder(name).spec(parent="q") for name in "ab")]
        assert gpus(queues, [share(name, 0.1).queue(name) for name in "ab"]) == [1]

    def test_whole_gpus_that_wait_count_too(self):
        apart = [share(f"p{at}", 0.1).node_selector("rack", str(at)) for at in range(3)]
        assert gpus(limited(3), gpu_pod("whole").queue("q").replicas(2), apart) == [1]

    def test_a_gang_asks_for_all_its_gpus_or_for_none(self):
        gang = share("g", 0.6).gang("g", 4).replicas(4)
        assert (gpus(limited(4), gang), gpus(limited(3), gang)) == ([1, 1, 1, 1], [])

    def test_what_a_scalable_pool_has_promised_is_not_counted_twice(self):
        pool = PoolBuilder("cloud", {"pool": "cloud"}).scales_to(gpus=8)
        assert gpus(limited(2), pool, share("p", 0.5).replicas(8)) == [1, 1]
        assert affinity(limited(2), pool, share("p", 0.5)) == [("pool", "In", "cloud")]


@pytest.mark.parametrize(("most", "asked"), [(0, 0), (3, 3)])
def test_each_queue_has_only_so_many_scale_up_pods(most, asked):
    policy = policy_with(config=settings("gpus", maxScaleUpPods=most))
    assert len(gpus(QueueBuilder("q"), share("p", 0.6).replicas(9), policy=policy)) == asked


def test_requests_add_up_only_to_what_a_known_node_has():
    pods, known = share("p", 0.1).requests(cpu=10).replicas(10), NodeBuilder("n").allocatable(cpu=40, gpus=1).cordoned()
    assert [requests(QueueBuilder("q"), pods, nodes)[0]["cpu"] for nodes in ([], known)] == ["10", "32"]


def test_a_model_and_a_size_become_node_affinity():
    nodes = [full("a", "NVIDIA-A100-SXM4-80GB"), full("t", "Tesla-T4")]
    pod = PodBuilder("p").gpu_memory(20_000)
    assert affinity(nodes, pod.annotation("moorage.dev/gpu-model", "a100")) == [
        (PRODUCT, "In", "NVIDIA-A100-SXM4-80GB"),
        ("nvidia.com/gpu.memory", "Gt", "19999"),
    ]
    assert gpus(nodes, pod.annotation("moorage.dev/gpu-model", "h100")) == []


def test_free_replicas_do_not_satisfy_a_scale_up_pod():
    sliced = (
        NodeBuilder("s").label(PRODUCT, "Tesla-T4-SHARED").label("nvidia.com/gpu.replicas", "4").allocatable(gpus=4)
    )
    assert affinity(sliced, full("t", "Tesla-T4"), PodBuilder("p").gpu_fraction(0.5)) == [(PRODUCT, "In", "Tesla-T4")]


def test_another_instance_leaves_it_alone_while_its_share_waits_and_a_release_deletes_it():
    (pod,) = wanted(Scene(QueueBuilder("q"), share("p", 0.5)))
    other = Scene(share("p", 0.5).scheduler("elsewhere"), pod)
    assert list(changes(other)) == []
    assert [(step.target.name, step.action) for step in plan_nodes(other.state, other.policy)] == [
        (pod["metadata"]["name"], "delete")
    ]
    other.delete(other.pod("p"))
    assert [each.name for each in changes(other)] == [pod["metadata"]["name"]]
