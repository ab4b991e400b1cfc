"""Virtual time, so that an hour of a cluster's life takes under a second and a seed always gives the same history."""

import asyncio
import random
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import patch

from looptime import LoopTimeEventLoop

EPOCH = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


class _Loop(LoopTimeEventLoop, asyncio.SelectorEventLoop):
    def run_in_executor(self, executor, func, *args):
        """Call it in this thread, because threads would make the order of events depend on the machine."""

        async def call():
            return func(*args)

        return self.create_task(call())


def now():
    return asyncio.get_running_loop().time()


def later(seconds, action, *args):
    return asyncio.get_running_loop().call_later(seconds, action, *args)


def timestamp(seconds_ahead=0):
    return datetime.fromtimestamp(int(EPOCH + now() + seconds_ahead), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def run(coroutine, seed=0):
    """Run it with Moorage's clocks virtual and its jitter seeded. Raise whatever a timer's callback raised."""
    clocks = SimpleNamespace(
        time=lambda: EPOCH + now(),
        time_ns=lambda: int((EPOCH + now()) * 1e9),
        monotonic=now,
        thread_time=lambda: 0.0,
    )
    errors = []
    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("moorage.")]:
            for real, virtual in ((time, clocks), (random, random.Random(seed))):
                if vars(module).get(real.__name__) is real:
                    stack.enter_context(patch.object(module, real.__name__, virtual))
        runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: _Loop(noop_cycles=0)))
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        result = runner.run(coroutine)
    if errors:
        raise errors[0].get("exception") or AssertionError(errors[0]["message"])
    return result
