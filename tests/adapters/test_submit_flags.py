"""`submit`'s flags that kjob lacks, and its PyTorch mode, with no cluster."""

import base64
import json
import os
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.adapters.testing import NodeBuilder

LAB = f"-p lab --from {Path(__file__).parents[2] / 'examples' / 'submitting' / 'profile.yaml'}"
# The bin folder of an environment that has PyTorch.
TORCH = os.environ.get("MOORAGE_TEST_TORCH", "")


def run(line, **environment):
    mode, *words = shlex.split(line)
    return CliRunner().invoke(main, ["submit", mode, "--dry-run=client", "-ojson", *words], env=environment)


def objects(line, **environment):
    result = run(line, **environment)
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    return printed.get("items", [printed])


def as_started(job, index=0):
    """Return the command and the variables of a pod, as the kubelet expands them."""
    container, variables = job["spec"]["template"]["spec"]["containers"][0], {}

    def expanded(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)

    for each in container["env"]:
        variables[each["name"]] = expanded(each.get("value", str(index)))
    return [expanded(word) for word in container["command"]], variables


def test_a_command_a_name_and_variables_arrive_as_they_were_typed():
    job, secret = objects(f"job {LAB} --name a-1 --env 'HF_HOME=$$,a=b' --env T -- sh -n '$(T) $$' '' --", T="t0ken")
    command, variables = as_started(job)
    assert (job["metadata"]["name"], command) == ("a-1", ["sh", "-n", "$(T) $$", "", "--"])
    assert (variables["HF_HOME"], "t0ken" in str(job), base64.b64decode(secret["data"]["T"])) == (
        "$$,a=b",
        False,
        b"t0ken",
    )
    assert f"'name': '{secret['metadata']['name']}', 'key': 'T'" in str(job)


def test_a_job_is_retried_only_if_asked():
    assert [objects(f"job {LAB} {flag} -- a")[0]["spec"]["backoffLimit"] for flag in ("", "--retries 2")] == [0, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("job --image i python a.py -n 4", "unexpected extra argument"),
        ("job --image i --cmd a -- b", "not both"),
        ("job --image i --name Train", "small letters"),
        ("job --image i --name slurm-7", "slurm-NUMBER"),
        ("job --image i --env NOT_SET_HERE", "is not set here"),
        ("job --image i --env =1", "not the name of a variable"),
        ("job --image i --retries -1", "--retries must be from 0"),
        ("rayjob --image i --raycluster c --env A=1", "cannot go with --env"),
        ("pytorch --image i -N0", "--nodes must be from 1"),
        ("pytorch --image i -N2 -- torchrun --standalone a.py", "is for one node"),
    ],
)
def test_bad_flags_are_refused(line, message):
    result = run(line)
    assert (result.exit_code > 0, message in result.output) == (True, True), result.output


def test_each_pytorch_node_has_its_rank_and_the_name_of_the_first():
    job, service = objects(f"pytorch {LAB} --name t -N3 --request nvidia.com/gpu=8 --env MASTER_PORT=7 -- a")
    variables = as_started(job, 2)[1]
    names = "MASTER_ADDR WORLD_SIZE RANK PET_MASTER_ADDR PET_MASTER_PORT PET_NNODES PET_NODE_RANK PET_NPROC_PER_NODE"
    assert [variables[name] for name in names.split()] == ["t-0.t", "3", "2", "t-0.t", "7", "3", "2", "8"]
    assert job["spec"]["template"]["spec"]["subdomain"] == service["metadata"]["name"] == "t"


@pytest.mark.skipif(not TORCH, reason="MOORAGE_TEST_TORCH is not set")
@pytest.mark.parametrize(("launcher", "total"), [("torchrun", "4"), ("python", "2")])
def test_real_pytorch_sums_over_two_nodes(tmp_path, launcher, total):
    (tmp_path / "sum.py").write_text(
        "import torch, torch.distributed as d\n"
        "d.init_process_group('gloo'); t = torch.ones(1); d.all_reduce(t); print(int(t)); d.destroy_process_group()"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        local = f"--env MASTER_ADDR=127.0.0.1 --env MASTER_PORT={free.getsockname()[1]} --env GLOO_SOCKET_IFNAME=lo"
    job, _ = objects(f"pytorch --image i -N2 --request nvidia.com/gpu=2 {local} -- {launcher} sum.py")
    pods = [
        subprocess.Popen(command, env={**variables, "PATH": TORCH}, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        for command, variables in (as_started(job, index) for index in range(2))
    ]
    assert [(set("".join(pod.communicate(timeout=300)[0].split())), pod.returncode) for pod in pods] == [
        ({total}, 0)
    ] * 2


@pytest.mark.parametrize("host", ["a", "d"])
def test_a_job_gets_the_machines_that_it_lists_and_others_beside(tmp_path, host):
    nodes = [NodeBuilder(name).allocatable(cpu=4).label("kubernetes.io/hostname", name).build() for name in "abcd"]
    (path := tmp_path / "all.json").write_text(
        json.dumps(nodes + objects(f"slurm --image i -- -N3 -w {host} --wrap a"))
    )
    pods = json.loads(CliRunner().invoke(main, ["simulate", str(path), "-ojson"]).stdout)["pods"]
    assert (pods[0]["node"], len({pod["node"] for pod in pods} - {None})) == (host, 3)
