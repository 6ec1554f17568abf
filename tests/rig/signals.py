"""Killing, stopping and interrupting a process, by signals or by what Windows has instead."""

import ctypes
import os
import signal

from rig.systems import WINDOWS

KILL = 9
"""On Windows `os.kill` takes it for the exit status."""
KILLED = KILL if WINDOWS else -KILL
"""The exit status of a process that was killed."""
STOP, CONTINUE = ("stop", "continue") if WINDOWS else (signal.SIGSTOP, signal.SIGCONT)

_SUSPEND_RESUME = 0x800


def send(pid, number):
    """On Windows SIGTERM and SIGINT are Ctrl-Break, for a process that leads a group."""
    if WINDOWS and number in (STOP, CONTINUE):
        import _winapi

        process, native = _winapi.OpenProcess(_SUSPEND_RESUME, False, pid), ctypes.windll.ntdll
        call = native.NtSuspendProcess if number == STOP else native.NtResumeProcess
        call(ctypes.c_void_p(process))
        _winapi.CloseHandle(process)
    elif WINDOWS and number in (signal.SIGTERM, signal.SIGINT):
        os.kill(pid, signal.CTRL_BREAK_EVENT)
    else:
        os.kill(pid, number)
