"""The manual's examples, run as they stand."""

import re
from pathlib import Path
from types import ModuleType

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from moorage.core import api
from moorage.core.hookspecs import Hooks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_plugin_page():
    plugin_code, voter_code, test_code = blocks("docs/plugins.md", "python")
    plugin = ModuleType("repair")
    exec(plugin_code, vars(plugin))
    exec(test_code, {})
    nodes = [NodeBuilder("a").label("example.com/repair", ""), NodeBuilder("b")]
    assert simulate(nodes, PodBuilder("p"), plugins={"repair": plugin})["p"].node == "b"
    voter = ModuleType("giants")
    exec(voter_code, vars(voter))
    assert simulate(nodes, PodBuilder("p").requests(gpus=513), plugins={"giants": voter})["p"].reason == "TooLarge"


@pytest.mark.parametrize("page", ["queues", "preemption", "reservation"])
def test_the_manifests_and_settings_of_the_sharing_pages(page):
    documents = [document for block in blocks(f"docs/{page}.md", "yaml") for document in yaml.safe_load_all(block)]
    config = next((document for document in documents if "plugins" in document), None)
    result = simulate(NodeBuilder("n"), PodBuilder("p"), (each for each in documents if "kind" in each), config=config)
    assert (result["p"].node, [queue.message for queue in result.queues.values() if queue.message]) == ("n", [])


def test_the_config_example():
    (config,) = blocks("docs/running.md", "yaml")
    result = simulate(NodeBuilder("a"), NodeBuilder("b"), PodBuilder("p").replicas(2), config=yaml.safe_load(config))
    assert result.nodes == {"p-0": "a", "p-1": "b"}


def test_every_hook_and_every_method_of_the_view_is_documented():
    page = (ROOT / "docs" / "plugins.md").read_text()
    names = [
        name
        for owner in (Hooks, api.View, api.Nodes, api.QueueInfo)
        for name in vars(owner)
        if not name.startswith("_")
    ]
    assert [name for name in names if name not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
