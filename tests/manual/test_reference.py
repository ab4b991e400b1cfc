"""The reference lists what the code has, and the README leads to every page. For settings, see tests/settings."""

import re

from moorage.adapters.cli.main import main
from tests.support.manual import PAGES, ROOT, spans, table_rows, text_of

REFERENCE = "docs/reference.md"
_KEY = r"(?<![\w.])moorage\.dev/(?!v1)[-a-z]*[a-z](?![-a-z])"


def listed(heading):
    return {name for row in table_rows(REFERENCE, heading) for name in spans(row[0])}


def source():
    folders = ("core", "plugins", "integrations", "adapters")
    return "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))


def test_every_command_is_listed():
    assert listed("Commands") == set(main.commands)


def test_every_variable_is_listed():
    ours = {name for name in listed("Environment") if name.startswith("MOORAGE_")}
    assert ours == set(re.findall(r'envvar="(MOORAGE_\w+)"', source()))


def test_every_label_and_annotation_is_listed():
    code = source()
    by_plugins = {f"moorage.dev/{name}" for name in re.findall(r'\bkey_annotator\("([-a-z]+)"', code)}
    rows = str(table_rows(REFERENCE, "Labels and annotations"))
    assert set(re.findall(_KEY, rows)) == {*re.findall(_KEY, code), *by_plugins}


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES[1:] if f"({page}" not in text_of("README.md")] == []
