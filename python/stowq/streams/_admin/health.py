"""The two routes that need no key."""

import asyncio
import math
import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

from fastapi import APIRouter, Request

from stowq._errors import DiskFull
from stowq._native import __version__
from stowq.streams._admin.answers import Answer
from stowq.streams._files import open_for_update
from stowq.streams._registry import View
from stowq.streams._replies import Refusal

router = APIRouter(prefix="/health", tags=["health"])

# Anybody may ask, so the disk is tried no more often than this.
_PROBE_EVERY = 0.25
# With less than this free, a small file can still be written but a queue cannot grow.
_LEAST_FREE_BYTES = 2**20
_FULL = "the disk is full"


class Health(Answer):
    status: str
    timestamp: datetime
    version: str


class Readiness:
    def __init__(self, view: View) -> None:
        self._view = view
        self._probing = asyncio.Lock()
        self._probed = -math.inf
        self._problem: str | None = None

    async def problem(self) -> str | None:
        if any(stream.lately_found_full for stream in self._view.streams.values()):
            return _FULL
        async with self._probing:
            if time.monotonic() - self._probed > _PROBE_EVERY:
                self._problem = await asyncio.to_thread(_probe, self._view.catalog.run)
                self._probed = time.monotonic()
        return self._problem


def _probe(directory: Path) -> str | None:
    try:
        if shutil.disk_usage(directory).free < _LEAST_FREE_BYTES:
            return _FULL
        with open_for_update(directory / "probe") as file:
            file.write(b"ready\n")
            os.fsync(file.fileno())
    except DiskFull:
        return _FULL
    except OSError as error:
        return f"the disk takes no writes: {error.strerror}"
    return None


@router.get("")
async def show_health() -> Health:
    return Health(status="healthy", timestamp=datetime.now(UTC), version=__version__)


@router.get("/ready")
async def show_readiness(request: Request) -> Health:
    """Whether the store takes writes."""
    if problem := await request.app.state.readiness.problem():
        raise Refusal(503, problem)
    return Health(status="ready", timestamp=datetime.now(UTC), version=__version__)
