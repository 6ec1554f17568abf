"""Waiting on the loop until a reader's or a replay's descriptor is readable."""

import asyncio
import os
from typing import Protocol

from stowq._os.waiting import open_gate


class Source(Protocol):
    @property
    def closed(self) -> bool: ...
    def fileno(self) -> int: ...


class _Watch:
    """One source's waiters on one loop. They are woken one by one, while it stays readable."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int) -> None:
        self.loop = loop
        self.waiters: dict[asyncio.Future[bool], None] = {}
        # A duplicate, because the source may close its own at any time, from any thread.
        self.descriptor = os.dup(descriptor)
        loop.add_reader(self.descriptor, self._wake_one)

    def _wake_one(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(True)
                return

    def close(self) -> None:
        self.loop.remove_reader(self.descriptor)
        os.close(self.descriptor)


_watches: dict[tuple[asyncio.AbstractEventLoop, Source], _Watch] = {}


async def readable(source: Source, deadline: float | None) -> None:
    """Return once `source` is worth asking again, or at `deadline` on the loop's clock."""
    loop = asyncio.get_running_loop()
    key = loop, source
    if (watch := _watches.get(key)) is None:
        for other in list(_watches):
            if other[0].is_closed() and (stale := _watches.pop(other, None)):
                stale.close()
        try:
            watch = _watches[key] = _Watch(loop, source.fileno())
        except OSError:
            if source.closed:
                return
            raise
    waiter = loop.create_future()
    watch.waiters[waiter] = None
    timer = None if deadline is None else loop.call_at(deadline, open_gate, waiter, False)
    try:
        if not source.closed:
            await waiter
    finally:
        if timer is not None:
            timer.cancel()
        del watch.waiters[waiter]
        if not watch.waiters and key in _watches:
            _watches.pop(key).close()
