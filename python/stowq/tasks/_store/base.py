"""`BaseStore`: opening a location, and reading a job. `JobStore` adds the changes.

A job is a message in a queue. The queue's ledger knows its state until it is settled, and the
stored results after that. A result is always stored before its job is settled. A job of a workflow
also has a record, which knows its state until it is in its queue.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Final, Self, TypeVar
from weakref import WeakSet

from stowq._backend.location import remote, shown
from stowq._backend.queue import Queue, Record
from stowq._backend.tasks import NOWHERE, Entry, Key, Result, Store
from stowq._errors import Corrupt, NotFound, Stalled
from stowq._os.fork import load
from stowq._os.locks import run_unlocked
from stowq._os.waiting import Deadline, Flag, stall_timeout
from stowq._queue.closing import Closing
from stowq._reports import Failure
from stowq.tasks._store import ids
from stowq.tasks._store.ids import JobRef
from stowq.tasks._store.layout import (
    JOB,
    KEPT,
    JobRecord,
    Member,
    Outcome,
    decode_job,
    decode_member,
    decode_outcome,
    moment,
)
from stowq.tasks._store.status import (
    DROPPED,
    Status,
    ended,
    real_failures,
    unsettled,
)

T = TypeVar("T")

DEFAULT_KEEP_RESULTS: Final = 86_400
OUTBOX_MARK: Final = "outbox"
"""Holds a Unix time at which the outbox was empty."""
TICKS_MARK: Final = "first tick"
"""Holds the time of a schedule's first job. An older name like a tick's may be of 0.1's outbox."""
NO_RESULTS_MARK: Final = "no results"
"""Is set once a worker has run with `keep_results=0`."""

# A job that is not in the outbox this long after it was made will never be.
_LONGEST_TRANSACTION = 23 * 3600
# Room for results is set aside for this many jobs at a time, and checked at least this often.
_JOBS_AHEAD, _ROOM_SECONDS = 1000, 1.0
_STALLED_PAUSE = 0.1
_REVIEW_SECONDS = 86_400
_REPORT_SECONDS = 600


@dataclass(slots=True)
class _Opened:
    """All that ends at a close. A call that a close interrupts cannot leave any of it behind."""

    backend: Store
    queues: dict[str, Queue[Any]] = field(default_factory=dict)
    room: dict[str, tuple[int, float]] = field(default_factory=dict)
    """For each queue: for how many more jobs room was set aside, and until when that counts."""
    parts: dict[object, Any] = field(default_factory=dict)
    reported: dict[str, float] = field(default_factory=dict)
    """For each kind of work that has failed, until when it is not logged again."""

    def close(self) -> None:
        while self.parts:
            if isinstance(part := self.parts.popitem()[1], Closing):
                part.close()
        self.backend.close()


@dataclass(eq=False, repr=False)
class BaseStore(Closing):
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
        # A lifespan that closes the application must not end the test around it.
        if self.test_backend is None and (opened := self._opened.pop(None, None)):
            run_unlocked(opened.close)

    def end_test(self) -> None:
        """`close` for the store of `testing()`, which otherwise stays open."""
        self._opened.pop(None, _Opened(self.backend)).close()

    def part(self, make: Callable[[Self], T]) -> T:
        """`make(self)`, which is made once, and goes at a close."""
        parts = self._open().parts
        part: T = parts.get(make) or parts.setdefault(make, make(self))
        return part

    def reopened(self) -> Self:
        """The same store through handles of its own, which a close of this one leaves open."""
        other = copy(self)
        other._opened, other.waiters = {}, WeakSet()
        return other

    def report(self, work: str, error: Exception) -> None:
        """Log the failure of work that the sweep will try again, but not at every try."""
        reported, now = self._open().reported, time.monotonic()
        if now >= reported.get(work, now):
            reported[work] = now + _REPORT_SECONDS
            logging.getLogger("stowq.tasks").error("cannot %s for now: %s", work, error)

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
            opened.backend.make_room(name, jobs + _JOBS_AHEAD, most=self.most_results)
            opened.room[name] = _JOBS_AHEAD, time.monotonic() + _ROOM_SECONDS
        return queue

    async def queue_for_async(self, name: str, jobs: int) -> Queue[Any]:
        queue = self._queue_with_room(name, jobs)
        return await off_loop(self.queue_for, name, jobs) if queue is None else queue

    def fit_room(self) -> None:
        """Set aside what the backlogs of the open queues need, and give back the rest."""
        most = sys.maxsize if self.most_results is None else self.most_results
        opened = self._open()
        queues = opened.queues.copy()
        opened.backend.fit_room(
            {name: min(each._inner.backlog()[1], most) for name, each in queues.items()}
        )

    @property
    def most_results(self) -> int | None:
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
        if message := self.message(queue, position):
            return ids.ref_of(message)
        outcome, _ = self._outcome(queue, position)
        return None if outcome is None else ids.ref_from(position, outcome.identity)

    def rank(self, queue: str, position: int) -> int:
        """Orders the jobs that were enqueued in one microsecond."""
        return position

    def next_rank(self, queue: str) -> int:
        """`rank` for a job that is made now, and reaches its queue later."""
        return self.queue(queue)._inner.locate("latest")

    # Records

    def read(self, key: Key) -> Entry | None:
        return self.backend.records.read([key])[0]

    def pages(self, kind: str, size: int, after: int = 0) -> Iterator[list[Entry]]:
        """The records of a kind whose revision is above `after`, oldest first."""
        while page := self.backend.records.scan(kind, after, size):
            yield page
            after = page[-1].revision

    def job_record(self, key: str) -> tuple[JobRecord, int] | None:
        """The record of a workflow's job, and its revision."""
        entry = self.read((JOB, key, ""))
        return entry and (decode_job(entry.body), entry.revision)

    def members(self) -> list[Member]:
        """The live worker processes, oldest first. One that is changing its entry has two."""
        found = sorted(
            map(decode_member, self.backend.presence.live()), key=lambda m: len(m.holders)
        )
        latest = {(each.started, each.host, each.pid): each for each in found}
        return [latest[key] for key in sorted(latest)]

    def next_review(self) -> float:
        """When to ask whether a record that is written now is still needed."""
        return self.now() + min(self.keep_results + 60, _REVIEW_SECONDS)

    # Reading a job

    def status(self, queue: str, ref: JobRef) -> Status:
        """Raises `NotFound` once the job has ended and its result has expired."""
        if status := self.find(queue, ref):
            return status
        why = (
            "has expired, or its transaction was rolled back"
            if isinstance(ref, str) and ref.startswith(("o", "v"))
            else "has ended and its result has expired, or it was dropped from its queue, or lost "
            "in a restore"
        )
        raise NotFound(f"job {self.job_id(queue, ref)} {why}")

    def find(self, queue: str, ref: JobRef) -> Status | None:
        """`status`, or None."""
        if not isinstance(ref, str):
            position = ref.position if isinstance(ref, ids.Stamped) else ref
            return self._at(queue, ref, position)
        if ids.has_record(ref):
            return self._by_record(queue, ref)
        if (bound := self.backend.marks.bound(queue, ref)) is None:
            if self._may_be_unbound(ref):
                return Status("queued", queue, ref, NOWHERE)
            return self._kept(queue, ref, NOWHERE)
        if bound == NOWHERE:
            return Status("cancelled", queue, ref, NOWHERE)
        return self._at(queue, ref, bound)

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
        outcome, _ = self._outcome(queue, message.position)
        return outcome is not None and outcome.state == "succeeded" and outcome.is_of(message)

    def may_be_in_outbox(self, name: str) -> bool:
        emptied = float(self.backend.marks.read(OUTBOX_MARK) or 0)
        return emptied <= ids.moment_of(name) + _LONGEST_TRANSACTION

    def message(self, queue: str, position: int) -> Record[Any] | None:
        try:
            return self.queue(queue)._inner.record(position, "default")
        except Corrupt:
            return None

    def put_results(self, results: Sequence[Result], *, replace: bool) -> None:
        if results and self.most_results != 0:
            self.backend.results.put(results, replace=replace, keep_newest=self.max_results)

    def _may_be_unbound(self, name: str) -> bool:
        """Whether a name with no binding may be yet to get one, and has not outlived it."""
        made = ids.moment_of(name)
        if name.startswith("x") and made >= float(self.backend.marks.read(TICKS_MARK) or "inf"):
            return self.now() < made + _LONGEST_TRANSACTION  # Its binding lasts for a day.
        return self.may_be_in_outbox(name)

    def _by_record(self, queue: str, name: str) -> Status | None:
        key = ids.key_of(queue, name)
        if (found := self.job_record(key)) is None:
            if name.startswith("v") and self.may_be_in_outbox(name):
                return Status("queued", queue, name, NOWHERE)
            return self._kept(queue, name, NOWHERE)
        job, _ = found
        if job.alias is not None:
            return self.find(*ids.from_key(job.alias)) or self._kept(queue, name, NOWHERE)
        status: Status | None
        if job.outcome is not None:
            if job.until > self.now():
                status = ended(queue, name, NOWHERE, job.outcome, job.until)
            else:
                status = self._kept(queue, name, NOWHERE)
        elif job.position is not None:
            status = self._at(queue, name, job.position)
            is_over = status is None or status.state == "cancelled"
            if is_over and self.job_record(key) != found:  # A debounce has replaced its message.
                return self._by_record(queue, name)
        elif job.when is not None:
            status = Status("blocked", queue, name, NOWHERE)
        elif job.due is not None and job.due > self.now():
            status = Status("scheduled", queue, name, NOWHERE, due=moment(job.due))
        else:
            status = Status("queued", queue, name, NOWHERE)
        return status and replace(status, job=job)

    def _at(self, queue_name: str, ref: JobRef, position: int) -> Status | None:
        queue, identity = self.queue(queue_name), ids.identity(ref)
        outcome, until = self._outcome(queue_name, position)
        if outcome and outcome.state == "succeeded" and outcome.identity == identity:
            return ended(queue_name, ref, position, outcome, until, queue)
        # The ledger and then the results, because a result is stored before its job is settled.
        progress = queue._inner.progress(position)
        if is_settled := bool(progress and progress.state == "settled"):
            progress = None
        message = self.message(queue_name, position) if progress else None
        outcome, until = self._outcome(queue_name, position)
        if outcome and message and not outcome.is_of(message):
            outcome = None
        found = (
            ids.identity_of(message.headers) if message else outcome.identity if outcome else None
        )
        if found in (None, identity):
            pass
        elif isinstance(ref, str) and not ids.has_record(ref):
            ref = ids.ref_from(position, found)  # A dedup id has bound the name to another job.
        else:
            return self._kept(queue_name, ref, position)
        if outcome and (progress is None or outcome.state == "succeeded"):
            return ended(queue_name, ref, position, outcome, until, queue)
        if progress:
            return unsettled(queue_name, ref, position, progress, message, queue)
        if kept := self._kept(queue_name, ref, position):
            return kept
        if is_settled and not until and self._was_dropped(queue_name, position):
            now = self.now()
            outcome = Outcome("cancelled", None, 0, [], None, None, now, identity=identity)
            outcome.reason = DROPPED
            return ended(queue_name, ref, position, outcome, now + self.keep_results, queue)
        return None

    def _was_dropped(self, queue: str, position: int) -> bool:
        """Whether a settled job that has no result never had one: a queue's limits store none."""
        return (
            self.most_results != 0
            and position > self.backend.results.forgotten(queue)
            and self.queue(queue).stats().dropped > 0
            and self.backend.marks.read(NO_RESULTS_MARK) is None
        )

    def _kept(self, queue: str, ref: JobRef, position: int) -> Status | None:
        """A job whose result has expired, but is needed by another."""
        entry = self.read((KEPT, ids.key_of(queue, ref), ""))
        return entry and ended(queue, ref, position, decode_outcome(entry.body[1:]), 0)

    def _outcome(self, queue: str, position: int) -> tuple[Outcome | None, float]:
        """It comes with its expiry, which is 0 if none is stored."""
        if (result := self.backend.results.get(queue, position)) is None:
            return None, 0
        return decode_outcome(result.body) if result.expires > self.now() else None, result.expires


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
