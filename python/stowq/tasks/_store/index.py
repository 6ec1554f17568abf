"""An index of jobs, in SQLite. It is brought up to date when it is read, so no enqueue pays for it.

It follows the journals, the results and the records, each from where it last stopped. What those
do not tell, such as a retry or a drop, shows as a difference between its counts and a ledger's, and
is then searched for. A running job counts as queued here. Every change may be repeated, so several
processes can share the file, and it can be deleted at any time.
"""

import heapq
import logging
import shutil
import sqlite3
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from stowq._backend.queue import Queue, Record
from stowq._backend.tasks import Result
from stowq._errors import Corrupt, DiskFull, StorageError
from stowq._queue.closing import Closing
from stowq._queue.paging import paged
from stowq._reports import Stats
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.database import Connection
from stowq.tasks._store.layout import AFTER, JOB, Outcome, decode_after, decode_job, decode_outcome
from stowq.tasks._store.reports import DURATION_BOUNDS
from stowq.tasks._store.reserves import NEARLY_FULL
from stowq.tasks._store.status import Status

Place: TypeAlias = tuple[int, int, int]
"""Where a job stands among all: its microsecond, its `tie`, and its row."""

RATE_SECONDS = 60

_log = logging.getLogger("stowq.tasks")
_PAGE = 2000
_OPEN = "('blocked', 'queued', 'scheduled', 'dead')"
_COUNT = """
    INSERT INTO counts VALUES ({0}.kind, {0}.state, {1})
    ON CONFLICT (kind, state) DO UPDATE SET jobs = jobs + {1};
"""
_SUCCESS = """
    INSERT INTO durations VALUES (new.kind, new.bucket, 1, new.seconds)
    ON CONFLICT (kind, bucket) DO UPDATE SET jobs = jobs + 1, seconds = seconds + new.seconds;
    INSERT INTO recent VALUES (new.finished, new.kind, 1)
    ON CONFLICT (second, kind) DO UPDATE SET jobs = jobs + 1;
"""
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS kinds (
        kind INTEGER PRIMARY KEY, queue TEXT, task TEXT, failures INTEGER DEFAULT 0,
        UNIQUE (queue, task)
    );
    CREATE TABLE IF NOT EXISTS jobs (
        row INTEGER PRIMARY KEY, key TEXT UNIQUE, kind INTEGER, tenant TEXT, made INTEGER,
        tie INTEGER, state TEXT, position INTEGER, until REAL, failures INTEGER, number INTEGER,
        finished INTEGER, seconds REAL, bucket INTEGER
    );
    CREATE INDEX IF NOT EXISTS by_kind ON jobs (kind, state, made, tie);
    CREATE INDEX IF NOT EXISTS by_tenant ON jobs (tenant, kind, state, made, tie)
        WHERE tenant IS NOT NULL;
    CREATE INDEX IF NOT EXISTS by_until ON jobs (until) WHERE until IS NOT NULL;
    CREATE INDEX IF NOT EXISTS by_number ON jobs (number) WHERE number IS NOT NULL;
    CREATE TABLE IF NOT EXISTS counts (kind, state, jobs, PRIMARY KEY (kind, state)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS durations (
        kind, bucket, jobs, seconds, PRIMARY KEY (kind, bucket)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS recent (
        second, kind, jobs, PRIMARY KEY (second, kind)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS cursors (name PRIMARY KEY, number, detail) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS links (key, waiter, revision, PRIMARY KEY (key, waiter));
    CREATE INDEX IF NOT EXISTS by_revision ON links (revision);
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON jobs BEGIN
        {_COUNT.format("new", 1)}
        UPDATE kinds SET failures = failures + new.failures WHERE new.failures AND kind = new.kind;
    END;
    CREATE TRIGGER IF NOT EXISTS changed AFTER UPDATE ON jobs BEGIN
        {_COUNT.format("old", -1)} {_COUNT.format("new", 1)}
        UPDATE kinds SET failures = failures + new.failures - old.failures
        WHERE new.failures > old.failures AND kind = new.kind;
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON jobs BEGIN {_COUNT.format("old", -1)} END;
    CREATE TRIGGER IF NOT EXISTS came_succeeded AFTER INSERT ON jobs
        WHEN new.state = 'succeeded' BEGIN {_SUCCESS} END;
    CREATE TRIGGER IF NOT EXISTS succeeded AFTER UPDATE ON jobs
        WHEN new.state = 'succeeded' AND old.state != 'succeeded' BEGIN {_SUCCESS} END
"""
_ADD = f"INSERT INTO jobs VALUES (NULL{',?' * 13}) ON CONFLICT (key) DO "
_CHANGES = """
    tenant = excluded.tenant, state = excluded.state, position = excluded.position,
    until = excluded.until, failures = excluded.failures, number = excluded.number,
    finished = excluded.finished, seconds = excluded.seconds, bucket = excluded.bucket
"""
# A job that has ended stays so, whatever a slower process has seen of it.
_UPDATE = f"UPDATE SET {_CHANGES} WHERE state IN {_OPEN}"
# A debounce moves its job. A record is also written for other reasons, when the index knows better.
_UPDATE_FROM_RECORD = f"""
    UPDATE SET made = excluded.made, tie = excluded.tie, {_CHANGES}
    WHERE state IN {_OPEN} AND (position IS NOT excluded.position OR state = 'blocked')
"""
_COUNTS = "SELECT kind, queue, task, state, jobs FROM counts JOIN kinds USING (kind) WHERE jobs > 0"


class Row(NamedTuple):
    key: str
    task: str | None
    tenant: str | None
    made: int
    tie: int
    """Orders the jobs of one moment by where they stand, or would have stood, in their queue."""
    state: str
    position: int | None
    until: float | None = None
    """When a scheduled job is due, or the result of one that has ended expires."""
    failures: int = 0
    number: int | None = None
    """Its result's."""
    finished: int | None = None
    seconds: float | None = None
    bucket: int | None = None


class Count(NamedTuple):
    kind: int
    queue: str
    task: str
    """Empty for messages that are no jobs."""
    state: str
    jobs: int


class Index(Closing):
    def __init__(self, store: BaseStore) -> None:
        self._store, path = store, store.backend.index_path
        # It must not take the room that results need.
        if path and shutil.disk_usage(path.parent).free < NEARLY_FULL:
            path = None
        self._connection = Connection(path, _SCHEMA, "NORMAL")

    def close(self) -> None:
        self._connection.close()

    def refresh(self) -> None:
        try:
            self._refresh()
        except (Corrupt, DiskFull, StorageError, PermissionError) as error:
            if (path := self._connection.path) is None or path.name not in str(error):
                raise
            _log.warning("the index of jobs is kept in memory instead: %s", error)
            self._connection.close()
            self._connection = Connection(None, _SCHEMA, "OFF")
            self._refresh()

    # Reading

    def rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._connection.run(lambda db: db.execute(query, parameters).fetchall())

    def counts(self) -> list[Count]:
        return [Count(*each) for each in self.rows(_COUNTS)]

    def place_of(self, key: str) -> Place | None:
        rows = self.rows("SELECT made, tie, row FROM jobs WHERE key = ?", [key])
        return rows[0] if rows else None

    def newest(
        self, counts: Iterable[Count], tenant: str | None, before: Place, size: int
    ) -> Iterator[tuple[Place, str, str]]:
        """The place, key and state of the jobs that `counts` are of, `size` at a read."""
        table = "jobs INDEXED BY by_kind WHERE ?1 IS NULL"
        if tenant is not None:
            table = "jobs INDEXED BY by_tenant WHERE tenant = ?1"
        query = (
            f"SELECT made, tie, row, key FROM {table} AND kind = ?2 AND state = ?3 "
            "AND (made, tie) <= (?4, ?5) AND (made, tie, row) < (?4, ?5, ?6) "
            "ORDER BY made DESC, tie DESC, row DESC LIMIT ?7"
        )

        def of(count: Count) -> Iterator[tuple[Place, str, str]]:
            place = before
            while page := self.rows(query, [tenant, count.kind, count.state, *place, size]):
                yield from ((each[:3], each[3], count.state) for each in page)
                if len(page) < size:
                    return
                place = page[-1][:3]

        return heapq.merge(*map(of, counts), reverse=True)

    def waiters_of(self, key: str, limit: int) -> tuple[list[str], int]:
        """The first jobs that wait or have waited for this one, and how many there are."""
        records, (after, _) = self._store.backend.records, self._cursor("after")
        while page := records.scan(AFTER, after, 20):
            after = page[-1].revision
            links = [(k, e.key[1], e.revision) for e in page for k in decode_after(e.body)]
            self._change(
                "INSERT OR REPLACE INTO links VALUES (?, ?, ?)", links, ("after", after, "")
            )
        oldest = records.scan(AFTER, 0, 1)
        gone = oldest[0].revision if oldest else after + 1
        if self.rows("SELECT 1 FROM links WHERE revision < ? LIMIT 1", [gone]):
            self._change("DELETE FROM links WHERE revision < ?", [(gone,)])
        chosen = "FROM links JOIN jobs ON jobs.key = waiter WHERE links.key = ?"
        first = self.rows(f"SELECT waiter {chosen} ORDER BY row LIMIT ?", [key, limit])
        return [each for (each,) in first], self.rows(f"SELECT count(*) {chosen}", [key])[0][0]

    # Following

    def _refresh(self) -> None:
        store = self._store
        queues = {name: store.queue(name) for name in store.backend.queue_names()}
        # In this order, so that the ledgers count every job that the index takes to be open.
        seen = {"job": self._follow_records()}
        for name, queue in queues.items():
            seen[f"queue {name}"] = self._follow_journal(name, queue)
        now, stats = store.now(), {name: queue.stats() for name, queue in queues.items()}
        self._follow_results(now)
        self._pass_time(now)
        for name, queue in queues.items():
            self._compare(name, queue, stats[name], seen)

    def _follow_records(self) -> int:
        after, _ = self._cursor("job")
        while page := self._store.backend.records.scan(JOB, after, _PAGE):
            rows, after = [], page[-1].revision
            for entry in page:
                job = decode_job(entry.body)
                is_bound = job.position is not None
                if (
                    job.task is None
                    or job.is_tentative
                    or not (is_bound or job.when or job.outcome)
                ):
                    continue
                state, until = ("scheduled" if job.due else "queued"), job.due
                if not is_bound:
                    state, until = ("cancelled", job.until) if job.outcome else ("blocked", None)
                place = round(job.made * 1e6), 2 * job.tip
                rows.append(
                    Row(entry.key[1], job.task, job.tenant, *place, state, job.position, until)
                )
            self._add(rows, _UPDATE_FROM_RECORD)
            self._change("", [], ("job", after, ""))
        return after

    def _follow_journal(self, name: str, queue: Queue[Any]) -> int:
        start, _ = self._cursor(cursor := f"queue {name}")
        tip = queue._inner.locate("latest")
        if start == tip:
            return tip
        # What is settled has its result. A cursor past the end is of a queue that was replaced.
        start = max(start if start < tip else 0, queue._inner.backlog()[0])
        records = _replay(queue, start, tip)
        while page := list(
            islice(map(partial(_row_of_message, self._store, name), records), _PAGE)
        ):
            self._add([row for row in page if not _has_record(row.key)], "NOTHING")
            self._change("", [], (cursor, (page[-1].position or 0) + 1, ""))
        self._change("", [], (cursor, tip, ""))
        return tip

    def _follow_results(self, now: float) -> None:
        results, (after, last) = self._store.backend.results, self._cursor("results")
        # Numbers start again once every result has gone, and after a restore.
        if after and [(n, _name(each)) for n, each in results.since(after - 1, 1)] != [
            (after, last)
        ]:
            self._change("", [], ("results", after := 0, ""))
        while page := results.since(after, _PAGE):
            rows = [_row_of_result(self._store, n, each) for n, each in page if each.expires > now]
            self._add([row for row in rows if row.state == "succeeded"], _UPDATE)
            # The outcome of a cancel is stored first, and counts only if the cancel wins.
            self.check({row.key: row for row in rows if row.state == "cancelled"})
            after = page[-1][0]
            self._change("", [], ("results", after, _name(page[-1][1])))
        oldest = results.since(0, 1)
        first = oldest[0][0] if oldest else 2**62
        if self.rows("SELECT 1 FROM jobs WHERE number < ? LIMIT 1", [first]):
            self._change("DELETE FROM jobs WHERE number < ?", [(first,)])

    def _pass_time(self, now: float) -> None:
        def change(db: sqlite3.Connection) -> None:
            due = "until <= ? AND +state = 'scheduled'"
            db.execute(f"UPDATE jobs SET state = 'queued', until = NULL WHERE {due}", [now])
            db.execute("DELETE FROM jobs WHERE until <= ?", [now])
            db.execute("DELETE FROM recent WHERE second < ?", [now - RATE_SECONDS])

        old = "SELECT 1 FROM jobs WHERE until <= ? UNION ALL SELECT 1 FROM recent WHERE second < ?"
        if self.rows(f"{old} LIMIT 1", [now, now - RATE_SECONDS]):
            self._write(change)
            self._connection.run(lambda db: db.executescript("PRAGMA incremental_vacuum"))

    # Comparing with a ledger

    def _compare(self, name: str, queue: Queue[Any], stats: Stats, seen: dict[str, int]) -> None:
        deaths = f"dead {name}", stats.dead_lettered, str(stats.dead)
        if self._cursor(deaths[0], "0") != deaths[1:] or self._states(name)["dead"] != stats.dead:
            self._find_dead(name, queue)
            self._change("", [], deaths)
        states = self._states(name)
        surplus = states["queued"] + states["scheduled"]
        surplus -= stats.ready + stats.delayed + stats.in_flight
        # Another process may have indexed jobs that are newer than `stats`.
        if surplus > 0 and all(self._cursor(cursor)[0] == at for cursor, at in seen.items()):
            self._find_settled(name, queue, surplus)
        if (missing := stats.delayed - self._states(name)["scheduled"]) > 0:
            self._find_delayed(name, queue, missing)

    def _states(self, name: str) -> Counter[str]:
        states = Counter[str]()
        for each in self.counts():
            states[each.state] += each.jobs if each.queue == name else 0
        return states

    def _find_dead(self, name: str, queue: Queue[Any]) -> None:
        kinds = [each.kind for each in self.counts() if (each.queue, each.state) == (name, "dead")]
        query = "SELECT key FROM jobs WHERE kind = ? AND state = 'dead'"
        known = {key for kind in kinds for (key,) in self.rows(query, [kind])}
        letters = map(partial(_row_of_message, self._store, name), queue.dead_letters())
        while page := list(islice(letters, _PAGE)):
            self.check({row.key: row for row in page if row.key not in known})
            known -= {row.key for row in page}
        self.check(dict.fromkeys(known))

    def _find_settled(self, name: str, queue: Queue[Any], count: int) -> None:
        """Oldest first, since that is how jobs are run and dropped."""
        query = (
            "SELECT made, tie, row, key, position FROM jobs INDEXED BY by_kind WHERE kind = ? AND "
            "state = ? AND (made, tie) >= (?3, ?4) AND (made, tie, row) > (?3, ?4, ?5) "
            "ORDER BY made, tie, row LIMIT 200"
        )

        def of(each: Count) -> Iterator[Any]:
            place = (-1, 0, 0)
            while page := self.rows(query, [each.kind, each.state, *place]):
                yield from page
                place = page[-1][:3]

        def is_settled(position: int) -> bool:
            progress = queue._inner.progress(position)
            return progress is None or progress.state == "settled"

        counts = [
            c for c in self.counts() if c.queue == name and c.state in ("queued", "scheduled")
        ]
        rows = heapq.merge(*map(of, counts))
        keys = islice((key for *_, key, position in rows if is_settled(position)), count)
        while page := list(islice(keys, _PAGE)):
            self.check(dict.fromkeys(page))

    def _find_delayed(self, name: str, queue: Queue[Any], count: int) -> None:
        query = "SELECT 1 FROM jobs WHERE key = ? AND state = 'scheduled'"
        delayed = paged(partial(queue._inner.pending, "delayed"))
        rows = map(partial(_row_of_message, self._store, name), delayed)
        news = islice((row for row in rows if not self.rows(query, [row.key])), count)
        while page := list(islice(news, _PAGE)):
            self.check({row.key: row for row in page})

    def check(self, jobs: dict[str, Any]) -> None:
        """Look each job up, and note its state. One that is new to the index comes with a row."""
        rows, gone = [], []
        for key, row in jobs.items():
            status = self._store.find(*ids.from_key(key))
            # A result that has expired is not listed, even while another job keeps it.
            if status is None or status.key != key or (status.outcome and not status.until):
                gone.append((key,))
            elif status.job and status.job.is_pending and status.state != "blocked":
                pass  # It is on its way to its queue, and its record will tell.
            elif row := row or self._stored(key):
                rows.append(_with_status(row, status))
        self._add(rows, _UPDATE)
        if gone:
            self._change("DELETE FROM jobs WHERE key = ?", gone)

    def _stored(self, key: str) -> Row | None:
        columns = "key, task, tenant, made, tie, state, position"
        rows = self.rows(f"SELECT {columns} FROM jobs JOIN kinds USING (kind) WHERE key = ?", [key])
        return Row(*rows[0]) if rows else None

    # Writing

    def _cursor(self, name: str, detail: str = "") -> tuple[int, str]:
        rows = self.rows("SELECT number, detail FROM cursors WHERE name = ?", [name])
        return rows[0] if rows else (0, detail)

    def _add(self, rows: Sequence[Row], on_conflict: str) -> None:
        def change(db: sqlite3.Connection) -> None:
            names = [(row.key.partition(".")[0], row.task or "") for row in rows]
            kinds = {}
            for name in set(names):
                db.execute("INSERT OR IGNORE INTO kinds (queue, task) VALUES (?, ?)", name)
                found = db.execute("SELECT kind FROM kinds WHERE queue = ? AND task = ?", name)
                kinds[name] = found.fetchone()[0]
            values = ((row[0], kinds[n], *row[2:]) for row, n in zip(rows, names, strict=True))
            db.executemany(_ADD + on_conflict, values)

        if rows:
            self._write(change)

    def _change(
        self, statement: str, rows: Sequence[Any], cursor: tuple[str, int, str] | None = None
    ) -> None:
        def change(db: sqlite3.Connection) -> None:
            if rows:
                db.executemany(statement, rows)
            if cursor:
                db.execute("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", cursor)

        self._write(change)

    def _write(self, change: Callable[[sqlite3.Connection], object]) -> None:
        def commit(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                change(db)

        self._connection.run(commit)


def microseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6)


def tie_of(store: BaseStore, queue: str, position: int) -> int:
    """Odd, so that a job which was made just before this message, and has none, stands lower."""
    return 2 * store.rank(queue, position) + 1


def _has_record(key: str) -> bool:
    return ids.has_record(key.partition(".")[2])


def _name(result: Result) -> str:
    return f"{result.queue} {result.position}"


def _replay(queue: Queue[Any], start: int, end: int) -> Iterator[Record[Any]]:
    """Without the damaged ones, which show up as dead."""
    while start < end:
        try:
            with queue.replay(start) as records:
                for record in records:
                    if record.position >= end:
                        return
                    start = record.position + 1
                    yield record
            return
        except Corrupt as damage:
            start = max([start, *damage.positions[-1:]]) + 1


def _row_of_message(store: BaseStore, queue: str, record: Record[Any]) -> Row:
    position, due = record.position, record.due
    key, task = ids.key_of(queue, ids.ref_of(record)), record.headers.get(ids.TASK_HEADER)
    state, until = ("scheduled", due.timestamp()) if due else ("queued", None)
    made = microseconds(record.timestamp)
    return Row(
        key, task, record.tenant, made, tie_of(store, queue, position), state, position, until
    )


def _row_of_result(store: BaseStore, number: int, result: Result) -> Row:
    outcome, position = decode_outcome(result.body), result.position
    ref = ids.ref_from(position, outcome.identity)
    # A result of 0.1 lacks its job's name, under which the journal may have given it a row.
    message = store.message(result.queue, position) if outcome.identity is None else None
    if message and outcome.is_of(message):
        ref = ids.ref_of(message)
    key = ids.key_of(result.queue, ref)
    made = microseconds(outcome.enqueued) if outcome.enqueued else round(outcome.finished * 1e6)
    tenant = outcome.labels.tenant if outcome.labels else None
    tie = tie_of(store, result.queue, position)
    known = key, outcome.task, tenant, made, tie, outcome.state, position
    return Row(*known, result.expires, len(outcome.failures), number, *_timing(outcome))


def _timing(outcome: Outcome) -> tuple[int, float, int]:
    seconds = max(outcome.finished - (outcome.started or outcome.finished), 0)
    return int(outcome.finished), seconds, bisect_left(DURATION_BOUNDS, seconds)


def _with_status(row: Row, status: Status) -> Row:
    state = "queued" if status.state == "running" else status.state
    until = status.until if status.outcome else status.due.timestamp() if status.due else None
    timing = _timing(status.outcome) if status.outcome else ()
    return Row(*row[:5], state, status.position, until, len(status.failures), row.number, *timing)
