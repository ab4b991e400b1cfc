"""The namespaces keep the machine as it was. conftest.py also compares it before and after all the clusters."""

import signal
import subprocess
import sys
import time

import pytest

from tests.node import machine
from tests.node.cluster import PATIENCE_SECONDS
from tests.node.images import ROOT
from tests.node.namespaces import isolated
from tests.node.programs import node_programs

# It starts a daemon on a second host, as containerd starts a shim.
OWNER = """
import sys, time
from pathlib import Path
from tests.node.namespaces import isolated

with isolated(sys.argv[1]) as namespaces:
    namespaces.host("other").run("sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &")
    namespaces.start("sleep", "1000", log=Path(sys.argv[1], "log"))
    print(namespaces.pid, flush=True)
    time.sleep(1000)
"""


def test_only_the_given_folder_can_be_written(tmp_path):
    (tmp_path / "given").mkdir()
    paths = [tmp_path / "given", tmp_path, "/", "/var/lib", "/run", "/dev", "/sys/fs/cgroup", "/proc/sys/kernel/panic"]
    with isolated(tmp_path / "given") as inside:
        writable = inside.run("sh", "-c", 'for each; do if [ -w "$each" ]; then echo "$each"; fi; done', "sh", *paths)
        assert writable.splitlines() == [str(tmp_path / "given")]
        assert inside.run(node_programs()["ip"], "route", "show", "table", "all") == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_no_process_outlives_the_tests(number, tmp_path):
    interruptible = ["env", "--default-signal=INT", sys.executable]
    with subprocess.Popen([*interruptible, "-c", OWNER, tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as owner:
        running = machine.processes_beside(int(owner.stdout.readline()))
        owner.send_signal(number)
    assert len(running) >= 3
    deadline = time.monotonic() + PATIENCE_SECONDS
    while machine.alive(running):
        assert time.monotonic() < deadline
        time.sleep(0.1)
