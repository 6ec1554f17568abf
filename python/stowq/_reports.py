"""What a queue reports about itself."""

from dataclasses import dataclass
from datetime import datetime
from traceback import format_exception, format_tb
from types import TracebackType
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """One group's view of a queue."""

    ready: int
    """Messages that wait for a reader, those held back by their key or a limit included."""
    delayed: int
    """Messages whose delay or retry is not yet due."""
    in_flight: int
    """Messages that a reader holds."""
    dead: int
    """Dead letters."""
    dropped: int
    """Messages and dead letters that a limit has dropped, ever."""
    oldest_age: float | None
    """Seconds that the oldest ready message has waited, or None when none is ready."""
    disk_bytes: int
    """The size of the whole queue."""
    paused: bool
    """Whether delivery to the group is paused."""
    enqueued: int
    """Messages stored in the queue, ever."""
    acked: int
    """Messages that the group has acked, ever."""
    dead_lettered: int
    """Times that a message of the group became a dead letter, ever."""
    torn_tails: int
    """Unconfirmed writes that recovery has cut, ever."""
    expired: int
    """Messages that expired before the group got them, ever."""
    floor: int
    """The group's lowest position that is neither settled nor dead, or else `tip`."""
    next: int
    """The group's lowest position that waits for its first attempt, or else `tip`."""
    tip: int
    """The position that the next message will get."""


@dataclass(frozen=True, slots=True)
class TenantStats:
    """One tenant's part of a group's counts. Each is as in `Stats`."""

    ready: int
    delayed: int
    in_flight: int
    oldest_age: float | None


@dataclass(frozen=True, slots=True)
class Failure:
    """One failed attempt."""

    time: datetime
    error: str
    traceback: str | None


@dataclass(frozen=True, slots=True)
class Progress:
    """Where one message stands in one group. "settled" is acked, cancelled or dropped."""

    state: Literal["ready", "delayed", "held", "dead", "settled"]
    attempts: int
    due: datetime | None
    failures: list[Failure]


@dataclass(frozen=True, slots=True)
class Holding:
    """A run of consecutive messages that one process holds.

    `pid` is as that process sees it, or 0 for a loan to a worker that pulls over HTTP.
    """

    position: int
    count: int
    attempt: int
    seat: int
    pid: int
    since: datetime


def describe(error: object) -> tuple[str, str | None]:
    """The error text and traceback to record for what was given to `nack` or `reject`."""
    if error is None:
        return "no reason was given", None
    if isinstance(error, str):
        return error, None
    if not isinstance(error, BaseException):
        raise TypeError(f"error must be an exception or text, not {type(error).__name__}")
    headline = _headline(error)
    try:
        return headline, "".join(format_exception(error))
    except BaseException:
        frames = "".join(format_tb(_traceback(error)))
        return headline, f"Traceback (most recent call last):\n{frames}{headline}\n"


class UnprintableError(Exception):
    """Stands in a log record for an exception that raises when it is described."""


def exc_info(
    error: BaseException,
) -> tuple[type[BaseException], BaseException, TracebackType | None]:
    """`error` for a log call's `exc_info`, or a stand-in with its traceback if it cannot be shown.

    A tuple, because logging ignores an exception that is false, as one with a length of 0 is.
    """
    traceback = _traceback(error)
    try:
        str(error), repr(error), format_exception(error)
    except BaseException:
        error = UnprintableError(_headline(error)).with_traceback(traceback)
    return type(error), error, traceback


def _headline(error: BaseException) -> str:
    name = type(error).__name__
    try:
        text = str.__str__(str(error))  # `__str__` may return a subclass of its own
    except BaseException:
        text = "<unprintable>"
    # A file name that is not UTF-8 has lone surrogates, which no store or log can encode.
    return f"{name}: {text.encode(errors='backslashreplace').decode()}" if text else name


def _traceback(error: BaseException) -> TracebackType | None:
    # Past any `__getattribute__` or property of the exception's own.
    traceback: TracebackType | None = vars(BaseException)["__traceback__"].__get__(error)
    return traceback
