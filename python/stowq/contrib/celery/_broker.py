"""A process's one view of a Celery directory, which its connections and back ends share."""

import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from stowq import Durability, Item, Poisoned, Queue
from stowq._os.files import user
from stowq._os.threads import attempt
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib._broker.values import Transaction
from stowq.contrib.celery._bindings import Address, Bindings
from stowq.contrib.celery._failures import Failures
from stowq.contrib.celery._temporary import TemporaryQueues
from stowq.contrib.celery._url import directory_of

REVOKED = "revoked"
"""The header of a task that a worker is to mark as revoked, and not run."""
# A task that is due may still wait for a worker.
_REVOCABLE_AFTER_DUE = 7 * 86_400
# As long as a worker remembers a revocation, by default.
_REVOKED_SECONDS = 3 * 3600

_open: WeakValueDictionary[tuple[str, str, int | str], "Broker"] = WeakValueDictionary()


def open_broker(url: str | None, options: Mapping[str, Any]) -> "Broker":
    path, durability = directory_of(url), options.get("durability", "disk")
    key = path, durability, user()  # A process that changes its user is checked again.
    return _open.get(key) or _open.setdefault(key, Broker(path, durability))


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

    def send(self, address: Address, item: Item[bytes], timeout: float | None = None) -> None:
        """`timeout` is how long to wait for room in a queue that has a limit."""
        if address.temporary_id:
            return self.temporary.send(address.temporary_id, item)
        queue = self.directory.queue(address.name)
        try:
            [position] = queue.enqueue_many([item], timeout=timeout)
        except Poisoned:
            self.directory.forget(address.name)  # kombu tries again.
            raise
        if item.headers and isinstance(item.delay, datetime):
            task_id = item.headers["id"]
            key = _delayed(task_id) + json.dumps([address.name, position])
            self.values.set(key, b"", item.delay.timestamp() - time.time() + _REVOCABLE_AFTER_DUE)
            # `revoke` writes and reads in the other order, so one of the two sees the other.
            if self.values.get(_revoked(task_id)) is not None:
                self._cancel_delays(task_id)

    def revoke(self, task_ids: Sequence[object]) -> None:
        """Cancel the stored delays of these tasks, and those that a retry or a chain sends soon."""

        def remember(transaction: Transaction) -> None:
            for task_id in task_ids:
                transaction.set(_revoked(task_id), b"", _REVOKED_SECONDS)

        self.values.change(remember)
        for task_id in task_ids:
            self._cancel_delays(task_id)

    def _cancel_delays(self, task_id: object) -> None:
        """Replace each with a copy that is ready, and marked."""
        prefix = _delayed(task_id)
        for key in self.values.under(prefix):
            name, position = json.loads(key.removeprefix(prefix))
            queue = self.directory.queue(name)
            with queue.replay(position) as records:
                record = next(records, None)
            if record is not None and record.position == position and queue.cancel(position):
                headers = record.headers | {REVOKED: "true"}
                copy = Item(record.raw, headers=headers, priority=record.priority)
                # A full queue or disk must not keep the revocation from the workers.
                attempt(partial(self.send, Address(name), copy, timeout=0))
            self.values.delete(key)


def _delayed(task_id: object) -> str:
    return f"delayed:{json.dumps(str(task_id))}"


def _revoked(task_id: object) -> str:
    return f"revoked:{json.dumps(str(task_id))}"
