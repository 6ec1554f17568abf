"""A consumer's members, one for each topic that it reads. They share one inbox."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from stowq._errors import Closed, Error, Stalled
from stowq._os.threads import Scheduler
from stowq._os.waiting import EVERYONE
from stowq._units import Place
from stowq.bus._event import Rejecter
from stowq.bus._groups.member import Assignor, Inbox, Member, Order, OwnedPartition, TopicContext
from stowq.bus._partitions import NO_EVENTS, Partition, ReadCursor, Wake

Reading: TypeAlias = Member[ReadCursor[Any]]
Owned: TypeAlias = OwnedPartition[ReadCursor[Any]]


class TopicPartition(NamedTuple):
    """One `partition` of a `topic`, as a consumer of several topics names it."""

    topic: str
    partition: int


class Members(Inbox[ReadCursor[Any]], ABC):
    """It holds its consumer weakly, so that a forgotten one can be closed."""

    scheduler: Scheduler
    """For its own work, which may wait."""
    timer: Scheduler
    """The bus's, for short work."""

    def __init__(self, group: str | None, assignor: Assignor, auto_commit: bool) -> None:
        super().__init__()
        self.group = group
        self.by_topic: dict[str, Reading] = {}
        """It is replaced and never changed, so reading it takes no lock."""
        self.closed = False
        """No more events are handed out."""
        self.has_left = False
        """Nor can any be committed."""
        self.has_news = False
        """Whether a callback may be due or running."""
        self.is_watched = False
        """Whether it has read from a topic whose backpressure is watched."""
        self.order: Order = "committed" if auto_commit else "received"
        """One that commits by hand may want later events before it does."""
        self._assignor = assignor
        self._wants_news = False
        self._consumer: Callable[[], Rejecter | None] | None = None

    def serve(self, consumer: Rejecter, *, wants_news: bool) -> None:
        self._consumer, self._wants_news = weakref.ref(consumer), wants_news

    @property
    @abstractmethod
    def is_joined(self) -> bool: ...

    @abstractmethod
    def join(self) -> None:
        """Join, unless that has been done, and take the partitions that are free."""

    @abstractmethod
    def rebalance(self) -> None: ...

    @abstractmethod
    def check_present(self) -> None:
        """Raise `Closed` once it has left."""

    @abstractmethod
    def member_of(self, topic: str | None) -> Reading | None:
        """None for a topic that would be read if it existed. Any other is a `ValueError`."""

    @abstractmethod
    def lets_go_of(self, member: Reading) -> bool:
        """Whether its topic has been deleted, and the consumer goes on without it."""

    @abstractmethod
    def label(self, owned: Owned) -> Any:
        """What the program calls a partition."""

    @contextmanager
    def unless_deleted(self, member: Reading) -> Iterator[None]:
        """Ignore the errors of a topic that it lets go of."""
        try:
            yield
        except (Error, OSError):
            if not self.lets_go_of(member):
                raise

    def check_open(self) -> None:
        self.check_present()
        if self.closed:
            raise self._closed_error()

    def _closed_error(self) -> Closed:
        return Closed(f"this consumer of {self} is closed")

    def _new_member(self, topic: TopicContext, start: Place) -> Reading:
        read = partial(self._read, topic)
        return Member(topic, self.group, start, self._assignor, read, self, self.order)

    def _read(
        self, topic: TopicContext, partition: Partition[Any], group: str, wake: Wake
    ) -> ReadCursor[Any]:
        cursor = partition.read(group, wake)
        cursor.origin.consumer, cursor.origin.topic = self._consumer, topic
        return cursor

    def owned(self) -> Iterator[Owned]:
        for member in self.by_topic.values():
            yield from member.owned.copy().values()

    def is_behind(self) -> bool:
        return any(member.is_behind for member in self.by_topic.values())

    def catch_up(self) -> None:
        for member in self.by_topic.values():
            member.catch_up()

    def mark_all_ready(self) -> None:
        """Under `lock`: count every partition as worth a look, as a wake-up may be on its way."""
        present = set(self.ready.copy())
        for member in self.by_topic.values():
            self.ready.extend([owned for owned in member.owned.values() if owned not in present])

    def locked(self) -> tuple[str, Stalled] | None:
        """A topic and its error, if the last look at one of its partitions found that locked."""
        for owned in self.owned():
            if owned.open and (error := owned.cursor.lock_error):
                return owned.member.topic.name, error
        return None

    def partitions_changed(self) -> None:
        if self._wants_news:
            self.has_news, self.prefetched = True, NO_EVENTS
            self.waiters.wake()

    def stop(self) -> None:
        """Hand out no more events. A signal handler may call it."""
        self.closed, self.prefetched = True, NO_EVENTS
        self.waiters.wake(EVERYONE)

    @abstractmethod
    def close(self) -> None:
        """Leave the group. A signal handler may call it."""


class OneTopic(Members):
    """For `Topic.consumer`, which ends with its topic."""

    def __init__(
        self,
        topic: TopicContext,
        group: str | None,
        start: Place,
        assignor: Assignor,
        auto_commit: bool,
    ) -> None:
        super().__init__(group, assignor, auto_commit)
        self._member = self._new_member(topic, start)
        self.by_topic = {topic.name: self._member}
        self.scheduler, self.timer = self._member.rebalancer, topic.scheduler

    @property
    def is_joined(self) -> bool:
        return self._member.is_joined

    def join(self) -> None:
        self._member.join()

    def rebalance(self) -> None:
        self._member.rebalance()

    def check_present(self) -> None:
        self._member.check_open()

    def member_of(self, topic: str | None) -> Reading:
        if topic not in (None, self._member.topic.name):
            raise ValueError(f"what comes from topic {topic!r} is not from {self}")
        return self._member

    def lets_go_of(self, member: Reading) -> bool:
        return False

    def label(self, owned: Owned) -> int:
        return owned.index

    def member_closed(self, member: Reading) -> None:
        self.closed = self.has_left = True

    def close(self) -> None:
        self._member.close()

    def __str__(self) -> str:
        return f"topic {self._member.topic.name!r}"
