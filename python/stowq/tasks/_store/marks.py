"""Cron marks and bindings, in SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from stowq._backend.tasks import NOWHERE
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves

_SCHEMA = """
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
_REVIEW_SECONDS = 86_400
_ROWS_PER_REVIEW = 500


class Marks:
    def __init__(
        self, root: Path, reserves: Reserves, clock: Callable[[], float], *, synced: bool
    ) -> None:
        self._database = Database(root / "marks.sqlite3", _SCHEMA, reserves, synced=synced)
        self._clock = clock

    def read(self, name: str) -> str | None:
        rows = self._database.rows("SELECT value FROM marks WHERE name = ?", [name])
        return rows[0][0] if rows else None

    def swap(self, name: str, old: str | None, new: str) -> bool:
        def swap(connection: sqlite3.Connection) -> bool:
            if old is None:
                done = connection.execute("INSERT OR IGNORE INTO marks VALUES (?, ?)", [name, new])
            else:
                done = connection.execute(
                    "UPDATE marks SET value = ? WHERE name = ? AND value = ?", [new, name, old]
                )
            return done.rowcount == 1

        return self._database.write(swap)

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        review = self._clock() + _REVIEW_SECONDS

        def bind(connection: sqlite3.Connection) -> dict[str, int]:
            connection.executemany(
                "INSERT OR IGNORE INTO bindings VALUES (?, ?, ?, ?)",
                [
                    (queue, name, position, None if position == NOWHERE else review)
                    for name, position in positions.items()
                ],
            )
            query = "SELECT position FROM bindings WHERE queue = ? AND name = ?"
            return {n: connection.execute(query, [queue, n]).fetchall()[0][0] for n in positions}

        return self._database.write(bind)

    def bound(self, queue: str, name: str) -> int | None:
        rows = self._database.rows(
            "SELECT position FROM bindings WHERE queue = ? AND name = ?", [queue, name]
        )
        return rows[0][0] if rows else None

    def prune(self, now: float, is_gone: Callable[[str, int], bool]) -> None:
        """Delete the old bindings whose job `is_gone`, and look at the others again in a day."""
        while rows := self._database.rows(
            "SELECT queue, name, position FROM bindings WHERE review <= ? LIMIT ?",
            [now, _ROWS_PER_REVIEW],
        ):
            gone = [(queue, name) for queue, name, position in rows if is_gone(queue, position)]
            later = [(now + _REVIEW_SECONDS, queue, name) for queue, name, _ in rows]
            self._database.write(partial(_review, gone=gone, later=later))
        self._database.shrink()

    def close(self) -> None:
        self._database.close()


def _review(
    connection: sqlite3.Connection, gone: list[tuple[str, str]], later: list[tuple[float, str, str]]
) -> None:
    connection.executemany("DELETE FROM bindings WHERE queue = ? AND name = ?", gone)
    connection.executemany("UPDATE bindings SET review = ? WHERE queue = ? AND name = ?", later)
