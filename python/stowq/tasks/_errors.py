"""What a task raises to steer its retries, and what waiting for a job can raise."""

from collections.abc import Sequence

from stowq._errors import Error
from stowq._native import seconds
from stowq._reports import Failure
from stowq._units import Duration


class GiveUp(Error):
    """Raise it in a task to make the job dead at once, whatever attempts are left."""


class RetryLater(Error):
    """Raise it in a task to fail this attempt, and to choose the wait before the next.

    Args:
        reason: What is recorded as the failure.
        delay: How long to wait, in place of what the task's `Retry` says.
    """

    def __init__(self, reason: str = "", *, delay: Duration = 0) -> None:
        super().__init__(reason)
        self.delay = seconds("delay", delay)


class JobTimeout(Error, TimeoutError):
    """The failure that is recorded when an attempt outlasts its task's timeout."""


class WorkerDied(Error):
    """The failure that hooks are given when a job's last attempt ended with its process."""


class JobFailed(Error):
    """The job that was waited for is dead."""

    failures: Sequence[Failure] = ()
    """Each failed attempt, oldest first."""


class JobCancelled(Error):
    """The job that was waited for was cancelled. The message says why."""


class WorkerFailed(Error):
    """The worker could not start, or its supervisor has died."""


class UnstorableStep(GiveUp, TypeError):
    """Another attempt would do the step's work again, and end the same way."""
