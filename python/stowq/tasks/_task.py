"""`Task`: a function that can be enqueued."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import update_wrapper
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from stowq._native import Item, Retry, seconds
from stowq._units import Duration, whole_number
from stowq.tasks._context import OutgoingJob
from stowq.tasks._ids import QUEUE_NAME, Place, Stamped, new_nonce
from stowq.tasks._job import Job
from stowq.tasks._rates import parse_rate
from stowq.tasks._signature import signature_of
from stowq.tasks._status import place_at
from stowq.tasks._storage import NONCE_HEADER, OWN_HEADERS, TASK_HEADER

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from msgspec import Raw

    from stowq._backend.queue import Queue
    from stowq.tasks._app import Tasks

P = ParamSpec("P")
R = TypeVar("R")


def checked_queue(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a queue's name is text, not {type(name).__name__}")
    if not QUEUE_NAME.fullmatch(name):
        raise ValueError(
            f"a queue's name is 1 to 64 letters, digits, '_' and '-', and starts with a letter or "
            f"a digit, unlike {name!r}"
        )
    return name


def at_least_one(name: str, value: object) -> int:
    if (number := whole_number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return number


class Enqueuer(Generic[P, R]):
    """A task with options for its jobs. Made by `Task.using`."""

    def __init__(
        self,
        task: Task[P, R],
        queue: str,
        delay: Duration | datetime | None = None,
        key: str | None = None,
        dedup_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        outbox: object = None,
    ) -> None:
        self._task = task
        self._queue = queue
        self._delay = delay
        self._key = key
        # Two tasks that both use an order's number must not swallow each other's jobs.
        self._dedup_id = None if dedup_id is None else f"{task._tag}{dedup_id}"
        self._headers = {**(headers or {}), TASK_HEADER: task.name}
        self._outbox = outbox

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Check the arguments and store a job. It is on disk when this returns."""
        body, shape = self._task._signature.encode_call(args, kwargs)
        headers = self._headers | shape
        with self._hooks(headers):
            if self._outbox is not None:
                return self._to_outbox([self._item(body, headers)])[0]
            nonce = headers[NONCE_HEADER] = new_nonce()
            position = self._task._app._storage.queue_for(self._queue, 1).enqueue(
                body, key=self._key, headers=headers, delay=self._delay, dedup_id=self._dedup_id
            )
        return self._stored([position], nonce)[0]

    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue` without blocking the loop."""
        body, shape = self._task._signature.encode_call(args, kwargs)
        headers = self._headers | shape
        queue = await self._queue_async(1)
        with self._hooks(headers):
            if self._outbox is not None:
                return (await self._to_outbox_async([self._item(body, headers)]))[0]
            nonce = headers[NONCE_HEADER] = new_nonce()
            position = await queue.enqueue_async(
                body, key=self._key, headers=headers, delay=self._delay, dedup_id=self._dedup_id
            )
        return (await self._stored_async([position], nonce))[0]

    def enqueue_many(self, calls: Iterable[tuple[Any, ...]]) -> list[Job[R]]:
        """Store a job for each tuple of arguments, with one sync. One wrong tuple stores none."""
        bodies, headers = self._bodies(calls), dict(self._headers)
        with self._hooks(headers, len(bodies)):
            nonce = headers[NONCE_HEADER] = new_nonce()
            items = [self._item(body, headers | shape) for body, shape in bodies]
            if self._outbox is not None:
                return self._to_outbox(items)
            queue = self._task._app._storage.queue_for(self._queue, len(items))
            return self._stored(queue.enqueue_many(items, atomic=False), nonce)

    async def enqueue_many_async(self, calls: Iterable[tuple[Any, ...]]) -> list[Job[R]]:
        """`enqueue_many` without blocking the loop."""
        bodies, headers = self._bodies(calls), dict(self._headers)
        queue = await self._queue_async(len(bodies))
        with self._hooks(headers, len(bodies)):
            nonce = headers[NONCE_HEADER] = new_nonce()
            items = [self._item(body, headers | shape) for body, shape in bodies]
            if self._outbox is not None:
                return await self._to_outbox_async(items)
            positions = await queue.enqueue_many_async(items, atomic=False)
            return await self._stored_async(positions, nonce)

    async def _queue_async(self, jobs: int) -> Queue[Any]:
        storage = self._task._app._storage
        if self._outbox is not None:  # the worker that moves the jobs finds room for them
            return await storage.queue_async(self._queue)
        return await storage.queue_for_async(self._queue, jobs)

    def _bodies(self, calls: Iterable[tuple[Any, ...]]) -> list[tuple[Raw, dict[str, str]]]:
        listed = list(calls)
        if not all(isinstance(call, tuple) for call in listed):
            raise TypeError("enqueue_many takes a tuple of arguments for each job: [(1,), (2,)]")
        if self._dedup_id is not None and len(listed) > 1:
            raise ValueError("one dedup_id cannot serve several jobs: enqueue them one by one")
        return [self._task._signature.encode_call(call, {}) for call in listed]

    def _hooks(
        self, headers: dict[str, str], count: int | None = None
    ) -> AbstractContextManager[None]:
        outgoing = OutgoingJob(self._task.name, self._queue, headers)
        return self._task._app._hooks.enqueueing(outgoing, count)

    def _item(self, body: Raw, headers: dict[str, str]) -> Item[Raw]:
        return Item(
            body, key=self._key, headers=headers, delay=self._delay, dedup_id=self._dedup_id
        )

    def _job(self, place: Place) -> Job[R]:
        app = self._task._app
        return Job(app._storage, self._queue, place, app._find_task)

    def _stored(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if self._dedup_id is not None and positions:
            # The position may be that of an earlier job, which has a nonce of its own.
            place = place_at(self._task._app._storage, self._queue, positions[0])
            if place is not None:
                return [self._job(place)]
        return [self._job(Stamped(position, nonce)) for position in positions]

    async def _stored_async(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if self._dedup_id is None:
            return self._stored(positions, nonce)
        from asyncio import to_thread

        return await to_thread(self._stored, positions, nonce)

    def _driver(self) -> object:
        from stowq.tasks._outbox.drivers import Database, database_of, driver_for

        app = self._task._app

        def workers_database() -> Database:
            assert app._outbox is not None
            app._outbox_database = app._outbox_database or database_of(app._outbox)
            return app._outbox_database

        return driver_for(self._outbox, workers_database)

    def _to_outbox(self, items: list[Item[Raw]]) -> list[Job[R]]:
        from stowq.tasks._outbox.table import insert

        names = insert(self._driver(), self._task._app._storage, self._queue, items)
        return list(map(self._job, names))

    async def _to_outbox_async(self, items: list[Item[Raw]]) -> list[Job[R]]:
        from stowq.tasks._outbox.table import insert_async

        names = await insert_async(self._driver(), self._task._app._storage, self._queue, items)
        return list(map(self._job, names))


class Task(Enqueuer[P, R]):
    """A function that workers run. Made by `Tasks.task`. Calling it just calls the function."""

    def __init__(
        self,
        app: Tasks,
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
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.queue = checked_queue(queue)
        self.retry = retry
        self.timeout = None if timeout is None else seconds("timeout", timeout)
        if self.timeout == 0:
            raise ValueError("timeout must be above 0, or None for no limit")
        self.rate_limit = rate_limit
        self.concurrency = None if concurrency is None else at_least_one("concurrency", concurrency)
        self._app = app
        self._tag = f"{blake2b(name.encode(), digest_size=6).hexdigest()}:"
        self._rate = None if rate_limit is None else parse_rate(rate_limit)
        self._attempts = retry.attempts
        self._is_async = inspect.iscoroutinefunction(function)
        self._signature = signature_of(name, function)
        super().__init__(self, self.queue)

    def using(
        self,
        *,
        delay: Duration | datetime | None = None,
        key: str | None = None,
        dedup_id: str | None = None,
        queue: str | None = None,
        headers: Mapping[str, str] | None = None,
        outbox: object = None,
    ) -> Enqueuer[P, R]:
        """Options for the jobs that are enqueued through what this returns.

        Jobs of one `key` in one queue run one at a time, in order. A `dedup_id` that this task was
        given in the last five minutes returns the earlier job. `outbox` is a database connection
        or session, with whose transaction the job commits or rolls back.
        """
        if queue is not None and queue not in self._app._queue_names:
            raise ValueError(
                f"no worker would know of the queue {queue!r}: add it to Tasks(queues=[...])"
            )
        if dedup_id is not None and not isinstance(dedup_id, str):
            raise TypeError(f"dedup_id must be text, not {type(dedup_id).__name__}")
        if dedup_id == "":
            raise ValueError("dedup_id must not be empty")
        if headers and headers.keys() & OWN_HEADERS:
            raise ValueError(f"the headers {sorted(OWN_HEADERS)} are stowq's own")
        if outbox is not None and self._app._outbox is None:
            raise ValueError(
                "no worker would find this job: give Tasks(outbox=...) a function that connects "
                "to the same database"
            )
        return Enqueuer(self, queue or self.queue, delay, key, dedup_id, headers, outbox)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<stowq.tasks.Task {self.name}>"


class AsyncTask(Task[P, R]):
    """The task of an `async def` function."""

    if TYPE_CHECKING:

        def __call__(  # type: ignore[override]
            self, /, *args: P.args, **kwargs: P.kwargs
        ) -> Coroutine[Any, Any, R]: ...
