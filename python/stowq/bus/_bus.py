"""`Bus`: topics in memory, in a directory or on a server, and the subscribers that run on them."""

from __future__ import annotations

import builtins
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, overload

from stowq._backend.location import remote, shown
from stowq._errors import NotFound
from stowq._queue.closing import Closing
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default, given
from stowq.bus._arguments import checked_name, one_of
from stowq.bus._chores import Chores
from stowq.bus._domain_events import DomainEvents
from stowq.bus._monitor import Monitor
from stowq.bus._options import (
    MADE,
    Backpressure,
    Ordering,
    Retention,
    check_fixed,
    drafted,
    to_stored,
)
from stowq.bus._partitions.queue import Queues
from stowq.bus._ring_partition import Rings
from stowq.bus._runner import Runner
from stowq.bus._storage.directory import Directory
from stowq.bus._storage.memory import MemoryCatalog
from stowq.bus._topic import Topic
from stowq.bus._typing import Typing, type_name

if TYPE_CHECKING:
    from typing import TypedDict, Unpack

    from stowq._backend.bus import BusStorage, Catalog, Settings
    from stowq.bus._partitions import Partitions
    from stowq.bus._routing import Partitioner

    class _Options(TypedDict, total=False):
        partitions: int
        max_dead: int | None
        capacity: int | None
        overflow: Overflow
        retention: Retention | None
        ordering: Ordering
        partitioner: Literal["fnv1a", "murmur2"] | Partitioner
        backpressure: Backpressure
        codec: Literal["msgpack", "json"] | Codec


T = TypeVar("T")

_BACKPRESSURE = Backpressure()


class Bus(Runner, Closing):
    """Topics with partitions and consumer groups.

    With no `path` they are in this process's memory, and hold objects by reference. With a
    directory or a `nats://` URL they are durable, and shared by any number of processes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        durability: Durability = "disk",
        create: bool = True,
    ) -> None:
        one_of("durability", durability, get_args(Durability))
        self._durability = durability
        self._chores = Chores("stowq-bus")
        # Apart from the chores, because users' listeners run on it.
        self._lookout = Chores("stowq-monitor")
        self._catalog: Catalog
        self._partitions: Partitions
        if path is None:
            self._location = None
            self._catalog, self._partitions = MemoryCatalog(), Rings(self._chores)
        else:
            self._location, storage = _open_storage(path, durability, create)
            self._catalog, self._partitions = storage, Queues(storage)
        self._topics: dict[str, Topic[Any]] = {}
        self.monitor = Monitor(self)
        self.events = DomainEvents()
        super().__init__()
        parts = (self._chores, self._lookout, self._partitions, self._catalog)
        self._release = weakref.finalize(self, _close_all, *(part.close for part in parts))
        self._release.atexit = False

    @property
    def path(self) -> str | None:
        """The directory, the URL without its credentials, or None in memory."""
        return None if self._location is None else shown(self._location)

    @property
    def durable(self) -> bool:
        return self._location is not None

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def topics(self) -> list[str]:
        """The topics' names, sorted, whichever process made them."""
        self._check_open()
        return sorted(self._catalog.topics())

    @overload
    def topic(
        self, name: str, *, type: builtins.type[T], **options: Unpack[_Options]
    ) -> Topic[T]: ...
    @overload
    def topic(self, name: str, *, type: Any = ..., **options: Unpack[_Options]) -> Topic[Any]: ...
    def topic(
        self,
        name: str,
        *,
        type: Any = Any,
        partitions: int = default(1),
        max_dead: int | None = None,
        capacity: int | None = None,
        overflow: Overflow = default("block"),
        retention: Retention | None = None,
        ordering: Ordering = default("key"),
        partitioner: Literal["fnv1a", "murmur2"] | Partitioner = default("fnv1a"),
        backpressure: Backpressure = _BACKPRESSURE,
        codec: Literal["msgpack", "json"] | Codec = default("msgpack"),
    ) -> Topic[Any]:
        """The topic `name`, made if it is missing.

        `type` and `codec` belong to this bus object. The rest are stored with the topic: left out,
        they are as stored, and only `Topic.configure` changes one.
        """
        checked_name("topic", name)
        options = {
            "partitions": partitions,
            "max_dead": max_dead,
            "capacity": capacity,
            "overflow": overflow,
            "retention": retention,
            "ordering": ordering,
            "partitioner": partitioner,
            "backpressure": None if backpressure is _BACKPRESSURE else backpressure,
        }
        stated = to_stored(given(options))
        typing = Typing(type, codec)
        with self._lock:
            self._check_open()
            if topic := self._topics.get(name):
                _check_same_typing(topic, typing)
                topic._adopt(stated)
            else:
                topic = self._topics[name] = self._open_topic(name, stated, typing)
            if callable(partitioner):
                topic._use_partitioner(partitioner)
            return topic

    def _open_topic(self, name: str, stated: Settings, typing: Typing) -> Topic[Any]:
        # A codec or a type that cannot work is refused before anything is made.
        Values(typing.codec, typing.type if self.durable else Any)
        known = self._catalog.topics()
        for other in known:
            if other != name and other.lower() == name.lower():
                raise ValueError(f"topic {name!r} differs only in case from the topic {other!r}")
        settings = known.get(name, {})
        if MADE not in settings:
            settings = self._catalog.update_topic(name, partial(drafted, stated))
        check_fixed(name, settings, stated)
        topic: Topic[Any] = Topic(self, name, settings, typing)
        try:
            topic._adopt(stated)
        except BaseException:
            topic._close()
            raise
        return topic

    def _existing(self, name: str) -> Topic[Any]:
        if name not in self._topics and name not in (known := self.topics):
            raise NotFound(f"the bus has no topic {name!r}; it has {', '.join(known) or 'none'}")
        return self.topic(name)

    def close(self) -> None:
        """Stop the subscribers, and close consumers and topics. Waiting calls raise `Closed`."""
        try:
            self._finish_running()
        finally:
            with self._lock:
                self._closed = True
                topics = list(self._topics.values())
            _close_all(*(topic._close for topic in topics), self._release)

    def __reduce__(self) -> tuple[Callable[[], Bus], tuple[()]]:
        """A child process that is handed a durable bus opens it again by its path."""
        if self._location is None:
            raise TypeError("a bus in memory cannot go to another process: use Bus(path)")
        return partial(Bus, self._location, durability=self._durability, create=False), ()

    def __repr__(self) -> str:
        place = "in memory" if self.path is None else repr(self.path)
        return f"<stowq.Bus {place}{' closed' * self._closed}>"


def _open_storage(
    path: str | os.PathLike[str], durability: Durability, create: bool
) -> tuple[str, BusStorage]:
    if back_end := remote(path):
        return str(path), back_end.open_bus(str(path), durability=durability, create=create)
    directory = Directory(path, durability, create)
    return directory.path, directory


def _check_same_typing(topic: Topic[Any], typing: Typing) -> None:
    if typing.type is not Any and typing.type != topic._typing.type:
        raise ValueError(
            f"topic {topic.name!r} is already open with type={type_name(topic._typing.type)}, not "
            f"{type_name(typing.type)}: give the type at the first bus.topic({topic.name!r})"
        )
    if (
        given({"codec": typing.codec})
        and Values(typing.codec).name != Values(topic._typing.codec).name
    ):
        raise ValueError(f"topic {topic.name!r} is already open with another codec")


def _close_all(*closers: Callable[[], object]) -> None:
    """Call each in turn, even if one fails."""
    with ExitStack() as closing:
        for close in reversed(closers):
            closing.callback(close)
