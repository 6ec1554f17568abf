"""From a key to a partition. The hashes are of the key's UTF-8, so every process agrees."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeAlias

Partitioner: TypeAlias = Callable[[str, int], int]

_MASK = 0xFFFF_FFFF
# Hashing in Python costs more than the rest of a publish, and keys repeat.
_REMEMBERED_KEYS = 4096


def fnv1a(data: bytes) -> int:
    """The 32-bit FNV-1a hash, unsigned."""
    state = 0x811C9DC5
    for byte in data:
        state = (state ^ byte) * 0x01000193 & _MASK
    return state


def murmur2(data: bytes) -> int:
    """MurmurHash2 with Kafka's seed, signed as Kafka gives it."""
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
    return partial(_ask, custom, count)


def _ask(custom: Partitioner | None, count: int, key: str) -> int:
    if custom is None:
        raise ValueError(
            "this topic was made with a partitioner of your own: to publish by key, open it with "
            "the same partitioner="
        )
    index = custom(key, count)
    if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < count:
        raise ValueError(f"the partitioner gave {index!r}, not a partition from 0 to {count - 1}")
    return index
