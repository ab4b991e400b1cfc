"""Lets the events of a busy watch gather for a moment, and drops those that a later one makes obsolete.

A job that starts changes its objects several times in quick succession. Each version would be decoded, folded, logged
and planned on, though only the last matters, as after a relist. A watch that is not busy is never delayed.
"""

import time
from collections.abc import Sequence

import msgspec

from moorage.adapters.kubernetes.list_watch import WatchEvent
from moorage.core.decode.nesting import at_any_depth

# A watch is busy once it is so many events ahead of that rate.
BUSY_AFTER_EVENTS, _CALM_EVENTS_PER_SECOND = 50, 50
_GATHER_SECONDS = 0.2


class _Metadata(msgspec.Struct):
    uid: str = ""


class _Identity(msgspec.Struct):
    metadata: _Metadata


_decode_identity = at_any_depth(msgspec.json.Decoder(_Identity).decode)


class Coalescer:
    """Tells whether one watch is busy, by a leaky bucket of its events."""

    def __init__(self) -> None:
        self._level = 0.0
        self._filled_at = time.monotonic()

    @property
    def pause_seconds(self) -> float:
        """How long to let events gather before the next batch is read."""
        return _GATHER_SECONDS if self._level > BUSY_AFTER_EVENTS else 0.0

    def latest(self, batch: Sequence[WatchEvent]) -> Sequence[WatchEvent]:
        """Return the batch, but while the watch is busy only with the last version of each object that it changes."""
        now = time.monotonic()
        left = max(self._level - (now - self._filled_at) * _CALM_EVENTS_PER_SECOND, 0)
        self._level, self._filled_at = min(left + len(batch), 2 * BUSY_AFTER_EVENTS), now
        if not self.pause_seconds:
            return batch
        kept: dict[object, WatchEvent] = {}
        for index, event in enumerate(batch):
            uid = _decode_identity(event.object).metadata.uid if event.type in ("ADDED", "MODIFIED") else ""
            # It moves to the end, so that the resourceVersions stay in order.
            kept.pop(uid, None)
            kept[uid or index] = event
        return list(kept.values())
