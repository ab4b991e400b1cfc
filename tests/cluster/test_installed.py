"""Moorage and the example plugin, installed as users install them, in a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support.process import moorage

ROOT = Path(__file__).parents[2]
PRICE = "example.com/cents-per-hour"
CLUSTER = [NodeBuilder("dear").label(PRICE, "900"), NodeBuilder("thrifty").label(PRICE, "100"), PodBuilder("job")]


class Environment:
    def __init__(self, directory):
        self.directory = directory
        self.source = directory / "source"
        self.program = directory / "venv" / "bin" / "moorage"
        shutil.copytree(ROOT, self.source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
        self.run(sys.executable, "-m", "venv", "venv")

    def run(self, *command):
        result = subprocess.run(list(map(str, command)), cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    def pip(self, *arguments):
        self.run(self.program.with_name("python"), "-m", "pip", *arguments)

    def install(self, requirement):
        self.pip("install", "--constraint", ROOT / "constraints.txt", requirement)

    def moorage(self, *arguments, **options):
        result = moorage(*arguments, program=self.program, cwd=self.directory, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def node_of_job(self, *arguments):
        manifests = yaml.safe_dump_all(each.build() for each in CLUSTER)
        return json.loads(self.moorage("simulate", "-", "-o", "json", *arguments, input=manifests))["pods"][0]["node"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="module")
def wheel(environment):
    environment.pip("wheel", "--no-deps", "--wheel-dir", "wheels", environment.source)
    return next((environment.directory / "wheels").glob("moorage-*.whl"))


@pytest.fixture
def clean(environment):
    yield environment
    environment.pip("uninstall", "--yes", "moorage", "moorage-cheapest-node")


def test_it_runs_from_a_git_url(clean):
    git = [
        "git",
        "-C",
        clean.source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        clean.run(*git, *command)
    clean.install(f"git+{clean.source.as_uri()}")

    assert clean.node_of_job() == "dear"
    assert "Hour by hour" in clean.moorage("demo")


def test_a_third_party_package_changes_a_placement_until_it_is_disabled(clean, wheel, tmp_path):
    clean.install(wheel)
    assert clean.node_of_job() == "dear"

    clean.install(example := clean.source / "examples" / "cheapest-node")
    assert clean.node_of_job() == "thrifty"
    assert "moorage-cheapest-node 1.0.0" in clean.moorage("plugins")

    clean.install("pytest")
    clean.run(clean.program.with_name("pytest"), "-c", os.devnull, "-p", "no:cacheprovider", example)

    (tmp_path / "off.yaml").write_text("plugins: {cheapest-node: {enabled: false}}")
    assert clean.node_of_job("--config", tmp_path / "off.yaml") == "dear"


async def test_it_binds_from_a_wheel_and_its_log_names_the_plugins_that_decided(clean, wheel, kube, start):
    clean.install(wheel)
    clean.install(clean.source / "examples" / "cheapest-node")
    await kube.create(CLUSTER)
    scheduler = await start(program=clean.program)
    assert await kube.bound("job") == ["thrifty"]
    await scheduler.stop()

    assert scheduler.replayed(program=clean.program)["verification"]["decisions"] == 1
    without_the_plugin = moorage("replay", "--data-dir", scheduler.data_dir, "--verify")
    assert (without_the_plugin.returncode, "not installed here: cheapest-node" in without_the_plugin.stderr) == (
        1,
        True,
    )
    assert "thrifty" in moorage("replay", "--data-dir", scheduler.data_dir).stdout
