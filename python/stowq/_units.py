"""Durations, places, rates and sizes as users write them."""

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
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
    )
    for unit in units.split()
}
# A limit remembers each start within its period.
_MAX_RATE_COUNT = 10_000_000
_MAX_RATE_DAYS = 10_000_000  # So that a period in microseconds fits into 64 bits.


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


def rate(name: str, text: object) -> tuple[int, float]:
    """The count and the seconds in text such as "100/s" or "5/10m"."""
    advice = f"{name} must be a count and a period, such as '100/s', '30/m' or '5/10s'"
    if not isinstance(text, str):
        raise TypeError(f"{advice}, not {text!r}")
    # No regular expression, since importing `re` would slow down `import stowq`.
    starts, _, span = " ".join(text.lower().split()).replace("per ", "/").partition("/")
    unit = span.lstrip("0123456789. ")
    numbers = starts.strip(), span.removesuffix(unit).strip() or "1"
    if unit not in _SECONDS or not all(map(_is_decimal, numbers)):
        raise ValueError(f"{advice}, not {text!r}")
    count, period = float(numbers[0]), float(numbers[1]) * _SECONDS[unit]
    if not 0 < count <= _MAX_RATE_COUNT or not period:
        raise ValueError(
            f"{name} needs a period, and a count above 0 and up to {_MAX_RATE_COUNT:,}: {text!r}"
        )
    if not count.is_integer():
        count, period = 1, period / count
    if period > _MAX_RATE_DAYS * 86_400:
        raise ValueError(f"{name} must allow a start within {_MAX_RATE_DAYS:,} days: {text!r}")
    return int(count), period


def _is_decimal(text: str) -> bool:
    return text.isascii() and all(part.isdigit() for part in text.split(".", 1))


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
