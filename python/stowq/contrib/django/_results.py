"""A job, as Django's `TaskResult`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from stowq._reports import Failure
from stowq.contrib.django import _api

NOT_JSON = "the task ran, but its result is not JSON data: "
"""Starts the reason for giving up on such a job. The error that says why follows."""

_STATUSES = {
    "queued": "READY",
    "scheduled": "READY",
    "running": "RUNNING",
    "succeeded": "SUCCESSFUL",
    "dead": "FAILED",
    "cancelled": "FAILED",
}


def task_result(
    task: Any,
    job_id: str,
    state: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    attempts: int = 0,
    failures: Sequence[Failure] = (),
    enqueued: datetime | None = None,
    started: datetime | None = None,
    finished: datetime | None = None,
    value: Any = None,
) -> Any:
    # Only the start of the attempt that succeeded is stored. The end of a failed one comes closest.
    times = [*(failure.time for failure in failures), *filter(None, [started])]
    result = _api.base.TaskResult(
        task=task,
        id=job_id,
        status=_api.base.TaskResultStatus(_STATUSES[state]),
        enqueued_at=_local(enqueued),
        started_at=_local(min(times, default=None)),
        last_attempted_at=_local(max(times, default=None)),
        finished_at=_local(finished),
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[_task_error(failure) for failure in failures],
        worker_ids=["stowq"] * attempts,
    )
    object.__setattr__(result, "_return_value", value)
    return result


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _task_error(failure: Failure) -> Any:
    if failure.traceback is None:
        path = "stowq.tasks.WorkerDied"
    else:
        # An error's text has the bare name of its class, and its traceback the full one.
        name = re.escape(failure.error.removeprefix(f"GiveUp: {NOT_JSON}").partition(":")[0])
        found = re.findall(rf"^[ |]*((?:[\w<>]+\.)*{name})(?::|$)", failure.traceback, re.MULTILINE)
        path = found[-1] if found else "Exception"
        path = path if "." in path else f"builtins.{path}"
    return _api.base.TaskError(
        exception_class_path=path, traceback=failure.traceback or failure.error
    )
