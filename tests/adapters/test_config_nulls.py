"""A null in the config file has its documented meaning or is refused, whether it comes from a file or the chart."""

import json

import pytest
import yaml

from moorage.adapters.registry import load_policy, logged_policy
from moorage.adapters.testing.scenario import manifests
from moorage.core.framework.eviction import GangRelease
from tests.settings.config_trials import KAI_HALF, node
from tests.settings.paths import with_setting
from tests.support import kueue as k
from tests.support.helm import HelmError, one, rendered
from tests.support.shorthand import gpu_nodes, gpu_pod

HALF = [gpu_nodes(1), gpu_pod("half").gang("g", 2).on("n0")]
# It is admitted on quota alone, and fits no node.
NEVER_READY = [node("n", cpu=1), k.flavor(), k.queue("q", 9), k.job("j", pods=2)]
READINESS = "plugins.kueue.settings.waitForPodsReady"
ONE_TRY = k.kueue_settings(scalable=True, waitForPodsReady={"requeuingStrategy": {"backoffLimitCount": 0}})


@pytest.fixture
def evictions(cli, tmp_path):
    def run(config_text, objects):
        (path := tmp_path / "config.yaml").write_text(config_text)
        result = cli("simulate", "-", "--config", path, "-o", "json", stdin=yaml.safe_dump_all(manifests(objects)))
        assert result.exit_code == 0, result.stderr
        return len(json.loads(result.stdout)["evictions"])

    return run


def from_the_chart(config):
    return one(rendered({"config": config}, only=["config"]), "ConfigMap")["data"]["config.yaml"]


@pytest.mark.parametrize("written", [yaml.safe_dump, from_the_chart])
@pytest.mark.parametrize(
    ("key", "value", "objects"),
    [
        ("plugins.elastic.settings.releaseAfter", None, HALF),
        ("plugins.elastic.settings.releaseAfter", "never", HALF),
        ("plugins.kai.settings.staleAfter", None, KAI_HALF),
        ("plugins.kai.settings.staleAfter", "never", KAI_HALF),
        (READINESS, None, NEVER_READY),
        (f"{READINESS}.timeout", "never", NEVER_READY),
    ],
)
def test_a_timeout_can_be_switched_off(evictions, written, key, value, objects):
    assert evictions(yaml.safe_dump(ONE_TRY), objects) > 0
    assert evictions(written(with_setting(ONE_TRY, key, value)), objects) == 0


def test_a_null_holds_in_the_policy_that_is_read_back_from_the_log(tmp_path):
    (path := tmp_path / "config.json").write_text('{"plugins": {"elastic": {"settings": {"releaseAfter": null}}}}')
    assert logged_policy(load_policy(None)[1].record, print).tactic(GangRelease)
    assert logged_policy(load_policy(path)[1].record, print).tactic(GangRelease) is None


@pytest.mark.parametrize(
    "key",
    [
        "schedulerNames",
        "log.retention",
        "plugins.reservation.settings.after",
        "plugins.elastic.settings.releseAfter",
        f"{READINESS}.timeout",
        "plugins.no-such-plugin",
    ],
)
def test_a_null_with_no_meaning_is_refused_by_name(cli, tmp_path, key):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(with_setting({}, key, None)))
    result = cli("plugins", "--config", path)
    assert result.exit_code != 0
    assert f"{key}: " in result.stderr


@pytest.mark.parametrize("text", ["plugins:\nlog:", "plugins:\n  packing:", "plugins:\n  packing:\n    settings:"])
def test_a_heading_with_nothing_under_it_is_an_empty_section(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    assert load_policy(path)[1].record == load_policy(None)[1].record


def test_the_chart_names_a_config_that_is_null():
    with pytest.raises(HelmError, match="missing property 'config'"):
        rendered({"config": None})
