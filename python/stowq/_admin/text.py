"""Text for people: stored text made fit to show, figures, and times as they are typed."""

import dataclasses
import json
import os
import re
from datetime import UTC, datetime, timedelta
from typing import Any

LAYOUT = "\n\t"
"""The control characters that text of several lines keeps."""
# Controls, line separators, overrides of the writing direction, and lone surrogates.
_UNSHOWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str, *, keep: str = "") -> str:
    """`text` with each character that could act on a display, but those in `keep`, escaped."""
    return _UNSHOWABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def shortened(text: str, limit: int) -> str:
    """`text`, or its start and an ellipsis, in at most `limit` characters."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def json_text(value: object, *, indent: int | None = None) -> str:
    """JSON that is safe to show, and leaves the letters of every language readable."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=_plain)
    return _UNSHOWABLE.sub(lambda m: m[0] if m[0] == "\n" else f"\\u{ord(m[0]):04x}", text)


def _plain(value: Any) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no form in JSON")


class Figure(str):
    """Text that a table aligns as it does numbers."""

    __slots__ = ()


def cell(value: object) -> str:
    """One safe line for `value`."""
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return visible(str(value))


def size_text(size: float) -> Figure:
    """Bytes as people read them, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return Figure(f"{size:.{0 if unit == 'B' else 1}f} {unit}")
        size /= 1024
    return Figure(f"{size:.1f} TiB")


def duration_text(seconds: float | None) -> Figure:
    """A duration in its two largest units, such as "3m05s"."""
    if seconds is None:
        return Figure("-")
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return Figure(f"{days}d{hour:02}h")
    if hours:
        return Figure(f"{hour}h{minute:02}m")
    return Figure(f"{minute}m{second:02}s" if minutes else f"{second}s")


def counted(count: int, noun: str) -> str:
    """Such as "1 message" or "2,000 messages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"\d{1,10}(?:\.\d+)?"
_PART = rf"({_NUMBER})(ms|[smhdw])"


def parse_duration(text: str) -> float:
    """The seconds in "90", "1.5h" or "2m30s"."""
    compact = text.lower().replace(" ", "")
    if re.fullmatch(_NUMBER, compact):
        return float(compact)
    if not re.fullmatch(f"(?:{_PART})+", compact):
        raise ValueError(f"{text!r} is not a duration such as 30s, 5m, 1.5h or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, compact))


def parse_deadline(text: str) -> float | datetime:
    """An ISO 8601 time with its zone, or the seconds of a duration."""
    try:
        return parse_duration(text)
    except ValueError:
        if not re.match(r"\d{4}-\d\d-", text):
            raise ValueError(
                f"{text!r} is not a duration such as 5m, or a time such as 2030-01-31T03:00Z"
            ) from None
    return parse_moment(text)


def parse_moment(text: str) -> datetime:
    """An ISO 8601 time with its zone, or a duration with its unit, meaning that long ago."""
    try:
        if re.fullmatch(f"(?:{_PART})+", text.lower()):
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time such as 2030-01-31T03:00Z, or 2h for two hours ago"
        ) from None
    if moment.tzinfo is None:
        raise ValueError(
            f"{text!r} has no time zone: write it as {moment:%Y-%m-%dT%H:%M:%S}Z for UTC"
        )
    return moment
