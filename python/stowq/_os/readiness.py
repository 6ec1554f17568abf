"""Waiting on the loop until a reader's or a replay's descriptor is readable."""

import asyncio
from contextlib import suppress
from typing import Protocol

from stowq._errors import storage_error
from stowq._os import descriptors
from stowq._os.waiting import open_gate
from stowq._os.watcher import Watcher

# For loops that cannot watch a descriptor themselves, as the default one on Windows cannot.
_watcher = Watcher()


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
        try:
            self.descriptor = descriptors.duplicate(descriptor)
        except OSError as error:
            raise storage_error(error) from error
        self._is_on_thread = False
        try:
            loop.add_reader(self.descriptor, self._wake_one)
        except NotImplementedError:
            self._is_on_thread = True
            self._watch_on_thread()

    def _watch_on_thread(self) -> None:
        if self.descriptor >= 0:
            _watcher.watch(self.descriptor, self._tell_loop)

    def _tell_loop(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake_one_and_watch)

    def _wake_one_and_watch(self) -> None:
        self._wake_one()
        self.loop.call_soon(self._watch_on_thread)  # After the waiter has had its turn.

    def _wake_one(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(True)
                return

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if self._is_on_thread:
            _watcher.forget(descriptor)
        else:
            self.loop.remove_reader(descriptor)
        descriptors.close(descriptor)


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
