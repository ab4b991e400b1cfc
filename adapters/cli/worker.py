"""The main of the query worker, which a `WorkerClient` starts. It answers requests on standard input until that
ends.
"""

import gc
import logging
import os
import signal
import sys
from http import HTTPStatus
from typing import BinaryIO

import msgspec

from moorage.adapters.query_worker.router import Router
from moorage.adapters.query_worker.wire import LENGTH_BYTES, LogAddress, Reply, Request, framed
from moorage.adapters.telemetry.logs import log_as_json

log = logging.getLogger("moorage.query_worker")


def answer(requests: BinaryIO, replies: BinaryIO) -> None:
    address = msgspec.msgpack.decode(_read(requests), type=LogAddress)
    router = Router(address)
    gc.freeze()
    while encoded := _read(requests):
        try:
            reply = router.reply(msgspec.msgpack.decode(encoded, type=Request))
        except Exception:
            log.exception("a question could not be answered")
            # Its caches may be half way through a change.
            router = Router(address)
            reply = Reply(HTTPStatus.INTERNAL_SERVER_ERROR, b"Moorage failed to answer this; its log has the cause")
        replies.write(framed(reply))
        replies.flush()


def _read(requests: BinaryIO) -> bytes:
    return requests.read(int.from_bytes(requests.read(LENGTH_BYTES)))


def main() -> None:
    # A terminal sends it to the whole group, and this process ends with its parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.set_threshold(20_000, 20, 100)
    log_as_json("warning")
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as replies:
        # A plugin that prints must not garble the replies.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        answer(sys.stdin.buffer, replies)


if __name__ == "__main__":
    main()
