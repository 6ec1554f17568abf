"""One SQLite file, shared by threads, processes and users."""

from __future__ import annotations

import fcntl
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from shutil import disk_usage
from typing import Any, TypeVar

from stowq._errors import Corrupt, DiskFull, Error, StorageError
from stowq._os.files import disk_errors, make_if_missing, share
from stowq.tasks._store.files import open_shared
from stowq.tasks._store.forks import ForkSafe
from stowq.tasks._store.reserves import NEARLY_FULL, Reserves

T = TypeVar("T")

_BUSY_SECONDS = 30
# On a full disk the log must fit into the reserve, to be copied to the database. And a delete must
# not log the pages that it frees, as it does where SQLite was built to zero them.
_SETTINGS = """
    PRAGMA synchronous = {};
    PRAGMA fullfsync = ON;
    PRAGMA wal_autocheckpoint = 400;
    PRAGMA journal_size_limit = 1835008;
    PRAGMA secure_delete = FAST;
"""
_LAYOUT = """
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    BEGIN IMMEDIATE; {schema}; PRAGMA user_version = 1; COMMIT;
"""
# A write of more makes the log outgrow the reserve, so it needs room for its copy from the start.
_LARGE_BYTES = 192 * 1024
_PAGES_PER_SHRINK = 64
_PROBE_BYTES = 64 * 1024


def files_of(database: Path) -> list[Path]:
    """The database, its log, and the log's index."""
    return [Path(f"{database}{suffix}") for suffix in ("", "-wal", "-shm")]


class Database:
    """Reads have a connection of their own, so that they never wait for a write's sync."""

    def __init__(self, path: Path, schema: str, reserves: Reserves, *, synced: bool) -> None:
        self.path = path
        self._reserves = reserves
        self._reading = _Connection(path, schema, synced)
        self._writing = _Connection(path, schema, synced)

    def rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        def read() -> list[Any]:
            with self._reading.use() as connection:
                return connection.execute(query, parameters).fetchall()

        # Even a read writes when it is the first: it makes the log's index.
        return read() if self._reading.is_open else self._reserves.open(read)

    def write(self, change: Callable[[sqlite3.Connection], T], *, result_bytes: int = 0) -> T:
        """Run `change` in a transaction, which is on disk at the return. It may be run again.

        `result_bytes` is the size of the results that it stores.
        """

        def commit(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return change(connection)

        return self._in_turn(commit, result_bytes)

    def shrink(self) -> None:
        """Give free pages back to the file system."""
        if (pages := self.rows("PRAGMA freelist_count")[0][0]) < _PAGES_PER_SHRINK:
            return
        vacuum = f"PRAGMA incremental_vacuum({_PAGES_PER_SHRINK})"
        for _ in range(0, pages, _PAGES_PER_SHRINK):
            self._in_turn(lambda connection: connection.executescript(vacuum))
        self._in_turn(_checkpoint)

    def empty_log(self) -> None:
        """Give the log's space back to the file system."""
        self._in_turn(partial(_checkpoint, mode="TRUNCATE"))

    def close(self) -> None:
        self._reading.close()
        self._writing.close()

    def _in_turn(self, act: Callable[[sqlite3.Connection], T], result_bytes: int = 0) -> T:
        is_retry = False

        def step() -> T:
            nonlocal is_retry
            was_full, is_retry = is_retry, True
            with self._writing.use() as connection, self._writing.turn():
                # A log that cannot be copied must not grow, or no delete could ever shrink it. And
                # the last reserve, which results may not use, gets the log's space in return.
                if was_full:
                    _checkpoint(connection, "PASSIVE" if result_bytes else "TRUNCATE")
                if result_bytes > _LARGE_BYTES and disk_usage(self.path).free < 2 * result_bytes:
                    raise DiskFull(f"the disk has no room for {self.path}")
                return act(connection)

        if not self._writing.is_open:
            self._reserves.open(self._writing.open)
        return self._reserves.run(step, stores_results=result_bytes > 0)


def _checkpoint(connection: sqlite3.Connection, mode: str = "PASSIVE") -> None:
    """Copy the log to the database, so that the next write starts it from its beginning."""
    connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()


class _Connection(ForkSafe):
    def __init__(self, path: Path, schema: str, synced: bool) -> None:
        self._path = path
        self._lock_path = os.fspath(path.parent / "run" / f"{path.stem}.lock")
        self._settings = _SETTINGS.format("FULL" if synced else "OFF")
        self._schema = schema
        self._open: sqlite3.Connection | None = None
        super().__init__()

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def open(self) -> None:
        with self.use():
            pass

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._open is None:
                    self._open = self._connect()
                yield self._open
            except sqlite3.DatabaseError as error:
                if _code(error) == sqlite3.SQLITE_READONLY:
                    self._before_fork()  # only a new connection sees rights that were mended
                raise self._explained(error) from error

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Writers line up in the kernel, which is quicker than SQLite's sleeping and retrying."""
        file = open_shared(self._lock_path, os.O_RDONLY)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            os.close(file)

    def close(self) -> None:
        with self._lock:
            self._before_fork()

    def _before_fork(self) -> None:
        # SQLite notes its locks per process. A child that inherited the notes would take none.
        if self._open is not None:
            self._open.close()
            self._open = None

    def _connect(self) -> sqlite3.Connection:
        # SQLite would give its files to their maker alone. And it maps the log's index, so on btrfs
        # a copy of that on a full disk would be SIGBUS.
        files = files_of(self._path)
        for file in files:
            make_if_missing(file, in_place=file != self._path)
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(self._settings)
            if connection.execute("PRAGMA user_version").fetchall() == [(0,)]:
                with self.turn():
                    connection.executescript(_LAYOUT.format(schema=self._schema))
            for file in files:  # a process that closed meanwhile has deleted the last two
                share(file)
        except BaseException:
            connection.close()
            raise
        return connection

    def _explained(self, error: sqlite3.DatabaseError) -> Error:
        code = _code(error)
        may_be_full = code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
        if code == sqlite3.SQLITE_FULL or (may_be_full and _is_full(self._path.parent)):
            return DiskFull(f"the disk has no room for {self._path}")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            damage = Corrupt(f"{self._path} is damaged ({error}): run `stowq repair`")
            damage.file = str(self._path)
            return damage
        return StorageError(f"{self._path} cannot be used: {error}")


def _code(error: sqlite3.DatabaseError) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_full(folder: Path) -> bool:
    """SQLite reports a quota, and a full disk under the log's index, as any other I/O error."""
    if disk_usage(folder).free < NEARLY_FULL:
        return True
    try:
        with disk_errors(folder), tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return isinstance(error, DiskFull)
    return False
