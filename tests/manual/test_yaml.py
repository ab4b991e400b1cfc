"""Every YAML and JSON example goes through what would read it for a user."""

import json

import pytest
import yaml
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from moorage.core.config import Config
from tests.support.manual import PAGES, ROOT, blocks

# Its examples are values, which tests/deploy/test_rendering.py gives to Helm.
_CHART_PAGE = "docs/installing.md"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml") and page != _CHART_PAGE])
def test_it_is_manifests_a_part_of_a_pod_or_a_config_and_pods_start_with_it(page):
    nodes = NodeBuilder("n").allocatable(cpu=8, gpus=32)
    for block in blocks(page, "yaml"):
        objects, config, pod = [], None, PodBuilder("p")
        for document in yaml.safe_load_all(block):
            if "kind" in document:
                objects.append(document)
            elif document.keys() & Config.__struct_encode_fields__:
                config = document
            else:
                assert document.keys() <= {"metadata", "spec"}
                pod = pod.merge(document)
        result = simulate(nodes, objects, pod.replicas(8), config=config)
        assert set(result.nodes.values()) == {"n"}
        assert [each.message for each in result.queues.values() if each.message] == []


def test_the_simulators_output_has_the_fields_that_are_shown():
    shown = json.loads(*blocks("docs/simulating.md", "json"))
    real = json.loads(CliRunner().invoke(main, ["simulate", str(ROOT / "examples/sharing"), "-o", "json"]).stdout)
    assert {key: list(rows[0]) for key, rows in shown.items()} == {key: list(rows[0]) for key, rows in real.items()}
