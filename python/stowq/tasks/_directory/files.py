"""Making the files that several processes, of several users, may race to make."""

from __future__ import annotations

import fcntl
import os
import secrets
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stowq._disk import disk_errors, open_file

# FS_IOC_GETFLAGS, FS_IOC_SETFLAGS and FS_NOCOW_FL in linux/fs.h.
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000
# BTRFS_IOC_FS_INFO in linux/btrfs.h, and the size of its answer.
_BTRFS_INFO, _BTRFS_INFO_BYTES = 0x8400941F, 1024
_FLAGS = struct.Struct("i")


def make_if_missing(path: Path, content: bytes = b"", *, in_place: bool = False) -> None:
    """The first of racing processes wins. With `in_place`, btrfs writes over the file's blocks.

    The file is closed before it gets its name, since a close drops the process's locks on it.
    """
    if path.exists():
        return
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        with disk_errors(path):
            with open(open_file(draft, os.O_WRONLY | os.O_CREAT), "wb") as file:
                if in_place:
                    _write_in_place(file.fileno())
                if content:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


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


def is_on_btrfs(folder: Path) -> bool:
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.ioctl(descriptor, _BTRFS_INFO, bytes(_BTRFS_INFO_BYTES))
                return True
        finally:
            os.close(descriptor)
    return False


def _write_in_place(file: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # only btrfs has the flag
            [flags] = _FLAGS.unpack(fcntl.ioctl(file, _GET_FLAGS, bytes(_FLAGS.size)))
            fcntl.ioctl(file, _SET_FLAGS, _FLAGS.pack(flags | _NO_COPY_ON_WRITE))
