"""Each key's newest event: reading them while compaction goes on, and across added partitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any, Generic, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import Error
from stowq._os.threads import Scheduler, weakly
from stowq._os.waiting import stall_timeout
from stowq.bus._event import Event
from stowq.bus._layout import Layout
from stowq.bus._partitions import Partition

T = TypeVar("T")

COPYING = f"{PRIVATE}backup"
"""The group that a backup joins, so that no sweep takes an event whose successor its copy lacks."""

# A sweep reads the whole topic, so it takes one part in this many of the time at most.
_SWEEPING_SHARE = 100
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 60.0


def age_of(layout: Layout, event: Event[Any]) -> tuple[int, datetime]:
    """What orders a key's events that are in different partitions."""
    return layout.generation(event.partition, event.offset), event.timestamp


class _Reading(Generic[T]):
    """The newest event of each key in one partition, as far as it has been read."""

    def __init__(self, partition: Partition[T]) -> None:
        self.newest: dict[str, Event[T]] = {}
        self._partition = partition
        self._end: int | None = None

    def read_on(self) -> bool:
        """False if compaction took any meanwhile: what replaced those may be still to come."""
        partition, start = self._partition, self._end or 0
        end = partition.span()[1]
        expected, count, self._end, is_first = partition.count(start, end), 0, start, not start
        for event in partition.replay(start):
            if event.offset >= end:
                break
            count, self._end = count + 1, event.offset + 1
            if event.key is not None:
                self.newest[event.key] = event
        # Events that are on their way to the disk are counted, and are not replayed.
        if count + partition.count(self._end, end) == expected:
            return True
        if is_first:  # An event may have gone since, and then its tombstone before that was read.
            for key, event in list(self.newest.items()):
                if not partition.count(event.offset, event.offset + 1):
                    del self.newest[key]
        return False


def newest_events(
    partitions: Sequence[Partition[T]], refresh: Callable[[], Layout]
) -> tuple[list[dict[str, Event[T]]], Layout]:
    """For each partition, each key's newest event there, as of some moment during the call."""
    readings: list[_Reading[T]] = []
    layout, rounds = refresh(), 0
    while True:
        readings += map(_Reading, partitions[len(readings) : layout.partitions])
        are_whole = [reading.read_on() for reading in readings]
        before, layout, rounds = layout, refresh(), rounds + 1
        # A key may have moved to a partition that was read first, and been swept from the other.
        if all(are_whole) and layout == before and (rounds > 1 or not layout.growths):
            return [reading.newest for reading in readings], layout


def newest_by_key(
    partitions: Sequence[Partition[T]], refresh: Callable[[], Layout]
) -> dict[str, Event[T]]:
    """Each key's newest event, unless that is a tombstone."""
    tables, layout = newest_events(partitions, refresh)
    newest = tables[0]
    for table in tables[1:]:
        for key, event in table.items():
            if key not in newest or age_of(layout, event) > age_of(layout, newest[key]):
                newest[key] = event
    return {key: event for key, event in newest.items() if not event.deleted}


def latest(partitions: Sequence[Partition[T]], refresh: Callable[[], Layout]) -> dict[str, T]:
    return {key: event.value for key, event in newest_by_key(partitions, refresh).items()}


class Sweeper:
    """Compacts across the partitions of a topic that has grown, where no one queue can.

    A key that has moved leaves its last event behind. That is discarded once the key has a later
    one elsewhere, and a tombstone only once nothing of its key is left for it to hide.
    """

    def __init__(
        self,
        partitions: Sequence[Partition[Any]],
        refresh: Callable[[], Layout],
        has_members: Callable[[str], bool],
    ) -> None:
        self._has_members = has_members
        self._partitions = partitions
        self._refresh = refresh
        self._scheduler = Scheduler("stowq-compact")
        self._is_planned = False
        self._swept_at: list[int] | None = None
        """The partitions' ends at a sweep that left nothing to do."""
        self._duration = 0.0

    def plan(self) -> None:
        if not self._is_planned:
            self._is_planned = True
            pause = min(
                max(self._partitions[0].limits.kept_for / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE
            )
            self._scheduler.later(max(pause, _SWEEPING_SHARE * self._duration), weakly(self._run))

    def close(self) -> None:
        self._scheduler.close()

    def _run(self) -> None:
        self._is_planned = False
        if not self._partitions[0].limits.compact:
            return
        with suppress(Error, OSError), stall_timeout(0):  # The next sweep tries again.
            if (ends := [each.span()[1] for each in self._partitions]) != self._swept_at:
                began = monotonic()
                self._swept_at = ends if self._sweep() else None
                self._duration = monotonic() - began
        self.plan()

    def _sweep(self) -> bool:
        """True if there was nothing to discard, and no tombstone waits."""
        tables, layout = newest_events(self._partitions, self._refresh)
        by_key: dict[str, list[Event[Any]]] = {}
        for table in tables:
            for key, event in table.items():
                by_key.setdefault(key, []).append(event)
        due = datetime.now(UTC) - timedelta(seconds=self._partitions[0].limits.kept_for)
        spent: dict[int, list[int]] = {}
        has_tombstones = False
        for events in by_key.values():
            *replaced, newest = sorted(events, key=lambda event: age_of(layout, event))
            has_tombstones |= newest.deleted
            is_due = newest.deleted and not replaced and newest.timestamp <= due
            for event in [newest] if is_due else replaced:
                spent.setdefault(event.partition, []).append(event.offset)
        # Asked after the reading: a backup that begins later copies all the successors.
        if spent and self._has_members(COPYING):
            return False
        for partition in self._partitions if spent else ():
            partition.sync()  # Or a power cut could take the event that has replaced one.
        for index, offsets in spent.items():
            self._partitions[index].discard(offsets)
        return not (spent or has_tombstones)
