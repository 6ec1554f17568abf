"""A child has a job object, and "its programs" are the other processes in that.

`posix.py` says what each call does.
"""

import mmap
import msvcrt
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import Any

from stowq._os.descriptors import windows as sockets
from stowq._os.pipes import use_utf8
from stowq._os.processes import jobs
from stowq._os.processes.children import Channel, Main, Program, fresh_start, run_fresh

assert sys.platform == "win32"

CAN_FORK = False

# From here on a status is the code of an exception, which is known by its hexadecimal form.
_CRASHES = 0xC0000000
# A start time is that of the system's last tick.
_TICK_SECONDS = 1 / 64

_is_child = False


def _channel(incoming: int, outgoing: int) -> Channel:
    """On pipes, since a socket would lose a process's last words at its exit."""
    return Channel(sockets.pump(incoming), outgoing)


class Parent:
    def __init__(self, incoming: int, outgoing: int, memory: str, shared_bytes: int) -> None:
        for handle in (incoming, outgoing):
            os.set_handle_inheritable(handle, False)
        ends = (msvcrt.open_osfhandle(handle, os.O_NOINHERIT) for handle in (incoming, outgoing))
        self.channel = _channel(*ends)
        self.memory = mmap.mmap(-1, shared_bytes, memory)

    def is_alive(self) -> bool:
        return not self.channel.ended


class Child:
    def __init__(
        self,
        main: Main,
        argument: Any,
        *,
        fresh_in: str | None,
        dies_with_us: bool,
        shared_bytes: int = 1,
    ) -> None:
        name = f"stowq-{os.urandom(16).hex()}"
        self.memory = mmap.mmap(-1, shared_bytes, name)
        with ExitStack() as theirs, ExitStack() as undo:
            (incoming, their_outgoing), (their_incoming, outgoing) = os.pipe(), os.pipe()
            self.channel = _channel(incoming, outgoing)
            undo.callback(self.channel.close)
            handles = []
            for end in (their_incoming, their_outgoing):
                theirs.callback(os.close, end)
                handles.append(msvcrt.get_osfhandle(end))
                os.set_handle_inheritable(handles[-1], True)
            parent = [*handles, name, shared_bytes]
            arguments, settings = fresh_start(_boot, "sys.stdin.read()", main, argument, parent)
            self._popen = _spawn(arguments, handles, fresh_in)
            undo.callback(self._popen.kill)
            self.pid = self._popen.pid
            # It waits for its settings, so it starts nothing outside its job.
            self._job = jobs.Job(self.pid, dies_with_us=dies_with_us)
            assert self._popen.stdin is not None
            with suppress(OSError), self._popen.stdin as pipe:  # Its death is noticed as any is.
                pipe.write(settings.encode())
            undo.pop_all()

    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def wait(self) -> bool:
        return not self._popen.wait()

    def how_it_ended(self) -> str:
        return how_it_ended(self._popen.returncode or 0)

    def terminate(self) -> None:
        """No signal can be sent to it alone, so this kills it, as SIGTERM does with no handler."""
        self._popen.terminate()

    def end(self) -> None:
        self._job.kill()
        self.wait()
        self._job.close()
        self.channel.close()
        self.memory.close()


def _spawn(arguments: list[str], handles: list[int], folder: str | None) -> subprocess.Popen[bytes]:
    # A virtual environment's python.exe would start the real one as a child of its own. So that is
    # started directly, and told what the launcher would tell it.
    python, variables = getattr(sys, "_base_executable", sys.executable), dict(os.environ)
    if python != sys.executable:
        variables["__PYVENV_LAUNCHER__"] = sys.executable
    return subprocess.Popen(
        [python, *arguments],
        stdin=subprocess.PIPE,
        cwd=folder,
        env=variables,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Which ignores Ctrl-C.
    )


def _boot(settings: dict[str, Any]) -> None:
    global _is_child
    _is_child = True
    use_utf8()
    run_fresh(settings, Parent(*settings["parent"]))


def end_self() -> None:
    for pid in sorted(jobs.own_job_members(), key=lambda pid: pid == os.getpid()):
        kill(pid)
    os._exit(jobs.KILLED)


def kill(pid: int) -> None:
    with suppress(OSError):
        jobs.kill(pid)


def how_it_ended(status: int) -> str:
    if status == jobs.KILLED:
        return "was killed"
    return (
        f"crashed with status {status:#x}" if status >= _CRASHES else f"exited with status {status}"
    )


def reap_orphans(children: list[Child]) -> None:
    """Windows has nothing to reap."""


def memory_in_use() -> int:
    return jobs.working_set()


def relatives() -> dict[int, Program]:
    parents, table = jobs.parents(), dict[int, Program]()
    # Outside a job of ours, only the line of parents tells, so an orphan is not found.
    waiting = jobs.own_job_members() if _is_child else [os.getpid()]
    for pid in waiting:
        with suppress(OSError, KeyError):  # It has just ended.
            table[pid] = Program(pid, parents[pid], jobs.start_time(pid) + _TICK_SECONDS)
            if not _is_child:
                waiting += [it for it in parents if parents[it] == pid and it not in waiting]
    for pid, program in table.items():
        # A parent that is younger than its child has only been given a dead one's PID.
        parent = table.get(program.parent)
        if parent and parent.started > program.started + _TICK_SECONDS:
            table[pid] = program._replace(parent=0)
    return table
