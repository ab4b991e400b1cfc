"""The worked example of three departments does what its page says."""

import json

from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.core.api import parse_seconds
from tests.support.manual import ROOT, table_rows


def simulated(*options):
    printed = CliRunner().invoke(main, ["simulate", str(ROOT / "examples/departments"), "-o", "json", *options])
    report = json.loads(printed.stdout)
    assert (printed.stderr, report["evictions"]) == ("", [])
    return {f"{pod['namespace']}/{pod['name']}": pod for pod in report["pods"]}


def test_the_pods_wait_and_start_as_the_table_says():
    rows = [[cell.strip("`") for cell in row] for row in table_rows("docs/tenants.md", "Three departments")[3:]]
    early, late = simulated("--until", "3h"), simulated()
    waiting = {key: pod["reason"] for key, pod in early.items() if pod["started"] is None}
    assert waiting == {key: reason for key, reason, _, _ in rows}
    assert {key: late[key]["started"] for key in waiting} == {
        key: None if start == "Never" else parse_seconds(start) for key, _, _, start in rows
    }


def test_the_reserved_rack_is_free_for_its_queue_and_the_service_has_its_guarantee():
    pods = simulated()
    assert (pods["vision/paper"]["node"], pods["vision/paper"]["started"]) == ("h100-1", 27 * 3600)
    assert (pods["language/long-run"]["node"], pods["serving/model-server"]["node"]) == ("h100-3", "l4-1")
