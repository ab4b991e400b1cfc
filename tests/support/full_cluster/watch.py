"""A watch of one kind. It keeps the order of changes, and lags by itself, so that watches overtake each other."""

from collections import deque

from tests.support.full_cluster.clock import later, now


class Watch:
    def __init__(self, api, kind, deliver, delay):
        """`delay` gives the seconds that the next change takes."""
        self._api, self._kind, self._deliver, self._delay = api, kind, deliver, delay
        self._changes = deque()
        self._frozen_until = 0.0
        self._timer = None
        api.listen(kind, self._enqueue)

    def freeze(self, seconds):
        self._frozen_until = max(self._frozen_until, now() + seconds)

    def close(self):
        self._api.stop_listening(self._kind, self._enqueue)
        if self._timer:
            self._timer.cancel()

    def _enqueue(self, change):
        self._changes.append((now() + self._delay(), change))
        self._timer = self._timer or later(0, self._flush)

    def _flush(self):
        while self._changes:
            if (wait := max(self._changes[0][0], self._frozen_until) - now()) > 1e-5:
                self._timer = later(wait, self._flush)
                return
            self._deliver(self._changes.popleft()[1])
        self._timer = None
