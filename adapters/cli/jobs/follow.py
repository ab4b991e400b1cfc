"""`moorage wait` and `moorage logs`: follows a job to its end, and prints its progress and its containers' logs."""

import re
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from http import HTTPStatus

import click

from moorage.adapters.cli.jobs.lookup import Found, pods_of, workloads_of
from moorage.adapters.cli.jobs.tracker import Tracker
from moorage.adapters.cli.printing.text import note, printable
from moorage.adapters.remote.cluster import Cluster, connection_of, delete
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.logs import ContainerLog
from moorage.adapters.remote.paths import Manifest, title_of
from moorage.core.errors import MoorageError, did_you_mean
from moorage.integrations.kjob import pods
from moorage.integrations.kjob.status import Phase, Progress, progress

# Each takes a thread and a socket. The others are read as these end.
_MAX_STREAMS = 100
_MAX_TRIES = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# Colours, tabs and the returns of progress bars do a terminal no harm.
_HARMLESS = re.compile(r"(\x1b\[[0-9;]*m|[\t\r])")


def _check_containers(root: Manifest, wanted: Sequence[str]) -> None:
    """Raise if the job has no container of a wanted name."""
    known = pods.container_names(root)
    for name in wanted:
        if known and name not in known:
            hint = did_you_mean(name, known) or f", only {', '.join(known)}"
            raise MoorageError(f"{title_of(root)} has no container {name}{hint}")


def _log_sources(
    root: Manifest, found: Iterable[Manifest], wanted: Sequence[str]
) -> Iterator[tuple[Manifest, str, str]]:
    """Yield each pod and container that has a log to show, with the prefix for its lines."""
    for pod in sorted((pod for pod in found if pods.speaks_for(root, pod)), key=pods.order):
        several = len(wanted or pod["spec"]["containers"]) > 1
        for container in pods.with_logs(pod, wanted):
            name = pod["metadata"]["name"] + (f"/{container}" if several else "")
            yield pod, container, f"[{name}] " if several or pods.has_several(root) else ""


def write(prefix: str, lines: Sequence[bytes]) -> None:
    """Print log lines. A terminal gets control characters spelt out; a file or a pipe gets the exact bytes."""
    data = b"".join(prefix.encode() + line + b"\n" * bool(prefix and line[-1:] != b"\n") for line in lines)
    if sys.stdout.isatty():
        parts = _HARMLESS.split(data.decode(errors="replace"))
        data = "".join(part if odd % 2 else printable(part) for odd, part in enumerate(parts)).encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class LogStreams:
    """Follows the logs of a job's containers, with a thread for each.

    `incomplete` says that some log could not be read. `_begun` and `_reading` hold pairs of pod uid and container.
    """

    def __init__(self, tracker: Tracker, containers: Sequence[str]) -> None:
        self.incomplete = False
        self._tracker = tracker
        self._containers = containers
        self._begun: set[tuple[str, str]] = set()
        self._reading: set[tuple[str, str]] = set()

    def update(self) -> None:
        """Start following each container that now has a log."""
        for pod, container, prefix in _log_sources(self._tracker.root, self._tracker.pods.values(), self._containers):
            key = (pod["metadata"]["uid"], container)
            if key not in self._begun and len(self._reading) < _MAX_STREAMS:
                self._begun.add(key)
                self._reading.add(key)
                self._tracker.start(partial(self._copy, pod, container, prefix))

    @property
    def drained(self) -> bool:
        """Whether the logs of all ended containers are printed. One that outlives its job is not waited for."""
        return not any(self._is_over(*key) for key in self._reading)

    def _is_over(self, uid: str, container: str) -> bool:
        pod = self._tracker.pods.get(uid)
        return pod is None or pods.is_over(pod, container)

    def _copy(self, pod: Manifest, container: str, prefix: str) -> None:
        """Print one container's log to its end, reconnecting as needed. It runs in its own thread."""
        tracker, key = self._tracker, (pod["metadata"]["uid"], container)
        log, pause = ContainerLog(tracker.connection, pod, container), _FIRST_PAUSE_SECONDS
        failures = Counter[bool]()  # by whether the container had ended
        while not tracker.stopped.is_set():
            # A stream may end early without a sign. Only one begun after the container's end is surely whole.
            over = self._is_over(*key)
            try:
                for lines in log.read(follow=not over):
                    tracker.call_in_main_thread(partial(write, prefix, lines))
                    pause = _FIRST_PAUSE_SECONDS
                    if tracker.stopped.is_set():
                        return
                if over:
                    break
            except RemoteError as error:
                failures[over] += over or error.status > 0
                if not self._should_retry(pod, error, failures[over], over=over):
                    break
            tracker.stopped.wait(0.2 * failures[over] if over else pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        tracker.call_in_main_thread(partial(self._reading.discard, key))

    def _should_retry(self, pod: Manifest, error: RemoteError, failures: int, *, over: bool) -> bool:
        """Say whether to retry after an error. While the container runs, only a 401 or 403 ends the tries."""
        if over and error.status == HTTPStatus.NOT_FOUND:
            return False
        hopeless = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or (over and failures == _MAX_TRIES)
        if hopeless or failures == _MAX_TRIES:
            message = f"cannot read the log of {pod['metadata']['name']}: {error}"
            self._tracker.call_in_main_thread(partial(note, message))
        if hopeless:
            self.incomplete = True
        return not hopeless


# Even with a timeout of 0, the job's first state is waited for this long.
_FIRST_LOOK_SECONDS = 5


class TimedOut(MoorageError):  # noqa: N818
    """The wait has timed out. The job goes on."""


class ProgressReporter:
    """Says on stderr how a job is doing, whenever that changes."""

    def __init__(self, tracker: Tracker, *, quiet: bool = False) -> None:
        self._tracker = tracker
        self._quiet = quiet
        self._last = ""

    def until(self, timeout: float | None, streams: LogStreams | None, *phases: Phase) -> Progress:
        """Report progress until the job ends or reaches one of the phases, and return that. It may raise TimedOut."""
        began = time.monotonic()
        for seconds in (_FIRST_LOOK_SECONDS, timeout):
            for _ in self._tracker.changes(None if seconds is None else began + seconds):
                if streams:
                    streams.update()
                now = self._tracker.progress()
                if now.phase in (Phase.SUCCEEDED, Phase.FAILED, *phases):
                    return now
                if self._tracker.deleted:
                    return Progress(Phase.DELETED, result=1)
                self.say(now)
                if seconds != timeout:
                    break
        state = f"; it is {self._last}" if self._last else ""
        raise TimedOut(f"gave up waiting for {title_of(self._tracker.root)} after {timeout:g} s{state}")

    def say(self, now: Progress) -> None:
        if str(now) != self._last and not (self._quiet and now.phase not in (Phase.WAITING, Phase.SUSPENDED)):
            click.echo(printable(f"{self._tracker.root['metadata']['name']}: {now}"), err=True)
        self._last = str(now)


def follow(
    cluster: Cluster,
    root: Manifest,
    *,
    timeout: float | None,
    stream: bool,
    containers: Sequence[str] = (),
    positions: Collection[int] | None = None,
) -> int:
    """Return the job's result once it has ended, or for a RayCluster once it is ready. `root` is the server's."""
    _check_containers(root, containers)
    with Tracker(cluster, root, positions) as tracker:
        reporter, streams = ProgressReporter(tracker), LogStreams(tracker, containers) if stream else None
        last = reporter.until(timeout, streams, Phase.READY)
        _finish(tracker, streams)
        if last.phase is Phase.FAILED:
            last = tracker.progress()
        reporter.say(last)
        return last.result


def _follow_logs(cluster: Cluster, job: Found, containers: Sequence[str]) -> bool:
    """Print the logs until the job ends, and return whether all could be read."""
    with Tracker(cluster, *job) as tracker:
        streams = LogStreams(tracker, containers)
        ProgressReporter(tracker, quiet=True).until(None, streams)
        _finish(tracker, streams)
        return not streams.incomplete


def remove(cluster: Cluster, root: Manifest) -> None:
    """Delete the job, whose pods and children follow."""
    delete(connection_of(cluster), root)


def _finish(tracker: Tracker, streams: LogStreams | None) -> None:
    """Bring the pods up to date, and print what is left of their logs."""
    tracker.catch_up()
    if streams is None:
        return
    changes = tracker.changes(None)
    streams.update()
    while not streams.drained:
        next(changes)
        streams.update()


def print_logs(cluster: Cluster, job: Found, containers: Sequence[str], *, follow: bool) -> bool:
    """Print the logs of a job's containers, and return whether all could be read."""
    root = job.root
    _check_containers(root, containers)
    if follow:
        return _follow_logs(cluster, job, containers)
    job_pods, whole = list(filter(job.has, pods_of(cluster, root))), True
    found = list(_log_sources(root, job_pods, containers))
    if not found:
        state = progress(root, job_pods, workloads_of(cluster, root))
        note(f"{title_of(root)} has no log to show; its state is {state}")
    for pod, container, prefix in found:
        try:
            for lines in ContainerLog(connection_of(cluster), pod, container).read(follow=False):
                write(prefix, lines)
        except RemoteError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            # One lost node should not hide what the others wrote.
            note(f"cannot read the log of {pod['metadata']['name']}: {error}")
            whole = False
    return whole
