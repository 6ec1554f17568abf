"""Keeps descriptors and SQLite connections out of forked children."""

import os
import threading
from weakref import WeakSet

_registry = threading.Lock()
_alive: WeakSet["ForkSafe"] = WeakSet()
_locked: list["ForkSafe"] = []


class ForkSafe:
    """No fork happens while `_lock` is held. Whoever holds one such lock takes no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        with _registry:
            _alive.add(self)

    def _before_fork(self) -> None:
        """Called with the lock held."""

    def _in_child(self) -> None:
        """Called with the lock held, and with no other thread alive."""


def _before() -> None:
    _registry.acquire()
    for each in list(_alive):
        each._lock.acquire()
        _locked.append(each)
        each._before_fork()


def _after() -> None:
    while _locked:
        _locked.pop()._lock.release()
    _registry.release()


def _in_child() -> None:
    try:
        for each in _locked:
            each._in_child()
    finally:
        _after()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
