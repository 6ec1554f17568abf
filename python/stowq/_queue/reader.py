"""`Reader` and `Replay`: the extension's classes, with their loops and asyncio twins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Self

from stowq._errors import Closed
from stowq._native import Batch, Message, Record
from stowq._native import Reader as NativeReader
from stowq._native import Replay as NativeReplay
from stowq._os.fork import load
from stowq._queue.closing import Closing
from stowq._units import Duration, Size

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)


class Reader(NativeReader["T"], Closing):
    """Receives one group's messages. Made by `Queue.reader`."""

    def consume(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` with each message until the reader is closed.

        A return acks. An exception is logged and nacks, and the loop goes on.
        """
        load("stowq._queue.consume").consume(self, handler)

    async def consume_async(self, handler: Callable[[Message[T]], Awaitable[object]]) -> None:
        """`consume` for an `async def` handler."""
        await load("stowq._queue.consume").consume_async(self, handler)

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
        receive = load("stowq._queue.async_reads").receive
        batch: Batch[T] = await receive(self, max_items, max_bytes, linger, timeout)
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[T]:
        try:
            return (await self.recv_many_async(1))[0]
        except Closed:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<stowq.Reader of group {self.group!r}{' closed' if self.closed else ''}>"


class Replay(NativeReplay["T"], Closing):
    """An iterator of stored records, plain or `async`. Made by `Queue.replay`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[T]:
        record: Record[T] = await load("stowq._queue.async_reads").next_record(self)
        return record
