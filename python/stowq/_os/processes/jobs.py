"""Job objects, which hold a process and all that it starts, and what is known of a process."""

import _winapi
import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, sizeof
from ctypes.wintypes import DWORD, HANDLE, LONG, WCHAR
from typing import Any

assert sys.platform == "win32"

KILLED = 137
"""The exit status of a process that we kill. It is what a POSIX shell reports for SIGKILL."""

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.CreateToolhelp32Snapshot.restype = HANDLE

_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x800, 0x2000
_TERMINATE, _SET_QUOTA, _QUERY_LIMITED = 0x1, 0x100, 0x1000
_SNAP_PROCESSES = 2
_MOST_LISTED = 4096
_TICKS_PER_SECOND, _SECONDS_FROM_1601_TO_1970 = 10**7, 11_644_473_600


class _Limits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION`, on a 64-bit system."""

    _fields_ = (("times", c_uint64 * 2), ("flags", DWORD), ("others", c_uint64 * 15))


class _Members(ctypes.Structure):
    """`JOBOBJECT_BASIC_PROCESS_ID_LIST`."""

    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("pids", c_size_t * _MOST_LISTED))


class _Entry(ctypes.Structure):
    """`PROCESSENTRY32W`."""

    _fields_ = (
        ("size", DWORD),
        ("usage", DWORD),
        ("pid", DWORD),
        ("heap", c_size_t),
        ("module_and_threads", DWORD * 2),
        ("parent", DWORD),
        ("priority_and_flags", LONG * 2),
        ("program", WCHAR * 260),
    )


class _Memory(ctypes.Structure):
    """`PROCESS_MEMORY_COUNTERS`."""

    _fields_ = (
        ("size", DWORD),
        ("faults", DWORD),
        ("peak", c_size_t),
        ("working_set", c_size_t),
        ("others", c_size_t * 6),
    )


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _process(pid: int, rights: int) -> Iterator[int]:
    handle = _winapi.OpenProcess(rights, False, pid)
    try:
        yield handle
    finally:
        _winapi.CloseHandle(handle)


class Job:
    """A program leaves it by being started with `CREATE_BREAKAWAY_FROM_JOB`.

    If it `dies_with_us`, the kernel kills its processes when it is closed, as our death does.
    """

    def __init__(self, pid: int, *, dies_with_us: bool) -> None:
        self._handle = HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        try:
            limits = _Limits(flags=_BREAKAWAY_OK | (_KILL_ON_JOB_CLOSE if dies_with_us else 0))
            arguments = _EXTENDED_LIMITS, byref(limits), sizeof(limits)
            _checked(_kernel.SetInformationJobObject(self._handle, *arguments))
            with _process(pid, _TERMINATE | _SET_QUOTA) as process:
                _checked(_kernel.AssignProcessToJobObject(self._handle, HANDLE(process)))
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        _kernel.TerminateJobObject(self._handle, KILLED)

    def close(self) -> None:
        handle, self._handle = self._handle, HANDLE()
        if handle:
            _kernel.CloseHandle(handle)


def own_job_members() -> list[int]:
    """The processes in the innermost job of this one."""
    members = _Members()
    _kernel.QueryInformationJobObject(None, _PROCESS_ID_LIST, byref(members), sizeof(members), None)
    return list(members.pids[: members.listed])


def parents() -> dict[int, int]:
    """The PID that each live process's parent had. Another process may have it by now."""
    snapshot = HANDLE(_kernel.CreateToolhelp32Snapshot(_SNAP_PROCESSES, 0))
    entry, found = _Entry(size=sizeof(_Entry)), {}
    try:
        has_entry = _kernel.Process32FirstW(snapshot, byref(entry))
        while has_entry:
            found[entry.pid] = entry.parent
            has_entry = _kernel.Process32NextW(snapshot, byref(entry))
    finally:
        _kernel.CloseHandle(snapshot)
    return found


def start_time(pid: int) -> float:
    """On the monotonic clock."""
    times = [c_uint64() for _ in range(4)]
    with _process(pid, _QUERY_LIMITED) as process:
        _checked(_kernel.GetProcessTimes(HANDLE(process), *map(byref, times)))
    started = times[0].value / _TICKS_PER_SECOND - _SECONDS_FROM_1601_TO_1970
    return started - time.time() + time.monotonic()


def kill(pid: int) -> None:
    with _process(pid, _TERMINATE) as process:
        _winapi.TerminateProcess(process, KILLED)


def working_set() -> int:
    memory = _Memory(size=sizeof(_Memory))
    with _process(os.getpid(), _QUERY_LIMITED) as process:
        _checked(_kernel.K32GetProcessMemoryInfo(HANDLE(process), byref(memory), sizeof(memory)))
    return int(memory.working_set)
