"""Events whose holders keep dying are handled one at a time, whichever partitions they are in.

A partition isolates its own, but knows nothing of the others. Without this, an event that kills
its process would take along one from each partition that is being handled beside it.
"""

from __future__ import annotations

import logging
import threading
from time import monotonic

log = logging.getLogger("stowq.bus")

# As in a queue: the promise is five seconds, and those who wait look only every so often.
_BUDGET = 4.5
_FORGET_AFTER = 600


class SuspectsTurn:
    """Shared by the subscribers that run together."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: object = None
        self._over_at: float | None = None

    def take(self, lane: object) -> bool:
        """Whether `lane` may hand out a suspect now."""
        with self._lock:
            if self._holder in (None, lane):
                self._holder = lane
                return True
            now = monotonic()
            if self._over_at is not None and now < self._over_at + _FORGET_AFTER:
                return now >= self._over_at
            self._over_at = now + _BUDGET
        log.warning(
            "events of several partitions were held by processes that died, so they are handled "
            "one at a time, for five seconds at most"
        )
        return False

    def give_up(self, lane: object) -> None:
        if self._holder is lane:
            self._holder = None
