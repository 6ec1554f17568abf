"""Standard input and output, which may each be a file, a pipe or a terminal."""

import errno
import io
import os
import select
import stat
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from stowq._native import PORTABLE
from stowq._os import descriptors
from stowq._os.files import sync_file
from stowq._os.waiting import LONGEST_SLEEP

if sys.platform == "win32":
    from stowq._os.descriptors.windows import has_lost_its_reader
else:
    import fcntl
    import termios

_CHUNK = 2**16
_DRAIN_POLL_SECONDS = 0.001


def is_file(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def read_chunks(descriptor: int) -> Iterator[bytes | None]:
    """All of the input as it comes, and None each time that its writer pauses for 0.25 s."""
    with descriptors.pollable(descriptor) as source:
        while True:
            if not descriptors.wait_readable([source], LONGEST_SLEEP):
                yield None
                while not descriptors.wait_readable([source], None):
                    pass
            if not (data := descriptors.read(source, _CHUNK)):
                return
            yield data


def use_utf8() -> None:
    """Make output the same on every system. Windows has its own for what is not a console."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def is_broken_pipe(error: BaseException) -> bool:
    """Windows may report a pipe that has lost its reader as an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def discard_stdout() -> None:
    """After a `BrokenPipeError`, so that later writes and Python's last flush do not fail too."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


class ConfirmedOutput:
    """A write returns only once a file has synced its bytes, or a pipe's reader has taken them."""

    def __init__(self, descriptor: int, *, is_pipe: bool) -> None:
        self._descriptor = descriptor
        # Not `os.write`, whose bytes a console of Windows would read in its code page.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._is_pipe = is_pipe
        self.is_file = is_file(descriptor)

    def write(self, data: bytes) -> None:
        """Raises `BrokenPipeError` if the reader leaves before it has taken all of `data`."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._file.write(rest) or 0 :]
            except OSError as error:
                raise BrokenPipeError if is_broken_pipe(error) else error from None
            self._wait_until_writable()
        if self.is_file:
            sync_file(self._descriptor)
        # A pipe that could not be made small is writable while it still holds the bytes.
        while self._is_pipe and self._unread():
            if self._poll(0, _DRAIN_POLL_SECONDS) and self._unread():
                raise BrokenPipeError

    def check_has_reader(self) -> None:
        """Raise `BrokenPipeError` if nobody reads the output any more. It does not wait."""
        if sys.platform == "win32":
            is_broken = has_lost_its_reader(self._descriptor)
        else:  # macOS reports a hang-up only to those who ask for some event.
            is_broken = self._poll(select.POLLOUT, 0) & (select.POLLHUP | select.POLLERR)
        if is_broken:
            raise BrokenPipeError

    def _wait_until_writable(self) -> None:
        if sys.platform != "win32":  # There the write itself has waited.
            while not (events := self._poll(select.POLLOUT, LONGEST_SLEEP)):
                pass
            if not events & (select.POLLOUT | select.POLLNVAL):
                raise BrokenPipeError

    def _poll(self, wanted: int, seconds: float) -> int:
        """The `wanted` events that have happened. An error or a hang-up is always among them."""
        if sys.platform == "win32":
            return 0
        poll = select.poll()
        poll.register(self._descriptor, wanted)
        return dict(poll.poll(seconds * 1000)).get(self._descriptor, 0)

    def _unread(self) -> int:
        count = array("i", [0])
        if sys.platform != "win32":
            fcntl.ioctl(self._descriptor, termios.FIONREAD, count)
        return count[0]


@contextmanager
def confirmed_stdout() -> Iterator[ConfirmedOutput]:
    """Only Linux tells a writer what a pipe's reader has taken. Elsewhere a write is enough."""
    descriptor, is_pipe = sys.stdout.fileno(), False
    with ExitStack() as stack:
        if sys.platform == "linux" and not PORTABLE and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            is_pipe, size = True, fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
            # A pipe of one page is writable only while it is empty, so a writer can sleep until
            # then. Shrinking is refused while it holds more of another program's output.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1)
                stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETPIPE_SZ, size)
        yield ConfirmedOutput(descriptor, is_pipe=is_pipe)
