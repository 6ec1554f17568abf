"""`Topic`: publishing, reading, groups and settings."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, cycle, islice
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Never, TypeVar, overload

from stowq._backend.bus import PRIVATE, Deleted, Settings
from stowq._errors import Closed, Error, NotFound, TooLarge
from stowq._native import Item, Retry, timeout_seconds
from stowq._os.fork import load
from stowq._os.locks import Mutex, refuse_nested_call
from stowq._os.threads import Scheduler, start_thread, weakly
from stowq._os.waiting import Deadline, stall_timeout
from stowq._queue.poison import Quarantine, QuarantineClock
from stowq._units import Duration, Place, checked_place
from stowq.bus._arguments import (
    TypeCheck,
    check_handler,
    check_queue_options,
    checked_key,
    checked_name,
    checked_partition,
    copied_headers,
    positive,
)
from stowq.bus._event import DeadEvent, Event, Receipt, Receipts
from stowq.bus._groups.callbacks import Callback
from stowq.bus._groups.consumer import Consumer
from stowq.bus._groups.member import Assignor, TopicContext, check_joining, member_name
from stowq.bus._groups.members import OneTopic
from stowq.bus._groups.subscriber import Subscriber, Subscription
from stowq.bus._listeners import log
from stowq.bus._monitor import Monitor, PressureWatch, TopicStats, topic_stats
from stowq.bus._options import (
    MADE,
    Limits,
    Ordering,
    TopicOptions,
    check_fixed,
    from_stored,
    made,
    merged,
    to_stored,
)
from stowq.bus._partitions import Partition
from stowq.bus._routing import Part, Partitioner, router, split
from stowq.bus._storage.bound import BoundCatalog

T = TypeVar("T")
H = TypeVar("H", bound=Callable[..., object])

_RETRY = Retry()
# A named tuple's own constructor would be a tenth of the cost of a publish in memory.
_new_tuple = tuple.__new__


class BusContext(NamedTuple):
    """What a topic needs of its bus."""

    catalog: BoundCatalog
    orders_keys: bool
    scheduler: Scheduler
    monitor: Monitor
    subscribe: Callable[[Subscription], None]
    unsubscribe: Callable[[TopicContext, object], None]


class Topic(Generic[T]):
    """A named stream of events. Made by `Bus.topic`.

    After `Bus.close`, calls raise `Closed`. After `Bus.delete_topic`, in any process, they raise an
    error that is both `NotFound` and `Closed`.
    """

    def __init__(
        self,
        bus: BusContext,
        name: str,
        settings: Settings,
        check: TypeCheck | None,
        open_partition: Callable[[int, Limits], Partition[T]],
        reopen: Callable[[], Topic[T]],
    ) -> None:
        self.name = name
        self._bus = bus
        self._id = bus.catalog.id
        self._check = check
        self._reopen = reopen
        self._options = from_stored(settings)
        self._applied: Settings | None = None
        self._applying = Mutex()
        self._use_partitioner(None)
        self._partitions: list[Partition[T]] = []
        with ExitStack() as undo:
            for index in range(self.partitions):
                self._partitions.append(open_partition(index, Limits.of(self._options)))
                undo.callback(self._partitions[index].close)
            if MADE not in settings:
                bus.catalog.update_topic(name, partial(made, name, settings))
            # Programs that each publish once must not all begin with the same partition.
            turn = sum(each.span()[1] for each in self._partitions) % self.partitions
            undo.pop_all()
        self._turns = cycle(range(self.partitions))
        list(islice(self._turns, turn))
        self._pressure = PressureWatch(bus.monitor, name, self._partitions, self._refresh)
        self._context = TopicContext(
            name, self._partitions, bus.catalog, bus.scheduler, self._pressure, self._refresh
        )
        bus.catalog.on_deleted = weakly(self._on_deleted)

    @property
    def partitions(self) -> int:
        """How many partitions it has. That never changes."""
        return self._options.partitions

    # Publishing

    def publish(
        self,
        value: T,
        *,
        key: str | None = None,
        partition: int | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        **refused: Never,
    ) -> Receipt:
        """Store one event: in `partition`, or in that of its `key`, or else in each in turn.

        Returns:
            Its partition and offset. On a durable bus it is then as safe as `durability` says.

        Raises:
            TypeError: `value` is not of the topic's type.
            ValueError: It was given an option that only a queue has, such as `priority`.
            Full: The partition has no room, and `timeout` passed or the topic rejects.
            Stalled: `timeout` passed while another process was stopped with the partition's lock.
        """
        if refused:
            check_queue_options(refused)
        if self._check is not None:
            self._check(value)
        if key is None and partition is None and headers is None and timeout is None:
            index = next(self._turns)
            offset = self._partitions[index].append(value, None, None, None)
        else:
            index, copied, wait = self._address(key, partition, headers, timeout)
            offset = self._partitions[index].append(value, key, copied, wait)
        if self._pressure.is_active:
            self._pressure.check(index)
        return _new_tuple(Receipt, (index, offset))

    async def publish_async(
        self,
        value: T,
        *,
        key: str | None = None,
        partition: int | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        **refused: Never,
    ) -> Receipt:
        """`publish` without blocking the loop."""
        if refused:
            check_queue_options(refused)
        if self._check is not None:
            self._check(value)
        index, copied, wait = self._address(key, partition, headers, timeout)
        offset = await self._partitions[index].append_async(value, key, copied, wait)
        self._pressure.check(index)
        return Receipt(index, offset)

    def publish_many(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[Receipt]:
        """Store `values`, all or none in each partition. An `Item` gives one a key or headers.

        Every value is checked before any is stored. If a later partition fails, the error's
        `receipts` has None for each value that was not stored. With `atomic=False`, what is too
        much for a partition's capacity goes in parts.
        """
        deadline, parts = Deadline(timeout), self._split(values)
        if self._exceeds_capacity(parts):
            with stall_timeout(deadline):
                self._refresh()
        with self._batch(parts, atomic) as (prepared_parts, receipts):
            for part, prepared in prepared_parts:
                offsets = self._partitions[part.partition].store(prepared, deadline.left())
                receipts.parts.append((part.partition, part.indexes, offsets))
                self._pressure.check(part.partition)
        return receipts

    async def publish_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[Receipt]:
        """`publish_many` without blocking the loop."""
        deadline, parts = Deadline(timeout), self._split(values)
        if self._exceeds_capacity(parts):
            with stall_timeout(deadline):
                await load("stowq._os.loops").run(self._refresh)
        with self._batch(parts, atomic) as (prepared_parts, receipts):
            for part, prepared in prepared_parts:
                partition = self._partitions[part.partition]
                offsets = await partition.store_async(prepared, deadline.left())
                receipts.parts.append((part.partition, part.indexes, offsets))
                self._pressure.check(part.partition)
        return receipts

    def _address(
        self, key: str | None, partition: int | None, headers: object, timeout: Duration | None
    ) -> tuple[int, dict[str, str] | None, float | None]:
        copied = None if headers is None else copied_headers(headers)
        wait = timeout_seconds(timeout)
        if key is not None:
            checked_key(key)
        if partition is not None:
            return self._checked_partition(partition), copied, wait
        return next(self._turns) if key is None else self._route(key), copied, wait

    def _split(self, values: Iterable[T | Item[T]]) -> list[Part]:
        self._check_open()
        return split(values, self._check, self.partitions, self._route, self._turns)

    def _exceeds_capacity(self, parts: list[Part]) -> bool:
        """If so the settings are worth reading, since another process may have raised it."""
        capacity = self._partitions[0].limits.capacity
        return capacity is not None and any(len(part.values) > capacity for part in parts)

    @contextmanager
    def _batch(
        self, parts: list[Part], atomic: bool
    ) -> Iterator[tuple[list[tuple[Part, Any]], Receipts]]:
        prepared = [(part, self._prepare(part, atomic)) for part in parts]
        receipts = Receipts(sum(len(part.values) for part in parts))
        try:
            yield prepared, receipts
        except Exception as error:
            error.receipts = receipts  # type: ignore[attr-defined]
            if stored := [partition for partition, _, _ in receipts.parts]:
                error.add_note(f"The events for partitions {stored} were stored: see `.receipts`.")
            raise

    def _prepare(self, part: Part, atomic: bool) -> Any:
        partition = self._partitions[part.partition]
        room = partition.limits.room
        if atomic and room is not None and len(part.values) > room:
            # Where the oldest are dropped, the batch's own beginning is among them.
            if not partition.limits.drops_oldest:
                raise TooLarge(
                    f"{len(part.values)} events can never fit in partition {part.partition} of "
                    f"topic {self.name!r}, whose capacity is {room}: publish fewer at a time, or "
                    "pass atomic=False"
                )
            atomic = False
        return partition.prepare(part.values, atomic)

    # Reading

    def consumer(
        self,
        group: str | None = None,
        *,
        start: Place = "earliest",
        auto_commit: bool = True,
        assignor: Assignor = "range",
        on_assign: Callback | None = None,
        on_revoke: Callback | None = None,
    ) -> Consumer[T]:
        """Join `group` as a consumer, which pulls events.

        Args:
            group: The group whose members share the partitions. With None it has all to itself.
            start: Where a new group begins: "earliest", "latest", an offset or a `datetime`. One
                that exists goes on from its committed offsets.
            auto_commit: Whether a receive commits what the caller received before.
            assignor: How partitions are shared out. The oldest member's choice applies.
            on_assign: Called with a list of the partitions that it has gained, before their first
                event, so it may seek. It runs inside a call that receives.
            on_revoke: Called with those that it is to lose, before they move, so it may commit. It
                runs inside a call that receives or closes.
        """
        self._check_reader(group, start, assignor)
        members = OneTopic(self._context, group, start, assignor)
        return Consumer(members, auto_commit, on_assign, on_revoke)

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

        Args:
            group: Made at once if it is new. With None it gets what is published while it runs.
            concurrency: How many threads or tasks call it, as far as `ordering` allows.
            retry: When an event whose handler raised comes again, and when it is a dead letter.
            auto_commit: Whether a return commits the event. If not, call `event.commit()`.
            start: As for `consumer`. By default "earliest", or with no group "latest".
            assignor: As for `consumer`.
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
            options = group, concurrency, retry, auto_commit, begin, assignor
            self._bus.subscribe(Subscription(self._context, self._ordering, handler, *options))
            return handler

        return register

    def unsubscribe(self, handler: Callable[..., object]) -> None:
        """Undo each `subscribe` of `handler` to this topic. Its group stays, and keeps its events.

        If it is running, it finishes what it has in hand and leaves its group. This waits for that,
        except in a handler or on the loop that handlers run on.

        Raises:
            ValueError: It is not subscribed.
        """
        self._check_open()
        self._bus.unsubscribe(self._context, handler)

    async def unsubscribe_async(self, handler: Callable[..., object]) -> None:
        """`unsubscribe` without blocking the loop."""
        await load("stowq._os.loops").run(partial(self.unsubscribe, handler))

    def _subscriber(self, group: str) -> Subscriber:
        """One with the default options and no worker, whose caller takes and settles events."""
        self._check_reader(group, "earliest", "range")
        subscription = Subscription(
            self._context,
            self._ordering,
            lambda _: None,
            group,
            1,
            Retry(),
            False,
            "earliest",
            "range",
        )
        return Subscriber(subscription, Quarantine(QuarantineClock(f"topic {self.name!r}")))

    def _ordering(self) -> Ordering:
        """Where readers cannot order keys, one event of a partition at a time keeps their order."""
        self._apply_settings()
        ordering = self._options.ordering
        return "partition" if ordering == "key" and not self._bus.orders_keys else ordering

    def _check_reader(self, group: str | None, start: Place, assignor: str) -> None:
        check_joining(group, start, assignor)
        self._refresh()

    def replay(
        self, start: Place = "earliest", *, partition: int | None = None
    ) -> Iterator[Event[T]]:
        """The kept events from `start` on, of one partition or of all by time, committing none."""
        checked_place("start", start)
        self._refresh()
        chosen = self._partitions if partition is None else [self._partition(partition)]
        replays = [each.replay(start) for each in chosen]
        return iter(heapq.merge(*replays, key=attrgetter("timestamp")))

    def stats(self) -> TopicStats:
        """Each partition's head, tail, count and utilisation, and each group's lag."""
        self._refresh()
        return topic_stats(self.name, self._partitions, self.groups)

    # Groups

    @property
    def groups(self) -> list[str]:
        """The groups' names, sorted."""
        self._bus.catalog.check_exists()
        names = {name for partition in self._partitions for name in partition.groups()}
        return sorted(name for name in names if not name.startswith(PRIVATE))

    def add_group(self, group: str, *, start: Place = "earliest") -> None:
        """Make a group unless it exists, so that events wait for it before it has a member."""
        checked_name("group", group)
        checked_place("start", start)
        self._refresh()
        for partition in self._partitions:
            partition.add_group(group, start)

    def remove_group(self, group: str) -> None:
        """Delete a group with its offsets and dead letters, so that it holds no more room.

        Raises:
            NotFound: There is no such group.
            ValueError: It has a member, in any process.
        """
        self._check_group(group)
        if self._has_members(group):
            raise ValueError(
                f"group {group!r} is in use: close its consumers and stop its subscribers, in "
                "every process"
            )
        for partition in self._partitions:
            with suppress(NotFound):
                partition.remove_group(group)
        self._pressure.check_all()

    def _has_members(self, group: str) -> bool:
        if any(member.group == group for member in self._context.members.copy()):
            return True
        # Only a member can see the others.
        visit = self._bus.catalog.join(self.name, group, member_name("range"), lambda: None)
        try:
            return len(visit.members()) > 1
        finally:
            visit.leave()

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]:
        """The events that `group`'s subscribers have given up on, by partition and offset."""
        self._check_group(group)
        return chain.from_iterable(each.dead_letters(group) for each in self._partitions)

    def retry_dead(self, group: str, events: Iterable[Event[T] | Receipt] | None = None) -> int:
        """Deliver dead letters again, all by default, to `group` only. Returns how many."""
        chosen = self._chosen_dead(group, events)
        return sum(partition.retry_dead(group, offsets) for partition, offsets in chosen)

    def drop_dead(self, group: str, events: Iterable[Event[T] | Receipt] | None = None) -> int:
        """Delete dead letters, all by default. Returns how many."""
        chosen = self._chosen_dead(group, events)
        return sum(partition.drop_dead(group, offsets) for partition, offsets in chosen)

    def _chosen_dead(
        self, group: str, events: Iterable[Event[T] | Receipt] | None
    ) -> Sequence[tuple[Partition[T], list[int] | None]]:
        self._check_group(group)
        if events is None:
            return [(partition, None) for partition in self._partitions]
        offsets: dict[int, list[int]] = {}
        for event in events:
            if not isinstance(event, Event | Receipt):
                raise TypeError(f"give dead letters or receipts, not {type(event).__name__}")
            if isinstance(event, Event) and event.topic != self.name:
                raise ValueError(f"{event!r} is not from topic {self.name!r}")
            offsets.setdefault(self._checked_partition(event.partition), []).append(event.offset)
        return [(self._partitions[index], chosen) for index, chosen in offsets.items()]

    def _check_group(self, group: str) -> None:
        refuse_nested_call()
        self._check_open()
        if checked_name("group", group) not in (groups := self.groups):
            known = ", ".join(groups) or "none"
            raise NotFound(f"topic {self.name!r} has no group {group!r}; it has {known}")

    # Settings

    @property
    def options(self) -> TopicOptions:
        """The stored options, as any process last set them."""
        self._refresh()
        return self._options

    def configure(self, **options: object) -> None:
        """Change options of `Bus.topic` for every process. None goes back to the default.

        Raises:
            ValueError: `partitions` or `partitioner` would change.
        """
        refuse_nested_call()
        changes = to_stored(options)

        def change(stored: Settings | None) -> Settings:
            check_fixed(self.name, stored or {}, changes)
            return {k: v for k, v in {**(stored or {}), **changes}.items() if v is not None}

        self._check_open()
        self._bus.catalog.update_topic(self.name, change)
        self._refresh()

    def _checked_partition(self, index: object) -> int:
        return checked_partition(self.name, self.partitions, index)

    def _partition(self, index: int) -> Partition[T]:
        self._refresh()
        return self._partitions[self._checked_partition(index)]

    def _use_partitioner(self, custom: Partitioner | None) -> None:
        self._route = router(self._options.partitioner, custom, self.partitions)

    def _adopt(self, given: Settings) -> None:
        """Store what `given` is the first to set, and refuse what differs from the stored."""
        self._apply_settings()
        if not given.items() <= (self._applied or {}).items():
            holds_events = any(partition.span()[2] for partition in self._partitions)
            self._bus.catalog.update_topic(
                self.name, lambda stored: merged(self.name, stored or {}, given, holds_events)
            )
            self._apply_settings()

    def _refresh(self) -> None:
        """What a public call begins with, unless it is on a hot path."""
        refuse_nested_call()
        self._apply_settings()

    def _apply_settings(self) -> None:
        """Apply the stored settings, until they hold still: another process may change them."""
        self._check_open()
        if self._bus.catalog.topics()[self.name] == self._applied:
            return  # With no wait for a thread that is applying them to a stalled partition.
        with self._applying:
            while (settings := self._bus.catalog.topics()[self.name]) != self._applied:
                options = from_stored(settings)
                for partition in self._partitions:
                    partition.configure(Limits.of(options))
                self._applied, self._options = settings, options
                self._pressure.review(options.backpressure)

    def _check_open(self) -> None:
        if self._bus.catalog.is_known_deleted:
            raise Deleted.topic(self.name)
        if self._context.closed:
            raise Closed("the bus is closed")

    def _on_deleted(self) -> None:
        """Whoever finds out may hold a lock, or be an event loop, so another thread closes."""
        if self._context.members:
            log.warning("topic %r has been deleted: its consumers and subscribers stop", self.name)
        start_thread("stowq-deleted", self._close_deleted)

    def _close_deleted(self) -> None:
        with suppress(Error, OSError):
            self._close()

    def _close(self) -> None:
        self._context.closed = True
        self._pressure.close()
        with ExitStack() as closing:
            for partition in self._partitions:
                closing.callback(partition.close)
            for member in self._context.members.copy():
                closing.callback(member.close)

    def __reduce__(self) -> tuple[Callable[[], Topic[T]], tuple[()]]:
        """A child process that is handed a durable topic opens it again."""
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<stowq.Topic {self.name!r} of {self.partitions} partition(s)>"
