"""A partition in memory: a ring, with a ledger for each of the topic's groups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import NotFound
from stowq.bus._event import DeadEvent, Event
from stowq.bus._partitions import Wake
from stowq.bus._partitions.ledger import Entry, Ledger
from stowq.bus._partitions.ring import Ring
from stowq.bus._ring_cursors import RingReader, RingWorker

if TYPE_CHECKING:
    from stowq._backend.queue import Place
    from stowq._native import Retry
    from stowq.bus._chores import Chores
    from stowq.bus._options import TopicOptions
    from stowq.bus._typing import Typing

T = TypeVar("T")


class Rings:
    def __init__(self, chores: Chores) -> None:
        self._chores = chores

    def open(
        self, topic: str, index: int, options: TopicOptions, typing: Typing, create: bool
    ) -> RingPartition[Any]:
        return RingPartition(topic, index, options, typing.codec, self._chores)

    def close(self) -> None:
        pass


class RingPartition(Ring[T]):
    orders_keys = True

    def _after_fork(self) -> None:
        super()._after_fork()
        for group, ledger in list(self._ledgers.items()):
            if group.startswith(PRIVATE):
                self.remove_group(group)
            else:
                ledger.give_back()

    def span(self) -> tuple[int, int, int]:
        self.expire()
        with self.lock:
            self._check_open()
            return self.head, self.tail, self.tail - self.head

    def replay(self, start: Place) -> Iterator[Event[T]]:
        self.expire()
        with self.lock:
            return iter(self.between(self._locate(start), self.tail))

    def _ledger(self, group: str) -> Ledger[T]:
        self._check_open()
        if group not in self._ledgers:
            raise NotFound(f"topic {self.topic!r} has no group {group!r}")
        self.catch_up(self._ledgers[group])
        return self._ledgers[group]

    def groups(self) -> list[str]:
        return sorted(self._ledgers.copy())

    def add_group(self, group: str, start: Place) -> None:
        self.expire()
        with self.lock:
            self._check_open()
            if group not in self._ledgers:
                self._ledgers[group] = Ledger(self._locate(start))
                self._changed()

    def remove_group(self, group: str) -> None:
        with self.lock:
            self._unclaimed = self._ledger(group).committed
            del self._ledgers[group]
            self._changed()

    def seek(self, group: str, to: Place) -> None:
        self.expire()
        with self.lock:
            self._ledger(group).seek(self._locate(to))
            self._changed()

    def advance(self, group: str, keep: int) -> int:
        with self.lock:
            ledger = self._ledger(group)
            before, target = ledger.dropped, self.tail - keep
            ledger.skip_to(target)
            ledger.drop(self._waiting_below(ledger, target, older_than=float("inf")))
            self._changed()
            return ledger.dropped - before

    def is_held(self, group: str) -> bool:
        return False  # An owner gives everything back before it lets go.

    def read(self, group: str, wake: Wake) -> RingReader[T]:
        with self.lock:
            return RingReader(self, self._ledger(group), wake)

    def work(self, group: str, wake: Wake, retry: Retry, keyed: bool) -> RingWorker[T]:
        with self.lock:
            return RingWorker(self, self._ledger(group), wake, retry, keyed)

    def committed(self, group: str) -> int:
        with self.lock:
            return self._ledger(group).floor()

    def lag(self, group: str) -> int:
        with self.lock:
            ledger = self._ledger(group)
            passed = sum(map(len, ledger.overtaken))
            return self.tail - ledger.committed + len(ledger.aside) + passed

    def losses(self, group: str) -> tuple[int, int]:
        with self.lock:
            ledger = self._ledger(group)
            return len(ledger.dead), ledger.dropped

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]:
        with self.lock:
            dead = self._ledger(group).dead.copy()
        return (
            DeadEvent(
                entry.event, (self.topic, self.index, offset), group, entry.attempts, entry.failures
            )
            for offset, entry in sorted(dead.items())
        )

    def retry_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        with self.lock:
            ledger = self._ledger(group)
            revived = _take_dead(ledger, offsets)
            for entry in revived:
                ledger.add(Entry(entry.event))
            self._changed()
            return len(revived)

    def drop_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        with self.lock:
            return len(_take_dead(self._ledger(group), offsets))


def _take_dead(ledger: Ledger[T], offsets: Iterable[int] | None) -> list[Entry[T]]:
    chosen = ledger.dead.keys() if offsets is None else ledger.dead.keys() & offsets
    return [ledger.dead.pop(offset) for offset in sorted(chosen)]
