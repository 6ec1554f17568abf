"""Checks of users' arguments. Times come out as microseconds of Unix time."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from time import time_ns
from typing import Any, NamedTuple

from stowq._native import seconds
from stowq._queue.codec import Values
from stowq._queue.options import given, to_stored
from stowq._units import Delay, Duration, size_in_bytes

STORED_OPTIONS = (
    "max_items", "max_bytes", "max_age", "overflow", "max_item_bytes", "max_dead", "keep",
    "dedup_window", "compression", "section_bytes", "items_per_section",
)  # fmt: skip
_MAX_TEXT_BYTES = 4096
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LAST_TIME = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND


class Settings(NamedTuple):
    """What a queue is opened with."""

    values: Values
    create: bool = False
    write_buffer: int = 0
    groups: tuple[str, ...] = ()
    options: Mapping[str, int | None] = {}
    """The stored options that were not left out, in the units of `to_stored`."""


def settings(arguments: Mapping[str, Any]) -> Settings:
    """`arguments` are those of `stowq.Queue`, by name."""
    check_durability(arguments["durability"])
    if isinstance(groups := arguments["groups"], str):
        raise TypeError(f"groups must be a list of names, such as [{groups!r}]")
    for name in ("page_cache", "replay_buffer"):  # Only the Rust core has these caches.
        size_in_bytes(name, arguments[name])
    return Settings(
        Values(arguments["codec"], arguments["type"]),
        arguments["create"],
        size_in_bytes("write_buffer", arguments["write_buffer"]),
        tuple(map(group_name, groups)),
        to_stored(given({name: arguments[name] for name in STORED_OPTIONS})),
    )


def check_durability(durability: object) -> None:
    if durability not in ("disk", "process"):
        raise ValueError(f"durability must be 'disk' or 'process', not {durability!r}")


def group_name(name: object) -> str:
    """Each back end has its own rule for the characters."""
    if not isinstance(name, str):
        raise TypeError(f"a group's name must be text, not {type(name).__name__}")
    return name


class Attributes(NamedTuple):
    """What a message may have beside its value."""

    key: str | None = None
    headers: Mapping[str, str] | None = None
    due: int | None = None
    dedup_id: str | None = None


def attributes(
    key: str | None, headers: Mapping[str, str] | None, delay: Delay, dedup_id: str | None
) -> Attributes | None:
    """None if a message has none."""
    if key is None and headers is None and delay is None and dedup_id is None:
        return None
    for name, text in (("key", key), ("dedup_id", dedup_id)):
        if text is None:
            continue
        if not isinstance(text, str):
            raise TypeError(f"{name} must be text, not {type(text).__name__}")
        if (size := len(text.encode())) > _MAX_TEXT_BYTES:
            raise ValueError(f"{name} must be at most {_MAX_TEXT_BYTES} bytes, not {size}")
    if dedup_id == "":
        raise ValueError("dedup_id must not be empty")
    if headers is not None and not (
        isinstance(headers, Mapping)
        and all(isinstance(text, str) for pair in headers.items() for text in pair)
    ):
        raise TypeError("headers must be a mapping of text to text")
    return Attributes(key, headers, due_time(delay), dedup_id)


def lease_seconds(lease: Duration) -> float:
    if not (length := seconds("lease", lease)):
        raise ValueError("lease must be more than 0")
    return length


def due_time(delay: Delay) -> int | None:
    """When `delay` ends, or None if there is none or it is zero."""
    if isinstance(delay, datetime):
        return min(microseconds(delay, "delay"), _LAST_TIME)
    if delay is None or not (wait := seconds("delay", delay)):
        return None
    return min(now() + round(min(wait * 1e6, _LAST_TIME)), _LAST_TIME)


def now() -> int:
    return time_ns() // 1000


def microseconds(moment: datetime, name: str = "a time") -> int:
    if moment.utcoffset() is None:
        raise ValueError(f"{name} must be an aware datetime, such as datetime.now(UTC)")
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(time: int) -> datetime:
    return _EPOCH + min(time, _LAST_TIME) * _MICROSECOND
