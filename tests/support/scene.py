"""A cluster state that a test changes event by event, with a planner that stays warm throughout."""

from functools import cache

import msgspec
from msgspec.structs import replace

from moorage.adapters.simulator.arrivals import to_arrivals
from moorage.adapters.stores.sqlite import SqliteStore
from moorage.adapters.testing.scenario import manifests, policy_with
from moorage.core.api import WEBHOOKS
from moorage.core.config import LogConfig
from moorage.core.decode.decoder import Decoder
from moorage.core.events import Bind, Deleted, Observed, Started
from moorage.core.fold.events import advance
from moorage.core.fold.snapshot import Snapshot
from moorage.core.model.objects import POD
from moorage.core.planning.planner import Planner
from moorage.core.replay import Replay, Until
from moorage.core.simulation.manifest import manifests_of
from moorage.core.state.cluster import ClusterState


@cache
def default_policy():
    return policy_with()


def decoded(builder, kind=POD):
    return (
        Decoder(kind, devices=default_policy().devices).decode(msgspec.json.encode(next(manifests([builder])))).object
    )


class Scene:
    def __init__(self, *objects, policy=None):
        self.policy = policy or default_policy()
        self.planner = Planner(self.policy)
        self.state = ClusterState()
        self.records = []
        self.now = 0.0
        self.record(Started(self.policy.record))
        self.add(*objects)

    def record(self, event):
        self.state, record = advance(self.state, event, self.now, self.policy)
        self.records.append(record)

    def add(self, *objects):
        for arrival in to_arrivals(manifests_of(manifests(objects), "test"), self.policy, lambda note: None):
            new = arrival.object
            implied = new.kind == WEBHOOKS.id or (
                new.kind == "Namespace" and len(new.labels) == 1 and not new.annotations
            )
            if not (implied and new.key in self.state.objects(new.kind)):
                self.record(Observed(replace(new, created=self.now)))

    def pod(self, key):
        return self.state.pods[key if "/" in key else f"default/{key}"]

    def change(self, observed, **fields):
        self.record(Observed(replace(observed, **fields)))

    def delete(self, observed):
        self.record(Deleted(observed.kind, observed.key, observed.uid))

    def finish(self, key):
        pod = self.pod(key)
        self.change(pod, node=pod.node or self.state.assumed[pod.key], finished=True, succeeded=True)

    def plan(self):
        """Plan to rest, and return each newly placed pod's node by name."""
        placed = {}
        for state, record in self.planner.plan(self.state, self.now):
            self.state = state
            self.records.append(record)
            if isinstance(record.event, Bind):
                placed |= {binding.pod.partition("/")[2]: binding.node for binding in record.event.bindings}
        return placed

    def cause(self, key):
        return self.state.causes.get(self.pod(key).key)

    def evicting(self):
        return sorted(key.partition("/")[2] for key in self.state.evicting)


def stored(scene, directory, snapshot_at=None):
    with SqliteStore.for_writing(directory, LogConfig()) as store:
        store.append(scene.records)
        if snapshot_at:
            store.save(Snapshot.of(Replay(store, lambda _: scene.policy, Until(seq=snapshot_at)).run()))
    return SqliteStore.for_reading(directory)
