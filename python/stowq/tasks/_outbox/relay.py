"""Moves committed rows from the outbox to their queues."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from stowq._backend.tasks import NOWHERE
from stowq._errors import TooLarge
from stowq._native import Item
from stowq.tasks._outbox import table
from stowq.tasks._outbox.drivers import Driver, driver_for
from stowq.tasks._status import OUTBOX_MARK
from stowq.tasks._storage import Storage
from stowq.tasks._task import checked_queue

_log = logging.getLogger("stowq.tasks")
_POLL = 0.1
_MARK_EVERY = 3600
# A queue that a user has limited may be full, and the rows can wait where they are.
_ROOM_TIMEOUT = 1


class Relay:
    """Used from one thread, which then owns the connection."""

    def __init__(self, storage: Storage, connect: Callable[[], Any]) -> None:
        self._storage = storage
        self._connect = connect
        self._driver: Driver | None = None
        self._refused: set[int] = set()
        self._marked = 0.0

    def run(self) -> float:
        """Move all that is committed, and return the Unix time at which to look again."""
        started = self._storage.now()
        try:
            if self._driver is None:
                self._driver = driver_for(self._connect())
                self._driver.execute(table.create(self._driver))
            self._move_all(self._driver)
        except BaseException:
            self.close()
            raise
        if started > self._marked + _MARK_EVERY and not self._refused:
            marks = self._storage.store.marks
            marks.swap(OUTBOX_MARK, marks.read(OUTBOX_MARK), repr(started))
            self._marked = started
        return self._storage.now() + _POLL

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            with suppress(Exception):  # it is often closed because it is broken
                driver.close()

    def _move_all(self, driver: Driver) -> None:
        # Each pass starts from the lowest id, since transactions commit in any order.
        after = -1
        while True:
            rows = driver.execute(table.select(self._storage, after))
            driver.commit()
            if moved := self._move([row for row in rows if row[0] not in self._refused]):
                driver.execute(table.delete(moved))
                driver.commit()
            if len(rows) < table.PAGE:
                return
            after = rows[-1][0]

    def _move(self, rows: list[tuple[Any, ...]]) -> list[int]:
        """Store the rows' jobs, and return the ids of the rows that are no longer needed."""
        try:
            self._store(rows)
        except (TooLarge, TypeError, ValueError, msgspec.DecodeError) as error:
            if len(rows) > 1:
                return [moved for row in rows for moved in self._move([row])]
            self._refused.add(rows[0][0])
            _log.error(
                "row %s stays in stowq_outbox, as it cannot be stored: %s", rows[0][0], error
            )
            return []
        return [row[0] for row in rows]

    def _store(self, rows: list[tuple[Any, ...]]) -> None:
        store = self._storage.store
        batches: dict[str, dict[str, Item[msgspec.Raw]]] = defaultdict(dict)
        for _, queue, name, job in rows:
            if store.marks.bound(checked_queue(queue), name) is None:
                batches[queue][name] = msgspec.msgpack.decode(job, type=table.Row).item(name)
        for queue, items in batches.items():
            positions = self._storage.queue_for(queue, len(items)).enqueue_many(
                items.values(), atomic=False, timeout=_ROOM_TIMEOUT
            )
            store.marks.bind(queue, dict(zip(items, positions, strict=True)))
            store.results.announce(queue, [NOWHERE])
