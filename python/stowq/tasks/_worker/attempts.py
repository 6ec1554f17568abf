"""One attempt at a job: calling its function, and recording how that ended."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any, NamedTuple

from stowq._queue.contexts import private_copy
from stowq._reports import Failure, exc_info
from stowq.tasks._errors import GiveUp, JobTimeout, RetryLater
from stowq.tasks._running import Hooks, RunningJob, running, success_result
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._worker.completions import Completions
from stowq.tasks._worker.log import insist, log, log_failure

_NO_HOOKS = nullcontext()


class Ending(NamedTuple):
    value: Any = None
    error: BaseException | None = None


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
        self.completions = Completions(self._store)

    def call(self, job: RunningJob) -> Ending:
        token, hooks, ending = running.set(job), self._hooks, Ending()
        try:
            with hooks.running(job) if hooks.surround_jobs else _NO_HOOKS:
                args, kwargs = job.definition.signature.decode_call(job.message)
                value = job.definition.function(*args, **kwargs)
                # A plain decorator can hide that a function is async.
                hidden = isinstance(value, CoroutineType)
                ending = Ending(self._wait(value) if hidden else value)
        except BaseException as error:
            if os.getpid() != self._pid:  # the job forked, and its child is on its way out
                code = error.code if isinstance(error, SystemExit) else 1
                os._exit(code if isinstance(code, int) else int(code is not None))
            ending = Ending(error=error)
        running.reset(token)
        _free_slot(job)
        return ending

    async def call_async(self, job: RunningJob) -> Ending:
        token, hooks, ending = running.set(job), self._hooks, Ending()
        try:
            with hooks.running(job) if hooks.surround_jobs else _NO_HOOKS:
                args, kwargs = job.definition.signature.decode_call(job.message)
                try:
                    async with asyncio.timeout(job.definition.timeout) as limit:
                        ending = Ending(await job.definition.function(*args, **kwargs))
                except TimeoutError as error:
                    if limit.expired():
                        raise timeout_of(job) from error.__cause__
                    raise
        except BaseException as error:
            ending = Ending(error=error)
        running.reset(token)
        _free_slot(job)
        return ending

    def needs_waiting(self, job: RunningJob, ending: Ending) -> bool:
        """Whether `conclude` would wait for storage or run hooks."""
        return ending.error is not None or job.attempt > 1 or self._flushes_at_once(job)

    def conclude(self, job: RunningJob, ending: Ending) -> None:
        """Record a failure, or leave a success for `completions` to flush."""
        error = self._succeed(job, ending.value) if ending.error is None else ending.error
        if error is not None:
            self.report_failure(job, error, record_failure(job, error))
        elif self._flushes_at_once(job):
            self.completions.flush()
            self.run_hooks(self._hooks.success, job, ending.value)
        # Only now: until a suspect's end is recorded, the next one's crash would count against it.
        if job.end_turn is not None:
            job.end_turn()

    def report_failure(self, job: RunningJob, error: BaseException, dead: bool) -> None:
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

    def _flushes_at_once(self, job: RunningJob) -> bool:
        # A crash before the ack would leave a last attempt dead, although it has succeeded.
        return bool(self._hooks.success) or job.is_last_attempt

    def _succeed(self, job: RunningJob, value: Any) -> GiveUp | None:
        failures: list[Failure] = []
        if job.message.attempt > 1:
            read = partial(self._store.failures, job.queue, job.message.position)
            insist(f"read the failures of job {job.id}", lambda: failures.extend(read()))
        try:
            result = success_result(job, value, failures, self._max_bytes)
        except Exception as error:
            # Another attempt would do the work again, and end the same way.
            return GiveUp(f"the task ran, but its result cannot be stored: {error}")
        self.completions.waiting.append((job, result, self._store.now() - job.started))
        return None


def timeout_of(job: RunningJob) -> JobTimeout:
    return JobTimeout(f"the job was stopped at its timeout of {job.definition.timeout:g} s")


def record_failure(job: RunningJob, error: BaseException) -> bool:
    """Spend the attempt, and say whether that has left the job dead."""
    message, store = job.message, job.store.backend
    wait = None if isinstance(error, GiveUp) else job.definition.retry.wait_after(message.attempt)
    if wait is None:
        insist(f"mark job {job.id} dead", lambda: store.with_room(partial(message.reject, error)))
        store.results.announce(job.queue, [message.position])
    else:
        wait = error.delay if isinstance(error, RetryLater) else wait
        nack = partial(message.nack, error, delay=wait)
        insist(f"put job {job.id} back", partial(store.with_room, nack))
    log_failure(job, error, wait)
    return wait is None


def _free_slot(job: RunningJob) -> None:
    if job.free_slot is not None:
        job.free_slot()
