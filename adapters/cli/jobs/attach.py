"""Joins the terminal to a pod's first container."""

import json
import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from httpx2.websockets import HTTPXWSException, WebSocketSession
from wsproto.utilities import LocalProtocolError

from moorage.adapters.cli.jobs.follow import ProgressReporter, follow
from moorage.adapters.cli.jobs.tracker import Tracker
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.execution import PROTOCOL, Channel, receive
from moorage.adapters.remote.paths import Manifest, path_of, title_of
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.pods import exit_code_of
from moorage.integrations.kjob.status import Phase

_END_OF_FILE = b"\x04"
# How long the kubelet may take to report that the container has ended.
_REPORT_SECONDS = 15
_POLL_SECONDS = 0.1


def attach(cluster: Cluster, pod: Manifest, *, timeout: float) -> int:
    """Wait so long for the pod to run, attach to it, and return its container's exit code."""
    container = pod["spec"]["containers"][0]
    with Tracker(cluster, pod) as tracker:
        if ProgressReporter(tracker).until(timeout, None, Phase.RUNNING).phase is not Phase.RUNNING:
            return _show_ended(cluster, tracker.root)
        try:
            failure = _attach_streams(cluster, pod, container)
        except RemoteError as error:
            if _exit_code(tracker, container["name"], seconds=2) is None:
                raise RemoteError(f"cannot attach to {title_of(pod)}: {error}", error.status) from None
            return _show_ended(cluster, tracker.root)
        # Unlike exec, attach does not pass on the exit code.
        code = _exit_code(tracker, container["name"], _REPORT_SECONDS)
    if code is not None:
        return code
    if tracker.deleted:
        raise MoorageError(f"{title_of(pod)} was deleted")
    again = f"kubectl attach -it -n {pod['metadata']['namespace']} {pod['metadata']['name']}"
    raise MoorageError(f"{failure or 'the connection ended'}, but {title_of(pod)} runs on; go back with `{again}`")


def _show_ended(cluster: Cluster, pod: Manifest) -> int:
    """For a container that ended before we could attach, print its log and return its exit code."""
    return follow(cluster, pod, timeout=_REPORT_SECONDS, stream=True, containers=[pod["spec"]["containers"][0]["name"]])


def _exit_code(tracker: Tracker, container: str, seconds: float) -> int | None:
    """Wait up to so many seconds for the container's exit code."""
    changes = tracker.changes(time.monotonic() + seconds)
    while (code := exit_code_of(tracker.root, container)) is None and not tracker.deleted:
        if next(changes, False) is False:
            break
    return code


def _attach_streams(cluster: Cluster, pod: Manifest, container: Manifest) -> str:
    """Copy input and output until the connection ends, and return the kubelet's error message, if any."""
    has_stdin, has_tty = bool(container.get("stdin")), bool(container.get("tty"))
    # A terminal has no separate stderr.
    streams = {"stdin": has_stdin, "stdout": True, "stderr": not has_tty, "tty": has_tty}
    query = {name: "true" for name, wanted in streams.items() if wanted} | {"container": container["name"]}
    with connection_of(cluster).websocket(f"{path_of(pod)}/attach", query, PROTOCOL) as session:
        if has_stdin and has_tty and os.isatty(0):
            note("if you see no prompt, press Enter")
        return str(copy_streams(session, has_stdin=has_stdin, has_tty=has_tty).get("message", ""))


def copy_streams(session: WebSocketSession, *, has_stdin: bool, has_tty: bool) -> Mapping[str, Any]:
    """Join this process's input and output to the session's until that ends, and return the kubelet's Status."""
    is_terminal, done = has_stdin and has_tty and os.isatty(0), threading.Event()
    sender = threading.Thread(target=_send, args=(session, done, has_tty, is_terminal), daemon=True)
    with _raw_mode(is_terminal):
        try:
            if has_stdin:
                sender.start()
            return receive(session, print_output)
        finally:
            done.set()
            if sender.is_alive():
                sender.join(2 * _POLL_SECONDS)


def print_output(channel: Channel, data: bytes) -> None:
    output = sys.stdout.buffer if channel is Channel.STDOUT else sys.stderr.buffer
    output.write(data)
    output.flush()


def _send(session: WebSocketSession, done: threading.Event, has_tty: bool, is_terminal: bool) -> None:
    """Send standard input, and changes of the terminal's size, until `done` is set."""
    size, last = os.terminal_size((0, 0)), b"\n"
    with suppress(HTTPXWSException, LocalProtocolError, OSError):
        while not done.is_set():
            if is_terminal and size != (size := os.get_terminal_size(0)):
                resize = json.dumps({"Width": size.columns, "Height": size.lines})
                session.send_bytes(bytes([Channel.RESIZE]) + resize.encode())
            if not select.select([0], [], [], _POLL_SECONDS)[0] or done.is_set():
                continue
            if not (data := os.read(0, 32768)):
                # This protocol cannot close one channel, but a terminal takes Ctrl-D, twice in the middle of a line.
                if has_tty:
                    session.send_bytes(bytes([Channel.STDIN]) + _END_OF_FILE * (1 if last == b"\n" else 2))
                return
            session.send_bytes(bytes([Channel.STDIN]) + data)
            last = data[-1:]


@contextmanager
def _raw_mode(wanted: bool) -> Iterator[None]:
    """Put the terminal in raw mode if that is wanted, and restore it however the block ends."""
    if not wanted:
        yield
        return
    settings = termios.tcgetattr(0)
    # These would otherwise end the process with the terminal still raw.
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, settings)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
