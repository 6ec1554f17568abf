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
SUSPECT_DEATHS = 2
_FORGET_AFTER = 600


def deaths(failures: Iterable[Failure]) -> int:
    return sum(each.traceback is None and each.error.startswith("its holder") for each in failures)


class Suspects:
    """Those that one process is handling.

    They go one at a time for `seconds`. After that only one that is taken `apart` is kept from the
    others, as it must be on its last attempt, when a death would make a dead letter of it.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._apart: dict[object, bool] = {}
        self._over_at: float | None = None

    def take(self, holder: object, *, apart: bool) -> bool:
        """Whether `holder` may begin on a suspect now."""
        with self._lock:
            others = [its for each, its in self._apart.items() if each is not holder]
            if others and (self._isolates() or apart or any(others)):
                return False
            self._apart[holder] = apart or self._apart.get(holder, False)
            return True

    def give_up(self, holder: object) -> None:
        if holder in self._apart:
            with self._lock:
                self._apart.pop(holder, None)

    def _isolates(self) -> bool:
        now = monotonic()
        if self._seconds and (self._over_at is None or now >= self._over_at + _FORGET_AFTER):
            self._over_at = now + self._seconds
            log.warning(
                "messages of several queues or partitions were held by processes that died, so "
                "they are handled one at a time, for five seconds at most"
            )
        return self._over_at is not None and now < self._over_at
