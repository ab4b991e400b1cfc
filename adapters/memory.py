"""Hands freed memory back to the system."""

import asyncio
import ctypes
import platform

_PAUSE_SECONDS = 30.0


async def keep_trimming() -> None:
    """Call malloc_trim now and then.

    glibc keeps the pages of whatever is freed below the top of its heap. Buffers of many sizes come and go, so over
    days the resident memory would grow to the whole heap.
    """
    while platform.libc_ver()[0] == "glibc":
        await asyncio.sleep(_PAUSE_SECONDS)
        await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
