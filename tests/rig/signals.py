"""Killing, stopping and interrupting a process, by signals or by what Windows has instead."""

import os
import signal
import subprocess
import sys

from rig.systems import WINDOWS

KILL = 9
"""On Windows `os.kill` takes it for the exit status."""
KILLED = KILL if WINDOWS else -KILL
"""The exit status of a process that was killed."""
WAS_KILLED = f"exited with status {KILL}" if WINDOWS else "was killed by SIGKILL"
"""What a worker logs of such a process."""
STOP, CONTINUE = ("stop", "continue") if WINDOWS else (signal.SIGSTOP, signal.SIGCONT)

_SUSPEND_RESUME = 0x800
_TYPE_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
if kernel.AttachConsole(int(sys.argv[1])):
    kernel.SetConsoleCtrlHandler(None, True)
    kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def send(pid, number):
    """On Windows SIGTERM and SIGINT are Ctrl-C, typed at the process's console."""
    if WINDOWS and number in (STOP, CONTINUE):
        import _winapi
        import ctypes

        process, native = _winapi.OpenProcess(_SUSPEND_RESUME, False, pid), ctypes.windll.ntdll
        call = native.NtSuspendProcess if number == STOP else native.NtResumeProcess
        call(ctypes.c_void_p(process))
        _winapi.CloseHandle(process)
    elif WINDOWS and number in (signal.SIGTERM, signal.SIGINT):
        subprocess.run([sys.executable, "-S", "-c", _TYPE_CTRL_C, str(pid)], check=True)
    else:
        os.kill(pid, number)
