"""A job's own timeout and retry policy, which travel in one of its headers."""

import json
from copy import copy
from enum import Enum
from typing import Any, Final

from stowq._native import Retry, seconds
from stowq._units import Duration
from stowq.tasks._definition import TaskDefinition


class Default(Enum):
    """Stands for the task's own option, where None has a meaning."""

    AS_THE_TASK = "as the task"


AS_THE_TASK: Final = Default.AS_THE_TASK


def header_of(timeout: Duration | Default | None, retry: Retry | None) -> str | None:
    options: dict[str, Any] = {}
    if timeout is not AS_THE_TASK:
        options["timeout"] = None if timeout is None else seconds("timeout", timeout)
        if options["timeout"] == 0:
            raise ValueError("timeout must be above 0, or None for no limit")
    if retry is not None:
        if not isinstance(retry, Retry):
            raise TypeError(f"retry must be such as stowq.Retry(attempts=3), not {retry!r}")
        options["retry"] = retry.__getnewargs_ex__()[1]
    return json.dumps(options, separators=(",", ":")) if options else None


def overridden(task: TaskDefinition, header: str) -> TaskDefinition:
    """The task as one job runs it. A header that cannot be read changes nothing."""
    try:
        options, own = json.loads(header), copy(task)
        if "timeout" in options:
            own.timeout = options["timeout"] and seconds("timeout", options["timeout"])
        if "retry" in options:
            own.retry = Retry(**options["retry"])
            own.attempts = own.retry.attempts
    except (TypeError, ValueError):
        return task
    return own
