"""Making the files that several processes, of several users, may race to make."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stowq._os.files import open_file


def open_shared(path: str, flags: int) -> int:
    """Open a file, and make it if it is missing. One that is there costs one system call."""
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        return open_file(path, flags | os.O_CREAT)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A folder's own lock, which takes no space on the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may have a copy
        os.close(descriptor)
