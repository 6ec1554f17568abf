"""Makes the records of a workflow's job, and settles which job has a name.

The call and the edges are written first, and count for nothing yet. One write then makes the job:
that of its record or, if it claims a name, that of the name. What a crash leaves before that write
is deleted by the sweep, and what it leaves undone after it is finished by the sweep.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice

from msgspec.structs import replace

from stowq._backend.tasks import ABSENT, NOWHERE, Change, Entry
from stowq._errors import NotFound
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows import conditions, relay
from stowq.tasks._store.flows.conditions import SUCCEEDED, Conditions, News
from stowq.tasks._store.flows.relay import Pending
from stowq.tasks._store.layout import (
    AFTER,
    AFTER_PAGE,
    ALIAS,
    CALL,
    EDGE,
    JOB_NAME,
    MAKING_SECONDS,
    NAME,
    Call,
    Edge,
    Flow,
    JobRecord,
    decode_outcome,
    encode,
)
from stowq.tasks._store.status import ENDED

_CYCLE = "it would wait for itself, through the jobs in its `after`"
_RESULTS_AT_ONCE, _PAGE_BYTES, _FEW = 200, 1024 * 1024, 20


def check(store: BaseStore, queue: str, calls: Iterable[tuple[str, Call]]) -> None:
    """Raise now what the queue would raise later, when there is nobody to tell."""
    items = (
        ("msgpack", call.item(name, name[9:] if call.flow else None, raw=True))
        for name, call in calls
    )
    store.queue(queue)._inner.prepare_raw(items)


def endings(store: BaseStore, keys: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Those of the jobs that have ended, in pages. Raises `NotFound` if one has expired."""
    # Asking about a whole queue costs as much as asking about some of its jobs.
    unended = cache(partial(_unended, store) if len(keys) > _FEW else lambda queue: range(0))
    found, size = dict[str, bytes](), 0
    for start in range(0, len(keys), _RESULTS_AT_ONCE):
        jobs = {key: ids.from_key(key) for key in keys[start : start + _RESULTS_AT_ONCE]}
        # In bulk, for the usual jobs: those that wait or have succeeded, and have no name.
        plain = {k: (q, ref.position) for k, (q, ref) in jobs.items() if isinstance(ref, tuple)}
        results, now = store.backend.results.get_many(list(plain.values())), store.now()
        earlier = len(found)
        for (key, (queue, position)), result in zip(plain.items(), results, strict=True):
            if result is None and position in unended(queue):
                del jobs[key]
            elif result is None:
                progress = store.queue(queue)._inner.progress(position)
                if progress and progress.state not in ("settled", "dead"):
                    del jobs[key]
            elif result.expires > now:
                outcome = decode_outcome(result.body)
                if outcome.state == "succeeded" and outcome.identity == ids.identity(jobs[key][1]):
                    found[key] = SUCCEEDED + result.body
                    del jobs[key]
        for key, (queue, ref) in jobs.items():
            if (status := store.find(queue, ref)) is None:
                raise NotFound(
                    f"job {store.job_id(queue, ref)} cannot be waited for: it has ended, and its "
                    "result has expired. Raise keep_results or max_results"
                )
            if ending := conditions.ending_in(status):
                found[key] = ending
        if (size := size + sum(map(len, islice(found.values(), earlier, None)))) > _PAGE_BYTES:
            yield found
            found, size = {}, 0
    yield found


def _unended(store: BaseStore, queue: str) -> range:
    """The positions at which a job with no result is still to end, unless a limit dropped it."""
    stats = store.queue(queue).stats()
    if stats.dead or store.most_results is not None:
        return range(0)
    return range(max(stats.floor, store.backend.results.forgotten(queue) + 1), stats.tip)


def submit(store: BaseStore, queue: str, calls: Sequence[Call]) -> list[str]:
    """Make a job of each call, and return their keys. Only a single call may claim a name."""
    return submit_named(store, queue, [(ids.new_name(call.made, "w"), call) for call in calls])


def submit_named(store: BaseStore, queue: str, named: Sequence[tuple[str, Call]]) -> list[str]:
    check(store, queue, named)
    jobs = [Submission(store, queue, name, call) for name, call in named]
    if jobs and jobs[0].flow.claim is not None:
        return [jobs[0].claim()]
    store.queue_for(queue, len(jobs))
    if jobs:
        news = _link(store, jobs)
        changes = [each.pending().change(store) for each in jobs]
        revisions = store.backend.records.write(changes)
        store.backend.records.write([change for each in jobs for change in each.swept(each.key)])
        made = [each.pending(revision) for each, revision in zip(jobs, revisions, strict=True)]
        _begin(store, made, jobs[0].flow, news, None)
    return [each.key for each in jobs]


def submit_row(store: BaseStore, queue: str, name: str, call: Call) -> None:
    """The same for a row of the outbox. It may be repeated, also by several at once."""
    job = Submission(store, queue, name, call)
    try:
        job.claim()
    except (NotFound, Cycle) as error:  # Its producer is long gone.
        found = relay.read(store, job.key) or job.pending()
        if found.job.is_pending:
            store.part(Conditions).cancel([(found, str(error))])


class Cycle(ValueError):
    """Only a debounce can close one, since any other job is newer than those that it waits for."""


class Submission:
    def __init__(self, store: BaseStore, queue: str, name: str, call: Call) -> None:
        self._store, self._records = store, store.backend.records
        self._queue, self._call = queue, call
        self._is_row = name.startswith("v")
        self.key = ids.key_of(queue, name)
        self.flow = call.flow or Flow()
        self._version = name[9:]
        self._tip = store.next_rank(queue)
        self._news: News = {}
        self._begun = store.now()
        # A row's own producer waits for nothing, and its relay has other rows to move.
        self._timeout = 0 if self._is_row else None

    def pending(self, revision: int | None = ABSENT) -> Pending:
        call, flow = self._call, self.flow
        job = JobRecord(call.task, self._version, call.made, self._tip, call.tenant, call.due)
        job.expires, job.claim, job.is_tentative = call.expires, flow.claim, bool(flow.claim)
        job.when, job.needs = flow.when, len(flow.after)
        return Pending(self.key, job, revision or ABSENT)

    def links(self, key: str) -> list[Change]:
        """All that the job `key` needs beside its record, if it is to run this call."""
        flow, version, review = self.flow, self._version, self._store.next_review()
        edge = encode(Edge(version, now := self._store.now()))
        changes = [Change((CALL, key, version), encode(replace(self._call, flow=None, made=now)))]
        for number, start in enumerate(range(0, len(flow.after), AFTER_PAGE)):
            page = encode(flow.after[start : start + AFTER_PAGE])
            changes.append(Change((AFTER, key, f"{version}.{number}"), page, None, review))
        item = f"{key} {version}"
        changes += [Change((EDGE, each, item), edge) for each in dict.fromkeys(flow.after)]
        return changes + self._pin(key)

    def swept(self, key: str) -> list[Change]:
        """What to write again once the job `key` is made: usually nothing.

        If this process was stopped for long, the sweep has taken its records for a crash's.
        """
        if abs(self._store.now() - self._begun) < MAKING_SECONDS / 2:
            return []
        own = [self.pending().change(self._store)] if key == self.key else []
        return self.links(key) + own

    def claim(self) -> str:
        """Make the job unless another has its name, and return the key of the one that stands."""
        store, claim = self._store, self.flow.claim
        while True:
            named = store.read((NAME, claim, "")) if claim else None
            holder = self._holder(named)
            # After the holder, so that a slow relay cannot put back a row that was replaced.
            own = relay.read(store, self.key)
            if own and (not own.job.is_tentative or (holder and holder.key == self.key)):
                self._finish(own)
                return own.job.alias or self.key
            if holder is not None:
                if self._yield_to(holder, own):
                    return holder.key
                continue
            if own is None:
                store.queue_for(self._queue, 1)
                self._news = _link(store, [self])
                if (revision := self._write(self.pending().change(store))) is None:
                    continue
                own = self.pending(revision)
            if claim is None or self._write(self._name_change(claim, named)) is not None:
                self._records.write(self.swept(self.key))
                self._finish(own)
                return self.key

    def _name_change(self, claim: str, named: Entry | None) -> Change:
        over = named.revision if named else ABSENT
        return Change((NAME, claim, ""), self.key.encode(), over, self._store.next_review())

    def _holder(self, named: Entry | None) -> Pending | None:
        """The job that has the name, unless its claim has ended."""
        if named is None or (found := relay.read(self._store, named.body.decode())) is None:
            return None
        status = self._store.find(*ids.from_key(found.key))
        if status is None or named.key[1].startswith(JOB_NAME):
            return found if status else None
        has_expired = found.job.expires is not None and found.job.expires <= self._store.now()
        stands = found.job.is_replaceable and status.state not in ENDED and not has_expired
        return found if stands else None

    def _yield_to(self, holder: Pending, own: Pending | None) -> bool:
        store = self._store
        if self._is_row and _reaches(store, [holder.key], self.key):
            raise Cycle(_CYCLE)
        if self.flow.replaces and holder.job.version != self._version:
            if not self._replace(holder):
                return False
        else:
            if (pin := self._pin(holder.key)) and store.read(pin[0].key) is None:
                self._records.write(pin)
                store.part(Conditions).hear_of({holder.key: None})
            advance(store, [holder], self._timeout)  # Its own maker may have died.
        if self._is_row:
            alias = Pending(self.key, JobRecord(alias=holder.key), own.revision if own else ABSENT)
            edge = Change((EDGE, holder.key, self.key + ALIAS), encode(Edge("", store.now())))
            self._records.write([alias.change(store), edge])
            store.part(Conditions).hear_of({self.key: None})
            store.backend.results.announce(self._queue, [NOWHERE])
        elif own is not None:
            self._records.write(_undone([*self.links(self.key), own.change(store)]))
        return True

    def _replace(self, holder: Pending) -> bool:
        """Give the job this call. It keeps its id and its queue, so all that names it follows."""
        store, old = self._store, holder.job
        if _reaches(store, self.flow.after, holder.key):
            raise Cycle(f"this debounce cannot replace its job: {_CYCLE}")
        queue = ids.from_key(holder.key)[0]
        store.queue_for(queue, 1)
        news = _link(store, [self], holder.key)
        relay.drop_replaced(store, holder.key, old)  # The last debounce may have died.
        job = replace(self.pending().job, is_tentative=False, replaced=old.position)
        new = holder._replace(job=job)
        if (revision := self._write(new.change(store))) is None:
            if not self._is_row:  # Another relay may have won with this very row.
                self._records.write(_undone(self.links(holder.key)))
            return False
        new = new._replace(revision=revision)
        self._records.write(self.swept(holder.key))
        relay.drop_replaced(store, holder.key, job)  # First, as the new message may need its room.
        if _reaches(store, self.flow.after, holder.key):  # Two debounces have closed it together.
            store.part(Conditions).cancel([(new, _CYCLE)])
        else:
            _begin(store, [new], self.flow, news, self._timeout)
        if old.position is not None:
            store.backend.results.announce(queue, [old.position])
        elif not relay.is_backing_up(store):
            self._write(Change((CALL, holder.key, old.version), None))
        return True

    def _finish(self, own: Pending) -> None:
        if (job := _confirmed(self._store, own)) is not None:
            _begin(self._store, [job], self.flow, self._news, self._timeout)

    def _pin(self, key: str) -> list[Change]:
        """An edge to the parent keeps the job's result, and so its name, while that can run."""
        if (parent := self.flow.parent) is None or parent == key:
            return []
        return [Change((EDGE, key, f"{parent} "), encode(Edge("", self._store.now())))]

    def _write(self, change: Change) -> int | None:
        return self._records.write([change])[0]


def advance(store: BaseStore, jobs: Iterable[Pending], timeout: float | None = 0) -> None:
    """Take jobs that are known to have been made as far as they can go."""
    confirmed = filter(None, (_confirmed(store, each) for each in jobs))
    store.part(Conditions).decide([(each, {}) for each in confirmed], timeout)


def _confirmed(store: BaseStore, found: Pending | None) -> Pending | None:
    """The job, if it has yet to reach its queue. Nobody decides for a tentative one."""
    while found and found.job.is_pending:
        if not found.job.is_tentative or found.job.when is None:
            return found
        store.backend.records.write([found.change(store, is_tentative=False)])
        found = relay.read(store, found.key)
    return None


def _link(store: BaseStore, jobs: Sequence[Submission], key: str | None = None) -> News:
    """Write the calls and the edges, and then copy the ends that came too early to see those."""
    records, news = store.backend.records, News()
    links = [change for each in jobs for change in each.links(key or each.key)]
    records.write(links)
    try:
        for page in endings(store, list(dict.fromkeys(jobs[0].flow.after))):
            records.write(conditions.copies(store, page))
            news |= {ending[:1]: each for each, ending in page.items()}
    except NotFound:
        records.write(_undone(links))
        raise
    return news


def _begin(
    store: BaseStore, jobs: Sequence[Pending], flow: Flow, news: News, timeout: float | None
) -> None:
    """Look once for jobs that were just made, since those who ended theirs have passed them by."""
    deciding = store.part(Conditions)
    marks = zip(deciding.marks(flow.after), flow.after, strict=True)
    news = news | {mark: key for mark, key in marks if mark}
    deciding.decide([(each, news) for each in jobs], timeout)


def _undone(changes: Iterable[Change]) -> list[Change]:
    return [Change(each.key, None) for each in changes]


def _reaches(store: BaseStore, keys: Iterable[str], target: str) -> bool:
    """Whether `target` is among these jobs, or among those that block them."""
    waiting = list(seen := set(keys))
    while waiting:
        if (key := waiting.pop()) == target:
            return True
        if ids.has_record(ids.from_key(key)[1]) and (found := relay.read(store, key)):
            job = found.job
            next_ones = conditions.after_of(store, key, job) if job.is_pending else [job.alias]
            waiting += (new := {each for each in next_ones if each} - seen)
            seen |= new
    return False
