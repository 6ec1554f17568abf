"""Stored text, made fit to show."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from datetime import datetime
from typing import Any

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
