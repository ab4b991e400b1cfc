"""The manual's examples, run as they stand."""

import re
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        text = target.read_text() if anchor else ""
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
