"""Linux namespaces in which to run programs that would otherwise change the machine, as a kubelet does.

The namespaces last while a pipe from this process is open. So they end, with all their processes, mounts and network
rules, even if this process is killed.
"""

import ctypes
import os
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

_ISOLATE = Path(__file__).with_name("isolate.sh")
_CLONE_NEWNET = 0x40000000


def run(*command, **options):
    """Return what the command prints. If it fails, the error has all that it said."""
    options = {"timeout": 600} | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        said = result.stdout + result.stderr
        raise RuntimeError(f"{shlex.join(result.args)} exited with {result.returncode}:\n{said}")
    return result.stdout


def why_unavailable():
    """Say why this process cannot make namespaces, or return None if it can."""
    if os.geteuid() != 0:
        return "a real node needs root, to make its namespaces, mounts and network; run `sudo make test-node`"
    try:
        run("unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "true")
    except (OSError, RuntimeError) as error:
        return f"a real node needs namespaces, which root cannot make here, as in an unprivileged container: {error}"
    return None


@contextmanager
def isolated(*writable, keep_network=False):
    """Make namespaces in which only these folders can be written, and which have no network unless it is kept."""
    unshare = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    started = []
    try:
        with _holding([*unshare, *([] if keep_network else ["--net"]), _ISOLATE, *writable], started) as namespaces:
            yield namespaces
    finally:
        for process, _ in started:
            process.wait()


@contextmanager
def _holding(command, started):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # In a session of its own, so that Ctrl-C reaches only the tests, which then end it.
    with ExitStack() as stack, subprocess.Popen(command, text=True, start_new_session=True, **pipes) as holder:
        if (said := holder.stdout.readline()) != "ready\n":
            raise RuntimeError(f"the namespaces could not be made:\n{said}{holder.communicate()[0]}")
        (first,) = psutil.Process(holder.pid).children()
        yield Namespaces(first.pid, stack, started)


class Namespaces:
    def __init__(self, pid, stack, started):
        self.pid = pid
        self._enter = ["nsenter", f"--target={pid}", "--mount", "--uts", "--ipc", "--net", "--pid"]
        self._stack, self._started = stack, started

    def run(self, *command, **options):
        return run(*self._enter, *command, **options)

    def start(self, *command, log, path=()):
        """Start a program that runs until the namespaces end. Its PATH begins with `path`, and its TMPDIR is /run."""
        env = {"PATH": os.pathsep.join([*map(str, path), "/usr/sbin", "/usr/bin", "/sbin", "/bin"]), "TMPDIR": "/run"}
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen([*self._enter, *command], env=env, start_new_session=True, **streams)
        self._started.append((process, log))

    def check(self):
        """Fail with the end of its log if a program that was started has ended."""
        for process, log in self._started:
            assert process.poll() is None, f"{log} ends:\n{log.read_text()[-3000:]}"

    def mount_empty(self, *folders):
        """Cover each folder with an empty one in memory."""
        for folder in folders:
            self.run("mount", "--no-mtab", "--types=tmpfs", "tmpfs", folder)

    def bind(self, source, target):
        self.run("mount", "--no-mtab", "--bind", source, target)

    def host(self, name):
        """Make another host inside these, with its own name, mounts and network. It ends when they do."""
        unshare = ["unshare", "--mount", "--uts", "--net", "sh", "-c", "echo ready && exec cat"]
        inner = self._stack.enter_context(_holding([*self._enter, *unshare], self._started))
        inner.run("hostname", name)
        return inner

    @contextmanager
    def network_entered(self):
        """Put this thread, and the threads and processes that it starts, on the network of these namespaces."""
        with Path("/proc/thread-self/ns/net").open() as before, Path(f"/proc/{self.pid}/ns/net").open() as inside:
            _set_network(inside)
            try:
                yield
            finally:
                _set_network(before)


def _set_network(namespace):
    # os.setns needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
