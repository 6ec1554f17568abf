"""What one reader holds, kept by renewing it with the server until it is settled."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from time import monotonic
from typing import NamedTuple

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import now
from stowq._backend.front.messages import Outcome
from stowq._errors import LeaseLost
from stowq._native import Retry
from stowq._queue.poison import Permit, QuarantineClock
from stowq.nats._client.connection import Unconfirmed, Unreachable, status
from stowq.nats._client.loop import Notifier, spawn
from stowq.nats._client.namespace import RENEWALS
from stowq.nats._client.pulls import RENEW, nak
from stowq.nats._queue.deliveries import (
    SAFE_SHARE,
    Delivery,
    Status,
    expire,
    tell_server,
    write_metadata,
)
from stowq.nats._queue.ledger import Ledger
from stowq.nats._queue.storage import Storage

# A server looks for due messages only after 10 ms with no delayed NAK. So readers that tell it of
# short leases all do so on the same beat of the wall clock.
_BEAT = 0.05
_MAX_LISTED = 5_000

Listed = tuple[int, list[tuple[int, int, int]]]
"""A process id, and the position, attempt and starting time of what one of its readers holds."""


class Holds:
    def __init__(self, storage: Storage, subject: str, lease: float | None, retry: Retry) -> None:
        self.held: dict[int, Delivery] = {}
        self.settled = Notifier()
        self.gave_back = False
        """Whether something was settled other than by an ack, since the fetcher last looked."""
        self._storage = storage
        self._subject = subject
        self._lease = lease
        self._retry = retry
        self._renewer: asyncio.Task[None] | None = None
        self._urgent = False
        """Whether the server has yet to be told of a lease that is shorter than `ack_wait`."""
        self._wakeup = Notifier()
        self._writing_metadata = asyncio.Lock()
        self._settling: set[asyncio.Future[None]] = set()

    def add(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            if earlier := self.held.get(delivery.position):
                earlier.status = "lost"
            self.held[delivery.position] = delivery
        if deliveries and self._renewer is None:
            self._renewer = spawn(self._keep_renewing())

    def hand_out(self, deliveries: Sequence[Delivery]) -> None:
        moment, end = now(), monotonic() + (self._lease or inf)
        for delivery in deliveries:
            delivery.since, delivery.lease_end = moment, end
        if deliveries and self._lease and self._lease < self._storage.ack_wait:
            self._urgent = True
            self._wakeup.notify()

    def is_held(self, delivery: Delivery) -> bool:
        # The server would take an ack from a holder whose time is up, so we judge that ourselves.
        if delivery.status == "held" and monotonic() > min(delivery.kept_until, delivery.lease_end):
            delivery.status = "lost"
        return delivery.status == "held"

    async def settle(
        self, deliveries: Iterable[Delivery], outcome: Outcome, *, strict: bool = False
    ) -> None:
        """Raises `LeaseLost` if any is no longer held, once the others are settled.

        Those that are settled already are passed over. With `strict`, only a second ack is.
        """
        status: Status = "acked" if outcome.kind == "ack" else "settled"
        repeatable = ("acked",) if status == "acked" else ()
        skipped = repeatable if strict else ("acked", "settled")
        unsettled = [each for each in deliveries if each.status not in skipped]
        ours: dict[Ledger, list[Delivery]] = defaultdict(list)
        lost, moment = None, monotonic()
        for delivery in unsettled:
            if delivery.status == "held" and delivery.kept_until >= moment <= delivery.lease_end:
                delivery.status = status
                del self.held[delivery.position]
                ours[delivery.ledger].append(delivery)
            else:
                lost = delivery
        finished = asyncio.get_running_loop().create_future()
        self._settling.add(finished)
        try:
            # A write of metadata that is under way changes the revision to write over.
            async with self._writing_metadata:
                pass
            for ledger, held in ours.items():
                await tell_server(ledger, held, outcome, self._retry)
                lost = lost or next((each for each in held if each.status == "lost"), None)
        except BaseException as error:
            for delivery in unsettled:
                delivery.status = "lost"
            if isinstance(error, Unreachable):
                raise Unconfirmed(f"the message may be delivered again: {error}") from None
            raise
        finally:
            self.gave_back |= status != "acked"
            self._settling.remove(finished)
            finished.set_result(None)
            self.settled.notify()
        if lost:
            raise self._lost(lost)

    async def release(self, deliveries: Iterable[Delivery], due: int | None = None) -> None:
        await self.settle(deliveries, Outcome("release", due))

    async def expire(self, deliveries: Iterable[Delivery]) -> int:
        """Settle and count those that are still held, and return how many that was."""
        ours: dict[Ledger, list[Delivery]] = defaultdict(list)
        for delivery in filter(self.is_held, deliveries):
            delivery.status = "settled"
            del self.held[delivery.position]
            ours[delivery.ledger].append(delivery)
        self.settled.notify()
        for ledger, held in ours.items():
            await expire(ledger, held)
        return sum(map(len, ours.values()))

    async def ack_position(self, position: int) -> None:
        if (delivery := self.held.get(position)) is None or not delivery.since:
            raise LeaseLost(f"this reader does not hold the message at position {position}")
        await self.settle([delivery], Outcome("ack"))

    async def ack_up_to(self, end: int) -> None:
        below = (each for at, each in self.held.items() if at < end and each.since)
        await self.settle(below, Outcome("ack"))

    async def mark_shared(self, ledger: Ledger, poison: Sequence[Delivery]) -> None:
        """Record that these are held together, so that one's crash makes no dead letters."""
        async with self._writing_metadata:
            held = filter(self.is_held, poison)
            unmarked = [each for each in held if each.ledger is ledger and not each.shared]
            for delivery in unmarked:
                delivery.shared = True
            await write_metadata(ledger, [(each, "held", 0) for each in unmarked])

    async def begin(self, delivery: Delivery) -> None:
        """A caller is about to get a prefetched message, so from now a death spends an attempt."""
        async with self._writing_metadata:
            if self.is_held(delivery):
                delivery.prefetched = False
                try:
                    await write_metadata(delivery.ledger, [(delivery, "held", 0)])
                except BaseException:
                    delivery.prefetched = True
                    raise
            if delivery.status == "lost" and self.held.get(delivery.position) is delivery:
                del self.held[delivery.position]  # With no renewals it is delivered again.

    async def finish_settling(self) -> None:
        if self._settling:
            await asyncio.wait(self._settling)

    async def extend(self, delivery: Delivery, lease: float) -> None:
        if not self.is_held(delivery):
            raise self._lost(delivery)
        # Until the server has heard, it may act on the old lease.
        old_end, asked = delivery.lease_end, monotonic()
        delivery.kept_until = min(delivery.kept_until, old_end)
        delivery.lease_end = asked + lease
        renewal = [(delivery.reply, self._renewal(delivery, asked))]
        with suppress(Unreachable):  # It is raised only once the hold is over.
            await delivery.ledger.answer(renewal, delivery.kept_until - asked)
        if delivery.status != "held" or monotonic() > delivery.kept_until:
            raise self._lost(delivery)
        delivery.kept_until = asked + min(self._storage.ack_wait * SAFE_SHARE, lease)

    async def close(self) -> None:
        """Give back all that is held."""
        try:
            await self._renew([each for each in self.held.values() if each.lease_end < monotonic()])
            await self.release([each for each in self.held.values() if self.is_held(each)])
            await self.finish_settling()
        finally:
            for delivery in self.held.values():
                delivery.status = "lost"
            self.held.clear()
            if renewer := self._renewer:
                renewer.cancel()
                await asyncio.wait([renewer])

    def _lost(self, delivery: Delivery) -> LeaseLost:
        why = "it was settled" if delivery.is_settled else "its lease has ended"
        return LeaseLost(
            f"the message at position {delivery.position} of {self._storage.address} is no longer "
            f"held: {why}, or its reader was closed"
        )

    async def _keep_renewing(self) -> None:
        """Runs while anything is held, and meanwhile answers those who ask who holds what."""
        connection, interval = self._storage.connection, self._storage.ack_wait / RENEWALS
        await connection.subscribe(self._subject, self._list)
        try:
            renew_at, told_at = monotonic() + interval, -inf
            while self.held or monotonic() < renew_at:
                if not self._urgent:
                    await self._wakeup.wait(renew_at - monotonic())
                if self._urgent and monotonic() - told_at < 1:
                    await asyncio.sleep(_BEAT - time.time() % _BEAT)
                if monotonic() >= renew_at:
                    if not self.held:
                        break
                    self._urgent, renew_at = False, monotonic() + interval
                    if not await self._renew(list(self.held.values())):
                        renew_at = monotonic() + _BEAT * 2
                elif self._urgent:
                    self._urgent, told_at = False, monotonic()
                    untold = [d for d in self.held.values() if d.lease_end < d.kept_until]
                    await self._renew(untold)
        finally:
            self._renewer = None
            await connection.unsubscribe(self._subject, self._list)

    async def _renew(self, deliveries: Sequence[Delivery]) -> bool:
        """Sent once only, since a repeat could arrive after the message was settled."""
        asked = monotonic()
        for delivery in deliveries:
            if asked > delivery.kept_until:
                delivery.status = "lost"
                del self.held[delivery.position]
                self.settled.notify()
        kept = [each for each in deliveries if asked <= each.kept_until]
        ends = [each.lease_end for each in kept]
        replies = await self._storage.connection.request_once(
            [(d.reply, self._renewal(d, asked), None) for d in kept]
        )
        confirmed = [reply is not None and not status(reply) for reply in replies]
        until = asked + self._storage.ack_wait * SAFE_SHARE
        for delivery, is_confirmed, end in zip(kept, confirmed, ends, strict=True):
            if is_confirmed and end == delivery.lease_end:
                delivery.kept_until = min(until, end)
        return all(confirmed)

    def _renewal(self, delivery: Delivery, moment: float) -> bytes:
        """Near its end a lease is left to the server, which ends it even if this process stops."""
        left = delivery.lease_end - moment
        return RENEW if left >= self._storage.ack_wait else nak(max(round(left * 1e6), 1000))

    async def _list(self, question: Msg) -> None:
        """Answers "*" with all that is held, a priority with its part, and b"" with nothing."""
        wanted = question.data
        held: Iterable[Delivery] = self.held.values() if wanted else ()
        held = islice((d for d in held if wanted in (b"*", b"%d" % d.priority)), _MAX_LISTED)
        listed: Listed = os.getpid(), [(d.position, d.attempt, d.since) for d in held if d.since]
        await self._storage.connection.send(question.reply, msgspec.json.encode(listed))


class _Started(NamedTuple):
    holds: Holds
    delivery: Delivery
    permit: Permit


class BusQuarantine:
    """Lets the readers of a bus, which must keep order, begin their poison messages one at a time.

    Once quarantine is over, only one on its last attempt is kept from the others: see `Permit`.
    """

    def __init__(self, place: str) -> None:
        self._clock = QuarantineClock(place)
        self._started: list[_Started] = []
        self._waiting: set[Holds] = set()

    def keeps_waiting(self, holds: Holds, wanted: Delivery | None, attempts: int | None) -> bool:
        """Whether a reader must wait to begin `wanted`. With None it says that it does not wait."""
        clock, is_kept_out = self._clock, False
        self._waiting.discard(holds)
        if wanted and wanted.prefetched and wanted.is_poison:
            clock.note_poison()
            if beside := self._held_beside(wanted):
                self._waiting.add(holds)
                is_last = _is_last(wanted, attempts)
                is_kept_out = any(each.permit.keeps_out(exclusive=is_last) for each in beside)
        if not clock.is_over:
            clock.note_waiting(bool(self._waiting))
        return holds in self._waiting and (is_kept_out or not clock.is_over)

    async def begin(self, holds: Holds, delivery: Delivery, attempts: int | None) -> None:
        if delivery.is_poison:
            permit = Permit(exclusive=_is_last(delivery, attempts))
            before, started = self._started, _Started(holds, delivery, permit)
            self._started = [*self._held_beside(delivery), started]
            # Until the server has heard how the last one ended, a death would count against it.
            for earlier in before:
                await earlier.holds.finish_settling()
        await holds.begin(delivery)

    def _held_beside(self, delivery: Delivery) -> list[_Started]:
        others = (each for each in self._started if each.delivery is not delivery)
        return [each for each in others if each.holds.is_held(each.delivery)]


def _is_last(delivery: Delivery, attempts: int | None) -> bool:
    return attempts is not None and delivery.attempt >= attempts
