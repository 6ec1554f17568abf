"""One thread that sleeps on many descriptors, and calls back when one is readable."""

import selectors
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stowq._errors import storage_error
from stowq._native import is_under_gevent
from stowq._os.descriptors import HEEDS_CHANGES, Waker, new_selector
from stowq._os.fork import after_fork, no_fork
from stowq._os.locks import Mutex
from stowq._os.threads import attempt, once, start_thread


class Watcher:
    """Its thread starts at first use. A forked child watches nothing until it asks again."""

    def __init__(self) -> None:
        self._mutex = Mutex()
        self._running: tuple[selectors.BaseSelector, Waker] | None = None
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._unstarted: Callable[[], object] | None = None
        self._closed = False
        after_fork(self._discard)

    def watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        """Call `callback` once, when `descriptor` is readable or broken. It must not block."""
        with self._mutex:
            if self._closed or descriptor in self._callbacks:
                return
            selector, waker = self._running or self._open()
            if self._unstarted:
                start_thread("stowq-watcher", self._unstarted)
                self._unstarted = None
            with suppress(KeyError):  # An interrupted call has registered it.
                selector.register(descriptor, selectors.EVENT_READ)
            self._callbacks[descriptor] = callback
            # Only the kernel's selectors heed a change while they sleep.
            if is_under_gevent() or not HEEDS_CHANGES:
                waker.wake()

    def forget(self, descriptor: int) -> Callable[[], None] | None:
        """Stop watching, as is needed before closing. Returns the callback that was waiting."""
        with self._mutex:
            callback = self._callbacks.pop(descriptor, None)
            if self._running is not None:
                with suppress(KeyError):
                    self._running[0].unregister(descriptor)
            return callback

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            if self._running is not None:
                self._running[1].wake()

    def _open(self) -> tuple[selectors.BaseSelector, Waker]:
        with no_fork():
            try:
                selector, waker = new_selector(), Waker()
            except OSError as error:
                raise storage_error(error) from error
            selector.register(waker, selectors.EVENT_READ)
            self._unstarted = once(partial(self._run, selector, waker))
            self._running = selector, waker
        return selector, waker

    def _run(self, selector: selectors.BaseSelector, waker: Waker) -> None:
        while not self._closed:
            for key, _ in selector.select():
                if key.fileobj is waker:
                    waker.clear()
                elif callback := self.forget(key.fd):
                    attempt(callback)
        with self._mutex, no_fork():
            self._discard()

    def _discard(self) -> None:
        running, self._running, self._callbacks = self._running, None, {}
        for each in running or ():
            each.close()
