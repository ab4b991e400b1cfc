"""Runs a command in a container, through `pods/exec`, and reads the streams that it shares with `pods/attach`."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

from httpx2.websockets import HTTPXWSException, WebSocketSession
from wsproto.utilities import LocalProtocolError

from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest, path_of, title_of

PROTOCOL = "v4.channel.k8s.io"
# For a command that only passes on a request.
_ANSWER_SECONDS = 30
_KEEP_OPEN_SECONDS = 60.0


class Channel(IntEnum):
    """The first byte of each WebSocket message, which says what stream it belongs to."""

    STDIN, STDOUT, STDERR, STATUS, RESIZE = range(5)


class Command(NamedTuple):
    """A command line, and where it is to run."""

    pod: Manifest
    container: str
    words: Sequence[str]

    def start(self, connection: Connection, *streams: str) -> AbstractContextManager[WebSocketSession]:
        """`streams` are among stdin, stdout, stderr and tty."""
        query = {"container": self.container, "command": self.words, **dict.fromkeys(streams, "true")}
        return connection.websocket(f"{path_of(self.pod)}/exec", query, PROTOCOL)

    def exit_code(self, status: Mapping[str, Any]) -> int:
        """Read what `receive` returned. Raise RemoteError if the command did not run to its end."""
        if status.get("status") == "Success":
            return 0
        with suppress(KeyError, TypeError, ValueError, StopIteration):
            return next(int(each["message"]) for each in status["details"]["causes"] if each["reason"] == "ExitCode")
        raise RemoteError(f"{title_of(self.pod)}: {status.get('message') or 'the connection ended'}")


def receive(
    session: WebSocketSession, write: Callable[[Channel, bytes], None], timeout: float | None = None
) -> Mapping[str, Any]:
    """Pass on the output until it ends. Return the kubelet's Status, which is empty if none came."""
    with _kept_open(session), suppress(HTTPXWSException, TimeoutError):
        while True:
            message = session.receive_bytes(timeout)
            # Each channel opens with an empty message.
            if len(message) < 2:
                continue
            if message[0] == Channel.STATUS:
                with suppress(ValueError, TypeError):
                    return dict(json.loads(message[1:]))
            elif message[0] in (Channel.STDOUT, Channel.STDERR):
                write(Channel(message[0]), message[1:])
    return {}


@contextmanager
def _kept_open(session: WebSocketSession) -> Iterator[None]:
    """Send empty messages. containerd closes a stream that has carried nothing but pings for 4 hours."""
    done = threading.Event()

    def send() -> None:
        with suppress(HTTPXWSException, LocalProtocolError, OSError):
            while not done.wait(_KEEP_OPEN_SECONDS):
                session.send_bytes(b"")

    threading.Thread(target=send, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def output_of(connection: Connection, command: Command) -> tuple[int, str]:
    """Run a brief command, and return its exit code and all that it printed."""
    output = bytearray()
    with command.start(connection, "stdout", "stderr") as session:
        status = receive(session, lambda _, data: output.extend(data), _ANSWER_SECONDS)
    return command.exit_code(status), output.decode(errors="replace")
