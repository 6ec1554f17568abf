"""What a child process is on every system: its channel, its start and its end."""

import atexit
import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn, TypeAlias

from stowq._os import descriptors
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex
from stowq._os.threads import start_thread
from stowq._os.waiting import Deadline, Flag

Main: TypeAlias = Callable[[Any, Any], object]
"""Takes the child's `Parent`, and an argument."""

# Python waits for threads before it runs `atexit` hooks, and a job may have left one for good.
_JOIN_SECONDS = 5


class Program(NamedTuple):
    pid: int
    parent: int
    started: float
    """On the monotonic clock, rounded up."""


class Channel:
    """Words with a detail, as lines of JSON. Any thread may send, and one receives."""

    def __init__(self, descriptor: int, outgoing: int | None = None) -> None:
        """`descriptor` can be waited on. It is also written to, unless there is an `outgoing`."""
        self._descriptor = descriptor
        self._outgoing = descriptor if outgoing is None else outgoing
        self._has_two_ends = outgoing is not None
        self._sending = Mutex()
        self._received = b""
        self.ended = False
        """Whether the other side has gone, and all that it sent has been received."""
        after_fork(self.close)  # A forked copy would keep it open after its owner's death.

    def send(self, word: str, detail: Any = None) -> None:
        line = json.dumps([word, detail]).encode() + b"\n"
        with self._sending, suppress(OSError):  # `receive` notices the other side's death.
            while line:
                line = line[os.write(self._outgoing, line) :]

    def receive(self, timeout: float | None) -> tuple[str, Any] | None:
        """None after `timeout`, or once the other side has gone."""
        deadline = Deadline(timeout)
        while b"\n" not in self._received:
            if self.ended:
                return None
            if descriptors.wait_readable([self._descriptor], deadline.left()):
                more = b""
                with suppress(OSError):
                    more = descriptors.read(self._descriptor, 65536)
                self._received += more
                self.ended = not more
            elif deadline.left() == 0:
                return None
        line, _, self._received = self._received.partition(b"\n")
        word, detail = json.loads(line)
        return word, detail

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        with self._sending:
            descriptor, outgoing = self._descriptor, self._outgoing
            self._descriptor, self._outgoing, self.ended = -1, -1, True
            if descriptor >= 0:
                descriptors.close(descriptor)
                if self._has_two_ends:
                    os.close(outgoing)


def fresh_start(
    boot: Callable[[Any], None], source: str, main: Main, argument: Any, parent: list[Any]
) -> tuple[list[str], str]:
    """The arguments for an interpreter that calls `boot(settings)`, and those settings as text.

    The child gets that text from the expression `source`.
    """
    settings = {
        "main": f"{main.__module__}:{main.__qualname__}",
        "argument": argument,
        "parent": parent,
        "path": [each for each in sys.path if isinstance(each, str)],
        "argv": sys.argv,
    }
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    code = (
        f"import json, os, sys; settings = json.loads({source}); sys.path[:] = settings['path']; "
        f"from {boot.__module__} import {boot.__name__}; {boot.__name__}(settings)"
    )
    # With -P, no json.py in the directory is taken for the standard one.
    return [*flags, "-P", "-c", code, *sys.argv], json.dumps(settings)


def run_fresh(settings: dict[str, Any], parent: object) -> None:
    sys.argv = settings["argv"]
    try:
        resolve_name(settings["main"])(parent, settings["argument"])
    finally:
        threads_ended = Flag()
        atexit.register(threads_ended.set)  # The last hook to be registered runs first.
        start_thread("stowq-exit", lambda: threads_ended.wait(_JOIN_SECONDS) or exit_normally(0))


def exit_now(status: int) -> NoReturn:
    """Flush logs and output, and exit with no `atexit` hook, whatever other threads are doing."""
    try:
        flush_output()
    finally:
        os._exit(status)


def exit_normally(status: int) -> NoReturn:
    try:
        atexit._run_exitfuncs()
    finally:
        exit_now(status)


def flush_output() -> None:
    for handler in log_handlers():
        with suppress(Exception):
            handler.flush()
    flush_streams()


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, RuntimeError, ValueError):
            stream.flush()


def log_handlers() -> list[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
