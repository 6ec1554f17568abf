"""A topic's calls that store events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from stowq._errors import TooLarge
from stowq._native import Item, timeout_seconds
from stowq._os.waiting import Deadline
from stowq.bus._arguments import (
    checked_key,
    copied_headers,
)
from stowq.bus._batches import Part, split
from stowq.bus._event import Receipt, Receipts
from stowq.bus._topic_state import TopicState

if TYPE_CHECKING:
    from stowq._units import Duration

T = TypeVar("T")

# A named tuple's own constructor would be a tenth of the cost of a publish in memory.
_new_tuple = tuple.__new__


class TopicPublishing(TopicState[T]):
    def publish(
        self,
        value: T,
        *,
        key: str | None = None,
        partition: int | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
    ) -> Receipt:
        """Store one event: in `partition`, or in that of its `key`, or else in each in turn."""
        if self._check is not None:
            self._check(value)
        if key is None and partition is None and headers is None and timeout is None:
            index, copied, wait = next(self._turns), None, None
        else:
            index, copied, wait = self._address(key, partition, headers, timeout)
        offset = self._partitions[index].append(value, key, copied, wait)
        if self._pressure.watched:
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
    ) -> Receipt:
        """`publish` without blocking the loop."""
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
        deadline = Deadline(timeout)
        with self._batch(values, atomic) as (parts, receipts):
            for part, prepared in parts:
                offsets = self._partitions[part.partition].store(prepared, deadline.left())
                receipts._add(part.partition, part.indexes, offsets)
                self._pressure.check(part.partition)
        return receipts

    async def publish_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[Receipt]:
        """`publish_many` without blocking the loop."""
        deadline = Deadline(timeout)
        with self._batch(values, atomic) as (parts, receipts):
            for part, prepared in parts:
                partition = self._partitions[part.partition]
                offsets = await partition.store_async(prepared, deadline.left())
                receipts._add(part.partition, part.indexes, offsets)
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

    @contextmanager
    def _batch(
        self, values: Iterable[T | Item[T]], atomic: bool
    ) -> Iterator[tuple[list[tuple[Part, Any]], Receipts]]:
        self._check_open()
        parts = split(values, self._check, self.partitions, self._route, self._turns)
        prepared = [(part, self._prepare(part, atomic)) for part in parts]
        receipts = Receipts(sum(len(part.values) for part in parts))
        try:
            yield prepared, receipts
        except Exception as error:
            error.receipts = receipts  # type: ignore[attr-defined]
            if stored := [partition for partition, _, _ in receipts._parts]:
                error.add_note(f"The events for partitions {stored} were stored: see `.receipts`.")
            raise

    def _prepare(self, part: Part, atomic: bool) -> Any:
        partition = self._partitions[part.partition]
        if partition.capacity is not None and len(part.values) > partition.capacity:
            self._refresh()  # Another process may have raised it.
        options = self._options
        room = options._max_count if options._never_full else partition.capacity
        if atomic and room is not None and len(part.values) > room:
            # Where the oldest are dropped, the batch's own beginning is among them.
            if not options._drops_oldest:
                raise TooLarge(
                    f"{len(part.values)} events can never fit in partition {part.partition} of "
                    f"topic {self.name!r}, whose capacity is {room}: publish fewer at a time, or "
                    "pass atomic=False"
                )
            atomic = False
        return partition.prepare(part.values, atomic)
