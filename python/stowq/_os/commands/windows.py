"""A user's command, run by `cmd.exe` in a job object. `posix.py` explains the calls."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache

from stowq._os.processes import jobs

assert sys.platform == "win32"

LAST_WORDS_SECONDS = 0.05

_KEY = re.compile("%STOWQ_KEY[%:]", re.IGNORECASE)
# A first word that is the same for every input.
_PROGRAM = re.compile(r'\s*(?:([\w.:\\+-]+)|"([^"%]+)")(?=$|[\s|&])')
_BUILT_IN = re.compile(
    "assoc|break|call|cd|chdir|cls|color|copy|date|del|dir|echo|endlocal|erase|exit|for|ftype|goto|"
    "if|md|mkdir|mklink|move|path|pause|popd|prompt|pushd|rd|rem|ren|rename|rmdir|set|setlocal|"
    r"shift|start|time|title|type|ver|verify|vol|\w:",
    re.IGNORECASE,
)


def quote(argument: str) -> str:
    return argument if re.fullmatch(r"[\w.:\\/+-]+", argument) else f'"{argument}"'


def syntax_error(command: str) -> str | None:
    """`cmd.exe` cannot check a command without running it."""
    if _KEY.search(command):
        return "cmd.exe would run what is in a key as a command: read STOWQ_KEY in your program"
    return None


@cache
def _own_job() -> jobs.Job:
    """What we start is born in it, so there is no moment at which a command runs unguarded."""
    return jobs.Job(os.getpid(), dies_with_us=True)


@contextmanager
def started(
    command: str, data: bytes, variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    _own_job()
    with ExitStack() as stack:
        # A file and not a pipe, which at our death would look like the end of a shorter input.
        source = stack.enter_context(tempfile.TemporaryFile())
        source.write(data)
        source.seek(0)
        child = subprocess.Popen(
            command,
            shell=True,
            stdin=source,
            stderr=subprocess.PIPE,
            env={**os.environ, **variables},
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        stack.enter_context(child)
        stack.callback(child.kill)
        with suppress(OSError):  # It has ended already.
            stack.enter_context(closing(jobs.Job(child.pid, dies_with_us=True)))
        yield child


def ask_to_stop(child: subprocess.Popen[bytes]) -> None:
    try:
        child.send_signal(signal.CTRL_BREAK_EVENT)
    except OSError:  # We have no console.
        child.kill()


def lacks_program(command: str, status: int) -> bool:
    if not status or (first := _PROGRAM.match(command)) is None:
        return False
    program = first[1] or first[2]
    return not _BUILT_IN.fullmatch(program) and shutil.which(program) is None
