"""`Reader`: the callers' side of an intake."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, cast

from stowq._errors import Closed, Error
from stowq._native import Retry, seconds, timeout_seconds
from stowq._os.waiting import Gate
from stowq._queue.closing import Closing
from stowq._units import Duration, Size, size_in_bytes, whole_number
from stowq.nats import _loop
from stowq.nats._intake import Intake
from stowq.nats._isolation import Turns
from stowq.nats._messages import Batch, Message
from stowq.nats._session import Session
from stowq.nats._wants import Want

if TYPE_CHECKING:
    from stowq.nats._queue import Queue

T = TypeVar("T")

# How long `_poll` waits for the server: on any thread, and on one that runs an event loop.
_POLL_WAIT, _LOOP_POLL_WAIT = 2.0, 0.05


class _Opened(NamedTuple):
    loop: _loop.Loop
    session: Session
    intake: Intake


class Reader(Closing, Generic[T]):
    """Receives one group's messages, as `stowq.Reader` does. Made by `Queue.reader`."""

    def __init__(
        self,
        queue: Queue[T],
        group: str,
        lease: float | None,
        retry: Retry,
        ordered: bool,
        turn: Turns | None = None,
    ) -> None:
        self._queue = queue
        self._values = queue._values
        self._group = group
        self._settings = (group, lease, retry, ordered, turn)
        self._closed = False
        self._opened = _loop.PerProcess[_Opened]()
        self._live()

    def recv(self, timeout: Duration | None = None) -> Message[T] | None:
        """Wait for a message. None means that `timeout` passed."""
        batch = self.recv_many(1, timeout=timeout)
        return batch[0] if batch else None

    def try_recv(self) -> Message[T] | None:
        """A message if the server has one ready."""
        return self.recv(0)

    def recv_many(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration = 0,
        timeout: Duration | None = None,
    ) -> Batch[T]:
        """Wait for a message, then up to `linger` for a full batch. Empty if `timeout` passed."""
        return self._receive(_want(max_items, max_bytes, linger, timeout))

    async def recv_async(self, timeout: Duration | None = None) -> Message[T] | None:
        """`recv` without blocking the loop. If it is cancelled it has taken nothing."""
        batch = await self.recv_many_async(1, timeout=timeout)
        return batch[0] if batch else None

    async def recv_many_async(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration = 0,
        timeout: Duration | None = None,
    ) -> Batch[T]:
        """`recv_many` without blocking the loop. If it is cancelled it has taken nothing."""
        want, opened = _want(max_items, max_bytes, linger, timeout), self._live()
        answered = asyncio.Event()
        want.done = _loop.setter(answered)
        try:
            opened.loop.call_soon(opened.intake.submit, want)
            await answered.wait()
        except BaseException:
            opened.loop.call_soon(opened.intake.withdraw, want)
            raise
        return self._batch(want, opened)

    def ack(self, position: int) -> None:
        """Ack a message that this reader holds."""
        position, opened = whole_number("position", position), self._live()
        opened.loop.finish(opened.intake.holds.ack_position(position))

    def ack_up_to(self, position: int) -> None:
        """Ack all that this reader holds below `position`."""
        position, opened = whole_number("position", position), self._live()
        if opened.intake.holds.held:
            opened.loop.finish(opened.intake.holds.ack_up_to(position))

    def consume(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` with each message until the reader is closed.

        A return acks. An exception is logged and nacks, and the loop goes on.
        """
        from stowq._queue.consume import consume

        consume(cast(Any, self), cast(Any, handler))

    async def consume_async(self, handler: Callable[[Message[T]], Awaitable[object]]) -> None:
        """`consume` for an `async def` handler."""
        from stowq._queue.consume import consume_async

        await consume_async(cast(Any, self), cast(Any, handler))

    def fileno(self) -> int:
        """A descriptor that turns readable when `try_recv` is worth calling. Never read it."""
        opened = self._live()
        doorbell = opened.intake.doorbell or opened.loop.run(opened.intake.watch())
        return doorbell.descriptor

    def close(self) -> None:
        """Release what it holds, and end iteration."""
        self._closed = True
        if opened := self._opened.peek():
            opened.loop.finish(opened.session.close_intake(opened.intake))

    @property
    def group(self) -> str:
        return self._group

    @property
    def closed(self) -> bool:
        return self._closed or self._queue.closed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message[T]:
        try:
            return self.recv_many(1)[0]
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        try:
            return (await self.recv_many_async(1))[0]
        except Closed:
            raise StopAsyncIteration from None

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        if opened := self._opened.peek():
            await opened.loop.run_async(opened.session.close_intake(opened.intake), shielded=True)

    def __repr__(self) -> str:
        return f"<stowq.nats.Reader of group {self.group!r}{' closed' if self.closed else ''}>"

    def _poll(self, max_items: int, max_bytes: Size | None = None) -> Batch[T]:
        """What is ready. If the server is slow to say, nothing, and the descriptor tells later."""
        on_a_loop = asyncio._get_running_loop() is not None
        return self._receive(
            _want(max_items, max_bytes, 0, 0), _LOOP_POLL_WAIT if on_a_loop else _POLL_WAIT
        )

    def _receive(self, want: Want, patience: float | None = None) -> Batch[T]:
        opened, answered = self._live(), Gate()
        want.done = answered.open
        in_time = False
        try:
            opened.loop.call_soon(opened.intake.submit, want)
            in_time = answered.wait(patience)
        finally:
            if not in_time:
                opened.loop.call_soon(opened.intake.withdraw, want)
        return self._batch(want if in_time else Want(0), opened)

    def _batch(self, want: Want, opened: _Opened) -> Batch[T]:
        if want.error:
            raise want.error
        return Batch(want.got, self, (opened.loop, opened.intake.holds))

    def _live(self) -> _Opened:
        if self.closed:
            raise Closed("the reader is closed")
        return self._opened.get(self._open)

    def _open(self, loop: _loop.Loop) -> _Opened:
        session = self._queue._live()[1]
        intake = loop.run(session.open_intake(*self._settings))
        weakref.finalize(self, loop.start, partial(_close_quietly, session, intake)).atexit = False
        return _Opened(loop, session, intake)


async def _close_quietly(session: Session, intake: Intake) -> None:
    with suppress(Error):
        await session.close_intake(intake)


def _want(
    max_items: int, max_bytes: Size | None, linger: Duration | None, timeout: Duration | None
) -> Want:
    if whole_number("max_items", max_items) < 1:
        raise ValueError("max_items must be 1 or more")
    size = None if max_bytes is None else size_in_bytes("max_bytes", max_bytes)
    return Want(max_items, size, seconds("linger", linger or 0), timeout_seconds(timeout))
