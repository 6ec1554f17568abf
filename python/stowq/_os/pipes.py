"""Standard input and output, which may each be a file, a pipe or a terminal."""

import fcntl
import os
import select
import stat
import sys
import termios
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from stowq._os.descriptors import wait_readable
from stowq._os.waiting import LONGEST_SLEEP

_CHUNK = 2**16
_DRAIN_POLL_SECONDS = 0.001


def is_file(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def read_chunks(descriptor: int) -> Iterator[bytes | None]:
    """All of the input as it comes, and None each time that its writer pauses for 0.25 s."""
    while True:
        if not wait_readable([descriptor], LONGEST_SLEEP):
            yield None
            while not wait_readable([descriptor], None):
                pass
        if not (data := os.read(descriptor, _CHUNK)):
            return
        yield data


def discard_stdout() -> None:
    """After a `BrokenPipeError`, so that later writes and Python's last flush do not fail too."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


class ConfirmedOutput:
    """A write returns only once a file has synced its bytes, or a pipe's reader has taken them."""

    def __init__(self, descriptor: int, *, is_pipe: bool) -> None:
        self._descriptor = descriptor
        self._is_pipe = is_pipe
        self.is_file = is_file(descriptor)

    def write(self, data: bytes) -> None:
        """Raises `BrokenPipeError` if the reader leaves before it has taken all of `data`."""
        rest = memoryview(data)
        while rest:
            with suppress(BlockingIOError):
                rest = rest[os.write(self._descriptor, rest) :]
            while not (events := self._poll(select.POLLOUT, LONGEST_SLEEP)):
                pass
            if not events & (select.POLLOUT | select.POLLNVAL):
                raise BrokenPipeError
        if self.is_file:
            os.fsync(self._descriptor)
        # A pipe that could not be made small is writable while it still holds the bytes.
        while self._is_pipe and self._unread():
            if self._poll(0, _DRAIN_POLL_SECONDS) and self._unread():
                raise BrokenPipeError

    def check_has_reader(self) -> None:
        """Raise `BrokenPipeError` if nobody reads the output any more. It does not wait."""
        if self._poll(0, 0):
            raise BrokenPipeError

    def _poll(self, wanted: int, seconds: float) -> int:
        """The `wanted` events that have happened. An error or a hang-up is always among them."""
        poll = select.poll()
        poll.register(self._descriptor, wanted)
        return dict(poll.poll(seconds * 1000)).get(self._descriptor, 0)

    def _unread(self) -> int:
        count = array("i", [0])
        fcntl.ioctl(self._descriptor, termios.FIONREAD, count)
        return count[0]


@contextmanager
def confirmed_stdout() -> Iterator[ConfirmedOutput]:
    """Only Linux tells a writer what a pipe's reader has taken. Elsewhere a write is enough."""
    descriptor, is_pipe = sys.stdout.fileno(), False
    with ExitStack() as stack:
        if sys.platform == "linux" and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            is_pipe, size = True, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
            # A pipe of one page is writable only while it is empty, so a writer can sleep until
            # then. Shrinking is refused while it holds more of another program's output.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1)
                stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETPIPE_SZ, size)
        yield ConfirmedOutput(descriptor, is_pipe=is_pipe)
