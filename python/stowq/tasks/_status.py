"""Where a job stands: the queue's ledger knows until it is settled, and the results after that."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias

from stowq._backend.tasks import NOWHERE
from stowq._errors import Corrupt, NotFound
from stowq._reports import Failure, Progress
from stowq.tasks import _ids, _outcome
from stowq.tasks._outcome import Outcome
from stowq.tasks._storage import TASK_HEADER, Storage, place_of

if TYPE_CHECKING:
    from stowq._backend.queue import Queue, Record

State: TypeAlias = Literal["queued", "scheduled", "running", "succeeded", "dead", "cancelled"]

NO_ATTEMPTS_LEFT: Final = "no attempts are left: "
"""Starts the failure of a claim that only found the job's last attempt to have died."""
OUTBOX_MARK: Final = "outbox"
"""Holds a Unix time at which the outbox was empty."""

# A job that is not in the outbox this long after it was made will never be.
_LONGEST_TRANSACTION = 23 * 3600
_STATES: dict[str, State] = {
    "ready": "queued",
    "delayed": "scheduled",
    "held": "running",
    "dead": "dead",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo:
    """A job at one moment. What is not known, or has not happened, is None."""

    id: str
    task: str | None
    state: State
    attempts: int
    failures: list[Failure]
    enqueued_at: datetime | None
    due_at: datetime | None
    """When a scheduled job becomes queued."""
    started_at: datetime | None
    """When the attempt that succeeded started."""
    finished_at: datetime | None


@dataclass(frozen=True, slots=True)
class Status:
    state: State
    position: int
    attempts: int = 0
    failures: list[Failure] = field(default_factory=list)
    due: datetime | None = None
    outcome: Outcome | None = None
    queue: Queue[Any] | None = None
    message: Record[Any] | None = None
    """Of a job that is not settled, unless it is damaged."""
    stale_result: bool = False
    """Whether another job's result is stored at its position."""

    def record(self) -> Record[Any] | None:
        """The job's message, while its queue still has it."""
        if self.message is not None or self.queue is None:
            return self.message
        record = self.queue._inner.record(self.position, "default")
        return None if record and self.outcome and not _is_of(self.outcome, record) else record

    def info(self, job_id: str) -> JobInfo:
        task, enqueued = self._origin()
        started = finished = None
        if self.outcome:
            started, finished = _moment(self.outcome.started), _moment(self.outcome.finished)
        elif self.state == "dead" and self.failures:
            finished = self.failures[-1].time
        return JobInfo(
            id=job_id,
            task=task,
            state=self.state,
            attempts=self.attempts,
            failures=self.failures,
            enqueued_at=enqueued,
            due_at=self.due,
            started_at=started,
            finished_at=finished,
        )

    def cancelled(self, now: float) -> Outcome:
        task, enqueued = self._origin()
        failures = [(each.time, each.error, each.traceback) for each in self.failures]
        outcome = Outcome("cancelled", task, self.attempts, failures, enqueued, None, now)
        outcome.identity = None if self.message is None else _ids.identity(place_of(self.message))
        return outcome

    def _origin(self) -> tuple[str | None, datetime | None]:
        if self.outcome:
            return self.outcome.task, self.outcome.enqueued
        record = self.record()
        return (record.headers.get(TASK_HEADER), record.timestamp) if record else (None, None)


def look_up(storage: Storage, queue_name: str, place: _ids.Place) -> Status:
    if isinstance(place, str):
        position = storage.store.marks.bound(queue_name, place)
    else:
        position = place.position if isinstance(place, _ids.Stamped) else place
    if position is None:
        emptied = float(storage.store.marks.read(OUTBOX_MARK) or 0)
        if emptied > _ids.moment_of(str(place)) + _LONGEST_TRANSACTION:
            raise NotFound(
                f"job {storage.job_id(queue_name, place)} has expired, or its transaction was "
                "rolled back"
            )
        return Status("queued", NOWHERE)
    if position == NOWHERE:
        return Status("cancelled", NOWHERE)
    queue, identity = storage.queue(queue_name), _ids.identity(place)
    outcome = stored_outcome(storage, queue_name, position)
    if outcome and outcome.state == "succeeded" and outcome.identity == identity:
        return _ended(queue, position, outcome)
    # In this order, because a result is stored before its job is settled.
    progress = queue._inner.progress(position)
    if progress and progress.state == "settled":
        progress = None
    message = _message_at(queue, position) if progress else None
    outcome = stored_outcome(storage, queue_name, position)
    if stale := bool(outcome and message and not _is_of(outcome, message)):
        outcome = None
    found = _ids.identity(place_of(message)) if message else outcome and outcome.identity
    # Through a dedup id, a name can be bound to a job that has another identity.
    if isinstance(place, str) or found in (None, identity):
        if outcome and (progress is None or outcome.state == "succeeded"):
            return _ended(queue, position, outcome)
        if progress:
            return _unsettled(queue, position, progress, message, stale)
    raise NotFound(
        f"job {storage.job_id(queue_name, place)} has ended and its result has expired, or it "
        "was dropped from its queue, or lost in a restore"
    )


def place_at(storage: Storage, queue: str, position: int) -> _ids.Place | None:
    """The place of the job at a position, while its message or its result is stored."""
    if message := _message_at(storage.queue(queue), position):
        return place_of(message)
    if (outcome := stored_outcome(storage, queue, position)) is None:
        return None
    if not outcome.identity:
        return position
    is_name = _ids.NAME.fullmatch(outcome.identity)
    return outcome.identity if is_name else _ids.Stamped(position, outcome.identity)


def has_succeeded(storage: Storage, queue: str, message: Record[Any]) -> bool:
    outcome = stored_outcome(storage, queue, message.position)
    return outcome is not None and outcome.state == "succeeded" and _is_of(outcome, message)


def stored_outcome(storage: Storage, queue: str, position: int) -> Outcome | None:
    result = storage.store.results.get(queue, position)
    return _outcome.decode(result.body) if result and result.expires > storage.now() else None


def real_failures(progress: Progress | None) -> list[Failure]:
    failures = progress.failures if progress else []
    return [each for each in failures if not each.error.startswith(NO_ATTEMPTS_LEFT)]


def _message_at(queue: Queue[Any], position: int) -> Record[Any] | None:
    try:
        return queue._inner.record(position, "default")
    except Corrupt:
        return None


def _is_of(outcome: Outcome, record: Record[Any]) -> bool:
    """Results that were restored apart from their queue can be those of jobs that it never had."""
    if outcome.identity is None:
        return outcome.enqueued in (None, record.timestamp)
    return outcome.identity == _ids.identity(place_of(record))


def _ended(queue: Queue[Any], position: int, outcome: Outcome) -> Status:
    failures = [Failure(*each) for each in outcome.failures]
    return Status(outcome.state, position, outcome.attempts, failures, None, outcome, queue)


def _unsettled(
    queue: Queue[Any], position: int, progress: Progress, message: Record[Any] | None, stale: bool
) -> Status:
    state, attempts, failures = _STATES[progress.state], progress.attempts, real_failures(progress)
    if state == "dead" and progress.failures[-1:] != failures[-1:]:
        attempts -= 1
    due = progress.due if state == "scheduled" else None
    return Status(state, position, attempts, failures, due, None, queue, message, stale)


def _moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
