"""Quarantine for poison messages, those whose holders keep dying, where one queue cannot do it.

A queue quarantines its own, but knows nothing of other partitions, or of a task's limit on
attempts. Without this, a message that kills its process would take along those that run beside it.
"""

import logging
from collections.abc import Iterable
from math import inf
from time import monotonic

from stowq._os.locks import Mutex
from stowq._reports import Failure

log = logging.getLogger("stowq")

POISON_DEATHS = 2
"""A message is treated as poison once this many of its holders have died."""
QUARANTINE_SECONDS = 4.5
"""As in a queue: the promise is five seconds, and those who wait look only every so often."""
EXCLUSIVE_SECONDS = 60.0
"""A limit, since the poison message that runs may be waiting for the one that it keeps out."""
# Poison that comes after this long with none is a new case, and gets a quarantine of its own.
_RESET_AFTER = 60.0


def deaths(failures: Iterable[Failure]) -> int:
    """How many of a message's failures were the death of its holder."""
    return sum(each.traceback is None and each.error.startswith("its holder") for each in failures)


class QuarantineClock:
    """Adds up how long quarantine in `place` has kept other messages waiting, and logs it."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._spent = 0.0
        self._waiting_since: float | None = None
        self._seen_at = -inf

    @property
    def is_over(self) -> bool:
        """Whether the time was spent at the last `note_waiting`."""
        return self._spent >= QUARANTINE_SECONDS

    @property
    def ends_at(self) -> float:
        """When the time is spent, on the monotonic clock, if the present wait goes on."""
        since = self._waiting_since
        return inf if since is None else since + QUARANTINE_SECONDS - self._spent

    def note_poison(self) -> None:
        """A poison message has turned up. The first after a quiet time resets the clock."""
        if monotonic() > self._seen_at + _RESET_AFTER:
            self._spent, self._waiting_since = 0.0, None
            log.warning(
                "%s has messages whose holders died twice, and hands them out alone, for five "
                "seconds at most",
                self._place,
            )
        self._seen_at = monotonic()

    def note_waiting(self, waiting: bool) -> None:
        """Say whether a message is kept waiting from now on."""
        now = monotonic()
        if self._waiting_since is not None:
            self._spent += now - self._waiting_since
            if self.is_over:
                log.warning(
                    "%s has held up other messages for %g s, and hands out no more alone",
                    self._place,
                    QUARANTINE_SECONDS,
                )
        self._waiting_since = now if waiting and not self.is_over else None


class Permit:
    """Leave for one poison message to be in a handler.

    An `exclusive` one keeps other poison messages out even after the quarantine. A message needs
    that on its last attempt, when a neighbour's crash would make a dead letter of it.
    """

    def __init__(self, *, exclusive: bool) -> None:
        self._exclusive = exclusive
        self._began = monotonic()
        self._is_logged = False

    def keeps_out(self, *, exclusive: bool) -> bool:
        """Whether another poison message must wait, although the quarantine is over."""
        if not (exclusive or self._exclusive) or monotonic() >= self._began + EXCLUSIVE_SECONDS:
            return False
        if not self._is_logged:
            self._is_logged = True
            log.warning(
                "two messages were held by processes that died, and one more death could end "
                "both, so one waits for the other, for a minute at most"
            )
        return True


class Quarantine:
    """The poison messages that one process is handling.

    They go one at a time until `clock` is over. With no clock, only exclusive ones wait.
    """

    def __init__(self, clock: QuarantineClock | None = None) -> None:
        self._clock = clock
        self._mutex = Mutex()
        self._permits: set[Permit] = set()

    def admit(self, *, exclusive: bool) -> Permit | None:
        """A permit to begin on a poison message now, or None if the caller must ask again."""
        with self._mutex:
            if self._permits and self._clock is not None:
                self._clock.note_poison()
                self._clock.note_waiting(True)
                if not self._clock.is_over:
                    return None
            if any(each.keeps_out(exclusive=exclusive) for each in self._permits):
                return None
            self._permits.add(permit := Permit(exclusive=exclusive))
            return permit

    def release(self, permit: Permit) -> None:
        """The message has been settled."""
        with self._mutex:
            self._permits.discard(permit)
