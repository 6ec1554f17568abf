"""Takes messages from the queues, and lets through those that should run now."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from stowq._backend.queue import Message, Reader, Record
from stowq._backend.tasks import Claim, Permit
from stowq._errors import Error, Stalled
from stowq._os.locks import outer_lock
from stowq._os.waiting import stall_timeout
from stowq._queue.poison import POISON_DEATHS, Quarantine, deaths
from stowq._queue.readers import Readers
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._errors import WorkerDied
from stowq.tasks._registry import Registry
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import NAME_HEADER, TASK_HEADER
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.status import NO_ATTEMPTS_LEFT
from stowq.tasks._worker.attempts import Attempts
from stowq.tasks._worker.log import log, log_failure, one_line, retry

_SWEEP_SECONDS = 1
_EXPIRED_AT_ONCE = 1000
# How long a poison job stays away when the quarantine has no room for it.
_POISON_DELAY = 0.2


class Intake:
    """Nothing is fetched ahead, so a job that has not started is free for any other worker."""

    def __init__(self, registry: Registry, store: JobStore, attempts: Attempts) -> None:
        self._registry = registry
        self._store = store
        self._attempts = attempts
        self._with_room = store.backend.with_room
        self._quarantine = Quarantine()  # With no clock, since each queue has its own.
        self._poison_due = 0.0
        self._lock = outer_lock()  # A task may be imported under it.
        self.readers: Readers[Reader[Any]] = Readers(
            lambda damage: log.error("damaged jobs are kept as dead ones: %s", damage)
        )
        self.numbers: dict[str, int] = {}
        """The queues that are served, numbered in the order of the calls to `serve`."""
        self.unknown: set[str] = set()
        """The names of tasks that jobs have asked for in vain."""
        self._gate = store.backend.gate(self)

    def serve(self, queue: str, rank: int = 0, first: Callable[[], object] = lambda: None) -> None:
        """Take jobs from `queue` too. The lowest `rank` goes first, and equal ones take turns.

        `first` is called once the queue is open, and before any job is taken from it.
        """
        self._store.queue(queue)
        with self._lock:
            reader = self._gate.open(queue, rank)
            first()
            self.numbers.setdefault(queue, len(self.numbers))
            self.readers.add(queue, reader, rank=rank)

    def take(self) -> RunningJob | None:
        """The next job that may start, with no wait."""
        while not self.readers.stopped:
            with self._lock:
                if (received := self.readers.take(self._gate.receive)) is None:
                    break
            queue, message = received
            permit, job, is_started = None, None, False
            if isinstance(message, Claim):
                queue, message, permit = message
            try:
                if (job := self._admit(queue, message, permit)) is None:
                    continue
                if NAME_HEADER not in job.stored_headers or self._store.begin(queue, message):
                    is_started = True
                    return job
                self._drop(queue, message)
            except BaseException:
                release = partial(message.release, delay=1)
                retry("put a job back", partial(self._with_room, release))
                raise
            finally:
                if not is_started:
                    _give_back(job.permit if job else permit, job)
        return None

    def sweep(self) -> float:
        """End the expired jobs, and notice new tasks. Returns when that is next due."""
        with self._lock:
            self._gate.review()
        for queue in self.readers.by_name().keys() - self.readers.stalled.keys():
            with suppress(Stalled), stall_timeout(0):
                while not self.readers.stopped and (jobs := self._expired(queue)):
                    self._store.expire(queue, jobs)
                    if len(jobs) < _EXPIRED_AT_ONCE:
                        break
        return self._store.now() + _SWEEP_SECONDS

    def is_waiting(self) -> bool:
        """Whether a limit or the quarantine is holding back some job."""
        with self._lock:
            return self._gate.is_waiting() or self._store.now() < self._poison_due + _POISON_DELAY

    def next_turn(self) -> float:
        """The Unix time at which a rate next lets a job that was held back start, or infinity."""
        with self._lock:
            return self._gate.next_turn()

    def close(self) -> None:
        self._gate.close()
        for reader in self.readers.by_name().values():
            reader.close()
        self.readers.close()

    # For the gate

    def find(self, name: str) -> TaskDefinition | None:
        if (task := self._registry.find(name)) is None and name not in self.unknown:
            self.unknown.add(name)
            log.warning("jobs of %s wait for a worker that has that task", one_line(name))
        return task

    def expire(self, queue: str, job: Record[Any]) -> None:
        others = [each for each in self._expired(queue) if each.position != job.position]
        self._store.expire(queue, [job, *others])

    def _expired(self, queue: str) -> Sequence[Record[Any]]:
        return self._gate.expired(queue, _EXPIRED_AT_ONCE)

    # Checks on a job that has been claimed

    def _admit(self, queue: str, message: Message[Any], permit: Permit | None) -> RunningJob | None:
        headers, claims = message.headers, message.attempt
        if not (name := headers.get(TASK_HEADER)):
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
        if (task := self._registry.find(name) or self.find(name)) is None:
            with self._lock:
                self._gate.admit(queue, message, None)
            return None
        job = RunningJob(self._store, queue, message, task, headers, claims, self._registry.find)
        task = job.definition  # The job may have a retry policy of its own.
        job.permit = permit
        if task.attempts is not None and claims > task.attempts:
            self._mark_dead(job)
            return None
        if claims > POISON_DEATHS:
            died = deaths(self._store.failures(queue, message.position))
            if died >= POISON_DEATHS:
                # One more death shows that the quarantine was too short, and would be again.
                exclusive = died > POISON_DEATHS or claims == task.attempts
                return self._admit_poison(job, exclusive=exclusive)
        return None if task.is_limited and not self._fits_limits(job) else job

    def _admit_poison(self, job: RunningJob, *, exclusive: bool) -> RunningJob | None:
        if not (permit := self._quarantine.admit(exclusive=exclusive)):
            self._with_room(partial(job.message.release, delay=_POISON_DELAY))
            self._poison_due = self._store.now() + _POISON_DELAY
            return None
        with ExitStack() as held:
            held.callback(self._quarantine.release, permit)
            if job.definition.is_limited and not self._fits_limits(job):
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
        if job.permit is None:
            with self._lock:
                job.permit = self._gate.admit(job.queue, job.message, job.definition)
        return job.permit is not None


def _give_back(permit: Permit | None, job: RunningJob | None) -> None:
    """What was taken for a job that does not start after all."""
    if job and job.end_turn:
        job.end_turn()
    if permit:
        with suppress(Error, OSError):  # Then only a turn is lost.
            permit.give_back()
