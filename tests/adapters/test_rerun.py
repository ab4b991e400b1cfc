import json
import random
from pathlib import Path

import msgspec
import pytest

from moorage.adapters.registry import load_policy
from moorage.adapters.stores.postgres import PostgresStore
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import JobBuilder, NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder, RayJobBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.config import LogConfig
from moorage.core.events import Started, Stopped
from moorage.core.fold.events import apply
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.ports import Term
from moorage.core.state.cluster import ClusterState
from tests.support import kueue
from tests.support.foreign import workload
from tests.support.recording import simulated
from tests.support.scene import Scene, default_policy
from tests.support.shorthand import AT_ONCE, gang, gpu_nodes, gpu_pod

END = 10_000
NO_PREEMPTION = {"plugins": {"preemption": {"enabled": False}}}
NO_PRIORITY = {"plugins": {"priority": {"enabled": False}}}


def native(seed):
    """Every victim comes back and all work ends, so that every run time is known."""
    rng = random.Random(seed)
    yield from gpu_nodes(2)
    yield from (QueueBuilder(name).guarantee(gpus=8) for name in "ab")
    for index in range(14):
        name, queue, gpus, priority = f"w{index}", rng.choice("ab"), rng.choice((2, 4)), rng.randrange(3)
        job = rng.choice(
            [
                JobBuilder(name).parallelism(2).completions(2).gang().requests(gpus=gpus),
                JobBuilder(name).parallelism(2).completions(4).requests(gpus=gpus),
                RayJobBuilder(name).workers("g", 2).requests("g", gpus=gpus),
                None,
            ]
        )
        if job:
            made = job.moorage_queue(queue).template({"spec": {"priority": priority}})
        else:
            made = gpu_pod(name, gpus, queue).priority(priority).owner(OwnerBuilder("ReplicaSet", name, "apps/v1"))
        yield made.grace(1).arrives(index and rng.uniform(0, 1000)).runs_for(rng.uniform(100, 500))


def admitted(seed):
    rng = random.Random(seed)
    preemption = {"withinClusterQueue": "LowerPriority", "reclaimWithinCohort": "Any"}
    yield from [kueue.roomy(), kueue.priorities(0, 1, 2)]
    yield from (kueue.queue(name, 6, cohort="all", preemption=preemption) for name in "ab")
    for index in range(16):
        sizes = {"pods": rng.choice((1, 2)), "priority": rng.randrange(3), "at": index and rng.uniform(0, 1000)}
        yield kueue.job(f"w{index}", rng.choice((2, 3)), rng.choice("ab"), **sizes).runs_for(rng.uniform(100, 500))


def measured(records, policy):
    meter = UsageMeter(state := ClusterState(), 0.0, default_policy().devices)
    for record in records:
        meter.saw(record, state, state := apply(state, record, policy))
    return msgspec.to_builtins(meter.usage(state, records[-1].time))


@pytest.fixture
def compare(cli):
    def compare(records, config=None, *options, snapshot=None):
        with SqliteStore.for_writing(Path("data"), LogConfig()) as store:
            store.append(records)
            if snapshot:
                store.save(snapshot)
        Path("c.yaml").write_text(json.dumps(config or {}))
        result = cli("replay", "--data-dir", "data", "--config", "c.yaml", "-o", "json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return compare


def totals(comparison, field):
    return [comparison[run]["total"][field] for run in ("recorded", "rerun", "alternative")]


def ended(scene, at):
    scene.now = at
    scene.record(Stopped())
    return scene.records


@pytest.mark.parametrize(
    ("cluster", "config", "seed"),
    [(native, NO_PREEMPTION, 1), (native, NO_PRIORITY, 2), (admitted, NO_PRIORITY, 1)],
    ids=["native without preemption", "native in another order", "Kueue in another order"],
)
def test_a_rerun_is_what_a_simulation_under_that_policy_gives(compare, cluster, config, seed):
    records, other = simulated(*cluster(seed), until=END), policy_with(config)
    comparison = compare(records, config)
    assert comparison["recorded"]["total"]["evictedPods"] > 0
    assert comparison["rerun"] == comparison["recorded"] == measured(records, default_policy())
    assert comparison["alternative"] == measured(simulated(*cluster(seed), policy=other, until=END), other)
    assert comparison["alternative"] != comparison["recorded"]
    assert comparison["pods"]["unknown"] == comparison["jobs"]["unknown"] == 0


@pytest.mark.parametrize("cluster", [native, admitted])
def test_it_starts_from_the_oldest_snapshot_and_stops_where_it_is_told(compare, cluster):
    records, state = simulated(*cluster(3), until=END), ClusterState()
    for record in (record for record in records if record.time < 700):
        state = apply(state, record, default_policy())
    comparison = compare(records[state.seq :], {}, "--until", "1970-01-01T00:25:00Z", snapshot=Snapshot.of(state))
    recorded = comparison["recorded"]
    assert "1970-01-01T00:10" < recorded["since"] < recorded["until"] <= "1970-01-01T00:25:00.000Z"
    assert comparison["rerun"] == comparison["alternative"] == recorded
    assert comparison["pods"]["unknown"] + comparison["jobs"]["unknown"] > 0


def test_what_was_withdrawn_while_it_waited_is_withdrawn_then(compare):
    scene = Scene(gpu_nodes(1), gpu_pod("first", 8), gpu_pod("impatient", 8), kueue.queue("q", 1), kueue.job("j", 2))
    scene.plan()
    scene.now = 60
    scene.delete(scene.pod("impatient"))
    scene.delete(scene.state.objects("Job.batch")["default/j"])
    scene.now = 1800
    scene.finish("first")
    comparison = compare(ended(scene, 3600))
    assert totals(comparison, "gpuHours") == [4, 4, 4]
    assert totals(comparison, "waiting") == [0, 0, 0]
    assert (comparison["pods"], comparison["jobs"]) == ({"total": 2, "unknown": 1}, {"total": 1, "unknown": 1})


@pytest.mark.parametrize(
    ("end", "hours"), [(1800, [4, 4, 3]), (1125, [2.5, 2.5, 2.4778])], ids=["it starts over", "it resumes"]
)
def test_a_replacement_under_another_name_is_no_arrival(compare, end, hours):
    low = gpu_pod("low", 8).owner(OwnerBuilder("ReplicaSet", "low", "apps/v1"))
    scene = Scene(gpu_nodes(1), AT_ONCE, low)
    scene.change(scene.pod("low"), node=scene.plan()["low"])
    scene.now = 440
    scene.add(gpu_pod("high", 8).priority(1))
    scene.plan()
    scene.change(scene.pod("low"), terminating=True)
    scene.add(low.named("again"))
    scene.now = 450
    scene.delete(scene.pod("low"))
    assert list(scene.plan()) == ["high"]
    scene.now = 900
    scene.finish("high")
    assert list(scene.plan()) == ["again"]
    scene.now = end
    scene.finish("again")
    comparison = compare(ended(scene, 3600), NO_PREEMPTION)
    assert totals(comparison, "gpuHours") == hours
    assert (comparison["pods"], comparison["graceSeconds"]) == ({"total": 2, "unknown": 0}, 10)


def test_nothing_is_measured_while_no_controller_runs(compare):
    scene = Scene(gpu_nodes(1), gpu_pod("first", 8), gpu_pod("second", 8))
    scene.change(scene.pod("first"), node=scene.plan()["first"])
    ended(scene, 900)
    scene.now = 1800
    scene.record(Started(scene.policy.record))
    scene.finish("first")
    scene.plan()
    comparison = compare(ended(scene, 3600))
    assert comparison["rerun"] == comparison["recorded"]
    assert (comparison["rerun"]["missing"], totals(comparison, "gpuHours")) == (900, [6, 6, 6])


def test_other_schedulers_pods_and_nodes_come_and_go_as_they_did(compare):
    foreign = gpu_pod("foreign", 8).scheduler("other").on("n").runs_for(900)
    nodes = [NodeBuilder("n").allocatable(gpus=8), NodeBuilder("late").allocatable(gpus=8).arrives(1800)]
    comparison = compare(simulated(nodes, foreign, gpu_pod("a", 8), gang("g", 2, 4), until=3600))
    assert totals(comparison, "gpuHours") == [10, 10, 10]
    assert totals(comparison, "longestWait") == [1800, 1800, 1800]


@pytest.mark.parametrize(
    ("config", "started"),
    [({}, 2), ({"schedulerNames": ["moorage"]}, 1), ({"plugins": {"volcano": {"enabled": False}}}, 1)],
)
def test_the_config_inherits_what_it_does_not_set(compare, config, started):
    Path("own.yaml").write_text("schedulerNames: [ours]")
    _, policy = load_policy(Path("own.yaml"), "pool=a", serve=["volcano"])
    nodes = [NodeBuilder(pool).label("pool", pool).allocatable(cpu=2) for pool in "ab"]
    names = {"ours": "ours", "volcano": "volcano", "kai": "kai-scheduler"}
    pods = [PodBuilder(name).scheduler(scheduler).requests(cpu=1) for name, scheduler in names.items()]
    late = PodBuilder("late").scheduler("ours").requests(cpu=2).arrives(5)
    assert totals(compare(simulated(nodes, pods, late, policy=policy, until=9), config), "started") == [2, 2, started]


def test_it_reads_postgres_and_prints_tables(cli, url):
    pods = [gpu_pod("low", 8), gpu_pod("high", 8, "\x1b[2J").arrives(5), gpu_pod("top", 8).priority(1).arrives(10)]
    with PostgresStore.for_writing(url, "moorage", LogConfig()) as store:
        store.claim(Term())
        store.append(simulated(gpu_nodes(1), pods, until=3600))
    Path("c.yaml").write_text(json.dumps(NO_PREEMPTION))
    printed = cli("replay", "--postgres", url, "--config", "c.yaml").stdout
    assert ["Pods", "evicted", "1", "1", "0"] in map(str.split, printed.splitlines())
    assert "3 of 3 pods are unknown" in printed
    assert r"\x1b[2J" in printed


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ("{}", ["--verify"], "cannot go with --verify or --why"),
        ("{}", ["--why", "p"], "cannot go with --verify or --why"),
        ("{}", ["--until", "1"], "nothing to run again"),
        ("plugins: {premption: {}}", [], "did you mean preemption"),
        ("7", [], "c.yaml"),
    ],
)
def test_bad_input_is_explained(cli, config, options, complaint):
    with SqliteStore.for_writing(Path("data"), LogConfig()) as store:
        store.append(simulated(gpu_nodes(1), gpu_pod("p")))
    Path("c.yaml").write_text(config)
    result = cli("replay", "--data-dir", "data", "--config", "c.yaml", *options)
    assert result.exit_code
    assert complaint in result.stderr


def test_a_workload_with_no_job_gets_its_pods_once_it_is_admitted(compare):
    made = workload("w").annotation("moorage.dev/simulate-runtime", "3600")
    comparison = compare(simulated(kueue.roomy(), kueue.queue("q", 1), made, until=3600))
    assert totals(comparison, "cpuHours") == [1, 1, 1]
