"""Handing out alone a message that may kill its holder, for as long as others can wait."""

from __future__ import annotations

from math import inf
from time import monotonic

from stowq.nats._deliveries import Delivery
from stowq.nats._link import log

_SUSPECT_SILENCES = 2
# With the round trips that end it, the wait stays under five seconds.
_ALLOWANCE = 4.5
# Suspects that come after this long with none are a new case, with a new allowance.
_QUIET = 60.0


class Isolation:
    """How long one reader's isolating has kept its callers waiting."""

    def __init__(self, place: str, enabled: bool) -> None:
        self._place = place
        self._enabled = enabled
        self._spent = 0.0
        self._waiting_since: float | None = None
        self._seen_at = -inf

    @property
    def is_over(self) -> bool:
        return self._spent >= _ALLOWANCE

    @property
    def ends_at(self) -> float:
        """When the allowance is spent, if the present wait goes on."""
        since = self._waiting_since
        return inf if since is None else since + _ALLOWANCE - self._spent

    def is_suspect(self, delivery: Delivery) -> bool:
        return self._enabled and delivery.silences >= _SUSPECT_SILENCES

    def applies_to(self, delivery: Delivery) -> bool:
        return self.is_suspect(delivery) and not self.is_over

    def note_suspect(self) -> None:
        if monotonic() > self._seen_at + _QUIET:
            self._spent = 0
            log.warning(
                "%s has messages whose holders died twice, and hands them out alone", self._place
            )
        self._seen_at = monotonic()

    def note_waiting(self, waiting: bool) -> None:
        """Whether a caller is kept waiting from now on."""
        moment = monotonic()
        if self._waiting_since is not None:
            self._spent += moment - self._waiting_since
            if self.is_over:
                log.warning(
                    "%s has held up other messages for %g s, and hands out no more alone",
                    self._place,
                    _ALLOWANCE,
                )
        self._waiting_since = moment if waiting and not self.is_over else None
