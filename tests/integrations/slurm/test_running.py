"""The script, as the generated containers run it."""

import shutil
import subprocess

import pytest

from tests.support.pods import AWKWARD, PATH, wait_for


def variables(text):
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


def test_the_script_runs_once_on_the_first_node_and_knows_its_job(job):
    pods = job("echo ran >> runs; env -0 > env", "-N3 -n5 -c2 --mem=1G -p ml -J train -t 10 --gres=gpu:2").start()
    assert (pods.wait(), pods.file("runs")) == ([0, 0, 0], "ran\n")
    seen, nodes = variables(pods.file("env")), [pods.node(index) for index in range(3)]
    expected = {
        "JOB_ID": "700",
        "JOBID": "700",
        "JOB_NAME": "train",
        "JOB_USER": "ada",
        "JOB_PARTITION": "ml",
        "JOB_NODELIST": ",".join(nodes),
        "JOB_FIRST_NODE": nodes[0],
        "JOB_FIRST_NODE_IP": nodes[0],
        "NNODES": "3",
        "NTASKS": "5",
        "TASKS_PER_NODE": "2(x2),1",
        "CPUS_PER_TASK": "2",
        "CPUS_ON_NODE": "4",
        "MEM_PER_NODE": "1024",
        "GPUS_ON_NODE": "2",
        "PROCID": "0",
        "NODEID": "0",
        "SUBMIT_DIR": str(pods.work),
        "AGENT_TOKEN": "",
    }
    assert {name: seen.get(f"SLURM_{name}") for name in expected} == expected
    assert int(seen["SLURM_JOB_END_TIME"]) - int(seen["SLURM_JOB_START_TIME"]) == 600
    assert seen["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert [name for name in seen if name.startswith(("slurm_", "SLURM_ARRAY"))] == []


def test_the_script_arrives_byte_for_byte(job):
    script = b"#!/bin/sh\n#SBATCH -J caf\xe9\n\t  cat <<'END' \\\n >/dev/null\n  srun -x $(a) \xff\nEND\ncp $0 copy"
    pods = job(script).start()
    assert (pods.wait(), (pods.work / "copy").read_bytes()) == ([0], script)


@pytest.mark.parametrize("script", [b"#!/usr/bin/env python3\nprint(6 * 7)", b"a=(42)\necho ${a[0]}"])
def test_it_has_its_own_interpreter_or_else_bash(job, script):
    pods = job(script).start()
    assert (pods.wait(), pods.log()) == ([0], "42\n")


def test_names_paths_and_arguments_stay_text(job):
    name = "é $(touch pwned) 'x' `touch pwned`;*"

    def change(builder):
        return builder.sbatch_options(job_name=name, chdir=f"-{name}", output=f"{name}/%x.out", export=f"V={name}")

    pods = job('printf "%s\\0" "$SLURM_JOB_NAME" "$V" "$@"', arguments=AWKWARD, change=change)
    (pods.work / f"-{name}").mkdir()
    assert pods.start().wait() == [0]
    assert pods.file(f"-{name}/{name}/{name}.out").split("\0")[:-1] == [name, name, *AWKWARD]
    assert list(pods.directory.rglob("pwned")) == []


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ("", {"slurm-700.out": "out\nerr\n"}),
        ("-o %x-%j.%N.%n.%t.%s.%u.%%.%q", {"run.sh-700.slurm-700-0.0.0.batch.ada.%.%q": "out\nerr\n"}),
        ("-o logs/%5j.out -e logs/%A_%a.err", {"logs/00700.out": "out\n", "logs/700_4294967294.err": "err\n"}),
        ("-e e", {"slurm-700.out": "out\n", "e": "err\n"}),
        ("-o same -e ./same", {"same": "out\nerr\n"}),
        (r"-o 'a\%j'", {"a%j": "out\nerr\n"}),
        ("-o /dev/null", {}),
    ],
)
def test_output_goes_to_its_files_and_to_the_log(job, options, files):
    pods = job("echo out; echo err >&2", options).start()
    assert pods.wait() == [0]
    assert {
        str(path.relative_to(pods.work)): path.read_text() for path in pods.work.rglob("*") if path.is_file()
    } == files
    assert sorted(pods.log().split()) == ["err", "out"]


@pytest.mark.parametrize(("mode", "content"), [("truncate", "given\n"), ("append", "old\ngiven\n")])
def test_input_and_the_mode_of_the_output(job, mode, content):
    pods = job("cat", f"-i in-%j -o out --open-mode={mode}")
    (pods.work / "in-700").write_text("given\n")
    (pods.work / "out").write_text("old\n")
    assert (pods.start().wait(), pods.file("out")) == ([0], content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-D nowhere", "cannot change to nowhere"),
        ("-i no", "cannot read no"),
        ("-o /proc/no/o", "cannot write /proc/no/o"),
    ],
)
def test_a_path_that_is_not_there_fails_the_job_by_name(job, options, message):
    pods = job("touch ran", f"-N2 {options}").start()
    assert (pods.wait(), message in pods.log(), (pods.work / "ran").exists()) == ([1, 0], True, False)


def test_an_unwritable_directory_costs_only_the_default_file(job):
    pods = job("echo hello", "-D /proc").start()
    assert (pods.wait(), pods.log().splitlines()[-2:]) == (
        [0],
        ["slurm: the output goes only to the pod's log", "hello"],
    )


@pytest.mark.parametrize(("body", "status"), [("exit 7", 7), ("kill -KILL $$", 137), ("sleep 600 & seq 100000", 0)])
def test_the_first_pod_ends_as_the_script_does_with_all_its_output(job, body, status):
    pods = job(body, "-N2").start()
    assert pods.wait() == [status, 0]
    assert status or pods.log().split()[-1] == pods.file("slurm-700.out").split()[-1] == "100000"


def test_each_element_of_an_array_has_its_index_id_and_file(job):
    body = "echo $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID; exit $((SLURM_ARRAY_TASK_ID == 6))"
    pods = job(body, "-a 0,6,16-24:4%2")
    assert (pods.spec["completions"], pods.spec["parallelism"], pods.start().wait()) == (5, 2, [0, 1, 0, 0, 0])
    for position, index in enumerate([0, 6, 16, 20, 24]):
        assert pods.file(f"slurm-700_{index}.out") == f"{700 + (position + 1) % 5} 700 {index}\n"


def test_each_element_of_an_array_has_its_own_nodes(job):
    pods = job("srun printenv SLURMD_NODENAME | sort", "-a 3,5 -N2 -o %3a.%b").start()
    assert pods.wait() == [0] * 4
    assert (pods.file("003.3") + pods.file("005.5")).split() == [pods.node(index) for index in range(4)]


def test_a_cancelled_element_does_not_run(job):
    pods = job("touch ran-$SLURM_ARRAY_TASK_ID", "-a 1,11 -o /dev/null")
    pods.objects["ConfigMap"]["data"]["cancelled"] = "4\n11\n"
    assert (pods.start().wait(), [path.name for path in pods.work.iterdir()]) == ([0, 143], ["ran-1"])


@pytest.mark.parametrize(
    ("export", "copied"),
    [
        ("", {}),
        ("--export=NONE", {}),
        ("--export=ALL", {"TOKEN": "s3 '$x\n", "OTHER": "o"}),
        ("--export=ALL,OTHER=new", {"TOKEN": "s3 '$x\n", "OTHER": "new"}),
        ("--export=TOKEN,HOME", {"TOKEN": "s3 '$x\n", "HOME": "/home/ada"}),
    ],
)
def test_the_environment_is_copied_only_on_request_and_only_into_a_secret(job, export, copied):
    own = {"TOKEN": "s3 '$x\n", "OTHER": "o", "HOME": "/home/ada", "LD_PRELOAD": "/no.so", "BASH_FUNC_f%%": "() { :; }"}
    pods = job("env -0 > env", export, environment=own).start()
    assert pods.wait() == [0]
    assert {name: value for name, value in variables(pods.file("env")).items() if name in own} == copied
    assert "s3 " not in str([pods.objects["Job"], pods.objects["ConfigMap"]])


def test_an_init_image_leaves_the_variables_for_other_containers(job):
    pods = job("true", '-N2 -J "it\'s $x"', change=lambda builder: builder.init_image("busybox")).start()
    assert pods.wait() == [0, 0]
    show = '. "$0"; echo "$SLURM_JOB_NAME" $SLURM_NODEID $SLURM_JOB_FIRST_NODE'
    printed = subprocess.check_output(["sh", "-c", show, pods.root(1) / "slurm/env/slurm.env"], text=True)
    assert printed == f"it's $x 1 {pods.node(0)}\n"


def test_the_script_waits_for_the_last_node(job):
    pods = job("ls last", "-N3").start(0, 1)
    with pytest.raises(subprocess.TimeoutExpired):
        pods.processes[0].wait(0.7)
    (pods.work / "last").touch()
    assert pods.start(2).wait() == [0, 0, 0]


CHECKPOINTING = """
    srun bash -c 'trap "echo saved >> saved-$SLURM_PROCID; exit 0" TERM USR1; touch up-$SLURM_PROCID; sleep 600 & wait'
"""


def running(pods):
    wait_for(lambda: len(list(pods.work.glob("up-*"))) == 2)
    return pods


def test_an_evicted_job_may_save_its_work_and_has_not_succeeded(job):
    pods = running(job(CHECKPOINTING, "-N2").start())
    for process in pods.processes.values():
        process.terminate()
    # The second may hear that the first has gone before it hears its own signal.
    assert pods.wait() in ([143, 143], [143, 199])
    assert (pods.file("saved-0"), pods.file("saved-1")) == ("saved\n", "saved\n")
    assert "JOB 700 CANCELLED" in pods.file("slurm-700.out")


@pytest.mark.parametrize(("option", "status"), [("", 199), ("--no-requeue", 1)])
@pytest.mark.parametrize(("lost", "left"), [(1, 0), (0, 1)])
def test_a_job_ends_with_any_of_its_nodes(job, lost, left, option, status):
    pods = job("touch up-0 up-1; sleep 600", f"-N2 {option}").start()
    running(pods).kill(lost)
    assert (pods.wait()[left], f"lost {pods.node(lost)}" in pods.log(left)) == (status, True)


@pytest.mark.parametrize(
    ("body", "kind", "saved"),
    [
        (CHECKPOINTING, "", ["saved-0", "saved-1"]),
        ("trap 'touch saved-it; exit' USR1; touch up-0 up-1; sleep 600 & wait", "B:", ["saved-it"]),
    ],
)
def test_a_signal_comes_before_the_time_limit(job, tmp_path, body, kind, saved):
    # This sleep takes the timer's hour as passed once the tasks are up.
    (sleep := tmp_path / "sleep").write_text(
        '#!/bin/bash\n[[ $1 == 3??? ]] || exec /bin/sleep "$1"\n'
        "echo $1 > slept; until [[ -e up-0 && -e up-1 ]]; do /bin/sleep 0.02; done"
    )
    sleep.chmod(0o755)
    pods = job(body, f"-N2 -t 60 --signal={kind}USR1@90", path=f"{tmp_path}:{PATH}").start()
    assert (pods.wait(), sorted(path.name for path in pods.work.glob("saved-*"))) == ([0, 0], saved)
    assert 3450 < int(pods.file("slept")) <= 3510


@pytest.mark.parametrize(("told", "statuses"), [([0, 1], [143, 143]), ([1], [199, 143])], ids=["both", "the second"])
def test_tasks_get_their_signal_once_and_in_place_of_sigterm_when_a_pod_is_to_end(job, told, statuses):
    task = 'trap "sleep 0.3; echo saved >> saved-$SLURM_PROCID; exit 0" USR1; touch up-$SLURM_PROCID; sleep 600 & wait'
    pods = running(job(f"srun bash -c '{task}' > /dev/null", "-N2 -t 60 --signal=USR1@90").start())
    for index in told:
        pods.processes[index].terminate()
    assert (pods.wait(), pods.file("saved-0"), pods.file("saved-1")) == (statuses, "saved\n", "saved\n")


@pytest.mark.parametrize(("signal", "heard"), [("B:USR1@1", "USR1\nTERM\n"), ("USR1@600", "TERM\n")])
def test_sigterm_follows_the_signal_and_does_not_wait_if_nothing_got_that(job, signal, heard):
    body = """
        trap 'echo USR1 >> heard' USR1; trap 'echo TERM >> heard; exit' TERM
        sleep 600 & touch up-0 up-1
        while :; do wait; done
    """
    pods = job(body, f"--signal={signal}")
    set_variable(pods, "SLURM_AGENT_GRACE", "600")
    running(pods.start()).processes[0].terminate()
    assert (pods.wait(), pods.file("heard")) == ([143], heard)


def set_variable(pods, name, value):
    pods.spec["template"]["spec"]["containers"][0]["env"].append({"name": name, "value": value})


def test_every_node_has_the_user_and_a_folder_for_scratch(job):
    pods = job("srun sh -c 'cd $SLURM_TMPDIR && echo $USER $PWD'; rmdir $SLURM_TMPDIR", "-N2")
    set_variable(pods, "SLURM_TMPDIR", "")
    assert (pods.start().wait(), pods.log()) == ([0, 0], "ada /tmp/slurm-ada-700\n" * 2)


@pytest.fixture
def bare(tmp_path):
    """A PATH with only what every job needs."""
    (tmp_path / "bin").mkdir()
    for tool in ("bash", "date", "mkdir", "sleep", "tee"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    return str(tmp_path / "bin")


@pytest.mark.skipif(shutil.which("/opt/conda/bin/python3"), reason="this machine's Python would be found")
@pytest.mark.parametrize(
    ("options", "statuses", "said"),
    [("", [0], "slurm-700-0\n"), ("-n2", [127], "need python3"), ("-N2", [1, 1], "several nodes needs python3")],
)
def test_without_python_one_task_runs_and_more_are_refused_by_name(job, bare, options, statuses, said):
    pods = job("srun scontrol show hostnames", options, path=bare).start()
    assert (pods.wait(), said in pods.log()) == (statuses, True)
