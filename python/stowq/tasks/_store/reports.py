"""What an application reports about its jobs, workers and schedules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final, Literal, TypeAlias, get_args

from stowq._reports import Failure

State: TypeAlias = Literal[
    "blocked", "queued", "scheduled", "running", "succeeded", "dead", "cancelled"
]
When: TypeAlias = Literal["succeeded", "ended", "failed"]

STATES: Final[tuple[State, ...]] = get_args(State)
DURATION_BOUNDS: Final = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, float("inf"))
"""The upper bounds of a histogram's buckets, in seconds."""


@dataclass(frozen=True, slots=True)
class JobProgress:
    """What a job last gave to `current_job().progress`."""

    done: int | float
    total: int | float | None = None
    note: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo:
    """A job at one moment. What is not known, or has not happened, is None.

    Attributes:
        id: As `Job.id`.
        task: The name of its task.
        queue: The name of its queue.
        state: As `Job.state`.
        reason: Why it was cancelled.
        attempts: How many attempts have been started.
        failures: Each failed attempt, oldest first.
        arguments: Its arguments by name, as plain data. Once it has succeeded or was cancelled,
            and in a list if they are large, a short text of them.
        headers: What `using(headers=...)` and the `around_enqueue` hooks gave it.
        name: Its `job_name`.
        key: What `using(key=...)` gave it.
        tenant: What `using(tenant=...)` gave it.
        priority: Its own, or its task's.
        progress: What it last reported.
        worker: The id of the process that runs it, or in which it succeeded.
        enqueued_at: When it was enqueued.
        due_at: When a scheduled job becomes queued.
        expires_at: When it is cancelled unless it has started.
        started_at: When the attempt that is running, or that succeeded, started.
        finished_at: When it succeeded, became dead or was cancelled.
    """

    id: str
    task: str | None = None
    queue: str | None = None
    state: State
    reason: str | None = None
    attempts: int = 0
    failures: list[Failure] = field(default_factory=list)
    arguments: Mapping[str, Any] | str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None
    key: str | None = None
    tenant: str | None = None
    priority: int = 0
    progress: JobProgress | None = None
    worker: int | None = None
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    expires_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class StepInfo:
    """A step that has succeeded, with a short text of its result."""

    name: str
    finished_at: datetime
    result: str


@dataclass(frozen=True, slots=True, kw_only=True)
class JobGraph:
    """A job's neighbours, without those that have expired. The counts include all."""

    when: When | None
    after: Sequence[JobInfo]
    after_count: int
    dependants: Sequence[JobInfo]
    dependant_count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class JobCounts:
    """How many jobs are in each state. Those that have ended count while their result is kept."""

    blocked: int = 0
    queued: int = 0
    scheduled: int = 0
    running: int = 0
    succeeded: int = 0
    dead: int = 0
    cancelled: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStats(JobCounts):
    """A task's jobs by state, and totals that only grow, of all the jobs that were ever indexed.

    Attributes:
        rate: Jobs that succeeded each second, over the last minute.
        successes: Jobs that succeeded.
        failures: Attempts that failed.
        durations: For each upper bound in seconds, how many of the successes took no longer.
        seconds: How long the successes took in all.
    """

    rate: float = 0
    successes: int = 0
    failures: int = 0
    durations: Mapping[float, int] = field(default_factory=dict)
    seconds: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStats:
    """What `Tasks.stats` returns: counts by the name of each task, and of each queue."""

    tasks: Mapping[str, TaskStats]
    queues: Mapping[str, JobCounts]


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerInfo:
    """A live process that runs jobs.

    Attributes:
        pid: Its id, as it sees it.
        host: The name of its machine or container.
        queues: Those that it serves.
        concurrency: How many jobs it may run at once.
        started_at: When it started.
        running: The ids of the jobs that it is running.
    """

    pid: int
    host: str
    queues: Sequence[str]
    concurrency: int
    started_at: datetime
    running: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleInfo:
    """A schedule, from `Tasks.schedule` or from `Tasks.cron`.

    Attributes:
        name: What `unschedule` takes. One from `Tasks.cron` is named after its task and line.
        task: The name of its task.
        queue: The queue of its jobs.
        cron: Its cron line, or None.
        every: The seconds between its ticks, or None.
        tz: The time zone of its line.
        arguments: The arguments of its jobs by name, as plain data.
        next_at: Its next tick. None if this process lacks the zone, or the extra `cron`.
        is_stored: Whether `Tasks.schedule` made it.
    """

    name: str
    task: str
    queue: str
    cron: str | None
    every: float | None
    tz: str
    arguments: Mapping[str, Any] | str
    next_at: datetime | None
    is_stored: bool
