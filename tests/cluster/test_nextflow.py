"""The commands that Nextflow's Slurm executor gives, and what it reads from their answers."""

import re

import pytest

from tests.support.kube import collection
from tests.support.pods import Pods

TASK = """#!/bin/bash
#SBATCH -J nf-ALIGN_(sample_1)
#SBATCH -o {log}
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:00:00
#SBATCH --mem 512M
#SBATCH -p default
#SBATCH -A lab
{more}
set -eu
trap 'printf $? >{folder}/.exitcode' EXIT
echo "aligned on $SLURM_CPUS_PER_TASK"
exit 3
"""


@pytest.fixture
def submit(researcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    researcher.environment["MOORAGE_IMAGE"] = "lab"

    def submit(log, more=""):
        (tmp_path / ".command.run").write_text(TASK.format(log=log, more=more, folder=tmp_path))
        return re.search(r"Submitted batch job (\d+)", researcher.run("sbatch", ".command.run").output)[1]

    return submit


def states(researcher, *narrowed):
    lines = researcher.run("squeue", "--noheader", "-o", "%i %t", "-t", "all", *narrowed).stdout.splitlines()
    return dict(line.split(" ") for line in lines)


async def test_a_task_leaves_its_log_and_its_status_in_its_folder(kube, submit, tmp_path):
    name = f"slurm-{submit(tmp_path / '.command.log')}"
    kinds = (("batch/v1", "Job"), ("v1", "ConfigMap"))
    pods = Pods([await kube.request("GET", f"{collection(*kind, 'default')}/{name}") for kind in kinds], tmp_path)
    try:
        assert pods.start().wait() == [3]
    finally:
        pods.stop()
    assert [(tmp_path / each).read_text() for each in (".command.log", ".exitcode")] == ["aligned on 2\n", "3"]


async def test_tasks_are_polled_and_cancelled(researcher, submit):
    task, array = submit("/work/.command.log"), submit("/dev/null", "#SBATCH --array 0-1")
    waiting = {task: "PD", f"{array}_[0-1]": "PD"}
    assert states(researcher, "-p", "default", "-u", "ada") == states(researcher, "--only-job-state") == waiting

    researcher.run("scancel", task, f"{array}_0", f"{array}_1")
    assert states(researcher, "-u", "ada") == dict.fromkeys([task, f"{array}_0", f"{array}_1"], "CA")
