"""Takes messages from the queues, and lets through those that should run now."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from stowq._errors import Corrupt, DiskFull
from stowq._native import Retry
from stowq._queue.poison import POISON_DEATHS, Quarantine, deaths
from stowq.tasks._errors import WorkerDied
from stowq.tasks._registry import Registry
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import NAME_HEADER, TASK_HEADER
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.status import NO_ATTEMPTS_LEFT
from stowq.tasks._worker.attempts import Attempts
from stowq.tasks._worker.line import Line
from stowq.tasks._worker.log import insist, log, log_failure, one_line

if TYPE_CHECKING:
    from stowq._backend.queue import Message, Queue, Reader
    from stowq._reports import Failure

T = TypeVar("T")

# Each pair is the wait of the first job in line, and the longest gap between those behind it.
_FOR_A_SLOT = 0.025, 0.01
_FOR_A_SUSPECT = 0.2, 0.01
_FOR_A_NEWER_WORKER = 2.0, 0.004
# Jobs that come back go before fresh ones. However slow the store, they get a quarter of the time.
_PACE_IN_ROUNDS = 4
_SHORTEST_ROUND = 0.00001


def open_reader(queue: Queue[Any]) -> Reader[Any]:
    """Tasks share a queue but not a retry policy, so the queue itself gives up on none."""
    return queue.reader(retry=Retry(attempts=None))


class Intake:
    """Nothing is fetched ahead, so a job that has not started is free for any other worker."""

    def __init__(
        self, registry: Registry, store: JobStore, attempts: Attempts, *, by_priority: bool
    ) -> None:
        self._registry = registry
        self._store = store
        self._attempts = attempts
        self._takes_turns = not by_priority
        self._lines: dict[tuple[str, str, str], Line] = {}
        self._checked: set[Line] = set()
        self._suspects = Quarantine()  # The queues spend the five seconds.
        self._round = _SHORTEST_ROUND
        """How long it takes to receive a job and put it off."""
        self._lock = threading.Lock()
        self._order: deque[tuple[str, Reader[Any]]] = deque()
        self._ranks: dict[str, int] = {}
        self.readers: dict[str, Reader[Any]] = {}
        self.numbers: dict[str, int] = {}
        """Each queue's place in the order of the calls to `serve`."""
        self.stopped = False
        self.limited_until = 0.0
        """The Unix time at which the last job that a limit put off comes back."""

    def serve(self, queue: str, reader: Reader[Any] | None = None, rank: int = 0) -> None:
        """Take jobs from `queue` too. Where they go by priority, the lowest `rank` is first."""
        reader = reader or open_reader(self._store.queue(queue))
        with self._lock:
            self.numbers[queue] = len(self.numbers)
            self.readers = {**self.readers, queue: reader}  # other threads may be iterating
            self._ranks[queue] = rank
            order = [*self._order, (queue, reader)]
            self._order = deque(sorted(order, key=lambda each: self._ranks[each[0]]))

    def filenos(self) -> list[int]:
        return [reader.fileno() for reader in self.readers.values()]

    def take(self) -> RunningJob | None:
        """The next job that may start, with no wait."""
        last = None
        self._checked.clear()
        while not self.stopped and (received := self._receive()):
            queue, message = received
            try:
                if job := self._admit(queue, message):
                    return job
            except BaseException:
                insist(
                    "put a job back", partial(self._with_room, partial(message.release, delay=1))
                )
                raise
            now = self._store.now()
            if last is not None:
                # It grows by doubling, so that one stall does not spread out the whole line.
                self._round = max(min(now - last, 2 * self._round), _SHORTEST_ROUND)
            last = now
        return None

    def close(self) -> None:
        for reader in self.readers.values():
            reader.close()

    def _receive(self) -> tuple[str, Message[Any]] | None:
        with self._lock:
            while True:
                try:
                    for index, (queue, reader) in enumerate(self._order):
                        if (message := self._with_room(reader.try_recv)) is not None:
                            if self._takes_turns:
                                self._order.rotate(-1 - index)
                            return queue, message
                    return None
                except Corrupt as damage:
                    log.error("damaged jobs are kept as dead ones: %s", damage)
                    if not damage.positions:
                        raise

    def _with_room(self, step: Callable[[], T]) -> T:
        try:
            return step()  # directly, since every job comes here
        except DiskFull:
            return self._store.backend.with_room(step)

    def _admit(self, queue: str, message: Message[Any]) -> RunningJob | None:
        headers = message.headers
        if TASK_HEADER not in headers:
            reason = f"this is not a job: it has no header {TASK_HEADER!r}"
            self._with_room(partial(message.reject, reason))
            log.error("message %s in %s is dead: it is not a job", message.position, queue)
            return None
        if NAME_HEADER in headers and self._is_copy(queue, headers[NAME_HEADER], message):
            self._with_room(message.ack)
            job_id = one_line(self._store.id_of(queue, message))
            log.info(
                "message %s is dropped: job %s is cancelled or stored twice",
                message.position,
                job_id,
            )
            return None
        # Its last holder may have died between storing the result and acking.
        if message.attempt > 1 and self._store.has_succeeded(queue, message):
            self._with_room(message.ack)
            return None
        name = headers[TASK_HEADER]
        task = self._registry.find(name)
        if task is None:
            if (queue, name, "task") not in self._lines:
                log.warning("jobs of %s wait for a worker that has that task", one_line(name))
            line = self._line(queue, name, "task")
            self._put_off(line, queue, message, *self._at_our_pace(*_FOR_A_NEWER_WORKER))
            return None
        job = RunningJob(self._store, queue, message, task)
        if task.attempts is not None and message.attempt > task.attempts:
            self._bury(job)
            return None
        died = deaths(self._failures(job)) if message.attempt > POISON_DEATHS else 0
        if died >= POISON_DEATHS:
            # One more death shows that isolation was too short, and would be the next time too.
            apart = died > POISON_DEATHS or message.attempt == task.attempts
            return self._admit_suspect(job, apart=apart)
        is_limited = task.concurrency is not None or task.rate is not None
        return None if is_limited and not self._fits_limits(job) else job

    def _admit_suspect(self, job: RunningJob, *, apart: bool) -> RunningJob | None:
        if not (turn := self._suspects.admit(exclusive=apart)):
            line = self._line(job.queue, job.definition.name, "suspect")
            due = self._put_off(line, job.queue, job.message, *self._at_our_pace(*_FOR_A_SUSPECT))
            self.limited_until = max(self.limited_until, due)
            return None
        with ExitStack() as held:
            held.callback(self._suspects.release, turn)
            if not self._fits_limits(job):
                return None
            job.end_turn = held.pop_all().close
        return job

    def _failures(self, job: RunningJob) -> list[Failure]:
        return self._store.failures(job.queue, job.message.position)

    def _is_copy(self, queue: str, name: str, message: Message[Any]) -> bool:
        marks = self._store.backend.marks
        position = marks.bound(queue, name)
        if position is None:
            position = marks.bind(queue, {name: message.position})[name]
        return position != message.position

    def _bury(self, job: RunningJob) -> None:
        """Any other last attempt would have made it dead, so this one ended with its process."""
        message = job.message
        failures = self._failures(job)
        error = WorkerDied(failures[-1].error if failures else "the worker's process died")
        self._with_room(partial(message.reject, f"{NO_ATTEMPTS_LEFT}{error}"))
        self._store.backend.results.announce(job.queue, [message.position])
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
                wait, gap = wait or limits.take_turn(task.name, *task.rate), task.rate.gap
            if not wait:
                job.free_slot, free_slot = free_slot, None
                return True
        finally:
            if free_slot:
                free_slot()
        due = self._put_off(line, job.queue, job.message, wait, gap)
        self.limited_until = max(self.limited_until, due)
        return False

    def _line(self, queue: str, task: str, waits_for: str) -> Line:
        key = queue, task, waits_for
        return self._lines.get(key) or self._lines.setdefault(key, Line())

    def _at_our_pace(self, wait: float, gap: float) -> tuple[float, float]:
        pace = _PACE_IN_ROUNDS * self._round
        return max(wait, pace), max(gap, pace)

    def _put_off(
        self, line: Line, queue: str, message: Message[Any], wait: float, gap: float
    ) -> float:
        def is_gone(position: int) -> bool:
            progress = self._store.queue(queue)._inner.progress(position)
            return progress is None or progress.state == "settled"

        # To keep up with its limit, a line may take half of the time instead of a quarter.
        now, pace = (
            self._store.now(),
            min(_PACE_IN_ROUNDS * self._round, max(gap, 2 * self._round)),
        )
        with self._lock:
            # Once for a run of jobs, since on a server each look is a round trip.
            if line not in self._checked:
                self._checked.add(line)
                line.check(now, message.position, is_gone)
            due = line.join(now, message.position, wait=wait, gap=gap, pace=pace)
        # Never so short that it rounds to nothing, and comes straight back.
        self._with_room(partial(message.release, delay=max(due - self._store.now(), 0.001)))
        return due
