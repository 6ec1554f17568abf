"""Transient files, and kernel locks that end with their process."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stowq._os.files import open_file


def open_for_update(path: Path) -> BinaryIO:
    """`path` open for update, made if need be, never truncated and never buffered."""
    return open(open_file(path, os.O_RDWR | os.O_CREAT), "r+b", buffering=0)


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """`path`, once no other thread or process has it."""
    with open_for_update(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            # Closing is not enough: a child forked meanwhile has a copy of the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)


def try_lock(path: Path, *, shared: bool = False) -> BinaryIO | None:
    """`path`, locked until it is closed, or None if that would mean waiting."""
    file = open_for_update(path)
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
