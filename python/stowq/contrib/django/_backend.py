"""The back end that `TASKS` names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils import timezone

from stowq._errors import Error, NotFound
from stowq.contrib.django import _api
from stowq.contrib.django._app import DjangoTasks
from stowq.contrib.django._results import arguments_in, task_result
from stowq.contrib.django._task import Task, job_options
from stowq.tasks._job import value_of
from stowq.tasks._store.ids import JobRef, Stamped, moment_of
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.reports import JobInfo

# With these, `enqueue` may return an earlier job.
_NAMES = ("job_name", "unique", "debounce", "dedup_id")

# Django makes a back end for each thread. They share one application, until the settings change.
_apps: dict[tuple[str, str], DjangoTasks] = {}


class Backend(_api.BaseTaskBackend):  # type: ignore[misc]
    """Keeps Django's tasks in the directory, or at the URL, in the option PATH."""

    task_class = Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self._settings = alias, repr(params)
        self.queue_order: list[str] = list(params.get("QUEUES", ["default"]))

    @property
    def app(self) -> DjangoTasks:
        """The application behind it, for schedules, hooks, `job`, `jobs` and `testing`."""
        if self._settings not in _apps:
            app = DjangoTasks(type(self), self.alias, self.options, self.queue_order)
            _apps.setdefault(self._settings, app)
        return _apps[self._settings]

    def validate_task(self, task: Any) -> None:
        """Raise `InvalidTask` if Django refuses the task, or another task has its path."""
        super().validate_task(task)
        _api.remember(task)

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Store a job, in the open transaction if `OUTBOX` is set, and return its `TaskResult`."""
        self.validate_task(task)
        app, due, options = self.app, task.run_after, job_options(task)
        # Outside a transaction there is nothing to wait for, and the queue is quicker.
        database = None if app.database is None else connections[app.database]
        in_transaction = database and (database.in_atomic_block or not database.get_autocommit())
        args, kwargs = _api.normalize_json(args), _api.normalize_json(kwargs)
        enqueuer = app.task_for(task).using(
            queue=app.queue_for(task.queue_name),
            delay=timezone.make_aware(due) if due and timezone.is_naive(due) else due,
            outbox=database if in_transaction else None,
            priority=int(task.priority),
            **options,
        )
        job, store = enqueuer.enqueue(args, kwargs), app.registry.store
        enqueued = _enqueued_at(store, *store.parse_id(job.id))
        info = JobInfo(id=job.id, state="queued", enqueued_at=enqueued)
        result = task_result(task, info, args, kwargs)
        if options and not in_transaction and any(map(options.get, _NAMES)):
            with suppress(Error, OSError):  # The job is stored, whatever a read says.
                result = self._result_of(job.id)
        _api.signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """The job's `TaskResult`. Raises `TaskResultDoesNotExist` if it is unknown or expired."""
        try:
            return self._result_of(str(result_id).strip())
        except NotFound as error:
            raise _api.exceptions.TaskResultDoesNotExist(str(error)) from None

    def check(self, **kwargs: Any) -> Iterator[checks.CheckMessage]:
        """Report a wrong option to `manage.py check`."""
        try:
            self.app  # noqa: B018
        except ImproperlyConfigured as error:
            yield checks.Error(str(error), id="stowq.E001")

    def _result_of(self, job_id: str) -> Any:
        app, store = self.app, self.app.registry.store
        queue, ref = store.parse_id(job_id)
        (info, call), value = self._info_and_call(queue, ref), None
        definition = app.definition(info.task) if info.task else None
        if definition is None:
            raise NotFound(f"job {job_id} was rolled back, or is not that of a Django task")
        if info.state == "succeeded":
            value, args, kwargs = value_of(job_id, store.status(queue, ref), app.registry.find)
        else:
            args, kwargs = arguments_in(call or {})
        info = replace(info, enqueued_at=info.enqueued_at or _enqueued_at(store, queue, ref))
        task = app.placed(definition, info.queue or queue, info.priority)
        return task_result(task, info, args, kwargs, value)

    def _info_and_call(self, queue: str, ref: JobRef) -> tuple[JobInfo, Any]:
        """Also finds the arguments of a job that is in the outbox, or was cancelled lately."""
        store, outbox = self.app.registry.store, self.app.registry.outbox
        if (info := store.info(queue, ref)).task is None:
            # The outbox first, since a row is deleted only after its job is in the store.
            if outbox and (row := outbox.find(store, str(ref))):
                info = replace(info, task=row.task, priority=row.priority)
                return info, msgspec.msgpack.decode(row.arguments)
            info = store.info(queue, ref)
        if isinstance(info.arguments, Mapping):
            return info, info.arguments
        record = store.status(queue, ref).record() if info.state == "cancelled" else None
        return info, record and record.value


def _enqueued_at(store: JobStore, queue: str, ref: JobRef) -> datetime:
    """As it is stored, so that a result equals the one that is looked up later."""
    if isinstance(ref, str):  # in the outbox, where only its name tells
        return datetime.fromtimestamp(moment_of(ref), UTC)
    position = ref.position if isinstance(ref, Stamped) else ref
    # The job is stored, so a read that fails must not fail its enqueueing.
    with suppress(Error, OSError):
        if record := store.queue(queue)._inner.record(position, "default"):
            return record.timestamp
    return datetime.fromtimestamp(store.now(), UTC)
