"""Runs a step in a Slurm job from outside it, with this process's input, output and signals."""

import errno
import os
import queue
import re
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from httpx2.websockets import HTTPXWSException, WebSocketSession
from wsproto.utilities import LocalProtocolError

from moorage.adapters.cli.jobs.attach import copy_streams, print_output
from moorage.adapters.cli.jobs.running import control_command
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.execution import Channel, receive
from moorage.integrations.slurm.elements import Element

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FOREGROUND_POLL_SECONDS = 0.2
_TO_ESCAPE = re.compile(rb"[^ -\[\]-~]")


def run_terminal(cluster: Cluster, element: Element, folder: str, words: Sequence[str]) -> int:
    command = control_command(element, "terminal", folder, os.environ.get("TERM") or "xterm", *words)
    with command.start(connection_of(cluster), "stdin", "stdout", "tty") as session:
        return command.exit_code(copy_streams(session, has_stdin=True, has_tty=True))


def run_step(cluster: Cluster, element: Element, words: Sequence[str]) -> int:
    """Call the pod's srun. Input and signals go as the lines that `relay` in pod/control.sh reads."""
    command, heard = control_command(element, "srun", *words), queue.SimpleQueue[int]()
    interrupted = False

    def pass_on(number: int, _: object) -> None:
        nonlocal interrupted
        if number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            # A task may ignore these, so a closed terminal or a second one ends the wait.
            if interrupted or number == signal.SIGHUP:
                raise KeyboardInterrupt
            interrupted = True
        heard.put(number)

    def send_signals() -> None:
        while _send(session, b"s" + signal.Signals(heard.get()).name.encode()):
            pass

    with command.start(connection_of(cluster), "stdin", "stdout", "stderr") as session:
        former = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
        try:
            threading.Thread(target=_send_input, args=(session,), daemon=True).start()
            threading.Thread(target=send_signals, daemon=True).start()
            return command.exit_code(receive(session, print_output))
        finally:
            for number, handler in former.items():
                signal.signal(number, handler)


def _send_input(session: WebSocketSession) -> None:
    # Otherwise reading the terminal would stop an `srun ... &`, and its job would end for want of renewals.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with suppress(OSError):
        while data := _read_input():
            if not _send(session, b"i" + _TO_ESCAPE.sub(lambda match: b"\\x%02x" % match[0][0], data)):
                return
    _send(session, b"e")


def _read_input() -> bytes:
    """A terminal can be read only from the foreground, so in the background wait for `fg`."""
    while True:
        try:
            return os.read(0, 8192)
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                raise
        time.sleep(_FOREGROUND_POLL_SECONDS)


def _send(session: WebSocketSession, line: bytes) -> bool:
    """Return whether the session is still open."""
    with suppress(HTTPXWSException, LocalProtocolError, OSError):
        session.send_bytes(bytes([Channel.STDIN]) + line + b"\n")
        return True
    return False
