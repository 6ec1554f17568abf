"""`cause=`: each publish for an event is stored once, however often the event is handled.

An effect is named by its source, the event's offset, and its number among that handling's publishes
to the topic. A source is a group's epoch in one partition, so a seek, or a group or topic that is
made again, is another. The partition that stores an effect remembers it, and refuses a repeat. A
repeat could be routed elsewhere, so an event that may have been handled before is looked up in all.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from stowq._backend.bus import Deleted
from stowq._errors import Closed, Error, LeaseLost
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
        self.is_open = True
        """While it is, no other member handles its events."""
        self.epoch = 0
        self.highest: dict[tuple[Effects, int, int], int] = {}
        """For a topic, its count of partitions and an epoch: no later offset has effects there."""
        self.lock = Mutex()


class Handling:
    """One delivery of an event, and how far its publishes to each topic have got."""

    def __init__(self, source: Source, offset: int) -> None:
        self.source = source
        self.offset = offset
        self.epoch = 0
        self.counts: dict[Effects, int] = {}
        self.earlier: dict[tuple[Effects, int], dict[int, Receipt]] = {}
        """For a topic and its count of partitions: what earlier handlings stored, by number."""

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
        with source.lock:
            if (handling := getattr(event, "_handling", None)) is None:
                event._handling = handling = cls(source, event.offset)
        return handling

    def take_numbers(self, effects: Effects, count: int) -> range:
        with self.source.lock:
            first = self.counts.get(effects, 0)
            self.counts[effects] = first + count
        return range(first, first + count)

    def give_back(self, effects: Effects, numbers: range) -> None:
        """After a publish that has stored nothing, so that another try gets the same numbers."""
        with self.source.lock:
            if self.counts[effects] == numbers.stop:
                self.counts[effects] = numbers.start

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the event is in no group."""
        return type(None), ()


class Effects:
    """What one topic remembers of causes. It forgets each once its commit is on disk."""

    def __init__(self, partitions: Sequence[Partition[Any]]) -> None:
        self._partitions = partitions
        self._sources: dict[str, Source] = {}
        """Those that this process has published for, by name."""
        self._forgetter = Scheduler("stowq-causes")
        self._backoff = Backoff(_FORGET_AFTER, _LONGEST_PAUSE)
        self._due: float | None = None
        self._least_pause = _FORGET_AFTER

    def find(self, handling: Handling, partitions: int, numbers: range) -> dict[int, Receipt]:
        """What earlier handlings of the event have stored, by number. Call it before each write.

        Raises:
            LeaseLost: The event is another member's by now, and its effects may be forgotten.
        """
        source, offset = handling.source, handling.offset
        if not handling.epoch:
            source.epoch = handling.epoch = source.partition.epoch(source.group, source.epoch)
        self._sources[source.name] = source
        self._plan(self._least_pause)
        if not source.is_open:
            found = self._search(handling, partitions)[0]
            if any(number not in found for number in numbers) and source.partition.settled(
                source.group, handling.epoch, [offset]
            ):
                raise LeaseLost(
                    f"the cause was given back by a rebalance, a seek or a close, and group "
                    f"{source.group!r} has got past it since. Nothing was published"
                )
            return found
        if (known := handling.earlier.get((self, partitions))) is not None:
            return known
        key, found = (self, partitions, handling.epoch), {}
        with source.lock:
            if is_new := source.highest.get(key, offset) < offset:
                source.highest[key] = offset
        if not is_new:
            found, last = self._search(handling, partitions)
            with source.lock:
                source.highest[key] = max(source.highest.get(key, -1), last, offset)
        return handling.earlier.setdefault((self, partitions), found)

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
