"""The thread on which a process talks to NATS, so that holds are renewed while its code works.

Every coroutine in this package runs on this one event loop, and so needs no thread lock. Callers'
threads cross over by the functions here.
"""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from stowq._errors import Closed, Error
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex
from stowq._os.loops import SocketLoopThread
from stowq._os.threads import Scheduler
from stowq._os.waiting import Flag, Gate

T = TypeVar("T")
Work: TypeAlias = Coroutine[Any, Any, T]

log = logging.getLogger("stowq.nats")

_LOG_WAIT = 0.25

_thread = SocketLoopThread("stowq-nats")
_emitter = Scheduler("stowq-nats-log")
# The loop itself keeps only weak references to its tasks.
_tasks: set[asyncio.Task[Any]] = set()
_process = object()
caller_may_wait = _thread.caller_may_wait


@after_fork
def _become_another_process() -> None:
    global _process
    _process = object()


def _log_off_the_loop(record: logging.LogRecord) -> bool:
    """Has another thread emit the loop's records, so that the loop never waits long for a handler.

    The handler's lock may be held by a thread that is waiting for the loop: in a signal handler, or
    because it is a log handler that enqueues.
    """
    if not _thread.is_current():
        return True
    emitted, process = Flag(), _process

    def emit() -> None:
        if process is _process:  # A forked child inherits what is planned.
            logging.getLogger(record.name).callHandlers(record)
        emitted.set()

    try:
        _emitter.later(0, emit)
    except RuntimeError:  # No thread can start, as at exit.
        return True
    emitted.wait(_LOG_WAIT)
    return False


log.addFilter(_log_off_the_loop)
logging.getLogger("stowq").addFilter(_log_off_the_loop)


def this_process() -> object:
    """An identity that changes at a fork."""
    return _process


def call_soon(function: Callable[..., object], *arguments: object) -> None:
    """Call `function` on the loop. Safe on any thread, and in a finalizer or a signal handler."""
    _thread.loop.call_soon_threadsafe(function, *arguments)


def start(work: Callable[..., Work[object]], *arguments: object) -> None:
    """Begin `work` on the loop, and do not wait for it."""
    call_soon(lambda: spawn(work(*arguments)))


def run(work: Work[T], *, shielded: bool = False) -> T:
    """Wait for `work`. An interrupt cancels it, unless it is `shielded`."""
    if not caller_may_wait():
        work.close()
        raise RuntimeError(
            "a finalizer, or a signal handler under gevent, can close and settle on NATS, but not "
            "wait for more"
        )
    finished = Gate()
    call = _Call(work, finished.open)
    try:
        finished.wait()
    except BaseException:
        if not shielded:
            call.cancel()
        raise
    return call.result()


def finish(work: Work[object]) -> None:
    """`run` for a close or a settling. For a caller that may not wait, it is only begun."""
    if caller_may_wait():
        run(work, shielded=True)
    else:
        _Call(work, lambda: None)


async def run_async(work: Work[T], *, shielded: bool = False) -> T:
    """`run` from another event loop."""
    finished = Flag()
    call = _Call(work, finished.set)
    try:
        await finished.wait_async()
    except BaseException:
        if not shielded:
            call.cancel()
        raise
    return call.result()


class _Call(Generic[T]):
    """A coroutine that another thread has started. `done` is called on the loop.

    `asyncio.run_coroutine_threadsafe` would do, but its two futures cost a further turn of the
    loop, and a single ack is too short to hide that.
    """

    __slots__ = ("_done", "_error", "_result", "_task")

    def __init__(self, work: Work[T], done: Callable[[], None]) -> None:
        self._done = done
        self._error: BaseException | None = None
        call_soon(self._start, work)

    def _start(self, work: Work[T]) -> None:
        self._task = spawn(self._run(work))

    async def _run(self, work: Work[T]) -> None:
        try:
            self._result = await work
        except BaseException as error:
            self._error = error
        self._done()

    def cancel(self) -> None:
        # A turn later, since a task that is cancelled before its first step runs no clean-up.
        call_soon(lambda: self._task.get_loop().call_soon(self._task.cancel))

    def result(self) -> T:
        error, self._error = self._error, None
        if error is None:
            return self._result
        try:
            raise error
        finally:
            del error  # Its traceback has this frame, and a cycle would keep handles open.


class Closable(Protocol):
    def close(self) -> Work[None]:
        """It may be called more than once."""


C = TypeVar("C", bound=Closable)


class PerProcess(Generic[C]):
    """What a handle has open on the loop. A forked child opens its own at its first call.

    It is closed when this is dropped, so `open` must not refer to the handle: that is a cycle. It
    keeps its `parent` open, and counts as closed once that is.
    """

    def __init__(
        self, name: str, open: Callable[[], Work[C]], parent: PerProcess[Any] | None = None
    ) -> None:
        self._closed = False
        self._parent = parent
        self._name = name
        self._open = open
        self._opening = Mutex()
        self._opened: dict[object, C] = {}
        self._finalizer: weakref.finalize[[], PerProcess[C]] | None = None

    @property
    def closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent.closed)

    def get(self, open: Callable[[], Work[C]] | None = None) -> C:
        """The open object. If there is none yet, `open` stands in for the usual function."""
        if self.closed:
            raise Closed(f"{self._name} is closed")
        if _process not in self._opened:
            with self._opening:
                if _process not in self._opened:
                    opened = self._opened[_process] = run((open or self._open)())
                    abandon = partial(_close_abandoned, _process, self._name, opened)
                    self._finalizer = weakref.finalize(self, abandon)
                    self._finalizer.atexit = False
            if self.closed:  # A close has come in between, and found nothing to close.
                self.close()
                return self.get()
        return self._opened[_process]

    def peek(self) -> C | None:
        """The object, open or closed, if this process has one."""
        return self._opened.get(_process)

    def call(self, work: Callable[[C], Work[T]]) -> T:
        return run(work(self.get()))

    def close(self) -> None:
        if opened := self.detach():
            finish(opened.close())

    async def close_async(self) -> None:
        if opened := self.detach():
            await run_async(opened.close(), shielded=True)

    def check_asyncio(self) -> None:
        """Every handle on NATS has asyncio calls."""

    def detach(self) -> C | None:
        """Refuse further calls, and return the object for the caller to close."""
        self._closed = True
        if self._finalizer:
            self._finalizer.detach()
        return self.peek()


def _close_abandoned(process: object, name: str, opened: Closable) -> None:
    async def close() -> None:
        try:
            await opened.close()
        except Error as error:
            log.warning("%s was never closed, and closing it failed: %s", name, error)

    if process is _process:
        start(close)


# What follows is for use on the loop.


def spawn(work: Work[T]) -> asyncio.Task[T]:
    """A task that lives until it ends, whoever remembers it."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Notifier:
    """Wakes those who wait for it now, and remembers nothing."""

    def __init__(self) -> None:
        self.followers: set[Notifier] = set()
        """These are notified whenever this one is."""
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            wake(waiter)
        for follower in self.followers:
            follower.notify()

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
