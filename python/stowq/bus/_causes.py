"""`cause=`: each publish for an event is stored once, however often the event is handled.

An effect is named by its source, the event's offset, and its number among that handling's publishes
to the topic. A source is a group's epoch in one partition, so a seek, or a group or topic that is
made again, is another. The partition that stores an effect remembers it, and refuses a repeat. A
repeat could be routed elsewhere, so an event that may have been handled before is looked up in all.
Only a cursor that is open stores effects, so no two members do that for one event at a time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from stowq._backend.bus import Deleted
from stowq._errors import Closed, Error, LeaseLost, NotFound
from stowq._os.locks import Mutex
from stowq._os.threads import Scheduler, weakly
from stowq._os.waiting import Backoff, stall_timeout
from stowq.bus._event import Event, Receipt
from stowq.bus._partitions import Partition

# Forgetting costs a sync in each source. It is put off further while there is nothing to forget.
_FORGET_AFTER = 0.5
_LONGEST_PAUSE = 60.0
_FORGETTING_SHARE = 20


class Source:
    """A partition as one cursor of a group reads it. `name` is the same for every such cursor."""

    def __init__(self, partition: Partition[Any], group: str, name: str) -> None:
        self.partition = partition
        self.group = group
        self.name = name
        self.process = os.getpid()
        self.is_open = True
        """While it is, no other member handles its events."""
        self.publishes = 0
        """Those that are under way for its events."""
        self.epoch = 0
        self.highest: dict[tuple[str, int, int], int] = {}
        """For a topic, its count of partitions and an epoch: no later offset has effects there."""
        self.lock = Mutex()

    def try_close(self) -> bool:
        """False while a publish is under way, which could outlast the memory of its repeat."""
        with self.lock:
            if not self.publishes:
                self.is_open = False
            return not self.is_open


class Attempt(NamedTuple):
    """A publish that failed, or the part of one that has no receipts."""

    contents: list[tuple[str | None, object]]
    """Each event's key and value."""
    numbers: Sequence[int]

    def is_repeated_by(self, contents: list[tuple[str | None, object]]) -> bool:
        with suppress(Exception):  # Some values, such as arrays, refuse to be compared.
            return self.contents == contents
        return False


class Handling:
    """One delivery of an event, and how far its publishes to each topic have got.

    Topics go by `Effects.topic`, since a handler may have several handles of one.
    """

    def __init__(self, source: Source, offset: int) -> None:
        self.source = source
        self.offset = offset
        self.epoch = 0
        self.earlier: dict[str, tuple[int, dict[int, Receipt]]] = {}
        """For a topic: its count of partitions, and what earlier handlings stored, by number."""
        self._counts: dict[str, int] = {}
        self._in_doubt: dict[str, list[Attempt]] = {}

    @classmethod
    def of(cls, event: object) -> Handling:
        if not isinstance(event, Event):
            raise TypeError(f"cause must be an event, not {type(event).__name__}")
        source: Source | None = event._origin.source
        if source is None:
            raise ValueError(
                f"{event!r} cannot be a cause, since no group has received it: take it from a "
                "consumer or a subscriber that has a group"
            )
        if source.process != os.getpid():  # Each process would give out the same numbers.
            raise ValueError(
                f"{event!r} cannot be a cause in a forked child: publish in the process that has "
                "received it"
            )
        with source.lock:
            if (handling := getattr(event, "_handling", None)) is None:
                event._handling = handling = cls(source, event.offset)
        return handling

    def begin(self, topic: str, contents: list[tuple[str | None, object]]) -> Sequence[int]:
        """The numbers of a publish. Another try at one that failed gets the same. Call `end`."""
        failed = self._in_doubt.pop(topic, ())
        numbers = next((it.numbers for it in failed if it.is_repeated_by(contents)), None)
        with self.source.lock:
            if numbers is None:
                first = self._counts.get(topic, 0)
                self._counts[topic] = first + len(contents)
                numbers = range(first, first + len(contents))
            self.source.publishes += 1
        return numbers

    def give_back(self, topic: str, numbers: Sequence[int]) -> bool:
        """Let the next publish replace one that stored nothing. False if it was not the last."""
        with self.source.lock:
            if not numbers or self._counts[topic] != numbers[0] + len(numbers):
                return False
            self._counts[topic] = numbers[0]
        return True

    def doubt(self, topic: str, attempts: list[Attempt]) -> None:
        """Keep the numbers of a publish that failed, for another try at the same."""
        self._in_doubt[topic] = attempts
        self.earlier.pop(topic, None)

    def end(self) -> None:
        with self.source.lock:
            self.source.publishes -= 1

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the event is in no group."""
        return type(None), ()


class Effects:
    """What one topic remembers of causes. It forgets each once its commit is on disk."""

    def __init__(self, topic: str, partitions: Sequence[Partition[Any]]) -> None:
        self.topic = topic
        """A name that every handle of the topic has, and no other topic."""
        self._partitions = partitions
        self._sources: dict[str, Source] = {}
        """Those that this process has published for, by name."""
        self._forgetter = Scheduler("stowq-causes")
        self._backoff = Backoff(_FORGET_AFTER, _LONGEST_PAUSE)
        self._due: float | None = None
        self._least_pause = _FORGET_AFTER

    def find(
        self, handling: Handling, partitions: int, numbers: Sequence[int]
    ) -> dict[int, Receipt]:
        """What earlier handlings of the event have stored, by number. Call it before each write.

        Raises:
            LeaseLost: Some of `numbers` are not stored, and the event is no longer this member's.
        """
        source, offset = handling.source, handling.offset
        if not handling.epoch:
            try:
                source.epoch = handling.epoch = source.partition.epoch(source.group, source.epoch)
            except (Closed, NotFound) as error:  # Its bus, its topic or its group has gone.
                raise _lost() from error
        if not source.is_open:
            found = self._search(handling, partitions)[0]
            if any(number not in found for number in numbers):
                raise _lost()
            return found
        self._sources[source.name] = source
        self._plan(self._least_pause)
        searched, found = handling.earlier.get(self.topic, (0, {}))
        if searched == partitions:
            return found
        key = self.topic, partitions, handling.epoch
        with source.lock:
            if is_new := source.highest.get(key, offset) < offset:
                source.highest[key] = offset
        if not is_new:
            found, last = self._search(handling, partitions)
            with source.lock:
                source.highest[key] = max(source.highest.get(key, -1), last, offset)
        handling.earlier[self.topic] = partitions, found
        return found

    def _search(self, handling: Handling, partitions: int) -> tuple[dict[int, Receipt], int]:
        """The event's effects, and its source's highest offset that has any."""
        found, highest = dict[int, Receipt](), -1
        for index, partition in enumerate(self._partitions[:partitions]):
            stored, last = partition.effects(handling.epoch, handling.offset)
            found |= {number: Receipt(index, offset) for number, offset in stored}
            highest = highest if last is None else max(highest, last)
        return found, highest

    # Forgetting

    def _plan(self, pause: float) -> None:
        if self._due is None or monotonic() + pause < self._due:
            self._due = monotonic() + pause
            self._forgetter.later(pause, weakly(self._on_timer))

    def _on_timer(self) -> None:
        if self._due is None or (began := monotonic()) < self._due:
            return
        self._due, forgotten, left = None, 0, 1
        with suppress(Error, OSError), stall_timeout(0):  # A later try forgets it.
            forgotten, left = self._forget()
        self._least_pause = max(_FORGET_AFTER, _FORGETTING_SHARE * (monotonic() - began))
        if forgotten:
            self._backoff.reset()
        # A write may be under way, so another look follows each that found any.
        if forgotten or left:
            self._plan(max(self._backoff.next(), self._least_pause))

    def _forget(self) -> tuple[int, int]:
        """Returns how many causes it has forgotten, and how many of its sources' are left."""
        remembered = [partition.sources() for partition in self._partitions]
        offsets: dict[tuple[int, str], set[int]] = {}
        for sources in remembered:
            for epoch, name, theirs in sources:
                if name in self._sources:
                    offsets.setdefault((epoch, name), set()).update(theirs)
        settled = {key[0]: self._settled(*key, list(each)) for key, each in offsets.items()}
        for partition, sources in zip(self._partitions, remembered, strict=False):
            causes = [
                (epoch, offset)
                for epoch, _, theirs in sources
                for offset in settled.get(epoch, set()).intersection(theirs)
            ]
            if causes:
                partition.forget_causes(causes)
        forgotten = sum(map(len, settled.values()))
        return forgotten, sum(map(len, offsets.values())) - forgotten

    def _settled(self, epoch: int, name: str, offsets: list[int]) -> set[int]:
        source = self._sources[name]
        try:
            return set(source.partition.settled(source.group, epoch, offsets))
        except Deleted:
            # A later topic of that name has causes of its own, from other epochs.
            return set(offsets) if epoch == source.epoch else set()
        except Closed:
            return set()

    def close(self) -> None:
        """Forget what can be, while the topic and its sources are still open."""
        self._forgetter.close()
        if self._sources:
            with suppress(Error, OSError), stall_timeout(0):
                self._forget()
        self._sources = {}


def _lost() -> LeaseLost:
    return LeaseLost(
        "the cause was given back by a rebalance, a seek or a close, or its topic was deleted. "
        "Nothing was published: that is left to whoever gets the event next"
    )
