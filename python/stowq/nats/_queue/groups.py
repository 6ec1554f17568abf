"""A queue's groups: making, moving and removing them, and counting their messages by state."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from secrets import token_hex
from typing import NamedTuple

from stowq._backend.front.arguments import now
from stowq._errors import LeaseLost, NotFound, Unsupported
from stowq._units import Place
from stowq.nats._client.connection import status
from stowq.nats._client.pulls import pages
from stowq.nats._client.stream import NO_CONSUMER, Span, allowing
from stowq.nats._queue import wire
from stowq.nats._queue.ledger import ConsumerState, Ledger, consumer_name
from stowq.nats._queue.storage import DEFAULT_GROUP, Group, Manifest, Storage, in_lane


@dataclass
class GroupStats:
    """The state of every message in a group, from the stream, the consumer and the metadata.

    These are read one after another, so the counts are exact only while nothing changes.
    """

    ledger: Ledger | None
    """None for the default group while no reader has made it."""
    span: Span
    consumer: ConsumerState
    passed_over: set[int] = field(default_factory=set)
    """Undelivered sequences that are not simply ready."""
    waiting: dict[int, int] = field(default_factory=dict)
    """By position, since when each of the other ready messages has waited."""
    delayed: dict[int, int] = field(default_factory=dict)
    """By position, when each is due."""
    expired: set[int] = field(default_factory=set)
    """Positions that are past their expiry, and that no reader has yet settled."""
    returned: dict[int, int] = field(default_factory=dict)
    """By position, the priority of each that was delivered, and now waits to be so again."""
    unstarted: set[int] = field(default_factory=set)
    """Of the waiting and the delayed, those that have had no attempt."""
    in_flight: int = 0
    abandoned: int = 0
    """Held by readers that are gone. They count as ready, and are so once `ack_wait` has passed."""
    dead: int = 0
    dead_bytes: int = 0

    @property
    def ready(self) -> int:
        undelivered = max(self.span.end - 1 - self.consumer.cursor - len(self.passed_over), 0)
        return undelivered + len(self.waiting) + self.abandoned

    @property
    def unsettled(self) -> int:
        return self.ready + len(self.delayed) + self.in_flight

    @property
    def redeliveries(self) -> dict[int, int]:
        """The part of `waiting` that the server has delivered before."""
        return {at: since for at, since in self.waiting.items() if at in self.returned}


class _Timing(NamedTuple):
    """What decides the state of a waiting message. A time of 0 is none."""

    stored: int
    due: int
    expires: int


class _StatsCache:
    """Counts a group's messages. Those with a delay or an expiry are read once, and remembered."""

    def __init__(self, storage: Storage, ledger: Ledger | None) -> None:
        self.ledger = ledger
        self._storage = storage
        self._lock = asyncio.Lock()
        self._later: dict[int, tuple[int, _Timing | None]] = {}
        """By sequence, the priority and timing of undelivered ones. A placeholder has no timing."""
        self._later_end = 1
        self._lanes = storage.lanes

    async def take(self) -> GroupStats:
        async with self._lock:
            storage, ledger = self._storage, self.ledger
            consumer = await ledger.consumer_state() if ledger else None
            span = await storage.stream.span()
            first = max(span.first, storage.manifest.unclaimed)
            counts = GroupStats(ledger, span, consumer or ConsumerState(first - 1, 0, first))
            await self._read_later(counts.consumer, span.end)
            with_metadata = await self._count_metadata(ledger, counts) if ledger else set()
            moment = now()
            for seq, (_, timing) in self._later.items():
                if seq < span.end:
                    counts.passed_over.add(seq)
                    if timing and seq not in with_metadata:
                        self._add_waiting(counts, seq, timing, 0, moment)
            # If no reader answers, the holders are dead, and the server has yet to notice.
            if ledger and counts.in_flight:
                question = (ledger.holders_subject, b"", None)
                [reply] = await storage.connection.request_once([question])
                if reply is None or status(reply):
                    counts.in_flight, counts.abandoned = 0, counts.in_flight
            return counts

    async def _read_later(self, consumer: ConsumerState, end: int) -> None:
        storage, later = self._storage, self._later
        cursors = {priority: consumer.lane(priority).cursor for priority in storage.lanes}
        # What was read before a lane was known may have passed over that lane's messages.
        lanes = list(consumer.lanes) or storage.lanes
        start = max(self._later_end if lanes == self._lanes else 1, consumer.next)
        for subject in storage.later_subjects() if start < end else ():
            async for page in pages(storage.stream, subject, start, bodies=False):
                for stored in page:
                    headers = stored.headers
                    timing = _Timing(stored.time, wire.due(headers), wire.expires(headers))
                    priority = wire.lane(stored.subject)
                    later[stored.seq] = priority, None if wire.redrive(headers) else timing
        self._later = {seq: it for seq, it in later.items() if seq > cursors.get(it[0], 0)}
        self._later_end, self._lanes = end, lanes

    def _add_waiting(
        self, counts: GroupStats, position: int, timing: _Timing, attempts: int, moment: int
    ) -> None:
        if 0 < timing.expires <= moment:
            counts.expired.add(position)
            if not self._storage.holds_jobs:
                return
        if not attempts:
            counts.unstarted.add(position)
        if timing.due > moment:
            counts.delayed[position] = timing.due
        else:
            counts.waiting[position] = max(timing.stored, timing.due)

    async def _count_metadata(self, ledger: Ledger, counts: GroupStats) -> set[int]:
        entries, moment, with_metadata = await ledger.metadata.all(), now(), set()
        for position, _, meta, _ in entries:
            if meta and meta.state == "dead":
                counts.dead += 1
                counts.dead_bytes += meta.size
            elif meta and meta.generation == ledger.generation:
                cursor, _, floor = counts.consumer.lane(meta.priority)
                if meta.seq > cursor:
                    counts.passed_over.add(meta.seq)
                    with_metadata.add(meta.seq)
                if meta.state == "waiting" and meta.seq >= floor:
                    timing = _Timing(meta.time, meta.due, meta.expires)
                    attempts = meta.attempts or int(meta.copy is not None)
                    self._add_waiting(counts, position, timing, attempts, moment)
                    if meta.seq <= cursor:
                        counts.returned[position] = meta.priority
        counts.in_flight = max(counts.consumer.pending - len(counts.returned), 0)
        return with_metadata


class Groups:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._ledgers: dict[str, Ledger] = {}
        self._caches: dict[str | None, _StatsCache] = {}

    def known(self, name: str) -> Ledger:
        """By the manifest as last read."""
        if name not in self.storage.manifest.groups:
            self._ledgers.pop(name, None)
            self._caches.pop(name, None)
        group, ledger = self.entry(self.storage.manifest, name), self._ledgers.get(name)
        if ledger is None or ledger.consumer != consumer_name(name, group):
            ledger = self._ledgers[name] = Ledger(self.storage, name, group)
        return ledger

    async def find(self, name: str) -> Ledger | None:
        """None for the default group while no reader has made it."""
        if name not in (await self.storage.refresh()).groups and name == DEFAULT_GROUP:
            return None
        return self.known(name)

    async def get(self, name: str) -> Ledger:
        """The default group is made if it is missing."""
        return await self.find(name) or await self.for_reader(name)

    async def all(self) -> list[Ledger]:
        return [self.known(name) for name in (await self.storage.refresh()).groups]

    async def views(self) -> list[Ledger | None]:
        """The groups that a limit binds: every group, or else the one that is yet to be made."""
        return [*await self.all()] or [None]

    async def stats_of(self, name: str) -> GroupStats:
        while True:
            with suppress(LeaseLost):  # A seek has come in between.
                return await self.stats(await self.find(name))

    async def stats(self, ledger: Ledger | None) -> GroupStats:
        name = ledger.name if ledger else None
        if name not in self._caches or self._caches[name].ledger is not ledger:
            self._caches[name] = _StatsCache(self.storage, ledger)
        return await self._caches[name].take()

    async def untouched(self, counts: GroupStats, limit: int, start: int = 0) -> list[int]:
        """The first ready positions from `start` on that were never delivered or delayed."""
        if counts.consumer.lanes:
            found = await self._scan_lanes(counts, self.storage.now_subject, start, limit, inf)
            return [seq for seq, _ in found]
        sequences = range(max(start, counts.consumer.next), counts.span.end)
        return list(islice((seq for seq in sequences if seq not in counts.passed_over), limit))

    async def undelivered(
        self, counts: GroupStats, limit: float = inf, below: float = inf
    ) -> list[tuple[int, int]]:
        """The first sequences that the server has yet to deliver, each with its priority."""
        if counts.consumer.lanes:
            return await self._scan_lanes(
                counts, self.storage.subjects, 0, limit, below, skips=False
            )
        first = counts.consumer.next
        return [(seq, 0) for seq in range(first, int(min(counts.span.end, below, first + limit)))]

    async def _scan_lanes(
        self,
        counts: GroupStats,
        subject: str,
        start: int,
        limit: float,
        below: float,
        *,
        skips: bool = True,
    ) -> list[tuple[int, int]]:
        found, end = list[tuple[int, int]](), min(counts.span.end, below)
        skipped = counts.passed_over if skips else ()
        for priority, lane in sorted(counts.consumer.lanes.items(), key=lambda it: it[1].cursor):
            if (first := max(start, lane.cursor + 1)) >= end:
                break
            scan = pages(self.storage.stream, in_lane(subject, priority), first, bodies=False)
            more: list[tuple[int, int]] = []
            async with aclosing(scan):
                async for page in scan:
                    more += [
                        (e.seq, priority) for e in page if e.seq < end and e.seq not in skipped
                    ]
                    if len(more) >= limit or page[-1].seq >= end:
                        break
            found = sorted(found + more)
            if len(found) >= limit:
                del found[int(limit) :]
                end = found[-1][0] if found else 0
        return found

    async def for_reader(self, name: str) -> Ledger:
        """A missing group is made, unless messages have been settled without it."""
        if name not in (await self.storage.refresh()).groups:
            others = [each for each in await self.all() if each.name != name]
            passed = any([each.passed(await each.consumer_state()) for each in others])
            has_missed = passed or self.storage.manifest.pruned
            # Another process may just have made this very group, and settled messages in it.
            if has_missed and name not in (await self.storage.refresh()).groups:
                raise NotFound(
                    f"{self.storage.address} has no group {name!r}, and a new one might have "
                    "missed settled messages: name it in groups= from the start, or call add_group"
                )
        return await self.add(name, "earliest")

    async def add(self, name: str, start: Place, *, private: bool = False) -> Ledger:
        if name not in (await self.storage.refresh()).groups:
            position, id = await self.storage.locate(start), token_hex(6)
            await self.storage.change(
                lambda manifest: manifest.groups.setdefault(
                    name, Group(id, max(position, manifest.floor), private=private)
                )
            )
        ledger = self.known(name)
        await ledger.consumer_state()
        return ledger

    async def remove(self, name: str) -> None:
        await self.storage.refresh()
        ledger = self.known(name)
        floor = 1
        if self.storage.limits.retry_room:  # It is a topic, whose kept events must not fill it.
            with suppress(LeaseLost):
                floor = (await ledger.consumer_state()).floor

        def pop(manifest: Manifest) -> None:
            if manifest.groups.pop(name, None) and not manifest.groups:
                manifest.settled = floor

        await self.storage.change(pop)
        await self._delete_consumers(ledger)
        prefix, stream = self.storage.bucket.prefix, self.storage.bucket.stream
        await stream.api.purge_stream(stream.name, subject=f"{prefix}group.{ledger.id}.>")

    async def set_paused(self, name: str, paused: bool) -> None:
        await self.get(name)
        await self.storage.change(lambda it: setattr(self.entry(it, name), "paused", paused))

    async def seek(self, name: str, to: Place) -> None:
        old = await self.get(name)
        counts = await self.stats(old)
        if counts.in_flight:
            raise Unsupported(
                f"on NATS a seek makes the group's consumer anew, and readers of {name!r} hold "
                f"{counts.in_flight} messages of the old one: settle them or stop the readers first"
            )
        position = await self.storage.locate(to)

        def move(manifest: Manifest) -> None:
            group = self.entry(manifest, name)
            if (group.id, group.generation) == (old.id, old.generation):
                start, passed = max(position, manifest.floor), old.passed(counts.consumer)
                manifest.groups[name] = Group(
                    group.id, start, group.generation + 1, passed, group.paused, group.private
                )

        await self.storage.change(move)
        start = self.known(name).start
        dead = [e for e in await old.dead() if e.meta and e.meta.generation <= old.generation]
        await old.metadata.delete([each for each in dead if each.position >= start])
        await self.known(name).consumer_state()
        await self._delete_consumers(old)

    async def _delete_consumers(self, ledger: Ledger) -> None:
        for priority in self.storage.lanes:
            await self.delete_consumer(ledger.consumer_of(priority))

    async def delete_consumer(self, consumer: str) -> None:
        with allowing(NO_CONSUMER):
            await self.storage.stream.api.delete_consumer(self.storage.stream.name, consumer)

    def entry(self, manifest: Manifest, name: str) -> Group:
        if name not in manifest.groups:
            raise NotFound(f"{self.storage.address} has no group {name!r}")
        return manifest.groups[name]
