"""Serves the dashboard on the demo's cluster, from a log that is written as a controller's is."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from aiohttp import web

from moorage.adapters.cli.browser import open_browser, url_of
from moorage.adapters.cli.demo.driver import HOUR, MINUTE, DemoCluster
from moorage.adapters.cli.demo.workloads import SHORT_TASKS, STREAMS
from moorage.adapters.http.access import is_loopback, open_to_this_machine
from moorage.adapters.http.api import add_api
from moorage.adapters.http.page import add_page
from moorage.adapters.listening import listening
from moorage.adapters.query_worker.client import query_worker
from moorage.adapters.query_worker.wire import LogAddress
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.core.config import LogConfig
from moorage.core.errors import MoorageError
from moorage.core.events import Record
from moorage.core.fold.snapshot import Snapshot
from moorage.core.ports import EventStore, Term
from moorage.core.state.cluster import ClusterState

_HOST, _PORT = "127.0.0.1", 8265
_PAST = HOUR + 2 * MINUTE
# A snapshot follows each eighth of the retention, and going back in time folds from one.
_LIMITS = LogConfig(retention="2h", max_size="128Mi")
_TICK_SECONDS = 0.25
# It leaps through the past, and through the time for which the machine has slept.
_LEAP_SECONDS = 97


class LoggedCluster:
    """The demo's cluster, and its log, which is complete up to the time `reached`."""

    def __init__(self, store: EventStore, present: float) -> None:
        self.reached = start = float(int(present - _PAST))
        self._store = store
        self._records: list[Record] = []
        store.claim(Term())
        self.cluster = DemoCluster(start, self)
        for stream in STREAMS:
            self.cluster.open(stream, start)
        self.cluster.open(SHORT_TASKS, present - _LEAP_SECONDS / 4)
        self._review(present - 1)
        self.cluster.settle()

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        self._records.append(record)

    async def catch_up(self, now: float) -> None:
        while now > self.reached + _LEAP_SECONDS:
            self.cluster.leap(self.reached + _LEAP_SECONDS)
            self._write(self.cluster.now)
            await asyncio.sleep(0)
        for _ in self.cluster.running(now):
            pass
        self._write(now)

    def _write(self, until: float) -> None:
        self._store.append(self._records)
        self._records = []
        if self._store.wants_snapshot():
            self._store.save(Snapshot.of(self.cluster.state))
        self.reached = max(self.reached, until)

    def _review(self, at: float) -> None:
        def review() -> None:
            self.cluster.review()
            self._review(self.cluster.now + MINUTE)

        self.cluster.schedule(at, review)


def serve(listen: tuple[str, int] | None, *, browser: bool) -> None:
    if listen and not is_loopback(listen[0]):
        raise click.UsageError("the demo asks nobody who they are, so --listen must be loopback, as 127.0.0.1:8265 is")
    with suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(_serve(listen, browser=browser))


async def _serve(listen: tuple[str, int] | None, *, browser: bool) -> None:
    task = asyncio.current_task()
    assert task is not None
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A second signal must not cut the cleaning up short.
        asyncio.get_running_loop().add_signal_handler(each, lambda: task.cancelling() or task.cancel())
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(TemporaryDirectory(prefix="moorage-demo-"))
        logged = LoggedCluster(stack.enter_context(SqliteStore.for_writing(Path(directory), _LIMITS)), time.time())
        address = LogAddress(data_dir=directory)
        worker = await stack.enter_async_context(query_worker(address, lambda: logged.reached))

        async def listen_on(host: str, port: int) -> str:
            app = web.Application()
            add_api(app, worker.ask, open_to_this_machine)
            add_page(app)
            return url_of(await stack.enter_async_context(listening(app, host, port)))

        try:
            url = await listen_on(*listen or (_HOST, _PORT))
        except MoorageError:
            if listen:
                raise
            url = await listen_on(_HOST, 0)
        click.echo(
            "Simulating the last hour on a cluster that Volcano, KAI, YuniKorn and Kueue jobs share...", err=True
        )
        await logged.catch_up(time.time())
        click.echo(f"The dashboard is at {url}/")
        click.echo(f"Or ask from another terminal: moorage queues --server {url}\nCtrl-C stops it.", err=True)
        if browser:
            open_browser(url)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await logged.catch_up(time.time())
