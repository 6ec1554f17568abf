"""Handing out alone a message that may kill its holder, for as long as others can wait."""

from __future__ import annotations

from typing import NamedTuple

from stowq._queue.poison import Permit, QuarantineClock
from stowq.nats._deliveries import Delivery
from stowq.nats._holds import Holds


class Turns:
    """Lets the readers of a bus, which must keep order, begin their suspects one at a time.

    Once isolation is over, only one on its last attempt is kept from the others: see `Permit`.
    """

    def __init__(self, place: str) -> None:
        self._isolation = QuarantineClock(place)
        self._begun: list[_Begun] = []
        self._waiting: set[Holds] = set()

    def keeps_waiting(self, holds: Holds, wanted: Delivery | None, attempts: int | None) -> bool:
        """Whether a reader must wait to begin `wanted`. With None it says that it does not wait."""
        isolation, is_apart = self._isolation, False
        self._waiting.discard(holds)
        if wanted and wanted.unbegun and wanted.is_poison:
            isolation.note_poison()
            if beside := self._held_beside(wanted):
                self._waiting.add(holds)
                is_last = _is_last(wanted, attempts)
                is_apart = any(each.turn.keeps_out(exclusive=is_last) for each in beside)
        if not isolation.is_over:
            isolation.note_waiting(bool(self._waiting))
        return holds in self._waiting and (is_apart or not isolation.is_over)

    async def begin(self, holds: Holds, delivery: Delivery, attempts: int | None) -> None:
        if delivery.is_poison:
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
