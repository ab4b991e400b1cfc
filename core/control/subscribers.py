"""Hands records to plugins' subscribers, each on its own thread, so that none can hold up the loop."""

import logging
import queue
import threading
import time
from collections.abc import Sequence

from moorage.core.counters import plugin_failures
from moorage.core.events import Record
from moorage.core.framework.plugin import Subscriber
from moorage.core.policy import Policy

log = logging.getLogger(__name__)

MOST_BEHIND = 100_000
_PARTING_SECONDS = 1.0


class Subscribers:
    def __init__(self, policy: Policy) -> None:
        self._feeds = [_Feed(plugin, subscriber) for plugin, subscriber in policy.subscribers]

    def __enter__(self) -> None:
        for feed in self._feeds:
            feed.start()

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + _PARTING_SECONDS
        for feed in self._feeds:
            feed.inbox.put(None)
        for feed in self._feeds:
            feed.join(deadline - time.monotonic())

    def publish(self, records: Sequence[Record]) -> None:
        for feed in self._feeds:
            feed.offer(records)


class _Feed(threading.Thread):
    def __init__(self, plugin: str, subscriber: Subscriber) -> None:
        super().__init__(name=f"subscriber-{plugin}", daemon=True)
        self.inbox: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._plugin = plugin
        self._subscriber = subscriber
        self._lagging = False

    def offer(self, records: Sequence[Record]) -> None:
        room = max(0, MOST_BEHIND - self.inbox.qsize())
        for record in records[:room]:
            self.inbox.put(record)
        if len(records) > room and not self._lagging:
            log.warning(
                "a subscriber lags and misses records", extra={"plugin": self._plugin, "seq": records[room].seq}
            )
        self._lagging = len(records) > room

    def run(self) -> None:
        for record in iter(self.inbox.get, None):
            try:
                self._subscriber.receive(record)
            except Exception:
                plugin_failures[self._plugin] += 1
                log.exception("a subscriber failed", extra={"plugin": self._plugin, "seq": record.seq})
