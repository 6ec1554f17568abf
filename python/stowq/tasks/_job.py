"""`Job`: a handle on one call of a task, good in any process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar, cast

import msgspec

from stowq._errors import Closed, DecodeError
from stowq._os.fork import load
from stowq._os.waiting import Deadline, Flag, stall_timeout
from stowq._reports import Failure
from stowq._units import Duration
from stowq.tasks import _values
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._errors import JobCancelled, JobFailed
from stowq.tasks._store import ids
from stowq.tasks._store.base import off_loop
from stowq.tasks._store.flows.conditions import after_of
from stowq.tasks._store.ids import JobRef
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.reports import JobInfo, State
from stowq.tasks._store.status import ENDED, Status

R_co = TypeVar("R_co", covariant=True)
FindTask: TypeAlias = Callable[[str], TaskDefinition | None]

# A waiter also looks this often, since a wake-up can be lost and `stowq cancel` sends none.
_BACKSTOP = 1.0


class Job(Generic[R_co]):
    """One call of a task. `enqueue` returns it, and `Tasks.job` finds it in any process.

    Each property but `id` reads the job's present state, and raises `NotFound` once the job has
    ended and its result has expired.
    """

    __slots__ = ("_find_task", "_ref", "_store", "queue")

    def __init__(self, store: JobStore, queue: str, ref: JobRef, find_task: FindTask) -> None:
        self.queue = queue
        """The name of its queue."""
        self._store = store
        self._ref = ref
        self._find_task = find_task

    @property
    def id(self) -> str:
        """Unguessable text, for `Tasks.job` and `stowq job`."""
        return self._store.job_id(self.queue, self._ref)

    @property
    def state(self) -> State:
        """Where the job stands.

        One of "blocked", "queued", "scheduled", "running", "succeeded", "dead" and "cancelled".
        """
        return self._status().state

    @property
    def attempts(self) -> int:
        """How many attempts have been started."""
        return self._status().attempts

    @property
    def failures(self) -> list[Failure]:
        """Each failed attempt, oldest first."""
        return self._status().failures

    @property
    def after(self) -> Sequence["Job[Any]"]:
        """The jobs that `using(after=...)` made it wait for, in that order."""
        store, status = self._store, self._status()
        keys = after_of(store, status.key, status.job) if status.job else ()
        return [Job(store, *ids.from_key(key), self._find_task) for key in keys]

    def info(self) -> JobInfo:
        """The job's task, state, arguments, options, progress, failures and times."""
        return self._store.info(self.queue, self._ref)

    async def info_async(self) -> JobInfo:
        """`info` without blocking the loop."""
        return await off_loop(self.info)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end, through its retries, and return what the task returned.

        Args:
            timeout: How long to wait. None is for ever, and 0 only looks.

        Raises:
            JobFailed: The job is dead.
            JobCancelled: It was cancelled.
            TimeoutError: It has not ended in time. This is a `Stalled` if a stopped process holds a
                lock that is needed to look.
            NotFound: Its result has expired.
            DecodeError: The result does not fit the task's return type.
            Closed: The application was closed during the wait.
        """
        self._store.waiters.add(woken := Flag())
        with stall_timeout(timeout) as deadline:
            while (status := self._status()).state not in ENDED:
                wait = self._next_wait(status, deadline)
                with self._store.backend.results.watch(
                    status.queue_name, status.position, woken.set
                ):
                    # It may have ended before the watch began.
                    if self._status().is_still(status):
                        woken.wait(wait)
                self._rearm(woken)
        return cast(R_co, value_of(self, status, self._find_task))

    async def result_async(self, timeout: Duration | None = None) -> R_co:
        """`result` without blocking the loop."""
        deadline, loops = Deadline(timeout), load("stowq._os.loops")
        look = partial(self._store.status_async, self.queue, self._ref, deadline)
        self._store.waiters.add(woken := Flag())
        while (status := await look()).state not in ENDED:
            wait, watching = self._next_wait(status, deadline), ExitStack()
            watch = self._store.backend.results.watch(status.queue_name, status.position, woken.set)
            # A remote back end goes to its server both to start a watch and to end it.
            entering = loops.run(partial(watching.enter_context, watch))
            try:
                await load("asyncio").shield(entering)
                if (await look()).is_still(status):
                    await woken.wait_async(wait)
            finally:
                entering.add_done_callback(lambda _, end=watching.close: loops.hand_over(end))
            self._rearm(woken)
        return cast(R_co, value_of(self, status, self._find_task))

    def cancel(self, *, running: bool = False) -> bool:
        """Cancel the job if it is blocked, queued or scheduled.

        Args:
            running: Also stop it if it is running, as a timeout would. It stays "running" until it
                has stopped, and is not retried.

        Returns:
            Whether this call cancelled it.
        """
        return self._store.cancel(self.queue, self._ref, running=running)

    async def cancel_async(self, *, running: bool = False) -> bool:
        """`cancel` without blocking the loop."""
        return await off_loop(partial(self.cancel, running=running))

    def retry(self) -> bool:
        """Run the job again, with fresh attempts and the same id, if it is dead.

        Returns:
            Whether it was dead.
        """
        return self._store.retry(self.queue, self._ref)

    async def retry_async(self) -> bool:
        """`retry` without blocking the loop."""
        return await off_loop(self.retry)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<stowq.Job {self.id}>"

    def _status(self) -> Status:
        return self._store.status(self.queue, self._ref)

    def _rearm(self, woken: Flag) -> None:
        woken.clear()
        if woken not in self._store.waiters:
            raise Closed(f"{self._store.shown} was closed during the wait for a job's result")

    def _next_wait(self, status: Status, deadline: Deadline) -> float:
        if self._store.test_backend:
            raise TimeoutError(
                f"job {self.id} is {status.state}, and under testing() only drain() runs jobs"
            )
        if deadline.left() == 0:
            raise TimeoutError(f"job {self.id} is still {status.state}")
        return deadline.at_most(_BACKSTOP)


def find_job(store: JobStore, job_id: str, find_task: FindTask = lambda name: None) -> Job[Any]:
    """Raises `NotFound` if there is none. With no `find_task` its result is plain data."""
    queue, ref = store.parse_id(job_id)
    store.status(queue, ref)
    return Job(store, queue, ref, find_task)


def value_of(job: Job[Any] | str, status: Status, find_task: FindTask) -> Any:
    """What a job that has ended returned, as its task's return type. `job` may be an id."""
    if status.state == "cancelled":
        reason = status.outcome and status.outcome.reason
        raise JobCancelled(f"job {_id_of(job)} was cancelled" + (f": {reason}" if reason else ""))
    if status.outcome is None:
        last = status.failures[-1] if status.failures else None
        error = JobFailed(f"job {_id_of(job)} is dead: {last.error if last else 'no reason'}")
        error.failures = status.failures
        if last and last.traceback:
            error.add_note(f"\nIn the worker:\n{last.traceback.rstrip()}")
        raise error
    task = find_task(status.outcome.task or "")
    decode = task.signature.decode_result if task else _values.decoder(Any)
    try:
        return decode(status.outcome.value)
    except msgspec.DecodeError as mismatch:
        raise DecodeError(
            f"the result of job {_id_of(job)} does not fit the return type of "
            f"{status.outcome.task}: {mismatch}; `stowq job show` prints it as it is"
        ) from None


def _id_of(job: Job[Any] | str) -> str:
    return job if isinstance(job, str) else job.id
