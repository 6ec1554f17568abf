"""Describes jobs and workers: one job, a page of them, their counts, and a job's neighbours."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, islice
from typing import Any

import msgspec

from stowq._backend.queue import Record
from stowq._errors import Corrupt
from stowq._reports import Holding
from stowq._units import whole_number
from stowq.tasks._store import ids, notes
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows.conditions import after_of
from stowq.tasks._store.index import RATE_SECONDS, Index, Place, microseconds, tie_of
from stowq.tasks._store.layout import CALL, JOB_NAME, Call, Labels, decode_call, moment
from stowq.tasks._store.reports import (
    DURATION_BOUNDS,
    STATES,
    JobCounts,
    JobGraph,
    JobInfo,
    JobProgress,
    JobStats,
    State,
    TaskStats,
    WorkerInfo,
)
from stowq.tasks._store.status import (
    ASKED,
    Status,
    arguments_of,
    arguments_text,
    kept_arguments,
    labels_of,
    raw_of,
)

MOST_LISTED = 100_000
# More than all workers hold at once.
_HOLDINGS = 1_000_000
# A list shows larger arguments as a short text, so that its size has a bound.
_LISTED_BYTES = 16 * 1024
_END: Place = (2**62, 0, 0)


class Listing:
    """It is made for one call, and reads who holds what only once."""

    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._held: dict[str, dict[int, Holding]] = {}

    def info(self, queue: str, ref: ids.JobRef) -> JobInfo:
        status = self._store.status(queue, ref)
        [progress] = notes.progress_of(self._store, [status.key])
        return self._describe(self._store.job_id(queue, ref), status, progress, None)

    def jobs(
        self,
        state: State | None,
        task: str | None,
        queue: str | None,
        tenant: str | None,
        limit: int,
        before: str | JobInfo | datetime | None,
    ) -> list[JobInfo]:
        if state is not None and state not in STATES:
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {state!r}")
        for name, value in {"task": task, "queue": queue, "tenant": tenant}.items():
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{name} must be text, not {type(value).__name__}")
        if whole_number("limit", limit) > MOST_LISTED:
            raise ValueError(f"limit must be at most {MOST_LISTED:,}: page on with before=")
        index = self._index()
        found = self.statuses(state, task, queue, tenant, self._place(index, before), limit + 1)
        return self._listed(list(islice(found, limit)))

    def statuses(
        self,
        state: State | None,
        task: str | None,
        queue: str | None = None,
        tenant: str | None = None,
        before: Place = _END,
        size: int = 200,
    ) -> Iterator[Status]:
        """Newest first. The index proposes, and each job is then looked up."""
        index = self._store.part(Index)
        if tenant is not None and not _is_encodable(tenant):
            return
        if state == "running":
            chosen = [
                (place, key, "queued")
                for name in self._store.backend.queue_names()
                if queue in (None, name)
                for key, message in self._running(name)
                if task in (None, message.headers.get(ids.TASK_HEADER))
                if tenant in (None, message.tenant)
                if (place := index.place_of(key)) and place < before
            ]
            rows: Iterable[tuple[Place, str, str]] = sorted(chosen, reverse=True)
        else:
            counts = [
                each
                for each in index.counts()
                if each.task and task in (None, each.task)
                if queue in (None, each.queue) and state in (None, each.state)
            ]
            rows = index.newest(counts, tenant, before, min(size, 500))
        for _, key, indexed in rows:
            status = self._store.find(*ids.from_key(key))
            is_own = status is not None and status.key == key
            if not (status and is_own and status.state in (indexed, "running")):
                index.check({key: None})
            if status and is_own and state in (None, status.state):
                yield status

    def stats(self) -> JobStats:
        index, now = self._index(), self._store.now()
        names = self._store.backend.queue_names()
        by_task: dict[str, Counter[str]] = defaultdict(Counter)
        by_queue: dict[str, Counter[str]] = {name: Counter() for name in names}
        changes = [each[1:] for each in index.counts()]
        query = "SELECT task FROM jobs JOIN kinds USING (kind) WHERE key = ? AND state = 'queued'"
        for name in names:
            for key, _ in self._running(name):
                for (task,) in index.rows(query, [key]):
                    changes += [(name, task, "queued", -1), (name, task, "running", 1)]
        for name, task, state, jobs in changes:
            if task:
                by_task[task][state] += jobs
                by_queue.setdefault(name, Counter())[state] += jobs
        totals = "SELECT task, {} FROM {} JOIN kinds USING (kind) {} GROUP BY task"
        failures = dict(index.rows("SELECT task, sum(failures) FROM kinds GROUP BY task"))
        seconds = dict(index.rows(totals.format("sum(seconds)", "durations", "")))
        last_minute = totals.format("sum(jobs)", "recent", "WHERE second > ?")
        recent = dict(index.rows(last_minute, [now - RATE_SECONDS]))
        buckets: dict[str, list[int]] = defaultdict(lambda: [0] * len(DURATION_BOUNDS))
        for task, bucket, jobs in index.rows(
            "SELECT task, bucket, jobs FROM durations JOIN kinds USING (kind)"
        ):
            buckets[task][bucket] += jobs
        tasks = {
            task: TaskStats(
                **by_task[task],
                rate=recent.get(task, 0) / RATE_SECONDS,
                successes=sum(buckets[task]),
                failures=failures[task],
                durations=dict(zip(DURATION_BOUNDS, accumulate(buckets[task]), strict=True)),
                seconds=seconds.get(task, 0),
            )
            for task in sorted(filter(None, failures))
        }
        return JobStats(tasks=tasks, queues={q: JobCounts(**n) for q, n in by_queue.items()})

    def graph(self, queue: str, ref: ids.JobRef, limit: int) -> JobGraph:
        store, status = self._store, self._store.status(queue, ref)
        job, limit = status.job, whole_number("limit", limit)
        after = list(islice(after_of(store, status.key, job), limit)) if job else []
        waiters, count = self._index().waiters_of(status.key, limit)

        def listed(keys: Sequence[str]) -> list[JobInfo]:
            return self._listed(
                [found for key in keys if (found := store.find(*ids.from_key(key)))]
            )

        return JobGraph(
            when=job.when if job else None,
            after=listed(after),
            after_count=job.needs if job else 0,
            dependants=listed(waiters),
            dependant_count=count,
        )

    def workers(self) -> list[WorkerInfo]:
        found = []
        for each in self._store.members():
            running = [
                self._store.job_id(*ids.from_key(key))
                for name, holder in each.holders.items()
                for key, _ in self._running(name, holder)
            ]
            worker = WorkerInfo(
                pid=each.pid,
                host=each.host,
                queues=list(each.holders),
                concurrency=each.concurrency,
                started_at=moment(each.started),
                running=running,
            )
            found.append(worker)
        return found

    def refresh(self) -> None:
        self._index()

    def _index(self) -> Index:
        (index := self._store.part(Index)).refresh()
        return index

    def _place(self, index: Index, before: str | JobInfo | datetime | None) -> Place:
        if before is None:
            return _END
        if isinstance(before, datetime):
            if before.utcoffset() is None:
                raise ValueError("before must be an aware datetime: give it a tzinfo")
            return microseconds(before), -1, 0
        if not isinstance(before, str | JobInfo):
            raise TypeError(f"before must be a job, its id or a time, not {type(before).__name__}")
        queue, ref = self._store.parse_id(before if isinstance(before, str) else before.id)
        if place := index.place_of(ids.key_of(queue, ref)):
            return place
        # It has expired since the page that it ended.
        info = self.info(queue, ref) if isinstance(before, str) else before
        tie = tie_of(self._store, queue, ref.position) if isinstance(ref, ids.Stamped) else -1
        return (microseconds(info.enqueued_at), tie, 0) if info.enqueued_at else _END

    def _holdings(self, queue: str) -> dict[int, Holding]:
        if queue not in self._held:
            held = self._store.queue(queue)._inner.holdings(_HOLDINGS)
            self._held[queue] = {h.position + n: h for h in held for n in range(h.count)}
        return self._held[queue]

    def _running(self, queue: str, holder: int | None = None) -> Iterator[tuple[str, Record[Any]]]:
        for position, held in self._holdings(queue).items():
            if holder in (None, held.seat) and (message := self._store.message(queue, position)):
                yield ids.key_of(queue, ids.ref_of(message)), message

    def _listed(self, statuses: Sequence[Status]) -> list[JobInfo]:
        progress = notes.progress_of(self._store, [each.key for each in statuses])
        return [
            self._describe(self._store.job_id(each.queue_name, each.ref), each, own, _LISTED_BYTES)
            for each, own in zip(statuses, progress, strict=True)
        ]

    def _describe(
        self, job_id: str, status: Status, progress: JobProgress | None, most_bytes: int | None
    ) -> JobInfo:
        outcome, job, facts = status.outcome, status.job, dict[str, Any]()
        labels = outcome.labels if outcome and outcome.labels else Labels()
        if outcome and outcome.task is not None:
            facts |= {"task": outcome.task, "enqueued_at": outcome.enqueued}
            facts["arguments"] = kept_arguments(outcome)
        elif source := self._source(status):
            labels, raw = labels_of(source), raw_of(source)
            is_short = outcome is not None or (most_bytes is not None and len(raw) > most_bytes)
            facts["arguments"] = arguments_text(raw) if is_short else arguments_of(raw)
            facts["task"] = source.headers.get(ids.TASK_HEADER)
            if isinstance(source, Call):
                facts["expires_at"] = moment(source.expires)
            else:
                facts |= {"enqueued_at": source.timestamp, "expires_at": source.expires}
        if job and job.task is not None:
            facts |= {"task": job.task, "enqueued_at": moment(job.made)}
            if job.claim and job.claim.startswith(JOB_NAME):
                facts["name"] = job.claim.removeprefix(JOB_NAME)
        if outcome:
            facts |= {"started_at": moment(outcome.started), "worker": outcome.worker}
            facts["finished_at"] = moment(outcome.finished or None)
        elif status.state == "dead" and status.failures:
            facts["finished_at"] = status.failures[-1].time
        elif status.state == "running" and (
            held := self._holdings(status.queue_name).get(status.position)
        ):
            facts |= {"started_at": held.since, "worker": held.pid}
        if status.state == "cancelled":
            facts["reason"] = (outcome and outcome.reason) or ASKED
        return JobInfo(
            id=job_id,
            queue=status.queue_name,
            state=status.state,
            attempts=status.attempts,
            failures=status.failures,
            progress=progress,
            due_at=status.due,
            **msgspec.structs.asdict(labels),
            **facts,
        )

    def _source(self, status: Status) -> Record[Any] | Call | None:
        if status.job is None or status.job.position is not None:
            with suppress(Corrupt):
                return status.record()
            return None
        if entry := self._store.read((CALL, status.key, status.job.version)):
            return decode_call(entry.body)
        later = self._store.find(status.queue_name, status.ref)  # It has just reached its queue.
        return later.record() if later else None


def _is_encodable(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
