"""srun: starts a step's tasks on the job's nodes, and carries their input, output and signals."""

from __future__ import annotations

import os
import queue
import resource
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from . import containers, mpi, patterns, pmi
from .step_options import UsageError, exported, split, time_limit, want_of
from .step_variables import Step
from .steps import Seat
from .streams import Streams
from .tasks import write_all
from .wire import Kind, Link, Message, in_background

_CHUNK_BYTES = 65536
# So many chunks of output may wait for a slow reader before the tasks have to.
_MOST_WAITING = 256
_KILL_SECONDS = 30
# Open MPI's mpirun starts its daemons with srun only if it can read this, and picks its options by it.
_VERSION = "slurm 23.11.0"
_MPI_TYPES = "MPI plugin types are...\n\tnone\n\tpmi2"
_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_INHERITED_LIMITS = (resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)


class Srun:
    """One call of srun, from its options to its exit status."""

    def __init__(self, words: Sequence[str]) -> None:
        self._environment = mpi.without_outer_step(_environment_as_given())
        self._options, self._command = split(words, self._environment)
        self._limits = [(which, resource.getrlimit(which)[0]) for which in _INHERITED_LIMITS]
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._directory = Path(self._options.get("chdir", "")).absolute()
        self._nodes = os.environ["SLURM_AGENT_NODES"].split(",")
        self._links: list[Link] = []
        self._messages: queue.Queue[tuple[str, Message | None]] = queue.Queue(_MOST_WAITING)
        self._terminated = False
        # The status of what ended an MPI program. It says more than those of the ranks that were killed for it.
        self._cause = 0

    def run(self) -> int:
        if "version" in self._options or self._options.get("mpi") == "list":
            print(_VERSION if "version" in self._options else _MPI_TYPES)
            return 0
        seconds = time_limit(self._options)
        self._check_job()
        lease, step = self._allocate()
        streams = self._open_streams(step, lease)
        source = self._open_input(step)
        for seat in step.seats:
            self._links.append(link := self._connect(seat.node))
            link.send_value(Kind.LAUNCH, self._order(step, seat, reads=source is not None))
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: in_background(self._signal, number))
        taken: dict[Link, queue.SimpleQueue[bool]] = {link: queue.SimpleQueue() for link in self._links}
        for place, link in enumerate(self._links):
            in_background(self._listen, self._nodes[step.seats[place].node], link, taken[link])
        in_background(self._pass_on_alarms, lease)
        if source is not None:
            in_background(self._broadcast, source, taken)
        if seconds:
            _after(seconds, partial(self._cancel, "the step reached its time limit"))
        link_of = [self._links[place] for place, seat in enumerate(step.seats) for _ in range(seat.tasks)]
        layout = [seat.tasks for seat in step.seats]
        server = pmi.Server(step.name, layout, lambda rank, data: link_of[rank].send(Kind.PMI, rank, data))
        worst = self._collect(streams, server)
        return self._cause or worst

    def _check_job(self) -> None:
        """Refuse a step that is meant for another job, or for a container unlike this one."""
        job = self._environment
        own = (job.get("SLURM_JOB_ID"), f"{job.get('SLURM_ARRAY_JOB_ID')}_{job.get('SLURM_ARRAY_TASK_ID')}")
        if self._options.get("jobid", own[0]) not in own:
            raise UsageError(f"--jobid={self._options['jobid']}: a step can start only in this job, which is {own[0]}")
        for problem in containers.unmet(self._options, job.get("SLURM_AGENT_IMAGE", "")):
            raise UsageError(problem)
        for folder in containers.left_writable(self._options):
            print(f"srun: warning: --container-mounts: {folder} is writable in the job's pod", file=sys.stderr)

    def _allocate(self) -> tuple[Link, Step]:
        want, lease = want_of(self._options, self._environment, self._nodes), self._connect(0)
        lease.send_value(Kind.ALLOCATE, want)
        reply = lease.receive()
        if reply is None:
            raise UsageError("the job is ending")
        if reply.kind is Kind.REFUSED:
            gpus = max(want.gpus_per_task * want.tasks, want.gpus_per_node * want.nodes)
            asked = f"{want.tasks} task(s) of {want.cpus_per_task or 1} CPU(s) on {want.nodes} node(s)"
            raise UsageError(f"the job has no room for {asked}" + (f" with {gpus} GPU(s)" if gpus else ""))
        seats = [Seat(*seat) for seat in reply.value()]
        return lease, Step(reply.number, seats, want, self._nodes, self._options, self._environment)

    def _connect(self, node: int) -> Link:
        return Link.to(self._nodes[node] if len(self._nodes) > 1 else "127.0.0.1")

    def _open_streams(self, step: Step, lease: Link) -> Streams:
        options = self._options
        to_log = partial(lease.send, Kind.STDOUT, 0)
        streams = Streams(step.want.tasks, to_log, label="label" in options, unbuffered="unbuffered" in options)
        given = {Kind.STDOUT: options.get("output"), Kind.STDERR: options.get("error") or options.get("output")}
        named = {
            kind: os.devnull if name == "none" else name for kind, name in given.items() if name not in (None, "all")
        }
        for seat in step.seats if named else ():
            for rank in step.ranks(seat):
                fields = step.fields(seat, rank)
                paths = {kind: self._directory / patterns.filled(name or "", fields) for kind, name in named.items()}
                streams.redirect(rank, paths, append=options.get("open-mode", "").startswith("a"))
        return streams

    def _open_input(self, step: Step) -> int | None:
        choice = self._options.get("input", "all")
        if choice in ("all", "none") or choice.isdigit():
            return None if choice == "none" else 0
        if any(isinstance(piece, patterns.Field) and piece.letter in "tnN" for piece in patterns.pieces(choice)):
            raise UsageError("an --input file for each task or node is not supported")
        return os.open(self._directory / patterns.filled(choice, step.fields(step.seats[0], 0)), os.O_RDONLY)

    def _order(self, step: Step, seat: Seat, *, reads: bool) -> Mapping[str, Any]:
        os.umask(umask := os.umask(0))
        reader = self._options.get("input", "")
        choice = self._options.get("export") or "ALL"
        served = mpi.is_served(self._options, self._command, step.want.tasks)
        of_mpi = mpi.variables(step.name, step.want.tasks) if served else {}
        return {
            "command": self._command,
            "directory": str(self._directory / self._options.get("container-workdir", "")),
            "pmi": served,
            "umask": umask,
            "limits": self._limits,
            "environment": {**exported(choice, self._environment), **step.of_node(seat), **of_mpi},
            "tasks": [
                {
                    "rank": rank,
                    "environment": step.of_task(seat, rank),
                    "reads": reads and (not reader.isdigit() or int(reader) == rank),
                }
                for rank in step.ranks(seat)
            ],
        }

    def _signal(self, number: int) -> None:
        self._terminated |= number == signal.SIGTERM
        for link in self._links:
            link.send(Kind.SIGNAL, number)

    def _cancel(self, why: str) -> None:
        _complain(why)
        self._signal(signal.SIGTERM)
        _after(_KILL_SECONDS, partial(self._signal, signal.SIGKILL))

    def _end_program(self, why: str, status: int) -> None:
        """Ranks wait for ever for one that has gone. Those already told to end keep their time for a checkpoint."""
        if self._cause:
            return
        self._cause = status
        if self._terminated:
            _complain(why)
        else:
            self._cancel(f"{why}; ending the step")

    def _tell_server(self, server: pmi.Server, message: Message) -> None:
        rank = message.number
        try:
            if message.kind is Kind.PMI:
                return server.receive(rank, message.body)
            if server.is_in_program(rank):
                why, status = f"task {rank} ended without MPI_Finalize", _exit_status(message.value())
                if status:
                    raise pmi.ProgramError(why, status)
                # Some programs never call it, and their other ranks are about to end too.
                _after(_KILL_SECONDS, partial(self._end_program, why, 1))
            return server.exited(rank)
        except pmi.ProgramError as error:
            return self._end_program(str(error), error.status)

    def _pass_on_alarms(self, lease: Link) -> None:
        for message in lease:
            self._signal(message.number)

    def _listen(self, node: str, link: Link, taken: queue.SimpleQueue[bool]) -> None:
        last = None
        for message in link:
            if message.kind is Kind.READY:
                taken.put(True)
            elif message.kind is Kind.DONE:
                last = message
                break
            else:
                self._messages.put((node, message))
        taken.put(False)
        self._messages.put((node, last))

    @staticmethod
    def _broadcast(source: int, readers: dict[Link, queue.SimpleQueue[bool]]) -> None:
        with suppress(OSError):
            while readers and (chunk := os.read(source, _CHUNK_BYTES)):
                for link in readers:
                    link.send(Kind.STDIN, body=chunk)
                readers = {link: taken for link, taken in readers.items() if taken.get()}
        for link in readers:
            link.send(Kind.STDIN)

    def _collect(self, streams: Streams, server: pmi.Server) -> int:
        """Return the highest exit status."""
        strict = self._options.get("kill-on-bad-exit", "0") != "0"
        patience = int(self._options.get("wait", "0"))
        worst, left, needs_pmix = 0, len(self._links), False
        while left:
            node, message = self._messages.get()
            if message is None:
                worst, left = max(worst, 1), left - 1
                self._cancel(f"lost {node}")
            elif message.kind is Kind.DONE:
                left -= 1
            elif message.kind is Kind.PMI:
                self._tell_server(server, message)
            elif message.kind is not Kind.EXITED:
                needs_pmix |= message.kind is Kind.STDERR and f"Component: {mpi.NO_PMIX}".encode() in message.body
                streams.write(message.number, message.kind, message.body)
            else:
                streams.finish(message.number)
                if patience:
                    _after(patience, partial(self._cancel, f"the first task ended {patience} s ago"))
                    patience = 0
                if status := message.value():
                    how = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
                    _complain(f"{node}: task {message.number}: {how}")
                    if strict and not worst:
                        self._cancel("ending the step")
                    worst = max(worst, _exit_status(status))
                self._tell_server(server, message)
        if needs_pmix:
            _complain(mpi.NO_PMIX_ADVICE)
        return worst


def _exit_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _environment_as_given() -> dict[str, str]:
    """Python adds LC_CTYPE to its own."""
    entries = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}


def _after(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _complain(problem: str) -> None:
    write_all(sys.stderr.fileno(), os.fsencode(f"srun: error: {problem}\n"))


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return Srun(arguments).run()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (UsageError, OSError) as error:
        _complain(str(error))
        return 1
