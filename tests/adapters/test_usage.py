import pytest
from msgspec.structs import replace

from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder
from moorage.core.events import BindFailed, EvictFailed, Gap, Record, Started, Stopped
from moorage.core.fold.events import apply
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.model.pod import Binding
from moorage.core.state.cluster import ClusterState
from tests.support import kueue
from tests.support.recording import simulated
from tests.support.scene import Scene, default_policy
from tests.support.shorthand import AT_ONCE, gang, gpu_nodes, gpu_pod

HOUR = 3600


def metered(records, until, since=0.0, following=None):
    """It starts from the state as of `since`."""
    state, meter = ClusterState(), None
    for record in (record for record in records if record.time <= until):
        meter = meter or (UsageMeter(state, since, default_policy().devices) if record.time >= since else None)
        before, state = state, apply(state, record, default_policy())
        if meter:
            meter.saw(record, before, state)
    return (meter or UsageMeter(state, since, default_policy().devices)).usage(state, until, following)


def by_queue(usage, *fields):
    return {each.queue: tuple(getattr(each, field) for field in fields) for each in usage.items}


def test_hours_go_by_leaf_queue_and_utilisation_by_all_pods():
    records = simulated(
        NodeBuilder("n").allocatable(cpu=10, gpus=8),
        NodeBuilder("late").allocatable(gpus=8).arrives(3 * HOUR),
        QueueBuilder("top"),
        QueueBuilder("leaf").spec(parent="top"),
        gpu_pod("whole", 4, "leaf").requests(cpu=2).runs_for(2 * HOUR),
        PodBuilder("share").gpu_fraction(0.25).arrives(2 * HOUR),
        gpu_pod("foreign", 1).scheduler("other").on("n"),
    )
    usage = metered(records, 4 * HOUR)
    assert by_queue(usage, "gpu_hours", "cpu_hours") == {"leaf": (8, 4), "default": (0.5, 0)}
    assert (usage.total.gpu_hours, usage.missing) == (8.5, 0)
    assert (usage.gpu_utilisation, usage.cpu_utilisation) == ((8 + 0.5 + 4) / 40, 4 / 40)
    assert by_queue(metered(records, 3 * HOUR, since=HOUR), "gpu_hours", "started") == {
        "leaf": (4, 0),
        "default": (0.25, 1),
    }


def test_mig_profiles_count_by_their_slices():
    slices = {"nvidia.com/mig-3g.20gb": 2}
    pod = PodBuilder("p").requests({"nvidia.com/mig-3g.20gb": 1})
    usage = metered(simulated(NodeBuilder("n").allocatable(slices), pod), HOUR)
    assert (usage.total.gpu_hours, usage.gpu_utilisation, usage.cpu_utilisation) == (3, 0.5, None)


def test_a_gang_waits_once_and_an_array_starts_once():
    array = JobBuilder("array").moorage_queue("default").parallelism(3).completions(3).requests(gpus=4)
    records = simulated(
        gpu_nodes(1),
        gpu_pod("first", 8).runs_for(100),
        [pod.arrives(10).runs_for(50) for pod in gang("pair", 2, 4)],
        array.arrives(20).runs_for(500),
        gpu_pod("never", 9),
    )
    total = metered(records, 600).total
    assert (total.started, total.median_wait, total.p95_wait, total.longest_wait) == (3, 90, 130, 130)
    assert total.waiting == 1
    assert metered(records, 99).total.waiting == 3


@pytest.mark.parametrize(
    "victim",
    [
        gpu_pod("low", 8).owner(OwnerBuilder("ReplicaSet", "low", "apps/v1")),
        JobBuilder("low").moorage_queue("default").requests(gpus=8),
    ],
    ids=["a pod", "a job"],
)
def test_a_victim_holds_its_room_until_it_has_gone_and_waits_from_then(victim):
    records = simulated(gpu_nodes(1), AT_ONCE, victim, gpu_pod("high", 8).priority(1).arrives(870).runs_for(900))
    total = metered(records, HOUR).total
    assert (total.gpu_hours, total.evicted_pods, total.started) == (8, 1, 3)
    assert (total.median_wait, total.longest_wait) == (30, 900)
    later = metered(records, HOUR, since=1000).total
    assert (later.started, later.longest_wait, later.evicted_pods) == (1, 900, 0)


def test_an_admitted_job_waits_from_when_it_was_stopped():
    cluster = [kueue.roomy(), kueue.queue("q", 2, preemption={"withinClusterQueue": "LowerPriority"})]
    jobs = [kueue.job("low", pods=2, priority=1), kueue.job("high", 2, priority=2, at=HOUR).runs_for(HOUR / 2)]
    usage = metered(simulated(*cluster, kueue.priorities(1, 2), jobs, kueue.job("huge", 3)), 2 * HOUR)
    fields = ("cpu_hours", "started", "longest_wait", "evicted_pods", "waiting")
    assert by_queue(usage, *fields) == {"kueue/q": (4, 3, HOUR / 2, 2, 1)}


def test_a_time_limit_makes_no_victim():
    total = metered(simulated(gpu_nodes(1), gpu_pod("p", 8).time_limit(870)), HOUR).total
    assert (total.gpu_hours, total.evicted_pods) == (2, 0)


def test_a_failed_bind_is_no_start_and_a_refused_eviction_no_victim():
    scene = Scene(gpu_nodes(1), gpu_pod("low", 8))
    scene.plan()
    binding = Binding("default/low", scene.pod("low").uid, scene.state.assumed["default/low"])
    scene.record(BindFailed(binding, "refused"))
    assert metered(scene.records, 1).total.started == 0
    scene.now = 5
    scene.plan()
    scene.change(scene.pod("low"), node=binding.node)
    scene.add(gpu_pod("high", 8).priority(1))
    scene.plan()
    assert metered(scene.records, 5).total.evicted_pods == 1
    scene.record(EvictFailed((binding,), (binding.pod,), "its budget forbids it"))
    total = metered(scene.records, 5).total
    assert (total.started, total.longest_wait, total.evicted_pods) == (1, 5, 0)


def test_the_time_between_two_controllers_is_missing():
    scene = Scene(gpu_nodes(1), gpu_pod("p", 2).on("n0"))
    for time, event in ((HOUR, Stopped()), (3 * HOUR, Started(scene.policy.record))):
        scene.now = time
        scene.record(event)
    for until, hours, missing in ((2 * HOUR, 2, HOUR), (4 * HOUR, 4, 2 * HOUR)):
        usage = metered(scene.records, until)
        assert (usage.total.gpu_hours, usage.gpu_utilisation, usage.missing) == (hours, 0.25, missing)


def test_it_counts_afresh_after_a_gap():
    scene = Scene(gpu_nodes(1), gpu_pod("gone", 2))
    scene.plan()
    meter = UsageMeter(first := scene.state, 0.0, default_policy().devices)
    scene.delete(scene.pod("gone"))
    scene.add(gpu_pod("new", 4))
    scene.plan()
    restored = replace(Snapshot.of(scene.state), seq=99).restore(scene.policy)
    gap = Record(100, 3 * HOUR, Gap(HOUR, "the disk was full"))
    within = meter.usage(first, 2 * HOUR, following=gap)
    assert (within.total.gpu_hours, within.missing) == (2, HOUR)
    meter.saw(gap, restored, after := apply(restored, gap, scene.policy))
    usage = meter.usage(after, 4 * HOUR)
    assert (usage.total.gpu_hours, usage.missing) == (2 + 4, 2 * HOUR)


def test_pods_that_outlast_their_node_are_no_utilisation():
    scene = Scene(gpu_nodes(2), gpu_pod("p", 8))
    node = scene.plan()["p"]
    scene.now = HOUR
    scene.delete(scene.state.nodes[node])
    usage = metered(scene.records, 2 * HOUR)
    assert (usage.total.gpu_hours, usage.gpu_utilisation) == (16, round(8 / 24, 4))
