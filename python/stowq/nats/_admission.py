"""Deciding what each delivery from the server is: work for a caller, or something to deal with."""

from __future__ import annotations

from collections.abc import Sequence

from nats.aio.msg import Msg

from stowq._backend.front.arguments import now
from stowq._native import Retry
from stowq.nats import _deliveries, _wire
from stowq.nats._deliveries import Delivery
from stowq.nats._ledger import ACK, Ledger
from stowq.nats._notes import Entry, failure
from stowq.nats._pulls import numbers

_SILENCE = "its holder died or was cut off, or its lease ended"
# The share of `ack_wait` that we count on. The rest allows for clocks that run at other rates.
SAFE_SHARE = 0.95


async def admit(
    ledger: Ledger, arrived: Sequence[Msg], since: float, retry: Retry, *, defer: bool = False
) -> list[Delivery]:
    """The deliveries that a caller may have, each with its attempt counted.

    The manifest must have been read since they arrived. A cancel marks the manifest and then looks
    at the consumer, so one of the two sides sees the other.

    With `defer`, those that have outlived a holder are left `unbegun`.
    """
    if (group := ledger.group) is None:
        return []
    kept_until = since + ledger.site.ack_wait * SAFE_SHARE
    cancelled, cancelled_below = set(group.cancelled), group.cancelled_below
    max_age = ledger.site.limits.max_age
    too_old = 0 if max_age is None else now() - max_age
    deliveries, doubtful = [], []
    for message in arrived:
        consumer, count, seq, _, time = numbers(message.reply)
        if consumer != ledger.consumer:
            continue
        delivery = Delivery(ledger, message.reply, seq, time, message.headers or {}, message.data)
        delivery.kept_until = kept_until
        deliveries.append(delivery)
        if (
            count > 1
            or time < too_old
            or seq < cancelled_below
            or seq in cancelled
            or _wire.DUE in delivery.headers
            or _wire.AGAIN in delivery.headers
        ):
            doubtful.append((delivery, count))
    if not doubtful:
        return deliveries
    await _Sorting(ledger, retry, too_old, defer).sort(doubtful)
    return [each for each in deliveries if each.fate == "held"]


class _Sorting:
    def __init__(self, ledger: Ledger, retry: Retry, too_old: int, defer: bool) -> None:
        self._ledger = ledger
        self._retry = retry
        self._too_old = too_old
        self._defer = defer
        self._claimed: list[Delivery] = []
        self._early: list[tuple[Delivery, int]] = []
        self._spent: list[Delivery] = []
        self._expired: list[Delivery] = []
        self._cancelled: list[Delivery] = []
        self._foreign: list[Delivery] = []
        self._finished: list[Delivery] = []

    async def sort(self, doubtful: Sequence[tuple[Delivery, int]]) -> None:
        ledger = self._ledger
        for delivery, _ in doubtful:
            if again := _wire.again(delivery.headers):
                delivery.position = again[1]
        entries = await ledger.notes.read([delivery.position for delivery, _ in doubtful])
        copies = [
            (delivery.position, entry.note.copy)
            for (delivery, _), entry in zip(doubtful, entries, strict=True)
            if entry.note and entry.note.copy is not None and delivery.position != delivery.seq
        ]
        bodies = dict(
            zip((at for at, _ in copies), await ledger.notes.read_copies(copies), strict=True)
        )
        for (delivery, count), entry in zip(doubtful, entries, strict=True):
            self._sort_one(delivery, count, entry, bodies.get(delivery.position))
        await self._act()

    def _sort_one(self, delivery: Delivery, count: int, entry: Entry, body: bytes | None) -> None:
        note = (
            entry.note
            if entry.note and self._ledger.is_current(delivery.position, entry.note)
            else None
        )
        delivery.entry = entry if note else Entry(entry.revision)
        if again := _wire.again(delivery.headers):
            group, _, revision = again
            ours = note and (entry.revision == revision or note.seq == delivery.seq)
            if group != self._ledger.id or not note or not ours or body is None:
                return self._put_aside(self._foreign, delivery)
            delivery.headers, delivery.body = entry.detail.headers or {}, body
            delivery.time = note.time
            if entry.revision == revision:
                # It is here before its note says that it was retried.
                return self._claimed.append(delivery)
        if note is None:
            delivery.attempt = int(count > 1)
            return self._sort_live(delivery, _wire.due(delivery.headers), count > 1)
        if note.state in ("dead", "gone") or note.seq != delivery.seq:
            return self._put_aside(self._finished, delivery)
        if note.state == "cancelled":
            return self._cancelled.append(delivery)
        delivery.attempt, delivery.silences = note.attempts, note.silences
        delivery.failures = entry.detail.failures
        self._sort_live(delivery, note.due, note.state == "held" and not note.unbegun)

    def _sort_live(self, delivery: Delivery, due: int, was_held: bool) -> None:
        if due > now():
            # Nobody can have had it before its time.
            delivery.attempt = delivery.attempt if delivery.entry.note else 0
            self._early.append((delivery, due))
            delivery.fate = "settled"
            return
        if was_held:
            delivery.silences += 1
            delivery.failures += (failure(_SILENCE),)
            shared = delivery.entry.note and delivery.entry.note.shared
            if not shared and self._retry.wait_after(delivery.attempt) is None:
                return self._put_aside(self._spent, delivery)
        elif max(due, delivery.time) < self._too_old:
            return self._put_aside(self._expired, delivery)
        delivery.attempt += 1
        delivery.unbegun = self._defer and delivery.silences > 0
        if delivery.entry.note or was_held:
            self._claimed.append(delivery)

    @staticmethod
    def _put_aside(pile: list[Delivery], delivery: Delivery) -> None:
        delivery.fate = "settled"
        pile.append(delivery)

    async def _act(self) -> None:
        ledger = self._ledger
        for delivery, _ in await _deliveries.record(
            ledger, [(d, "gone", 0) for d in self._cancelled]
        ):
            self._put_aside(self._foreign, delivery)
        # Where the canceller has taken its note back, it has said that the message stays.
        kept = [each for each in self._cancelled if each.fate == "lost"]
        for delivery in kept:
            delivery.entry, delivery.attempt = Entry(), 0
        self._early += [(each, _wire.due(each.headers)) for each in kept]
        await _deliveries.record(ledger, [(each, "held", 0) for each in self._claimed])
        await _deliveries.put_off(ledger, self._early)
        await _deliveries.bury(ledger, self._spent)
        await _deliveries.drop(ledger, self._expired)
        await ledger.count(discarded=len(self._foreign))
        await ledger.answer([(each.reply, ACK) for each in self._foreign + self._finished])
