import json
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import USAGE_RECORD, Bind, Binding
from moorage.core.config import LogConfig
from moorage.plugins.queues.objects import POOL, QUEUE, RESERVATION
from tests.support.control_plane import write_kubeconfig
from tests.support.process import moorage
from tests.support.scene import Scene


def test_help_imports_no_machinery():
    probe = "import sys, moorage.adapters.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "kubernetes_asyncio", "aiohttp", "rich"} & set(loaded)


def test_the_demo_is_busy_and_explains_what_waits(cli):
    printed = cli("demo").stdout
    assert min(int(word[:-1]) for word in printed.split() if word.endswith("%")) > 80
    assert all(word in printed for word in ("Unschedulable", "WaitingForGang", "InvalidQueue", "--listen"))


def test_plugins_lists_what_the_config_file_makes_of_them(cli):
    Path("c.yaml").write_text(
        "{order: [taints], plugins: {cordon: {enabled: false}, packing: {weight: 7, settings: {strategy: spread}}}}"
    )
    listed = {each["name"]: each for each in json.loads(cli("plugins", "--config", "c.yaml", "-o", "json").stdout)}
    assert list(listed)[:2] == ["taints", "gangs"]
    dialects = {name + mode for name in ("kai", "kueue", "volcano", "yunikorn") for mode in ("", "-delegate")}
    assert [name for name, each in listed.items() if not (each["enabled"] or name in dialects)] == [
        "consolidation",
        "cordon",
    ]
    assert not any(each["enabled"] for name, each in listed.items() if name in dialects)
    assert (listed["packing"]["weight"], listed["packing"]["settings"]["strategy"]) == (7, "spread")
    assert listed["taints"]["contributes"] == ["filters", "scorers"]
    assert "Tries workloads of higher priority first" in cli("plugins").stdout


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("plugin: {}", "plugin: unknown key"),
        ("log: {retain: 1d}", "log.retain: unknown key"),
        ("log: {retention: forever}", "log.retention: 'forever' is neither seconds nor a duration"),
        ("log: {maxSize: 1000}", "log.maxSize: must be at least 1Mi"),
        ("plugins: {packng: {}}", "plugins.packng: no such plugin is installed (did you mean packing?)"),
        ("order: [taint]", "order.taint: no such plugin is installed (did you mean taints?)"),
        ("plugins: {packing: {strategy: spread}}", "plugins.packing.strategy: unknown key"),
        (
            "plugins: {packing: {settings: {stratgy: spread}}}",
            "plugins.packing.settings.stratgy: unknown key (did you mean strategy?)",
        ),
        (
            "plugins: {packing: {settings: {strategy: tight}}}",
            "plugins.packing.settings.strategy: 'tight' is not one of binpack, fgd",
        ),
        ("plugins: {packing: {weight: -1}}", "plugins.packing.weight: expected `int` >= 0"),
        ("plugins: {cordon: {weight: 2}}", "plugins.cordon.weight: this plugin has no scorer to weigh"),
        ("plugins: {cordon: {settings: {a: 1}}}", "plugins.cordon.settings.a: unknown key"),
        ("schedulerNames: []", "schedulerNames: expected `array` of length >= 1"),
        ("[]", "expected `object`, got `array`"),
    ],
)
def test_a_bad_config_is_refused_by_name(cli, config, message):
    Path("c.yaml").write_text(config)
    result = cli("plugins", "--config", "c.yaml")
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: c.yaml: {message}")


class TestReplay:
    @pytest.fixture
    def scene(self, cli):
        scene = Scene(NodeBuilder("n").allocatable(cpu=1), PodBuilder("p").requests(cpu=1).replicas(2))
        scene.plan()
        scene.now = 3600
        scene.finish("p-0")
        scene.plan()
        return scene

    def save(self, scene):
        with SqliteStore.for_writing(Path("data"), LogConfig()) as store:
            store.append(scene.records)

    @pytest.mark.parametrize(
        ("until", "states"),
        [
            ([], ["Succeeded", "Decided"]),
            (["--until", "6"], ["Waiting", "Waiting"]),
            (["--until", "1970-01-01T01:30:00+01:00"], ["Decided", "Waiting"]),
            (["--until", "0"], []),
        ],
    )
    def test_any_past_point(self, cli, scene, until, states):
        self.save(scene)
        assert [
            pod["state"] for pod in json.loads(cli("replay", "--data-dir", "data", "-o", "json", *until).stdout)["pods"]
        ] == states

    def test_tables(self, cli, scene):
        self.save(scene)
        printed = cli("replay", "--data-dir", "data", "--until", "8").stdout
        assert ["default/p-1", "1", "Unschedulable"] in [line.split()[:3] for line in printed.splitlines()]
        assert printed.endswith("As of record 8, at 1970-01-01T00:00:00.000Z.\n")

    def test_verify_fails_on_a_decision_that_the_planner_would_not_make(self, cli, scene):
        scene.record(Bind("default/pod/p-1", (Binding("default/p-1", "u", "elsewhere"),)))
        self.save(scene)
        result = cli("replay", "--data-dir", "data", "--verify")
        assert (result.exit_code, result.stdout.splitlines()[0]) == (1, "Record 11 differs.")
        result = cli("replay", "--data-dir", "data", "--verify", "--until", "10")
        assert (result.exit_code, result.stdout) == (0, "3 of 3 decisions agree, up to record 10.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "--data-dir", "."], "holds no log.sqlite"),
        (["replay", "--data-dir", ".", "--until", "2026-03-01 09:30"], "has no time zone"),
        (["replay", "--data-dir", ".", "--until", "noon"], "neither a record's number nor a time"),
        (["run", "--listen", "8080"], "is not HOST:PORT"),
        (["run", "--node-selector", "pool: gpu"], "cannot read 'pool: gpu' as a label selector"),
        (["simulate", "nothing.yaml"], "does not exist"),
    ],
)
def test_a_bad_argument_is_explained(cli, arguments, message):
    result = cli(*arguments)
    assert result.exit_code in (1, 2)
    assert message in result.stderr


@pytest.mark.parametrize("content", ["", "{", "clusters: 3"])
def test_a_bad_kubeconfig_is_explained(tmp_path, content):
    (tmp_path / "kubeconfig").write_text(content)
    result = moorage("run", "--kubeconfig", tmp_path / "kubeconfig")
    assert result.returncode == 1
    assert f"Error: cannot load credentials from {tmp_path / 'kubeconfig'}" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = moorage(
            "run", "--kubeconfig", write_kubeconfig(tmp_path / "k", f"http://{address}", "t"), "--listen", address
        )
    assert result.stderr.splitlines()[-1].startswith(f"Error: cannot listen on {address}")


def test_the_crds_have_exactly_the_fields_that_are_read(cli):
    for crd, kind in zip(yaml.safe_load_all(cli("crds").stdout), (QUEUE, POOL, RESERVATION, USAGE_RECORD), strict=True):
        declared = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
        read = msgspec.structs.fields(msgspec.structs.fields(kind.schema)[0].type)
        assert (crd["spec"]["names"]["plural"], set(declared)) == (kind.plural, {field.encode_name for field in read})
    assert "no CRDs for slurm" in cli("crds", "slurm").stderr
