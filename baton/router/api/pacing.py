"""Keeps long work from holding up the event loop, which relays every stream."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

TURN_S = 0.005
_INLINE_BYTES = 2048  # about a millisecond of tokenising
_HUGE_BYTES = 2 * 2**20

# Each busy thread competes with the loop for the GIL, and holds several times its input in memory. So there are few,
# and huge inputs queue for one of their own, where they do not delay ordinary requests.
_threads = ThreadPoolExecutor(min(8, 1 + len(os.sched_getaffinity(0))), "requests")
_thread_for_huge = ThreadPoolExecutor(1, "huge-requests")


async def off_loop_if_large(work: Callable[[], T], size: int) -> T:
    """Run `work` on `size` bytes or tokens. It must make no long call that holds the GIL, even in a thread."""
    if size <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_thread_for_huge if size > _HUGE_BYTES else _threads, work)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield `items`, and let the loop run whenever the caller has spent a few milliseconds on them."""
    turn_began = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - turn_began > TURN_S:
            await asyncio.sleep(0)
            turn_began = time.monotonic()
