"""Between event loops and threads: a pool for calls that block, and a loop in its own thread."""

import asyncio
import os
import selectors
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakSet

from stowq._errors import Stalled
from stowq._native import is_under_gevent, timeout_seconds
from stowq._os.fork import after_fork, load, no_fork
from stowq._os.locks import Mutex
from stowq._os.signals import STOP_SIGNALS, on_stop_signals
from stowq._os.threads import Thread, is_in_gevent_hub, once, start_thread
from stowq._os.waiting import Gate, stall_timeout
from stowq._units import Duration

T = TypeVar("T")

_THREADS = 16
# For callers that limit their own calls, so that no stalled resource takes a thread from another.
# A pool starts a thread only when none is idle.
_ANY_NUMBER = 2**16
# How long a call in a `Bulkhead` waits for a lock whose holder is stopped.
_BULKHEAD_TIMEOUT = 5
# A cancelled task may have left a thread that never ends, and a closing loop waits for those.
_CLOSE_SECONDS = 5


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    # Not the loop's own, which the program's slow calls may fill.
    return ThreadPoolExecutor(threads, thread_name_prefix="stowq")


after_fork(_pool.cache_clear)


async def _in_place(function: Callable[[], T]) -> T:
    return function()


def run(function: Callable[[], T], *, threads: int = _THREADS) -> asyncio.Future[T]:
    """Call `function` off the loop, in a copy of the caller's context."""
    loop = asyncio.get_running_loop()
    calls: list[Callable[[], T]] = [partial(copy_context().run, function)]
    try:
        return loop.run_in_executor(_pool(threads), lambda: calls.pop()())
    except RuntimeError:
        # Pools shut down when the main thread returns, though a loop in another may go on. One
        # that could not start a thread has still queued the call, so it is taken back.
        if not calls:
            raise
        return loop.create_task(_in_place(calls.pop()))


def hand_over(function: Callable[[], None]) -> None:
    """`run` for a function that tells the loop itself, which spares a future and a turn.

    It never waits for a free thread, so hand over one call at a time for each resource.
    """
    try:
        _pool(_ANY_NUMBER).submit(call := once(function))
    except RuntimeError:  # As in `run`.
        call()


class Bulkhead:
    """Runs the blocking calls on one resource off the loop, so that its stall holds up no other.

    At most `threads` calls run at once, and the rest wait on the loop. When one raises `Stalled`
    so do all that are waiting, so the wait does not grow with their number.
    """

    def __init__(self, threads: int) -> None:
        self._slots = asyncio.Semaphore(threads)
        self.calls = 0
        """How many are running or waiting."""
        self.stall: Stalled | None = None
        """The last stall, until a `probe` gets through."""

    async def run(self, function: Callable[[], T]) -> T:
        earlier_stall = self.stall
        self.calls += 1
        try:
            async with self._slots:
                if self.stall in (None, earlier_stall):
                    return await self._run(function)
                raise Stalled(str(self.stall))
        finally:
            self.calls -= 1

    async def _run(self, function: Callable[[], T]) -> T:
        try:
            with stall_timeout(_BULKHEAD_TIMEOUT):
                return await run(function, threads=_ANY_NUMBER)
        except Stalled as error:
            self.stall = error
            raise

    async def probe(self, function: Callable[[], T]) -> T:
        """`run` for a call that needs the resource's lock, and so shows that a stall is over."""
        earlier_stall = self.stall
        try:
            return await self.run(function)
        finally:
            if self.stall is earlier_stall:
                self.stall = None


def deadline_of(timeout: Duration | None) -> float | None:
    """When `timeout` ends, on the running loop's clock."""
    seconds = timeout_seconds(timeout)
    return None if seconds is None else asyncio.get_running_loop().time() + seconds


async def run_unstalled(function: Callable[..., T], timeout: Duration | None) -> T:
    """Call `function(timeout=0)` until it is not stalled, so no thread outwaits a cancellation."""
    deadline = deadline_of(timeout)
    while True:
        try:
            return await run(partial(function, timeout=0))
        except Stalled:
            if deadline is not None and asyncio.get_running_loop().time() >= deadline:
                raise


def fastest_run() -> Callable[[Coroutine[Any, Any, None]], None]:
    """`asyncio.run` on the fastest loop that this system has."""
    return asyncio.run if sys.platform == "win32" else load("uvloop").run


@contextmanager
def stopped_by_signals(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` on the running loop at each stop signal, during the block or for longer."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":
        with on_stop_signals(lambda _: loop.call_soon_threadsafe(stop)):
            yield
    else:
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop)
        yield


def wait_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[T]) -> T:
    """Block until another thread's `loop` has awaited `awaitable`, in the caller's context."""

    async def awaiting() -> T:
        return await awaitable

    future, done = asyncio.run_coroutine_threadsafe(awaiting(), loop), Gate()
    future.add_done_callback(lambda _: done.open())
    done.wait()
    # `result` alone returns None for an exception that is false, as one with a length of 0 is.
    if (error := future.exception()) is not None:
        raise error
    return future.result()


class LoopThread:
    """An event loop in a thread of its own. It starts at first use, and again in a forked child."""

    def __init__(
        self,
        name: str = "stowq-loop",
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
    ) -> None:
        self._name, self._new_loop = name, new_loop
        self._starting = Mutex()
        self._running: tuple[asyncio.AbstractEventLoop, Thread | None] | None = None
        self._closing = False
        after_fork(self._disown)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._running is None:
            with self._starting:
                if self._running is None:
                    self._running = self._start()
        return self._running[0]

    def wait(self, awaitable: Awaitable[T]) -> T:
        return wait_on(self.loop, awaitable)

    def close(self) -> None:
        """Cancel whatever is still running, and end the thread."""
        if self._running is not None and not self._closing:
            (loop, thread), self._closing = self._running, True
            with suppress(RuntimeError):  # The loop has seen the flag, and closed.
                loop.call_soon_threadsafe(loop.stop)
            if thread:
                thread.join(_CLOSE_SECONDS)

    def _start(self) -> tuple[asyncio.AbstractEventLoop, Thread | None]:
        loop = self._new_loop()
        return loop, start_thread(self._name, partial(self._run, loop))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while not self._closing:
                # One task must not end the loop for the others, by `sys.exit` or by `stop`.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

    def _disown(self) -> None:
        if self._running is not None:
            _inherited.append((self._running, asyncio.all_tasks(self._running[0])))
        self._running = None


class SocketLoopThread(LoopThread):
    """A loop for connections that a server takes for signs of life.

    A forked child keeps none of its sockets, which would outlive their process there. Under gevent
    it has a real thread, which a busy greenlet does not hold up and a fork does not copy.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, _SocketLoop)

    def is_current(self) -> bool:
        return self._running is not None and asyncio._get_running_loop() is self._running[0]

    def caller_may_wait(self) -> bool:
        """False on the loop itself, where a finalizer may run, and in gevent's hub."""
        return not (self.is_current() or is_in_gevent_hub())

    def _start(self) -> tuple[asyncio.AbstractEventLoop, Thread | None]:
        if not is_under_gevent():
            return super()._start()
        made, is_made = Future[asyncio.AbstractEventLoop](), Gate()

        def run() -> None:
            try:
                made.set_result(_SocketLoop())  # Here, as gevent's selectors belong to a thread.
            except Exception as error:
                return made.set_exception(error)
            finally:
                is_made.open()
            self._run(made.result())

        load("gevent.monkey").get_original("_thread", "start_new_thread")(run, ())
        is_made.wait()
        return made.result(), None


def on_callers_side(callback: Callable[[], object]) -> Callable[[], object]:
    """`callback`, for a `SocketLoopThread` to call.

    Under gevent it then runs among the caller's greenlets, and so does any thread that it starts.
    """
    if not is_under_gevent():
        return callback
    gevent = load("gevent")
    return partial(gevent.get_hub().loop.run_callback_threadsafe, gevent.spawn, callback)


class _SocketLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        with no_fork():
            self._own_selector = selectors.DefaultSelector()
            self._sockets: WeakSet[socket.socket] = WeakSet()
            super().__init__(self._own_selector)
            after_fork(self._disconnect)

    async def create_connection(self, *arguments: Any, **options: Any) -> Any:
        transport, protocol = await super().create_connection(*arguments, **options)
        # asyncio allocates 256 KiB for each read, which glibc maps and unmaps every time. That
        # stalls the process's other threads, and costs more than the read itself.
        setattr(transport, "max_size", 64 << 10)  # noqa: B010
        return transport, protocol

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> Any:
        # Not on the loop's pool: the process joins that at exit, which under gevent never ends.
        found = Future[Any]()
        found.set_running_or_notify_cancel()

        def look_up() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **options))
            except Exception as error:
                found.set_exception(error)

        start_thread("stowq-lookup", look_up)
        return await asyncio.wrap_future(found)

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        if sys.platform != "win32":
            # A fork since `sock` was made has copied it, so a new socket takes its place.
            with no_fork(), socket.socket(sock.family, sock.type, sock.proto) as fresh:
                fresh.setblocking(False)
                os.dup2(fresh.fileno(), sock.fileno(), inheritable=False)
                self._sockets.add(sock)
        await super().sock_connect(sock, address)

    def _disconnect(self) -> None:
        # Closing the objects would change the parent's epoll set, which the child shares. So
        # their descriptors are pointed elsewhere instead.
        owners: list[Any] = [self._own_selector, *self._sockets]
        with open(os.devnull, "rb") as nothing:
            for owner in owners:
                with suppress(AttributeError, ValueError, OSError):  # It has none, or is closed.
                    os.dup2(nothing.fileno(), owner.fileno(), inheritable=False)


# Never collected, so that none of a parent's coroutines runs its clean-up in a forked child.
_inherited: list[object] = []
