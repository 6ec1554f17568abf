"""`Task`: a function that can be enqueued."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial, update_wrapper
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from msgspec import Raw

from stowq._backend.queue import Queue
from stowq._native import Item, Retry
from stowq._units import Duration
from stowq.tasks._definition import TaskDefinition, checked_priority
from stowq.tasks._drivers import Driver, Statement
from stowq.tasks._job import Job
from stowq.tasks._overrides import AS_THE_TASK, Default, header_of
from stowq.tasks._registry import Registry
from stowq.tasks._running import RunningJob
from stowq.tasks._store import ids
from stowq.tasks._store.base import off_loop
from stowq.tasks._store.flows.submit import submit
from stowq.tasks._store.layout import Call
from stowq.tasks._store.reports import When
from stowq.tasks._workflow import Workflow

P = ParamSpec("P")
R = TypeVar("R")


class Enqueuer(Generic[P, R]):
    """A task with options for its jobs. Made by `Task.using`."""

    def __init__(
        self,
        registry: Registry,
        task: TaskDefinition,
        queue: str,
        headers: Mapping[str, str] | None = None,
        outbox: object = None,
        workflow: Workflow | None = None,
        **options: Any,
    ) -> None:
        self._registry = registry
        self._task = task
        self._queue = queue
        self._headers = {**(headers or {}), ids.TASK_HEADER: task.name}
        self._hooks = partial(registry.hooks.enqueueing, task.name, queue)
        self._outbox = outbox
        self._workflow = workflow
        self._is_relayed = outbox is not None or workflow is not None
        """Whether its jobs are stored elsewhere first, and reach their queue from there."""
        self._options = {name: value for name, value in options.items() if value is not None}
        """The queue's own, such as `key` and `delay`."""
        self._has_dedup_id = options.get("dedup_id") is not None

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store a job that calls the task with these arguments. It is on disk when this returns.

        Raises:
            TypeError: An argument does not fit the task's signature, or would arrive changed.
            DiskFull: There is no room for the job, or for its result.
            NotFound: A job in `after` has ended, and its result has expired.
        """
        body, call_headers = self._task.signature.encode_call(args, kwargs)
        headers = self._headers | call_headers
        with self._hooks(headers):
            if self._is_relayed:
                return self._to_relay([Item(body, headers=headers, **self._options)])[0]
            nonce = headers[ids.NONCE_HEADER] = ids.new_nonce()
            queue = self._registry.store.queue_for(self._queue, 1)
            position = queue.enqueue(body, headers=headers, **self._options)
        return self._stored([position], nonce)[0]

    async def enqueue_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue` without blocking the loop."""
        body, call_headers = self._task.signature.encode_call(args, kwargs)
        headers = self._headers | call_headers
        queue = await self._queue_async(1)
        with self._hooks(headers):
            if self._is_relayed:
                item = Item(body, headers=headers, **self._options)
                return (await self._to_relay_async([item]))[0]
            nonce = headers[ids.NONCE_HEADER] = ids.new_nonce()
            position = await queue.enqueue_async(body, headers=headers, **self._options)
        return (await self._stored_async([position], nonce))[0]

    def enqueue_many(self, calls: Iterable[tuple[Any, ...]]) -> list[Job[R]]:
        """Store many jobs with one sync, and return them in order. It raises as `enqueue` does.

        Args:
            calls: A tuple of positional arguments for each job. If one is wrong, none is stored.
        """
        bodies, headers = self._bodies(calls), dict(self._headers)
        with self._hooks(headers, len(bodies)):
            nonce = headers[ids.NONCE_HEADER] = ids.new_nonce()
            items = [Item(body, headers=headers | own, **self._options) for body, own in bodies]
            if self._is_relayed:
                return self._to_relay(items)
            queue = self._registry.store.queue_for(self._queue, len(items))
            return self._stored(queue.enqueue_many(items, atomic=False), nonce)

    async def enqueue_many_async(self, calls: Iterable[tuple[Any, ...]]) -> list[Job[R]]:
        """`enqueue_many` without blocking the loop."""
        bodies, headers = self._bodies(calls), dict(self._headers)
        queue = await self._queue_async(len(bodies))
        with self._hooks(headers, len(bodies)):
            nonce = headers[ids.NONCE_HEADER] = ids.new_nonce()
            items = [Item(body, headers=headers | own, **self._options) for body, own in bodies]
            if self._is_relayed:
                return await self._to_relay_async(items)
            positions = await queue.enqueue_many_async(items, atomic=False)
            return await self._stored_async(positions, nonce)

    async def _queue_async(self, jobs: int) -> Queue[Any]:
        store = self._registry.store
        if self._is_relayed:  # whoever moves the jobs finds room for them
            return await store.queue_async(self._queue)
        return await store.queue_for_async(self._queue, jobs)

    def _bodies(self, calls: Iterable[tuple[Any, ...]]) -> list[tuple[Raw, dict[str, str]]]:
        listed = list(calls)
        if not all(isinstance(call, tuple) for call in listed):
            raise TypeError("enqueue_many takes a tuple of arguments for each job: [(1,), (2,)]")
        option = "dedup_id" if self._has_dedup_id else self._workflow and self._workflow.option
        if option and len(listed) > 1:
            raise ValueError(f"one {option} cannot serve several jobs: enqueue them one by one")
        return [self._task.signature.encode_call(call, {}) for call in listed]

    def _job(self, ref: ids.JobRef) -> Job[R]:
        return Job(self._registry.store, self._queue, ref, self._registry.find)

    def _stored(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if self._has_dedup_id and positions:
            # The position may be that of an earlier job, which has a nonce of its own.
            ref = self._registry.store.ref_at(self._queue, positions[0])
            if ref is not None:
                return [self._job(ref)]
        return [self._job(ids.Stamped(position, nonce)) for position in positions]

    async def _stored_async(self, positions: Sequence[int], nonce: str) -> list[Job[R]]:
        if not self._has_dedup_id:
            return self._stored(positions, nonce)
        return await off_loop(self._stored, positions, nonce)

    def _calls(self, items: list[Item[Raw]]) -> list[Call]:
        store = self._registry.store
        flow, now = self._workflow.flow(store) if self._workflow else None, store.now()
        return [Call.of(item, now, flow) for item in items]

    def _submit(self, calls: list[Call]) -> list[Job[R]]:
        store, find = self._registry.store, self._registry.find
        return [Job(store, *ids.from_key(key), find) for key in submit(store, self._queue, calls)]

    def _to_relay(self, items: list[Item[Raw]]) -> list[Job[R]]:
        if self._outbox is None:
            return self._submit(self._calls(items))
        driver, statements, names = self._prepare_rows(items)
        for statement in statements:
            driver.execute(statement)
        return list(map(self._job, names))

    async def _to_relay_async(self, items: list[Item[Raw]]) -> list[Job[R]]:
        if self._outbox is None:
            return await off_loop(self._submit, self._calls(items))
        driver, statements, names = self._prepare_rows(items)
        for statement in statements:
            await driver.execute_async(statement)
        return list(map(self._job, names))

    def _prepare_rows(self, items: list[Item[Raw]]) -> tuple[Driver, list[Statement], list[str]]:
        assert self._registry.outbox is not None
        store, calls = self._registry.store, self._calls(items)
        return self._registry.outbox.prepare(self._outbox, store, self._queue, calls)


class Task(TaskDefinition, Enqueuer[P, R]):
    """A function that workers run. Made by `Tasks.task`. Calling it just calls the function."""

    def __init__(self, registry: Registry, function: Callable[..., Any], **given: Any) -> None:
        TaskDefinition.__init__(self, function, **given)
        Enqueuer.__init__(self, registry, self, self.queue, priority=self.priority or None)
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
        priority: int | None = None,
        tenant: str | None = None,
        expires: Duration | datetime | None = None,
        timeout: Duration | Default | None = AS_THE_TASK,
        retry: Retry | None = None,
        job_name: str | None = None,
        unique: str | None = None,
        debounce: str | None = None,
        after: Iterable[Job[Any] | RunningJob | str] | None = None,
        when: When = "succeeded",
    ) -> Enqueuer[P, R]:
        """Options for the jobs that are enqueued through what this returns.

        Args:
            delay: How long the job waits before it can run, or until when.
            key: A queue's jobs with the same key run one at a time, in order.
            dedup_id: If this task was given it in the last five minutes, `enqueue` stores nothing
                and returns the earlier job.
            queue: Another of the application's queues.
            headers: Text for `current_job().headers`.
            outbox: A database connection or session, with whose transaction the job commits.
            priority: From -100 to 100, in place of the task's. Higher goes first.
            tenant: Whose job it is. Tenants take turns, and each has its own limits.
            expires: The job is cancelled unless it has started within this time, or by then.
            timeout: How long one attempt may take, in place of the task's. None is no limit.
            retry: In place of the task's.
            job_name: Your own name for the job, for `Tasks.job`. While a job of the application
                has it, `enqueue` stores nothing and returns that job.
            unique: If the task has a job with this name that has not started, `enqueue` stores
                nothing and returns that job.
            debounce: The same, but that job gets the new arguments and options.
            after: Jobs, or their ids. The job is "blocked" until `when` holds for them.
            when: "succeeded" if all have, "ended" if all have succeeded or are dead or cancelled,
                and "failed" if any is dead or cancelled.

        Raises:
            ValueError: The application does not have this queue, or has no outbox, or an option is
                out of range, or two of them exclude each other.
        """
        if queue is not None and queue not in self._registry.queue_names:
            raise ValueError(
                f"no worker would know of the queue {queue!r}: add it to Tasks(queues=[...])"
            )
        if headers is not None or tenant is not None or expires is not None:
            Item(None, headers=headers, tenant=tenant, expires=expires)  # It checks them.
        if headers and headers.keys() & ids.OWN_HEADERS:
            raise ValueError(f"the headers {sorted(ids.OWN_HEADERS)} are stowq's own")
        if outbox is not None and self._registry.outbox is None:
            raise ValueError(
                "no worker would find this job: give Tasks(outbox=...) a function that connects "
                "to the same database"
            )
        if dedup_id is not None:
            if not isinstance(dedup_id, str):
                raise TypeError(f"dedup_id must be text, not {type(dedup_id).__name__}")
            if not dedup_id:
                raise ValueError("dedup_id must not be empty")
            # Two tasks that both use an order's number must not swallow each other's jobs.
            dedup_id = f"{blake2b(self.name.encode(), digest_size=6).hexdigest()}:{dedup_id}"
        if own := header_of(timeout, retry):
            headers = {**(headers or {}), ids.OPTIONS_HEADER: own}
        names = {"job_name": job_name, "unique": unique, "debounce": debounce}
        workflow = Workflow.of(self._registry.store, self.name, names, after, when)
        if workflow and dedup_id is not None:
            raise ValueError(f"dedup_id cannot go with {workflow.option or 'after'}: use job_name")
        return Enqueuer(
            self._registry,
            self,
            queue or self.queue,
            headers,
            outbox,
            workflow,
            key=key,
            delay=delay,
            dedup_id=dedup_id,
            priority=(self.priority if priority is None else checked_priority(priority)) or None,
            tenant=tenant,
            expires=expires,
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function here and now, with no job."""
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
