"""What a relay's leader knows of its endpoint, in a file for other servers and the next leader.

The file is never synced. Without it a relay only has to find out again.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stowq._errors import Error
from stowq._os.files import open_file, replace
from stowq.streams._settings import RelaySettings
from stowq.streams._stream import Stream


class Health(msgspec.Struct):
    """Times are Unix times, since they pass between processes."""

    revision: int
    """Of the relay's settings. A changed relay starts afresh."""
    filtered: int = 0
    last_error: str | None = None
    failures: int = 0
    """Since the endpoint last worked."""
    failing: set[int] = set()
    """The positions among those failures that speak of an outage."""
    held_since: float = 0
    held_until: float = 0
    probe_wait: float = 0
    patience: float = 0
    gives_up_at: float = 0

    @property
    def is_open(self) -> bool:
        """Whether the breaker is."""
        return self.probe_wait > 0

    @property
    def is_backing_off(self) -> bool:
        """Whether deliveries wait for `held_until`, and then go one at a time until one works."""
        return self.held_until > 0

    def wait_left(self) -> float:
        now = time.time()
        # A clock that was set back ends the wait, which it could otherwise lengthen without bound.
        return self.held_until - now if self.held_since <= now < self.held_until else 0

    def hold_for(self, seconds: float) -> None:
        now = time.time()
        self.held_since, self.held_until = now, now + max(seconds, self.wait_left())

    def recover(self) -> None:
        """The endpoint works. A wait that has begun, as it may have asked for, still holds."""
        self.failures, self.probe_wait = 0, 0
        self.failing.clear()
        if not self.wait_left():
            self.held_until = 0


def _path(stream: Stream, relay: RelaySettings) -> Path:
    return stream.run_path(f"{relay.group}.health")


def load(stream: Stream, relay: RelaySettings) -> Health:
    """It blocks."""
    try:
        health = msgspec.json.decode(_path(stream, relay).read_bytes(), type=Health)
    except (OSError, msgspec.DecodeError):
        return Health(relay.revision)
    is_current = health.revision == relay.revision
    return health if is_current else Health(relay.revision, health.filtered)


def store(stream: Stream, relay: RelaySettings, encoded: bytes) -> bool:
    """It blocks, and is for the leader alone. False if there was no room, or no descriptor."""
    path = _path(stream, relay)
    draft = path.with_suffix(".draft")
    with suppress(Error, OSError):
        with open(open_file(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(encoded)
        replace(draft, path)
        return True
    return False
