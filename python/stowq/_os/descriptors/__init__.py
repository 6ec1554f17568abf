"""Waiting on descriptors, and how many this process may have open.

On Windows only a socket can be waited on, so use the calls here, and not those of `os`.
"""

import sys
from collections.abc import Iterable
from contextlib import suppress

from stowq._os.waiting import LONGEST_SLEEP

if sys.platform == "win32":
    from stowq._os.descriptors import windows as _system
else:
    from stowq._os.descriptors import posix as _system

HEEDS_CHANGES = _system.HEEDS_CHANGES
allow, count_open, limit = _system.allow, _system.count_open, _system.limit
close, duplicate, read = _system.close, _system.duplicate, _system.read
new_selector, pollable = _system.new_selector, _system.pollable


def raise_limit() -> None:
    """Take as many as the system allows. Only for a process that is stowq's own."""
    allow(_system.MOST // 2)


def wait_readable(descriptors: Iterable[int], timeout: float | None) -> list[int]:
    """Those that are readable or closed. It may return early with none, so call it in a loop."""
    seconds = LONGEST_SLEEP if timeout is None else max(0, min(timeout, LONGEST_SLEEP))
    return _system.poll(descriptors, seconds)


class Waker:
    """A descriptor that any thread, or a signal handler, can make readable."""

    def __init__(self) -> None:
        self._read_end, self.write_end = _system.pipe()

    def fileno(self) -> int:
        return self._read_end

    def wake(self) -> None:
        with suppress(OSError):  # It is full, and so readable already, or closed.
            _system.write(self.write_end, b"\0")

    def clear(self) -> None:
        with suppress(OSError):
            read(self._read_end, 65536)

    def wait(self, others: Iterable[int], timeout: float | None) -> list[int]:
        """`wait_readable` for `others` that also ends at a `wake`, which it uses up."""
        ready = wait_readable([self._read_end, *others], timeout)
        if self._read_end in ready:
            ready.remove(self._read_end)
            self.clear()
        return ready

    def close(self) -> None:
        ends, self._read_end, self.write_end = (self._read_end, self.write_end), -1, -1
        for end in ends:
            if end >= 0:
                close(end)
