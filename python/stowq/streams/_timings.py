"""A stream's latencies, as sums that every process adds to. They are not synced."""

from __future__ import annotations

import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stowq._errors import DiskFull
from stowq.streams._files import locked

_LAYOUT = struct.Struct("<QdQd")


class Sums(NamedTuple):
    requests: int = 0
    ingest_seconds: float = 0
    attempts: int = 0
    relay_seconds: float = 0


class Timings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._requests = self._attempts = 0
        self._ingest_seconds = self._relay_seconds = 0.0

    def ingested(self, requests: int, seconds: float) -> None:
        self._requests += requests
        self._ingest_seconds += seconds

    def delivered(self, seconds: float) -> None:
        self._attempts += 1
        self._relay_seconds += seconds

    @property
    def has_news(self) -> bool:
        return bool(self._requests or self._attempts)

    def take(self) -> Sums:
        """What was measured since the last call."""
        sums = Sums(self._requests, self._ingest_seconds, self._attempts, self._relay_seconds)
        self._requests = self._attempts = 0
        self._ingest_seconds = self._relay_seconds = 0.0
        return sums

    def share(self, own: Sums) -> Sums:
        """Add `own` to the sums of all processes, and return those. It blocks."""
        with suppress(DiskFull, OSError), locked(self._path) as file:
            if len(stored := file.read()) == _LAYOUT.size:
                own = Sums(*(a + b for a, b in zip(own, _LAYOUT.unpack(stored), strict=True)))
            file.seek(0)
            file.write(_LAYOUT.pack(*own))
            file.truncate()
        return own
