"""One group's progress through a ring. The ring's lock guards all of it.

Events from `cursor` on have never been delivered. A consumer holds those from `committed` up to
`cursor`. Every other unsettled event is `aside`, with a reference of its own, so that a slow or
failing one pins no slot of the ring.

While events are `lent`, `committed` and `cursor` lag behind the consumer, until `recall`.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Iterator
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Generic, TypeVar

from stowq._reports import Failure, describe
from stowq.bus._event import Event

T = TypeVar("T")

# Besides the first. An event that is retried for ever must not grow for ever.
_KEPT_FAILURES = 31


class Entry(Generic[T]):
    __slots__ = ("attempts", "due", "event", "failures", "holder")

    def __init__(self, event: Event[T]) -> None:
        self.event = event
        self.attempts = 0
        self.failures: list[Failure] = []
        self.due: float | None = None
        self.holder: object = None


class Ledger(Generic[T]):
    def __init__(self, start: int) -> None:
        self.committed = self.cursor = start
        self.lent: Iterator[Event[T]] | None = None
        self._loan: list[Event[T]] = []
        self.last_lent: Event[T] | None = None
        """The last event that was taken from the latest loan, once that has ended."""
        self.dropped = 0
        self.overtaken: list[range] = []
        """What a consumer holds and a limit has passed. It is lost if it is given back."""
        self.aside: dict[int, Entry[T]] = {}
        self.dead: OrderedDict[int, Entry[T]] = OrderedDict()
        self.held = 0
        """How many of `aside` have a holder."""
        self.delayed: list[tuple[float, int]] = []
        self._ready: list[int] = []
        self._keyed = False
        # For each key, its events that are aside. Only the first is ready, delayed or held.
        self._lines: dict[str, deque[Entry[T]]] = {}

    def floor(self) -> int:
        return min(self.committed, min(self.aside, default=self.committed))

    def lend(self, events: list[Event[T]]) -> Iterator[Event[T]]:
        self.lent, self._loan, self.last_lent = iter(events), events, None
        return self.lent

    def recall(self) -> None:
        """End the loan, and account for the events that were taken."""
        if self.lent is not None:
            # `list` empties the iterator in one step, so each event is either taken or left.
            if taken := len(self._loan) - len(list(self.lent)):
                self.cursor += taken
                self.committed = self.cursor - 1
                self.last_lent = self._loan[taken - 1]
                self.overtaken = []
            self.lent, self._loan = None, []

    def give_back(self, *, keyed: bool = False) -> None:
        """Start afresh for a new owner: nothing is held."""
        self.recall()
        self.dropped += sum(map(len, self.overtaken))
        self.overtaken = []
        self.cursor = self.committed
        self.held = 0
        self._keyed = keyed
        self._ready, self.delayed, self._lines = [], [], {}
        for _, entry in sorted(self.aside.items()):
            if entry.holder is not None:
                entry.holder = None
                entry.attempts -= 1
            self._line_up(entry)

    def seek(self, offset: int) -> None:
        self.committed = offset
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

    def drop(self, entries: list[Entry[T]]) -> None:
        for entry in entries:
            self._unschedule(entry)
            self._remove(entry)
        self.dropped += len(entries)

    def add(self, entry: Entry[T]) -> None:
        self.aside[entry.event.offset] = entry
        self._line_up(entry)

    def keep_held(self, event: Event[T], holder: object) -> Entry[T]:
        """Put aside an event that a consumer holds, so that `committed` may pass it."""
        entry = self.aside[event.offset] = Entry(event)
        entry.holder, entry.attempts = holder, 1
        self.held += 1
        return entry

    def hold_next(self, holder: object) -> Entry[T] | None:
        """The lowest event aside that is ready."""
        while self.delayed and self.delayed[0][0] <= monotonic():
            offset = self.delayed.pop(0)[1]
            self.aside[offset].due = None
            insort(self._ready, offset)
        if not self._ready:
            return None
        entry = self.aside[self._ready.pop(0)]
        entry.holder = holder
        entry.attempts += 1
        self.held += 1
        return entry

    def ack(self, entry: Entry[T]) -> None:
        self._let_go(entry)
        self._remove(entry)

    def release(self, entry: Entry[T]) -> None:
        self._let_go(entry)
        entry.attempts -= 1
        self._schedule(entry)

    def nack(self, entry: Entry[T], failure: Failure, wait: float | None) -> None:
        """Retry after `wait`, or with None make it a dead letter."""
        self._let_go(entry)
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

    def _let_go(self, entry: Entry[T]) -> None:
        entry.holder = None
        self.held -= 1

    def _line_up(self, entry: Entry[T]) -> None:
        if self._keyed and entry.event.key is not None:
            line = self._lines.setdefault(entry.event.key, deque())
            line.append(entry)
            if len(line) > 1:
                return
        self._schedule(entry)

    def _schedule(self, entry: Entry[T]) -> None:
        if entry.due is None:
            insort(self._ready, entry.event.offset)
        else:
            insort(self.delayed, (entry.due, entry.event.offset))

    def _unschedule(self, entry: Entry[T]) -> None:
        if entry.due is None:
            _discard(self._ready, entry.event.offset)
        else:
            _discard(self.delayed, (entry.due, entry.event.offset))

    def _remove(self, entry: Entry[T]) -> None:
        del self.aside[entry.event.offset]
        if self._keyed and (key := entry.event.key) is not None:
            line = self._lines[key]
            was_first = line[0] is entry
            line.remove(entry)
            if not line:
                del self._lines[key]
            elif was_first:
                self._schedule(line[0])


def failure_of(error: BaseException) -> Failure:
    return Failure(datetime.now(UTC), *describe(error))


def _discard(ordered: list[Any], element: Any) -> None:
    index = bisect_left(ordered, element)
    if index < len(ordered) and ordered[index] == element:
        del ordered[index]
