"""How threads, asyncio tasks and greenlets wait within one process.

Python runs a signal's handler between instructions. If the signal comes just before a thread goes
to sleep, nothing interrupts the sleep, and the handler waits for its end. So no sleep is long.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from stowq._native import timeout_seconds

if TYPE_CHECKING:
    import asyncio

    from stowq._units import Duration

R = TypeVar("R")

EVERYONE = sys.maxsize
LONGEST_SLEEP = 0.25
FREE_THREADED = "free-threading" in sys.version
"""One call on a list, a dict or a deque is still atomic there, but one on an iterator is not."""

# Its `OrderedDict` crashes when threads share one, as they do in `WaitList`.
if FREE_THREADED and sys.version_info < (3, 14, 1):
    raise ImportError("stowq needs Python 3.14.1 or later, or else a build that has the GIL")


class Deadline:
    """The end of a `timeout` that several waits share."""

    __slots__ = ("_end",)

    def __init__(self, timeout: Duration | None) -> None:
        wait = timeout_seconds(timeout)
        self._end = None if wait is None else monotonic() + wait

    def left(self) -> float | None:
        """The seconds until then: zero once it has passed, and None if there is no end."""
        if self._end is None:
            return None
        return min(max(self._end - monotonic(), 0.0), threading.TIMEOUT_MAX)

    def expire(self) -> None:
        """End it now. This is safe in a signal handler."""
        self._end = monotonic()

    def at_most(self, seconds: float) -> float:
        """`seconds`, or less if the deadline comes sooner."""
        left = self.left()
        return seconds if left is None else min(left, seconds)


_stall_deadline: ContextVar[Deadline | None] = ContextVar("stall_deadline", default=None)


class stall_timeout:
    """Gives the calls in a `with` block one timeout for their waits on other processes' locks.

    A lock that has not moved for three seconds is stalled. A wait for it, in a queue or for a
    `NamedLock`, then raises `Stalled` once `timeout` has passed. Run none of a user's code inside.
    """

    __slots__ = ("_deadline", "_token")

    def __init__(self, timeout: Deadline | Duration | None) -> None:
        self._deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)

    def __enter__(self) -> Deadline:
        self._token = _stall_deadline.set(self._deadline)
        return self._deadline

    def __exit__(self, *exc_info: object) -> None:
        _stall_deadline.reset(self._token)


def is_overdue() -> bool:
    """Whether the innermost `stall_timeout` has passed. The extension asks, while it is stalled."""
    deadline = _stall_deadline.get()
    return deadline is not None and deadline.left() == 0


class Backoff:
    """Pauses between tries, which double from `first` up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        pause, self._next = self._next, min(2 * self._next, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first


class Gate:
    """One waiter's wake-up. `open` may be called once, from any thread or a signal handler."""

    __slots__ = ("_lock", "open")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self.open: Callable[[], None] = self._lock.release

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it was opened before the timeout."""
        left = inf if timeout is None else timeout
        end = monotonic() + left
        while not self._lock.acquire(timeout=min(left, LONGEST_SLEEP)):
            if (left := end - monotonic()) <= 0:
                return False
        return True


class WaitList:
    """A condition variable with no lock, for threads and tasks. `wake` is safe in a signal handler.

    A waiting call is a non-waiting one, tried until it works. A waiter signs up before each
    attempt, so no wake-up falls between the attempt and the sleep. One that is woken and leaves
    without another attempt passes its wake-up on.
    """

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
            gate = Gate()
            waker = gate.open
            woken = False
            try:
                self.sleepers[waker] = None
                result = attempt()
                if result is not None or (left := deadline.left()) == 0:
                    return result
                woken = gate.wait(left)
            finally:
                self._leave(waker, woken)

    async def wait_async(
        self, attempt: Callable[[], R | None], timeout: Duration | None
    ) -> R | None:
        """`wait` for a task. If it is cancelled, no attempt has succeeded."""
        loop = sys.modules["asyncio"].get_running_loop()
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
                    timer = loop.call_later(left, open_gate, gate, False)
                woken = await gate
            finally:
                if timer is not None:
                    timer.cancel()
                self._leave(waker, woken)

    def _leave(self, waker: Callable[[], None], woken: bool) -> None:
        if self.sleepers.pop(waker, True) and not woken:
            self.wake()


class Flag:
    """`threading.Event`, but `set` is safe in a signal handler, and a task can wait too."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters = WaitList()

    def set(self) -> None:
        self.is_set = True
        self._waiters.wake(EVERYONE)

    def clear(self) -> None:
        self.is_set = False

    def wait(self, timeout: Duration | None = None) -> bool:
        return bool(self._waiters.wait(lambda: self.is_set or None, timeout))

    async def wait_async(self, timeout: Duration | None = None) -> bool:
        return bool(await self._waiters.wait_async(lambda: self.is_set or None, timeout))


def open_gate(gate: asyncio.Future[bool], woken: bool) -> None:
    if not gate.done():
        gate.set_result(woken)


def _open_from_anywhere(gate: asyncio.Future[bool], home_thread: int) -> None:
    loop = gate.get_loop()
    # Outside a task this may be a signal handler, after which the loop would go on sleeping.
    if threading.get_ident() == home_thread and sys.modules["asyncio"].current_task(loop):
        open_gate(gate, True)
    else:
        loop.call_soon_threadsafe(open_gate, gate, True)
