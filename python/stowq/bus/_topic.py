"""`Topic`, and its calls that read events."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, overload

from stowq._native import Retry
from stowq.bus._arguments import (
    check_handler,
    checked_name,
    checked_place,
    one_of,
    positive,
)
from stowq.bus._assignors import ASSIGNORS, Assignor
from stowq.bus._event import Event
from stowq.bus._groups.consumer import Consumer
from stowq.bus._groups.subscriber import Subscription
from stowq.bus._stats import TopicStats, topic_stats
from stowq.bus._topic_groups import TopicGroups
from stowq.bus._topic_publishing import TopicPublishing

if TYPE_CHECKING:
    from stowq._backend.queue import Place
    from stowq.bus._bus import Bus

T = TypeVar("T")
H = TypeVar("H", bound=Callable[..., object])

_RETRY = Retry()


class Topic(TopicPublishing[T], TopicGroups[T]):
    """A named stream of events. Made by `Bus.topic`."""

    def consumer(
        self,
        group: str | None = None,
        *,
        start: Place = "earliest",
        auto_commit: bool = True,
        assignor: Assignor = "range",
    ) -> Consumer[T]:
        """A consumer that shares the partitions with `group`, or with None has all to itself.

        `start` is where a new group begins. One that exists goes on from its committed offsets.
        """
        self._check_reader(group, start, assignor)
        return Consumer(self, group, start, auto_commit, assignor)

    @overload
    def subscribe(self, handler: H, /) -> H: ...
    @overload
    def subscribe(
        self,
        group: str | None = None,
        *,
        concurrency: int = 1,
        retry: Retry = ...,
        auto_commit: bool = True,
        start: Place | None = None,
        assignor: Assignor = "range",
    ) -> Callable[[H], H]: ...
    def subscribe(
        self,
        group: Any = None,
        *,
        concurrency: int = 1,
        retry: Retry = _RETRY,
        auto_commit: bool = True,
        start: Place | None = None,
        assignor: Assignor = "range",
    ) -> Any:
        """Decorate a `def` or `async def` that handles each event while the bus is running.

        A new group is made at once, and starts at the earliest event. With no group the handler
        gets what is published while it runs. A failure is retried, and at last dead-lettered.
        """
        if callable(group):
            return self.subscribe()(group)
        begin: Place = start if start is not None else "latest" if group is None else "earliest"
        self._check_reader(group, begin, assignor)
        positive("concurrency", concurrency)
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be a stowq.Retry, not {type(retry).__name__}")

        def register(handler: H) -> H:
            check_handler(handler)
            if group is not None:
                self.add_group(group, start=begin)
            self._bus._subscribe(
                Subscription(self, handler, group, concurrency, retry, auto_commit, begin, assignor)
            )
            return handler

        return register

    def _check_reader(self, group: str | None, start: Place, assignor: str) -> None:
        if group is not None:
            checked_name("group", group)
        checked_place("start", start)
        one_of("assignor", assignor, ASSIGNORS)
        self._refresh()

    def replay(
        self, start: Place = "earliest", *, partition: int | None = None
    ) -> Iterator[Event[T]]:
        """The kept events from `start` on, of one partition or of all by time, committing none."""
        checked_place("start", start)
        self._refresh()
        replays = [each.replay(start) for each in self._chosen(partition)]
        return iter(heapq.merge(*replays, key=attrgetter("timestamp")))

    def stats(self) -> TopicStats:
        """Each partition's head, tail, count and utilisation, and each group's lag."""
        self._refresh()
        return topic_stats(self.name, self._partitions, self.groups)

    def __reduce__(self) -> tuple[Callable[..., Topic[T]], tuple[Bus, str]]:
        """A child process that is handed a durable topic opens it again."""
        return partial(type(self._bus).topic, **self._typing._asdict()), (self._bus, self.name)

    def __repr__(self) -> str:
        return f"<stowq.Topic {self.name!r} of {self.partitions} partition(s)>"
