"""An event loop in a thread of its own, so that a sync job never holds up an async one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# A job that was cancelled may have left a thread that never ends, and the loop waits for those.
_CLOSE_SECONDS = 5


def wait_through(
    submit: Callable[[Coroutine[Any, Any, T]], Future[T]], awaitable: Awaitable[T]
) -> T:
    """Block until the loop behind `submit` has awaited `awaitable`, in the caller's context."""

    async def awaiting() -> T:
        return await awaitable

    future = submit(awaiting())
    # `result` alone returns None for an exception that is false, as one with a length of 0 is.
    if (error := future.exception()) is not None:
        raise error
    return future.result()


class LoopThread:
    """It starts at first use."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="stowq-loop", daemon=True)
        self._closing = False
        # The loop itself keeps only weak references to its tasks.
        self._pending: set[Future[Any]] = set()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def wait(self, awaitable: Awaitable[T]) -> T:
        return wait_through(self.submit, awaitable)

    def close(self) -> None:
        """Cancel whatever jobs have left running, and end the thread."""
        if self._loop is not None:
            self._closing = True
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        loop = self._loop
        assert loop is not None
        with asyncio.Runner(loop_factory=lambda: loop):
            while not self._closing:
                # A job must not end the loop for the others, by `sys.exit` or by `stop`.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
