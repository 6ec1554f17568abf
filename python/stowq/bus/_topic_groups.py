"""A topic's calls that look after groups and their dead letters."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import NotFound
from stowq.bus._arguments import (
    checked_name,
    checked_place,
)
from stowq.bus._assignors import member_name
from stowq.bus._event import DeadEvent, Event, Receipt
from stowq.bus._topic_state import TopicState

if TYPE_CHECKING:
    from stowq._backend.queue import Place
    from stowq.bus._partitions import Partition

T = TypeVar("T")

log = logging.getLogger("stowq.bus")


class TopicGroups(TopicState[T]):
    @property
    def groups(self) -> list[str]:
        """The groups' names, sorted."""
        names = {name for partition in self._partitions for name in partition.groups()}
        return sorted(name for name in names if not name.startswith(PRIVATE))

    def add_group(self, group: str, *, start: Place = "earliest") -> None:
        """Make a group unless it exists, so that events wait for it before it has a member."""
        checked_name("group", group)
        checked_place("start", start)
        self._refresh()
        for partition in self._partitions:
            partition.add_group(group, start)

    def remove_group(self, group: str) -> None:
        """Delete a group with its offsets and dead letters, so that it holds no more room."""
        self._check_group(group)
        if self._has_members(group):
            raise ValueError(
                f"group {group!r} is in use: close its consumers and stop its subscribers, in "
                "every process"
            )
        for partition in self._partitions:
            with suppress(NotFound):
                partition.remove_group(group)
        self._pressure.check_all()

    def _has_members(self, group: str) -> bool:
        if any(member.group == group for member in self._members.copy()):
            return True
        # Only a member can see the others.
        visit = self._catalog.join(self.name, group, member_name("range"), lambda: None)
        try:
            return len(visit.members()) > 1
        finally:
            visit.leave()

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]:
        """The events that `group`'s subscribers have given up on, by partition and offset."""
        self._check_group(group)
        return chain.from_iterable(each.dead_letters(group) for each in self._partitions)

    def retry_dead(self, group: str, events: Iterable[Event[T] | Receipt] | None = None) -> int:
        """Deliver dead letters again, all by default, to `group` only. Returns how many."""
        chosen = self._chosen_dead(group, events)
        return sum(partition.retry_dead(group, offsets) for partition, offsets in chosen)

    def drop_dead(self, group: str, events: Iterable[Event[T] | Receipt] | None = None) -> int:
        """Delete dead letters, all by default. Returns how many."""
        chosen = self._chosen_dead(group, events)
        return sum(partition.drop_dead(group, offsets) for partition, offsets in chosen)

    def _chosen_dead(
        self, group: str, events: Iterable[Event[T] | Receipt] | None
    ) -> Sequence[tuple[Partition[T], list[int] | None]]:
        self._check_group(group)
        if events is None:
            return [(partition, None) for partition in self._partitions]
        offsets: dict[int, list[int]] = {}
        for event in events:
            if not isinstance(event, Event | Receipt):
                raise TypeError(f"give dead letters or receipts, not {type(event).__name__}")
            if isinstance(event, Event) and event.topic != self.name:
                raise ValueError(f"{event!r} is not from topic {self.name!r}")
            offsets.setdefault(self._checked_partition(event.partition), []).append(event.offset)
        return [(self._partitions[index], chosen) for index, chosen in offsets.items()]

    def _limit_dead(self, group: str) -> None:
        """Each partition keeps to `max_dead` by itself. This keeps their sum to it."""
        limit = self._partitions[0].max_dead
        if limit is None or self.partitions == 1:
            return
        while sum(partition.losses(group)[0] for partition in self._partitions) > limit:
            firsts = [
                dead for each in self._partitions for dead in islice(each.dead_letters(group), 1)
            ]
            if oldest := min(firsts, key=attrgetter("timestamp"), default=None):
                log.warning(
                    "%r is dropped: group %r has over %d dead letters", oldest, group, limit
                )
                self._partitions[oldest.partition].drop_dead(group, [oldest.offset])

    def _check_group(self, group: str) -> None:
        self._check_open()
        if checked_name("group", group) not in (groups := self.groups):
            known = ", ".join(groups) or "none"
            raise NotFound(f"topic {self.name!r} has no group {group!r}; it has {known}")
