"""A user's command, run by `sh` in a session of its own."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from stowq._os.processes import posix as processes

assert sys.platform != "win32"

LAST_WORDS_SECONDS = 0
"""How long after its exit a command's errors may still be on their way to us."""

quote = shlex.quote

_SHELL = "/bin/sh"
# What a POSIX shell exits with for a program that it cannot execute, or cannot find.
_NOT_STARTED = (126, 127)
# A first word that is the same for every input: no expansion, assignment or function's definition.
_PROGRAM = re.compile(r"\s*([\w./+-]+)(?=$|[\s;|&])(?!\s*\()")


def syntax_error(command: str) -> str | None:
    """What the shell has against `command`, which it reads and does not run."""
    done = subprocess.run(
        [_SHELL, "-n", "-c", "--", command], stdin=subprocess.DEVNULL, capture_output=True
    )
    return done.stderr.decode(errors="replace").strip() if done.returncode else None


@contextmanager
def started(
    command: str, data: bytes, variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """The end of the block, or of this process, kills whatever is left of it."""
    with ExitStack() as stack:
        # A file and not a pipe, which at our death would look like the end of a shorter input.
        source = stack.enter_context(open(processes.memory_file(0), "w+b"))
        source.write(data)
        source.seek(0)
        # We hold both ends. At our death one closes first, and the other then kills the group.
        lifeline = [stack.enter_context(end).fileno() for end in socket.socketpair()]
        child = subprocess.Popen(
            [_SHELL, "-c", "--", command],
            stdin=source,
            stderr=subprocess.PIPE,
            env={**os.environb, **{name.encode(): it.encode() for name, it in variables.items()}},
            start_new_session=True,
            # In the child, so that there is no moment at which the command runs unguarded.
            preexec_fn=lambda: processes.kill_group_on_hangup(os.getpid(), *lifeline),
        )
        stack.enter_context(child)
        stack.enter_context(processes.guarded(child.pid))
        stack.callback(processes.kill_session, child.pid)
        yield child


def ask_to_stop(child: subprocess.Popen[bytes]) -> None:
    processes.kill(-child.pid, signal.SIGTERM)


def lacks_program(command: str, status: int) -> bool:
    """Whether its first word cannot be run. A later step's failure may be due to the input."""
    if status not in _NOT_STARTED or (first := _PROGRAM.match(command)) is None:
        return False
    # Some shells' `command -v` takes any path that exists.
    check = 'test -f "$1" && test -x "$1"' if "/" in first[1] else 'command -v -- "$1"'
    asking = [_SHELL, "-c", check, _SHELL, first[1]]
    return subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True).returncode != 0
