"""`bus.running()`: the threads and tasks of a bus's subscribers, from start to stop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Awaitable, Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from stowq._errors import Closed
from stowq._queue.poison import Quarantine, QuarantineClock
from stowq.bus._arguments import is_async
from stowq.bus._groups.subscriber import Subscriber, Subscription
from stowq.bus._partitions import in_handler

if TYPE_CHECKING:
    from stowq.bus._runner import Runner

# How often a stopping bus looks at its handlers, and `wait_idle` at the lag.
GLANCE = 0.005


class Running:
    """Runs the subscribers for the length of a `with` or an `async with`.

    `def` handlers run on threads. `async def` handlers run on the loop of an `async with`, or
    else on one loop in the background.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._lock = threading.RLock()
        self._subscribers: list[Subscriber] = []
        self._suspects = Quarantine(QuarantineClock("a bus"))
        self._threads: list[threading.Thread] = []
        self._tasks: list[concurrent.futures.Future[None]] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._own_loop: threading.Thread | None = None
        self._loop_done = asyncio.Event()
        self._loop_lock = threading.Lock()
        self._ending = False
        self._entered = False

    def __enter__(self) -> None:
        if self._entered:
            raise RuntimeError("call bus.running() anew for each `with`")
        self._entered = True
        try:
            with self._lock:
                if not self._ending:
                    self.add(self._runner._begin(self))
        except BaseException:
            self.finish()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.finish()

    async def __aenter__(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await asyncio.to_thread(self.__enter__)
        except asyncio.CancelledError:
            self.abandon()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await asyncio.to_thread(self.finish)
        except asyncio.CancelledError:
            self.abandon()
            raise

    def add(self, subscriptions: Iterable[Subscription]) -> None:
        with self._lock:
            if self._ending:
                return
            added = [Subscriber(subscription, self._suspects) for subscription in subscriptions]
            self._subscribers += added
            # All join before any runs, so that none misses what another's handler publishes.
            for subscriber in added:
                subscriber.member.join()
            for subscriber in added:
                for _ in range(subscriber.subscription.concurrency):
                    self._start_worker(subscriber)

    def _start_worker(self, subscriber: Subscriber) -> None:
        if is_async(subscriber.subscription.handler):
            task = asyncio.run_coroutine_threadsafe(subscriber.work_async(), self._event_loop())
            self._tasks.append(task)
        else:
            name = f"stowq-{subscriber.topic.name}"
            thread = threading.Thread(target=subscriber.work, args=[self._await], name=name)
            thread.daemon = True
            thread.start()
            self._threads.append(thread)

    def _await(self, awaitable: Awaitable[object]) -> object:
        async def wait() -> object:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._event_loop()).result()

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        with self._loop_lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._own_loop = threading.Thread(target=self._run_loop, name="stowq-loop")
                self._own_loop.daemon = True
                self._own_loop.start()
            return self._loop

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=self._event_loop) as runner:
            runner.run(self._loop_done.wait())

    def is_idle(self) -> bool:
        """Whether every subscriber's group has committed all that was published."""
        subscribers = self._subscribers.copy()
        partitions = [(each, s.member.group) for s in subscribers for each in s.topic._partitions]
        tails = [partition.span()[1] for partition, _ in partitions]
        return (
            not any(partition.lag(group) for partition, group in partitions)
            and not any(subscriber.in_hand for subscriber in subscribers)
            # A handler may have published to a partition that had already been looked at.
            and tails == [partition.span()[1] for partition, _ in partitions]
        )

    def can_be_waited_for(self) -> bool:
        """False in a handler, and on the loop that handlers need in order to finish."""
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return False
        return not in_handler.get()

    def finish(self) -> None:
        """Finish what is in hand, then stop. An interrupt ends the wait, not the stopping."""
        try:
            self._finish()
        except KeyboardInterrupt:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Cancel `async def` handlers, and leave the others to finish in the background."""
        self._ending = True
        for subscriber in self._subscribers.copy():
            subscriber.stop()
        for task in self._tasks.copy():
            with suppress(RuntimeError):  # Its loop has closed.
                task.cancel()
        self._runner._end(self)
        threading.Thread(target=self._finish, name="stowq-stop", daemon=True).start()

    def _finish(self) -> None:
        with self._lock:
            self._ending = True
        while not self._stop_if_empty_handed():
            time.sleep(GLANCE)
        for thread in self._threads:
            thread.join()
        while self._loop and not (self._loop.is_closed() or all(t.done() for t in self._tasks)):
            time.sleep(GLANCE / 10)
        with ExitStack() as closing:
            closing.callback(self._runner._end, self)
            closing.callback(self._close_loop)
            for subscriber in self._subscribers:
                closing.callback(subscriber.member.close)

    def _stop_if_empty_handed(self) -> bool:
        subscribers = self._subscribers
        with suppress(Closed):
            for subscriber in subscribers:
                subscriber.wind_down()
        with ExitStack() as locks:
            for subscriber in subscribers:
                locks.enter_context(subscriber.member.lock)
            if any(subscriber.is_busy() for subscriber in subscribers):
                return False
            for subscriber in subscribers:
                subscriber.stop()
            return True

    def _close_loop(self) -> None:
        if self._own_loop is not None and self._loop is not None:
            with suppress(RuntimeError):  # Another call has closed it.
                self._loop.call_soon_threadsafe(self._loop_done.set)
            self._own_loop.join()
