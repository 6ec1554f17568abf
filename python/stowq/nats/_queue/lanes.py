"""A lane is the messages of one priority, with subjects and in each group a consumer of their own.

JetStream delivers a consumer's messages in the order of storing, so a reader gets the most urgent
one by asking the lanes from the highest down. All lanes share one stream, and so one row of
positions. Priority 0 is the only lane until another priority is used.
"""

from math import inf
from time import monotonic

from stowq.nats._queue.ledger import Ledger

# Up to this many, a pull from each lane is cheaper than finding out which are empty.
_FEW_LANES = 3
_RECHECK_SECONDS = 0.25


class Lanes:
    """Which of a group's lanes one reader need ask, so that empty ones cost no round trip each.

    A lane with nothing unsettled stays so until the stream's count of its messages changes.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._storage = ledger.storage
        self._with_consumer = {0}
        self._first = 0
        self._stored: dict[int, int] = {}
        self._settled: dict[int, int] = {}
        """By priority, how many messages were stored when all of them were seen to be settled."""
        self._checked_at: dict[int, float] = {}

    async def with_consumers(self) -> list[int]:
        """All the priorities, highest first, once each has its consumer."""
        priorities = self._storage.lanes
        for priority in set(priorities) - self._with_consumer:
            await self.ledger.make_consumer(priority)
            self._with_consumer.add(priority)
        return priorities

    async def to_ask(self) -> list[int]:
        """The priorities that may have something to deliver, highest first."""
        priorities = await self.with_consumers()
        if len(priorities) <= _FEW_LANES:
            return priorities
        first, self._stored = await self._storage.count_by_lane()
        if first != self._first:  # After a purge the same count may be of other messages.
            self._first, self._settled = first, {}
        return [p for p in priorities if self._stored.get(p, 0) != self._settled.get(p, 0)]

    async def note_empty(self, priority: int) -> None:
        """A pull has found nothing ready. Something may still be held or delayed."""
        is_due = monotonic() >= self._checked_at.get(priority, -inf) + _RECHECK_SECONDS
        if priority in self._stored and is_due:
            if await self.ledger.is_settled(priority):
                self._settled[priority] = self._stored[priority]
            else:
                self._checked_at[priority] = monotonic()
