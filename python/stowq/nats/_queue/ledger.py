"""One generation of one group: its JetStream consumers, and what JetStream does not keep for it.

That is a message's attempts and failures, and that it is dead or cancelled. Only a message that is
out of the ordinary has such metadata. Every change to it is a compare-and-set, which is how a
holder, a canceller and the next holder agree.
"""

import asyncio
import heapq
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import compress
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from nats.js.api import ConsumerConfig, DeliverPolicy

from stowq._backend.front.arguments import now
from stowq._errors import LeaseLost
from stowq.nats._client.bucket import Bucket, Write
from stowq.nats._client.connection import Headers
from stowq.nats._client.pulls import Inbox, fetch, pages
from stowq.nats._client.stream import NO_CONSUMER, Stored, allowing
from stowq.nats._queue.storage import Group, Storage, in_lane

# "cancelled" has yet to be delivered and thrown away, and "gone" has been.
State: TypeAlias = Literal["waiting", "held", "dead", "cancelled", "gone"]

_TOMBSTONE_LIFE = 120
"""Seconds for which the tombstone of deleted metadata stays, so that other processes see it."""

_HEADER = "Stowq-Note"
_DELETED = {"KV-Operation": "DEL"}
_MAX_ERROR = 2_000
_MAX_TRACEBACK = 8_000
_MAX_FAILURES = 100
_MAX_FAILURE_BYTES = 128 << 10
_CONSUMER_EXISTS = (10013, 10105)
_MAX_WAITING_PULLS = 65_536


class Metadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part that `stats` needs. It is a header, so that a scan can leave the rest behind."""

    state: State
    generation: int
    seq: int
    """The position, except for a retried dead letter, where it is that of its placeholder."""
    time: int = 0
    due: int = 0
    attempts: int = 0
    deaths: int = msgspec.field(default=0, name="silences")
    """Holders that neither settled it nor gave it back."""
    reply: str = ""
    """Where to ack it while it waits."""
    copy: int | None = None
    """Names its body's copy in the bucket. A dead letter has one, so the stream can be purged."""
    size: int = 0
    shared: bool = False
    """It is held beside another poison message, so a death would not show the culprit."""
    prefetched: bool = msgspec.field(default=False, name="unbegun")
    """It is held, but no caller has had it, so its holder's death would spend no attempt."""
    priority: int = 0
    expires: int = 0
    """0 if it never does, as after an attempt."""


class Failed(NamedTuple):
    time: int
    error: str
    traceback: str | None


class Detail(msgspec.Struct, frozen=True, omit_defaults=True):
    failures: tuple[Failed, ...] = ()
    headers: Headers | None = None
    """The message's headers, if its body has a copy."""


class MetadataEntry(NamedTuple):
    """A position's metadata, if it has any, and the revision over which to write the next."""

    position: int
    revision: int = 0
    meta: Metadata | None = None
    detail: Detail = Detail()

    @property
    def state(self) -> State | None:
        return self.meta.state if self.meta else None


def failure(error: str, traceback: str | None = None) -> Failed:
    """One that happens now, cut to a size that can be stored."""
    traceback = traceback and _storable(traceback[-_MAX_TRACEBACK:])
    return Failed(now(), _storable(error[:_MAX_ERROR]), traceback)


class MetadataStore:
    """The metadata of one group."""

    def __init__(self, bucket: Bucket, group_id: str) -> None:
        self._bucket = bucket
        self._id = group_id
        self._subjects = f"{bucket.prefix}group.{group_id}.note.*"
        self._lock = asyncio.Lock()
        self._cache: dict[int, MetadataEntry] = {}
        self._next = 1
        self._cached_at = 0.0

    async def read(self, positions: Sequence[int]) -> list[MetadataEntry]:
        found = await self._bucket.read_many(list(map(self._key, positions)))
        pairs = zip(positions, found, strict=True)
        return [_entry(each, detailed=True) if each else MetadataEntry(at) for at, each in pairs]

    async def write(self, entries: Iterable[MetadataEntry]) -> list[int | None]:
        """The new revisions, and None where another change came first."""
        return await self._bucket.write_many(list(map(self._write, entries)))

    async def delete(self, entries: Sequence[MetadataEntry]) -> int:
        """Delete those that are unchanged, with their copies, and return how many that was."""
        done = await self.write(each._replace(meta=None) for each in entries)
        await self.erase_copies(deleted := list(compress(entries, done)))
        return len(deleted)

    async def read_copies(self, entries: Iterable[MetadataEntry]) -> dict[int, Stored]:
        """By position, the copies that `entries` name, as far as they exist."""
        keys = {
            at: self._copy_key(at, meta.copy)
            for at, _, meta, _ in entries
            if meta and meta.copy is not None
        }
        copies = await self._bucket.read_many(list(keys.values()))
        return {at: copy for at, copy in zip(keys, copies, strict=True) if copy}

    async def write_copies(self, copies: Sequence[tuple[int, int, bytes]]) -> None:
        await self._bucket.write_many([Write(self._copy_key(p, n), body) for p, n, body in copies])

    async def erase_copies(self, entries: Iterable[MetadataEntry]) -> None:
        copies = await self.read_copies(entries)
        await self._bucket.stream.delete([each.seq for each in copies.values()])

    async def all(self) -> list[MetadataEntry]:
        """With no details, and in no order. Only what has changed since the last call is read."""
        async with self._lock:
            asked = monotonic()
            if asked - self._cached_at > _TOMBSTONE_LIFE / 2:
                self._cache, self._next = {}, 1
            async for page in pages(self._bucket.stream, self._subjects, self._next, bodies=False):
                for entry in map(_entry, page):
                    if entry.meta:
                        self._cache[entry.position] = entry
                    else:
                        self._cache.pop(entry.position, None)
                self._next = page[-1].seq + 1
            self._cached_at = asked
            return list(self._cache.values())

    async def collect_garbage(self, floor: int, generation: int) -> None:
        """Remove old tombstones, and old metadata on messages that the group has passed."""
        old = ((await self._bucket.clock())() - _TOMBSTONE_LIFE) * 1e6
        async with aclosing(pages(self._bucket.stream, self._subjects, bodies=False)) as scan:
            async for page in scan:
                aged = [_entry(stored) for stored in page if stored.time < old]
                await self._bucket.stream.delete([each.revision for each in aged if not each.meta])
                passed = [
                    each
                    for each in aged
                    if (meta := each.meta) and meta.state != "dead"
                    if meta.seq < floor or meta.generation < generation
                ]
                await self.delete(passed)
                if page[-1].time >= old:
                    break

    def _key(self, position: int) -> str:
        return f"group.{self._id}.note.{position}"

    def _copy_key(self, position: int, copy: int) -> str:
        return f"group.{self._id}.copy.{position}.{copy}"

    def _write(self, entry: MetadataEntry) -> Write:
        position, over, meta, detail = entry
        if meta is None:
            return Write(self._key(position), b"", over, _DELETED)
        room = min(_MAX_FAILURE_BYTES, self._bucket.connection.max_payload // 4)
        header = {_HEADER: msgspec.json.encode(meta).decode()}
        return Write(self._key(position), msgspec.json.encode(_trimmed(detail, room)), over, header)


def _trimmed(detail: Detail, room: int) -> Detail:
    """The oldest tracebacks go first, and then the oldest failures."""
    failures = list(detail.failures[-_MAX_FAILURES:])
    for index, each in enumerate(failures):
        if len(msgspec.json.encode(failures)) <= room:
            break
        failures[index] = each._replace(traceback=None)
    while failures and len(msgspec.json.encode(failures)) > room:
        del failures[0]
    return Detail(tuple(failures), detail.headers)


def _entry(stored: Stored, *, detailed: bool = False) -> MetadataEntry:
    position = int(stored.subject.rpartition(".")[2])
    if "KV-Operation" in stored.headers:
        return MetadataEntry(position, stored.seq)
    meta = msgspec.json.decode(stored.headers[_HEADER], type=Metadata)
    if not detailed:
        return MetadataEntry(position, stored.seq, meta)
    return MetadataEntry(position, stored.seq, meta, msgspec.json.decode(stored.body, type=Detail))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


class LaneState(NamedTuple):
    """Where one consumer is, among the messages of its priority."""

    cursor: int
    """It has delivered all up to this sequence, and none past it."""
    pending: int
    """Delivered and not acked: held, or waiting to be delivered again."""
    floor: int
    """All below is acked."""


class ConsumerState(NamedTuple):
    """Where a group's consumers are, taken together."""

    cursor: int
    """The stream's last sequence, less what is undelivered. With one lane, that lane's cursor."""
    pending: int
    floor: int
    lanes: Mapping[int, LaneState] = {}
    """By priority. It is empty while there is only priority 0."""

    def lane(self, priority: int) -> LaneState:
        return self.lanes.get(priority) or LaneState(self.cursor, self.pending, self.floor)

    @property
    def next(self) -> int:
        """All below has been delivered."""
        return min((lane.cursor for lane in self.lanes.values()), default=self.cursor) + 1


class Counters(msgspec.Struct):
    dead_lettered: int = 0
    dropped: int = 0
    expired: int = 0
    discarded: int = 0
    """Acks that were no reader's: of the dead, cancelled, dropped, expired or another group's."""
    crowded_out: int = 0
    """The highest position that was dropped to make room."""


def consumer_name(name: str, group: Group) -> str:
    return f"{name.replace('.', '=')}_{group.id}_{group.generation}"


class Ledger:
    """A seek makes a new one. Its calls raise `LeaseLost` once it is not the current one."""

    def __init__(self, storage: Storage, name: str, group: Group) -> None:
        self.storage = storage
        self.name = name
        self.id = group.id
        self.generation = group.generation
        self.start = group.start
        self.passed_before = group.passed
        self.consumer = consumer_name(name, group)
        self.holders_subject = f"stowq-holders.{group.id}"
        self.metadata = MetadataStore(storage.bucket, group.id)
        self._counters_key = f"group.{group.id}.tally"

    @property
    def group(self) -> Group | None:
        """As last read. None if the group has since been removed, or moved by `seek`."""
        group = self.storage.manifest.groups.get(self.name)
        is_same = group and group.id == self.id and group.generation == self.generation
        return group if is_same else None

    def current(self, entry: MetadataEntry) -> Metadata | None:
        """Its metadata. Of that from before a seek, only dead letters below its target count."""
        is_kept = entry.state == "dead" and entry.position < self.start
        meta = entry.meta
        return meta if meta and (meta.generation == self.generation or is_kept) else None

    def consumer_of(self, priority: int) -> str:
        return f"{self.consumer}_p{priority}" if priority else self.consumer

    def lane_of(self, consumer: str) -> int | None:
        """None unless `consumer` is one of this ledger's."""
        if consumer == self.consumer:
            return 0
        name, _, priority = consumer.rpartition("_p")
        return int(priority) if name == self.consumer else None

    async def consumer_state(self) -> ConsumerState:
        """Of the lanes that the manifest had when it was last read."""
        storage = self.storage
        if not storage.manifest.priorities:
            return ConsumerState(*await self.lane_state(0))
        end = (await storage.stream.span()).end
        await storage.refresh()  # Now it lists the lane of every message below `end`.
        priorities, lanes, undelivered = storage.lanes, {}, 0
        infos = await asyncio.gather(*map(self._info, priorities))
        states = dict(zip(priorities, map(self._lane_state, infos), strict=True))
        # A consumer stops at its own last message. An idle one must not hold the floor down.
        heads = await self._first_from({p: each.cursor + 1 for p, each in states.items()}, end)
        unacked = {p: each.floor for p, each in states.items() if each.pending}
        floors = heads | await self._first_from(unacked, end)
        for (priority, state), info in zip(states.items(), infos, strict=True):
            cursor = max(heads[priority] - 1, state.cursor)
            lanes[priority] = LaneState(cursor, state.pending, floors[priority])
            undelivered += max(info.num_pending, 1) if heads[priority] < end else 0
        pending = sum(each.pending for each in lanes.values())
        return ConsumerState(end - 1 - undelivered, pending, min(floors.values()), lanes)

    async def lane_state(self, priority: int) -> LaneState:
        return self._lane_state(await self._info(priority))

    async def next_in_lane(self, priority: int) -> int | None:
        """The first stored sequence that the lane's consumer has yet to deliver."""
        return await self._next_after(await self.lane_state(priority), priority)

    async def is_settled(self, priority: int) -> bool:
        """Whether the group has finished with all that is stored in the lane."""
        state = await self.lane_state(priority)
        return not state.pending and await self._next_after(state, priority) is None

    async def make_consumer(self, priority: int) -> None:
        await self._info(priority)

    async def _next_after(self, state: LaneState, priority: int) -> int | None:
        end = (await self.storage.stream.span()).end
        if not self.storage.manifest.priorities:
            return state.cursor + 1 if state.cursor + 1 < end else None
        first = (await self._first_from({priority: state.cursor + 1}, end))[priority]
        return first if first < end else None

    async def _first_from(self, starts: Mapping[int, int], end: int) -> dict[int, int]:
        """By priority, the lane's first stored sequence from its start on, or else `end`."""
        queries = {
            priority: {"seq": start, "next_by_subj": in_lane(self.storage.subjects, priority)}
            for priority, start in starts.items()
            if start < end
        }
        found = zip(queries, await self.storage.stream.find(list(queries.values())), strict=True)
        return dict.fromkeys(starts, end) | {p: min(each.seq, end) for p, each in found if each}

    def _lane_state(self, info: Any) -> LaneState:
        cursor = max(info.delivered.stream_seq, self.start - 1)
        pending = info.num_ack_pending
        floor = max(info.ack_floor.stream_seq + 1, self.start) if pending else cursor + 1
        # A floor that leaves no room for what is pending is wrong, and must not guide a purge.
        is_plausible = floor <= cursor + 1 - pending
        return LaneState(cursor, pending, floor if is_plausible else self.start)

    async def keeps_pulls_open(self, priority: int) -> bool:
        """Whether pulls wait at the server, with no new message there for them."""
        info = await self._info(priority)
        return bool(info.num_waiting) and not info.num_pending

    def passed(self, consumer: ConsumerState) -> int:
        """How many messages the group has finished with, ever."""
        return self.passed_before + max(consumer.cursor + 1 - self.start - consumer.pending, 0)

    async def check_current(self) -> None:
        await self.storage.refresh()
        if self.group is None:
            raise LeaseLost(
                f"the group {self.name!r} of {self.storage.address} was moved or removed"
            )

    async def answer(
        self, answers: Sequence[tuple[str, bytes]], retry_for: float | None = None
    ) -> None:
        """Send acks and NAKs, and wait until the server has them."""
        requests = [(reply, body, None) for reply, body in answers]
        await self.storage.connection.request(requests, retry_for, self.check_current)

    async def fetch(self, inbox: Inbox, priority: int, count: int) -> str | None:
        """`pulls.fetch` from one lane."""
        probe = partial(self.keeps_pulls_open, priority)
        return await fetch(inbox, self.consumer_of(priority), count, probe)

    async def ack(self, replies: Iterable[str]) -> None:
        await self.answer([(reply, b"+ACK") for reply in replies])

    async def counters(self) -> Counters:
        return await self.storage.bucket.load(self._counters_key, Counters) or Counters()

    async def count(
        self,
        *,
        dead_lettered: int = 0,
        dropped: int = 0,
        expired: int = 0,
        discarded: int = 0,
        crowded_out: int = 0,
    ) -> None:
        def added(counters: Counters | None) -> Counters:
            counters = counters or Counters()
            counters.dead_lettered += dead_lettered
            counters.dropped += dropped
            counters.expired += expired
            counters.discarded += discarded
            counters.crowded_out = max(counters.crowded_out, crowded_out)
            return counters

        if dead_lettered or dropped or expired or discarded:
            await self.storage.bucket.update(self._counters_key, Counters, added)

    async def dead(self) -> list[MetadataEntry]:
        return [each for each in await self.metadata.all() if each.state == "dead"]

    async def enforce_max_dead(self) -> None:
        if (limit := self.storage.limits.max_dead) is not None:
            dead = await self.dead()
            oldest = heapq.nsmallest(len(dead) - limit, dead)
            await self.count(dropped=await self.metadata.delete(oldest))

    async def _info(self, priority: int) -> Any:
        """The consumer is made here if it is missing, so that a crash leaves no half-made group."""
        stream, consumer = self.storage.stream, self.consumer_of(priority)
        while True:
            with allowing(NO_CONSUMER, *_CONSUMER_EXISTS):
                return await stream.api.consumer_info(stream.name, consumer)
            await self.check_current()
            config = ConsumerConfig(
                durable_name=consumer,
                deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
                opt_start_seq=self.start,
                ack_wait=self.storage.ack_wait,
                # Every NAK counts as a delivery, so attempts are counted in the metadata.
                max_deliver=-1,
                # Delayed messages are pending too, and would starve the ready ones.
                max_ack_pending=-1,
                max_waiting=_MAX_WAITING_PULLS,
                # Even with one lane: on 2.9 any purge makes a consumer with no filter forget all
                # its pending messages, which are then never delivered again.
                filter_subject=in_lane(self.storage.subjects, priority),
            )
            with allowing(NO_CONSUMER, *_CONSUMER_EXISTS):
                return await stream.api.add_consumer(stream.name, config)
            await asyncio.sleep(0.05)  # Another process is making it.
