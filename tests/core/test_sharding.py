import asyncio
import dataclasses
import time

import msgspec
import pytest
from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, PoolBuilder, QueueBuilder
from moorage.core.control import informer as informer_module
from moorage.core.control.binder import PendingBind
from moorage.core.control.informer import Informer, ShardFilter
from moorage.core.control.state_store import StateStore
from moorage.core.events import Observed
from moorage.core.fold.jobs.desired import desired_edit
from moorage.core.model.objects import NODE, POD
from moorage.core.model.start_terms import StartTerms
from moorage.core.sharding import SHARD, as_seen_by_shard, node_selector_of
from moorage.core.state.cluster import ClusterState
from tests.support.kube import eventually
from tests.support.scene import Scene, decoded, default_policy

SHARDS = ("", "a", "b")


def watching(shard):
    policy = dataclasses.replace(default_policy(), record=replace(default_policy().record, shard=shard))
    state_store = StateStore(ClusterState(), policy, None, time.time)
    return ShardFilter(policy, Informer(state_store, ()), lambda: state_store.state), state_store, policy


def confined(*terms):
    expressions = [{"matchExpressions": [{"key": SHARD, "operator": "In", "values": values}]} for values in terms]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": expressions}}
    return PodBuilder("p").merge({"spec": {"affinity": {"nodeAffinity": required}}})


@pytest.mark.parametrize(
    ("pod", "owner"),
    [
        (PodBuilder("p"), ""),
        (PodBuilder("p").node_selector("zone", "a"), ""),
        (PodBuilder("p").node_selector(SHARD, "a"), "a"),
        (confined(["b"], ["b"]), "b"),
        (confined(["a", "b"]), ""),
        (confined(["a"], ["b"]), ""),
        (confined(["b"]).node_selector(SHARD, "a"), "a"),
    ],
)
def test_each_pod_is_one_shard_s(pod, owner):
    owners = []
    for shard in SHARDS:
        watch, state_store, _ = watching(shard)
        watch.changed(decoded(pod))
        owners += [shard] * len(state_store.state.workloads)
    assert owners == [owner]


@pytest.mark.parametrize("shard", SHARDS)
def test_each_node_is_one_shard_s(shard):
    labels = {SHARD: shard} if shard else {}
    assert [each for each in SHARDS if node_selector_of(watching(each)[2].record).matches(labels)] == [shard]


def test_only_its_own_shard_resumes_a_job():
    job = JobBuilder("j").scheduler().node_selector(SHARD, "a").suspend().annotation("moorage.dev/requeued", "now")
    resuming = []
    for shard in SHARDS:
        watch, state_store, policy = watching(shard)
        decoder = next(each for each in policy.decoders() if each.kind.id == "Job.batch")
        watch.changed(decoder.decode(msgspec.json.encode(job.build())).object)
        resuming += [shard for job_state in state_store.state.jobs.values() if desired_edit(job_state)]
    assert resuming == ["a"]


async def test_a_node_from_another_shard_is_left_alone_for_a_while(monkeypatch):
    monkeypatch.setattr(informer_module, "SETTLING_SECONDS", 0.01)
    watch, state_store, _ = watching("a")
    for node in (NodeBuilder("new").label(SHARD, "a"), NodeBuilder("n"), NodeBuilder("n").label(SHARD, "a")):
        watch.changed(decoded(node, NODE))
    watch.changed(decoded(NodeBuilder("n").label(SHARD, "a").label("later", "x"), NODE))
    assert [state_store.state.nodes[name].unschedulable for name in ("new", "n")] == [False, True]
    await eventually(lambda: asyncio.sleep(0, not state_store.state.nodes["n"].unschedulable))
    assert "later" in state_store.state.nodes["n"].labels


async def test_a_successor_goes_on_leaving_it_alone():
    former, state_store, policy = watching("a")
    moved = decoded(NodeBuilder("n").label(SHARD, "a"), NODE)
    for node in (decoded(NodeBuilder("n"), NODE), moved):
        former.changed(node)
    former.close()
    await (successor := ShardFilter(policy, Informer(state_store, ()), lambda: state_store.state)).listed(NODE, [moved])
    assert (state_store.state.nodes["n"].unschedulable, list(successor.settling)) == (True, ["n"])


def test_a_gang_that_is_half_bound_lets_go_of_a_node_that_is_moved():
    scene = Scene(NodeBuilder("n"), PodBuilder("g").gang("g", 2).replicas(2))
    scene.plan()
    state_store, bind = StateStore(scene.state, scene.policy, None, lambda: 0.0), scene.records[-1].event
    pending = PendingBind(bind, scene.state, informer := Informer(state_store, ()), set())
    assert pending.may_send(bind.bindings[0])
    informer.changed(replace(scene.state.nodes["n"], labels={SHARD: "b"}))
    assert not pending.may_send(bind.bindings[1])


@pytest.mark.parametrize(
    ("queue", "runs_in"),
    [
        (QueueBuilder("q"), ["", "a", "b"]),
        (QueueBuilder("q").limit(cpu=4), [""]),
        (QueueBuilder("q").limit(cpu=4).spec(shard="a"), ["a"]),
        (QueueBuilder("q").spec(budget={"period": "Day", "hours": {"cpu": 24}}, shard="b"), ["b"]),
        (QueueBuilder("q").spec(parent="capped"), [""]),
        (QueueBuilder("q").limit(pool="a", cpu=4), ["", "a", "b"]),
    ],
)
def test_no_quota_is_given_anew_by_each_shard(queue, runs_in):
    def starts_in(shard):
        node, pod = NodeBuilder("n").allocatable(cpu=8), PodBuilder("p").queue("q").requests(cpu=1)
        if shard:
            node, pod = node.label(SHARD, shard), pod.node_selector(SHARD, shard)
        others = PoolBuilder("a", {SHARD: "a"}), QueueBuilder("capped").spec(maxRunning=1)
        return bool(Scene(node, others, queue, pod, policy=watching(shard)[2]).plan())

    assert [shard for shard in SHARDS if starts_in(shard)] == runs_in


def test_a_shard_does_not_charge_the_pods_that_another_has_started():
    scene = Scene(NodeBuilder("n").label(SHARD, "a"), policy=watching("")[2])
    pod = decoded(PodBuilder("p").node_selector(SHARD, "a").on("n"), POD)
    started = replace(pod, terms=StartTerms(queue="default", time_limit=60))
    scene.record(Observed(as_seen_by_shard(started, "", scene.policy.record.scheduler_names)))
    assert scene.state.members[pod.key].membership is None
