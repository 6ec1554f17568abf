"""`bus.running()`: the threads and tasks of a bus's subscribers, from start to stop."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from stowq._errors import Closed, Error
from stowq._os.fork import after_fork, load
from stowq._os.locks import Mutex, refuse_nested_call
from stowq._os.threads import start_thread
from stowq._os.waiting import Flag
from stowq._queue.poison import Quarantine, QuarantineClock
from stowq.bus._arguments import is_async
from stowq.bus._groups.subscriber import Subscriber, Subscription
from stowq.bus._listeners import in_handler

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

POLL_EVERY = 0.005
"""How often a stopping bus looks at its handlers, and `wait_idle` at the lag."""


class Running:
    """Runs the subscribers for the length of a `with` or an `async with`.

    `def` handlers run on threads. `async def` handlers run on the loop of an `async with`, or
    else on one loop in the background.
    """

    def __init__(
        self, begin: Callable[[Running], list[Subscription]], end: Callable[[Running], None]
    ) -> None:
        self._begin, self._end = begin, end
        self._lock = Mutex()
        self._quarantine = Quarantine(QuarantineClock("a bus"))
        self._loops = load("stowq._os.loops")  # It imports asyncio, which is slow.
        self._own_loop = self._loops.LoopThread()
        self._loop: AbstractEventLoop | None = None
        self._is_entered = self._is_ending = False
        self._forget_workers()
        after_fork(self._forget_workers)

    def _forget_workers(self) -> None:
        self._subscribers: list[Subscriber] = []
        self._tasks: list[Future[None]] = []
        # Each worker sets its flag at its end. A signal handler can wait for that, but joining a
        # thread or asking a future takes a lock that the interrupted code may hold.
        self._threads_ended: list[Flag] = []
        self._tasks_ended: list[Flag] = []

    def __enter__(self) -> None:
        if self._is_entered:
            raise RuntimeError("call bus.running() anew for each `with`")
        refuse_nested_call()
        self._is_entered = True
        try:
            with self._lock:
                if not self._is_ending:
                    self._start(self._begin(self))
        except BaseException:
            self.finish()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.finish()

    async def __aenter__(self) -> None:
        self._loop = load("asyncio").get_running_loop()
        await self._off_loop(self.__enter__)

    async def __aexit__(self, *exc_info: object) -> None:
        await self._off_loop(self.finish)

    async def _off_loop(self, step: Callable[[], None]) -> None:
        asyncio = load("asyncio")
        try:
            await asyncio.to_thread(step)
        except asyncio.CancelledError:
            self.abandon()
            raise

    def add(self, subscription: Subscription) -> None:
        with self._lock:
            if not self._is_ending:
                self._start([subscription])

    def remove(self, subscriptions: list[Subscription]) -> None:
        """Stop these as `finish` stops all, and wait for that unless it needs the caller."""
        with self._lock:
            leaving = [
                each
                for each in self._subscribers
                if any(each.subscription is subscription for subscription in subscriptions)
            ]
        for subscriber in leaving:
            subscriber.is_unsubscribed = True
        if _stop_if_idle(leaving):
            return self._retire(leaving)
        retired = Flag()

        def retire() -> None:
            try:
                self._retire(leaving)
            finally:
                retired.set()

        start_thread("stowq-stop", retire)  # So that an interrupt ends only the wait.
        if self.can_be_waited_for():
            retired.wait()

    def _retire(self, leaving: list[Subscriber]) -> None:
        while not _stop_if_idle(leaving):
            time.sleep(POLL_EVERY)
        with ExitStack() as closing:
            for subscriber in leaving:
                closing.callback(subscriber.member.close)
        with self._lock:
            self._subscribers = [each for each in self._subscribers if each not in leaving]
            self._tasks = [task for task in self._tasks if not task.done()]
            self._threads_ended = [each for each in self._threads_ended if not each.is_set]
            self._tasks_ended = [each for each in self._tasks_ended if not each.is_set]

    def _start(self, subscriptions: Iterable[Subscription]) -> None:
        added = [Subscriber(subscription, self._quarantine) for subscription in subscriptions]
        self._subscribers += added
        # All join before any runs, so that none misses what another's handler publishes.
        for subscriber in added:
            subscriber.member.join()
        for subscriber in added:
            for _ in range(subscriber.subscription.concurrency):
                self._start_worker(subscriber)

    def _start_worker(self, subscriber: Subscriber) -> None:
        ended = Flag()
        if is_async(subscriber.subscription.handler):
            work = subscriber.work_async()
            task = load("asyncio").run_coroutine_threadsafe(work, self._event_loop())
            task.add_done_callback(lambda _: ended.set())
            self._tasks.append(task)
            self._tasks_ended.append(ended)
        else:
            start_thread(f"stowq-{subscriber.topic.name}", partial(self._work, subscriber, ended))
            self._threads_ended.append(ended)

    def _work(self, subscriber: Subscriber, ended: Flag) -> None:
        try:
            subscriber.work(self._await)
        finally:
            ended.set()

    def _await(self, awaitable: Awaitable[object]) -> object:
        return self._loops.wait_on(self._event_loop(), awaitable)

    def _event_loop(self) -> AbstractEventLoop:
        self._loop = loop = self._loop or self._own_loop.loop
        return loop

    def is_idle(self) -> bool:
        """Whether every subscriber's group has committed all that was published."""
        subscribers = self._subscribers.copy()
        if any(subscriber.is_unsubscribed for subscriber in subscribers):
            return False  # It has yet to leave.
        live = [each for each in subscribers if not each.topic.catalog.is_known_deleted]
        try:
            return self._is_idle(subscribers, live)
        except (Error, OSError):
            if not any(each.is_unsubscribed or each.topic.is_deleted() for each in live):
                raise
        return self.is_idle()

    def _is_idle(self, subscribers: list[Subscriber], live: list[Subscriber]) -> bool:
        partitions = [(each, s.member.group) for s in live for each in s.topic.partitions]
        tails = [partition.span()[1] for partition, _ in partitions]
        return (
            not any(partition.lag(group) for partition, group in partitions)
            and not any(subscriber.in_hand for subscriber in subscribers)
            # A handler may have published to a partition that had already been looked at.
            and tails == [partition.span()[1] for partition, _ in partitions]
        )

    def can_be_waited_for(self) -> bool:
        """False in a handler, and on the loop that handlers need in order to finish."""
        is_on_loop = self._loop is not None and load("asyncio")._get_running_loop() is self._loop
        return not (is_on_loop or in_handler.get())

    def finish(self) -> None:
        """Finish what is in hand, then stop. An interrupt ends the wait, not the stopping."""
        try:
            self._finish()
        except KeyboardInterrupt:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Cancel `async def` handlers, and leave the others to finish in the background."""
        self._is_ending = True
        for subscriber in self._subscribers.copy():
            subscriber.stop()
        for task in self._tasks.copy():
            with suppress(RuntimeError):  # Its loop has closed.
                task.cancel()
        self._end(self)
        start_thread("stowq-stop", self._finish)

    def _finish(self) -> None:
        with self._lock:
            self._is_ending = True
        while not _stop_if_idle(self._subscribers):
            time.sleep(POLL_EVERY)
        for ended in self._threads_ended:
            ended.wait()
        for ended in self._tasks_ended:
            while self._loop and not (self._loop.is_closed() or ended.wait(POLL_EVERY)):
                pass
        with ExitStack() as closing:
            closing.callback(self._end, self)
            closing.callback(self._own_loop.close)
            for subscriber in self._subscribers:
                closing.callback(subscriber.member.close)


def _stop_if_idle(subscribers: list[Subscriber]) -> bool:
    with suppress(Closed):
        for subscriber in subscribers:
            subscriber.drain()
    with ExitStack() as locks:
        for subscriber in subscribers:
            locks.enter_context(subscriber.member.lock)
        if any(subscriber.is_busy() for subscriber in subscribers):
            return False
        for subscriber in subscribers:
            subscriber.stop()
        return True
