"""`moorage wait` and `moorage logs`, and attaching."""

import asyncio
import os
import pty
import signal
import sys
import termios
import threading
import tty

import pytest

from moorage.core.model.job import ENDED, REQUEUED
from moorage.integrations.kjob import keys
from tests.support.kube import collection, eventually
from tests.support.proxy import refusal
from tests.support.researcher import knowing
from tests.support.submitted import interactive, job, metadata, pod_spec, slurm_job

JOBS = collection("batch/v1", "Job", "default")

# What `moorage submit` does once it has submitted.
AFTER_SUBMITTING = """
import sys
from moorage.adapters.cli.jobs import attach, follow
from moorage.adapters.remote import Cluster
from moorage.core.errors import MoorageError

with Cluster() as cluster:
    try:
        if sys.argv[1] == "attach":
            sys.exit(attach.attach(cluster, cluster.get("v1", "Pod", "a", "default"), timeout=30))
        root = cluster.get("batch/v1", "Job", "a", "default")
        code = follow.follow(cluster, root, timeout=None, stream=True)
        follow.remove(cluster, root)
        sys.exit(code)
    except MoorageError as error:
        sys.exit(str(error))
"""


async def submitted(researcher, how, **streams):
    return await researcher.start("-c", AFTER_SUBMITTING, how, program=sys.executable, **streams)


async def until(test):
    async def probe():
        return test()

    await eventually(probe, every=0.01)


async def test_progress_is_told_through_a_preemption_to_the_result(kube, researcher, kubelet):
    root = researcher.submit(job("a"))
    waiting = await researcher.start("wait", "job", "a")
    pod = await researcher.pod_for(root)
    await researcher.unschedulable(pod, "no GPU is free \x1b[2J")
    await waiting.says("a: waiting: Unschedulable: no GPU is free \\x1b[2J\n")
    await kubelet.start(pod, waiting="ImagePullBackOff")
    await waiting.says("a: waiting: ImagePullBackOff\n")
    await kubelet.start(pod)
    await waiting.says("a: running\n")

    await kube.patch(f"{JOBS}/a", {"spec": {"suspend": True}, "metadata": {"annotations": {REQUEUED: "for b"}}})
    await waiting.says("a: suspended: for b\n")
    await kube.delete_pod(pod)
    await kube.patch(f"{JOBS}/a", {"spec": {"suspend": False}})
    await kubelet.end(await researcher.pod_for(root, name="again"), 7)
    await researcher.conclude(root, failed="too many failures")
    assert await waiting.result() == 7
    assert waiting.stderr.endswith("a: failed with exit code 7: too many failures\n")
    assert waiting.stdout == ""


async def test_no_line_is_lost_or_doubled_by_quick_pods_or_cut_streams(plane, kube, researcher, kubelet):
    researcher.submit(job("a", completions=2, parallelism=2))
    following = await submitted(researcher, "follow")

    async def both():
        return len(pods := await kube.items("Pod")) == 2 and [pod["metadata"]["name"] for pod in pods]

    with plane.controller_manager("job"):
        quick, slow = await eventually(both)
        kubelet.log(quick).append("no newline")
        await kubelet.end(quick)
        await kubelet.start(slow)
        kubelet.log(slow).append("same\nsame\n")
        await following.says(f"[{slow}] same\n")
        await following.says("a: running, 1/2 done\n")
        await kubelet.log(slow).cut()
        kubelet.log(slow).append("same\nlast\n")
        await kubelet.end(slow)
        assert await following.result() == 0
    lines = following.stdout.splitlines()
    lines.remove(f"[{quick}] no newline")
    assert lines == [f"[{slow}] {text}" for text in ("same", "same", "same", "last")]
    assert following.stderr.endswith("a: succeeded, 2/2 done\n")
    assert (await kube.request("GET", JOBS))["items"] == []


async def test_waiting_outlasts_a_server_in_trouble(plane, researcher, proxy):
    proxy.kubeconfig.write_text(proxy.kubeconfig.read_text().replace(plane.moorage_token, plane.admin_token))
    root = researcher.submit(job("a"))
    waiting = await researcher.start("wait", "job/a", "--kubeconfig", proxy.kubeconfig)
    await waiting.says("a: waiting\n")
    await proxy.cut_watch("watch jobs", refusal(503))
    proxy.inject("watch jobs", refusal(410))
    await waiting.says("injected; trying again")
    await researcher.conclude(root)
    assert await waiting.result() == 0


async def test_a_slurm_job_ends_with_the_highest_code_of_its_first_nodes(researcher, kubelet):
    root = researcher.submit(*slurm_job(40, nodes=2, array="0-1", elements=2))
    await kubelet.end(await researcher.pod_for(root, 0, name="z-earlier-attempt"), 143)
    for index, code in enumerate([0, 9, 3, 0]):
        await kubelet.end(await researcher.pod_for(root, index), code)
    await researcher.conclude(root, failed="it has failed indexes")
    assert "exit code 3" in researcher.run("wait", "40", code=3).stderr


async def test_a_time_limit_a_timeout_and_a_deletion_are_told_apart(kube, researcher):
    await researcher.conclude(researcher.submit(job("late", annotations={ENDED: "its 1h is up"})), failed="deadline")
    assert researcher.run("wait", "job", "late", code=1).stderr == "late: failed: its 1h is up\n"
    researcher.submit(job("a"))
    assert "gave up waiting for Job default/a after 0 s" in researcher.run("wait", "a", "--timeout", 0, code=1).stderr
    waiting = await researcher.start("wait", "a")
    await waiting.says("a: waiting\n")
    researcher.run("delete", "a")
    assert await waiting.result() == 1
    assert waiting.stderr.endswith("a: deleted\n")


async def test_no_thread_outlives_a_wait(researcher):
    researcher.submit(job("a"))
    before = set(threading.enumerate())
    researcher.run("wait", "a", "--timeout", 0, code=1)
    await until(lambda: set(threading.enumerate()) <= before)
    assert researcher.table("list", "-o", "name") == [["job.batch/a"]]


async def test_ray_and_a_job_that_kueue_holds_back(kube, researcher, kubelet):
    workload = ("kueue.x-k8s.io/v1beta2", "Workload")
    async with knowing(kube, ("ray.io/v1", "RayJob"), ("ray.io/v1", "RayCluster"), workload):
        own = metadata("a", "RayJob", labels={keys.LOCAL_QUEUE: "lab"})
        root = researcher.submit(
            {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": own, "spec": {"suspend": True}}
        )
        following = await researcher.start("logs", "-f", "rayjob", "a")
        own = metadata("w", "", "default", {"kueue.x-k8s.io/job-uid": root["metadata"]["uid"]})
        spec = {"podSets": [{"name": "main", "count": 1, "template": {"spec": pod_spec()}}]}
        (held,) = await kube.create({"apiVersion": workload[0], "kind": "Workload", "metadata": own, "spec": spec})
        condition = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": "no quota"}
        await researcher.report(held, conditions=[condition | {"lastTransitionTime": "2026-01-01T00:00:00Z"}])
        await following.says("a: suspended: no quota\n")
        assert "suspended: no quota" in researcher.run("describe", "a").stdout

        await researcher.report(root, rayClusterName="c")
        for name, label in (("head", {"ray.io/cluster": "c"}), ("submitter", {"batch.kubernetes.io/job-name": "a"})):
            own = metadata(name, "", "default", label)
            await kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": own, "spec": pod_spec()})
            kubelet.log(name).append(f"from the {name}\n")
        await kubelet.start("head")
        await kubelet.end("submitter")
        await researcher.report(root, jobDeploymentStatus="Complete", jobStatus="FAILED", message="it raised")
        assert (await following.result(), following.stdout) == (0, "from the submitter\n")
        assert researcher.run("wait", "rayjob/a", code=1).stderr == "a: failed: it raised\n"

        root = researcher.submit(
            {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata("a", "RayCluster")}
        )
        await researcher.report(root, state="ready", desiredWorkerReplicas=2, desiredCPU="3")
        assert researcher.run("wait", "raycluster", "a").stderr == "a: ready\n"
        assert "say rayjob/a or raycluster/a" in researcher.run("wait", "a", code=1).stderr
        assert researcher.table("list", "rayjob")[1][:-1] == ["a", "-", "lab", "c", "FAILED", "Complete", "-", "-"]
        assert researcher.table("list", "raycluster")[1][:-1] == ["a", "-", "-", "2", "0", "3", "-", "-", "ready"]


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


async def shown(ours, ending):
    """Return what the terminal shows, up to that."""
    screen = bytearray()

    def arrived():
        try:
            screen.extend(os.read(ours, 4096))
        except BlockingIOError:
            return False
        return screen.endswith(ending)

    await until(arrived)
    return bytes(screen)


async def test_a_pipe_gets_a_logs_bytes_and_a_terminal_only_text(researcher, kubelet, terminal):
    root = researcher.submit(job("a", containers=("main", "side")))
    assert "no log to show; its state is waiting" in researcher.run("logs", "a").stderr
    assert "no container sied (did you mean side?)" in researcher.run("logs", "a", "-c", "sied", code=1).stderr
    await kubelet.start(await researcher.pod_for(root))
    kubelet.log("a-0").append(b"\x1b[31mred\x1b]0;title\x07\t\xff\r\n")
    kubelet.log("a-0", "side").append("beside\n")
    ours, theirs = terminal
    tty.setraw(theirs)
    piped, seen = await researcher.start("logs", "a", "-c", "main"), await researcher.start("logs", "a", stdout=theirs)
    assert (await piped.result(), piped.stdout) == (0, "\x1b[31mred\x1b]0;title\x07\t\udcff\r\n")
    expected = "[a-0/main] \x1b[31mred\\x1b]0;title\\x07\t\ufffd\r\n[a-0/side] beside\n"
    assert (await seen.result(), await shown(ours, b"beside\n")) == (0, expected.encode())


async def test_a_lost_node_hides_only_its_own_log(kube, researcher, kubelet):
    root = researcher.submit(job("a", completions=2))
    await kube.bind(await researcher.pod_for(root, 0), "lost")
    await kubelet.start("a-0")
    await kubelet.end(await researcher.pod_for(root, 1))
    kubelet.log("a-1").append("kept\n")
    reading, following = await researcher.start("logs", "a"), await researcher.start("logs", "-f", "a")
    assert (await reading.result(), reading.stdout) == (1, "[a-1] kept\n")
    assert "cannot read the log of a-0" in reading.stderr
    await following.says("cannot read the log of a-0")
    await following.says("[a-1] kept\n")


async def test_a_closed_pipe_and_ctrl_c_end_it_quietly(researcher, kubelet):
    await kubelet.start(await researcher.pod_for(researcher.submit(job("a"))))
    kubelet.log("a-0").append("line\n")
    reader, writer = os.pipe()
    os.close(reader)
    unread, read = await researcher.start("logs", "-f", "a", stdout=writer), await researcher.start("logs", "-f", "a")
    os.close(writer)
    await read.says("line\n")
    read.process.send_signal(signal.SIGINT)
    assert (await unread.result(), unread.stderr) == (1, "")
    assert (await read.result(), read.stderr) == (1, "\nAborted!\n")


async def attached(researcher, kubelet, **streams):
    researcher.submit(interactive("a"))
    command = await submitted(researcher, "attach", **streams)
    await command.says("a: waiting\n")
    await kubelet.start("a")
    return command, await asyncio.wait_for(kubelet.attachments.get(), 30)


async def test_a_terminal_is_raw_while_attached_and_the_exit_code_comes_back(researcher, kubelet, terminal):
    ours, theirs = terminal
    termios.tcsetwinsize(ours, (24, 80))
    before = termios.tcgetattr(theirs)
    command, shell = await attached(researcher, kubelet, stdin=theirs, stdout=theirs)
    assert shell.query == {"input": "1", "output": "1", "tty": "1"}
    await until(lambda: shell.sizes)
    os.write(ours, b"ls\r\x03")
    await until(lambda: shell.stdin == b"ls\r\x03")
    await shell.write(b"file\n$ ")
    assert await shown(ours, b"$ ") == b"file\n$ "
    termios.tcsetwinsize(ours, (50, 132))
    await until(lambda: shell.sizes == [{"Width": 80, "Height": 24}, {"Width": 132, "Height": 50}])
    await shell.close()
    await kubelet.end("a", 3)
    assert await command.result() == 3
    assert termios.tcgetattr(theirs) == before


async def test_a_terminal_is_restored_after_sigterm(researcher, kubelet, terminal):
    ours, theirs = terminal
    termios.tcsetwinsize(ours, (24, 80))
    before = termios.tcgetattr(theirs)
    command, shell = await attached(researcher, kubelet, stdin=theirs, stdout=theirs)
    await until(lambda: shell.sizes)
    assert termios.tcgetattr(theirs) != before
    command.process.terminate()
    assert await command.result() == 128 + signal.SIGTERM
    assert termios.tcgetattr(theirs) == before


async def test_piped_input_reaches_the_container_and_then_ends(researcher, kubelet):
    command, shell = await attached(researcher, kubelet, stdin=asyncio.subprocess.PIPE)
    command.process.stdin.write(b"echo hi\n")
    command.process.stdin.close()
    await until(lambda: shell.stdin == b"echo hi\n\x04")
    await shell.write(b"hi\n")
    await shell.close()
    await kubelet.end("a")
    assert (await command.result(), command.stdout, shell.sizes) == (0, "hi\n", [])


async def test_a_pod_that_ended_before_the_attach_shows_its_log(researcher, kubelet):
    researcher.submit(interactive("a"))
    kubelet.log("a").append("zsh: not found\n")
    await kubelet.end("a", 127)
    command = await submitted(researcher, "attach")
    assert (await command.result(), command.stdout) == (127, "zsh: not found\n")
