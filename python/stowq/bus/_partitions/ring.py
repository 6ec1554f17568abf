"""Publishing into a fixed ring of references, within the room that the groups' ledgers leave.

An event stays, for replay, until its slot is needed. Where old events may be dropped, publishers
just overwrite them, and a ledger learns what it has missed when it is next used.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Sequence
from functools import partial
from itertools import islice
from time import time
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import Closed, Full, TooLarge
from stowq._native import Item
from stowq._os.waiting import EVERYONE, Deadline, WaitList
from stowq.bus._arguments import copied_headers
from stowq.bus._event import Event
from stowq.bus._forks import renew_after_fork
from stowq.bus._partitions import Publisher, Publishers, Wake
from stowq.bus._partitions.ledger import Entry, Ledger
from stowq.bus._ring_slots import Slots

if TYPE_CHECKING:
    from stowq.bus._chores import Chores
    from stowq.bus._options import TopicOptions

T = TypeVar("T")
Row: TypeAlias = tuple[T, str | None, dict[str, str] | None]

log = logging.getLogger("stowq.bus")

DEFAULT_CAPACITY = 1024
DEFAULT_MAX_DEAD = 10_000
_new_object = object.__new__


class Ring(Slots[T]):
    def __init__(
        self, topic: str, index: int, options: TopicOptions, codec: Any, chores: Chores
    ) -> None:
        super().__init__()
        self.topic = topic
        self.index = index
        self.chores = chores
        self._codec = codec
        # Up to this offset an append needs no further check. Whatever takes room lowers it.
        self._room_until = 0
        # What holds room while there is no group: all from here on.
        self._unclaimed = 0
        self._ledgers: dict[str, Ledger[T]] = {}
        self._closed = False
        self._warned = False
        self._max_age: float | None = None
        self._after_fork()
        renew_after_fork(self)
        self.configure(options)

    def _after_fork(self) -> None:
        self.lock = threading.Lock()
        self.readers: dict[Wake, None] = {}
        self.senders = WaitList()
        self.batch_senders = WaitList()
        self._publishers = Publishers()

    def configure(self, options: TopicOptions) -> None:
        count = options._max_count
        self.expire()  # What the old age has passed stays gone.
        with self.lock:
            self.capacity = options.capacity or max(DEFAULT_CAPACITY, count or 0)
            self.max_dead = DEFAULT_MAX_DEAD if options.max_dead is None else options.max_dead
            self.overwrites = options._drops_oldest
            self._rejects = options.overflow == "reject"
            self._max_age = options._max_age
            self._room = min(self.capacity, count or self.capacity)
            # A smaller capacity must not lose events that still hold room.
            kept = 0 if self.overwrites else self.tail - self._lowest_committed()
            self._resize(max(self._room, min(kept, count or kept)))
            for ledger in self._ledgers.values():
                self.catch_up(ledger)
                ledger.trim_dead(self.max_dead)
            self._changed()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._changed()

    # Publishing

    def append(
        self, value: T, key: str | None, headers: dict[str, str] | None, timeout: float | None
    ) -> int:
        with self.lock:
            offset = self.tail
            if offset < self._room_until:
                # Calling the class would be a fifth of the cost of a publish.
                event = _new_object(Event)
                event._value = value
                event.topic = self.topic
                event.partition = self.index
                event.offset = offset
                event.key = key
                event._headers = headers
                event._time = time()
                event._codec = self._codec
                self.slots[offset % self.size] = event
                self.tail = offset + 1
                if self.readers:
                    self._wake_readers()
                return offset
        return self.store([[(value, key, headers)]], timeout)[0]

    async def append_async(
        self, value: T, key: str | None, headers: dict[str, str] | None, timeout: float | None
    ) -> int:
        return (await self.store_async([[(value, key, headers)]], timeout))[0]

    def prepare(self, values: list[T | Item[T]], atomic: bool) -> list[list[Row[T]]]:
        """The batch in parts, each of which is stored whole."""
        rows: list[Row[T]] = [
            (each.value, each.key, None if each.headers is None else copied_headers(each.headers))
            if isinstance(each, Item)
            else (each, None, None)
            for each in values
        ]
        if atomic:
            return [rows]
        return [rows[start : start + self._room] for start in range(0, len(rows), self._room)]

    def store(self, prepared: list[list[Row[T]]], timeout: float | None) -> Sequence[int]:
        offsets: list[int] = []
        deadline = Deadline(timeout)
        for rows in prepared:
            stored = self._offer(rows)
            if stored is None:
                with self._publishers.adding(len(rows)):
                    parking = self._parking(rows, deadline)
                    stored = parking.wait(partial(self._offer, rows), deadline.left())
            offsets += self._or_full(stored)
        return offsets

    async def store_async(
        self, prepared: list[list[Row[T]]], timeout: float | None
    ) -> Sequence[int]:
        offsets: list[int] = []
        deadline = Deadline(timeout)
        for rows in prepared:
            stored = self._offer(rows)
            if stored is None:
                with self._publishers.adding(len(rows)):
                    parking = self._parking(rows, deadline)
                    stored = await parking.wait_async(partial(self._offer, rows), deadline.left())
            offsets += self._or_full(stored)
        return offsets

    def _offer(self, rows: list[Row[T]]) -> range | None:
        with self.lock:
            self._check_open()
            if len(rows) > self._room:
                raise TooLarge(f"{len(rows)} events can never fit in {self._name()}")
            free = sys.maxsize if self.overwrites else self._room - self._used()
            if len(rows) > free:
                if self._rejects:
                    raise Full(self._why_full())
                return None
            start, now = self.tail, time()
            end = start + len(rows)
            if (allocated := len(self.slots)) < self.size and end >= allocated:
                self.slots += [None] * (min(self.size, 2 * end) - allocated)
            for offset, (value, key, headers) in enumerate(rows, start):
                event = Event(value, self.topic, self.index, offset, key, headers, now, self._codec)
                self.slots[offset % self.size] = event
            self.tail = end
            self._room_until = start + free
            if len(self.slots) < self.size:
                self._room_until = min(self._room_until, len(self.slots))
            self._wake_readers()
            if free > len(rows):
                self.senders.wake()
            return range(start, end)

    def _parking(self, rows: list[Row[T]], deadline: Deadline) -> WaitList:
        if not self._warned and deadline.left() != 0:
            self._warned = True
            with self.lock:
                reason = self._why_full()
            log.warning("a publisher waits, because %s", reason)
        return self.senders if len(rows) == 1 else self.batch_senders

    def _or_full(self, stored: range | None) -> range:
        if stored is None:
            with self.lock:
                raise Full(self._why_full())
        return stored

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

    def has_sleeping_senders(self) -> bool:
        return bool(self.senders.sleepers or self.batch_senders.sleepers)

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
        ledger.recall()
        in_ring = self.tail - max(ledger.committed, self.head)
        return in_ring + len(ledger.aside) - min(len(ledger.delayed), self._room)

    def _used(self) -> int:
        if not self._ledgers:
            return self.tail - self._lowest_committed()
        return max(map(self._held_by, self._ledgers.values()))

    def used(self) -> int:
        with self.lock:
            return min(self._used(), self.size)

    def blocked(self) -> list[Publisher]:
        return self._publishers.needing_more_than(self._room - self.used())

    def catch_up(self, ledger: Ledger[T]) -> None:
        """Under the lock: take from `ledger` what has been dropped."""
        ledger.recall()
        if ledger.committed < (head := self.head):
            ledger.skip_to(head)
        if self.overwrites:
            extra = len(ledger.aside) - ledger.held - self._room
            if extra > 0:
                waiting = (entry for entry in ledger.aside.values() if entry.holder is None)
                ledger.drop(list(islice(waiting, extra)))

    def expire(self) -> None:
        if self._max_age is None:
            return
        with self.lock:
            cutoff, head = time() - self._max_age, self.head
            while head < self.tail and self.slots[head % self.size]._time < cutoff:
                self.slots[head % self.size] = None
                head += 1
            self._first = head
            for ledger in self._ledgers.values():
                self.catch_up(ledger)
                if expired := self._waiting_below(ledger, head, older_than=cutoff):
                    ledger.drop(expired)
                    self._wake_readers()
            if self._used() < self._room:
                self.wake_senders()

    @staticmethod
    def _waiting_below(ledger: Ledger[T], offset: int, older_than: float) -> list[Entry[T]]:
        return [
            entry
            for entry in ledger.aside.values()
            if entry.holder is None and entry.event.offset < offset
            if entry.event._time < older_than
        ]

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the bus is closed")
