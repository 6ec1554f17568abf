"""What one reader holds, kept by renewing it with the server until it is settled."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from time import monotonic

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import now
from stowq._backend.front.messages import Outcome
from stowq._errors import LeaseLost
from stowq._native import Retry
from stowq.nats import _deliveries
from stowq.nats._admission import SAFE_SHARE
from stowq.nats._deliveries import Delivery, Fate
from stowq.nats._errors import Unconfirmed, Unreachable
from stowq.nats._ledger import RENEW, Ledger, nak
from stowq.nats._link import status
from stowq.nats._loop import Notifier, spawn
from stowq.nats._notes import failure
from stowq.nats._places import RENEWALS
from stowq.nats._site import Site

# A server looks for due messages only after 10 ms with no delayed NAK. So readers that tell it of
# short leases all do so on the same beat of the wall clock.
_BEAT = 0.05
_MAX_LISTED = 5_000

Listed = tuple[int, list[tuple[int, int, int]]]
"""A process id, and the position, attempt and starting time of what one of its readers holds."""


class Holds:
    def __init__(self, site: Site, subject: str, lease: float | None, retry: Retry) -> None:
        self.held: dict[int, Delivery] = {}
        self.settled = Notifier()
        self.gave_back = False
        self._site = site
        self._subject = subject
        self._lease = lease
        self._retry = retry
        self._keeper: asyncio.Task[None] | None = None
        self._urgent = False
        self._nudge = Notifier()
        self._noting = asyncio.Lock()
        self._settling: set[asyncio.Future[None]] = set()

    def add(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            if earlier := self.held.get(delivery.position):
                earlier.fate = "lost"
            self.held[delivery.position] = delivery
        if deliveries and self._keeper is None:
            self._keeper = spawn(self._keep())

    def hand_out(self, deliveries: Sequence[Delivery]) -> None:
        moment, end = now(), monotonic() + (self._lease or inf)
        for delivery in deliveries:
            delivery.since, delivery.lease_end = moment, end
        if deliveries and self._lease and self._lease < self._site.ack_wait:
            self._urgent = True
            self._nudge.notify()

    def is_held(self, delivery: Delivery) -> bool:
        # The server would take an ack from a holder whose time is up, so we judge that ourselves.
        if delivery.fate == "held" and monotonic() > min(delivery.kept_until, delivery.lease_end):
            delivery.fate = "lost"
        return delivery.fate == "held"

    async def settle(
        self, deliveries: Iterable[Delivery], outcome: Outcome, *, strict: bool = False
    ) -> None:
        """Raises `LeaseLost` if any is no longer held, once the others are settled.

        Those that are settled already are passed over. With `strict`, only a second ack is.
        """
        fate: Fate = "acked" if outcome.kind == "ack" else "settled"
        unsettled = [
            each
            for each in deliveries
            if not each.is_settled or (strict and not each.fate == fate == "acked")
        ]
        ours: dict[Ledger, list[Delivery]] = {}
        lost, moment = None, monotonic()
        for delivery in unsettled:
            if delivery.fate == "held" and delivery.kept_until >= moment <= delivery.lease_end:
                delivery.fate = fate
                del self.held[delivery.position]
                ours.setdefault(delivery.ledger, []).append(delivery)
            else:
                lost = delivery
        finished = asyncio.get_running_loop().create_future()
        self._settling.add(finished)
        try:
            async with self._noting:  # A note on its way changes the revision to write over.
                pass
            for ledger, held in ours.items():
                await self._tell_server(ledger, held, outcome)
                lost = lost or next((each for each in held if each.fate == "lost"), None)
        except BaseException as error:
            for delivery in unsettled:
                delivery.fate = "lost"
            if isinstance(error, Unreachable):
                raise Unconfirmed(f"the message may be delivered again: {error}") from None
            raise
        finally:
            self.gave_back |= fate != "acked"
            self._settling.remove(finished)
            finished.set_result(None)
            self.settled.notify()
        if lost:
            raise self._lost(lost)

    async def release(self, deliveries: Iterable[Delivery], due: int | None = None) -> None:
        await self.settle(deliveries, Outcome("release", due))

    async def ack_position(self, position: int) -> None:
        if (delivery := self.held.get(position)) is None or not delivery.since:
            raise LeaseLost(f"this reader does not hold the message at position {position}")
        await self.settle([delivery], Outcome("ack"))

    async def ack_up_to(self, end: int) -> None:
        below = (each for at, each in self.held.items() if at < end and each.since)
        await self.settle(below, Outcome("ack"))

    async def note_shared(self, ledger: Ledger, suspects: Sequence[Delivery]) -> None:
        async with self._noting:
            unnoted = [
                d for d in suspects if d.ledger is ledger and self.is_held(d) and not d.shared
            ]
            for delivery in unnoted:
                delivery.shared = True
            await _deliveries.record(ledger, [(each, "held", 0) for each in unnoted])

    async def begin(self, delivery: Delivery) -> None:
        """From now on a death spends its attempt."""
        async with self._noting:
            if self.is_held(delivery):
                delivery.unbegun = False
                try:
                    await _deliveries.record(delivery.ledger, [(delivery, "held", 0)])
                except BaseException:
                    delivery.unbegun = True
                    raise
            if delivery.fate == "lost" and self.held.get(delivery.position) is delivery:
                del self.held[delivery.position]  # Unrenewed, it comes again.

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
        with suppress(Unreachable):  # raised only once the hold is over
            await delivery.ledger.answer(renewal, delivery.kept_until - asked)
        if delivery.fate != "held" or monotonic() > delivery.kept_until:
            raise self._lost(delivery)
        delivery.kept_until = asked + min(self._site.ack_wait * SAFE_SHARE, lease)

    async def close(self) -> None:
        """Give back all that is held."""
        try:
            await self._renew([each for each in self.held.values() if each.lease_end < monotonic()])
            await self.release([each for each in self.held.values() if self.is_held(each)])
            await self.finish_settling()
        finally:
            for delivery in self.held.values():
                delivery.fate = "lost"
            self.held.clear()
            if keeper := self._keeper:
                keeper.cancel()
                await asyncio.wait([keeper])

    async def _tell_server(self, ledger: Ledger, held: list[Delivery], outcome: Outcome) -> None:
        if outcome.kind == "ack":
            return await _deliveries.ack(ledger, held)
        if outcome.kind == "release":
            return await _deliveries.release(ledger, held, outcome.due or 0)
        waiting, dead, failed = [], [], failure(*outcome.error)
        for delivery in held:
            delivery.failures += (failed,)
            wait = self._retry.wait_after(delivery.attempt)
            if wait is None or outcome.kind == "reject":
                dead.append(delivery)
            else:
                waiting.append((delivery, outcome.due or now() + round(wait * 1e6)))
        await _deliveries.put_off(ledger, waiting)
        await _deliveries.bury(ledger, dead)

    def _lost(self, delivery: Delivery) -> LeaseLost:
        why = "it was settled" if delivery.is_settled else "its lease has ended"
        return LeaseLost(
            f"the message at position {delivery.position} of {self._site.address} is no longer "
            f"held: {why}, or its reader was closed"
        )

    async def _keep(self) -> None:
        link, interval = self._site.link, self._site.ack_wait / RENEWALS
        await link.listen(self._subject, self._list)
        try:
            renew_at, told_at = monotonic() + interval, -inf
            while self.held or monotonic() < renew_at:
                if not self._urgent:
                    await self._nudge.wait(renew_at - monotonic())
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
            self._keeper = None
            await link.unlisten(self._subject, self._list)

    async def _renew(self, deliveries: Sequence[Delivery]) -> bool:
        """Sent once only, since a repeat could arrive after the message was settled."""
        asked = monotonic()
        for delivery in deliveries:
            if asked > delivery.kept_until:
                delivery.fate = "lost"
                del self.held[delivery.position]
                self.settled.notify()
        kept = [each for each in deliveries if asked <= each.kept_until]
        ends = [each.lease_end for each in kept]
        replies = await self._site.link.ask(
            [(d.reply, self._renewal(d, asked), None) for d in kept]
        )
        confirmed = [reply is not None and not status(reply) for reply in replies]
        until = asked + self._site.ack_wait * SAFE_SHARE
        for delivery, is_confirmed, end in zip(kept, confirmed, ends, strict=True):
            if is_confirmed and end == delivery.lease_end:
                delivery.kept_until = min(until, end)
        return all(confirmed)

    def _renewal(self, delivery: Delivery, moment: float) -> bytes:
        """Near its end a lease is left to the server, which ends it even if this process stops."""
        left = delivery.lease_end - moment
        return RENEW if left >= self._site.ack_wait else nak(max(round(left * 1e6), 1000))

    async def _list(self, question: Msg) -> None:
        """Answers "*" with all that is held, and anything else with nothing."""
        held = islice(self.held.values(), _MAX_LISTED if question.data == b"*" else 0)
        listed: Listed = os.getpid(), [(d.position, d.attempt, d.since) for d in held if d.since]
        await self._site.link.send(question.reply, msgspec.json.encode(listed))
