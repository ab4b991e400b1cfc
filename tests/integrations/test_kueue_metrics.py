"""Kueue's metrics on `/metrics`."""

from moorage.adapters.registry import load_policy, without_systems
from moorage.adapters.telemetry import plugin_metrics
from moorage.adapters.testing.scenario import policy_with
from tests.adapters.test_metrics import Metered
from tests.support import kueue as k

POLICY = load_policy(None, serve=["kueue"])[1]


def suspended(*arguments, **options):
    manifest = k.job(*arguments, **options).build()
    manifest["spec"]["suspend"] = True
    return manifest


async def scraped(scene):
    """Label values are in the order of their names."""
    return {key: value for key, value in (await scene.scraped()).items() if key[0].startswith("kueue_")}


async def test_admissions_preemptions_and_ends_are_counted_beside_the_quota():
    queue = k.queue("q", 4, borrow=0, cohort="all", preemption={"withinClusterQueue": "LowerPriority"})
    scene = Metered(k.roomy(), queue, k.queue("off", 1, stopPolicy="Hold"), k.priorities(9), policy=POLICY)
    scene.add(suspended("low", 3))
    scene.now = 7
    scene.plan()
    scene.add(high := suspended("high", "2500m", priority=9))
    scene.plan()
    expected = {
        ("kueue_pending_workloads", "q", "leader", "inadmissible"): 1,
        ("kueue_admitted_active_workloads", "q", "leader"): 1,
        ("kueue_cluster_queue_status", "q", "leader", "active"): 1,
        ("kueue_cluster_queue_status", "off", "leader", "active"): 0,
        ("kueue_cluster_queue_status", "off", "leader", "pending"): 1,
        ("kueue_cluster_queue_resource_usage", "q", "all", "any", "leader", "cpu"): 2.5,
        ("kueue_cluster_queue_nominal_quota", "q", "all", "any", "leader", "cpu"): 4,
        ("kueue_cluster_queue_borrowing_limit", "q", "all", "any", "leader", "cpu"): 0,
        ("kueue_cluster_queue_lending_limit", "q", "all", "any", "leader", "cpu"): None,
        ("kueue_admitted_workloads_total", "q", "", "leader"): 1,
        ("kueue_admitted_workloads_total", "q", "p9", "leader"): 1,
        ("kueue_admitted_workloads_total", "off", "", "leader"): 0,
        ("kueue_admission_wait_time_seconds_sum", "q", "", "leader"): 7,
        ("kueue_evicted_workloads_total", "q", "", "Preempted", "leader", ""): 1,
        ("kueue_preempted_workloads_total", "q", "InClusterQueue", "leader"): 1,
        ("kueue_finished_workloads_total", "q", "p9", "leader"): None,
    }
    found = await scraped(scene)
    assert {key: found.get(key) for key in expected} == expected
    scene.add(high | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}})
    assert (await scraped(scene))["kueue_finished_workloads_total", "q", "p9", "leader"] == 1


async def test_a_job_that_awaits_its_checks_is_reserved_and_not_admitted():
    scene = Metered(k.roomy(), k.admission_check("a"), k.queue("q", 4, **k.checked_by("a")), policy=POLICY)
    scene.add(suspended("j", 3))
    scene.plan()
    found = await scraped(scene)
    pairs = [
        (("reserving_active_workloads", "admitted_active_workloads"), ("q", "leader"), 1),
        (("quota_reserved_workloads_total", "admitted_workloads_total"), ("q", "", "leader"), 1),
        (("cluster_queue_resource_reservation", "cluster_queue_resource_usage"), ("q", "", "any", "leader", "cpu"), 3),
    ]
    for names, labels, reserved in pairs:
        assert [found[f"kueue_{name}", *labels] for name in names] == [reserved, 0]


async def test_nothing_is_exported_beside_a_real_kueue():
    scene = Metered(k.roomy(), k.queue("q", 4), policy=POLICY)
    scene.telemetry.timed(without_systems(["kueue"], POLICY))
    assert await scraped(scene) == {}


async def test_the_number_of_series_is_bounded(monkeypatch):
    monkeypatch.setattr(plugin_metrics, "MOST_SERIES", 2)
    scene = Metered(k.roomy(), [k.queue(name, 1) for name in "abcd"], policy=POLICY)
    found = await scraped(scene)
    assert {key[1] for key in found if key[0] == "kueue_admitted_active_workloads"} == {"a", "b", "(other)"}


async def test_local_queues_and_custom_labels_are_counted_if_that_is_asked_for():
    labels = [{"name": "team"}, {"name": "owner", "sourceKind": "LocalQueue"}]
    policy = policy_with(k.kueue_settings(metrics={"customLabels": labels, "localQueueMetrics": {"enable": True}}))
    queues = [k.cluster_queue("q", 4).label("team", "a"), k.local_queue("q").label("owner", "b")]
    scene = Metered(k.roomy(), queues, policy=policy)
    scene.add(suspended("j", 3), suspended("waits", 3))
    scene.plan()
    expected = {
        ("kueue_admitted_workloads_total", "q", "a", "", "leader"): 1,
        ("kueue_local_queue_admitted_workloads_total", "b", "q", "default", "", "leader"): 1,
        ("kueue_local_queue_pending_workloads", "b", "q", "default", "leader", "inadmissible"): 1,
        ("kueue_local_queue_resource_usage", "b", "any", "q", "default", "leader", "cpu"): 3,
        ("kueue_local_queue_status", "True", "b", "q", "default", "leader"): 1,
    }
    found = await scraped(scene)
    assert {key: found.get(key) for key in expected} == expected
