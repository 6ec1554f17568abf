"""One member of a group: it follows the assignment, and knows which partitions to look at.

Consumers and subscribers are both built on it. They read under `lock`; everything slow, such as
opening a partition, happens outside that lock, so partitions that do not move keep flowing. A
partition is let go only while none of its events is in hand.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stowq._backend.bus import PRIVATE
from stowq._errors import Closed, LeaseLost, NotFound
from stowq._os.waiting import EVERYONE, WaitList
from stowq.bus._assignors import member_name, share
from stowq.bus._forks import renew_after_fork
from stowq.bus._partitions import NO_EVENTS, Cursor, Partition, Wake

if TYPE_CHECKING:
    from stowq._backend.bus import Membership
    from stowq._backend.queue import Place
    from stowq.bus._event import Event
    from stowq.bus._topic import Topic

C = TypeVar("C", bound=Cursor)

# A dying owner's locks go a moment after the news of its death, and nothing announces that.
_FIRST_RETRY = 0.005
_LONGEST_RETRY = 0.25


class Lane(Generic[C]):
    """A partition that a member owns."""

    __slots__ = ("cursor", "in_hand", "index", "may_be_retrying", "open")

    cursor: C

    def __init__(self, index: int) -> None:
        self.index = index
        self.open = True
        """False once it is on its way to another member."""
        self.in_hand = 0
        self.may_be_retrying = True


class _Alone:
    """The membership of a private group."""

    def members(self) -> list[str]:
        return []

    def claim(self, partitions: Set[int]) -> Set[int]:
        return partitions

    def leave(self) -> None:
        pass


class Member(Generic[C]):
    def __init__(
        self,
        topic: Topic[Any],
        group: str | None,
        start: Place,
        assignor: str,
        open_cursor: Callable[[Partition[Any], str, Wake], C],
    ) -> None:
        self.topic = topic
        self.private = group is None
        self.group = group or ""
        self.closed = False
        self._starts: list[Place] = [start] * topic.partitions
        self._assignor = assignor
        self._open_cursor = open_cursor
        self._start_afresh()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        # What the parent owns stays the parent's. A child joins anew when it first reads.
        for index, lane in self.lanes.items():
            if isinstance(start := self._starts[index], int):
                self._starts[index] = max(start, lane.cursor.reached + 1)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.Lock()
        self.parking = WaitList()
        self.lanes: dict[int, Lane[C]] = {}
        self.ready: deque[Lane[C]] = deque()
        """Lanes that may have an event. Any thread appends; only the holder of `lock` removes."""
        self.lent: Iterator[Event[Any]] = NO_EVENTS
        """A consumer's loan from one lane, until a lane is woken or that one moves."""
        self._changing = threading.RLock()
        self._membership: Membership | None = None
        self._name = ""
        self._planned = False
        self._retry_planned = False
        self._retry_delay = _FIRST_RETRY

    @property
    def joined(self) -> bool:
        return self._membership is not None

    def join(self) -> None:
        """Join, unless that has been done, and take the partitions that are free."""
        self.check_open()
        if self.joined:
            return
        try:
            with self._changing:
                if self.joined or self.closed:
                    return
                self._enter()
            self._rebalance_peers()
            self.rebalance()
        except BaseException:
            self.close()
            raise

    def _enter(self) -> None:
        topic = self.topic
        topic._enrol(self)
        self._name = member_name(self._assignor)
        if self.private:
            self.group = PRIVATE + os.urandom(8).hex()
            self._membership = _Alone()
        for index, partition in enumerate(topic._partitions):
            partition.add_group(self.group, self._starts[index])
            if self.private:
                self._starts[index] = partition.committed(self.group)
        if not self.private:
            self._membership = topic._catalog.join(topic.name, self.group, self._name, self.plan)

    def check_open(self) -> None:
        if self.closed:
            raise Closed(f"this consumer of topic {self.topic.name!r} is closed")

    def plan(self) -> None:
        """Rebalance soon, in the background."""
        if not self._planned:
            self._planned = True
            self._retry_delay = _FIRST_RETRY
            self.topic._chores.later(0, self.rebalance)

    def rebalance(self) -> None:
        with self._changing:
            self._planned = False
            if self._membership is None:
                return
            complete = False
            try:
                complete = self._follow_assignment(self._membership)
            finally:
                if not complete and not self._retry_planned:
                    self._retry_planned = True
                    self.topic._chores.later(self._retry_delay, self._retry)
                    self._retry_delay = min(2 * self._retry_delay, _LONGEST_RETRY)

    def _retry(self) -> None:
        self._retry_planned = False
        self.rebalance()

    def _follow_assignment(self, membership: Membership) -> bool:
        wanted = share(self._name, membership.members(), self.topic.partitions)
        with self.lock:
            self.lent = NO_EVENTS
            for lane in self.lanes.values():
                was_open, lane.open = lane.open, lane.index in wanted
                if lane.open and not was_open:
                    self._wake(lane)
            free = [i for i, lane in self.lanes.items() if not (lane.open or lane.in_hand)]
        self._drop(free)
        owned = membership.claim(wanted | self.lanes.keys())
        self._drop(self.lanes.keys() - owned)
        for index in sorted((wanted & owned) - self.lanes.keys()):
            partition = self.topic._partitions[index]
            if not partition.is_held(self.group):
                lane = Lane(index)
                lane.cursor = self._open_cursor(partition, self.group, partial(self._wake, lane))
                with self.lock:
                    self.lanes[index] = lane
                self._wake(lane)
        return wanted <= self.lanes.keys()

    def _drop(self, indexes: Iterable[int]) -> None:
        with self.lock:
            dropped = [self.lanes.pop(index) for index in list(indexes)]
            for lane in dropped:
                lane.open = False
        for lane in dropped:
            lane.cursor.close()

    def _rebalance_peers(self) -> None:
        # They would hear of it anyway. This way the caller sees the new assignment at once.
        for peer in self.topic._members.copy():
            if peer is not self and peer.group == self.group:
                peer.rebalance()

    def _wake(self, lane: Lane[C]) -> None:
        self.ready.append(lane)
        self.lent = NO_EVENTS
        if self.parking.sleepers:
            self.parking.wake()

    def look_again(self, lane: Lane[C]) -> None:
        """Under `lock`: count `lane` as worth a look."""
        if lane not in self.ready:
            self.ready.append(lane)

    def look_everywhere(self) -> None:
        """Under `lock`: count every lane as worth a look, since a wake-up may be on its way."""
        present = set(self.ready.copy())
        self.ready.extend([lane for lane in self.lanes.values() if lane not in present])

    def was_any_busy(self) -> bool:
        return any(lane.open and lane.cursor.was_busy for lane in self.lanes.copy().values())

    def owned(self, index: int) -> Lane[C]:
        if lane := self.lanes.get(index):
            return lane
        self.check_open()
        raise LeaseLost(
            f"this consumer does not own partition {index} of topic {self.topic.name!r} now: "
            f"its owner in group {self.group!r} gets the events that were not committed"
        )

    def seek(self, to: Place, index: int | None, moving: Callable[[Lane[C]], None]) -> None:
        """Move one lane, or all, giving back what is not committed. `moving` runs under `lock`."""
        with self._changing, self.lock:
            self.check_open()
            for lane in list(self.lanes.values()) if index is None else [self.owned(index)]:
                partition = self.topic._partitions[lane.index]
                moving(lane)
                lane.cursor.close()
                try:
                    partition.seek(self.group, to)
                finally:
                    wake = partial(self._wake, lane)
                    lane.cursor = self._open_cursor(partition, self.group, wake)
                self.look_again(lane)
        self.parking.wake()

    def close(self) -> None:
        with self._changing:
            self.closed = True
            membership, self._membership = self._membership, None
            try:
                self._drop(self.lanes)
            finally:
                self.parking.wake(EVERYONE)
                self.topic._members.discard(self)
                if membership is not None:
                    membership.leave()
            if membership is not None and self.private:
                for partition in self.topic._partitions:
                    with suppress(NotFound, Closed):
                        partition.remove_group(self.group)
        if membership is not None and not self.topic._closed:
            self._rebalance_peers()
