"""salloc, srun, `scancel --signal` and `scontrol requeue`, through the API server to pods that are processes."""

import asyncio
import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.actors import acting
from tests.support.followed import JOBS
from tests.support.kube import collection, eventually, pod_path
from tests.support.pods import Pods
from tests.support.process import PROGRAM


@pytest.fixture
async def started(kube, researcher, kubelet, tmp_path):
    """Run each Job of one pod that is not named `waits`. The queue gets their processes."""
    seen, found = set(), asyncio.Queue()

    async def run_jobs(kube):
        for job in (await kube.request("GET", JOBS))["items"]:
            name = job["metadata"]["name"]
            if name not in seen and job["metadata"]["annotations"]["moorage.dev/slurm-job-name"] != "waits":
                files = await kube.request("GET", f"{collection('v1', 'ConfigMap', 'default')}/{name}")
                seen.add(name)
                pods = Pods([job | {"kind": "Job"}, files], tmp_path).start()
                stack.callback(pods.stop)
                pod = await researcher.pod_for(job)
                await kube.patch(pod_path(pod), {"metadata": job["spec"]["template"]["metadata"]})
                kubelet.commands[pod] = pods.command
                await kubelet.start(pod)
                found.put_nowait(pods)

    with ExitStack() as stack:
        async with acting(kube, run_jobs):
            yield found


async def test_srun_runs_a_command_in_a_job_that_ends_with_it(researcher, started, tmp_path):
    (tmp_path / "input").write_bytes(data := bytes(range(256)) + b"\\n\\x41")
    script = 'cat > got-$SLURM_PROCID; echo "$SLURM_JOB_NAME [$0]"; exit 7'
    with (tmp_path / "input").open() as given:
        command = await researcher.start("srun", "--image", "lab", "-ln2", "bash", "-c", script, "", stdin=given)
    assert (await command.result(), sorted(command.stdout.splitlines())) == (7, ["0: bash []", "1: bash []"])
    pods = await started.get()
    assert (pods.wait(), (pods.work / "got-1").read_bytes()) == ([7], data)


async def test_srun_under_salloc_uses_its_job(researcher, started):
    script = f"{PROGRAM} srun --pty sh -c 'echo in $SLURM_JOB_ID $SLURM_CPUS_ON_NODE; exit 3'"
    command = await researcher.start("salloc", "--image=lab", "-c2", "sh", "-c", script)
    assert await command.result() == 3, command.stderr
    pods = await started.get()
    assert (command.stdout, pods.wait()) == (f"in {pods.id} 2\n", [3])


async def test_an_srun_in_the_background_of_a_terminal_is_not_stopped(researcher, started):
    # `wait` returns 149 for a command that the terminal stops.
    script = f"exec 0<>$0 2>&0; set -m; {PROGRAM} srun --image=lab sh -c 'exit 7' & wait $!"
    ours, theirs = os.openpty()
    with open(ours), open(theirs):  # noqa: ASYNC230, PTH123
        command = await researcher.start("-c", script, os.ttyname(theirs), program="bash", start_new_session=True)
        assert await command.result() == 7


async def test_an_srun_that_is_interrupted_while_it_waits_cancels_its_job(kube, researcher, started):
    command = await researcher.start("srun", "--image=lab", "-Jwaits", "true")
    await command.says("slurm-")
    command.process.send_signal(signal.SIGHUP)
    assert (await command.result(), researcher.run("sacct", "-nP", "-oState").stdout) == (1, "CANCELLED\n")


async def test_a_job_is_signalled_joined_and_requeued_from_outside(researcher, kubelet, started):
    def run(*words, code=0):
        return asyncio.to_thread(researcher.run, *words, code=code)

    async def exists(name):
        return (pods.work / name).exists()

    body = "trap 'touch heard' USR2; touch up; while :; do sleep 600 & wait; done"
    waits = researcher.run("sbatch", "--image=lab", "--parsable", "-Jwaits", "--wrap=true").stdout.strip()
    assert "pending" in researcher.run("scontrol", "requeue", waits, code=1).stderr
    researcher.run("sbatch", "--image=lab", "--export=NONE", "-a4", f"--wrap={body}")
    pods = await started.get()
    await eventually(lambda: exists("up"))
    await run("scancel", f"{pods.id}_4", "--signal", "SIGUSR2", "--batch")
    await eventually(lambda: exists("heard"))

    step = "trap 'touch ended; exit' TERM; echo ready; sleep 600 & wait"
    command = await researcher.start("srun", f"--jobid={pods.id}_4", "sh", "-c", step, stdin=subprocess.PIPE)
    await command.says("ready")
    command.process.kill()
    await eventually(lambda: exists("ended"))

    await run("scontrol", "requeuehold", pods.id)
    assert pods.wait() == [199]
    await kubelet.end(f"slurm-{pods.id}-0", 199)
    assert researcher.run("sacct", "-nP", "-oState,Reason", f"-j{pods.id}").stdout == "PENDING|JobHeldUser\n"
    researcher.run("scancel", pods.id)
    assert researcher.run("sacct", "-nP", "-oState", f"-j{pods.id}").stdout == "CANCELLED\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("srun --image=lab", "no program"),
        ("srun --image=lab --array=1 true", "for batch jobs"),
        ("srun --image=lab --bcast true", "not supported"),
        ("srun --jobid=5 --pty -w other sh", "--nodelist: --pty"),
        ("srun --jobid=5 true", "Invalid job id"),
        ("salloc --image=lab -o file", "for batch jobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(researcher, words, message):
    assert message in researcher.run(*words.split(), code=1).stderr
