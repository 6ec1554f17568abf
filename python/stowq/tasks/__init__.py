"""A crash-safe job runner with no broker."""

from typing import TYPE_CHECKING

from stowq._os.fork import load as _load
from stowq.tasks._app import Tasks
from stowq.tasks._errors import (
    GiveUp,
    JobCancelled,
    JobFailed,
    JobTimeout,
    RetryLater,
    WorkerDied,
    WorkerFailed,
)
from stowq.tasks._job import Job
from stowq.tasks._running import OutgoingJob, RunningJob, current_job
from stowq.tasks._store.reports import (
    JobCounts,
    JobInfo,
    JobProgress,
    JobStats,
    ScheduleInfo,
    TaskStats,
    WorkerInfo,
)
from stowq.tasks._task import AsyncTask, Enqueuer, Task

if TYPE_CHECKING:
    from stowq.tasks._testing import Testing
    from stowq.tasks._worker.worker import Worker

__all__ = [
    "AsyncTask",
    "Enqueuer",
    "GiveUp",
    "Job",
    "JobCancelled",
    "JobCounts",
    "JobFailed",
    "JobInfo",
    "JobProgress",
    "JobStats",
    "JobTimeout",
    "OutgoingJob",
    "RetryLater",
    "RunningJob",
    "ScheduleInfo",
    "Task",
    "TaskStats",
    "Tasks",
    "Testing",
    "Worker",
    "WorkerDied",
    "WorkerFailed",
    "WorkerInfo",
    "current_job",
]

# A program that only enqueues loads neither.
_LAZY = {"Testing": "_testing", "Worker": "_worker.worker"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'stowq.tasks' has no attribute {name!r}")
        return getattr(_load(f"{__name__}.{_LAZY[name]}"), name)
