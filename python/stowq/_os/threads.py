"""Starting threads, and running work later on one."""

import heapq
import itertools
import logging
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from threading import Thread as Thread
from time import monotonic
from typing import TypeAlias
from weakref import WeakMethod

from stowq._errors import Closed
from stowq._native import is_under_gevent
from stowq._os.fork import after_fork, follow_threading, load, no_fork
from stowq._os.waiting import WaitList

Work: TypeAlias = Callable[[], object]

_log = logging.getLogger("stowq")
follow_threading()


def start_thread(name: str, work: Work, *, daemon: bool = True) -> Thread:
    """`name` starts with "stowq", by which `foreign_threads` knows the thread as ours."""

    def run() -> None:
        with no_fork():  # In a forked child, wait until every `after_fork` hook has run.
            pass
        work()

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    Context().run(thread.start)  # A free-threaded Python hands the caller's context on.
    return thread


def once(work: Work) -> Work:
    """`work`, for a second try at starting a thread: the failed try may still run it."""
    left = {None: work}
    return lambda: (taken := left.pop(None, None)) and taken()


def attempt(work: Work) -> None:
    """Run `work` and log its failure, which must not end a thread that others depend on."""
    try:
        work()
    except Closed:
        pass
    except Exception:
        _log.exception("background work failed in the thread %s", threading.current_thread().name)


def is_in_gevent_hub() -> bool:
    """The hub cannot wait, and it is where a signal handler runs while every greenlet sleeps."""
    return is_under_gevent() and load("gevent").getcurrent() is load("gevent").get_hub()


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
        # The thread that runs the work puts its token here, so a failed start leaves none. One
        # atomic call decides, so `later` takes no lock, and is safe in a finalizer or a handler.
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

    def _wake_runner(self) -> None:
        if self._runner or not self._planned:
            self._changed.wake()
        elif is_under_gevent():
            # Starting a thread lets the other greenlets run, even in a child that is to `exec`.
            load("gevent").spawn(self._run, self._runner)
        else:
            start_thread(self._name, partial(self._run, self._runner))

    def _run(self, runner: dict[None, object]) -> None:
        token = object()

        def has_work() -> bool:
            # A greenlet outlives a fork, and then leaves the work to the child's own runner.
            return bool(self._planned) and runner is self._runner

        while has_work() and runner.setdefault(None, token) is token:
            while has_work() and not self._closed:
                due = self._planned[0][0]
                if (left := due - monotonic()) > 0:
                    self._changed.wait(partial(self._has_changed, due), left)
                else:
                    attempt(heapq.heappop(self._planned)[2])
            if self._closed:
                self._planned.clear()
            runner.clear()

    def _has_changed(self, due: float) -> bool | None:
        return self._closed or not self._planned or self._planned[0][0] < due or None
