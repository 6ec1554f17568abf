"""A topic's options: as users give them, as they are stored, and as limits of a partition."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from stowq._backend.bus import ID, Catalog, Settings
from stowq._native import seconds
from stowq._queue import options as queue_options
from stowq._queue.options import Overflow
from stowq._units import Duration, size_in_bytes, whole_number
from stowq.bus._arguments import one_of, positive
from stowq.bus._layout import GROWING, GROWTHS
from stowq.bus._routing import BUILT_IN

Ordering: TypeAlias = Literal["key", "partition", "none"]

# A durable partition costs every process that opens it several descriptors.
MAX_PARTITIONS = 1024
MADE = "made"
"""Set once every partition exists. From then on a missing one is an error, and is not made anew."""
_DAY = 86_400
# A queue's own bounds. They are checked here, so that no topic stores what its queues refuse.
_LEAST_BYTES = 64_000
_HIGHEST_LEVEL = 22
_DEDUP_WINDOW = 300.0
_KEEP_FOR_REPLAY = 7 * _DAY
KEEP_FOR_EVER = 100 * 365 * _DAY


@dataclass(frozen=True, slots=True, kw_only=True)
class Retention:
    """Each partition keeps at most `count` events, none older than `age`, read or not."""

    count: int | None = None
    age: Duration | None = None

    def __post_init__(self) -> None:
        if self.count is None and self.age is None:
            raise ValueError("Retention needs a count, an age or both")
        if self.count is not None:
            positive("count", self.count)
        if self.age is not None:
            object.__setattr__(self, "age", seconds("age", self.age))
            if not self.age:
                raise ValueError("age must be more than 0")


@dataclass(frozen=True, slots=True, kw_only=True)
class Backpressure:
    """When the monitor's listeners are called.

    `high` and `low` are fractions of a partition's capacity. A group that is more than `lag`
    events behind on a partition is slow, and `slow_consumer` says what is done about it.
    """

    high: float = 0.8
    low: float = 0.3
    lag: int | None = None
    slow_consumer: Literal["ignore", "warn", "advance"] = "warn"

    def __post_init__(self) -> None:
        if not all(isinstance(mark, int | float) for mark in (self.low, self.high)):
            raise TypeError(f"low and high must be numbers, not {self.low!r}, {self.high!r}")
        if not 0 <= self.low < self.high <= 1:
            raise ValueError(f"watermarks need 0 <= low < high <= 1, not {self.low}, {self.high}")
        one_of("slow_consumer", self.slow_consumer, ("ignore", "warn", "advance"))
        if self.lag is not None:
            positive("lag", self.lag)
        elif self.slow_consumer == "advance":
            raise ValueError("slow_consumer='advance' needs the lag= at which a group is slow")


@dataclass(frozen=True, slots=True, kw_only=True)
class TopicOptions:
    """A topic's stored options, as in `Bus.topic`. `partitioner` is "custom" for a function."""

    partitions: int = 1
    partitioner: str = "fnv1a"
    max_dead: int | None = None
    capacity: int | None = None
    overflow: Overflow = "block"
    retention: Retention | None = None
    ordering: Ordering = "key"
    backpressure: Backpressure = field(default_factory=Backpressure)
    keep: float | None = None
    max_bytes: int | None = None
    compression: int | None = None
    compact: bool = False
    dedup_window: float = _DEDUP_WINDOW

    def __post_init__(self) -> None:
        skips = self.overflow == "drop_oldest" or self.backpressure.slow_consumer == "advance"
        if self.compact and (self.retention is not None or skips):
            raise ValueError(
                "a compacted topic keeps each key's newest event for ever, so it can have no "
                "retention, no overflow='drop_oldest' and no slow_consumer='advance': remove keys "
                "with topic.delete(key)"
            )


class Limits(NamedTuple):
    """What a topic's options ask of each of its partitions."""

    capacity: int | None
    overflow: Overflow
    max_dead: int | None
    max_count: int | None
    max_age: float | None
    keep: float | None = None
    max_bytes: int | None = None
    compression: int | None = None
    compact: bool = False
    dedup_window: float = _DEDUP_WINDOW

    @classmethod
    def of(cls, options: TopicOptions) -> Limits:
        kept = options.retention
        age = None if kept is None or kept.age is None else seconds("age", kept.age)
        count = None if kept is None else kept.count
        room = options.capacity, options.overflow, options.max_dead, count, age
        on_disk = options.keep, options.max_bytes, options.compression
        return cls(*room, *on_disk, options.compact, options.dedup_window)

    @property
    def room(self) -> int | None:
        """The most uncommitted events that a partition holds."""
        return min(filter(None, (self.capacity, self.max_count)), default=None)

    @property
    def drops_oldest(self) -> bool:
        """Retention by count does so too, if it applies before the capacity is reached."""
        is_never_full = self.max_count is not None and self.max_count == self.room
        return is_never_full or self.overflow == "drop_oldest"

    @property
    def kept_for(self) -> float:
        """Seconds for which a committed event stays. Without `keep`, the retention decides."""
        if self.keep is not None:
            return min(self.keep, self.max_age or self.keep)
        return self.max_age or (KEEP_FOR_EVER if self.max_count else _KEEP_FOR_REPLAY)

    def as_queue_options(self) -> dict[str, Any]:
        """What `BusStorage.set_limits` takes."""
        return {
            "max_items": self.room,
            "overflow": "drop_oldest" if self.drops_oldest else self.overflow,
            "max_age": self.max_age,
            "max_dead": self.max_dead,
            "keep": self.kept_for,
            "max_bytes": self.max_bytes,
            "compression": self.compression,
            "_keep_items": self.room if self.drops_oldest else self.max_count,
            "_retry_room": self.room,
            "dedup_window": self.dedup_window,
        } | ({"_compact": 1} if self.compact else {})


def settings_of_queue(stored: Mapping[str, int | None]) -> dict[str, Any]:
    """The inverse of `as_queue_options`: settings that leave a queue's options as `stored`."""
    limits, count = queue_options.from_stored(stored), stored.get("_keep_items")
    settings = {"capacity": limits["max_items"], "max_dead": limits["max_dead"]}
    settings |= {name: limits[name] for name in ("max_bytes", "compression")}
    settings["compact"] = bool(stored.get("_compact")) or None
    if limits["dedup_window"] != _DEDUP_WINDOW:
        settings["dedup_window"] = limits["dedup_window"]
    if limits["keep"] not in (limits["max_age"], _KEEP_FOR_REPLAY, KEEP_FOR_EVER):
        # A queue that was never given its limits has a `keep` of 0 too.
        settings["keep"] = limits["keep"] or None
    if limits["overflow"] != "drop_oldest":
        settings["overflow"] = "reject" if limits["overflow"] == "reject" else None
    elif count is None or limits["keep"] == _KEEP_FOR_REPLAY:
        settings["overflow"], count = "drop_oldest", None
    else:
        settings["capacity"] = None
    if count is not None or limits["max_age"] is not None:
        settings["retention"] = {"count": count, "age": limits["max_age"]}
    return {name: value for name, value in settings.items() if value is not None}


def _partitions(name: str, value: object) -> int:
    count = positive(name, value)
    if count > MAX_PARTITIONS:
        raise ValueError(f"a topic has at most {MAX_PARTITIONS} partitions, not {count}")
    return count


def _partitioner(name: str, value: object) -> str:
    return "custom" if callable(value) else one_of(name, value, BUILT_IN)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def _span(name: str, value: Any) -> float:
    return min(seconds(name, value), KEEP_FOR_EVER)


def _max_bytes(name: str, value: object) -> int:
    if (size := size_in_bytes(name, value)) < _LEAST_BYTES:
        raise ValueError(f"{name} must be at least 64KB, to hold a partition's own files")
    return size


def _compression(name: str, value: object) -> int:
    if not 1 <= (level := whole_number(name, value)) <= _HIGHEST_LEVEL:
        raise ValueError(f"{name} must be a zstd level from 1 to {_HIGHEST_LEVEL}, not {level}")
    return level


def _fields(kind: type[Retention | Backpressure], name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a stowq.{kind.__name__}, not {type(value).__name__}")
    return asdict(value)


_CONVERTERS: dict[str, Callable[[str, Any], object]] = {
    "partitions": _partitions,
    "partitioner": _partitioner,
    "max_dead": whole_number,
    "capacity": positive,
    "overflow": partial(one_of, choices=get_args(Overflow)),
    "retention": partial(_fields, Retention),
    "ordering": partial(one_of, choices=get_args(Ordering)),
    "backpressure": partial(_fields, Backpressure),
    "keep": _span,
    "max_bytes": _max_bytes,
    "compression": _compression,
    "compact": _flag,
    "dedup_window": _span,
}


def to_stored(options: Mapping[str, object]) -> dict[str, Any]:
    """`options`, checked, as plain data."""
    for name in options.keys() - _CONVERTERS.keys():
        raise TypeError(f"{name!r} is not an option of a topic; those are {', '.join(_CONVERTERS)}")
    return {
        name: None if value is None else _CONVERTERS[name](name, value)
        for name, value in options.items()
    }


def from_stored(stored: Settings) -> TopicOptions:
    own = MADE, ID, GROWING, GROWTHS
    options = {name: value for name, value in stored.items() if name not in own}
    for name, kind in (("retention", Retention), ("backpressure", Backpressure)):
        if name in options:
            options[name] = kind(**options[name])
    return TopicOptions(**options)


def check_fixed(topic: str, stored: Settings, given: Settings) -> None:
    """An earlier count of partitions is right too, so that a program may start after a growth."""
    if given.get("partitioner", stored["partitioner"]) != stored["partitioner"]:
        raise ValueError(
            f"topic {topic!r} has partitioner={stored['partitioner']!r}, not "
            f"{given['partitioner']!r}. That is fixed, since it decides where each key lives: "
            "leave it out, or make a new topic"
        )
    has, wanted = stored["partitions"], given.get("partitions", stored["partitions"])
    if wanted not in (has, stored.get(GROWING, has), *map(len, stored.get(GROWTHS, ()))):
        way_out = "or make a new topic, since none can be removed"
        if wanted > has:
            way_out = f"or add some with topic.configure(partitions={wanted})"
        raise ValueError(
            f"topic {topic!r} has partitions={has}, not {wanted}: leave it out, {way_out}"
        )


def draft(catalog: Catalog, topic: str, known: Settings, given: Settings) -> Settings:
    """The settings to open a topic with. A new one's replace those of an attempt that failed."""

    def change(stored: Settings | None) -> Settings:
        if stored is not None and MADE in stored:
            return stored
        own = stored or {ID: os.urandom(6).hex()}
        return {"partitions": 1, "partitioner": "fnv1a", **own, **given}

    settings = known if MADE in known else catalog.update_topic(topic, change)
    check_fixed(topic, settings, given)
    return settings


def made(topic: str, drafted: Settings, stored: Settings | None) -> Settings:
    """The settings once the `drafted` partitions exist, unless another process drafted others."""
    check_fixed(topic, stored or drafted, drafted)
    return {**(stored or drafted), MADE: True}


def merged(topic: str, stored: Settings, given: Settings, holds_events: bool) -> Settings:
    """`stored` with what `given` is the first to set. It never changes a live topic's limits."""
    check_fixed(topic, stored, given)
    given = {name: value for name, value in given.items() if name != "partitions"}
    for name, value in given.items():
        if name in stored and stored[name] != value:
            raise ValueError(
                f"topic {topic!r} has {name}={stored[name]!r}, not {value!r}: leave it out, or "
                f"change it with topic.configure({name}=...)"
            )
        if name not in stored and holds_events and _can_drop(name, value, stored):
            raise ValueError(
                f"topic {topic!r} holds events that {name}={value!r} could drop: if that is meant, "
                f"set it with topic.configure({name}=...)"
            )
    return {**stored, **given}


def _can_drop(name: str, value: Any, stored: Settings) -> bool:
    if name == "backpressure":
        return bool(value["slow_consumer"] == "advance")
    if name == "capacity":
        return stored.get("overflow") == "drop_oldest"
    if name == "compact":
        return bool(value)
    if name == "keep":
        return bool(value < Limits.of(from_stored(stored)).kept_for)
    return name in ("retention", "max_dead", "max_bytes") or value == "drop_oldest"
