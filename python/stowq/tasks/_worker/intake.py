"""Takes messages from the queues, and lets through those that should run now."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from stowq._backend.queue import Message, Queue, Reader
from stowq._errors import DiskFull
from stowq._native import Retry
from stowq._os.locks import Mutex
from stowq._queue.poison import POISON_DEATHS, Quarantine, deaths
from stowq._queue.readers import Readers
from stowq.tasks._errors import WorkerDied
from stowq.tasks._registry import Registry
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import NAME_HEADER, TASK_HEADER
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.status import NO_ATTEMPTS_LEFT
from stowq.tasks._worker.attempts import Attempts
from stowq.tasks._worker.log import log, log_failure, one_line, retry

# Each pair is the wait of the first job in line, and the longest gap between those behind it.
_FOR_A_SLOT = 0.025, 0.01
_FOR_POISON = 0.2, 0.01
_FOR_A_NEWER_WORKER = 2.0, 0.004
# Jobs that come back go before fresh ones. However slow the store, they get a quarter of the time.
_PACE_IN_ROUNDS = 4
_SHORTEST_ROUND = 0.00001
# More jobs come back than can start, so that those which were cancelled meanwhile leave no hole.
_JOBS_PER_START = 16
# A long line is packed closer, so that its jobs still come back about this often.
_ROUND_SECONDS = 600
# Neither of those makes a line cost more than 200 returns a second.
_CHEAP_STEP = 0.005
# Jobs that are due this close together come back at once, with one wake-up.
_GRAIN = 0.01
_STRETCH_SECONDS = 1


def open_reader(queue: Queue[Any]) -> Reader[Any]:
    """Tasks share a queue but not a retry policy, so the queue itself gives up on none."""
    return queue.reader(retry=Retry(attempts=None))


class Intake:
    """Nothing is fetched ahead, so a job that has not started is free for any other worker."""

    def __init__(self, registry: Registry, store: JobStore, attempts: Attempts) -> None:
        self._registry = registry
        self._store = store
        self._attempts = attempts
        self._with_room = store.backend.with_room
        self._lines: dict[tuple[str, str, str], _Line] = {}
        self._checked: set[_Line] = set()
        self._quarantine = Quarantine()  # With no clock, since each queue has its own.
        self._round = _SHORTEST_ROUND
        """How long it takes to receive a job and put it off."""
        self._lock = Mutex()
        self.readers: Readers[Reader[Any]] = Readers(
            lambda damage: log.error("damaged jobs are kept as dead ones: %s", damage)
        )
        self.numbers: dict[str, int] = {}
        """The queues that are served, numbered in the order of the calls to `serve`."""
        self.limited_until = 0.0
        """The Unix time at which the last job that a limit put off comes back."""

    def serve(self, queue: str, reader: Reader[Any] | None = None, rank: int = 0) -> None:
        """Take jobs from `queue` too. The lowest `rank` goes first, and equal ones take turns."""
        reader = reader or open_reader(self._store.queue(queue))
        self.numbers.setdefault(queue, len(self.numbers))
        with self._lock:
            self.readers.add(queue, reader, rank=rank)

    def take(self) -> RunningJob | None:
        """The next job that may start, with no wait."""
        last = None
        self._checked.clear()
        while not self.readers.stopped:
            with self._lock:
                if (received := self.readers.take(self._receive)) is None:
                    break
            queue, message = received
            try:
                if job := self._admit(queue, message):
                    if NAME_HEADER not in job.stored_headers or self._store.begin(queue, message):
                        return job
                    for free in filter(None, (job.free_slot, job.end_turn)):
                        free()
                    self._drop(queue, message)
            except BaseException:
                release = partial(message.release, delay=1)
                retry("put a job back", partial(self._with_room, release))
                raise
            now = self._store.now()
            if last is not None:
                # It grows by doubling, so that one stall does not spread out the whole line.
                self._round = max(min(now - last, 2 * self._round), _SHORTEST_ROUND)
            last = now
        return None

    def close(self) -> None:
        for reader in self.readers.by_name().values():
            reader.close()
        self.readers.close()

    def _receive(self, queue: str, reader: Reader[Any]) -> Message[Any] | None:
        try:
            return reader.try_recv()  # Directly, since every job comes here.
        except DiskFull:
            return self._with_room(reader.try_recv)

    def _admit(self, queue: str, message: Message[Any]) -> RunningJob | None:
        headers, claims = message.headers, message.attempt
        if TASK_HEADER not in headers:
            reason = f"this is not a job: it has no header {TASK_HEADER!r}"
            self._with_room(partial(message.reject, reason))
            log.error("message %s in %s is dead: it is not a job", message.position, queue)
            return None
        if NAME_HEADER in headers and self._store.is_copy(queue, message):
            self._drop(queue, message)
            return None
        # Its last holder may have died between storing the result and acking.
        if claims > 1 and self._store.settle_if_ended(queue, message):
            return None
        name = headers[TASK_HEADER]
        task = self._registry.find(name)
        if task is None:
            if (queue, name, "task") not in self._lines:
                log.warning("jobs of %s wait for a worker that has that task", one_line(name))
            line = self._line(queue, name, "task")
            self._put_off(line, queue, message, *self._at_our_pace(*_FOR_A_NEWER_WORKER))
            return None
        job = RunningJob(self._store, queue, message, task, headers, claims, self._registry.find)
        task = job.definition  # The job may have a retry policy of its own.
        if task.attempts is not None and claims > task.attempts:
            self._mark_dead(job)
            return None
        if claims > POISON_DEATHS:
            died = deaths(self._store.failures(queue, message.position))
            if died >= POISON_DEATHS:
                # One more death shows that the quarantine was too short, and would be again.
                exclusive = died > POISON_DEATHS or claims == task.attempts
                return self._admit_poison(job, exclusive=exclusive)
        is_limited = task.concurrency is not None or task.rate is not None
        return None if is_limited and not self._fits_limits(job) else job

    def _admit_poison(self, job: RunningJob, *, exclusive: bool) -> RunningJob | None:
        if not (permit := self._quarantine.admit(exclusive=exclusive)):
            line = self._line(job.queue, job.task, "quarantine")
            due = self._put_off(line, job.queue, job.message, *self._at_our_pace(*_FOR_POISON))
            self.limited_until = max(self.limited_until, due)
            return None
        with ExitStack() as held:
            held.callback(self._quarantine.release, permit)
            if not self._fits_limits(job):
                return None
            job.end_turn = held.pop_all().close
        return job

    def _drop(self, queue: str, message: Message[Any]) -> None:
        self._with_room(message.ack)
        event = "message %s is dropped: job %s is cancelled, replaced or stored twice"
        log.info(event, message.position, one_line(self._store.id_of(queue, message)))

    def _mark_dead(self, job: RunningJob) -> None:
        """Any other last attempt would have made it dead, so this one ended with its process."""
        message = job.message
        failures = self._store.failures(job.queue, message.position)
        error = WorkerDied(failures[-1].error if failures else "the worker's process died")
        self._store.reject(job.queue, message, f"{NO_ATTEMPTS_LEFT}{error}")
        log_failure(job, error, None)
        self._attempts.report_failure(job, error, dead=True)

    def _fits_limits(self, job: RunningJob) -> bool:
        task, limits = job.definition, self._store.backend.limits
        line, free_slot = self._line(job.queue, task.name, "rate"), None
        wait, gap = line.wait_left(self._store.now()), 0.0
        try:
            if task.concurrency and not wait:
                free_slot = limits.take_slot(task.name, task.concurrency)
                if not free_slot:
                    line = self._line(job.queue, task.name, "slot")
                    wait, gap = self._at_our_pace(*_FOR_A_SLOT)
            if task.rate and not gap:
                starts, period = task.rate
                wait, gap = wait or limits.take_turn(task.name, starts, period), period / starts
            if not wait:
                job.free_slot, free_slot = free_slot, None
                return True
        finally:
            if free_slot:
                free_slot()
        due = self._put_off(line, job.queue, job.message, wait, gap)
        self.limited_until = max(self.limited_until, due)
        return False

    def _line(self, queue: str, task: str, waits_for: str) -> _Line:
        key = queue, task, waits_for
        return self._lines.get(key) or self._lines.setdefault(key, _Line())

    def _at_our_pace(self, wait: float, gap: float) -> tuple[float, float]:
        pace = _PACE_IN_ROUNDS * self._round
        return max(wait, pace), max(gap, pace)

    def _put_off(
        self, line: _Line, queue: str, message: Message[Any], wait: float, gap: float
    ) -> float:
        """Give the job back at no cost in attempts, and return the Unix time of its return."""

        def is_gone(position: int) -> bool:
            progress = self._store.queue(queue)._inner.progress(position)
            return progress is None or progress.state == "settled"

        # To keep up with its limit, a line may take half of the time instead of a quarter.
        pace = min(_PACE_IN_ROUNDS * self._round, max(gap, 2 * self._round))
        now = self._store.now()
        with self._lock:
            # Once for a run of jobs, since on a server each look is a round trip.
            if line not in self._checked:
                self._checked.add(line)
                line.check(now, message.position, is_gone)
            due = line.join(now, message.position, wait=wait, gap=gap, pace=pace)
        # Never so short that it rounds to nothing, and comes straight back.
        self._with_room(partial(message.release, delay=max(due - self._store.now(), 0.001)))
        return due


@dataclass(slots=True)
class _Stretch:
    """About a second of the line, and the position of its first job."""

    due: float
    position: int
    jobs: int = 0


class _Line:
    """The jobs of one task in one queue that this process has put off for one reason.

    Such a job returns to its queue with a delay, and nothing can call it back early. So the delays
    are spread out: some job is due at every moment at which one may start, and the cost of the
    others, which are put off again, stays bounded however many wait.
    """

    def __init__(self) -> None:
        self._stretches: deque[_Stretch] = deque()
        self._length = 0
        self._turn = 0.0
        """When the next job may start."""
        self._end = self._paced_end = self._joined = self._checked = 0.0
        self._newest = -1

    def wait_left(self, now: float) -> float:
        """For how long no job can start, as far as the last refusal tells."""
        return max(self._turn - now, 0) if now >= self._joined else 0

    def join(self, now: float, position: int, *, wait: float, gap: float, pace: float) -> float:
        """The Unix time at which one more job comes back.

        None can start for `wait` seconds, and after that one can every `gap`. The store can bear
        one return every `pace`.
        """
        if now < self._joined - 1:  # the clock was set back
            self._clear()
        self._joined, self._newest = now, max(self._newest, position)
        self._drop_returned(now)
        turn = now + wait
        if self._turn <= now or turn < self._turn - _GRAIN:
            self._turn = turn
            return turn
        wanted = min(gap / _JOBS_PER_START, _ROUND_SECONDS / (self._length + 1))
        self._end = max(self._end, now) + max(wanted, min(_CHEAP_STEP, gap / 2), pace)
        self._paced_end = max(self._paced_end, turn) + pace
        due = turn + max(_floor(self._end - turn, gap), _floor(self._paced_end - turn, _GRAIN))
        if not self._stretches or due >= self._stretches[-1].due + _STRETCH_SECONDS:
            self._stretches.append(_Stretch(due, position))
        self._stretches[-1].jobs += 1
        self._length += 1
        return due

    def check(self, now: float, position: int, is_gone: Callable[[int], bool]) -> None:
        """Before a job joins, start a new line if it would wait behind cancelled jobs.

        Three jobs stand for all. A needless new line only brings some jobs back early, once.
        """
        if position <= self._newest and 0 <= now - self._checked < _STRETCH_SECONDS:
            return
        self._checked = now
        self._drop_returned(now)
        stretches = self._stretches
        places = {0, len(stretches) // 2, len(stretches) - 1} if stretches else ()
        if any(is_gone(stretches[place].position) for place in places):
            self._clear()

    def _drop_returned(self, now: float) -> None:
        while self._stretches and self._stretches[0].due <= now:
            self._length -= self._stretches.popleft().jobs

    def _clear(self) -> None:
        self._stretches.clear()
        self._length = 0
        self._turn = self._end = self._paced_end = 0.0


def _floor(seconds: float, step: float) -> float:
    return max(seconds // step * step, 0)
