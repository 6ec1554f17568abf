"""`Tasks`: an application's tasks, schedules and hooks, and where their jobs are kept."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, overload

from stowq._native import Retry, seconds
from stowq._queue.closing import Closing
from stowq._units import Duration, whole_number
from stowq.tasks import _naming
from stowq.tasks._context import OutgoingJob, RunningJob
from stowq.tasks._hooks import Hooks
from stowq.tasks._job import Job, find_job
from stowq.tasks._storage import Storage, opener
from stowq.tasks._task import AsyncTask, Task, checked_queue

if TYPE_CHECKING:
    from stowq.tasks._cron import Schedule
    from stowq.tasks._outbox.drivers import Database
    from stowq.tasks._testing import Testing
    from stowq.tasks._worker.embedded import Worker

P = ParamSpec("P")
R = TypeVar("R")
LifeHook = TypeVar("LifeHook", bound=Callable[[], object])
JobHook = TypeVar("JobHook", bound=Callable[[RunningJob, Any], object])
JobWrapper = TypeVar("JobWrapper", bound=Callable[[RunningJob], AbstractContextManager[Any]])
SendWrapper = TypeVar("SendWrapper", bound=Callable[[OutgoingJob], AbstractContextManager[Any]])

DEFAULT_TIMEOUT = 3600
DEFAULT_KEEP_RESULTS = 86_400
DEFAULT_GRACE = 25
_DEFAULT_RETRY = Retry()


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Tasks(Closing):
    """An application whose jobs are kept at `path`: a directory, or a `nats://` URL.

    Nothing is opened until the first job. A result is kept for `keep_results` (None: for ever),
    and while it is among the newest `max_results`. Each queue keeps its newest `max_dead` dead
    jobs. `outbox` connects to the database that `using(outbox=...)` writes to. `queues` names
    those that `using(queue=...)` may choose, besides the tasks' own.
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
        # A sqlite3 connection is callable too.
        if outbox is not None and (not callable(outbox) or _is_connection(outbox)):
            raise TypeError(
                "outbox must be a function that returns a new connection, such as "
                "lambda: sqlite3.connect('app.db'), or engine.connect"
            )
        if isinstance(queues, str):
            raise TypeError(f"queues must be a list of names, such as [{queues!r}]")
        kept = math.inf if keep_results is None else seconds("keep_results", keep_results)
        self._storage = Storage(
            path,
            opener(path, create=True),
            keep_results=kept,
            max_results=None if max_results is None else whole_number("max_results", max_results),
            max_dead=None if max_dead is None else whole_number("max_dead", max_dead),
        )
        self._outbox = outbox
        self._outbox_database: Database | None = None
        """Which one `outbox` connects to, once a session with several has needed to know."""
        self._queue_names = dict.fromkeys([*map(checked_queue, queues), "default"])
        self._tasks: dict[str, Task[..., Any]] = {}
        self._definitions: dict[str, _naming.Definition] = {}
        self._script_names: dict[str, Task[..., Any] | None] = {}
        self._schedules: dict[str, Schedule] = {}
        self._hooks = Hooks()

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
    ) -> Any:
        """Make a `def` or `async def` function a task, named "module.function" by default.

        `timeout` bounds one attempt. `rate_limit`, such as "100/s", bounds its starts, and
        `concurrency` its running jobs, over all workers.
        """

        def register(function: Callable[..., Any]) -> Task[..., Any]:
            if not callable(function):
                raise TypeError(f"task takes a function, and options by keyword: name={function!r}")
            kind = AsyncTask if inspect.iscoroutinefunction(function) else Task
            task: Task[..., Any] = kind(
                self,
                function,
                name=_naming.default_name(function) if name is None else name,
                queue=self._stored_name(queue),
                retry=retry,
                timeout=timeout,
                rate_limit=rate_limit,
                concurrency=concurrency,
            )
            self._add(task, _naming.script_name(function) if name is None else None)
            return task

        return register if function is None else register(function)

    def cron(self, line: str, *, tz: str | tzinfo = "UTC", **options: Any) -> _Decorator:
        """Make a function with no arguments a task that also runs at each tick of a cron line.

        `options` are those of `task`. It can be stacked on itself, and on `task`.
        """
        from stowq.tasks._cron import Schedule
        from stowq.tasks._timetable import Timetable

        timetable = Timetable(line, tz)

        def register(function: Any) -> Any:
            if isinstance(function, Task) and options:
                raise TypeError(f"{function.name} is a task already: give it {set(options)} there")
            task = function if isinstance(function, Task) else self.task(**options)(function)
            try:
                task._signature.check_takes_nothing()
            except TypeError as error:
                raise TypeError(f"cron gives {task.name} no arguments: {error}") from None
            schedule = Schedule(task, timetable)
            self._schedules[schedule.name] = schedule
            return task

        return register

    def job(self, id: str) -> Job[Any]:
        """The job with this id. Raises `NotFound` if it is unknown or has expired."""
        return find_job(self._storage, id, self._find_task)

    async def job_async(self, id: str) -> Job[Any]:
        """`job` without blocking the loop."""
        from asyncio import to_thread

        return await to_thread(self.job, id)

    def on_startup(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` in each worker process before its first job. If it raises, none starts."""
        self._hooks.startup.append(hook)
        return hook

    def on_shutdown(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` in each worker process after its last job has ended by itself."""
        self._hooks.shutdown.append(hook)
        return hook

    def on_success(self, hook: JobHook) -> JobHook:
        """Call `hook(job, result)` once a job's result is stored."""
        self._hooks.success.append(hook)
        return hook

    def on_failure(self, hook: JobHook) -> JobHook:
        """Call `hook(job, exception)` after each failed attempt."""
        self._hooks.failure.append(hook)
        return hook

    def on_dead(self, hook: JobHook) -> JobHook:
        """Call `hook(job, exception)` when a job becomes dead."""
        self._hooks.dead.append(hook)
        return hook

    def around_job(self, hook: JobWrapper) -> JobWrapper:
        """Run each attempt inside the context manager `hook(job)`."""
        self._hooks.around_job.append(hook)
        return hook

    def around_enqueue(self, hook: SendWrapper) -> SendWrapper:
        """Store each job inside the context manager `hook(outgoing)`, which may add headers."""
        self._hooks.around_enqueue.append(hook)
        return hook

    def worker(
        self,
        *,
        processes: int = 1,
        concurrency: int = 1,
        queues: Iterable[str] | None = None,
        grace: Duration = DEFAULT_GRACE,
        burst: bool = False,
    ) -> Worker:
        """What `stowq worker` runs: beside this program in a `with`, or in its place by `run`.

        Each of `processes` runs up to `concurrency` jobs at once. `queues` are served in order of
        priority; by default every queue is, in turn. With `burst` it ends when no job is ready.
        """
        from stowq.tasks._worker.embedded import Worker
        from stowq.tasks._worker.plan import Plan

        if queues is not None and not isinstance(queues, str):
            queues = list(map(self._stored_name, queues))
        return Worker(Plan.checked(self, processes, concurrency, queues, grace, burst))

    def testing(self, *, now: datetime | None = None) -> Testing:
        """Inside this `with`, jobs go to a temporary directory, and run only when the test says.

        Its clock stands at `now` until the test moves it.
        """
        from stowq.tasks._testing import Testing

        return Testing(self, now)

    def close(self) -> None:
        """Let go of the files or the connection. The next use opens them again."""
        self._storage.close()

    def __repr__(self) -> str:
        return f"<stowq.Tasks {self._storage.shown!r}>"

    def _add(self, task: Task[..., Any], script_name: str | None) -> None:
        earlier, definition = self._tasks.get(task.name), _naming.Definition.here(task.function)
        if not definition.repeats(self._definitions.get(task.name, definition)):
            raise ValueError(f"two tasks have the name {task.name!r}: give one another with name=")
        self._definitions[task.name] = definition
        self._tasks[task.name] = task
        self._queue_names[task.queue] = None
        if script_name:
            ambiguous = self._script_names.get(script_name, earlier) is not earlier
            self._script_names[script_name] = None if ambiguous else task

    def _stored_name(self, queue: str) -> str:
        """A framework's queues may have names that stowq's cannot."""
        return queue

    def _find_task(self, name: str) -> Task[..., Any] | None:
        return self._tasks.get(name) or self._script_names.get(name)

    def _shortest_timeout(self) -> float:
        return min((task.timeout or math.inf for task in self._tasks.values()), default=math.inf)


def _is_connection(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "commit")
