"""Where threads and asyncio tasks wait. A waiting call is a non-waiting one, tried until it works.

A waiter signs up before each attempt, so no wake-up falls between the attempt and the sleep. One
that is woken and leaves without another attempt passes its wake-up on.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from stowq._native import timeout_seconds
from stowq._sleeps import acquire

if TYPE_CHECKING:
    import asyncio

    from stowq._units import Duration

R = TypeVar("R")

EVERYONE = sys.maxsize


class Deadline:
    """The end of a `timeout` that several waits share."""

    __slots__ = ("_end",)

    def __init__(self, timeout: Duration | None) -> None:
        wait = timeout_seconds(timeout)
        self._end = None if wait is None else monotonic() + wait

    def left(self) -> float | None:
        if self._end is None:
            return None
        return min(max(self._end - monotonic(), 0.0), threading.TIMEOUT_MAX)


class Parking:
    __slots__ = ("sleepers",)

    def __init__(self) -> None:
        # Every use is one atomic call, so there is no lock. Hot paths test it before `wake`.
        self.sleepers: OrderedDict[Callable[[], None], None] = OrderedDict()

    def wake(self, count: int = 1) -> None:
        """Wake the `count` that have waited longest."""
        count = min(count, len(self.sleepers))
        while count > 0:
            try:
                waker, _ = self.sleepers.popitem(last=False)
                waker()
            except KeyError:
                return
            except RuntimeError:  # Its loop has closed.
                continue
            count -= 1

    def wait(self, attempt: Callable[[], R | None], timeout: Duration | None) -> R | None:
        """The first result of `attempt` that is not None, or None at the timeout."""
        deadline = Deadline(timeout)
        while True:
            gate = threading.Lock()
            gate.acquire()
            waker = gate.release
            woken = False
            try:
                self.sleepers[waker] = None
                result = attempt()
                if result is not None or (left := deadline.left()) == 0:
                    return result
                woken = acquire(gate, left)
            finally:
                self._leave(waker, woken)

    async def wait_async(
        self, attempt: Callable[[], R | None], timeout: Duration | None
    ) -> R | None:
        """`wait` for a task. If it is cancelled, no attempt has succeeded."""
        import asyncio

        loop = asyncio.get_running_loop()
        deadline = Deadline(timeout)
        while True:
            gate: asyncio.Future[bool] = loop.create_future()
            waker = partial(_open_from_anywhere, gate, threading.get_ident())
            timer = None
            woken = False
            try:
                self.sleepers[waker] = None
                result = attempt()
                if result is not None or (left := deadline.left()) == 0:
                    return result
                if left is not None:
                    timer = loop.call_later(left, _open, gate, False)
                woken = await gate
            finally:
                if timer is not None:
                    timer.cancel()
                self._leave(waker, woken)

    def _leave(self, waker: Callable[[], None], woken: bool) -> None:
        if self.sleepers.pop(waker, True) and not woken:
            self.wake()


def _open(gate: asyncio.Future[bool], woken: bool) -> None:
    if not gate.done():
        gate.set_result(woken)


def _open_from_anywhere(gate: asyncio.Future[bool], home_thread: int) -> None:
    if threading.get_ident() == home_thread:
        _open(gate, True)
    else:
        gate.get_loop().call_soon_threadsafe(_open, gate, True)
