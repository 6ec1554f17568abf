"""`Consumer`: pulls events from the partitions that it owns."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from stowq._errors import Closed, LeaseLost
from stowq._native import timeout_seconds
from stowq._queue.closing import Closing
from stowq.bus._arguments import checked_place, positive
from stowq.bus._chores import weakly
from stowq.bus._event import Event, Events, Run
from stowq.bus._forks import renew_after_fork
from stowq.bus._groups.callers import (
    Caller,
    Request,
    current_caller,
    current_task,
    is_main_thread,
    requested,
    state_of,
    tick,
)
from stowq.bus._groups.in_hand import Hands, Portion
from stowq.bus._groups.member import Member
from stowq.bus._partitions import TURN, Partition, ReadCursor, Wake

if TYPE_CHECKING:
    from stowq._backend.queue import Place
    from stowq._units import Duration
    from stowq.bus._topic import Topic

T = TypeVar("T")
R = TypeVar("R")

# Enough to spread the cost of the locks thin, and few enough that a recall is cheap.
_LOAN = 256
# As for a queue, a timeout applies to a lock only once it has been busy this long.
_STALL = 3
# Nothing announces the end of a thread, so those that have events in hand are looked at.
_ROLL_CALL = 0.2


class Consumer(Closing, Generic[T]):
    """Receives a topic's events, in order within each partition. Made by `Topic.consumer`.

    What a call returns is in the hand of its thread or task until that one's next call. Only then
    is it committed automatically, and only then can its partition move to another member.
    """

    def __init__(
        self, topic: Topic[T], group: str | None, start: Place, auto_commit: bool, assignor: str
    ) -> None:
        self._topic = topic
        self._auto_commit = auto_commit
        self._postponed: Exception | None = None
        self._member: Member[ReadCursor[T]] = Member(topic, group, start, assignor, _read)
        self._after_fork()
        self._member.join()
        renew_after_fork(self)
        # A forgotten consumer must not keep its partitions, or hold up publishers.
        self._finalizer = weakref.finalize(self, topic._chores.later, 0, self._member.close)
        self._finalizer.atexit = False

    def _after_fork(self) -> None:
        self._hands = Hands(self._member, self._auto_commit)
        self._roll_call_planned = False

    @property
    def group(self) -> str | None:
        return None if self._member.private else self._member.group

    @property
    def assignment(self) -> list[int]:
        """The partitions that it owns now."""
        if not self.closed:
            self._member.join()
            self._member.rebalance()
        return sorted(self._member.lanes.copy())

    @property
    def missed(self) -> int:
        """How many events a limit has dropped before its group got to them."""
        self._member.join()
        return sum(each.losses(self._member.group)[1] for each in self._topic._partitions)

    @property
    def closed(self) -> bool:
        return self._member.closed

    @requested
    def recv(
        self, timeout: Duration | None = None, *, _request: Request | None = None
    ) -> Event[T] | None:
        """Wait for an event. None means that `timeout` passed."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        # `_first_try` written out: in memory a call is a tenth of the whole.
        lent, caller = self._member.lent, current_caller()
        if caller is self._hands.borrower and (event := next(lent, None)):
            return event
        if event := self._next(caller, _request, True):
            return event
        take = partial(self._next, caller, _request)
        return self._member.parking.wait(take, timeout) or self._last_look(take)

    @requested
    async def recv_async(
        self, timeout: Duration | None = None, *, _request: Request | None = None
    ) -> Event[T] | None:
        """`recv` without blocking the loop. If it is cancelled it has taken nothing."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        caller = current_caller()
        if event := self._first_try(caller, _request):
            return event
        take = partial(self._next, caller, _request)
        waited = await self._member.parking.wait_async(take, timeout)
        return waited or await self._last_look_async(take)

    @requested
    def try_recv(self, *, _request: Request | None = None) -> Event[T] | None:
        """An event if one is ready."""
        caller = current_caller()
        return self._first_try(caller, _request) or self._last_look(
            partial(self._next, caller, _request)
        )

    @requested
    def recv_many(
        self, max_items: int, *, timeout: Duration | None = None, _request: Request | None = None
    ) -> Events[T]:
        """Wait for an event, and take up to `max_items`. Empty if `timeout` passed."""
        take = partial(self._take, positive("max_items", max_items), current_caller(), _request)
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        runs = take(True) or self._member.parking.wait(take, timeout)
        if runs is None and self._member.was_any_busy():
            runs = self._last_look(take)
        return Events(runs or [])

    @requested
    async def recv_many_async(
        self, max_items: int, *, timeout: Duration | None = None, _request: Request | None = None
    ) -> Events[T]:
        """`recv_many` without blocking the loop. If it is cancelled it has taken nothing."""
        take = partial(self._take, positive("max_items", max_items), current_caller(), _request)
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        runs = take(True) or await self._member.parking.wait_async(take, timeout)
        if runs is None and self._member.was_any_busy():
            runs = await self._last_look_async(take)
        return Events(runs or [])

    @requested
    def commit(self, event: Event[T] | None = None, *, _request: Request | None = None) -> None:
        """Commit `event`'s partition up to and including it, or else all that was received.

        What another thread or task has in hand is left out, unless `event` came with it.

        Raises `LeaseLost` if such a partition has moved to another member. With no `event`, the
        partitions that stay are committed first.
        """
        if event is not None:
            self._check_event(event)
        member, lost = self._member, []
        with member.lock:
            member.check_open()
            if event is None:
                indexes = list(member.lanes)
                lost = self._hands.commit_all(current_caller(), _request)
            else:
                indexes = [event.partition]
                self._hands.commit(event, current_caller(), _request)
            if self._hands.orphans:
                member.parking.wake()
        for index in indexes:
            self._topic._pressure.check(index)
        if lost:
            raise LeaseLost(
                f"this consumer lost partitions {lost} of topic {self._topic.name!r} before it "
                f"committed what it had received from them, so group {member.group!r} gets those "
                "events again. Its other partitions are committed"
            )

    @requested
    async def commit_async(
        self, event: Event[T] | None = None, *, _request: Request | None = None
    ) -> None:
        """`commit`, which never waits for the disk."""
        Consumer.commit(self, event, _request=_request)

    @requested
    def seek(
        self, to: Place, *, partition: int | None = None, _request: Request | None = None
    ) -> None:
        """Go on from an offset, a datetime, "earliest" or "latest", in one partition or in all.

        It moves the group's committed offsets, in partitions that this consumer owns.
        """
        checked_place("to", to)
        if partition is not None:
            self._topic._checked_partition(partition)
        self._topic._refresh()
        self._member.join()
        self._member.seek(to, partition, partial(self._hands.give_back, current_caller(), _request))
        self._topic._pressure.check_all()

    def close(self) -> None:
        """Leave the group, and end iteration. The event in hand is not committed."""
        self._finalizer.detach()
        self._member.close()

    def _check_event(self, event: Event[T]) -> None:
        if not isinstance(event, Event):
            raise TypeError(f"commit takes an event, not {type(event).__name__}")
        if event.topic != self._topic.name:
            raise ValueError(f"{event!r} is not from topic {self._topic.name!r}")

    def _put_down(self, caller: Caller, request: Request | None) -> list[Portion[T]]:
        """Under the lock: the caller has finished with what it had in hand."""
        done = self._hands.put_down(caller, request)
        if self._postponed is not None:
            error, self._postponed = self._postponed, None
            raise error
        return done

    def _put_down_watched(self, caller: Caller, request: Request | None) -> None:
        # The monitor's listeners run outside the lock, and before the next event is taken.
        with self._member.lock:
            done = self._put_down(caller, request)
        for portion in done:
            self._topic._pressure.check(portion.lane.index)

    def _plan_roll_call(self, caller: Caller) -> None:
        if not is_main_thread(caller):
            self._roll_call_planned = True
            self._topic._chores.later(_ROLL_CALL, weakly(self._roll_call))

    def _roll_call(self) -> None:
        """Free what a thread or task that has failed had in hand, though nobody calls."""
        with self._member.lock:
            self._roll_call_planned = False
            if self.closed:
                return
            self._hands.find_orphans()
            if self._hands.orphans:
                self._member.parking.wake()
            for portion in self._hands.portions:
                if not (self._roll_call_planned or state_of(portion.keeper()) == "returned"):
                    self._plan_roll_call(portion.keeper())

    def _first_try(self, caller: Caller, request: Request | None) -> Event[T] | None:
        lent = self._member.lent  # First, or it could be a later loan to another thread.
        if caller is self._hands.borrower and (event := next(lent, None)):
            return event
        return self._next(caller, request, True)

    def _next(
        self, caller: Caller, request: Request | None, first_try: bool = False
    ) -> Event[T] | None:
        member, hands, watched = self._member, self._hands, self._topic._pressure.watched
        if first_try and watched:
            self._put_down_watched(caller, request)
        with member.lock:
            if first_try:
                self._put_down(caller, request)
            elif hands.borrower is not None:
                hands.recall()
            if hands.orphans and (runs := self._adopt(1, caller, request)):
                return next(iter(runs[0]))
            ready = member.ready
            while ready:
                lane = ready[0]
                if lane.open and (event := lane.cursor.next()) is not None:
                    hands.pick_up(lane, (event,), caller, request)
                    if not self._roll_call_planned:
                        self._plan_roll_call(caller)
                    if not lane.cursor.keeps_turn:
                        ready.rotate(-1)
                    if not first_try:
                        member.parking.wake()  # There may be more, for another waiting call.
                    elif self._auto_commit and not watched:
                        hands.lend(_LOAN if len(ready) == 1 else TURN - 1)
                    return event
                ready.popleft()
        member.join()
        return None

    def _adopt(self, most: int, caller: Caller, request: Request | None) -> list[Run[T]]:
        runs = self._hands.adopt(most, caller, request)
        if runs:
            self._member.parking.wake()
            if not self._roll_call_planned:
                self._plan_roll_call(caller)
        return runs

    def _last_looks(self, take: Callable[[], R | None]) -> Iterator[R | None]:
        """Ends with nothing only if nothing is ready, or a partition's lock stays busy."""
        member, give_up_at = self._member, monotonic() + _STALL
        while True:
            with member.lock:
                member.look_everywhere()
            yield take()
            if not member.was_any_busy() or monotonic() > give_up_at:
                return

    def _last_look(self, take: Callable[[], R | None]) -> R | None:
        return next(filter(None, self._last_looks(take)), None)

    async def _last_look_async(self, take: Callable[[], R | None]) -> R | None:
        import asyncio

        for found in self._last_looks(take):
            if found:
                return found
            await asyncio.sleep(0)
        return None

    def _take(
        self, max_items: int, caller: Caller, request: Request | None, first_try: bool = False
    ) -> list[Run[T]] | None:
        member, hands = self._member, self._hands
        if first_try:
            self._put_down_watched(caller, request)
        with member.lock:
            hands.recall()
            if first_try:
                member.look_everywhere()
            runs = self._adopt(max_items, caller, request)
            max_items -= sum(map(len, runs))
            ready = member.ready
            while ready and max_items:
                lane = ready[0]
                try:
                    run = lane.cursor.take(max_items) if lane.open else None
                except Exception as error:
                    if not runs:
                        raise
                    # What was taken would be committed unseen. The error comes with the next call.
                    self._postponed = error
                    break
                if run is None:
                    ready.popleft()
                    continue
                runs.append(run)
                max_items -= len(run)
                hands.pick_up(lane, run, caller, request)
                ready.rotate(-1)
            if runs and not self._roll_call_planned:
                self._plan_roll_call(caller)
        if not runs:
            member.join()
            return None
        member.parking.wake()
        return runs

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event[T]:
        try:
            while (event := Consumer.recv(self)) is None:
                pass
        except Closed:
            raise StopIteration from None
        return event

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Event[T]]:
        task = current_task()
        return self._next_async(task and (task, tick()))

    async def _next_async(self, request: Request | None) -> Event[T]:
        try:
            while (event := await Consumer.recv_async(self, _request=request)) is None:
                pass
        except Closed:
            raise StopAsyncIteration from None
        return event

    def __repr__(self) -> str:
        group = "no group" if self.group is None else f"group {self.group!r}"
        return f"<stowq.bus.Consumer of {self._topic.name!r}, {group}{', closed' * self.closed}>"


def _read(partition: Partition[Any], group: str, wake: Wake) -> ReadCursor[Any]:
    return partition.read(group, wake)
