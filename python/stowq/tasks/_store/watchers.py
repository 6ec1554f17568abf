"""Word that a job has ended, sent to each waiting process through a FIFO of its own."""

from __future__ import annotations

import errno
import os
import secrets
import select
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from zlib import crc32

from stowq._os.files import make_subfolder, share
from stowq.tasks._store.forks import ForkSafe

# A process that no longer waits removes its FIFO after this long, and costs workers nothing.
_LINGER_SECONDS = 1
# A write up to PIPE_BUF is never split, so tokens stay whole.
_WRITE_BYTES = select.PIPE_BUF
_READ_BYTES = 65536


def _tokens(queue: str, positions: Iterable[int]) -> array[int]:
    # Two jobs may share a token, since a needless wake-up does no harm.
    salt = crc32(queue.encode()) << 31
    return array("q", [position ^ salt for position in positions])


class Watchers(ForkSafe):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._wakes: dict[int, list[Callable[[], object]]] = {}
        self._fifo: int | None = None
        self._last_watched = 0.0
        super().__init__()

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        names: list[str] = []
        with suppress(OSError):
            names = [name for name in os.listdir(self._folder) if not name.startswith(".")]
        tokens = _tokens(queue, positions).tobytes() if names else b""
        for name in names:
            # A full FIFO loses word, and its owner finds out at its backstop.
            with suppress(OSError):
                _send(self._folder / name, tokens)

    @contextmanager
    def watch(self, queue: str, position: int, wake: Callable[[], object]) -> Iterator[None]:
        [token] = _tokens(queue, [position])
        with self._lock:
            if self._fifo is None:
                # With no room or no descriptor for a FIFO, the waiter finds out at its backstop.
                with suppress(OSError):
                    self._open()
            wakes = self._wakes.setdefault(token, [])
            wakes.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._last_watched = time.monotonic()
                wakes.remove(wake)
                if not wakes:
                    self._wakes.pop(token, None)

    def _open(self) -> None:
        # It gets its name only once it is open, since one that nobody reads is taken for litter.
        name = secrets.token_hex(8)
        hidden, path = self._folder / f".{name}", self._folder / name
        make_subfolder(self._folder, durable=False)
        os.mkfifo(hidden, 0o600)
        with ExitStack() as undo:
            undo.callback(hidden.unlink)
            share(hidden)
            fifo = os.open(hidden, os.O_RDWR | os.O_NONBLOCK)
            undo.callback(os.close, fifo)
            hidden.rename(path)
            undo.pop_all()
        self._fifo = fifo
        threading.Thread(
            target=self._listen, args=(self._fifo, path), name="stowq-results", daemon=True
        ).start()

    def _listen(self, fifo: int, path: Path) -> None:
        poller = select.poll()
        poller.register(fifo, select.POLLIN)
        while True:
            received = os.read(fifo, _READ_BYTES) if poller.poll(_LINGER_SECONDS * 1000) else b""
            with self._lock:
                if not self._wakes and time.monotonic() > self._last_watched + _LINGER_SECONDS:
                    self._fifo = None
                    os.close(fifo)
                    path.unlink(missing_ok=True)
                    return
                for token in self._wakes.keys() & array("q", received):
                    for wake in self._wakes[token]:
                        wake()

    def _in_child(self) -> None:
        if self._fifo is not None:
            os.close(self._fifo)
        self._fifo = None
        self._wakes = {}


def _send(path: Path, tokens: bytes) -> None:
    try:
        fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:  # its process has died
            path.unlink()
        return
    try:
        for start in range(0, len(tokens), _WRITE_BYTES):
            os.write(fifo, tokens[start : start + _WRITE_BYTES])
    finally:
        os.close(fifo)
