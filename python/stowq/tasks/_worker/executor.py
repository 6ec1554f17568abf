"""Runs up to `concurrency` jobs at once in one process: sync ones in threads, async on a loop."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from stowq._errors import Closed, Error, Poisoned
from stowq._queue.contexts import clean_context, private_copy
from stowq.tasks._cron import Schedule
from stowq.tasks._running import RunningJob
from stowq.tasks._worker.attempts import Attempts
from stowq.tasks._worker.bell import Bell
from stowq.tasks._worker.forking import exit_now
from stowq.tasks._worker.intake import Intake
from stowq.tasks._worker.log import log
from stowq.tasks._worker.loop import LoopThread
from stowq.tasks._worker.plan import Plan
from stowq.tasks._worker.slate import Slate

# A job that has ended but is not yet acked runs again if the next one kills the process. So
# results share a sync only among jobs of tasks that have proved quick, where it is the main cost.
_QUICK_SECONDS = 0.001
_QUICK_STREAK = 32
_SHARED_SYNC_SECONDS = 0.01
# For results left waiting behind a job that turns out slow.
_FLUSH_BACKSTOP = 0.02
# What a cancelled coroutine has for its clean-up, before it is treated like a stuck sync job.
_CANCEL_SECONDS = 5
_IDLE_BACKSTOP = 1.0
# In a burst, jobs that other processes hold get half a second to come back, in case those are
# dead. It is counted in polls, so that a pause of this process does not use it up.
_BURST_POLL, _BURST_POLLS = 0.01, 50


class Executor:
    """A thread that ends a job takes the next by itself, so a backlog costs no hand-overs."""

    def __init__(
        self, plan: Plan, intake: Intake, attempts: Attempts, loop: LoopThread, slate: Slate
    ) -> None:
        self._plan = plan
        self._intake = intake
        self._attempts = attempts
        self._completions = attempts.completions
        self._loop = loop
        self._slate = slate
        self._free = list(range(plan.concurrency))
        self._threads = ThreadPoolExecutor(plan.concurrency, thread_name_prefix="stowq-job")
        self._bell = Bell()
        self._streaks: Counter[str] = Counter()
        self._flushed = 0.0
        self._idle_polls = 0
        self._unflushed = threading.Event()
        self._last_error = ""
        self._schedules: dict[str, list[Schedule]] = {}
        for schedule in plan.registry.schedules.values():
            self._schedules.setdefault(schedule.task.name, []).append(schedule)
        self._before_startup = copy_context()
        self._context = clean_context()
        """Each attempt, with its hooks, runs in a copy of this."""
        self.running: dict[int, tuple[RunningJob, int]] = {}
        """By lane: each job, and the thread that it is in."""

    def run(self, refill: Callable[[], object]) -> None:
        """Until `stop` and the end of the running jobs. A burst calls `refill` before it ends."""
        # What the start-up hooks have set is meant for the jobs.
        self._context = clean_context(since=self._before_startup)
        threading.Thread(target=self._flush_leftovers, name="stowq-flush", daemon=True).start()
        while not self._intake.stopped:
            if not self._free:
                self._bell.wait((), _IDLE_BACKSTOP)
            elif job := self._take():
                self._start(self._free.pop(), job)
            elif self._completions.flush():
                continue
            elif not self._plan.burst or not self._is_idle() or self._last_error:
                self._bell.wait(() if self._last_error else self._intake.filenos(), _IDLE_BACKSTOP)
            elif self._burst_is_over(refill):
                break
            else:
                self._bell.wait(self._intake.filenos(), _BURST_POLL)
        while not self._is_idle():
            self._bell.wait((), _IDLE_BACKSTOP)
        self._completions.flush()

    def stop(self) -> None:
        """Take no more jobs. Safe in a signal handler."""
        self._intake.stopped = True
        self._bell.ring()

    def wake(self) -> None:
        self._bell.ring()

    def _is_idle(self) -> bool:
        return len(self._free) == self._plan.concurrency

    def _burst_is_over(self, refill: Callable[[], object]) -> bool:
        if time.time() < (limited_until := self._intake.limited_until) + _BURST_POLL:
            self._idle_polls = 0
            return False
        self._idle_polls += 1
        refill()
        stats = [self._plan.store.queue(name).stats() for name in self._intake.readers]
        if self._idle_polls < _BURST_POLLS and any(
            each.in_flight or (each.ready and not each.paused) for each in stats
        ):
            return False
        if job := self._take():
            self._start(self._free.pop(), job)
        return job is None and self._intake.limited_until == limited_until

    def _take(self) -> RunningJob | None:
        if self._slate.is_stopped():
            self.stop()
        try:
            job = self._intake.take()
        except (Closed, Poisoned):
            raise
        except (Error, OSError) as error:
            if self._last_error != str(error):
                log.error("cannot take jobs, and will keep trying: %s", error)
            self._last_error = str(error)
            return None
        self._last_error = ""
        if job is not None and self._streaks[job.task] < _QUICK_STREAK:
            self._completions.flush()
        return job

    def _start(self, lane: int, job: RunningJob) -> None:
        self._idle_polls = 0
        # With one lane the job runs in the main thread, as the start-up hooks did.
        if job.definition.is_async or self._plan.concurrency == 1:
            self._serve(lane, job)
        else:
            self._threads.submit(self._serve, lane, job).add_done_callback(_exit_on_error)

    def _serve(self, lane: int, job: RunningJob | None) -> None:
        while job is not None:
            if job.definition.is_async:
                self._begin(lane, job, _CANCEL_SECONDS)
                self._loop.submit(self._serve_async(lane, job)).add_done_callback(_exit_on_error)
                return
            started, context = self._begin(lane, job, 0), private_copy(self._context)
            ending = context.run(self._attempts.call, job)
            ended = self._end(lane, job, started)
            context.run(self._attempts.conclude, job, ending)
            if (
                self._streaks[job.task] < _QUICK_STREAK
                or ended > self._flushed + _SHARED_SYNC_SECONDS
            ):
                self._completions.flush()
                self._flushed = time.monotonic()
            elif not self._unflushed.is_set():
                self._unflushed.set()
            job = self._take()
            if job is not None and self._free:
                self._bell.ring()  # we may have taken the wake-up that was meant for the idle lanes
        self._free.append(lane)
        self._bell.ring()

    async def _serve_async(self, lane: int, job: RunningJob) -> None:
        self.running[lane] = job, threading.get_ident()
        started, context = time.monotonic(), private_copy(self._context)
        # In a task of its own, so that a job that cancels its task cannot cancel this.
        attempt = self._attempts.call_async(job)
        ending = await asyncio.create_task(attempt, name=job.task, context=context)
        self._end(lane, job, started)
        if self._attempts.needs_waiting(job, ending):
            # A copy, since a callback that the job has left on the loop may be in the original.
            conclude = partial(context.copy().run, self._attempts.conclude, job, ending)
            await asyncio.wrap_future(self._threads.submit(conclude))
        else:
            self._attempts.conclude(job, ending)
        self._unflushed.set()
        self._free.append(lane)
        self._bell.ring()

    def _begin(self, lane: int, job: RunningJob, allowance: float) -> float:
        for schedule in self._schedules.get(job.task, ()):
            # Without the note the job counts as waiting, which at worst skips a tick.
            with suppress(Error, OSError):
                schedule.note_start(job)
        now = time.monotonic()
        deadline = now + (job.definition.timeout or math.inf) + allowance
        self.running[lane] = job, threading.get_ident()
        self._slate.write(lane, self._intake.numbers[job.queue], job.message.position, deadline)
        return now

    def _end(self, lane: int, job: RunningJob, started: float) -> float:
        self._slate.erase(lane)
        del self.running[lane]
        now, task = time.monotonic(), job.task
        # One slow job, which may only have lost the CPU, leaves a long streak standing.
        streak = self._streaks[task]
        is_quick = now - started < _QUICK_SECONDS
        self._streaks[task] = min(streak + 1, 4 * _QUICK_STREAK) if is_quick else streak // 2
        return now

    def _flush_leftovers(self) -> None:
        try:
            while self._unflushed.wait():
                time.sleep(_FLUSH_BACKSTOP)
                if time.monotonic() > self._flushed + _FLUSH_BACKSTOP:
                    self._unflushed.clear()
                    self._completions.flush()
        except BaseException as error:
            _exit_for(error)


def _exit_on_error(future: Future[Any]) -> None:
    if error := asyncio.CancelledError() if future.cancelled() else future.exception():
        _exit_for(error)


def _exit_for(error: BaseException) -> None:
    """A lane that has broken still holds its job, and only the end of the process frees that."""
    log.critical("the worker process cannot go on", exc_info=error)
    exit_now(1)
