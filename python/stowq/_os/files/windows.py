"""`posix.py` says what each call does.

Any program that has a file open, such as a virus scanner, can keep it from being renamed, deleted
or opened. That seldom lasts.
"""

import _winapi
import ctypes
import errno
import msvcrt
import os
import sys
import time
import winreg
from collections.abc import Callable
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE
from functools import partial
from pathlib import Path
from typing import TypeVar

from stowq._os.waiting import Backoff, Deadline

assert sys.platform == "win32"

T = TypeVar("T")

CAN_MOVE_OPEN_FOLDERS = False
NO_FOLLOW = 0

_BUSY_SECONDS = 2
_DIR_NOT_EMPTY, _USER_MAPPED_FILE = 145, 1224
_SHARE_ALL = 7
_OPEN_EXISTING, _OPEN_ALWAYS, _CREATE_NEW = 3, 4, 1
_BACKUP_SEMANTICS = 0x02000000
# A flush needs some right to write. On a folder this one is to add a folder, which most users have.
_APPEND_OR_ADD_FOLDER, _READ_ATTRIBUTES = 0x4, 0x80
# `MAX_PATH`, less the zero at the end and what a listing adds to a folder's.
_LONGEST_PATH = 255
_FILE_SETTINGS = r"SYSTEM\CurrentControlSet\Control\FileSystem"

# Before 3.11.8 and 3.12.2, `_winapi.CreateFile` garbles a name that is not ASCII.
_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.restype = ctypes.c_ssize_t


def check_length(path: str | os.PathLike[str]) -> None:
    whole = os.path.abspath(path)
    if len(whole) <= _LONGEST_PATH or whole.startswith("\\\\?\\"):
        return
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _FILE_SETTINGS) as settings:
        if winreg.QueryValueEx(settings, "LongPathsEnabled")[0]:
            return
    advice = "use a shorter directory or shorter names, or turn on LongPathsEnabled"
    raise OSError(errno.ENAMETOOLONG, f"the path is too long for Windows: {advice}", whole)


def _open(path: str | os.PathLike[str], rights: int, how: int, flags: int) -> int:
    """Unlike `os.open`, it lets others rename and delete the file."""
    handle = _create_file(os.fspath(path), DWORD(rights), _SHARE_ALL, None, how, flags, HANDLE())
    if handle == -1:
        code = ctypes.get_last_error()
        raise OSError(0, ctypes.FormatError(code), os.fspath(path), code)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_file(path: str | os.PathLike[str], flags: int) -> int:
    writes = flags & (os.O_WRONLY | os.O_RDWR)
    rights = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if writes else 0)
    how = (
        _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    )
    descriptor = when_free(partial(_open, path, rights, how, 0))
    if flags & os.O_TRUNC:
        os.ftruncate(descriptor, 0)
    return descriptor


def open_to_sync(path: str | os.PathLike[str]) -> int:
    return when_free(partial(_open_to_sync, path))


def _open_to_sync(path: str | os.PathLike[str]) -> int:
    rights = _APPEND_OR_ADD_FOLDER | _READ_ATTRIBUTES
    return _open(path, rights, _OPEN_EXISTING, _BACKUP_SEMANTICS)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)


# These two move the descriptor's offset, so threads must not share one.


def read_at(descriptor: int, most: int, offset: int, /) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, most)


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int, /) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


def name_if_free(draft: Path, path: Path) -> None:
    when_free(partial(os.rename, draft, path))


def remove(path: Path) -> None:
    # A deleted file may keep its name for as long as it is open, so it first gets another.
    deleted = path.with_name(f".deleted-{os.urandom(8).hex()}")
    with suppress(FileNotFoundError):
        when_free(partial(os.rename, path, deleted))
        with suppress(PermissionError):
            when_free(deleted.unlink)


def is_busy(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.winerror in (
        _DIR_NOT_EMPTY,
        _USER_MAPPED_FILE,
    )


def when_free(call: Callable[[], T]) -> T:
    deadline, pauses = Deadline(_BUSY_SECONDS), Backoff(0.001, 0.05)
    while True:
        try:
            return call()
        except OSError as error:
            if not is_busy(error) or not deadline.left():
                raise
        time.sleep(pauses.next())


def user() -> int | str:
    return os.environ.get("USERNAME", "unknown")


def owner(path: Path) -> int | str:
    """Python does not tell, so every file passes for the caller's."""
    return user()


def may(path: Path, rights: int) -> bool:
    return os.access(path, rights)


def may_sync(folder: Path) -> bool:
    if folder == folder.parent:  # That would flush every open file of the drive.
        return False
    try:
        os.close(_open_to_sync(folder))
    except PermissionError:
        return False
    return True
