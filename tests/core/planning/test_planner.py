"""What the planner says, and what it spares itself."""

from types import SimpleNamespace

import pytest

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import (
    ArrayFilter,
    Deferred,
    Depends,
    Filter,
    Refusal,
    hookimpl,
    nobody,
    normalize,
)
from moorage.core.framework.fit_errors import FitError, FitErrors
from moorage.core.nodes import pod_index
from moorage.core.planning.placement import rules as answers
from tests.support.scene import Scene

H = "no nodes with enough resources were found"


def test_field_fault_an_init_container_counts_for_as_long_as_the_pod_runs():
    a = PodBuilder("a").init_container(cpu=6).requests(cpu=1)
    result = simulate(NodeBuilder("n").allocatable(cpu=8), a, PodBuilder("b").requests(cpu=4).arrives(60))
    assert result.nodes == {"a": "n", "b": None}
    assert result.fit_errors("b").by_node["n"].details == (
        "Node didn't have enough resources: CPU cores, requested: 4, used: 6, capacity: 8",
    )


@pytest.mark.parametrize("tolerant", ["a", "b"])
@pytest.mark.parametrize("size", [1, 2])
def test_field_fault_pods_of_one_job_that_differ_in_tolerations_share_no_verdict(tolerant, size):
    pods = [PodBuilder(name).gang("job", size).requests(cpu=1) for name in "ab"]
    pods = [pod.tolerates("gpu") if name == tolerant else pod for name, pod in zip("ab", pods, strict=True)]
    result = simulate(NodeBuilder("plain").allocatable(cpu=1), NodeBuilder("gpu").allocatable(cpu=1).taint("gpu"), pods)
    assert result.nodes == {name: "gpu" if name == tolerant else "plain" for name in "ab"}


def test_order_is_by_priority_then_age_then_name():
    pod = PodBuilder("").requests(cpu=1).runs_for(10)
    waiting = [
        pod.named("a").arrives(2),
        pod.named("c").arrives(1),
        pod.named("b").arrives(1),
        pod.named("d").arrives(3).priority(1),
    ]
    result = simulate(NodeBuilder("n").allocatable(cpu=1), pod.named("first"), waiting)
    assert sorted("abcd", key=lambda name: result[name].started) == list("dbca")


class TestFitErrors:
    def test_with_no_nodes(self):
        assert simulate(PodBuilder("p"))["p"].message == H

    def test_reasons_are_counted_over_nodes_and_detailed_on_demand(self):
        cluster = [NodeBuilder("n1").allocatable(memory="8Gi", gpus=2), NodeBuilder("n2").allocatable(memory="1Gi")]
        result = simulate(
            cluster, PodBuilder("hog").requests(gpus=2).on("n1"), PodBuilder("p").requests(memory="2Gi", gpus=1)
        )
        short = "node(s) didn't have enough resources"
        errors = result.fit_errors("p")

        assert result["p"].message == str(errors) == f"{H}: 1 {short}: memory. \n2 {short}: GPUs."
        assert errors.by_node["n1"].refusals == (Refusal(f"{short}: GPUs", eviction_helps=True, plugin="resources"),)
        assert not any(refusal.eviction_helps for refusal in errors.by_node["n2"].refusals)
        assert (
            str(errors.by_node["n2"])
            == f"Pod default/p cannot be scheduled on node n2. reasons: {short}: memory. \n{short}: GPUs"
        )
        assert errors.detailed() == (
            "\n<n1>: Node didn't have enough resources: GPUs, requested: 1, used: 2, capacity: 2."
            "\n<n2>: Node didn't have enough resources: memory, requested: 2Gi, used: 0, capacity: 1Gi, "
            "Node didn't have enough resources: GPUs, requested: 1, used: 0, capacity: 0."
            f"\n{H}."
        )

    def test_items_are_sorted_as_text(self):
        by_node = {str(n): FitError("p", str(n), (Refusal("a" if n < 2 else "b"),), ()) for n in range(12)}
        assert str(FitErrors(by_node, header="stuck")) == "stuck: 10 b. \n2 a."

    def test_a_message_is_bounded_however_many_reasons_there_are(self):
        result = simulate([NodeBuilder(f"n{index}").taint("own", str(index)) for index in range(25)], PodBuilder("p"))
        assert result["p"].message.endswith("and 5 rarer reasons.")

    def test_pods_that_order_their_requests_differently_get_the_same_detail(self):
        node = NodeBuilder("n")
        pods = [PodBuilder("a").requests(cpu=1, gpus=1), PodBuilder("b").requests(gpus=1, cpu=1)]
        result = simulate(node, pods)
        assert result.fit_errors("a").by_node["n"].refusals == result.fit_errors("b").by_node["n"].refusals


@pytest.mark.parametrize(
    ("scores", "plain", "reverse"),
    [([2, 5, 7], [28, 71, 100], [72, 29, 0]), ([0, 0], [0, 0], [100, 100]), ([-4, -2, 0], [0, 50, 100], [100, 50, 0]),
     ([2**61, 2**62], [50, 100], [50, 0]), ([], [], [])],
)  # fmt: skip
def test_normalize(scores, plain, reverse):
    assert normalize(scores, top=100).tolist() == plain
    assert normalize(scores, top=100, reverse=True).tolist() == reverse


class TestRuleCache:
    def spied(self, *objects, **declared):
        asked = []
        spy = Filter(lambda pod, info, view: asked.append(info.node.name), **declared)
        policy = policy_with({"order": ["spy"]}, {"spy": SimpleNamespace(moorage_filters=hookimpl(lambda: [spy]))})
        return Scene([NodeBuilder(name).allocatable(cpu=1) for name in "xy"], *objects, policy=policy), asked

    @pytest.mark.parametrize(
        ("declared", "again"),
        [
            ({"reads": ("requests",), "depends": Depends.NODE}, []),
            ({"reads": ("requests",), "depends": Depends.LOAD}, ["x"]),
            ({"reads": ("requests",), "depends": Depends.TOPOLOGY}, ["x", "y"]),
            ({"reads": ("name",), "depends": Depends.NODE}, ["x", "y"]),
            ({"depends": Depends.NODE}, ["x", "y"]),
            ({"reads": ()}, ["x", "y"]),
        ],
    )
    def test_a_rule_is_asked_again_only_about_what_it_depends_on(self, declared, again):
        scene, asked = self.spied(PodBuilder("p").replicas(2), **declared)
        scene.plan()
        assert asked == ["x", "y", *again]

    def test_answers_outlive_the_coming_and_going_of_other_nodes(self):
        scene, asked = self.spied(PodBuilder("a"), reads=(), depends=Depends.NODE)
        scene.plan()
        scene.delete(scene.state.nodes["x"])
        scene.add(NodeBuilder("w"), PodBuilder("b"))
        scene.plan()
        assert asked == ["x", "y", "w"]

    def test_a_backlog_that_cannot_run_costs_one_try_and_only_when_room_frees(self):
        tried = []

        def spy(pod, nodes, view):
            tried.append(pod.name)
            return []

        rule = ArrayFilter(spy, reads=(), depends=Depends.TOPOLOGY, helped_by=nobody)
        policy = policy_with(plugins={"spy": SimpleNamespace(moorage_filters=hookimpl(lambda: [rule]))})
        indexed = [PodBuilder(f"big-{index}").requests(cpu=9).label("index", str(index)) for index in range(200)]
        scene = Scene(NodeBuilder("n").allocatable(cpu=4), indexed, policy=policy)
        scene.plan()
        tried.clear()

        scene.add(PodBuilder("small").requests(cpu=1))
        scene.plan()
        assert tried == ["small"]
        scene.finish("small")
        scene.plan()
        assert tried == ["small"], "the room that it left is too little to be worth a try"
        scene.add(NodeBuilder("tainted").allocatable(cpu=9).taint("no"))
        scene.plan()
        assert set(tried) == {"small", "big-0"}

    @pytest.mark.parametrize(
        "waiting",
        [PodBuilder("w").requests(cpu=2).gang("g", 2).replicas(2), PodBuilder("w").host_port(80)],
        ids=["a gang", "a pod"],
    )
    def test_what_would_fit_no_empty_cluster_is_not_tried_when_a_pod_ends(self, waiting):
        daemon = PodBuilder("daemon").requests(cpu=1).host_port(80).owner(OwnerBuilder("DaemonSet", "d", "apps/v1"))
        daemon = daemon.scheduler("default-scheduler").on("n")
        scene = Scene(NodeBuilder("n").allocatable(cpu=4), daemon, PodBuilder("passing").on("n"), waiting)
        assert scene.plan() == {}
        scene.finish("passing")
        assert scene.planner.up_next(scene.state, scene.now) is None
        scene.finish("daemon")
        assert set(scene.plan().values()) == {"n"}

    @pytest.mark.parametrize("config", [None, {"plugins": {"admission": {"enabled": False}}}])
    def test_a_namespace_with_new_labels_can_make_a_stuck_gang_fit(self, config):
        def namespace(tier):
            return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team", "labels": {"tier": tier}}}

        selectors = {"labelSelector": {}, "namespaceSelector": {"matchLabels": {"tier": "apart"}}}
        terms = {"requiredDuringSchedulingIgnoredDuringExecution": [selectors | {"topologyKey": "rack"}]}
        pod = PodBuilder("w", "team").requests(cpu=1).merge({"spec": {"affinity": {"podAntiAffinity": terms}}})
        node, hog = NodeBuilder("n").allocatable(cpu=4).label("rack", "1"), PodBuilder("hog").requests(cpu=4).on("n")
        scene = Scene(node, hog, namespace("apart"), pod.gang("g", 2).replicas(2), policy=policy_with(config))
        scene.plan()
        assert len(scene.state.stuck) == 2
        scene.add(namespace("together"))
        scene.plan()
        scene.finish("hog")
        assert list(scene.plan().values()) == ["n", "n"]

    def test_pods_parked_together_part_ways_when_a_label_comes_to_matter(self):
        pods = [PodBuilder(name).label("colour", name).requests(cpu=1) for name in ("blue", "red")]
        scene = Scene(NodeBuilder("n").allocatable(cpu=1), PodBuilder("hog").requests(cpu=1).on("n"), pods)
        scene.plan()
        scene.add(PodBuilder("picky").on("n").anti_affinity({"colour": "blue"}))
        scene.finish("hog")
        assert scene.plan() == {"red": "n"}

    def test_full_caches_change_no_decision(self, monkeypatch):
        cluster = [NodeBuilder(f"n{index}").allocatable(cpu=20) for index in range(5)]
        apps = [
            PodBuilder(f"p{index:02}").label("app", str(index % 4)).requests(cpu=f"{900 + index % 7}m")
            for index in range(40)
        ]
        pods = [pod.spread({"app": str(index % 4)}) for index, pod in enumerate(apps)]
        roomy = simulate(cluster, pods).nodes
        monkeypatch.setattr(answers, "_MOST_COLUMNS", 2)
        monkeypatch.setattr(pod_index, "_MOST_MOVES", 2)
        assert simulate(cluster, pods).nodes == roomy
        monkeypatch.setattr(pod_index, "_MOST_QUERIES", 1)
        assert simulate(cluster, pods).nodes == roomy


def test_a_deferred_workload_sets_a_timer_and_is_tried_when_it_is_due():
    scene = Scene(NodeBuilder("n"), PodBuilder("p"))
    scene.record(Deferred("default/pod/p", 5))
    assert (scene.plan(), scene.planner.next_timer) == ({}, 5)
    scene.now = 5
    assert (scene.plan(), scene.planner.next_timer) == ({"p": "n"}, None)


@pytest.mark.parametrize("change", ["a pod leaves", "a node comes", "it changes"])
def test_a_costly_workload_keeps_its_turn_for_room_that_frees_during_its_backoff(change):
    pod = PodBuilder("urgent").requests(cpu=2)
    scene = Scene(NodeBuilder("n").allocatable(cpu=2), pod.named("hog").on("n"), pod.priority(9), pod.named("meek"))
    scene.plan()
    scene.record(Deferred("default/pod/urgent", 30, costly=True))
    scene.add(PodBuilder("tiny"))
    assert (scene.plan(), scene.planner.next_timer) == ({"tiny": "n"}, 30)
    if change == "a pod leaves":
        scene.finish("hog")
    else:
        scene.add(NodeBuilder("m").allocatable(cpu=2) if change == "a node comes" else pod.requests(cpu=0))
    assert list(scene.plan()) == ["urgent"]


def test_one_planner_serves_a_fork_and_then_the_original_again():
    scene = Scene(NodeBuilder("n").allocatable(cpu=1), PodBuilder("p").requests(cpu=2))
    scene.plan()
    original = scene.state
    scene.add(NodeBuilder("large").allocatable(cpu=2))
    assert scene.plan() == {"p": "large"}
    assert scene.planner.decide(original, 0) is None
