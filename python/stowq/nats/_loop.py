"""The thread on which a process talks to NATS, so that holds are renewed while its code works.

Everything below the public classes runs on this one event loop, and so needs no thread locks.
"""

from __future__ import annotations

import asyncio
import os
import selectors
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

from stowq._os.waiting import Gate

T = TypeVar("T")


class Call(Generic[T]):
    """A coroutine that was started from another thread. `done` is called on the loop."""

    __slots__ = ("_done", "_error", "_loop", "_result", "_task")

    def __init__(self, loop: Loop, work: Coroutine[Any, Any, T], done: Callable[[], None]) -> None:
        self._loop = loop
        self._done = done
        self._error: BaseException | None = None
        loop.call_soon(self._start, work)

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = spawn(self._run(work))

    async def _run(self, work: Coroutine[Any, Any, T]) -> None:
        try:
            self._result = await work
        except BaseException as error:
            self._error = error
        self._done()

    def cancel(self) -> None:
        # In two steps, so that the task has begun.
        self._loop.call_soon(lambda: self._task.get_loop().call_soon(self._task.cancel))

    def result(self) -> T:
        error, self._error = self._error, None
        if error is None:
            return self._result
        try:
            raise error
        finally:
            del error


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self.call_soon = self._loop.call_soon_threadsafe
        thread = threading.Thread(target=self._loop.run_forever, name="stowq-nats", daemon=True)
        thread.start()
        self._thread = thread.ident

    def run(self, work: Coroutine[Any, Any, T], *, shielded: bool = False) -> T:
        """Wait for `work`. An interrupt cancels it, unless it is `shielded`."""
        if threading.get_ident() == self._thread:
            work.close()
            raise RuntimeError("a finalizer can close and settle on NATS, but not wait for more")
        finished = Gate()
        call = Call(self, work, finished.open)
        try:
            finished.wait()
        except BaseException:
            if not shielded:
                call.cancel()
            raise
        return call.result()

    def finish(self, work: Coroutine[Any, Any, object]) -> None:
        """`run` for a closing or a settling, which a finalizer may ask for on the loop itself."""
        if threading.get_ident() == self._thread:
            Call(self, work, lambda: None)
        else:
            self.run(work, shielded=True)

    async def run_async(self, work: Coroutine[Any, Any, T], *, shielded: bool = False) -> T:
        """`run` from another event loop."""
        finished = asyncio.Event()
        call = Call(self, work, setter(finished))
        try:
            await finished.wait()
        except BaseException:
            if not shielded:
                call.cancel()
            raise
        return call.result()

    def start(self, work: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Begin `work` and forget it. Safe in a finalizer, and does nothing in a forked child."""
        if self is _current:
            self.call_soon(lambda: spawn(work()))

    def _disown(self) -> None:
        # An inherited socket would keep a dead parent's connection alive. Closing the objects
        # would change the parent's epoll set, so their descriptors are pointed elsewhere instead.
        nothing = os.open(os.devnull, os.O_RDWR)
        selector = [self._selector.fileno()] if hasattr(self._selector, "fileno") else []
        for descriptor in [*self._selector.get_map(), *selector]:
            os.dup2(nothing, descriptor, inheritable=False)  # type: ignore[arg-type]
        os.close(nothing)


_current: Loop | None = None
_starting = threading.Lock()
_tasks: set[asyncio.Task[Any]] = set()
# Never collected, so that none of a parent's coroutines runs its clean-up in the child.
_inherited: list[object] = []


def current() -> Loop:
    """This process's loop. After a fork it is a new one, which is how handles notice."""
    global _current
    if _current is None:
        with _starting:
            _current = _current or Loop()
    return _current


class PerProcess(Generic[T]):
    """What a handle has opened on the loop. A forked child opens it again at its first call."""

    def __init__(self) -> None:
        self._opened: dict[Loop, T] = {}
        self._locks: dict[Loop, threading.Lock] = {}

    def get(self, open: Callable[[Loop], T]) -> T:
        loop = current()
        if loop not in self._opened:
            with self._locks.setdefault(loop, threading.Lock()):
                if loop not in self._opened:
                    self._opened[loop] = open(loop)
        return self._opened[loop]

    def peek(self) -> T | None:
        return self._opened.get(_current) if _current else None


def setter(event: asyncio.Event) -> Callable[[], None]:
    """A function by which another thread sets an event of the running loop."""
    loop = asyncio.get_running_loop()

    def set_soon() -> None:
        with suppress(RuntimeError):  # that loop has closed
            loop.call_soon_threadsafe(event.set)

    return set_soon


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task on the running loop that lives until it ends, whoever remembers it."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class Signal:
    """Wakes those who wait for it now. It remembers nothing."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()
        self._followers: set[Signal] = set()

    def also(self, follower: Signal) -> None:
        """Fire `follower` whenever this fires."""
        self._followers.add(follower)

    def no_longer(self, follower: Signal) -> None:
        self._followers.discard(follower)

    def fire(self) -> None:
        for waiter in self._waiters:
            wake(waiter)
        for follower in self._followers:
            follower.fire()

    async def wait(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout, wake, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            self._waiters.discard(waiter)


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _after_fork() -> None:
    global _current, _starting
    _starting = threading.Lock()
    if _current is not None:
        _inherited.append((_current, asyncio.all_tasks(_current._loop)))
        _current._disown()
        _current = None


os.register_at_fork(after_in_child=_after_fork)
