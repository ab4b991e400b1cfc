"""Requeueing and signalling a job that runs, from its script and from outside."""

import subprocess

import pytest

from tests.support.pods import PATH, wait_for

AGAIN = 199


def control(pods, *words):
    """Call it as `pods/exec` does, with none of the job's variables."""
    command = pods.command(["bash", "/slurm/scripts/control.sh", *words])
    return subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True, timeout=30, check=False)


def up(pods):
    wait_for((pods.work / "up").exists)
    return pods


@pytest.mark.parametrize(
    ("options", "call", "statuses"),
    [
        ("", "scontrol requeue $SLURM_JOB_ID", [AGAIN]),
        ("-a5", "scontrol requeue 700_5", [AGAIN]),
        ("-N3", "scontrol requeue JobId=700", [AGAIN] * 3),
        ("--no-requeue", "scontrol requeue 700", [0]),
        ("", "scontrol requeue 701", [0]),
    ],
)
def test_a_script_requeues_its_own_job(job, options, call, statuses):
    pods = job(f"{call}; echo $? > said", options).start()
    assert (pods.wait(), pods.file("said")) == (statuses, "0\n" if AGAIN in statuses else "1\n")


def test_a_task_on_another_node_requeues_the_job(job):
    pods = job("touch up; sleep 600", "-N2").start()
    command = up(pods).command(["/slurm/scripts/control.sh", "requeue"], 1)
    assert (subprocess.call(command), pods.wait()) == (0, [AGAIN, AGAIN])
    assert "CANCELLED DUE TO JOB REQUEUE" in pods.log()


def test_no_exit_status_of_a_script_requeues_it(job):
    assert job(f"exit {AGAIN}").start().wait() == [1]


def test_a_job_that_is_told_to_end_is_not_revived_by_its_trap(job):
    pods = job("trap 'scontrol requeue 700; exit' USR1; touch up; sleep 600 & wait", "--signal=B:USR1@1").start()
    up(pods).processes[0].terminate()
    assert pods.wait() == [143]


def test_a_cancelled_job_gets_no_warning_cannot_requeue_itself_and_is_killed_in_the_end(job):
    body = "trap 'echo warned' USR1; trap 'scontrol requeue 700; echo asked' TERM; touch up; while :; do sleep 9; done"
    pods = job(body, "-N2 --signal=B:USR1@90")
    pods.spec["template"]["spec"]["containers"][0]["env"].append({"name": "SLURM_AGENT_KILL_WAIT", "value": "2"})
    assert control(up(pods.start()), "cancel").returncode == 0
    assert (pods.wait(), "asked" in pods.log(), "warned" in pods.log()) == ([143, 0], True, False)


def test_a_script_that_fails_of_a_node_before_that_is_missed_is_requeued(job):
    pods = job("touch up; until [[ -e stopped ]]; do sleep 0.02; done; touch failed; exit 3", "-N2").start()
    up(pods).freeze(1)
    (pods.work / "stopped").touch()
    wait_for((pods.work / "failed").exists)
    pods.kill(1)
    assert pods.wait()[0] == AGAIN


@pytest.mark.parametrize(("name", "statuses"), [("python*", [0, 0]), ("slurm-agent", [1, AGAIN])])
def test_a_script_that_kills_processes_by_name_leaves_no_node_waiting_for_one_that_has_succeeded(job, name, statuses):
    siblings = "$(</proc/$PPID/task/$PPID/children)"
    body = f"for pid in {siblings}; do [[ $(</proc/$pid/comm) != {name} ]] || kill -KILL $pid; done"
    assert job(body, "-N2").start().wait() == statuses


@pytest.mark.parametrize(("target", "heard"), [("steps", "task"), ("script", "script"), ("all", "child script task")])
def test_a_signal_reaches_its_target_once(job, target, heard):
    body = """
        listen='trap "echo $0 >> heard" USR1; touch $0; until [[ -e over ]]; do sleep 0.02; done'
        trap 'echo script >> heard' USR1
        bash -c "$listen" child & srun bash -c "$listen" task &
        until [[ -e child && -e task ]]; do sleep 0.02; done
        touch up; until wait; do :; done
    """
    pods = up(job(body).start())
    assert control(pods, target, "10").returncode == 0
    wait_for(lambda: (pods.work / "heard").exists() and len(pods.file("heard").split()) == len(heard.split()))
    (pods.work / "over").touch()
    assert (pods.wait(), sorted(pods.file("heard").split())) == ([0], heard.split())
    assert "has ended" in control(pods, target, "10").stderr
