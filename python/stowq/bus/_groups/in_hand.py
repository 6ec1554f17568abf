"""What each thread or task has in hand from one consumer, and so what a call may commit."""

from bisect import bisect_left
from collections import deque
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import Generic, TypeAlias, TypeVar

from stowq._errors import Error, LeaseLost
from stowq.bus._event import Event, EventList, Reason, Run
from stowq.bus._groups.callers import Caller, Request, state_of, thread_state, tick
from stowq.bus._groups.member import OwnedPartition
from stowq.bus._groups.members import Members, Reading
from stowq.bus._partitions import NO_EVENTS, ReadCursor

T = TypeVar("T")
Owned: TypeAlias = OwnedPartition[ReadCursor[T]]


class Holding(Generic[T]):
    """What one call took from one partition."""

    __slots__ = ("_events", "_sorted", "cursor", "holder", "owned", "request", "taken_at")

    def __init__(
        self, owned: Owned[T], events: Iterable[Event[T]], holder: Caller, request: Request
    ) -> None:
        self.owned = owned
        self.cursor = owned.cursor
        self._events = events
        self._sorted: deque[Event[T]] | None = None
        self.holder = holder
        self.request = request
        self.taken_at = 0 if request is None else tick()

    @property
    def is_current(self) -> bool:
        """False after a seek, which gave its events back."""
        return self.cursor is self.owned.cursor

    @property
    def events(self) -> deque[Event[T]]:
        """Those not committed, by offset. A large batch often never needs them made."""
        if self._sorted is None:
            self._sorted = deque(sorted(self._events, key=attrgetter("offset")))
        return self._sorted

    def trim(self, offset: int) -> bool:
        """Forget the events up to `offset`. Returns whether any are left."""
        if offset >= self.cursor.reached:
            return False
        events = self.events
        while events and events[0].offset <= offset:
            events.popleft()
        return bool(events)

    def discard(self, offset: int) -> bool:
        """Forget the event at `offset`, if it is here. Returns whether any are left."""
        events = self.events
        at = bisect_left(events, offset, key=attrgetter("offset"))
        if at < len(events) and events[at].offset == offset:
            del events[at]
        return bool(events)

    def has(self, offset: int) -> bool:
        return any(event.offset == offset for event in self.events)

    def keeper(self) -> Caller:
        """Its holder, or once that has returned, the task that asked."""
        if self.request is not None and state_of(self.holder) == "returned":
            return self.request[0]
        return self.holder

    def is_done_at(self, caller: Caller, request: Request) -> bool:
        """Whether a call by `caller` says that the program has finished with it."""
        keeper = self.keeper()
        if keeper is caller or keeper is thread_state().caller or state_of(keeper) == "returned":
            return True
        # Of two calls that a task has begun together, the second knows nothing of the first's.
        return (
            request is not None
            and keeper is request[0]
            and (self.taken_at < request[1] or self.request is request)
        )


def given_back(member: Reading, index: int, offset: int) -> LeaseLost:
    return LeaseLost(
        f"the event at offset {offset} of partition {index} of topic {member.topic.name!r} was "
        "given back by a rebalance or a seek, and comes again"
    )


class InHand(Generic[T]):
    """The members' lock guards all of it."""

    def __init__(self, members: Members, auto_commit: bool) -> None:
        self._members = members
        self._auto_commit = auto_commit
        self.holdings: list[Holding[T]] = []
        self.orphans: deque[tuple[Owned[T], Event[T]]] = deque()
        """Events whose holder failed. They go to the next call."""
        self.prefetcher: Caller = None
        """The only caller that may take the prefetched events."""
        self.is_cut_short = False
        """It was closed, perhaps in the middle of an event, so nothing in hand counts as done."""
        # By partition, the highest offset that may be finished and not yet committed.
        self._uncommitted: dict[Owned[T], int] = {}

    # Taking

    def hold(
        self, owned: Owned[T], events: Iterable[Event[T]], caller: Caller, request: Request
    ) -> None:
        owned.in_hand += 1
        self.holdings.append(Holding(owned, events, caller, request))

    def adopt(self, most: int, caller: Caller, request: Request) -> list[Run[T]]:
        """Take up to `most` of the orphans."""
        runs: dict[Owned[T], EventList[T]] = {}
        passed_over = []
        while self.orphans and most:
            owned, event = self.orphans.popleft()
            if owned.open:
                event._handling = None  # Its next holder publishes the same again.
                runs.setdefault(owned, EventList()).append(event)
                most -= 1
            elif self._owns(owned):
                passed_over.append((owned, event))
        self.orphans.extendleft(reversed(passed_over))
        for owned, run in runs.items():
            self.hold(owned, run, caller, request)
        return list(runs.values())

    def end_prefetch(self) -> None:
        if self.prefetcher is not None:
            self.prefetcher, self._members.prefetched = None, NO_EVENTS
            [holding] = self.holdings
            if (event := holding.cursor.end_prefetch()) is not None:
                self.holdings = [Holding(holding.owned, [event], holding.holder, None)]

    # Finishing

    def finish(self, caller: Caller, request: Request) -> list[Holding[T]]:
        """`caller` is asking for more. Returns what it has finished with.

        It commits before it forgets, so that it can be repeated after `Stalled`.
        """
        done = self.holdings
        if len(done) == 1 and done[0].holder is caller and not self.orphans:
            # A lone caller. Its prefetch need not be ended, since the commit accounts for it.
            self.prefetcher, self._members.prefetched = None, NO_EVENTS
            owned = done[0].owned
            if done[0].cursor is owned.cursor:
                if self._auto_commit:
                    try:
                        owned.cursor.commit_all()
                    except Error:
                        if not self._members.lets_go_of(owned.member):
                            raise
                else:
                    self._uncommitted[owned] = owned.cursor.reached
            self.holdings = []
            self.unpin(owned)
            return done
        self.find_orphans()
        done = [each for each in self.holdings if each.is_done_at(caller, request)]
        for holding in done:
            if holding.is_current and self._auto_commit:
                self._commit_unless_lost(holding.owned, done)
            elif holding.is_current:
                self._uncommitted[holding.owned] = holding.cursor.reached
        for holding in done:
            self._remove(holding)
        return done

    def cursors(self) -> set[ReadCursor[T]]:
        """Those that a commit may use. It needs no lock."""
        held = {each.cursor for each in self.holdings.copy()}
        return held | {each.cursor for each in self._uncommitted.copy()}

    def find_orphans(self) -> None:
        """Take back what those who have failed had in hand."""
        self.end_prefetch()
        failed = [each for each in self.holdings if state_of(each.keeper()) == "failed"]
        for holding in failed:
            self._remove(holding)
            if holding.is_current:
                self.orphans.extend((holding.owned, event) for event in holding.events)

    def give_back(self, caller: Caller, request: Request, owned: Owned[T]) -> None:
        """Before `caller`'s seek. What others have in hand still keeps the partition here."""
        self.end_prefetch()
        for holding in self.holdings.copy():
            if holding.owned is owned and holding.is_done_at(caller, request):
                self._remove(holding)
        self.orphans = deque(each for each in self.orphans if each[0] is not owned)
        self.forget_uncommitted(owned.member, owned.index)

    def forget_uncommitted(self, member: Reading, index: int) -> None:
        self._uncommitted = {
            owned: offset
            for owned, offset in self._uncommitted.items()
            if owned.index != index or owned.member is not member
        }

    def _remove(self, holding: Holding[T]) -> None:
        self.holdings.remove(holding)
        self.unpin(holding.owned)

    def unpin(self, owned: Owned[T]) -> None:
        owned.in_hand -= 1
        if not owned.open:
            self._members.partitions_changed()
            owned.member.plan_rebalance()

    def _owns(self, owned: Owned[T]) -> bool:
        return owned.member.owned.get(owned.index) is owned

    # Committing

    def commit_all(self, caller: Caller, request: Request) -> tuple[list[Owned[T]], list[Owned[T]]]:
        """Commit all but what others have in hand. Returns the partitions committed, and lost."""
        self.find_orphans()
        for holding in self.holdings.copy():
            if holding.is_done_at(caller, request) and not self.is_cut_short:
                self._remove(holding)
                if holding.is_current:
                    self._uncommitted[holding.owned] = holding.cursor.reached
        tried = list(self._uncommitted)
        failed = {owned for owned in tried if not self._commit_unless_lost(owned)}
        self._uncommitted.clear()
        lost = [owned for owned in failed if not self._members.lets_go_of(owned.member)]
        return [owned for owned in tried if owned not in failed], lost

    def commit(
        self, member: Reading, index: int, offset: int, caller: Caller, request: Request
    ) -> bool:
        """Commit up to `offset`, except what is in other hands than the caller's and its event's.

        Returns False, having done nothing, if this consumer has never got that far.
        """
        self.find_orphans()
        try:
            owned = member.require(index)
        except LeaseLost:
            # It has been told, so a later `commit()` need not say it again.
            self.forget_uncommitted(member, index)
            raise
        here = [each for each in self.holdings if each.owned is owned]
        own = [each for each in here if each.is_done_at(caller, request)]
        was_moved = any(not each.is_current and each.has(offset) for each in own)
        reached = owned.cursor.reached
        if was_moved or reached < offset <= member.given_back.get(index, -1):
            raise given_back(member, index, offset)
        if offset > reached:
            return False
        here = [each for each in here if each.is_current]
        # An event may be passed to another thread, which commits it and so the batch before it.
        holders = [each.holder for each in here if each not in own and each.has(offset)]
        covered = [each for each in here if each in own or each.holder in holders]
        spared = self._held(owned, apart_from=covered) - {offset}
        owned.cursor.commit(offset, spared)
        for holding in covered:
            if not holding.trim(offset):
                self._remove(holding)
        self._forget_orphan(owned, offset)
        if self._uncommitted.get(owned, offset + 1) <= offset:
            del self._uncommitted[owned]
        return True

    def reject(self, member: Reading, event: Event[T], error: Reason) -> None:
        """Make `event` a dead letter, in whosever hand it is. The others stay as they are."""
        self.end_prefetch()
        owned, offset = member.require(event.partition), event.offset
        if event._origin is not owned.cursor.origin:
            raise given_back(member, event.partition, offset)
        if not owned.cursor.reject(event, error):
            raise ValueError(f"{event!r} is already committed or rejected")
        for holding in self.holdings.copy():
            if holding.cursor is owned.cursor and not holding.discard(offset):
                self._remove(holding)
        self._forget_orphan(owned, offset)

    def _forget_orphan(self, owned: Owned[T], offset: int) -> None:
        if self.orphans:
            self.orphans = deque(o for o in self.orphans if (o[0], o[1].offset) != (owned, offset))

    def _commit_unless_lost(self, owned: Owned[T], done: Container[Holding[T]] = ()) -> bool:
        if not self._owns(owned):
            return False
        try:
            owned.cursor.commit(owned.cursor.reached, self._held(owned, apart_from=done))
        except Error as error:
            if isinstance(error, LeaseLost) or self._members.lets_go_of(owned.member):
                return False
            raise
        self._uncommitted.pop(owned, None)
        return True

    def _held(self, owned: Owned[T], apart_from: Container[Holding[T]]) -> set[int]:
        holdings = (each for each in self.holdings if each.cursor is owned.cursor)
        held = {e.offset for each in holdings if each not in apart_from for e in each.events}
        return held | {event.offset for each, event in self.orphans if each is owned}
