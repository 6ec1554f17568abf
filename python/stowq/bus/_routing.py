"""Which partition an event goes to. Keys are hashed as UTF-8, so every process agrees."""

import itertools
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from stowq._native import Item
from stowq._os.waiting import FREE_THREADED

Partitioner: TypeAlias = Callable[[str, int], int]

_MASK = 0xFFFF_FFFF
# Hashing in Python costs more than the rest of a publish, and keys repeat.
_REMEMBERED_KEYS = 4096


def fnv1a(data: bytes) -> int:
    """The 32-bit FNV-1a hash of `data`, unsigned. It is a topic's default partitioner."""
    state = 0x811C9DC5
    for byte in data:
        state = (state ^ byte) * 0x01000193 & _MASK
    return state


def murmur2(data: bytes) -> int:
    """MurmurHash2 of `data` with Kafka's seed, signed as Kafka gives it."""
    factor = 0x5BD1E995
    whole = len(data) & ~3
    state = 0x9747B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * factor & _MASK
        state = (state * factor ^ (word ^ word >> 24) * factor) & _MASK
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * factor & _MASK
    state = (state ^ state >> 13) * factor & _MASK
    state ^= state >> 15
    return state - (1 << 32) if state >> 31 else state


BUILT_IN: dict[str, Partitioner] = {
    "fnv1a": lambda key, count: fnv1a(key.encode()) % count,
    "murmur2": lambda key, count: (murmur2(key.encode()) & 0x7FFF_FFFF) % count,
}


def router(name: str, custom: Partitioner | None, count: int) -> Callable[[str], int]:
    """The function that places a key among `count` partitions."""
    if name in BUILT_IN and count == 1:
        return lambda key: 0
    if name in BUILT_IN:
        return lru_cache(_REMEMBERED_KEYS)(lambda key: BUILT_IN[name](key, count))
    return partial(_route_by_custom, custom, count)


def _route_by_custom(custom: Partitioner | None, count: int, key: str) -> int:
    if custom is None:
        raise ValueError(
            "this topic was made with a partitioner of your own: to publish by key, open it with "
            "the same partitioner="
        )
    index = custom(key, count)
    if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < count:
        raise ValueError(f"the partitioner gave {index!r}, not a partition from 0 to {count - 1}")
    return index


class Part(NamedTuple):
    """What goes to one partition, and where it stood in the batch."""

    partition: int
    indexes: Sequence[int]
    values: list[Any]


class _KeyNeeded(Iterator[int]):
    """The turns of a compacted topic."""

    def __next__(self) -> int:
        raise key_needed()


def key_needed() -> ValueError:
    return ValueError(
        "a compacted topic keeps each key's newest event, so every event needs a key: pass key=, "
        "or give publish_many a stowq.Item(value, key=...)"
    )


class Routes:
    """How events are placed while a topic has `counts[-1]` partitions. It had the others before.

    One object, so that a publisher reads a count and a placement that belong together.
    """

    def __init__(
        self, name: str, custom: Partitioner | None, counts: list[int], turn: int, needs_keys: bool
    ) -> None:
        *self.earlier, self.partitions = counts
        self.needs_keys = needs_keys
        self.of_key = router(name, custom, self.partitions)
        self._routers = [router(name, custom, count) for count in self.earlier]
        self.turns: Iterator[int] = _KeyNeeded() if needs_keys else _turns(turn, self.partitions)

    def split(self, batch: list[Any], has_items: bool, turns: Sequence[int] | None) -> list[Part]:
        """Place each value by its key, or else its dedup id, or else its own or the next turn."""
        if not has_items and turns is None:
            return _round_robin(batch, self.partitions, self.turns)
        places: defaultdict[int, list[int]] = defaultdict(list)
        for index, each in enumerate(batch):
            is_item = isinstance(each, Item)
            if is_item and each.key is not None:
                place = self.of_key(each.key)
            elif self.needs_keys:
                raise key_needed()
            elif is_item and each.dedup_id is not None:
                place = _of_id(each.dedup_id, self.partitions)
            else:
                place = next(self.turns) if turns is None else turns[index]
            places[place].append(index)
        return [Part(i, indexes, [batch[n] for n in indexes]) for i, indexes in places.items()]

    def earlier_places(self, key: str | None, dedup_id: str) -> set[int]:
        """Where an event would have gone before partitions were added."""
        if key is None:
            return {_of_id(dedup_id, count) for count in self.earlier}
        return {of_key(key) for of_key in self._routers}


def _turns(first: int, partitions: int) -> Iterator[int]:
    """Every partition in turn, without end, for any number of threads."""
    turns = map(partitions.__rmod__, itertools.count(first))
    # `cycle` is faster, but without the GIL threads that share one miss turns, or crash.
    return turns if FREE_THREADED else itertools.cycle(itertools.islice(turns, partitions))


def _of_id(dedup_id: str, count: int) -> int:
    return zlib.crc32(dedup_id.encode()) % count


def _round_robin(batch: list[Any], partitions: int, turns: Iterator[int]) -> list[Part]:
    count = len(batch)
    if count < partitions:
        return [Part(next(turns), [index], [value]) for index, value in enumerate(batch)]
    # `turns` must end where one step per value would leave it, and whole rounds do not move it.
    first, *_ = itertools.islice(turns, partitions + count % partitions)
    return [
        Part((first + n) % partitions, range(n, count, partitions), batch[n::partitions])
        for n in range(partitions)
    ]
