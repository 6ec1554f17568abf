"""One running subscriber: its workers claim events, call the handler and settle the outcome."""

from __future__ import annotations

import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from stowq._errors import Closed, Corrupt, DecodeError, DiskFull, LeaseLost, StorageError
from stowq._native import Retry
from stowq._os.fork import load
from stowq._os.locks import refuse_nested_call
from stowq._os.threads import start_thread
from stowq._os.waiting import EVERYONE, Flag
from stowq._queue.contexts import await_in, private_copy
from stowq._queue.poison import Permit, Quarantine
from stowq._reports import exc_info
from stowq._units import Place
from stowq.bus._event import Event, EventOf, Reason
from stowq.bus._groups.dead_letters import limit_dead
from stowq.bus._groups.member import Assignor, Inbox, Member, OwnedPartition, TopicContext
from stowq.bus._listeners import handler_context, in_handler, name_of
from stowq.bus._options import Ordering
from stowq.bus._partitions import Claim, Partition, Wake, WorkCursor

T = TypeVar("T")
Owned = OwnedPartition[WorkCursor[Any]]
RunAwaitable = Callable[[Awaitable[object]], object]

log = logging.getLogger("stowq.bus")

# The pause after a failed read or release. It is also the longest wait for a retry before
# another look, since the event may have been cancelled.
_PAUSE = 1.0
_ASK_FOR_PERMIT = 0.05


class Subscription(NamedTuple):
    topic: TopicContext
    ordering: Callable[[], Ordering]
    """What is to be handled one at a time. It is asked at each start."""
    handler: Callable[[Event[Any]], object]
    group: str | None
    concurrency: int
    retry: Retry
    auto_commit: bool
    start: Place
    assignor: Assignor


class Delivery(EventOf[T]):
    """An event as a handler gets it."""

    __slots__ = ("_claim", "_decode_error", "_is_settled", "_owned", "_permit", "_subscriber")

    def __init__(self, event: Event[T], claim: Claim, owned: Owned, owner: Subscriber) -> None:
        super().__init__(event, event.topic, event.partition, event.offset, owned.cursor.origin)
        self._claim = claim
        self._owned = owned
        self._subscriber = owner
        self._is_settled = False
        self._decode_error: DecodeError | None = None
        self._permit: Permit | None = None

    @property
    def value(self) -> T:
        try:
            return self._contents.value
        except DecodeError as error:
            self._decode_error = error
            raise

    def _could_not_decode(self, error: BaseException) -> bool:
        """Whether a handler's `error` is this event's own `DecodeError`, or was raised from it."""
        own = self._decode_error
        return own is not None and (error is own or error.__cause__ is own)

    @property
    def attempt(self) -> int:
        return self._claim.attempt

    def commit(self) -> None:
        refuse_nested_call()
        self._ack()
        self._go_on()

    def reject(self, error: Reason = None) -> None:
        refuse_nested_call()
        if self._is_settled:
            raise ValueError(f"{self!r} is already committed or rejected")
        self._claim.reject(error)
        self._is_settled = True
        self._go_on()
        limit_dead(self._subscriber.member)

    def _go_on(self) -> None:
        self._subscriber.wake_partition(self._owned)
        self._subscriber.topic.pressure.check(self.partition)

    async def commit_async(self) -> None:
        await self._wait_for_lock()
        self.commit()

    async def reject_async(self, error: Reason = None) -> None:
        await self._wait_for_lock()
        self.reject(error)

    async def _wait_for_lock(self) -> None:
        if (cursor := self._owned.cursor).is_locked():
            with suppress(Closed):
                await load("stowq._os.loops").run_unstalled(cursor.wait_for_lock, None)

    def _ack(self) -> None:
        if not self._is_settled:
            self._claim.ack()
            self._is_settled = True


class Subscriber:
    """`member.lock` guards its state."""

    def __init__(self, subscription: Subscription, quarantine: Quarantine) -> None:
        self.subscription = subscription
        self._quarantine = quarantine
        self.topic = topic = subscription.topic
        ordering = subscription.ordering()
        self._by_key, self._by_partition = ordering == "key", ordering == "partition"
        self.in_hand = 0
        self.stopped = False
        self.is_unsubscribed = False
        # Once it is stopping: the partitions that must flow for other handlers to finish.
        self._needed: set[int] | None = None
        # A handler may commit before it returns. The next event of its key waits here till then.
        self._keys_in_hand: dict[tuple[int, str], Delivery[Any] | None] = {}
        self._freed: deque[Delivery[Any]] = deque()
        self._timers: set[Owned] = set()
        joining = subscription.group, subscription.start, subscription.assignor
        self.member: Member[WorkCursor[Any]] = Member(
            topic,
            *joining,
            self._open_cursor,
            Inbox(),
            "none" if ordering == "none" else "committed",
        )

    def _open_cursor(self, partition: Partition[Any], group: str, wake: Wake) -> WorkCursor[Any]:
        return partition.work(group, wake, self.subscription.retry, self._by_key)

    # Workers

    def work(self, run_awaitable: RunAwaitable) -> None:
        """A thread's loop. A `def` may wrap an `async def`, and then returns an awaitable."""
        in_handler.set(True)
        clean = handler_context()
        while delivery := self._claim() or self.member.waiters.wait(self._claim, None):
            private_copy(clean).run(self._handle, delivery, run_awaitable)

    def _handle(self, delivery: Delivery[Any], run_awaitable: RunAwaitable) -> None:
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
        asyncio = load("asyncio")
        in_handler.set(True)
        clean, task = handler_context(), asyncio.current_task()
        while delivery := self._claim() or await self.member.waiters.wait_async(self._claim, None):
            await await_in(private_copy(clean), self._handle_async(delivery, task))
            await asyncio.sleep(0)  # A handler that never waits must not keep the loop to itself.

    async def _handle_async(self, delivery: Delivery[Any], task: Any) -> None:
        handler: Any = self.subscription.handler
        try:
            await handler(delivery)
        except BaseException as error:
            if task.cancelling() or isinstance(error, KeyboardInterrupt | GeneratorExit):
                self._finish_from_loop(delivery, error, interrupted=True)
                raise
            finished = self._finish_from_loop(delivery, error)
        else:
            finished = self._finish_from_loop(delivery, None)
        if finished is not None:
            await finished.wait_async()

    def _finish_from_loop(
        self, delivery: Delivery[Any], error: BaseException | None, interrupted: bool = False
    ) -> Flag | None:
        """If another process is in the way, a thread does it, and then sets the returned flag."""
        if not delivery._owned.cursor.is_locked():
            self._finish(delivery, error, interrupted)
            return None
        finished = Flag()

        def finish() -> None:
            try:
                self._finish(delivery, error, interrupted)
            finally:
                finished.set()

        start_thread("stowq-settle", partial(copy_context().run, finish))
        return finished

    # In place of workers, a caller may take and settle events by itself.

    def take(self, timeout: float) -> Delivery[Any] | None:
        self.member.check_open()
        return self._claim() or self.member.waiters.wait(self._claim, timeout) or None

    def settle(self, delivery: Delivery[Any], failure: str | None) -> None:
        """Ack it, or nack it with `failure`."""
        if failure is None:
            delivery._ack()
        else:
            delivery._claim.nack(failure)
            if self._is_last(delivery.attempt):
                limit_dead(self.member)
        self._remove_from_hand(delivery, may_be_retrying=failure is not None)

    # Claiming

    def _claim(self) -> Delivery[Any] | Literal[False] | None:
        """False ends the worker."""
        member = self.member
        with member.lock:
            if self.stopped or member.closed:
                return False
            delivery = self._freed.popleft() if self._freed else self._claim_anew()
        if delivery is not None and member.waiters.sleepers:
            member.waiters.wake()  # There may be more.
        return delivery

    def _claim_anew(self) -> Delivery[Any] | None:
        ready = self.member.ready
        while ready:
            owned = ready[0]
            try:
                delivery = self._claim_from(owned) if self._may_claim(owned) else None
            except Exception as error:
                if not (isinstance(error, Closed) or self.topic.is_deleted()):
                    log.exception("%s could not read partition %d", self, owned.index)
                    self._wake_later(owned, 0 if isinstance(error, Corrupt) else _PAUSE)
                delivery = None
            if delivery is None:
                ready.popleft()
                continue
            ready.rotate(-1)
            owned.in_hand += 1
            self.in_hand += 1
            if not self._by_key or delivery.key is None:
                return delivery
            key = owned.index, delivery.key
            if key not in self._keys_in_hand:
                self._keys_in_hand[key] = None
                return delivery
            self._keys_in_hand[key] = delivery
        return None

    def _claim_from(self, owned: Owned) -> Delivery[Any] | None:
        if (attempt := owned.cursor.poison_attempt()) is None:
            claimed = owned.cursor.claim()
            return claimed and Delivery(*claimed, owned, self)
        if not (permit := self._quarantine.admit(exclusive=self._is_last(attempt))):
            self._wake_later(owned, _ASK_FOR_PERMIT)
            return None
        claimed = None
        try:
            if claimed := owned.cursor.claim():
                delivery = Delivery(*claimed, owned, self)
                delivery._permit = permit
                return delivery
            return None
        finally:
            if claimed is None:
                self._quarantine.release(permit)

    def _is_last(self, attempt: int) -> bool:
        return self.subscription.retry.wait_after(attempt) is None

    def _may_claim(self, owned: Owned) -> bool:
        if not owned.open or (self._needed is not None and owned.index not in self._needed):
            return False
        if not self._by_partition:
            return True
        if owned.in_hand:
            return False
        if owned.may_be_retrying and (wait := owned.cursor.retry_wait()) is not None:
            self._wake_later(owned, min(wait, _PAUSE))
            return False
        owned.may_be_retrying = False
        return True

    def _wake_later(self, owned: Owned, delay: float) -> None:
        if owned not in self._timers:
            self._timers.add(owned)
            self.topic.scheduler.later(delay, partial(self._on_timer, owned))

    def _on_timer(self, owned: Owned) -> None:
        self._timers.discard(owned)
        self.wake_partition(owned)

    def wake_partition(self, owned: Owned) -> None:
        with self.member.lock:
            self.member.mark_ready(owned)
        self.member.waiters.wake()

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
            elif not delivery._is_settled:
                delivery._claim.release()
        except (Closed, LeaseLost):
            if not self.topic.is_deleted():
                log.warning("%s lost %r before it was settled, so it comes again", self, delivery)
        except Exception:
            if not self.topic.is_deleted():
                is_back = self._give_back(delivery)
                log.exception("%s could not settle %r", self, delivery)
                if not is_back:
                    return
        self._remove_from_hand(delivery, may_be_retrying=error is not None)

    def _give_back(self, delivery: Delivery[Any]) -> bool:
        """False if the disk refuses. Then the event stays in hand, and this is tried again."""
        with suppress(Exception):
            try:
                delivery._claim.release()
            except (DiskFull, StorageError):
                if self._needed is None and not self.stopped:  # A close releases it too.
                    self.topic.scheduler.later(_PAUSE, partial(self._give_back_late, delivery))
                    return False
        return True

    def _give_back_late(self, delivery: Delivery[Any]) -> None:
        if self._give_back(delivery):
            self._remove_from_hand(delivery, may_be_retrying=True)
            self.member.waiters.wake()

    def _remove_from_hand(self, delivery: Delivery[Any], *, may_be_retrying: bool) -> None:
        owned, member = delivery._owned, self.member
        self.topic.pressure.check(owned.index)
        with member.lock:
            owned.in_hand -= 1
            self.in_hand -= 1
            if delivery._permit:
                self._quarantine.release(delivery._permit)
            owned.may_be_retrying |= may_be_retrying
            if self._by_key and delivery.key is not None:
                key = owned.index, delivery.key
                if (follower := self._keys_in_hand.pop(key)) is not None:
                    self._keys_in_hand[key] = None
                    self._freed.append(follower)
            member.mark_ready(owned)
            if not owned.open:
                member.plan_rebalance()

    def _fail(self, delivery: Delivery[Any], error: BaseException) -> None:
        if delivery._is_settled:
            self._log(logging.ERROR, error, "failed after committing or rejecting %r", delivery)
            return
        attempt, is_dead = delivery.attempt, False
        is_hopeless = delivery._could_not_decode(error)
        try:
            (delivery._claim.reject if is_hopeless else delivery._claim.nack)(error)
            is_dead = is_hopeless or self._is_last(attempt)
        finally:
            if is_dead:
                self._log(logging.ERROR, error, "gave up on %r, now a dead letter", delivery)
                limit_dead(self.member)
            else:
                self._log(logging.WARNING, error, "failed attempt %d at %r", attempt, delivery)

    def _log(self, level: int, error: BaseException, template: str, *args: object) -> None:
        # Error trackers group records by their template, so that names the subscriber.
        name = str(self).replace("%", "%%")
        log.log(level, f"{name} {template}", *args, exc_info=exc_info(error))

    # Stopping

    def drain(self) -> None:
        """Take no more events, except where a handler in hand waits to publish."""
        member = self.member
        with member.lock:
            self._needed = self._needed or set()
        needed = {
            index
            for index in member.owned.copy()
            if any(each.in_handler for each in self.topic.partitions[index].blocked())
        }
        with member.lock:
            self._needed = needed
            if needed:
                member.mark_all_ready()
                member.waiters.wake()

    def is_busy(self) -> bool:
        # Once it is stopped, no worker comes for what was claimed and not begun.
        return self.in_hand > (len(self._freed) if self.stopped else 0)

    def stop(self) -> None:
        self.stopped = True
        self.member.waiters.wake(EVERYONE)

    def __str__(self) -> str:
        return f"the subscriber {name_of(self.subscription.handler)} of topic {self.topic.name!r}"
