"""A server for PMI-1 and PMI-2, the protocols by which the ranks of MPICH and its relatives find each other.

Each task inherits a socket, whose bytes its node's agent carries to and from srun. So one server sees the whole step,
and there is nothing to merge among nodes. It does no I/O itself.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

_LONGEST_REQUEST = 65536
_LONGEST_VALUE = 1024
_LENGTH_BYTES = 6
# In version 2 a semicolon is doubled within a value. Values are kept as they came, and so need no escaping.
_PAIRS = {1: re.compile(r"(\S+?)=((?<=\bvalue=).*|(?<=\bmessage=).*|\S*)"), 2: re.compile(r"([^=;]+)=((?:[^;]|;;)*);")}
_REFUSALS = {"publish_name": "publish_result", "unpublish_name": "unpublish_result", "lookup_name": "lookup_result"}


class ProgramError(Exception):
    """The ranks cannot go on, so the step must end with this exit status."""

    def __init__(self, why: str, status: int = 1) -> None:
        super().__init__(why)
        self.status = status


class _Client:
    def __init__(self, node: int) -> None:
        self.node = node
        self.unread = b""
        # It is 0 outside of init and finalize.
        self.version = 0
        # A task may run MPI programs one after another, and none must see the keys of an earlier one.
        self.program = 0
        # What a threaded client needs back, to match the answer to its request.
        self.thread: dict[str, str] = {}


class Server:
    """The key-value store and the barrier of one step."""

    def __init__(self, name: str, tasks_per_node: Sequence[int], send: Callable[[int, bytes], None]) -> None:
        self._name = name
        self._send = send
        self._clients = [_Client(node) for node, tasks in enumerate(tasks_per_node) for _ in range(tasks)]
        self._of_job = {"PMI_process_mapping": _mapping(tasks_per_node), "universeSize": str(len(self._clients))}
        # By program, node and key. The node is None for what the whole step shares.
        self._values: dict[tuple[int, int | None, str], str] = {}
        self._awaited: dict[tuple[int, int | None, str], list[int]] = {}
        self._at_barrier: set[int] = set()
        self._gone: list[int] = []

    def receive(self, rank: int, data: bytes) -> None:
        """Answer the requests that these bytes complete. Raise ProgramError if the step must end."""
        client = self._clients[rank]
        client.unread += data
        while (request := self._next_request(rank)) is not None:
            client.thread = {"thrid": request["thrid"]} if "thrid" in request else {}
            if request.get("cmd") == "init":
                self._init(rank, request)
            elif request.get("cmd") == "abort":
                code = request.get("exitcode", "")
                status = int(code) % 256 if re.fullmatch("-?[0-9]{1,10}", code) else 1
                raise ProgramError(f"task {rank} aborted the MPI program", status or 1)
            elif client.version == 2:
                self._answer_2(rank, request)
            else:
                self._answer_1(rank, request)
        self._check_waits()

    def is_in_program(self, rank: int) -> bool:
        """Return whether the task has called MPI_Init, and not yet MPI_Finalize."""
        return bool(self._clients[rank].version)

    def exited(self, rank: int) -> None:
        """Raise ProgramError if others wait for this task."""
        self._gone.append(rank)
        self._check_waits()

    def _check_waits(self) -> None:
        if self._gone and (self._at_barrier or self._awaited):
            raise ProgramError(f"task {self._gone[0]} has ended, and the MPI program's other ranks wait for it")

    def _next_request(self, rank: int) -> dict[str, str] | None:
        client = self._clients[rank]
        unread = client.unread
        if client.version == 2 and not unread.startswith(b"cmd="):
            if len(unread) < _LENGTH_BYTES:
                return None
            if not unread[:_LENGTH_BYTES].strip().isdigit():
                raise ProgramError(f"task {rank} sent something that is not PMI")
            version, start, end = 2, _LENGTH_BYTES, _LENGTH_BYTES + int(unread[:_LENGTH_BYTES])
        else:
            version, start, end = 1, 0, unread.find(b"\n") + 1 or len(unread) + 1
        if end > _LONGEST_REQUEST:
            raise ProgramError(f"task {rank} sent a PMI request of over {_LONGEST_REQUEST} bytes")
        if end > len(unread):
            return None
        client.unread = unread[end:]
        return dict(_PAIRS[version].findall(unread[start:end].decode("latin-1")))

    def _init(self, rank: int, request: Mapping[str, str]) -> None:
        client = self._clients[rank]
        if client.version:
            raise ProgramError(f"task {rank} started a second MPI program before its first had called MPI_Finalize")
        version, subversion = (2, 0) if request.get("pmi_version") == "2" else (1, 1)
        self._reply(rank, "response_to_init", pmi_version=version, pmi_subversion=subversion)
        client.version, client.program = version, client.program + 1

    def _answer_1(self, rank: int, request: Mapping[str, str]) -> None:
        client, command, key = self._clients[rank], request.get("cmd", ""), request.get("key", "")
        if command == "get_maxes":
            self._reply(rank, "maxes", kvsname_max=256, keylen_max=64, vallen_max=_LONGEST_VALUE)
        elif command == "get_appnum":
            self._reply(rank, "appnum", appnum=0)
        elif command == "get_my_kvsname":
            self._reply(rank, "my_kvsname", kvsname=self._name)
        elif command == "get_universe_size":
            self._reply(rank, "universe_size", size=len(self._clients))
        elif command == "put":
            self._values[client.program, None, key] = request.get("value", "")
            self._reply(rank, "put_result")
        elif command == "get":
            value = self._values.get((client.program, None, key), self._of_job.get(key))
            if value is None:
                self._reply(rank, "get_result", rc=-1, msg="key_not_found")
            else:
                self._reply(rank, "get_result", value=value)
        elif command == "barrier_in":
            self._enter_barrier(rank)
        elif command == "finalize":
            self._reply(rank, "finalize_ack")
            client.version = 0
        elif command in _REFUSALS:
            self._reply(rank, _REFUSALS[command], rc=1, msg="not_supported")
        else:
            raise _unsupported(rank, command or request.get("mcmd", ""))

    def _answer_2(self, rank: int, request: Mapping[str, str]) -> None:
        client, command, key = self._clients[rank], request.get("cmd", ""), request.get("key", "")
        answer, of_step = f"{command}-response", (client.program, None, key)
        if command == "fullinit":
            fixed = {"pmi-version": 2, "pmi-subversion": 0, "appnum": 0, "debugged": "FALSE", "pmiverbose": "FALSE"}
            self._reply(rank, answer, rank=rank, size=len(self._clients), **fixed)
        elif command == "job-getid":
            self._reply(rank, answer, jobid=self._name)
        elif command == "info-getjobattr":
            self._reply_found(rank, answer, self._of_job.get(key))
        elif command == "kvs-put":
            self._values[of_step] = request.get("value", "")
            self._reply(rank, answer)
        elif command == "kvs-get":
            self._reply_found(rank, answer, self._values.get(of_step, self._of_job.get(key)))
        elif command == "kvs-fence":
            self._enter_barrier(rank)
        elif command in ("info-putnodeattr", "info-getnodeattr"):
            self._answer_of_node(rank, request)
        elif command == "finalize":
            self._reply(rank, answer)
            client.version = 0
        elif command.startswith("name-"):
            self._reply(rank, answer, rc=1, errmsg="not supported")
        else:
            raise _unsupported(rank, command)

    def _answer_of_node(self, rank: int, request: Mapping[str, str]) -> None:
        client, askers = self._clients[rank], [rank]
        key = (client.program, client.node, request.get("key", ""))
        if request["cmd"] == "info-putnodeattr":
            self._values[key] = request.get("value", "")
            self._reply(rank, "info-putnodeattr-response")
            askers = self._awaited.pop(key, [])
        elif key not in self._values and request.get("wait", "").upper() == "TRUE":
            self._awaited.setdefault(key, []).append(rank)
            return
        for asker in askers:
            self._reply_found(asker, "info-getnodeattr-response", self._values.get(key))

    def _enter_barrier(self, rank: int) -> None:
        self._at_barrier.add(rank)
        if len(self._at_barrier) == len(self._clients):
            self._at_barrier.clear()
            for each, client in enumerate(self._clients):
                self._reply(each, "kvs-fence-response" if client.version == 2 else "barrier_out")

    def _reply_found(self, rank: int, command: str, value: str | None) -> None:
        self._reply(rank, command, **({"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}))

    def _reply(self, rank: int, command: str, /, **fields: object) -> None:
        client = self._clients[rank]
        pairs = [f"{key}={value}" for key, value in {"cmd": command, **client.thread, "rc": 0, **fields}.items()]
        body = ";".join(pairs) + ";"
        text = f"{len(body):<{_LENGTH_BYTES}}{body}" if client.version == 2 else " ".join(pairs) + "\n"
        self._send(rank, text.encode("latin-1"))


def _unsupported(rank: int, command: str) -> ProgramError:
    return ProgramError(f"task {rank} sent the PMI request {command[:40]!r}, which is not supported")


def _mapping(tasks_per_node: Sequence[int]) -> str:
    """Write which ranks share a node. Each block is a first node, a number of nodes, and the tasks on each."""
    blocks, first = [], 0
    for tasks, run in itertools.groupby(tasks_per_node):
        nodes = len(list(run))
        blocks.append(f"({first},{nodes},{tasks})")
        first += nodes
    return f"(vector,{','.join(blocks)})"
