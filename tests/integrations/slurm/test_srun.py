import json
import socket
from pathlib import Path

import pytest
import yaml

from moorage.integrations.slurm.pod import containers
from tests.support.pods import AWKWARD, PATH, wait_for

SHOW = (
    "echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID n=$SLURM_NTASKS N=$SLURM_NNODES/$SLURM_JOB_NUM_NODES "
    "$SLURM_STEP_TASKS_PER_NODE $SLURM_TASKS_PER_NODE ids=$SLURM_GTIDS step=$SLURM_STEP_ID "
    "gpus=${CUDA_VISIBLE_DEVICES-}"
)
CASES = yaml.safe_load(Path(__file__).with_name("srun_cases.yaml").read_text())


def lines(pods):
    assert set(pods.start().wait()) == {0}, pods.log()
    return pods.log().splitlines()


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['sbatch']} / {case['srun']}")
def test_tasks_are_laid_out_as_by_slurm(job, case):
    assert lines(job(f"srun {case['srun']} sh -c '{SHOW}' 2>/dev/null | sort", case["sbatch"])) == case["tasks"]


def test_its_own_tasks_per_node_beat_the_count_of_the_job(job):
    """Slurm 22.05 ignores the option here, with a warning."""
    assert lines(job("srun --ntasks-per-node=1 printenv SLURM_NODEID | sort", "-N2 -n4")) == ["0", "1"]


@pytest.mark.parametrize(
    ("options", "step", "seen"),
    [
        ("--gpus=2 --ntasks-per-gpu=2", "", "0 0 1 1"),
        ("-n2 --gpus=2 --gpu-bind=single:1", "", "0 1"),
        ("-n3 --gpus=2", "--gpu-bind=verbose,map_gpu:1,0", "1 0 1"),
        ("-n3 --gpus=4", "--gpu-bind=mask_gpu:0x3*2,c", "0,1 0,1 2,3"),
        ("-n2 --gpus-per-task=1 --gpu-bind=none", "", "0,1 0,1"),
        ("-n2 --gpus=2", "--gres=none", "none none"),
    ],
)
def test_which_gpus_each_task_sees(job, options, step, seen):
    found = lines(job(f"srun {step} sh -c 'echo $SLURM_PROCID ${{CUDA_VISIBLE_DEVICES:-none}}' | sort", options))
    assert [line.split()[1] for line in found] == seen.split()


def test_a_step_takes_the_job_s_mode_the_most_of_a_range_and_its_own_pid(job):
    pods = job("echo old > log; srun -N1-2 -o log sh -c 'echo $(($$ - SLURM_TASK_PID))'", "-N2 --open-mode=append")
    assert (lines(pods), pods.file("log")) == (["0", "0"], "old\n0\n0\n")


@pytest.mark.parametrize("start", ["", "srun"])
def test_a_filter_gets_to_write_the_last_of_the_output(job, start):
    assert lines(job(f"{start} bash -c 'exec > >(sleep 0.2; cat); echo last'")) == ["last"]


def test_a_login_shell_still_has_srun_on_its_path(job):
    assert lines(job(b"#!/bin/bash -l\ntype -P srun"))[-1].endswith("/slurm/scripts/srun")


def test_the_usual_way_to_start_torchrun(job):
    pods = job(
        """
        #SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=4
        nodes=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
        export NCCL_DEBUG=INFO
        mkdir code; cd code; umask 027; ulimit -Sn 777
        srun --cpu-bind=none -u torchrun --nnodes $SLURM_NNODES --rdzv_endpoint ${nodes[0]}:29500 \\
            train.py -n 3 --output x "$@"
        """,
        arguments=AWKWARD,
        path=f"{PATH}:..",
    )
    (pods.work / "torchrun").write_text(
        "#!/usr/bin/env python3\nimport json, os, resource, sys\n"
        "seen = [sys.argv[1:], dict(os.environ), os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]]\n"
        "json.dump(seen, open(os.environ['SLURM_PROCID'], 'w'))"
    )
    (pods.work / "torchrun").chmod(0o755)
    assert lines(pods) == []
    for rank in range(2):
        arguments, env, umask, files = json.loads(pods.file(f"code/{rank}"))
        own = ["--nnodes", "2", "--rdzv_endpoint", f"{pods.node(0)}:29500", "train.py", "-n", "3", "--output", "x"]
        assert (arguments, umask, files) == ([*own, *AWKWARD], 0o27, 777)
        assert (env["NCCL_DEBUG"], env["CUDA_VISIBLE_DEVICES"]) == ("INFO", "0,1,2,3")
        assert env["SLURM_NODE_IP"] == env["SLURMD_NODENAME"] == pods.node(rank)


def test_a_failing_task_is_named_and_gives_its_status_once_the_others_have_ended(job):
    body = "srun sh -c 'case $SLURM_PROCID in 1) exit 2;; 3) exit 5;; esac; sleep 0.2; touch done-$SLURM_PROCID'"
    pods = job(body, "-N2 -n4").start()
    assert (pods.wait(), sorted(path.name for path in pods.work.glob("done-*"))) == ([5, 0], ["done-0", "done-2"])
    assert f"srun: error: {pods.node(1)}: task 3: Exited with exit code 5" in pods.file("slurm-700.out")


@pytest.mark.parametrize(
    ("step", "status", "said"),
    [
        ("-K sh -c '[ $SLURM_PROCID = 1 ] && exit 3; exec sleep 600'", 143, "task 0: Terminated"),
        ("-W1 sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 600'", 143, "the first task ended 1 s ago"),
        ("--gpu-bind=near true", 1, "--gpu-bind: expected none"),
        ("sh -c 'kill -SEGV $$'", 139, "Segmentation fault"),
        ("no-such-program", 2, "no-such-program: No such file or directory"),
        ("-D /nowhere true", 2, "/nowhere: No such file or directory"),
        ("--mpi=cray_shasta true", 1, "expected pmi2, pmix or none"),
        ("--jobid=701 true", 1, "only in this job, which is 700"),
        ("--multi-prog conf", 1, "--multi-prog is not supported"),
        ("-n x true", 1, "--ntasks needs a number, not 'x'"),
        ("-w elsewhere true", 1, "elsewhere is no node of this job"),
        ("-n9 true", 1, "the job has no room for 9 task(s)"),
        ("-n2", 1, "no program to run"),
    ],
)
def test_other_ways_to_fail(job, step, status, said):
    pods = job(f"srun {step}", "-N2").start()
    assert (pods.wait(), said in pods.log(), "Traceback" in pods.log()) == ([status, 0], True, False)


def test_steps_in_the_background_share_the_nodes_and_gpus_and_wait_for_room(job):
    body = """
        for i in 1 2 3 4 5 6; do
            srun -N1 -n1 --exclusive --gres=gpu:1 sh -c '
                seat=$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES
                mkdir $seat; touch seen-$seat
                until [ $(ls -d seen-* | wc -l) = 4 ]; do sleep 0.05; done
                rmdir $seat; echo $SLURM_STEP_ID' &
        done
        wait
    """
    assert sorted(lines(job(body, "-N2 --ntasks-per-node=2 --gres=gpu:2"))) == list("012345")


def test_a_step_on_a_named_node_and_a_step_within_a_step(job):
    body = """
        second=$(scontrol show hostname | tail -n 1)
        srun -N1 -n1 -w "$second" printenv SLURMD_NODENAME
        srun -x "$second" srun -w "$second" printenv SLURMD_NODENAME
    """
    assert lines(pods := job(body, "-N2")) == [pods.node(1)] * 2


def test_input_reaches_every_task_and_output_comes_back_whole(job):
    body = """
        head -c 3000000 /dev/urandom > data
        srun cmp data < data
        srun -n1 cat data | (sleep 0.3; cmp data)
        echo one | srun -i 1 -l cat
        yes | srun true
        srun yes | head -n 1
    """
    assert lines(job(body, "-N2")) == ["1: one", "y"]


def test_lines_of_different_tasks_do_not_mix(job):
    found = lines(job("srun -l sh -c 'printf a; sleep 0.1; printf \"b\\nc\"'", "-N2 -n12"))
    assert sorted(found) == sorted(f"{rank:2}: {text}" for rank in range(12) for text in ("ab", "c"))


def test_a_file_for_each_task_is_in_the_log_too(job):
    pods = job("srun -o 'out/%J-%2t' -e errors sh -c 'echo out$SLURM_PROCID; echo err >&2'", "-N2")
    assert sorted(lines(pods)) == ["err", "err", "out0", "out1"]
    assert [pods.file(name) for name in ("out/700.0-00", "out/700.0-01", "errors")] == [
        "out0\n",
        "out1\n",
        "err\nerr\n",
    ]


def test_a_daemon_that_a_task_leaves_holds_nothing_up(job):
    assert lines(job("srun sh -c 'sleep 600 & setsid sleep 3 & echo left'")) == ["left"]


def test_it_works_after_the_script_has_changed_its_path_and_its_python(job):
    body = """
        export PATH=/usr/bin:/bin PYTHONHOME=/no
        srun --export=ALL,A=1 sh -c 'echo $A$LC_CTYPE'
        scontrol show hostnames 'n[08-10]'
    """
    assert lines(job(body)) == ["1", "n08", "n09", "n10"]


def test_it_finds_its_job_after_snakemake_has_cleared_the_environment(job):
    body = """
        unset $(compgen -e | grep ^SLURM_ | grep -vx SLURM_JOB_ID)
        sh -c 'srun -n1 --cpu-bind=q --cpus-per-task=2 --gpus=1 --nodes=1 printenv CUDA_VISIBLE_DEVICES'
        srun --jobid $SLURM_JOB_ID --export=NONE bash -c 'echo $SLURM_NTASKS $SLURM_JOB_NODELIST'
    """
    pods = job(body, "-N2 -n4 --gres=gpu:2")
    assert lines(pods) == ["0", *[f"2 {pods.node(0)},{pods.node(1)}"] * 2]


@pytest.mark.parametrize(
    ("options", "met"),
    [
        ({"container-image": "ada@reg.example:5000#team/x"}, True),
        ({"container-image": "reg.example:5000#team/x:2"}, False),
        ({"container-image": "/images/x.sqsh"}, False),
        ({"container-mounts": "/usr"}, True),
        ({"container-mounts": "/on/the/machine:/proc"}, True),
        ({"container-mounts": "/dev:/proc"}, False),
        ({"container-mounts": "/on/the/machine:/usr/bin"}, False),
        ({"container-mounts": "/nowhere:/nowhere:ro"}, False),
    ],
)
def test_which_images_and_mounts_a_pod_has(options, met):
    assert (not list(containers.unmet(options, "reg.example:5000/team/x:latest"))) == met


def test_an_agent_hears_nobody_without_the_token(job):
    pods = job("touch up; until [ -e end ]; do sleep 0.05; done; srun echo fine", "-N2").start()
    wait_for((pods.work / "up").exists)
    order = {"command": ["touch", "ran"], "directory": str(pods.work), "umask": 0, "limits": [], "environment": {}}
    body = json.dumps(order | {"tasks": [{"rank": 0, "environment": {}, "reads": False}]}).encode()
    with socket.create_connection((pods.node(1), 6821), 30) as caller:
        caller.recv(32)
        caller.sendall(bytes(32) + b"\5" + bytes(4) + len(body).to_bytes(4) + body)
        assert caller.recv(100) == b""
    (pods.work / "end").touch()
    assert (pods.wait(), pods.log(), (pods.work / "ran").exists()) == ([0, 0], "fine\nfine\n", False)
