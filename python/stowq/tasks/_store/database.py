"""One SQLite file, shared by threads, processes and users."""

import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from math import inf
from pathlib import Path
from shutil import disk_usage
from typing import Any, TypeAlias, TypeVar

from stowq._errors import Corrupt, DiskFull, Error, Stalled, StorageError
from stowq._os.files import disk_errors, flush_drive, make_if_missing, record_lock_holder, share
from stowq._os.fork import before_fork, no_fork
from stowq._os.locks import Mutex, NamedLock
from stowq._os.waiting import Backoff, is_overdue
from stowq.tasks._store.reserves import NEARLY_FULL, Reserves

T = TypeVar("T")
Action: TypeAlias = Callable[[sqlite3.Connection], T]

_log = logging.getLogger("stowq")
# SQLite's own wait holds up forks, signal handlers and greenlets, so it is kept short.
_BUSY_SECONDS = 0.01
_STALL_SECONDS = 3
_NO_LOCK = nullcontext()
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
    BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT;
"""
# A write of more makes the log outgrow the reserve, so it needs room for its copy from the start.
_LARGE_BYTES = 192 * 1024
_PAGES_PER_SHRINK = 64
_PROBE_BYTES = 64 * 1024
# With less free, a write would take what has been given up from a reserve for another's use.
_LEAST_FREE = 1024 * 1024
# Old builds of SQLite take 999 parameters.
_VALUES_PER_QUERY = 900
_PAGE_BYTES = 8 * 1024 * 1024


def files_of(database: Path) -> list[Path]:
    """The database, its log, and the log's index."""
    return [Path(f"{database}{suffix}") for suffix in ("", "-wal", "-shm")]


class Database:
    """Reads have a connection of their own, so that they never wait for a write's sync."""

    def __init__(
        self,
        path: Path,
        schema: str,
        reserves: Reserves,
        *,
        synced: bool,
        lazy: bool = False,
        lock: Path | None = None,
        version: int = 1,
    ) -> None:
        """A power cut may undo the last writes of a `lazy` one, but leaves it whole.

        `schema` is run on a file of an earlier `version`, so it must skip what exists.
        """
        self.path = path
        self._reserves = reserves
        # Writers wait for a lock of our own, which is handed on sooner than SQLite's.
        self._lock_path = os.fspath(lock or path.parent / "run" / f"{path.stem}.lock")
        syncs = ("NORMAL" if lazy else "FULL") if synced else "OFF"
        self._syncs_each_write = syncs == "FULL"
        self._reading = Connection(path, schema, syncs, version)
        self._writing = Connection(path, schema, syncs, version)

    def rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._read(lambda db: db.execute(query, parameters).fetchall())

    def rows_for(self, query: str, first: Sequence[object], values: Sequence[object]) -> list[Any]:
        """The rows of a query whose last parameters are `IN ({})`, however many `values`."""
        rows: list[Any] = []
        for start in range(0, len(values), _VALUES_PER_QUERY):
            part = values[start : start + _VALUES_PER_QUERY]
            rows += self.rows(query.format(",".join("?" * len(part))), [*first, *part])
        return rows

    def page(self, query: str, parameters: Sequence[object]) -> list[Any]:
        """The first rows: as many as have bodies, in their last column, of a bounded size."""

        def read(connection: sqlite3.Connection) -> list[Any]:
            rows, room = [], _PAGE_BYTES
            with closing(connection.execute(query, parameters)) as cursor:
                for row in cursor:
                    rows.append(row)
                    if (room := room - len(row[-1])) < 0:
                        break
            return rows

        return self._read(read)

    def write(self, change: Action[T], *, result_bytes: int = 0, use_reserve: bool = True) -> T:
        """Run `change` in a transaction, which is on disk at the return. It may be run again.

        `result_bytes` is the size of the results that it stores.
        """

        def commit(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return change(connection)

        outcome = self._run_as_writer(commit, result_bytes, use_reserve)
        if self._syncs_each_write:
            flush_drive(self.path.parent)
        return outcome

    def shrink(self) -> None:
        """Give free pages back to the file system."""
        if (pages := self.rows("PRAGMA freelist_count")[0][0]) < _PAGES_PER_SHRINK:
            return
        vacuum = f"PRAGMA incremental_vacuum({_PAGES_PER_SHRINK})"
        for _ in range(0, pages, _PAGES_PER_SHRINK):
            self._run_as_writer(lambda connection: connection.executescript(vacuum))
        self._run_as_writer(_checkpoint)

    def empty_log(self) -> None:
        """Give the log's space back to the file system."""
        self._run_as_writer(partial(_checkpoint, mode="TRUNCATE"))

    def close(self) -> None:
        self._reading.close()
        self._writing.close()

    def _read(self, act: Action[T]) -> T:
        if self._reading.is_open:
            return self._reading.run(act)
        # Even a read writes when it is the first: it makes the log's index.
        return self._reserves.open(partial(self._reading.run, act))

    def _run_as_writer(self, act: Action[T], result_bytes: int = 0, use_reserve: bool = True) -> T:
        is_retry = False

        def checked(connection: sqlite3.Connection) -> T:
            # A log that cannot be copied must not grow, or no delete could ever shrink it. And
            # the last reserve, which results may not use, gets the log's space in return.
            if is_retry:
                _checkpoint(connection, "PASSIVE" if result_bytes else "TRUNCATE")
            if result_bytes > _LARGE_BYTES and disk_usage(self.path).free < 2 * result_bytes:
                raise DiskFull(f"the disk has no room for {self.path}")
            return act(connection)

        def step() -> T:
            nonlocal is_retry
            try:
                return self._writing.run(checked, NamedLock(self._lock_path))
            finally:
                is_retry = True  # The reserves run a step again only on a full disk.

        if not use_reserve and disk_usage(self.path.parent).free < _LEAST_FREE:
            raise DiskFull(f"the disk has no room for {self.path}")
        if not self._writing.is_open:
            self._reserves.open(partial(self._writing.run, lambda _: None))
        return self._reserves.run(step, stores_results=result_bytes > 0)


def _checkpoint(connection: sqlite3.Connection, mode: str = "PASSIVE") -> None:
    """Copy the log to the database, so that the next write starts it from its beginning."""
    connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()


class Connection:
    """Opened at first use. Nobody waits for another process while holding its mutex.

    With no `path` the database is in memory, and a fork empties it.
    """

    def __init__(self, path: Path | None, schema: str, syncs: str, version: int = 1) -> None:
        self.path = path
        self._path = path or Path(":memory:")
        self._settings = _SETTINGS.format(syncs)
        self._layout, self._version = _LAYOUT.format(schema=schema, version=version), version
        self._mutex = Mutex()
        self._open: sqlite3.Connection | None = None
        self._busy_since = self._last_busy = -inf
        self._is_stall_logged = False
        # SQLite notes its locks per process. A child that inherited the notes would take none.
        before_fork(self._disconnect)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def run(self, act: Action[T], lock: AbstractContextManager[None] = _NO_LOCK) -> T:
        """Call `act` under `lock`. SQLite's own locks are waited for as a `NamedLock` is."""
        backoff = Backoff(0.001, 0.1)
        while True:
            with lock, self._mutex, no_fork():
                try:
                    if self._open is None:
                        self._open = self._connect()
                    result = act(self._open)
                    self._last_busy = -inf
                    return result
                except sqlite3.DatabaseError as error:
                    if _code(error) == sqlite3.SQLITE_READONLY:
                        self._disconnect()  # Only a new connection sees rights that were changed.
                    if _code(error) not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
                        raise self._explained(error) from error
            self._note_busy()
            time.sleep(backoff.next())

    def close(self) -> None:
        with self._mutex, no_fork():
            self._disconnect()

    def _note_busy(self) -> None:
        """Callers share the time that SQLite has been busy, so only the first waits it out."""
        now = time.monotonic()
        if now > self._last_busy + _STALL_SECONDS:
            self._busy_since, self._is_stall_logged = now, False
        self._last_busy = now
        if now < self._busy_since + _STALL_SECONDS or (self._is_stall_logged and not is_overdue()):
            return
        pid = record_lock_holder(files_of(self._path))
        text = (
            f"{f'process {pid}' if pid else 'a process'} holds SQLite's lock on {self._path} and "
            "is not letting go. If it is stopped, continue it or kill it"
        )
        if not self._is_stall_logged:
            self._is_stall_logged = True
            _log.warning("%s", text)
        if is_overdue():
            raise Stalled(f"timed out: {text}")

    def _disconnect(self) -> None:
        connection, self._open = self._open, None
        if connection is not None:
            connection.close()

    def _connect(self) -> sqlite3.Connection:
        # SQLite would give its files to their maker alone. And it maps the log's index, so on btrfs
        # a copy of that on a full disk would be SIGBUS.
        files = files_of(self.path) if self.path else []
        for file in files:
            make_if_missing(file, in_place=file != self._path)
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(self._settings)
            if connection.execute("PRAGMA user_version").fetchall()[0][0] < self._version:
                connection.executescript(self._layout)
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
        # SQLite does not say why it cannot open a file.
        advice = "; check its rights, and the limit on open files"
        cannot_open = code == sqlite3.SQLITE_CANTOPEN
        return StorageError(f"{self._path} cannot be used: {error}{advice if cannot_open else ''}")


def _code(error: sqlite3.DatabaseError) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_full(folder: Path) -> bool:
    """SQLite reports a quota, and a full disk under the log's index, as any other I/O error."""
    if disk_usage(folder).free < NEARLY_FULL:
        return True
    try:
        with disk_errors(folder), tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except (DiskFull, OSError) as error:
        return isinstance(error, DiskFull)
    return False
