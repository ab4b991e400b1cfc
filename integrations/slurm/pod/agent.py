"""The agent on each node. It starts tasks for srun; the first node's also hands out the job's room to steps.

The first holds a connection to each of the others for the life of the job. The script starts only once all are made,
and either end of one that breaks exits, to be requeued. So a job neither starts nor goes on with a node missing.
"""

from __future__ import annotations

import itertools
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from .steps import Allocation, Want
from .tasks import Tasks, write_all
from .wire import Kind, Link, in_background

_PORT = 6821
# Another node may have a large image to pull.
_GATHERING_SECONDS = 1800
_TERMINATED = 128 + signal.SIGTERM
# The entrypoint's `slurm_again`.
_INTERRUPTED = 199
# How long the other nodes have to say that they are still there, once the script has ended.
_ANSWER_SECONDS = 60


class Agent:
    """One node's agent, with its connections to the others."""

    def __init__(self, nodes: list[str], cpus: int, gpus: int, notice_seconds: int) -> None:
        """With a notice, SIGTERM reaches the tasks that much later, and meanwhile the first node sends --signal."""
        self._notice_seconds = notice_seconds
        self._first: Link | None = None
        self._leaving = False
        self._nodes = nodes
        self._allocation = Allocation(len(nodes), cpus, gpus)
        self._room_changed = threading.Condition()
        self._step_ids = itertools.count()
        self._steps: set[Link] = set()
        self._running: dict[Tasks, threading.Thread] = {}
        self._joined = threading.Event()
        # From the first node's connections to the others: whether that node is there, and stays.
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        # The first status to come is the one to exit with.
        self._ending: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self, *, first: bool) -> int:
        signal.signal(signal.SIGTERM, lambda *_: in_background(self._leave))
        signal.signal(signal.SIGUSR2, lambda *_: self._first and in_background(self._first.send, Kind.REQUEUE))
        in_background(self._serve, _listener(alone=len(self._nodes) == 1))
        in_background(self._lead if first else self._await_first)
        status = self._ending.get()
        status = _TERMINATED if self._leaving else status
        running = dict(self._running)
        for tasks in running:
            tasks.send_signal(signal.SIGTERM if status == _TERMINATED else signal.SIGKILL)
        for thread in running.values() if status == _TERMINATED else ():
            thread.join()
        return status

    def _leave(self) -> None:
        self._leaving = True
        if self._first:
            self._first.send(Kind.SIGNAL)
            time.sleep(self._notice_seconds)
        self._ending.put(_TERMINATED)

    def _lead(self) -> None:
        """Tell the entrypoint when all are there, and then do as it says: send a signal, or finish.

        It hears back by signals: ALRM if it asks and no step runs, USR1 if a node is to end, and HUP if one is lost.
        """
        deadline = time.monotonic() + _GATHERING_SECONDS
        others: list[Link] = []
        for node in self._nodes[1:]:
            if (link := _join(node, deadline)) is None:
                return self._fail(f"{node} did not come within {_GATHERING_SECONDS // 60} minutes")
            others.append(link)
        finished = threading.Event()
        for number, link in enumerate(others, start=1):
            in_background(self._mind, self._nodes[number], link, finished)
        print(os.environ["SLURM_AGENT_PORT"], os.environ.get("SLURM_AGENT_TOKEN", ""), flush=True)
        # Not through sys.stdin, whose lock this thread could hold as the interpreter exits.
        for line in open(sys.stdin.fileno(), "rb", buffering=0, closefd=False):  # noqa: SIM115
            if line.strip().isdigit():
                for step in list(self._steps):
                    step.send(Kind.SIGNAL, int(line))
            elif line.strip().endswith(b"?"):
                if not self._steps:
                    os.kill(os.getppid(), signal.SIGALRM)
            else:
                finished.set()
                if not self._are_all_there(others):
                    return self._ending.put(_INTERRUPTED)
                for link in others:
                    link.send(Kind.DONE)
                break
        return self._ending.put(0)

    def _mind(self, node: str, link: Link, finished: threading.Event) -> None:
        for message in link:
            if message.kind is Kind.REQUEUE:
                subprocess.call([Path(__file__).with_name("control.sh"), "requeue"])
                continue
            self._answers.put(message.kind is Kind.READY)
            if message.kind is Kind.SIGNAL:
                os.kill(os.getppid(), signal.SIGUSR1)
        self._answers.put(False)
        if not finished.is_set():
            _complain(f"lost {node}")
            os.kill(os.getppid(), signal.SIGHUP)

    def _are_all_there(self, others: list[Link]) -> bool:
        """Ask each of the other nodes. A script often fails of a lost node before that node's connection breaks."""
        for link in others:
            link.send(Kind.READY)
        with suppress(queue.Empty):
            if all(self._answers.get(timeout=_ANSWER_SECONDS) for _ in others):
                return True
        _complain("lost a node")
        return False

    def _await_first(self) -> None:
        if not self._joined.wait(_GATHERING_SECONDS):
            self._fail(f"{self._nodes[0]} did not call within {_GATHERING_SECONDS // 60} minutes")

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                in_background(self._answer, Link(listener.accept()[0]))

    def _answer(self, link: Link) -> None:
        try:
            request = link.receive() if link.admits_caller() else None
            if request and request.kind is Kind.JOIN:
                self._follow(link)
            elif request and request.kind is Kind.ALLOCATE:
                self._allocate(link, Want(*request.value()))
            elif request:
                tasks = Tasks(link)
                self._running[tasks] = threading.current_thread()
                tasks.run(request.value())
                del self._running[tasks]
        finally:
            link.close()

    def _follow(self, link: Link) -> None:
        self._joined.set()
        _await_name(self._nodes[0], float(os.environ["SLURM_FIRST_NODE_TIMEOUT"]))
        link.send(Kind.READY)
        self._first = link
        while (message := link.receive()) and message.kind is Kind.READY:
            link.send(Kind.READY)
        if message or self._leaving:
            self._ending.put(0)
        else:
            _complain(f"lost {self._nodes[0]}")
            self._ending.put(_INTERRUPTED)

    def _allocate(self, link: Link, want: Want) -> None:
        """The room is the step's until its srun hangs up. Meanwhile that may send output for the pod's log."""
        if not self._allocation.could_ever_take(want):
            return link.send(Kind.REFUSED)
        with self._room_changed:
            while (seats := self._allocation.take(want)) is None:
                self._room_changed.wait()
            link.send_value(Kind.READY, seats, next(self._step_ids))
            self._steps.add(link)
        for message in link:
            write_all(sys.stderr.fileno(), message.body)
        with self._room_changed:
            self._steps.remove(link)
            self._allocation.give_back(want, seats)
            return self._room_changed.notify_all()

    def _fail(self, problem: str) -> None:
        _complain(problem)
        self._ending.put(1)


def _listener(*, alone: bool) -> socket.socket:
    if alone:
        os.environ["SLURM_AGENT_TOKEN"] = os.urandom(16).hex()
    host, port = ("127.0.0.1", 0) if alone else (os.environ["SLURM_NODE_IP"], _PORT)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    os.environ["SLURM_AGENT_PORT"] = str(listener.getsockname()[1])
    return listener


def _join(node: str, deadline: float) -> Link | None:
    pause, began, said = 0.02, time.monotonic(), False
    while time.monotonic() < deadline:
        try:
            link = Link.to(node)
            link.send(Kind.JOIN)
            if link.receive():
                return link
            link.close()
        except OSError as error:
            if not said and time.monotonic() - began > 10:
                said = True
                print(f"slurm: waiting for {node}: {error}", file=sys.stderr, flush=True)
        time.sleep(pause := min(pause * 1.5, 1))
    return None


def _await_name(node: str, seconds: float) -> None:
    """A cluster's DNS learns of a pod a moment after it starts, and tasks will want the first node at once."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            socket.getaddrinfo(node, None)
            return
        time.sleep(1)


def _complain(problem: str) -> None:
    print(f"slurm: error: {problem}", file=sys.stderr, flush=True)


def main(arguments: list[str]) -> int:
    cpus, gpus, notice_seconds = map(int, arguments)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    agent = Agent(os.environ["SLURM_JOB_NODELIST"].split(","), cpus, gpus, notice_seconds)
    try:
        return agent.run(first=os.environ["SLURM_NODEID"] == "0")
    except OSError as error:
        _complain(f"the agent cannot listen: {error}")
        return 1
