"""The stowq application behind a Django back end. It finds Django's tasks by their paths."""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext
from datetime import UTC, datetime, tzinfo
from functools import wraps
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.conf import settings
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, reset_queries
from django.urls import set_script_prefix

from stowq._errors import Unsupported
from stowq._native import Retry
from stowq._os.fork import load
from stowq._reports import Failure, describe, exc_info
from stowq._units import Duration
from stowq.contrib.django import _api
from stowq.contrib.django._results import Attempt, arguments_in
from stowq.contrib.django._task import job_options
from stowq.tasks import RunningJob, Task, Tasks, current_job
from stowq.tasks._app import DEFAULT_TIMEOUT, JobHook
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._store.ids import QUEUE_NAME

if TYPE_CHECKING:
    from stowq.tasks import Testing

Function = TypeVar("Function", bound=Callable[..., Any])
# A job that `cron` makes has no arguments.
_Args: TypeAlias = list[Any] | None
_Kwargs: TypeAlias = dict[str, Any] | None

_QUEUE_MARK = "django queue "
_RENAMED = re.compile(r"-[0-9a-f]{8}$")
_TASK_LIMITS = ("RATE_LIMIT", "CONCURRENCY", "TENANT_RATE_LIMIT", "TENANT_CONCURRENCY")
_TASK_OPTIONS = {"RETRY", "TIMEOUT", *_TASK_LIMITS}
_LIMIT_OPTIONS = {"KEEP_RESULTS", "MAX_RESULTS", "MAX_DEAD"}
_OPTIONS = _LIMIT_OPTIONS | {"PATH", "OUTBOX", "RETRY", "TIMEOUT", "TASKS"}


class DjangoTasks(Tasks):
    """A job's arguments are `args` and `kwargs`. Its result repeats them after the value, since
    Django shows them for as long as it shows the result.
    """

    def __init__(
        self, backend: type, alias: str, options: Mapping[str, Any], queues: list[str]
    ) -> None:
        where = f"TASKS[{alias!r}]['OPTIONS']"
        _refuse_unknown(where, options, _OPTIONS)
        if "PATH" not in options:
            raise ImproperlyConfigured(f"{where} needs 'PATH': the directory that holds the jobs")
        database: Any = options.get("OUTBOX")
        self.database: str | None = database
        if database is not None and database not in connections:
            raise ImproperlyConfigured(f"{where}['OUTBOX'] must be a key of DATABASES")
        self._backend = backend
        self._alias = alias
        self._options = options
        self._unimportable: set[str] = set()
        self._django_tasks: dict[str, Any] = {}
        self._django_queues: dict[str, str] = {}
        """Django's name for each queue that is stored under another."""
        self._takes_any_queue = not queues
        try:
            limits = {key.lower(): options[key] for key in options.keys() & _LIMIT_OPTIONS}
            outbox = None if database is None else lambda: connections[database]
            stored = list(map(self._stored_name, queues))
            super().__init__(options["PATH"], outbox=outbox, queues=stored, **limits)
            for path, own in {"any task": {}, **options.get("TASKS", {})}.items():
                _refuse_unknown(f"{where}['TASKS'][{path!r}]", own, _TASK_OPTIONS)
                self._registry.check_limits(self._make(path, lambda: None))
        except (TypeError, ValueError, Unsupported) as error:
            raise ImproperlyConfigured(f"{where}: {error}") from None
        self.registry = self._registry
        self.registry.load_task = self._load_task
        self.around_job(self._as_a_request)
        self.on_dead(self._announce_death)

    def testing(self, *, now: datetime | None = None) -> Testing:
        testing: Testing = load("stowq.contrib.django._testing").DjangoTesting(self._registry, now)
        return testing

    def cron(self, line: str, *, tz: str | tzinfo = "UTC", **options: Any) -> Any:
        """As `Tasks.cron`. It can also be stacked on Django's `@task`."""
        register = super().cron(line, tz=tz, **options)

        def register_any(function: Any) -> Any:
            if not isinstance(function, _api.base.Task):
                return register(function)
            register(self._for_schedule(function, (), {}))
            return function

        return register_any

    def schedule(
        self,
        name: str,
        task: Any,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | tzinfo = "UTC",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """As `Tasks.schedule`. `task` can also be a Django task, or its path."""
        if isinstance(task, str) and self._registry.find(task) and task in self._django_tasks:
            task = self.definition(task)
        if isinstance(task, _api.base.Task):
            if not isinstance(args, tuple | list):
                raise TypeError(f"args must be a tuple, such as ({args!r},)")
            call = _api.normalize_json(args), _api.normalize_json(kwargs or {})
            task, args, kwargs = self._for_schedule(task, *call), call, None
        super().schedule(name, task, cron, every, tz, args, kwargs)

    def queue_for(self, name: str) -> str:
        """The stowq queue for a Django queue that is about to get a job."""
        queue = self._stored_name(name)
        self._registry.queue_names[queue] = None
        if queue != name and self._takes_any_queue:
            # No setting tells other processes of this name.
            marks = self._store.backend.marks
            if marks.read(_QUEUE_MARK + queue) is None:
                marks.swap(_QUEUE_MARK + queue, None, name)
        return queue

    def task_for(self, definition: Any) -> Task[..., Any]:
        """The stowq task that runs a Django task."""
        path = definition.module_path
        if path not in self._registry.tasks:
            self._django_tasks[path] = definition
            self._registry.tasks[path] = self._make(path, self._runner(definition))
        return cast("Task[..., Any]", self._registry.tasks[path])

    def definition(self, path: str) -> Any:
        """The Django task with the path `path`, or None."""
        if path in self._unimportable:
            return _api.made_at(path)
        if (found := _api.imported_from(path)) is None:
            self._unimportable.add(path)
        return found

    def placed(self, definition: Any, queue: str, priority: int) -> Any:
        """`definition` as it was enqueued. Its queue may have left the settings since."""
        name = self._django_queues.get(queue)
        if name is None and self._takes_any_queue and _RENAMED.search(queue):
            name = self._store.backend.marks.read(_QUEUE_MARK + queue)
        try:
            return definition.using(
                backend=self._alias, queue_name=name or queue, priority=priority
            )
        except _api.exceptions.TaskException:
            return definition

    def _find_loader(self) -> None:
        """A fresh interpreter would miss settings that were changed, such as a test's database."""

    def _stored_name(self, queue: str) -> str:
        """Any text names a queue in Django, but here a name is also a folder's or a subject's."""
        if not isinstance(queue, str) or QUEUE_NAME.fullmatch(queue):
            return queue
        words = "-".join(re.findall("[A-Za-z0-9]+", queue))[:40] or "queue"
        digest = blake2b(queue.encode(errors="surrogatepass"), digest_size=4).hexdigest()
        self._django_queues[stored := f"{words}-{digest}"] = queue
        return stored

    def _add_job_hook(self, hooks: list[Any], hook: JobHook) -> JobHook:
        super()._add_job_hook(hooks, self._with_connections(hook))
        return hook

    def _add(self, task: Task[..., Any], script_name: str | None) -> None:
        super()._add(task, script_name)
        if task.is_async:  # such as a schedule's
            function, scoped = task.function, self._with_connections(task.function)

            @wraps(function)
            async def call(*args: Any, **kwargs: Any) -> Any:
                is_the_job = (job := current_job()) is not None and job.task == task.name
                return await (scoped if is_the_job else function)(*args, **kwargs)

            task.function = call

    @contextmanager
    def _as_a_request(self, job: RunningJob) -> Iterator[None]:
        # The language, time zone and URL configuration are context variables, which a job gets
        # anew. `django.setup` has set the prefix of URLs, but only in its own context.
        set_script_prefix(settings.FORCE_SCRIPT_NAME or "/")
        with nullcontext() if job.definition.is_async else self._fresh_connections():
            yield

    @contextmanager
    def _fresh_connections(self) -> Iterator[None]:
        """Closes old connections, so that a worker outlives a restart of its database."""
        if self._store.test_backend:  # They are the test's, which Django's client leaves alone too.
            yield
            return
        # A transaction that is open already is that of whoever started the worker.
        outer = {it.alias for it in connections.all(initialized_only=True) if it.in_atomic_block}
        reset_queries()
        _close(but=outer, only_old=True)
        try:
            yield
        finally:
            _close(but=outer, only_old=True)
            caches.close_all()

    def _with_connections(self, function: Function) -> Function:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._fresh_connections():
                return function(*args, **kwargs)

        @wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            async with nullcontext() if self._store.test_backend else _own_connections():
                return await function(*args, **kwargs)

        return cast("Function", call_async if inspect.iscoroutinefunction(function) else call)

    def _announce_death(self, job: RunningJob, error: BaseException) -> None:
        """Here, since a job that is killed at its timeout or with its process sends nothing."""
        if (definition := self._django_tasks.get(job.task)) is None:
            return
        stored = job.store.failures(job.queue, job.message.position)
        failures = stored or [Failure(datetime.now(UTC), *describe(error))]
        task = self.placed(definition, job.queue, job.priority)
        attempt = Attempt(self._backend, task, job, *arguments_in(job.message.value), failures)
        _, shown, traceback = exc_info(error)
        try:
            raise shown  # Django's receiver logs the exception that is being handled
        except BaseException:
            BaseException.with_traceback(shown, traceback)
            attempt.finish("dead", None)

    def _load_task(self, path: str) -> TaskDefinition | None:
        definition = self.definition(path)
        return self.task_for(definition) if definition else None

    def _for_schedule(
        self, definition: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Task[..., Any]:
        """A stowq task whose jobs get the queue and the priority of the Django task."""
        path, context = definition.module_path, [None] * definition.takes_context
        if given := [*job_options(definition), *["run_after"] * bool(definition.run_after)]:
            raise ValueError(f"a schedule keeps a task's queue and priority, but not {given[0]}")
        try:
            inspect.signature(definition.func, follow_wrapped=False).bind(*context, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"wrong arguments for the schedule of {path}: {error}") from None
        function, queue = self.task_for(definition).function, self.queue_for(definition.queue_name)
        return self._make(path, function, queue, int(definition.priority))

    def _make(
        self, path: str, function: Callable[..., Any], queue: str = "default", priority: int = 0
    ) -> Task[..., Any]:
        options = {**self._options, **self._options.get("TASKS", {}).get(path, {})}
        retry = options.get("RETRY", {})
        return Task(
            self._registry,
            function,
            name=path,
            queue=queue,
            priority=priority,
            retry=Retry(**retry) if isinstance(retry, Mapping) else retry,
            timeout=options.get("TIMEOUT", DEFAULT_TIMEOUT),
            **{name.lower(): options.get(name) for name in _TASK_LIMITS},
        )

    def _runner(self, definition: Any) -> Callable[..., Any]:
        def begin(args: _Args, kwargs: _Kwargs) -> tuple[Attempt, Callable[[], Any]]:
            job = current_job()
            assert job is not None
            task = self.placed(definition, job.queue, job.priority)
            attempt = Attempt(self._backend, task, job, args or [], kwargs or {}, [])
            if job.attempt > 1:
                attempt.failures = job.store.failures(job.queue, job.message.position)
            return attempt, attempt.start()

        def run(args: _Args = None, kwargs: _Kwargs = None) -> Any:
            attempt, call = begin(args, kwargs)
            return attempt.succeed(call())

        async def run_async(args: _Args = None, kwargs: _Kwargs = None) -> Any:
            attempt, call = await sync_to_async(begin)(args, kwargs)
            return await sync_to_async(attempt.succeed)(await call())

        is_async = inspect.iscoroutinefunction(definition.func)
        return self._with_connections(run_async) if is_async else run


@asynccontextmanager
async def _own_connections() -> AsyncIterator[None]:
    """As under ASGI: one thread for all blocking calls, whose connections end with it."""
    async with ThreadSensitiveContext():
        try:
            yield
        finally:
            await sync_to_async(_close)(but=set(), only_old=False)
            await sync_to_async(caches.close_all)()


def _close(*, but: set[str], only_old: bool) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.alias in but:
            continue
        if connection.in_atomic_block:
            # Left open by the job, it would take in the work of all later ones, and never commit.
            connection.close()
            del connections[connection.alias]
        elif only_old:
            connection.close_if_unusable_or_obsolete()
        else:
            connection.close()


def _refuse_unknown(where: str, options: Mapping[str, Any], known: set[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise ImproperlyConfigured(
            f"{where} has no option {unknown[0]!r}: it takes {', '.join(sorted(known))}"
        )
