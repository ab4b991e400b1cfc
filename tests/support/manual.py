"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
QUICK_START = "docs/quick-start.md"
# tests/test_plugin_authors.py follows this one, in an environment of its own.
PLUGIN_GUIDE = "docs/plugins.md"

# By how a command begins, why it is not typed. Those of moorage and of the benchmarks are still parsed.
NOT_RUN = {
    r"(\w+=\S+ )?moorage run (?!--data-dir moorage-data)": "it does not end; tests/settings names a test for each flag",
    r"moorage demo": "it does not end; tests/adapters/test_demo.py runs it",
    r"moorage (submit job .*--wait|submit interactive|logs)": "it needs a kubelet, which test_following.py plays",
    r"moorage (srun|salloc) ": "it needs a kubelet, which test_running_jobs.py plays",
    r"moorage replay --postgres": "it needs a database, which test_failover.py starts",
    r"moorage simulate openb_": "the trace is not in the repository",
    r"(\w+=\S+ )*\.venv/bin/python -m benchmarks\.": "it takes minutes",
    r"python3 -m venv|\. \.venv/bin/activate|pip install ": "it needs a package index; test_installed.py installs",
    r"micromamba ": "it needs conda-forge",
    r"make |\.ci/run|.*\.venv/bin/pytest": "it runs this suite or the demo; the targets are checked to exist",
    r"(helm .*)?moorage migrate": "it needs an installed Kueue, which test_migrate.py sets up",
    r"docker (build|push)": "it needs a container engine",
}


class Command(NamedTuple):
    text: str
    # What a `console` block shows it to print.
    shown: str | None = None

    @property
    def is_run(self):
        return not any(re.match(pattern, self.text) for pattern in NOT_RUN)


def text_of(page):
    return (ROOT / page).read_text()


def fenced(page):
    """List the code blocks, each with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for named, code in fenced(page) if named == language]


def commands(page):
    for language, code in fenced(page):
        if language == "sh":
            lines = re.sub(r" *\\\n *", " ", code).splitlines()
            yield from (Command(text) for line in lines if (text := re.sub(r"(^| +)# .*", "", line)))
        elif language == "console":
            typed, _, shown = code.partition("\n")
            yield Command(typed.removeprefix("$ "), shown)


def table_rows(page, heading):
    """List the cells of each row of the tables under that heading."""
    section = text_of(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]
    bodies = re.findall(r"^\|---.*\n((?:\|.*\n)+)", section, re.MULTILINE)
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in "".join(bodies).splitlines()]


def spans(text):
    return re.findall(r"`([^`]+)`", text)
