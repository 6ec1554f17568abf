"""`Topic`: publishing, reading, groups and settings."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, Never, TypeVar, overload

from stowq._backend.bus import PRIVATE, Deleted, Settings, unique_name
from stowq._errors import Closed, Error, NotFound, Repartitioned
from stowq._native import Item, Retry, timeout_seconds
from stowq._os.fork import load
from stowq._os.locks import Mutex, holds_a_lock, refuse_nested_call
from stowq._os.threads import Scheduler, start_thread, weakly
from stowq._os.waiting import Deadline, stall_timeout
from stowq._queue.poison import Quarantine, QuarantineClock
from stowq._units import Duration, Place, checked_place
from stowq.bus._arguments import (
    TypeCheck,
    check_handler,
    check_item,
    check_queue_options,
    checked_batch,
    checked_key,
    checked_name,
    checked_partition,
    copied_headers,
    positive,
)
from stowq.bus._batch import Batch
from stowq.bus._causes import Effects, Handling
from stowq.bus._event import DeadEvent, Event, Receipt, Receipts
from stowq.bus._groups.callbacks import Callback
from stowq.bus._groups.consumer import Consumer
from stowq.bus._groups.member import Assignor, TopicContext, check_joining, member_name
from stowq.bus._groups.members import OneTopic
from stowq.bus._groups.subscriber import Subscriber, Subscription
from stowq.bus._latest import Sweeper, age_of, latest
from stowq.bus._layout import GROWING, Layout, grown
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
from stowq.bus._partitions import DELETED, Partition
from stowq.bus._routing import Part, Partitioner, Routes, key_needed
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
    location: str | None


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
        open_partition: Callable[[int, Limits, bool], Partition[T]],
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
        self._open_partition = open_partition
        self._partitions: list[Partition[T]] = []
        self._spares: list[Partition[T]] = []
        """Those that are open for a growth, and are not yet in use."""
        layout = Layout.of(settings)
        with ExitStack() as undo:
            undo.callback(self._close_spares)
            partitions = self._open_up_to(layout.partitions, create=MADE not in settings)
            if MADE not in settings:
                bus.catalog.update_topic(name, partial(made, name, settings))
            # Programs that each publish once must not all begin with the same partition.
            self._first_turn = sum(each.span()[1] for each in partitions)
            self._partitions, self._spares = partitions, []
        self._partitioner: Partitioner | None = None
        home = bus.location and os.path.realpath(bus.location)
        self._effects = Effects(f"{home} {unique_name(name, self._id)}", self._partitions)
        self._sweeper = Sweeper(self._partitions, self._current_layout, self._has_members)
        self._pressure = PressureWatch(bus.monitor, name, self._partitions, self._refresh)
        shared = bus.catalog, bus.scheduler, self._pressure, self._refresh, self._current_layout
        location = bus.location or f"memory-{self._id}"
        self._context = TopicContext(name, self._partitions, *shared, layout, location)
        self._set_routes()
        bus.catalog.on_deleted = weakly(self._on_deleted)

    @property
    def partitions(self) -> int:
        """How many partitions it has. Any process may add some, with `configure`."""
        if not holds_a_lock():
            with suppress(Error), stall_timeout(0):  # Then it is the count that was last known.
                self._apply_settings()
        return self._routes.partitions

    # Publishing

    def publish(
        self,
        value: T,
        *,
        key: str | None = None,
        partition: int | None = None,
        headers: Mapping[str, str] | None = None,
        dedup_id: str | None = None,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
        **refused: Never,
    ) -> Receipt:
        """Store one event: in `partition`, or in that of its `key`, or else in each in turn.

        Args:
            value: What consumers get.
            key: Events of one key keep their order. A compacted topic needs one.
            partition: Where to store it, whatever its key. In a compacted topic, only the key's.
            headers: Text that goes with it.
            dedup_id: A repeat with the same id and key is not stored, within `dedup_window`.
            cause: The event that is being handled. However often its group gets that again, the
                handling's first, second and later publishes to this topic are each stored once.
            timeout: How long to wait for room. None is for ever.

        Returns:
            Its partition and offset, which for a repeat are the original's. On a durable bus it is
            then as safe as `durability` says.

        Raises:
            TypeError: `value` is not of the topic's type.
            ValueError: It was given an option that only a queue has, such as `priority`, or a
                `cause` that no group has received.
            Full: The partition has no room, and `timeout` passed or the topic rejects.
            LeaseLost: A rebalance, a seek or a close has given `cause` back.
            Stalled: `timeout` passed while another process was stopped with the partition's lock.
        """
        if refused:
            check_queue_options(refused)
        if self._check is not None:
            self._check(value)
        if dedup_id is not None or cause is not None:
            batch = self._batch_of_one(value, key, partition, headers, dedup_id, cause)
            return self._store(batch, Deadline(timeout))[0]
        while True:
            routes = self._routes
            try:
                if key is None and partition is None and headers is None and timeout is None:
                    index = next(routes.turns)
                    offset = self._partitions[index].append(
                        value, None, None, None, routes.partitions
                    )
                else:
                    index, copied, wait = self._address(routes, key, partition, headers, timeout)
                    offset = self._partitions[index].append(
                        value, key, copied, wait, routes.partitions
                    )
                break
            except Repartitioned:
                self._follow_growth(routes, timeout_seconds(timeout))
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
        dedup_id: str | None = None,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
        **refused: Never,
    ) -> Receipt:
        """`publish` without blocking the loop."""
        if refused:
            check_queue_options(refused)
        if self._check is not None:
            self._check(value)
        if dedup_id is not None or cause is not None:
            batch = self._batch_of_one(value, key, partition, headers, dedup_id, cause)
            return (await self._store_async(batch, Deadline(timeout)))[0]
        while True:
            routes = self._routes
            index, copied, wait = self._address(routes, key, partition, headers, timeout)
            try:
                append = self._partitions[index].append_async
                offset = await append(value, key, copied, wait, routes.partitions)
                break
            except Repartitioned:
                await self._off_loop(partial(self._follow_growth, routes, wait))
        self._pressure.check(index)
        return Receipt(index, offset)

    def publish_many(
        self,
        values: Iterable[T | Item[T]],
        *,
        atomic: bool = True,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
    ) -> Sequence[Receipt]:
        """Store `values`, all or none in each partition. An `Item` gives one a key or headers.

        Every value is checked before any is stored. If a later partition fails, the error's
        `receipts` has None for each value that was not stored. With `atomic=False`, what is too
        much for a partition's capacity goes in parts. For `cause`, each value is one `publish`.
        """
        deadline = Deadline(timeout)
        return self._store(
            self._batch(checked_batch(values, self._check), None, atomic, cause), deadline
        )

    async def publish_many_async(
        self,
        values: Iterable[T | Item[T]],
        *,
        atomic: bool = True,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
    ) -> Sequence[Receipt]:
        """`publish_many` without blocking the loop."""
        deadline = Deadline(timeout)
        batch = self._batch(checked_batch(values, self._check), None, atomic, cause)
        return await self._store_async(batch, deadline)

    def delete(
        self,
        key: str,
        *,
        headers: Mapping[str, str] | None = None,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
    ) -> Receipt:
        """Remove `key` from a compacted topic, by publishing a tombstone. It raises as `publish`.

        Consumers get the tombstone as an event that is `deleted`. It stays for the topic's `keep`.

        Raises:
            ValueError: The topic is not compacted.
        """
        deadline = Deadline(timeout)
        return self._store(self._tombstone(key, headers, cause), deadline)[0]

    async def delete_async(
        self,
        key: str,
        *,
        headers: Mapping[str, str] | None = None,
        cause: Event[Any] | None = None,
        timeout: Duration | None = None,
    ) -> Receipt:
        """`delete` without blocking the loop."""
        deadline = Deadline(timeout)
        return (await self._store_async(self._tombstone(key, headers, cause), deadline))[0]

    def _tombstone(self, key: str, headers: Mapping[str, str] | None, cause: object) -> Batch:
        if not (self._options.compact or self.options.compact):
            raise ValueError(
                f"topic {self.name!r} is not compacted, so it has no keys to delete: make it with "
                "compact=True. To delete the topic itself, call bus.delete_topic"
            )
        return self._batch_of_one(DELETED, checked_key(key), None, headers, None, cause)

    def _address(
        self,
        routes: Routes,
        key: str | None,
        partition: int | None,
        headers: object,
        timeout: Duration | None,
    ) -> tuple[int, dict[str, str] | None, float | None]:
        copied = None if headers is None else copied_headers(headers)
        wait = timeout_seconds(timeout)
        if key is not None:
            checked_key(key)
        if partition is not None:
            return self._named_partition(partition, key), copied, wait
        return next(routes.turns) if key is None else routes.of_key(key), copied, wait

    def _named_partition(self, partition: int, key: str | None) -> int:
        index = self._checked_partition(partition)
        if self._routes.needs_keys:
            if key is None:
                raise key_needed()
            if index != self._routes.of_key(key):
                self._refresh()  # Another process may have added partitions.
            if index != (own := self._routes.of_key(key)):
                raise ValueError(
                    f"topic {self.name!r} is compacted, and an event outside its key's partition "
                    f"would outlast the key's deletion: leave partition= out, or give {own}"
                )
        return index

    def _batch_of_one(
        self,
        value: T,
        key: str | None,
        partition: int | None,
        headers: Mapping[str, str] | None,
        dedup_id: str | None,
        cause: object,
    ) -> Batch:
        check_item(item := Item(value, key=key, headers=headers, dedup_id=dedup_id))
        index = None if partition is None else self._named_partition(partition, key)
        return self._batch(([item], True), index, True, cause)

    def _batch(
        self, values: tuple[list[Any], bool], partition: int | None, atomic: bool, cause: object
    ) -> Batch:
        self._check_open()
        caused = None if cause is None else (Handling.of(cause), self._effects)
        return Batch(self.name, self._partitions, values, partition, atomic, caused)

    def _store(self, batch: Batch, deadline: Deadline) -> Receipts:
        with batch:
            while True:
                routes = self._routes
                if batch.must_look(routes):
                    _within(deadline, partial(batch.find_repeats, routes))
                if self._exceeds_capacity(parts := batch.split(routes)):
                    _within(deadline, self._refresh)
                try:
                    for part, partition, prepared in batch.writes(parts, routes):
                        batch.note_stored(partition.store(prepared, deadline.left()))
                        self._pressure.check(part.partition)
                    return batch.receipts
                except Repartitioned:
                    batch.note_part_stored()
                self._follow_growth(routes, deadline.left())

    async def _store_async(self, batch: Batch, deadline: Deadline) -> Receipts:
        with batch:
            while True:
                routes = self._routes
                if batch.must_look(routes):
                    await self._off_loop(
                        partial(_within, deadline, partial(batch.find_repeats, routes))
                    )
                if self._exceeds_capacity(parts := batch.split(routes)):
                    await self._off_loop(partial(_within, deadline, self._refresh))
                try:
                    for part, partition, prepared in batch.writes(parts, routes):
                        batch.note_stored(await partition.store_async(prepared, deadline.left()))
                        self._pressure.check(part.partition)
                    return batch.receipts
                except Repartitioned:
                    batch.note_part_stored()
                await self._off_loop(partial(self._follow_growth, routes, deadline.left()))

    async def _off_loop(self, step: Callable[[], None]) -> None:
        await load("stowq._os.loops").run(step)

    def _exceeds_capacity(self, parts: list[Part]) -> bool:
        """If so the settings are worth reading, since another process may have raised it."""
        capacity = self._partitions[0].limits.capacity
        return capacity is not None and any(len(part.values) > capacity for part in parts)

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
        members = OneTopic(self._context, group, start, assignor, auto_commit)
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
        return iter(heapq.merge(*replays, key=partial(age_of, self._context.layout)))

    def latest(self) -> Mapping[str, T]:
        """The newest value of each key, among the kept events. A deleted key is left out.

        It reads the whole topic, and belongs to no group. Each value was its key's newest at some
        moment during the call.
        """
        refuse_nested_call()
        return latest(self._partitions, self._current_layout)

    async def latest_async(self) -> Mapping[str, T]:
        """`latest` without blocking the loop."""
        values: Mapping[str, T] = await load("stowq._os.loops").run(self.latest)
        return values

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
        self._context.add_group(group, lambda _: start)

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
        self._refresh()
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

        `partitions` adds partitions, beside any publishers and members. Each key keeps its order
        for every group, which gets no later event until it has committed all the earlier ones.

        Raises:
            ValueError: `partitioner` would change, or there would be fewer `partitions`.
        """
        changes = to_stored(options)
        self._refresh()
        count = changes.pop("partitions", self._routes.partitions) or 1
        if count < self._routes.partitions:
            raise ValueError(
                f"topic {self.name!r} has {self._routes.partitions} partitions, and none can be "
                f"removed: for partitions={count}, make a new topic"
            )
        if count > self._routes.partitions:
            self._partitions[0].require("adding partitions")

        def change(stored: Settings | None) -> Settings:
            check_fixed(self.name, stored or {}, changes)
            return {k: v for k, v in {**(stored or {}), **changes}.items() if v is not None}

        self._bus.catalog.update_topic(self.name, change)
        self._add_partitions(count)
        for member in self._context.members.copy():
            member.catch_up()  # So that the caller sees the new assignment at once.

    def _checked_partition(self, index: object) -> int:
        is_known = isinstance(index, int) and index < self._routes.partitions
        return checked_partition(
            self.name, self._routes.partitions if is_known else self.partitions, index
        )

    def _partition(self, index: int) -> Partition[T]:
        self._refresh()
        return self._partitions[self._checked_partition(index)]

    def _use_partitioner(self, custom: Partitioner | None) -> None:
        with self._applying:
            self._partitioner = custom
            self._set_routes()

    def _set_routes(self) -> None:
        options, layout = self._options, self._context.layout
        counts = [*map(len, layout.growths), layout.partitions]
        self._routes = Routes(
            options.partitioner, self._partitioner, counts, self._first_turn, options.compact
        )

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
                if GROWING in settings:
                    self._finish_growth(settings)
                    continue
                options, layout = from_stored(settings), Layout.of(settings)
                partitions = self._open_up_to(layout.partitions, create=False)
                for partition in partitions:
                    partition.configure(Limits.of(options))
                added = partitions[len(self._partitions) :]
                self._partitions += added
                del self._spares[: len(added)]
                self._options, self._context.layout = options, layout
                if added or options.compact != self._routes.needs_keys:
                    self._set_routes()
                self._applied = settings
                self._pressure.review(options.backpressure)
                if options.compact and layout.growths:
                    self._sweeper.plan()

    def _current_layout(self) -> Layout:
        self._apply_settings()
        return self._context.layout

    # Adding partitions. The steps are: make the new ones; store the wish; give the new ones the
    # groups; fence them all; store the fences. Anyone can repeat any step after the wish.

    def _add_partitions(self, count: int) -> None:
        def wish(stored: Settings | None) -> Settings:
            assert stored is not None
            is_due = GROWING not in stored and stored["partitions"] < count
            return stored | {GROWING: count} if is_due else stored

        while self._current_layout().partitions < count:
            # What may well fail, as for want of descriptors or space, fails while nothing is bound.
            with self._applying, ExitStack() as undo:
                undo.callback(self._close_spares)
                self._open_up_to(count, create=True)
                undo.pop_all()
            self._bus.catalog.update_topic(self.name, wish)

    def _finish_growth(self, settings: Settings) -> None:
        before, count = settings["partitions"], settings[GROWING]
        old = self._open_up_to(before, create=False)
        partitions = self._open_up_to(count, create=True)
        groups = {name for each in old for name in each.groups() if not name.startswith(PRIVATE)}
        for group in groups:
            is_paused = all(each.is_paused(group) for each in old)
            for partition in partitions[before:]:
                partition.add_group(group, "earliest")
                if is_paused:
                    partition.pause(group)
        fences = [partition.fence(count) for partition in partitions]
        if None in fences:  # The topic has grown further, or these settings are from a backup.
            further = {GROWING: max(partition.fenced() for partition in partitions)}
            self._bus.catalog.update_topic(
                self.name, lambda it: settings | further if it == settings else it or {}
            )
        else:
            offsets = [fence or 0 for fence in fences[:before]]
            self._bus.catalog.update_topic(self.name, lambda it: grown(it or {}, count, offsets))

    def _follow_growth(self, routes: Routes, timeout: float | None) -> None:
        """After a write that `routes` had placed was refused."""
        with stall_timeout(timeout):
            self._apply_settings()
            if self._routes.partitions == routes.partitions:
                self._adopt_fences()

    def _adopt_fences(self) -> None:
        """Grow as far as the partitions have, if the settings are older, as a backup's may be."""
        self._add_partitions(max(partition.fenced() for partition in self._partitions))

    def _open_up_to(self, count: int, *, create: bool) -> list[Partition[T]]:
        for index in range(len(self._partitions) + len(self._spares), count):
            self._spares.append(self._open_partition(index, Limits.of(self._options), create))
        return (self._partitions + self._spares)[:count]

    def _close_spares(self) -> None:
        while self._spares:
            self._spares.pop().close()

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
        self._sweeper.close()
        with ExitStack() as closing:
            closing.callback(self._close_spares)
            for partition in self._partitions:
                closing.callback(partition.close)
            for member in self._context.members.copy():
                closing.callback(member.close)
            closing.callback(self._effects.close)

    def __reduce__(self) -> tuple[Callable[[], Topic[T]], tuple[()]]:
        """A child process that is handed a durable topic opens it again."""
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<stowq.Topic {self.name!r} of {self._routes.partitions} partition(s)>"


def _within(deadline: Deadline, step: Callable[[], None]) -> None:
    with stall_timeout(deadline):
        step()
