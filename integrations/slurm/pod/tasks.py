"""Runs a step's tasks on this node, for as long as its srun is there."""

from __future__ import annotations

import errno
import fcntl
import os
import queue
import resource
import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from .wire import Kind, Link, in_background

# No pipe holds more.
_PIPE_BYTES = 2**20
_POLL_MILLISECONDS = 500
# For a filter that a task has left with the last of its output.
_LINGER_SECONDS = 3
# They say which devices and which address a pod has, so srun's must not replace them.
_OF_THE_POD = ("NVIDIA_VISIBLE_DEVICES", "HOSTNAME", "JOB_COMPLETION_INDEX", "SLURM_NODE_IP", "SLURM_TMPDIR")


class Tasks:
    """The processes of one step on this node."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._pmi: dict[int, socket.socket] = {}
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._terminated = False

    def run(self, order: Mapping[str, Any]) -> None:
        own = {name: os.environ[name] for name in _OF_THE_POD if name in os.environ}
        for task in order["tasks"]:
            self._start(task, order, {**order["environment"], **task["environment"], **own})
        in_background(self._feed)
        obeying = in_background(self._obey)
        for watcher in [in_background(self._watch, rank) for rank in self._processes]:
            watcher.join()
        self._input.put(b"")
        self._link.send(Kind.DONE)
        # To hang up first, with input unread, would reset the connection and lose the last of the output.
        obeying.join()
        for ours in self._pmi.values():
            ours.close()

    def send_signal(self, number: int) -> None:
        """When a whole job is evicted, SIGTERM comes both from the kubelet and from srun."""
        if number == signal.SIGTERM and self._terminated:
            return
        self._terminated |= number == signal.SIGTERM
        for process in [process for process in list(self._processes.values()) if process.returncode is None]:
            _signal_group(process, number)

    def _start(self, task: Mapping[str, Any], order: Mapping[str, Any], environment: dict[str, str]) -> None:
        rank, command, directory = task["rank"], order["command"], order["directory"]
        program = _program(command[0], environment.get("PATH", os.defpath), directory)
        inherited = []
        try:
            if order.get("pmi"):
                self._pmi[rank], theirs = socket.socketpair()
                inherited.append(_renumbered(theirs))
                environment = {**environment, "PMI_FD": str(inherited[0]), "PMI_RANK": str(rank)}
            self._processes[rank] = subprocess.Popen(
                command,
                executable=program,
                stdin=subprocess.PIPE if task["reads"] else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd=directory,
                env=environment,
                start_new_session=True,
                pass_fds=inherited,
                preexec_fn=partial(_become, program, order, environment),
            )
        except OSError as error:
            complaint = f"srun: error: task {rank} cannot start: {error.filename or command[0]}: {error.strerror}\n"
            self._link.send(Kind.STDERR, rank, os.fsencode(complaint))
            self._link.send_value(Kind.EXITED, error.errno or errno.EIO, rank)
        for descriptor in inherited:
            os.close(descriptor)

    def _obey(self) -> None:
        for message in self._link:
            if message.kind is Kind.SIGNAL:
                self.send_signal(message.number)
            elif message.kind is Kind.PMI:
                # A client reads each answer before it asks again. One that does not must not hold up signals.
                with suppress(OSError):
                    self._pmi[message.number].send(message.body, socket.MSG_DONTWAIT)
            else:
                self._input.put(message.body)
        self.send_signal(signal.SIGKILL)

    def _feed(self) -> None:
        """srun sends no more until this has been read, so a signal never waits behind input."""
        pipes = [process.stdin for process in self._processes.values() if process.stdin]
        while chunk := self._input.get():
            for pipe in pipes:
                with suppress(OSError):
                    write_all(pipe.fileno(), chunk)
            self._link.send(Kind.READY)
        for pipe in pipes:
            pipe.close()

    def _watch(self, rank: int) -> None:
        process = self._processes[rank]
        streams = ((Kind.STDOUT, process.stdout), (Kind.STDERR, process.stderr))
        exited = threading.Event()
        pumps = [in_background(self._pump, kind, rank, pipe, exited) for kind, pipe in streams]
        requests = [self._pmi[rank].makefile("rb", buffering=0)] if rank in self._pmi else []
        relays = [in_background(self._pump, Kind.PMI, rank, each, exited) for each in requests]
        status = process.wait()
        deadline = time.monotonic() + _LINGER_SECONDS
        for pump in pumps:
            pump.join(deadline - time.monotonic())
        _signal_group(process, signal.SIGKILL)
        exited.set()
        for pump in pumps + relays:
            pump.join()
        self._link.send_value(Kind.EXITED, status, rank)

    def _pump(self, kind: Kind, rank: int, pipe: IO[bytes], exited: threading.Event) -> None:
        """A daemon that the task has left behind may keep the pipe open, so only what is in it by then is read."""
        watch = select.poll()
        watch.register(pipe, select.POLLIN)
        last = False
        with pipe, suppress(ConnectionResetError):
            while not last:
                last = exited.is_set()
                if watch.poll(0 if last else _POLL_MILLISECONDS):
                    if not (chunk := pipe.read(_PIPE_BYTES)):
                        return
                    self._link.send(kind, rank, chunk)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _renumbered(end: socket.socket) -> int:
    """Return the socket's descriptor, moved above those that a task's shell script may redirect for its own use."""
    with end:
        return fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10)


def _program(name: str, path: str, directory: str) -> str:
    """Slurm looks in the working directory too."""
    folders = (str(Path(directory, folder)) for folder in (*path.split(os.pathsep), ""))
    return name if "/" in name else shutil.which(name, path=os.pathsep.join(folders)) or name


def _become(program: str, order: Mapping[str, Any], environment: Mapping[str, str]) -> None:
    """Only the child knows its pid in time. If it cannot start the program, Popen's own try says why."""
    os.umask(order["umask"])
    for which, soft in order["limits"]:
        with suppress(ValueError):
            resource.setrlimit(which, (soft, resource.getrlimit(which)[1]))
    with suppress(OSError):
        os.execve(program, order["command"], {**environment, "SLURM_TASK_PID": str(os.getpid())})


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
