"""Prints the logs of a job's containers."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from http import HTTPStatus

from moorage.adapters.cli.jobs.tracker import Tracker
from moorage.adapters.cli.printing.text import note, printable
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.logs import Log
from moorage.adapters.remote.paths import Manifest, title_of
from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.kjob import pods

# Each takes a thread and a socket. The others are read as these end.
_MOST_AT_ONCE = 100
_MOST_TRIES = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# Colours, tabs and the returns of progress bars do a terminal no harm.
_HARMLESS = re.compile(r"(\x1b\[[0-9;]*m|[\t\r])")


def check_containers(root: Manifest, wanted: Sequence[str]) -> None:
    known = pods.container_names(root)
    for name in wanted:
        if known and name not in known:
            hint = did_you_mean(name, known) or f", only {', '.join(known)}"
            raise MoorageError(f"{title_of(root)} has no container {name}{hint}")


def sources(root: Manifest, found: Iterable[Manifest], wanted: Sequence[str]) -> Iterator[tuple[Manifest, str, str]]:
    """Yield each pod and container that has a log to show, with the prefix for its lines."""
    for pod in sorted((pod for pod in found if pods.speaks_for(root, pod)), key=pods.order):
        several = len(wanted or pod["spec"]["containers"]) > 1
        for container in pods.with_logs(pod, wanted):
            name = pod["metadata"]["name"] + (f"/{container}" if several else "")
            yield pod, container, f"[{name}] " if several or pods.has_several(root) else ""


def write(prefix: str, lines: Sequence[bytes]) -> None:
    """A file or a pipe gets the very bytes."""
    data = b"".join(prefix.encode() + line + b"\n" * bool(prefix and line[-1:] != b"\n") for line in lines)
    if sys.stdout.isatty():
        parts = _HARMLESS.split(data.decode(errors="replace"))
        data = "".join(part if odd % 2 else printable(part) for odd, part in enumerate(parts)).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class Streams:
    def __init__(self, tracker: Tracker, containers: Sequence[str]) -> None:
        # Whether some log could not be read.
        self.incomplete = False
        self._tracker = tracker
        self._containers = containers
        # Both by pod uid and container.
        self._begun: set[tuple[str, str]] = set()
        self._reading: set[tuple[str, str]] = set()

    def update(self) -> None:
        for pod, container, prefix in sources(self._tracker.root, self._tracker.pods.values(), self._containers):
            key = (pod["metadata"]["uid"], container)
            if key not in self._begun and len(self._reading) < _MOST_AT_ONCE:
                self._begun.add(key)
                self._reading.add(key)
                self._tracker.start(partial(self._copy, pod, container, prefix))

    @property
    def drained(self) -> bool:
        """A container that outlives its job is not waited for."""
        return not any(self._is_over(*key) for key in self._reading)

    def _is_over(self, uid: str, container: str) -> bool:
        pod = self._tracker.pods.get(uid)
        return pod is None or pods.is_over(pod, container)

    def _copy(self, pod: Manifest, container: str, prefix: str) -> None:
        tracker, key = self._tracker, (pod["metadata"]["uid"], container)
        log, failures, pause = Log(tracker.connection, pod, container), Counter[bool](), _FIRST_PAUSE_SECONDS
        while not tracker.stopped.is_set():
            # A stream may end early without a sign. Only one begun after the container's end is surely whole.
            over = self._is_over(*key)
            try:
                for lines in log.read(follow=not over):
                    tracker.hand_over(partial(write, prefix, lines))
                    pause = _FIRST_PAUSE_SECONDS
                    if tracker.stopped.is_set():
                        return
                if over:
                    break
            except RemoteError as error:
                failures[over] += over or error.status > 0
                if not self._tries_again(pod, error, failures[over], over=over):
                    break
            tracker.stopped.wait(0.2 * failures[over] if over else pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        tracker.hand_over(partial(self._reading.discard, key))

    def _tries_again(self, pod: Manifest, error: RemoteError, failures: int, *, over: bool) -> bool:
        """While its container runs, a log is worth asking for without end."""
        if over and error.status == HTTPStatus.NOT_FOUND:
            return False
        hopeless = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or (over and failures == _MOST_TRIES)
        if hopeless or failures == _MOST_TRIES:
            self._tracker.hand_over(partial(note, f"cannot read the log of {pod['metadata']['name']}: {error}"))
        if hopeless:
            self.incomplete = True
        return not hopeless
