"""What `/metrics` says of a cluster."""

import logging
import re
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from moorage.adapters.telemetry import Telemetry, counters, definitions, gauges, log_as_json, metrics
from moorage.adapters.telemetry.definitions import Definition
from moorage.adapters.testing import NodeBuilder, PodBuilder, QueueBuilder
from moorage.adapters.testing.scenario import policy_with
from moorage.core.api import Filter, StateSlice, hookimpl
from moorage.core.events import BindSucceeded
from moorage.core.ports import ControllerStatus
from tests.support.scene import default_policy
from tests.support.shorthand import GPU, gpu_nodes, gpu_pod
from tests.support.telemetry import MONITORING, ListenedScene, samples


@pytest.fixture(autouse=True)
def _fresh_gauges(monkeypatch):
    monkeypatch.setattr(metrics, "_REST_PER_SECOND_SPENT", 0)


class Metered(ListenedScene):
    def __init__(self, *objects, policy=None, shard=""):
        policy, self.leading = policy or default_policy(), True
        self.telemetry = Telemetry(replace(policy.record, shard=shard), self.status, scraped=True)
        super().__init__(self.telemetry, *objects, policy=self.telemetry.timed(policy))

    def status(self):
        return ControllerStatus(
            self.state, lambda: self.planner.view(self.state), self.leading, [], 0.25, True, 1, {("PUT", 500): 3}
        )

    async def scraped(self):
        return samples((await self.telemetry.scrape()).decode())


async def test_the_last_figures_stand_while_the_planner_catches_up(monkeypatch):
    scene = Metered(gpu_nodes(1), gpu_pod("a"))
    scene.plan()
    before = await scene.scraped()
    monkeypatch.setattr(scene.planner, "view", lambda state: None)
    assert (await scene.scraped()).keys() == before.keys()
    scene.leading = False
    assert (await scene.scraped()).keys() < before.keys()


async def test_a_queues_usage_share_waits_and_evictions():
    scene = Metered(gpu_nodes(1), QueueBuilder("owner").guarantee(gpus=6), QueueBuilder("guest"))
    scene.add(gpu_pod("guest", 4, "guest").requests(cpu="500m", gpus=4).replicas(2))
    scene.plan()
    scene.now = 10
    scene.record(BindSucceeded(scene.records[-1].event.bindings[0]))
    scene.add(gpu_pod("owner", 4, "owner"))
    scene.plan()

    expected = {
        ("moorage_queue_usage", "", "", "guest", GPU): 4,
        ("moorage_queue_usage", "", "", "guest", "cpu"): 0.5,
        ("moorage_queue_guarantee", "", "", "owner", GPU): 6,
        ("moorage_queue_share", "", "", "owner", GPU): 4,
        ("moorage_evictions_total", "Preempted", "guest"): 1,
        ("moorage_pods_waiting", "owner", "Preempting"): 1,
        ("moorage_pod_wait_seconds_bucket", "5", "guest"): 0,
        ("moorage_pod_wait_seconds_bucket", "15", "guest"): 1,
        ("moorage_pod_wait_seconds_sum", "guest"): 10,
    }
    found = await scene.scraped()
    assert {key: found.get(key) for key in expected} == expected

    scene.delete(scene.state.objects("Queue.moorage.dev")["guest"])
    assert [key for key in await scene.scraped() if "guest" in key] == []


async def test_gpus_count_shares_and_other_schedulers_pods_but_no_cordoned_node():
    theirs = gpu_pod("theirs", 3).scheduler("default-scheduler").on("n0")
    share = PodBuilder("share").gpu_fraction(0.25).node_selector("kubernetes.io/hostname", "n1")
    scene = Metered(gpu_nodes(3, gpus=4), NodeBuilder("out").allocatable(gpus=8).cordoned(), theirs, share)
    scene.plan()
    found = await scene.scraped()
    names = ("capacity", "allocated", "fragmented", "largest_free")
    assert [found[f"moorage_gpu_{name}", "unknown"] for name in names] == [12, 3.25, 4.75, 4]


async def test_invented_names_make_no_series():
    scene = Metered(gpu_nodes(1), PodBuilder("p").queue("invented"), PodBuilder("r").requests({"invented.io/x": 1}))
    scene.plan()
    found = await scene.scraped()
    assert "invented" not in str(found)
    assert found["moorage_pods_waiting", "(other)", "InvalidQueue"] == 1


async def test_an_eviction_in_a_queue_that_has_gone_still_counts():
    scene = Metered(
        gpu_nodes(1), QueueBuilder("owner").guarantee(gpus=8), QueueBuilder("guest"), gpu_pod("g", 8, "guest")
    )
    scene.plan()
    scene.delete(scene.state.objects("Queue.moorage.dev")["guest"])
    await scene.scraped()
    scene.add(gpu_pod("owner", 8, "owner"))
    scene.plan()
    counted = {key[1:]: count for key, count in (await scene.scraped()).items() if "evictions" in key[0] and count}
    assert counted == {("Preempted", "(other)"): 1}


async def test_beyond_the_most_queues_those_with_quota_are_shown(monkeypatch):
    for module in (gauges, counters):
        monkeypatch.setattr(module, "MOST_QUEUES", 1)
    scene = Metered(gpu_nodes(1), QueueBuilder("a"), QueueBuilder("z").guarantee(gpus=1), gpu_pod("p", 1, "a"))
    await scene.scraped()
    scene.plan()
    scene.record(BindSucceeded(scene.records[-1].event.bindings[0]))
    counts = {
        key[1]: value for key, value in (await scene.scraped()).items() if key[0] == "moorage_pod_wait_seconds_count"
    }
    assert counts == {"z": 0, "(other)": 1}


async def test_a_standby_speaks_only_of_itself_and_names_its_shard():
    scene = Metered(gpu_nodes(1), gpu_pod("p", 9), shard="east")
    scene.plan()
    await scene.scraped()
    scene.leading = False
    found = await scene.scraped()
    assert [key for key in found if key[0].startswith(("moorage_queue", "moorage_gpu", "moorage_pods"))] == []
    names = ("leader", "log_lag_seconds", "log_failing", "logs_set_aside_total")
    assert [found[f"moorage_{name}", "east"] for name in names] == [0, 0.25, 1, 1]
    assert found["moorage_api_errors_total", "500", "PUT", "east"] == 3


async def test_time_and_failures_go_to_the_plugin_that_has_them():
    def dawdle(pod, node, view):
        time.sleep(0.02)
        raise RuntimeError("no")

    broken = StateSlice("broken", type=int, initial=0, reduce=lambda value, record: 1 // 0)
    plugins = {
        "dawdler": SimpleNamespace(moorage_filters=hookimpl(lambda: [Filter(dawdle)])),
        "divider": SimpleNamespace(moorage_slices=hookimpl(lambda: [broken])),
    }
    scene = Metered(gpu_nodes(1), gpu_pod("p"), policy=policy_with(plugins=plugins))
    scene.plan()
    found = await scene.scraped()
    assert "plugin dawdler failed" in scene.cause("p").message
    assert found["moorage_plugin_time_seconds_total", "filters", "dawdler"] >= 0.02
    assert found["moorage_plugin_time_seconds_total", "filters", "resources"] > 0
    assert found["moorage_plugin_failures_total", "dawdler"] >= 1
    assert found["moorage_plugin_failures_total", "divider"] == len(scene.records)


def test_the_sdks_complaints_are_not_repeated(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    log_as_json(logging.getLevelName(logging.getLogger("moorage").level))
    for name in ("opentelemetry.exporter", "moorage.core") * 3:
        logging.getLogger(name).warning("from %s", name)
    logging.captureWarnings(False)
    said = capsys.readouterr().err
    assert (said.count("from opentelemetry"), said.count("from moorage")) == (1, 3)


def test_every_metric_and_alert_is_documented():
    page = (MONITORING.parents[1] / "docs" / "monitoring.md").read_text()
    names = [
        each.name.removeprefix("moorage.").replace(".", "_")
        for each in vars(definitions).values()
        if isinstance(each, Definition)
    ]
    names += re.findall(r"alert: Moorage(\w+)", (MONITORING / "alerts.yaml").read_text())
    assert [name for name in names if f"`{name}" not in page] == []
