"""A task as a worker sees it: a function, and the options for running it."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from stowq._native import Retry, seconds
from stowq._units import Duration, whole_number
from stowq.tasks._signature import signature_of
from stowq.tasks._store.ids import checked_queue

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_UNIT = "s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"
_RATE = re.compile(rf"\s*({_NUMBER})\s*(?:/|per\s)\s*({_NUMBER})?\s*({_UNIT})\s*")
_SECONDS_BY_INITIAL = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
# Each start within the period is remembered, in eight bytes.
_MAX_COUNT = 10_000_000


class TaskDefinition:
    """The checked options of `Tasks.task`. A `Task` is one that can also be enqueued."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str,
        queue: str,
        retry: Retry,
        timeout: Duration | None,
        rate_limit: str | None,
        concurrency: int | None,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f"a task's name must be printable text, not {name!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{name} is a generator, so calling it would run none of its code")
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be such as stowq.Retry(attempts=3), not {retry!r}")
        self.function = function
        """The function itself."""
        self.name = name
        """The name by which workers know the task."""
        self.queue = checked_queue(queue)
        """The queue of its jobs, unless `using` chooses another."""
        self.retry = retry
        """How often a job is attempted, and how long it waits in between."""
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        """The seconds that one attempt may take, or None."""
        if self.timeout == 0:
            raise ValueError("timeout must be above 0, or None for no limit")
        self.rate_limit = rate_limit
        """The limit on its starts over all workers, such as "100/s", or None."""
        self.concurrency = None if concurrency is None else at_least_one("concurrency", concurrency)
        """The limit on its running jobs over all workers, or None."""
        self.rate = None if rate_limit is None else _parse_rate(rate_limit)
        self.attempts = retry.attempts
        self.is_async = inspect.iscoroutinefunction(function)
        self.signature = signature_of(name, function)


def at_least_one(name: str, value: object) -> int:
    if (number := whole_number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return number


def _parse_rate(text: str) -> tuple[int, float]:
    """So many starts in so many seconds."""
    advice = "rate_limit must be a count and a period, such as '100/s', '30/m' or '5/10s'"
    if not isinstance(text, str):
        raise TypeError(f"{advice}, not {text!r}")
    if not (match := _RATE.fullmatch(text.lower())):
        raise ValueError(f"{advice}, not {text!r}")
    count, period = float(match[1]), float(match[2] or 1) * _SECONDS_BY_INITIAL[match[3][0]]
    if not 0 < count <= _MAX_COUNT or not period:
        raise ValueError(
            f"rate_limit needs a period, and a count above 0 and up to {_MAX_COUNT:,}: {text!r}"
        )
    return (int(count), period) if count.is_integer() else (1, period / count)
