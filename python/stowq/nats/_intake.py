"""Getting messages for those who wait on one reader, and no more than they ask for."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress
from math import inf
from time import monotonic

from stowq._backend.front.arguments import now
from stowq._errors import Closed, Error, LeaseLost
from stowq._native import Retry
from stowq._os.descriptors import Waker
from stowq._queue.poison import QuarantineClock
from stowq.nats import _wire
from stowq.nats._admission import admit
from stowq.nats._deliveries import Delivery
from stowq.nats._errors import Unreachable
from stowq.nats._groups import Groups
from stowq.nats._holds import Holds
from stowq.nats._isolation import Turns
from stowq.nats._ledger import Ledger
from stowq.nats._loop import log, spawn
from stowq.nats._pulls import Inbox, Pull, fetch
from stowq.nats._wants import Want

_LONGEST_PULL = 2.0
# A pull that expires while the server works on it makes a 2.9 server deliver a message twice.
_SHORTEST_PULL = 0.02
_MAX_PULL = 10_000
_MAX_STRIDE = 256
# What nobody wants any more stays at hand this long, in case the caller asks again.
_GRACE = 0.02
_RUNG_GRACE = 0.25
_BUSY_PAUSE = 0.005
_TROUBLE_PAUSE = 0.25
_SUSPECT_DELAY = 250_000
_ASK_FOR_TURN = 0.02


class Intake:
    """An `ordered` one is its group's only reader, and hands out the lowest position first.

    So it cannot put a suspect off. It keeps it at hand, `unbegun`, until it gets the `turn`.
    """

    def __init__(
        self,
        groups: Groups,
        ledger: Ledger,
        lease: float | None,
        retry: Retry,
        ordered: bool,
        turn: Turns | None,
    ) -> None:
        self.holds = Holds(groups.site, ledger.holders_subject, lease, retry)
        self._groups = groups
        self._site = groups.site
        self._ledger = ledger
        self._retry = retry
        self._ordered = ordered
        place = f"the group {ledger.name!r} of {self._site.address}"
        self._isolation = QuarantineClock(place)
        self._quarantines = lease is None and not ordered
        self._turn = turn
        self._awaits_turn = False
        self._suspect_due = 0.0
        self._asked_in_vain = False
        self._inbox = Inbox(self._site.stream)
        self._stir = self._inbox.changed
        self._stirred = False
        self._wants: deque[Want] = deque()
        self._hand: deque[Delivery] = deque()
        self._hand_until = 0.0
        self._waiting: Pull | None = None
        self._pulled_at = 0.0
        self.waker: Waker | None = None
        self._armed = False
        self._alone: Delivery | None = None
        self._wary = False
        self._drained = False
        self._reached = 0
        self._passed_over = 0
        self._warned_of_keys = ordered
        self._closed = False
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._inbox.open()
        self._site.changed.followers.add(self._stir)
        self._pump = spawn(self._run())

    def submit(self, want: Want) -> None:
        if self._closed:
            return want.fail(Closed("the reader is closed"))
        self._wants.append(want)
        self._wake()

    def withdraw(self, want: Want) -> None:
        """Its caller has gone, and does not have what it got even if it was answered."""
        with suppress(ValueError):
            self._wants.remove(want)
        if self.waker and not self._closed:
            self.waker.wake()
        self._take_back(want)
        self._wake()

    async def watch(self) -> Waker:
        """From now on a call that finds nothing leaves a pull behind, whose answer rings."""
        if self._closed:
            raise Closed("the reader is closed")
        self.waker = self.waker or Waker()
        self.waker.wake()
        return self.waker

    async def close(self) -> None:
        """Give back all that is held. A call while that is under way waits for the same end."""
        self._closing = self._closing or spawn(self._close())
        if not self._closing.done():
            await self._closing

    async def _close(self) -> None:
        self._closed = True
        while self._wants:
            self._wants.popleft().fail(Closed("the reader is closed"))
        self._site.changed.followers.discard(self._stir)
        self._wake()
        try:
            if not self._site.link.connected:
                self._pump.cancel()
            await asyncio.wait([self._pump])
            expecting = self._inbox.expecting
            await self._inbox.close()
            if self._site.link.connected:
                with suppress(LeaseLost):
                    if expecting:
                        # Makes the server forget our pull, which 2.9 would mistake for a reader.
                        await self._ledger.standing()
                    await self._admit()
        finally:
            if self._turn:
                self._turn.keeps_waiting(self.holds, None, None)
            if self.waker:
                self.waker.wake()  # A forked child's copy of the pipe would hide the close.
                self.waker.close()
            with suppress(LeaseLost):
                await self.holds.close()

    def _wake(self) -> None:
        self._stirred = True
        self._stir.notify()

    async def _run(self) -> None:
        while not self._closed:
            try:
                await self._step()
            except LeaseLost:
                pass  # the group was moved or removed, which the next step sees
            except Exception as error:
                self._report(error)
                await self._stir.wait(_TROUBLE_PAUSE)

    def _report(self, error: Exception) -> None:
        """Those with time to spare wait out an outage, and so does a watched descriptor."""
        outage = isinstance(error, Unreachable)
        if outage or not (self._wants or isinstance(error, Error)):
            log.warning("cannot receive from %s: %s", self._site.address, error)
        for want in list(self._wants):
            if not outage or monotonic() >= want.deadline:
                self._wants.remove(want)
                self._take_back(want)
                want.fail(error)
        if self._armed and self.waker and not outage:
            self._armed = False
            self.waker.wake()

    async def _step(self) -> None:
        self._stirred = False
        askers = list(self._wants)
        await self._limit_isolation()
        await self._admit()
        if self._wants or self._armed:
            if self._ledger.group is None or self._ledger.group.paused:
                await self._site.refresh()
            self._ledger = self._groups.known(self._ledger.name)
        if self._wants and self._ordered:
            await self._gather_given_back()
        if self._turn:
            await self._begin_next(self._turn)
        self._serve()
        await self._give_back()
        if (demand := self._demand()) and await self._fetch(max(demand, self._stride())):
            self._serve_fetched(askers)
            return
        await self._end_waits(askers)
        if not self._stirred and not self._inbox.arrived:
            await self._idle()

    async def _begin_next(self, turn: Turns) -> None:
        while True:
            while self._hand and not self._is_live(self._hand[0]):
                self._hand.popleft()
            wanted = self._hand[0] if self._hand and (self._wants or self._armed) else None
            self._awaits_turn = turn.keeps_waiting(self.holds, wanted, self._retry.attempts)
            if self._awaits_turn or not (self._wants and wanted and wanted.unbegun):
                return
            await turn.begin(self.holds, wanted, self._retry.attempts)

    def _is_poison(self, delivery: Delivery) -> bool:
        return self._quarantines and delivery.is_poison

    def _goes_alone(self, delivery: Delivery) -> bool:
        return self._is_poison(delivery) and not self._isolation.is_over

    def _is_live(self, delivery: Delivery) -> bool:
        return self.holds.is_held(delivery) and delivery.ledger.group is not None

    def _serve_fetched(self, askers: list[Want]) -> None:
        if self._ordered and self.holds.gave_back:
            return
        self._serve()
        if self._drained:
            for want in askers:
                if want.got and not want.finished and want.until() <= monotonic():
                    self._finish(want)

    @property
    def _may_pull(self) -> bool:
        group = self._ledger.group
        if self._alone and not self.holds.is_held(self._alone):
            self._alone = None
            self.holds.settled.followers.discard(self._stir)
        return group is not None and not group.paused and self._alone is None

    def _demand(self) -> int:
        if self._hand and self._hand[0].unbegun:
            return 0
        demand = sum(want.missing() for want in self._wants) if self._may_pull else 0
        return min(demand, 1 if self._wary else _MAX_PULL)

    def _stride(self) -> int:
        """Through a long run of messages that are not yet due, the steps grow."""
        return 0 if self._wary else min(self._passed_over // 4, _MAX_STRIDE)

    async def _fetch(self, count: int) -> bool:
        """Take in what is ready now. False if nothing is."""
        site, ledger = self._site, self._ledger
        answer = await fetch(self._inbox, ledger.consumer, count, ledger.keeps_pulls_open)
        self._drained = answer is not None
        newest = site.link.newest.get(site.id, 0)
        if answer == "404" and not self._inbox.arrived and self._reached < newest:
            # The consumer hears of a message a moment after its producer, here ourselves, does.
            self._reached = (await ledger.standing()).cursor
            if self._reached < min(newest, (await site.stream.span()).end - 1):
                await asyncio.sleep(_BUSY_PAUSE)
                return True
            self._reached = newest
            await fetch(self._inbox, ledger.consumer, count, ledger.keeps_pulls_open)
        if not self._inbox.arrived:
            self._passed_over = 0
            await site.refresh_if_stale()
            return ledger.group is None
        await self._admit()
        return True

    async def _admit(self) -> None:
        if not self._inbox.arrived:
            return
        since, arrived = self._inbox.since, self._inbox.collect()
        await self._site.refresh()
        ledger = self._ledger = self._groups.known(self._ledger.name)
        deliveries = await admit(ledger, arrived, since, self._retry, defer=self._turn is not None)
        self.holds.add(deliveries)
        self._passed_over = 0 if deliveries else self._passed_over + len(arrived)
        if ledger.group and ledger.group.paused:
            return await self.holds.release(deliveries)
        if any(map(self._is_poison, deliveries)):
            self._isolation.note_poison()
            if self._isolation.is_over:
                await self._share_suspects()
        self._hand += deliveries
        self._hand_until = monotonic() + (_RUNG_GRACE if self.waker else _GRACE)
        if deliveries:
            self._reached = max(self._reached, deliveries[-1].seq)
            self._wary = self._goes_alone(deliveries[-1])
            self.holds.gave_back |= self._ordered and deliveries[-1].entry.note is not None
            self._warn_of_keys(deliveries[0])

    async def _gather_given_back(self) -> None:
        """The server sends what was given back first, but in the order of the NAKs."""
        if self.holds.gave_back:
            count = 1
            while self.holds.gave_back and self._may_pull:
                self.holds.gave_back = False
                await self._fetch(count)
                count = min(count * 4, _MAX_PULL)
            self._hand = deque(sorted(self._hand, key=lambda delivery: delivery.position))

    def _serve(self) -> None:
        hand = self._hand
        while hand and self._wants and self._alone is None:
            want = self._wants[0]
            if not self._is_live(delivery := hand[0]):
                hand.popleft()
            elif delivery.unbegun:
                break
            elif delivery.silences and self._goes_alone(delivery):
                self._serve_alone(want)
            elif want.accept(delivery):
                hand.popleft()
            if want.is_full():
                self._finish(want)
        if hand and self._armed and self.waker and not self._awaits_turn:
            self._armed = False
            self.waker.wake()

    def _time_isolation(self) -> None:
        """A caller waits while a suspect is out alone, or is put off for what the caller holds."""
        alone = self._alone
        blocked = alone is not None and alone.since > 0 and self.holds.is_held(alone)
        if self._suspect_due and (alone or monotonic() > self._suspect_due + _LONGEST_PULL):
            self._suspect_due = 0
        asked = bool(self._wants) or self._armed or self._asked_in_vain
        self._asked_in_vain &= blocked
        self._isolation.note_waiting((blocked and asked) or self._suspect_due > 0)

    async def _limit_isolation(self) -> None:
        was_over = self._isolation.is_over
        self._time_isolation()
        if self._isolation.is_over and (self._alone or not was_over):
            await self._share_suspects()
            if self._alone and not self._alone.since:
                self._hand.appendleft(self._alone)
            self._alone, self._wary = None, False
            self.holds.settled.followers.discard(self._stir)

    async def _share_suspects(self) -> None:
        suspects = list(filter(self._is_poison, self.holds.held.values()))
        if len(suspects) > 1:
            await self.holds.note_shared(self._ledger, suspects)

    def _serve_alone(self, want: Want) -> None:
        """A message that may kill its holder is handed out only with nothing else at stake."""
        if want.got:
            return want.close()
        suspect = self._hand.popleft()
        if any(each.since and self.holds.is_held(each) for each in self.holds.held.values()):
            self._release_soon([suspect], now() + _SUSPECT_DELAY)
            self._suspect_due = monotonic()
        else:
            self._alone = suspect
            self.holds.settled.followers.add(self._stir)
            self._hand_until = 0

    async def _give_back(self) -> None:
        unwanted = self._hand and (self._alone or not self._wants)
        if unwanted and not self._ordered and monotonic() >= self._hand_until:
            hand, self._hand = self._hand, deque()
            with suppress(LeaseLost):
                await self.holds.release(hand)
        if (alone := self._alone) and not alone.since and self._wants:
            self._wants[0].accept(alone)
            self._finish(self._wants[0])
        elif alone and not alone.since:
            self._alone = None
            self._hand.appendleft(alone)

    def _release_soon(self, deliveries: list[Delivery], due: int) -> None:
        async def release() -> None:
            with suppress(Error):  # then they come back after ack_wait
                await self.holds.release(deliveries, due)

        spawn(release())

    def _take_back(self, want: Want) -> None:
        got, want.got = want.got, []
        if want.finished and any(each.lease_end < inf for each in got):
            return self._release_soon(got, 0)
        for delivery in got:
            delivery.since = 0
        self._hand.extendleft(reversed([each for each in got if each is not self._alone]))
        self._hand_until = monotonic() + _GRACE

    def _finish(self, want: Want) -> None:
        if want.lingered and want.got:
            want.got = [each for each in want.got if self.holds.is_held(each)]
            if not want.got:
                return
        self._wants.remove(want)
        self._asked_in_vain = self._alone is not None and not want.got
        self.holds.hand_out(want.got)
        if self.waker:
            self._armed = not want.got
            self.waker.wake() if want.got else self.waker.clear()
        want.finish()

    async def _end_waits(self, askers: list[Want]) -> None:
        """Nothing is ready, and was not when these asked."""
        if not (over := [want for want in askers if want.until() <= monotonic()]):
            return
        pull = self._waiting
        if pull and not pull.over and pull.expires < monotonic() + _SHORTEST_PULL * 2:
            await self._inbox.finish(pull, _TROUBLE_PAUSE)
        if not self._inbox.arrived:
            for want in over:
                if want in self._wants:
                    self._finish(want)

    async def _idle(self) -> None:
        moment = monotonic()
        until = min((want.until() for want in self._wants), default=inf)
        count = self._demand() or int(self._armed and self._may_pull and not self._hand)
        if self._waiting and (self._waiting.over or moment > self._waiting.expires + 1):
            lost, self._waiting = self._waiting.status not in (None, "408"), None
            if lost or moment < self._pulled_at + _BUSY_PAUSE:
                await asyncio.sleep(_TROUBLE_PAUSE if lost else _BUSY_PAUSE)
                return
        if count and self._waiting is None:
            await self._site.refresh_if_stale()
            last = inf if self._armed else max((want.until() for want in self._wants), default=0)
            wait = max(min(last - moment, _LONGEST_PULL), _SHORTEST_PULL)
            self._waiting = await self._inbox.pull(self._ledger.consumer, count, wait)
            self._pulled_at = moment
        if self._hand and not self._ordered:
            until = min(until, self._hand_until)
        if self._hand and self._hand[0].unbegun and (self._wants or self._armed):
            until = min(until, moment + _ASK_FOR_TURN)
        self._time_isolation()
        until = min(
            until, moment if self._alone and self._isolation.is_over else self._isolation.ends_at
        )
        if self._wants or self._armed:
            until = min(until, self._waiting.expires + 1 if self._waiting else moment + 1)
        if (
            not self._stirred
            and not self._inbox.arrived
            and not (self._waiting and self._waiting.over)
        ):
            await self._stir.wait(min(until - moment, 3600))

    def _warn_of_keys(self, delivery: Delivery) -> None:
        if not self._warned_of_keys and _wire.KEY in delivery.headers:
            self._warned_of_keys = True
            log.warning(
                "%s holds messages with keys, but a queue on NATS keeps no order by key through "
                "retries or between readers; a topic does",
                self._site.address,
            )
