"""What keeps a key's order for a group when partitions are added.

A key may be in another partition after a growth. So a member reads nothing beyond a growth's fences
until its group has committed all that lies before them, in every partition.
"""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from stowq.bus._layout import Layout
from stowq.bus._listeners import log
from stowq.bus._partitions import Partition

_WARN_AFTER = 10.0


class Barrier:
    def __init__(self, topic: str, partitions: Sequence[Partition[Any]], layout: Layout) -> None:
        self.layout = layout
        self.passed = 0
        """How many growths the group has got past."""
        self._topic = topic
        self._partitions = partitions
        self._waits_at: dict[int, int] = {}
        self._warns_at: float | None = None

    @property
    def is_closed(self) -> bool:
        return self.passed < len(self.layout.growths)

    def end(self, partition: int) -> int | None:
        """The offset from which the partition may not be read yet."""
        return self.layout.fence(self.passed, partition) if self.is_closed else None

    def advance(self, group: str, received: Mapping[int, int]) -> None:
        """Pass what can be passed. Offsets up to those in `received` count as committed."""
        while self.is_closed:
            fences, waits_at = self.layout.growths[self.passed], {}
            for index, (partition, fence) in enumerate(zip(self._partitions, fences, strict=False)):
                first = max(partition.progress(group).committed, received.get(index, -1) + 1)
                if first < fence and partition.count(first, fence):
                    waits_at[index] = first
            if waits_at:
                return self._note_wait(group, waits_at)
            # Or after a power cut a key's old event could come again, and its later one not.
            for partition in self._partitions[: len(fences)]:
                partition.sync_group(group)
            self.passed += 1

    def _note_wait(self, group: str, waits_at: dict[int, int]) -> None:
        if waits_at != self._waits_at:
            self._waits_at, self._warns_at = waits_at, monotonic() + _WARN_AFTER
        elif self._warns_at is not None and monotonic() > self._warns_at:
            self._warns_at = None
            log.warning(
                "group %r of topic %r gets no event from after its partitions were added until it "
                "has committed the earlier ones. It is held up at these partitions and offsets: %s",
                group,
                self._topic,
                waits_at,
            )
