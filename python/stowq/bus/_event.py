"""What publishers and consumers are handed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar, overload

from stowq._backend.queue import Record
from stowq._errors import DecodeError, LeaseLost
from stowq._os.fork import cached_property
from stowq._queue.codec import TOMBSTONE, Codec, Values
from stowq._reports import Failure

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Reason = BaseException | str | None


class Receipt(NamedTuple):
    """Where an event was stored: its `partition`, and its `offset` there."""

    partition: int
    offset: int


class Rejecter(Protocol):
    """A `Consumer`, as its events see it."""

    def _reject(self, event: "Event[Any]", error: Reason) -> None: ...
    async def _reject_async(self, event: "Event[Any]", error: Reason) -> None: ...


class Origin:
    """What the events of one cursor have in common, so that it costs each of them one slot."""

    __slots__ = ("codec", "consumer", "group", "source", "topic")

    def __init__(
        self, group: str | None = None, codec: Literal["msgpack", "json"] | Codec = "msgpack"
    ) -> None:
        self.group = group
        """The one that got them, if any did."""
        self.codec = codec
        """For `raw`, in memory."""
        self.consumer: Callable[[], Rejecter | None] | None = None
        """A weak reference, if the cursor is a consumer's."""
        self.source: Any = None
        """What `cause=` needs of the cursor, if that is of a named group."""
        self.topic: Any = None
        """The topic as that consumer has it open, since one of the same name may replace it."""

    def __reduce__(self) -> tuple[type["Origin"], tuple[object, ...]]:
        """A copy of an event, as one that is sent to another process, is in no group."""
        return Origin, (None, self.codec)


NO_ORIGIN = Origin()


class Event(Generic[T_co]):
    """A published value, with its `topic`, `partition`, `offset` and `key`.

    Make one yourself to test a handler.
    """

    __slots__ = (
        "_handling",
        "_headers",
        "_origin",
        "_time",
        "_value",
        "key",
        "offset",
        "partition",
        "topic",
    )

    _handling: Any
    """What has been published with it as the cause. It is unset until then, which costs nothing."""

    def __init__(
        self,
        value: T_co,
        topic: str = "",
        partition: int = 0,
        offset: int = 0,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        _time: float = 0.0,
        _origin: Origin = NO_ORIGIN,
    ) -> None:
        self._value = value
        self.topic = topic
        self.partition = partition
        self.offset = offset
        self.key = key
        self._headers = headers
        self._time = _time
        self._origin = _origin

    if TYPE_CHECKING:

        @property
        def value(self) -> T_co:
            """What was published. A durable bus decodes it here, and may raise `DecodeError`."""

    @property
    def raw(self) -> bytes:
        """The stored bytes, which are there even if `value` cannot be decoded.

        In memory nothing is stored, so the value is encoded here with the topic's codec.
        """
        return Values(self._origin.codec).encode(self._value)[1]

    @property
    def headers(self) -> dict[str, str]:
        """A copy of the headers that it was published with."""
        return dict(self._headers or ())

    @property
    def timestamp(self) -> datetime:
        """When it was published, in UTC."""
        return datetime.fromtimestamp(self._time, UTC)

    @property
    def deleted(self) -> bool:
        """Whether it is a tombstone, from `Topic.delete`. Its `value` is then None."""
        return False

    @property
    def attempt(self) -> int:
        """In a subscriber's handler: 1 at the first delivery."""
        return 1

    def commit(self) -> None:
        """In a subscriber's handler: mark this event, and no other, as done.

        Raises:
            LeaseLost: The subscriber has stopped, so the event is delivered again.
            TypeError: The event came from a consumer. Use `Consumer.commit`.
        """
        raise TypeError(
            "event.commit() is for a subscriber's handler; with a consumer, call "
            "consumer.commit(event)"
        )

    async def commit_async(self) -> None:
        """`commit`, for an `async def` handler."""
        self.commit()

    def reject(self, error: BaseException | str | None = None) -> None:
        """Make this event, and no other, a dead letter of the group that got it, with no retry.

        Args:
            error: What is wrong with it. It is kept as the dead letter's last failure.

        Raises:
            LeaseLost: A rebalance, a seek or a close gave it back, so it is delivered again.
            ValueError: It is already committed or rejected.
            TypeError: It came from no consumer or subscriber.
        """
        self._consumer()._reject(self, error)

    async def reject_async(self, error: BaseException | str | None = None) -> None:
        """`reject` without blocking the loop."""
        await self._consumer()._reject_async(self, error)

    def _consumer(self) -> Rejecter:
        if (reference := self._origin.consumer) is None:
            raise TypeError(f"{self!r} cannot be rejected: it came from no consumer or subscriber")
        if (consumer := reference()) is None:
            raise LeaseLost(f"{self!r} was given back when its consumer ended")
        return consumer

    def __repr__(self) -> str:
        key = "" if self.key is None else f", key {self.key!r}"
        place = f"partition {self.partition}, offset {self.offset}"
        return f"<stowq.Event of {self.topic!r}, {place}{key}>"


if not TYPE_CHECKING:
    Event.value = Event._value  # The slot itself, since a property costs a tenth of a receive.


class Tombstone(Event[Any]):
    """One in memory."""

    __slots__ = ()

    @property
    def deleted(self) -> bool:
        return True

    @property
    def raw(self) -> bytes:
        return b""


class EventOf(Event[T_co]):
    """An event whose contents are in a queue's record, or in another event."""

    __slots__ = ("_contents",)

    def __init__(
        self,
        contents: Record[T_co] | Event[T_co],
        topic: str,
        partition: int,
        offset: int,
        origin: Origin = NO_ORIGIN,
    ) -> None:
        self._contents = contents
        self._origin = origin
        self.topic = topic
        self.partition = partition
        self.offset = offset
        self.key = contents.key

    @property
    def value(self) -> T_co:
        try:
            return self._contents.value
        except DecodeError as error:
            cause = error.__cause__ or error
            raise DecodeError(
                f"the event at offset {self.offset} of partition {self.partition} of topic "
                f"{self.topic!r} cannot be decoded: {cause}. Its bytes are in `.raw`"
            ) from cause

    @property
    def raw(self) -> bytes:
        return self._contents.raw

    @property
    def headers(self) -> dict[str, str]:
        return self._contents.headers

    @property
    def timestamp(self) -> datetime:
        return self._contents.timestamp

    @property
    def deleted(self) -> bool:
        contents = self._contents
        return contents.deleted if isinstance(contents, Event) else contents.codec == TOMBSTONE


class _SeenEvent(EventOf[Any]):
    """`seen_from` fills in its fields, since each call of Python code is a third of its cost."""

    __slots__ = ()
    __init__ = object.__init__
    if not TYPE_CHECKING:
        value = Event.value


def seen_from(origin: Origin, event: Event[T]) -> Event[T]:
    """An event of a ring, for a cursor other than the one that it was made for."""
    seen: EventOf[T] = _SeenEvent()
    seen._contents = event
    seen._value = event._value
    seen._origin = origin
    seen.topic = event.topic
    seen.partition = event.partition
    seen.offset = event.offset
    seen.key = event.key
    return seen


class DeadEvent(EventOf[T_co]):
    """An event that `group` has given up on, with each of its `failures`, oldest first."""

    __slots__ = ("attempts", "failures", "group")

    def __init__(
        self,
        contents: Record[T_co] | Event[T_co],
        place: tuple[str, int, int],
        group: str,
        attempts: int,
        failures: list[Failure],
    ) -> None:
        super().__init__(contents, *place)
        self.group = group
        self.attempts = attempts
        self.failures = failures

    @property
    def error(self) -> str:
        """The last failure's error."""
        return self.failures[-1].error if self.failures else ""


class Run(Protocol[T_co]):
    """Events that came from one partition together."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Event[T_co]]: ...
    @property
    def values(self) -> Sequence[T_co]: ...


class EventList(list[Event[T]]):
    """A `Run` of events that are already made."""

    @property
    def values(self) -> list[T]:
        return [event.value for event in self]


class RunSeenFrom(Generic[T]):
    """A `Run` of events that were made for another cursor."""

    def __init__(self, origin: Origin, events: EventList[T]) -> None:
        self._origin = origin
        self._events = events

    def __len__(self) -> int:
        return len(self._events)

    def __iter__(self) -> Iterator[Event[T]]:
        return (seen_from(self._origin, event) for event in self._events)

    @property
    def values(self) -> list[T]:
        return self._events.values


class _LazyList(Sequence[T]):
    """A list whose elements, which a large batch often never needs, are made at first use."""

    @cached_property
    def _elements(self) -> list[T]:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self._elements[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self._elements)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | _LazyList) and self._elements == list(other)

    def __repr__(self) -> str:
        return repr(self._elements)


class Events(_LazyList[Event[T]]):
    """Events received together. Those of one partition are in order."""

    def __init__(self, runs: Sequence[Run[T]]) -> None:
        self._runs = runs

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    @property
    def values(self) -> list[T]:
        """Every value, without making the events."""
        values: list[T] = []
        for run in self._runs:
            values += run.values
        return values

    @cached_property
    def _elements(self) -> list[Event[T]]:
        return list(chain.from_iterable(self._runs))


class Receipts(_LazyList[Receipt]):
    """The receipts of a batch, in its order. Those of values not yet stored are None."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.parts: list[tuple[int, Sequence[int], Sequence[int]]] = []
        """For each partition that has stored its part: its number, the indexes and the offsets."""

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _elements(self) -> list[Receipt]:
        receipts: list[Any] = [None] * self._count
        for partition, indexes, offsets in self.parts:
            for index, offset in zip(indexes, offsets, strict=True):
                receipts[index] = Receipt(partition, offset)
        return receipts
