"""Reads a container's log, and resumes it after a dropped connection."""

from collections import Counter
from collections.abc import Iterator

from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.paths import Manifest, path_of

# A quiet container cannot be told from a dead connection, and asking again costs little.
_READ_TIMEOUT_SECONDS = 300


class ContainerLog:
    """One container's log, and how far it has been read.

    `sinceTime` takes whole seconds, so the lines of the latest second come again. They are remembered, and skipped.
    """

    def __init__(self, connection: Connection, pod: Manifest, container: str) -> None:
        self._connection = connection
        self._path = f"{path_of(pod)}/log"
        self._container = container
        self._second = b""
        self._lines_of_that_second: Counter[bytes] = Counter()

    def read(self, *, follow: bool) -> Iterator[list[bytes]]:
        """Yield batches of the lines that no earlier call gave."""
        repeats = self._lines_of_that_second.copy()
        query = {"container": self._container, "timestamps": "true", "sinceTime": self._second.decode()}
        query["follow"] = "true" if follow else ""
        for lines in self._connection.lines(self._path, query, read_timeout=_READ_TIMEOUT_SECONDS):
            fresh = []
            for line in lines:
                if repeats[line]:
                    repeats[line] -= 1
                # A line without its end may have been cut, and the last reading will bring it whole.
                elif line.endswith(b"\n") or not follow:
                    fresh.append(self._take(line))
            if fresh:
                yield fresh

    def _take(self, line: bytes) -> bytes:
        """Remember a line as read, and return it without its timestamp."""
        stamp, _, text = line.partition(b" ")
        whole, point, fraction = stamp.partition(b".")
        if not (point and whole[:4].isdigit() and stamp.isascii()):
            # A line with no timestamp is an error message from the kubelet.
            self._lines_of_that_second[line] += 1
            return line
        second = whole + fraction.lstrip(b"0123456789")
        if second > self._second:
            self._second, self._lines_of_that_second = second, Counter()
        self._lines_of_that_second[line] += 1
        return text
