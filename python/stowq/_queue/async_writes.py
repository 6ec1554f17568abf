"""Storing from a loop. While one round of writes is on its way to the disk the next gathers, so
they share a thread, a sync and a wake-up of the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from stowq._errors import Full, Stalled
from stowq._native import Internals, Prepared, Queue
from stowq._os.loops import deadline_of, hand_over
from stowq._queue.cooperative import room_backoff
from stowq._queue.options import blocks_when_full
from stowq._units import Duration

Outcome: TypeAlias = Sequence[int] | BaseException
_Write: TypeAlias = tuple[Prepared, "asyncio.Future[Sequence[int]]", float | None]


class _Writer:
    """One queue's writes from one loop, for as long as there are any."""

    def __init__(self, queue: Queue[Any], loop: asyncio.AbstractEventLoop) -> None:
        self._queue = queue
        self._inner = Internals(queue)
        self._loop = loop
        self._backoff = room_backoff()
        self._blocked: list[_Write] = []
        self.gathered: list[_Write] = []
        # Set while only blocked writes are left, so that a new one need not wait it out.
        self.timer: asyncio.TimerHandle | None = None
        loop.call_soon(self.send)

    def send(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        writes = [write for write in self._blocked + self.gathered if not write[1].done()]
        self._blocked, self.gathered = [], []
        if not writes:
            del _writers[self._loop, self._queue]
            return
        hand_over(lambda: self._store(writes))

    def _store(self, writes: list[_Write]) -> None:
        """On a thread."""
        outcomes: Sequence[Outcome]
        may_repeat: tuple[type[Exception], ...] = (Stalled,)
        try:
            outcomes = self._inner.store_each([write[0] for write in writes])
            if Full in map(type, outcomes) and blocks_when_full(self._inner):
                may_repeat = (Full, Stalled)
        except BaseException as error:  # Even after a panic, the callers must not wait on.
            outcomes, may_repeat = [error] * len(writes), ()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._settle, writes, outcomes, may_repeat)

    def _settle(
        self,
        writes: list[_Write],
        outcomes: Sequence[Outcome],
        may_repeat: tuple[type[Exception], ...],
    ) -> None:
        now = self._loop.time()
        for write, outcome in zip(writes, outcomes, strict=True):
            _, future, deadline = write
            if future.done():
                continue
            if not isinstance(outcome, BaseException):
                future.set_result(outcome)
            elif isinstance(outcome, may_repeat) and (deadline is None or now < deadline):
                self._blocked.append(write)
            else:
                future.set_exception(outcome)
        if len(self._blocked) < len(writes):
            self._backoff.reset()
        if self._blocked and not self.gathered:
            deadlines = [write[2] for write in self._blocked if write[2] is not None]
            self.timer = self._loop.call_at(
                min([now + self._backoff.next(), *deadlines]), self.send
            )
        else:
            # Behind the callers that were just woken, so that their next writes come along.
            self._loop.call_soon(self.send)


_writers: dict[tuple[asyncio.AbstractEventLoop, Queue[Any]], _Writer] = {}


def submit(
    queue: Queue[Any], prepared: Prepared, timeout: Duration | None
) -> asyncio.Future[Sequence[int]]:
    """The write's positions. Cancelled before its round sets out, it stores nothing."""
    loop = asyncio.get_running_loop()
    deadline = None if timeout is None else deadline_of(timeout)
    if (writer := _writers.get((loop, queue))) is None:
        for key in list(_writers):
            if key[0].is_closed():
                _writers.pop(key, None)
        writer = _writers[loop, queue] = _Writer(queue, loop)
    future = loop.create_future()
    writer.gathered.append((prepared, future, deadline))
    if writer.timer is not None:
        writer.send()
    return future
