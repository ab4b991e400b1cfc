"""Waits for a job, showing its progress and its logs."""

import time
from collections.abc import Sequence

import click

from moorage.adapters.cli.jobs.log_streams import Streams, check_containers
from moorage.adapters.cli.jobs.tracker import Tracker
from moorage.adapters.cli.printing.text import printable
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.paths import Manifest, title_of
from moorage.adapters.remote.submission import delete
from moorage.core.errors import MoorageError
from moorage.integrations.kjob.status import Phase, Progress

# Even a timeout of 0 asks for one look at the job.
_FIRST_LOOK_SECONDS = 5


class TimedOut(MoorageError):  # noqa: N818
    """The job goes on."""


class Narrator:
    """Says on stderr how a job is doing, whenever that changes."""

    def __init__(self, tracker: Tracker, *, quiet: bool = False) -> None:
        self._tracker = tracker
        self._quiet = quiet
        self._last = ""

    def until(self, timeout: float | None, streams: Streams | None, *phases: Phase) -> Progress:
        """Return when the job has ended or is in one of the phases."""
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
    cluster: Cluster, root: Manifest, *, timeout: float | None, stream: bool, containers: Sequence[str] = ()
) -> int:
    """Return the job's result once it has ended, or for a RayCluster once it is ready. `root` is the server's."""
    check_containers(root, containers)
    with Tracker(cluster, root) as tracker:
        narrator, streams = Narrator(tracker), Streams(tracker, containers) if stream else None
        last = narrator.until(timeout, streams, Phase.READY)
        _finish(tracker, streams)
        if last.phase is Phase.FAILED:
            last = tracker.progress()
        narrator.say(last)
        return last.result


def follow_logs(cluster: Cluster, root: Manifest, containers: Sequence[str]) -> bool:
    """Print the logs until the job ends, and return whether all could be read."""
    with Tracker(cluster, root) as tracker:
        streams = Streams(tracker, containers)
        Narrator(tracker, quiet=True).until(None, streams)
        _finish(tracker, streams)
        return not streams.incomplete


def remove(cluster: Cluster, root: Manifest) -> None:
    """Delete the job, whose pods and children follow."""
    delete(connection_of(cluster), root)


def _finish(tracker: Tracker, streams: Streams | None) -> None:
    tracker.catch_up()
    if streams is None:
        return
    changes = tracker.changes(None)
    streams.update()
    while not streams.drained:
        next(changes)
        streams.update()
