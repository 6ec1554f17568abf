"""What callers get: records, dead letters, messages and batches."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    SupportsIndex,
    TypeVar,
    overload,
)

from stowq._backend.front.arguments import due_time, lease_seconds, now, to_datetime
from stowq._errors import Corrupt, Error
from stowq._reports import Failure, describe
from stowq._units import Delay, Duration

T = TypeVar("T")

_UNDECODED: Any = object()


class Fields(NamedTuple):
    """A stored message, taken apart. Times are microseconds of Unix time."""

    codec: str
    body: bytes
    key: str | None
    headers: dict[str, str]
    time: int
    due: int | None
    dedup_id: str | None
    priority: int = 0
    tenant: str | None = None
    expires: int | None = None


class Decoder(Protocol):
    """Reads a message in the form, here called `stored`, in which its back end keeps it."""

    def fields(self, stored: Any) -> Fields: ...
    def value(self, stored: Any) -> Any: ...


class Outcome(NamedTuple):
    """How messages are settled. A nack with no `due` waits as the reader's retry policy says."""

    kind: Literal["ack", "release", "nack", "reject"]
    due: int | None = None
    error: tuple[str, str | None] = ("", None)
    """The text and the traceback, for a nack or a reject."""


ACK = Outcome("ack")


class Claim(Protocol):
    """The messages that one receive has taken. It keeps their reader open.

    An `index` picks one message, which must still be held. None means all that are unsettled.
    """

    @property
    def decoder(self) -> Decoder: ...
    @property
    def positions(self) -> Sequence[int]: ...
    @property
    def ignored_errors(self) -> tuple[type[Error], ...]:
        """Errors of settling that leave nothing to do, and so must not hide a handler's own."""

    def values(self) -> list[Any]: ...
    def first(self) -> Message[Any] | None: ...
    def messages(self) -> list[Message[Any]]: ...
    def is_settled(self, index: int | None) -> bool: ...
    def settle(self, index: int | None, outcome: Outcome) -> None: ...
    def settle_async(self, index: int | None, outcome: Outcome) -> Awaitable[None]: ...
    def extend(self, index: int, lease: float) -> None: ...
    def check_asyncio(self) -> None:
        """Raise `Unsupported` if the back end has no asyncio calls."""


class Record(Generic[T]):
    """A stored message."""

    __slots__ = ("_decoder", "_stored", "_unpacked", "_value", "position")

    def __init__(self, decoder: Decoder, position: int, stored: object) -> None:
        self.position = position
        """Its place in the queue. Positions only grow, and may have gaps."""
        self._decoder = decoder
        self._stored = stored
        self._unpacked: Fields | None = None
        self._value: T = _UNDECODED

    @property
    def value(self) -> T:
        """The decoded value. Raises `DecodeError` if it cannot be decoded."""
        if self._value is _UNDECODED:
            self._value = self._decoder.value(self._stored)
        return self._value

    @property
    def raw(self) -> bytes:
        """The stored body."""
        return self._fields().body

    @property
    def codec(self) -> str:
        """The name of the codec that made the body, or "bytes"."""
        return self._fields().codec

    @property
    def key(self) -> str | None:
        """The key that it was stored with, if any."""
        return self._fields().key

    @property
    def headers(self) -> dict[str, str]:
        """A copy of the headers that it was stored with."""
        return self._fields().headers.copy()

    @property
    def timestamp(self) -> datetime:
        """When it was stored, in UTC. A forwarded message keeps the time of its first storing."""
        return to_datetime(self._fields().time)

    @property
    def due(self) -> datetime | None:
        """When its delay ends, if it was given one."""
        due = self._fields().due
        return None if due is None else to_datetime(due)

    @property
    def dedup_id(self) -> str | None:
        """The id by which a repeat of it is recognised, if it was given one."""
        return self._fields().dedup_id

    @property
    def priority(self) -> int:
        """From -100 to 100. Higher goes first."""
        return self._fields().priority

    @property
    def tenant(self) -> str | None:
        """The tenant in whose turns it is delivered, if it was given one."""
        return self._fields().tenant

    @property
    def expires(self) -> datetime | None:
        """The time after which it is not started, if it was given one."""
        expires = self._fields().expires
        return None if expires is None else to_datetime(expires)

    def _fields(self) -> Fields:
        if self._unpacked is None:
            self._unpacked = self._decoder.fields(self._stored)
        return self._unpacked

    def __repr__(self) -> str:
        return f"<stowq {type(self).__name__} at position {self.position}>"


class DeadLetter(Record[T]):
    """A message that a group has given up on."""

    def __init__(
        self,
        decoder: Decoder,
        position: int,
        stored: object,
        *,
        queue: str,
        group: str,
        attempts: int,
        failures: list[Failure],
        damage: Corrupt | None = None,
    ) -> None:
        super().__init__(decoder, position, stored)
        self.queue = queue
        """The queue's `path`."""
        self.group = group
        """The group that gave up on it."""
        self.attempts = attempts
        """How many attempts it spent."""
        self.failures = failures
        """Each failure, oldest first."""
        self._damage = damage

    @property
    def value(self) -> T:
        """The decoded value. Raises `Corrupt` if the stored bytes were damaged."""
        if self._damage:
            raise self._damage
        return super().value

    @property
    def raw(self) -> bytes:
        """The stored body. Raises `Corrupt` if it was damaged."""
        if self._damage:
            raise self._damage
        return super().raw


class _Held:
    """The calls that settle, which a message and a batch share."""

    __slots__ = ()
    _claim: Claim
    _index: int | None

    def ack(self) -> None:
        """Settle for good, or raise `LeaseLost` if it is not held. A second ack does nothing."""
        self._claim.settle(self._index, ACK)

    def nack(self, error: BaseException | str | None = None, *, delay: Delay = None) -> None:
        """Spend an attempt, and record `error`: see `stowq.Message.nack`."""
        due = None if delay is None else due_time(delay) or now()
        self._claim.settle(self._index, Outcome("nack", due, describe(error)))

    def release(self, *, delay: Delay = 0) -> None:
        """Give back without spending an attempt, to be delivered again after `delay`."""
        self._claim.settle(self._index, Outcome("release", due_time(delay)))

    @property
    def _settled(self) -> bool:
        return self._claim.is_settled(self._index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        if self._settled:
            return
        if error is None:
            return self.ack()
        with suppress(*self._claim.ignored_errors):
            self._claim.settle(self._index, _outcome_of(error))

    async def __aenter__(self) -> Self:
        self._claim.check_asyncio()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, tb: object) -> None:
        if self._settled:
            return
        if error is None:
            return await self._claim.settle_async(self._index, ACK)
        with suppress(*self._claim.ignored_errors):
            await self._claim.settle_async(self._index, _outcome_of(error))


def _outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Exception):
        return Outcome("nack", error=describe(error))
    return Outcome("release")


class Message(Record[T], _Held):
    """A record that a reader holds until a call or `with` settles it: see `stowq.Message`."""

    __slots__ = ("_claim", "_index", "attempt")
    _index: int

    def __init__(
        self, claim: Claim, index: int, position: int, attempt: int, stored: object
    ) -> None:
        # The fields of `Record` are set here, since this runs for every message.
        self.position, self._decoder, self._stored = position, claim.decoder, stored
        self._unpacked, self._value = None, _UNDECODED
        self.attempt = attempt
        """1 at the first delivery."""
        self._claim = claim
        self._index = index

    def reject(self, error: BaseException | str | None = None) -> None:
        """Make it a dead letter at once, recording `error`."""
        self._claim.settle(self._index, Outcome("reject", error=describe(error)))

    def extend(self, lease: Duration) -> None:
        """Hold it for `lease` from now. Raises `LeaseLost` if it is no longer held."""
        self._claim.extend(self._index, lease_seconds(lease))


class Batch(Sequence[Message[T]], _Held):
    """Messages received together. Its calls, and `with`, settle whatever is not yet settled."""

    _index = None

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._made: list[Message[T]] = []

    @property
    def values(self) -> list[T]:
        """Every decoded value, without making the messages."""
        return self._claim.values()

    @property
    def positions(self) -> Sequence[int]:
        """Every position, without making the messages."""
        return self._claim.positions

    def __len__(self) -> int:
        return len(self._claim.positions)

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Message[T]: ...
    @overload
    def __getitem__(self, index: slice, /) -> list[Message[T]]: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Message[T] | list[Message[T]]:
        return self._messages()[index]

    def __iter__(self) -> Iterator[Message[T]]:
        return iter(self._messages())

    def _messages(self) -> list[Message[T]]:
        if not self._made:
            self._made = self._claim.messages()
        return self._made

    def __repr__(self) -> str:
        return f"<stowq Batch of {len(self)}>"
