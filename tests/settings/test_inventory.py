"""No setting lacks a test or a row in the reference, and neither is left over from one that has gone."""

import ast
import re
from functools import cache

import msgspec
import pytest
import yaml

from moorage.core.config import Config
from tests.settings import chart_trials, config_trials, inventory
from tests.support.manual import ROOT, spans, table_rows

REFERENCE = "docs/reference.md"
_FLAGS = "test_the_flags_say_where_it_connects_logs_listens_and_leads"
_PREPARING = "test_the_config_shapes_reservation_pods_and_ends_waits_for_devices_and_volumes"
_MAPPING = "test_kueue_charges_a_mapped_class_under_its_mapping"
# What takes more than a trial, such as a cluster or a store.
_SOURCE = "plugins.kueue.settings.resources.deviceClassMappings[].sources[]"
_METERED = "test_a_device_costs_the_most_that_its_request_could_take"
TESTED_BY = {
    "--kubeconfig": _FLAGS,
    "--data-dir": _FLAGS,
    "--listen": _FLAGS,
    "--log-level": _FLAGS,
    "--leader-elect": _FLAGS,
    "--lease-namespace": _FLAGS,
    "--lease-duration": _FLAGS,
    "--config": _PREPARING,
    "--webhook": _PREPARING,
    "--api": "test_without_the_right_to_review_it_schedules_and_says_why_it_refuses",
    "--serve": "test_labelled_work_is_held_back_or_sent_to_us",
    "--delegate": "test_volcano_gets_a_group_that_follows_its_job",
    "--node-selector": "test_the_node_selector_confines_it_to_a_pool",
    "--shard": "test_shards_share_no_node_and_no_pod",
    "--postgres": "test_history_in_postgres_survives_a_failover_and_a_deposed_leader_adds_nothing",
    "--shadow": "test_shadow_plans_and_writes_nothing_and_its_plans_bind_nobody_later",
    "log.retention": "test_history_is_kept_for_the_retention_time_and_little_longer",
    "log.maxSize": "test_the_log_stays_within_its_size_and_what_is_left_verifies",
    "plugins.fair-share.settings.halfLife": "test_it_counts_half_as_much_with_each_half_life",
    "plugins.gpus.settings.image": _PREPARING,
    "plugins.gpus.settings.maxScaleUpPods": "test_each_queue_has_only_so_many_scale_up_pods",
    "plugins.gpus.settings.priorityClassName": _PREPARING,
    "plugins.gpus.settings.runtimeClassName": _PREPARING,
    "plugins.gpus.settings.timeout": _PREPARING,
    "plugins.kueue.settings.resources.deviceClassMappings[].name": _MAPPING,
    "plugins.kueue.settings.resources.deviceClassMappings[].deviceClassNames": _MAPPING,
    f"{_SOURCE}.counter.name": _METERED,
    f"{_SOURCE}.counter.driver": _METERED,
    f"{_SOURCE}.counter.deviceSelector.cel.expression": _METERED,
    f"{_SOURCE}.capacity.name": _METERED,
    f"{_SOURCE}.capacity.driver": _METERED,
    f"{_SOURCE}.capacity.deviceSelector.cel.expression": _METERED,
    "plugins.kueue.settings.objectRetentionPolicies.workloads.afterFinished": "test_an_expired_workload_is_deleted",
    "plugins.resource-claims.settings.timeout": "test_a_wait_for_binding_conditions_ends_at_the_timeout",
    "plugins.volumes.settings.timeout": _PREPARING,
}


def untested():
    tried = {re.sub(r"^plugins\.[^.]+(\.\w+)$", r"plugins.NAME\1", key) for key in config_trials.TRIALS}
    known = {*inventory.config_keys(), *inventory.plugin_settings(), *inventory.run_flags()}
    return known ^ {*tried, *TESTED_BY} | inventory.chart_values().keys() ^ chart_trials.TRIALS.keys()


def documented(heading):
    """Give each row's default, as it is written, by the names in its first cell."""
    return {name: row[1] for row in table_rows(REFERENCE, heading) for name in spans(row[0])}


def documented_plugin_settings():
    rows = table_rows(REFERENCE, "Plugin settings")
    return {f"plugins.{spans(row[0])[0]}.settings.{name}": row[2] for row in rows for name in spans(row[1])}


def defaults():
    return [
        (inventory.config_keys(), documented("Config file")),
        (inventory.plugin_settings(), documented_plugin_settings()),
        (inventory.chart_values(), documented("Chart values")),
    ]


def undocumented():
    flags = {name.split()[0] for name in documented("Flags of moorage run")} ^ {*inventory.run_flags()}
    return flags.union(*(real.keys() ^ written.keys() for real, written in defaults()))


def test_every_setting_has_a_test():
    assert untested() == set()


def test_every_setting_has_a_row_in_the_reference():
    assert undocumented() == set()


class _Added(msgspec.Struct, rename="camel"):
    new_key: int = 0


class _Grown(Config, frozen=True):
    deep: tuple[dict[str, _Added] | None, ...] = ()


@pytest.mark.parametrize("check", [untested, undocumented])
def test_a_new_key_is_missed_at_any_depth(check, monkeypatch):
    monkeypatch.setattr(inventory, "Config", _Grown)
    assert check() == {"deep[].NAME.newKey"}


def test_the_reference_has_the_real_defaults():
    def is_wrong(default, cell):
        if re.fullmatch("`[^`]+`", cell):
            return yaml.safe_load(cell.strip("`")) != msgspec.json.decode(msgspec.json.encode(default))
        return cell == "none" and bool(default)

    assert [key for real, written in defaults() for key in real if is_wrong(real[key], written.get(key, ""))] == []


@cache
def _test_files():
    return [path.read_text() for path in (ROOT / "tests").rglob("test_*.py")]


@pytest.mark.parametrize("setting", TESTED_BY)
def test_the_named_test_exists_and_gives_that_setting(setting):
    name, key = TESTED_BY[setting], setting.rpartition(".")[2]
    (text,) = (each for each in _test_files() if f"def {name}(" in each)
    (test,) = (each for each in ast.walk(ast.parse(text)) if getattr(each, "name", "") == name)
    words = {each.value for each in ast.walk(test) if isinstance(each, ast.Constant)}
    keywords = {each.arg for each in ast.walk(test) if isinstance(each, ast.keyword)}
    assert key in words | keywords or re.sub("[A-Z]", r"_\g<0>", key).lower() in keywords
