"""Admission fair sharing: LocalQueues take turns by their past usage."""

import random

import msgspec
import pytest

from moorage.adapters.testing import PodBuilder, simulate
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Admit, Evict, Started
from moorage.core.fold.past_usage import ledger_of
from moorage.core.fold.snapshot import Snapshot
from moorage.core.planning.planner import Planner
from moorage.core.state.cluster import JOB
from moorage.integrations.kueue.objects import LOCAL_QUEUE
from tests.support import kueue as k
from tests.support.foreign import workload
from tests.support.invariants import check_cache_is_disposable
from tests.support.kueue_mirror import Mirrored
from tests.support.scene import Scene

HOUR = 3600
CONFIG = k.kueue_settings(
    admissionFairSharing={"usageHalfLifeTime": "1h", "usageSamplingInterval": "1m"}, waitForPodsReady=None
)
POLICY = policy_with(CONFIG)
PENALTY = 1 - 0.5 ** (1 / 60)
SCOPE = {"admissionMode": "UsageBasedAdmissionFairSharing"}


def queues(cpu, *given, **spec):
    """A ClusterQueue with the LocalQueues a, b and c, of which the first may be given."""
    cluster = k.cluster_queue("q", cpu, admissionScope=SCOPE, **spec)
    return [k.roomy(), k.priorities(1, 9), cluster, *given, *(k.local_queue(name, "q") for name in "abc"[len(given) :])]


def recorded(name, cpu, at="1970-01-01T00:00:00Z", **spec):
    record = {"admissionFairSharingStatus": {"consumedResources": {"cpu": cpu}, "lastUpdate": at}}
    return k.local_queue(name, "q", **spec).merge({"status": {"fairSharing": record}})


def status(scene, name, kind="LocalQueue"):
    view = scene.planner.view(scene.state, scene.now)
    projector = next(each for plugin, each in scene.policy.projectors if plugin == "kueue")
    return next(each.body for each in projector.project(view) if (each.kind.name, each.name) == (kind, name))


def consumed(scene, name):
    return scene.planner.view(scene.state, scene.now).past_usage(f"default/{name}").average.get("cpu", 0)


def admissions(scene):
    return [each.event.workload.rpartition("/")[2] for each in scene.records if isinstance(each.event, Admit)]


def test_the_least_usage_goes_first_whatever_the_priorities():
    jobs = [k.job("first", 4, "a").runs_for(HOUR), k.job("urgent", 4, "a", priority=9, at=1).runs_for(HOUR)]
    result = simulate(queues(4), jobs, k.job("other", 4, "b", priority=1, at=2).runs_for(HOUR), config=CONFIG)
    assert (result["other-0"].started, result["urgent-0"].started) == (HOUR, 2 * HOUR)


def test_the_entry_penalty_shares_out_what_is_free_at_one_moment():
    jobs = [k.job(f"{name}{at}", 1, name) for name in "ab" for at in range(4)]
    scene = Scene(queues(4), jobs, policy=POLICY)
    scene.plan()
    assert admissions(scene) == ["a0", "b0", "a1", "b1"]
    assert consumed(scene, "a") == pytest.approx(2 * PENALTY)


def test_usage_moves_half_way_in_a_half_life_and_is_divided_by_the_weight():
    scene = Scene(queues(16, recorded("a", 8, fairSharing={"weight": 2})), k.job("old", 16, "a"), policy=POLICY)
    scene.plan()
    scene.now = HOUR
    shown = status(scene, "a")["fairSharing"]["admissionFairSharingStatus"]
    # That is 12, and half of the entry penalty.
    assert shown == {"consumedResources": {"cpu": "12091m"}, "lastUpdate": "1970-01-01T01:00:00Z"}
    scene.add(recorded("b", 7, "1970-01-01T01:00:00Z"), recorded("c", 0, fairSharing={"weight": 0}))
    scene.add(k.job(f"of-{name}", 1, name) for name in "cba")
    positions = scene.planner.queue_positions(scene.state, scene.now)
    assert [key[-1] for key in sorted(positions, key=positions.get)] == ["a", "b", "c"]


def test_a_strict_head_is_overtaken_as_its_usage_grows_and_the_simulation_ends():
    """The head cannot start for as long as the endless job of its LocalQueue runs."""
    setup = queues(4, recorded("a", 0), recorded("b", 2), queueingStrategy="StrictFIFO")
    jobs = [k.job("endless", 2, "a"), k.job("head", 4, "a", at=1), k.job("small", 1, "b", at=2)]
    result = simulate(setup, jobs, config=CONFIG)
    # 2 - 1.977 * 0.5^t passes 2 * 0.5^t at 0.992 hours, and the next sample is on the hour.
    assert result["small-0"].started == HOUR


def test_the_highest_usage_loses_its_jobs_first():
    setup = queues(2, recorded("a", 5), preemption={"withinClusterQueue": "LowerPriority"})
    scene = Scene(setup, k.priorities(5), policy=POLICY)
    scene.add(k.job("heavy", 1, "a", priority=5), k.job("light", 1, "b", priority=1))
    scene.plan()
    scene.add(k.job("urgent", 1, "c", priority=9))
    scene.plan()
    first = next(each.event for each in scene.records if isinstance(each.event, Evict))
    assert [each.pod.partition(":")[0] for each in first.victims] == ["default/heavy"]


def test_a_controller_without_the_log_carries_on_from_the_status():
    before = Scene(queues(4), k.job("j", 4, "a"), policy=POLICY)
    before.plan()
    before.now = 2 * HOUR
    after = Scene(policy=POLICY)
    after.now = 3 * HOUR
    after.add(k.local_queue("a", "q").merge({"status": status(before, "a")}))
    assert consumed(after, "a") == pytest.approx(3 + PENALTY, abs=0.001)


def test_its_own_status_raises_no_usage_and_has_no_job_tried_again():
    scene = Scene(queues(4, recorded("a", 9)), k.job("runs", 4, "a"), k.job("waits", 4, "a"), policy=POLICY)
    scene.plan()
    scene.now = HOUR + 30.7
    before, local = scene.state, scene.state.objects(LOCAL_QUEUE.id)["default/a"]
    shown = status(scene, "a")["fairSharing"]["admissionFairSharingStatus"]
    scene.change(local, extra=dict.fromkeys(local.extra, shown))
    assert ledger_of(scene.state) is ledger_of(before)
    assert JOB not in {kind for kind, _ in scene.state.change_log.since(before.change_log)}


def relabel(scene):
    source = scene.state.objects("Job.batch")["default/j"]
    scene.change(source, labels={**source.labels, f"{k.K}queue-name": "b"})


def relabel_and_lose_the_log(scene):
    relabel(scene)
    scene.record(Started(scene.policy.record))


def remake_the_local_queue(scene):
    scene.delete(scene.state.objects(LOCAL_QUEUE.id)["default/a"])
    scene.add(k.local_queue("a", "q"))


@pytest.mark.parametrize(
    "trick",
    [
        relabel,
        relabel_and_lose_the_log,
        remake_the_local_queue,
        lambda scene: scene.add(recorded("a", 0, "2100-01-01T00:00:00Z")),
        lambda scene: scene.add(recorded("a", "-5")),
        lambda scene: scene.add(recorded("a", ["1e999"], "yesterday")),
    ],
)
def test_nothing_in_its_namespace_lowers_a_tenants_usage(trick):
    scene = Mirrored(queues(4), k.job("j", 4, "a"), policy=POLICY)
    scene.settle()
    trick(scene)
    scene.now = HOUR
    assert (consumed(scene, "a"), consumed(scene, "b")) == (pytest.approx(2, abs=2 * PENALTY + 1e-9), 0)


@pytest.mark.parametrize("labels", [{}, {f"{k.K}queue-name": "unused"}])
def test_a_workload_that_others_made_is_of_the_local_queue_in_its_spec(labels):
    made = workload("w", cpu=4).merge({"metadata": {"labels": labels}, "spec": {"queueName": "a"}})
    scene = Scene(queues(4, recorded("a", 9), recorded("b", 1)), made, k.job("j", 4, "b"), policy=POLICY)
    scene.plan()
    assert (admissions(scene), status(scene, "a")["pendingWorkloads"]) == (["j"], 1)


def test_what_a_deleted_job_leaves_running_still_counts():
    scene = Mirrored(queues(4), k.job("j", 4, "a").uid("u").scheduler(), policy=POLICY)
    scene.settle()
    scene.resume("j")
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u", "controller": True}
    scene.add(PodBuilder("j-0").requests(cpu=4).on("big").merge({"metadata": {"ownerReferences": [owner]}}))
    scene.change(scene.pod("j-0"), owners=())
    scene.delete(scene.state.objects("Job.batch")["default/j"])
    assert ledger_of(scene.state).tenants["default/a"].held == {"cpu": 4000}
    scene.finish("j-0")
    assert ledger_of(scene.state).tenants["default/a"].held == {}


def test_a_scope_without_the_setting_goes_by_priority_as_in_kueue_and_says_so():
    scene = Scene(queues(2), [k.job(f"{name}{at}", 1, name) for name in "ab" for at in range(2)])
    scene.plan()
    assert admissions(scene) == ["a0", "a1"]
    assert "admissionScope has no effect" in status(scene, "q", "ClusterQueue")["conditions"][0]["message"]


@pytest.mark.parametrize("seed", range(6))
def test_a_cold_planner_and_a_restored_snapshot_decide_alike(seed):
    dice, strategy = random.Random(seed), ("StrictFIFO", "BestEffortFIFO")[seed % 2]
    setup = queues(6, queueingStrategy=strategy, preemption={"withinClusterQueue": "LowerPriority"})
    scene = Scene(setup, policy=POLICY)
    for step in range(30):
        scene.now += dice.choice([0, 20, 900])
        if (roll := dice.random()) < 0.6:
            scene.add(k.job(f"j{step}", dice.randint(1, 4), dice.choice("abc"), priority=dice.choice([1, 1, 9])))
        elif roll < 0.7:
            scene.add(k.local_queue(dice.choice("abc"), "q", fairSharing={"weight": dice.randint(0, 3)}))
        elif roll < 0.9 and ledger_of(scene.state).holdings:
            scene.delete(scene.state.jobs[dice.choice(sorted(ledger_of(scene.state).holdings))].resolved.source)
        while True:
            decision = scene.planner.decide(scene.state, scene.now)
            check_cache_is_disposable(scene.state, scene.now, POLICY, decision)
            if decision is None:
                break
            scene.record(decision)
        held = sum(each.held.get("cpu", 0) for each in ledger_of(scene.state).tenants.values())
        assert held == scene.planner.view(scene.state).queue("kueue/q").usage.get(("kueue/any", "cpu"), 0)
    restored = msgspec.json.decode(msgspec.json.encode(Snapshot.of(scene.state)), type=Snapshot).restore(POLICY)
    assert ledger_of(restored) == ledger_of(scene.state)
    assert Planner(POLICY).queue_positions(restored, scene.now) == scene.planner.queue_positions(scene.state, scene.now)
