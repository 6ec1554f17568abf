"""One running subscriber: its workers claim events, call the handler and settle the outcome."""

from __future__ import annotations

import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from stowq._errors import Closed, Corrupt, DiskFull, LeaseLost, StorageError
from stowq._os.waiting import EVERYONE
from stowq._queue.contexts import await_in, private_copy
from stowq._reports import exc_info
from stowq.bus._event import Event, EventOf
from stowq.bus._groups.member import Lane, Member
from stowq.bus._listeners import name_of
from stowq.bus._partitions import Claim, Partition, Wake, WorkCursor, handler_context, in_handler

if TYPE_CHECKING:
    from stowq._backend.queue import Place
    from stowq._native import Retry
    from stowq._queue.poison import Permit, Quarantine
    from stowq.bus._topic import Topic

T = TypeVar("T")
WorkLane = Lane[WorkCursor[Any]]

log = logging.getLogger("stowq.bus")

# After a failed read or release; and at most between looks at a retry, which may be cancelled.
_PAUSE = 1.0
_ASK_FOR_TURN = 0.05


class Subscription(NamedTuple):
    topic: Topic[Any]
    handler: Callable[[Event[Any]], object]
    group: str | None
    concurrency: int
    retry: Retry
    auto_commit: bool
    start: Place
    assignor: str


class Delivery(EventOf[T]):
    """An event as a handler gets it."""

    __slots__ = ("_claim", "_committed", "_lane", "_subscriber", "_turn")

    def __init__(self, event: Event[T], claim: Claim, lane: WorkLane, owner: Subscriber) -> None:
        super().__init__(event, event.topic, event.partition, event.offset)
        self._claim = claim
        self._lane = lane
        self._subscriber = owner
        self._committed = False
        self._turn: Permit | None = None

    @property
    def attempt(self) -> int:
        return self._claim.attempt

    def commit(self) -> None:
        self._ack()
        self._subscriber.wake_lane(self._lane)
        self._subscriber.topic._pressure.check(self.partition)

    def _ack(self) -> None:
        if not self._committed:
            self._claim.ack()
            self._committed = True


class Subscriber:
    """`member.lock` guards its state."""

    def __init__(self, subscription: Subscription, suspects: Quarantine) -> None:
        self.subscription = subscription
        self._suspects = suspects
        self.topic = topic = subscription.topic
        ordering = topic.options.ordering
        self._by_key = ordering == "key" and topic._partitions[0].orders_keys
        self._by_partition = ordering != "none" and not self._by_key
        self.in_hand = 0
        self.stopped = False
        # Once it is stopping: the partitions that must flow for other handlers to finish.
        self._relieved: set[int] | None = None
        # A handler may commit before it returns. The next event of its key waits here till then.
        self._keys_in_hand: dict[tuple[int, str], Delivery[Any] | None] = {}
        self._freed: deque[Delivery[Any]] = deque()
        self._alarms: set[WorkLane] = set()
        self.member: Member[WorkCursor[Any]] = Member(
            topic, subscription.group, subscription.start, subscription.assignor, self._open_cursor
        )

    def _open_cursor(self, partition: Partition[Any], group: str, wake: Wake) -> WorkCursor[Any]:
        return partition.work(group, wake, self.subscription.retry, self._by_key)

    # Workers

    def work(self, run_awaitable: Callable[[Awaitable[object]], object]) -> None:
        """A thread's loop. A `def` may wrap an `async def`, and then returns an awaitable."""
        in_handler.set(True)
        clean = handler_context()
        while delivery := self._claim() or self.member.parking.wait(self._claim, None):
            private_copy(clean).run(self._handle, delivery, run_awaitable)

    def _handle(
        self, delivery: Delivery[Any], run_awaitable: Callable[[Awaitable[object]], object]
    ) -> None:
        try:
            result = self.subscription.handler(delivery)
            if result is not None and inspect.isawaitable(result):
                run_awaitable(result)
        except BaseException as error:
            self._finish(delivery, error)
        else:
            self._finish(delivery, None)

    async def work_async(self) -> None:
        """A task's loop."""
        import asyncio

        in_handler.set(True)
        clean, task = handler_context(), asyncio.current_task()
        while delivery := self._claim() or await self.member.parking.wait_async(self._claim, None):
            await await_in(private_copy(clean), self._handle_async(delivery, task))
            await asyncio.sleep(0)  # A handler that never waits must not keep the loop to itself.

    async def _handle_async(self, delivery: Delivery[Any], task: Any) -> None:
        handler: Any = self.subscription.handler
        try:
            await handler(delivery)
        except BaseException as error:
            if task.cancelling() or isinstance(error, KeyboardInterrupt | GeneratorExit):
                self._finish(delivery, error, interrupted=True)
                raise
            self._finish(delivery, error)
        else:
            self._finish(delivery, None)

    # Claiming

    def _claim(self) -> Delivery[Any] | Literal[False] | None:
        """False ends the worker."""
        member = self.member
        with member.lock:
            if self.stopped or member.closed:
                return False
            delivery = self._freed.popleft() if self._freed else self._claim_anew()
        if delivery is not None and member.parking.sleepers:
            member.parking.wake()  # There may be more.
        return delivery

    def _claim_anew(self) -> Delivery[Any] | None:
        ready = self.member.ready
        while ready:
            lane = ready[0]
            try:
                delivery = self._claim_from(lane) if self._may_claim(lane) else None
            except Exception as error:
                if not isinstance(error, Closed):
                    log.exception("%s could not read partition %d", self, lane.index)
                    self._wake_later(lane, 0 if isinstance(error, Corrupt) else _PAUSE)
                delivery = None
            if delivery is None:
                ready.popleft()
                continue
            ready.rotate(-1)
            lane.in_hand += 1
            self.in_hand += 1
            if not self._by_key or delivery.key is None:
                return delivery
            key = lane.index, delivery.key
            if key not in self._keys_in_hand:
                self._keys_in_hand[key] = None
                return delivery
            self._keys_in_hand[key] = delivery
        return None

    def _claim_from(self, lane: WorkLane) -> Delivery[Any] | None:
        if (attempt := lane.cursor.suspects_attempt()) is None:
            claimed = lane.cursor.claim()
            return claimed and Delivery(*claimed, lane, self)
        most = self.subscription.retry.attempts
        if not (turn := self._suspects.admit(exclusive=most is not None and attempt >= most)):
            self._wake_later(lane, _ASK_FOR_TURN)
            return None
        claimed = None
        try:
            claimed = lane.cursor.claim()
        finally:
            if claimed is None:
                self._suspects.release(turn)
        if claimed is None:
            return None
        delivery = Delivery(*claimed, lane, self)
        delivery._turn = turn
        return delivery

    def _may_claim(self, lane: WorkLane) -> bool:
        if not lane.open or (self._relieved is not None and lane.index not in self._relieved):
            return False
        if not self._by_partition:
            return True
        if lane.in_hand:
            return False
        if lane.may_be_retrying and (wait := lane.cursor.retry_wait()) is not None:
            self._wake_later(lane, min(wait, _PAUSE))
            return False
        lane.may_be_retrying = False
        return True

    def _wake_later(self, lane: WorkLane, delay: float) -> None:
        if lane not in self._alarms:
            self._alarms.add(lane)
            self.topic._chores.later(delay, partial(self._ring_alarm, lane))

    def _ring_alarm(self, lane: WorkLane) -> None:
        self._alarms.discard(lane)
        self.wake_lane(lane)

    def wake_lane(self, lane: WorkLane) -> None:
        with self.member.lock:
            self.member.look_again(lane)
        self.member.parking.wake()

    # Settling

    def _finish(
        self, delivery: Delivery[Any], error: BaseException | None, interrupted: bool = False
    ) -> None:
        try:
            if error is None:
                if self.subscription.auto_commit:
                    delivery._ack()
            elif not interrupted:
                self._fail(delivery, error)
            elif not delivery._committed:
                delivery._claim.release()
        except (Closed, LeaseLost):
            log.warning("%s lost %r before it was settled, so it comes again", self, delivery)
        except Exception:
            is_back = self._give_back(delivery)
            log.exception("%s could not settle %r", self, delivery)
            if not is_back:
                return
        self._let_go(delivery, may_be_retrying=error is not None)

    def _give_back(self, delivery: Delivery[Any]) -> bool:
        """False if the disk refuses. Then the event stays in hand, and this is tried again."""
        with suppress(Exception):
            try:
                delivery._claim.release()
            except (DiskFull, StorageError):
                if self._relieved is None and not self.stopped:  # A close releases it too.
                    self.topic._chores.later(_PAUSE, partial(self._give_back_late, delivery))
                    return False
        return True

    def _give_back_late(self, delivery: Delivery[Any]) -> None:
        if self._give_back(delivery):
            self._let_go(delivery, may_be_retrying=True)
            self.member.parking.wake()

    def _let_go(self, delivery: Delivery[Any], *, may_be_retrying: bool) -> None:
        lane, member = delivery._lane, self.member
        self.topic._pressure.check(lane.index)
        with member.lock:
            lane.in_hand -= 1
            self.in_hand -= 1
            if delivery._turn:
                self._suspects.release(delivery._turn)
            lane.may_be_retrying |= may_be_retrying
            if self._by_key and delivery.key is not None:
                key = lane.index, delivery.key
                if (follower := self._keys_in_hand.pop(key)) is not None:
                    self._keys_in_hand[key] = None
                    self._freed.append(follower)
            member.look_again(lane)
            if not lane.open:
                member.plan()

    def _fail(self, delivery: Delivery[Any], error: BaseException) -> None:
        if delivery._committed:
            self._log(logging.ERROR, error, "failed after committing %r", delivery)
            return
        attempt, attempts = delivery.attempt, self.subscription.retry.attempts
        is_last = attempts is not None and attempt >= attempts
        try:
            delivery._claim.nack(error)
        except Exception:
            self._log(logging.WARNING, error, "failed attempt %d at %r", attempt, delivery)
            raise
        if is_last:
            self._log(logging.ERROR, error, "gave up on %r, now a dead letter", delivery)
            self.topic._limit_dead(self.member.group)
        else:
            self._log(logging.WARNING, error, "failed attempt %d at %r", attempt, delivery)

    def _log(self, level: int, error: BaseException, template: str, *args: object) -> None:
        # Error trackers group records by their template, so that names the subscriber.
        name = str(self).replace("%", "%%")
        log.log(level, f"{name} {template}", *args, exc_info=exc_info(error))

    # Stopping

    def wind_down(self) -> None:
        """Take no more events, except where a handler in hand waits to publish."""
        member = self.member
        with member.lock:
            self._relieved = self._relieved or set()
        needed = {
            index
            for index in member.lanes.copy()
            if any(each.in_handler for each in self.topic._partitions[index].blocked())
        }
        with member.lock:
            self._relieved = needed
            if needed:
                member.look_everywhere()
                member.parking.wake()

    def is_busy(self) -> bool:
        # Once it is stopped, no worker comes for what was claimed and not begun.
        return self.in_hand > (len(self._freed) if self.stopped else 0)

    def stop(self) -> None:
        self.stopped = True
        self.member.parking.wake(EVERYONE)

    def __str__(self) -> str:
        return f"the subscriber {name_of(self.subscription.handler)} of topic {self.topic.name!r}"
