"""When to take a snapshot, and what history to drop."""

from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from moorage.adapters.stores.encoding import Row
from moorage.core.config import LogConfig

_SEGMENTS = 8
_SMALLEST_LOG = 2**20
# What a restart may have to fold on top of the last snapshot.
_LARGEST_SEGMENT = 32 * 2**20
# Decisions wait while history is dropped, so a large backlog, as after lowering a limit, is spread over snapshots.
_DROPPING_SECONDS = 2.0


class Retention:
    """Keeps a log within its limits of age and size, a segment at a time: from one snapshot to the next."""

    def __init__(self, limits: LogConfig) -> None:
        self._seconds = limits.retention_seconds
        self._allowed_bytes = self._max_bytes = limits.max_bytes
        self._latest = 0.0
        self.begin_segment()

    @property
    def _segment_limit(self) -> int:
        return min(self._max_bytes // _SEGMENTS, _LARGEST_SEGMENT)

    def fit(self, capacity: int) -> None:
        """Lower the size limit for as long as the disk has only this capacity."""
        self._max_bytes = min(self._allowed_bytes, max(capacity, _SMALLEST_LOG))

    def begin_segment(self, size: int = 0, began: float | None = None) -> None:
        """Start counting from a snapshot, or from what a log already has after its last one."""
        self._segment_bytes, self._segment_began = size, began

    def appended(self, rows: Sequence[Row], overhead: int = 0) -> None:
        """Count rows toward the current segment. `overhead` is the store's extra bytes for each."""
        self._segment_bytes += sum(len(row.event) + overhead for row in rows)
        self._latest = rows[-1].time
        if self._segment_began is None:
            self._segment_began = rows[0].time

    def wants_snapshot(self) -> bool:
        if self._segment_began is None:
            return False
        age = self._latest - self._segment_began
        return self._segment_bytes > self._segment_limit or age > self._seconds / _SEGMENTS

    def cuts(
        self, checkpoints: Sequence[tuple[int, float]], snapshot_bytes: int, bytes_used: Callable[[], int]
    ) -> Iterator[int]:
        """Yield, oldest first, each snapshot before which all must be dropped. Call it just after saving one.

        The caller must drop that history before it takes the next value, since `bytes_used` is checked each time.
        """
        # Leave space for the next segment, and for the snapshot that will end it.
        budget = self._max_bytes - 2 * self._segment_limit - snapshot_bytes
        horizon, deadline = checkpoints[-1][1] - self._seconds, monotonic() + _DROPPING_SECONDS
        for index, (seq, time) in enumerate(checkpoints):
            # The first cut is mostly the one made last time, so two are needed for any progress.
            if (time > horizon and bytes_used() <= budget) or (index > 2 and monotonic() > deadline):
                return
            yield seq
