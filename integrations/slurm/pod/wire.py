"""Framed messages between srun and the nodes' agents. Only a caller that knows the job's token is heard."""

from __future__ import annotations

import enum
import hmac
import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_HEADER = struct.Struct("!BII")
_NONCE_BYTES = 32
_GREETING_SECONDS = 30
# A peer whose machine has died is noticed after about two minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class Kind(enum.IntEnum):
    # The same as their file descriptors.
    STDIN = 0
    STDOUT = 1
    STDERR = 2
    # Requests, each the first message of a connection.
    JOIN = 3
    ALLOCATE = 4
    LAUNCH = 5
    # The request is granted, or the last input is used up.
    READY = 6
    REFUSED = 7
    SIGNAL = 8
    EXITED = 9
    DONE = 10
    # Bytes from or for a task's PMI socket.
    PMI = 11
    # To the first node, from one on which a task has called `scontrol requeue`.
    REQUEUE = 12


class Message(NamedTuple):
    """One frame on a connection."""

    kind: Kind
    # A task's rank, or a signal.
    number: int
    body: bytes

    def value(self) -> Any:
        return json.loads(self.body)


class Link:
    """Any thread may send. Once the peer has gone, that does nothing, and the messages end."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.settimeout(_GREETING_SECONDS)
        self._socket = connection
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()

    @classmethod
    def to(cls, host: str) -> Link:
        """Connect to a node's agent. Raise OSError if it is not there."""
        link = cls(socket.create_connection((host, int(os.environ["SLURM_AGENT_PORT"])), _GREETING_SECONDS))
        link._socket.sendall(_proof(link._reader.read(_NONCE_BYTES)))
        link._socket.settimeout(None)
        return link

    def admits_caller(self) -> bool:
        nonce = os.urandom(_NONCE_BYTES)
        try:
            self._socket.sendall(nonce)
            proof = self._reader.read(len(_proof(nonce)))
        except OSError:
            return False
        self._socket.settimeout(None)
        return hmac.compare_digest(proof, _proof(nonce))

    def send(self, kind: Kind, number: int = 0, body: bytes = b"") -> None:
        with self._sending, suppress(OSError):
            self._socket.sendall(_HEADER.pack(kind, number, len(body)) + body)

    def send_value(self, kind: Kind, value: object, number: int = 0) -> None:
        self.send(kind, number, json.dumps(value).encode())

    def __iter__(self) -> Iterator[Message]:
        while message := self.receive():
            yield message

    def receive(self) -> Message | None:
        try:
            kind, number, length = _HEADER.unpack(self._reader.read(_HEADER.size))
            body = self._reader.read(length)
        except (OSError, struct.error):
            return None
        return Message(Kind(kind), number, body) if len(body) == length else None

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _proof(nonce: bytes) -> bytes:
    """A token that is good beyond this pod is kept out of the environment, which scripts like to print."""
    token = os.environ.get("SLURM_AGENT_TOKEN") or (Path(__file__).parents[1] / "secret" / "token").read_text()
    return hmac.digest(token.encode(), nonce, "sha256")
