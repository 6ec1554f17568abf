"""The bus's own files: descriptors and locks that a forked child does not keep, and their space."""

from __future__ import annotations

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stowq._os.files import Reserve, make_subfolder, open_file
from stowq.bus._forks import no_fork, renew_after_fork

T = TypeVar("T")

# A group's folder takes a block, so this is for a hundred new groups and a copy of the settings.
_SPARE = 512 * 1024


class Descriptor:
    """An open file that a forked child closes, so that only this process's death frees it."""

    def __init__(self, path: str, flags: int) -> None:
        with no_fork:
            self.number = open_file(path, flags)
            renew_after_fork(self)

    def _after_fork(self) -> None:
        self.close()

    def close(self) -> None:
        with no_fork:
            number, self.number = self.number, -1
            if number >= 0:
                os.close(number)


class FileLock(Descriptor):
    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_RDWR | os.O_CREAT)

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        # Closing is not enough while a child that is about to `exec` shares the descriptor.
        if self.number >= 0:
            fcntl.flock(self.number, fcntl.LOCK_UN)
        self.close()


def lock_file(path: str) -> FileLock:
    """The file `path`, made if it is missing, and not yet locked."""
    make_subfolder(os.path.dirname(path), durable=False)
    return FileLock(path)


@contextmanager
def locked(lock: FileLock) -> Iterator[None]:
    try:
        fcntl.flock(lock.number, fcntl.LOCK_EX)
        yield
    finally:
        lock.release()


class Spare:
    """Disk space for the bus's own small files, so that a full disk can still be drained."""

    def __init__(self, folder: str) -> None:
        self._reserve = Reserve(folder)
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def refill(self) -> None:
        self.run(lambda: None)

    def run(self, step: Callable[[], T]) -> T:
        """Run `step`, and if the disk is full once more, with the space that was set aside."""
        with self._lock:  # Or one thread's refill would take what another has just freed.
            return self._reserve.run(step, _SPARE)
