"""Shared handles on any number of queues, within a bounded number of descriptors."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from stowq._backend.queue import Queue
from stowq._os import descriptors

# A queue's directory, lock and newest section. Each group that is looked at adds its ledger.
_DESCRIPTORS_PER_QUEUE = 3


def descriptor_budget() -> int:
    """How many descriptors a command may keep for its queues. It may not be alone in a process."""
    return descriptors.limit() // 4


class Handles:
    """Keeps open the first queues that fit the budget, and the one that was last asked for.

    Any other closes with its last user, so no thread loses a queue that it is reading. Commands
    go round all queues in order, and keeping the most recently used would then keep none of use.
    """

    def __init__(self, open_queue: Callable[[str], Queue[Any]], *, bounded: bool) -> None:
        self._open_queue = open_queue
        self._bounded = bounded
        self._lock = threading.Lock()
        self._kept: dict[str, Queue[Any]] = {}
        self._costs: dict[str, int] = {}
        self._lent: WeakValueDictionary[str, Queue[Any]] = WeakValueDictionary()
        self._last: Queue[Any] | None = None

    def get(self, name: str) -> Queue[Any]:
        with self._lock:
            for handles in (self._kept, self._lent):
                if (queue := handles.get(name)) is not None:
                    return queue
            queue = self._open_queue(name)
            cost = _DESCRIPTORS_PER_QUEUE + len(queue.groups) if self._bounded else 0
            if sum(self._costs.values()) + cost <= descriptor_budget():
                self._kept[name], self._costs[name] = queue, cost
            else:
                self._lent[name] = self._last = queue
            return queue

    def names(self) -> set[str]:
        with self._lock:
            return {*self._kept, *self._lent}

    def close(self, name: str) -> None:
        with self._lock:
            self._costs.pop(name, None)
            queue = self._kept.pop(name) if name in self._kept else self._lent.pop(name, None)
        if queue is not None:
            queue.close()
