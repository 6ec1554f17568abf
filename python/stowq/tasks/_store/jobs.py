"""`JobStore`: the jobs at one location, with an application's settings and clock.

A job is a message in a queue. The queue's ledger knows its state until it is settled, and the
stored results after that. A result is always stored before its job is settled.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Final, Self, TypeVar
from weakref import WeakSet

from stowq._backend.location import remote, shown
from stowq._backend.queue import Queue, Record
from stowq._backend.tasks import NOWHERE, Result, Store
from stowq._errors import Corrupt, NotFound, Stalled
from stowq._os.fork import load
from stowq._os.locks import run_unlocked
from stowq._os.waiting import Deadline, Flag, stall_timeout
from stowq._queue.closing import Closing
from stowq._reports import Failure
from stowq.tasks._store import ids
from stowq.tasks._store.ids import JobRef
from stowq.tasks._store.status import (
    Outcome,
    Status,
    decode_outcome,
    encode_outcome,
    ended,
    real_failures,
    unsettled,
)

T = TypeVar("T")

DEFAULT_KEEP_RESULTS: Final = 86_400
OUTBOX_MARK: Final = "outbox"
"""Holds a Unix time at which the outbox was empty."""

# A job that is not in the outbox this long after it was made will never be.
_LONGEST_TRANSACTION = 23 * 3600
# Room for results is set aside for this many jobs at a time, and checked at least this often.
_JOBS_AHEAD, _ROOM_SECONDS = 1000, 1.0
_STALLED_PAUSE = 0.1


@dataclass(slots=True)
class _Opened:
    """All that ends at a close. A call that a close interrupts cannot leave any of it behind."""

    backend: Store
    queues: dict[str, Queue[Any]] = field(default_factory=dict)
    room: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each queue: for how many more jobs room was set aside, and until when that counts."""


@dataclass(eq=False, repr=False)
class JobStore(Closing):
    """Nothing is opened until the first use. With `create=False` a missing store is `NotFound`."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    create: bool = True
    keep_results: float = DEFAULT_KEEP_RESULTS
    max_results: int | None = None
    max_dead: int | None = None
    now: Callable[[], float] = time.time
    test_backend: Store | None = None
    """Set under `testing()`, where no worker runs a job that is waited for."""

    def __post_init__(self) -> None:
        self._open_backend = _opener(self.path, self.create)
        self.shown = shown(self.path)
        self.location = self.shown if remote(os.fspath(self.path)) else os.path.abspath(self.path)
        """The same in every process, whatever its working directory."""
        self._opened: dict[None, _Opened] = {}
        """It has one entry at most. One atomic call fills or empties it, so it needs no lock."""
        self.waiters: WeakSet[Flag] = WeakSet()
        """A close takes each out, and then sets it."""

    # Opening and closing

    @property
    def backend(self) -> Store:
        return (self._opened.get(None) or self._open()).backend

    def queue(self, name: str) -> Queue[Any]:
        """The queue `name`, made if it is missing."""
        opened = self._open()
        if (queue := opened.queues.get(name)) is None:
            queue = opened.backend.queue(name)
            if self.max_dead is not None and queue.options["max_dead"] != self.max_dead:
                queue.configure(max_dead=self.max_dead)
            opened.queues[name] = queue
        return queue

    async def queue_async(self, name: str) -> Queue[Any]:
        opened = self._opened.get(None)
        queue = opened.queues.get(name) if opened else None
        return await off_loop(self.queue, name) if queue is None else queue

    def close(self) -> None:
        """The next use opens the store again. It is safe in a signal handler."""
        waiters, self.waiters = self.waiters, WeakSet()
        with suppress(KeyError):
            while True:
                waiters.pop().set()
        if opened := self._opened.pop(None, None):
            run_unlocked(opened.backend.close)

    def reopened(self) -> Self:
        """The same store through handles of its own, which a close of this one leaves open."""
        other = copy(self)
        other._opened, other.waiters = {}, WeakSet()
        return other

    def _open(self) -> _Opened:
        if (opened := self._opened.get(None)) is None:
            own = _Opened(self.test_backend or self._open_backend())
            if (opened := self._opened.setdefault(None, own)) is not own:
                run_unlocked(own.backend.close)
        return opened

    # Room for results

    def queue_for(self, name: str, jobs: int) -> Queue[Any]:
        """The queue in which to store `jobs` jobs, once there is room for their results."""
        if (queue := self._queue_with_room(name, jobs)) is None:
            opened, queue = self._open(), self.queue(name)
            opened.room.pop(name, None)
            opened.backend.make_room(name, jobs + _JOBS_AHEAD, most=self._most_results)
            opened.room[name] = _JOBS_AHEAD, time.monotonic() + _ROOM_SECONDS
        return queue

    async def queue_for_async(self, name: str, jobs: int) -> Queue[Any]:
        queue = self._queue_with_room(name, jobs)
        return await off_loop(self.queue_for, name, jobs) if queue is None else queue

    def fit_room(self) -> None:
        """Set aside what the backlogs of the open queues need, and give back the rest."""
        most = sys.maxsize if self._most_results is None else self._most_results
        opened = self._open()
        queues = opened.queues.copy()
        opened.backend.fit_room(
            {name: min(each._inner.backlog()[1], most) for name, each in queues.items()}
        )

    @property
    def _most_results(self) -> int | None:
        return self.max_results if self.keep_results else 0

    def _queue_with_room(self, name: str, jobs: int) -> Queue[Any] | None:
        """Count `jobs` against the room that this process has set aside, if that is enough."""
        if (opened := self._opened.get(None)) is None:
            return None
        left, until = opened.room.get(name, (0, 0.0))
        if jobs > left or time.monotonic() > until:
            return None
        opened.room[name] = left - jobs, until
        return opened.queues.get(name)

    # Ids

    def job_id(self, queue: str, ref: JobRef) -> str:
        return ids.job_id(self.backend.secret, queue, ref)

    def id_of(self, queue: str, record: Record[Any]) -> str:
        return self.job_id(queue, ids.ref_of(record))

    def parse_id(self, job_id: str) -> tuple[str, JobRef]:
        """The queue and ref in an id. Raises `NotFound` if this store did not issue it."""
        if not isinstance(job_id, str):
            raise TypeError(f"a job id is text, not {type(job_id).__name__}")
        parsed = ids.parse(self.backend.secret, job_id.strip(), self.backend.queue_names)
        if parsed is None:
            raise NotFound(f"unknown job id {job_id[:100]!r}: {self.shown} never issued it")
        return parsed

    def ref_at(self, queue: str, position: int) -> JobRef | None:
        """The ref of the job at a position, while its message or its result is stored."""
        if message := self._message(queue, position):
            return ids.ref_of(message)
        if (outcome := self._outcome(queue, position)) is None:
            return None
        if not outcome.identity:
            return position
        is_name = ids.NAME.fullmatch(outcome.identity)
        return outcome.identity if is_name else ids.Stamped(position, outcome.identity)

    # Reading a job

    def status(self, queue_name: str, ref: JobRef) -> Status:
        """Raises `NotFound` once the job has ended and its result has expired."""
        if isinstance(ref, str):
            position = self.backend.marks.bound(queue_name, ref)
        else:
            position = ref.position if isinstance(ref, ids.Stamped) else ref
        if position is None:
            emptied = float(self.backend.marks.read(OUTBOX_MARK) or 0)
            if emptied > ids.moment_of(str(ref)) + _LONGEST_TRANSACTION:
                raise NotFound(
                    f"job {self.job_id(queue_name, ref)} has expired, or its transaction was "
                    "rolled back"
                )
            return Status("queued", NOWHERE)
        if position == NOWHERE:
            return Status("cancelled", NOWHERE)
        queue, identity = self.queue(queue_name), ids.identity(ref)
        outcome = self._outcome(queue_name, position)
        if outcome and outcome.state == "succeeded" and outcome.identity == identity:
            return ended(queue, position, outcome)
        # The ledger and then the results, because a result is stored before its job is settled.
        progress = queue._inner.progress(position)
        if progress and progress.state == "settled":
            progress = None
        message = self._message(queue_name, position) if progress else None
        outcome = self._outcome(queue_name, position)
        if stale := bool(outcome and message and not outcome.is_of(message)):
            outcome = None
        found = ids.identity_of(message.headers) if message else outcome and outcome.identity
        # Through a dedup id, a name can be bound to a job that has another identity.
        if isinstance(ref, str) or found in (None, identity):
            if outcome and (progress is None or outcome.state == "succeeded"):
                return ended(queue, position, outcome)
            if progress:
                return unsettled(queue, position, progress, message, stale)
        raise NotFound(
            f"job {self.job_id(queue_name, ref)} has ended and its result has expired, or it "
            "was dropped from its queue, or lost in a restore"
        )

    async def status_async(self, queue: str, ref: JobRef, deadline: Deadline) -> Status:
        """`status` off the loop. Past `deadline`, a stopped holder of a lock raises `Stalled`."""
        while True:
            try:
                # The waiting is done here, so that many waiters cannot fill the pool of threads.
                with stall_timeout(0):
                    return await off_loop(self.status, queue, ref)
            except Stalled:
                if deadline.left() == 0:
                    raise
            await load("asyncio").sleep(deadline.at_most(_STALLED_PAUSE))

    def failures(self, queue: str, position: int) -> list[Failure]:
        """The failed attempts of a job that is not settled, oldest first."""
        return real_failures(self.queue(queue)._inner.progress(position))

    def has_succeeded(self, queue: str, message: Record[Any]) -> bool:
        outcome = self._outcome(queue, message.position)
        return outcome is not None and outcome.state == "succeeded" and outcome.is_of(message)

    def _outcome(self, queue: str, position: int) -> Outcome | None:
        result = self.backend.results.get(queue, position)
        return decode_outcome(result.body) if result and result.expires > self.now() else None

    def _message(self, queue: str, position: int) -> Record[Any] | None:
        try:
            return self.queue(queue)._inner.record(position, "default")
        except Corrupt:
            return None

    # Changing a job

    def put_results(self, results: Sequence[Result], *, replace: bool) -> None:
        if self._most_results != 0:
            self.backend.results.put(results, replace=replace, keep_newest=self.max_results)

    def cancel(self, queue: str, ref: JobRef) -> bool:
        """Cancel a job that is queued or scheduled, and say whether this call did."""
        status = self.status(queue, ref)
        if status.state not in ("queued", "scheduled"):
            return False
        position = status.position
        if position == NOWHERE:  # still in the outbox
            name = str(ref)
            if self.backend.marks.bind(queue, {name: NOWHERE})[name] != NOWHERE:
                return self.cancel(queue, ref)  # A worker has just moved it to its queue.
        else:
            # Stored first, so that a settled job always has its outcome. It counts only once the
            # job is settled, and a worker that wins the race replaces it.
            body = encode_outcome(status.cancelled(now := self.now()))
            result = Result(queue, position, now + self.keep_results, body)
            self.put_results([result], replace=status.stale_result)
            if not self.backend.with_room(partial(self.queue(queue).cancel, position)):
                return False
        self.backend.results.announce(queue, [position])
        return True

    def retry(self, queue: str, ref: JobRef) -> bool:
        """Give a dead job fresh attempts, and say whether it was dead."""
        status = self.status(queue, ref)
        redrive = partial(self.queue(queue).retry_dead, [status.position])
        return status.state == "dead" and self.backend.with_room(redrive) == 1


async def off_loop(function: Callable[..., T], *args: object) -> T:
    """Call `function` on a thread. A program that never awaits this does not import asyncio."""
    result: T = await load("stowq._os.loops").run(partial(function, *args))
    return result


def _opener(location: str | os.PathLike[str], create: bool) -> Callable[[], Store]:
    """The function that opens `location`. A relative path is fixed now."""
    text = os.fspath(location)
    if not isinstance(text, str):
        raise TypeError("the location must be text or a Path, not bytes")
    if back_end := remote(text):
        return partial(back_end.open_tasks, text, create=create)
    if not text or "\0" in text:
        raise ValueError(f"the location must name a directory or a URL, not {text!r}")
    path = os.path.join(os.getcwd(), text)
    return lambda: load("stowq.tasks._store.directory").DirectoryStore(path, create=create)
