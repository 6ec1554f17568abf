"""One publish on its way to the partitions. It says what to write, and the topic waits for that."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

from stowq._errors import DiskFull, Full, LeaseLost, TooLarge
from stowq._native import Item
from stowq.bus._causes import Attempt, Effects, Handling
from stowq.bus._event import Receipt, Receipts
from stowq.bus._partitions import Causes, Partition
from stowq.bus._routing import Part, Routes

_STORE_NOTHING = (Full, DiskFull, TooLarge, LeaseLost, TypeError, ValueError)


class Write(NamedTuple):
    part: Part
    partition: Partition[Any]
    prepared: Any


class Batch:
    """Use it in a `with`, which gives an error the `receipts` of what was stored.

    Args:
        values: They have been checked, and are given with whether any is an `Item`.
        partition: Where all of them go, or None to route each.
    """

    def __init__(
        self,
        topic: str,
        partitions: Sequence[Partition[Any]],
        values: tuple[list[Any], bool],
        partition: int | None,
        atomic: bool,
        cause: tuple[Handling, Effects] | None,
    ) -> None:
        self._values, self._has_items = values
        self.receipts = Receipts(len(self._values))
        self._topic = topic
        self._partitions = partitions
        self._partition = partition
        self._atomic = atomic
        self._cause = cause
        self._numbers: Sequence[int] = ()
        self._writing: Write | None = None

    def __enter__(self) -> Self:
        if self._cause is not None:
            handling, effects = self._cause
            self._numbers = handling.begin(effects.topic, list(map(_contents_of, self._values)))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if self._cause is not None:
            self._cause[0].end()
        if error is None:
            return
        self.note_part_stored()
        error.receipts = self.receipts  # type: ignore[attr-defined]
        if stored := sorted({partition for partition, _, _ in self.receipts.parts}):
            error.add_note(f"Events for partitions {stored} were stored: see `.receipts`.")
        if self._cause is not None:
            handling, effects = self._cause
            is_void = not stored and isinstance(error, _STORE_NOTHING)
            if not (is_void and handling.give_back(effects.topic, self._numbers)):
                every = range(len(self._values))
                handling.doubt(effects.topic, [self._attempt(every), self._attempt(self._left())])

    def _attempt(self, indexes: Sequence[int]) -> Attempt:
        contents = [_contents_of(self._values[index]) for index in indexes]
        return Attempt(contents, [self._numbers[index] for index in indexes])

    def must_look(self, routes: Routes) -> bool:
        """Whether `find_repeats` has anything to do."""
        if self._cause is not None:
            return True
        may_have_moved = bool(routes.earlier) and self._partition is None and self._has_items
        return may_have_moved and any(map(_id_of, self._values))

    def find_repeats(self, routes: Routes) -> None:
        """Give receipts to those that were stored before, and might now be routed elsewhere."""
        left = self._left()
        if self._cause is not None:
            found = self._cause[1].find(self._cause[0], routes.partitions, self._numbers)
            for index in left if found else ():
                if receipt := found.get(self._numbers[index]):
                    self._note(index, receipt)
        for index in self._left() if routes.earlier and self._partition is None else ():
            if (dedup_id := _id_of(value := self._values[index])) is not None:
                for partition in routes.earlier_places(value.key, dedup_id):
                    if (offset := self._partitions[partition].original(dedup_id)) is not None:
                        self._note(index, Receipt(partition, offset))
                        break

    def split(self, routes: Routes) -> list[Part]:
        """Place each value that has no receipt yet."""
        left = self._left()
        values = self._values if len(left) == len(self._values) else [self._values[i] for i in left]
        if self._partition is not None:
            return [Part(self._partition, left, values)] if values else []
        parts = routes.split(values, self._has_items, self._turns_of_cause(routes, left))
        if values is self._values:
            return parts
        return [part._replace(indexes=[left[i] for i in part.indexes]) for part in parts]

    def _turns_of_cause(self, routes: Routes, left: Sequence[int]) -> list[int] | None:
        """A partition for each value, should it have no key. Any handling chooses the same."""
        if self._cause is None:
            return None
        handling = self._cause[0]
        first = zlib.crc32(handling.epoch.to_bytes(8)) + handling.offset
        return [(first + self._numbers[index]) % routes.partitions for index in left]

    def writes(self, parts: list[Part], routes: Routes) -> Iterator[Write]:
        """Each is checked before the first is handed out. Answer each with `note_stored`."""
        for self._writing in [self._prepare(part, routes) for part in parts]:
            yield self._writing

    def _prepare(self, part: Part, routes: Routes) -> Write:
        partition, atomic = self._partitions[part.partition], self._atomic
        room = partition.limits.room
        if atomic and room is not None and len(part.values) > room:
            # Where the oldest are dropped, the batch's own beginning is among them.
            if not partition.limits.drops_oldest:
                raise TooLarge(
                    f"{len(part.values)} events can never fit in partition {part.partition} of "
                    f"topic {self._topic!r}, whose capacity is {room}: publish fewer at a time, or "
                    "pass atomic=False"
                )
            atomic = False
        causes = None
        if self._cause is not None:
            handling, numbers = self._cause[0], [self._numbers[index] for index in part.indexes]
            causes = Causes(handling.epoch, handling.source.name, handling.offset, numbers)
        prepared = partition.prepare(part.values, atomic, routes.partitions, causes)
        return Write(part, partition, prepared)

    def note_stored(self, offsets: Sequence[int]) -> None:
        assert self._writing is not None
        part, self._writing = self._writing.part, None
        self.receipts.parts.append((part.partition, part.indexes[: len(offsets)], offsets))

    def note_part_stored(self) -> None:
        """After a write has failed: one that is not atomic may have stored its first values."""
        if self._writing and (offsets := self._writing.partition.stored(self._writing.prepared)):
            self.note_stored(offsets)
        self._writing = None

    def _note(self, index: int, receipt: Receipt) -> None:
        self.receipts.parts.append((receipt.partition, [index], [receipt.offset]))

    def _left(self) -> Sequence[int]:
        every = range(len(self._values))
        done = {index for _, indexes, _ in self.receipts.parts for index in indexes}
        return [index for index in every if index not in done] if done else every


def _id_of(value: object) -> str | None:
    return value.dedup_id if isinstance(value, Item) else None


def _contents_of(value: object) -> tuple[str | None, object]:
    return (value.key, value.value) if isinstance(value, Item) else (None, value)
