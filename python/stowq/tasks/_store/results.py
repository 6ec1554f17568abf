"""How jobs ended, in SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from pathlib import Path

from stowq._backend.tasks import Result
from stowq._errors import DiskFull
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves
from stowq.tasks._store.watchers import Watchers

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS results (
        number INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        position INTEGER NOT NULL,
        expires REAL NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (queue, position)
    );
    CREATE INDEX IF NOT EXISTS results_by_expiry ON results (expires)
"""
# Many rows to a statement, since each statement gives up the GIL and must win it back from a
# running job. Old builds of SQLite take 999 parameters.
_ROWS_PER_INSERT = 249
# So that a large expiry never keeps workers from storing their results for long.
_ROWS_PER_DELETE = 2000
_EXPIRED = "expires <= ?"
_SURPLUS = "number <= (SELECT max(number) FROM results) - ?"


class Results:
    max_bytes = 64 * 1024 * 1024

    def __init__(self, root: Path, reserves: Reserves, *, synced: bool) -> None:
        self._database = Database(root / "results.sqlite3", _SCHEMA, reserves, synced=synced)
        self._watchers = Watchers(root / "run" / "watchers")

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        try:
            self._put(results, replace, keep_newest)
        except DiskFull as error:
            if keep_newest is not None:
                self._delete_all(_SURPLUS, keep_newest)  # the limit may just have been lowered
            try:
                # Results that do not fit together may fit one by one, each in an old one's place.
                for result in results:
                    self._put_alone(result, replace, keep_newest)
            except DiskFull:
                raise DiskFull(
                    f"{error}: free some space, wait until results expire, or restart the worker "
                    "with a lower max_results, or with keep_results=0"
                ) from None

    def get(self, queue: str, position: int) -> Result | None:
        rows = self._database.rows(
            "SELECT expires, body FROM results WHERE queue = ? AND position = ?", [queue, position]
        )
        return Result(queue, position, *rows[0]) if rows else None

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        self._watchers.announce(queue, positions)

    def watch(
        self, queue: str, position: int, wake: Callable[[], object]
    ) -> AbstractContextManager[object]:
        return self._watchers.watch(queue, position, wake)

    def prune(self, now: float) -> None:
        self._delete_all(_EXPIRED, now)

    def close(self) -> None:
        self._database.close()

    def _put(self, results: Sequence[Result], replace: bool, keep_newest: int | None) -> None:
        # An update keeps the row's number, so that the numbers count results.
        action = "UPDATE SET expires = excluded.expires, body = excluded.body"
        size = sum(len(result.body) for result in results)
        most_deleted = len(results) + _ROWS_PER_DELETE

        def insert(connection: sqlite3.Connection) -> int:
            for start in range(0, len(results), _ROWS_PER_INSERT):
                rows = results[start : start + _ROWS_PER_INSERT]
                connection.execute(
                    "INSERT INTO results (queue, position, expires, body) VALUES "
                    + ",".join(["(?,?,?,?)"] * len(rows))
                    + f" ON CONFLICT (queue, position) DO {action if replace else 'NOTHING'}",
                    list(chain.from_iterable(rows)),
                )
            if keep_newest is None:
                return 0
            return _delete(connection, _SURPLUS, keep_newest, most_deleted)

        deleted = self._database.write(insert, result_bytes=size)
        if keep_newest is not None and deleted == most_deleted:
            self._delete_all(_SURPLUS, keep_newest)

    def _put_alone(self, result: Result, replace: bool, keep_newest: int | None) -> None:
        try:
            self._put([result], replace, keep_newest)
        except DiskFull:
            self._database.empty_log()  # the results before it may have filled the disk with that
            self._put([result], replace, keep_newest)

    def _delete_all(self, condition: str, bound: float) -> None:
        count = _ROWS_PER_DELETE
        while self._database.rows(f"SELECT 1 FROM results WHERE {condition} LIMIT 1", [bound]):
            try:
                self._database.write(
                    partial(_delete, condition=condition, bound=bound, count=count)
                )
            except DiskFull:
                # Each page that a delete changes takes room in the log.
                if not (count := count // 8):
                    raise
        self._database.shrink()


def _delete(connection: sqlite3.Connection, condition: str, bound: float, count: int) -> int:
    query = f"SELECT number FROM results WHERE {condition} LIMIT ?"
    return connection.execute(
        f"DELETE FROM results WHERE number IN ({query})", [bound, count]
    ).rowcount
