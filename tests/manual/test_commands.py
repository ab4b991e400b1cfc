"""The commands that tests/cluster/test_manual.py cannot type are checked as far as they can be."""

import argparse
import re
import shlex
from contextlib import suppress
from importlib import import_module

import click
import pytest

from moorage.adapters.cli.main import main
from moorage.adapters.registry import load_policy
from tests.support.manual import NOT_RUN, PAGES, PLUGIN_GUIDE, ROOT, blocks, commands, fenced, spans, text_of

UNTYPED = sorted({each.text for page in PAGES if page != PLUGIN_GUIDE for each in commands(page) if not each.is_run})


def untyped(pattern):
    return [match[1] for text in UNTYPED if (match := re.fullmatch(pattern, text))]


def command_and_rest(words):
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@pytest.mark.parametrize("arguments", untyped(r"(?:\w+=\S+ )?moorage (.*)"))
def test_moorage_takes_the_arguments(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, rest = command_and_rest(shlex.split(arguments))
    for name in (each for each in rest if each.endswith(".csv")):
        (tmp_path / name).touch()
    options = command.make_context(command.name, rest).params
    if command.name == "run":
        load_policy(options["config"], serve=options["serve"], delegate=options["delegate"])


class _ParsedError(Exception):
    pass


@pytest.mark.parametrize("arguments", untyped(r"\.venv/bin/python -m (benchmarks\..*)"))
def test_the_benchmark_takes_the_arguments(arguments, tmp_path, monkeypatch):
    module, *rest = shlex.split(arguments.replace("FOLDER", str(tmp_path)))
    is_package = hasattr(import_module(module), "__path__")
    program = import_module(f"{module}.__main__" if is_package else module).main
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, rest)
        raise _ParsedError

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with suppress(_ParsedError):
        program.make_context(module, rest) if isinstance(program, click.Command) else program()


def test_the_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {*untyped(r"make (.*)")} <= {*targets}


def test_no_reason_is_left_over():
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, text) for text in UNTYPED)] == []


@pytest.mark.parametrize("page", PAGES)
def test_no_command_hides_in_a_block_that_is_not_read(page):
    assert {language for language, _ in fenced(page)} <= {
        *("sh", "console", "yaml", "json", "python", "toml", "dockerfile", "text", "")
    }
    unread = [code for language, code in fenced(page) if language in ("text", "")]
    assert [code for code in unread if re.match(r"(\$ )?(moorage|kubectl|helm) ", code)] == []


def test_python_is_only_on_pages_whose_python_is_run():
    """tests/test_plugin_authors.py and tests/test_docs.py run it."""
    assert {page for page in PAGES if blocks(page, "python")} == {
        PLUGIN_GUIDE,
        "docs/plugin-api.md",
        "docs/submitting.md",
    }


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_text_have_the_flags_that_they_are_given(page):
    prose = re.sub(r"^```.*?^```$", "", text_of(page), flags=re.DOTALL | re.MULTILINE)
    for mention in (each for each in spans(prose) if re.match(r"moorage [a-z]", each)):
        command, rest = command_and_rest(mention.split()[1:])
        flags = {flag for option in command.params for flag in option.opts} | {"--help"}
        assert command.name == "sbatch" or {*re.findall(r"(?<![\w-])--?[a-z][-a-z]*", " ".join(rest))} <= flags, mention
