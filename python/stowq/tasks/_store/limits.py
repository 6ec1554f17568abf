"""Rate and concurrency limits over all processes, kept in locked files."""

from __future__ import annotations

import fcntl
import os
import random
import struct
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from pathlib import Path

from stowq.tasks._store.files import open_shared
from stowq.tasks._store.forks import ForkSafe
from stowq.tasks._store.reserves import Reserves

_NUMBER = struct.Struct("<d")


class Limits(ForkSafe):
    def __init__(self, folder: Path, reserves: Reserves, clock: Callable[[], float]) -> None:
        self._reserves = reserves
        self._folder = folder
        self._clock = clock
        self._slots: set[int] = set()
        super().__init__()

    def take_turn(self, task: str, count: int, period: float) -> float:
        return self._reserves.run(partial(self._take_turn, task, count, period))

    def take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        return self._reserves.run(partial(self._take_slot, task, limit))

    def _take_turn(self, task: str, count: int, period: float) -> float:
        # The file holds an index, and then a ring of the last `count` starts. The index names the
        # oldest, and a start is allowed once that one is a whole period ago.
        with self._lock:
            file = self._open(task, f"{count}-per-{period:g}s")
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                now = self._clock()
                index = int(_read(file, 0)) % count
                oldest = _read(file, 1 + index)
                if oldest > now:  # the clock was set back
                    _write(file, 1 + index, oldest := now)
                if oldest and oldest + period > now:
                    return oldest + period - now
                # The index first: a failure in between must not make this start the oldest.
                _write(file, 0, (index + 1) % count)
                _write(file, 1 + index, now)
                return 0
            finally:
                os.close(file)

    def _take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        # A slot is a lock on a file, so the kernel frees it when its holder dies.
        first = random.randrange(limit)
        with self._lock:
            for number in range(first, first + limit):
                file = self._open(task, f"slot-{number % limit}")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(file)
                else:
                    self._slots.add(file)
                    return partial(self._free, self._slots, file)
        return None

    def _free(self, slots: set[int], file: int) -> None:
        with self._lock:
            if file in slots:
                slots.remove(file)
                os.close(file)

    def _open(self, task: str, suffix: str) -> int:
        name = blake2b(task.encode(), digest_size=12).hexdigest()
        return open_shared(f"{self._folder}/{name}.{suffix}", os.O_RDWR)

    def _in_child(self) -> None:
        while self._slots:
            os.close(self._slots.pop())
        self._slots = set()


def _read(file: int, index: int) -> float:
    data = os.pread(file, _NUMBER.size, index * _NUMBER.size)
    number: float = _NUMBER.unpack(data.ljust(_NUMBER.size, b"\0"))[0]
    return number


def _write(file: int, index: int, number: float) -> None:
    os.pwrite(file, _NUMBER.pack(number), index * _NUMBER.size)
