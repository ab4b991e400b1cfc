"""Hands freed memory back to the system."""

import asyncio
import ctypes
import platform

_PAUSE_SECONDS = 30.0


async def keep_trimming() -> None:
    """glibc keeps the pages of whatever is freed below the top of its heap. Buffers of many sizes come and go, and
    over days would touch every one of them."""
    while platform.libc_ver()[0] == "glibc":
        await asyncio.sleep(_PAUSE_SECONDS)
        await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
