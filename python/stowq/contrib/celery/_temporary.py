"""Queues that go with the last connection that declared them, as those for replies and events do.

run/queues/ID/queue     the queue, whose writes wait for no sync
run/queues/ID/owners    locked by each connection that keeps the queue alive
run/queues/ID/users     locked by each process that has it open, so that it is not deleted under one
run/queues.lock         held to make, join, open or delete any of them

An id starts with a hash of the queue's name. Bindings are written outside the lock, since a write
of values may wait for another thread.
"""

import os
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from stowq import Closed, Item, Queue
from stowq._os.files import make_subfolder, names_in
from stowq._os.fork import after_fork
from stowq._os.locks import NamedLock
from stowq.contrib.celery._bindings import Address, Binding, Bindings


class TemporaryQueues:
    def __init__(self, root: Path, bindings: Bindings) -> None:
        self._folder = root / "run" / "queues"
        self._lock_path = root / "run" / "queues.lock"
        self._bindings = bindings
        self._forget_handles()
        after_fork(self._forget_handles)

    def _forget_handles(self) -> None:
        self._handles: dict[str, tuple[Queue[Any], NamedLock]] = {}

    def named(self, name: str) -> list[Address]:
        """The live ones. Each is bound to the default exchange by its name."""
        queues = [each.queue for each in self._bindings.of("") if each.routing_key == name]
        return [each for each in queues if self._is_owned(each.temporary_id)]

    def own(self, name: str, *, alone: bool, max_age: float | None) -> tuple[Address, NamedLock]:
        """Make a queue or, unless `alone`, join a live one. It lasts while the lock is held."""
        self.sweep()
        prefix = sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
        with NamedLock(self._lock_path):
            present = [] if alone else names_in(self._folder)
            namesakes = [name for name in present if name.startswith(f"{prefix}-")]
            live = next(filter(self._is_owned, namesakes), None)
            queue_id = live or f"{prefix}-{os.urandom(8).hex()}"
            make_subfolder(self._folder / queue_id, durable=False)
            (lock := NamedLock(self._folder / queue_id / "owners")).try_acquire(shared=True)
            if not live:
                make_subfolder(self._folder / queue_id / "queue", durable=False)
                self._open(queue_id, max_age=max_age or None)
        self._bindings.add(Binding("", name, Address(name, queue_id)))
        return Address(name, queue_id), lock

    def queue(self, queue_id: str) -> Queue[Any] | None:
        """None if its owners have gone."""
        if not self._is_owned(queue_id):
            self.sweep()
            return None
        if handle := self._handles.get(queue_id):
            return handle[0]
        self.sweep()  # Or a process that only sends would keep one open for each client.
        with NamedLock(self._lock_path):
            return self._open(queue_id) if self._is_owned(queue_id) else None

    def send(self, queue_id: str, item: Item[bytes]) -> None:
        if (queue := self.queue(queue_id)) is not None:
            with suppress(Closed):  # Its owner has just gone, and another thread has swept.
                queue.enqueue_many([item])

    def sweep(self) -> None:
        """Unbind and close the queues that have no owner, and delete those that nobody has open."""
        with NamedLock(self._lock_path):
            bound = [each for each in self._bindings.all() if each.queue.temporary_id]
            present = {name for name in names_in(self._folder) if not name.startswith(".")}
            live = set(filter(self._is_owned, present))
            for queue_id in self._handles.keys() - live:
                queue, lock = self._handles.pop(queue_id)
                queue.close()
                lock.release()
            for queue_id in present - live:
                if NamedLock(self._folder / queue_id / "users").holder() is None:
                    shutil.rmtree(self._folder / queue_id, ignore_errors=True)
        self._bindings.remove(each for each in bound if each.queue.temporary_id not in live)

    def _is_owned(self, queue_id: str | None) -> bool:
        return NamedLock(f"{self._folder}/{queue_id}/owners").holder() is not None

    def _open(self, queue_id: str, max_age: float | None = None) -> Queue[Any]:
        if queue_id not in self._handles:
            folder = self._folder / queue_id
            (lock := NamedLock(folder / "users")).try_acquire(shared=True)
            queue: Queue[Any] = Queue(
                folder / "queue", durability="process", groups=["default"], max_age=max_age
            )
            self._handles[queue_id] = queue, lock
        return self._handles[queue_id][0]
