"""Jobs that commit or roll back with the caller's SQL transaction.

The caller inserts a row into the table `stowq_outbox`. A worker's relay later moves each committed
row to its queue, binds the row's name to the position, and only then deletes it. A crash in between
stores the job twice, and only the bound copy runs. The row of a workflow's job is handed to `flows`
instead, which takes a repeat as well.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import msgspec

from stowq._backend.tasks import NOWHERE
from stowq._errors import TooLarge
from stowq._native import Item
from stowq.tasks._drivers import Driver, Statement, database_of, driver_for
from stowq.tasks._store import ids
from stowq.tasks._store.base import OUTBOX_MARK
from stowq.tasks._store.flows import submit
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import Call, decode_call

_log = logging.getLogger("stowq.tasks")
_POLL = 0.1
_MARK_EVERY = 3600
# A queue that a user has limited may be full, and the rows can wait where they are.
_ROOM_TIMEOUT = 1
_COLUMNS = "store TEXT NOT NULL, queue TEXT NOT NULL, name TEXT NOT NULL"
_CREATE = {
    "sqlite": f"""
        CREATE TABLE IF NOT EXISTS stowq_outbox (
            id INTEGER PRIMARY KEY AUTOINCREMENT, {_COLUMNS}, job BLOB NOT NULL)""",
    # PostgreSQL's IF NOT EXISTS needs the right to create even if the table exists, and fails in
    # a race. The lock's number is "stowq" in ASCII.
    "postgresql": f"""
        DO $$ BEGIN IF to_regclass('stowq_outbox') IS NULL THEN
            PERFORM pg_advisory_xact_lock(495874701169);
            CREATE TABLE IF NOT EXISTS stowq_outbox (
                id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, {_COLUMNS}, job BYTEA NOT NULL);
        END IF; END $$""",
}
_PAGE = 200
"""Rows to a statement, within the 999 parameters of old builds of SQLite."""
# Several applications may share a database, and each must find only its own jobs.
_SELECT = "SELECT id, queue, name, job FROM stowq_outbox WHERE store = ? AND id > ? ORDER BY id"


class Outbox:
    """The table, as producers use it. `connect` opens a connection to the workers' database."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self.connect = connect
        self._workers_database = cache(partial(database_of, connect))

    def prepare(
        self, connection: object, store: JobStore, queue: str, calls: Sequence[Call]
    ) -> tuple[Driver, list[Statement], list[str]]:
        """The connection's driver, the statements that add these jobs, and the jobs' names."""
        driver = driver_for(connection, self._workers_database)
        owner = ids.fingerprint(store.backend.secret)
        rows = {ids.new_name(call.made, "v" if call.flow else "o"): call for call in calls}
        # What the queue would refuse must be refused now, while the caller can still roll back.
        submit.check(store, queue, rows.items())
        if calls and (flow := calls[0].flow):
            deque(submit.endings(store, flow.after), maxlen=0)
        values = [(owner, queue, name, msgspec.msgpack.encode(row)) for name, row in rows.items()]
        statements = [Statement(_CREATE[driver.dialect])]
        for start in range(0, len(values), _PAGE):
            page = values[start : start + _PAGE]
            sql = "INSERT INTO stowq_outbox (store, queue, name, job) VALUES "
            sql += ",".join(["(?,?,?,?)"] * len(page))
            statements.append(Statement(sql, [value for each in page for value in each]))
        return driver, statements, list(rows)

    def find(self, store: JobStore, name: str) -> Call | None:
        """The row of a job that no worker has moved yet. The connection is left open."""
        driver = driver_for(self.connect())
        driver.execute(Statement(_CREATE[driver.dialect]))
        query = "SELECT job FROM stowq_outbox WHERE store = ? AND name = ?"
        rows = driver.execute(Statement(query, [ids.fingerprint(store.backend.secret), name]))
        return decode_call(rows[0][0]) if rows else None


class Relay:
    """Moves committed rows to their queues. One thread uses it, and owns its connection."""

    def __init__(self, store: JobStore, outbox: Outbox) -> None:
        self._store = store
        self._connect = outbox.connect
        self._driver: Driver | None = None
        self._refused: set[int] = set()
        self._marked = 0.0

    def run(self) -> float:
        """Move all that is committed, and return the Unix time at which to look again."""
        started = self._store.now()
        try:
            if self._driver is None:
                self._driver = driver_for(self._connect())
                self._driver.execute(Statement(_CREATE[self._driver.dialect]))
            self._move_all(self._driver)
        except BaseException:
            self.close()
            raise
        if started > self._marked + _MARK_EVERY and not self._refused:
            marks = self._store.backend.marks
            marks.swap(OUTBOX_MARK, marks.read(OUTBOX_MARK), repr(started))
            self._marked = started
        return self._store.now() + _POLL

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            with suppress(Exception):  # it is often closed because it is broken
                driver.close()

    def _move_all(self, driver: Driver) -> None:
        # Each pass starts from the lowest id, since transactions commit in any order.
        after, owner = -1, ids.fingerprint(self._store.backend.secret)
        while True:
            rows = driver.execute(Statement(f"{_SELECT} LIMIT {_PAGE}", [owner, after]))
            driver.commit()
            if moved := self._move([row for row in rows if row[0] not in self._refused]):
                driver.execute(_delete(moved))
                driver.commit()
            if len(rows) < _PAGE:
                return
            after = rows[-1][0]

    def _move(self, rows: list[tuple[Any, ...]]) -> list[int]:
        """Store the rows' jobs, and return the ids of the rows that are no longer needed."""
        try:
            self._enqueue(rows)
        except (TooLarge, TypeError, ValueError, msgspec.DecodeError) as error:
            if len(rows) > 1:
                return [moved for row in rows for moved in self._move([row])]
            self._refused.add(row_id := rows[0][0])
            _log.error("row %s stays in stowq_outbox, as it cannot be stored: %s", row_id, error)
            return []
        return [row[0] for row in rows]

    def _enqueue(self, rows: list[tuple[Any, ...]]) -> None:
        backend = self._store.backend
        batches: dict[str, dict[str, Item[msgspec.Raw]]] = defaultdict(dict)
        for _, queue, name, job in rows:
            if ids.has_record(name):
                self._store_batches(batches)  # Jobs of a key keep the order of their rows.
                submit.submit_row(self._store, ids.checked_queue(queue), name, decode_call(job))
            elif backend.marks.bound(ids.checked_queue(queue), name) is None:
                batches[queue][name] = decode_call(job).item(name)
        self._store_batches(batches)

    def _store_batches(self, batches: dict[str, dict[str, Item[msgspec.Raw]]]) -> None:
        backend = self._store.backend
        while batches:
            queue, items = batches.popitem()
            positions = self._store.queue_for(queue, len(items)).enqueue_many(
                items.values(), atomic=False, timeout=_ROOM_TIMEOUT
            )
            backend.marks.bind(queue, dict(zip(items, positions, strict=True)))
            backend.results.announce(queue, [NOWHERE])


def _delete(rows: Sequence[int]) -> Statement:
    return Statement(f"DELETE FROM stowq_outbox WHERE id IN ({','.join('?' * len(rows))})", rows)
