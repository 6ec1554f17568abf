"""A job as Django sees it: a `TaskResult`, and the signals around each attempt."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from django.conf import settings
from django.utils import timezone

from stowq._reports import Failure
from stowq.contrib.django import _api
from stowq.tasks import GiveUp, JobInfo, RunningJob
from stowq.tasks._store.reports import State

_NOT_JSON = "the task ran, but its result is not JSON data: "
"""Starts the reason for giving up on such a job. The error that says why follows."""

_CANCELLED = "stowq.tasks.JobCancelled"
_STATUSES = {
    "blocked": "READY",
    "queued": "READY",
    "scheduled": "READY",
    "running": "RUNNING",
    "succeeded": "SUCCESSFUL",
    "dead": "FAILED",
    "cancelled": "FAILED",
}


@dataclass
class Attempt:
    """Sends Django's signals around one attempt."""

    sender: type
    task: Any
    job: RunningJob
    args: list[Any]
    kwargs: dict[str, Any]
    failures: list[Failure]

    def start(self) -> Callable[[], Any]:
        """Returns the call to make."""
        # The task gets copies, so that what it changes is not shown as what it was given.
        result = self._result("running")
        context = [_api.base.TaskContext(task_result=result)] if self.task.takes_context else []
        _api.signals.task_started.send_robust(self.sender, task_result=result)
        return partial(self.task.func, *context, *result.args, **result.kwargs)

    def succeed(self, returned: Any) -> Any:
        try:
            value = _api.normalize_json(returned)
        except (TypeError, ValueError) as error:
            raise GiveUp(f"{_NOT_JSON}{type(error).__name__}: {error}") from error
        self.finish("succeeded", value)
        return [value, self.args, self.kwargs]

    def finish(self, state: State, value: Any) -> None:
        result = self._result(state, datetime.fromtimestamp(self.job.store.now(), UTC), value)
        _api.signals.task_finished.send_robust(self.sender, task_result=result)

    def _result(self, state: State, finished: datetime | None = None, value: Any = None) -> Any:
        info = JobInfo(
            id=self.job.id,
            state=state,
            attempts=self.job.attempt,
            failures=self.failures,
            enqueued_at=self.job.enqueued_at,
            started_at=datetime.fromtimestamp(self.job.started, UTC),
            finished_at=finished,
        )
        return task_result(self.task, info, self.args, self.kwargs, value)


def arguments_in(call: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The `args` and `kwargs` of a stored job. One that `cron` made has neither."""
    return call.get("args") or [], call.get("kwargs") or {}


def task_result(task: Any, info: JobInfo, args: Any, kwargs: Any, value: Any = None) -> Any:
    # Only the start of the attempt that succeeded is stored. The end of a failed one comes closest.
    times = [*(failure.time for failure in info.failures), *filter(None, [info.started_at])]
    errors = [_task_error(failure) for failure in info.failures]
    if info.state == "cancelled":  # To Django it has failed, and the last error says why.
        reason = f"the job was cancelled: {info.reason}"
        errors.append(_api.base.TaskError(exception_class_path=_CANCELLED, traceback=reason))
    result = _api.base.TaskResult(
        task=task,
        id=info.id,
        status=_api.base.TaskResultStatus(_STATUSES[info.state]),
        enqueued_at=_local(info.enqueued_at),
        started_at=_local(min(times, default=None)),
        last_attempted_at=_local(max(times, default=None)),
        finished_at=_local(info.finished_at),
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=errors,
        worker_ids=["stowq"] * info.attempts,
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
        name = re.escape(failure.error.removeprefix(f"GiveUp: {_NOT_JSON}").partition(":")[0])
        found = re.findall(rf"^[ |]*((?:[\w<>]+\.)*{name})(?::|$)", failure.traceback, re.MULTILINE)
        path = found[-1] if found else "Exception"
        path = path if "." in path else f"builtins.{path}"
    return _api.base.TaskError(
        exception_class_path=path, traceback=failure.traceback or failure.error
    )
