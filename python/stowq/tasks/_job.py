"""`Job`: a handle on one call of a task, good in any process."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Generic, TypeAlias, TypeVar, cast

import msgspec

from stowq._errors import DecodeError
from stowq._native import seconds
from stowq._reports import Failure
from stowq._units import Duration
from stowq.tasks import _values
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._errors import JobCancelled, JobFailed
from stowq.tasks._store.ids import JobRef
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.status import JobInfo, State, Status

R_co = TypeVar("R_co", covariant=True)
FindTask: TypeAlias = Callable[[str], TaskDefinition | None]

# Word of a job's end can be lost, and `stowq cancel` sends none.
_BACKSTOP = 1.0
_ENDED = ("succeeded", "dead", "cancelled")


class Job(Generic[R_co]):
    """One call of a task. Each property reads the job's present state.

    They raise `NotFound` once the job has ended and its result has expired.
    """

    __slots__ = ("_find_task", "_ref", "_store", "queue")

    def __init__(
        self,
        store: JobStore,
        queue: str,
        ref: JobRef,
        find_task: FindTask,
    ) -> None:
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
        """One of "queued", "scheduled", "running", "succeeded", "dead" and "cancelled"."""
        return self._look().state

    @property
    def attempts(self) -> int:
        """How many attempts have been started."""
        return self._look().attempts

    @property
    def failures(self) -> list[Failure]:
        """Each failed attempt, oldest first."""
        return self._look().failures

    def info(self) -> JobInfo:
        """All of the above and the job's times, read at one moment."""
        return self._look().info(self.id)

    async def info_async(self) -> JobInfo:
        """`info` without blocking the loop."""
        from asyncio import to_thread

        return await to_thread(self.info)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end, through its retries, and return what the task returned.

        Raises `JobFailed` if it is dead, `JobCancelled`, or `TimeoutError`.
        """
        deadline = self._deadline(timeout)
        woken = threading.Event()
        while (status := self._look()).state not in _ENDED:
            wait = self._next_wait(status, deadline)
            woken.clear()
            with self._watching(status, woken.set) as unchanged:
                if unchanged:
                    woken.wait(wait)
        return cast(R_co, value_of(self.id, status, self._find_task))

    async def result_async(self, timeout: Duration | None = None) -> R_co:
        """`result` without blocking the loop."""
        import asyncio

        deadline = self._deadline(timeout)
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        def close_later(watch: ExitStack, entering: asyncio.Future[bool]) -> None:
            entering.add_done_callback(lambda _: loop.run_in_executor(None, watch.close))

        while (status := await asyncio.to_thread(self._look)).state not in _ENDED:
            wait = self._next_wait(status, deadline)
            woken.clear()
            # A remote back end goes to its server both to start a watch and to end it.
            watch = ExitStack()
            entering = loop.run_in_executor(None, watch.enter_context, self._watching(status, wake))
            try:
                if await asyncio.shield(entering):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), wait)
            except BaseException:
                close_later(watch, entering)
                raise
            await asyncio.to_thread(watch.close)
        return cast(R_co, value_of(self.id, status, self._find_task))

    def cancel(self) -> bool:
        """Cancel it if it is queued or scheduled, and say whether this call did."""
        return self._store.cancel(self.queue, self._ref)

    def retry(self) -> bool:
        """Run it again with fresh attempts if it is dead, and say whether it was."""
        return self._store.retry(self.queue, self._ref)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<stowq.Job {self.id}>"

    def _look(self) -> Status:
        return self._store.status(self.queue, self._ref)

    @contextmanager
    def _watching(self, seen: Status, wake: Callable[[], object]) -> Iterator[bool]:
        """Watch, and then say whether the job is still as `seen`, so that no word slips between."""
        with self._store.backend.results.watch(self.queue, seen.position, wake):
            status = self._look()
            yield status.state not in _ENDED and status.position == seen.position

    @staticmethod
    def _deadline(timeout: Duration | None) -> float:
        return math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)

    def _next_wait(self, status: Status, deadline: float) -> float:
        if not self._store.has_workers:
            raise TimeoutError(
                f"job {self.id} is {status.state}, and under testing() only drain() runs jobs"
            )
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"job {self.id} is still {status.state}")
        return min(left, _BACKSTOP)


def find_job(store: JobStore, job_id: str, find_task: FindTask = lambda name: None) -> Job[Any]:
    """Raises `NotFound` if there is none. With no `find_task` its result is plain data."""
    queue, ref = store.parse_id(job_id)
    store.status(queue, ref)
    return Job(store, queue, ref, find_task)


def value_of(job_id: str, status: Status, find_task: FindTask) -> Any:
    """What a job that has ended returned, as its task's return type."""
    if status.state == "cancelled":
        raise JobCancelled(f"job {job_id} was cancelled")
    if status.outcome is None:
        last = status.failures[-1] if status.failures else None
        error = JobFailed(f"job {job_id} is dead: {last.error if last else 'no reason'}")
        error.failures = status.failures
        if last and last.traceback:
            error.add_note(f"\nIn the worker:\n{last.traceback.rstrip()}")
        raise error
    task = find_task(status.outcome.task or "")
    decode = task.signature.result_decoder if task else _values.decoder(Any)
    try:
        return decode(status.outcome.value)
    except msgspec.DecodeError as mismatch:
        raise DecodeError(
            f"the result of job {job_id} does not fit the return type of "
            f"{status.outcome.task}: {mismatch}; `stowq job show` prints it as it is"
        ) from None
