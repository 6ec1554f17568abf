"""Waiting on the loop until a reader's or a replay's descriptor is readable."""

from __future__ import annotations

import asyncio
import os
from typing import Protocol


class Source(Protocol):
    @property
    def closed(self) -> bool: ...
    def fileno(self) -> int: ...


class _Watch:
    """One source's waiters on one loop. They are woken one by one, while it stays readable."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int) -> None:
        self.loop = loop
        self.waiters: dict[asyncio.Future[None], None] = {}
        self.users = 0
        # A duplicate, because the source may close its own at any time, from any thread.
        self.descriptor = os.dup(descriptor)
        loop.add_reader(self.descriptor, self._wake_one)

    def _wake_one(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                del self.waiters[waiter]
                waiter.set_result(None)
                return

    def close(self) -> None:
        self.loop.remove_reader(self.descriptor)
        os.close(self.descriptor)


_watches: dict[tuple[asyncio.AbstractEventLoop, Source], _Watch] = {}


def _forget_closed_loops() -> None:
    for key in list(_watches):
        if key[0].is_closed() and (watch := _watches.pop(key, None)):
            watch.close()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def readable(source: Source, deadline: float | None) -> None:
    """Return once `source` is worth asking again, or at `deadline` on the loop's clock."""
    loop = asyncio.get_running_loop()
    key = loop, source
    if (watch := _watches.get(key)) is None:
        _forget_closed_loops()
        try:
            watch = _watches[key] = _Watch(loop, source.fileno())
        except OSError:
            if source.closed:
                return
            raise
    waiter = loop.create_future()
    watch.waiters[waiter] = None
    watch.users += 1
    timer = None if deadline is None else loop.call_at(deadline, _wake, waiter)
    try:
        if not source.closed:
            await waiter
    finally:
        if timer is not None:
            timer.cancel()
        watch.waiters.pop(waiter, None)
        watch.users -= 1
        if not watch.users and key in _watches:
            _watches.pop(key).close()
