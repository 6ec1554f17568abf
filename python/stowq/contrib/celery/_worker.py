"""What a worker needs beyond the transport. None of it changes a worker on another broker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from billiard.einfo import ExceptionWithTraceback, RemoteTraceback
from celery import Task, bootsteps, signals, states
from celery.exceptions import (
    Ignore,
    NotRegistered,
    Reject,
    Retry,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
)
from celery.worker import request
from celery.worker.consumer import Gossip, Mingle, Tasks
from celery.worker.strategy import hybrid_to_proto2
from kombu.serialization import prepare_accept_content

from stowq._os.threads import attempt
from stowq.contrib.celery._backend import Backend
from stowq.contrib.celery._channel import Channel, Message

# How often a worker looks for tasks that have run out of attempts.
_REPORT_SECONDS = 1


def prepare(worker: Any) -> None:
    worker.app.steps["consumer"].add(DeadLetters)
    # Through these steps a new worker learns from the others what has been revoked.
    Mingle.compatible_transports.add("stowq")
    Gossip.compatible_transports.add("stowq")
    if Task.Request == "celery.worker.request:Request":
        Task.Request = f"{__name__}:Request"


class DeadLetters(bootsteps.StartStopStep):
    """Tells Celery of the dead letters that the queue makes, and the queue why Celery rejects."""

    requires = (Tasks,)
    _timer: Any = None

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        consumer.on_unknown_task = partial(_refuse, consumer.on_unknown_task, is_unknown=True)
        consumer.on_invalid_task = partial(_refuse, consumer.on_invalid_task, is_unknown=False)

    def start(self, consumer: Any) -> None:
        if isinstance(channel := consumer.task_consumer.channel, Channel):
            tell = partial(_store_failure, consumer)
            self._timer = consumer.timer.call_repeatedly(
                _REPORT_SECONDS, channel.report_spent, (tell,)
            )

    def stop(self, consumer: Any) -> None:
        if self._timer is not None:
            self._timer.cancel()

    shutdown = stop


def _refuse(
    handle: Callable[..., Any], body: Any, message: Any, exc: Exception, *, is_unknown: bool
) -> Any:
    if isinstance(message, Message):
        message.failure = NotRegistered(*exc.args) if is_unknown else exc
    return handle(body, message, exc)


def _store_failure(consumer: Any, message: Message, cause: str) -> None:
    """As Celery does for a task whose process was lost: its chord, chain and errbacks are told."""
    app = consumer.app
    message.accept = prepare_accept_content(app.conf.accept_content)
    fields: dict[str, Any] = {}
    if "args" in message.payload:  # Celery's first protocol.
        body, headers, decoded, utc = hybrid_to_proto2(message, message.payload)
        fields = {"body": body, "headers": headers, "decoded": decoded, "utc": utc}
    spent = Request(
        message, app=app, hostname=consumer.hostname, eventer=consumer.event_dispatcher, **fields
    )
    if spent.finish_stored_success():
        return
    error = WorkerLostError(cause)
    spent.task.backend.mark_as_failure(
        spent.id, error, request=spent._context, store_result=spent.store_errors
    )
    facts = {"args": spent.args, "kwargs": spent.kwargs, "traceback": None, "einfo": None}
    signals.task_failure.send(sender=spent.task, task_id=spent.id, exception=error, **facts)
    spent.send_event("task-failed", exception=repr(error), traceback=None)


class Request(request.Request):
    """Tells a message why its task has failed, since Celery acks a failure as it does a success."""

    _failure: BaseException | None = None
    _has_failed = False

    def acknowledge(self) -> None:
        if self.acknowledged:
            return
        if not self.task.acks_late and isinstance(self.message, Message):
            # Celery leaves the ack to its event loop, which a solo pool's task holds up.
            attempt(partial(self.message.channel.basic_ack, self.message.delivery_tag))
        elif self.delivery_info.get("redelivered"):  # It may have been skipped as a duplicate.
            attempt(self.finish_stored_success)
        super().acknowledge()

    def finish_stored_success(self) -> bool:
        """Whether a success is stored. Its process may have died before it told the chord."""
        backend = self.task.backend
        if not isinstance(backend, Backend):  # Others count a repeat twice.
            return False
        if (meta := backend.get_task_meta(self.id, cache=False))["status"] != states.SUCCESS:
            return False
        if self.chord:
            backend.on_chord_part_return(self._context, states.SUCCESS, meta["result"])
        return True

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        if isinstance(error, ExceptionWithTraceback):
            error = error.exc
        if isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt):
            attempt(self.finish_stored_success)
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
        if not is_acked:
            self.message.failure = error
        yield
        if is_acked and self._failure is not None:
            attempt(partial(self.message.fail_after_ack, error))
