"""A child leads a session. "Its programs" are the other processes of that session."""

import atexit
import fcntl
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import mul
from pathlib import Path
from typing import Any

from stowq._native import PORTABLE
from stowq._os.fork import no_fork
from stowq._os.processes.children import (
    Channel,
    Main,
    Program,
    exit_normally,
    flush_streams,
    fresh_start,
    log_handlers,
    run_fresh,
)
from stowq._os.signals import STOP_SIGNALS

assert sys.platform != "win32"

CAN_FORK = sys.platform == "linux" and not PORTABLE
"""The system libraries of macOS do not survive a fork."""

# Not an argument, so that `ps` shows a short command.
_SETTINGS = "STOWQ_CHILD"


class Parent:
    """What a child has of the process that started it."""

    def __init__(self, pid: int, channel: int, lifeline: int, memory: int) -> None:
        self._pid = pid
        self.channel = _channel(channel)
        self._lifeline = _channel(lifeline)
        self.memory = mmap.mmap(memory, 0)
        os.close(memory)

    def is_alive(self) -> bool:
        return not self.channel.ended and os.getppid() == self._pid


class Child:
    """A process that runs `main(parent, argument)`, and shares `shared_bytes` of memory with us.

    With `fresh_in` it is a new interpreter in that directory, with our import path, arguments and
    flags: `main` is then a module's function, and `argument` plain data. Without, it is a fork.
    If it `dies_with_us`, our death kills it and its programs, and its death kills its programs.
    """

    def __init__(
        self,
        main: Main,
        argument: Any,
        *,
        fresh_in: str | None,
        dies_with_us: bool,
        shared_bytes: int = 1,
    ) -> None:
        self._popen: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._guard = ExitStack()
        self.channel, channel = _connect()
        self._lifeline, lifeline = _connect()
        theirs = channel, lifeline, memory_file(shared_bytes)
        try:
            self.memory = mmap.mmap(theirs[2], 0)
            if fresh_in is None:
                self.pid = _fork(main, argument, theirs)
            else:
                self._popen = _spawn(main, argument, theirs, fresh_in)
                self.pid = self._popen.pid
            if dies_with_us:
                kill_group_on_hangup(self.pid, self._lifeline.fileno(), lifeline)
                self._guard.enter_context(guarded(self.pid))
        except BaseException:
            self.channel.close()
            self._lifeline.close()
            raise
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def is_alive(self) -> bool:
        self._reap(os.WNOHANG)
        return self._status is None

    def wait(self) -> bool:
        """Returns whether it has ended well."""
        self._reap(0)
        return not self._status

    def how_it_ended(self) -> str:
        """Such as "was killed by SIGKILL"."""
        return how_it_ended(self._status or 0)

    def terminate(self) -> None:
        """Send it SIGTERM, unless it is known to have ended."""
        if self._status is None:
            kill(self.pid, signal.SIGTERM)

    def end(self) -> None:
        """Kill it and its programs, if they still run, and let go of it."""
        if self.is_alive():
            # Listed first, since what the child holds is free for others as soon as it is dead.
            for pid in (-self.pid, *_session(self.pid), self.pid):
                kill(pid)
        else:
            kill_session(self.pid)
        self._guard.close()
        self.wait()
        self.channel.close()
        self._lifeline.close()
        self.memory.close()

    def _reap(self, flags: int) -> None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, flags)
            except ChildProcessError:  # The program reaps children by itself.
                pid, status = self.pid, 0
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
                if self._popen:
                    self._popen.returncode = self._status


# Starting


def _connect() -> tuple[Channel, int]:
    """Our end, and the descriptor of the child's."""
    with no_fork():
        ours, theirs = (end.detach() for end in socket.socketpair())
        for end in (ours, theirs):
            os.set_blocking(end, True)  # gevent's sockets are not.
        return _channel(ours), theirs


def _channel(end: int) -> Channel:
    os.set_inheritable(end, False)
    return Channel(end)


def memory_file(size: int) -> int:
    # A Python that was built for an old C library lacks it, as conda's and uv's can.
    if hasattr(os, "memfd_create") and not PORTABLE:
        descriptor = os.memfd_create("stowq")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def kill_group_on_hangup(group: int, *ends: int) -> None:
    """Have the kernel kill `group` when either end of a silent connection is closed.

    Signal-driven I/O with SIGKILL as its signal needs no code of ours to run, so it also works
    after `kill -9`, and while a job holds the GIL. Only Linux can choose the signal. Other
    systems have `guarded`.
    """
    if sys.platform == "linux" and not PORTABLE:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def guarded(group: int) -> Iterator[None]:
    """Outside Linux, have a shell kill `group` if we die during the block."""
    if sys.platform == "linux" and not PORTABLE:
        yield
        return
    command = ["/bin/sh", "-c", f"read _; kill -s KILL -- -{group}"]
    silent = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ) as guard:
        try:
            yield
        finally:
            guard.kill()


def _spawn(
    main: Main, argument: Any, descriptors: tuple[int, int, int], directory: str
) -> subprocess.Popen[bytes]:
    source, parent = f"os.environ.pop({_SETTINGS!r})", [os.getpid(), *descriptors]
    arguments, settings = fresh_start(_boot, source, main, argument, parent)
    return subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.DEVNULL,
        cwd=directory,
        env={**os.environ, _SETTINGS: settings},
        pass_fds=descriptors,
        start_new_session=True,
    )


def _boot(settings: dict[str, Any]) -> None:
    """The whole life of a fresh child."""
    _reset_signals()
    run_fresh(settings, Parent(*settings["parent"]))


def _fork(main: Main, argument: Any, descriptors: tuple[int, int, int]) -> int:
    flush_streams()
    parent = os.getpid()
    # Blocked until the child has dropped our handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        # Python warns of any thread. Stowq's own are made for it, and callers look for others.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid:
            return pid
        status = 1
        try:
            _leave_parent()
            main(Parent(parent, *descriptors), argument)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            exit_normally(status)  # The parent's `finally` blocks are not ours to run.
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _leave_parent() -> None:
    """Make a fork what a fresh child is: with no terminal, exit hooks or unwritten log records."""
    os.setsid()
    _reset_signals()
    if nothing := os.open(os.devnull, os.O_RDONLY):
        os.dup2(nothing, 0)
        os.close(nothing)
    atexit._clear()
    for handler in log_handlers():
        if isinstance(buffer := getattr(handler, "buffer", None), list):
            buffer.clear()


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


# Ending


def end_self() -> None:
    """In a child: kill this process and its programs."""
    kill(-os.getpid())


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_session(leader: int) -> None:
    kill(-leader)
    for pid in _session(leader):
        kill(pid)


def how_it_ended(status: int) -> str:
    """An exit status, which is negative for a signal, in words."""
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def reap_orphans(children: list[Child]) -> None:
    """A container's first process inherits whatever other processes leave behind."""
    if os.getpid() != 1:
        return
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if any(child.pid == ended.si_pid for child in children):
                return
            os.waitpid(ended.si_pid, 0)


# Looking


def memory_in_use() -> int:
    """The bytes of this process's resident memory, or where that is unknown, of its peak."""
    if not PORTABLE:
        with suppress(OSError):
            return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def relatives() -> dict[int, Program]:
    """This process, those that it has started and theirs, and any that have lost their parent."""
    return _session(os.getsid(0))


def _session(leader: int) -> dict[int, Program]:
    """The live processes of a session."""
    if sys.platform == "linux" and not PORTABLE:
        return _session_in_proc(leader)
    return _session_by_ps(leader)


def _session_by_ps(leader: int) -> dict[int, Program]:
    table: dict[int, Program] = {}
    with suppress(OSError):
        # Apple's `ps` takes all that follows the first "=" for a heading.
        command = ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "etime="]
        listing = subprocess.run(command, capture_output=True, start_new_session=True).stdout
        now = time.monotonic() + (sys.platform == "darwin")  # Its ages can be a second too high.
        for pid, parent, state, age in map(bytes.split, listing.splitlines()):
            with suppress(OSError):  # It has just ended.
                if not state.startswith(b"Z") and os.getsid(int(pid)) == leader:
                    parts = map(int, reversed(age.replace(b"-", b":").split(b":")))
                    seconds = sum(map(mul, parts, (1, 60, 3600, 86400)))
                    table[int(pid)] = Program(int(pid), int(parent), now - seconds)
    return table


def _session_in_proc(leader: int) -> dict[int, Program]:
    table: dict[int, Program] = {}
    with suppress(OSError):
        # The /proc of another PID namespace gives processes other numbers.
        if sys.platform == "linux" and os.readlink("/proc/self") == str(os.getpid()):
            boot = time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME)
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError, IndexError):  # It has just ended.
                    if os.getsid(pid) == leader:
                        # From the third field on, as proc_pid_stat(5) lists them.
                        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                        started = boot + (int(fields[19]) + 1) / os.sysconf("SC_CLK_TCK")
                        if fields[0] != b"Z":
                            table[pid] = Program(pid, int(fields[1]), started)
    return table
