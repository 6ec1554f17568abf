"""Descriptors that can be waited on: here, only sockets.

`posix.py` says what each call does.
"""

import _socket
import ctypes
import msvcrt
import os
import select
import selectors
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from stowq._native import is_under_gevent
from stowq._os.threads import start_thread

assert sys.platform == "win32"

HEEDS_CHANGES = False
MOST = 65_536

_CHUNK = 2**16
_POLLRDNORM = 0x100
_WSAENOTSOCK = 10038
# `WSAPOLLFD`: a socket, the events that are wanted, and those that have happened.
_ENTRY = struct.Struct("Nhh0N")
_RESET_AT_CLOSE = struct.pack("HH", 1, 0)
# `FILE_PIPE_LOCAL_INFORMATION`: its class, its length in words, and the place of the pipe's state.
_PIPE_INFORMATION, _PIPE_WORDS, _PIPE_STATE = 24, 10, 8
_DISCONNECTED, _CLOSING = 1, 4
_winsock = ctypes.WinDLL("ws2_32", use_last_error=True)

close, duplicate = _socket.close, _socket.dup


def limit() -> int:
    """Handles have none to speak of."""
    return MOST


def allow(needed: int) -> None:
    pass


def count_open() -> int:
    return 0


@contextmanager
def _borrowed(descriptor: int) -> Iterator[_socket.socket]:
    """With no look at the socket's mode, which another owner has chosen."""
    if descriptor < 0:
        raise OSError(_WSAENOTSOCK, "the socket is closed")
    borrowed = _socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def read(descriptor: int, most: int) -> bytes:
    with _borrowed(descriptor) as source:
        return source.recv(most)


def write(descriptor: int, data: bytes) -> int:
    with _borrowed(descriptor) as target:
        return target.send(data)


def pipe() -> tuple[int, int]:
    reader, writer = socket.socketpair()
    writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for end in (reader, writer):
        end.setblocking(False)
    return reader.detach(), writer.detach()


def pump(file: int) -> int:
    """A socket that gives what `file` gives, by way of a thread, which closes `file` at its end."""
    reader, writer = socket.socketpair()
    writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    writer.settimeout(None)

    def copy() -> None:
        with writer, open(file, "rb", buffering=0) as source:
            try:
                while chunk := source.read(_CHUNK):
                    writer.sendall(chunk)
            except OSError:
                # The reader must not take a failure for the end.
                with suppress(OSError):
                    writer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)

    start_thread("stowq-pump", copy)
    return reader.detach()


def has_lost_its_reader(file: int) -> bool:
    """False for what is not a pipe."""
    status, found = (ctypes.c_size_t * 2)(), (ctypes.c_uint32 * _PIPE_WORDS)()
    handle, size = ctypes.c_void_p(msvcrt.get_osfhandle(file)), ctypes.sizeof(found)
    ctypes.windll.ntdll.NtQueryInformationFile(handle, status, found, size, _PIPE_INFORMATION)
    return found[_PIPE_STATE] in (_DISCONNECTED, _CLOSING)


@contextmanager
def pollable(file: int) -> Iterator[int]:
    descriptor = pump(os.dup(file))
    try:
        yield descriptor
    finally:
        close(descriptor)


def poll(descriptors: Iterable[int], seconds: float | None) -> list[int]:
    if not (wanted := list(descriptors)):
        time.sleep(seconds or 0)
        return []
    if is_under_gevent():
        return select.select(wanted, [], [], seconds)[0]
    # Not `select`, which takes at most 512.
    entries = b"".join(_ENTRY.pack(each % 2**64, _POLLRDNORM, 0) for each in wanted)
    buffer = ctypes.create_string_buffer(entries, len(entries))
    if (
        _winsock.WSAPoll(
            buffer, len(wanted), -1 if seconds is None else int(seconds * 1000 + 0.999)
        )
        < 0
    ):
        if (code := ctypes.get_last_error()) != _WSAENOTSOCK:
            raise ctypes.WinError(code)
        return wanted  # Another thread has closed one, so their owners must look.
    return [
        each for each, entry in zip(wanted, _ENTRY.iter_unpack(buffer), strict=True) if entry[2]
    ]


class _Selector(selectors.BaseSelector):
    """For reading only. Other threads may change it while it sleeps."""

    def __init__(self) -> None:
        self._keys: dict[int, selectors.SelectorKey] = {}

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        descriptor = fileobj if isinstance(fileobj, int) else fileobj.fileno()
        key = self._keys[descriptor] = selectors.SelectorKey(fileobj, descriptor, events, data)
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        return self._keys.pop(fileobj)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        keys = self._keys.copy()
        return [(keys[each], selectors.EVENT_READ) for each in poll(keys, timeout)]

    def get_map(self) -> Mapping[Any, selectors.SelectorKey]:
        return self._keys


def new_selector() -> selectors.BaseSelector:
    return _Selector()
