"""`JobStore`: the jobs at one location, and all that can be done to them without their tasks.

Every way in which a job ends goes through here, so that those who wait for it hear of it.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

from stowq._backend.queue import Message, Record
from stowq._backend.tasks import NOWHERE, Change, Result
from stowq._errors import DiskFull, Error, NotFound, StorageError
from stowq._os.fork import load
from stowq.tasks._store import ids, notes
from stowq.tasks._store.base import NO_RESULTS_MARK, BaseStore
from stowq.tasks._store.flows import relay, submit
from stowq.tasks._store.flows.conditions import SUCCEEDED, Conditions, ending_of
from stowq.tasks._store.flows.relay import Pending
from stowq.tasks._store.flows.sweep import Sweep, review
from stowq.tasks._store.ids import NAME_HEADER, NONCE_HEADER, JobRef
from stowq.tasks._store.layout import (
    BACKUP,
    JOB_NAME,
    NAME,
    STOP,
    JobRecord,
    Outcome,
    decode_outcome,
    encode,
)
from stowq.tasks._store.reports import JobGraph, JobInfo, JobStats, State, StepInfo, WorkerInfo
from stowq.tasks._store.status import (
    ASKED,
    EXPIRED,
    WAITING,
    Status,
    cancellation,
    history,
    real_failures,
)

if TYPE_CHECKING:
    from stowq.tasks._store.listing import Listing

_TOO_MANY_DEAD = "it was dead, and max_dead dropped it"
_CANCELS_AT_ONCE = 500
_EXPIRED_AT_A_LOOK = 200
_LONGEST_BACKUP = 86_400


class JobStore(BaseStore):
    # Looking

    def status(self, queue: str, ref: JobRef) -> Status:
        """A look at a job that has expired ends some such jobs, as no worker may be running."""
        status = super().status(queue, ref)
        if status.state not in WAITING or status.attempts:
            return status
        with suppress(DiskFull, StorageError, PermissionError):
            if (job := status.job) and job.is_pending and (job.expires or inf) <= self.now():
                submit.advance(self, filter(None, [relay.read(self, status.key)]))
            elif (message := status.message) and (expires := message.expires):
                if expires.timestamp() > self.now():
                    return status
                # Only the queue can tell it from a dead job that was retried, which never expires.
                self._end_some_expired(status.queue_name)
            else:
                return status
        return super().status(queue, ref)

    def info(self, queue: str, ref: JobRef) -> JobInfo:
        return self._listing().info(queue, ref)

    def jobs(
        self,
        *,
        state: State | None = None,
        task: str | None = None,
        queue: str | None = None,
        tenant: str | None = None,
        limit: int = 100,
        before: str | JobInfo | datetime | None = None,
    ) -> list[JobInfo]:
        self._end_expired()
        return self._listing().jobs(state, task, queue, tenant, limit, before)

    def stats(self) -> JobStats:
        self._end_expired()
        return self._listing().stats()

    def workers(self) -> list[WorkerInfo]:
        return self._listing().workers()

    def steps(self, queue: str, ref: JobRef) -> list[StepInfo]:
        return notes.steps(self, self.status(queue, ref).key)

    def graph(self, queue: str, ref: JobRef, limit: int = 100) -> JobGraph:
        """The first `limit` of the jobs that one waits for, and of those that wait for it."""
        return self._listing().graph(queue, ref, limit)

    def named(self, job_name: str) -> tuple[str, JobRef]:
        """The queue and ref of the job with this `job_name`. Raises `NotFound` if none has it."""
        entry = self.read((NAME, JOB_NAME + ids.checked_name("name", job_name), ""))
        if entry is None or not self.find(*(job := ids.from_key(entry.body.decode()))):
            raise NotFound(f"no job in {self.shown} has the name {job_name!r}, or it has expired")
        return job

    def _end_expired(self) -> None:
        """So that lists and counts agree with `status` while no worker runs."""
        for name in self.backend.queue_names():
            with suppress(DiskFull, StorageError, PermissionError):
                while self._end_some_expired(name) == _EXPIRED_AT_A_LOOK:
                    pass

    def _end_some_expired(self, queue: str) -> int:
        expired = self.queue(queue)._inner.expired(_EXPIRED_AT_A_LOOK)
        return self.expire(queue, expired) if expired else 0

    def _listing(self) -> "Listing":
        listing: Listing = load("stowq.tasks._store.listing").Listing(self)
        return listing

    # Cancelling and retrying

    def cancel(self, queue: str, ref: JobRef, *, running: bool = False) -> bool:
        """Cancel a job that waits or, with `running`, one that runs. Says whether this call did."""
        status = self.status(queue, ref)
        while status.state in WAITING or (running and status.state == "running"):
            if self._stop(status) if status.state == "running" else self._cancel(status):
                return True
            # It has moved on since it was looked at, and may be waiting somewhere else.
            if (later := self.find(queue, ref)) is None or _place(later) == _place(status):
                break
            status = later
        return False

    def cancel_task(self, task: str, *, running: bool = False) -> int:
        """`cancel` for each job of a task. Returns how many were."""
        count = 0
        # The blocked ones first, or the cancels of the others would set some of them off.
        states: list[State] = ["blocked", "scheduled", "queued"]
        for state in [*states, "running"] if running else states:
            (listing := self._listing()).refresh()
            statuses = listing.statuses(state, task)
            while page := list(islice(statuses, _CANCELS_AT_ONCE)):
                count += self._cancel_many(page, running)
        return count

    def retry(self, queue: str, ref: JobRef) -> bool:
        """Give a dead job fresh attempts, and say whether it was dead."""
        if (status := self.status(queue, ref)).state != "dead":
            return False
        self._conditions.hear_of({status.key: None})  # Its worker may have died before it told.
        if notes.must_stop(self, [status.key])[0]:
            notes.withdraw_stop(self, status.key)
        redrive = partial(self.queue(status.queue_name).retry_dead, [status.position])
        return self.backend.with_room(redrive) == 1

    def expire(self, queue: str, records: Sequence[Record[Any]]) -> int:
        """Returns how many of them were still waiting."""
        with self.removing(queue, records, EXPIRED):
            positions = [each.position for each in records]
            return self.backend.with_room(partial(self.queue(queue)._inner.expire, positions))

    @contextmanager
    def removing(self, queue: str, records: Sequence[Record[Any]], reason: str) -> Iterator[None]:
        """Goes around whatever takes these jobs out of their queue unrun. They read "cancelled".

        Their outcomes are stored first, so that a settled job always has one. An outcome counts
        only once its job is settled, and a worker that wins the race replaces it.
        """
        jobs = [each for each in records if self._is_sealed(queue, each)]
        outcomes = [self._cancellation(queue, each, reason) for each in jobs]
        earlier = self.backend.results.get_many([(queue, each.position) for each in jobs])
        results: dict[bool, list[Result]] = {False: [], True: []}
        for job, outcome, old in zip(jobs, outcomes, earlier, strict=True):
            is_stale = old and (
                old.expires <= self.now() or not decode_outcome(old.body).is_of(job)
            )
            results[bool(is_stale)].append(self._result(queue, job.position, outcome))
        for replace, listed in results.items():
            self.put_results(listed, replace=replace)
        yield
        keys = [ids.key_of(queue, ids.ref_of(each)) for each in jobs]
        self._conditions.hear_of(dict(zip(keys, outcomes, strict=True)))
        self.backend.results.announce(queue, [each.position for each in jobs])

    def _cancel(self, status: Status) -> bool:
        queue, name = status.queue_name, str(status.ref)
        if status.position != NOWHERE:
            if (message := status.message) and not self._is_sealed(queue, message):
                return False
            with self.removing(queue, [message] if message else [], ASKED):
                # Only now, since `removing` may wait, and the store be closed meanwhile.
                return self.backend.with_room(partial(self.queue(queue).cancel, status.position))
        if ids.has_record(name):
            # With no record it is in the outbox, and the relay will find this one.
            unmoved = Pending(status.key, JobRecord(made=ids.moment_of(name)))
            found: Pending | None = relay.read(self, status.key) or unmoved
            while found and found.job.is_pending:
                if self._conditions.cancel([(found, ASKED)]):
                    return True
                found = relay.read(self, status.key)
            return False
        if self.backend.marks.bind(queue, {name: NOWHERE})[name] != NOWHERE:
            return False  # A worker has just moved it to its queue.
        self._conditions.hear_of({status.key: None})
        self.backend.results.announce(queue, [NOWHERE])
        return True

    def _cancel_many(self, statuses: Sequence[Status], running: bool) -> int:
        count, by_queue = 0, dict[str, list[Record[Any]]]()
        for each in statuses:
            if each.message and each.state in WAITING:
                by_queue.setdefault(each.queue_name, []).append(each.message)
            elif self.find(each.queue_name, each.ref):
                count += self.cancel(each.queue_name, each.ref, running=running)
        for queue, messages in by_queue.items():
            with self.removing(queue, messages, ASKED):
                cancels = [partial(self.queue(queue).cancel, each.position) for each in messages]
                count += sum(map(self.backend.with_room, cancels))
        return count

    def _stop(self, status: Status) -> bool:
        notes.ask_to_stop(self, status.key)
        # Its worker looks for the request when the attempt ends, which may have been just before.
        later = self.find(status.queue_name, status.ref)
        if later and later.state in WAITING:
            self._cancel(later)
        elif later and later.state in ("succeeded", "dead"):
            notes.withdraw_stop(self, status.key)
            return False
        return True

    def _is_sealed(self, queue: str, record: Record[Any]) -> bool:
        """Keep a debounce off the job from now on. False if this is no longer its message."""
        return self._is_own(queue, record, seal=True)

    def _is_own(self, queue: str, record: Record[Any], *, seal: bool) -> bool:
        headers = record.headers
        if not ids.has_record(name := headers.get(NAME_HEADER, "")):
            return True
        key, version = ids.key_of(queue, name), headers.get(NONCE_HEADER, "")
        return relay.bind(self, key, version, record.position, seal=seal)

    def _cancellation(self, queue: str, record: Record[Any], reason: str) -> Outcome:
        outcome = cancellation(record, reason, self.now())
        progress = self.queue(queue)._inner.progress(record.position)
        if progress and (progress.attempts or progress.failures):
            outcome.attempts = progress.attempts
            outcome.failures = history(real_failures(progress), self.backend.results.max_bytes)
        return outcome

    def _result(self, queue: str, position: int, outcome: Outcome) -> Result:
        return Result(queue, position, outcome.finished + self.keep_results, encode(outcome))

    # For a worker that holds the message

    def is_copy(self, queue: str, message: Record[Any]) -> bool:
        """Whether a message with a name must not run: it was stored twice, or has been replaced."""
        if ids.has_record(name := message.headers[NAME_HEADER]):
            return not self._is_own(queue, message, seal=False)
        marks = self.backend.marks
        if (position := marks.bound(queue, name)) is None:
            position = marks.bind(queue, {name: message.position})[name]
        return position != message.position

    def begin(self, queue: str, message: Record[Any]) -> bool:
        """The last check before a message with a name runs. False if it has just been replaced."""
        return self._is_sealed(queue, message)

    def settle_if_ended(self, queue: str, message: Message[Any]) -> bool:
        """For a job whose last holder may have died before it could settle it."""
        key = ids.key_of(queue, ids.ref_of(message))
        if self.has_succeeded(queue, message):
            self._conditions.hear_of({key: None})
            self.backend.with_room(message.ack)
        elif notes.must_stop(self, [key])[0]:
            self.settle_stopped(queue, message, message.attempt - 1)
        else:
            return False
        return True

    def settle_stopped(self, queue: str, message: Message[Any], attempts: int) -> None:
        outcome = self._cancellation(queue, message, ASKED)
        outcome.attempts = attempts
        self.put_results([self._result(queue, message.position, outcome)], replace=True)
        self.backend.with_room(message.ack)
        with suppress(
            Error, OSError
        ):  # The job is cancelled all the same, and the sweep will tell.
            self.queue(
                queue
            ).sync()  # Or a power cut could bring it back after its waiters have run.
            self._conditions.hear({ids.key_of(queue, ids.ref_of(message)): ending_of(outcome)})
        self.backend.results.announce(queue, [message.position])

    def reject(self, queue: str, message: Message[Any], error: BaseException | str) -> None:
        reject = partial(self.backend.with_room, partial(message.reject, error))
        if dropped := self._next_to_drop(queue, message):
            with self.removing(queue, dropped, _TOO_MANY_DEAD):
                reject()
        else:
            reject()
        self.backend.results.announce(queue, [message.position])
        with suppress(Error, OSError):  # The job is dead all the same, and the sweep will tell.
            self._conditions.hear_of({ids.key_of(queue, ids.ref_of(message)): None})

    def tell_waiters(self, successes: Callable[[], dict[str, bytes]]) -> None:
        """Between storing results and settling their jobs. `successes` gives the bodies by key."""
        if (conditions := self._conditions).has_edges():
            conditions.hear({key: SUCCEEDED + body for key, body in successes().items()})

    def _next_to_drop(self, name: str, dying: Record[Any]) -> list[Record[Any]]:
        """The job that `max_dead` drops at the next death, if it is reached."""
        queue = self.queue(name)
        if (most := queue.options["max_dead"]) is None or queue.stats().dead < most:
            return []
        # The dead are read once for all that will be dropped in turn.
        deaths = self.part(_Deaths).setdefault(name, deque())
        for _ in range(2):
            with suppress(IndexError):
                while True:
                    time, position = deaths.popleft()
                    progress = queue._inner.progress(position)
                    if progress and progress.state == "dead" and progress.failures[-1].time == time:
                        return [found] if (found := self.message(name, position)) else []
            letters = (each for each in queue.dead_letters() if each.failures)
            deaths.extend(sorted((each.failures[-1].time, each.position) for each in letters))
        return [dying]

    # Upkeep

    def sweep(self, seconds: float = inf) -> float:
        """See `Sweep.run`. It also ends the jobs that were asked to stop as they left a worker.

        Returns the Unix time at which the next blocked job expires, as far as it has seen.
        """
        (sweep := self.part(Sweep)).run(seconds)
        for page in self.pages(STOP, _CANCELS_AT_ONCE):
            for (_, key, _), _, _ in page:
                status = self.find(*ids.from_key(key))
                if status and status.state in WAITING:
                    self._cancel(status)
                elif not status or status.state != "running":
                    notes.withdraw_stop(self, key)
        return sweep.next_expiry

    def prune(self) -> None:
        now, marks = self.now(), self.backend.marks
        if self.most_results == 0 and marks.read(NO_RESULTS_MARK) is None:
            with suppress(DiskFull):
                marks.swap(NO_RESULTS_MARK, None, "")
        self.backend.prune(now)
        review(self, now)

    @contextmanager
    def backing_up(self) -> Iterator[None]:
        """Goes around a copy of the queues and then of the records. See `mend_copy`."""
        records, key = self.backend.records, (BACKUP, "", os.urandom(8).hex())
        records.write([Change(key, b"", None, self.now() + _LONGEST_BACKUP)])
        try:
            yield
        finally:
            records.write([Change(key, None)])

    def mend_copy(self) -> list[tuple[str, int]]:
        """In a backup, take the records back to the moment at which the queues were copied.

        Returns the queue and position of each job that must run again, whatever its result says.
        """
        return list(load("stowq.tasks._store.flows.mending").mend_copy(self))

    def mend_losses(self) -> None:
        """After a repair, with no other process on the store."""
        if index := self.backend.index_path:
            for file in index.parent.glob(f"{index.name}*"):
                file.unlink()
        load("stowq.tasks._store.flows.mending").mend_losses(self)

    @property
    def _conditions(self) -> Conditions:
        return self.part(Conditions)


def _place(status: Status) -> object:
    return status.state, status.key, status.position, status.attempts


class _Deaths(dict[str, deque[tuple[datetime, int]]]):
    """For each queue, when its dead jobs died and where they are, oldest first."""

    def __init__(self, store: BaseStore) -> None:
        super().__init__()
