"""Requests that wait for the disk. Those that wait together share one commit.

It is driven by callbacks: a task for each commit would add to the wait of a lone request.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from stowq._errors import DiskFull, Full, TooLarge
from stowq._native import Item

if TYPE_CHECKING:
    from stowq.streams._stream import Stream

# Its messages, their size, when it arrived, and the future of its first position.
_Request: TypeAlias = tuple[Sequence[Item[bytes]], int, float, "asyncio.Future[int]"]

# Bodies of one stream that one process holds, half read or waiting.
MAX_HELD_BYTES = 256 * 2**20
# A commit is copied as a whole, so it takes no more requests once it is this large.
_COMMIT_BYTES = 8 * 2**20
# The wait for room under a limit on the queue, or for a lock held by a stopped process.
_COMMIT_TIMEOUT = 5


class Intake:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._pending: deque[_Request] = deque()
        # How many of the first pending requests are to be committed one by one.
        self._apart = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self.waiting = 0
        """Requests that are pending or in the commit under way."""
        self.held_bytes = 0

    def submit(
        self, items: Sequence[Item[bytes]], size: int, arrived: float
    ) -> asyncio.Future[int]:
        """The position of the first of `items`, once all are on disk."""
        capacity = self._stream.settings.channel_capacity
        if self.waiting >= capacity or self.held_bytes > MAX_HELD_BYTES:
            raise Full(f"{self.waiting} requests are waiting for the disk; try again")
        stored: asyncio.Future[int] = self._loop.create_future()
        self._pending.append((items, size, arrived, stored))
        self.waiting += 1
        self.held_bytes += size
        if self.waiting == 1:
            self._idle.clear()
            self._commit()
        return stored

    async def drain(self) -> None:
        await self._idle.wait()

    def _gather(self, gathered: int) -> None:
        """Under load, go on gathering for as long as every turn of the loop brings more."""
        settings, pending = self._stream.settings, self._pending
        deadline = pending[0][2] + settings.batch_interval_ms / 1000
        if gathered < len(pending) < settings.batch_max_size and time.perf_counter() < deadline:
            self._loop.call_soon(self._gather, len(pending))
        else:
            self._commit()

    def _next_commit(self) -> tuple[list[_Request], int]:
        most = self._stream.settings.batch_max_size
        if self._apart:
            self._apart, most = self._apart - 1, 1
        requests, size = [], 0
        for _ in range(min(len(self._pending), most)):
            request = self._pending.popleft()
            requests.append(request)
            size += request[1]
            if size >= _COMMIT_BYTES:
                break
        return requests, size

    def _commit(self) -> None:
        requests, size = self._next_commit()
        items = [item for request in requests for item in request[0]]
        conclude = partial(self._conclude, requests, size, time.perf_counter())
        try:
            queue = self._stream.queue
            if self._stream.view.changes_under_way and self._stream.lately_found_full:
                # A commit would take the room that the catalog's reserve has just made.
                raise DiskFull("the disk is full, and nothing was stored; try again later")
            commit = queue._inner.store_async(
                queue._inner.prepare_many(items, True), _COMMIT_TIMEOUT
            )
        except Exception as error:
            commit = self._loop.create_future()
            commit.set_exception(error)
        commit.add_done_callback(conclude)

    def _conclude(
        self,
        requests: list[_Request],
        size: int,
        started: float,
        commit: asyncio.Future[Sequence[int]],
    ) -> None:
        stream, error, now = self._stream, commit.exception(), time.perf_counter()
        if isinstance(error, TooLarge) and len(requests) > 1:
            # Only the request that is too large is to fail.
            self._pending.extendleft(reversed(requests))
            self._apart = len(requests)
            self._commit()
            return
        self.waiting -= len(requests)
        self.held_bytes -= size
        if error is None:
            self._confirm(requests, commit.result(), now)
        else:
            self._fail(requests, error)
        if self._pending:
            self._gather(0)
        else:
            self._idle.set()
        if stream.spans:
            messages = sum(len(request[0]) for request in requests)
            stream.spans.commit(now - started, messages, None if error is None else str(error))

    def _confirm(self, requests: list[_Request], positions: Sequence[int], now: float) -> None:
        first, arrivals = 0, 0.0
        for items, _, arrived, stored in requests:
            if not stored.done():
                stored.set_result(positions[first])
            first += len(items)
            arrivals += arrived
        self._stream.timings.ingested(len(requests), now * len(requests) - arrivals)

    def _fail(self, requests: list[_Request], error: BaseException) -> None:
        for *_, stored in requests:
            if not stored.done():
                stored.set_exception(error)
        self._stream.commit_failed(error)
