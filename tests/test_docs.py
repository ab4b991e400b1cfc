"""The examples for which a page promises an outcome, and the links. tests/manual has what holds for every page."""

import re

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate
from tests.support.manual import PAGES, ROOT, blocks, text_of


def test_the_job_of_the_jobs_page():
    job = yaml.safe_load(*blocks("docs/jobs.md", "yaml"))
    nodes = [NodeBuilder(name).allocatable(gpus=8) for name in "abcd"]
    assert list(simulate(nodes[:3], job).nodes.values()) == [None] * 4
    assert [(each.time, each.reason) for each in simulate(nodes, job).evictions] == [
        (4 * 3600, "TimeLimitExceeded")
    ] * 4


def test_the_builder_of_the_submitting_page(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(*blocks("docs/submitting.md", "python"), {})


def test_the_config_example():
    (config,) = blocks("docs/running.md", "yaml")
    result = simulate(NodeBuilder("a"), NodeBuilder("b"), PodBuilder("p").replicas(2), config=yaml.safe_load(config))
    assert result.nodes == {"p-0": "a", "p-1": "b"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.is_file(), path
        text = target.read_text() if anchor else ""
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings, f"{path}#{anchor}"
