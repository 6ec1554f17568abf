"""A durable partition: one queue, with a group in it for each of the topic's groups."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import Context
from datetime import UTC, datetime, timedelta
from itertools import chain, repeat
from typing import Any, Generic, TypeVar, cast

from stowq._backend.bus import PRIVATE, BusStorage
from stowq._backend.queue import Batch, Message, Queue, Reader, Record
from stowq._errors import (
    DecodeError,
    Error,
    Full,
    LeaseLost,
    NotFound,
    Repartitioned,
    Stalled,
    TooLarge,
    Unsupported,
)
from stowq._native import Internals as LocalInternals
from stowq._native import Item, Prepared, Retry
from stowq._native import Reader as LocalReader
from stowq._os.fork import after_fork, cached_property
from stowq._os.waiting import stall_timeout
from stowq._os.watcher import Watcher
from stowq._queue.codec import TOMBSTONE, Values
from stowq._queue.options import from_stored, to_stored
from stowq._queue.poison import POISON_DEATHS, deaths
from stowq._units import Place
from stowq.bus._event import NO_ORIGIN, DeadEvent, Event, EventOf, Origin, Reason
from stowq.bus._options import KEEP_FOR_EVER, Limits
from stowq.bus._partitions import (
    DELETED,
    TURN,
    Causes,
    Cursor,
    GroupProgress,
    Headers,
    Publisher,
    Publishers,
    ReadCursor,
    Wake,
    WorkCursor,
    runs_from,
    runs_without,
)

T = TypeVar("T")

_NOT_COUNTED = nullcontext()
_ASK_AGAIN = 0.05
# Whether a write fits in `max_bytes` is known only to the queue. One that takes this long did not.
_BLOCKED_AFTER = 0.25


class QueuePartition(Generic[T]):
    """A `Partition`. Its cursors wait for events through `watcher`.

    `check_exists` raises if the topic has been deleted, which its queue would report as damage.
    """

    def __init__(
        self,
        topic: str,
        index: int,
        limits: Limits,
        queue: Queue[T],
        storage: BusStorage,
        watcher: Watcher,
        check_exists: Callable[[], None],
    ) -> None:
        self.limits = limits
        self.queue, self.inner = queue, queue._inner
        self.watcher = watcher
        self._topic = topic
        self._index = index
        self._storage = storage
        self._publishers = Publishers()
        self.untyped: tuple[Queue[T], Values] | None = None
        """After `retype`: the handle that earlier readers use, and how to decode their records."""
        self._check_exists = check_exists
        self._is_inherited = False
        after_fork(self._note_fork)

    def _note_fork(self) -> None:
        self._is_inherited = True

    def _check_inherited(self) -> None:
        """A forked child opens the queue again by its path, where another topic may be now."""
        self.inner.options()
        self._check_exists()
        self._is_inherited = False

    def explain(self, error: Error) -> None:
        """Put `error` in a topic's terms, or raise in its place if the topic has been deleted."""
        if isinstance(error, Full | TooLarge):
            error.args = (re.sub(r"(?<=[ (])max_items\b", "capacity", str(error)),)
        if not isinstance(error, Full | Stalled):
            self._check_exists()

    def retype(self, queue: Queue[T], values: Values) -> None:
        """Change to a handle with a type or codec, which was given after a consumer had begun."""
        self.untyped = self.queue, values
        self.queue, self.inner = queue, queue._inner

    def configure(self, limits: Limits) -> None:
        wanted, stored = limits.as_queue_options(), self.inner.options()
        if stored.get("_compact"):
            wanted.setdefault("_compact", None)
        if any(stored.get(name) != value for name, value in to_stored(wanted).items()):
            self._change_limits(stored, wanted)
        self.limits = limits

    def _change_limits(self, stored: Mapping[str, int | None], limits: dict[str, Any]) -> None:
        """What the old limits have passed stays gone, and what the new ones pass goes now."""
        queue, old = self.queue, from_stored(stored)
        if old["max_age"] is not None:
            for group in queue.groups:
                with suppress(NotFound):
                    queue.stats(group)  # A queue applies `max_age` to a group when it looks at it.
        floor = self._first_within(stored.get("_keep_items"), old["max_age"])
        is_stored = floor > self.inner.locate("earliest")
        self._storage.set_limits(queue, limits | {"_floor": floor} if is_stored else limits)
        count = limits["_keep_items"]
        before = old["max_items"] if old["overflow"] == "drop_oldest" else None
        before = before or stored.get("_keep_items")
        if count is not None and (before is None or count < before):
            for group in queue.groups:
                with suppress(NotFound):
                    self.advance(group, count)

    def close(self) -> None:
        try:
            self.queue.close()
        finally:
            if self.untyped:
                self.untyped[0].close()

    def event(self, record: Record[T], origin: Origin = NO_ORIGIN) -> Event[T]:
        if self.untyped:
            record = cast("Record[T]", _Retyped(record, self.untyped[1]))
        return EventOf(record, self._topic, self._index, record.position, origin)

    def _adding(self, events: int) -> AbstractContextManager[None]:
        if self._is_inherited:
            self._check_inherited()
        limits = self.limits
        if (limits.capacity is None and limits.max_bytes is None) or limits.drops_oldest:
            return _NOT_COUNTED
        return self._publishers.adding(events)

    def append(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int:
        try:
            adding, inner = self._adding(1), self.inner
            # Entering an empty context is a tenth of the cost of a publish.
            if adding is _NOT_COUNTED and isinstance(inner, LocalInternals):
                return inner.publish(value, key, headers, timeout, partitions)
            with adding:
                if isinstance(inner, LocalInternals):
                    return inner.publish(value, key, headers, timeout, partitions)
                return self.queue.enqueue(value, key=key, headers=headers, timeout=timeout)
        except Error as error:
            self.explain(error)
            raise

    async def append_async(
        self, value: T, key: str | None, headers: Headers, timeout: float | None, partitions: int
    ) -> int:
        prepared = self.prepare([Item(value, key=key, headers=headers)], True, partitions, None)
        return (await self.store_async(prepared, timeout))[0]

    def prepare(
        self, values: list[T | Item[T]], atomic: bool, partitions: int, causes: Causes | None
    ) -> tuple[Any, int]:
        if isinstance(first := values[0], Item) and first.value is DELETED:
            tombstone = Item(b"", key=first.key, headers=first.headers)
            prepared = self.inner.prepare_raw([(TOMBSTONE, tombstone)])
        else:
            prepared = self.inner.prepare_many(values, atomic)
        if isinstance(prepared, Prepared):
            prepared.route(partitions)
            if causes is not None:
                prepared.set_causes(*causes)
        return prepared, len(values) if atomic else 1

    def stored(self, prepared: tuple[Any, int]) -> Sequence[int]:
        with suppress(ValueError):  # A cancelled call's thread may still have it.
            return prepared[0].stored if isinstance(prepared[0], Prepared) else ()
        return ()

    def store(self, prepared: tuple[Any, int], timeout: float | None) -> Sequence[int]:
        try:
            with self._adding(prepared[1]):
                return self.inner.store(prepared[0], timeout)
        except Error as error:
            self.explain(error)
            raise

    async def store_async(self, prepared: tuple[Any, int], timeout: float | None) -> Sequence[int]:
        try:
            with self._adding(prepared[1]):
                return await self.inner.store_async(prepared[0], timeout)
        except Error as error:
            self.explain(error)
            raise

    def _first_within(self, count: int | None, age: float | None) -> int:
        """The oldest offset that is among the newest `count`, and no older than `age`."""
        first = 0 if count is None else self.inner.locate_last(count)
        if age is not None and age < KEEP_FOR_EVER:
            first = max(first, self.inner.locate(datetime.now(UTC) - timedelta(seconds=age)))
        return first

    def _locate(self, place: Place) -> int:
        """A queue frees space in bulk, so it may store events that retention has already passed."""
        limits = self.limits.as_queue_options()
        oldest = self._first_within(limits["_keep_items"], limits["max_age"])
        return max(self.inner.locate(place), oldest)

    def groups(self) -> list[str]:
        return self.queue.groups

    def add_group(self, group: str, start: Place) -> None:
        if group.startswith(PRIVATE):
            self.inner.add_private_group(group, self._locate(start))
        elif group not in self.queue.groups:
            self.queue.add_group(group, start=self._locate(start))

    def remove_group(self, group: str) -> None:
        self.queue.remove_group(group)

    def is_paused(self, group: str) -> bool:
        with suppress(NotFound):
            return self.queue.stats(group).paused
        return False

    def pause(self, group: str) -> None:
        self.queue.pause(group)

    def seek(self, group: str, to: Place) -> None:
        self.queue.seek(self._locate(to), group=group)

    def advance(self, group: str, keep: int) -> int:
        return self.inner.drop_before(self.inner.locate_last(keep), group)

    def drop_passed(self, group: str, first: int, end: int) -> None:
        """Drop what a consumer has given back in that span, if a limit passed it meanwhile."""
        if first < (head := self._locate("earliest")):
            self.inner.drop_before(min(end, head), group)

    def is_held(self, group: str) -> bool:
        return self.queue.stats(group).in_flight > 0

    def read(self, group: str, wake: Wake) -> _QueueReader[T]:
        reader = self._storage.reader(self.queue, group, retry=None, keyed=False)
        return _QueueReader(self, reader, wake)

    def work(self, group: str, wake: Wake, retry: Retry, keyed: bool) -> _QueueWorker[T]:
        reader = self._storage.reader(self.queue, group, retry=retry, keyed=keyed)
        return _QueueWorker(self, reader, wake)

    def replay(self, start: Place) -> Iterator[Event[T]]:
        with self.queue.replay(self._locate(start)) as records:
            yield from map(self.event, records)

    def dead_letters(self, group: str) -> Iterator[DeadEvent[T]]:
        topic, index = self._topic, self._index
        return (
            DeadEvent(dead, (topic, index, dead.position), group, dead.attempts, dead.failures)
            for dead in self.queue.dead_letters(group)
        )

    def retry_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        return self.queue.retry_dead(offsets, group=group)

    def drop_dead(self, group: str, offsets: Iterable[int] | None) -> int:
        return self.queue.drop_dead(offsets, group=group)

    def span(self) -> tuple[int, int, int]:
        head, tail = self._locate("earliest"), self.inner.locate("latest")
        return head, tail, self.inner.count(head, tail)

    def count(self, start: int, end: int) -> int:
        return self.inner.count(start, end)

    def lag(self, group: str) -> int:
        return self.inner.backlog(group)[1]

    def progress(self, group: str) -> GroupProgress:
        stats = self.queue.stats(group)
        return GroupProgress(self.inner.backlog(group)[0], stats.dead, stats.dropped)

    def used(self) -> int:
        held = []
        for group in self.queue.groups:
            with suppress(NotFound):
                stats = self.queue.stats(group)
                retrying = max(stats.delayed - (self.limits.capacity or 0), 0)
                held.append(stats.ready + stats.in_flight + retrying)
        # With no group, a queue reports what its first one would get.
        return max(held) if held else self.lag("default")

    def blocked(self) -> list[Publisher]:
        limits, publishers = self.limits, self._publishers
        found = publishers.waiting_for(_BLOCKED_AFTER) if limits.max_bytes else []
        if limits.capacity is not None and publishers:
            lacking = publishers.needing_more_than(limits.capacity - self.used())
            found += [each for each in lacking if each not in found]
        return found

    def require(self, feature: str) -> None:
        if not isinstance(self.inner, LocalInternals):
            raise Unsupported(
                f"{feature} is not offered on NATS, since JetStream cannot keep its promise: use "
                "a bus in a directory"
            )

    @contextmanager
    def _local(self, feature: str = "this call") -> Iterator[LocalInternals[T]]:
        self.require(feature)
        if self._is_inherited:
            self._check_inherited()
        try:
            yield cast("LocalInternals[T]", self.inner)
        except Error as error:
            self.explain(error)
            raise

    def fenced(self) -> int:
        return (isinstance(self.inner, LocalInternals) and self.inner.options()["_partitions"]) or 0

    def fence(self, partitions: int) -> int | None:
        with self._local() as inner:
            return inner.fence(partitions)

    def original(self, dedup_id: str) -> int | None:
        with self._local() as inner:
            return inner.original(dedup_id)

    def discard(self, offsets: list[int]) -> None:
        with self._local() as inner:
            inner.discard(offsets)

    def sync(self) -> None:
        self.queue.sync()

    def sync_group(self, group: str) -> None:
        with self._local() as inner:
            inner.sync_group(group)

    def epoch(self, group: str, known: int) -> int:
        with self._local("cause=") as inner:
            return inner.epoch(group, known)

    def settled(self, group: str, epoch: int, offsets: list[int]) -> list[int]:
        with self._local() as inner:
            return inner.settled(group, epoch, offsets)

    def effects(self, source: int, offset: int) -> tuple[list[tuple[int, int]], int | None]:
        with self._local("cause=") as inner:
            return inner.effects(source, offset)

    def sources(self) -> list[tuple[int, str | None, list[int]]]:
        with self._local() as inner:
            return inner.sources()

    def forget_causes(self, causes: list[tuple[int, int]]) -> None:
        with self._local() as inner:
            inner.forget_causes(causes)


class _Retyped:
    """A record that `values` decodes, whichever handle read it."""

    def __init__(self, record: Record[Any], values: Values) -> None:
        self._record = record
        self._values = values

    @cached_property
    def value(self) -> Any:
        return self._values.decode(self._record.codec, self._record.raw)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_record"), name)


class _QueueCursor(Cursor, Generic[T]):
    reached = -1

    def __init__(self, partition: QueuePartition[T], reader: Reader[T], wake: Wake) -> None:
        self._partition = partition
        self._reader = reader
        self.origin = Origin(reader.group)
        self._wake = self.on_repartitioned = wake
        self._descriptor: int | None = None
        self._local = reader if isinstance(reader, LocalReader) else None

    def bound(self, partitions: int, end: int | None) -> None:
        if self._local is not None:
            self._local._bound(partitions, end)

    def _is_full(self, max_items: int) -> bool:
        """Whether that many are ready. It claims none."""
        try:
            return bool(self._local and self._local._peek(max_items))
        except Repartitioned:  # The poll that follows meets it too.
            return False

    def is_locked(self) -> bool:
        with suppress(Error):  # The call that follows meets it too.
            return isinstance(inner := self._partition.inner, LocalInternals) and inner.is_locked()
        return False

    def wait_for_lock(self, timeout: float | None) -> None:
        if self._local is not None and not self._local.closed:
            with stall_timeout(timeout):
                self._partition.lag(self._local.group)

    def _poll(self, max_items: int) -> Batch[T] | None:
        local, self.lock_error = self._local, None
        try:
            batch = local._poll(max_items, None, True) if local else self._reader._poll(max_items)
            if batch:
                return batch
        except Stalled as error:
            self.lock_error = error
        except Repartitioned:
            self.on_repartitioned()
            return None
        except Error as error:
            self._partition.explain(error)
            raise
        self._wake_when_ready()
        return None

    def _wake_when_ready(self) -> None:
        if self._descriptor is None:
            self._descriptor = self._reader.fileno()
        self._partition.watcher.watch(self._descriptor, self._wake)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            self._partition.watcher.forget(descriptor)
        self._reader.close()


class _Run(Generic[T]):
    def __init__(self, partition: QueuePartition[T], batch: Batch[T], origin: Origin) -> None:
        self._partition = partition
        self._origin = origin
        self._batch = batch

    def __len__(self) -> int:
        return len(self._batch)

    def __iter__(self) -> Iterator[Event[T]]:
        return map(self._partition.event, self._batch, repeat(self._origin))

    @property
    def values(self) -> Sequence[T]:
        try:
            if not self._partition.untyped:
                return self._batch.values
        except DecodeError:
            pass
        return [event.value for event in self]  # An event's error says which it is.


class _QueueReader(_QueueCursor[T], ReadCursor[T]):
    """It never prefetches, since each commit has to reach the queue's ledger by itself."""

    _left_of_turn = 0

    def __init__(self, partition: QueuePartition[T], reader: Reader[T], wake: Wake) -> None:
        super().__init__(partition, reader, wake)
        self._held: list[range] = []
        # Commits hold the member's lock, so they run under `stall_timeout(0)`. Entering that for
        # each one would cost as much as the commit.
        self._impatient = Context()
        self._impatient.run(stall_timeout(0).__enter__)

    def next(self, prefetch: int) -> Event[T] | None:
        if not self._left_of_turn:
            self._left_of_turn = TURN
            # Only with a backlog: to find a partition empty costs more than to change to another.
            self.keeps_turn = self._is_full(TURN)
        self._left_of_turn -= 1
        self.keeps_turn &= self._left_of_turn > 0
        if (batch := self._poll(1)) is None:
            return None
        event = self._partition.event(batch[0], self.origin)
        self._hold(event.offset, event.offset)
        return event

    def take(self, max_items: int) -> _Run[T] | None:
        if (batch := self._poll(max_items)) is None:
            return None
        offsets = sorted(batch.positions)
        if offsets[-1] - offsets[0] < len(offsets):
            self._hold(offsets[0], offsets[-1])
        else:
            for offset in offsets:
                self._hold(offset, offset)
        return _Run(self._partition, batch, self.origin)

    def _hold(self, first: int, last: int) -> None:
        held = self._held
        if held and held[-1].stop == first:
            first = held.pop().start
        held.append(range(first, last + 1))
        if last > self.reached:
            self.reached = last

    def commit(self, offset: int, spared: Set[int]) -> None:
        end = offset + 1
        first_spared = min(min(spared, default=end), end)
        self._impatient.run(self._reader.ack_up_to, first_spared)
        self._held = runs_from(first_spared, self._held)
        if first_spared < end:
            held = sorted(chain.from_iterable(self._held))
            for each in held:
                if each < end and each not in spared:
                    self._impatient.run(self._reader.ack, each)
            self._held = []
            for each in held:
                if each >= end or each in spared:
                    self._hold(each, each)

    def reject(self, event: Event[T], error: Reason) -> bool:
        if (held := runs_without(event.offset, self._held)) is None:
            return False
        message = cast("Message[T]", cast("EventOf[T]", event)._contents)
        self._impatient.run(message.reject, error)
        self._held = held
        return True

    def commit_all(self) -> None:
        if not self._reader.closed:
            try:  # noqa: SIM105 - `suppress` costs as much as the commit
                self._impatient.run(self._reader.ack_up_to, self.reached + 1)
            except LeaseLost:
                pass
            self._held.clear()

    def close(self) -> None:
        super().close()
        if held := self._held:
            self._held = []
            first, end = min(run.start for run in held), max(run.stop for run in held)
            with suppress(Error):  # Then they come again, which loses nothing.
                self._partition.drop_passed(self._reader.group, first, end)


class _QueueWorker(_QueueCursor[T], WorkCursor[T]):
    _awaits_retry = False

    def __init__(self, partition: QueuePartition[T], reader: Reader[T], wake: Wake) -> None:
        super().__init__(partition, reader, wake)
        self._poison_attempt: int | None = None
        # A server tells of a death only with the delivery, so its readers quarantine by themselves.
        if self._local is not None:
            try:
                self._look_for_poison(self._local)
            except BaseException:
                self.close()
                raise

    def poison_attempt(self) -> int | None:
        # A death gives the partition a new owner and cursor, so no poison turns up later.
        if self._poison_attempt is not None and self._local and not self.is_locked():
            self._look_for_poison(self._local)
        return self._poison_attempt

    def _look_for_poison(self, reader: LocalReader[T]) -> None:
        inner = self._partition.inner
        first = inner.pending("ready", 0, 1, reader.group)
        progress = inner.progress(first[0].position, reader.group) if first else None
        self._poison_attempt = None
        if progress and deaths(progress.failures) >= POISON_DEATHS:
            self._is_full(1)  # The queue's own five seconds start at a look.
            self._poison_attempt = progress.attempts + 1

    def claim(self) -> tuple[Event[T], Message[T]] | None:
        if (batch := self._poll(1)) is None:
            return None
        message = batch[0]
        if self._awaits_retry and self._has_overtaken(message):
            message.release()
            self._wake_when_ready()
            return None
        self._awaits_retry = False
        return self._partition.event(message, self.origin), message

    def _has_overtaken(self, message: Message[T]) -> bool:
        """A server's timer may bring a retry back a moment after our clock says that it is due."""
        first = self._partition.inner.pending("ready", 0, 1, self._reader.group)
        return bool(first) and first[0].position < message.position

    def retry_wait(self) -> float | None:
        self._awaits_retry = True
        if self.is_locked():  # What follows would wait, and the caller may be a loop.
            return _ASK_AGAIN
        inner, group = self._partition.inner, self._reader.group
        for record in inner.pending("delayed", 0, 1, group):
            progress = inner.progress(record.position, group)
            if progress is not None and progress.due is not None:
                return max((progress.due - datetime.now(UTC)).total_seconds(), 0.001)
        return None
