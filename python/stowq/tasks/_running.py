"""What a task and its hooks see of a job, and the hooks themselves."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec import Raw

from stowq._backend.queue import Message
from stowq._backend.tasks import Result
from stowq._os.fork import load
from stowq._reports import Failure
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._store.ids import OWN_HEADERS, id_of, identity_of
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.status import NONE, Outcome, encode_outcome

# Whoever traces has imported this, and nobody else should pay for it.
_TRACING = "opentelemetry.trace"


class RunningJob:
    """One attempt at a job. `current_job` returns it, and hooks are given it."""

    def __init__(
        self,
        store: JobStore,
        queue: str,
        message: Message[Any],
        definition: TaskDefinition,
        stored_headers: dict[str, str],
        claims: int,
    ) -> None:
        self.queue = queue
        """The name of its queue."""
        self.task = definition.name
        """The name of its task."""
        allowed = definition.attempts
        self.is_last_attempt = allowed is not None and claims >= allowed
        """Whether the job is dead if this attempt fails."""
        # The claim that finds the last attempt to have died is no attempt itself.
        self.attempt = claims if allowed is None or claims < allowed else allowed
        """1 at first. An attempt that a shutdown cut short is made again under its number."""
        # The rest is for the worker, and is no part of the public API.
        self.store = store
        self.message = message
        self.stored_headers = stored_headers  # A message makes them anew at each read.
        self.definition = definition
        self.started = store.now()
        self.free_slot: Any = None
        self.end_turn: Any = None

    @property
    def id(self) -> str:
        """The same for every attempt, so it can serve as an idempotency key."""
        secret = self.store.backend.secret
        return id_of(secret, self.queue, self.message.position, self.stored_headers)

    @property
    def key(self) -> str | None:
        """What `using(key=...)` gave it, or None."""
        return self.message.key

    @property
    def headers(self) -> dict[str, str]:
        """What `using(headers=...)` and the `around_enqueue` hooks gave it."""
        stored = self.stored_headers
        return {name: stored[name] for name in stored.keys() - OWN_HEADERS}

    @property
    def enqueued_at(self) -> datetime:
        """When it was stored in its queue."""
        return self.message.timestamp

    def __repr__(self) -> str:
        return f"<stowq.tasks.RunningJob {self.id} of {self.task}, attempt {self.attempt}>"


def success_result(
    job: RunningJob, value: Any, failures: Sequence[Failure], now: float, max_bytes: int
) -> Result:
    """What to store for a job that has returned `value`. Raises if that cannot be stored."""
    message = job.message
    history: list[tuple[datetime, str, str | None]] = []
    if failures:
        # With endless retries the history could outgrow any limit on a result.
        room = max_bytes // 4
        for each in reversed(failures):
            if (room := room - len(each.error) - len(each.traceback or "")) > 0:
                history.insert(0, (each.time, each.error, each.traceback))
    outcome = Outcome(
        "succeeded",
        job.task,
        message.attempt,
        history,
        message.timestamp,
        job.started,
        now,
        NONE if value is None else Raw(job.definition.signature.encode_result(value)),
        identity_of(job.stored_headers),
    )
    if len(body := encode_outcome(outcome)) > max_bytes:
        raise ValueError(f"it has {len(body):,} bytes, over the {max_bytes:,} allowed")
    return Result(job.queue, message.position, now + job.store.keep_results, body)


@dataclass(frozen=True, slots=True)
class OutgoingJob:
    """A job, or a batch of them, that is about to be stored. A hook may add to its `headers`."""

    task: str
    """The name of its task."""
    queue: str
    """The name of its queue."""
    headers: dict[str, str]
    """What is stored with it."""


running: ContextVar[RunningJob | None] = ContextVar("stowq_job", default=None)


def current_job() -> RunningJob | None:
    """The job that the caller is part of, or None if its task was called as a plain function."""
    return running.get()


class Hooks:
    """The functions that an application asks to have called."""

    def __init__(self) -> None:
        self.startup: list[Callable[[], object]] = []
        self.shutdown: list[Callable[[], object]] = []
        self.success: list[Callable[[RunningJob, Any], object]] = []
        self.failure: list[Callable[[RunningJob, Any], object]] = []
        self.dead: list[Callable[[RunningJob, Any], object]] = []
        self.around_enqueue: list[Callable[[OutgoingJob], AbstractContextManager[Any]]] = []
        self.around_job: list[Callable[[RunningJob], AbstractContextManager[Any]]] = []

    @property
    def surround_jobs(self) -> bool:
        return bool(self.around_job) or _TRACING in sys.modules

    def enqueueing(
        self, task: str, queue: str, headers: dict[str, str], count: int | None = None
    ) -> AbstractContextManager[None]:
        """Goes around a write of one job, or of `count`. It may add to `headers`."""
        if self.around_enqueue or _TRACING in sys.modules:
            return self._enqueueing(OutgoingJob(task, queue, headers), count)
        return nullcontext()

    @contextmanager
    def _enqueueing(self, job: OutgoingJob, count: int | None) -> Iterator[None]:
        with ExitStack() as stack:
            if _TRACING in sys.modules:
                send = load("stowq.tracing").send(job.queue, count=count)
                job.headers.update(stack.enter_context(send))
            for hook in self.around_enqueue:
                stack.enter_context(hook(job))
            yield

    @contextmanager
    def running(self, job: RunningJob) -> Iterator[None]:
        with ExitStack() as stack:
            if _TRACING in sys.modules:
                span = stack.enter_context(load("stowq.tracing").process(job.queue, job.message))
                span.set_attribute("stowq.task", job.task)
            for hook in self.around_job:
                stack.enter_context(hook(job))
            yield
