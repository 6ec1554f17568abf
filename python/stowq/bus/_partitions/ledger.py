"""One group's progress through a ring. The ring's lock guards all of it.

Events from `cursor` on have never been delivered. A consumer holds those from `committed` up to
`cursor`. Every other unsettled event is `aside`, with a reference of its own, so that a slow or
failing one pins no slot of the ring.

During a prefetch, `committed` and `cursor` lag behind the consumer, until `end_prefetch`.
"""

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Generic, TypeVar

from stowq._reports import Failure
from stowq.bus._event import Event

T = TypeVar("T")

# Besides the first. An event that is retried for ever must not grow for ever.
_KEPT_FAILURES = 31


@dataclass(slots=True, eq=False)
class Pending(Generic[T]):
    """An event that is set aside, or dead."""

    event: Event[T]
    holder: object = None
    attempts: int = 0
    failures: list[Failure] = field(default_factory=list)
    due: float | None = None


class Ledger(Generic[T]):
    def __init__(self, start: int) -> None:
        self.committed = self.cursor = start
        self.prefetching: tuple[list[Event[T]], Iterator[Event[T]]] | None = None
        self.last_prefetched: Event[T] | None = None
        """The last event that was taken from the latest prefetch, once that has ended."""
        self.end: int | None = None
        """Nothing from this offset on is handed out."""
        self.epoch = 0
        """As a queue's: 0 until it is asked for, and again after a seek."""
        self.dropped = 0
        self.overtaken: list[range] = []
        """What a consumer holds and a limit has passed. It is lost if it is given back."""
        self.aside: dict[int, Pending[T]] = {}
        self.dead: OrderedDict[int, Pending[T]] = OrderedDict()
        self.held = 0
        """How many of `aside` have a holder."""
        self.delayed: list[tuple[float, int]] = []
        self._ready: list[int] = []
        self._keyed = False
        # For each key, its events that are aside. Only the first is ready, delayed or held.
        self._by_key: dict[str, deque[Pending[T]]] = {}

    def floor(self) -> int:
        return min(self.committed, min(self.aside, default=self.committed))

    def prefetch(self, events: list[Event[T]]) -> Iterator[Event[T]]:
        remaining = iter(events)
        self.prefetching, self.last_prefetched = (events, remaining), None
        return remaining

    def end_prefetch(self) -> None:
        """Take back the events that are left, and account for those that were taken."""
        if self.prefetching is not None:
            (events, remaining), self.prefetching = self.prefetching, None
            # `list` empties the iterator in one step, so each event is either taken or left. That
            # needs the GIL, so a free-threaded Python has no prefetch.
            if taken := len(events) - len(list(remaining)):
                self.cursor += taken
                self.committed = self.cursor - 1
                self.last_prefetched = events[taken - 1]
                self.overtaken = []

    def give_back(self, *, keyed: bool = False) -> None:
        """Start afresh for a new owner: nothing is held."""
        self.end_prefetch()
        self.dropped += sum(map(len, self.overtaken))
        self.overtaken = []
        self.cursor = self.committed
        self.held = 0
        self._keyed = keyed
        self._ready, self.delayed, self._by_key = [], [], {}
        for _, entry in sorted(self.aside.items()):
            if entry.holder is not None:
                entry.holder = None
                entry.attempts -= 1
            self._enqueue(entry)

    def seek(self, offset: int) -> None:
        self.committed, self.epoch = offset, 0
        self.aside.clear()
        self.dead = OrderedDict(each for each in self.dead.items() if each[0] < offset)
        self.give_back(keyed=self._keyed)

    def skip_to(self, offset: int) -> None:
        """Count what was not delivered below `offset` as missed, and go on from there."""
        if (start := self.committed) < (end := min(offset, self.cursor)):
            if self.overtaken and self.overtaken[-1].stop == start:
                start = self.overtaken.pop().start
            self.overtaken.append(range(start, end))
        self.dropped += max(offset - self.cursor, 0)
        self.cursor = max(self.cursor, offset)
        self.committed = max(self.committed, offset)

    def drop(self, entries: list[Pending[T]]) -> None:
        for entry in entries:
            if entry.due is None:
                _discard(self._ready, entry.event.offset)
            else:
                _discard(self.delayed, (entry.due, entry.event.offset))
            self._remove(entry)
        self.dropped += len(entries)

    def add(self, entry: Pending[T]) -> None:
        # A forked child may repeat an add that another thread was in the middle of.
        if self.aside.setdefault(entry.event.offset, entry) is entry:
            self._enqueue(entry)

    def keep_held(self, event: Event[T], holder: object) -> Pending[T]:
        """Put aside an event that a consumer holds, so that `committed` may pass it."""
        entry = self.aside[event.offset] = Pending(event, holder, attempts=1)
        self.held += 1
        return entry

    def hold_next(self, holder: object) -> Pending[T] | None:
        """The lowest event aside that is ready."""
        while self.delayed and self.delayed[0][0] <= monotonic():
            offset = self.delayed.pop(0)[1]
            self.aside[offset].due = None
            insort(self._ready, offset)
        if not self.has_ready():
            return None
        entry = self.aside[self._ready.pop(0)]
        entry.holder = holder
        entry.attempts += 1
        self.held += 1
        return entry

    def has_ready(self) -> bool:
        return bool(self._ready) and (self.end is None or self._ready[0] < self.end)

    def readable_end(self, tail: int) -> int:
        return tail if self.end is None else max(self.cursor, min(tail, self.end))

    def is_settled(self, offset: int) -> bool:
        if offset >= self.committed or offset in self.aside or offset in self.dead:
            return False
        return not any(offset in run for run in self.overtaken)

    def ack(self, entry: Pending[T]) -> None:
        self._unhold(entry)
        self._remove(entry)

    def release(self, entry: Pending[T]) -> None:
        self._unhold(entry)
        entry.attempts -= 1
        self._schedule(entry)

    def nack(self, entry: Pending[T], failure: Failure, wait: float | None) -> None:
        """Retry after `wait`, or with None make it a dead letter."""
        self._unhold(entry)
        entry.failures.append(failure)
        del entry.failures[1:-_KEPT_FAILURES]
        if wait is None:
            self._remove(entry)
            self.dead[entry.event.offset] = entry
        else:
            entry.due = monotonic() + wait
            self._schedule(entry)

    def trim_dead(self, limit: int) -> None:
        while len(self.dead) > limit:
            self.dead.popitem(last=False)
            self.dropped += 1

    def take_dead(self, offsets: Iterable[int] | None) -> list[Pending[T]]:
        chosen = self.dead.keys() if offsets is None else self.dead.keys() & offsets
        return [self.dead.pop(offset) for offset in sorted(chosen)]

    def waiting_below(self, offset: int) -> list[Pending[T]]:
        """The events aside that nobody holds."""
        return [entry for n, entry in self.aside.items() if n < offset and entry.holder is None]

    def _unhold(self, entry: Pending[T]) -> None:
        entry.holder = None
        self.held -= 1

    def _enqueue(self, entry: Pending[T]) -> None:
        if self._keyed and entry.event.key is not None:
            same_key = self._by_key.setdefault(entry.event.key, deque())
            same_key.append(entry)
            if len(same_key) > 1:
                return
        self._schedule(entry)

    def _schedule(self, entry: Pending[T]) -> None:
        if entry.due is None:
            insort(self._ready, entry.event.offset)
        else:
            insort(self.delayed, (entry.due, entry.event.offset))

    def _remove(self, entry: Pending[T]) -> None:
        del self.aside[entry.event.offset]
        if self._keyed and (key := entry.event.key) is not None:
            same_key = self._by_key[key]
            was_first = same_key[0] is entry
            same_key.remove(entry)
            if not same_key:
                del self._by_key[key]
            elif was_first:
                self._schedule(same_key[0])


def _discard(ordered: list[Any], element: Any) -> None:
    index = bisect_left(ordered, element)
    if index < len(ordered) and ordered[index] == element:
        del ordered[index]
