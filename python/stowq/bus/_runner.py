"""A bus's subscribers: noting them, and running them one run at a time."""

from __future__ import annotations

import signal
import threading
import time
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from stowq._errors import Closed
from stowq._os.waiting import LONGEST_SLEEP, Deadline
from stowq.bus._forks import renew_after_fork

if TYPE_CHECKING:
    from stowq._units import Duration
    from stowq.bus._groups.running import Running
    from stowq.bus._groups.subscriber import Subscription


class Runner:
    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []
        self._closed = False
        self._after_fork()
        renew_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._running: Running | None = None
        self._stop_requests: SimpleQueue[object] = SimpleQueue()

    def running(self) -> Running:
        """Runs the subscribers in a `with` or `async with`, whose end finishes what is in hand."""
        from stowq.bus._groups.running import Running

        return Running(self)

    def run(self) -> None:
        """Run the subscribers until SIGINT, SIGTERM or `stop`, then finish what is in hand.

        A second signal has its usual effect.
        """
        requests = self._stop_requests
        with ExitStack() as handlers:

            def on_signal(number: int, frame: object) -> None:
                requests.put(number)

            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    usual = signal.signal(number, on_signal)
                    handlers.callback(signal.signal, number, usual or signal.SIG_DFL)
            with self.running():
                _wait_for_one(requests)
                handlers.close()
        self._stop_requests = SimpleQueue()

    def stop(self) -> None:
        """Make `run` return. Any thread or handler may call it."""
        self._stop_requests.put(None)

    def wait_idle(self, timeout: Duration | None = None) -> bool:
        """Wait until the running subscribers have handled every event, retries included.

        False means that `timeout` passed.
        """
        from stowq.bus._groups.running import GLANCE

        deadline = Deadline(timeout)
        while not (idle := self._is_idle()) and deadline.left() != 0:
            time.sleep(GLANCE)
        return idle

    async def wait_idle_async(self, timeout: Duration | None = None) -> bool:
        """`wait_idle` without blocking the loop."""
        import asyncio

        from stowq.bus._groups.running import GLANCE

        deadline = Deadline(timeout)
        while not (idle := await asyncio.to_thread(self._is_idle)) and deadline.left() != 0:
            await asyncio.sleep(GLANCE)
        return idle

    def _is_idle(self) -> bool:
        self._check_open()
        if (running := self._running) is None:
            raise RuntimeError("no subscriber is running: wait inside `with bus.running():`")
        return running.is_idle()

    def _subscribe(self, subscription: Subscription) -> None:
        with self._lock:
            self._check_open()
            self._subscriptions.append(subscription)
            running = self._running
        if running is not None:
            running.add([subscription])

    def _begin(self, running: Running) -> list[Subscription]:
        with self._lock:
            self._check_open()
            if self._running is not None:
                raise RuntimeError("this bus is already running")
            self._running = running
            return self._subscriptions.copy()

    def _end(self, running: Running) -> None:
        with self._lock:
            if self._running is running:
                self._running = None

    def _finish_running(self) -> None:
        self.stop()
        if (running := self._running) is not None:
            (running.finish if running.can_be_waited_for() else running.abandon)()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the bus is closed")


def _wait_for_one(requests: SimpleQueue[object]) -> None:
    while True:
        with suppress(Empty):
            requests.get(timeout=LONGEST_SLEEP)
            return
