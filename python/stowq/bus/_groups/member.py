"""One member of a group: it follows the assignment, and knows which partitions to look at.

Consumers and subscribers are both built on it. They read under `lock`; everything slow, such as
opening a partition, happens outside that lock, so partitions that do not move keep flowing. A
partition is let go only while none of its events is in hand, or is the cause of a running publish.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_args

from stowq._backend.bus import PRIVATE, Catalog, Deleted, Membership
from stowq._errors import Closed, Error, LeaseLost, NotFound, Stalled
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, run_unlocked
from stowq._os.threads import Scheduler
from stowq._os.waiting import EVERYONE, Backoff, WaitList, stall_timeout
from stowq._units import Place, checked_place
from stowq.bus._arguments import checked_name, one_of
from stowq.bus._causes import Source
from stowq.bus._event import Event
from stowq.bus._groups.barrier import Barrier
from stowq.bus._layout import Layout
from stowq.bus._monitor import PressureWatch
from stowq.bus._partitions import NO_EVENTS, Cursor, Partition, Wake
from stowq.bus._storage.bound import BoundCatalog
from stowq.bus._storage.memory import MemoryCatalog

C = TypeVar("C", bound=Cursor)
Assignor: TypeAlias = Literal["range", "round_robin"]
Order: TypeAlias = Literal["committed", "received", "none"]
"""What the events from before a growth must be, before a member is handed any from after it."""

# A dying owner's locks and events come free a moment apart, and nothing announces the last.
_FIRST_RETRY = 0.005
_LONGEST_RETRY = 0.25
_REFRESH_AGAIN = 1.0


def check_joining(group: str | None, start: Place, assignor: str) -> None:
    if group is not None:
        checked_name("group", group)
    checked_place("start", start)
    one_of("assignor", assignor, get_args(Assignor))


def member_name(assignor: Assignor) -> str:
    """A name that sorts by the time of joining, and says which assignor the member wants."""
    return f"{time.time_ns():016x}-{os.urandom(6).hex()}-{assignor}"


def _assigned(member: str, members: Iterable[str], partitions: int) -> set[int]:
    """Each member works out its share alone, with the assignor that the oldest one wants."""
    ranked = sorted({member, *members})
    rank = ranked.index(member)
    if ranked[0].endswith("round_robin"):
        return set(range(rank, partitions, len(ranked)))
    each, extra = divmod(partitions, len(ranked))
    start = rank * each + min(rank, extra)
    return set(range(start, start + each + (rank < extra)))


@dataclass(eq=False)
class TopicContext:
    """What the members of a topic's groups need of it."""

    name: str
    partitions: Sequence[Partition[Any]]
    catalog: BoundCatalog
    scheduler: Scheduler
    pressure: PressureWatch
    refresh: Callable[[], None]
    """Applies the stored settings."""
    current_layout: Callable[[], Layout]
    """The same, also under a lock."""
    layout: Layout
    """It is replaced after `partitions` has grown, so it never counts more than there are."""
    location: str
    """Its bus's."""
    members: set[Member[Any]] = field(default_factory=set)
    """Those in this process."""
    closed: bool = False

    def add_group(self, group: str, starts: Callable[[int], Place]) -> None:
        """Make the group in each partition that lacks it, also in any that are added meanwhile."""
        # Partition 0 gets it last, so a group that is half made is new to every process.
        done, is_new = 0, group not in self.partitions[0].groups()
        while done < (layout := self.layout).partitions:
            for index in reversed(range(done, layout.partitions)):
                # A group has all the events of a partition that came after it.
                came_later = done > 0 or (layout.is_added(index) and not is_new)
                self.partitions[index].add_group(group, "earliest" if came_later else starts(index))
            done = layout.partitions
            self.current_layout()

    def is_deleted(self) -> bool:
        """It asks the catalog, and takes no lock."""
        return self.catalog.is_deleted()


@dataclass(slots=True, eq=False)
class OwnedPartition(Generic[C]):
    member: Member[C]
    index: int
    pressure: PressureWatch
    """Its topic's."""
    cursor: C = field(init=False)
    open: bool = True
    """False once it is on its way to another member."""
    in_hand: int = 0
    may_be_retrying: bool = True
    is_revoked: bool = False
    """The program has been told that it goes, so it does, even if it is wanted again."""


class Inbox(Generic[C]):
    """Where a member says which partitions to look at. Those of one consumer share theirs."""

    def __init__(self) -> None:
        self.lock = Mutex()
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self.waiters = WaitList()
        self.ready: deque[OwnedPartition[C]] = deque()
        """Those that may have an event. Any thread appends; only the holder of `lock` removes."""
        self.prefetched: Iterator[Event[Any]] = NO_EVENTS
        """A consumer's next events from one partition, until another is woken or one moves."""

    def partitions_changed(self) -> None:
        """Called under `lock` when a partition has come or gone, or is to go."""

    def member_closed(self, member: Member[C]) -> None:
        """Called when a member closes, which may be in a signal handler."""


class Member(Generic[C]):
    def __init__(
        self,
        topic: TopicContext,
        group: str | None,
        start: Place,
        assignor: Assignor,
        open_cursor: Callable[[Partition[Any], str, Wake], C],
        inbox: Inbox[C],
        order: Order,
    ) -> None:
        self.topic = topic
        self.private = group is None
        self.group = group or ""
        self.closed = False
        self.inbox = inbox
        self.lock = inbox.lock
        self.given_back: dict[int, int] = {}
        """By partition, the highest offset that a cursor had reached when it was closed."""
        self.rebalancer = Scheduler("stowq-rebalance")
        """Its own, so that a stalled partition holds up no other member."""
        # Held around joining, rebalancing, seeking and leaving. It is taken before `lock`.
        self._changing = Mutex()
        self._start = start
        self._starts: dict[int, Place] = {}
        """For a private group, where a forked child goes on."""
        self._order = order
        self._assignor = assignor
        self._open_cursor = open_cursor
        self._backoff = Backoff(_FIRST_RETRY, _LONGEST_RETRY)
        self._reset()
        after_fork(self._reset_in_child)

    def _reset(self) -> None:
        self.waiters, self.ready = self.inbox.waiters, self.inbox.ready
        self.owned: dict[int, OwnedPartition[C]] = {}
        self.is_joined = self._is_outdated = False
        self._barrier = Barrier(self.topic.name, self.topic.partitions, self.topic.layout)
        self._membership: Membership | None = None
        self._stop_watching: Callable[[], None] | None = None
        self._name = ""
        self._is_planned = self._is_retry_planned = self._is_refresh_planned = False

    def _reset_in_child(self) -> None:
        # What the parent owns stays the parent's. A child joins anew when it first reads.
        for index, owned in self.owned.items():
            if isinstance(start := self._starts.get(index), int):
                self._starts[index] = max(start, owned.cursor.reached + 1)
        self._reset()

    def check_open(self) -> None:
        if self.closed:
            if self.topic.catalog.is_known_deleted:
                raise Deleted.topic(self.topic.name)
            raise Closed(f"this consumer of topic {self.topic.name!r} is closed")

    def join(self) -> None:
        """Join, unless that has been done, and take the partitions that are free."""
        self.check_open()
        if self.is_joined:
            return
        try:
            with self._changing:
                if self.is_joined or self.closed:
                    return
                self._enter()
            self._rebalance_peers()
            self.rebalance()
        except Stalled:
            raise  # Only a call with a timeout gets this, and the next call tries again.
        except BaseException:
            self.close()
            raise

    def _enter(self) -> None:
        topic = self.topic
        topic.members.add(self)
        if topic.closed:
            topic.catalog.check_exists()
            raise Closed("the bus is closed")
        if not self._name:
            self._name = member_name(self._assignor)
            self.group = PRIVATE + os.urandom(8).hex() if self.private else self.group
        if self._stop_watching is None:
            self._stop_watching = topic.catalog.watch(self._plan_refresh)
        # Every queue is used before the join, so that one which is open in a process of another
        # release refuses before a partition can be taken.
        self._add_group()
        # Nobody shares a private group.
        catalog: Catalog = MemoryCatalog() if self.private else topic.catalog
        self._membership = catalog.join(topic.name, self.group, self._name, self.plan_rebalance)
        self.is_joined = True
        self._plan_refresh()  # For a change from just before the watch began.

    def _add_group(self) -> None:
        topic = self.topic
        layout = topic.layout
        topic.add_group(self.group, lambda index: self._starts.get(index, self._start))
        for index in range(layout.partitions) if self.private else ():
            self._starts[index] = topic.partitions[index].progress(self.group).committed
        self._barrier.layout = layout

    # Rebalancing

    def _plan_refresh(self, delay: float = 0) -> None:
        if not self._is_refresh_planned:
            self._is_refresh_planned = True
            self.rebalancer.later(delay, self._refresh)

    def _refresh(self) -> None:
        """Take up the topic's settings, which some process may have changed."""
        self._is_refresh_planned = False
        if self.closed:
            return
        try:
            with stall_timeout(0):
                self.topic.refresh()
        except Closed:
            return
        except (Error, OSError):  # A call of the user's meets it too, and raises it.
            self._plan_refresh(_REFRESH_AGAIN)
            return
        self._is_outdated = False
        self.plan_rebalance()

    def plan_rebalance(self) -> None:
        """Rebalance soon, in the background."""
        if not self._is_planned:
            self._is_planned = True
            self._backoff.reset()
            self.rebalancer.later(0, self.rebalance)

    def rebalance(self) -> None:
        """Move towards the assignment, and try again later until it is reached."""
        with self._changing:
            self._is_planned = False
            if self._membership is None or self.closed:
                return
            is_reached = False
            try:
                with stall_timeout(0):
                    is_reached = self._follow_assignment(self._membership)
            except (Error, OSError):
                self.topic.catalog.check_exists()
                raise
            finally:
                if not is_reached and not self._is_retry_planned:
                    self._is_retry_planned = True
                    self.rebalancer.later(self._backoff.next(), self._retry)

    def _retry(self) -> None:
        self._is_retry_planned = False
        self.rebalance()

    def _follow_assignment(self, membership: Membership) -> bool:
        self._follow_layout()
        wanted = _assigned(self._name, membership.members(), self._barrier.layout.partitions)
        with self.lock:
            self.inbox.prefetched = NO_EVENTS
            for owned in self.owned.values():
                was_open, owned.open = owned.open, owned.index in wanted and not owned.is_revoked
                if owned.open != was_open:
                    self.inbox.partitions_changed()
                if owned.open and not was_open:
                    self._wake(owned)
            going = [owned for owned in self.owned.values() if not (owned.open or owned.in_hand)]
        free = [it.index for it in going if self.private or it.cursor.origin.source.try_close()]
        self._drop(free)
        claimed = membership.claim(wanted | self.owned.keys())
        self._drop(self.owned.keys() - claimed)
        for index in sorted((wanted & claimed) - self.owned.keys()):
            with suppress(Stalled):  # The queue has logged it, and the others can still be opened.
                if not self.topic.partitions[index].is_held(self.group):
                    owned = OwnedPartition(self, index, self.topic.pressure)
                    self._open(owned)
                    with self.lock:
                        self.owned[index] = owned
                        self.inbox.partitions_changed()
                    self._wake(owned)
        return wanted <= self.owned.keys() and len(free) == len(going) and not self.is_behind

    def _follow_layout(self) -> None:
        """Take up added partitions, and read on past a growth once the group has got there."""
        barrier = self._barrier
        before = barrier.layout, barrier.passed
        try:
            with suppress(Stalled):  # The barrier stays closed, so this is tried again.
                if barrier.layout != self.topic.layout:
                    self._add_group()
                if self._order == "none":
                    barrier.passed = len(barrier.layout.growths)
                elif barrier.is_closed:
                    owned = self.owned.values() if self._order == "received" else ()
                    barrier.advance(self.group, {it.index: it.cursor.received for it in owned})
        finally:
            for each in self.owned.values() if (barrier.layout, barrier.passed) != before else ():
                self._bound(each)
                self._wake(each)

    @property
    def is_behind(self) -> bool:
        """Whether `catch_up` may make more events ready."""
        barrier = self._barrier
        return self._is_outdated or barrier.is_closed or barrier.layout != self.topic.layout

    def catch_up(self) -> None:
        """Do at once what the background would do soon."""
        if self.is_behind:
            with suppress(Stalled, Closed), stall_timeout(0):
                self.topic.refresh()
                self._is_outdated = False
            self.rebalance()

    def _on_repartitioned(self) -> None:
        self._is_outdated = True
        self._plan_refresh()

    def _bound(self, owned: OwnedPartition[C]) -> None:
        owned.cursor.bound(self._barrier.layout.partitions, self._barrier.end(owned.index))

    def _open(self, owned: OwnedPartition[C]) -> None:
        partition = self.topic.partitions[owned.index]
        owned.cursor = cursor = self._open_cursor(partition, self.group, partial(self._wake, owned))
        cursor.on_repartitioned = self._on_repartitioned
        if not self.private:
            name = f"{self.topic.location} {self.topic.name} {owned.index} {self.group}"
            cursor.origin.source = Source(partition, self.group, name)
        self._bound(owned)

    def _drop(self, indexes: Iterable[int]) -> None:
        with self.lock:
            dropped = [self.owned.pop(index) for index in list(indexes)]
            for owned in dropped:
                owned.open = False
                self.inbox.partitions_changed()
        for owned in dropped:
            self._close_cursor(owned)

    def _close_cursor(self, owned: OwnedPartition[C]) -> None:
        self.given_back[owned.index] = max(
            owned.cursor.reached, self.given_back.get(owned.index, -1)
        )
        if not self.private:
            owned.cursor.origin.source.is_open = False
        owned.cursor.close()

    def _rebalance_peers(self) -> None:
        # They would be notified anyway. This way the caller sees the new assignment at once.
        for peer in self.topic.members.copy():
            if peer is not self and peer.group == self.group:
                peer.rebalance()

    # Reading

    def _wake(self, owned: OwnedPartition[C]) -> None:
        self.ready.append(owned)
        self.inbox.prefetched = NO_EVENTS
        if self.waiters.sleepers:
            self.waiters.wake()

    def mark_ready(self, owned: OwnedPartition[C]) -> None:
        """Under `lock`: count `owned` as worth a look."""
        if owned not in self.ready:
            self.ready.append(owned)

    def mark_all_ready(self) -> None:
        """Under `lock`: count every partition as worth a look, as a wake-up may be on its way."""
        present = set(self.ready.copy())
        self.ready.extend([owned for owned in self.owned.values() if owned not in present])

    def require(self, index: int) -> OwnedPartition[C]:
        if owned := self.owned.get(index):
            return owned
        self.check_open()
        raise LeaseLost(
            f"this consumer does not own partition {index} of topic {self.topic.name!r} now: "
            f"its owner in group {self.group!r} gets the events that were not committed"
        )

    def seek(
        self, to: Place, index: int | None, before: Callable[[OwnedPartition[C]], None]
    ) -> None:
        """Move one partition, or all, giving back the uncommitted. `before` runs under `lock`."""
        for owned in self.owned.copy().values():
            if index in (None, owned.index):
                owned.cursor.wait_for_lock(None)  # Or other threads would wait, past any timeout.
        with self._changing, self.lock:
            self.check_open()
            for owned in list(self.owned.values()) if index is None else [self.require(index)]:
                before(owned)
                self._close_cursor(owned)
                try:
                    self.topic.partitions[owned.index].seek(self.group, to)
                finally:
                    self._open(owned)
                self.mark_ready(owned)
            if self._barrier.passed:  # It may have gone back to before a growth.
                self._barrier.passed = 0
                for owned in self.owned.values():
                    self._bound(owned)
                self.plan_rebalance()
        self.waiters.wake()

    # Leaving

    def close(self) -> None:
        """Calls raise `Closed` at once. In a signal handler, the leaving may follow its return."""
        self.closed = True
        self.inbox.member_closed(self)
        self.inbox.prefetched = NO_EVENTS
        run_unlocked(self._leave)

    def _leave(self) -> None:
        with self._changing, stall_timeout(0):
            membership, self._membership = self._membership, None
            stop_watching, self._stop_watching = self._stop_watching, None
            try:
                self._drop(self.owned)
            finally:
                self.waiters.wake(EVERYONE)
                self.topic.members.discard(self)
                if stop_watching is not None:
                    stop_watching()
                if membership is not None:
                    membership.leave()
            if membership is not None and self.private:
                for partition in self.topic.partitions:
                    try:
                        self._remove_group(partition)
                    except Stalled:
                        self.rebalancer.later(0, partial(self._remove_group, partition))
        if membership is not None and not self.topic.closed:
            self._rebalance_peers()

    def _remove_group(self, partition: Partition[Any]) -> None:
        with suppress(NotFound, Closed):
            partition.remove_group(self.group)
