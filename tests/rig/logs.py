"""Logs to which several processes append, each write in one piece.

`O_APPEND` takes two steps on Windows, and under Wine so does every other way to append.
"""

import os
import sys
import tempfile

if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt

    _kernel = ctypes.WinDLL("kernel32")
    _APPENDING = _kernel.CreateMutexW(None, False, "stowq-test-logs")

_PIPE_BYTES = 64 << 20


def open_to_append(path):
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)


def write(descriptor, text):
    if sys.platform != "win32":
        os.write(descriptor, text.encode())
        return
    _winapi.WaitForSingleObject(_APPENDING, _winapi.INFINITE)
    try:
        os.write(descriptor, text.encode())
    finally:
        _kernel.ReleaseMutex(_APPENDING)


def append(path, line):
    descriptor = open_to_append(path)
    try:
        write(descriptor, f"{line}\n")
    finally:
        os.close(descriptor)


class _FileLog:
    def __init__(self):
        self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `close`
        self.descriptor, self.close = self._file.fileno(), self._file.close

    def read(self):
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)


class _PipeLog:
    def __init__(self):
        self._reading, writing = _winapi.CreatePipe(None, _PIPE_BYTES)
        self.descriptor, self._text = msvcrt.open_osfhandle(writing, os.O_NOINHERIT), b""

    def read(self):
        while waiting := _winapi.PeekNamedPipe(self._reading)[0]:
            self._text += _winapi.ReadFile(self._reading, waiting)[0]
        return self._text

    def close(self):
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)
            _winapi.CloseHandle(self._reading)


SharedLog = _PipeLog if sys.platform == "win32" else _FileLog
"""Children write to its `descriptor`, and `read` gives all of that so far."""
