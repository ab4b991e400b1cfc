"""A busy watch skips versions of an object that a later one has replaced, and a calm one skips and delays nothing."""

from types import SimpleNamespace

import msgspec
import pytest

from moorage.adapters.kubernetes import coalescing
from moorage.adapters.kubernetes.coalescing import BUSY_AFTER_EVENTS, Coalescer
from moorage.adapters.kubernetes.list_watch import WatchEvent


def event(change, uid, version):
    metadata = {"resourceVersion": str(version)} | ({"uid": uid} if uid else {})
    return WatchEvent(change, msgspec.Raw(msgspec.json.encode({"metadata": metadata})))


CROWD = [event("ADDED", f"other-{index}", 0) for index in range(BUSY_AFTER_EVENTS + 1)]
BATCH = [
    event("ADDED", "a", 1),
    event("MODIFIED", "b", 2),
    event("BOOKMARK", "", 3),
    event("MODIFIED", "c", 4),
    event("DELETED", "b", 5),
    event("MODIFIED", "a", 6),
    event("MODIFIED", "a", 7),
    WatchEvent("ERROR", msgspec.Raw(b'{"code": 410}')),
]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(coalescing, "time", clock)
    return clock


def test_a_busy_watch_keeps_each_objects_last_version_and_all_else_in_order(clock):
    coalescer = Coalescer()
    assert coalescer.latest(CROWD) == CROWD
    assert coalescer.latest(BATCH) == [*BATCH[1:5], *BATCH[6:]]
    assert coalescer.pause_seconds


def test_a_steady_trickle_is_neither_thinned_nor_delayed(clock):
    coalescer = Coalescer()
    for _ in range(100):
        clock.now += 0.5
        assert coalescer.latest(BATCH) == BATCH
        assert not coalescer.pause_seconds


def test_a_watch_is_calm_again_soon_after_a_flood(clock):
    coalescer = Coalescer()
    coalescer.latest(CROWD * 100)
    clock.now += 2
    assert coalescer.latest(BATCH) == BATCH
    assert not coalescer.pause_seconds
