"""Durations, places and sizes as users write them."""

from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from datetime import datetime, timedelta
else:  # Importing them would take a twentieth of a short script's time.
    datetime = timedelta = object

Duration: TypeAlias = float | timedelta
Delay: TypeAlias = Duration | datetime | None
Place: TypeAlias = int | datetime | Literal["earliest", "latest"]
Size: TypeAlias = int | str

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def whole_number(name: str, value: object) -> int:
    """`value`, if it is an integer from zero up."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 0 <= value < 2**63:
        raise ValueError(f"{name} must be from 0 to 2**63 - 1, not {value}")
    return value


def size_in_bytes(name: str, value: object) -> int:
    """The bytes in `value`: an integer, or text such as "200MB" or "1.5 GiB"."""
    if not isinstance(value, str):
        return whole_number(name, value)
    text = value.strip().lower()
    number = text.rstrip("bikmgt")
    try:
        size = int(float(number) * _UNITS[text[len(number) :]])
    except (KeyError, ValueError, OverflowError):
        raise ValueError(
            f"{name} must be a size such as '200MB' or '64MiB', not {value!r}"
        ) from None
    return whole_number(name, size)


def checked_place(name: str, place: Place) -> Place:
    """`place`, if it is a position, an aware time, "earliest" or "latest"."""
    if isinstance(place, str):
        if place not in ("earliest", "latest"):
            raise ValueError(f"{name} must be 'earliest' or 'latest' if it is text, not {place!r}")
    elif not hasattr(place, "utcoffset"):
        whole_number(name, place)
    elif place.utcoffset() is None:
        raise ValueError(f"{name} needs an aware datetime: give a time zone, as in now(UTC)")
    return place
