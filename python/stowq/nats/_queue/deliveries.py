"""A message from its delivery to its settling: whether a caller gets it, and how it ends.

Metadata is written before the server is answered. After a crash in between, the message is
delivered again, and the metadata tells its next reader what was meant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Literal, TypeAlias

from nats.aio.msg import Msg

from stowq._backend.front.arguments import now
from stowq._backend.front.messages import Outcome
from stowq._native import Retry
from stowq._queue.poison import POISON_DEATHS
from stowq.nats._client.connection import Headers
from stowq.nats._client.pulls import nak, numbers
from stowq.nats._queue import wire
from stowq.nats._queue.ledger import Detail, Failed, Ledger, Metadata, MetadataEntry, State, failure

Status: TypeAlias = Literal["held", "acked", "settled", "lost"]

FOR_EVER = Retry(attempts=None)
_NO_ENTRY = MetadataEntry(0)
_HOLDER_DIED = "its holder died or was cut off, or its lease ended"
# The share of `ack_wait` that we count on. The rest allows for clocks that run at other rates.
SAFE_SHARE = 0.95


@dataclass(slots=True, eq=False)
class Delivery:
    """A message that the server has sent to this process."""

    ledger: Ledger
    reply: str
    """The subject for acks."""
    seq: int
    position: int
    """The same as `seq`, unless it came as the placeholder of a retried dead letter."""
    time: int
    headers: Headers
    body: bytes
    kept_until: float
    """By the monotonic clock, when the server may give it to another reader."""
    lease_end: float = inf
    since: int = 0
    """When a caller got it. 0 while it is only in the reader's buffer."""
    status: Status = "held"
    entry: MetadataEntry = _NO_ENTRY
    attempt: int = 1
    deaths: int = 0
    shared: bool = False
    prefetched: bool = False
    failures: tuple[Failed, ...] = ()
    priority: int = 0

    @property
    def expires(self) -> int:
        """0 if it never does. A retried dead letter has been started before."""
        return wire.expires(self.headers) if self.copy is None else 0

    @property
    def is_expired(self) -> bool:
        """Whether its first attempt would start too late."""
        return self.attempt == 1 and 0 < self.expires <= now()

    @property
    def copy(self) -> int | None:
        return self.entry.meta.copy if self.entry.meta else None

    @property
    def is_settled(self) -> bool:
        return self.status in ("acked", "settled")

    @property
    def is_poison(self) -> bool:
        return self.deaths >= POISON_DEATHS

    def change(self, state: State, due: int = 0) -> MetadataEntry:
        copy = 0 if state == "dead" and self.copy is None else self.copy
        prefetched = self.prefetched and state == "held"
        meta = Metadata(
            state,
            self.ledger.generation,
            self.seq,
            self.time,
            due,
            self.attempt - prefetched,
            self.deaths,
            self.reply if state == "waiting" else "",
            copy,
            0 if copy is None else len(self.body),
            self.shared and state == "held",
            prefetched,
            self.priority,
            0 if self.attempt else self.expires,
        )
        detail = Detail(self.failures, None if copy is None else self.headers)
        return MetadataEntry(self.position, self.entry.revision, meta, detail)


async def write_metadata(
    ledger: Ledger, changes: Sequence[tuple[Delivery, State, int]]
) -> list[tuple[Delivery, int]]:
    """Write each delivery's metadata, and return those that are still ours, with their times."""
    written = []
    while changes:
        writes = [delivery.change(state, due) for delivery, state, due in changes]
        revisions = await ledger.metadata.write(writes)
        beaten = []
        for change, write, revision in zip(changes, writes, revisions, strict=True):
            if revision:
                change[0].entry = write._replace(revision=revision)
                written.append((change[0], change[2]))
            else:
                beaten.append(change)
        # A first delivery has not looked for metadata, and may have met some that is obsolete.
        entries = await ledger.metadata.read([delivery.position for delivery, _, _ in beaten])
        changes = []
        for change, entry in zip(beaten, entries, strict=True):
            delivery = change[0]
            # A cancel that came after the delivery has lost, and learns so when this replaces it.
            is_obsolete = not ledger.current(entry) or entry.state == "cancelled"
            if delivery.entry.meta is None and is_obsolete:
                delivery.entry = MetadataEntry(entry.position, entry.revision)
                changes.append(change)
            else:
                delivery.status = "lost"
    return sorted(written, key=lambda each: each[0].position)


async def ack(ledger: Ledger, deliveries: Sequence[Delivery]) -> None:
    await ledger.ack([each.reply for each in deliveries])
    if entries := [each.entry for each in deliveries if each.entry.meta]:
        await ledger.metadata.delete(entries)


async def postpone(ledger: Ledger, deliveries: Sequence[tuple[Delivery, int]]) -> None:
    """Make each wait until its time. Its `attempt` is what it has spent."""
    written = await write_metadata(ledger, [(each, "waiting", due) for each, due in deliveries])
    # Once the server may have handed it on, a NAK would take it from its next holder.
    retry_for = min((each.kept_until - monotonic() for each, _ in written), default=0)
    if retry_for > 0:
        moment = now()
        naks = [(each.reply, nak(_next_look(each, due, moment) - moment)) for each, due in written]
        await ledger.answer(naks, retry_for)


def _next_look(delivery: Delivery, due: int, moment: int) -> int:
    """One that expires while it waits comes back then, to be settled."""
    expires = 0 if delivery.attempt else delivery.expires
    return expires if moment < expires < due else due


async def release(ledger: Ledger, deliveries: Sequence[Delivery], due: int = 0) -> None:
    for delivery in deliveries:
        delivery.attempt -= 1
    try:
        await postpone(ledger, [(each, due) for each in deliveries])
    finally:
        for delivery in deliveries:
            delivery.attempt += 1


async def dead_letter(ledger: Ledger, deliveries: Sequence[Delivery]) -> None:
    if not deliveries:
        return
    copies = [(each.position, 0, each.body) for each in deliveries if each.copy is None]
    await ledger.metadata.write_copies(copies)
    written = await write_metadata(ledger, [(each, "dead", 0) for each in deliveries])
    await ledger.count(dead_lettered=len(written), discarded=len(written))
    await ledger.ack(each.reply for each, _ in written)
    await ledger.storage.refresh_if_stale()
    await ledger.enforce_max_dead()


async def tell_server(ledger: Ledger, held: list[Delivery], outcome: Outcome, retry: Retry) -> None:
    if outcome.kind == "ack":
        return await ack(ledger, held)
    if outcome.kind == "release":
        return await release(ledger, held, outcome.due or 0)
    waiting, dead, failed = [], [], failure(*outcome.error)
    for delivery in held:
        delivery.failures += (failed,)
        wait = retry.wait_after(delivery.attempt)
        if wait is None or outcome.kind == "reject":
            dead.append(delivery)
        else:
            waiting.append((delivery, outcome.due or now() + round(wait * 1e6)))
    await postpone(ledger, waiting)
    await dead_letter(ledger, dead)


async def drop(ledger: Ledger, deliveries: Sequence[Delivery], *, for_room: bool = False) -> None:
    """Drop for a limit. They are counted first, so that no loss is silent."""
    last = max((each.position for each in deliveries if for_room), default=0)
    await ledger.count(dropped=len(deliveries), discarded=len(deliveries), crowded_out=last)
    await ack(ledger, deliveries)


async def expire(ledger: Ledger, deliveries: Sequence[Delivery]) -> None:
    await ledger.count(expired=len(deliveries), discarded=len(deliveries))
    await ack(ledger, deliveries)


async def admit(
    ledger: Ledger, arrived: Sequence[Msg], since: float, retry: Retry, *, defer: bool = False
) -> list[Delivery]:
    """The deliveries that a caller may have, each with its attempt counted.

    The manifest must have been read since they arrived. A cancel marks the manifest and then looks
    at the consumer, so one of the two sides sees the other.

    With `defer`, those that have outlived a holder are left `prefetched`.
    """
    if (group := ledger.group) is None:
        return []
    kept_until = since + ledger.storage.ack_wait * SAFE_SHARE
    cancelled, cancelled_below = set(group.cancelled), group.cancelled_below
    max_age = ledger.storage.limits.max_age
    too_old = 0 if max_age is None else now() - max_age
    deliveries, unusual = [], []
    for message in arrived:
        consumer, count, seq, _, time = numbers(message.reply)
        priority = 0 if consumer == ledger.consumer else ledger.lane_of(consumer)
        if priority is None:
            continue
        headers, body = message.headers or {}, message.data
        delivery = Delivery(ledger, message.reply, seq, seq, time, headers, body, kept_until)
        delivery.priority = priority
        deliveries.append(delivery)
        # A first delivery with none of these signs has no metadata, so none is read.
        if (
            count > 1
            or time < too_old
            or seq < cancelled_below
            or seq in cancelled
            or wire.DUE in headers
            or wire.REDRIVE in headers
            or (wire.EXPIRES in headers and delivery.is_expired)
        ):
            unusual.append((delivery, count))
    if not unusual:
        return deliveries
    await _Triage(ledger, retry, too_old, defer).sort(unusual)
    return [each for each in deliveries if each.status == "held"]


class _Triage:
    """Decides from their metadata what becomes of unusual deliveries, and then does it in bulk."""

    def __init__(self, ledger: Ledger, retry: Retry, too_old: int, defer: bool) -> None:
        self._ledger = ledger
        self._retry = retry
        self._too_old = too_old
        self._defer = defer
        self._claimed: list[Delivery] = []
        self._early: list[tuple[Delivery, int]] = []
        self._out_of_attempts: list[Delivery] = []
        self._too_aged: list[Delivery] = []
        self._expired: list[Delivery] = []
        self._cancelled: list[Delivery] = []
        self._foreign: list[Delivery] = []
        """To ack as discarded: placeholders that are stale or another group's, and cancels."""
        self._finished: list[Delivery] = []
        """To ack again: the metadata says that they were settled, but the ack was lost."""

    async def sort(self, unusual: Sequence[tuple[Delivery, int]]) -> None:
        ledger = self._ledger
        for delivery, _ in unusual:
            if redrive := wire.redrive(delivery.headers):
                delivery.position = redrive[1]
        entries = await ledger.metadata.read([delivery.position for delivery, _ in unusual])
        found = list(zip(unusual, entries, strict=True))
        copies = await ledger.metadata.read_copies(e for (d, _), e in found if d.position != d.seq)
        for (delivery, count), entry in found:
            copy = copies.get(delivery.position)
            self._sort_one(delivery, count, entry, copy.body if copy else None)
        await self._act()

    def _sort_one(
        self, delivery: Delivery, count: int, entry: MetadataEntry, body: bytes | None
    ) -> None:
        meta = self._ledger.current(entry)
        delivery.entry = entry if meta else MetadataEntry(entry.position, entry.revision)
        if redrive := wire.redrive(delivery.headers):
            group, _, revision = redrive
            ours = meta and (entry.revision == revision or meta.seq == delivery.seq)
            if group != self._ledger.id or not meta or not ours or body is None:
                return self._put_aside(self._foreign, delivery)
            delivery.headers, delivery.body = entry.detail.headers or {}, body
            delivery.time = meta.time
            if entry.revision == revision:
                # The placeholder has arrived before the metadata was changed from "dead".
                return self._claimed.append(delivery)
        if meta is None:
            delivery.attempt = int(count > 1)
            return self._sort_live(delivery, wire.due(delivery.headers), count > 1)
        if meta.state in ("dead", "gone") or meta.seq != delivery.seq:
            return self._put_aside(self._finished, delivery)
        if meta.state == "cancelled":
            return self._cancelled.append(delivery)
        delivery.attempt, delivery.deaths = meta.attempts, meta.deaths
        delivery.failures = entry.detail.failures
        self._sort_live(delivery, meta.due, meta.state == "held" and not meta.prefetched)

    def _sort_live(self, delivery: Delivery, due: int, was_held: bool) -> None:
        moment, expires = now(), delivery.expires
        if delivery.entry.meta is None and due > min(moment, expires or moment):
            # Nobody can have had it before its time.
            delivery.attempt, was_held = 0, False
        if not delivery.attempt and 0 < expires <= moment:
            if not self._ledger.storage.holds_jobs:
                return self._put_aside(self._expired, delivery)
        elif due > moment:
            self._early.append((delivery, due))
            delivery.status = "settled"
            return
        if was_held:
            delivery.deaths += 1
            delivery.failures += (failure(_HOLDER_DIED),)
            shared = delivery.entry.meta and delivery.entry.meta.shared
            if not shared and self._retry.wait_after(delivery.attempt) is None:
                return self._put_aside(self._out_of_attempts, delivery)
        elif max(due, delivery.time) < self._too_old:
            return self._put_aside(self._too_aged, delivery)
        delivery.attempt += 1
        delivery.prefetched = self._defer and delivery.deaths > 0
        if delivery.entry.meta or was_held:
            self._claimed.append(delivery)

    @staticmethod
    def _put_aside(pile: list[Delivery], delivery: Delivery) -> None:
        delivery.status = "settled"
        pile.append(delivery)

    async def _act(self) -> None:
        ledger = self._ledger
        for delivery, _ in await write_metadata(ledger, [(d, "gone", 0) for d in self._cancelled]):
            self._put_aside(self._foreign, delivery)
        # A canceller that has deleted its metadata again has told its caller that it lost.
        kept = [each for each in self._cancelled if each.status == "lost"]
        for delivery in kept:
            delivery.entry, delivery.attempt = _NO_ENTRY, 0
        self._early += [(each, wire.due(each.headers)) for each in kept]
        await write_metadata(ledger, [(each, "held", 0) for each in self._claimed])
        await postpone(ledger, self._early)
        await dead_letter(ledger, self._out_of_attempts)
        await drop(ledger, self._too_aged)
        await expire(ledger, self._expired)
        await ledger.count(discarded=len(self._foreign))
        await ledger.ack(each.reply for each in self._foreign + self._finished)
