"""Keeping apart suspects, the messages whose holders keep dying, where one queue cannot.

A queue isolates its own, but knows nothing of other partitions, or of a task's limit on attempts.
Without this, a message that kills its process would take along those that run beside it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stowq._reports import Failure

log = logging.getLogger("stowq")

ISOLATION_SECONDS = 4.5
"""As in a queue: the promise is five seconds, and those who wait look only every so often."""
APART_SECONDS = 60.0
"""A limit, since the suspect that runs may be waiting for the one that it keeps out."""
SUSPECT_DEATHS = 2
_FORGET_AFTER = 600


def deaths(failures: Iterable[Failure]) -> int:
    return sum(each.traceback is None and each.error.startswith("its holder") for each in failures)


class Turn:
    """One suspect's time in a handler.

    One that is taken `apart` is kept from other suspects even after isolation, as it must be on
    its last attempt, when a death would make a dead letter of it.
    """

    def __init__(self, *, apart: bool) -> None:
        self._apart = apart
        self._began = monotonic()
        self._is_logged = False

    def keeps_out(self, *, apart: bool) -> bool:
        """Whether another suspect, itself `apart` or not, must wait although isolation is over."""
        if not (apart or self._apart) or monotonic() >= self._began + APART_SECONDS:
            return False
        if not self._is_logged:
            self._is_logged = True
            log.warning(
                "two messages were held by processes that died, and one more death could end "
                "both, so one waits for the other, for a minute at most"
            )
        return True


class Suspects:
    """Those that one process is handling. They go one at a time for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._turns: set[Turn] = set()
        self._over_at: float | None = None

    def take(self, *, apart: bool) -> Turn | None:
        """A turn to begin on a suspect now, or None if it must wait."""
        with self._lock:
            if any(self._isolates() or each.keeps_out(apart=apart) for each in self._turns):
                return None
            self._turns.add(turn := Turn(apart=apart))
            return turn

    def give_up(self, turn: Turn) -> None:
        with self._lock:
            self._turns.discard(turn)

    def _isolates(self) -> bool:
        now = monotonic()
        if self._seconds and (self._over_at is None or now >= self._over_at + _FORGET_AFTER):
            self._over_at = now + self._seconds
            log.warning(
                "messages of several queues or partitions were held by processes that died, so "
                "they are handled one at a time, for five seconds at most"
            )
        return self._over_at is not None and now < self._over_at
