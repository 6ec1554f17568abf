"""Storing messages: in order, once each, and within the queue's limits.

From 2.11 on, a busy server refuses single messages of a stream and takes those behind them, which
would then come before the resent ones. An atomic batch, which 2.12 added, is stored whole or not.
A stream with one replica stages each batch in files, so there a chain is tried first.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import ceil, inf
from secrets import token_hex
from time import monotonic

import msgspec

from stowq._errors import Closed, Error, Full, LeaseLost, TooLarge
from stowq._os.waiting import Backoff
from stowq.nats._client.connection import Connection, Replies, Request, header_bytes
from stowq.nats._client.loop import log
from stowq.nats._client.stream import WRONG_SEQUENCE, Json
from stowq.nats._queue import wire
from stowq.nats._queue.gc import GarbageCollector
from stowq.nats._queue.groups import Groups, GroupStats
from stowq.nats._queue.storage import Limits, in_lane
from stowq.nats._queue.wire import Outgoing, own_id

_EXPECTED = "Nats-Expected-Last-Sequence"
_AFTER_ID = "Nats-Expected-Last-Msg-Id"
_NEVER = 2**62
# From this version on, a lone server looks at conditions before it looks at ids.
_CONDITIONS_FIRST = (2, 12)
# To ask whether an id is known: every server refuses this header, but looks at the id first.
_NO_SUCH_ROLLUP = {"Nats-Rollup": "none"}
_ROLLUP_FAILED = 10111
# What a limit, a chain or an alias may add to a message's headers.
_HEADER_RESERVE = 64
_SHORTEST_RETRY = 1

_FIRST_TO_REFUSE = (2, 11)
_LARGEST_BATCH = 1000
"""The server's default for `max_batch_size`."""
_SMALLEST_BATCH, _SMALLEST_BATCH_IN_FILES = 8, 64
"""Fewer go faster one by one."""

_MAX_BATCH_BYTES = 4 << 20
_BATCH_HEADER_BYTES = 96
_HAS_DUPLICATE = 10201

# A purge is costly, so one for room takes an eighth of the stream, if that much is settled.
_PRUNED_SHARE = 8


class _Answer(msgspec.Struct):
    seq: int = 0
    count: int = 0
    error: Json | None = None


_decode = msgspec.json.Decoder(_Answer).decode


@dataclass
class FreeSpace:
    """What there was room for when `last` was the stream's last sequence. Settling only adds."""

    limits: Limits
    last: int
    items: float
    size: float

    def fits(self, items: int, size: int) -> bool:
        return items <= self.items and size <= self.size

    def lack(self, items: int) -> str:
        if items > self.items:
            return f"max_items={self.limits.max_items}"
        return f"max_bytes={self.limits.max_bytes}"

    def use(self, position: int, size: int) -> None:
        if position != self.last + 1:
            return self.lose_to_others(position)
        self.last, self.items, self.size = position, self.items - 1, self.size - size

    def lose_to_others(self, last: int) -> None:
        """Others have stored up to `last`. Their sizes are not known, so bytes need a recount."""
        self.items -= last - self.last
        self.size = inf if self.size == inf else 0
        self.last = last


class Capacity:
    """How much more a queue with limits can take, and making more by the means that it allows."""

    def __init__(self, groups: Groups, collector: GarbageCollector) -> None:
        self._groups = groups
        self._storage = groups.storage
        self._collector = collector
        self._room: FreeSpace | None = None

    def known(self, items: int, size: int) -> FreeSpace | None:
        room = self._room
        is_current = room and room.limits is self._storage.limits
        return room if room and is_current and room.fits(items, size) else None

    async def count(self, items: int, size: int, *, drop: bool) -> FreeSpace:
        """Count afresh. If that is too little, free what may go, and with `drop` the oldest."""
        room, all_counts = await self._count_all()
        has_private = any(each.private for each in self._storage.manifest.groups.values())
        if not room.fits(items, size) and (has_private or room.limits.max_age is not None):
            await self._collector.remove_orphans()
            await self._collector.expire()
            room, all_counts = await self._count_all()
        drop = drop and room.limits.overflow == "drop_oldest"
        while not room.fits(items, size):
            progress = False
            with suppress(LeaseLost):
                if items > room.items:
                    progress = drop and await self._drop_items(all_counts, items)
                else:
                    progress = await self._free_bytes(all_counts, size - room.size, drop)
            if not progress:
                break
            room, all_counts = await self._count_all()
        self._room = room
        return room

    async def _count_all(self) -> tuple[FreeSpace, list[GroupStats]]:
        while True:
            with suppress(LeaseLost):
                views = await self._groups.views()
                all_counts = [await self._groups.stats(ledger) for ledger in views]
                break
        # The first count saw the fewest messages, so this errs towards too little room.
        limits, span = self._storage.limits, all_counts[0].span
        items = (limits.max_items or inf) - max(map(self._load, all_counts))
        size = (limits.max_bytes or inf) - span.size - sum(c.dead_bytes for c in all_counts)
        return FreeSpace(limits, span.end - 1, items, size), all_counts

    def _load(self, counts: GroupStats) -> int:
        """How many of a group's messages count towards `max_items`."""
        limits = self._storage.limits
        load = counts.unsettled - min(len(counts.delayed), limits.retry_room)
        # A topic that drops its oldest is never stopped by events that are held.
        if limits.retry_room and limits.overflow == "drop_oldest":
            load -= counts.in_flight + counts.abandoned
        return load

    async def _drop_items(self, all_counts: list[GroupStats], items: int) -> bool:
        allowed = (self._storage.limits.max_items or 0) - items
        excesses = [(counts, self._load(counts) - allowed) for counts in all_counts]
        if any(excess > counts.ready - counts.abandoned for counts, excess in excesses):
            return False
        return any([await self._drop(counts, excess) for counts, excess in excesses if excess > 0])

    async def _free_bytes(self, all_counts: list[GroupStats], lacking: float, drop: bool) -> bool:
        span = all_counts[0].span
        count = max(ceil(lacking * (span.end - span.first) / max(span.size, 1)), 1)
        share = (span.end - span.first) // _PRUNED_SHARE
        if await self._collector.prune(at_least=max(count, share)):
            return True
        if any([await self._collector.settle_expired(counts) for counts in all_counts]):
            return True
        # Room comes back from the stream's start only, so it is no use dropping behind a message
        # that is held or delayed.
        slowest = [counts for counts in all_counts if counts.consumer.floor <= span.first]
        if not drop or any(counts.in_flight or span.first in counts.delayed for counts in slowest):
            return False
        return any([await self._drop(counts, count) for counts in slowest])

    async def _drop(self, counts: GroupStats, count: int) -> bool:
        """Whether the group has moved on, by this drop or by its readers."""
        if await self._collector.drop(counts, count):
            return True
        ledger = counts.ledger
        return bool(ledger and (await ledger.consumer_state()).cursor > counts.consumer.cursor)


class Writer:
    def __init__(self, groups: Groups, collector: GarbageCollector) -> None:
        self._storage = groups.storage
        self._capacity = Capacity(groups, collector)
        self._arrivals = asyncio.Lock()
        self._bounded = asyncio.Lock()
        self._has_blocked = False
        self._batch_size = _LARGEST_BATCH
        self.closing = False

    def check_size(self, message: Outgoing) -> None:
        size, headers = len(message.body), header_bytes(message.headers)
        limits, max_payload = self._storage.limits, self._storage.connection.max_payload
        if size > limits.max_item_bytes:
            limit = f"max_item_bytes is {limits.max_item_bytes:,}"
        elif size + headers + _HEADER_RESERVE > max_payload:
            limit = f"the server's max_payload, headers included, is {max_payload:,}"
        elif headers + _HEADER_RESERVE > wire.MAX_HEADER_BYTES:
            size, limit = headers, f"JetStream takes headers of up to {wire.MAX_HEADER_BYTES:,}"
        elif limits.max_bytes is not None and self._cost(message) > limits.max_bytes:
            limit = f"max_bytes is {limits.max_bytes:,}"
        else:
            return
        raise TooLarge(f"{size:,} bytes do not fit in {self._storage.address}: {limit}")

    def try_from_thread(self, message: Outgoing) -> bool:
        """The quick way for a caller's thread to store one message, if all is ordinary.

        After False the caller must `store` it. If this try did store it, its id will show that.
        """
        storage, limits = self._storage, self._storage.limits
        keeps_id = limits.dedup_window or message.has_own_id
        if limits.bounded or not storage.is_fresh or not keeps_id:
            return False
        if wire.PRIORITY in message.headers and wire.priority(message.headers) not in storage.lanes:
            return False
        self.check_size(message)
        confirm = partial(self._confirm, [message])
        storage.connection.request_from_thread(self._request(message), confirm)
        return message.position > 0

    def _confirm(self, messages: Sequence[Outgoing], replies: Replies) -> None:
        """Give each message its position, if its reply confirms it."""
        for message, reply in zip(messages, replies, strict=False):
            if reply and reply.data and not (answer := _decode(reply.data)).error:
                message.position = answer.seq
        self._note_stored(messages)

    def _note_stored(self, messages: Sequence[Outgoing]) -> None:
        """So that this process's readers wait for their consumers to hear of these."""
        storage = self._storage
        if not storage.manifest.priorities:
            return storage.connection.note_stored(storage.id, max([m.position for m in messages]))
        for message in messages:
            lane = in_lane(storage.id, wire.priority(message.headers))
            storage.connection.note_stored(lane, message.position)

    async def _add_lanes(self, messages: Sequence[Outgoing]) -> None:
        storage = self._storage
        used = {wire.priority(m.headers) for m in messages if wire.PRIORITY in m.headers}
        if new := used.difference(storage.lanes):
            if storage.is_partition:
                raise ValueError(f"{storage.address} is part of a topic, which has no priorities")
            await storage.refuse_if_completed()
            await storage.add_lanes(new)

    async def _refusal(self, error: Json) -> Error:
        if isinstance(refusal := self._storage.stream.error({"error": error}), TooLarge):
            await self._storage.refuse_if_completed()
        return refusal

    async def store(self, messages: Sequence[Outgoing], timeout: float | None) -> None:
        """Give each message its position."""
        storage = self._storage
        async with self._arrivals:  # Calls are stored in the order in which they came.
            await storage.refresh_if_stale()
            await self._add_lanes(messages)
        for message in messages:
            self.check_size(message)
            if not storage.limits.dedup_window and not message.has_own_id:
                message.id = message.headers[wire.ID] = own_id()
                message.has_own_id = True
        retry_for = None if timeout is None else max(timeout, _SHORTEST_RETRY)
        if storage.limits.bounded:
            await self._store_bounded(messages, timeout, retry_for)
        else:
            await self.send(messages, retry_for)

    async def send(self, messages: Sequence[Outgoing], retry_for: float | None = None) -> None:
        """In order, whatever the queue's limits."""
        if len(messages) < 2 or self._storage.connection.version < _FIRST_TO_REFUSE:
            for run in _runs(messages):
                await self._send(run, retry_for)
            return
        fewest = _SMALLEST_BATCH
        if self._storage.bucket.replicas == 1:
            fewest = _SMALLEST_BATCH_IN_FILES
            await self._send_chains([message for message in messages if not message.position])
        messages = [message for message in messages if not message.position]
        batched = len(messages) >= fewest and await self._storage.allow_batches()
        for index, message in enumerate(messages):
            while not message.position:
                ahead = messages[index : index + self._batch_size] if batched else ()
                if not await self._send_batch([m for m in ahead if not m.position], retry_for):
                    # Alone it is sent until the server takes it, or says what is wrong.
                    await self._send([message], retry_for)

    async def _send_chains(self, messages: Sequence[Outgoing]) -> None:
        """Send until a chain breaks. A user's id cannot be chained to: it may be a repeat."""
        for start in range(0, len(messages), _LARGEST_BATCH):
            part = messages[start : start + _LARGEST_BATCH]
            self._confirm(part, await self._storage.connection.request_once(self._chain(part)))
            if not all(message.position for message in part):
                return

    def _chain(self, messages: Sequence[Outgoing]) -> list[Request]:
        """Each is stored only right after the one before it, so any gap or other write ends it."""
        chain: list[Request] = []
        previous = None
        for message in messages:
            if not message.has_own_id:
                break
            headers = {_AFTER_ID: previous, **message.headers} if previous else message.headers
            chain.append((self._subject(message), message.body, headers))
            previous = headers[wire.ID]
        return chain

    async def _send_batch(self, messages: Sequence[Outgoing], retry_for: float | None) -> bool:
        """Whether any of them got its position."""
        storage = self._storage
        requests = [self._request(message) for message in messages]
        count = _fitting_batch(storage.connection, requests)
        if count < _SMALLEST_BATCH:
            return False
        reply = (await storage.connection.request_once(_as_batch(requests[:count])))[-1]
        answer = _decode(reply.data) if reply and reply.data else _Answer()
        if answer.error and answer.error.get("err_code") == _HAS_DUPLICATE:
            await self._find_repeats(messages[:count], retry_for)
            return any(message.position for message in messages)
        if answer.error or answer.count != count:  # If it is stored even so, its ids will show.
            self._batch_size = max(count // 2, _SMALLEST_BATCH)
            return False
        self._batch_size = min(self._batch_size * 2, _LARGEST_BATCH)
        for position, message in enumerate(messages[:count], answer.seq + 1 - count):
            message.position = position
        self._note_stored(messages[:count])
        return True

    async def _find_repeats(self, messages: Sequence[Outgoing], retry_for: float | None) -> None:
        """Give those whose ids the server knows their first positions, and store nothing."""
        storage = self._storage
        if storage.connection.version < _CONDITIONS_FIRST:
            for message in messages:
                await self._send([message], retry_for, _NEVER)
            return
        questions: list[Request] = [
            (storage.now_subject, b"", {wire.ID: message.headers[wire.ID]} | _NO_SUCH_ROLLUP)
            for message in messages
        ]
        replies = await storage.connection.request(questions, retry_for, storage.check_exists)
        for message, reply in zip(messages, replies, strict=True):
            answer = _decode(reply.data)
            if answer.error and answer.error.get("err_code") != _ROLLUP_FAILED:
                raise await self._refusal(answer.error)
            message.position = 0 if answer.error else answer.seq

    async def _send(
        self, messages: Sequence[Outgoing], retry_for: float | None = None, after: int | None = None
    ) -> int | None:
        """With `after`, store only if that is the last sequence, or else return the one that is."""
        storage, has_waited = self._storage, False
        while messages:
            requests = [self._request(message, after) for message in messages]
            replies = await storage.connection.request(requests, retry_for, storage.check_exists)
            error = None
            for message, reply in zip(messages, replies, strict=True):
                answer = _decode(reply.data)
                message.position = 0 if answer.error else answer.seq
                error = error or answer.error
            self._note_stored(messages)
            if error and error.get("err_code") == WRONG_SEQUENCE:
                return int(error["description"].rpartition(" ")[2])
            if error:
                raise await self._refusal(error)
            # A 2.10 cluster calls an id a duplicate, at sequence 0, once a write with it was begun,
            # even if that write failed. If it still does so after all earlier writes have ended,
            # the id is useless, and every producer goes on to the same alias.
            messages = [message for message in messages if not message.position]
            if messages and not has_waited:  # A write that must fail comes after those.
                await storage.connection.request(
                    [(storage.now_subject, b"", {_EXPECTED: str(_NEVER)})], retry_for
                )
            for message in messages if has_waited else ():
                message.next_alias()
            has_waited = not has_waited
        return None

    async def _store_bounded(
        self, messages: Sequence[Outgoing], timeout: float | None, retry_for: float | None
    ) -> None:
        """One at a time, each on condition that nothing was stored since room was counted."""
        deadline = inf if timeout is None else monotonic() + timeout
        backoff, costs = Backoff(0.002, 0.1), list(map(self._cost, messages))
        # A batch that can fit waits for room for all of it, so that `Full` means none was stored.
        limits = self._storage.limits
        if messages:  # Nothing must be dropped for a write that is then refused.
            await self._storage.check_takes_writes()
        whole = 1 < len(messages) <= (limits.max_items or inf)
        whole = whole and sum(costs) <= (limits.max_bytes or inf)
        whole = whole and all(message.has_own_id for message in messages)
        for message, cost in zip(messages, costs, strict=True):
            asked = message.has_own_id
            while not message.position:
                async with self._bounded:
                    need = (len(messages), sum(costs)) if whole else (1, cost)
                    room = self._capacity.known(*need)
                    if room is None and not asked:
                        # A repeat needs no room.
                        asked = True
                        room = await self._capacity.count(*need, drop=False)
                        if not room.fits(*need):
                            await self._find_repeats([message], retry_for)
                            whole = whole and not message.position
                            continue
                    room = room or await self._capacity.count(*need, drop=True)
                    if room.fits(*need):
                        await self._send_into(room, message, cost, retry_for)
                        whole = whole and not message.position
                        backoff.reset()
                        # What broke the condition may be this very write, whose answer was lost.
                        asked = False
                        continue
                await self._storage.check_takes_writes()
                self._refuse_unless_waiting(room.lack(need[0]), deadline)
                await self._storage.changed.wait(min(backoff.next(), deadline - monotonic()))

    async def _send_into(
        self, room: FreeSpace, message: Outgoing, cost: int, retry_for: float | None
    ) -> None:
        last = await self._send([message], retry_for, room.last)
        if last is not None:
            room.lose_to_others(last)
            if message.has_own_id and self._storage.connection.version < _CONDITIONS_FIRST:
                message.next_alias()
        elif message.position > room.last:
            room.use(message.position, cost)

    def _refuse_unless_waiting(self, lack: str, deadline: float) -> None:
        address = self._storage.address
        if self.closing and deadline == inf:
            raise Closed(f"the queue {address} was closed during a wait for room")
        if self._storage.limits.overflow == "reject" or monotonic() >= deadline:
            raise Full(f"{address} is full ({lack}): settle messages, or raise it with configure")
        if not self._has_blocked:
            self._has_blocked = True
            log.warning("%s is full (%s), so writes wait for readers to settle", address, lack)

    def _request(self, message: Outgoing, after: int | None = None) -> Request:
        headers = message.headers if after is None else {_EXPECTED: str(after)} | message.headers
        return self._subject(message), message.body, headers

    def _subject(self, message: Outgoing) -> str:
        headers, storage = message.headers, self._storage
        if len(headers) == 1:  # It has only its id.
            return storage.now_subject
        later = wire.DUE in headers or wire.EXPIRES in headers or wire.REDRIVE in headers
        subject = storage.later_subject if later else storage.now_subject
        return in_lane(subject, wire.priority(headers))

    def _cost(self, message: Outgoing) -> int:
        """No less than the bytes that the stream counts for it."""
        subject = in_lane(self._storage.later_subject, wire.priority(message.headers))
        framing = len(subject) + 34 + _HEADER_RESERVE
        return len(message.body) + header_bytes(message.headers) + framing


def _runs(messages: Sequence[Outgoing]) -> Iterator[Sequence[Outgoing]]:
    """Stretches with no key twice, since what is sent again in a failover lands after the rest."""
    start, keys = 0, set[str]()
    for index, message in enumerate(messages):
        if (key := message.headers.get(wire.KEY)) is not None:
            if key in keys:
                yield messages[start:index]
                start, keys = index, set()
            keys.add(key)
    yield messages[start:]


def _fitting_batch(connection: Connection, requests: Sequence[Request]) -> int:
    """How many of `requests`, from the first on, can be one batch."""
    ids, total = set[str](), 0
    for _, body, headers in requests:
        assert headers is not None
        head = header_bytes(headers) + _BATCH_HEADER_BYTES
        total += head + len(body)
        too_large = head > wire.MAX_HEADER_BYTES or head + len(body) > connection.max_payload
        if too_large or total > _MAX_BATCH_BYTES or headers[wire.ID] in ids:
            break
        ids.add(headers[wire.ID])
    return len(ids)


def _as_batch(requests: Sequence[Request]) -> list[Request]:
    """They are stored all or none, and the answer to the last says which."""
    id, count = token_hex(8), len(requests)
    marks = [{"Nats-Batch-Id": id, "Nats-Batch-Sequence": str(n + 1)} for n in range(count)]
    marks[-1]["Nats-Batch-Commit"] = "1"
    return [
        (subject, body, mark | (headers or {}))
        for (subject, body, headers), mark in zip(requests, marks, strict=True)
    ]
