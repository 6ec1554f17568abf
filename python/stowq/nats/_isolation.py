"""Handing out alone a message that may kill its holder, for as long as others can wait."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import NamedTuple

from stowq._queue.poison import Permit
from stowq.nats._deliveries import Delivery
from stowq.nats._holds import Holds
from stowq.nats._link import log

_SUSPECT_SILENCES = 2
# With the round trips that end it, the wait stays under five seconds.
_ALLOWANCE = 4.5
# Suspects that come after this long with none are a new case, with a new allowance.
_QUIET = 60.0


class Isolation:
    """How long isolating has kept callers waiting."""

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


class Turns:
    """Lets the readers of a bus, which must keep order, begin their suspects one at a time.

    Once isolation is over, only one on its last attempt is kept from the others: see `Permit`.
    """

    def __init__(self, place: str) -> None:
        self._isolation = Isolation(place, enabled=True)
        self._begun: list[_Begun] = []
        self._waiting: set[Holds] = set()

    def keeps_waiting(self, holds: Holds, wanted: Delivery | None, attempts: int | None) -> bool:
        """Whether a reader must wait to begin `wanted`. With None it says that it does not wait."""
        isolation, is_apart = self._isolation, False
        self._waiting.discard(holds)
        if wanted and wanted.unbegun and isolation.is_suspect(wanted):
            isolation.note_suspect()
            if beside := self._held_beside(wanted):
                self._waiting.add(holds)
                is_last = _is_last(wanted, attempts)
                is_apart = any(each.turn.keeps_out(exclusive=is_last) for each in beside)
        if not isolation.is_over:
            isolation.note_waiting(bool(self._waiting))
        return holds in self._waiting and (is_apart or not isolation.is_over)

    async def begin(self, holds: Holds, delivery: Delivery, attempts: int | None) -> None:
        if self._isolation.is_suspect(delivery):
            turn = Permit(exclusive=_is_last(delivery, attempts))
            before, begun = self._begun, _Begun(holds, delivery, turn)
            self._begun = [*self._held_beside(delivery), begun]
            # Until the server has heard how the last one ended, a death would count against it.
            for earlier in before:
                await earlier.holds.finish_settling()
        await holds.begin(delivery)

    def _held_beside(self, delivery: Delivery) -> list[_Begun]:
        others = (each for each in self._begun if each.delivery is not delivery)
        return [each for each in others if each.holds.is_held(each.delivery)]


class _Begun(NamedTuple):
    holds: Holds
    delivery: Delivery
    turn: Permit


def _is_last(delivery: Delivery, attempts: int | None) -> bool:
    return attempts is not None and delivery.attempt >= attempts
