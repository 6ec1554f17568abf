"""The calls on files that Windows lacks, or does in another way."""

import fcntl
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

assert sys.platform != "win32"

T = TypeVar("T")

CAN_MOVE_OPEN_FOLDERS = True
NO_FOLLOW = os.O_NOFOLLOW

read_at, write_at = os.pread, os.pwrite


def check_length(path: str | os.PathLike[str]) -> None:
    """Raise `OSError` for a path that the core could make, and Python could not then reach."""


def open_file(path: str | os.PathLike[str], flags: int) -> int:
    return os.open(path, flags, 0o600)


def open_to_sync(path: str | os.PathLike[str]) -> int:
    return os.open(path, os.O_RDONLY)


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # There `fsync` stops at the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def name_if_free(draft: Path, path: Path) -> None:
    """Raises `FileExistsError` if the name is taken. `draft` may keep its own name too."""
    os.link(draft, path)


def remove(path: Path) -> None:
    """Delete a file, if it is there. Its name is free at once, whoever has it open."""
    path.unlink(missing_ok=True)


def is_busy(error: OSError) -> bool:
    """Whether the call may have failed only because some process has the file open."""
    return False


def when_free(call: Callable[[], T]) -> T:
    """Repeat `call` for a short while, as long as its file `is_busy`."""
    return call()


def user() -> int | str:
    return os.geteuid()


def owner(path: Path) -> int | str:
    return path.stat().st_uid


def may(path: Path, rights: int) -> bool:
    return os.access(path, rights, effective_ids=True)


def may_sync(folder: Path) -> bool:
    # The sealed root of macOS passes for the same file system as the users' folders.
    return os.access(folder, os.R_OK) and not os.statvfs(folder).f_flag & os.ST_RDONLY
