"""`submit` and `sbatch`, with no cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.pods import Pods
from tests.support.process import PROGRAM, moorage

EXAMPLES = Path(__file__).parents[2] / "examples" / "submitting"
LAB = ("--profile", "lab", "--from", EXAMPLES / "profile.yaml")


def items(*arguments, **options):
    done = moorage("sbatch", "--dry-run", *arguments, **options)
    assert done.returncode == 0, done.stderr
    listed = json.loads(done.stdout)
    assert listed["kind"] == "List"
    return listed["items"]


def test_the_example_is_placed_by_the_simulator(tmp_path):
    done = moorage("sbatch", "--image", "trainer", "--dry-run", EXAMPLES / "train.sbatch")
    allocatable = {"cpu": "32", "memory": "128Gi", "pods": "9", "nvidia.com/gpu": "4"}
    metadata = [{"name": name, "labels": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}} for name in "ab"]
    nodes = [
        {"apiVersion": "v1", "kind": "Node", "metadata": each, "status": {"allocatable": allocatable}}
        for each in metadata
    ]
    (tmp_path / "nodes.json").write_text(json.dumps(nodes))
    simulated = moorage("simulate", tmp_path / "nodes.json", "-", "-o", "json", input=done.stdout)
    assert [pod["node"] for pod in json.loads(simulated.stdout)["pods"]] == ["a", "b"]
    assert done.stderr == "Note: no volume keeps logs/%x-%j.out, so the output lasts only as long as the pod's log\n"


def test_the_command_line_beats_the_environment_which_beats_the_script_and_the_rest_is_the_script_s(tmp_path):
    (script := tmp_path / "--ü b.sh").write_text('#!/bin/sh\n#SBATCH -J s -t 1 -a 3\necho "$SLURM_JOB_NAME" "$@"')
    env = {"SBATCH_JOB_NAME": "e", "SBATCH_TIMELIMIT": "2", "MOORAGE_IMAGE": "i"}
    objects = items(
        "-Jc", "--namespace=ml", "--", script.name, "--help", "--", "--dry-run", "-N2", env=env, cwd=tmp_path
    )
    metadata = objects[0]["metadata"]
    assert (metadata["namespace"], metadata["annotations"]["moorage.dev/time-limit"]) == ("ml", "120")
    pods = Pods(objects, tmp_path).start()
    assert (pods.wait(), pods.file(f"slurm-{pods.id}_3.out")) == ([0], "c --help -- --dry-run -N2\n")


def test_a_script_may_be_wrapped_or_come_on_standard_input():
    wrapped = items("--image=i", "--wrap", "echo 'a b'")
    piped = items(*LAB, input="#!/bin/sh\n#SBATCH -t 3\necho é")
    assert wrapped[1]["data"]["slurm_script"] == "#!/bin/sh\necho 'a b'\n"
    assert piped[1]["data"]["slurm_script"] == "#!/bin/sh\n#SBATCH -t 3\necho é"
    assert [each[0]["metadata"]["annotations"]["moorage.dev/slurm-job-name"] for each in (wrapped, piped)] == [
        "wrap",
        "sbatch",
    ]


def test_kjob_s_way_to_write_it():
    labels = ("--pod-template-label", "a=1,b=2", "--pod-template-annotation", "list=x,y", "--localqueue", "q")
    rest = ("--", "-N2", "--mem-per-task", "1Gi", "--mail-user=a", "--wrap=true")
    done = moorage(
        "submit", "slurm", *LAB, *labels, "-t", "5", "--first-node-ip", "--dry-run", "client", "-o", "yaml", *rest
    )
    job, *children = yaml.safe_load_all(done.stdout)
    assert job["spec"]["template"]["metadata"] == {
        "labels": {"cost-centre": "research", "a": "1", "b": "2"},
        "annotations": {"list": "x,y", "moorage.dev/requeue-code": "199"},
    }
    assert ([each["kind"] for each in children], job["spec"]["completions"]) == (["ConfigMap", "Secret", "Service"], 2)
    assert done.stderr == "Note: command line: --mail-user=a: has no effect, as no mail is sent\n"


@pytest.mark.parametrize(
    ("mode", "line"),
    [("job", "job.batch/job-"), ("interactive", "pod/interactive-"), ("rayjob", "rayjob.ray.io/rayjob-")],
)
def test_an_image_needs_no_profile(mode, line):
    assert moorage("submit", mode, "--image", "i", "--dry-run").stdout == f"{line} created (dry run)\n"


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"#!/bin/sh\n\n#SBATCH --mem=lots\n", (), "s.sh, line 3: --mem=lots"),
        (b"#!/bin/sh\n#SBATCH --dependency=before:1\n", (), "s.sh, line 2: --dependency"),
        (b"#!/bin/sh\r\ntrue\r\n", (), "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\ntrue\n", (), "BOM"),
        (b"#!/bin/sh\n" + b"#" * 2**20, (), "s.sh: a ConfigMap holds 1 MiB"),
        (None, (), "s.sh: No such file or directory"),
        (b"#!/bin/sh\n", ("--nodse=2",), "did you mean --nodes?"),
        (b"#!/bin/sh\n", ("--first-node-ip-timeout=soon",), "neither seconds nor a duration"),
        (b"#!/bin/sh\n", (), "no kubeconfig"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_with_no_traceback(tmp_path, content, arguments, message):
    if content:
        (tmp_path / "s.sh").write_bytes(content)
    done = moorage("sbatch", "--image=i", *arguments, "s.sh", cwd=tmp_path)
    assert (done.returncode != 0, done.stdout, message in done.stderr, "Traceback" in done.stderr) == (
        True,
        "",
        True,
        False,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("--help",),
        ("sbatch", "--help"),
        ("submit", "job", "--help"),
        ("submit", "rayjob", *LAB, "--dry-run", "-o", "yaml"),
        ("sbatch", *LAB, "--dry-run", EXAMPLES / "train.sbatch"),
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:2])),
)
def test_help_and_dry_runs_import_nothing_heavy(arguments):
    done = moorage("-X", "importtime", PROGRAM, *arguments, program=sys.executable)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "click" in imported, imported & {"numpy", "kubernetes_asyncio", "aiohttp"}) == (
        0,
        True,
        set(),
    )
