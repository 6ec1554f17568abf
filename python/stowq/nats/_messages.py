"""What callers get: records, dead letters, messages and batches, as the local queue has them."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, SupportsIndex, TypeVar, overload

from stowq._backend.queue import Delay
from stowq._errors import Error, LeaseLost
from stowq._queue.codec import Values
from stowq._reports import Failure
from stowq._units import Duration
from stowq.nats import _loop, _wire
from stowq.nats._deliveries import Delivery
from stowq.nats._holds import Holds
from stowq.nats._inspection import Found, failures, moment
from stowq.nats._notes import Entry, reason
from stowq.nats._outgoing import due_time, lease_seconds

if TYPE_CHECKING:
    from stowq.nats._reader import Reader

T = TypeVar("T")

_UNDECODED: Any = object()
_INTERRUPTS = (KeyboardInterrupt, SystemExit, asyncio.CancelledError, GeneratorExit)


class Record(Generic[T]):
    """A stored message."""

    def __init__(self, source: Found | Delivery, values: Values) -> None:
        self._source = source
        self._values = values
        self._value: T = _UNDECODED

    @property
    def position(self) -> int:
        """Its sequence in the stream."""
        return self._source.position

    @property
    def value(self) -> T:
        """The decoded value. Raises `DecodeError` if it cannot be decoded."""
        if self._value is _UNDECODED:
            self._value = self._values.decode(self.codec, self.raw)
        return self._value

    @property
    def raw(self) -> bytes:
        return self._source.body

    @property
    def codec(self) -> str:
        return _wire.codec(self._source.headers)

    @property
    def key(self) -> str | None:
        return _wire.key(self._source.headers)

    @property
    def headers(self) -> dict[str, str]:
        return _wire.unpack(self._source.headers)

    @property
    def timestamp(self) -> datetime:
        """When it was stored, by the server's clock. A forwarded one has its directory's time."""
        return moment(_wire.first_stored(self._source.headers) or self._source.time)

    @property
    def due(self) -> datetime | None:
        due = _wire.due(self._source.headers)
        return moment(due) if due else None

    @property
    def dedup_id(self) -> str | None:
        return _wire.dedup_id(self._source.headers)

    def __repr__(self) -> str:
        return f"<stowq.nats.{type(self).__name__} at position {self.position}>"


class DeadLetter(Record[T]):
    """A message that a group has given up on."""

    def __init__(self, source: Found, values: Values, entry: Entry, queue: str, group: str) -> None:
        super().__init__(source, values)
        self.queue = queue
        self.group = group
        self.attempts = entry.note.attempts if entry.note else 0
        self.failures: list[Failure] = failures(entry.detail.failures)


class _Held:
    """Settling. Each call waits for the server, and `async with` does so without blocking."""

    _reader: Reader[Any]
    _origin: tuple[_loop.Loop, Holds]
    _deliveries: Sequence[Delivery]
    _single: bool

    def ack(self) -> None:
        """Settle for good. A second ack does nothing."""
        self._run(self._holds.ack(self._deliveries, self._single))

    def nack(self, error: BaseException | str | None = None, *, delay: Delay = None) -> None:
        """Spend an attempt. It comes back after `delay` or the policy's wait, or is dead."""
        why, due = reason(error), None if delay is None else due_time(delay)
        self._run(self._holds.fail(self._deliveries, self._single, why, due))

    def release(self, *, delay: Delay = 0) -> None:
        """Give back without spending an attempt."""
        due = due_time(delay) if delay else 0
        self._run(self._holds.release(self._deliveries, self._single, due))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: TracebackType | None) -> None:
        if self._is_open():
            with suppress(*[Error] if error else []):
                self._run(self._ending(error))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        if self._is_open():
            with suppress(*[Error] if error else []):
                await self._origin[0].run_async(self._ending(error), shielded=True)

    @property
    def _holds(self) -> Holds:
        loop, holds = self._origin
        if loop is not _loop.current():
            raise LeaseLost("a forked child cannot settle its parent's messages")
        return holds

    def _is_open(self) -> bool:
        return any(each.fate in ("held", "lost") for each in self._deliveries)

    def _ending(self, error: BaseException | None) -> Coroutine[Any, Any, None]:
        if error is None:
            return self._holds.ack(self._deliveries, False)
        if isinstance(error, _INTERRUPTS):
            return self._holds.release(self._deliveries, False)
        return self._holds.fail(self._deliveries, False, reason(error))

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._origin[0].finish(work)


class Message(Record[T], _Held):
    """A record that a reader holds until it is settled.

    As a context manager it acks, or nacks on an exception, unless it was settled inside.
    """

    _single = True

    def __init__(self, delivery: Delivery, batch: Batch[T]) -> None:
        super().__init__(delivery, batch._reader._values)
        self._reader = batch._reader
        self._origin = batch._origin
        self._deliveries = (delivery,)
        self.attempt = delivery.attempt
        """1 at the first delivery."""

    @property
    def _settled(self) -> bool:
        return not self._is_open()

    def reject(self, error: BaseException | str | None = None) -> None:
        """Make it a dead letter at once."""
        why = reason(error)
        self._run(self._holds.fail(self._deliveries, True, why, fatal=True))

    def extend(self, lease: Duration) -> None:
        """Hold it for `lease` from now."""
        length = lease_seconds(lease)
        self._run(self._holds.extend(self._deliveries[0], length))


class Batch(Sequence[Message[T]], _Held):
    """Messages received together. Its calls, and `with`, settle whatever is not yet settled."""

    _single = False

    def __init__(
        self, deliveries: Sequence[Delivery], reader: Reader[T], origin: tuple[_loop.Loop, Holds]
    ) -> None:
        self._deliveries = deliveries
        self._reader = reader
        self._origin = origin
        self._made: list[Message[T]] | None = None

    @property
    def values(self) -> list[T]:
        """Every decoded value, without making the messages."""
        decode, codec = self._reader._values.decode, _wire.codec
        return [decode(codec(each.headers), each.body) for each in self._deliveries]

    @property
    def positions(self) -> Sequence[int]:
        return [each.position for each in self._deliveries]

    @property
    def _messages(self) -> list[Message[T]]:
        if self._made is None:
            self._made = [Message(each, self) for each in self._deliveries]
        return self._made

    def __len__(self) -> int:
        return len(self._deliveries)

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Message[T]: ...
    @overload
    def __getitem__(self, index: slice, /) -> list[Message[T]]: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Message[T] | list[Message[T]]:
        return self._messages[index]

    def __iter__(self) -> Iterator[Message[T]]:
        return iter(self._messages)

    def __repr__(self) -> str:
        return f"<stowq.nats.Batch of {len(self)}>"
