"""The back ends of a reader and of a replay, on the callers' side of the loop."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from stowq._backend.front.messages import Outcome, Record
from stowq._errors import Closed, Error, LeaseLost
from stowq._os.waiting import Backoff, Gate
from stowq.nats import _loop
from stowq.nats._deliveries import Delivery
from stowq.nats._errors import Unreachable
from stowq.nats._holds import Holds
from stowq.nats._inspection import Found, found
from stowq.nats._intake import Intake
from stowq.nats._loop import PerProcess, Work
from stowq.nats._outgoing import MessageCodec
from stowq.nats._scan import Scan
from stowq.nats._session import Session
from stowq.nats._wants import Want

# How long `poll` waits for the server: on any thread, and on one that runs an event loop.
_POLL_WAIT, _LOOP_POLL_WAIT = 2.0, 0.05


class ReaderBackend:
    def __init__(
        self,
        queue: PerProcess[Session],
        codec: MessageCodec,
        open: Callable[[Session], Work[Intake]],
    ) -> None:
        self.codec = codec
        self._queue = queue
        self._intake = PerProcess("the reader", lambda: open(queue.get()))
        self._intake.get()

    @property
    def closed(self) -> bool:
        return self._intake.closed or self._queue.closed

    def receive(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Claim:
        return self._wait_for(Want(max_items, max_bytes, linger, timeout), None)

    def poll(self, max_items: int, max_bytes: int | None) -> Claim:
        """What is ready. If the server is slow to say, nothing, and the descriptor tells later."""
        patience = _LOOP_POLL_WAIT if asyncio._get_running_loop() else _POLL_WAIT
        return self._wait_for(Want(max_items, max_bytes, 0, 0), patience)

    async def receive_async(
        self, max_items: int, max_bytes: int | None, linger: float, timeout: float | None
    ) -> Claim:
        want, intake = Want(max_items, max_bytes, linger, timeout), self._open_intake()
        want.done = _loop.setter(answered := asyncio.Event())
        try:
            _loop.call_soon(intake.submit, want)
            await answered.wait()
        except BaseException:
            _loop.call_soon(intake.withdraw, want)
            raise
        return Claim(self, intake.holds, want.result())

    def ack(self, position: int) -> None:
        _loop.finish(self._open_intake().holds.ack_position(position))

    def ack_up_to(self, position: int) -> None:
        if (holds := self._open_intake().holds).held:
            _loop.finish(holds.ack_up_to(position))

    def fileno(self) -> int:
        intake = self._open_intake()
        return (intake.waker or _loop.run(intake.watch())).fileno()

    def close(self) -> None:
        self._intake.close()

    async def close_async(self) -> None:
        await self._intake.close_async()

    def check_asyncio(self) -> None:
        pass

    def _open_intake(self) -> Intake:
        if self._queue.closed:
            raise Closed("the reader is closed")
        return self._intake.get()

    def _wait_for(self, want: Want, patience: float | None) -> Claim:
        intake, answered, in_time = self._open_intake(), Gate(), False
        want.done = answered.open
        try:
            _loop.call_soon(intake.submit, want)
            in_time = answered.wait(patience)
        finally:
            if not in_time:
                _loop.call_soon(intake.withdraw, want)
        return Claim(self, intake.holds, want.result() if in_time else ())


class Claim:
    """What one receive has taken. Settling waits for the server."""

    ignored_errors = (Error,)  # Whatever could not be settled comes back after `ack_wait`.

    def __init__(self, reader: ReaderBackend, holds: Holds, deliveries: Sequence[Delivery]) -> None:
        self.decoder = reader.codec
        self.positions = [each.position for each in deliveries]
        self._reader = reader  # A reader that nothing refers to closes.
        self._holds = holds
        self._deliveries = deliveries
        self._process = _loop.this_process()

    def values(self) -> list[Any]:
        return list(map(self.decoder.value, self._deliveries))

    def messages(self) -> Iterator[tuple[int, int, Delivery]]:
        return ((each.position, each.attempt, each) for each in self._deliveries)

    def is_settled(self, index: int | None) -> bool:
        return all(each.is_settled for each in self._pick(index))

    def settle(self, index: int | None, outcome: Outcome) -> None:
        _loop.finish(self._settling(index, outcome))

    async def settle_async(self, index: int | None, outcome: Outcome) -> None:
        await _loop.run_async(self._settling(index, outcome), shielded=True)

    def extend(self, index: int, lease: float) -> None:
        _loop.finish(self._own_holds().extend(self._deliveries[index], lease))

    def check_asyncio(self) -> None:
        pass

    def _pick(self, index: int | None) -> Sequence[Delivery]:
        return self._deliveries if index is None else (self._deliveries[index],)

    def _settling(self, index: int | None, outcome: Outcome) -> Work[None]:
        return self._own_holds().settle(self._pick(index), outcome, strict=index is not None)

    def _own_holds(self) -> Holds:
        if self._process is not _loop.this_process():
            raise LeaseLost("a forked child cannot settle its parent's messages")
        return self._holds


class ReplayBackend:
    def __init__(
        self, queue: PerProcess[Session], codec: MessageCodec, start: int, follow: bool
    ) -> None:
        self._queue = queue
        self._codec = codec
        self._follow = follow
        self._page: deque[Found] = deque()
        self._next = start
        self._scan = PerProcess("the replay", lambda: _open_scan(queue.get()))

    @property
    def closed(self) -> bool:
        return self._scan.closed or self._queue.closed

    def next(self) -> Record[Any] | None:
        with suppress(Closed):
            while (record := self._take()) is None and self._scan.call(self._fill):
                pass
            return record
        return None

    async def next_async(self) -> Record[Any] | None:
        with suppress(Closed):
            while (record := self._take()) is None:
                if not await _loop.run_async(self._fill(self._scan.get())):
                    break
            return record
        return None

    def close(self) -> None:
        if scan := self._scan.detach():
            _loop.start(scan.close)  # No wait, since a read that is under way has its lock.

    async def close_async(self) -> None:
        self.close()

    def check_asyncio(self) -> None:
        pass

    def _take(self) -> Record[Any] | None:
        if self.closed:
            raise Closed("the replay is closed")
        try:
            stored = self._page.popleft()
        except IndexError:
            return None
        return Record(self._codec, stored.position, stored)

    async def _fill(self, scan: Scan) -> bool:
        """Read until there is a record to take. False at the end."""
        backoff = Backoff(0.002, 0.1)
        async with scan.lock:
            while not self._page and not self.closed:
                scan.next = max(self._next, 1)  # A forked child's scan goes on from its parent's.
                try:
                    page = await scan.page()
                except Unreachable:
                    if self._follow:
                        continue
                    raise
                self._next = scan.next
                self._page += filter(None, map(found, page))
                if not page and not self._follow:
                    break
                if not page:
                    await asyncio.sleep(backoff.next())
        return bool(self._page)


async def _open_scan(session: Session) -> Scan:
    return Scan(session.site.stream, session.site.subjects, 1)
