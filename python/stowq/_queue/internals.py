"""`Internals`: what stowq's upper layers need of a local queue, beyond its public calls."""

from collections.abc import Awaitable, Sequence
from typing import Literal, TypeVar

from stowq._native import Internals as NativeInternals
from stowq._native import Prepared, Retry
from stowq._os.fork import load
from stowq._queue.reader import Reader
from stowq._units import Duration

T = TypeVar("T")


class Internals(NativeInternals[T]):
    __slots__ = ()

    def reader(
        self,
        group: str,
        *,
        retry: Retry,
        on_dead: Literal["continue", "hold_key"] = "continue",
        orders_keys: bool = True,
        quarantines: bool = True,
    ) -> Reader[T]:
        """`Queue.reader`, which may ignore keys, or hand out a poison message beside others."""
        return Reader(self.handle, group, None, retry, on_dead, orders_keys, quarantines)

    def store_async(self, prepared: Prepared, timeout: Duration | None) -> Awaitable[Sequence[int]]:
        """`store` without blocking the loop. Concurrent calls share their syncs."""
        submit = load("stowq._queue.async_writes").submit
        positions: Awaitable[Sequence[int]] = submit(self.handle, prepared, timeout)
        return positions
