import asyncio
import signal
import socket
import time

import pytest
import uvloop

from moorage.adapters.kubernetes.fence import FenceError, WriteFence


@pytest.fixture(autouse=True)
def _handler_restored():
    former = signal.getsignal(signal.SIGALRM)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, former)


@pytest.mark.parametrize(("seconds_left", "received"), [(60, b"bind"), (0.25, b"")], ids=["in time", "too late"])
def test_a_write_that_has_passed_is_never_sent_if_the_process_then_stalls_past_the_deadline(seconds_left, received):
    async def write_and_stall(address):
        (fence := WriteFence()).open_until(time.monotonic() + 60)
        (fenced := fence.new_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", address))).connect(address)
        _, writer = await asyncio.open_connection(sock=fenced)
        with fence:
            fence.open_until(time.monotonic() + seconds_left)
            time.sleep(0.5)  # noqa: ASYNC251
            writer.write(b"bind")
        await asyncio.sleep(0.01)
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        uvloop.run(write_and_stall(server.getsockname()))
        with server.accept()[0] as connection:
            assert connection.recv(10) == received


async def test_once_it_is_closed_no_write_or_connection_begins():
    (fence := WriteFence()).open_until(time.monotonic() + 60)
    with fence:
        closing = asyncio.create_task(fence.close(60))
        await asyncio.sleep(0)
        with pytest.raises(FenceError), fence:
            pass
        assert not closing.done()
    await closing
    with pytest.raises(ConnectionAbortedError):
        fence.new_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 1)))
