"""`Reader`: users' calls, checked and passed to a holder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Self, TypeVar

from stowq._errors import Closed, LeaseLost
from stowq._native import seconds, timeout_seconds
from stowq._queue.codec import Values
from stowq._units import Duration, Size, size_in_bytes, whole_number
from stowq.pure._holder import Holder
from stowq.pure._left_out import BlockingHandle, left_out, refuse
from stowq.pure._message import Batch, Message

T = TypeVar("T")


class Reader(BlockingHandle, Generic[T]):
    """Receives one group's messages. Made by `Queue.reader`."""

    def __init__(self, holder: Holder, values: Values) -> None:
        self.group = holder.ledger.group
        self._holder = holder
        self._store = holder.store
        self._values = values

    @property
    def closed(self) -> bool:
        return self._holder.closed or self._store.closed

    def recv(self, timeout: Duration | None = None) -> Message[T] | None:
        """Wait for a message. None means that `timeout` passed."""
        wait = None if timeout is None else timeout_seconds(timeout)
        with self._store.lock:
            token, runs = self._holder.receive(1, None, wait)
        if not runs:
            return None
        position, stored, attempt, records = runs[0]
        return Message(self._holder, self._values, token, position, stored, attempt, records[0])

    def try_recv(self) -> Message[T] | None:
        """A message if one is ready."""
        return self.recv(0)

    def recv_many(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration | None = 0,
        timeout: Duration | None = None,
    ) -> Batch[T]:
        """Wait for a message, and take what is ready. Empty if `timeout` passed."""
        if not whole_number("max_items", max_items):
            raise ValueError("max_items must be at least 1")
        if linger is None or seconds("linger", linger):
            refuse("linger")
        size = None if max_bytes is None else size_in_bytes("max_bytes", max_bytes)
        wait = timeout_seconds(timeout)
        with self._store.lock:
            return Batch(self._holder, self._values, *self._holder.receive(max_items, size, wait))

    def ack(self, position: int) -> None:
        """Ack a message that this reader holds. Of one that is settled it does nothing."""
        whole_number("position", position)
        holder = self._holder
        with self._store.lock:
            holder.begin()
            state = holder.ledger.state
            if any(holder.held([position], token) for token in holder.tokens()):
                holder.ack([position])
            elif position in state.entries or position >= state.totals.cursor:
                raise LeaseLost(f"this reader does not hold message {position}")

    def ack_up_to(self, position: int) -> None:
        """Ack all that this reader holds below `position`."""
        whole_number("position", position)
        holder = self._holder
        with self._store.lock:
            holder.begin()
            holder.ack(sorted(at for at in holder.ledger.held(holder.tokens()) if at < position))

    def consume(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` with each message: a return acks, an exception is logged and nacks."""
        from stowq._queue.consume import consume

        consume(self, handler)  # type: ignore[arg-type]  # Its messages have the same calls.

    def close(self) -> None:
        """Release what it holds, and end iteration."""
        with self._store.lock:
            self._holder.close()

    fileno = left_out("fileno")
    recv_async = recv_many_async = consume_async = __aiter__ = left_out("asyncio")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message[T]:
        try:
            message = self.recv()
        except Closed:
            raise StopIteration from None
        assert message is not None
        return message
