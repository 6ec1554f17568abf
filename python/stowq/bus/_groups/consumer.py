"""`Consumer`: pulls events from the partitions that it owns."""

import time
import weakref
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from stowq._errors import Closed, LeaseLost, Stalled
from stowq._native import timeout_seconds
from stowq._os.fork import after_fork, load
from stowq._os.locks import holds_a_lock, refuse_nested_call
from stowq._os.threads import weakly
from stowq._os.waiting import stall_timeout
from stowq._queue.closing import Closing
from stowq._units import Duration, Place, checked_place
from stowq.bus._arguments import checked_partition, positive
from stowq.bus._event import Event, Events, Run
from stowq.bus._groups import callers
from stowq.bus._groups.callers import Caller, Request, current_caller, requested
from stowq.bus._groups.in_hand import InHand
from stowq.bus._groups.member import Assignor, Inbox, Member, TopicContext
from stowq.bus._partitions import NO_EVENTS, TURN, Partition, ReadCursor, Wake

T = TypeVar("T")
R = TypeVar("R")

# Enough to spread the cost of the locks thin, and few enough that taking them back is cheap.
_PREFETCH = 256
# As for a queue, a timeout applies to a lock only once it has been busy this long.
_STALL = 3
_LOCKED_PAUSE = 0.002
# Nothing announces the end of a thread, so those that have events in hand are looked at.
_CHECK_HOLDERS_EVERY = 0.2


class Consumer(Closing, Generic[T]):
    """Receives a topic's events, in order within each partition. Made by `Topic.consumer`.

    What a call returns is in the hand of its thread or task until that one's next call. Only then
    is it committed automatically, and only then can its partition move to another member.
    """

    def __init__(
        self,
        topic: TopicContext,
        group: str | None,
        start: Place,
        auto_commit: bool,
        assignor: Assignor,
    ) -> None:
        self._topic = topic
        self._auto_commit = auto_commit
        self._postponed: Exception | None = None
        self._thread, self._running_loop = callers.thread_state(), callers.loop_probe()
        self._member = member = Member[ReadCursor[T]](topic, group, start, assignor, _read, Inbox())
        self._forget_holders()
        after_fork(self._forget_holders)
        member.join()
        # A forgotten consumer must not keep its partitions, or hold up publishers.
        self._finalizer = weakref.finalize(self, member.rebalancer.later, 0, member.close)
        self._finalizer.atexit = False

    def _forget_holders(self) -> None:
        self._in_hand = InHand(self._member, self._auto_commit)
        self._is_check_planned = False
        self._main_thread: Caller = None

    @property
    def group(self) -> str | None:
        """Its group's name, or None if it has all partitions to itself."""
        return None if self._member.private else self._member.group

    @property
    def assignment(self) -> list[int]:
        """The partitions that it owns now."""
        if self.closed:
            return []
        refuse_nested_call()
        self._member.join()
        self._member.rebalance()
        return sorted(self._member.owned.copy())

    @property
    def missed(self) -> int:
        """How many events a limit has dropped before its group got to them."""
        refuse_nested_call()
        self._member.join()
        return sum(each.progress(self._member.group).dropped for each in self._topic.partitions)

    @property
    def closed(self) -> bool:
        """Whether it, or its bus, has been closed."""
        return self._member.closed

    # `_request` is not keyword-only here, since that makes each call slower.
    @requested
    def recv(self, timeout: Duration | None = None, _request: Request = None) -> Event[T] | None:
        """Wait for an event. With `auto_commit`, first commit what the caller had in hand.

        Returns:
            The event, or None if `timeout` passed.

        Raises:
            Closed: The consumer or its bus is closed.
            Stalled: `timeout` passed while another process was stopped with a partition's lock.
        """
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        # Read before the prefetcher, or they could be a later prefetch of another thread.
        prefetched, running_loop = self._member.inbox.prefetched, self._running_loop
        # `current_caller` for a plain thread, written out: a call is a tenth of the cost.
        if not (caller := self._thread.caller) or running_loop():
            caller = current_caller()
        if caller is self._in_hand.prefetcher:
            for event in prefetched:
                return event
        try:  # The first try of `_receive`, written out for the same reason.
            if first := self._take_one(caller, _request, True):
                return first
        except Stalled:
            pass
        return self._receive(partial(self._take_one, caller, _request), timeout)

    @requested
    async def recv_async(
        self, timeout: Duration | None = None, *, _request: Request = None
    ) -> Event[T] | None:
        """`recv` without blocking the loop. If it is cancelled it has taken nothing."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        prefetched, caller = self._member.inbox.prefetched, current_caller()
        if caller is self._in_hand.prefetcher and (event := next(prefetched, None)):
            return event
        return await self._receive_async(partial(self._take_one, caller, _request), timeout)

    @requested
    def try_recv(self, *, _request: Request = None) -> Event[T] | None:
        """An event if one is ready, or else None."""
        return Consumer.recv(self, 0, _request=_request)

    @requested
    def recv_many(
        self, max_items: int, *, timeout: Duration | None = None, _request: Request = None
    ) -> Events[T]:
        """Like `recv`, but take up to `max_items` that are ready. Empty if `timeout` passed."""
        take = partial(self._take, positive("max_items", max_items), current_caller(), _request)
        return Events(self._receive(take, timeout_seconds(timeout), is_batch=True) or [])

    @requested
    async def recv_many_async(
        self, max_items: int, *, timeout: Duration | None = None, _request: Request = None
    ) -> Events[T]:
        """`recv_many` without blocking the loop. If it is cancelled it has taken nothing."""
        take = partial(self._take, positive("max_items", max_items), current_caller(), _request)
        runs = await self._receive_async(take, timeout_seconds(timeout), is_batch=True)
        return Events(runs or [])

    @requested
    def commit(self, event: Event[T] | None = None, *, _request: Request = None) -> None:
        """Commit `event`'s partition up to and including it, or else all that was received.

        What another thread or task has in hand is left out, unless `event` came with it.

        Raises:
            LeaseLost: Such a partition has moved to another member. With no `event`, the
                partitions that stay are committed first.
        """
        commit = partial(self._commit, event, current_caller(), _request)
        while True:
            try:
                return commit()
            except Stalled:
                self._wait_for_locks(None)

    @requested
    async def commit_async(
        self, event: Event[T] | None = None, *, _request: Request = None
    ) -> None:
        """`commit` without blocking the loop."""
        await self._when_unlocked(partial(self._commit, event, current_caller(), _request), None)

    @requested
    def seek(self, to: Place, *, partition: int | None = None, _request: Request = None) -> None:
        """Move the group's committed offsets, in partitions that this consumer owns.

        Args:
            to: An offset, a `datetime` with a time zone, "earliest" or "latest".
            partition: The one to move, or None for all.

        Raises:
            LeaseLost: Another member owns `partition`.
        """
        topic = self._topic
        checked_place("to", to)
        if partition is not None:
            checked_partition(topic.name, len(topic.partitions), partition)
        topic.refresh()
        self._member.join()
        give_back = partial(self._in_hand.give_back, current_caller(), _request)
        self._member.seek(to, partition, give_back)
        topic.pressure.check_all()

    def close(self) -> None:
        """Leave the group, and end iteration. The event in hand is not committed.

        Any thread, or a signal handler, may call it.
        """
        self._finalizer.detach()
        self._member.close()

    # Waiting. `take(True)` is a call's first try, which also finishes what the caller had in hand.
    # That of a batch looks at every partition, so it needs a last look only if one was locked.

    def _receive(
        self, take: Callable[..., R | None], timeout: float | None, is_batch: bool = False
    ) -> R | None:
        member, began = self._member, monotonic()
        while True:
            try:
                if not member.is_joined:  # in a forked child
                    self._join(timeout)
                found = take(True)
                break
            except Stalled:
                if _left(timeout, began) == 0:
                    raise
            self._wait_for_locks(_left(timeout, began))
        if not found and timeout != 0:
            found = member.waiters.wait(take, _left(timeout, began))
        if not found and (not is_batch or member.lock_error()):
            for found in self._last_looks(take):
                if found:
                    break
                time.sleep(_LOCKED_PAUSE)
        return found

    async def _receive_async(
        self, take: Callable[..., R | None], timeout: float | None, is_batch: bool = False
    ) -> R | None:
        member, began = self._member, monotonic()
        if not member.is_joined:
            await load("stowq._os.loops").run_unstalled(self._join, timeout)
        if self._auto_commit:
            found = await self._when_unlocked(partial(take, True), timeout)
        else:
            found = take(True)
        if not found and timeout != 0:
            found = await member.waiters.wait_async(take, _left(timeout, began))
        if not found and (not is_batch or member.lock_error()):
            for found in self._last_looks(take):
                if found:
                    break
                await load("asyncio").sleep(_LOCKED_PAUSE)
        return found

    def _last_looks(self, take: Callable[[], R | None]) -> Iterator[R | None]:
        """Look at every partition, and again while one is locked, so that None means empty."""
        member, give_up_at = self._member, monotonic() + _STALL
        while True:
            with member.lock:
                member.mark_all_ready()
            found, error = take(), member.lock_error()
            if not (found or error):
                return
            if error and not found and monotonic() > give_up_at:
                raise Stalled(
                    f"timed out on topic {self._topic.name!r}: {error}. If that is stopped, "
                    "continue it or kill it"
                )
            yield found

    async def _when_unlocked(self, commits: Callable[[], R], timeout: float | None) -> R:
        """Call `commits` on the loop, once a thread has waited for any lock that is in its way."""
        began = monotonic()
        while True:
            if any(cursor.is_locked() for cursor in self._in_hand.cursors()):
                run_unstalled = load("stowq._os.loops").run_unstalled
                await run_unstalled(self._wait_for_locks, _left(timeout, began))
            try:
                return commits()
            except Stalled:
                if _left(timeout, began) == 0:
                    raise

    def _wait_for_locks(self, timeout: float | None) -> None:
        began = monotonic()
        for cursor in self._in_hand.cursors():
            cursor.wait_for_lock(_left(timeout, began))

    def _join(self, timeout: float | None) -> None:
        refuse_nested_call()
        with stall_timeout(timeout):
            self._member.join()

    # Taking

    def _raise_if_unusable(self) -> None:
        refuse_nested_call()
        self._member.check_open()
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error

    def _take_one(
        self, caller: Caller, request: Request, is_first_try: bool = False
    ) -> Event[T] | None:
        member, in_hand, is_watched = self._member, self._in_hand, self._topic.pressure.is_active
        if holds_a_lock() or member.closed or self._postponed is not None:
            self._raise_if_unusable()
        if is_first_try and is_watched:
            self._finish_and_check(caller, request)
        with member.lock:
            if is_first_try:
                in_hand.finish(caller, request)
            else:
                in_hand.end_prefetch()
            if in_hand.orphans and (runs := self._adopt(1, caller, request)):
                return next(iter(runs[0]))
            ready = member.ready
            # A lone caller may take its next events with no lock.
            is_alone = not (in_hand.holdings or in_hand.orphans)
            may_prefetch = is_first_try and is_alone and self._auto_commit and not is_watched
            while ready:
                owned = ready[0]
                prefetch = may_prefetch and (_PREFETCH if len(ready) == 1 else TURN - 1)
                if owned.open and (event := owned.cursor.next(prefetch)) is not None:
                    in_hand.hold(owned, (event,), caller, request)
                    if not self._is_check_planned and caller is not self._main_thread:
                        self._plan_check(caller)
                    if not owned.cursor.keeps_turn:
                        ready.rotate(-1)
                    if not is_first_try:
                        member.waiters.wake()  # There may be more, for another waiting call.
                    elif (prefetched := owned.cursor.prefetched) is not NO_EVENTS:
                        in_hand.prefetcher, member.inbox.prefetched = caller, prefetched
                        # Meanwhile a signal handler may have closed it, or a partition woken.
                        if member.closed or (prefetch == _PREFETCH and len(ready) > 1):
                            member.inbox.prefetched = NO_EVENTS
                    return event
                ready.popleft()
        return None

    def _take(
        self, max_items: int, caller: Caller, request: Request, is_first_try: bool = False
    ) -> list[Run[T]] | None:
        member, in_hand = self._member, self._in_hand
        self._raise_if_unusable()
        if is_first_try:
            self._finish_and_check(caller, request)
        with member.lock:
            in_hand.end_prefetch()
            if is_first_try:
                member.mark_all_ready()
            runs = self._adopt(max_items, caller, request)
            max_items -= sum(map(len, runs))
            ready = member.ready
            while ready and max_items:
                owned = ready[0]
                try:
                    run = owned.cursor.take(max_items) if owned.open else None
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
                in_hand.hold(owned, run, caller, request)
                ready.rotate(-1)
            if runs and not self._is_check_planned:
                self._plan_check(caller)
        if not runs:
            return None
        member.waiters.wake()
        return runs

    def _adopt(self, most: int, caller: Caller, request: Request) -> list[Run[T]]:
        if runs := self._in_hand.adopt(most, caller, request):
            self._member.waiters.wake()
            if not self._is_check_planned:
                self._plan_check(caller)
        return runs

    def _plan_check(self, caller: Caller) -> None:
        if callers.is_main_thread(caller):
            self._main_thread = caller
        else:
            self._is_check_planned = True
            self._topic.scheduler.later(_CHECK_HOLDERS_EVERY, weakly(self._check_holders))

    def _check_holders(self) -> None:
        """Free what a thread or task that has failed had in hand, though nobody calls."""
        with self._member.lock:
            self._is_check_planned = False
            if self.closed:
                return
            self._in_hand.find_orphans()
            if self._in_hand.orphans:
                self._member.waiters.wake()
            for holding in self._in_hand.holdings:
                keeper = holding.keeper()
                if not (self._is_check_planned or callers.state_of(keeper) == "returned"):
                    self._plan_check(keeper)

    # Committing

    def _finish_and_check(self, caller: Caller, request: Request) -> None:
        # The monitor's listeners run outside the lock, and before the next event is taken.
        with self._member.lock:
            done = self._in_hand.finish(caller, request)
        for holding in done:
            self._topic.pressure.check(holding.owned.index)

    def _commit(self, event: Event[T] | None, caller: Caller, request: Request) -> None:
        member, topic = self._member, self._topic
        if event is not None and not isinstance(event, Event):
            raise TypeError(f"commit takes an event, not {type(event).__name__}")
        if event is not None and event.topic != topic.name:
            raise ValueError(f"{event!r} is not from topic {topic.name!r}")
        refuse_nested_call()
        with member.lock:
            member.check_open()
            if event is None:
                committed, lost = self._in_hand.commit_all(caller, request)
            else:
                committed, lost = [event.partition], []
                self._in_hand.commit(event, caller, request)
            if self._in_hand.orphans:
                member.waiters.wake()
        for index in committed:
            topic.pressure.check(index)
        if lost:
            raise LeaseLost(
                f"this consumer lost partitions {lost} of topic {topic.name!r} before it "
                f"committed what it had received from them, so group {member.group!r} gets those "
                "events again. Its other partitions are committed"
            )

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
        task = callers.current_task()
        return self._next_async(task and (task, callers.tick()))

    async def _next_async(self, request: Request) -> Event[T]:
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


def _left(timeout: float | None, began: float) -> float | None:
    """As `Deadline.left`, for calls too frequent to make one each."""
    return timeout and max(began + timeout - monotonic(), 0)
