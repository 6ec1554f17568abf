"""Sums that all servers on a directory add to, and the count of refused requests among them."""

import asyncio
import logging
import struct
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import add
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from stowq._errors import Error
from stowq._os import loops
from stowq._os.files import share
from stowq._os.locks import NamedLock
from stowq.streams._log import ThrottledLog

Reason: TypeAlias = Literal[
    "no_credential",
    "wrong_key",
    "wrong_signature",
    "stale_timestamp",
    "unknown_stream",
    "disabled",
    "bad_request",
    "too_large",
    "too_slow",
    "unavailable",
]
_REASONS: tuple[Reason, ...] = get_args(Reason)
_REFUSALS = struct.Struct(f"<{len(_REASONS)}Q")


def add_to_file(path: Path, layout: struct.Struct, own: Sequence[Any]) -> tuple[list[Any], bool]:
    """The file's numbers plus `own`, and whether the file now has those sums.

    If another process has the file's lock, this only reads. The file is never synced.
    """
    lock, sums = NamedLock(path), list(own)
    try:
        is_held = lock.try_acquire()
        share(path)
        with open(path, "r+b", buffering=0) as file:
            if len(stored := file.read()) == layout.size:
                sums = list(map(add, sums, layout.unpack(stored)))
            if is_held:
                file.seek(0)
                file.write(layout.pack(*sums))
                file.truncate()
        return sums, is_held
    except (Error, OSError):
        return sums, False
    finally:
        lock.release()


class RefusalCounts:
    """The requests that one stream, or the server itself, has refused."""

    def __init__(self, subject: str, path: Path) -> None:
        self.unshared = Counter[Reason]()
        self._path = path
        self._sharing = asyncio.Lock()
        # One for each reason, so that a flood of one kind does not hide another.
        self._logs = {reason: ThrottledLog(subject) for reason in _REASONS}

    def add(self, reason: Reason, client: Sequence[object] | None, detail: str) -> None:
        """Count a request, and log it unless one like it has just been logged."""
        self.unshared[reason] += 1
        sender = f" from {client[0]}" if client else ""
        self._logs[reason].log(logging.WARNING, f"refused a request{sender} ({reason}): {detail}")

    async def share(self) -> dict[str, int]:
        """Add this process's counts to the file, and return those of all processes."""
        # One at a time, or the answer could lack what another call has taken and not yet added.
        async with self._sharing:
            own, self.unshared = self.unshared, Counter()
            counts = [own[reason] for reason in _REASONS]
            sums, is_added = await loops.run(partial(add_to_file, self._path, _REFUSALS, counts))
            if not is_added:
                self.unshared += own
            return dict(zip(_REASONS, sums, strict=True))
