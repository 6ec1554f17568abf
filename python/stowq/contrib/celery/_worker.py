"""What a worker needs beyond the transport. None of it changes a worker on another broker."""

from typing import Any

from billiard.einfo import ExceptionWithTraceback, RemoteTraceback
from celery import Task
from celery.exceptions import Ignore, Reject, Retry, Terminated, TimeLimitExceeded
from celery.worker import request
from celery.worker.consumer import Gossip, Mingle

from stowq.contrib.celery._channel import Message


def prepare() -> None:
    # Through these steps a new worker learns from the others what has been revoked.
    Mingle.compatible_transports.add("stowq")
    Gossip.compatible_transports.add("stowq")
    if Task.Request == "celery.worker.request:Request":
        Task.Request = f"{__name__}:Request"


class Request(request.Request):
    """Tells a message why its task has failed, since Celery acks a failure as it does a success."""

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        if isinstance(error, ExceptionWithTraceback):
            error = error.exc
        is_expected = isinstance(error, (Ignore, Retry, Terminated, *self.task.throws))
        if not is_expected and not (isinstance(error, Reject) and error.requeue):
            self._note_failure(error, exc_info.traceback)
        return super().on_failure(exc_info, *args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        if not soft:
            self._note_failure(TimeLimitExceeded(timeout))
        return super().on_timeout(soft, timeout)

    def send_event(self, type: str, **fields: Any) -> Any:
        # A task whose process was lost may turn out to have succeeded, or be sent again.
        if type in ("task-succeeded", "task-retried") and isinstance(self.message, Message):
            self.message.failure = None
        return super().send_event(type, **fields)

    def _note_failure(self, error: BaseException, traceback: str | None = None) -> None:
        if isinstance(self.message, Message) and not self.acknowledged:
            if traceback and not error.__traceback__:  # It has come from another process.
                error.__cause__ = RemoteTraceback(traceback)
            self.message.failure = error
