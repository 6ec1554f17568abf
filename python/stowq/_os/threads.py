"""Starting threads, and running work later on one."""

from __future__ import annotations

import heapq
import itertools
import logging
import threading
from collections.abc import Callable
from functools import partial
from threading import Thread
from time import monotonic
from typing import TypeAlias
from weakref import WeakMethod

from stowq._errors import Closed
from stowq._os.fork import after_fork, no_fork
from stowq._os.waiting import WaitList

__all__ = ["Scheduler", "Thread", "foreign_threads", "start_thread", "weakly"]

Work: TypeAlias = Callable[[], object]

_log = logging.getLogger("stowq")


def start_thread(name: str, work: Work, *, daemon: bool = True) -> Thread:
    """`name` starts with "stowq", by which `foreign_threads` knows the thread as ours."""

    def run() -> None:
        with no_fork():  # In a forked child, wait until every `after_fork` hook has run.
            pass
        work()

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread


def foreign_threads() -> list[Thread]:
    """The Python threads that are neither the caller's nor stowq's."""
    own = threading.current_thread()
    return [it for it in threading.enumerate() if it is not own and not it.name.startswith("stowq")]


def weakly(method: Work) -> Callable[[], None]:
    """A call of the bound `method` that does not keep its object alive."""
    reference = WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call


class Scheduler:
    """Runs work after a delay, in order, on a thread that exists only while some is planned.

    A forked child goes on with what was planned. Work that fails is logged.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._planned: list[tuple[float, int, Work]] = []
        self._order = itertools.count()
        self._closed = False
        self._start_afresh()
        after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._changed = WaitList()
        # The thread that runs the work has put its token here. One atomic call decides who may,
        # so `later` takes no lock, and is safe in a finalizer or a signal handler.
        self._runner: dict[None, object] = {}
        self._wake_runner()

    def later(self, delay: float, work: Work) -> None:
        if not self._closed:
            heapq.heappush(self._planned, (monotonic() + delay, next(self._order), work))
            self._wake_runner()

    def close(self) -> None:
        """Drop what is planned. Work that has begun is not waited for."""
        self._closed = True
        self._changed.wake()

    def _become_runner(self) -> bool:
        token = object()
        is_needed = bool(self._planned) and not self._closed
        return is_needed and self._runner.setdefault(None, token) is token

    def _wake_runner(self) -> None:
        if not self._become_runner():
            self._changed.wake()
            return
        try:
            start_thread(self._name, self._run)
        except RuntimeError:  # No thread is to be had now, so the next call tries again.
            self._runner.clear()
            raise

    def _run(self) -> None:
        while True:
            while self._planned and not self._closed:
                due = self._planned[0][0]
                if (left := due - monotonic()) > 0:
                    self._changed.wait(partial(self._has_earlier, due), left)
                else:
                    self._attempt(heapq.heappop(self._planned)[2])
            if self._closed:
                self._planned.clear()
            self._runner.clear()
            if not self._become_runner():
                return

    def _has_earlier(self, due: float) -> bool | None:
        return self._closed or self._planned[0][0] < due or None

    def _attempt(self, work: Work) -> None:
        try:
            work()
        except Closed:
            pass
        except Exception:
            _log.exception("background work failed in the thread %s", self._name)
