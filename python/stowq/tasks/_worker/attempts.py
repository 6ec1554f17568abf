"""One attempt at a job: calling its function, and recording how that ended."""

import asyncio
import logging
import os
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from inspect import isawaitable
from itertools import compress
from types import CoroutineType
from typing import Any

from msgspec import Struct

from stowq._backend.tasks import Result
from stowq._errors import Error
from stowq._native import ack_together
from stowq._os.locks import outer_lock
from stowq._os.scopes import Interrupted, Scope
from stowq._queue.contexts import private_copy
from stowq._reports import Failure, exc_info
from stowq.tasks._errors import GiveUp, JobTimeout, RetryLater
from stowq.tasks._running import Hooks, RunningJob, running, success_result
from stowq.tasks._store import notes
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._worker.log import log, log_cancel, log_failure, log_successes, retry

_NO_HOOKS = nullcontext()
# A job that is quicker is not checked for a cancel, which can only have come as it ended.
_STOPPABLE_SECONDS = 0.01


class Ending(Struct):
    value: Any = None
    error: BaseException | None = None


_NOTHING_RETURNED = Ending()


class Attempts:
    """`wait` runs an awaitable on an event loop in another thread, and returns its value."""

    def __init__(
        self, hooks: Hooks, store: JobStore, wait: Callable[[Awaitable[Any]], Any]
    ) -> None:
        self._store = store
        self._hooks = hooks
        self._wait = wait
        self._pid = os.getpid()
        self._max_bytes = self._store.backend.results.max_bytes
        self._stoppable = -1 if store.test_backend else _STOPPABLE_SECONDS
        self._flushing = outer_lock()  # Log handlers run under it.
        self._unflushed: deque[tuple[RunningJob, Result, float]] = deque()
        """Jobs that have succeeded, each with its result and how long it ran."""

    def call(self, job: RunningJob, scope: Scope) -> Ending:
        """Run a sync job, in a context of its own."""
        token, hooks, task = running.set(job), self._hooks, job.definition
        ending = _NOTHING_RETURNED  # It stands if an `around_job` hook swallows an exception.
        scope.enter()
        try:
            with hooks.running(job) if hooks.surround_jobs else _NO_HOOKS:
                try:
                    value = scope.call(task.function, *task.signature.decode_call(job.message))
                except Interrupted as interrupt:
                    raise timeout_of(job).with_traceback(interrupt.__traceback__) from None
                # A plain decorator can hide that a function is async.
                hidden = isinstance(value, CoroutineType)
                ending = Ending(self._wait(_within_timeout(job, value)) if hidden else value)
        except BaseException as error:
            if os.getpid() != self._pid:  # The job forked, and its child is on its way out.
                code = error.code if isinstance(error, SystemExit) else 1
                os._exit(code if isinstance(code, int) else int(code is not None))
            ending = Ending(error=error)
        running.reset(token)
        return ending

    async def call_async(self, job: RunningJob, scope: Scope) -> Ending:
        token, hooks, task = running.set(job), self._hooks, job.definition
        ending = _NOTHING_RETURNED
        scope.enter()
        try:
            with hooks.running(job) if hooks.surround_jobs else _NO_HOOKS:
                args, kwargs = task.signature.decode_call(job.message)
                ending = Ending(await _within_timeout(job, task.function(*args, **kwargs)))
        except BaseException as error:
            ending = Ending(error=error)
        running.reset(token)
        return ending

    def needs_waiting(self, job: RunningJob, ending: Ending) -> bool:
        """Whether `conclude` would wait for storage or run hooks."""
        is_plain_success = ending.error is None and job.attempt == 1 and not job.is_last_attempt
        has_notes = job.is_stopping or job.unsaved_progress is not None
        return bool(self._hooks.success) or has_notes or not is_plain_success

    def conclude(self, job: RunningJob, ending: Ending) -> None:
        """Record a failure, or leave a success for the next `flush`."""
        if job.permit is not None:
            job.permit.free()
        if job.unsaved_progress is not None:
            job.save_progress()
        error = timeout_of(job) if job.is_stopping else ending.error
        if error is None:
            error = self._succeed(job, ending.value)
        if error is not None:
            self.report_failure(job, error, record_failure(job, error))
        # A crash before the ack would leave a last attempt dead, although it has succeeded.
        elif self._hooks.success or job.is_last_attempt:
            self.flush()
            if not job.is_stopping:
                self.run_hooks(self._hooks.success, job, ending.value)
        # Only now: until a quarantined job's end is recorded, the next one's crash counts for it.
        if job.end_turn is not None:
            job.end_turn()

    def flush(self) -> int:
        """Store every thread's results with one sync, then ack their jobs. Returns how many."""
        with self._flushing:
            batch = [self._unflushed.popleft() for _ in range(len(self._unflushed))]
            if not batch:
                return 0
            count, store, backend = len(batch), self._store, self._store.backend
            slow = [job for job, _, seconds in batch if seconds > self._stoppable]
            if slow and (ended_early := _end_cancelled(slow)):
                batch = [each for each in batch if each[0] not in ended_early]
            results = [result for _, result, _ in batch]
            retry("store results", lambda: store.put_results(results, replace=True))
            tell = partial(store.tell_waiters, lambda: {j.store_key: r.body for j, r, _ in batch})
            retry("tell the jobs that wait", tell)
            for index in ack_together([job.message for job, _, _ in batch]):
                job = batch[index][0]
                try:
                    job.message.ack()
                except Error:
                    retry(f"ack job {job.id}", partial(backend.with_room, job.message.ack))
            if store.most_results is not None:
                # A waiter that has come since has found no result, and its job still running.
                retry("tell the jobs that wait", tell)
            positions = defaultdict(list)
            for result in results:
                positions[result.queue].append(result.position)
            for queue, ended in positions.items():
                backend.results.announce(queue, ended)
            if log.isEnabledFor(logging.INFO):
                log_successes(batch, backend.secret)
        return count

    def report_failure(self, job: RunningJob, error: BaseException, dead: bool) -> None:
        if job.is_stopping:
            return
        hooks = self._hooks.failure + (self._hooks.dead if dead else [])
        private_copy().run(self.run_hooks, hooks, job, error)

    def run_hooks(self, hooks: Iterable[Callable[..., object]], *args: object) -> None:
        """A hook that raises is logged, and changes nothing about the job."""
        for hook in hooks:
            try:
                self.run_hook(hook, *args)
            except Exception as error:
                name = getattr(hook, "__qualname__", hook)
                log.error("the hook %s raised", name, exc_info=exc_info(error))

    def run_hook(self, hook: Callable[..., object], *args: object) -> None:
        if isawaitable(returned := hook(*args)):
            self._wait(returned)

    def _succeed(self, job: RunningJob, value: Any) -> GiveUp | None:
        failures: list[Failure] = []
        if job.message.attempt > 1:
            read = partial(self._store.failures, job.queue, job.message.position)
            retry(f"read the failures of job {job.id}", lambda: failures.extend(read()))
        now = self._store.now()
        try:
            result = success_result(job, value, failures, now, self._max_bytes, self._pid)
        except Exception as error:
            # Another attempt would do the work again, and end the same way.
            return GiveUp(f"the task ran, but its result cannot be stored: {error}")
        self._unflushed.append((job, result, now - job.started))
        return None


async def _within_timeout(job: RunningJob, work: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(job.definition.timeout) as limit:
            return await work
    except TimeoutError as error:
        if limit.expired():
            # The cancellation says where the job was. Before 3.11.3 it is not the `__cause__`.
            raise timeout_of(job) from error.__context__
        raise


def timeout_of(job: RunningJob) -> JobTimeout:
    if job.is_stopping:
        return JobTimeout("the job was stopped, as it was cancelled")
    return JobTimeout(f"the job was stopped at its timeout of {job.definition.timeout:g} s")


def give_back(job: RunningJob) -> None:
    """Return a job to its queue, at no cost in attempts."""
    for release in filter(None, (job.permit and job.permit.free, job.end_turn)):
        release()
    retry(f"put job {job.id} back", job.message.release)


def _end_cancelled(jobs: Sequence[RunningJob]) -> set[RunningJob]:
    """Settle those that were asked to stop, mark them `is_stopping`, and return them."""
    store, keys, asked = jobs[0].store, [job.store_key for job in jobs], list[bool]()
    retry("look for cancels", lambda: asked.extend(notes.must_stop(store, keys)))
    for job, is_asked in zip(jobs, asked, strict=False):
        if is_asked:
            settle = partial(store.settle_stopped, job.queue, job.message, job.attempt)
            retry(f"cancel job {job.id}", settle)
            log_cancel(job)
        job.is_stopping = is_asked
    return set(compress(jobs, asked))


def record_failure(job: RunningJob, error: BaseException) -> bool:
    """Spend the attempt, and say whether that has left the job dead. A cancelled one ends here."""
    if _end_cancelled([job]):
        return False
    message, store = job.message, job.store.backend
    wait = None if isinstance(error, GiveUp) else job.definition.retry.wait_after(message.attempt)
    if wait is None:
        retry(f"mark job {job.id} dead", partial(job.store.reject, job.queue, message, error))
    else:
        wait = error.delay if isinstance(error, RetryLater) else wait
        nack = partial(message.nack, error, delay=wait)
        retry(f"put job {job.id} back", partial(store.with_room, nack))
    log_failure(job, error, wait)
    return wait is None
