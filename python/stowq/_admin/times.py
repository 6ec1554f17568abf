"""Durations and moments as people type them."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta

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
