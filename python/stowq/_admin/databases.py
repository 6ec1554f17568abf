"""Checking, copying and salvaging the SQLite files that stand beside the queues."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from stowq._errors import Corrupt, DiskFull, StorageError
from stowq._os.files import copy_file, make_subfolder, may, open_file, replace, share, sync_path

SUFFIX = ".sqlite3"
SIDE_FILES = ("-wal", "-shm", "-journal")
_BUSY_SECONDS = 30
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    # Read-only leaves a log as it is, but would make one and leave it behind if there were none.
    mode = "ro" if Path(f"{path}-wal").exists() else "rw"
    # SQLite locks through the side files, so where it cannot make them it reads with no lock.
    if is_unlocked := mode == "rw" and not may(path.parent, os.W_OK):
        mode, before = "ro&immutable=1", path.stat().st_mtime_ns
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    with closing(sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS)) as database:
        # The first read makes the side files, which a worker of another user may need meanwhile.
        database.execute("PRAGMA schema_version")
        for end in SIDE_FILES:
            share(f"{path}{end}")
        try:
            yield database
        finally:
            if is_unlocked and path.stat().st_mtime_ns != before:
                raise StorageError(f"{path} changed meanwhile: run this as a user who may write it")


def _translated(path: Path, error: sqlite3.Error) -> Corrupt | DiskFull | StorageError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in _DAMAGE:
        return Corrupt(f"{path} is damaged ({error}): run `stowq repair`")
    if code == sqlite3.SQLITE_FULL:
        return DiskFull(f"the disk has no room for a copy of {path}")
    advice = ": stop what uses it" if code == sqlite3.SQLITE_BUSY else ""
    return StorageError(f"{path}: {error}{advice}")


def damage(path: Path) -> str | None:
    """What SQLite finds wrong with the file, if anything."""
    try:
        with _reading(path) as database:
            [(verdict,)] = database.execute("PRAGMA integrity_check(1)")
    except sqlite3.Error as error:
        if isinstance(problem := _translated(path, error), Corrupt):
            return str(error)
        raise problem from None
    return None if verdict == "ok" else verdict.splitlines()[-1]


def copy(path: Path, destination: Path) -> None:
    """A snapshot of one moment, which holds up no writer."""
    _make_empty(destination)
    try:
        with _reading(path) as source, closing(sqlite3.connect(destination)) as target:
            source.backup(target)
    except sqlite3.Error as error:
        raise _translated(path, error) from None


def _make_empty(path: Path) -> None:
    os.close(open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


def delete(path: Path) -> None:
    """Its log goes first, so that no new file is ever read with the old one's."""
    for end in (*SIDE_FILES, ""):
        Path(f"{path}{end}").unlink(missing_ok=True)


def salvage(path: Path, aside: Path) -> dict[str, int]:
    """Copy the file into `aside`, and put in its place all that can be read of it.

    Returns how many rows of each table were saved. If none is readable the file is left out, and
    its owner makes a new one.
    """
    originals = [each for end in ("", *SIDE_FILES) if (each := Path(f"{path}{end}")).exists()]
    if not aside.exists():
        make_subfolder(aside)
    for original in originals:
        copy_file(original, aside / original.name)
    fresh = path.with_suffix(".salvaged")
    fresh.unlink(missing_ok=True)
    _make_empty(fresh)
    try:
        with (
            closing(sqlite3.connect(path, timeout=0)) as old,
            closing(sqlite3.connect(fresh)) as new,
        ):
            # Fails at the first read if any other process has the file open.
            old.execute("PRAGMA locking_mode = EXCLUSIVE")
            saved = _copy_readable(old, new)
    except sqlite3.Error as error:
        if not isinstance(problem := _translated(path, error), Corrupt):
            fresh.unlink()
            raise problem from None
        saved = {}
    for each in (fresh, *(aside / it.name for it in originals), aside):
        sync_path(each)
    for end in SIDE_FILES:
        Path(f"{path}{end}").unlink(missing_ok=True)
    if saved:
        replace(fresh, path)
    else:
        fresh.unlink()
        path.unlink()
    return saved


def _copy_readable(old: sqlite3.Connection, new: sqlite3.Connection) -> dict[str, int]:
    # Without this, SQLite refuses a file that is shorter than its header says.
    old.execute("PRAGMA writable_schema = ON")
    schema = old.execute(
        "SELECT type, name, sql FROM sqlite_schema WHERE name NOT LIKE 'sqlite_%' ORDER BY rowid"
    ).fetchall()
    for setting in ("user_version", "auto_vacuum", "journal_mode"):
        [(value,)] = old.execute(f"PRAGMA {setting}")
        new.execute(f"PRAGMA {setting} = {value}")
    saved = {}
    for kind, name, statement in schema:
        new.execute(statement)
        if kind == "table":
            table = _quoted(name)
            columns = new.execute(f"PRAGMA table_info({table})").fetchall()
            slots = ", ".join("?" * len(columns))
            keys = [each[1] for each in sorted(columns, key=lambda each: each[5]) if each[5]]
            keyed = "without rowid" in statement.lower()
            rows = _from_both_ends(old, table, keys) if keyed else _by_rowid(old, table)
            insert = f"INSERT OR IGNORE INTO {table} VALUES ({slots})"
            saved[name] = new.executemany(insert, rows).rowcount
    new.commit()
    return saved


def _by_rowid(old: sqlite3.Connection, table: str) -> Iterator[Any]:
    """Every row that can be reached: a range that meets damage is halved until it does not."""
    try:
        [(low,)] = old.execute(f"SELECT min(rowid) FROM {table}")
        [(high,)] = old.execute(f"SELECT max(rowid) FROM {table}")
    except sqlite3.DatabaseError:
        yield from _from_both_ends(old, table, ["rowid"])
        return
    ranges = [] if low is None else [(low, high)]
    while ranges:
        low, high = ranges.pop()
        try:
            for rowid, *row in old.execute(
                f"SELECT rowid, * FROM {table} WHERE rowid BETWEEN ? AND ?", (low, high)
            ):
                low = rowid + 1
                yield row
        except sqlite3.DatabaseError:
            if low < high:
                middle = (low + high) // 2
                ranges += [(middle + 1, high), (low, middle)]


def _from_both_ends(old: sqlite3.Connection, table: str, keys: list[str]) -> Iterator[Any]:
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{_quoted(key)} {direction}" for key in keys)
        with suppress(sqlite3.DatabaseError):
            yield from old.execute(f"SELECT * FROM {table} ORDER BY {order}")
            return


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
