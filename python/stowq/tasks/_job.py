"""`Job`: a handle on one call of a task, good in any process."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import msgspec

from stowq._backend.tasks import NOWHERE, Result
from stowq._errors import DecodeError, NotFound
from stowq._native import seconds
from stowq.tasks import _ids, _outcome, _values
from stowq.tasks._errors import JobCancelled, JobFailed
from stowq.tasks._status import JobInfo, State, Status, look_up
from stowq.tasks._storage import Storage

if TYPE_CHECKING:
    from stowq._reports import Failure
    from stowq._units import Duration
    from stowq.tasks._task import Task

R_co = TypeVar("R_co", covariant=True)

# Word of a job's end can be lost, and `stowq cancel` sends none.
_BACKSTOP = 1.0
_ENDED = ("succeeded", "dead", "cancelled")


class Job(Generic[R_co]):
    """One call of a task. Each property reads the job's present state.

    They raise `NotFound` once the job has ended and its result has expired.
    """

    __slots__ = ("_find_task", "_place", "_storage", "queue")

    def __init__(
        self,
        storage: Storage,
        queue: str,
        place: _ids.Place,
        find_task: Callable[[str], Task[..., Any] | None],
    ) -> None:
        self.queue = queue
        """The name of its queue."""
        self._storage = storage
        self._place = place
        self._find_task = find_task

    @property
    def id(self) -> str:
        """Unguessable text, for `Tasks.job` and `stowq job`."""
        return self._storage.job_id(self.queue, self._place)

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
        return self._value(status)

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
        return self._value(status)

    def cancel(self) -> bool:
        """Cancel it if it is queued or scheduled, and say whether this call did."""
        status = self._look()
        if status.state not in ("queued", "scheduled"):
            return False
        storage, position = self._storage, status.position
        if position == NOWHERE:  # still in the outbox
            name = str(self._place)
            position = storage.store.marks.bind(self.queue, {name: NOWHERE})[name]
            if position != NOWHERE:
                return self.cancel()
        else:
            # Stored first, so that the job is never settled with no word of why. It counts only
            # once the job is settled, and a worker that wins the race replaces it.
            body = _outcome.encode(status.cancelled(storage.now()))
            expires = storage.now() + storage.keep_results
            result = Result(self.queue, position, expires, body)
            storage.put_results([result], replace=status.stale_result)
            if not storage.store.with_room(partial(storage.queue(self.queue).cancel, position)):
                return False
        storage.store.results.announce(self.queue, [position])
        return True

    def retry(self) -> bool:
        """Run it again with fresh attempts if it is dead, and say whether it was."""
        status = self._look()
        revive = partial(self._storage.queue(self.queue).retry_dead, [status.position])
        return status.state == "dead" and self._storage.store.with_room(revive) == 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<stowq.Job {self.id}>"

    def _look(self) -> Status:
        return look_up(self._storage, self.queue, self._place)

    @contextmanager
    def _watching(self, seen: Status, wake: Callable[[], object]) -> Iterator[bool]:
        """Watch, and then say whether the job is still as `seen`, so that no word slips between."""
        with self._storage.store.results.watch(self.queue, seen.position, wake):
            status = self._look()
            yield status.state not in _ENDED and status.position == seen.position

    @staticmethod
    def _deadline(timeout: Duration | None) -> float:
        return math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)

    def _next_wait(self, status: Status, deadline: float) -> float:
        if not self._storage.has_workers:
            raise TimeoutError(
                f"job {self.id} is {status.state}, and under testing() only drain() runs jobs"
            )
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"job {self.id} is still {status.state}")
        return min(left, _BACKSTOP)

    def _value(self, status: Status) -> R_co:
        if status.state == "cancelled":
            raise JobCancelled(f"job {self.id} was cancelled")
        if status.outcome is None:
            last = status.failures[-1] if status.failures else None
            error = JobFailed(f"job {self.id} is dead: {last.error if last else 'no reason'}")
            error.failures = status.failures
            if last and last.traceback:
                error.add_note(f"\nIn the worker:\n{last.traceback.rstrip()}")
            raise error
        task = self._find_task(status.outcome.task or "")
        decode = task._signature.result_decoder if task else _values.decoder(Any)
        try:
            return cast(R_co, decode(status.outcome.value))
        except msgspec.DecodeError as mismatch:
            raise DecodeError(
                f"the result of job {self.id} does not fit the return type of "
                f"{status.outcome.task}: {mismatch}; `stowq job show` prints it as it is"
            ) from None


def find_job(
    storage: Storage, job_id: str, find_task: Callable[[str], Task[..., Any] | None]
) -> Job[Any]:
    if not isinstance(job_id, str):
        raise TypeError(f"a job id is text, not {type(job_id).__name__}")
    parsed = _ids.parse(storage.store.secret, job_id.strip(), storage.store.queue_names)
    if parsed is None:
        raise NotFound(f"unknown job id {job_id[:100]!r}: {storage.shown} never issued it")
    job: Job[Any] = Job(storage, *parsed, find_task)
    job._look()
    return job
