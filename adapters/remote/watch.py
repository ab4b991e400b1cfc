"""The blocking list-and-watch loop of the commands. The controller's is in kubernetes/list_watch.py."""

import threading
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from moorage.adapters.remote.connection import Connection, Query
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest

# The server ends each watch after this long, so a longer silence means a dead connection.
_WATCH_SECONDS = 240
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0


class Change(NamedTuple):
    """The objects that were listed, added or modified, and those that were deleted, as they last were."""

    present: list[Manifest]
    gone: list[Manifest]


def watch(connection: Connection, path: str, query: Query, stop: threading.Event) -> Iterator[Change | RemoteError]:
    """Yield the objects, then each change, until `stop` is set. Transient errors are yielded; others are raised."""
    known: dict[str, Manifest] = {}
    version, pause, failed = "", _FIRST_PAUSE_SECONDS, False
    while not stop.is_set():
        try:
            if not version:
                pages = list(connection.pages(path, query))
                listed = {item["metadata"]["uid"]: item for page in pages for item in page["items"]}
                yield Change(list(listed.values()), [item for uid, item in known.items() if uid not in listed])
                known, version, failed = listed, pages[-1]["metadata"]["resourceVersion"], False
            for what, item in _events(connection, path, query, version):
                version, pause, failed = item["metadata"]["resourceVersion"], _FIRST_PAUSE_SECONDS, False
                if what == "DELETED":
                    known.pop(item["metadata"]["uid"], None)
                    yield Change([], [item])
                elif what != "BOOKMARK":
                    known[item["metadata"]["uid"]] = item
                    yield Change([item], [])
        except RemoteError as error:
            if error.status == HTTPStatus.GONE:
                version = ""
            elif not error.is_transient:
                raise
            # Report only a second failure in a row, since one dropped connection is normal.
            elif failed:
                yield error
            failed = True
        stop.wait(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _events(connection: Connection, path: str, query: Query, version: str) -> Iterator[tuple[str, Manifest]]:
    terms = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
    watch_query = {**query, **terms, "resourceVersion": version}
    for lines in connection.lines(path, watch_query, read_timeout=_WATCH_SECONDS + 30):
        for event in map(connection.decode, lines):
            if event["type"] == "ERROR":
                raise RemoteError(event["object"].get("message", ""), event["object"].get("code", 0))
            yield event["type"], event["object"]
