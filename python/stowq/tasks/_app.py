"""`Tasks`: an application's tasks, schedules and hooks, and where their jobs are kept."""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from stowq._native import Retry, seconds
from stowq._os.fork import load, no_fork
from stowq._queue.closing import Closing
from stowq._units import Duration, Size, whole_number
from stowq.tasks._cron import Schedule, Timetable
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._job import Job, find_job
from stowq.tasks._outbox import Outbox
from stowq.tasks._registry import Registry, default_name, script_name
from stowq.tasks._running import OutgoingJob, RunningJob
from stowq.tasks._schedules import delete_schedule, list_schedules, put_schedule
from stowq.tasks._store.base import DEFAULT_KEEP_RESULTS, off_loop
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.reports import (
    DURATION_BOUNDS,
    JobCounts,
    JobInfo,
    JobStats,
    ScheduleInfo,
    State,
    TaskStats,
    WorkerInfo,
)
from stowq.tasks._task import AsyncTask, Enqueuer, Task

if TYPE_CHECKING:
    from stowq.tasks._testing import Testing
    from stowq.tasks._worker.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
LifeHook = TypeVar("LifeHook", bound=Callable[[], object])
JobHook = TypeVar("JobHook", bound=Callable[[RunningJob, Any], object])
JobWrapper = TypeVar("JobWrapper", bound=Callable[[RunningJob], AbstractContextManager[Any]])
SendWrapper = TypeVar("SendWrapper", bound=Callable[[OutgoingJob], AbstractContextManager[Any]])

DEFAULT_TIMEOUT = 3600
DEFAULT_GRACE = 25
_DEFAULT_RETRY = Retry()


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Tasks(Closing):
    """An application: its tasks, schedules and hooks, and the place where their jobs are kept.

    Nothing is opened until the first job. It is thread-safe, and works after a fork.

    Args:
        path: A directory, which is made if it is missing, or a `nats://` URL.
        keep_results: How long a finished job can be looked up. None is for ever, and 0 stores none.
        max_results: Keep only this many of the newest results.
        max_dead: Keep only this many of each queue's newest dead jobs.
        outbox: Opens a connection to the database that `using(outbox=...)` writes to.
        queues: Queues that `using(queue=...)` may choose, besides those that tasks name.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keep_results: Duration | None = DEFAULT_KEEP_RESULTS,
        max_results: int | None = None,
        max_dead: int | None = None,
        outbox: Callable[[], Any] | None = None,
        queues: Iterable[str] = (),
    ) -> None:
        is_connection = hasattr(outbox, "commit") and not isinstance(outbox, type)
        if outbox is not None and (is_connection or not callable(outbox)):  # sqlite3's is callable.
            raise TypeError(
                "outbox must be a function that returns a new connection, such as "
                "lambda: sqlite3.connect('app.db'), or engine.connect"
            )
        if isinstance(queues, str):
            raise TypeError(f"queues must be a list of names, such as [{queues!r}]")
        kept = math.inf if keep_results is None else seconds("keep_results", keep_results)
        store = JobStore(
            path,
            keep_results=kept,
            max_results=None if max_results is None else whole_number("max_results", max_results),
            max_dead=None if max_dead is None else whole_number("max_dead", max_dead),
        )
        self._registry = Registry(store, queues, None if outbox is None else Outbox(outbox))

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /) -> Task[P, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        queue: str = "default",
        retry: Retry = ...,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        rate_limit: str | None = None,
        concurrency: int | None = None,
        priority: int = 0,
        tenant_rate_limit: str | None = None,
        tenant_concurrency: int | None = None,
    ) -> _Decorator: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        queue: str = "default",
        retry: Retry = _DEFAULT_RETRY,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        rate_limit: str | None = None,
        concurrency: int | None = None,
        priority: int = 0,
        tenant_rate_limit: str | None = None,
        tenant_concurrency: int | None = None,
    ) -> Any:
        """A decorator that makes a `def` or `async def` function a task.

        Args:
            name: What jobs store to name the task. By default it is "module.function".
            queue: The queue of its jobs.
            retry: How often a job is attempted, and how long it waits in between.
            timeout: How long one attempt may take. None is no limit.
            rate_limit: Its starts in a period over all workers, such as "100/s" or "5/10s".
            concurrency: How many of its jobs may run at once, over all workers.
            priority: That of its jobs, from -100 to 100. Higher goes first.
            tenant_rate_limit: As `rate_limit`, for each tenant.
            tenant_concurrency: As `concurrency`, for each tenant.

        Raises:
            ValueError: An option is out of range, or another function has this name.
        """

        def register(function: Callable[..., Any]) -> Task[..., Any]:
            if not callable(function):
                raise TypeError(f"task takes a function, and options by keyword: name={function!r}")
            kind = AsyncTask if inspect.iscoroutinefunction(function) else Task
            task: Task[..., Any] = kind(
                self._registry,
                function,
                name=default_name(function) if name is None else name,
                queue=self._stored_name(queue),
                retry=retry,
                timeout=timeout,
                rate_limit=rate_limit,
                concurrency=concurrency,
                priority=priority,
                tenant_rate_limit=tenant_rate_limit,
                tenant_concurrency=tenant_concurrency,
            )
            self._add(task, script_name(function) if name is None else None)
            return task

        return register if function is None else register(function)

    def cron(self, line: str, *, tz: str | tzinfo = "UTC", **options: Any) -> _Decorator:
        """A decorator that makes a function with no arguments a task, and runs it on a schedule.

        It can be stacked on itself, and on `task`.

        Args:
            line: A cron line of five fields, or six with seconds first, or such as "@daily".
            tz: The time zone in which to read the line.
            **options: Those of `task`.

        Raises:
            ValueError: The line or the zone is not valid.
        """
        timetable = Timetable(line, tz)

        def register(function: Any) -> Any:
            if isinstance(function, Task) and options:
                raise TypeError(f"{function.name} is a task already: give it {set(options)} there")
            task = function if isinstance(function, Task) else self.task(**options)(function)
            try:
                task.signature.check_takes_nothing()
            except TypeError as error:
                raise TypeError(f"cron gives {task.name} no arguments: {error}") from None
            schedule = Schedule(task, timetable)
            self._registry.schedules[schedule.name] = schedule
            self._registry.note_declaration()
            return task

        return register

    def schedule(
        self,
        name: str,
        task: Task[..., Any] | str,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | tzinfo = "UTC",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a schedule, in place of any that has this name. Every worker keeps it.

        Storing the same one again changes nothing, so a program may do that at each start.

        Args:
            name: Your own name for it.
            task: One of the application's tasks, or its name.
            cron: A line, as for `cron`.
            every: In place of a line: the time from now to its first tick, and between ticks.
            tz: The time zone in which to read the line.
            args: The positional arguments of its jobs.
            kwargs: Their keyword arguments.

        Raises:
            ValueError: The name, the task, the line or the zone is not valid.
            TypeError: The arguments do not fit the task.
        """
        found = self._registry.find(task) if isinstance(task, str) else task
        if isinstance(found, Enqueuer) and not isinstance(found, Task):
            raise TypeError("a schedule takes the task itself, and no options from using()")
        if not isinstance(found, Task) or found._registry is not self._registry:
            raise ValueError(f"{task!r} is not a task of this application")
        put_schedule(self._store, name, found, cron, every, tz, args, kwargs or {})

    async def schedule_async(
        self,
        name: str,
        task: Task[..., Any] | str,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | tzinfo = "UTC",
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`schedule` without blocking the loop."""
        await off_loop(self.schedule, name, task, cron, every, tz, args, kwargs)

    def unschedule(self, name: str) -> bool:
        """Delete a stored schedule, and say whether there was one. Its jobs so far stay."""
        return delete_schedule(self._store, name)

    async def unschedule_async(self, name: str) -> bool:
        """`unschedule` without blocking the loop."""
        return await off_loop(self.unschedule, name)

    def schedules(self) -> Sequence[ScheduleInfo]:
        """The stored schedules, and those of `cron` here and in live workers, by name."""
        return list_schedules(self._store, self._registry.schedules.values())

    async def schedules_async(self) -> Sequence[ScheduleInfo]:
        """`schedules` without blocking the loop."""
        return await off_loop(self.schedules)

    def job(self, id: str | None = None, *, name: str | None = None) -> Job[Any]:
        """Find a job, from whichever process enqueued it.

        Args:
            id: Its `Job.id`.
            name: In place of that, its `job_name`.

        Raises:
            NotFound: It is unknown, or the job has ended and its result has expired.
        """
        if name is None and id is not None:
            return find_job(self._store, id, self._registry.find)
        if name is None or id is not None:
            raise TypeError("give either a job's id, or name=")
        return Job(self._store, *self._store.named(name), self._registry.find)

    async def job_async(self, id: str | None = None, *, name: str | None = None) -> Job[Any]:
        """`job` without blocking the loop."""
        return await off_loop(partial(self.job, id, name=name))

    def jobs(
        self,
        state: State | None = None,
        task: Task[..., Any] | str | None = None,
        queue: str | None = None,
        tenant: str | None = None,
        limit: int = 100,
        before: JobInfo | Job[Any] | str | datetime | None = None,
    ) -> Sequence[JobInfo]:
        """A page of the jobs that can be looked up, newest first.

        The first call indexes the jobs, and each later one those that have changed since.

        Args:
            state: Only those in this state.
            task: Only those of this task, or of the task with this name.
            queue: Only those in this queue.
            tenant: Only those of this tenant.
            limit: The most to return, up to 100,000.
            before: Only those enqueued before this job, id or time. For the next page, give the
                last job of this one.
        """
        return self._store.jobs(
            state=state,
            task=task.name if isinstance(task, Task) else task,
            queue=queue and self._stored_name(queue),
            tenant=tenant,
            limit=limit,
            before=before.id if isinstance(before, Job) else before,
        )

    async def jobs_async(
        self,
        state: State | None = None,
        task: Task[..., Any] | str | None = None,
        queue: str | None = None,
        tenant: str | None = None,
        limit: int = 100,
        before: JobInfo | Job[Any] | str | datetime | None = None,
    ) -> Sequence[JobInfo]:
        """`jobs` without blocking the loop."""
        return await off_loop(self.jobs, state, task, queue, tenant, limit, before)

    def stats(self) -> JobStats:
        """Counts by state for each task and queue, and each task's rate, failures and durations.

        This application's tasks and queues are there also before their first job.
        """
        found, registry = self._store.stats(), self._registry
        idle = TaskStats(durations=dict.fromkeys(DURATION_BOUNDS, 0))
        return JobStats(
            tasks={**dict.fromkeys(registry.tasks, idle), **found.tasks},
            queues={**dict.fromkeys(registry.queue_names, JobCounts()), **found.queues},
        )

    async def stats_async(self) -> JobStats:
        """`stats` without blocking the loop."""
        return await off_loop(self.stats)

    def workers(self) -> Sequence[WorkerInfo]:
        """The live processes that run this application's jobs, oldest first."""
        return self._store.workers()

    async def workers_async(self) -> Sequence[WorkerInfo]:
        """`workers` without blocking the loop."""
        return await off_loop(self.workers)

    def on_startup(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` in each worker process before its first job. If it raises, none starts."""
        return self._registry.add_hook(self._registry.hooks.startup, hook)

    def on_shutdown(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` in each worker process after its last job has ended by itself."""
        return self._registry.add_hook(self._registry.hooks.shutdown, hook)

    def on_success(self, hook: JobHook) -> JobHook:
        """Call `hook(job, result)` once a job's result is stored."""
        return self._add_job_hook(self._registry.hooks.success, hook)

    def on_failure(self, hook: JobHook) -> JobHook:
        """Call `hook(job, exception)` after each failed attempt."""
        return self._add_job_hook(self._registry.hooks.failure, hook)

    def on_dead(self, hook: JobHook) -> JobHook:
        """Call `hook(job, exception)` when a job becomes dead."""
        return self._add_job_hook(self._registry.hooks.dead, hook)

    def around_job(self, hook: JobWrapper) -> JobWrapper:
        """Run each attempt inside the context manager `hook(job)`."""
        return self._registry.add_hook(self._registry.hooks.around_job, hook)

    def around_enqueue(self, hook: SendWrapper) -> SendWrapper:
        """Store each job inside the context manager `hook(outgoing)`, which may add headers."""
        return self._registry.add_hook(self._registry.hooks.around_enqueue, hook)

    def worker(
        self,
        *,
        processes: int = 1,
        concurrency: int = 1,
        queues: Iterable[str] | None = None,
        grace: Duration = DEFAULT_GRACE,
        burst: bool = False,
        max_jobs: int | None = None,
        max_memory: Size | None = None,
    ) -> Worker:
        """What `stowq worker` runs: beside this program in a `with`, or in its place by `run`.

        On Linux, in a program with no other threads, its processes are forks. Otherwise they are
        fresh interpreters, which import the modules that declare the application.

        Args:
            processes: How many processes run jobs. With 0, threads of this process do.
            concurrency: How many jobs each process runs at once.
            queues: Serve only these, in order of priority. By default every queue is, in turn.
            grace: How long running jobs have to end when the worker stops.
            burst: End when no job is ready.
            max_jobs: Replace a process once it has run this many attempts.
            max_memory: Replace a process once a job has left it above this size, such as "500MB".

        Returns:
            A worker that has not started.

        Raises:
            ValueError: An option is out of range, or limits a process while `processes` is 0.
        """
        with no_fork():
            from stowq.tasks._worker.plan import Plan, checked_options
            from stowq.tasks._worker.worker import Worker

        if queues is not None and not isinstance(queues, str):
            queues = list(map(self._stored_name, queues))
        options = checked_options(
            processes, concurrency, queues, grace, burst, max_jobs, max_memory
        )
        return Worker(Plan(self._registry, self._store, options), self._find_loader)

    def testing(self, *, now: datetime | None = None) -> Testing:
        """Inside this `with`, jobs go to a temporary directory, and run only when the test says.

        Args:
            now: An aware time, at which the clock stands until the test moves it.
        """
        testing: Testing = load("stowq.tasks._testing").Testing(self._registry, now)
        return testing

    def close(self) -> None:
        """Let go of the files or the connection. The next use opens them again.

        A wait for a result raises `Closed`, and a worker goes on. It is safe in a signal handler.
        """
        self._store.close()

    def __repr__(self) -> str:
        return f"<stowq.Tasks {self._store.shown!r}>"

    @property
    def _store(self) -> JobStore:
        return self._registry.store

    def _add_job_hook(self, hooks: list[Any], hook: JobHook) -> JobHook:
        return self._registry.add_hook(hooks, hook)

    def _add(self, task: Task[..., Any], script_name: str | None) -> None:
        self._registry.add(task, script_name)

    def _find_loader(self) -> tuple[str, list[Any]] | None:
        """The function and the arguments that give a fresh interpreter this application, if any."""
        modules = self._registry.importable_modules()
        for module in modules:
            for name, value in vars(sys.modules[module]).copy().items():
                if value is self:
                    arguments = [modules, f"{module}:{name}", self._store.location]
                    return f"{__name__}:{import_application.__name__}", arguments
        return None

    def _stored_name(self, queue: str) -> str:
        """A framework's queues may have names that stowq's cannot."""
        return queue


def import_application(modules: list[str], name: str, location: str) -> Tasks:
    for module in modules:
        import_module(module)
    app: Tasks = load("pkgutil").resolve_name(name)
    if (found := app._store.location) != location:
        raise WorkerFailed(
            f"a new process finds the jobs of {name} at {found}, and not at {location}: "
            "give Tasks a path that is the same at each import, or use processes=0"
        )
    return app
