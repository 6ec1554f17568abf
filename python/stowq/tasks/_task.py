"""`Task`: a function that can be enqueued."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import update_wrapper
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from msgspec import Raw

from stowq._backend.queue import Queue
from stowq._native import Item
from stowq._units import Duration
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._job import Job
from stowq.tasks._registry import Registry
from stowq.tasks._store.ids import (
    NONCE_HEADER,
    OWN_HEADERS,
    TASK_HEADER,
    JobRef,
    Stamped,
    new_nonce,
)
from stowq.tasks._store.jobs import CurrentStore, off_loop

P = ParamSpec("P")
R = TypeVar("R")


class Enqueuer(Generic[P, R]):
    """A task with options for its jobs. Made by `Task.using`."""

    def __init__(
        self,
        registry: Registry,
        current: CurrentStore,
        task: TaskDefinition,
        queue: str,
        delay: Duration | datetime | None = None,
        key: str | None = None,
        dedup_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        outbox: object = None,
    ) -> None:
        self._registry = registry
        self._current = current
        self._task = task
        self._queue = queue
        self._delay = delay
        self._key = key
        # Two tasks that both use an order's number must not swallow each other's jobs.
        self._dedup_id = None if dedup_id is None else f"{_tag(task.name)}:{dedup_id}"
        self._headers = {**(headers or {}), TASK_HEADER: task.name}
        self._outbox = outbox

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Check the arguments and store a job. It is on disk when this returns."""
        body, shape = self._task.signature.encode_call(args, kwargs)
        headers = self._headers | shape
        with self._hooks(headers):
            if self._outbox is not None:
                return self._to_outbox([self._item(body, headers)])[0]
            nonce = headers[NONCE_HEADER] = new_nonce()
            position = self._current.store.queue_for(self._queue, 1).enqueue(
                body, key=self._key, headers=headers, delay=self._delay, dedup_id=self._dedup_id
            )
        return self._stored([position], nonce)[0]

    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue` without blocking the loop."""
        body, shape = self._task.signature.encode_call(args, kwargs)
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
            queue = self._current.store.queue_for(self._queue, len(items))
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
        store = self._current.store
        if self._outbox is not None:  # the worker that moves the jobs finds room for them
            return await store.queue_async(self._queue)
        return await store.queue_for_async(self._queue, jobs)

    def _bodies(self, calls: Iterable[tuple[Any, ...]]) -> list[tuple[Raw, dict[str, str]]]:
        listed = list(calls)
        if not all(isinstance(call, tuple) for call in listed):
            raise TypeError("enqueue_many takes a tuple of arguments for each job: [(1,), (2,)]")
        if self._dedup_id is not None and len(listed) > 1:
            raise ValueError("one dedup_id cannot serve several jobs: enqueue them one by one")
        return [self._task.signature.encode_call(call, {}) for call in listed]

    def _hooks(
        self, headers: dict[str, str], count: int | None = None
    ) -> AbstractContextManager[None]:
        return self._registry.hooks.enqueueing(self._task.name, self._queue, headers, count)

    def _item(self, body: Raw, headers: dict[str, str]) -> Item[Raw]:
        return Item(
            body, key=self._key, headers=headers, delay=self._delay, dedup_id=self._dedup_id
        )

    def _job(self, ref: JobRef) -> Job[R]:
        return Job(self._current.store, self._queue, ref, self._registry.find)

    def _stored(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if self._dedup_id is not None and positions:
            # The position may be that of an earlier job, which has a nonce of its own.
            ref = self._current.store.ref_at(self._queue, positions[0])
            if ref is not None:
                return [self._job(ref)]
        return [self._job(Stamped(position, nonce)) for position in positions]

    async def _stored_async(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if self._dedup_id is None:
            return self._stored(positions, nonce)
        return await off_loop(self._stored, positions, nonce)

    def _to_outbox(self, items: list[Item[Raw]]) -> list[Job[R]]:
        outbox, store = self._registry.outbox, self._current.store
        assert outbox is not None
        return list(map(self._job, outbox.insert(self._outbox, store, self._queue, items)))

    async def _to_outbox_async(self, items: list[Item[Raw]]) -> list[Job[R]]:
        outbox, store = self._registry.outbox, self._current.store
        assert outbox is not None
        names = await outbox.insert_async(self._outbox, store, self._queue, items)
        return list(map(self._job, names))


class Task(TaskDefinition, Enqueuer[P, R]):
    """A function that workers run. Made by `Tasks.task`. Calling it just calls the function."""

    def __init__(
        self,
        registry: Registry,
        current: CurrentStore,
        function: Callable[..., Any],
        **options: Any,
    ) -> None:
        TaskDefinition.__init__(self, function, **options)
        Enqueuer.__init__(self, registry, current, self, self.queue)
        update_wrapper(self, function, updated=())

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
        if queue is not None and queue not in self._registry.queue_names:
            raise ValueError(
                f"no worker would know of the queue {queue!r}: add it to Tasks(queues=[...])"
            )
        if dedup_id is not None and not isinstance(dedup_id, str):
            raise TypeError(f"dedup_id must be text, not {type(dedup_id).__name__}")
        if dedup_id == "":
            raise ValueError("dedup_id must not be empty")
        if headers and headers.keys() & OWN_HEADERS:
            raise ValueError(f"the headers {sorted(OWN_HEADERS)} are stowq's own")
        if outbox is not None and self._registry.outbox is None:
            raise ValueError(
                "no worker would find this job: give Tasks(outbox=...) a function that connects "
                "to the same database"
            )
        return Enqueuer(
            self._registry,
            self._current,
            self,
            queue or self.queue,
            delay,
            key,
            dedup_id,
            headers,
            outbox,
        )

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


def _tag(task: str) -> str:
    return blake2b(task.encode(), digest_size=6).hexdigest()
