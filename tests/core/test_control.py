"""The parts of the controller that need no API server."""

import asyncio
import itertools
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import JobBuilder, NodeBuilder, PodBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import (
    NODE,
    POD,
    Bind,
    BindFailed,
    Deferred,
    Evict,
    Filter,
    Grouper,
    Order,
    Refusal,
    Started,
    Subscriber,
    System,
    hookimpl,
)
from moorage.core.config import LogConfig
from moorage.core.control import informer as informer_module
from moorage.core.control import planning_loop
from moorage.core.control import state_store as state_store_module
from moorage.core.control.binder import PendingBind
from moorage.core.control.dispatcher import Dispatcher
from moorage.core.control.eviction import Eviction
from moorage.core.control.informer import Informer, SchedulerConflictDetector
from moorage.core.control.log_writer import LogWriter
from moorage.core.control.planning_loop import PlanningLoop
from moorage.core.control.state_store import Listeners, StateStore, Subscribers
from moorage.core.planning import planner
from moorage.core.planning.planner import Planner
from moorage.core.replay import Replay
from moorage.core.state.cluster import ClusterState
from tests.support.kube import eventually
from tests.support.scene import Scene, decoded, default_policy
from tests.support.shorthand import gang, gpu_nodes, gpu_pod


@pytest.fixture
def store(tmp_path):
    with SqliteStore.for_writing(tmp_path, LogConfig(retention=80)) as store:
        yield store


def recording(state, policy, store, clock):
    return StateStore(state, policy, LogWriter(store, policy), clock, Listeners(None, Subscribers(policy)))


async def written(state_store, *events):
    for event in events:
        state_store.record(event)
    durable = asyncio.Event()
    state_store.when_durable(durable.set)
    await durable.wait()


async def test_time_never_runs_backwards_and_snapshots_fall_due(store):
    clock = iter([100, 50, 200])
    state_store = recording(ClusterState(), default_policy(), store, lambda: next(clock))
    writing = asyncio.create_task(state_store.run())
    await written(state_store, *[Deferred("w", 1)] * 3)
    state_store.close()
    await writing
    assert [record.time for record in store.records(after=0)] == [100, 100, 200]
    assert store.checkpoints() == [(3, 200)]


async def test_a_stuck_or_failing_subscriber_holds_up_neither_the_log_nor_other_subscribers(store, monkeypatch, caplog):
    monkeypatch.setattr(state_store_module, "MOST_BEHIND", 5)
    release, heard = threading.Event(), []
    feeds = [Subscriber(lambda record: release.wait()), Subscriber(lambda record: heard.append(record.seq) or 1 // 0)]
    policy = policy_with(plugins={"feeds": SimpleNamespace(moorage_subscribers=hookimpl(lambda: feeds))})
    state_store = recording(ClusterState(), policy, store, time.time)
    writing = asyncio.create_task(state_store.run())
    for count in range(1, 11):
        await written(state_store, Deferred("w", 1))
        await eventually(lambda count=count: asyncio.sleep(0, len(heard) == count), every=0.001)
    release.set()
    state_store.close()
    await writing

    assert heard == list(range(1, 11))
    assert caplog.messages.count("a subscriber lags and misses records") == 1


async def test_a_workload_that_is_costly_to_retry_is_deferred_and_the_log_still_replays(store, monkeypatch):
    monkeypatch.setattr(planning_loop, "_COSTLY_SECONDS", 0)
    never = Filter(lambda pod, info, view: Refusal("no"), when=lambda pod: pod.name == "costly")
    policy = policy_with(plugins={"slow": SimpleNamespace(moorage_filters=hookimpl(lambda: [never]))})
    state_store = recording(ClusterState(), policy, store, lambda: 0.0)
    informer = Informer(state_store, kinds=())
    loop = PlanningLoop(Planner(policy), state_store, informer, Dispatcher(state_store))
    writing, planning = asyncio.create_task(state_store.run()), asyncio.create_task(loop.run())
    monkeypatch.setattr(planning_loop, "_BACKOFF_PER_SECOND_SPENT", 10**9)

    await written(
        state_store, *(record.event for record in Scene(NodeBuilder("n"), PodBuilder("costly"), policy=policy).records)
    )
    informer.changed(decoded(PodBuilder("later")))
    await eventually(lambda: asyncio.sleep(0, state_store.state.assumed))
    planning.cancel()
    state_store.close()
    await writing

    events = [record.event for record in store.records(after=0)]
    deferred = [(event.workload, event.costly) for event in events if isinstance(event, Deferred)]
    assert deferred == [("default/pod/costly", True)]
    assert {Started, Bind} <= set(map(type, events))
    assert Replay(store, lambda _: policy).verify().mismatches == []


async def test_costly_changes_to_a_suspended_job_are_taken_in_at_a_pace_and_only_the_last_counts(monkeypatch):
    monkeypatch.setattr(informer_module, "_COSTLY_SECONDS", -1)
    informer = Informer(state_store := StateStore(ClusterState(), default_policy(), None, time.time), kinds=())
    decoder = next(each for each in default_policy().decoders() if each.kind.id == "Job.batch")

    def sized(pods, name="j", namespace="a"):
        job = JobBuilder(name, namespace).parallelism(pods).completions(pods).suspend()
        return decoder.decode(msgspec.json.encode(job.build())).object

    def sizes():
        return {key: each.job.roles[0].count for key, each in state_store.state.objects("Job.batch").items()}

    for job in (sized(201), sized(202), sized(203), sized(300, "gone"), sized(2, "small"), sized(400, namespace="b")):
        informer.changed(job)
    informer.deleted(sized(300, "gone"))
    assert sizes() == {"a/j": 201, "a/small": 2, "b/j": 400}
    await eventually(lambda: asyncio.sleep(0, not informer.throttle.waiting))
    assert (sizes(), state_store.state.seq) == ({"a/j": 203, "a/small": 2, "b/j": 400}, 5)


async def test_a_fault_in_the_planner_costs_only_the_workload_that_met_it(store, monkeypatch, caplog):
    def run_cycle(ctx, unharmed=planner.run_cycle):
        if ctx.pending.workload.name == "a":
            raise ValueError("a fault")
        return unharmed(ctx)

    monkeypatch.setattr(planner, "run_cycle", run_cycle)
    scene = Scene(NodeBuilder("n"), PodBuilder("a"), PodBuilder("b"))
    state_store = recording(scene.state, scene.policy, store, lambda: 0.0)
    informer = Informer(state_store, kinds=())
    loop = PlanningLoop(scene.planner, state_store, informer, Dispatcher(state_store))
    planning = asyncio.create_task(loop.run())
    await eventually(lambda: asyncio.sleep(0, state_store.state.assumed))
    planning.cancel()
    assert (list(state_store.state.assumed), list(state_store.state.deferrals)) == (["default/b"], ["default/pod/a"])
    assert caplog.text.count("ValueError: a fault") == 1


async def test_a_cluster_that_changes_faster_than_its_backlog_is_retried_still_gets_to_new_pods(store, monkeypatch):
    """One step a turn, and after every turn a change that wakes the whole backlog."""
    monkeypatch.setattr(planning_loop, "_TURN_SECONDS", 0)
    backlog = [PodBuilder(f"a{index}").affinity({"absent": str(index)}) for index in range(20)]
    scene = Scene(NodeBuilder("n"), PodBuilder("busy").on("n"), backlog)
    scene.plan()
    state_store = recording(scene.state, scene.policy, store, lambda: 0.0)
    informer = Informer(state_store, kinds=())
    loop = PlanningLoop(scene.planner, state_store, informer, Dispatcher(state_store))
    planning = asyncio.create_task(loop.run())

    informer.changed(decoded(PodBuilder("z")))
    for beat in range(100):
        informer.changed(replace(scene.pod("busy"), annotations={"beat": str(beat)}))
        await asyncio.sleep(0)
    assert dict(state_store.state.assumed) == {"default/z": "n"}

    planning.cancel()
    await asyncio.wait([planning])
    assert state_store.state.pods["default/busy"].annotations == {"beat": "99"}, "what was held back is not lost"


@pytest.mark.parametrize("wide", [None, QueueBuilder("q")], ids=["first look", "queue"])
async def test_the_loop_turns_while_the_planner_catches_up_with_a_large_cluster(store, monkeypatch, wide):
    monkeypatch.setattr(planner, "_MANY_PODS", 2)
    entered, go_on = threading.Event(), threading.Event()
    slow = Order(lambda workload: entered.set() or go_on.wait(30))
    policy = policy_with(plugins={"slow": SimpleNamespace(moorage_orders=hookimpl(lambda: [slow]))})
    scene = Scene(PodBuilder("a").replicas(3), policy=policy)
    if wide:
        go_on.set()
        scene.plan()
        scene.add(wide)
        entered.clear()
        go_on.clear()
    scene.add(NodeBuilder("n") if wide is None else [])
    state_store, informer = controlling(scene, store)
    loop = PlanningLoop(scene.planner, state_store, informer, Dispatcher(state_store))
    planning = asyncio.create_task(loop.run())

    await eventually(lambda: asyncio.sleep(0, entered.is_set()))
    assert (loop.view(), len(state_store.state.assumed)) == (None, 0)
    informer.changed(decoded(NodeBuilder("late"), NODE))
    go_on.set()
    await eventually(lambda: asyncio.sleep(0, len(state_store.state.assumed) == 3))
    assert "late" in [info.node.name for info in loop.view().nodes]
    planning.cancel()


async def test_the_loop_turns_while_the_indexes_are_rebuilt(store):
    threads = set()
    spy = Grouper(lambda pod: threads.add(threading.current_thread()))
    policy = policy_with(plugins={"spy": SimpleNamespace(moorage_groupers=hookimpl(lambda: [spy]))})
    state_store, _ = controlling(Scene(PodBuilder("a"), policy=policy), store)
    threads.clear()
    await state_store.begin(Started(policy.record))
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def controlling(scene, store, clock=lambda: 0.0):
    state_store = recording(scene.state, scene.policy, store, clock)
    return state_store, Informer(state_store, kinds=())


async def test_more_costly_workloads_than_can_back_off_at_once_are_each_tried_once(store, monkeypatch):
    for setting in ("_COSTLY_SECONDS", "_TURN_SECONDS"):
        monkeypatch.setattr(planning_loop, setting, 0)
    asked = []
    never = Filter(lambda pod, info, view: asked.append(pod.name) or Refusal("no"), when=lambda pod: pod.name != "z")
    policy = policy_with(
        {"plugins": {"reservation": {"enabled": False}}},
        {"slow": SimpleNamespace(moorage_filters=hookimpl(lambda: [never]))},
    )
    scene = Scene(NodeBuilder("n"), PodBuilder("a").replicas(5), policy=policy)
    scene.plan()
    # Each reading of the clock ends every backoff.
    state_store, informer = controlling(scene, store, clock=itertools.count(step=1000).__next__)
    planning = asyncio.create_task(PlanningLoop(Planner(policy), state_store, informer, Dispatcher(state_store)).run())
    asked.clear()
    for _ in range(50):
        await asyncio.sleep(0)
    assert len(asked) == 5

    informer.changed(decoded(PodBuilder("z").priority(-1)))
    await eventually(lambda: asyncio.sleep(0, state_store.state.assumed), seconds=5)
    planning.cancel()


class TestPendingBind:
    node = NodeBuilder("n").allocatable(cpu=4)
    foreign = decoded(PodBuilder("foreign").scheduler("other").requests(cpu=1).on("n"))

    def pending_binds(self, store, *objects):
        scene, unsent = Scene(*objects), set()
        decisions = list(scene.planner.plan(scene.state, 0))
        scene.state = decisions[-1][0]
        state_store, informer = controlling(scene, store)
        pending_binds = [
            (PendingBind(record.event, state, informer, unsent), record.event.bindings) for state, record in decisions
        ]
        return state_store, informer, pending_binds

    def test_it_sees_changes_that_are_held_back_from_the_planner(self, store):
        state_store, informer, [(pending, (binding,))] = self.pending_binds(
            store, self.node, PodBuilder("p").requests(cpu=4)
        )
        with informer.delaying_events():
            informer.changed(self.foreign)
            assert "default/foreign" not in state_store.state.pods
            assert not pending.may_send(binding)

    @pytest.mark.parametrize("later_is_sent", [False, True])
    def test_of_two_decisions_on_a_node_that_fills_the_later_yields_unless_it_is_sent(self, store, later_is_sent):
        _, informer, pending_binds = self.pending_binds(store, self.node, PodBuilder("p").requests(cpu=2).replicas(2))
        (earlier, (first,)), (later, (second,)) = pending_binds
        assert not later_is_sent or later.may_send(second)
        informer.changed(self.foreign)
        assert earlier.may_send(first) != later_is_sent
        assert later_is_sent or not later.may_send(second)

    def test_a_member_beyond_the_minimum_falls_with_the_minimum(self, store):
        cluster = [NodeBuilder(name).allocatable(pods=1) for name in "abc"]
        state_store, informer, pending_binds = self.pending_binds(
            store, cluster, PodBuilder("m").gang("g", 2).replicas(3)
        )
        (minimum, bindings), (spare, (extra,)) = pending_binds
        informer.changed(replace(state_store.state.nodes["b"], unschedulable=True))
        assert not minimum.may_send(bindings[0])
        for binding in minimum.withdraw(bindings[0]):
            state_store.record(BindFailed(binding, "withdrawn"))
        assert not spare.may_send(extra)
        assert minimum.withdraw(bindings[1]) == ()


async def test_a_gang_that_lost_unsent_binds_to_an_eviction_goes_whole_though_the_room_is_no_longer_needed(store):
    scene = Scene(gpu_nodes(1), gang("g", 4, 2))
    scene.plan()
    scene.change(scene.pod("g-0"), node="n0")
    scene.add(gpu_pod("high", 4).priority(10))
    scene.plan()
    (evict,) = (record.event for record in scene.records if isinstance(record.event, Evict))
    for victim in evict.victims[1:]:
        scene.record(BindFailed(victim, "withdrawn"))
    assert "high" in scene.plan()
    asked = []

    async def send(evict, groups, still_wanted, before):
        asked.append(([victim.pod for victim in evict.victims], still_wanted()))

    await Eviction(
        evict, recording(scene.state, scene.policy, store, lambda: 0.0), SimpleNamespace(evict=send), scene.policy
    ).run()
    assert asked == [(["default/g-0"], True)]


@pytest.mark.parametrize("resumed", [False, True])
async def test_a_running_scheduler_is_seen_whether_pods_are_listed_by_page_or_resumed_from_the_state(resumed):
    scene = Scene(PodBuilder("real", "volcano-system").label("app", "volcano-scheduler"))
    state_store = StateStore(scene.state if resumed else Scene().state, scene.policy, None, time.time)
    conflicts = SchedulerConflictDetector([each for _, each in scene.policy.systems if isinstance(each, System)], ())
    informer, pods = Informer(state_store, [POD.id], conflicts), list(scene.state.pods.values())
    if not resumed:
        await informer.listing(pods)
    await informer.listed(POD, pods)
    assert informer.unsynced == {"volcano"}
