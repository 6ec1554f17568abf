"""What a ring remembers in order to store a repeat once: dedup ids, and causes.

The ring's lock guards it.
"""

from collections import OrderedDict
from collections.abc import Iterable
from time import monotonic

from stowq.bus._partitions import Causes


class Repeats:
    def __init__(self) -> None:
        self._ids: OrderedDict[str, tuple[int, float]] = OrderedDict()
        """Each id's offset and time, oldest first."""
        self._effects: dict[int, dict[int, dict[int, int]]] = {}
        """By source, the cause's offset, and number."""
        self._names: dict[int, str] = {}
        self._last_offsets: dict[int, int] = {}

    def expire(self, window: float) -> bool:
        """Returns whether any id is left."""
        since = monotonic() - window
        while self._ids and next(iter(self._ids.values()))[1] <= since:
            self._ids.popitem(last=False)
        return bool(self._ids)

    def original(self, dedup_id: str) -> int | None:
        known = self._ids.get(dedup_id)
        return known and known[0]

    def add_id(self, dedup_id: str, offset: int) -> None:
        self._ids[dedup_id] = offset, monotonic()

    def add_effect(self, causes: Causes, number: int, offset: int) -> None:
        self._names[causes.source] = causes.name
        self._last_offsets[causes.source] = max(
            self._last_offsets.get(causes.source, 0), causes.offset
        )
        self._effects.setdefault(causes.source, {}).setdefault(causes.offset, {})[number] = offset

    def effects(self, source: int, offset: int) -> dict[int, int]:
        return self._effects.get(source, {}).get(offset, {})

    def last_offset(self, source: int) -> int | None:
        return self._last_offsets.get(source)

    def sources(self) -> list[tuple[int, str | None, list[int]]]:
        return [(each, self._names[each], list(offsets)) for each, offsets in self._effects.items()]

    def forget(self, causes: Iterable[tuple[int, int]]) -> None:
        for source, offset in causes:
            if (offsets := self._effects.get(source)) is not None:
                offsets.pop(offset, None)
                if not offsets:
                    del self._effects[source], self._names[source], self._last_offsets[source]
