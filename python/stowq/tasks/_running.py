"""What a task and its hooks see of a job, and the hooks themselves."""

import inspect
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar, overload

from msgspec import Raw

from stowq._backend.queue import Message
from stowq._backend.tasks import Permit, Result
from stowq._errors import Error
from stowq._os.fork import cached_property, load
from stowq._os.locks import Mutex
from stowq._reports import Failure
from stowq.tasks._awaited import awaited
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._errors import GiveUp
from stowq.tasks._job import FindTask, Job
from stowq.tasks._overrides import overridden
from stowq.tasks._steps import Steps
from stowq.tasks._store import ids, notes
from stowq.tasks._store.base import off_loop
from stowq.tasks._store.flows.conditions import after_of
from stowq.tasks._store.ids import OPTIONS_HEADER, OWN_HEADERS, id_of, identity_of
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import NONE, Outcome, encode
from stowq.tasks._store.reports import JobProgress
from stowq.tasks._store.status import SHORT_BYTES, arguments_text, history, labels_of

P = ParamSpec("P")
R = TypeVar("R")

# Whoever traces has imported this, and nobody else should pay for it.
_TRACING = "opentelemetry.trace"
# A loop may ask `cancelled` or report progress at every turn, and the store is not asked each time.
_LOOK_SECONDS = 0.01
_PROGRESS_BURST, _PROGRESS_PER_SECOND = 20, 5
_LONGEST_NOTE = 1000


class RunningJob:
    """One attempt at a job. `current_job` returns it, and hooks are given it."""

    # For the worker. Few jobs change them, so the others do not pay for setting them.
    is_stopping = False
    """Whether this attempt is known to have been cancelled."""
    looked_at = 0.0
    """When the task last asked whether it is."""
    unsaved_progress: JobProgress | None = None
    _progress_debt = 0.0

    def __init__(
        self,
        store: JobStore,
        queue: str,
        message: Message[Any],
        definition: TaskDefinition,
        stored_headers: dict[str, str],
        claims: int,
        find_task: FindTask,
    ) -> None:
        if OPTIONS_HEADER in stored_headers:
            definition = overridden(definition, stored_headers[OPTIONS_HEADER])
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
        self._find_task = find_task
        self.permit: Permit | None = None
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

    @property
    def tenant(self) -> str | None:
        """What `using(tenant=...)` gave it, or None."""
        return self.message.tenant

    @property
    def priority(self) -> int:
        """Its own, or its task's."""
        return self.message.priority

    @cached_property
    def after(self) -> Sequence[Job[Any]]:
        """The jobs that `using(after=...)` made it wait for, in that order."""
        store, key = self.store, self.store_key
        found = ids.has_record(ids.from_key(key)[1]) and store.job_record(key)
        keys = list(after_of(store, key, found[0])) if found else []
        if str(len(keys)) != self.stored_headers.get(ids.AFTER_HEADER, "0"):
            raise GiveUp("the list of the jobs that it waited for was lost, or was not imported")
        return awaited(store, keys, self._find_task)

    @property
    def cancelled(self) -> bool:
        """Whether `cancel(running=True)` was called. A task that asks gets time to end itself."""
        if not self.is_stopping and (now := time.monotonic()) > self.looked_at + _LOOK_SECONDS:
            self.looked_at = now
            self.is_stopping |= notes.must_stop(self.store, [self.store_key])[0]
        return self.is_stopping

    def step(self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function(*args, **kwargs)`, unless this job has a result of the step `name`.

        The result is on disk when this returns, and a retry gets it without the call. It comes
        back as the function's return annotation says, or as plain data.

        Raises:
            TypeError: The result cannot be stored. Unless that is caught, the job is dead.
        """
        result: R
        if self._steps.has(name := ids.checked_name("a step's name", name)):
            result = self._steps.result(name, function)
        else:
            result = self._steps.store(name, function, function(*args, **kwargs))
        return result

    @overload
    async def step_async(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def step_async(
        self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    async def step_async(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`step` without blocking the loop. A function that is not async runs in a thread."""
        steps = await off_loop(getattr, self, "_steps")
        if steps.has(name := ids.checked_name("a step's name", name)):
            return steps.result(name, function)
        if inspect.iscoroutinefunction(function):
            value = function(*args, **kwargs)
        else:
            value = await load("asyncio").to_thread(function, *args, **kwargs)
        value = await value if inspect.isawaitable(value) else value
        return await off_loop(steps.store, name, function, value)

    def progress(self, done: float, total: float | None = None, note: str | None = None) -> None:
        """Report how far the job is, for `Job.info` and the dashboard.

        Call it as often as you like: of many calls in a row, a few a second are stored, and the
        last always is.

        Args:
            done: How much is done, in any unit.
            total: How much there is to do, if that is known.
            note: What it is doing. The first 1,000 characters are kept.
        """
        if self._report(done, total, note):
            self.save_progress()

    async def progress_async(
        self, done: float, total: float | None = None, note: str | None = None
    ) -> None:
        """`progress` without blocking the loop."""
        if self._report(done, total, note):
            await off_loop(self.save_progress)

    def save_progress(self) -> None:
        """Store what `progress` has left unsaved. The worker calls it, and a task need not."""
        # A report is not worth failing the job for.
        with self._saving, suppress(Error, OSError):
            if (progress := vars(self).pop("unsaved_progress", None)) is not None:
                notes.put_progress(self.store, self.store_key, progress)

    @property
    def store_key(self) -> str:
        """What the store's records call it."""
        return ids.key_in(self.queue, self.message.position, self.stored_headers)

    @cached_property
    def _steps(self) -> Steps:
        return Steps(self.store, self.store_key)

    @cached_property
    def _saving(self) -> Mutex:
        return Mutex()

    def _report(self, done: float, total: float | None, note: str | None) -> bool:
        """Note the progress, and say whether to store it now."""
        if note is not None:
            if not isinstance(note, str):
                raise TypeError(f"note must be text, not {type(note).__name__}")
            note = note[:_LONGEST_NOTE].encode(errors="backslashreplace").decode()
        total = None if total is None else _amount("total", total)
        self.unsaved_progress = JobProgress(_amount("done", done), total, note)
        now = time.monotonic()
        debt = max(self._progress_debt, now) + 1 / _PROGRESS_PER_SECOND
        if debt > now + _PROGRESS_BURST / _PROGRESS_PER_SECOND:
            return False
        self._progress_debt = debt
        return True

    def __repr__(self) -> str:
        return f"<stowq.tasks.RunningJob {self.id} of {self.task}, attempt {self.attempt}>"


def _amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    amount = int(value) if isinstance(value, int | Integral) else float(value)
    if not 0 <= amount < 2**63:
        raise ValueError(f"{name} must be a number from 0 to 2**63 - 1, not {value}")
    return amount


def success_result(
    job: RunningJob, value: Any, failures: Sequence[Failure], now: float, max_bytes: int, pid: int
) -> Result:
    """What to store for a job that has returned `value`. Raises if that cannot be stored."""
    message, headers = job.message, job.stored_headers
    raw = message.raw
    # A plain job has two headers: its task and its nonce.
    has_labels = len(headers) > 2 or message.key or message.tenant or message.priority
    outcome = Outcome(
        "succeeded",
        job.task,
        message.attempt,
        history(failures, max_bytes) if failures else [],
        message.timestamp,
        job.started,
        now,
        NONE if value is None else Raw(job.definition.signature.encode_result(value)),
        identity_of(headers),
        Raw(raw if len(raw) <= SHORT_BYTES else encode(arguments_text(raw))),
        pid,
        labels_of(message) if has_labels else None,
    )
    if len(body := encode(outcome)) > max_bytes:
        raise ValueError(f"it has {len(body):,} bytes, over the {max_bytes:,} allowed")
    # Not its own constructor, which is written in Python.
    return tuple.__new__(Result, (job.queue, message.position, now + job.store.keep_results, body))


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
