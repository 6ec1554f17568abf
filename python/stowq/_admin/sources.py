"""Where `get` takes from: a queue as one of a group's readers, or a topic as one of its members."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from stowq._admin.store import Lane, Store
from stowq._backend.queue import Message, Reader

if TYPE_CHECKING:
    from stowq.bus._event import EventOf
    from stowq.bus._groups.consumer import Consumer

_BATCH_BYTES = 4 * 2**20
# A consumer cannot bound a batch by its bytes.
_BATCH_EVENTS = 100
_DESCRIPTORS_PER_READER = 7
# How long the other members get to hand over a newcomer's share of the partitions.
_HANDOVER_SECONDS = 1


class Taken(NamedTuple):
    """Messages, each with its queue's name, and the call that acks them all."""

    messages: Sequence[tuple[str, Message[Any]]]
    settle: Callable[[], None]


class Source(Protocol):
    descriptors: int
    """About how many it needs while it is open."""

    def opened(self) -> AbstractContextManager[None]:
        """At the end of the block, what was taken and not settled goes back."""

    def take(self, most: int, *, patient: bool) -> Taken:
        """What is ready. If `patient`, that includes partitions on their way from other members."""

    def fileno(self) -> int | None:
        """A descriptor that turns readable when `take` is worth calling, if there is one."""

    def left_to_others(self) -> list[str]:
        """The partitions that it does not get."""


def sources(store: Store, wanted: str | None, group: str | None) -> Sequence[Source]:
    """One for each queue or topic that `wanted` means, and that has the group."""
    lanes = store.one_group(wanted, group)
    if store.kind != "bus":
        return [_QueueSource(lane) for lane in lanes]
    if wanted and "/" in wanted and len(store.names(topic := wanted.partition("/")[0])) > 1:
        raise ValueError(
            f"a member of a group does not choose its partitions: say --topic {topic}, "
            "or look at one with `stowq peek`"
        )
    topics = Counter(lane.name.partition("/")[0] for lane in lanes)
    return [_TopicSource(store, name, count, lanes[0].group) for name, count in topics.items()]


class _QueueSource:
    descriptors = _DESCRIPTORS_PER_READER
    _reader: Reader[Any]

    def __init__(self, lane: Lane) -> None:
        self._lane = lane

    @contextmanager
    def opened(self) -> Iterator[None]:
        lane = self._lane
        with lane.store.open(lane.name) as queue, queue.reader(lane.group) as self._reader:
            yield

    def take(self, most: int, *, patient: bool) -> Taken:
        batch = self._reader.recv_many(most, max_bytes=_BATCH_BYTES, timeout=0)
        return Taken([(self._lane.name, message) for message in batch], batch.ack)

    def fileno(self) -> int:
        return self._reader.fileno()

    def left_to_others(self) -> list[str]:
        return []


class _TopicSource:
    _consumer: Consumer[Any]

    def __init__(self, store: Store, topic: str, partitions: int, group: str) -> None:
        self._store, self._topic, self._partitions, self._group = store, topic, partitions, group
        self.descriptors = partitions * _DESCRIPTORS_PER_READER

    @contextmanager
    def opened(self) -> Iterator[None]:
        from stowq.bus import Bus

        with (
            Bus(self._store.location, create=False) as bus,
            bus.topic(self._topic).consumer(self._group, auto_commit=False) as self._consumer,
        ):
            yield

    def take(self, most: int, *, patient: bool) -> Taken:
        most = min(most, _BATCH_EVENTS)
        # Asked first, or a partition could arrive between an empty look and the question.
        may_get_more = patient and self.left_to_others()
        events = self._consumer.recv_many(most, timeout=_HANDOVER_SECONDS if may_get_more else 0)
        messages = [
            (f"{self._topic}/{event.partition}", cast("EventOf[Any]", event)._contents)
            for event in events
        ]
        return Taken(cast("list[tuple[str, Message[Any]]]", messages), self._consumer.commit)

    def fileno(self) -> None:
        return None

    def left_to_others(self) -> list[str]:
        others = set(range(self._partitions)) - set(self._consumer.assignment)
        return [f"{self._topic}/{index}" for index in sorted(others)]
