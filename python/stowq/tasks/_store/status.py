"""What is known about a job: its stored outcome, and its status at one moment."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final, Literal, Self, TypeAlias

import msgspec

from stowq._backend.queue import Queue, Record
from stowq._reports import Failure, Progress
from stowq.tasks._store.ids import TASK_HEADER, identity_of

State: TypeAlias = Literal["queued", "scheduled", "running", "succeeded", "dead", "cancelled"]

ENDED: Final = ("succeeded", "dead", "cancelled")
NO_ATTEMPTS_LEFT: Final = "no attempts are left: "
"""Starts the failure of a claim that only found the job's last attempt to have died."""
NONE: Final = msgspec.Raw(msgspec.msgpack.encode(None))

_STATES: dict[str, State] = {
    "ready": "queued",
    "delayed": "scheduled",
    "held": "running",
    "dead": "dead",
}


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """What is stored about a job that has succeeded or was cancelled. A dead job has none."""

    state: Literal["succeeded", "cancelled"]
    task: str | None
    attempts: int
    failures: list[tuple[datetime, str, str | None]]
    enqueued: datetime | None
    started: float | None
    finished: float
    value: msgspec.Raw = NONE
    identity: str | None = None
    """See `ids.identity`. None in a result that stowq 0.1 stored."""

    def is_of(self, record: Record[Any]) -> bool:
        """Results that were restored apart from their queue can be of jobs that it never had."""
        if self.identity is None:
            return self.enqueued in (None, record.timestamp)
        return self.identity == identity_of(record.headers)


encode_outcome = msgspec.msgpack.Encoder().encode
decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo:
    """A job at one moment. What is not known, or has not happened, is None.

    Attributes:
        id: As `Job.id`.
        task: The name of its task.
        state: As `Job.state`.
        attempts: How many attempts have been started.
        failures: Each failed attempt, oldest first.
        enqueued_at: When it was stored in its queue.
        due_at: When a scheduled job becomes queued.
        started_at: When the attempt that succeeded started.
        finished_at: When it succeeded, became dead or was cancelled.
    """

    id: str
    task: str | None = None
    state: State
    attempts: int = 0
    failures: list[Failure] = field(default_factory=list)
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Status:
    """All that the store knows of a job. `JobInfo` is the part of it that users see."""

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

    def is_still(self, earlier: Self) -> bool:
        """Whether a watch that was set for the `earlier` status has anything left to wait for."""
        return self.state not in ENDED and self.position == earlier.position

    def record(self) -> Record[Any] | None:
        """The job's message, while its queue still has it."""
        if self.message is not None or self.queue is None:
            return self.message
        record = self.queue._inner.record(self.position, "default")
        return None if record and self.outcome and not self.outcome.is_of(record) else record

    def info(self, job_id: str) -> JobInfo:
        task, enqueued = self._origin()
        finished = self.failures[-1].time if self.state == "dead" and self.failures else None
        return JobInfo(
            id=job_id,
            task=task,
            state=self.state,
            attempts=self.attempts,
            failures=self.failures,
            enqueued_at=enqueued,
            due_at=self.due,
            started_at=_moment(self.outcome.started) if self.outcome else None,
            finished_at=_moment(self.outcome.finished) if self.outcome else finished,
        )

    def cancelled(self, now: float) -> Outcome:
        task, enqueued = self._origin()
        failures = [(each.time, each.error, each.traceback) for each in self.failures]
        outcome = Outcome("cancelled", task, self.attempts, failures, enqueued, None, now)
        outcome.identity = None if self.message is None else identity_of(self.message.headers)
        return outcome

    def _origin(self) -> tuple[str | None, datetime | None]:
        if self.outcome:
            return self.outcome.task, self.outcome.enqueued
        record = self.record()
        return (record.headers.get(TASK_HEADER), record.timestamp) if record else (None, None)


def real_failures(progress: Progress | None) -> list[Failure]:
    failures = progress.failures if progress else []
    return [each for each in failures if not each.error.startswith(NO_ATTEMPTS_LEFT)]


def ended(queue: Queue[Any], position: int, outcome: Outcome) -> Status:
    failures = [Failure(*each) for each in outcome.failures]
    return Status(outcome.state, position, outcome.attempts, failures, None, outcome, queue)


def unsettled(
    queue: Queue[Any], position: int, progress: Progress, message: Record[Any] | None, stale: bool
) -> Status:
    state, attempts, failures = _STATES[progress.state], progress.attempts, real_failures(progress)
    if state == "dead" and progress.failures[-1:] != failures[-1:]:
        attempts -= 1  # The last claim only found the attempt before it to have died.
    due = progress.due if state == "scheduled" else None
    return Status(state, position, attempts, failures, due, None, queue, message, stale)


def _moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
