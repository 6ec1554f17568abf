"""Running a user's shell command on some input, so that nothing of it outlives its caller."""

import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from stowq._os import processes
from stowq._os.descriptors import wait_readable
from stowq._os.signals import on_stop_signals
from stowq._os.waiting import LONGEST_SLEEP, Deadline

_SHELL = "/bin/sh"
# What a POSIX shell exits with for a program that it cannot execute, or cannot find.
_NOT_STARTED = (126, 127)
# A first word that is the same for every input: no expansion, assignment or function's definition.
_PROGRAM = re.compile(r"\s*([\w./+-]+)(?=$|[\s;|&])(?!\s*\()")
_KEPT_BYTES = 1000
_CHUNK = 2**16
# How long an interrupted command gets between SIGTERM and SIGKILL.
_GRACE_SECONDS = 5


class Ending(NamedTuple):
    status: int
    """Negative for a signal."""
    last_errors: str
    """The end of what it wrote to standard error."""
    has_started: bool

    def __str__(self) -> str:
        return processes.how_it_ended(self.status)


def syntax_error(command: str) -> str | None:
    """What the shell has against `command`, which it reads and does not run."""
    done = subprocess.run(
        [_SHELL, "-n", "-c", "--", command], stdin=subprocess.DEVNULL, capture_output=True
    )
    return done.stderr.decode(errors="replace").strip() if done.returncode else None


def run(command: str, data: bytes, variables: Mapping[bytes, bytes]) -> Ending:
    """Run `command` to its end, in a session of its own, and kill what it leaves running.

    Its output and errors go to ours. An exception, such as Ctrl-C's, ends it first.
    """
    with ExitStack() as stack:
        # A file and not a pipe, which at our death would look like the end of a shorter input.
        source = stack.enter_context(open(processes.memory_file(0), "w+b"))
        source.write(data)
        source.seek(0)
        # We hold both ends. At our death one closes first, and the other then kills the group.
        lifeline = [stack.enter_context(end).fileno() for end in socket.socketpair()]
        # Put off until there is a child to stop. In a fork's hooks an exception would be ignored.
        put_off: list[int] = []
        with on_stop_signals(put_off.append):
            child = subprocess.Popen(
                [_SHELL, "-c", "--", command],
                stdin=source,
                stderr=subprocess.PIPE,
                env={**os.environb, **variables},
                start_new_session=True,
                # In the child, so that there is no moment at which the command runs unguarded.
                preexec_fn=lambda: processes.kill_group_on_hangup(os.getpid(), *lifeline),
            )
            stack.enter_context(child)
            stack.callback(processes.kill_session, child.pid)
            errors = _Errors(child)
        try:
            for number in put_off:
                signal.raise_signal(number)
            errors.pass_on_until_exit(Deadline(None))
        except BaseException:
            processes.kill(-child.pid, signal.SIGTERM)
            errors.pass_on_until_exit(Deadline(_GRACE_SECONDS))
            raise
    has_started = child.returncode not in _NOT_STARTED or not _lacks_program(command)
    return Ending(child.returncode, errors.last.decode(errors="replace").strip(), has_started)


def _lacks_program(command: str) -> bool:
    """Whether its first word cannot be run. A later step's failure may be due to the input."""
    if (first := _PROGRAM.match(command)) is None:
        return False
    # Some shells' `command -v` takes any path that exists.
    check = 'test -f "$1" && test -x "$1"' if "/" in first[1] else 'command -v -- "$1"'
    asking = [_SHELL, "-c", check, _SHELL, first[1]]
    return subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True).returncode != 0


class _Errors:
    """A child's standard error, on its way to ours."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stderr is not None
        self._child = child
        self._descriptor = child.stderr.fileno()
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
        self._pass_on(0)

    def _pass_on(self, timeout: float | None) -> None:
        if wait_readable([self._descriptor], timeout):
            chunk = os.read(self._descriptor, _CHUNK)
            self._has_ended = not chunk
            self.last = (self.last + chunk)[-_KEPT_BYTES:]
            with suppress(OSError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
