"""Which partition an event goes to. Keys are hashed as UTF-8, so every process agrees."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from stowq._native import Item
from stowq.bus._arguments import TypeCheck, check_item, checked_key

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


def split(
    values: Iterable[Any],
    check: TypeCheck | None,
    partitions: int,
    route: Callable[[str], int],
    turns: Iterator[int],
) -> list[Part]:
    """Check every value, and place it by its key or else by the next of `turns`."""
    if isinstance(values, str | bytes | Mapping):
        raise TypeError(f"publish_many takes a list of values, not one {type(values).__name__}")
    batch = values if type(values) is list else list(values)
    if Item not in set(map(type, batch)):
        if check is not None:
            for value in batch:
                check(value)
        return _round_robin(batch, partitions, turns)
    places: defaultdict[int, list[int]] = defaultdict(list)
    for index, each in enumerate(batch):
        value, key = each, None
        if isinstance(each, Item):
            check_item(each)
            value, key = each.value, each.key
        if check is not None:
            check(value)
        places[next(turns) if key is None else route(checked_key(key))].append(index)
    return [Part(i, indexes, [batch[n] for n in indexes]) for i, indexes in places.items()]


def _round_robin(batch: list[Any], partitions: int, turns: Iterator[int]) -> list[Part]:
    count = len(batch)
    if count < partitions:
        return [Part(next(turns), [index], [value]) for index, value in enumerate(batch)]
    # `turns` must end where one step per value would leave it, and whole rounds do not move it.
    first, *_ = islice(turns, partitions + count % partitions)
    return [
        Part((first + n) % partitions, range(n, count, partitions), batch[n::partitions])
        for n in range(partitions)
    ]
