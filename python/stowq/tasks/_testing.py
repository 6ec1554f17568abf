"""`Testing`: an application's jobs, run by the test itself on a clock that it moves."""

import asyncio
import tempfile
import time
from bisect import bisect_right
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, closing
from contextvars import Context, copy_context
from dataclasses import fields
from datetime import UTC, datetime
from functools import partial
from math import inf
from typing import Any, Self

from stowq._backend import queue as seam
from stowq._backend.tasks import PRUNE_SECONDS
from stowq._native import seconds
from stowq._os.loops import LoopThread, wait_on
from stowq._os.scopes import Scope
from stowq._queue.contexts import clean_context, private_copy
from stowq._queue.paging import paged
from stowq._queue.queue import Queue
from stowq._units import Duration
from stowq.tasks._job import Job
from stowq.tasks._outbox import Relay
from stowq.tasks._registry import Registry
from stowq.tasks._running import RunningJob
from stowq.tasks._schedules import StoredSchedules
from stowq.tasks._store.directory import DirectoryStore
from stowq.tasks._store.ids import ref_of
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._worker.attempts import Attempts, Ending
from stowq.tasks._worker.intake import Intake

# The clock moves in whole milliseconds, so that no rounding leaves a job a hair short of due.
_TICKS_PER_SECOND = 1000
# With the clock standing still, only a job that enqueues itself or retries at once gets here.
_MAX_ATTEMPTS_PER_DRAIN = 100_000


class _StoppedStore(DirectoryStore):
    """A store whose queues and limits read the test's clock."""

    def __init__(self, path: str, now: float) -> None:
        self.now = now
        super().__init__(path, create=True, durability="process", clock=lambda: self.now)

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        queue = super().queue(name, create=create)
        queue._inner.set_clock(self.now)
        return queue


class _RankingStore(JobStore):
    """With the clock standing still, a job's rank is the number of jobs before it in all queues."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._records_made = 0
        self._shifts: dict[str, list[tuple[int, int]]] = {}
        """For each queue: from which position on how much is added to a position."""

    def queue_for(self, name: str, jobs: int) -> seam.Queue[Any]:
        tip, shifts = super().next_rank(name), self._shifts.setdefault(name, [(0, 0)])
        if (shift := self._count() - tip) > shifts[-1][1]:
            shifts.append((tip, shift))
        return super().queue_for(name, jobs)

    async def queue_for_async(self, name: str, jobs: int) -> seam.Queue[Any]:
        return self.queue_for(name, jobs)

    def rank(self, queue: str, position: int) -> int:
        shifts = self._shifts.get(queue, [(0, 0)])
        return position + shifts[bisect_right(shifts, (position, inf)) - 1][1]

    def next_rank(self, queue: str) -> int:
        self._records_made += 1
        return self._count()

    def _count(self) -> int:
        queues = self._open().queues.copy().values()
        return self._records_made + sum(each._inner.locate("latest") for each in queues)


class Testing:
    """Made by `Tasks.testing`. Start-up and shutdown hooks do not run, and the others do."""

    __test__ = False

    def __init__(self, registry: Registry, now: datetime | None) -> None:
        if now is not None and (not isinstance(now, datetime) or now.utcoffset() is None):
            raise ValueError(f"now must be an aware datetime, not {now!r}")
        self._registry = registry
        self._start = float(int(time.time())) if now is None else now.timestamp()
        self._ticks = 0
        self._next_prune, self._next_expiry = 0.0, inf
        self._dues: dict[tuple[str, int], float] = {}
        self._cleanup = ExitStack()
        self._caller_loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        registry, real = self._registry, self._registry.store
        with ExitStack() as cleanup:
            path = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stowq-testing-"))
            backend = self._backend = _StoppedStore(path, self._start)
            options = {each.name: getattr(real, each.name) for each in fields(real)}
            options |= {"path": path, "test_backend": backend, "now": lambda: backend.now}
            self._store = _RankingStore(**options)
            cleanup.callback(self._store.end_test)
            registry.store = self._store
            cleanup.callback(setattr, registry, "store", real)
            self._context = clean_context()
            self._loop = cleanup.enter_context(closing(LoopThread()))
            self._attempts = Attempts(registry.hooks, self._store, self._wait)
            self._intake = Intake(registry, self._store, self._attempts)
            cleanup.callback(self._intake.close)
            self._relay = Relay(self._store, registry.outbox) if registry.outbox else None
            if self._relay:
                cleanup.callback(self._relay.close)
            self._schedules = StoredSchedules(self._store)
            self._fire_schedules()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> datetime:
        """What the clock says. It is stowq's alone: `datetime.now()` in a task is not changed."""
        return datetime.fromtimestamp(self._backend.now, UTC)

    def drain(self) -> int:
        """Run jobs until none is due, and return the number of attempts made.

        A task's exception is not raised here: it fails the attempt, as in a worker.
        """
        count = 0
        for count, job in enumerate(self._due_jobs(), start=1):  # noqa: B007
            context = private_copy(self._context)
            if job.definition.is_async:
                ending, context = context.run(self._wait, self._call_async(job))
            else:
                ending = context.run(self._attempts.call, job, Scope())
            context.run(self._conclude, job, ending)
        return count

    async def drain_async(self) -> int:
        """`drain`, with async tasks and hooks on the caller's loop."""
        count = 0
        self._caller_loop = asyncio.get_running_loop()
        try:
            for job in self._due_jobs():
                count, context = count + 1, private_copy(self._context)
                if job.definition.is_async:
                    task = asyncio.create_task(self._call_async(job), context=context)
                    ending, context = await task
                else:
                    ending = await asyncio.to_thread(context.run, self._attempts.call, job, Scope())
                await asyncio.to_thread(context.run, self._conclude, job, ending)
        finally:
            self._caller_loop = None
        return count

    def advance(self, duration: Duration) -> None:
        """Move the clock, running nothing. A schedule that missed many ticks is then due once."""
        self._move_to(self._ticks + round(seconds("duration", duration) * _TICKS_PER_SECOND))

    def run_for(self, duration: Duration) -> int:
        """Live through `duration` as a worker would, and return the number of attempts made.

        The clock stops at every retry, delay, turn of a rate limit and cron tick on the way.
        """
        end = self._ticks + round(seconds("duration", duration) * _TICKS_PER_SECOND)
        count = self.drain()
        while self._ticks < end:
            waits = [due - self._backend.now for due in self._due_times()]
            step = max(round(min(waits) * _TICKS_PER_SECOND), 1) if waits else end
            self._move_to(min(self._ticks + step, end))
            count += self.drain()
        return count

    def pending(self) -> list[Job[Any]]:
        """The jobs that are queued or scheduled, each queue's in the order of their enqueueing."""
        self._gather()
        found = [
            (queue, record.position, ref_of(record))
            for queue in self._registry.queue_names
            for state in ("ready", "delayed")
            for record in self._records(queue, state)
        ]
        return [Job(self._store, q, ref, self._registry.find) for q, _, ref in sorted(found)]

    def _due_jobs(self) -> Iterator[RunningJob]:
        self._serve_queues()
        self._intake.sweep()
        for _ in range(_MAX_ATTEMPTS_PER_DRAIN):
            self._gather()
            self._serve_queues()
            if (job := self._intake.take()) is None:
                self._next_expiry = self._store.sweep()
                if (job := self._intake.take()) is None:
                    return
            yield job
        raise RuntimeError(
            f"drain() has made {_MAX_ATTEMPTS_PER_DRAIN:,} attempts and jobs are still due: does "
            "one enqueue itself, or retry for ever, with no delay?"
        )

    def _serve_queues(self) -> None:
        for queue in self._registry.queue_names:
            if queue not in self._intake.numbers:
                self._intake.serve(queue)

    async def _call_async(self, job: RunningJob) -> tuple[Ending, Context]:
        """Also returns the context as the job has left it, for its hooks."""
        return await self._attempts.call_async(job, Scope()), copy_context()

    def _conclude(self, job: RunningJob, ending: Ending) -> None:
        if isinstance(ending.error, KeyboardInterrupt):
            job.message.release()
            raise ending.error
        self._attempts.conclude(job, ending)
        self._attempts.flush()

    def _gather(self) -> None:
        self._fire_schedules()
        if self._relay:
            self._relay.run()

    def _fire_schedules(self) -> list[float]:
        ticks = [schedule.fire(self._store) for schedule in self._registry.schedules.values()]
        return [tick for tick in [*ticks, self._schedules.fire_due()] if tick < inf]

    def _due_times(self) -> Iterator[float]:
        yield from self._fire_schedules()
        if self._next_expiry < inf:
            yield self._next_expiry
        if (turn := self._intake.next_turn()) < inf:
            yield turn
        for name in self._registry.queue_names:
            for record in self._records(name, "delayed"):
                job = name, record.position
                if self._dues.get(job, 0) <= self._backend.now:  # else it cannot have changed
                    progress = self._store.queue(name)._inner.progress(record.position)
                    self._dues[job] = progress.due.timestamp() if progress and progress.due else 0
                yield self._dues[job]

    def _records(self, queue: str, state: Any) -> Iterator[Any]:
        return paged(partial(self._store.queue(queue)._inner.pending, state))

    def _move_to(self, ticks: int) -> None:
        self._ticks = ticks
        self._backend.now = self._start + ticks / _TICKS_PER_SECOND
        for name in self._backend.queue_names():
            self._backend.queue(name)  # It sets the queue's clock.
        if self._backend.now >= self._next_prune:
            self._store.prune()
            self._next_prune = self._backend.now + PRUNE_SECONDS

    def _wait(self, awaitable: Awaitable[Any]) -> Any:
        if self._caller_loop is None:
            return self._loop.wait(awaitable)
        return wait_on(self._caller_loop, awaitable)
