"""The guide for plugin authors and the example plugins, as a newcomer would follow and install them."""

import ast
import re
import shutil
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.plugin_author import Terminal

ROOT = Path(__file__).parents[1]
GUIDE, REFERENCE = ((ROOT / "docs" / name).read_text() for name in ("plugins.md", "plugin-api.md"))
EXAMPLES = sorted(path.parent.name for path in ROOT.glob("examples/*/pyproject.toml"))
PUBLIC = ("moorage.core.api", "moorage.adapters.testing")


def steps(page):
    """List each code block with its language, and the name that it is to be saved under, if any."""
    return re.findall(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", page, re.DOTALL)


def python_of(page):
    return [code for _, language, code in steps(page) if language == "python"]


def module_of(code):
    module = ModuleType("example")
    exec(code, vars(module))
    return module


def words(text):
    return " ".join(re.findall(r"[^\s│|]+", text))


def test_the_guide_leads_to_an_installed_and_tested_plugin(tmp_path):
    terminal, printed = Terminal(tmp_path), ""
    *working, _mistake = steps(GUIDE)
    for name, language, text in working:
        if name:
            (terminal.directory / name).write_text(text)
        elif language == "sh":
            printed = terminal.run(text)
        else:
            assert (language, words(text) in words(printed)) == ("text", True), printed
    assert "3 passed" in printed


def test_the_guides_mistake_is_caught_in_its_words(moorage_simulate):
    code, tests = python_of(GUIDE)
    mistaken = {"cool-gpus": module_of(re.sub(r"reads=\(.*?\)", "reads=()", code))}
    first_test = next(test for name, test in vars(module_of(tests)).items() if name.startswith("test_"))
    with pytest.raises(AssertionError, match=re.escape(steps(GUIDE)[-1][2].strip())):
        first_test(lambda *objects: moorage_simulate(*objects, plugins=mistaken))


def test_the_code_of_the_reference(moorage_simulate):
    voter, *_scenarios_that_assert = map(module_of, python_of(REFERENCE))
    giant = PodBuilder("p").requests(gpus=513)
    assert moorage_simulate(NodeBuilder("n"), giant, plugins={"giants": voter})["p"].reason == "TooLarge"


def test_the_examples_install_and_pass_their_tests(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    folders = " ".join(f"./examples/{name}" for name in EXAMPLES)
    # This mode imports the packages that were installed, and not the sources beside the tests.
    printed = Terminal(tmp_path).run(
        f"pip install {folders}\npytest --import-mode=importlib --rootdir . -c /dev/null {folders}"
    )
    assert re.findall(r"^examples/([\w-]+)/test_\w+\.py \.+ ", printed, re.MULTILINE) == EXAMPLES


def test_the_guide_lists_each_example():
    assert sorted(re.findall(r"^\| \[`([\w-]+)`\]\(\.\./examples/", GUIDE, re.MULTILINE)) == EXAMPLES != []


def private_uses(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names):
                yield from (each.name for each in names if each.name.partition(".")[0] in ("moorage", "importlib"))
            case ast.ImportFrom(str(module), names) if module.partition(".")[0] in ("moorage", "importlib"):
                public = import_module(module).__all__ if module in PUBLIC else ()
                yield from (f"{module}.{each.name}" for each in names if each.name not in public)
            case ast.Attribute(_, name) if re.match(r"_(?!_)", name):
                yield name


def test_the_examples_and_the_manual_use_the_public_api_alone():
    files = [path for name in EXAMPLES for path in (ROOT / "examples" / name).rglob("*.py")]
    sources = {str(path): path.read_text() for path in files} | {"manual": "".join(python_of(GUIDE + REFERENCE))}
    assert [(source, use) for source, code in sources.items() for use in private_uses(code)] == []


@pytest.mark.parametrize(
    "code",
    [
        "from moorage.core.model.pod import Pod",
        "from moorage.core.api import Meta",
        "from moorage.core import fold",
        "import moorage.core.state.cluster",
        "from importlib import import_module",
        "def score(pod, info, view): return view._cache",
    ],
)
def test_a_use_of_what_is_private_is_caught(code):
    assert len(list(private_uses(code))) == 1
