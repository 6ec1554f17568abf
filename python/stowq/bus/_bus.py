"""`Bus`: topics in memory, in a directory or on a server, and the subscribers that run on them."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar, Unpack, cast, get_args, overload

from stowq._backend.bus import BusStorage, Catalog, Deleted, Settings
from stowq._backend.location import remote, shown
from stowq._errors import Closed, NotFound
from stowq._os.fork import after_fork, load
from stowq._os.locks import Mutex, refuse_nested_call, run_unlocked
from stowq._os.signals import on_stop_signals
from stowq._os.threads import Scheduler
from stowq._os.waiting import Deadline, Flag, stall_timeout
from stowq._os.watcher import Watcher
from stowq._queue.closing import Closing
from stowq._queue.codec import Codec, Values
from stowq._queue.options import Durability, Overflow, default, given
from stowq._units import Duration, Place, Size
from stowq.bus._arguments import checked_name, checked_patterns, one_of, type_check, type_name
from stowq.bus._groups.callbacks import Callback
from stowq.bus._groups.consumer import Consumer
from stowq.bus._groups.matching import MatchingTopics, TopicSource
from stowq.bus._groups.member import Assignor, TopicContext, check_joining
from stowq.bus._groups.running import POLL_EVERY, Running
from stowq.bus._groups.subscriber import Subscription
from stowq.bus._listeners import DomainEvents, name_of
from stowq.bus._monitor import Monitor
from stowq.bus._options import (
    MADE,
    Backpressure,
    Limits,
    Ordering,
    Retention,
    draft,
    from_stored,
    to_stored,
)
from stowq.bus._partitions import Partition
from stowq.bus._partitions.queue import QueuePartition
from stowq.bus._partitions.ring import RingPartition
from stowq.bus._routing import Partitioner
from stowq.bus._storage.bound import BoundCatalog
from stowq.bus._storage.changes import TopicChanges
from stowq.bus._storage.directory import Directory
from stowq.bus._storage.memory import MemoryCatalog
from stowq.bus._topic import BusContext, Topic

T = TypeVar("T")

_BACKPRESSURE = Backpressure()


class _Options(TypedDict, total=False):
    create: bool
    partitions: int
    max_dead: int | None
    capacity: int | None
    overflow: Overflow
    retention: Retention | None
    ordering: Ordering
    partitioner: Literal["fnv1a", "murmur2"] | Partitioner
    backpressure: Backpressure
    keep: Duration | None
    max_bytes: Size | None
    compression: int | None
    compact: bool
    dedup_window: Duration | None
    codec: Literal["msgpack", "json"] | Codec


@dataclass
class _Typing:
    """What one process expects of a topic's values. It is not stored."""

    type: Any
    codec: Any
    is_chosen: bool = True
    """False while only a consumer or the monitor has opened the topic. `Bus.topic` then chooses."""


class Bus(Closing):
    """Topics with partitions and consumer groups.

    Args:
        path: With None, topics are in this process's memory, and hold objects by reference. With
            a directory or a `nats://` URL they are durable, and shared by any number of processes.
        durability: As for a `Queue`.
        create: Whether to make a missing bus, or else raise `NotFound`.

    Attributes:
        monitor: Its `Monitor`, for backpressure.
        events: Its `DomainEvents`.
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
        self._location: str | None = None
        self._storage: BusStorage | None = None
        if path is not None and (back_end := remote(path)):
            self._location = str(path)
            self._storage = back_end.open_bus(str(path), durability=durability, create=create)
        elif path is not None:
            self._storage = directory = Directory(path, durability, create)
            self._location = directory.path
        self._catalog: Catalog = self._storage or MemoryCatalog()
        self._changes = TopicChanges(self._catalog)
        self._scheduler, self._watcher = Scheduler("stowq-bus"), Watcher()
        # The monitor has a thread of its own, because users' listeners run on it.
        monitor_scheduler = Scheduler("stowq-monitor")
        self.monitor = Monitor(self._existing, monitor_scheduler)
        self.events = DomainEvents()
        # Opening a topic may wait for a stopped process, so that is not done under `_lock`.
        self._lock, self._opening = Mutex(), Mutex()
        self._topics: dict[str, tuple[Topic[Any], _Typing]] = {}
        self._subscriptions: list[Subscription] = []
        self._matching: set[MatchingTopics] = set()
        self._closed = False
        self._forget_running()
        after_fork(self._forget_running)
        parts = (self._scheduler, monitor_scheduler, self._watcher, self._catalog)
        release = partial(_close_all, *(part.close for part in parts))
        self._release = weakref.finalize(self, run_unlocked, release)
        self._release.atexit = False

    def _forget_running(self) -> None:
        self._running: Running | None = None
        self._stop_requested = Flag()

    @property
    def path(self) -> str | None:
        """The directory, the URL without its credentials, or None in memory."""
        return None if self._location is None else shown(self._location)

    @property
    def durable(self) -> bool:
        """Whether its events outlive the process."""
        return self._location is not None

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._closed

    @property
    def topics(self) -> list[str]:
        """The topics' names, sorted, whichever process made them."""
        self._check_open()
        self._catalog.sweep(wait=False)  # Nobody may see a topic gone that still takes events.
        return sorted(self._catalog.topics())

    @overload
    def topic(self, name: str, *, type: type[T], **options: Unpack[_Options]) -> Topic[T]: ...
    @overload
    def topic(self, name: str, *, type: Any = ..., **options: Unpack[_Options]) -> Topic[Any]: ...
    def topic(
        self,
        name: str,
        *,
        type: Any = Any,
        create: bool = True,
        partitions: int = default(1),
        max_dead: int | None = None,
        capacity: int | None = None,
        overflow: Overflow = default("block"),
        retention: Retention | None = None,
        ordering: Ordering = default("key"),
        partitioner: Literal["fnv1a", "murmur2"] | Partitioner = default("fnv1a"),
        backpressure: Backpressure = _BACKPRESSURE,
        keep: Duration | None = None,
        max_bytes: Size | None = None,
        compression: int | None = None,
        compact: bool = default(False),
        dedup_window: Duration | None = None,
        codec: Literal["msgpack", "json"] | Codec = default("msgpack"),
    ) -> Topic[Any]:
        """The topic `name`, made if it is missing.

        `type` and `codec` belong to this bus object. The rest are stored with the topic: left out,
        they are as stored, and only `Topic.configure` changes one.

        Args:
            name: Up to 100 ASCII letters, digits, ".", "_" and "-".
            type: What values are checked against, and decoded as.
            create: Whether to make a missing topic, or else raise `NotFound`.
            partitions: Up to 1,024. `Topic.configure` adds more, and the old count stays valid.
            max_dead: The dead letters that each group keeps. Past it the oldest is dropped.
            capacity: The uncommitted events that a partition holds. In memory, 1,024 by default.
            overflow: Whether a publish to a full partition waits, raises or drops the oldest.
            retention: How many events, or how old, each partition keeps, read or not.
            ordering: What a subscriber handles one at a time: a "key", a "partition" or "none".
            partitioner: A hash's name, or `function(key, partitions)`. It cannot be changed.
            backpressure: The monitor's watermarks, and what is done about a slow group.
            keep: How long committed events stay for replay. By default seven days, or as long as
                `retention` allows. In memory they stay until their slot is needed.
            max_bytes: A cap on each partition's files, at which `overflow` applies. A topic in
                memory has no files, and only `capacity` bounds it.
            compression: A zstd level for new events. It has no effect in memory.
            compact: Whether each key's newest event stays for ever, and older ones go once every
                group has committed them. Tombstones stay for `keep`.
            dedup_window: How long a `dedup_id` counts. By default five minutes.
            codec: As for a `Queue`.

        Raises:
            NotFound: There is no such topic, and `create` is False.
            ValueError: An option differs from the stored one.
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
            "keep": keep,
            "max_bytes": max_bytes,
            "compression": compression,
            "compact": compact,
            "dedup_window": dedup_window,
        }
        stated = to_stored(given(options))
        typing = _Typing(type, codec)
        refuse_nested_call()
        while True:
            with suppress(Deleted):  # It went between the look at the settings and the opening.
                topic = self._find_or_open(name, stated, typing, create)
                break
        if callable(partitioner):
            topic._use_partitioner(partitioner)
        return topic

    def _find_or_open(
        self, name: str, stated: Settings, typing: _Typing, create: bool
    ) -> Topic[Any]:
        self._check_open()
        if not (found := self._topics.get(name)) or found[0]._context.is_deleted():
            self._forget_deleted()
        found = self._topics.get(name)
        is_settled = found and (found[1].is_chosen or not typing.is_chosen)
        with nullcontext() if is_settled else self._opening:
            self._check_open()
            if not (found := found or self._topics.get(name)):
                return self._open_topic(name, stated, typing, create)
            topic, first_typing = found
            if typing.is_chosen and not first_typing.is_chosen:
                self._choose_typing(topic, first_typing, typing)
            _check_same_typing(name, first_typing, typing)
            topic._adopt(stated)
            return topic

    def _open_topic(self, name: str, stated: Settings, typing: _Typing, create: bool) -> Topic[Any]:
        # A codec or a type that cannot work is refused before anything is made.
        Values(typing.codec, typing.type if self.durable else Any)
        (check_limits := partial(_check_limits, self._storage))(stated)
        if MADE not in (known := self._catalog.topics()).get(name, {}):
            self._catalog.sweep(wait=False)
            if not create:
                raise _no_topic(name, known.keys() - {name})
        for other in known:
            if other != name and other.lower() == name.lower():
                raise ValueError(f"topic {name!r} differs only in case from the topic {other!r}")
        settings = draft(self._catalog, name, known.get(name, {}), stated)
        orders_keys = self._storage is None or self._storage.orders_keys
        subscribing = self._subscribe, self._unsubscribe
        catalog = BoundCatalog(self._catalog, self._changes, name, settings, check_limits)
        topic: Topic[Any] = Topic(
            BusContext(
                catalog, orders_keys, self._scheduler, self.monitor, *subscribing, self.path
            ),
            name,
            settings,
            type_check(name, typing.type, encoded=self.durable),
            partial(self._open_partition, catalog, name, typing),
            partial(self._reopen_topic, name, catalog.id, typing),
        )
        try:
            topic._adopt(stated)
            topic._adopt_fences()
            for members in self._matching.copy():
                members.offer(topic._context)
            with self._lock:
                self._check_open()
                self._topics[name] = topic, typing
        except BaseException:
            topic._close()
            raise
        return topic

    def _choose_typing(self, topic: Topic[Any], typing: _Typing, chosen: _Typing) -> None:
        """Give a type and a codec to a durable topic that is open, and to its consumers' events."""
        if self._storage is not None and (chosen.type is not Any or given({"codec": chosen.codec})):
            values = Values(chosen.codec, chosen.type)
            open_queue = partial(self._storage.open_partition, type=chosen.type, codec=chosen.codec)
            with topic._applying, ExitStack() as undo:
                partitions = cast("list[QueuePartition[Any]]", topic._partitions)
                queues = []
                for index in range(len(partitions)):
                    queues.append(open_queue(topic.name, topic._id, index, create=False))
                    undo.callback(queues[-1].close)
                undo.pop_all()
                for partition, queue in zip(partitions, queues, strict=True):
                    partition.retype(queue, values)
                typing.type, typing.codec = chosen.type, chosen.codec
                topic._check = type_check(topic.name, chosen.type, encoded=True)
        typing.is_chosen = True

    def _open_partition(
        self,
        catalog: BoundCatalog,
        topic: str,
        typing: _Typing,
        index: int,
        limits: Limits,
        create: bool,
    ) -> Partition[Any]:
        storage, check_exists = self._storage, catalog.check_exists
        if storage is None:
            return RingPartition(topic, index, limits, typing.codec, self._scheduler, check_exists)
        queue = storage.open_partition(
            topic, catalog.id, index, type=typing.type, codec=typing.codec, create=create
        )
        return QueuePartition(topic, index, limits, queue, storage, self._watcher, check_exists)

    def _existing(self, name: str) -> Topic[Any]:
        """The topic, with its type left for a later call of `topic` to choose."""
        refuse_nested_call()
        typing = _Typing(Any, default("msgpack"), is_chosen=False)
        return self._find_or_open(checked_name("topic", name), {}, typing, create=False)

    def _context_of(self, name: str) -> TopicContext | None:
        if MADE in self._catalog.topics().get(name, {}):
            try:
                return self._existing(name)._context
            except NotFound as error:
                if not isinstance(error, Deleted) and name in self._catalog.topics():
                    raise  # It lacks a partition.
        return None

    def _reopen_topic(self, name: str, id: str | None, typing: _Typing) -> Topic[Any]:
        topic = self.topic(name, create=False, type=typing.type, codec=typing.codec)
        if topic._id != id:
            raise Deleted.topic(name)
        return topic

    def delete_topic(self, name: str) -> None:
        """Delete a topic with its events, groups and dead letters, for every process.

        Calls on its handles then raise an error that is both `NotFound` and `Closed`, and its
        subscribers stop. A topic that is made again under the name has nothing of it.

        Raises:
            NotFound: There is no such topic.
        """
        checked_name("topic", name)
        refuse_nested_call()
        self._check_open()
        if not self._catalog.delete_topic(name):
            raise _no_topic(name, self.topics)
        self._forget_deleted()
        self._catalog.sweep(wait=True)

    async def delete_topic_async(self, name: str) -> None:
        """`delete_topic` without blocking the loop."""
        await load("stowq._os.loops").run(partial(self.delete_topic, name))

    def _forget_deleted(self) -> None:
        """Close the topics that any process has deleted, and drop their subscriptions."""
        stored = self._catalog.topics()
        gone = [
            topic
            for name, (topic, _) in self._topics.copy().items()
            if not topic._bus.catalog.owns(stored.get(name))
            if topic._context.is_deleted()  # It may be newer than `stored`.
        ]
        contexts = [topic._context for topic in gone]
        with self._lock:
            self._topics = {n: each for n, each in self._topics.items() if each[0] not in gone}
            self._subscriptions = [it for it in self._subscriptions if it.topic not in contexts]
        for topic in gone:
            topic._close_deleted()

    def consumer(
        self,
        topics: str | Topic[Any] | Iterable[str | Topic[Any]],
        group: str | None = None,
        *,
        start: Place = "earliest",
        auto_commit: bool = True,
        assignor: Assignor = "range",
        on_assign: Callback | None = None,
        on_revoke: Callback | None = None,
    ) -> Consumer[Any]:
        """One consumer of several topics. It makes none: each joins it once it exists.

        Args:
            topics: Names or topics, and patterns in which `*` is any text and `?` one character.
            group: As for `Topic.consumer`, in each topic.
            start: Where a new group begins in the topics that exist now. Later ones are read from
                their first event.
            auto_commit: As for `Topic.consumer`.
            assignor: How each topic's partitions are shared among the members that read it.
            on_assign: As for `Topic.consumer`, with `TopicPartition`s.
            on_revoke: Likewise.
        """
        self._check_open()
        refuse_nested_call()
        patterns = checked_patterns(topics, Topic)
        check_joining(group, start, assignor)
        source = TopicSource(self._catalog, self._scheduler, self._context_of, self._matching)
        members = MatchingTopics(source, patterns, group, start, assignor, auto_commit)
        consumer = Consumer[Any](members, auto_commit, on_assign, on_revoke)
        if self._closed:  # Too early for the bus to know of it.
            members.close()
        return consumer

    # Subscribers

    def running(self) -> Running:
        """Runs the subscribers in a `with` or `async with`, whose end finishes what is in hand."""
        return Running(self._begin_running, self._end_running)

    def run(self) -> None:
        """Run the subscribers until SIGINT, SIGTERM or `stop`, then finish what is in hand.

        A second signal has its usual effect.
        """
        with ExitStack() as handlers:
            handlers.enter_context(on_stop_signals(lambda _: self.stop()))
            with self.running():
                self._stop_requested.wait()
                handlers.close()
        self._stop_requested.clear()

    def stop(self) -> None:
        """Make `run` return. Any thread, subscriber or signal handler may call it."""
        self._stop_requested.set()

    def wait_idle(self, timeout: Duration | None = None) -> bool:
        """Wait until the running subscribers have handled every event, retries included.

        Returns:
            False if `timeout` passed.

        Raises:
            RuntimeError: The subscribers are not running.
            Stalled: `timeout` passed while another process was stopped with a partition's lock.
        """
        deadline = Deadline(timeout)
        while not (is_idle := self._is_idle(deadline)) and deadline.left() != 0:
            time.sleep(POLL_EVERY)
        return is_idle

    async def wait_idle_async(self, timeout: Duration | None = None) -> bool:
        """`wait_idle` without blocking the loop."""
        deadline, run = Deadline(timeout), load("stowq._os.loops").run_unstalled
        while not (is_idle := await run(self._is_idle, deadline.left())) and deadline.left() != 0:
            await load("asyncio").sleep(POLL_EVERY)
        return bool(is_idle)

    def _is_idle(self, timeout: Deadline | float) -> bool:
        self._check_open()
        refuse_nested_call()
        if (running := self._running) is None:
            raise RuntimeError("no subscriber is running: wait inside `with bus.running():`")
        with stall_timeout(timeout):
            return running.is_idle()

    def _subscribe(self, subscription: Subscription) -> None:
        refuse_nested_call()
        with self._lock:
            self._check_open()
            self._subscriptions.append(subscription)
            running = self._running
        if running is not None:
            running.add(subscription)

    def _unsubscribe(self, topic: TopicContext, handler: object) -> None:
        refuse_nested_call()
        with self._lock:
            ended, kept = list[Subscription](), list[Subscription]()
            for each in self._subscriptions:
                (ended if each.topic is topic and each.handler == handler else kept).append(each)
            self._subscriptions, running = kept, self._running
        if not ended:
            raise ValueError(f"{name_of(handler)} is not subscribed to topic {topic.name!r}")
        if running is not None:
            running.remove(ended)

    def _begin_running(self, running: Running) -> list[Subscription]:
        self._check_open()
        self._forget_deleted()
        with self._lock:
            self._check_open()
            if self._running is not None:
                raise RuntimeError("this bus is already running")
            self._running = running
            return self._subscriptions.copy()

    def _end_running(self, running: Running) -> None:
        with self._lock:
            if self._running is running:
                self._running = None

    def close(self) -> None:
        """Stop the subscribers, and close consumers and topics. Waiting calls raise `Closed`.

        In a signal handler that has interrupted the bus, the closing follows the handler's return.
        """
        self.stop()
        run_unlocked(self._close, waits=self._running is not None)

    def _close(self) -> None:
        try:
            if (running := self._running) is not None:
                (running.finish if running.can_be_waited_for() else running.abandon)()
        finally:
            with self._lock:
                self._closed = True
                topics = list(self._topics.values())
            consumers = [members.close for members in self._matching.copy()]
            # Forgetting causes asks their sources, so it comes before any topic closes.
            forgetting = [topic._effects.close for topic, _ in topics]
            _close_all(
                *forgetting, *consumers, *(topic._close for topic, _ in topics), self._release
            )

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the bus is closed")

    def __reduce__(self) -> tuple[Callable[[], Bus], tuple[()]]:
        """A child process that is handed a durable bus opens it again by its path."""
        if self._location is None:
            raise TypeError("a bus in memory cannot go to another process: use Bus(path)")
        return partial(Bus, self._location, durability=self._durability, create=False), ()

    def __repr__(self) -> str:
        place = "in memory" if self.path is None else repr(self.path)
        return f"<stowq.Bus {place}{' closed' * self._closed}>"


def _check_limits(storage: BusStorage | None, settings: Settings) -> None:
    options = from_stored(settings)
    if storage is not None:
        storage.check_limits(Limits.of(options).as_queue_options())


def _no_topic(name: str, known: Iterable[str]) -> NotFound:
    return NotFound(f"the bus has no topic {name!r}; it has {', '.join(sorted(known)) or 'none'}")


def _check_same_typing(topic: str, first: _Typing, typing: _Typing) -> None:
    if typing.type is not Any and typing.type != first.type:
        raise ValueError(
            f"topic {topic!r} is already open with type={type_name(first.type)}, not "
            f"{type_name(typing.type)}: give the type at the first bus.topic({topic!r})"
        )
    if given({"codec": typing.codec}) and Values(typing.codec).name != Values(first.codec).name:
        raise ValueError(f"topic {topic!r} is already open with another codec")


def _close_all(*closers: Callable[[], object]) -> None:
    """Call each in turn, even if one fails."""
    with ExitStack() as closing:
        for close in reversed(closers):
            closing.callback(close)
