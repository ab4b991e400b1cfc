"""The manual's examples, run as they stand."""

import re
from pathlib import Path
from types import ModuleType

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from moorage.core import api
from moorage.core.hookspecs import Hooks
from tests.support.kueue import K, queue, roomy, thing

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_plugin_page():
    plugin_code, voter_code, _, *test_codes = blocks("docs/plugins.md", "python")
    plugin = ModuleType("repair")
    exec(plugin_code, vars(plugin))
    for code in test_codes:
        exec(code, {})
    nodes = [NodeBuilder("a").label("example.com/repair", ""), NodeBuilder("b")]
    assert simulate(nodes, PodBuilder("p"), plugins={"repair": plugin})["p"].node == "b"
    voter = ModuleType("giants")
    exec(voter_code, vars(voter))
    assert simulate(nodes, PodBuilder("p").requests(gpus=513), plugins={"giants": voter})["p"].reason == "TooLarge"


def test_the_job_kind_of_the_plugin_page():
    plugin = ModuleType("solver")
    exec(blocks("docs/plugins.md", "python")[2], vars(plugin))
    pod = {"spec": PodBuilder("p").requests(cpu=1).build()["spec"]}
    solver = thing("example.com/v1", "Solver", "s", "default", spec={"pod": pod, "ranks": 2}).label(
        f"{K}queue-name", "q"
    )
    for quota, node in ((1, None), (2, "big")):
        result = simulate(roomy(), queue("q", quota), solver, plugins={"solver": plugin})
        assert result.nodes == {"s-rank-0": node, "s-rank-1": node}


def test_the_job_of_the_jobs_page():
    job = yaml.safe_load(*blocks("docs/jobs.md", "yaml"))
    nodes = [NodeBuilder(name).allocatable(gpus=8) for name in "abcd"]
    assert list(simulate(nodes[:3], job).nodes.values()) == [None] * 4
    assert [(each.time, each.reason) for each in simulate(nodes, job).evictions] == [
        (4 * 3600, "TimeLimitExceeded")
    ] * 4


@pytest.mark.parametrize("page", ["queues", "preemption", "reservation", "kueue"])
def test_the_manifests_and_settings_of_the_sharing_pages(page):
    documents = [document for block in blocks(f"docs/{page}.md", "yaml") for document in yaml.safe_load_all(block)]
    config = next((document for document in documents if "plugins" in document), None)
    result = simulate(NodeBuilder("n"), PodBuilder("p"), (each for each in documents if "kind" in each), config=config)
    assert (result["p"].node, [each.message for each in result.queues.values() if each.message]) == ("n", [])


def test_the_builder_of_the_submitting_page(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(*blocks("docs/submitting.md", "python"), {})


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
        target = page.parent / path if path else page
        assert target.is_file(), path
        text = target.read_text() if anchor else ""
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
