"""A partition in memory: a ring of references, with a ledger for each of the topic's groups.

Offset n lives in slot n % size, and stays for replay until that slot is needed. Where old events
may be dropped, publishers just overwrite them, and a ledger learns what it has missed when it is
next used.

An event must know which group got it. The stored ones are made for the first consumer's cursor,
which so gets them as they are. Any other reader gets each in a wrapper.
"""

from __future__ import annotations

import logging
import os
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from time import monotonic, time
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import Closed, Full, LeaseLost, NotFound, Repartitioned, TooLarge
from stowq._native import Item, Retry
from stowq._os.fork import after_fork
from stowq._os.locks import hot_mutex, refuse_nested_call
from stowq._os.threads import Scheduler, weakly
from stowq._os.waiting import EVERYONE, FREE_THREADED, Deadline, WaitList
from stowq._reports import Failure, describe
from stowq._units import Place
from stowq.bus._arguments import copied_headers
from stowq.bus._event import (
    NO_ORIGIN,
    DeadEvent,
    Event,
    EventList,
    EventOf,
    Origin,
    Reason,
    Run,
    RunSeenFrom,
    Tombstone,
    seen_from,
)
from stowq.bus._options import Limits
from stowq.bus._partitions import (
    DELETED,
    NO_EVENTS,
    Causes,
    Cursor,
    GroupProgress,
    Headers,
    Publisher,
    Publishers,
    ReadCursor,
    Wake,
    WorkCursor,
    runs_from,
    runs_without,
)
from stowq.bus._partitions.ledger import Ledger, Pending
from stowq.bus._partitions.newest import Newest
from stowq.bus._partitions.repeats import Repeats

T = TypeVar("T")
Row: TypeAlias = tuple[T, str | None, Headers]

log = logging.getLogger("stowq.bus")

_DEFAULT_CAPACITY = 1024
_DEFAULT_MAX_DEAD = 10_000
_EXPIRE_EVERY = 0.1
_LONGEST_PAUSE = 10.0


class _BlankEvent(Event[Any]):
    """`append` fills in its fields, since `Event.__init__` is a fifth of the cost of a publish."""

    __slots__ = ()
    __init__ = object.__init__


@dataclass(slots=True)
class _Write(Generic[T]):
    rows: list[Row[T]]
    partitions: int
    part_size: int
    """How many rows are stored together."""
    dedup_ids: list[str | None] | None = None
    causes: Causes | None = None
    stored: list[int] = field(default_factory=list)

    def next_part(self) -> range:
        return range(len(self.stored), min(len(self.stored) + self.part_size, len(self.rows)))


class RingPartition(Generic[T]):
    """A `Partition`. `lock` guards the slots and the ledgers, and none is taken under it."""

    def __init__(
        self,
        topic: str,
        index: int,
        limits: Limits,
        codec: Any,
        scheduler: Scheduler,
        check_exists: Callable[[], None],
    ) -> None:
        self._check_exists = check_exists
        self.topic = topic
        self.index = index
        self.scheduler = scheduler
        self.limits = limits
        self.lock = hot_mutex()
        self.slots: list[Any] = []
        """Grows up to `size` as events come."""
        self.size = self._room = 1
        self.tail = 0
        self.origin = Origin(None, codec)
        """That of new events. It has a group while a cursor has taken it as its own."""
        # Events below this offset have expired, or were cut off by a smaller size.
        self._first = 0
        # Up to this offset an append needs no further check. Whatever takes room lowers it.
        self._room_until = 0
        # While there is no group, the events from this offset on hold room.
        self._unclaimed = 0
        self._ledgers: dict[str, Ledger[T]] = {}
        self._newest: Newest[T] | None = None
        self._repeats = Repeats()
        self._fenced = self._fence = 0
        self._closed = self._has_warned = self._is_expiry_planned = False
        self._publishers = Publishers()
        self._forget_other_threads()
        self.configure(limits)
        after_fork(self._forget_other_threads)

    def _forget_other_threads(self) -> None:
        self.readers: dict[Wake, None] = {}
        self.senders = WaitList()
        self.batch_senders = WaitList()
        self.origin = Origin(None, self.origin.codec)
        for group, ledger in list(self._ledgers.items()):
            ledger.give_back()
            if group.startswith(PRIVATE):
                self._unclaimed = self._ledgers.pop(group).committed
        self._room_until = 0

    def configure(self, limits: Limits) -> None:
        count = limits.max_count
        capacity = limits.capacity or max(_DEFAULT_CAPACITY, count or 0)
        self._expire()  # What the old age has passed stays gone.
        was_expiring = self.limits.max_age is not None
        with self.lock:
            self.max_dead = _DEFAULT_MAX_DEAD if limits.max_dead is None else limits.max_dead
            self.limits = limits._replace(capacity=capacity, max_dead=self.max_dead)
            self.overwrites = limits.drops_oldest
            self._room = min(capacity, count or capacity)
            if limits.compact != (self._newest is not None):
                self._newest = (
                    Newest(self.between(self.head, self.tail)) if limits.compact else None
                )
            # A smaller capacity must not lose events that still hold room.
            kept = 0 if self.overwrites else self.tail - self._lowest_committed()
            self._resize(max(self._room, min(kept, count or kept)))
            for ledger in self._ledgers.values():
                self.catch_up(ledger)
                ledger.trim_dead(self.max_dead)
            self._changed()
            # The pause that is planned may be too long for the new limits.
            self._is_expiry_planned &= limits.max_age is None or was_expiring
            self._plan_expiry()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._changed()

    # Slots

    @property
    def head(self) -> int:
        return max(self._first, self.tail - self.size)

    def between(self, start: int, end: int) -> list[Event[T]]:
        first, count = start % self.size, end - start
        events = self.slots[first : first + count]
        return events + self.slots[: count - len(events)]

    def _resize(self, size: int) -> None:
        if size != self.size:
            self._first = max(self.head, self.tail - size)
            slots: list[Any] = [None] * min(size, self.tail)
            for event in self.between(self._first, self.tail):
                slots[event.offset % size] = event
            self.slots, self.size = slots, size

    def _older(self, place: Place) -> list[Event[T]]:
        """The events from `place` on that have left their slots, and are their keys' newest."""
        if self._newest is None or place == "latest":
            return []
        events = self._newest.between(place if isinstance(place, int) else 0, self.head)
        return (
            [it for it in events if it.timestamp >= place]
            if isinstance(place, datetime)
            else events
        )

    def _locate(self, place: Place) -> int:
        head = self.head
        if isinstance(place, datetime):
            kept, slots = range(head, self.tail), self.slots
            return head + bisect_left(kept, place, key=lambda n: slots[n % self.size].timestamp)
        if isinstance(place, str):
            return head if place == "earliest" else self.tail
        return min(max(place, head), self.tail)

    # Publishing

    def append(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int:
        event = _BlankEvent()
        event._value = value
        event.topic = self.topic
        event.partition = self.index
        event.offset = offset = self.tail
        event.key = key
        event._headers = headers
        event._time = time()
        event._origin = self.origin
        # Python changes threads only at calls and loops. With none under the lock, a consumer
        # never has to queue for it, which would make the two threads swap at every event.
        with self.lock:
            if offset == self.tail and offset < self._room_until and partitions >= self._fenced:
                self.slots[offset % self.size] = event
                self.tail = offset + 1
                if self.readers:
                    self._wake_readers()
                return offset
        return self.store(_Write([(value, key, headers)], partitions, 1), timeout)[0]

    async def append_async(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int:
        return (await self.store_async(_Write([(value, key, headers)], partitions, 1), timeout))[0]

    def prepare(
        self, values: list[T | Item[T]], atomic: bool, partitions: int, causes: Causes | None
    ) -> _Write[T]:
        rows: list[Row[T]] = [
            (each.value, each.key, None if each.headers is None else copied_headers(each.headers))
            if isinstance(each, Item)
            else (each, None, None)
            for each in values
        ]
        ids = None
        if Item in set(map(type, values)):
            ids = [each.dedup_id if isinstance(each, Item) else None for each in values]
        part_size = len(rows) if atomic else self._room
        return _Write(rows, partitions, part_size, ids if ids and any(ids) else None, causes)

    def stored(self, prepared: _Write[T]) -> Sequence[int]:
        return prepared.stored

    def store(self, prepared: _Write[T], timeout: float | None) -> Sequence[int]:
        deadline = Deadline(timeout)
        while count := len(prepared.next_part()):
            if not self._offer(prepared):
                with self._publishers.adding(count):
                    waiters = self._begin_wait(count, deadline)
                    self._or_full(waiters.wait(partial(self._offer, prepared), deadline.left()))
        return prepared.stored

    async def store_async(self, prepared: _Write[T], timeout: float | None) -> Sequence[int]:
        deadline = Deadline(timeout)
        while count := len(prepared.next_part()):
            if not self._offer(prepared):
                with self._publishers.adding(count):
                    waiters, offer = (
                        self._begin_wait(count, deadline),
                        partial(self._offer, prepared),
                    )
                    self._or_full(await waiters.wait_async(offer, deadline.left()))
        return prepared.stored

    def _offer(self, write: _Write[T]) -> Literal[True] | None:
        """Store the next part of `write`. None if there is no room."""
        part = write.next_part()
        rows = write.rows[part.start : part.stop]
        with self.lock:
            self._check_open()
            if write.partitions < self._fenced:
                raise Repartitioned("the topic has been given more partitions")
            start, now = self.tail, time()
            offsets: Sequence[int] = range(start, start + len(rows))
            new: Sequence[int] = ()
            if write.dedup_ids or write.causes:
                offsets, new = self._without_repeats(write, part)
                rows = [write.rows[index] for index in new]
            if len(rows) > self._room:
                raise TooLarge(f"{len(rows)} events can never fit in {self._name()}")
            free = sys.maxsize if self.overwrites else self._room - self._used()
            if rows and len(rows) > free:
                if self.limits.overflow == "reject":
                    raise Full(self._why_full())
                return None
            end, newest = start + len(rows), self._newest
            if (allocated := len(self.slots)) < self.size and end >= allocated:
                self.slots += [None] * (min(self.size, 2 * end) - allocated)
            for offset, (value, key, headers) in enumerate(rows, start):
                event = Event(value, self.topic, self.index, offset, key, headers, now, self.origin)
                if value is DELETED:
                    event = Tombstone(
                        None, self.topic, self.index, offset, key, headers, now, self.origin
                    )
                if newest is not None:
                    newest.add(event)
                self.slots[offset % self.size] = event
            self.tail = end
            write.stored += offsets
            self._remember(write, new, start)
            # A compacted ring has to see every event here.
            self._room_until = start + free if newest is None else 0
            if len(self.slots) < self.size:
                self._room_until = min(self._room_until, len(self.slots))
            if new or (newest is not None and newest.has_tombstones):
                self._plan_expiry()
            self._wake_readers()
            if free > len(rows):
                self.senders.wake()
            return True

    def _without_repeats(self, write: _Write[T], part: range) -> tuple[list[int], list[int]]:
        """The offset that each row is to have, and the indexes of those that are no repeats."""
        causes, window = write.causes, self.limits.dedup_window
        effects = self._repeats.effects(causes.source, causes.offset) if causes else {}
        self._repeats.expire(window)
        offsets, new, new_ids = list[int](), list[int](), dict[str, int]()
        for index in part:
            offset = effects.get(causes.numbers[index]) if causes else None
            dedup_id = write.dedup_ids[index] if write.dedup_ids and window else None
            if offset is None and dedup_id is not None:
                offset = new_ids.get(dedup_id, self._repeats.original(dedup_id))
            if offset is None:
                offset = self.tail + len(new)
                new.append(index)
                if dedup_id is not None:
                    new_ids[dedup_id] = offset
            offsets.append(offset)
        return offsets, new

    def _remember(self, write: _Write[T], new: Sequence[int], start: int) -> None:
        for offset, index in enumerate(new, start):
            if write.causes:
                self._repeats.add_effect(write.causes, write.causes.numbers[index], offset)
            if write.dedup_ids and (dedup_id := write.dedup_ids[index]) is not None:
                self._repeats.add_id(dedup_id, offset)

    def _begin_wait(self, count: int, deadline: Deadline) -> WaitList:
        if deadline.left() != 0:
            refuse_nested_call()
            if not self._has_warned:
                self._has_warned = True
                with self.lock:
                    reason = self._why_full()
                log.warning("a publisher waits, because %s", reason)
        return self.senders if count == 1 else self.batch_senders

    def _or_full(self, is_stored: bool | None) -> None:
        if not is_stored:
            with self.lock:
                raise Full(self._why_full())

    def _why_full(self) -> str:
        ledgers = self._ledgers
        slowest = max(ledgers, key=lambda group: self._held_by(ledgers[group]), default=None)
        if slowest is None:
            reason = "it has no group and no consumer yet"
        elif slowest.startswith(PRIVATE):
            reason = "a consumer with no group has not got past its events"
        else:
            reason = f"group {slowest!r} has not committed its events"
        return f"{self._name()} is full: {reason}"

    def _name(self) -> str:
        return f"partition {self.index} of topic {self.topic!r} (capacity {self._room})"

    def _wake_readers(self) -> None:
        while self.readers:
            self.readers.popitem()[0]()

    def wake_senders(self) -> None:
        self.senders.wake()
        self.batch_senders.wake(EVERYONE)

    def _changed(self) -> None:
        self._room_until = 0
        self._wake_readers()
        self.senders.wake(EVERYONE)
        self.batch_senders.wake(EVERYONE)

    # Room and retention

    def _lowest_committed(self) -> int:
        lowest = min((each.committed for each in self._ledgers.values()), default=self._unclaimed)
        return max(lowest, self.head)

    def _held_by(self, ledger: Ledger[T]) -> int:
        ledger.end_prefetch()
        in_ring = self.tail - max(ledger.committed, self.head)
        return in_ring + len(ledger.aside) - min(len(ledger.delayed), self._room)

    def _used(self) -> int:
        if not self._ledgers:
            # A compacted ring loses only replaced events when it overwrites.
            return 0 if self._newest is not None else self.tail - self._lowest_committed()
        return max(map(self._held_by, self._ledgers.values()))

    def used(self) -> int:
        with self.lock:
            return min(self._used(), self.size)

    def blocked(self) -> list[Publisher]:
        return self._publishers.needing_more_than(self._room - self.used())

    def catch_up(self, ledger: Ledger[T]) -> None:
        """Under the lock: take from `ledger` what has been dropped."""
        ledger.end_prefetch()
        if ledger.committed < (head := self.head):
            ledger.skip_to(head)
        if self.overwrites:
            extra = len(ledger.aside) - ledger.held - self._room
            if extra > 0:
                waiting = (entry for entry in ledger.aside.values() if entry.holder is None)
                ledger.drop(list(islice(waiting, extra)))

    def _plan_expiry(self) -> None:
        """Under the lock: have it looked at again, if anything in it goes with time."""
        if self._is_expiry_planned or self._closed:
            return
        if self.limits.max_age is not None:
            pause = _EXPIRE_EVERY
        elif self._newest is not None and self._newest.has_tombstones and not self._fenced:
            pause = min(max(self.limits.kept_for / 8, _EXPIRE_EVERY), _LONGEST_PAUSE)
        elif self._repeats.expire(self.limits.dedup_window):
            pause = _LONGEST_PAUSE
        else:
            return
        self._is_expiry_planned = True
        self.scheduler.later(pause, weakly(self._keep_expiring))

    def _keep_expiring(self) -> None:
        self._expire()
        with self.lock:
            self._is_expiry_planned = False
            self._repeats.expire(self.limits.dedup_window)
            self._plan_expiry()

    def _expire(self) -> None:
        # Once the topic has grown, a tombstone may hide an event in another partition.
        if (newest := self._newest) is not None and newest.has_tombstones and not self._fenced:
            with self.lock:
                self._discard(newest.tombstones_before(time() - self.limits.kept_for))
        if (max_age := self.limits.max_age) is None:
            return
        with self.lock:
            cutoff, head = time() - max_age, self.head
            while head < self.tail and self.slots[head % self.size]._time < cutoff:
                self._first = head + 1
                self.slots[head % self.size] = None
                head += 1
            for ledger in self._ledgers.values():
                self.catch_up(ledger)
                if expired := [e for e in ledger.waiting_below(head) if e.event._time < cutoff]:
                    ledger.drop(expired)
                    self._wake_readers()
            if self._used() < self._room:
                self.wake_senders()

    def _discard(self, offsets: Iterable[int]) -> None:
        """Under the lock: forget those that every group has committed, and what they replaced."""
        if self._newest is None:
            return
        for ledger in self._ledgers.values():
            ledger.end_prefetch()
        end = min((each.floor() for each in self._ledgers.values()), default=self.tail)
        for offset in offsets:
            if offset < end:
                self._newest.remove(offset)
                for slot in range(self.head, offset + 1):
                    self.slots[slot % self.size] = None
                self._first = max(self._first, offset + 1)

    def _check_open(self) -> None:
        if self._closed:
            self._check_exists()
            raise Closed("the bus is closed")

    def span(self) -> tuple[int, int, int]:
        self._expire()
        with self.lock:
            self._check_open()
            older = self._older("earliest")
            return (
                older[0].offset if older else self.head,
                self.tail,
                self.tail - self.head + len(older),
            )

    def count(self, start: int, end: int) -> int:
        with self.lock:
            older = self._newest.between(start, min(end, self.head)) if self._newest else ()
            return len(older) + len(range(max(start, self.head), min(end, self.tail)))

    def replay(self, start: Place) -> Iterator[Event[T]]:
        self._expire()
        with self.lock:
            events = self._older(start) + self.between(self._locate(start), self.tail)
        return map(partial(seen_from, NO_ORIGIN), events)

    # Groups

    def _ledger(self, group: str) -> Ledger[T]:
        self._check_open()
        if group not in self._ledgers:
            raise NotFound(f"topic {self.topic!r} has no group {group!r}")
        self.catch_up(self._ledgers[group])
        return self._ledgers[group]

    def groups(self) -> list[str]:
        return sorted(self._ledgers.copy())

    def add_group(self, group: str, start: Place) -> None:
        self._expire()
        with self.lock:
            self._check_open()
            if group not in self._ledgers:
                self._ledgers[group] = ledger = Ledger[T](self._locate(start))
                for event in self._older(start):
                    ledger.add(Pending(event))
                self._changed()

    def is_paused(self, group: str) -> bool:
        return False

    def pause(self, group: str) -> None:
        raise AssertionError("no command reaches a bus in memory")

    def remove_group(self, group: str) -> None:
        with self.lock:
            self._unclaimed = self._ledger(group).committed
            del self._ledgers[group]
            self._changed()

    def seek(self, group: str, to: Place) -> None:
        self._expire()
        with self.lock:
            (ledger := self._ledger(group)).seek(self._locate(to))
            for event in self._older(to):
                ledger.dead.pop(event.offset, None)
                ledger.add(Pending(event))
            self._changed()

    def advance(self, group: str, keep: int) -> int:
        with self.lock:
            ledger = self._ledger(group)
            before, target = ledger.dropped, self.tail - keep
            ledger.skip_to(target)
            ledger.drop(ledger.waiting_below(target))
            self._changed()
            return ledger.dropped - before

    def is_held(self, group: str) -> bool:
        return False  # An owner gives everything back before it lets go.

    def read(self, group: str, wake: Wake) -> _RingReader[T]:
        with self.lock:
            ledger = self._ledger(group)
            origin = self.origin if self.origin.group is None else Origin()
            origin.group = group
            return _RingReader(self, ledger, origin, wake)

    def work(self, group: str, wake: Wake, retry: Retry, keyed: bool) -> _RingWorker[T]:
        with self.lock:
            return _RingWorker(self, self._ledger(group), Origin(group), wake, retry, keyed)

    def lag(self, group: str) -> int:
        with self.lock:
            ledger = self._ledger(group)
            passed = sum(map(len, ledger.overtaken))
            return self.tail - ledger.committed + len(ledger.aside) + passed

    def progress(self, group: str) -> GroupProgress:
        with self.lock:
            ledger = self._ledger(group)
            return GroupProgress(ledger.floor(), len(ledger.dead), ledger.dropped)

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]:
        with self.lock:
            dead = self._ledger(group).dead.copy()
        return (
            DeadEvent(each.event, (self.topic, self.index, n), group, each.attempts, each.failures)
            for n, each in sorted(dead.items())
        )

    def retry_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        with self.lock:
            ledger = self._ledger(group)
            revived = ledger.take_dead(offsets)
            for entry in revived:
                entry.event._handling = None
                ledger.add(Pending(entry.event))
            self._changed()
            return len(revived)

    def drop_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        with self.lock:
            return len(self._ledger(group).take_dead(offsets))

    def require(self, feature: str) -> None:
        """It offers them all."""

    def fenced(self) -> int:
        return self._fenced

    def fence(self, partitions: int) -> int | None:
        with self.lock:
            if self._fenced < partitions:
                self._fenced, self._fence = partitions, self.tail
                for ledger in self._ledgers.values():
                    ledger.end = self.tail if ledger.end is None else ledger.end
                self._changed()
            return self._fence if self._fenced == partitions else None

    def original(self, dedup_id: str) -> int | None:
        with self.lock:
            self._repeats.expire(self.limits.dedup_window)
            return self._repeats.original(dedup_id)

    def discard(self, offsets: list[int]) -> None:
        with self.lock:
            self._discard(offsets)

    def sync(self) -> None:
        """Nothing here outlasts a power cut."""

    def sync_group(self, group: str) -> None:
        """Nor does a commit."""

    def epoch(self, group: str, known: int) -> int:
        with self.lock:
            ledger = self._ledger(group)
            ledger.epoch = ledger.epoch or int.from_bytes(os.urandom(8))
            return ledger.epoch

    def settled(self, group: str, epoch: int, offsets: list[int]) -> list[int]:
        with self.lock:
            if (
                self._closed
                or (ledger := self._ledgers.get(group)) is None
                or ledger.epoch != epoch
            ):
                return offsets
            self.catch_up(ledger)
            return list(filter(ledger.is_settled, offsets))

    def effects(self, source: int, offset: int) -> tuple[list[tuple[int, int]], int | None]:
        with self.lock:
            repeats = self._repeats
            return list(repeats.effects(source, offset).items()), repeats.last_offset(source)

    def sources(self) -> list[tuple[int, str | None, list[int]]]:
        with self.lock:
            return self._repeats.sources()

    def forget_causes(self, causes: list[tuple[int, int]]) -> None:
        with self.lock:
            self._repeats.forget(causes)


class _RingCursor(Cursor, Generic[T]):
    """It is made under the ring's lock."""

    def __init__(
        self,
        ring: RingPartition[T],
        ledger: Ledger[T],
        origin: Origin,
        wake: Wake,
        keyed: bool = False,
    ) -> None:
        self.origin = origin
        self._ring = ring
        self._ledger = ledger
        self._wake = self.on_repartitioned = wake
        self._closed = False
        self._timer_due: float | None = None
        ledger.give_back(keyed=keyed)

    @property
    def reached(self) -> int:
        with self._ring.lock:
            self._ledger.end_prefetch()
            return self._ledger.cursor - 1

    @property
    def received(self) -> int:
        with self._ring.lock:
            self._ledger.end_prefetch()
            return -1 if self._ledger.has_ready() else self._ledger.cursor - 1

    def bound(self, partitions: int, end: int | None) -> None:
        with self._ring.lock:
            self._ledger.end_prefetch()
            # The catalog tells each member of a growth, and the member then bounds it again.
            self._ledger.end = 0 if partitions < self._ring.fenced() else end

    def close(self) -> None:
        with self._ring.lock:
            if not self._closed:
                self._closed = True
                self._ring.readers.pop(self._wake, None)
                self._ring.catch_up(self._ledger)
                self._ledger.give_back()
                if self._ring.origin is self.origin:
                    self._ring.origin = Origin(None, self.origin.codec)

    def _await_more(self) -> None:
        self._ring.readers[self._wake] = None
        if self._ledger.delayed:
            due = self._ledger.delayed[0][0]
            if self._timer_due is None or due < self._timer_due:
                self._timer_due = due
                self._ring.scheduler.later(due - monotonic(), partial(self._on_timer, due))

    def _on_timer(self, due: float) -> None:
        with self._ring.lock:
            if self._timer_due != due:
                return
            self._timer_due = None
        self._wake()


class _RingReader(_RingCursor[T], ReadCursor[T]):
    """It takes several events in a row by a prefetch, and not by keeping its turn."""

    def __init__(
        self, ring: RingPartition[T], ledger: Ledger[T], origin: Origin, wake: Wake
    ) -> None:
        super().__init__(ring, ledger, origin, wake)
        self._as_own = partial(seen_from, origin)
        self._held_aside: list[Pending[T]] = []

    def next(self, prefetch: int) -> Event[T] | None:
        ring, ledger = self._ring, self._ledger
        self.prefetched = NO_EVENTS
        with ring.lock:
            if ledger.prefetching:
                ledger.end_prefetch()
            offset = ledger.cursor
            if offset < ring.tail and not ledger.aside and ledger.end is None:
                slot = offset % ring.size
                event: Event[T] | None = ring.slots[slot]
                if event is not None and event.offset == offset:
                    ledger.cursor = offset + 1
                    # Taking a prefetched event wakes nobody, so a publisher that is about to
                    # sleep ends the prefetch, and none begins while it sleeps.
                    is_awaited = ring.senders.sleepers or ring.batch_senders.sleepers
                    if prefetch and not (ring.overwrites or is_awaited or FREE_THREADED):
                        left = ring.tail - offset - 1
                        end = slot + 1 + (prefetch if prefetch < left else left)
                        if events := ring.slots[slot + 1 : end]:
                            self.prefetched = ledger.prefetch(events)
                    # If an event was made for this cursor, so were all that follow it.
                    if event._origin is self.origin:
                        return event
                    if self.prefetched is not NO_EVENTS:
                        self.prefetched = map(self._as_own, self.prefetched)
                    return self._as_own(event)
        run = self.take(1)
        return next(iter(run)) if run else None

    def end_prefetch(self) -> Event[T] | None:
        with self._ring.lock:
            self._ledger.end_prefetch()
            event = self._ledger.last_prefetched
        return event if event is None or event._origin is self.origin else self._as_own(event)

    def take(self, max_items: int) -> Run[T] | None:
        ring, ledger = self._ring, self._ledger
        run: EventList[T] = EventList()
        with ring.lock:
            ring.catch_up(ledger)
            while len(run) < max_items and (entry := ledger.hold_next(self)):
                self._held_aside.append(entry)
                run.append(entry.event)
            start = ledger.cursor
            ledger.cursor = min(ledger.readable_end(ring.tail), start + max_items - len(run))
            run += ring.between(start, ledger.cursor)
            if run:
                return run if run[0]._origin is self.origin else RunSeenFrom(self.origin, run)
            self._await_more()
            return None

    def commit(self, offset: int, spared: Set[int]) -> None:
        ring, ledger = self._ring, self._ledger
        with ring.lock:
            ring.catch_up(ledger)
            end = min(offset + 1, ledger.cursor)
            if runs := ledger.overtaken:
                kept = (n for n in spared if n < end and any(n in run for run in runs))
                ledger.overtaken = [range(n, n + 1) for n in kept] + runs_from(end, runs)
            passed = range(ledger.committed, end)
            for held in sorted(each for each in spared if each in passed):
                self._held_aside.append(ledger.keep_held(ring.slots[held % ring.size], self))
            ledger.committed = max(ledger.committed, end)
            for entry in self._held_aside:
                if entry.event.offset <= offset and entry.event.offset not in spared:
                    ledger.ack(entry)
            self._held_aside = [entry for entry in self._held_aside if entry.holder is self]
            ring.wake_senders()

    def reject(self, event: Event[T], error: Reason) -> bool:
        ring, ledger, failure = self._ring, self._ledger, _failure(error)
        with ring.lock:
            ring.catch_up(ledger)
            if (entry := self._take_out(event)) is None:
                return False
            ledger.nack(entry, failure, None)
            ledger.trim_dead(ring.max_dead)
        ring.wake_senders()
        return True

    def _take_out(self, event: Event[T]) -> Pending[T] | None:
        """Separate `event` from the others that are held, unless it is not one of them."""
        ring, ledger, offset = self._ring, self._ledger, event.offset
        if (entry := ledger.aside.get(offset)) and entry.holder is self:
            self._held_aside.remove(entry)
            return entry
        if ledger.committed <= offset < ledger.cursor:
            earlier = ring.between(ledger.committed, offset)
            self._held_aside += [ledger.keep_held(each, self) for each in earlier]
            ledger.committed = offset + 1
        elif (others := runs_without(offset, ledger.overtaken)) is not None:
            ledger.overtaken = others
        else:
            return None
        stored: Any = event._contents if isinstance(event, EventOf) else event
        return ledger.keep_held(stored, self)

    def commit_all(self) -> None:
        ring, ledger = self._ring, self._ledger
        if self._closed:
            return
        if self._held_aside:
            return self.commit(self.reached, frozenset())
        with ring.lock:
            ledger.end_prefetch()
            ledger.committed = ledger.cursor
            ledger.overtaken.clear()
        if ring.senders.sleepers or ring.batch_senders.sleepers:
            ring.wake_senders()


class _RingWorker(_RingCursor[T], WorkCursor[T]):
    """It meets no poison: a handler that kills its process ends this bus too."""

    def __init__(
        self,
        ring: RingPartition[T],
        ledger: Ledger[T],
        origin: Origin,
        wake: Wake,
        retry: Retry,
        keyed: bool,
    ) -> None:
        super().__init__(ring, ledger, origin, wake, keyed)
        self._retry = retry

    def claim(self) -> tuple[Event[T], _Claim[T]] | None:
        ring, ledger = self._ring, self._ledger
        with ring.lock:
            ring.catch_up(ledger)
            claim = _Claim(self)
            while (entry := ledger.hold_next(claim)) is None:
                if ledger.cursor == ledger.readable_end(ring.tail):
                    self._await_more()
                    return None
                ledger.add(Pending(ring.slots[ledger.cursor % ring.size]))
                ledger.committed = ledger.cursor = ledger.cursor + 1
            claim.entry, claim.attempt = entry, entry.attempts
            return entry.event, claim

    def retry_wait(self) -> float | None:
        with self._ring.lock:
            self._ring.catch_up(self._ledger)
            delayed = self._ledger.delayed
            wait = delayed[0][0] - monotonic() if delayed else 0.0
            return wait if wait > 0 else None


class _Claim(Generic[T]):
    __slots__ = ("_worker", "attempt", "entry")

    attempt: int
    entry: Pending[T]

    def __init__(self, worker: _RingWorker[T]) -> None:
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

    def nack(self, error: Reason, /) -> None:
        self._fail(error, self._worker._retry.wait_after(self.attempt))

    def reject(self, error: Reason, /) -> None:
        self._fail(error, None)

    def _fail(self, error: Reason, wait: float | None) -> None:
        ring, failure = self._worker._ring, _failure(error)
        with ring.lock:
            ledger = self._ledger()
            ledger.nack(self.entry, failure, wait)
            ledger.trim_dead(ring.max_dead)
        ring.wake_senders()

    def release(self) -> None:
        with self._worker._ring.lock:
            self._ledger().release(self.entry)


def _failure(error: Reason) -> Failure:
    return Failure(datetime.now(UTC), *describe(error))
