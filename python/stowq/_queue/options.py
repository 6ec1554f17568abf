"""The options that are stored with a queue, between users' units and the core's integers."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from stowq._errors import Closed, Error
from stowq._native import Internals, seconds
from stowq._units import size_in_bytes, whole_number

Durability: TypeAlias = Literal["disk", "process"]
"""What a write outlives once it has returned: "disk" a power cut, "process" a crash."""
Overflow: TypeAlias = Literal["block", "reject", "drop_oldest"]

_OVERFLOWS = get_args(Overflow)
_MICROSECONDS = 1_000_000


class _DefaultText(str):
    __slots__ = ()


class _DefaultNumber(int):
    __slots__ = ()


def default(value: str | int) -> Any:
    """Equal to `value`, but marked as left out, which for a stored option means "as stored"."""
    return _DefaultText(value) if isinstance(value, str) else _DefaultNumber(value)


def given(options: Mapping[str, object]) -> dict[str, object]:
    """The options that the caller did not leave out."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and not isinstance(value, _DefaultText | _DefaultNumber)
    }


def _duration(name: str, value: Any) -> int:
    return round(seconds(name, value) * _MICROSECONDS)


def _overflow(name: str, value: object) -> int:
    if value not in _OVERFLOWS:
        raise ValueError(f"{name} must be one of {_OVERFLOWS}, not {value!r}")
    return _OVERFLOWS.index(value)


_CONVERTERS: dict[str, Callable[[str, object], int]] = {
    "max_items": whole_number,
    "max_bytes": size_in_bytes,
    "max_age": _duration,
    "overflow": _overflow,
    "max_item_bytes": size_in_bytes,
    "max_dead": whole_number,
    "keep": _duration,
    "dedup_window": _duration,
    "compression": whole_number,
    "section_bytes": size_in_bytes,
    "items_per_section": whole_number,
    "_keep_items": whole_number,
    "_floor": whole_number,
    "_retry_room": whole_number,
    "_kinds": whole_number,
    "_compact": whole_number,
}


def to_stored(options: Mapping[str, object]) -> dict[str, int | None]:
    """`options` in the core's units. The core checks their ranges."""
    for name in options.keys() - _CONVERTERS.keys():
        known = ", ".join(name for name in _CONVERTERS if not name.startswith("_"))
        raise TypeError(f"{name!r} is not a stored option; those are {known}")
    return {
        name: None if value is None else _CONVERTERS[name](name, value)
        for name, value in options.items()
    }


def from_stored(stored: Mapping[str, int | None]) -> dict[str, Any]:
    """The public options in users' units: seconds, bytes and names."""

    def restore(name: str, value: int) -> object:
        if _CONVERTERS[name] is _duration:
            return value / _MICROSECONDS
        return _OVERFLOWS[value] if name == "overflow" else value

    return {
        name: None if value is None else restore(name, value)
        for name, value in stored.items()
        if not name.startswith("_")
    }


def blocks_when_full(queue: Internals[Any]) -> bool:
    """Whether a write that has found `queue` full is to wait."""
    try:
        return queue.options()["overflow"] == _OVERFLOWS.index("block")
    except Error as error:
        # Raising it would hide that other writes were stored. After a close, the next try raises.
        return isinstance(error, Closed)
