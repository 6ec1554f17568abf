"""A directory's tables in SQLite: how jobs ended, and the marks on which workers agree."""

from __future__ import annotations

import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from zlib import crc32

from stowq._backend.tasks import NOWHERE, Result
from stowq._errors import DiskFull, Error
from stowq._os.events import SharedEvent
from stowq._os.files import make_subfolder
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves

_Row = tuple[str | float, ...]

_RESULTS = """
    CREATE TABLE IF NOT EXISTS results (
        number INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        position INTEGER NOT NULL,
        expires REAL NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (queue, position)
    );
    CREATE INDEX IF NOT EXISTS results_by_expiry ON results (expires);
    CREATE TABLE IF NOT EXISTS forgotten (queue TEXT PRIMARY KEY, position INTEGER NOT NULL)
"""
# Many rows to a statement, since each statement gives up the GIL and must win it back from a
# running job. Old builds of SQLite take 999 parameters.
_ROWS_PER_INSERT = 249
# So that a large expiry never keeps workers from storing their results for long.
_ROWS_PER_DELETE = 2000
_EXPIRED = "expires <= ?"
_SURPLUS = "number <= (SELECT max(number) FROM results) - ?"
_MARKS = """
    CREATE TABLE IF NOT EXISTS marks (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS bindings (
        queue TEXT NOT NULL,
        name TEXT NOT NULL,
        position INTEGER NOT NULL,
        review REAL,
        PRIMARY KEY (queue, name)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS bindings_by_review ON bindings (review)
"""
_BOUND = "SELECT position FROM bindings WHERE queue = ? AND name = ?"
_REVIEW_SECONDS = 86_400
_ROWS_PER_REVIEW = 500
# With no room, rights, descriptor or thread for wake-ups, waiters find out at their backstop.
_NO_WAKE_UPS = (Error, OSError, RuntimeError)


class Results:
    max_bytes = 64 * 1024 * 1024

    def __init__(self, root: Path, reserves: Reserves, *, synced: bool) -> None:
        path = root / "results.sqlite3"
        self._database = Database(path, _RESULTS, reserves, synced=synced, version=2)
        self._reserves = reserves
        # Beside the last reserve, from which a write to its mapping takes space on a full btrfs.
        self._event_path = reserves.folder / "job-ended"
        self._event: SharedEvent | None = None

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        try:
            self._put(results, replace, keep_newest)
        except DiskFull as error:
            if keep_newest is not None:
                self._delete_all(_SURPLUS, keep_newest)  # the limit may just have been lowered
            try:
                # Results that do not fit together may fit one by one, each in an old one's place.
                for result in results:
                    self._put_one(result, replace, keep_newest)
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

    def get_many(self, jobs: Sequence[tuple[str, int]]) -> list[Result | None]:
        by_queue: dict[str, list[int]] = defaultdict(list)
        for queue, position in jobs:
            by_queue[queue].append(position)
        query = "SELECT position, expires, body FROM results WHERE queue = ? AND position IN ({})"
        found = {
            (queue, row[0]): Result(queue, *row)
            for queue, positions in by_queue.items()
            for row in self._database.rows_for(query, [queue], positions)
        }
        return [found.get(job) for job in jobs]

    def since(self, number: int, limit: int) -> list[tuple[int, Result]]:
        query = "SELECT number, queue, position, expires, body FROM results WHERE number > ?"
        rows = self._database.page(f"{query} ORDER BY number LIMIT ?", [number, limit])
        return [(row[0], Result(*row[1:])) for row in rows]

    def forgotten(self, queue: str) -> int:
        rows = self._database.rows("SELECT position FROM forgotten WHERE queue = ?", [queue])
        return int(rows[0][0]) if rows else NOWHERE

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        with suppress(*_NO_WAKE_UPS):
            # The first waiter makes the file, so until then there is nobody to wake.
            if (self._event or os.path.exists(self._event_path)) and self._reserves.may_map():
                self._open_event().notify(_event_keys(queue, positions))

    @contextmanager
    def watch(self, queue: str, position: int, wake: Callable[[], object]) -> Iterator[None]:
        with ExitStack() as listening:
            with suppress(*_NO_WAKE_UPS):
                if self._reserves.may_map():
                    [key] = _event_keys(queue, [position])
                    listening.callback(self._open_event().listen(key, wake))
            yield

    def prune(self, now: float) -> None:
        self._delete_all(_EXPIRED, now)

    def close(self) -> None:
        if event := self._event:
            self._event = None
            with suppress(*_NO_WAKE_UPS):
                event.retire()
        self._database.close()

    def _open_event(self) -> SharedEvent:
        if (event := self._event) is None:
            # Threads that race here each get one that works, and the last is kept.
            make_subfolder(self._event_path.parent, durable=False)
            event = self._event = SharedEvent(self._event_path)
        return event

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
            return _delete(_SURPLUS, keep_newest, most_deleted, connection)

        deleted = self._database.write(insert, result_bytes=size)
        if keep_newest is not None and deleted == most_deleted:
            self._delete_all(_SURPLUS, keep_newest)

    def _put_one(self, result: Result, replace: bool, keep_newest: int | None) -> None:
        try:
            self._put([result], replace, keep_newest)
        except DiskFull:
            self._database.empty_log()  # the results before it may have filled the disk with that
            self._put([result], replace, keep_newest)

    def _delete_all(self, condition: str, bound: float) -> None:
        count = _ROWS_PER_DELETE
        while self._database.rows(f"SELECT 1 FROM results WHERE {condition} LIMIT 1", [bound]):
            try:
                self._database.write(partial(_delete, condition, bound, count))
            except DiskFull:
                # Each page that a delete changes takes room in the log.
                if not (count := count // 8):
                    raise
        self._database.shrink()


class Marks:
    def __init__(
        self, root: Path, reserves: Reserves, clock: Callable[[], float], *, synced: bool
    ) -> None:
        self._database = Database(root / "marks.sqlite3", _MARKS, reserves, synced=synced)
        self._clock = clock

    def read(self, name: str) -> str | None:
        rows = self._database.rows("SELECT value FROM marks WHERE name = ?", [name])
        return rows[0][0] if rows else None

    def swap(self, name: str, old: str | None, new: str) -> bool:
        query, values = "UPDATE marks SET value = ? WHERE name = ? AND value = ?", [new, name, old]
        if old is None:
            query, values = "INSERT OR IGNORE INTO marks VALUES (?, ?)", [name, new]
        return self._database.write(lambda db: db.execute(query, values).rowcount == 1)

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        review = self._clock() + _REVIEW_SECONDS
        rows = [(queue, n, at, None if at == NOWHERE else review) for n, at in positions.items()]

        def bind(connection: sqlite3.Connection) -> dict[str, int]:
            connection.executemany("INSERT OR IGNORE INTO bindings VALUES (?, ?, ?, ?)", rows)
            return {n: connection.execute(_BOUND, [queue, n]).fetchall()[0][0] for n in positions}

        return self._database.write(bind)

    def bound(self, queue: str, name: str) -> int | None:
        rows = self._database.rows(_BOUND, [queue, name])
        return rows[0][0] if rows else None

    def prune(self, now: float, is_gone: Callable[[str, int], bool]) -> None:
        """Delete the old bindings whose job `is_gone`, and look at the others again in a day."""
        while rows := self._database.rows(
            "SELECT queue, name, position FROM bindings WHERE review <= ? LIMIT ?",
            [now, _ROWS_PER_REVIEW],
        ):
            gone = [(queue, name) for queue, name, position in rows if is_gone(queue, position)]
            later = [(now + _REVIEW_SECONDS, queue, name) for queue, name, _ in rows]
            self._database.write(partial(_review, gone, later))
        self._database.shrink()

    def close(self) -> None:
        self._database.close()


def _review(gone: Sequence[_Row], later: Sequence[_Row], connection: sqlite3.Connection) -> None:
    connection.executemany("DELETE FROM bindings WHERE queue = ? AND name = ?", gone)
    connection.executemany("UPDATE bindings SET review = ? WHERE queue = ? AND name = ?", later)


def _event_keys(queue: str, positions: Iterable[int]) -> list[int]:
    first = crc32(queue.encode()) - NOWHERE  # so that no key is negative
    return [first + position for position in positions]


def _delete(condition: str, bound: float, count: int, connection: sqlite3.Connection) -> int:
    chosen = f"SELECT number FROM results WHERE {condition} LIMIT ?"
    connection.execute(
        f"INSERT INTO forgotten SELECT queue, max(position) FROM results WHERE number IN ({chosen})"
        " GROUP BY +queue"
        " ON CONFLICT (queue) DO UPDATE SET position = max(position, excluded.position)",
        [bound, count],
    )
    query = f"DELETE FROM results WHERE number IN ({chosen})"
    return connection.execute(query, [bound, count]).rowcount
