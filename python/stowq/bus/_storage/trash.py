"""The folders of deleted topics, from when they lose their name until their space is back.

A folder is renamed to `topics/.deleting-X`. A queue finds its files by descriptor, so what has it
open follows it there, and cannot reach a new topic of that name. Each partition is then completed,
which makes every process's writes fail, and the folder becomes `.deleted-X` and is removed.
Whoever holds the folder's lock does that, and anyone takes over after a death.

Windows moves no folder in which a file is open. There the partitions are completed first, and the
folder keeps its name until every process has let go.
"""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stowq._errors import Corrupt, DiskFull, NotFound, Poisoned
from stowq._os import files
from stowq._os.locks import NamedLock
from stowq._queue.queue import Queue

_WRITABLE, _FENCED = ".deleting-", ".deleted-"


def put(folder: Path, *, wait: bool) -> bool:
    """Take the name from a topic's folder, if it has one. The caller holds the settings' lock.

    False if the folder is in use. With `wait`, its users get a moment to let go.
    """
    if not files.CAN_MOVE_OPEN_FOLDERS:
        _fence(folder)
    prefix = _WRITABLE if files.CAN_MOVE_OPEN_FOLDERS else _FENCED
    rename = partial(folder.rename, folder.with_name(prefix + os.urandom(8).hex()))
    try:
        with suppress(FileNotFoundError), files.disk_errors(folder):
            files.when_free(rename) if wait else rename()
    except OSError as error:
        if files.is_busy(error):
            return False
        raise
    with suppress(FileNotFoundError):
        files.sync_path(folder.parent)
    return True


def contents(home: Path) -> list[Path]:
    return [home / name for name in files.names_in(home) if name.startswith((_WRITABLE, _FENCED))]


def remove(folder: Path, *, wait: bool) -> None:
    """Unless it is to `wait`, it leaves a folder to whoever is at work on it."""
    fenced = folder.with_name(_FENCED + folder.name.partition("-")[2])
    if folder.is_symlink():  # What it points to is outside the bus, and stays.
        _fence(folder)
        folder.unlink(missing_ok=True)
    elif not files.CAN_MOVE_OPEN_FOLDERS:
        with suppress(PermissionError):  # Another process is at work on it.
            files.remove_tree(folder)
    elif wait:
        with NamedLock(folder):
            _fence_and_remove(folder, fenced)
    elif (lock := NamedLock(folder)).try_acquire():
        try:
            _fence_and_remove(folder, fenced)
        finally:
            lock.release()


def _fence_and_remove(folder: Path, fenced: Path) -> None:
    if folder != fenced and folder.is_dir():
        _fence(folder)
        with suppress(DiskFull), files.disk_errors(folder):
            folder.rename(fenced)
    files.remove_tree(folder)
    files.remove_tree(fenced)
    with suppress(DiskFull):
        files.sync_path(folder.parent)  # A file system may not reuse the blocks before this.


def _fence(folder: Path) -> None:
    for name in filter(str.isdecimal, files.names_in(folder)):
        # A queue that takes no change of its options takes no event either.
        with (
            suppress(NotFound, Corrupt, Poisoned, DiskFull, ValueError),
            Queue[Any](folder / name, create=False) as queue,
        ):
            queue.complete()
            for group in queue.groups:  # Or their members could read on until they have word.
                with suppress(NotFound, ValueError):
                    queue.remove_group(group)
