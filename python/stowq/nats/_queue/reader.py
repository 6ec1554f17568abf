"""The back ends of a reader and of a replay, on the callers' side of the loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from stowq._backend.front.messages import Message, Outcome, Record
from stowq._errors import Closed, Error, LeaseLost
from stowq._os.waiting import Backoff, Flag, Gate
from stowq.nats._client import loop
from stowq.nats._client.connection import Unreachable
from stowq.nats._client.loop import PerProcess, Work
from stowq.nats._client.pulls import Scan
from stowq.nats._client.stream import Stored
from stowq.nats._queue.deliveries import Delivery
from stowq.nats._queue.fetcher import Fetcher, ReaderOptions, Waiter
from stowq.nats._queue.holds import Holds
from stowq.nats._queue.inspection import found
from stowq.nats._queue.session import Session
from stowq.nats._queue.wire import MessageCodec

# How long `poll` waits for the server: on any thread, and on one that runs an event loop.
_POLL_WAIT, _LOOP_POLL_WAIT = 2.0, 0.05


class ReaderBackend(PerProcess[Fetcher]):
    def __init__(
        self, queue: PerProcess[Session], codec: MessageCodec, group: str, options: ReaderOptions
    ) -> None:
        super().__init__("the reader", lambda: queue.get().open_fetcher(group, options), queue)
        self.codec = codec
        self.get()

    def receive(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Claim:
        return self._wait_for(Waiter(max_items, max_bytes, linger, timeout), None)

    def poll(self, max_items: int, max_bytes: int | None) -> Claim:
        """What is ready. If the server is slow to say, nothing, and the descriptor tells later."""
        timeout = _LOOP_POLL_WAIT if asyncio._get_running_loop() else _POLL_WAIT
        return self._wait_for(Waiter(max_items, max_bytes, 0, 0), timeout)

    async def receive_async(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Claim:
        waiter, fetcher = Waiter(max_items, max_bytes, linger, timeout), self.get()
        waiter.done = (answered := Flag()).set
        try:
            loop.call_soon(fetcher.submit, waiter)
            await answered.wait_async()
        except BaseException:
            loop.call_soon(fetcher.withdraw, waiter)
            raise
        return Claim(self, fetcher.holds, waiter.result())

    def ack(self, position: int) -> None:
        loop.finish(self.get().holds.ack_position(position))

    def ack_up_to(self, position: int) -> None:
        if (holds := self.get().holds).held:
            loop.finish(holds.ack_up_to(position))

    def fileno(self) -> int:
        fetcher = self.get()
        return (fetcher.waker or loop.run(fetcher.watch())).fileno()

    def _wait_for(self, waiter: Waiter, timeout: float | None) -> Claim:
        fetcher, answered, in_time = self.get(), Gate(), False
        waiter.done = answered.open
        try:
            loop.call_soon(fetcher.submit, waiter)
            in_time = answered.wait(timeout)
        finally:
            if not in_time:
                loop.call_soon(fetcher.withdraw, waiter)
        return Claim(self, fetcher.holds, waiter.result() if in_time else ())


class Claim:
    """What one receive has taken. Settling waits for the server."""

    ignored_errors = (Error,)  # Whatever could not be settled comes back after `ack_wait`.

    def __init__(self, reader: ReaderBackend, holds: Holds, deliveries: Sequence[Delivery]) -> None:
        self.decoder = reader.codec
        self.positions = [each.position for each in deliveries]
        self._reader = reader  # A reader that nothing refers to closes.
        self._holds = holds
        self._deliveries = deliveries
        self._process = loop.this_process()

    def values(self) -> list[Any]:
        return list(map(self.decoder.value, self._deliveries))

    def first(self) -> Message[Any] | None:
        return next(iter(self.messages()), None)

    def messages(self) -> list[Message[Any]]:
        return [Message(self, n, d.position, d.attempt, d) for n, d in enumerate(self._deliveries)]

    def is_settled(self, index: int | None) -> bool:
        return all(each.is_settled for each in self._pick(index))

    def settle(self, index: int | None, outcome: Outcome) -> None:
        loop.finish(self._settling(index, outcome))

    async def settle_async(self, index: int | None, outcome: Outcome) -> None:
        await loop.run_async(self._settling(index, outcome), shielded=True)

    def extend(self, index: int, lease: float) -> None:
        loop.finish(self._own_holds().extend(self._deliveries[index], lease))

    def check_asyncio(self) -> None:
        pass

    def _pick(self, index: int | None) -> Sequence[Delivery]:
        return self._deliveries if index is None else (self._deliveries[index],)

    def _settling(self, index: int | None, outcome: Outcome) -> Work[None]:
        return self._own_holds().settle(self._pick(index), outcome, strict=index is not None)

    def _own_holds(self) -> Holds:
        if self._process is not loop.this_process():
            raise LeaseLost("a forked child cannot settle its parent's messages")
        return self._holds


class ReplayBackend(PerProcess[Scan]):
    def __init__(
        self, queue: PerProcess[Session], codec: MessageCodec, start: int, follow: bool
    ) -> None:
        super().__init__("the replay", lambda: queue.get().open_scan(), queue)
        self._codec = codec
        self._queue = queue
        self._follow = follow
        self._page: deque[Stored] = deque()
        self._next = start

    def next(self) -> Record[Any] | None:
        with suppress(Closed):
            while (record := self._take()) is None and self.call(self._fill):
                pass
            return record
        return None

    async def next_async(self) -> Record[Any] | None:
        with suppress(Closed):
            while (record := self._take()) is None:
                if not await loop.run_async(self._fill(self.get())):
                    break
            return record
        return None

    def close(self) -> None:
        if scan := self.detach():
            loop.start(scan.close)  # No wait, since a read that is under way has its lock.

    async def close_async(self) -> None:
        self.close()

    def _take(self) -> Record[Any] | None:
        if self.closed:
            raise Closed("the replay is closed")
        try:
            stored = self._page.popleft()
        except IndexError:
            return None
        return Record(self._codec, stored.seq, stored)

    async def _fill(self, scan: Scan) -> bool:
        """Read until there is a record to take. False at the end."""
        backoff = Backoff(0.002, 0.1)
        async with scan.lock:
            while not self._page and not self.closed:
                scan.next = max(self._next, 1)  # A forked child's scan goes on from its parent's.
                try:
                    # Asked first, since nothing is stored after it.
                    is_last = not self._follow or await self._queue.get().storage.has_ended()
                    page = await scan.page()
                except Unreachable:
                    if self._follow:
                        continue
                    raise
                self._next = scan.next
                self._page += filter(None, map(found, page))
                if not page and is_last:
                    break
                if not page:
                    await asyncio.sleep(backoff.next())
        return bool(self._page)
