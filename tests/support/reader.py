"""A reader of the manual, who types its commands as the administrator of a cluster."""

import os
import re
import shlex
import subprocess
import time
from contextlib import chdir, contextmanager
from pathlib import Path

from click.testing import CliRunner

from moorage.adapters.cli.main import main
from tests.support.control_plane import free_port
from tests.support.helm import helm_program
from tests.support.manual import ROOT, commands
from tests.support.process import PROGRAM
from tests.support.programs import KUBERNETES, cached_programs, conda_programs, skipping_if_missing

# A person is slower than the cluster, so these may be asked again until it has caught up.
_READS = re.compile(r"kubectl get |curl |moorage (explain|what-if|history|replay) ")
_ASSIGNMENT = re.compile(r"(?:export )?(\w+)=('[^']*'|\S+)")
_PLAIN_MOORAGE = re.compile(r"moorage ([^|&>$]+)(?:\| (.*))?")
# A moment with how far off it is, or the age that ends a row of kubectl's.
_TIMES = re.compile(r"\d{4}-\d\d-\d\dT[\d:]+Z \(in [^)]*\)|\b(\d+[hms])+$", re.MULTILINE)


class Reader:
    def __init__(self, plane, directory):
        self.directory = directory
        self._followed = set()
        for name in ("examples", "deploy"):
            (directory / name).symlink_to(ROOT / name)
        self._environment = {
            "PATH": os.pathsep.join([*(str(Path(each).parent) for each in _programs()), os.defpath]),
            # The tools keep their caches of the cluster there.
            "HOME": str(plane.directory),
            "KUBECONFIG": str(plane.admin_kubeconfig),
            "TOKEN": plane.admin_token,
            "USER": "ada",
            "COLUMNS": "120",
            "HELM_QPS": "1000",
        }
        self._adjustments = {
            "127.0.0.1:8080": f"127.0.0.1:{free_port()}",
            # No kubelet would make the pods ready.
            "--create-namespace --wait": "--create-namespace",
            # The image's entrypoint.
            "docker run --rm images.example.com/moorage-solver:1": "moorage",
        }

    def follow(self, page):
        """Type its commands, but for those that another page has had."""
        for command in (each for each in commands(page) if each.is_run and each not in self._followed):
            self._followed.add(command)
            self.type(*command)
            # Nothing serves it here, and it fails closed.
            if command.text.startswith("moorage webhooks "):
                self.type("kubectl delete mutatingwebhookconfiguration moorage")

    def type(self, text, shown=None):
        if assignment := _ASSIGNMENT.fullmatch(self._adjusted(text)):
            self._environment[assignment[1]] = assignment[2].strip("'")
            return
        deadline = time.monotonic() + (30 if _READS.match(text) else 0)
        while True:
            code, printed = self._attempt(self._adjusted(text))
            if code == 0 and (shown is None or _timeless(printed) == _timeless(shown)):
                return
            assert time.monotonic() < deadline, f"$ {text}\n{printed}\n" + (
                f"gave {code}" if code else f"is not\n{shown}"
            )
            time.sleep(0.2)

    @contextmanager
    def leaving_running(self, text):
        """In another terminal."""
        command = shlex.split(self._adjusted(text))
        with subprocess.Popen(command, cwd=self.directory, env=self._environment) as process:
            try:
                yield process
            finally:
                process.kill()

    def _adjusted(self, text):
        for written, typed in self._adjustments.items():
            text = text.replace(written, typed)
        return text

    def _attempt(self, text):
        given = ""
        # In this process, since each start of Python would cost more than the command.
        if plain := _PLAIN_MOORAGE.fullmatch(text):
            with chdir(self.directory):
                result = CliRunner().invoke(main, shlex.split(plain[1]), env=self._environment, catch_exceptions=False)
            if result.exit_code or not plain[2]:
                return result.exit_code, result.output
            text, given = plain[2], result.stdout
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", text],
            input=given,
            cwd=self.directory,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        return done.returncode, done.stdout


def _programs():
    with skipping_if_missing():
        # The one on PATH may be a cloud's wrapper, or too old for the server.
        kubectl = cached_programs(["kubectl"], [f"kubernetes-client=={KUBERNETES}"])["kubectl"]
        return [kubectl, PROGRAM, helm_program(), conda_programs(["curl"], ["curl"])["curl"]]


def _timeless(text):
    """Give its words, without the times and the lines of tables."""
    return re.findall(r"[^\s─│]+", _TIMES.sub("TIME", text))
