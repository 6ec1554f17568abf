"""What each thread or task has in hand from one consumer, and so what a call may commit."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Generic, TypeVar

from stowq._errors import LeaseLost
from stowq.bus._event import Event, EventList, Run
from stowq.bus._groups.callers import Caller, Request, state_of, thread_caller, tick
from stowq.bus._partitions import NO_EVENTS, ReadCursor

if TYPE_CHECKING:
    from stowq.bus._groups.member import Lane, Member

T = TypeVar("T")


class Portion(Generic[T]):
    """What one call took from one partition."""

    __slots__ = ("_events", "_sorted", "cursor", "holder", "lane", "request", "taken_at")

    def __init__(
        self,
        lane: Lane[ReadCursor[T]],
        events: Iterable[Event[T]],
        holder: Caller,
        request: Request | None,
    ) -> None:
        self.lane = lane
        self.cursor = lane.cursor
        self._events = events
        self._sorted: deque[Event[T]] | None = None
        self.holder = holder
        self.request = request
        self.taken_at = tick()

    @property
    def is_current(self) -> bool:
        """False after a seek, which gave its events back."""
        return self.cursor is self.lane.cursor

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

    def has(self, offset: int) -> bool:
        return any(event.offset == offset for event in self.events)

    def keeper(self) -> Caller:
        """Its holder, or once that has returned, the task that asked."""
        if self.request is not None and state_of(self.holder) == "returned":
            return self.request[0]
        return self.holder

    def is_done_at(self, caller: Caller, request: Request | None) -> bool:
        """Whether a call by `caller` says that the program has finished with it."""
        keeper = self.keeper()
        if keeper is caller or keeper is thread_caller() or state_of(keeper) == "returned":
            return True
        # Of two calls that a task has begun together, the second knows nothing of the first's.
        return (
            request is not None
            and keeper is request[0]
            and (self.taken_at < request[1] or self.request is request)
        )


class Hands(Generic[T]):
    """The member's lock guards all of it."""

    def __init__(self, member: Member[ReadCursor[T]], auto_commit: bool) -> None:
        self._member = member
        self._auto_commit = auto_commit
        self.portions: list[Portion[T]] = []
        self.orphans: deque[tuple[Lane[ReadCursor[T]], Event[T]]] = deque()
        """Events whose holder failed. They go to the next call."""
        self.borrower: Caller = None
        """The only caller that may take from the member's loan."""
        # The lanes where events were put down and not committed, and how far those may reach.
        self._uncommitted: dict[Lane[ReadCursor[T]], int] = {}

    # Taking

    def pick_up(
        self,
        lane: Lane[ReadCursor[T]],
        events: Iterable[Event[T]],
        caller: Caller,
        request: Request | None,
    ) -> None:
        lane.in_hand += 1
        self.portions.append(Portion(lane, events, caller, request))

    def adopt(self, most: int, caller: Caller, request: Request | None) -> list[Run[T]]:
        """Pick up to `most` of the orphans."""
        runs: dict[Lane[ReadCursor[T]], EventList[T]] = {}
        passed_over = []
        while self.orphans and most:
            lane, event = self.orphans.popleft()
            if lane.open:
                runs.setdefault(lane, EventList()).append(event)
                most -= 1
            elif self._owns(lane):
                passed_over.append((lane, event))
        self.orphans.extendleft(reversed(passed_over))
        for lane, run in runs.items():
            self.pick_up(lane, run, caller, request)
        return list(runs.values())

    def lend(self, most: int) -> None:
        """Let a lone caller take its next events with no lock."""
        if len(self.portions) == 1 and not self.orphans:
            [portion] = self.portions
            if (loan := portion.cursor.lend(most)) is not NO_EVENTS:
                self.borrower, self._member.lent = portion.holder, loan

    def recall(self) -> None:
        if self.borrower is not None:
            self.borrower, self._member.lent = None, NO_EVENTS
            [portion] = self.portions
            if (event := portion.cursor.recall()) is not None:
                self.portions = [Portion(portion.lane, [event], portion.holder, None)]

    # Letting go

    def put_down(self, caller: Caller, request: Request | None) -> list[Portion[T]]:
        """`caller` is asking for more. Returns what it has finished with."""
        done = self.portions
        if len(done) == 1 and done[0].holder is caller:
            # Its loan, if it has one, needs no recall: the commit accounts for it.
            self.portions, self.borrower, self._member.lent = [], None, NO_EVENTS
        else:
            self.find_orphans()
            done = [each for each in self.portions if each.is_done_at(caller, request)]
            self.portions = [each for each in self.portions if each not in done]
        for portion in done:
            self._unpin(portion.lane)
        for portion in done:
            lane = portion.lane
            if not portion.is_current:
                continue
            if not self._auto_commit:
                self._uncommitted[lane] = lane.cursor.reached
            elif self.portions or self.orphans:
                self._commit_unless_lost(lane)
            else:
                lane.cursor.commit_all()
        return done

    def find_orphans(self) -> bool:
        """Take back what those who have failed had in hand. Returns whether there was any."""
        self.recall()
        failed = [each for each in self.portions if state_of(each.keeper()) == "failed"]
        for portion in failed:
            self._remove(portion)
            if portion.is_current:
                self.orphans.extend((portion.lane, event) for event in portion.events)
        return bool(failed)

    def give_back(self, caller: Caller, request: Request | None, lane: Lane[ReadCursor[T]]) -> None:
        """Before `caller`'s seek. What others have in hand still keeps the lane from moving."""
        self.recall()
        for portion in self.portions.copy():
            if portion.lane is lane and portion.is_done_at(caller, request):
                self._remove(portion)
        self.orphans = deque(each for each in self.orphans if each[0] is not lane)
        self._forget_uncommitted(lane.index)

    def _forget_uncommitted(self, index: int) -> None:
        self._uncommitted = {
            lane: n for lane, n in self._uncommitted.items() if lane.index != index
        }

    def _remove(self, portion: Portion[T]) -> None:
        self.portions.remove(portion)
        self._unpin(portion.lane)

    def _unpin(self, lane: Lane[ReadCursor[T]]) -> None:
        lane.in_hand -= 1
        if not lane.open:
            self._member.plan()

    def _owns(self, lane: Lane[ReadCursor[T]]) -> bool:
        return self._member.lanes.get(lane.index) is lane

    # Committing

    def commit_all(self, caller: Caller, request: Request | None) -> list[int]:
        """Commit all but what others have in hand. Returns the partitions that were lost first."""
        self.find_orphans()
        for portion in [each for each in self.portions if each.is_done_at(caller, request)]:
            self._remove(portion)
            if portion.is_current:
                self._uncommitted[portion.lane] = portion.cursor.reached
        lost = [lane for lane in list(self._uncommitted) if not self._commit_unless_lost(lane)]
        self._uncommitted.clear()
        return sorted({lane.index for lane in lost})

    def commit(self, event: Event[T], caller: Caller, request: Request | None) -> None:
        """Commit up to `event`, except what is in other hands than the caller's and the event's."""
        self.find_orphans()
        offset = event.offset
        here = [each for each in self.portions if each.lane.index == event.partition]
        own = [each for each in here if each.is_done_at(caller, request)]
        try:
            lane = self._member.owned(event.partition)
        except LeaseLost:
            # It has been told, so a later `commit()` need not say it again.
            self._forget_uncommitted(event.partition)
            raise
        was_moved = any(not each.is_current and each.has(offset) for each in own)
        if was_moved or offset > lane.cursor.reached:
            raise LeaseLost(f"{event!r} was given back by a rebalance or a seek, and comes again")
        here = [each for each in here if each.lane is lane and each.is_current]
        # An event may be passed to another thread, which commits it and so the batch before it.
        holders = [each.holder for each in here if each not in own and each.has(offset)]
        covered = [each for each in here if each in own or each.holder in holders]
        spared = self._held(lane, apart_from=covered) - {offset}
        lane.cursor.commit(offset, spared)
        for portion in covered:
            if not portion.trim(offset):
                self._remove(portion)
        if self.orphans:
            self.orphans = deque(o for o in self.orphans if (o[0], o[1].offset) != (lane, offset))
        if self._uncommitted.get(lane, offset + 1) <= offset:
            del self._uncommitted[lane]

    def _commit_unless_lost(self, lane: Lane[ReadCursor[T]]) -> bool:
        if not self._owns(lane):
            return False
        try:
            lane.cursor.commit(lane.cursor.reached, self._held(lane))
        except LeaseLost:
            return False
        self._uncommitted.pop(lane, None)
        return True

    def _held(self, lane: Lane[ReadCursor[T]], apart_from: Container[Portion[T]] = ()) -> set[int]:
        portions = (each for each in self.portions if each.cursor is lane.cursor)
        held = {e.offset for each in portions if each not in apart_from for e in each.events}
        return held | {event.offset for each, event in self.orphans if each is lane}
