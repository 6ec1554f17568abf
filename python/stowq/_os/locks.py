"""Locks between threads and between processes. `_native.pyi` describes both classes.

A signal handler runs on top of whatever its thread was doing, so it may need a lock that the same
thread holds. Both locks then raise instead of waiting for ever, and `run_unlocked` lets a close or
a stop work all the same.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import cast

from stowq._native import Mutex, NamedLock, holds_a_lock
from stowq._os.fork import load
from stowq._os.threads import is_in_gevent_hub, start_thread

__all__ = [
    "Mutex",
    "NamedLock",
    "holds_a_lock",
    "hot_mutex",
    "outer_lock",
    "refuse_nested_call",
    "run_unlocked",
]


def hot_mutex() -> AbstractContextManager[None]:
    """A `Mutex` at two thirds of the cost, since its methods are bound once.

    It works only in a `with` statement, and not in an `ExitStack`.
    """
    mutex = Mutex()
    bound = type("HotMutex", (), {"__enter__": mutex.__enter__, "__exit__": mutex.__exit__})
    return cast("AbstractContextManager[None]", bound())


def outer_lock() -> threading.Lock:
    """A lock under which a user's code may call stowq. No such call, and no fork, may need it."""
    return threading.Lock()


def refuse_nested_call() -> None:
    """Raise if the caller has interrupted the holder of a lock.

    For a call that needs a lock whose holder may be waiting for another: the interrupted one.
    """
    if holds_a_lock():
        raise RuntimeError(
            "this call has interrupted another stowq call that holds a lock, as one in a signal "
            "handler can. Set a flag there, and make the call after the handler"
        )


def run_unlocked(step: Callable[[], object], *, waits: bool = False) -> None:
    """Run `step` now or, if the caller has interrupted the holder of a lock, on a new thread.

    That thread gets the lock once the signal handler or finalizer has returned, and the process
    waits for it before it exits. A `step` that `waits` for other threads also leaves gevent's hub.
    """
    if waits and is_in_gevent_hub():
        load("gevent").spawn(step)
    elif holds_a_lock():
        start_thread("stowq-deferred", step, daemon=False)
    else:
        step()
