"""Getting messages for those who wait on one reader, and no more than they ask for."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import NamedTuple

from stowq._backend.front.arguments import now
from stowq._errors import Closed, Error, LeaseLost
from stowq._native import Retry
from stowq._os.descriptors import Waker
from stowq._queue.poison import QuarantineClock
from stowq.nats._client.connection import Unreachable
from stowq.nats._client.loop import log, spawn
from stowq.nats._client.pulls import Inbox, Pull
from stowq.nats._queue import wire
from stowq.nats._queue.deliveries import Delivery, admit
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.holds import BusQuarantine, Holds
from stowq.nats._queue.lanes import Lanes
from stowq.nats._queue.ledger import Ledger
from stowq.nats._queue.storage import in_lane

_LONGEST_PULL = 2.0
# A pull that expires while the server works on it makes a 2.9 server deliver a message twice.
_SHORTEST_PULL = 0.02
_MAX_PULL = 10_000
_MAX_STRIDE = 256
# What nobody wants any more stays in the buffer this long, in case the caller asks again.
_GRACE = 0.02
_WATCHED_GRACE = 0.25
_BUSY_PAUSE = 0.005
_ERROR_PAUSE = 0.25
_POISON_DELAY = 250_000
_PERMIT_POLL = 0.02
# Nobody announces the last ack of a complete queue.
_END_POLL = 0.25


class ReaderOptions(NamedTuple):
    retry: Retry
    lease: float | None = None
    ordered: bool = False
    quarantine: BusQuarantine | None = None


class Waiter:
    """One call to receive. It is filled on the loop, and the caller reads it after `done`."""

    def __init__(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> None:
        self.got: list[Delivery] = []
        self.error: Exception | None = None
        self.finished = False
        self.deadline = inf if timeout is None else monotonic() + timeout
        self.done: Callable[[], object] = lambda: None
        self._max_items = max_items
        self._max_bytes = max_bytes
        self.linger = linger
        self._linger_end = inf
        self._bytes = 0

    def until(self) -> float:
        """When it is answered with what it has."""
        return self._linger_end if self.got else self.deadline

    def missing(self) -> int:
        """How many to ask for. Sizes are guessed from those so far, so that little goes back."""
        count = self._max_items - len(self.got)
        if self._max_bytes is None:
            return count
        fitting = (self._max_bytes - self._bytes) * len(self.got) // max(self._bytes, 1)
        return min(count, fitting, 4 * len(self.got)) if self.got else 1

    def accept(self, delivery: Delivery) -> bool:
        """False if it is too large, which makes this full."""
        if not self.got:
            self._linger_end = min(monotonic() + self.linger, self.deadline)
        self._bytes += len(delivery.body)
        if self.got and self._max_bytes is not None and self._bytes > self._max_bytes:
            self.close()
            return False
        self.got.append(delivery)
        return True

    def close(self) -> None:
        self._max_items = len(self.got)

    def result(self) -> list[Delivery]:
        if self.error:
            raise self.error
        return self.got

    def finish(self, error: Exception | None = None) -> None:
        self.error, self.finished = error, True
        self.done()


class Fetcher:
    """One reader on the loop: a task that pulls for its waiters, and serves them from a buffer.

    An `ordered` one is its group's only reader, and hands out the lowest position first. So it
    cannot postpone a poison message: it keeps it buffered until the bus's `quarantine` permits it.
    Any other quarantines its own, by handing each out only while it holds nothing else.
    """

    def __init__(self, groups: Groups, ledger: Ledger, options: ReaderOptions) -> None:
        retry, lease, ordered, quarantine = options
        self.holds = Holds(groups.storage, ledger.holders_subject, lease, retry)
        self._groups = groups
        self._storage = groups.storage
        self._ledger = ledger
        self._retry = retry
        self._ordered = ordered
        self._clock = QuarantineClock(f"the group {ledger.name!r} of {self._storage.address}")
        self._quarantines = lease is None and not ordered
        self._quarantine = quarantine
        self._awaits_permit = False
        self._poison_postponed_at = 0.0
        self._asked_in_vain = False
        """Whether a caller left with nothing because of the quarantine, and so still waits."""
        self._inbox = Inbox(self._storage.stream)
        self._wakeup = self._inbox.changed
        self._is_woken = False
        self._waiters: deque[Waiter] = deque()
        self._buffer: deque[Delivery] = deque()
        self._buffer_until = 0.0
        self._lanes = Lanes(ledger)
        self._long_pulls: dict[int, Pull] = {}
        """By priority, the pulls that wait at the server while nothing is ready."""
        self._pulled_at = 0.0
        self.waker: Waker | None = None
        self._armed = False
        """Whether a caller has found nothing, and waits for the waker."""
        self._quarantined: Delivery | None = None
        self._pulls_singly = False
        self._drained = False
        """Whether the last pull took all that was ready."""
        self._reached: dict[int, int] = {}
        """By priority, the highest sequence that its consumer is known to have got to."""
        self._skipped = 0
        """How many in a row have arrived that were for no caller."""
        self._warned_of_keys = ordered
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._inbox.open()
        self._storage.changed.followers.add(self._wakeup)
        self._task = spawn(self._run())

    def submit(self, waiter: Waiter) -> None:
        if self._closing:
            return waiter.finish(Closed("the reader is closed"))
        self._waiters.append(waiter)
        self._wake()

    def withdraw(self, waiter: Waiter) -> None:
        """Its caller has gone, and does not have what it got even if it was answered."""
        with suppress(ValueError):
            self._waiters.remove(waiter)
        if self.waker and not self._closing:
            self.waker.wake()
        self._take_back(waiter)
        self._wake()

    async def watch(self) -> Waker:
        """From now on a call that finds nothing leaves a pull behind, whose answer wakes."""
        if self._closing:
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
        while self._waiters:
            self._waiters.popleft().finish(Closed("the reader is closed"))
        self._storage.changed.followers.discard(self._wakeup)
        self._wake()
        try:
            if not self._storage.connection.connected:
                self._task.cancel()
            await asyncio.wait([self._task])
            expecting = self._inbox.expecting
            await self._inbox.close()
            if self._storage.connection.connected:
                with suppress(LeaseLost):
                    if expecting:
                        # Makes the server forget our pull, which 2.9 would mistake for a reader.
                        await self._ledger.consumer_state()
                    await self._admit()
        finally:
            if self._quarantine:
                self._quarantine.keeps_waiting(self.holds, None, None)
            if self.waker:
                self.waker.wake()  # A forked child's copy of the pipe would hide the close.
                self.waker.close()
            with suppress(LeaseLost):
                await self.holds.close()

    def _wake(self) -> None:
        self._is_woken = True
        self._wakeup.notify()

    async def _run(self) -> None:
        while not self._closing:
            try:
                await self._step()
            except LeaseLost:
                pass  # The group was moved or removed, which the next step sees.
            except Exception as error:
                self._report(error)
                await self._wakeup.wait(_ERROR_PAUSE)

    def _report(self, error: Exception) -> None:
        """Fail the waiters. Those with time left wait out an outage, as the waker's users do."""
        outage = isinstance(error, Unreachable)
        if outage or not (self._waiters or isinstance(error, Error)):
            log.warning("cannot receive from %s: %s", self._storage.address, error)
        for waiter in list(self._waiters):
            if not outage or monotonic() >= waiter.deadline:
                self._waiters.remove(waiter)
                self._take_back(waiter)
                waiter.finish(error)
        if self._armed and self.waker and not outage:
            self._armed = False
            self.waker.wake()

    async def _step(self) -> None:
        self._is_woken = False
        waiters = list(self._waiters)
        await self._end_quarantine_if_due()
        await self._admit()
        if self._waiters or self._armed:
            if self._ledger.group is None or self._ledger.group.paused:
                await self._storage.refresh()
            await self._storage.refresh_if_stale()
            self._ledger = self._groups.known(self._ledger.name)
        if self._waiters and self._ordered:
            await self._gather_given_back()
        if self._quarantine:
            await self._begin_next(self._quarantine)
        has_lanes = bool(self._storage.manifest.priorities)
        if has_lanes and not await self._gather_by_priority():
            return
        self._serve()
        await self._give_back()
        if has_lanes:
            if self._demand() and not self._drained:
                return
        elif (demand := self._demand()) and await self._fetch(max(demand, self._stride())):
            if not (self._storage.manifest.priorities or (self._ordered and self.holds.gave_back)):
                self._serve()
                for waiter in waiters if self._drained else ():
                    if waiter.got and not waiter.finished and waiter.until() <= monotonic():
                        self._finish(waiter)
            return
        if self._storage.manifest.completed:
            await self._end_if_complete()
        await self._end_waits(waiters)
        if not self._is_woken and not self._inbox.arrived:
            await self._idle()

    def _stride(self) -> int:
        """The least to pull, which grows through a long run of messages that are not yet due."""
        return 0 if self._pulls_singly else min(self._skipped // 4, _MAX_STRIDE)

    async def _gather_by_priority(self) -> bool:
        """Fill the buffer from the highest lane down. False if the lanes have changed meanwhile.

        What is buffered already, as by a long pull, counts only once the lanes above it are empty.
        """
        ledger, known = self._ledger, self._storage.lanes
        if not self._demand():
            self._drained = False
            return True
        for priority in await self._current_lanes().to_ask():
            while (missing := self._missing_from(priority)) > 0:
                if not await self._fetch(max(missing, self._stride()), priority):
                    await self._lanes.note_empty(priority)
                    break
                if self._storage.lanes != known or ledger.group is None:
                    return False
                if self._drained and self._missing_from(priority) < missing:
                    break
            else:
                self._drained = False
                break
        else:
            self._drained = True
        return self._storage.lanes == known

    def _current_lanes(self) -> Lanes:
        if self._lanes.ledger is not self._ledger:
            self._lanes = Lanes(self._ledger)
        return self._lanes

    def _missing_from(self, priority: int) -> int:
        return self._demand() - sum(each.priority >= priority for each in self._buffer)

    async def _end_if_complete(self) -> None:
        """End the waits, if the queue is complete and the group has settled all of it."""
        storage = self._storage
        if not (self._waiters or self._armed) or not await storage.has_ended():
            return
        # Counting reads every delayed message, so it waits until it can tell something new.
        is_lingering = any(each.got for each in self._waiters)
        if self._may_pull and not is_lingering and (await self._ledger.consumer_state()).pending:
            return
        counts = await self._groups.stats(self._ledger)
        # Only this reader's own lingering batch may be left, and it need wait for no more.
        if not counts.ready and not counts.delayed:
            for waiter in [each for each in self._waiters if each.got]:
                self._finish(waiter)
        if counts.unsettled or counts.consumer.pending > len(counts.returned):
            return
        if await self._ledger.consumer_state() != counts.consumer:  # The counts may be torn.
            return
        while self._waiters:
            error = Closed(f"the queue {storage.address} is complete, and nothing is left in it")
            self._waiters.popleft().finish(error)
        if self._armed and self.waker:
            self._armed = False
            self.waker.wake()

    async def _begin_next(self, quarantine: BusQuarantine) -> None:
        while True:
            while self._buffer and not self._is_live(self._buffer[0]):
                self._buffer.popleft()
            wanted = self._buffer[0] if self._buffer and (self._waiters or self._armed) else None
            self._awaits_permit = quarantine.keeps_waiting(self.holds, wanted, self._retry.attempts)
            if self._awaits_permit or not (self._waiters and wanted and wanted.prefetched):
                return
            await quarantine.begin(self.holds, wanted, self._retry.attempts)

    def _is_poison(self, delivery: Delivery) -> bool:
        return self._quarantines and delivery.is_poison

    def _needs_quarantine(self, delivery: Delivery) -> bool:
        return self._is_poison(delivery) and not self._clock.is_over

    def _is_live(self, delivery: Delivery) -> bool:
        return self.holds.is_held(delivery) and delivery.ledger.group is not None

    @property
    def _may_pull(self) -> bool:
        group = self._ledger.group
        if self._quarantined and not self.holds.is_held(self._quarantined):
            self._quarantined = None
            self.holds.settled.followers.discard(self._wakeup)
        return group is not None and not group.paused and self._quarantined is None

    def _demand(self) -> int:
        if self._buffer and self._buffer[0].prefetched:
            return 0
        demand = sum(waiter.missing() for waiter in self._waiters) if self._may_pull else 0
        return min(demand, 1 if self._pulls_singly else _MAX_PULL)

    async def _fetch(self, count: int, priority: int = 0) -> bool:
        """Take in what is ready now. False if nothing is."""
        storage, ledger = self._storage, self._ledger
        lanes = storage.lanes
        answer = await ledger.fetch(self._inbox, priority, count)
        self._drained = answer is not None
        newest = storage.connection.newest.get(in_lane(storage.id, priority), 0)
        if answer == "404" and not self._inbox.arrived and self._reached.get(priority, 0) < newest:
            # The consumer hears of a message a moment after its producer, here ourselves, does.
            if (await ledger.next_in_lane(priority) or inf) <= newest:
                await asyncio.sleep(_BUSY_PAUSE)
                return True
            self._reached[priority] = newest
            await ledger.fetch(self._inbox, priority, count)
        if not self._inbox.arrived:
            self._skipped = 0
            await storage.refresh_if_stale()
            return ledger.group is None or storage.lanes != lanes
        await self._admit()
        return True

    async def _admit(self) -> None:
        if not self._inbox.arrived:
            return
        since, arrived = self._inbox.since, self._inbox.collect()
        await self._storage.refresh()
        ledger = self._ledger = self._groups.known(self._ledger.name)
        deliveries = await admit(ledger, arrived, since, self._retry, defer=bool(self._quarantine))
        self.holds.add(deliveries)
        self._skipped = 0 if deliveries else self._skipped + len(arrived)
        if ledger.group and ledger.group.paused:
            return await self.holds.release(deliveries)
        if any(self._is_poison(each) for each in deliveries if each.deaths):
            self._clock.note_poison()
            if self._clock.is_over:
                await self._mark_shared()
        # A message that is outranked again and again must still go back in time.
        if not (self._buffer and self._storage.manifest.priorities):
            self._buffer_until = monotonic() + (_WATCHED_GRACE if self.waker else _GRACE)
        self._buffer += deliveries
        if deliveries:
            last = deliveries[-1]
            self._reached[last.priority] = max(self._reached.get(last.priority, 0), last.seq)
            self._pulls_singly = self._needs_quarantine(deliveries[-1])
            self.holds.gave_back |= self._ordered and deliveries[-1].entry.meta is not None
            if not self._warned_of_keys and wire.KEY in deliveries[0].headers:
                self._warned_of_keys = True
                log.warning(
                    "%s holds messages with keys, but a queue on NATS keeps no order by key "
                    "through retries or between readers; a topic does",
                    self._storage.address,
                )

    async def _gather_given_back(self) -> None:
        """The server sends what was given back first, but in the order of the NAKs."""
        if self.holds.gave_back:
            count = 1
            while self.holds.gave_back and self._may_pull:
                self.holds.gave_back = False
                await self._fetch(count)
                count = min(count * 4, _MAX_PULL)
            self._buffer = deque(sorted(self._buffer, key=lambda delivery: delivery.position))

    def _serve(self) -> None:
        if len(self._buffer) > 1 and self._storage.manifest.priorities:
            self._buffer = deque(sorted(self._buffer, key=lambda delivery: -delivery.priority))
        buffer = self._buffer
        while buffer and self._waiters and self._quarantined is None:
            waiter = self._waiters[0]
            if not self._is_live(delivery := buffer[0]):
                buffer.popleft()
            elif delivery.prefetched:
                break
            elif wire.EXPIRES in delivery.headers and self._expired_in_buffer(delivery):
                self._release_soon([buffer.popleft()], 0)  # Whoever gets it next settles it.
            elif delivery.deaths and self._needs_quarantine(delivery):
                self._serve_in_quarantine(waiter)
            elif waiter.accept(delivery):
                buffer.popleft()
            if waiter.missing() <= 0:
                self._finish(waiter)
        if buffer and self._armed and self.waker and not self._awaits_permit:
            self._armed = False
            self.waker.wake()

    def _expired_in_buffer(self, delivery: Delivery) -> bool:
        return delivery.is_expired and not self._storage.holds_jobs

    def _update_clock(self) -> None:
        """The clock runs while a poison message holds up a caller, or is itself postponed."""
        poison = self._quarantined
        blocked = poison is not None and poison.since > 0 and self.holds.is_held(poison)
        if poison or monotonic() > self._poison_postponed_at + _LONGEST_PULL:
            self._poison_postponed_at = 0
        asked = bool(self._waiters) or self._armed or self._asked_in_vain
        self._asked_in_vain &= blocked
        self._clock.note_waiting((blocked and asked) or self._poison_postponed_at > 0)

    async def _end_quarantine_if_due(self) -> None:
        was_over = self._clock.is_over
        self._update_clock()
        if self._clock.is_over and (self._quarantined or not was_over):
            await self._mark_shared()
            if self._quarantined and not self._quarantined.since:
                self._buffer.appendleft(self._quarantined)
            self._quarantined, self._pulls_singly = None, False
            self.holds.settled.followers.discard(self._wakeup)

    async def _mark_shared(self) -> None:
        poison = list(filter(self._is_poison, self.holds.held.values()))
        if len(poison) > 1:
            await self.holds.mark_shared(self._ledger, poison)

    def _serve_in_quarantine(self, waiter: Waiter) -> None:
        """A message that may kill its holder is handed out only with nothing else at stake."""
        if waiter.got:
            return waiter.close()
        poison = self._buffer.popleft()
        if any(each.since and self.holds.is_held(each) for each in self.holds.held.values()):
            self._release_soon([poison], now() + _POISON_DELAY)
            self._poison_postponed_at = monotonic()
        else:
            self._quarantined = poison
            self.holds.settled.followers.add(self._wakeup)
            self._buffer_until = 0

    async def _give_back(self) -> None:
        """Release a buffer that nobody wants, and only then hand out the quarantined message."""
        unwanted = self._buffer and (self._quarantined or not self._waiters)
        if unwanted and not self._ordered and monotonic() >= self._buffer_until:
            buffer, self._buffer = self._buffer, deque()
            with suppress(LeaseLost):
                await self.holds.release(buffer)
        if (quarantined := self._quarantined) and not quarantined.since and self._waiters:
            self._waiters[0].accept(quarantined)
            self._finish(self._waiters[0])
        elif quarantined and not quarantined.since:
            self._quarantined = None
            self._buffer.appendleft(quarantined)

    def _release_soon(self, deliveries: list[Delivery], due: int) -> None:
        async def release() -> None:
            with suppress(Error):  # Then they come back after `ack_wait`.
                await self.holds.release(deliveries, due)

        spawn(release())

    def _take_back(self, waiter: Waiter) -> None:
        got, waiter.got = waiter.got, []
        if waiter.finished and any(each.lease_end < inf for each in got):
            return self._release_soon(got, 0)
        for delivery in got:
            delivery.since = 0
        self._buffer.extendleft(reversed([each for each in got if each is not self._quarantined]))
        self._buffer_until = monotonic() + _GRACE

    def _finish(self, waiter: Waiter) -> None:
        if waiter.linger and waiter.got:
            waiter.got = [each for each in waiter.got if self.holds.is_held(each)]
            if not waiter.got:
                return
        self._waiters.remove(waiter)
        self._asked_in_vain = self._quarantined is not None and not waiter.got
        self.holds.hand_out(waiter.got)
        if self.waker:
            self._armed = not waiter.got
            self.waker.wake() if waiter.got else self.waker.clear()
        waiter.finish()

    async def _end_waits(self, waiters: list[Waiter]) -> None:
        """Nothing is ready, so answer those of `waiters` whose time is up."""
        if not (over := [waiter for waiter in waiters if waiter.until() <= monotonic()]):
            return
        soon = monotonic() + _SHORTEST_PULL * 2
        for pull in self._long_pulls.values():
            if not pull.over and pull.expires < soon:
                await self._inbox.finish(pull, _ERROR_PAUSE)
        if not self._inbox.arrived:
            for waiter in over:
                if waiter in self._waiters:
                    self._finish(waiter)

    async def _idle(self) -> None:
        """Leave a long pull on each lane, and sleep until one answers or something falls due."""
        moment = monotonic()
        until = min(map(Waiter.until, self._waiters), default=inf)
        count = self._demand() or int(self._armed and self._may_pull and not self._buffer)
        pulls = self._long_pulls
        if ended := [p for p, pull in pulls.items() if pull.over or moment > pull.expires + 1]:
            lost = bool({pulls.pop(priority).status for priority in ended} - {None, "408"})
            if lost:  # Perhaps with its consumer, which is then made again.
                self._lanes = Lanes(self._ledger)
            if lost or moment < self._pulled_at + _BUSY_PAUSE:
                await asyncio.sleep(_ERROR_PAUSE if lost else _BUSY_PAUSE)
                return
        if count and len(pulls) < len(self._storage.lanes):
            await self._storage.refresh_if_stale()
            last = inf if self._armed else max(map(Waiter.until, self._waiters), default=0)
            wait = max(min(last - moment, _LONGEST_PULL), _SHORTEST_PULL)
            # Those that lose to another lane's stay open, so each takes as little as it can.
            count = 1 if self._storage.manifest.priorities else count
            for priority in await self._current_lanes().with_consumers():
                if priority not in pulls:
                    consumer = self._ledger.consumer_of(priority)
                    pulls[priority] = await self._inbox.pull(consumer, count, wait)
            self._pulled_at = moment
        if self._buffer and not self._ordered:
            until = min(until, self._buffer_until)
        if self._buffer and self._buffer[0].prefetched and (self._waiters or self._armed):
            until = min(until, moment + _PERMIT_POLL)
        self._update_clock()
        is_due = self._quarantined and self._clock.is_over
        until = min(until, moment if is_due else self._clock.ends_at)
        if self._waiters or self._armed:
            until = min(until, min((pull.expires for pull in pulls.values()), default=moment) + 1)
            if self._storage.manifest.completed:
                until = min(until, moment + _END_POLL)
        is_answered = self._inbox.arrived or any(pull.over for pull in pulls.values())
        if not self._is_woken and not is_answered:
            await self._wakeup.wait(min(until - moment, 3600))
