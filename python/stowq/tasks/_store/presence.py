"""The live workers of a directory. Each locks a file of its own, and its death lets go of that."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stowq._os.files import make_if_missing, make_subfolder, names_in, read_bytes, remove
from stowq._os.locks import NamedLock

# A file is made before it is locked, so a new one that nobody holds may be about to be.
_STALE_SECONDS = 60


class Presence:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def join(self, body: bytes) -> Callable[[], object]:
        make_subfolder(self._folder, durable=False)
        make_if_missing(path := self._folder / os.urandom(8).hex(), body)
        (lock := NamedLock(path)).try_acquire()

        def leave() -> None:
            with suppress(OSError):
                remove(path)
            lock.release()

        return leave

    def live(self) -> list[bytes]:
        bodies = []
        for path in self._files():
            with suppress(FileNotFoundError):
                if NamedLock(path).holder() is not None:
                    bodies.append(read_bytes(path))
        return bodies

    def prune(self) -> None:
        """Delete the files of workers that were killed."""
        for path in self._files():
            with suppress(OSError):
                is_old = path.stat().st_mtime < time.time() - _STALE_SECONDS
                if is_old and NamedLock(path).holder() is None:
                    remove(path)

    def _files(self) -> list[Path]:
        return [self._folder / name for name in names_in(self._folder) if not name.startswith(".")]
