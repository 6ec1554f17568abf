"""What a compacted ring keeps beyond its slots: each key's newest event.

The ring's lock guards it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import Generic, TypeVar

from stowq.bus._event import Event

T = TypeVar("T")


class Newest(Generic[T]):
    def __init__(self, events: Iterable[Event[T]]) -> None:
        self._offsets: dict[str | None, int] = {}
        # Both are in the order of their offsets.
        self._events: dict[int, Event[T]] = {}
        self._tombstones: OrderedDict[int, Event[T]] = OrderedDict()
        for event in events:
            self.add(event)

    def add(self, event: Event[T]) -> None:
        if event.key is not None:  # One from before the topic was compacted replaces nothing.
            self.remove(self._offsets.get(event.key, -1))
            self._offsets[event.key] = event.offset
        self._events[event.offset] = event
        if event.deleted:
            self._tombstones[event.offset] = event

    def remove(self, offset: int) -> None:
        if (event := self._events.pop(offset, None)) is not None:
            self._offsets.pop(event.key, None)
            self._tombstones.pop(offset, None)

    def between(self, start: int, end: int) -> list[Event[T]]:
        if end - start <= len(self._events):
            return [self._events[n] for n in range(start, end) if n in self._events]
        below = takewhile(lambda event: event.offset < end, self._events.values())
        return [event for event in below if event.offset >= start]

    def tombstones_before(self, time: float) -> list[int]:
        return [
            it.offset for it in takewhile(lambda it: it._time <= time, self._tombstones.values())
        ]

    @property
    def has_tombstones(self) -> bool:
        return bool(self._tombstones)
