"""`Rate`: a task's last starts, in a file."""

import struct

from stowq._os.files import read_at, write_at
from stowq.tasks._store.limits.files import opened, read_all

_NUMBER = struct.Struct("<d")


class Rate:
    """The caller holds the task's lock.

    The file holds an index, and then a ring of the last `count` starts. The index names the oldest.
    Each change is written in an order in which a kill loses no start, and makes no new one the
    oldest.
    """

    def __init__(self, stem: str, count: int, period: float) -> None:
        self._path = f"{stem}.{count}-per-{period:g}s"
        self._count, self._period = count, period

    def next_turn(self, now: float) -> float:
        """The Unix time from which one more start is allowed."""
        with opened(self._path) as file:
            if (oldest := _read(file, 1 + self._index(file))) > now:  # The clock was set back.
                _cap_starts(file, oldest := now)
            return oldest and oldest + self._period

    def add(self, start: float) -> None:
        with opened(self._path) as file:
            index = self._index(file)
            _write(file, 0, (index + 1) % self._count)
            _write(file, 1 + index, start)

    def postpone_last(self, start: float) -> None:
        with opened(self._path) as file:
            _write(file, 1 + (self._index(file) - 1) % self._count, start)

    def remove(self, start: float) -> None:
        """Forget a start that did not happen. Those after it move up."""
        with opened(self._path) as file:
            index, later = self._index(file), []
            for back in range(1, self._count + 1):
                place = 1 + (index - back) % self._count
                if (found := _read(file, place)) <= start:
                    break
                later.append(found)
            if found != start:
                return
            for each in reversed(later):
                _write(file, place, each)
                place = 1 + place % self._count
            _write(file, place, 0)
            _write(file, 0, place - 1)

    def _index(self, file: int) -> int:
        return int(_read(file, 0)) % self._count


def _cap_starts(file: int, latest: float) -> None:
    """All at once, or each in turn would hold up the task for a whole period."""
    stored = read_all(file)
    starts = _NUMBER.iter_unpack(stored[_NUMBER.size : len(stored) // _NUMBER.size * _NUMBER.size])
    capped = bytearray()
    for (start,) in starts:
        capped += _NUMBER.pack(min(start, latest))
    write_at(file, capped, _NUMBER.size)


def _read(file: int, place: int) -> float:
    data = read_at(file, _NUMBER.size, place * _NUMBER.size)
    number: float = _NUMBER.unpack(data.ljust(_NUMBER.size, b"\0"))[0]
    return number


def _write(file: int, place: int, number: float) -> None:
    write_at(file, _NUMBER.pack(number), place * _NUMBER.size)
