"""sacct, sinfo and scontrol as Slurm's clients call them, and the ways to name a job."""

import asyncio
import json
import os
import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from moorage.adapters.cli.main import main
from moorage.core.model.job import ENDED
from moorage.integrations.slurm.elements import HOLD
from tests.support.kube import collection, eventually
from tests.support.submitted import job, slurm_job

JOBS = collection("batch/v1", "Job", "default")


@pytest.fixture
async def history(kube, researcher, kubelet):
    """An array of which 0 has succeeded, 2 has failed and 4 runs; a job that timed out; one cancelled; and Bob's."""
    array = researcher.submit(*slurm_job(20, "sweep", array="0-10:2", elements=6, at_once=2))
    await kubelet.end(await researcher.pod_for(array, 0))
    await kubelet.end(await researcher.pod_for(array, 1), 3)
    await kubelet.start(await researcher.pod_for(array, 2))
    await researcher.report(array, completedIndexes="0", failedIndexes="1", succeeded=1, failed=1, active=1)
    await researcher.conclude(researcher.submit(*slurm_job(40, "a-rather-long-name")), failed="deadline")
    await kube.patch(f"{JOBS}/slurm-40", {"metadata": {"annotations": {ENDED: "its time is up"}}})
    researcher.submit(*slurm_job(50))
    researcher.run("scancel", "50")
    researcher.submit(*slurm_job(60, user="bob", suspend=True))


@pytest.fixture
def lines(researcher):
    return lambda command: researcher.run(*shlex.split(command)).stdout.splitlines()


async def annotations_of(kube, name):
    return (await kube.request("GET", f"{JOBS}/{name}"))["metadata"]["annotations"]


async def test_sacct_and_squeue_answer_what_clients_ask(researcher, history, lines):
    assert lines("sacct -j 40") == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "40           a-rather-+        gpu                     1    TIMEOUT      0:0 ",
    ]
    assert lines("sacct -o JobID,State,NodeList --parsable2 -j 20 -j 50 -j 60 -j 99") == [
        "JobID|State|NodeList",
        *("20_0|COMPLETED|node-1", "20_2|FAILED|node-1", "20_4|RUNNING|node-1", "20_[6,8,10%2]|PENDING|None assigned"),
        *("50|CANCELLED|None assigned", "60|PENDING|None assigned"),
    ]
    snakemake = "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --endtime now --name train"
    assert lines(f"{snakemake} --starttime 2026-01-05T09:00") == ["50|CANCELLED"]
    assert lines("sacct -j 20_2.0 --format=Reason --noheader") == []
    assert lines("sacct -j 20_2 -n -X -o nodelist%-256") == ["node-1".ljust(257)]
    assert lines("sacct -npb -j 22") == ["20_2|FAILED|3:0|"]
    for flags, found in [
        ("-a -S now-1hour -s CA,TO -E now", "40 50"),
        ("-a -s PD", "20_[6,8,10%2] 60"),
        ("-S now+1hour -E now+2hours", "20_4 20_[6,8,10%2]"),
        ("-S 2026-01-01 -E 2026-01-02", ""),
        ("-u bob", "60"),
    ]:
        assert lines(f"sacct -nP -o jobid {flags}") == found.split()
    for flags, message in [("-o JobID,Colour", "Invalid field"), ("-S soon", "not a time"), ("-j x", "not a job id")]:
        assert message in researcher.run("sacct", *flags.split(), code=1).stderr

    assert lines("squeue '--format=%i|%T' --states=all --noheader --name train") == ["50|CANCELLED", "60|PENDING"]
    assert lines("squeue -h -o %t -t all -p GPU -u ada") == ["CA", "CD", "F", "PD", "R", "TO"]
    assert [[row[at] for at in (1, -3, -2)] for row in researcher.table("list", "slurm")[1:]] == [
        *(["sweep", "RUNNING", "-"], ["a-rather-long-name", "TIMEOUT", "-"]),
        *(["train", "CANCELLED", "-"], ["train", "PENDING", "-"]),
    ]


async def test_scontrol_shows_holds_and_releases(kube, researcher, history, lines):
    assert "MinJobAge               = 1209600 sec" in lines("scontrol show config")
    assert lines("scontrol show hostnames a,gpu[08-10]") == ["a", "gpu08", "gpu09", "gpu10"]
    (shown,) = lines("scontrol -o show job 20_2")
    assert re.match("JobId=22 ArrayJobId=20 ArrayTaskId=2 JobName=sweep .*JobState=FAILED .*ExitCode=3:0 ", shown)
    lines("scontrol hold 20")
    assert lines("squeue -hj20 -o%t:%r") == ["PD:JobHeldUser", "R:None"]
    lines("scontrol release 20,60")
    assert "JobHeldUser" not in "".join(lines("squeue -o%r"))
    for words, message in [
        ("hold 20_6", "only whole"),
        ("hold 40", "already finished"),
        ("show job 99", "Invalid job id"),
        ("show hostnames a[", "no list of hosts"),
        ("reboot", "scontrol has no"),
    ]:
        assert message in researcher.run("scontrol", *words.split(), code=1).stderr
    assert HOLD not in await annotations_of(kube, "slurm-20")


async def test_a_job_is_named_by_its_id_an_elements_or_its_name(kube, researcher, history, kubelet, lines):
    researcher.run("wait", "20_0")
    researcher.run("wait", "22", code=3)
    assert "it is running" in researcher.run("wait", "20_4", "--timeout=0", code=1).stderr
    described = researcher.run("describe", "20_2").stdout
    assert re.findall(r"slurm-20-\d", described) == ["slurm-20-1"]
    assert "failed with exit code 3" in described
    kubelet.log("slurm-20-2", "main", "default").append(b"epoch 1\n")
    logs = await researcher.start("logs", "20_4")
    assert (await logs.result(), logs.stdout) == (0, "[slurm-20-2] epoch 1\n")

    for name in ("sweep", "job/sweep", "slurm/20", "20"):
        lines(f"hold {name}")
        assert HOLD in await annotations_of(kube, "slurm-20")
        lines("hold --release job/slurm-20")
    for command in ("hold", "delete"):
        assert "part of the array 20" in researcher.run(command, "20_6", code=1).stderr
    assert "50, 60" in researcher.run("delete", "train", code=1).stderr
    researcher.submit(job("sweep"))
    assert lines("delete sweep") + lines("delete sweep") == ["job.batch/sweep deleted", "job.batch/slurm-20 deleted"]


async def test_explain_finds_a_slurm_job(researcher, start):
    server = f"127.0.0.1:{(await (await start()).says('listening'))['port']}"
    job_id = researcher.run("sbatch", "--image=lab", "--parsable", "-Jtrain", "-a3-4", "--wrap=true").stdout.strip()
    (root,) = json.loads(researcher.run("list", "-ojson").stdout)["items"]
    pod = await researcher.pod_for(root, 1)

    async def explained(name):
        words = ["explain", name, "--server", server, "-ojson"]
        result = await asyncio.to_thread(CliRunner().invoke, main, words, env=researcher.environment)
        return not result.exit_code and json.loads(result.stdout)["workload"]["name"]

    assert await eventually(lambda: explained(f"{job_id}_4")) in (pod, f"slurm-{job_id}")
    assert [await explained(each) for each in ("job/train", job_id, "job/other")] == [f"slurm-{job_id}"] * 2 + [False]


def test_the_commands_work_from_a_path(researcher, tmp_path):
    folder = tmp_path / "my bin"
    export = researcher.run("slurm-commands", folder).stdout
    script = f"{export}sinfo -o %P; sshare -U --noheader && ! srun --pty"
    result = subprocess.run(
        ["sh", "-ec", script], env=os.environ | researcher.environment, capture_output=True, text=True, check=True
    )
    assert (result.stdout, "no program to run" in result.stderr) == ("PARTITION\ndefault*\n", True)
    researcher.run("slurm-commands", folder)
    (folder / "sbatch").write_text("Slurm's own")
    assert "is not Moorage's" in researcher.run("slurm-commands", folder, code=1).stderr
    assert (folder / "sbatch").read_text() == "Slurm's own"
