"""A process's one view of a Celery directory, which its connections and back ends share."""

import json
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any
from weakref import WeakValueDictionary

from stowq._errors import Poisoned
from stowq._native import Item
from stowq._queue.options import Durability
from stowq._queue.queue import Queue
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib.celery._bindings import Address, Bindings
from stowq.contrib.celery._failures import Failures
from stowq.contrib.celery._temporary import TemporaryQueues
from stowq.contrib.celery._url import directory_of

REVOKED = "revoked"
"""The header of a task that a worker is to mark as revoked, and not run."""
# A task that is due may still wait for a worker.
_REVOCABLE_AFTER_DUE = 7 * 86_400

_open: WeakValueDictionary[tuple[str, str], "Broker"] = WeakValueDictionary()


def open_broker(url: str | None, options: Mapping[str, Any]) -> "Broker":
    key = directory_of(url), options.get("durability", "disk")
    return _open.get(key) or _open.setdefault(key, Broker(*key))


class Broker:
    """Its files close when the last reference to it goes."""

    def __init__(self, path: str, durability: Durability) -> None:
        self.directory = BrokerDirectory(path, "celery", durability=durability)
        self.values = self.directory.values
        self.bindings = Bindings(self.values)
        self.failures = Failures(self.values)
        self.temporary = TemporaryQueues(self.directory.root, self.bindings)
        self._lasting: set[str] = set()

    def named(self, name: str) -> list[Address]:
        """The queues that have this name now."""
        if name not in self._lasting:
            if temporary := self.temporary.named(name):
                return temporary
            if not self.directory.folder(name).is_dir():
                return []
            self._lasting.add(name)
        return [Address(name)]

    def queue(self, address: Address) -> Queue[Any] | None:
        """A lasting queue is made if it is missing. A temporary one that has gone is None."""
        if address.temporary_id:
            return self.temporary.queue(address.temporary_id)
        return self.directory.queue(address.name)

    def send(self, address: Address, item: Item[bytes]) -> None:
        if address.temporary_id:
            return self.temporary.send(address.temporary_id, item)
        queue = self.directory.queue(address.name)
        try:
            [position] = queue.enqueue_many([item])
        except Poisoned:
            queue.close()  # kombu tries again, and the next open recovers the queue.
            raise
        if item.headers and isinstance(item.delay, datetime):
            key = _delayed(item.headers["id"]) + json.dumps([address.name, position])
            self.values.set(key, b"", item.delay.timestamp() - time.time() + _REVOCABLE_AFTER_DUE)

    def revoke(self, task_ids: Iterable[object]) -> None:
        """Replace each stored delay of these tasks with a copy that is ready, and marked."""
        for prefix in map(_delayed, task_ids):
            for key in self.values.under(prefix):
                name, position = json.loads(key.removeprefix(prefix))
                queue = self.directory.queue(name)
                with queue.replay(position) as records:
                    record = next(records, None)
                if record is not None and record.position == position and queue.cancel(position):
                    headers = record.headers | {REVOKED: "true"}
                    queue.enqueue(record.raw, headers=headers, priority=record.priority)
                self.values.delete(key)


def _delayed(task_id: object) -> str:
    return f"delayed:{json.dumps(str(task_id))}"
