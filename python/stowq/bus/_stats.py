"""What a topic and the monitor report."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stowq._errors import NotFound
from stowq.bus._partitions import Partition


@dataclass(frozen=True, slots=True)
class Watermark:
    """A partition's utilisation has crossed a watermark."""

    topic: str
    partition: int
    utilization: float


@dataclass(frozen=True, slots=True)
class SlowConsumer:
    """A group has fallen more than `Backpressure.lag` events behind on a partition."""

    topic: str
    partition: int
    group: str | None
    """None for a consumer or a subscriber with no group."""
    lag: int
    skipped: int
    """How many events `slow_consumer="advance"` has just made it skip."""


@dataclass(frozen=True, slots=True)
class PartitionStats:
    partition: int
    head: int
    """The offset of the oldest event that is kept."""
    tail: int
    """The offset after the newest event."""
    count: int
    """Events that are kept, committed ones included. Offsets may have gaps."""
    utilization: float
    """The fraction of its capacity that holds uncommitted events, or 0 if it has no capacity."""


@dataclass(frozen=True, slots=True)
class GroupStats:
    lags: dict[int, int]
    """By partition, the events not yet committed."""
    offsets: dict[int, int]
    """By partition, the lowest offset not yet committed."""
    dead: int
    dropped: int
    """Events and dead letters that a limit has dropped."""

    @property
    def lag(self) -> int:
        return sum(self.lags.values())


@dataclass(frozen=True, slots=True)
class TopicStats:
    name: str
    partitions: list[PartitionStats]
    groups: dict[str, GroupStats]

    @property
    def count(self) -> int:
        return sum(partition.count for partition in self.partitions)

    @property
    def lag(self) -> dict[str, int]:
        """By group, the events not yet committed."""
        return {name: group.lag for name, group in self.groups.items()}


def utilization(partition: Partition[Any]) -> float:
    capacity = partition.capacity
    return 0.0 if capacity is None else min(partition.used() / capacity, 1.0)


def topic_stats(name: str, partitions: Sequence[Partition[Any]], groups: list[str]) -> TopicStats:
    return TopicStats(
        name,
        [PartitionStats(i, *each.span(), utilization(each)) for i, each in enumerate(partitions)],
        {group: _group_stats(partitions, group) for group in groups},
    )


def _group_stats(partitions: Sequence[Partition[Any]], group: str) -> GroupStats:
    lags, offsets, dead, dropped = {}, {}, 0, 0
    for index, partition in enumerate(partitions):
        # Another process may be half way through adding or removing the group.
        with suppress(NotFound):
            lags[index], offsets[index] = partition.lag(group), partition.committed(group)
            losses = partition.losses(group)
            dead, dropped = dead + losses[0], dropped + losses[1]
    return GroupStats(lags, offsets, dead, dropped)
