"""Waiting on descriptors, and how many this process may have open."""

import os
import resource
import select
from collections.abc import Iterable
from contextlib import suppress

from stowq._os.waiting import LONGEST_SLEEP

# Enough for any directory, and a number that every system can give.
_MOST = 65_536


def limit() -> int:
    """What `ulimit -n` says."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if soft == resource.RLIM_INFINITY else soft


def raise_limit() -> None:
    """Take as many as the system allows. Only for a process that is stowq's own."""
    allow(_MOST // 2)


def allow(needed: int) -> None:
    """Raise the limit if it is below `needed`, but not far: `select` fails above 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        # macOS refuses a limit that its hard limit seems to allow, so there is a second try.
        for wanted in (max(2 * needed, 1024), needed):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
                return


def count_open() -> int:
    with suppress(OSError):
        return len(os.listdir("/dev/fd"))
    return 0


def wait_readable(descriptors: Iterable[int], timeout: float | None) -> list[int]:
    """Those that are readable or closed. It may return early with none, so call it in a loop."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    seconds = LONGEST_SLEEP if timeout is None else max(0, min(timeout, LONGEST_SLEEP))
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


class Waker:
    """A descriptor that any thread, or a signal handler, can make readable."""

    def __init__(self) -> None:
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        os.set_blocking(self.write_end, False)

    def fileno(self) -> int:
        return self._read_end

    def wake(self) -> None:
        with suppress(OSError):  # It is full, and so readable already, or closed.
            os.write(self.write_end, b"\0")

    def clear(self) -> None:
        with suppress(OSError):
            os.read(self._read_end, 65536)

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
                os.close(end)
