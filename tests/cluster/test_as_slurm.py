"""The commands that tell of jobs and nodes, held against what Slurm gave for the same ones in slurm_answers.yaml."""

import re
import shlex
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from moorage.adapters.cli.jobs import sinfo, starts
from moorage.adapters.cli.main import main
from moorage.adapters.kubeconfig.files import Access, Server, User
from moorage.adapters.remote.connection import Connection
from moorage.adapters.testing import NodeBuilder, QueueBuilder
from moorage.core.model.job import ENDED
from moorage.integrations.kjob.keys import SCRIPT, TIME_LIMIT
from moorage.integrations.slurm.elements import HOLD
from tests.support.submitted import pod_spec, slurm_job
from tests.support.tenancy import install_crds

RECORDED = yaml.safe_load(Path(__file__).with_name("slurm_answers.yaml").read_text())
# The fields that `scontrol show job` has here.
SHOWN = (
    *("JobId", "ArrayJobId", "ArrayTaskId", "JobName", "UserId", "JobState", "Reason", "BatchFlag", "ExitCode"),
    *("Requeue", "Restarts"),
    *("RunTime", "TimeLimit", "SubmitTime", "StartTime", "EndTime", "Partition", "NodeList", "BatchHost"),
    *("NumNodes", "NumCPUs", "ReqTRES", "Command"),
)
# Dates, and times of under an hour.
CLOCK = re.compile(r"\d{4}-\d\d-\d\dT[\d:]{8}|(?<![-\d:])(00:\d\d|[ \d]?\d):\d\d(?![\d:])")


def without_clock(text):
    text = re.sub(r"(?m)^\w{3} \w{3} \d\d [\d:]{8} \d{4}$", "DATE", text)
    return CLOCK.sub(lambda match: "#" * len(match[0]), text)


@pytest.fixture
async def nodes(kube):
    def node(number):
        return NodeBuilder(f"node-{number}").allocatable(cpu=16, memory="8Gi").label("name", f"node-{number}")

    await kube.create(*map(node, (2, 3, 7)), node(4).cordoned(), node(5).cordoned())
    await kube.create(node(6).taint("node.kubernetes.io/unreachable"))
    offered = {"cpu": "16", "memory": "8Gi", "pods": "110"}
    await kube.patch("/api/v1/nodes/node-1/status", {"status": {"allocatable": offered}})
    # As on every node of a real cluster.
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "logs", "uid": "1"}
    for number in (5, 7):
        metadata = {"name": f"logs-{number}", "namespace": "default", "ownerReferences": [owner]}
        spec = pod_spec(resources={"requests": {"cpu": "100m", "memory": "50M"}}) | {"nodeName": f"node-{number}"}
        await kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    await install_crds(kube)
    await kube.create(QueueBuilder("gpu").spec(timeLimit={"max": "48h"}))


@pytest.fixture
async def jobs(kube, researcher, kubelet, nodes):
    async def submit(job_id, name, *on, cpu=1, annotations=None, pod=None, **shape):
        root, children = slurm_job(job_id, name, user="root", nodes=len(on) or 1, **shape)
        root["metadata"]["annotations"] |= {SCRIPT: "/work/train.sh"} | (annotations or {})
        spec = root["spec"]["template"]["spec"]
        spec |= {"schedulerName": "moorage"} | (pod or {})
        spec["containers"][0]["resources"] = {"requests": {"cpu": str(cpu), "memory": "1Gi"}}
        root = researcher.submit(root, children)
        for index, node in enumerate(on):
            await run(root, index, node)
        return root

    async def run(root, index, node=1):
        await kube.bind(pod := await researcher.pod_for(root, index), f"node-{node}")
        await kubelet.start(pod)
        return pod

    done, failed = await submit(1, "done", 1), await submit(2, "failed", 1)
    await kubelet.end("slurm-1-0")
    await researcher.conclude(done)
    await kubelet.end("slurm-2-0", 3)
    await researcher.conclude(failed, failed="exit status 3")
    late = await submit(3, "a-rather-long-name", 1, annotations={TIME_LIMIT: "60", ENDED: "its time is up"})
    await kubelet.end("slurm-3-0", 143)
    await researcher.conclude(late, failed="deadline")
    await submit(4, "never")
    await submit(5, "stopped", 1)
    researcher.run("scancel", "4", "5")
    await kube.delete_pod("slurm-5-0")
    await submit(7, "pair", 1, 2, cpu=2)
    await submit(10, "full", 3, cpu=16)
    await submit(11, "small", 4)
    sweep = await submit(12, "sweep", array="0-5", elements=6, at_once=1)
    await kubelet.end(await run(sweep, 0))
    await kubelet.end(await run(sweep, 1), 3)
    await run(sweep, 2)
    await researcher.report(sweep, completedIndexes="0", failedIndexes="1", succeeded=1, failed=1, active=1)
    await researcher.pod_for(await submit(6, "held", annotations={HOLD: "true"}))
    await researcher.pod_for(await submit(8, "big", cpu=16, pod={"nodeSelector": {"name": "node-2"}}))
    await researcher.pod_for(await submit(9, "next", annotations={"moorage.dev/after": "succeeded:Job/slurm-7"}))


@pytest.fixture
async def answer(researcher, jobs, start, kube, monkeypatch):
    """Runs a command beside a scheduler, which is asked directly, since this API server does not pass questions on."""
    port = (await (await start()).says("listening"))["port"]
    for pod, reason in {6: "Held", 8: "Unschedulable", 9: "Dependency"}.items():
        await kube.waiting(f"slurm-{pod}-0", reason)
    with closing(Connection(Access(Server(f"http://127.0.0.1:{port}"), User(), ""))) as connection:
        for module in (sinfo, starts):
            monkeypatch.setattr(module, "connection_of", lambda cluster: connection)
        environment = researcher.environment | {"USER": "root"}
        yield lambda command: CliRunner().invoke(main, shlex.split(command), env=environment, catch_exceptions=False)


def expected(case):
    """Return Slurm's output, with the known differences that the case names."""
    text = case.get("out", "")
    for name in case.get("differs", ()):
        rule = RECORDED["differences"][name]
        text, count = re.subn(rule["slurm"], rule["here"], text, flags=re.MULTILINE)
        assert count, f"{name} makes no difference to {case['command']}"
    return without_clock(text.replace("VERSION", version("moorage")))


def faults(case, result):
    status, out, wanted = case.get("status_here", case.get("status", 0)), without_clock(result.stdout), expected(case)
    if case.get("fewer_fields"):
        out, wanted = out.split(), [word for word in wanted.split() if word.split("=")[0] in SHOWN]
    if (result.exit_code, out) != (status, wanted):
        yield f"$ {case['command']}\nwanted {status}:\n{wanted}\ngot {result.exit_code}:\n{out}{result.stderr}"
    if (says := case.get("says")) and not (says in result.stderr and says in case["error"]):
        yield f"$ {case['command']}\n{result.stderr!r} and {case['error']!r} should both say {says!r}"


async def test_the_commands_answer_as_slurms_do(answer):
    """It is one test, since the jobs are dear to make."""
    found = [fault for case in RECORDED["answers"] for fault in faults(case, answer(case["command"]))]
    assert not found, "\n\n".join(found)
