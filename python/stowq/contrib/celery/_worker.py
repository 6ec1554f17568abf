"""What a worker needs beyond the transport. None of it changes a worker on another broker."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from billiard.einfo import ExceptionWithTraceback, RemoteTraceback
from celery import Task
from celery.exceptions import Ignore, Reject, Retry, Terminated, TimeLimitExceeded
from celery.worker import request
from celery.worker.consumer import Gossip, Mingle

from stowq._os.threads import attempt
from stowq.contrib.celery._channel import Message


def prepare() -> None:
    # Through these steps a new worker learns from the others what has been revoked.
    Mingle.compatible_transports.add("stowq")
    Gossip.compatible_transports.add("stowq")
    if Task.Request == "celery.worker.request:Request":
        Task.Request = f"{__name__}:Request"


class Request(request.Request):
    """Tells a message why its task has failed, since Celery acks a failure as it does a success."""

    _failure: BaseException | None = None
    _has_failed = False

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        if isinstance(error, ExceptionWithTraceback):
            error = error.exc
        is_expected = isinstance(error, (Ignore, Retry, Terminated, *self.task.throws))
        is_stopped = self._already_revoked or self._already_cancelled
        if is_expected or is_stopped or (isinstance(error, Reject) and error.requeue):
            return super().on_failure(exc_info, *args, **kwargs)
        if exc_info.traceback and not error.__traceback__:  # It has come from another process.
            error.__cause__ = RemoteTraceback(exc_info.traceback)
        with self._failing(error):
            return super().on_failure(exc_info, *args, **kwargs)

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        with nullcontext() if soft else self._failing(TimeLimitExceeded(timeout)):
            return super().on_timeout(soft, timeout)

    def send_event(self, type: str, **fields: Any) -> Any:
        # A task whose process was lost may turn out to have succeeded, or be sent again.
        if type in ("task-succeeded", "task-retried") and self._failure is not None:
            self._failure = self.message.failure = None
        return super().send_event(type, **fields)

    @contextmanager
    def _failing(self, error: BaseException) -> Iterator[None]:
        if self._has_failed or not isinstance(self.message, Message):
            yield  # A time limit is reported twice.
            return
        self._has_failed, self._failure, is_acked = True, error, self.acknowledged
        # An early ack may still wait for the event loop, and must stay an ack.
        if not is_acked:
            self.message.failure = error
        yield
        if is_acked and self._failure is not None:
            attempt(partial(self.message.fail_after_ack, error))
