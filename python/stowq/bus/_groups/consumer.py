"""`Consumer`: pulls events from the partitions that it owns."""

import time
import weakref
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from stowq._errors import Closed, Error, LeaseLost, Stalled
from stowq._native import timeout_seconds
from stowq._os.fork import after_fork, load
from stowq._os.locks import holds_a_lock, refuse_nested_call, run_unlocked
from stowq._os.threads import weakly
from stowq._os.waiting import stall_timeout
from stowq._queue.closing import Closing
from stowq._units import Duration, Place, checked_place, whole_number
from stowq.bus._arguments import checked_name, checked_partition, is_async, positive
from stowq.bus._event import Event, Events, Reason, Run
from stowq.bus._groups import callers
from stowq.bus._groups.callbacks import Callback, CallbackDue, Callbacks, checked_callback
from stowq.bus._groups.callers import Caller, Request, current_caller, requested
from stowq.bus._groups.dead_letters import limit_dead
from stowq.bus._groups.in_hand import InHand, given_back
from stowq.bus._groups.members import Members, Reading, TopicPartition
from stowq.bus._partitions import NO_EVENTS, TURN

if TYPE_CHECKING:
    from concurrent.futures import Future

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
    """Receives events, in order within each partition. Made by `Topic.consumer` or `Bus.consumer`.

    What a call returns is in the hand of its thread or task until that one's next call. Only then
    is it committed automatically, and only then can its partition move to another member.
    """

    def __init__(
        self,
        members: Members,
        auto_commit: bool,
        on_assign: Callback | None,
        on_revoke: Callback | None,
    ) -> None:
        self._members = members
        self._auto_commit = auto_commit
        self._on_assign = checked_callback("on_assign", on_assign)
        self._on_revoke = checked_callback("on_revoke", on_revoke)
        self._revokes_on_loop = on_revoke is not None and is_async(on_revoke)
        self._leaving: Future[None] | None = None
        self._postponed: Exception | None = None
        self._thread, self._running_loop = callers.thread_state(), callers.loop_probe()
        self._forget_holders()
        after_fork(self._forget_holders)
        members.serve(self, wants_news=bool(self._on_assign or self._on_revoke))
        try:
            members.join()
        except BaseException:
            members.close()
            raise
        # A forgotten consumer must not keep its partitions, or hold up publishers.
        self._finalizer = weakref.finalize(self, members.scheduler.later, 0, members.close)
        self._finalizer.atexit = False

    def _forget_holders(self) -> None:
        members = self._members
        self._in_hand = InHand[T](members, self._auto_commit)
        self._callbacks = Callbacks(members, self._in_hand, self._on_assign, self._on_revoke)
        self._is_check_planned = False
        self._main_thread: Caller = None

    @property
    def group(self) -> str | None:
        """Its group's name, or None if it has all partitions to itself."""
        return self._members.group

    @property
    def topics(self) -> list[str]:
        """The names of the topics that it reads now, sorted."""
        return sorted(member.topic.name for member in self._current())

    @property
    def assignment(self) -> list[Any]:
        """The partitions that it owns now: numbers, or from `Bus.consumer` `TopicPartition`s."""
        owned = (each for member in self._current() for each in member.owned.copy().values())
        return sorted(map(self._members.label, owned))

    def _current(self) -> list[Reading]:
        members = self._members
        if members.has_left:
            return []
        refuse_nested_call()
        members.join()
        members.rebalance()
        return [member for member in members.by_topic.values() if not member.closed]

    @property
    def missed(self) -> int:
        """How many events a limit has dropped before its group got to them."""
        refuse_nested_call()
        self._members.join()
        missed = 0
        for member in self._members.by_topic.values():
            with self._members.unless_deleted(member):
                missed += sum(it.progress(member.group).dropped for it in member.topic.partitions)
        return missed

    @property
    def closed(self) -> bool:
        """Whether it, or its bus, has been closed."""
        return self._members.closed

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
        prefetched, running_loop = self._members.prefetched, self._running_loop
        # `current_caller` for a plain thread, written out: a call is a tenth of the cost.
        if not (caller := self._thread.caller) or running_loop():
            caller = current_caller()
        if caller is self._in_hand.prefetcher:
            for event in prefetched:
                return event
        try:  # The first try of `_receive`, written out for the same reason.
            if first := self._take_one(caller, _request, True):
                return first
        except (Stalled, CallbackDue):
            pass
        return self._receive(partial(self._take_one, caller, _request), timeout)

    @requested
    async def recv_async(
        self, timeout: Duration | None = None, *, _request: Request = None
    ) -> Event[T] | None:
        """`recv` without blocking the loop. If it is cancelled it has taken nothing."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        prefetched, caller = self._members.prefetched, current_caller()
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
    def commit(
        self,
        event: Event[T] | None = None,
        *,
        topic: str | None = None,
        partition: int | TopicPartition | None = None,
        offset: int | None = None,
        _request: Request = None,
    ) -> None:
        """Commit a partition up to and including an event, or else all that was received.

        What another thread or task has in hand is left out, unless the event came with it.

        Args:
            event: The last one to commit.
            topic: That of `partition`, if this consumer reads several.
            partition: With `offset`, in place of `event`.
            offset: That of the last event to commit, and not of the one after it.

        Raises:
            LeaseLost: Such a partition has moved to another member. With no arguments, the
                partitions that stay are committed first.
            ValueError: It has not received the event at `offset`.
        """
        if topic is None and partition is None and offset is None:
            commit = partial(self._commit, event, current_caller(), _request)
        else:
            commit = self._offset_commit(event, topic, partition, offset, _request)
        while True:
            try:
                return commit()
            except Stalled:
                self._wait_for_locks(None)

    @requested
    async def commit_async(
        self,
        event: Event[T] | None = None,
        *,
        topic: str | None = None,
        partition: int | TopicPartition | None = None,
        offset: int | None = None,
        _request: Request = None,
    ) -> None:
        """`commit` without blocking the loop."""
        if topic is None and partition is None and offset is None:
            commit = partial(self._commit, event, current_caller(), _request)
        else:
            commit = self._offset_commit(event, topic, partition, offset, _request)
        await self._when_unlocked(commit, None)

    @requested
    def seek(
        self,
        to: Place,
        *,
        topic: str | None = None,
        partition: int | TopicPartition | None = None,
        _request: Request = None,
    ) -> None:
        """Move the group's committed offsets, in partitions that this consumer owns.

        Args:
            to: An offset, a `datetime` with a time zone, "earliest" or "latest".
            topic: The one to move, if it reads several, or None for all.
            partition: The one to move, or None for all.

        Raises:
            LeaseLost: Another member owns `partition`.
        """
        members = self._members
        checked_place("to", to)
        refuse_nested_call()
        members.join()
        if topic is None and partition is None:
            chosen, index = list(members.by_topic.values()), None
        else:
            named, index = self._find(topic, partition)
            chosen = [named] if named else []
        give_back = partial(self._in_hand.give_back, current_caller(), _request)
        for member in chosen:
            with self._members.unless_deleted(member):
                member.topic.refresh()
                member.seek(to, index, give_back)
                member.topic.pressure.check_all()

    def _find(self, topic: str | None, partition: object) -> tuple[Reading | None, int | None]:
        """The member and the partition that a caller names. A deleted topic has no member."""
        if isinstance(partition, tuple) and len(partition) == 2 and topic in (None, partition[0]):
            topic, partition = partition
        member = self._members.member_of(topic if topic is None else checked_name("topic", topic))
        if member is None or partition is None:
            return member, None
        context = member.topic
        return member, checked_partition(context.name, len(context.partitions), partition)

    def close(self) -> None:
        """Call `on_revoke`, leave the group, and end iteration. What is in hand is not committed.

        Any thread, or a signal handler, may call it. On a running loop an `async def` on_revoke
        becomes a task, which the end of `async with` waits for.
        """
        self._close(is_cut_short=True)

    def __exit__(self, *exc_info: object) -> None:
        self._close(is_cut_short=any(each is not None for each in exc_info))

    async def __aexit__(self, *exc_info: object) -> None:
        if self._on_revoke is not None:
            self._stop(is_cut_short=any(each is not None for each in exc_info))
            leaving, self._leaving = self._leaving, None
            if leaving is not None:
                await load("asyncio").wrap_future(leaving)
            await self._callbacks.run_async(self)
        else:
            await super().__aexit__(*exc_info)

    def _close(self, *, is_cut_short: bool) -> None:
        if self._on_revoke is None:
            self._finalizer.detach()
            return self._members.close()
        self._stop(is_cut_short=is_cut_short)
        if not (self._revokes_on_loop and (loop := load("asyncio")._get_running_loop())):
            run_unlocked(partial(self._callbacks.run, self))
        elif self._leaving is None and not self._members.has_left:
            leave = self._callbacks.run_async(self)
            self._leaving = load("asyncio").run_coroutine_threadsafe(leave, loop)

    def _stop(self, *, is_cut_short: bool) -> None:
        self._in_hand.is_cut_short |= is_cut_short
        self._members.stop()

    # Waiting. `take(True)` is a call's first try, which also finishes what the caller had in hand.
    # That of a batch looks at every partition, so it needs a last look only if one was locked.

    def _receive(
        self, take: Callable[..., R | None], timeout: float | None, is_batch: bool = False
    ) -> R | None:
        members, began = self._members, monotonic()
        while True:
            try:
                try:
                    if not members.is_joined:  # in a forked child
                        self._join(timeout)
                    found = take(True)
                except Stalled:
                    if _left(timeout, began) == 0:
                        raise
                    self._wait_for_locks(_left(timeout, began))
                    continue
                if not found and members.is_behind():
                    members.catch_up()
                    found = take()
                if not found and timeout != 0:
                    found = members.waiters.wait(take, _left(timeout, began))
                if not found and (not is_batch or members.locked()):
                    for found in self._last_looks(take):
                        if found:
                            break
                        time.sleep(_LOCKED_PAUSE)
                    if not found and members.is_behind():  # The last look found that out.
                        members.catch_up()
                        found = take()
                return found
            except CallbackDue:
                pass
            self._callbacks.run(self)

    async def _receive_async(
        self, take: Callable[..., R | None], timeout: float | None, is_batch: bool = False
    ) -> R | None:
        members, began = self._members, monotonic()
        if not members.is_joined:
            await load("stowq._os.loops").run_unstalled(self._join, timeout)
        while True:
            try:
                if self._auto_commit:
                    found = await self._when_unlocked(partial(take, True), timeout)
                else:
                    found = take(True)
                if not found and members.is_behind():
                    await load("stowq._os.loops").run(members.catch_up)
                    found = take()
                if not found and timeout != 0:
                    found = await members.waiters.wait_async(take, _left(timeout, began))
                if not found and (not is_batch or members.locked()):
                    for found in self._last_looks(take):
                        if found:
                            break
                        await load("asyncio").sleep(_LOCKED_PAUSE)
                    if not found and members.is_behind():
                        await load("stowq._os.loops").run(members.catch_up)
                        found = take()
                return found
            except CallbackDue:
                pass
            await self._callbacks.run_async(self)

    def _last_looks(self, take: Callable[[], R | None]) -> Iterator[R | None]:
        """Look at every partition, and again while one is locked, so that None means empty."""
        members, give_up_at = self._members, monotonic() + _STALL
        while True:
            with members.lock:
                members.mark_all_ready()
            found, locked = take(), members.locked()
            if not (found or locked):
                return
            if locked and not found and monotonic() > give_up_at:
                topic, error = locked
                raise Stalled(
                    f"timed out on topic {topic!r}: {error}. If that is stopped, continue it or "
                    "kill it"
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
            self._members.join()

    # Taking

    def _raise_if_unusable(self) -> None:
        refuse_nested_call()
        self._members.check_open()
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error

    def _take_one(
        self, caller: Caller, request: Request, is_first_try: bool = False
    ) -> Event[T] | None:
        members, in_hand = self._members, self._in_hand
        if holds_a_lock() or members.closed or self._postponed is not None:
            self._raise_if_unusable()
        if is_first_try and members.is_watched:
            self._finish_and_check(caller, request)
        with members.lock:
            if is_first_try:
                in_hand.finish(caller, request)
            else:
                in_hand.end_prefetch()
            if members.has_news and self._callbacks.holds_up(caller):
                return None
            if in_hand.orphans and (runs := self._adopt(1, caller, request)):
                return next(iter(runs[0]))
            ready = members.ready
            # A lone caller may take its next events with no lock.
            is_alone = not (in_hand.holdings or in_hand.orphans)
            may_prefetch = is_first_try and is_alone and self._auto_commit
            while ready:
                owned = ready[0]
                if owned.pressure.is_active:
                    members.is_watched, may_prefetch = True, False
                prefetch = may_prefetch and (_PREFETCH if len(ready) == 1 else TURN - 1)
                try:
                    event = owned.cursor.next(prefetch) if owned.open else None
                except Error:
                    if not members.lets_go_of(owned.member):
                        raise
                    event = None
                if event is not None:
                    in_hand.hold(owned, (event,), caller, request)
                    if not self._is_check_planned and caller is not self._main_thread:
                        self._plan_check(caller)
                    if not owned.cursor.keeps_turn:
                        ready.rotate(-1)
                    if not is_first_try:
                        members.waiters.wake()  # There may be more, for another waiting call.
                    elif (prefetched := owned.cursor.prefetched) is not NO_EVENTS:
                        in_hand.prefetcher, members.prefetched = caller, prefetched
                        # Meanwhile a signal handler may have closed it, or a partition woken.
                        is_closed = members.closed or owned.member.closed
                        if is_closed or (prefetch == _PREFETCH and len(ready) > 1):
                            members.prefetched = NO_EVENTS
                    return event
                ready.popleft()
        return None

    def _take(
        self, max_items: int, caller: Caller, request: Request, is_first_try: bool = False
    ) -> list[Run[T]] | None:
        members, in_hand = self._members, self._in_hand
        self._raise_if_unusable()
        if is_first_try:
            self._finish_and_check(caller, request)
        with members.lock:
            in_hand.end_prefetch()
            if members.has_news and self._callbacks.holds_up(caller):
                return None
            if is_first_try:
                members.mark_all_ready()
            runs = self._adopt(max_items, caller, request)
            max_items -= sum(map(len, runs))
            ready = members.ready
            while ready and max_items:
                owned = ready[0]
                members.is_watched |= owned.pressure.is_active
                try:
                    run = owned.cursor.take(max_items) if owned.open else None
                except Exception as error:
                    if isinstance(error, Error) and members.lets_go_of(owned.member):
                        run = None
                    elif not runs:
                        raise
                    else:
                        # What was taken would be committed unseen. The next call raises it.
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
        members.waiters.wake()
        return runs

    def _adopt(self, most: int, caller: Caller, request: Request) -> list[Run[T]]:
        if runs := self._in_hand.adopt(most, caller, request):
            self._members.waiters.wake()
            if not self._is_check_planned:
                self._plan_check(caller)
        return runs

    def _plan_check(self, caller: Caller) -> None:
        if callers.is_main_thread(caller):
            self._main_thread = caller
        else:
            self._is_check_planned = True
            self._members.timer.later(_CHECK_HOLDERS_EVERY, weakly(self._check_holders))

    def _check_holders(self) -> None:
        """Free what a thread or task that has failed had in hand, though nobody calls."""
        with self._members.lock:
            self._is_check_planned = False
            if self.closed:
                return
            self._in_hand.find_orphans()
            if self._in_hand.orphans:
                self._members.waiters.wake()
            for holding in self._in_hand.holdings:
                keeper = holding.keeper()
                if not (self._is_check_planned or callers.state_of(keeper) == "returned"):
                    self._plan_check(keeper)

    # Committing

    def _finish_and_check(self, caller: Caller, request: Request) -> None:
        # The monitor's listeners run outside the lock, and before the next event is taken.
        with self._members.lock:
            done = self._in_hand.finish(caller, request)
        for holding in done:
            holding.owned.pressure.check(holding.owned.index)

    def _commit(self, event: Event[T] | None, caller: Caller, request: Request) -> None:
        if event is None:
            return self._commit_all(caller, request)
        if not isinstance(event, Event):
            raise TypeError(f"commit takes an event, not {type(event).__name__}")
        member, index, offset = self._member_for(event), event.partition, event.offset
        if member and not self._commit_up_to(member, index, offset, caller, request):
            raise given_back(member, index, offset)

    def _member_for(self, event: Event[T]) -> Reading | None:
        """None if its topic has been deleted, which leaves nothing to settle."""
        member, topic = self._members.member_of(event.topic), event._origin.topic
        self._members.check_present()
        if member and topic is not None and topic is not member.topic and topic.is_deleted():
            return None
        return member

    def _offset_commit(
        self, event: object, topic: str | None, partition: object, offset: object, request: Request
    ) -> partial[None]:
        if event is not None or partition is None or offset is None:
            raise TypeError("commit takes an event, or both partition= and offset=, or nothing")
        self._members.check_present()
        place = *self._find(topic, partition), whole_number("offset", offset)
        return partial(self._commit_offset, *place, current_caller(), request)

    def _commit_offset(
        self, member: Reading | None, index: Any, offset: int, caller: Caller, request: Request
    ) -> None:
        if member is None or self._commit_up_to(member, index, offset, caller, request):
            return
        if offset >= member.topic.partitions[index].progress(member.group).committed:
            raise ValueError(
                f"this consumer has not received offset {offset} of partition {index} of topic "
                f"{member.topic.name!r}. Give the offset of the last event that it has handled, "
                "not the one after. To skip events, use seek"
            )

    def _commit_up_to(
        self, member: Reading, index: int, offset: int, caller: Caller, request: Request
    ) -> bool:
        members = self._members
        refuse_nested_call()
        try:
            with members.lock:
                members.check_present()
                is_committed = self._in_hand.commit(member, index, offset, caller, request)
                if self._in_hand.orphans:
                    members.waiters.wake()
        except Error:
            if members.lets_go_of(member):
                return True
            raise
        member.topic.pressure.check(index)
        return is_committed

    def _commit_all(self, caller: Caller, request: Request) -> None:
        members = self._members
        refuse_nested_call()
        with members.lock:
            members.check_present()
            committed, lost = self._in_hand.commit_all(caller, request)
            if self._in_hand.orphans:
                members.waiters.wake()
        for owned in committed:
            owned.pressure.check(owned.index)
        if lost:
            raise LeaseLost(
                f"this consumer lost partitions {sorted(set(map(members.label, lost)))} of "
                f"{members} before it committed what it had received from them, so group "
                f"{members.group!r} gets those events again. Its other partitions are committed"
            )

    def _reject(self, event: Event[T], error: Reason) -> None:
        while True:
            try:
                return self._try_to_reject(event, error)
            except Stalled:
                self._wait_for_locks(None)

    async def _reject_async(self, event: Event[T], error: Reason) -> None:
        await self._when_unlocked(partial(self._try_to_reject, event, error), None)

    def _try_to_reject(self, event: Event[T], error: Reason) -> None:
        refuse_nested_call()
        if self._members.has_left:
            raise LeaseLost(f"{event!r} was given back when its consumer closed")
        if member := self._member_for(event):
            with self._members.unless_deleted(member):
                with self._members.lock:
                    self._in_hand.reject(member, event, error)
                member.topic.pressure.check(event.partition)
                limit_dead(member)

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
        return f"<stowq.bus.Consumer of {self._members}, {group}{', closed' * self.closed}>"


def _left(timeout: float | None, began: float) -> float | None:
    """As `Deadline.left`, for calls too frequent to make one each."""
    return timeout and max(began + timeout - monotonic(), 0)
