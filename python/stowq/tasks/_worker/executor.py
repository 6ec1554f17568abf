"""Runs up to `concurrency` jobs at once in one process: sync ones in threads, async on a loop."""

from __future__ import annotations

import asyncio
import queue
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from itertools import compress, count
from math import inf
from threading import get_ident
from typing import NamedTuple

from msgspec import Struct

from stowq._errors import Closed, Error, Poisoned
from stowq._os.locks import Mutex
from stowq._os.loops import LoopThread
from stowq._os.processes import SharedMemory, memory_in_use
from stowq._os.scopes import Scope, track_scopes
from stowq._os.threads import start_thread
from stowq._os.waiting import Backoff, Flag
from stowq._queue.contexts import clean_context, private_copy
from stowq.tasks._cron import Schedule
from stowq.tasks._errors import GiveUp, JobTimeout
from stowq.tasks._running import RunningJob
from stowq.tasks._store import notes
from stowq.tasks._worker.attempts import Attempts, Ending, give_back, timeout_of
from stowq.tasks._worker.intake import Intake
from stowq.tasks._worker.log import log
from stowq.tasks._worker.plan import Plan

# A job that has ended but is not yet acked runs again if the next one kills the process. So
# results share a sync only among jobs of tasks that have proved quick, where it is the main cost.
_QUICK_SECONDS = 0.001
_QUICK_STREAK = 32
_SHARED_SYNC_SECONDS = 0.015
# For results left waiting behind a job that turns out slow.
_FLUSH_BACKSTOP = 0.02
# What a job has for its clean-up after its timeout, before it counts as stuck.
_INTERRUPT_SECONDS, _CANCEL_SECONDS = 1, 5
# What a failed attempt's threads have to end by themselves, and a job's last hooks to run.
_LINGER_SECONDS = 30
# How often running jobs are checked for a cancel, and what one that asks `cancelled` then has to
# end by itself.
_STOP_POLL, _STOP_GRACE = 0.2, 2
# In a burst, jobs that other processes hold get half a second to come back, in case those are
# dead. It is counted in polls, so that a pause of this process does not use it up.
_BURST_POLL, _BURST_POLLS = 0.01, 50
# How often a burst looks whether the jobs that a limit holds back are still there.
_LIMITED_POLL = 0.2

# The deadline comes last, so that a row is whole once it has one.
_ROW = struct.Struct("qq?d")
_ROW_SIZE = _ROW.size


class Row(NamedTuple):
    queue: int
    """Its number in `Intake.numbers`."""
    position: int
    has_ended: bool
    """The job's code has ended, and its outcome is being recorded."""
    deadline: float
    """When it counts as stuck, on the monotonic clock. It may be infinite, and is 0 if unused."""


class Scoreboard:
    """What a process is running, in memory that its supervisor can read however stuck it is.

    It has a row for each job that may run at once, and a last byte that says to take no more. Each
    row has a twin for the deadline of a cancel, since another thread than the job's writes that.
    """

    def __init__(self, memory: SharedMemory | bytearray) -> None:
        self._memory = memory
        self._rows = len(memory) // (2 * _ROW_SIZE)

    @staticmethod
    def size(concurrency: int) -> int:
        return 2 * concurrency * _ROW_SIZE + 1

    def write(self, running: Running, has_ended: bool, deadline: float) -> None:
        offset, position = running.row * _ROW_SIZE, running.job.message.position
        _ROW.pack_into(self._memory, offset, running.queue_number, position, has_ended, deadline)

    def shorten(self, running: Running, deadline: float) -> None:
        offset, position = (self._rows + running.row) * _ROW_SIZE, running.job.message.position
        _ROW.pack_into(self._memory, offset, running.queue_number, position, False, deadline)

    def read(self) -> dict[int, Row]:
        """The rows in use, without any that keeps changing between two readings."""
        for _ in range(3):
            if (first := self._memory[:-1]) == (second := self._memory[:-1]):
                break
        pairs = enumerate(zip(_ROW.iter_unpack(first), _ROW.iter_unpack(second), strict=True))
        rows = {row: Row(*one) for row, (one, other) in pairs if one[-1] and one == other}
        return {
            number: min(row, twin) if twin and twin[:-1] == row[:-1] else row
            for number, row in rows.items()
            if number < self._rows
            for twin in [rows.get(self._rows + number)]
        }

    def stop(self) -> None:
        """Unlike a word on the channel, this holds before any thread of the process has woken."""
        self._memory[-1] = 1

    def is_stopped(self) -> bool:
        return self._memory[-1] == 1


class Running(Struct):
    """An attempt, until its code, its threads and its programs have all ended."""

    job: RunningJob
    row: int
    queue_number: int
    scope: Scope
    thread: int
    started: float
    deadline: float
    timed_out: bool = False
    stop_at: float = inf
    """When a cancel takes effect. It is `-inf` once it has."""
    task: asyncio.Task[Ending] | None = None
    error: BaseException | None = None
    """How its own code failed, while its threads and programs are waited for."""


class Executor:
    """A thread that ends a job takes the next by itself, so a backlog costs no hand-overs.

    `on_retire` is called when the process should be replaced at once. `on_broken` gets an error of
    the worker's own, which has left a job held that only the end of the worker frees.
    """

    def __init__(
        self,
        plan: Plan,
        intake: Intake,
        attempts: Attempts,
        loop: LoopThread,
        scoreboard: Scoreboard,
        on_retire: Callable[[], object],
        on_broken: Callable[[BaseException], object],
    ) -> None:
        self._store, self._options = plan.store, plan.options
        self._intake, self._readers = intake, intake.readers
        self._attempts = attempts
        self._loop = loop
        self._scoreboard = scoreboard
        self._on_retire, self._on_broken = on_retire, on_broken
        self._owns_process = plan.options.processes > 0
        self._free_rows = list(range(plan.options.concurrency))
        # Looked up only now, since the application may have had gevent replace it.
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = self._unfinished_work = self._idle_polls = 0
        self._counting_work = Mutex()
        self._job_numbers = count(1)
        self._streaks: dict[str, int] = {}
        """For each task, about how many of its jobs in a row were quick."""
        self._flushed = self._next_timeout = self._next_look = 0.0
        self._has_unflushed, self._has_earlier_timeout = Flag(), Flag()
        self._is_abandoned = self._has_ended = False
        self._ended = Flag()
        self._last_error = ""
        self._schedules: dict[str, list[Schedule]] = {}
        for schedule in plan.registry.schedules.values():
            self._schedules.setdefault(schedule.task.name, []).append(schedule)
        self._context = clean_context()
        """Each attempt, with its hooks, runs in a copy of this."""
        # Second, or the decimal settings that the line above makes would count as a hook's.
        self._before_startup = copy_context()
        self.running: dict[int, Running] = {}
        self.between_jobs: deque[Callable[[], object]] = deque()
        """Calls to make where a job could run, so that with `concurrency=1` none runs beside."""
        self.is_spent = False
        """Whether it has stopped for `max_jobs` or `max_memory`."""

    # Dispatching

    def run(self, refill: Callable[[], object]) -> None:
        """Until `stop` and the end of the running jobs. A burst calls `refill` before it ends."""
        # What the start-up hooks have set is meant for the jobs.
        self._context = clean_context(since=self._before_startup)
        track_scopes()
        start_thread("stowq-flush", partial(self._guarded, self._flush_leftovers))
        start_thread("stowq-timeouts", partial(self._guarded, self._watch_timeouts))
        start_thread("stowq-cancels", partial(self._guarded, self._watch_cancels))
        try:
            self._dispatch(refill)
            while not self._is_idle():
                self._readers.wait_for_wake()
            self._attempts.flush()
        finally:
            self._has_ended = True
            self._ended.set()
            self._has_unflushed.set()
            self._has_earlier_timeout.set()
            for _ in range(self._threads):
                self._work.put(None)

    def stop(self) -> None:
        """Take no more jobs. Safe in a signal handler."""
        self._readers.stop()

    def abandon(self) -> None:
        """End the running jobs as far as is possible. Those that this harms spend no attempt."""
        self._is_abandoned = True
        self.stop()
        for running in self.running.copy().values():
            running.scope.kill_programs()
            if running.task and not self._owns_process:
                running.task.get_loop().call_soon_threadsafe(running.task.cancel)

    def _dispatch(self, refill: Callable[[], object]) -> None:
        while not self._readers.stopped:
            if not self._free_rows:
                self._readers.wait_for_wake()
            elif job := self._take():
                self._start(job)
            elif self._attempts.flush():
                continue
            elif self._last_error:
                self._readers.wait_for_wake()
            elif not self._options.burst or not self._is_idle():
                self._readers.wait()
            elif (pause := self._next_look - time.monotonic()) > 0:
                self._readers.wait(pause)
            elif self._burst_is_over(refill):
                return

    def _is_idle(self) -> bool:
        return len(self._free_rows) == self._options.concurrency

    def _burst_is_over(self, refill: Callable[[], object]) -> bool:
        refill()
        if self._intake.is_waiting():
            self._idle_polls, self._next_look = 0, time.monotonic() + _LIMITED_POLL
            return False
        self._idle_polls, self._next_look = self._idle_polls + 1, time.monotonic() + _BURST_POLL
        stats = [self._store.queue(name).stats() for name in self._intake.numbers]
        # A job that no worker here knows stays ready.
        if self._idle_polls < _BURST_POLLS and any(
            each.in_flight or (each.ready and not each.paused and not self._intake.unknown)
            for each in stats
        ):
            return False
        if job := self._take():
            self._start(job)
        return job is None and not self._intake.is_waiting()

    def _take(self) -> RunningJob | None:
        while self.between_jobs:
            with suppress(IndexError):  # Another thread has taken the last.
                self.between_jobs.popleft()()
        if self._scoreboard.is_stopped():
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
        if job is None:
            return None
        # Counted afterwards, and not under a lock, since taking a job can run hooks.
        if (most := self._options.max_jobs) and (number := next(self._job_numbers)) >= most:
            self._spend(f"it has reached max_jobs={most}")
            if number > most:  # Another thread took the last one at the same time.
                if job.permit:
                    with suppress(Error, OSError):
                        job.permit.give_back()
                give_back(job)
                return None
        if self._streaks.get(job.task, 0) < _QUICK_STREAK:
            self._attempts.flush()
        return job

    def _spend(self, reason: str) -> None:
        if not self._readers.stopped:
            self.is_spent = True
            self.stop()
            log.info("this process will be replaced when its jobs have ended: %s", reason)

    def _start(self, job: RunningJob) -> None:
        self._idle_polls, row = 0, self._free_rows.pop()
        # With one row the job runs in this thread, as the start-up hooks did.
        if job.definition.is_async or self._options.concurrency == 1:
            self._serve(row, job)
        else:
            self._in_thread(partial(self._serve, row, job))

    def _in_thread(self, work: Callable[[], object]) -> None:
        """Not a `ThreadPoolExecutor`, whose stuck threads keep their program from ending."""
        with self._counting_work:
            self._unfinished_work += 1
            if self._threads < min(self._unfinished_work, self._options.concurrency):
                self._threads += 1
                start_thread("stowq-job", self._do_work, daemon=not self._owns_process)
        self._work.put(work)

    def _do_work(self) -> None:
        while work := self._work.get():
            self._guarded(work)
            with self._counting_work:
                self._unfinished_work -= 1

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._on_broken(error)

    # One job

    def _serve(self, row: int, job: RunningJob) -> None:
        while not (running := self._begin(row, job)).job.definition.is_async:
            context = private_copy(self._context)
            ending = context.run(self._attempts.call, job, running.scope)
            if not context.run(self._conclude, running, ending):
                self._attempts.flush()
                self._flushed = time.monotonic()
            elif not self._has_unflushed.is_set:
                self._has_unflushed.set()
            if (taken := self._take()) is None:
                return self._free(running)
            job = taken
            if self._free_rows:
                self._readers.wake()  # We may have used the wake-up that was the dispatcher's.
        self._loop.loop.call_soon_threadsafe(self._guarded, partial(self._start_async, running))

    def _start_async(self, running: Running) -> None:
        """Callbacks go around the job's task, since a job can cancel any task on its loop."""
        job, context = running.job, private_copy(self._context)
        running.thread = get_ident()
        attempt = self._attempts.call_async(job, running.scope)
        running.task = asyncio.create_task(attempt, name=job.task, context=context)
        running.task.add_done_callback(
            lambda task: self._guarded(partial(self._end_async, running, context, task))
        )

    def _end_async(self, running: Running, context: Context, task: asyncio.Task[Ending]) -> None:
        try:
            ending = task.result()
        except asyncio.CancelledError as error:  # Before its first step, or after its last.
            ending = Ending(error=error)

        def finish() -> None:
            # A copy, since a callback that the job has left on the loop may be in the original.
            context.copy().run(self._conclude, running, ending)
            self._has_unflushed.set()
            self._free(running)

        if running.timed_out or self._attempts.needs_waiting(running.job, ending):
            self._in_thread(finish)
        else:
            finish()

    def _begin(self, row: int, job: RunningJob) -> Running:
        for schedule in self._schedules.get(job.task, ()):
            # Without the note the job counts as waiting, which at worst skips a tick.
            with suppress(Error, OSError):
                schedule.note_start(job)
        now = time.monotonic()
        deadline = now + (job.definition.timeout or inf)
        number = self._intake.numbers[job.queue]
        running = self.running[row] = Running(job, row, number, Scope(), get_ident(), now, deadline)
        self._publish_deadline(running)
        return running

    def _publish_deadline(self, running: Running) -> None:
        deadline, is_async = running.deadline, running.job.definition.is_async
        stuck = deadline + (_CANCEL_SECONDS if is_async else _INTERRUPT_SECONDS)
        self._scoreboard.write(running, False, stuck)
        if deadline < self._next_timeout:
            self._has_earlier_timeout.set()

    def _conclude(self, running: Running, ending: Ending) -> bool:
        """Record how the job's code has ended, and say whether its result may wait for a sync."""
        job = running.job
        if running.timed_out and not isinstance(ending.error, JobTimeout):
            # Its programs were killed under it, so whatever it returned or raised is in doubt.
            timeout = timeout_of(job)
            timeout.__cause__ = ending.error
            ending = Ending(error=timeout)
        if ending.error is not None:
            running.error = ending.error
            self._end_leftovers(running)
        del self.running[running.row]
        now, streak = time.monotonic(), self._streaks.get(job.task, 0)
        self._scoreboard.write(running, True, now + _LINGER_SECONDS)
        if now - running.started >= _QUICK_SECONDS:
            # One slow job, which may only have lost the CPU, leaves a long streak standing.
            streak = self._streaks[job.task] = streak // 2
        elif streak < 4 * _QUICK_STREAK:
            streak = self._streaks[job.task] = streak + 1
        if not (self._is_abandoned and (ending.error is not None or running.scope.has_killed)):
            self._attempts.conclude(job, ending)
        elif not self._owns_process:  # A process's jobs come back when it has ended.
            give_back(job)
        if self._options.max_memory and (used := memory_in_use()) > self._options.max_memory:
            self._spend(f"it has grown to {used / 1e6:,.0f} MB")
        return streak >= _QUICK_STREAK and now <= self._flushed + _SHARED_SYNC_SECONDS

    def _free(self, running: Running) -> None:
        self._scoreboard.write(running, True, 0)
        self._free_rows.append(running.row)
        self._readers.wake()

    def _flush_leftovers(self) -> None:
        while not self._has_ended and self._has_unflushed.wait():
            time.sleep(_FLUSH_BACKSTOP)
            if time.monotonic() > self._flushed + _FLUSH_BACKSTOP and not self._has_ended:
                self._has_unflushed.clear()
                self._attempts.flush()

    # Timeouts and cancels

    def _watch_cancels(self) -> None:
        """It also stores the progress that jobs have left unsaved."""
        while not self._ended.wait(_STOP_POLL):
            now = time.monotonic()
            slow = [
                each for each in self.running.copy().values() if each.started < now - _STOP_POLL / 4
            ]
            with suppress(Error, OSError):  # It is asked again, and at the latest at the job's end.
                if slow and notes.has_stops(self._store):
                    asked = notes.must_stop(self._store, [each.job.store_key for each in slow])
                    for running in compress(slow, asked):
                        self._cancel(running)
            for running in slow:
                if running.job.unsaved_progress is not None:
                    running.job.save_progress()

    def _cancel(self, running: Running) -> None:
        """Bring the job's timeout forward to now."""
        job, now = running.job, time.monotonic()
        if self.running.get(running.row) is not running or running.stop_at == -inf:
            return
        job.is_stopping, is_async = True, job.definition.is_async
        running.stop_at = min(running.stop_at, now + (_STOP_GRACE if job.looked_at else 0))
        if now < running.stop_at:
            return
        if running.task:
            running.task.get_loop().call_soon_threadsafe(running.task.cancel)
        running.stop_at, running.deadline = -inf, min(running.deadline, now)
        self._scoreboard.shorten(
            running, now + (_CANCEL_SECONDS if is_async else _INTERRUPT_SECONDS)
        )
        self._has_earlier_timeout.set()

    def _watch_timeouts(self) -> None:
        while not self._has_ended:
            self._next_timeout = inf  # Any job that begins during the search wakes us again.
            self._has_earlier_timeout.clear()
            now = time.monotonic()
            due = [now + 1]  # So that no job with a longer timeout needs to wake this thread.
            for running in self.running.copy().values():
                # A coroutine is cancelled by its loop, and may first end its threads by itself.
                deadline = running.deadline + running.job.definition.is_async * _INTERRUPT_SECONDS
                if deadline <= now:
                    self._time_out(running)
                else:
                    due.append(deadline)
            self._next_timeout = min(due)
            self._has_earlier_timeout.wait(min(due) - now)

    def _time_out(self, running: Running) -> None:
        was_known, running.timed_out = running.timed_out, True
        if self._owns_process:
            running.scope.interrupt()
        elif not was_known:
            event = "job %s %s, but with processes=0 its threads cannot be stopped"
            why = "was cancelled" if running.job.is_stopping else "has timed out"
            log.error(event, running.job.id, why)
        self._kill_programs(running)

    def _kill_programs(self, running: Running) -> bool:
        had_any = running.scope.kill_programs()
        # One of them may be a server that the job started on first use, and later jobs rely on.
        if had_any and self._owns_process and not self._readers.stopped:
            self.stop()
            self._on_retire()
        return had_any

    def _end_leftovers(self, running: Running) -> None:
        """Return when the threads and programs of a failed attempt cannot meet the next attempt.

        If that is never, the supervisor finds the row overdue, and ends the process.
        """
        job, scope, pauses = running.job, running.scope, Backoff(0.001, 0.1)
        while self._kill_programs(running):
            time.sleep(pauses.next())
        if job.is_stopping or (isinstance(running.error, JobTimeout) and job.definition.timeout):
            running.deadline = min(running.deadline, time.monotonic())
        elif job.is_last_attempt or isinstance(running.error, GiveUp):
            return
        elif scope.has_threads(daemons=False):
            log.warning("job %s has failed, and waits for the threads that it started", job.id)
            running.deadline = min(running.deadline, time.monotonic() + _LINGER_SECONDS)
            self._publish_deadline(running)
        while True:
            if is_late := time.monotonic() >= running.deadline:
                scope.cancel_waiting_calls()
            # What may be shared counts only where the end of the process can settle the doubt.
            strict = is_late and self._owns_process
            if scope.has_threads(daemons=strict):
                if is_late:
                    self._time_out(running)
            elif not self._kill_programs(running) and not (
                strict and scope.may_have_programs(since=running.started)
            ):
                return
            time.sleep(pauses.next())
