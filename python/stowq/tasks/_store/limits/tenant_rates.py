"""`TenantRates`: the recent starts of every tenant, in one table."""

import sqlite3
from pathlib import Path

from stowq._os.files import is_there
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves

# A tenant's starts are numbered with no gaps, so the one that decides is found without a count.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS starts (
        tenant BLOB NOT NULL,
        number INTEGER NOT NULL,
        start REAL NOT NULL,
        expires REAL NOT NULL,
        PRIMARY KEY (tenant, number)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS starts_by_expiry ON starts (expires)
"""
_NEWEST = "(SELECT coalesce(max(number), 0) FROM starts WHERE tenant = ?1)"
_DECIDING = f"tenant = ?1 AND number = {_NEWEST} + 1 - ?2"
_EXPIRED = "SELECT tenant, number FROM starts WHERE expires <= ? LIMIT ?"
# The rows lie all over the table, and each page that is changed takes room in the log.
_ROWS_PER_DELETE = 200


class TenantRates:
    """A tenant is a digest. The caller holds its task's lock, except for `prune`."""

    def __init__(self, folder: Path, reserves: Reserves, *, synced: bool) -> None:
        path, lock = folder / "starts.sqlite3", folder / "starts.lock"
        self.lock_path = str(lock)
        self._database = Database(path, _SCHEMA, reserves, synced=synced, lazy=True, lock=lock)

    def next_turn(self, tenant: bytes, count: int, period: float, now: float) -> float:
        """The Unix time from which one more start is allowed."""
        rows = self._database.rows(f"SELECT start FROM starts WHERE {_DECIDING}", [tenant, count])
        if not rows:
            return 0
        start: float = rows[0][0]
        if start > now:  # The clock was set back.
            update = "UPDATE starts SET start = ?2, expires = ?3 WHERE tenant = ?1 AND start > ?2"
            self._database.write(lambda db: db.execute(update, [tenant, now, now + period]))
        return min(start, now) + period

    def add(self, tenant: bytes, period: float, start: float) -> None:
        insert = f"INSERT INTO starts VALUES (?1, {_NEWEST} + 1, ?2, ?3)"
        self._database.write(lambda db: db.execute(insert, [tenant, start, start + period]))

    def postpone_last(self, tenant: bytes, period: float, start: float) -> None:
        newest = f"tenant = ?1 AND number = {_NEWEST}"
        update = f"UPDATE starts SET start = ?2, expires = ?3 WHERE {newest}"
        self._database.write(lambda db: db.execute(update, [tenant, start, start + period]))

    def remove(self, tenant: bytes, start: float) -> None:
        """Forget a start that did not happen. Those after it move up."""

        def remove(db: sqlite3.Connection) -> None:
            find = "SELECT number FROM starts WHERE tenant = ? AND start = ? ORDER BY 1 DESC"
            for (number,) in db.execute(f"{find} LIMIT 1", [tenant, start]).fetchall():
                rest = "FROM starts WHERE tenant = ?1 AND number >= ?2"
                later = db.execute(
                    f"SELECT tenant, number - 1, start, expires {rest} + 1", [tenant, number]
                ).fetchall()
                db.execute(f"DELETE {rest}", [tenant, number])
                db.executemany("INSERT INTO starts VALUES (?, ?, ?, ?)", later)

        self._database.write(remove)

    def prune(self, now: float) -> None:
        """Delete the starts whose period has passed, and give their space back."""
        if not is_there(self._database.path):
            return
        delete = f"DELETE FROM starts WHERE (tenant, number) IN ({_EXPIRED})"
        while self._database.rows(_EXPIRED, [now, 1]):
            self._database.write(lambda db: db.execute(delete, [now, _ROWS_PER_DELETE]))
        self._database.shrink()

    def close(self) -> None:
        self._database.close()
