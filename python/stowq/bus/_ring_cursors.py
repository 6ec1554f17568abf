"""How a partition's owner reads a ring. Both cursors are made under the ring's lock."""

from __future__ import annotations

from collections.abc import Iterator, Set
from functools import partial
from time import monotonic, sleep
from typing import TYPE_CHECKING, Generic, TypeVar

from stowq._errors import LeaseLost
from stowq.bus._event import Event
from stowq.bus._partitions import NO_EVENTS, from_on
from stowq.bus._partitions.ledger import Entry, Ledger, failure_of

if TYPE_CHECKING:
    from stowq._native import Retry
    from stowq.bus._partitions import Wake
    from stowq.bus._partitions.ring import Ring

T = TypeVar("T")


class _Run(list[Event[T]]):
    @property
    def values(self) -> list[T]:
        return [event._value for event in self]


class _RingCursor(Generic[T]):
    was_busy = False

    def __init__(self, ring: Ring[T], ledger: Ledger[T], wake: Wake, keyed: bool = False) -> None:
        self._ring = ring
        self._ledger = ledger
        self._wake = wake
        self._closed = False
        self._alarm: float | None = None
        ledger.give_back(keyed=keyed)

    @property
    def reached(self) -> int:
        with self._ring.lock:
            self._ledger.recall()
            return self._ledger.cursor - 1

    def close(self) -> None:
        with self._ring.lock:
            if not self._closed:
                self._closed = True
                self._ring.readers.pop(self._wake, None)
                self._ring.catch_up(self._ledger)
                self._ledger.give_back()

    def _await_more(self) -> None:
        self._ring.readers[self._wake] = None
        if self._ledger.delayed:
            due = self._ledger.delayed[0][0]
            if self._alarm is None or due < self._alarm:
                self._alarm = due
                self._ring.chores.later(due - monotonic(), partial(self._ring_alarm, due))

    def _ring_alarm(self, due: float) -> None:
        with self._ring.lock:
            if self._alarm != due:
                return
            self._alarm = None
        self._wake()


class RingReader(_RingCursor[T]):
    keeps_turn = False  # A loan is its turn.

    def __init__(self, ring: Ring[T], ledger: Ledger[T], wake: Wake) -> None:
        super().__init__(ring, ledger, wake)
        self._held_aside: list[Entry[T]] = []

    def next(self) -> Event[T] | None:
        ring, ledger = self._ring, self._ledger
        if ring.lock.locked():
            _give_way()
        with ring.lock:
            ledger.recall()
            offset = ledger.cursor
            if offset < ring.tail and not ledger.aside:
                event: Event[T] | None = ring.slots[offset % ring.size]
                if event is not None and event.offset == offset:
                    ledger.cursor = offset + 1
                    return event
        run = self.take(1)
        return run[0] if run else None

    def lend(self, most: int) -> Iterator[Event[T]]:
        ring, ledger = self._ring, self._ledger
        if ledger.cursor == ring.tail or ring.overwrites:
            return NO_EVENTS
        with ring.lock:
            ring.catch_up(ledger)
            # Taking a lent event wakes nobody. A publisher recalls the loan before it sleeps.
            if ring.overwrites or ledger.aside or ring.has_sleeping_senders():
                return NO_EVENTS
            return ledger.lend(ring.between(ledger.cursor, min(ring.tail, ledger.cursor + most)))

    def recall(self) -> Event[T] | None:
        with self._ring.lock:
            self._ledger.recall()
            return self._ledger.last_lent

    def take(self, max_items: int) -> _Run[T] | None:
        ring, ledger = self._ring, self._ledger
        run: _Run[T] = _Run()
        with ring.lock:
            ring.catch_up(ledger)
            while len(run) < max_items and (entry := ledger.hold_next(self)):
                self._held_aside.append(entry)
                run.append(entry.event)
            start = ledger.cursor
            ledger.cursor = min(ring.tail, start + max_items - len(run))
            run += ring.between(start, ledger.cursor)
            if run:
                return run
            self._await_more()
            return None

    def commit(self, offset: int, spared: Set[int]) -> None:
        ring, ledger = self._ring, self._ledger
        with ring.lock:
            ring.catch_up(ledger)
            end = min(offset + 1, ledger.cursor)
            if runs := ledger.overtaken:
                kept = (n for n in spared if n < end and any(n in run for run in runs))
                ledger.overtaken = [range(n, n + 1) for n in kept] + from_on(end, runs)
            passed = range(ledger.committed, end)
            for held in sorted(each for each in spared if each in passed):
                self._held_aside.append(ledger.keep_held(ring.slots[held % ring.size], self))
            ledger.committed = max(ledger.committed, end)
            for entry in self._held_aside:
                if entry.event.offset <= offset and entry.event.offset not in spared:
                    ledger.ack(entry)
            self._held_aside = [entry for entry in self._held_aside if entry.holder is self]
            ring.wake_senders()

    def commit_all(self) -> None:
        ring, ledger = self._ring, self._ledger
        if self._closed:
            return
        if self._held_aside:
            return self.commit(self.reached, frozenset())
        if ring.lock.locked():
            _give_way()
        with ring.lock:
            ledger.recall()
            ledger.committed = ledger.cursor
            ledger.overtaken.clear()
        if ring.has_sleeping_senders():
            ring.wake_senders()


class RingWorker(_RingCursor[T]):
    def __init__(
        self, ring: Ring[T], ledger: Ledger[T], wake: Wake, retry: Retry, keyed: bool
    ) -> None:
        super().__init__(ring, ledger, wake, keyed)
        self._retry = retry

    def claim(self) -> tuple[Event[T], _Claim[T]] | None:
        ring, ledger = self._ring, self._ledger
        with ring.lock:
            ring.catch_up(ledger)
            claim = _Claim(self)
            while (entry := ledger.hold_next(claim)) is None:
                if ledger.cursor == ring.tail:
                    self._await_more()
                    return None
                ledger.add(Entry(ring.slots[ledger.cursor % ring.size]))
                ledger.committed = ledger.cursor = ledger.cursor + 1
            claim.entry, claim.attempt = entry, entry.attempts
            return entry.event, claim

    def suspects_attempt(self) -> int | None:
        return None  # A death ends the bus too.

    def retry_wait(self) -> float | None:
        with self._ring.lock:
            self._ring.catch_up(self._ledger)
            delayed = self._ledger.delayed
            wait = delayed[0][0] - monotonic() if delayed else 0.0
            return wait if wait > 0 else None


class _Claim(Generic[T]):
    __slots__ = ("_worker", "attempt", "entry")

    attempt: int
    entry: Entry[T]

    def __init__(self, worker: RingWorker[T]) -> None:
        self._worker = worker

    def _ledger(self) -> Ledger[T]:
        if self.entry.holder is not self:
            raise LeaseLost(f"{self.entry.event!r} was given back, and is delivered again")
        return self._worker._ledger

    def ack(self) -> None:
        ring = self._worker._ring
        with ring.lock:
            self._ledger().ack(self.entry)
        ring.wake_senders()

    def nack(self, error: BaseException, /) -> None:
        ring, failure = self._worker._ring, failure_of(error)
        with ring.lock:
            ledger = self._ledger()
            ledger.nack(self.entry, failure, self._worker._retry.wait_after(self.attempt))
            ledger.trim_dead(ring.max_dead)
        ring.wake_senders()

    def release(self) -> None:
        with self._worker._ring.lock:
            self._ledger().release(self.entry)


def _give_way() -> None:
    """Let the publisher that has the lock run on, without queueing for the lock.

    A thread that queues is handed the lock before it has the GIL, and so stops the publisher at its
    next event. The two would go on swapping at every event, at several times the cost.
    """
    sleep(0)
