"""A simulation whose records go to a real log, which can then be asked about."""

from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from moorage.adapters.http.access import open_to_this_machine
from moorage.adapters.http.api import add_api
from moorage.adapters.http.page import add_page
from moorage.adapters.listening import listening
from moorage.adapters.query_worker.client import query_worker
from moorage.adapters.query_worker.router import Router
from moorage.adapters.query_worker.wire import LogAddress, Request
from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing.scenario import manifests, policy_with
from moorage.core.config import LogConfig
from moorage.core.events import Started
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.questions import RefusedError
from moorage.core.ports import Term
from moorage.core.simulation.manifest import manifests_of
from moorage.core.simulation.simulation import Simulation
from moorage.core.visibility import EVERYTHING, Visibility


def arrivals_of(objects, policy):
    return to_arrivals(manifests_of(manifests(objects), "objects"), policy, lambda note: None)


def time_at(seconds):
    """Spell a simulated time as answers do."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")


def reservation(name, start, end, labels=None, queues=()):
    spec = {"start": time_at(start), "end": time_at(end), "nodeLabels": labels or {}, "queues": list(queues)}
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": "Reservation", "metadata": {"name": name}, "spec": spec}


class Logged:
    def __init__(self, store, address, objects, policy, start=0.0):
        self.store, self.address, self.now = store, address, start
        self.simulation = Simulation(arrivals_of(objects, policy), policy, now=start)
        self.simulation.listener = self
        self._records, self._router = [], Router(address)
        store.claim(Term())
        self.simulation.record(Started(policy.record))

    def saw(self, record, before, after):
        self._records.append(record)

    def run(self, until):
        for _ in self.simulation.running(until):
            pass
        self.store.append(self._records)
        self._records, self.now = [], until
        return self

    def add(self, *objects):
        """Create or replace these now."""
        self.simulation.now = self.now
        self.simulation.expect(arrivals_of(objects, self.simulation.policy))
        return self.run(self.now)

    def snapshot(self):
        self.store.save(Snapshot.of(self.simulation.state))

    def ask(self, question, sees=None):
        """Return the answer as JSON has it, or raise RefusedError."""
        request = Request(question, EVERYTHING if sees is None else Visibility(frozenset(sees)), self.now)
        while (reply := self._router.reply(request)).status == 202:
            pass
        if reply.status != 200:
            raise RefusedError(reply.status, reply.body.decode())
        return msgspec.json.decode(reply.body)

    @asynccontextmanager
    async def served(self):
        """Give the URL of the API and the page."""
        app = web.Application()
        async with query_worker(self.address, lambda: self.now) as worker:
            add_api(app, worker.ask, open_to_this_machine)
            add_page(app)
            async with listening(app, "127.0.0.1", 0) as address:
                yield f"http://127.0.0.1:{address['port']}"


@contextmanager
def logged(directory, *objects, policy=None, limits=None, start=0.0):
    with SqliteStore.for_writing(directory, limits or LogConfig()) as store:
        yield Logged(store, LogAddress(data_dir=str(directory)), objects, policy or policy_with(), start)
