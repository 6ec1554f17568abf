"""`Replay`: stored records in order, claiming nothing."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from stowq._errors import Closed
from stowq._queue.closing import Closing
from stowq.nats import _loop
from stowq.nats._errors import Unreachable
from stowq.nats._inspection import Found, found
from stowq.nats._messages import Record
from stowq.nats._scan import Scan
from stowq.nats._site import Start

if TYPE_CHECKING:
    from stowq.nats._queue import Queue

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Replay(Closing, Generic[T]):
    """An iterator of stored records, plain or `async`. Made by `Queue.replay`."""

    def __init__(self, queue: Queue[T], start: Start, follow: bool) -> None:
        self._queue = queue
        self._follow = follow
        self._closed = False
        self._page: deque[Found] = deque()
        loop, session = queue._live()
        self._next = loop.run(session.locate(start))
        self._scan = _loop.PerProcess[tuple[_loop.Loop, Scan, asyncio.Lock]]()

    @property
    def closed(self) -> bool:
        return self._closed or self._queue.closed

    def close(self) -> None:
        self._closed = True
        if opened := self._scan.peek():
            opened[0].start(lambda: _close(*opened[1:]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record[T]:
        while (record := self._take()) is None:
            if self.closed or not (opened := self._scan.get(self._open))[0].run(
                self._fill(*opened[1:])
            ):
                raise StopIteration
        return record

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[T]:
        while (record := self._take()) is None:
            if self.closed:
                raise StopAsyncIteration
            loop, scan, lock = self._scan.get(self._open)
            if not await loop.run_async(self._fill(scan, lock)):
                raise StopAsyncIteration
        return record

    def _take(self) -> Record[T] | None:
        with suppress(IndexError):
            return None if self.closed else Record(self._page.popleft(), self._queue._values)
        return None

    def _open(self, loop: _loop.Loop) -> tuple[_loop.Loop, Scan, asyncio.Lock]:
        site = self._queue._live()[1].site
        scan, lock = Scan(site.stream, site.subjects, self._next), asyncio.Lock()
        weakref.finalize(self, loop.start, lambda: _close(scan, lock)).atexit = False
        return loop, scan, lock

    async def _fill(self, scan: Scan, lock: asyncio.Lock) -> bool:
        """False at the end."""
        pause = _FIRST_PAUSE
        async with lock:
            while not self._page and not self.closed:
                try:
                    page = await scan.page()
                except Closed:
                    return False
                except Unreachable:
                    if not self._follow:
                        raise
                    continue
                self._next = scan.next
                self._page += filter(None, map(found, page))
                if not page and not self._follow:
                    return False
                if not page:
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _LONGEST_PAUSE)
        return bool(self._page)


async def _close(scan: Scan, lock: asyncio.Lock) -> None:
    async with lock:
        await scan.close()
