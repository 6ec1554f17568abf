"""Events in a circle: offset n lives in slot n % size, until that slot is needed."""

from __future__ import annotations

from bisect import bisect_left
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stowq.bus._event import Event

if TYPE_CHECKING:
    from stowq._backend.queue import Place

T = TypeVar("T")


class Slots(Generic[T]):
    def __init__(self) -> None:
        self.slots: list[Any] = []
        """Grows up to `size` as events come."""
        self.size = 1
        self.tail = 0
        self._first = 0

    @property
    def head(self) -> int:
        return max(self._first, self.tail - self.size)

    def between(self, start: int, end: int) -> list[Event[T]]:
        first, count = start % self.size, end - start
        events = self.slots[first : first + count]
        return events + self.slots[: count - len(events)]

    def _resize(self, size: int) -> None:
        if size != self.size:
            self._first = max(self.head, self.tail - size)
            events = self.between(self._first, self.tail)
            self.slots, self.size = [None] * min(size, self.tail), size
            for event in events:
                self.slots[event.offset % size] = event

    def _locate(self, place: Place) -> int:
        head = self.head
        if isinstance(place, datetime):
            kept = range(head, self.tail)
            return head + bisect_left(
                kept, place, key=lambda n: self.slots[n % self.size].timestamp
            )
        if isinstance(place, str):
            return head if place == "earliest" else self.tail
        return min(max(place, head), self.tail)
