"""`Scope`: the threads and programs that one piece of work has started, and how to end them.

The operating system knows only which process started something, and one process runs many jobs.
So `track_scopes` wraps the calls through which Python code starts work elsewhere. Outside a scope
the wrappers change nothing. An audit hook would see more, but makes `id` and `deepcopy` far slower.
"""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from math import inf
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from stowq._os import processes
from stowq._os.fork import before_fork, load
from stowq._os.locks import Mutex

T = TypeVar("T")

_OWNER = "_stowq_scope"  # The attribute in which a thread has its scope.

_current: ContextVar[Scope | None] = ContextVar("stowq_scope", default=None)
_program_owners: WeakValueDictionary[int, Scope] = WeakValueDictionary()
# Held from choosing a thread until its interrupt is set, so none arrives after a call has returned.
_interrupting = Mutex()


class Interrupted(BaseException):
    """Raised in a thread by `Scope.interrupt`. `except Exception` does not catch it."""


class Scope:
    __slots__ = ("__weakref__", "_callers", "_futures", "_has_programs", "_spawned", "has_killed")

    def __init__(self) -> None:
        self._callers: set[int] = set()
        self._futures: set[Future[Any]] = set()
        self._has_programs = False
        self._spawned = inf
        """When it first started a child in another way than through `subprocess`."""
        self.has_killed = False

    def enter(self) -> None:
        """What is started from the current context belongs to this scope from now on."""
        _current.set(self)

    def call(self, function: Callable[..., T], args: Any, kwargs: Any) -> T:
        """Call `function` so that `interrupt` reaches it."""
        thread = threading.get_ident()
        self._callers.add(thread)
        try:
            return function(*args, **kwargs)
        finally:
            try:
                self._callers.remove(thread)
            except KeyError:
                with _interrupting:  # The interrupt is on its way, and must arrive in here.
                    self._callers.discard(thread)

    def interrupt(self) -> None:
        """Raise `Interrupted` once in each `call` and each call that was given to a thread pool.

        A thread gets it at its next Python instruction, so not while it waits inside C code.
        Threads that the work started itself are left alone, since they may serve others too.
        """
        ctypes = load("ctypes")
        with _interrupting, suppress(KeyError):
            while True:
                thread = ctypes.c_ulong(self._callers.pop())
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Interrupted))

    def cancel_waiting_calls(self) -> None:
        for future in self._futures.copy():
            future.cancel()

    def kill_programs(self) -> bool:
        """Kill those that `subprocess` started, with theirs. Returns whether there were any."""
        trees = processes.programs() if self._has_programs else {}
        own = [
            pid for root in trees if _program_owners.get(root.pid) is self for pid in trees[root]
        ]
        self.has_killed |= bool(own)  # First, since whoever waits for the program will look.
        for pid in own:
            processes.kill(pid)
        return bool(own)

    def may_have_programs(self, since: float) -> bool:
        """Whether a program of no known scope runs that this one, begun at `since`, may own."""
        # Nothing tells whose an orphan is, such as the one that `os.system("program &")` leaves.
        return any(
            root.started >= (self._spawned if root.parent == os.getpid() else since)
            for root in processes.programs()
            if root.pid not in _program_owners
        )

    def has_threads(self, *, daemons: bool) -> bool:
        """Whether a call in a pool, or a thread that it started, is still running."""
        return bool(self._futures) or any(
            getattr(thread, _OWNER, None) is self and (daemons or not thread.daemon)
            for thread in threading.enumerate()
        )

    def _call_in_pool(self, function: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            return self.call(function, (), {})
        finally:
            _current.reset(token)


_SHARED = Scope()
"""Owns the threads of pools, which serve one scope after another."""


def _scope() -> Scope | None:
    scope = _current.get() or getattr(threading.current_thread(), _OWNER, None)
    return None if scope is _SHARED else scope


def _note_spawn() -> None:
    if scope := _scope():
        scope._spawned = min(scope._spawned, monotonic())


def _noting_spawns(spawn: Callable[..., T]) -> Callable[..., T]:
    @wraps(spawn)
    def tracked(*args: Any, **kwargs: Any) -> T:
        _note_spawn()
        return spawn(*args, **kwargs)

    return tracked


@cache
def track_scopes() -> None:
    """From now on, for the life of the process."""
    popen: Callable[..., None] = subprocess.Popen.__init__
    start: Callable[..., None] = threading.Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(popen)
    def tracked_popen(program: subprocess.Popen[Any], /, *args: Any, **kwargs: Any) -> None:
        popen(program, *args, **kwargs)
        if scope := _scope():
            scope._has_programs = True
            _program_owners[program.pid] = scope

    @wraps(start)
    def tracked_start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
        is_pooled = type(thread).__module__.startswith("concurrent.futures.")
        if not is_pooled and not thread.name.startswith("stowq") and (scope := _scope()):
            setattr(thread, _OWNER, scope)
        start(thread, *args, **kwargs)

    @wraps(submit)
    def tracked_submit(
        pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        scope = _scope()
        # One call in a pool of stowq's may write for many jobs. A pool of interpreters pickles.
        is_ours = (pool._thread_name_prefix or "").startswith("stowq")
        if not scope or is_ours or type(pool).__module__ == "concurrent.futures.interpreter":
            return submit(pool, function, *args, **kwargs)
        token = _current.set(_SHARED)
        try:
            future = submit(pool, scope._call_in_pool, partial(function, *args, **kwargs))
        finally:
            _current.reset(token)
        scope._futures.add(future)
        future.add_done_callback(scope._futures.discard)
        return future

    before_fork(_note_spawn)
    for owner, name in [(BaseProcess, "start"), (os, "posix_spawn"), (os, "posix_spawnp")]:
        if hasattr(owner, name):
            setattr(owner, name, _noting_spawns(getattr(owner, name)))
    subprocess.Popen.__init__ = tracked_popen  # type: ignore[assignment,method-assign]
    threading.Thread.start = tracked_start  # type: ignore[assignment,method-assign]
    ThreadPoolExecutor.submit = tracked_submit  # type: ignore[assignment,method-assign]
