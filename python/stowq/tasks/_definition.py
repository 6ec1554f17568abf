"""A task as a worker sees it: a function, and the options for running it."""

import inspect
from collections.abc import Callable
from typing import Any

from stowq._native import Retry, seconds
from stowq._units import Duration, rate, whole_number
from stowq.tasks._signature import signature_of
from stowq.tasks._store.ids import checked_queue

_MAX_PRIORITY = 100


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
        priority: int = 0,
        tenant_rate_limit: str | None = None,
        tenant_concurrency: int | None = None,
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
        self.priority = checked_priority(priority)
        """The priority of its jobs, unless `using` chooses another. Higher goes first."""
        self.tenant_rate_limit = tenant_rate_limit
        """The limit on its starts for each tenant, over all workers, or None."""
        if tenant_concurrency is not None:
            at_least_one("tenant_concurrency", tenant_concurrency)
        self.tenant_concurrency = tenant_concurrency
        """The limit on its running jobs for each tenant, over all workers, or None."""
        self.rate = None if rate_limit is None else rate("rate_limit", rate_limit)
        self.tenant_rate = (
            None if tenant_rate_limit is None else rate("tenant_rate_limit", tenant_rate_limit)
        )
        self.limits_tenants = tenant_rate_limit is not None or tenant_concurrency is not None
        self.is_limited = self.limits_tenants or rate_limit is not None or concurrency is not None
        self.attempts = retry.attempts
        self.is_async = inspect.iscoroutinefunction(function)
        self.signature = signature_of(name, function)


def at_least_one(name: str, value: object) -> int:
    if (number := whole_number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return number


def checked_priority(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"priority must be an integer, not {type(value).__name__}")
    if abs(value) > _MAX_PRIORITY:
        raise ValueError(f"priority must be from -{_MAX_PRIORITY} to {_MAX_PRIORITY}, not {value}")
    return value
