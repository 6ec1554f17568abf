"""Running a user's shell command on some input, so that nothing of it outlives its caller."""

import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from stowq._os import descriptors
from stowq._os.signals import on_stop_signals
from stowq._os.waiting import LONGEST_SLEEP, Deadline

if sys.platform == "win32":
    from stowq._os.commands import windows as _system
    from stowq._os.processes.windows import how_it_ended
else:
    from stowq._os.commands import posix as _system
    from stowq._os.processes.posix import how_it_ended

_KEPT_BYTES = 1000
_CHUNK = 2**16
# How long an interrupted command gets before it is killed.
_GRACE_SECONDS = 5

IS_POSIX_SHELL = sys.platform != "win32"
quote, syntax_error = _system.quote, _system.syntax_error


class Ending(NamedTuple):
    status: int
    """Negative for a signal."""
    last_errors: str
    """The end of what it wrote to standard error."""
    has_started: bool

    def __str__(self) -> str:
        return how_it_ended(self.status)


def run(command: str, data: bytes, variables: Mapping[str, str]) -> Ending:
    """Run `command` to its end, and kill what it leaves running.

    Its output and errors go to ours. An exception, such as Ctrl-C's, ends it first.
    """
    with ExitStack() as stack:
        # Put off until there is a child to stop. In a fork's hooks an exception would be ignored.
        put_off: list[int] = []
        with on_stop_signals(put_off.append):
            child = stack.enter_context(_system.started(command, data, variables))
            assert child.stderr is not None
            descriptor = stack.enter_context(descriptors.pollable(child.stderr.fileno()))
            errors = _Errors(child, descriptor)
        try:
            for number in put_off:
                signal.raise_signal(number)
            errors.pass_on_until_exit(Deadline(None))
        except BaseException:
            _system.ask_to_stop(child)
            errors.pass_on_until_exit(Deadline(_GRACE_SECONDS))
            raise
    has_started = not _system.lacks_program(command, child.returncode)
    return Ending(child.returncode, errors.last.decode(errors="replace").strip(), has_started)


class _Errors:
    """A child's standard error, on its way to ours."""

    def __init__(self, child: subprocess.Popen[bytes], descriptor: int) -> None:
        self._child = child
        self._descriptor = descriptor
        self._has_ended = False
        self.last = b""

    def pass_on_until_exit(self, deadline: Deadline) -> None:
        # A program in the background may keep the pipe open, so its end cannot be waited for.
        while self._child.poll() is None and deadline.left() != 0:
            if self._has_ended:
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(deadline.at_most(LONGEST_SLEEP))
            else:
                self._pass_on(deadline.left())
        self._pass_on(_system.LAST_WORDS_SECONDS)

    def _pass_on(self, timeout: float | None) -> None:
        if descriptors.wait_readable([self._descriptor], timeout):
            chunk = descriptors.read(self._descriptor, _CHUNK)
            self._has_ended = not chunk
            self.last = (self.last + chunk)[-_KEPT_BYTES:]
            with suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
