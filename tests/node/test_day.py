"""A researcher's day, in real containers on a cluster where this tree's image and chart are newly installed."""

import fcntl
import json
import os
import pty
import re
import struct
import termios
from contextlib import suppress
from datetime import datetime

import pytest

from tests.node.cluster import GPU, NODES, PATIENCE_SECONDS
from tests.node.images import BASE
from tests.node.jobs import PODS, queue
from tests.node.people import NAMESPACE

# Rank 0 adds up what the others send it, which they can only while all run and its name resolves.
ADD_UP = """python - >>/shared/sum <<'END'
import os, socket, time
rank = int(os.environ["JOB_COMPLETION_INDEX"])
if rank == 0:
    server = socket.create_server(("", 5000))
    peers = [server.accept()[0] for _ in range(3)]
    print("sum", sum(int(peer.recv(8)) for peer in peers))
else:
    while True:
        try:
            socket.create_connection(("gang-0.gang", 5000), 5).sendall(b"%d" % 10**rank)
            break
        except OSError:
            time.sleep(0.5)
END"""
TWO_NODES = """#!/bin/bash
#SBATCH --job-name=pair --nodes=2 --ntasks-per-node=2 --gpus-per-node=2 --mem=64M --cpus-per-task=10m
srun bash -c 'echo task $SLURM_PROCID of $SLURM_NTASKS on $SLURM_NODEID is $(hostname) "$0"' "$1"
for name in $(scontrol show hostnames); do echo address $(getent hosts $name); done
srun bash -c 'exit $((SLURM_PROCID == 3 ? 7 : 0))'
"""


@pytest.fixture(scope="module")
def ada(admin, new):
    admin.install(new)
    return admin.researcher()


def test_the_replicas_run_unprivileged_on_a_read_only_root(admin, ada):
    replicas = admin.replicas()
    assert [
        (each["ready"], each["restartCount"]) for pod in replicas for each in pod["status"]["containerStatuses"]
    ] == [(True, 0)] * 2
    look = "id -u; grep -E '^(CapEff|Seccomp):' /proc/1/status; awk '$2 == \"/\" {print substr($4, 1, 2)}' /proc/mounts"
    said = admin.kubectl("exec", f"--namespace={NAMESPACE}", replicas[0]["metadata"]["name"], "--", "sh", "-c", look)
    assert said.split() == ["65532", "CapEff:", "0000000000000000", "Seccomp:", "2", "ro"]


def test_a_gang_waits_whole_and_then_its_members_reach_each_other(ada, jobs):
    ada.create(jobs.manifest("first", "echo >/shared/first; await done", gpus=1))
    jobs.written("first")
    headless = {"clusterIP": "None", "selector": {"batch.kubernetes.io/job-name": "gang"}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "gang"}, "spec": headless}
    ada.create(service, jobs.manifest("gang", ADD_UP, pods=4, gpus=1))

    jobs.waiting("gang", 4, "Unschedulable")
    explanation = ada.explain("job/gang")
    assert "Job default/gang waits in queue default" in explanation
    assert "room for 3 of the 4 pod(s)" in explanation
    assert jobs.nodes("gang") == [""] * 4

    jobs.let_go("done")
    assert jobs.outcome("gang") == "Complete"
    assert jobs.nodes("gang") == sorted(NODES * 2)
    assert jobs.lines("sum") == ["sum 1110"]


def test_a_preempted_gang_saves_its_work_and_returns_to_finish(admin, ada, jobs):
    admin.apply(queue("owners", guarantee={GPU: 4}), queue("borrowers"))
    training = """
        if [ -e /shared/checkpoint-$I ]; then echo resumed >>/shared/order; exit; fi
        trap 'sleep 2; touch /shared/checkpoint-$I; echo saved >>/shared/order; exit 143' TERM
        echo began >>/shared/order
        await never
    """
    ada.create(jobs.manifest("borrower", training, pods=2, gpus=2, labels={"moorage.dev/queue": "borrowers"}))
    jobs.written("order", 2)

    urgent = "echo urgent >>/shared/order; await done"
    ada.create(jobs.manifest("owner", urgent, pods=2, gpus=2, labels={"moorage.dev/queue": "owners"}))
    jobs.written("order", 6)
    assert all("owner" in message for message in jobs.events("Preempted"))

    jobs.let_go("done")
    assert (jobs.outcome("owner"), jobs.outcome("borrower")) == ("Complete", "Complete")
    assert jobs.lines("order") == [step for step in ("began", "saved", "urgent", "resumed") for _ in range(2)]


def test_a_job_that_is_stopped_ends_for_good_and_keeps_its_state_and_its_last_words(cluster, admin, ada, jobs):
    # The clock starts at the bind, so the limit allows for a container that is slow to start.
    limit = 25
    last_words = "date +%s >>/shared/signalled; sleep $((4 * I)); echo saved $I; sleep 1; exit 0"
    script = f"trap '{last_words}' TERM; echo >>/shared/began; await never"
    ada.create(jobs.manifest("endless", script, pods=2, annotations={"moorage.dev/time-limit": f"{limit}s"}))

    def sbatch(*options):
        traps = "trap 'echo warned' USR1; trap 'echo saved; sleep 1; exit' TERM"
        small = ["--image", BASE, "--parsable", "--mem=64M", "--cpus-per-task=10m"]
        return ada.moorage(
            "sbatch", *small, *options, f"--wrap={traps}; echo began; while :; do sleep 0.2; done"
        ).strip()

    numbers = array, pair, once = sbatch("-a0-1"), sbatch("-N2", "--signal=B:USR1@90"), sbatch("--no-requeue")
    cluster.until("all scripts run", lambda: sum(ada.moorage("logs", each).count("began") for each in numbers) == 4)
    ada.moorage("scancel", f"{array}_0", pair)
    ada.kubectl("annotate", f"job/slurm-{array}", "moorage.dev/time-limit=1")
    (name,) = (pod["metadata"]["name"] for pod in jobs.pods(f"slurm-{once}"))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    admin.kubectl("create", "--raw", f"{PODS}/{name}/eviction", "--filename=-", input=json.dumps(eviction))

    assert jobs.outcome("endless") == "DeadlineExceeded"
    job = jobs.get("endless")
    created = datetime.fromisoformat(job["metadata"]["creationTimestamp"]).timestamp()
    assert [int(at) >= created + limit for at in jobs.written("signalled", 2)] == [True, True]
    assert "moorage.dev/ended" in job["metadata"]["annotations"]
    assert len(jobs.lines("began")) == 2
    assert sorted(admin.kubectl("logs", "--selector=job-name=endless").splitlines()) == ["saved 0", "saved 1"]

    assert all(jobs.outcome(f"slurm-{each}") != "Complete" for each in numbers)
    states = ada.moorage("sacct", "-nP", "-o", "State", "-j", ",".join(numbers))
    assert states.split() == ["CANCELLED", "TIMEOUT", "CANCELLED", "PREEMPTED"]
    for number in (f"{array}_0", f"{array}_1", pair):
        assert re.findall("began|warned|saved", ada.moorage("logs", number)) == ["began", "saved"]


def test_sbatch_runs_tasks_on_two_nodes(cluster, ada, jobs, tmp_path):
    (tmp_path / "pair.sbatch").write_text(TWO_NODES)
    number = ada.moorage("sbatch", "--image", BASE, "--parsable", tmp_path / "pair.sbatch", "an argument").strip()

    assert ada.try_moorage("wait", number).returncode == 7
    name, log = f"slurm-{number}", ada.moorage("logs", number)
    assert sorted(re.findall(r"task \d of .*", log)) == [
        f"task {task} of 4 on {task // 2} is {name}-{task // 2} an argument" for task in range(4)
    ]
    assert jobs.nodes(name) == NODES
    assert sorted(re.findall(r"address (\S+)", log)) == sorted(pod["status"]["podIP"] for pod in jobs.pods(name))


def test_a_job_submits_another_with_its_code_and_srun_runs_from_outside(ada, jobs, tmp_path):
    (tmp_path / "find.py").write_text(
        "import os, socket\nprint('found', socket.gethostbyname(os.environ['MASTER_ADDR']))"
    )
    (tmp_path / "child.sh").write_text("#!/bin/bash\nls")
    common = ["--image", BASE, "--code", tmp_path]
    parent = ada.moorage("sbatch", *common, "--parsable", "--wrap", "echo child $(sbatch --parsable child.sh)").strip()
    retrying = "until python find.py 2>/dev/null; do sleep 0.5; done; sleep 3"
    ada.moorage("submit", "pytorch", *common, "--name", "torch", "-N", "2", "--", "sh", "-c", retrying)

    step = ada.try_moorage("srun", "--image", BASE, "bash", "-c", "echo from a step; exit 3")
    assert (step.returncode, step.stdout) == (3, "from a step\n"), step.stderr

    assert ada.try_moorage("wait", parent).returncode == 0, ada.moorage("logs", parent)
    (child,) = re.findall(r"child (\d+)", ada.moorage("logs", parent))
    ada.moorage("wait", child)
    assert "find.py" in ada.moorage("logs", child)
    assert jobs.get(f"slurm-{child}")["metadata"]["annotations"]["moorage.dev/slurm-user"] == "ada"

    assert jobs.outcome("torch") == "Complete"
    first, second = re.findall(r"found (\S+)", ada.moorage("logs", "torch"))
    assert first == second


def test_logs_are_followed_while_the_job_runs(cluster, admin, ada, jobs, tmp_path):
    script = "echo early; until [ -e /tmp/go ]; do sleep 0.2; done; seq 50000"
    options = ["--image", BASE, "--parallelism=2", "--completions=2", "--cmd", f"bash -c '{script}'", "-o", "name"]
    name = ada.moorage("submit", "job", *options).strip().rpartition("/")[2]
    log = tmp_path / "log"

    with log.open("w") as output, ada.moorage_started("logs", "-f", name, stdout=output) as following:
        cluster.until("both pods' first lines are shown", lambda: log.read_text().count("early") == 2)
        assert following.poll() is None
        pods = [pod["metadata"]["name"] for pod in jobs.pods(name)]
        for pod in pods:
            admin.kubectl("exec", pod, "--", "sh", "-c", "(sleep 1; touch /tmp/go) >/dev/null 2>&1 &")
        assert following.wait(PATIENCE_SECONDS) == 0

    for pod in pods:
        shown = re.findall(rf"^\[{pod}\] (.*)", log.read_text(), re.MULTILINE)
        # containerd 1.6 drops what is still in its pipes when a container exits, so the node may lack the last lines.
        assert shown == admin.kubectl("logs", pod).splitlines()
        assert shown[:10_001] == ["early", *map(str, range(1, 10_001))]


def test_a_terminal_is_attached_to_an_interactive_pod(cluster, ada, jobs):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 117, 0, 0))
    os.set_blocking(ours, False)
    screen = bytearray()

    def shown(text):
        with suppress(BlockingIOError):
            screen.extend(os.read(ours, 65536))
        return text in screen.decode(errors="replace")

    def answers(line, text):
        os.write(ours, f"{line}\r".encode())
        return shown(text)

    options = ["--image", BASE, "--cmd", "bash", "--rm", f"--pod-running-timeout={PATIENCE_SECONDS}s"]
    with ada.moorage_started("submit", "interactive", *options, stdin=theirs, stdout=theirs, stderr=theirs) as session:
        cluster.until("it is attached", lambda: shown("press Enter"))
        (pod,) = cluster.get(PODS)["items"]
        cluster.until("the shell answers", lambda: answers("echo on $HOSTNAME", f"on {pod['metadata']['name']}"))
        cluster.until("it has the terminal's size", lambda: answers("stty size", "31 117"))
        os.write(ours, b"exit 5\r")
        cluster.until("the command has ended", lambda: shown("") and session.poll() is not None)
    os.close(ours)
    os.close(theirs)

    assert session.returncode == 5
    cluster.until("the pod is deleted", lambda: not cluster.get(PODS)["items"])
