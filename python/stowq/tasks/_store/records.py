"""A directory's records, in SQLite. `stowq._backend.tasks.Records` describes the methods."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from stowq._backend.tasks import ABSENT, Change, Entry, Key
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves

# AUTOINCREMENT, so that no revision is given twice. The body is last, so reading the other columns
# does not pass through a large one.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS records (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        owner TEXT NOT NULL,
        item TEXT NOT NULL,
        review REAL,
        body BLOB NOT NULL,
        UNIQUE (kind, owner, item)
    );
    CREATE INDEX IF NOT EXISTS records_by_kind ON records (kind);
    CREATE INDEX IF NOT EXISTS records_by_review ON records (review) WHERE review IS NOT NULL
"""
_COLUMNS = "kind, owner, item, revision, body"
_AT_KEY = "kind = ? AND owner = ? AND item = ?"
_REPLACE = "INSERT OR REPLACE INTO records (kind, owner, item, review, body) VALUES "
# Many rows to a statement, since each gives up the GIL. Old builds of SQLite take 999 parameters.
_ROWS_PER_STATEMENT = 199
# So that a large write never keeps the others waiting for long, or fills the disk with its log.
_ROWS_PER_TRANSACTION = 10 * _ROWS_PER_STATEMENT
_ROWS_PER_REVIEW = 500


class Records:
    """The file is made at the first write, so an application that needs none pays for none."""

    def __init__(self, root: Path, reserves: Reserves, *, synced: bool) -> None:
        self._database = Database(root / "jobs.sqlite3", _SCHEMA, reserves, synced=synced)
        self._path = os.fspath(self._database.path)
        self._was_found = False

    def read(self, keys: Sequence[Key], *, head: int | None = None) -> list[Entry | None]:
        if not self._exists():
            return [None] * len(keys)
        body = "body" if head is None else f"substr(body, 1, {head:d})"
        query = f"SELECT owner, revision, {body} FROM records WHERE kind = ? AND item = ?"
        owners = defaultdict(list)
        for kind, owner, item in keys:
            owners[kind, item].append(owner)
        found = {
            (key := (kind, owner, item)): Entry(key, body or b"", revision)
            for (kind, item), chosen in owners.items()
            for owner, revision, body in self._database.rows_for(
                f"{query} AND owner IN ({{}})", [kind, item], chosen
            )
        }
        return [found.get(key) for key in keys]

    def write(self, changes: Sequence[Change], *, use_reserve: bool = True) -> list[int | None]:
        revisions: list[int | None] = []
        for start in range(0, len(changes), _ROWS_PER_TRANSACTION):
            part = changes[start : start + _ROWS_PER_TRANSACTION]
            revisions += self._database.write(
                partial(_apply, part),
                result_bytes=sum(len(each.body) + 1 for each in part if each.body is not None),
                use_reserve=use_reserve,
            )
        return revisions

    def under(self, kind: str, owners: Sequence[str]) -> list[Entry]:
        if not self._exists():
            return []
        # Left to itself, SQLite may prefer the index of a whole kind.
        table = "records INDEXED BY sqlite_autoindex_records_1"
        query = f"SELECT {_COLUMNS} FROM {table} WHERE kind = ? AND owner IN ({{}})"
        return _entries(self._database.rows_for(query, [kind], owners))

    def scan(self, kind: str, after: int, limit: int) -> list[Entry]:
        if not self._exists():
            return []
        query = f"SELECT {_COLUMNS} FROM records WHERE kind = ? AND revision > ? ORDER BY revision"
        return _entries(self._database.page(f"{query} LIMIT ?", [kind, after, limit]))

    def due(self, now: float) -> Iterator[Sequence[Entry]]:
        if not self._exists():
            return
        query = f"SELECT {_COLUMNS} FROM records WHERE review <= ? ORDER BY review LIMIT ?"
        while rows := self._database.page(query, [now, _ROWS_PER_REVIEW]):
            yield _entries(rows)
        self._database.shrink()

    def close(self) -> None:
        self._database.close()

    def _exists(self) -> bool:
        self._was_found = self._was_found or os.access(self._path, os.F_OK)
        return self._was_found


def _entries(rows: Sequence[Any]) -> list[Entry]:
    return [Entry(row[:3], row[4], row[3]) for row in rows]


def _apply(changes: Sequence[Change], connection: sqlite3.Connection) -> list[int | None]:
    revisions: list[int | None] = [ABSENT] * len(changes)
    stored, deleted = [], []
    for number, (key, body, over, _) in enumerate(changes):
        if over is not None:
            rows = connection.execute(f"SELECT revision FROM records WHERE {_AT_KEY}", key)
            if (rows.fetchone() or [ABSENT])[0] != over:
                revisions[number] = None
                continue
        if body is None:
            deleted.append(key)
        else:
            stored.append(number)
    if deleted:
        connection.executemany(f"DELETE FROM records WHERE {_AT_KEY}", deleted)
    for start in range(0, len(stored), _ROWS_PER_STATEMENT):
        numbers = stored[start : start + _ROWS_PER_STATEMENT]
        values = ((*changes[n].key, changes[n].review, changes[n].body) for n in numbers)
        statement = _REPLACE + ",".join(["(?,?,?,?,?)"] * len(numbers))
        last = connection.execute(statement, list(chain.from_iterable(values))).lastrowid or 0
        for revision, number in enumerate(numbers, start=last - len(numbers) + 1):
            revisions[number] = revision
    return revisions
