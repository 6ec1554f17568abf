"""The table `stowq_outbox` in the caller's database."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from stowq._native import Item, seconds
from stowq.tasks import _ids
from stowq.tasks._outbox.drivers import Driver, Statement, driver_for
from stowq.tasks._storage import NAME_HEADER, Storage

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
PAGE = 200
"""Rows to a statement, within the 999 parameters of old builds of SQLite."""


class Row(msgspec.Struct, array_like=True):
    """The column `job`."""

    headers: dict[str, str]
    key: str | None
    due: float | None
    dedup_id: str | None
    arguments: msgspec.Raw

    def item(self, name: str) -> Item[msgspec.Raw]:
        return Item(
            self.arguments,
            key=self.key,
            headers=self.headers | {NAME_HEADER: name},
            delay=None if self.due is None else datetime.fromtimestamp(self.due, UTC),
            dedup_id=self.dedup_id or name,
        )


def create(driver: Driver) -> Statement:
    return Statement(_CREATE[driver.dialect])


def select(storage: Storage, after: int) -> Statement:
    # Several applications may share a database, and each must find only its own jobs.
    return Statement(
        "SELECT id, queue, name, job FROM stowq_outbox WHERE store = ? AND id > ? "
        f"ORDER BY id LIMIT {PAGE}",
        [_ids.fingerprint(storage.store.secret), after],
    )


def delete(ids: Sequence[int]) -> Statement:
    return Statement(f"DELETE FROM stowq_outbox WHERE id IN ({','.join('?' * len(ids))})", ids)


def find(connection: object, storage: Storage, name: str) -> Row | None:
    """The row of a job that no worker has moved yet."""
    driver = driver_for(connection)
    driver.execute(create(driver))
    query = "SELECT job FROM stowq_outbox WHERE store = ? AND name = ?"
    rows = driver.execute(Statement(query, [_ids.fingerprint(storage.store.secret), name]))
    return msgspec.msgpack.decode(rows[0][0], type=Row) if rows else None


def insert(
    connection: object, storage: Storage, queue: str, items: Sequence[Item[msgspec.Raw]]
) -> list[str]:
    """Add the jobs to the connection's transaction, and return their names."""
    driver = driver_for(connection)
    names, statements = _inserts(driver, storage, queue, items)
    for statement in statements:
        driver.execute(statement)
    return names


async def insert_async(
    connection: object, storage: Storage, queue: str, items: Sequence[Item[msgspec.Raw]]
) -> list[str]:
    driver = driver_for(connection)
    names, statements = _inserts(driver, storage, queue, items)
    for statement in statements:
        await driver.execute_async(statement)
    return names


def _inserts(
    driver: Driver, storage: Storage, queue: str, items: Sequence[Item[msgspec.Raw]]
) -> tuple[list[str], list[Statement]]:
    now, store = storage.now(), _ids.fingerprint(storage.store.secret)
    rows = {_ids.new_name(now): _row(item, now) for item in items}
    # What the queue would refuse must be refused now, while the caller can still roll back.
    storage.queue(queue)._inner.prepare_raw(
        ("msgpack", _as_bytes(r.item(n))) for n, r in rows.items()
    )
    values = [(store, queue, name, msgspec.msgpack.encode(row)) for name, row in rows.items()]
    statements = [create(driver)]
    for start in range(0, len(values), PAGE):
        page = values[start : start + PAGE]
        sql = "INSERT INTO stowq_outbox (store, queue, name, job) VALUES "
        sql += ",".join(["(?,?,?,?)"] * len(page))
        statements.append(Statement(sql, [value for each in page for value in each]))
    return list(rows), statements


def _row(item: Item[msgspec.Raw], now: float) -> Row:
    delay, due = item.delay, None
    if isinstance(delay, datetime):
        if delay.utcoffset() is None:
            raise ValueError("delay must be an aware datetime: give it a tzinfo")
        due = delay.timestamp()
    elif delay is not None:
        due = now + seconds("delay", delay)
    return Row(dict(item.headers or {}), item.key, due, item.dedup_id, item.value)


def _as_bytes(item: Item[msgspec.Raw]) -> Item[bytes]:
    return Item(bytes(item.value), key=item.key, headers=item.headers, dedup_id=item.dedup_id)
