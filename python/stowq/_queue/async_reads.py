"""Receiving on a loop. Nothing is awaited between a claim and its return, so a cancelled call has
taken nothing."""

import asyncio
from contextlib import suppress
from typing import TypeVar

from stowq._errors import Closed, Stalled
from stowq._native import Batch, Reader, Record, Replay, seconds
from stowq._os.loops import deadline_of
from stowq._os.readiness import readable
from stowq._queue.polling import LINGER_STEP
from stowq._units import Duration, Size

T = TypeVar("T")

# With a backlog no call ever has to wait, so the loop gets a turn at least this often.
_LONGEST_TURN = 0.002
# As for the plain calls, a timeout applies to the lock only once it has been busy this long.
_STALL = 3


class _Turn:
    ends_at = 0.0


async def _share_the_loop(loop: asyncio.AbstractEventLoop) -> None:
    if not 0 < _Turn.ends_at - loop.time() <= _LONGEST_TURN:
        await asyncio.sleep(0)
        _Turn.ends_at = loop.time() + _LONGEST_TURN


async def _linger(reader: Reader[T], max_items: int, max_bytes: Size | None, end: float) -> None:
    loop = asyncio.get_running_loop()
    while (left := end - loop.time()) > 0 and not reader._peek(max_items, max_bytes):
        await asyncio.sleep(min(left, LINGER_STEP))


async def _last_look(reader: Reader[T], max_items: int, max_bytes: Size | None) -> Batch[T]:
    """Empty only if nothing is ready, even when finding that out takes several turns."""
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + _STALL
    while loop.time() < give_up_at:
        with suppress(Stalled):
            return reader._poll(max_items, max_bytes, decisive=True)
        await asyncio.sleep(0)
    return reader._poll(max_items, max_bytes, decisive=True)


async def receive(
    reader: Reader[T],
    max_items: int,
    max_bytes: Size | None,
    linger: Duration,
    timeout: Duration | None,
) -> Batch[T]:
    loop = asyncio.get_running_loop()
    deadline, linger = deadline_of(timeout), seconds("linger", linger)
    await _share_the_loop(loop)
    while True:
        is_late = deadline is not None and loop.time() >= deadline
        if linger and not is_late:
            if reader._peek(max_items, max_bytes) is None:
                await readable(reader, deadline)
                continue
            end = loop.time() + linger
            await _linger(reader, max_items, max_bytes, min(end, deadline or end))
        if is_late:
            return await _last_look(reader, max_items, max_bytes)
        if batch := reader._poll(max_items, max_bytes):
            return batch
        await readable(reader, deadline)


async def next_record(replay: Replay[T]) -> Record[T]:
    loop = asyncio.get_running_loop()
    await _share_the_loop(loop)
    while (record := replay._poll()) is None:
        with suppress(Closed):
            await readable(replay, None)
    return record
