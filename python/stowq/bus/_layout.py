"""How many partitions a topic has, and where in each it got more.

Adding partitions moves keys. So each old partition gets a fence: a write that was routed by the old
count lies before it, or is refused. The fences divide a topic's events into generations, and all of
a key's events of one generation were published before any of the next.
"""

from __future__ import annotations

from typing import NamedTuple

from stowq._backend.bus import Settings

GROWING = "growing"
"""The count that a topic is on its way to. Whoever finds this setting finishes the growth."""
GROWTHS = "growths"
"""For each growth, the offset of the fence in each partition that there was before it."""


class Layout(NamedTuple):
    partitions: int
    growths: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, settings: Settings) -> Layout:
        return cls(settings["partitions"], tuple(map(tuple, settings.get(GROWTHS, ()))))

    def fence(self, growth: int, partition: int) -> int:
        """The partition's first offset after that growth."""
        fences = self.growths[growth]
        return fences[partition] if partition < len(fences) else 0

    def generation(self, partition: int, offset: int) -> int:
        """How many growths came before an event."""
        return sum(offset >= self.fence(growth, partition) for growth in range(len(self.growths)))

    def is_added(self, partition: int) -> bool:
        return bool(self.growths) and partition >= len(self.growths[0])


def grown(settings: Settings, partitions: int, fences: list[int]) -> Settings:
    """`settings` after the growth that left `fences`, unless another process has recorded it."""
    if settings.get(GROWING) != partitions or settings["partitions"] != len(fences):
        return settings
    others = {name: value for name, value in settings.items() if name != GROWING}
    return others | {"partitions": partitions, GROWTHS: [*settings.get(GROWTHS, ()), fences]}
