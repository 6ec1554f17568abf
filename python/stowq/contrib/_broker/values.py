"""Bytes by key, which expire, shared by all the processes of a broker."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, Generic, TypeVar
from zlib import crc32

from stowq import DiskFull, Error, TooLarge
from stowq._os.events import SharedEvent
from stowq._os.files import is_there, make_subfolder
from stowq._os.fork import after_fork, cached_property
from stowq._os.locks import Mutex, refuse_nested_call
from stowq._os.waiting import EVERYONE, Deadline, Flag, WaitList
from stowq.tasks._store.database import Database
from stowq.tasks._store.reserves import Reserves

T = TypeVar("T")

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (
        key TEXT NOT NULL UNIQUE,
        expires REAL NOT NULL,
        value BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS entries_by_expiry ON entries (expires)
"""
_LIVE = "SELECT key, value FROM entries WHERE expires > ? AND "
_UNDER = f"{_LIVE}key >= ? AND key < ?"
_LAST_CHARACTER = "\U0010ffff"
_SWEEP = "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE expires <= ? LIMIT ?)"
# As for a queue's message.
_MOST_BYTES = 64 * 1024 * 1024
# Many rows to a statement, since each gives up the GIL. Old builds of SQLite take 999 parameters.
_ROWS_PER_INSERT = 333
# So that a large expiry never holds up a write for long.
_ROWS_PER_SWEEP = 2000
_SWEEP_SECONDS = 10
# A writer can die between its commit and its notice.
_BACKSTOP_SECONDS = 1


class Transaction:
    """What a function that is given to `Values.change` reads and writes with."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._now = time.time()
        self._unwritten: dict[str, tuple[float, bytes]] = {}
        self.keys: list[str] = []
        """Those that were changed."""

    def get(self, key: str) -> bytes | None:
        if key in self._unwritten:
            expires, value = self._unwritten[key]
            return value if expires > self._now else None
        rows = self._connection.execute(f"{_LIVE}key = ?", [self._now, key]).fetchall()
        return rows[0][1] if rows else None

    def under(self, prefix: str) -> dict[str, bytes]:
        self.flush()
        return dict(self._connection.execute(_UNDER, [self._now, prefix, prefix + _LAST_CHARACTER]))

    def set(self, key: str, value: bytes, ttl: float | None = None) -> None:
        if len(value) > _MOST_BYTES:
            raise TooLarge(
                f"a result of {len(value):,} bytes is over the limit of {_MOST_BYTES:,}: "
                "store it elsewhere, and return its name"
            )
        self._unwritten[key] = inf if ttl is None else self._now + ttl, value
        self.keys.append(key)

    def delete(self, key: str) -> None:
        self._unwritten.pop(key, None)
        self._connection.execute("DELETE FROM entries WHERE key = ?", [key])
        self.keys.append(key)

    def flush(self) -> None:
        rows = [(key, *entry) for key, entry in self._unwritten.items()]
        self._unwritten.clear()
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            part = rows[start : start + _ROWS_PER_INSERT]
            self._connection.execute(
                "INSERT OR REPLACE INTO entries VALUES " + ",".join(["(?,?,?)"] * len(part)),
                list(chain.from_iterable(part)),
            )


class _Write(Generic[T]):
    outcome: T

    def __init__(self, function: Callable[[Transaction], T], size: int) -> None:
        self.function, self.size = function, size
        self.is_done = False


class Values:
    """A write is on disk when it returns, unless the store is `lazy`. Times are in seconds.

    An expired value is never read, and a later write gives its space back.
    """

    def __init__(self, root: Path, *, lazy: bool = False) -> None:
        self._reserves = Reserves(root / "run" / "reserves")
        path = root / "values.sqlite3"
        self._database = Database(path, _SCHEMA, self._reserves, synced=True, lazy=lazy)
        self._committing = Mutex()
        self._next_sweep = -inf
        self._forget_writes()
        after_fork(self._forget_writes)

    def _forget_writes(self) -> None:
        self._waiting: dict[_Write[Any], None] = {}
        self._committed = WaitList()
        self._was_shared = False

    def prepare(self) -> None:
        """Make a new store's files and reserves, for which its first write would have to wait."""
        if not is_there(self._database.path):
            with closing(self), suppress(DiskFull):  # A worker must start, to drain the disk.
                self.change(lambda _: None)

    def get(self, key: str) -> bytes | None:
        return self.get_many([key]).get(key)

    def get_many(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those `keys` that have one."""
        return dict(self._database.rows_for(_LIVE + "key IN ({})", [time.time()], keys))

    def under(self, prefix: str) -> dict[str, bytes]:
        """The values whose keys start with `prefix`."""
        return dict(self._database.rows(_UNDER, [time.time(), prefix, prefix + _LAST_CHARACTER]))

    def set(self, key: str, value: bytes, ttl: float | None = None) -> None:
        self._write(_Write(lambda transaction: transaction.set(key, value, ttl), len(value)))

    def delete(self, key: str) -> None:
        self._write(_Write(lambda transaction: transaction.delete(key), 0))

    def change(self, function: Callable[[Transaction], T]) -> T:
        """Run `function` atomically. It may be run again, and on another writer's thread."""
        return self._write(_Write(function, 1))

    def wait(self, keys: Sequence[str], timeout: float | None) -> dict[str, bytes]:
        """`get_many`, once any of `keys` has a value. It is empty at the timeout."""
        deadline, changed = Deadline(timeout), Flag()
        if (found := self.get_many(keys)) or deadline.left() == 0:
            return found
        with self.watch(keys, changed.set):
            while not (found := self.get_many(keys)) and deadline.left() != 0:
                changed.wait(deadline.at_most(_BACKSTOP_SECONDS))
                changed.clear()
        return found

    @contextmanager
    def watch(self, keys: Iterable[str], callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` on a thread when one of `keys` is written, and at times for no reason."""
        with ExitStack() as listening:
            for key in keys:
                listening.callback(self._event.listen(_number(key), callback))
            yield

    def close(self) -> None:
        """Close the files. A later call opens them again."""
        if event := vars(self).get("_event"):
            event.retire()
        self._database.close()
        self._reserves.close()

    @cached_property
    def _event(self) -> SharedEvent:
        # Beside the last reserve, from which a write to its mapping takes space on a full btrfs.
        def make() -> SharedEvent:
            make_subfolder(self._reserves.folder, durable=False)
            return SharedEvent(self._reserves.folder / "written")

        return self._reserves.open(make)

    def _write(self, own: _Write[T]) -> T:
        """The writes that have gathered during one commit share the next, and its sync."""
        refuse_nested_call()
        try:
            self._waiting[own] = None
            self._committed.wait(partial(self._try_commit, own), None)
            return own.outcome
        finally:
            self._waiting.pop(own, None)

    def _try_commit(self, own: _Write[Any]) -> bool | None:
        """None while another thread commits. A wait for the mutex would free only one at a time."""
        try:
            if not own.is_done and self._committing.acquire(0) and not own.is_done:
                self._sweep()
                if self._was_shared:
                    # The threads that the last commit freed may be about to write again.
                    time.sleep(0)
                writes = [each for each in self._waiting.copy() if not each.is_done]
                self._was_shared = len(writes) > 1
                try:
                    self._commit(writes)
                except Exception:
                    if len(writes) == 1 or own.is_done:
                        raise
                    self._commit([own])  # The fault may be another's.
            return own.is_done or None
        finally:
            if self._committing.is_mine:
                self._committing.release()
                self._committed.wake(EVERYONE)

    def _commit(self, writes: Sequence[_Write[Any]]) -> None:
        def apply(connection: sqlite3.Connection) -> list[str]:
            transaction = Transaction(connection)
            for each in writes:
                each.outcome = each.function(transaction)
            transaction.flush()
            return transaction.keys

        event = self._event
        keys = self._database.write(apply, result_bytes=sum(each.size for each in writes))
        for each in writes:
            each.is_done = True
        event.notify(map(_number, keys))

    def _sweep(self) -> None:
        """Now and then, delete what has expired and make the reserve for a full disk whole."""
        if time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + _SWEEP_SECONDS
        with suppress(Error):  # The write that follows reports it, if it matters.
            self._reserves.fit({})
            now = time.time()
            if self._database.rows("SELECT 1 FROM entries WHERE expires <= ? LIMIT 1", [now]):
                bounds = [now, _ROWS_PER_SWEEP]
                deleted = self._database.write(lambda db: db.execute(_SWEEP, bounds).rowcount)
                if deleted == _ROWS_PER_SWEEP:
                    self._next_sweep = -inf
                else:
                    self._database.shrink()


def _number(key: str) -> int:
    return crc32(key.encode(errors="surrogatepass"))
