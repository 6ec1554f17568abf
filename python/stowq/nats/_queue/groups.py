"""A queue's groups: making, moving and removing them, and counting their messages by state."""

import asyncio
import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex

from stowq._backend.front.arguments import now
from stowq._errors import LeaseLost, NotFound, Unsupported
from stowq._units import Place
from stowq.nats._client.connection import status
from stowq.nats._client.pulls import pages
from stowq.nats._client.stream import NO_CONSUMER, Span, allowing
from stowq.nats._queue import wire
from stowq.nats._queue.ledger import ConsumerState, Ledger, consumer_name
from stowq.nats._queue.storage import DEFAULT_GROUP, Group, Manifest, Storage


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
        undelivered = max(self.span.end - 1 - self.consumer.cursor - len(self.passed_over), 0)
        return undelivered + len(self.waiting) + self.abandoned

    @property
    def unsettled(self) -> int:
        return self.ready + len(self.delayed) + self.in_flight

    def untouched(self, start: int = 0) -> Iterator[int]:
        """The ready positions that have never been delivered or delayed."""
        sequences = range(max(start, self.consumer.cursor + 1), self.span.end)
        return (seq for seq in sequences if seq not in self.passed_over)

    def ready_positions(self, start: int = 0) -> Iterator[int]:
        return heapq.merge(self.untouched(start), sorted(at for at in self.waiting if at >= start))

    def add_waiting(self, position: int, stored: int, due: int, moment: int) -> None:
        if due > moment:
            self.delayed[position] = due
        else:
            self.waiting[position] = max(stored, due)


class _StatsCache:
    """Counts a group's messages, and remembers the delayed ones, which need reading only once."""

    def __init__(self, storage: Storage, ledger: Ledger | None) -> None:
        self.ledger = ledger
        self._storage = storage
        self._lock = asyncio.Lock()
        self._later: dict[int, int | None] = {}
        """Past the cursor: when each delayed message is due, and None for a placeholder."""
        self._later_end = 1

    async def take(self) -> GroupStats:
        async with self._lock:
            storage, ledger = self._storage, self.ledger
            consumer = await ledger.consumer_state() if ledger else None
            span = await storage.stream.span()
            first = max(span.first, storage.manifest.unclaimed)
            counts = GroupStats(ledger, span, consumer or ConsumerState(first - 1, 0, first))
            await self._read_later(counts.consumer.cursor, span.end)
            with_metadata = await self._count_metadata(ledger, counts) if ledger else set()
            moment = now()
            for seq, due in self._later.items():
                if counts.consumer.cursor < seq < span.end:
                    counts.passed_over.add(seq)
                    if due is not None and seq not in with_metadata:
                        counts.add_waiting(seq, 0, due, moment)
            # If no reader answers, the holders are dead, and the server has yet to notice.
            if ledger and counts.in_flight:
                question = (ledger.holders_subject, b"", None)
                [reply] = await storage.connection.request_once([question])
                if reply is None or status(reply):
                    counts.in_flight, counts.abandoned = 0, counts.in_flight
            return counts

    async def _read_later(self, cursor: int, end: int) -> None:
        storage, start = self._storage, max(self._later_end, cursor + 1)
        self._later = {seq: due for seq, due in self._later.items() if seq > cursor}
        if start < end:
            async for page in pages(storage.stream, storage.later_subject, start, bodies=False):
                for stored in page:
                    due = wire.due(stored.headers) or stored.time
                    self._later[stored.seq] = None if wire.redrive(stored.headers) else due
        self._later_end = end

    @staticmethod
    async def _count_metadata(ledger: Ledger, counts: GroupStats) -> set[int]:
        cursor, in_flight, floor = counts.consumer
        entries, moment, with_metadata = await ledger.metadata.all(), now(), set()
        for position, _, meta, _ in entries:
            if meta and meta.state == "dead":
                counts.dead += 1
                counts.dead_bytes += meta.size
            elif meta and meta.generation == ledger.generation and meta.seq >= floor:
                if meta.seq > cursor:
                    counts.passed_over.add(meta.seq)
                    with_metadata.add(meta.seq)
                if meta.state == "waiting":
                    counts.add_waiting(position, meta.time, meta.due, moment)
                    in_flight -= meta.seq <= cursor
        counts.in_flight = max(in_flight, 0)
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
        await self.delete_consumer(ledger.consumer)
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
        await self.delete_consumer(old.consumer)

    async def delete_consumer(self, consumer: str) -> None:
        with allowing(NO_CONSUMER):
            await self.storage.stream.api.delete_consumer(self.storage.stream.name, consumer)

    def entry(self, manifest: Manifest, name: str) -> Group:
        if name not in manifest.groups:
            raise NotFound(f"{self.storage.address} has no group {name!r}")
        return manifest.groups[name]
