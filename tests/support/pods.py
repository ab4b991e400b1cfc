"""Runs a Slurm job's containers as processes, side by side. It plays the Job controller, the kubelet and DNS.

Each pod has a loopback address of its own, which is also its name, and a folder in place of its root for /slurm.
"""

import base64
import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"
AWKWARD = [
    "a b",
    "",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`touch pwned`",
    "$HOME",
    "*",
    "-n",
    "--",
    "é\n;",
    "\\",
    "\udcff",
]

_networks = itertools.count()


def wait_for(probe, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.02)
    return value


class Pods:
    def __init__(self, objects, directory, path=None):
        self.objects = {each["kind"]: each for each in objects}
        self.spec = self.objects["Job"]["spec"]
        self.id = int(self.objects["Job"]["metadata"]["labels"]["moorage.dev/slurm-job-id"])
        self.directory = directory
        self.work = directory / "work"
        self.work.mkdir(parents=True, exist_ok=True)
        self.processes = {}
        self.restarts = 0
        self._path = path or PATH
        self._prefix = f"127.{os.getpid() % 250 + 1}.{next(_networks) % 250}.1"

    def node(self, index):
        return f"{self._prefix}{index}"

    def start(self, *indexes):
        for index in indexes or range(self.spec["completions"]):
            root, pod = self.root(index), self.spec["template"]["spec"]
            for volume in pod["volumes"]:
                self._fill(root / "volumes" / volume["name"], volume)
            for container in pod.get("initContainers", ()):
                assert self._run(container, index).wait(30) == 0, self.log(index)
            self.processes[index] = self._run(pod["containers"][0], index)
        return self

    def wait(self):
        return [process.wait(60) for _, process in sorted(self.processes.items())]

    def command(self, words, index=0):
        """Return a command line of that pod as it must be here."""
        return [f"{self.root(index)}{word}" if word.startswith("/slurm/") else word for word in words]

    def kill(self, index):
        """End all of a container's processes at once, as running out of memory does."""
        with suppress(psutil.NoSuchProcess):
            first = psutil.Process(self.processes[index].pid)
            first.suspend()
            for process in [*first.children(recursive=True), first]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def freeze(self, index):
        """Have a node fall silent, as when its machine dies."""
        os.killpg(self.processes[index].pid, signal.SIGSTOP)

    def stop(self):
        for index, process in self.processes.items():
            if process.poll() is None:
                self.kill(index)
                process.wait()

    def root(self, index):
        return self.directory / f"pod-{self.id}-{index}"

    def log(self, index=0):
        return (self.root(index) / "log").read_text(errors="surrogateescape")

    def file(self, name):
        return (self.work / name).read_text(errors="surrogateescape")

    def _fill(self, folder, volume):
        contents = {}
        if "configMap" in volume:
            source = self.objects["ConfigMap"]
            contents = {name: text.encode() for name, text in source.get("data", {}).items()}
            contents |= {name: base64.b64decode(data) for name, data in source.get("binaryData", {}).items()}
        elif "secret" in volume:
            contents = {name: base64.b64decode(data) for name, data in self.objects["Secret"]["data"].items()}
        folder.mkdir(parents=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(volume.get("configMap", {}).get("defaultMode", 0o644))

    def _run(self, container, index):
        root = self.root(index)
        for mount in container["volumeMounts"]:
            if not (point := root / mount["mountPath"].lstrip("/")).exists():
                point.parent.mkdir(parents=True, exist_ok=True)
                point.symlink_to(root / "volumes" / mount["name"])
        fields = {"status.podIP": self.node(index), "metadata.annotations['moorage.dev/restarts']": str(self.restarts)}
        env = {
            each["name"]: each["value"].replace("$$", "$")
            if "value" in each
            else fields.get(each["valueFrom"].get("fieldRef", {}).get("fieldPath"), self.node(index))
            for each in container["env"]
        }
        env |= {"PATH": self._path, "JOB_COMPLETION_INDEX": str(index)}
        env.setdefault("SLURM_TMPDIR", str(root / "tmp"))
        if "Service" in self.objects:
            env["SLURM_NODE_NAMES"] = f"{self._prefix}@"
        with (root / "log").open("ab") as log:
            return subprocess.Popen(
                self.command(container["command"], index),
                cwd=self.work,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
