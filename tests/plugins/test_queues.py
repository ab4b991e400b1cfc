"""Limits, pools, orders, states and bad queues."""

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder, simulate
from tests.support.scene import Scene
from tests.support.shorthand import GPU, each, evicted, gang, gpu_nodes, gpu_pod, running, started

Q = QueueBuilder("q")
POOLS = [PoolBuilder(model, {"model": model}) for model in ("a100", "h100")]
MIXED = [node.label("model", model) for model in ("a100", "h100") for node in gpu_nodes(2, gpus=4, prefix=model)]


class TestLimits:
    def test_a_parents_limit_binds_its_children_together(self):
        queues = [QueueBuilder("org").limit(gpus=3), *(QueueBuilder(name).spec(parent="org") for name in "ab")]
        result = simulate(gpu_nodes(1), queues, [gpu_pod(name, queue=name).replicas(3) for name in "ab"])
        assert (running(result, "a"), running(result, "b"), result.queues["org"].allocated) == (2, 1, {GPU: "3"})
        assert result["b-2"].message == f"queue org is limited to 3 {GPU}, of which 3 are taken, and 1 more are needed"

    def test_any_resource_can_be_limited(self):
        node = NodeBuilder("n").allocatable({"example.com/licence": 9})
        pods = PodBuilder("p").queue("q").requests({"example.com/licence": 2}).replicas(3)
        assert running(simulate(node, Q.limit({"example.com/licence": 5}), pods)) == 2
        assert running(simulate(node, Q.limit(pods=1), pods)) == 1

    def test_a_gang_over_the_limit_starts_no_member_and_asks_for_no_nodes(self):
        result = simulate(Q.limit(gpus=3), gang("g", 4, queue="q"))
        assert {result[name].reason for name in result.nodes} == {"OverLimit"}

    def test_a_gang_with_members_to_spare_starts_those_that_the_limit_allows(self):
        sizes = {"a": 4, "b": 1, "c": 1}
        members = [gpu_pod(name, gpus, "q").gang("g", 2) for name, gpus in sizes.items()]
        assert set(started(simulate(gpu_nodes(1), Q.limit(gpus=3), members))) == {"b", "c"}

    def test_a_workload_that_fits_no_node_takes_no_quota(self):
        pods = [gpu_pod("wide", 8, "q"), gpu_pod("later", 4, "q").arrives(700).replicas(2)]
        result = simulate(gpu_nodes(3, gpus=4), Q.limit(gpus=8).spec(order="StrictFIFO"), pods)
        assert started(result) == {"later-0": 700, "later-1": 700}

    def test_a_terminating_pod_keeps_its_quota(self):
        scene = Scene(gpu_nodes(1), Q.limit(gpus=1), gpu_pod("old", queue="q").on("n0"), gpu_pod("new", queue="q"))
        scene.change(scene.pod("old"), terminating=True)
        assert scene.plan() == {}
        scene.delete(scene.pod("old"))
        assert scene.plan() == {"new": "n0"}

    def test_default_takes_a_limit_from_an_object_of_its_name(self):
        assert running(simulate(gpu_nodes(1), QueueBuilder("default").limit(gpus=2), gpu_pod("p").replicas(3))) == 2

    def test_raising_a_limit_starts_what_waits_and_lowering_it_kills_nothing(self):
        edits = [Q.limit(gpus=1), Q.limit(gpus=3).arrives(10), Q.limit(gpus=0).arrives(20)]
        result = simulate(gpu_nodes(1), edits, gpu_pod("p", queue="q").replicas(4))
        assert (started(result), evicted(result)) == ({"p-0": 0, "p-1": 10, "p-2": 10}, [])

    def test_deleting_a_queue_kills_nothing_and_holds_back_its_new_work(self):
        scene = Scene(gpu_nodes(1), Q.guarantee(gpus=8), gpu_pod("old", queue="q"))
        scene.plan()
        scene.delete(scene.state.objects("Queue.moorage.dev")["q"])
        scene.add(gpu_pod("new", queue="q"), gpu_pod("other"))
        assert (scene.plan(), scene.evicting()) == ({"other": "n0"}, [])
        assert scene.cause("new").message == "there is no queue 'q'"


class TestPools:
    def test_pods_go_to_whichever_pool_has_quota_left(self):
        queue = Q.limit(pool="a100", gpus=2).limit(pool="h100", gpus=1)
        result = simulate(MIXED, POOLS, queue, gpu_pod("p", queue="q").replicas(4))
        assert sorted(node[:4] for node in result.nodes.values() if node) == ["a100", "a100", "h100"]
        assert result["p-3"].reason == "OverLimit"

    def test_a_gang_is_counted_pod_by_pod_in_each_pool(self):
        queue = Q.limit(pool="a100", gpus=2).limit(pool="h100", gpus=3)
        assert running(simulate(MIXED, POOLS, queue, gang("g", 5, queue="q"))) == 5
        assert simulate(MIXED, POOLS, queue, gang("g", 6, queue="q"))["g-0"].reason == "OverLimit"

    def test_a_wait_for_nodes_in_a_pool_with_quota_is_a_wait_for_nodes(self):
        hog = gpu_pod("hog", 4).node_selector("model", "a100").non_preemptible().replicas(2)
        result = simulate(MIXED, POOLS, Q.limit(pool="h100", gpus=0), hog, gpu_pod("p", queue="q").arrives(1))
        assert result["p"].reason == "Unschedulable"

    def test_a_guarantee_of_one_model_is_reclaimed_there_while_other_models_idle(self):
        queues = [Q.guarantee(pool="h100", gpus=6), QueueBuilder("b")]
        b, q = (gpu_pod(name, queue=name).node_selector("model", "h100") for name in "bq")
        result = simulate(MIXED, POOLS, queues, b.replicas(8), q.arrives(1).replicas(8))
        assert (running(result, "q"), running(result, "b")) == (7, 1)

    def test_a_pools_guarantee_beats_a_cluster_wide_one_there(self):
        queues = [Q.guarantee(pool="h100", gpus=4), QueueBuilder("b").guarantee(gpus=8)]
        b, q = (gpu_pod(name, queue=name).node_selector("model", "h100") for name in "bq")
        assert running(simulate(MIXED, POOLS, queues, b.replicas(8), q.arrives(1).replicas(4)), "q") == 4


class TestOrder:
    def pods(self):
        hog = gpu_pod("hog", 6, "q").runs_for(100)
        return [gpu_nodes(1), hog, gpu_pod("older", 5, "q").arrives(1), gpu_pod("newer", 2, "q").arrives(2)]

    def test_fifo_passes_over_what_does_not_fit(self):
        assert started(simulate(Q, self.pods())) == {"hog": 0, "newer": 2, "older": 100}

    def test_strict_fifo_does_not(self):
        assert started(simulate(Q.spec(order="StrictFIFO"), self.pods())) == {"hog": 0, "older": 100, "newer": 100}

    def test_a_strict_queue_names_who_is_ahead_and_holds_up_no_other_queue(self):
        pods = [gpu_pod("hog", 6, "q"), gpu_pod("older", 5, "q").arrives(1), gpu_pod("newer", 1, "q").arrives(2)]
        result = simulate(gpu_nodes(1), Q.spec(order="StrictFIFO"), pods, gpu_pod("other").arrives(3))
        assert (result["newer"].reason, result["other"].started) == ("WaitingInLine", 3)
        assert "pod default/older is ahead" in result["newer"].message

    @pytest.mark.parametrize(("order", "counts"), [("FIFO", (7, 1)), ("Fair", (4, 4))])
    def test_fair_order_evens_out_elastic_workloads(self, order, counts):
        jobs = [gang(name, 1, queue="q", members=8) for name in "ab"]
        result = simulate(gpu_nodes(1), Q.spec(order=order), jobs)
        assert (running(result, "a"), running(result, "b")) == counts

    def test_a_child_takes_its_parents_order(self):
        queues = [QueueBuilder("org").spec(order="StrictFIFO"), Q.spec(parent="org")]
        assert simulate(queues, self.pods())["newer"].started == 100


class TestAdmission:
    def test_the_cap_counts_workloads_and_not_pods(self):
        first = each(gang("a", 2, queue="q", members=3), lambda pod: pod.runs_for(10))
        result = simulate(gpu_nodes(1), Q.spec(maxRunning=1), first, gang("b", 2, queue="q"), gpu_pod("c", queue="q"))
        assert started(result) == {"a-0": 0, "a-1": 0, "a-2": 0, "b-0": 10, "b-1": 10}
        assert result["c"].reason == "TooManyRunning"

    @pytest.mark.parametrize(("state", "extra"), [("Draining", 10), ("Closed", None)])
    def test_a_draining_queue_lets_running_workloads_grow_and_a_closed_one_does_not(self, state, extra):
        first, second = gang("g", 1, queue="q", members=2)
        queues = [Q.spec(parent="org"), QueueBuilder("org"), QueueBuilder("org").spec(state=state).arrives(5)]
        result = simulate(gpu_nodes(1), queues, first, second.arrives(10), gpu_pod("new", queue="q").arrives(10))
        assert (result["g-0"].finished, result["g-1"].started, result["new"].reason) == (None, extra, "QueueClosed")

    def test_namespaces_submit_by_name_or_by_label(self):
        queue = Q.spec(namespaces=["listed"], namespaceSelector={"matchLabels": {"team": "ml"}})
        labelled = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "labelled", "labels": {"team": "ml"}}}
        pods = [PodBuilder("p", namespace).queue("q") for namespace in ("listed", "labelled", "other")]
        result = simulate(gpu_nodes(1), queue, labelled, pods)
        assert [result[name].reason for name in result.nodes] == [None, None, "NamespaceNotAllowed"]

    def test_non_preemptible_work_cannot_borrow(self):
        firm = gpu_pod("firm", queue="q").non_preemptible().replicas(3)
        result = simulate(gpu_nodes(1), Q.guarantee(gpus=2), firm, gpu_pod("soft", 4, "q"))
        assert [result[name].reason for name in result.nodes] == [None, None, "OverGuarantee", None]
        assert f"has none for {GPU}" in simulate(gpu_nodes(1), Q, firm)["firm-0"].message

    @pytest.mark.parametrize(
        "queue", [Q.guarantee(cpu=1), Q.guarantee(pool="a100", gpus=4)], ids=["of CPU", "in a pool"]
    )
    def test_nor_can_it_hide_behind_another_guarantee(self, queue):
        firm = gpu_pod("firm", 4, "q").requests(cpu=1).non_preemptible()
        assert simulate(MIXED, POOLS, queue, firm)["firm"].reason == "OverGuarantee"
        assert simulate(MIXED, POOLS, queue.guarantee(pool="h100", gpus=4), firm.node_selector("model", "h100"))[
            "firm"
        ].node


BAD_QUEUES = {
    "unknown": ([QueueBuilder("qq")], "there is no queue 'q' (did you mean qq?)"),
    "its own parent": ([Q.spec(parent="q")], "queue q is invalid: its parents form a cycle: q > q"),
    "below a cycle": (
        [Q.spec(parent="x"), QueueBuilder("x").spec(parent="y"), QueueBuilder("y").spec(parent="x")],
        "queue x is invalid: its parents form a cycle: x > y > x",
    ),
    "no parent": ([Q.spec(parent="god")], "queue q is invalid: its parent god does not exist (did you mean good?)"),
    "guarantee above limit": ([Q.guarantee(cpu=2).limit(cpu=1)], "its guarantee of 2 cpu is above its limit of 1 cpu"),
    "lends more than it has": ([Q.guarantee(cpu=1).lending_limit(cpu=2)], "lending limit of 2 cpu is above its guar"),
    "bad quantity": ([Q.limit(memory="4GB")], "spec.limit.memory: '4GB' is not a quantity"),
    "negative": ([Q.guarantee(cpu=-1)], "spec.guarantee.cpu: -1 is negative"),
    "bad duration": ([Q.spec(minRuntime="soon")], "spec.minRuntime: 'soon' is neither seconds nor a duration"),
    "no pool": ([Q.limit(pool="v100", gpus=1)], "there is no pool v100"),
    "no such policy": ([Q.spec(preemption="Often")], "its preemption Often is not one of AcrossQueues, Always"),
    "not a leaf": ([Q, QueueBuilder("leaf").spec(parent="q")], "queue q has children"),
    "too deep": (
        [Q.spec(parent="d39"), *(QueueBuilder(f"d{at}").spec(parent=f"d{at - 1}" if at else "") for at in range(40))],
        "queue d32 is invalid: it is more than 32 levels deep",
    ),
}


@pytest.mark.parametrize(("queues", "message"), BAD_QUEUES.values(), ids=BAD_QUEUES)
def test_a_bad_queue_holds_back_only_its_own_work(queues, message):
    result = simulate(gpu_nodes(1), queues, QueueBuilder("good"), gpu_pod("p", queue="q"), gpu_pod("ok", queue="good"))
    assert (result["p"].reason, result["ok"].node) == ("InvalidQueue", "n0")
    assert message in result["p"].message


def test_a_bad_edit_leaves_running_work_its_guarantee():
    queues = [Q.guarantee(gpus=8), Q.guarantee(gpus=8).limit(cpu="lots").arrives(5), QueueBuilder("b")]
    result = simulate(gpu_nodes(1), queues, gpu_pod("p", queue="q").replicas(8), gpu_pod("b", queue="b").arrives(9))
    assert (evicted(result), result.queues["q"].message[:18]) == ([], "queue q is invalid")


BAD_KEYS = {
    "time limit": (lambda pod: pod.time_limit("1 hour"), "moorage.dev/time-limit: '1 hour' is neither seconds nor"),
    "zero time limit": (lambda pod: pod.time_limit(0), "is not above 0"),
    "endless time limit": (lambda pod: pod.time_limit("9" * 30), "at most 3650d"),
    "topology": (lambda pod: pod.topology(required="my rack"), "'my rack' is not the key of a node label"),
    "preemptible": (lambda pod: pod.annotation("moorage.dev/preemptible", "no"), "neither true nor false"),
    "queue as annotation": (lambda pod: pod.annotation("moorage.dev/queue", "q"), "it must be a label"),
    "limit as label": (lambda pod: pod.label("moorage.dev/time-limit", "1h"), "it must be an annotation"),
    "half preemptible": (lambda pod: pod.non_preemptible(), "disagree on its being preemptible"),
    "two queues": (lambda pod: pod.queue("q"), "disagree on its queue: default, q"),
}


@pytest.mark.parametrize(("spoil", "message"), BAD_KEYS.values(), ids=BAD_KEYS)
def test_a_malformed_key_holds_back_only_its_own_workload(spoil, message):
    first, second = gang("g", 2)
    result = simulate(gpu_nodes(1), Q, first, spoil(second), gpu_pod("ok"))
    assert (result["g-0"].reason, result["ok"].node) == ("InvalidWorkload", "n0")
    assert message in result["g-0"].message
