"""Stored text as a page gets it: bounded, and with nothing that could act on a display."""

from collections.abc import Mapping, Sequence
from typing import Any

from stowq._admin.text import LAYOUT, shortened, visible
from stowq._reports import Failure

MOST_EDITED = 256 * 1024
_LONGEST_LINE = 1024
_MOST_FAILURES = 20


def line(text: str | None) -> str | None:
    return text and visible(shortened(text, _LONGEST_LINE))


def block(text: str) -> str:
    return visible(shortened(text, MOST_EDITED), keep=LAYOUT)


def term(text: str | None) -> dict[str, str | None] | None:
    """A name that the page both shows and searches for, which takes it unescaped."""
    return {"shown": line(text), "exact": text[:_LONGEST_LINE]} if text else None


def pairs(headers: Mapping[str, str]) -> list[list[str | None]]:
    return [[line(name), line(text)] for name, text in headers.items()]


def last_failures(failures: Sequence[Failure]) -> list[dict[str, Any]]:
    """Newest first."""
    return [
        {"number": number, "time": each.time, "text": block(each.traceback or each.error)}
        for number, each in reversed(list(enumerate(failures, start=1))[-_MOST_FAILURES:])
    ]
