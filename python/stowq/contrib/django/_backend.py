"""The back end that `TASKS` names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils import timezone

from stowq._errors import Error, NotFound
from stowq.contrib.django import _api, _definitions
from stowq.contrib.django._app import DjangoTasks
from stowq.contrib.django._results import task_result
from stowq.tasks import Job, Tasks, _ids
from stowq.tasks._outbox.table import find
from stowq.tasks._status import Status
from stowq.tasks._storage import TASK_HEADER

# More than any worker holds at once.
_HOLDINGS = 100_000

# Django makes a back end for each thread. They share one application, until the settings change.
_apps: dict[tuple[str, str], DjangoTasks] = {}


class Backend(_api.BaseTaskBackend):  # type: ignore[misc]
    """Keeps Django's tasks in the directory, or at the URL, in the option PATH."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = False

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self._settings = alias, repr(params)
        self.queue_order: list[str] = list(params.get("QUEUES", ["default"]))

    @property
    def app(self) -> Tasks:
        """The application behind it, for cron schedules, hooks, `job` and `testing`."""
        return self._app

    @property
    def _app(self) -> DjangoTasks:
        if self._settings not in _apps:
            app = DjangoTasks(type(self), self.alias, self.options, self.queue_order)
            _apps.setdefault(self._settings, app)
        return _apps[self._settings]

    def validate_task(self, task: Any) -> None:
        super().validate_task(task)
        _definitions.remember(task)

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.validate_task(task)
        app, due = self._app, task.run_after
        # Outside a transaction there is nothing to wait for, and the queue is quicker.
        database = None if app.database is None else connections[app.database]
        in_transaction = database and (database.in_atomic_block or not database.get_autocommit())
        args, kwargs = _api.normalize_json(args), _api.normalize_json(kwargs)
        job = (
            app.task_for(task)
            .using(
                queue=app.queue_for(task.queue_name),
                delay=timezone.make_aware(due) if due and timezone.is_naive(due) else due,
                outbox=database if in_transaction else None,
            )
            .enqueue(args, kwargs)
        )
        result = task_result(task, job.id, "queued", args, kwargs, enqueued=_enqueued_at(job))
        _api.signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        try:
            return self._result_of(self._app.job(str(result_id)))
        except NotFound as error:
            raise _api.exceptions.TaskResultDoesNotExist(str(error)) from None

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        try:
            self._app  # noqa: B018
        except ImproperlyConfigured as error:
            yield checks.Error(str(error), id="stowq.E001")

    def _result_of(self, job: Job[Any]) -> Any:
        app = self._app
        status = job._look()
        info, value = status.info(job.id), None
        path, call = info.task, None
        if status.state != "succeeded":
            path, call = self._stored_call(job, path)
            # It may have been moved or finished, and its message let go, between the two looks.
            if call is None and job._look().state != status.state:
                return self._result_of(job)
        definition = app.definition(path) if path else None
        if definition is None:
            raise NotFound(f"job {job.id} was rolled back, or is not that of a Django task")
        if status.state == "succeeded":
            value, args, kwargs = job._value(status)
        else:
            args, kwargs = (call["args"], call["kwargs"]) if call else ([], {})
        return task_result(
            app.placed(definition, job.queue),
            job.id,
            info.state,
            args,
            kwargs,
            attempts=info.attempts,
            failures=info.failures,
            enqueued=info.enqueued_at or _enqueued_at(job),
            started=info.started_at or _running_since(status),
            finished=info.finished_at,
            value=value,
        )

    def _stored_call(self, job: Job[Any], path: str | None) -> tuple[str | None, Any]:
        app = self._app
        # The outbox first, since a row is deleted only after its job is in the queue.
        if path is None and app.database is not None:
            row = find(app._connect(), app._storage, str(job._place))
            if row is not None:
                return row.headers[TASK_HEADER], msgspec.msgpack.decode(row.arguments)
        record = job._look().record()
        return (record.headers.get(TASK_HEADER), record.value) if record else (path, None)


def _enqueued_at(job: Job[Any]) -> datetime:
    """As it is stored, so that a result equals the one that is looked up later."""
    place = job._place
    if isinstance(place, str):  # in the outbox, where only its name tells
        return datetime.fromtimestamp(_ids.moment_of(place), UTC)
    position = place.position if isinstance(place, _ids.Stamped) else place
    # The job is stored, so a read that fails must not fail its enqueueing.
    with suppress(Error, OSError):
        if record := job._storage.queue(job.queue)._inner.record(position, "default"):
            return record.timestamp
    return datetime.fromtimestamp(job._storage.now(), UTC)


def _running_since(status: Status) -> datetime | None:
    if status.state != "running" or status.queue is None:
        return None
    held = status.queue._inner.holdings(_HOLDINGS)
    return next((h.since for h in held if 0 <= status.position - h.position < h.count), None)
