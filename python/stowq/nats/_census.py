"""The state of every message in a group, pieced together from the stream, consumer and notes.

The pieces are read one after another, so the counts are exact only while nothing changes.
"""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from stowq._backend.front.arguments import now
from stowq.nats import _wire
from stowq.nats._ledger import Ledger, Standing
from stowq.nats._link import status
from stowq.nats._scan import pages
from stowq.nats._site import Site
from stowq.nats._stream import Span


@dataclass
class Census:
    span: Span
    standing: Standing
    passed_over: set[int] = field(default_factory=set)
    """Sequences past the cursor that are not simply ready."""
    waiting: dict[int, int] = field(default_factory=dict)
    """By position, since when each of the other ready messages has waited."""
    delayed: dict[int, int] = field(default_factory=dict)
    """By position, when each is due."""
    in_flight: int = 0
    abandoned: int = 0
    """Held by readers that are gone. They count as ready, and are so once `ack_wait` has passed."""
    dead: int = 0
    dead_bytes: int = 0

    @property
    def ready(self) -> int:
        undelivered = max(self.span.end - 1 - self.standing.cursor - len(self.passed_over), 0)
        return undelivered + len(self.waiting) + self.abandoned

    @property
    def unsettled(self) -> int:
        return self.ready + len(self.delayed) + self.in_flight

    def untouched(self, start: int = 0) -> Iterator[int]:
        """The ready positions that have never been delivered or delayed."""
        sequences = range(max(start, self.standing.cursor + 1), self.span.end)
        return (seq for seq in sequences if seq not in self.passed_over)

    def ready_positions(self, start: int = 0) -> Iterator[int]:
        return heapq.merge(self.untouched(start), sorted(at for at in self.waiting if at >= start))

    def place(self, position: int, stored: int, due: int, moment: int) -> None:
        if due > moment:
            self.delayed[position] = due
        else:
            self.waiting[position] = max(stored, due)


class Survey:
    """Takes a group's census, remembering what cannot change. None is a group yet to be made."""

    def __init__(self, site: Site, ledger: Ledger | None) -> None:
        self.ledger = ledger
        self._site = site
        self._lock = asyncio.Lock()
        self._later: dict[int, int | None] = {}
        """Past the cursor: when each delayed message is due, and None for a stand-in."""
        self._later_end = 1

    async def take(self) -> Census:
        async with self._lock:
            site, ledger = self._site, self.ledger
            standing = await ledger.standing() if ledger else None
            span = await site.stream.span()
            first = max(span.first, site.manifest.unclaimed)
            census = Census(span, standing or Standing(first - 1, 0, first))
            await self._read_later(census.standing.cursor, span.end)
            noted = await self._count_notes(ledger, census) if ledger else set()
            moment = now()
            for seq, due in self._later.items():
                if census.standing.cursor < seq < span.end:
                    census.passed_over.add(seq)
                    if due is not None and seq not in noted:
                        census.place(seq, 0, due, moment)
            if ledger and census.in_flight and not await _has_holders(ledger):
                census.in_flight, census.abandoned = 0, census.in_flight
            return census

    async def _read_later(self, cursor: int, end: int) -> None:
        site, start = self._site, max(self._later_end, cursor + 1)
        self._later = {seq: due for seq, due in self._later.items() if seq > cursor}
        if start < end:
            async for page in pages(site.stream, site.later_subject, start, bodies=False):
                for stored in page:
                    due = _wire.due(stored.headers) or stored.time
                    self._later[stored.seq] = None if _wire.again(stored.headers) else due
        self._later_end = end

    @staticmethod
    async def _count_notes(ledger: Ledger, census: Census) -> set[int]:
        cursor, in_flight, floor = census.standing
        notes, moment, noted = await ledger.notes.all(), now(), set()
        for position, (_, note) in notes.items():
            if note.state == "dead":
                census.dead += 1
                census.dead_bytes += note.size
            elif note.generation == ledger.generation and note.seq >= floor:
                if note.seq > cursor:
                    census.passed_over.add(note.seq)
                    noted.add(note.seq)
                if note.state == "waiting":
                    census.place(position, note.time, note.due, moment)
                    in_flight -= note.seq <= cursor
        census.in_flight = max(in_flight, 0)
        return noted


async def _has_holders(ledger: Ledger) -> bool:
    [reply] = await ledger.site.link.ask([(ledger.holders_subject, b"", None)])
    return reply is not None and not status(reply)
