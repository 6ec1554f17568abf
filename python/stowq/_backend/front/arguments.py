"""Checks of users' arguments. Times come out as microseconds of Unix time."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from time import time_ns
from typing import Any, NamedTuple

from stowq._native import Item, seconds
from stowq._queue.codec import Values
from stowq._queue.options import given, to_stored
from stowq._units import Delay, Duration, size_in_bytes

STORED_OPTIONS = (
    "max_items", "max_bytes", "max_age", "overflow", "max_item_bytes", "max_dead", "keep",
    "dedup_window", "compression", "section_bytes", "items_per_section",
)  # fmt: skip
PRIORITIES = range(-100, 101)
_MAX_TEXT_BYTES = 4096
_MAX_TENANT_BYTES = 1024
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
    priority: int = 0
    tenant: str | None = None
    expires: int | None = None


def attributes(
    key: str | None,
    headers: Mapping[str, str] | None,
    delay: Delay,
    dedup_id: str | None,
    priority: int = 0,
    tenant: str | None = None,
    expires: Delay = None,
) -> Attributes | None:
    """None if a message has none."""
    is_plain = key is None and headers is None and delay is None and dedup_id is None
    if is_plain and tenant is None and expires is None and type(priority) is int and not priority:
        return None
    if key is not None:
        _check_text("key", key, _MAX_TEXT_BYTES, may_be_empty=True)
    if dedup_id is not None:
        _check_text("dedup_id", dedup_id, _MAX_TEXT_BYTES)
    if tenant is not None:
        _check_text("tenant", tenant, _MAX_TENANT_BYTES)
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise TypeError(f"priority must be an integer, not {type(priority).__name__}")
    if priority not in PRIORITIES:
        raise ValueError(f"priority must be from -100 to 100, not {priority}")
    if headers is not None and not (
        isinstance(headers, Mapping)
        and all(isinstance(text, str) for pair in headers.items() for text in pair)
    ):
        raise TypeError("headers must be a mapping of text to text")
    expiry = None if expires is None else _end_of("expires", expires)
    return Attributes(key, headers, due_time(delay), dedup_id, int(priority), tenant, expiry)


def options_of(
    item: Item[Any],
) -> tuple[str | None, Mapping[str, str] | None, Delay, str | None, int, str | None, Delay]:
    """The arguments for `attributes`."""
    return (
        item.key,
        item.headers,
        item.delay,
        item.dedup_id,
        item.priority,
        item.tenant,
        item.expires,
    )


def _check_text(name: str, text: object, max_bytes: int, *, may_be_empty: bool = False) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be text, not {type(text).__name__}")
    if (size := len(text.encode())) > max_bytes:
        raise ValueError(f"{name} must be at most {max_bytes} bytes, not {size}")
    if not text and not may_be_empty:
        raise ValueError(f"{name} must not be empty")


def lease_seconds(lease: Duration) -> float:
    if not (length := seconds("lease", lease)):
        raise ValueError("lease must be more than 0")
    return length


def due_time(delay: Delay) -> int | None:
    """When `delay` ends, or None if there is none or it is zero."""
    if delay is None or not (isinstance(delay, datetime) or seconds("delay", delay)):
        return None
    return _end_of("delay", delay)


def _end_of(name: str, span: Duration | datetime) -> int:
    if isinstance(span, datetime):
        return min(microseconds(span, name), _LAST_TIME)
    return min(now() + round(min(seconds(name, span) * 1e6, _LAST_TIME)), _LAST_TIME)


def now() -> int:
    return time_ns() // 1000


def microseconds(moment: datetime, name: str = "a time") -> int:
    if moment.utcoffset() is None:
        raise ValueError(f"{name} must be an aware datetime, such as datetime.now(UTC)")
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(time: int) -> datetime:
    return _EPOCH + min(time, _LAST_TIME) * _MICROSECOND
