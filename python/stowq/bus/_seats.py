"""Group membership between the processes of one machine, with no heartbeats.

Each member keeps a FIFO open for reading. The others hold its writing end: they write to it to say
that something has changed, and the kernel breaks it when the member dies. A partition's owner is
whoever holds the kernel lock on its file.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from stowq._os.files import make_subfolder, share
from stowq.bus._files import Descriptor, FileLock, Spare

if TYPE_CHECKING:
    from stowq._os.watcher import Watcher

_MEMBER = ".member"
_JOINING = ".joining"


class Seat:
    """Used by one thread at a time."""

    def __init__(
        self, folder: str, name: str, watcher: Watcher, spare: Spare, changed: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._name = name
        self._watcher = watcher
        self._spare = spare
        self._changed = changed
        self._others: dict[str, Descriptor] = {}
        self._owned: dict[int, FileLock] = {}
        self._inbox = spare.run(self._sit_down)
        try:
            self._tell_others()
        except BaseException:
            self.leave()
            raise

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _sit_down(self) -> Descriptor:
        # A FIFO with no reader is taken for a dead member's, so it gets its name once it has one.
        draft = self._path(self._name + _JOINING)
        make_subfolder(self._folder, durable=False)
        while True:
            os.mkfifo(draft, 0o600)
            inbox = None
            try:
                share(draft)
                inbox = Descriptor(draft, os.O_RDWR | os.O_NONBLOCK)
                os.rename(draft, self._path(self._name + _MEMBER))
                return inbox
            except BaseException as error:
                if inbox is not None:
                    inbox.close()
                if not isinstance(error, FileNotFoundError):
                    with suppress(OSError):
                        os.unlink(draft)
                    raise

    def members(self) -> list[str]:
        with suppress(BlockingIOError):
            os.read(self._inbox.number, 1 << 16)
        self._watcher.watch(self._inbox.number, self._changed)
        self._find_others()
        return [self._name, *self._others]

    def _find_others(self) -> None:
        found = {}
        try:
            for file in os.listdir(self._folder):
                name, suffix = os.path.splitext(file)
                if suffix not in (_MEMBER, _JOINING) or name == self._name:
                    continue
                if (end := self._reach(file)) is None:
                    continue
                if suffix == _JOINING:
                    end.close()
                else:
                    found[name] = end
                    self._watcher.watch(end.number, self._changed)
        finally:
            before, self._others = self._others, found
            for end in before.values():
                self._hang_up(end)

    def _reach(self, file: str) -> Descriptor | None:
        """The writing end of a live member's FIFO. A dead member's is removed."""
        try:
            return Descriptor(self._path(file), os.O_WRONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno == errno.EACCES and file.endswith(_JOINING):
                return None  # Another user's, which is about to get its rights.
            if error.errno != errno.ENXIO:
                raise
        with suppress(FileNotFoundError):
            os.unlink(self._path(file))
        return None

    def _hang_up(self, end: Descriptor) -> None:
        self._watcher.forget(end.number)
        end.close()

    def _tell_others(self) -> None:
        self._find_others()
        for end in self._others.values():
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(end.number, b"\0")

    def claim(self, partitions: Set[int]) -> Set[int]:
        if given_up := self._owned.keys() - partitions:
            for index in given_up:
                self._owned.pop(index).release()
            self._tell_others()
        for index in partitions - self._owned.keys():
            lock = self._spare.run(partial(FileLock, self._path(f"{index}.owner")))
            if lock.try_acquire():
                self._owned[index] = lock
            else:
                lock.close()
        return set(self._owned)

    def leave(self) -> None:
        while self._owned:
            self._owned.popitem()[1].release()
        with suppress(FileNotFoundError):
            os.unlink(self._path(self._name + _MEMBER))
        self._hang_up(self._inbox)
        with suppress(OSError):  # The broken FIFO tells them too.
            self._tell_others()
        while self._others:
            self._hang_up(self._others.popitem()[1])
