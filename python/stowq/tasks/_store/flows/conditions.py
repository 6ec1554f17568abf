"""Decides whether a blocked job runs, is cancelled, or goes on waiting.

Nothing is counted. Whoever ends a job that has an edge first stores a copy of its outcome, and then
looks at the copies of the waiter's other jobs. So of two who end the last two jobs, at least one
sees both. A waiter stores its edges before it looks for itself, so no end falls between the two.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from stowq._backend.tasks import Change, Entry
from stowq._errors import DiskFull, Error
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows import relay
from stowq.tasks._store.flows.relay import Pending
from stowq.tasks._store.layout import (
    AFTER,
    AFTER_PAGE,
    ALIAS,
    EDGE,
    JOB,
    KEPT,
    JobRecord,
    Outcome,
    decode_after,
    decode_edge,
    decode_job,
    encode,
)
from stowq.tasks._store.status import ASKED, EXPIRED, Status, cancellation

# An ending is one of these marks, and then the outcome. A dead job has none, as it may be retried.
SUCCEEDED: Final = b"s"
CANCELLED: Final = b"c"
SKIPPED: Final = b"k"
DEAD: Final = b"d"

News: TypeAlias = dict[bytes, str]
"""For each way in which some of a waiter's jobs have ended, one of those jobs."""

_RUN = ""
"""A verdict is this, the reason for a cancel, or None to go on waiting."""
_REMEMBERED_WAITERS = 1000


def ending_of(outcome: Outcome) -> bytes:
    if outcome.state == "succeeded":
        return SUCCEEDED + encode(outcome)
    return (SKIPPED if outcome.is_skipped else CANCELLED) + encode(outcome)


def ending_in(status: Status) -> bytes | None:
    if status.state == "cancelled" and status.outcome is None:  # while it was in the outbox
        return ending_of(cancellation(None, ASKED, 0))
    return ending_of(status.outcome) if status.outcome else DEAD if status.state == "dead" else None


def copies(store: BaseStore, endings: Mapping[str, bytes]) -> list[Change]:
    review = store.next_review()
    return [
        Change((KEPT, k, ""), body, None, review) for k, body in endings.items() if body != DEAD
    ]


def after_page(store: BaseStore, key: str, version: str, number: int) -> list[str]:
    entry = store.read((AFTER, key, f"{version}.{number}"))
    return decode_after(entry.body) if entry else []


def after_of(store: BaseStore, key: str, job: JobRecord) -> Iterator[str]:
    """The jobs that one waits for, in order."""
    for number in range(-(-job.needs // AFTER_PAGE)):
        yield from after_page(store, key, job.version, number)


@dataclass(slots=True)
class _Search:
    """How far this process has looked through a waiter's jobs.

    It goes from the last, which usually ends last, so most looks take one read.
    """

    left: int
    dead: list[str] = field(default_factory=list)


class Conditions:
    def __init__(self, store: BaseStore) -> None:
        self._store = store
        self._records = store.backend.records
        self._searches: dict[tuple[str, str], _Search] = {}

    def has_edges(self) -> bool:
        return bool(self._records.scan(EDGE, 0, 1))

    def hear(self, endings: Mapping[str, bytes], edges: Sequence[Entry] | None = None) -> None:
        """These jobs have ended. Tell those that wait for them, and theirs in turn."""
        while edges := self._records.under(EDGE, list(endings)) if edges is None else edges:
            edges = [edge for edge in edges if edge.key[1] in endings]
            awaited = {edge.key[1]: endings[edge.key[1]] for edge in edges}
            # A copy can wait for room while the result itself is kept.
            may_lose = self._store.most_results is not None
            try:
                self._records.write(copies(self._store, awaited), use_reserve=may_lose)
            except DiskFull:
                if may_lose:
                    raise
                return
            aliases = {
                item.removesuffix(ALIAS): awaited[key]
                for (_, key, item), _, _ in edges
                if item.endswith(ALIAS)
            }
            try:
                endings, edges = self._decide(self.waiters(edges, awaited)) | aliases, None
            except (Error, OSError) as error:
                self._store.report("release blocked jobs", error)
                return  # The sweep goes on from here, so the backlog can drain meanwhile.

    def hear_of(
        self, jobs: Mapping[str, Outcome | None], edges: Sequence[Entry] | None = None
    ) -> None:
        """`hear` for those of `jobs` that have ended. The outcome serves for one that is gone."""
        edges, endings = self._records.under(EDGE, list(jobs)) if edges is None else edges, {}
        for key in {edge.key[1] for edge in edges} & jobs.keys():
            status, outcome = self._store.find(*ids.from_key(key)), jobs[key]
            # The record of a job that was cancelled while blocked outlasts its result.
            if status is None and (found := relay.read(self._store, key)):
                outcome = found.job.outcome or outcome
            if ending := ending_in(status) if status else outcome and ending_of(outcome):
                endings[key] = ending
        self.hear(endings, edges)

    def decide(self, waiters: Iterable[tuple[Pending, News]], timeout: float | None = 0) -> None:
        """Enqueue those whose condition holds, and cancel those whose condition never can."""
        self.hear(self._decide(waiters, timeout))

    def cancel(self, jobs: Sequence[tuple[Pending, str]]) -> int:
        """Cancel jobs that are not in their queue, each for its reason. Returns how many were."""
        self.hear(endings := _endings(relay.cancel(self._store, jobs)))
        return len(endings)

    def waiters(
        self, edges: Iterable[Entry], endings: Mapping[str, bytes]
    ) -> list[tuple[Pending, News]]:
        """The blocked jobs at the far ends of `edges`."""
        news: dict[tuple[str, bytes], News] = defaultdict(dict)
        for (_, key, item), body, _ in edges:
            news[item, body][endings[key][:1]] = key
        keys = [(JOB, item.partition(" ")[0], "") for item, _ in news]
        found = []
        for ((_, edge), own), entry in zip(news.items(), self._records.read(keys), strict=True):
            job = entry and decode_job(entry.body)
            is_current = job and job.version == decode_edge(edge).version
            if entry and job and is_current and job.is_pending and not job.is_tentative:
                found.append((Pending(entry.key[1], job, entry.revision), own))
        return found

    def marks(self, keys: Sequence[str]) -> list[bytes | None]:
        """How each job has ended, as far as there is a copy."""
        entries = self._records.read([(KEPT, key, "") for key in keys], head=1)
        return [entry and entry.body[:1] for entry in entries]

    def _decide(
        self, waiters: Iterable[tuple[Pending, News]], timeout: float | None = 0
    ) -> dict[str, bytes]:
        verdicts, expired, dead, now = [], [], set[str](), self._store.now()
        for each, news in waiters:
            if each.job.expires is not None and each.job.expires <= now:
                expired.append((each, EXPIRED))
            else:
                verdicts.append((each, self._verdict(each, news, dead)))
        # A power cut can undo a death, and must not once a job has started because of it.
        for queue in {ids.from_key(key)[0] for key in dead}:
            self._store.queue(queue).sync()
        ready = [each for each, why in verdicts if why == _RUN]
        refused = relay.cancel(self._store, expired + relay.relay(self._store, ready, timeout))
        hopeless = [(each, why) for each, why in verdicts if why]
        return _endings(refused + relay.cancel(self._store, hopeless, skipped=True))

    def _verdict(self, waiter: Pending, news: News, dead: set[str]) -> str | None:
        """It adds to `dead` the jobs on whose death the verdict rests."""
        job, name = waiter.job, (waiter.key, waiter.job.version)
        if job.when is None:
            return _RUN
        for mark, key in news.items():
            if (verdict := self._decided_by(job, mark, key)) is not None:
                if mark == DEAD:
                    dead.add(key)
                return verdict
        # Taken out, so that no two threads move one search.
        search = self._searches.pop(name, None) or _Search(job.needs)
        verdict = self._search(waiter, search)
        if verdict is not None:
            dead.update(search.dead)
        elif search.left < job.needs:
            if len(self._searches) >= _REMEMBERED_WAITERS:
                self._searches.clear()
            self._searches[name] = search
        return verdict

    def _search(self, waiter: Pending, search: _Search) -> str | None:
        job, step = waiter.job, 1
        while search.left:
            number, last = divmod(search.left - 1, AFTER_PAGE)
            page = after_page(self._store, waiter.key, job.version, number)[: last + 1]
            if not page:
                return "the list of the jobs that it waited for was lost"
            while page:
                page, keys, step = page[:-step], page[-step:][::-1], 8 * min(step, AFTER_PAGE)
                for key, mark in zip(keys, self.marks(keys), strict=True):
                    if mark is None:
                        if job.when != "ended" or not self._is_dead(key):
                            return None
                        search.dead.append(key)
                    elif (verdict := self._decided_by(job, mark, key)) is not None:
                        return verdict
                    search.left -= 1
        # A dead job may have been retried since it was looked at.
        for key, mark in zip(search.dead, self.marks(search.dead), strict=True):
            if mark is None and not self._is_dead(key):
                return None
        return "none of the jobs that it waited for has failed" if job.when == "failed" else _RUN

    def _decided_by(self, job: JobRecord, mark: bytes, key: str) -> str | None:
        if job.when == "failed" and mark in (DEAD, CANCELLED):
            return _RUN
        if job.when == "succeeded" and mark in (CANCELLED, SKIPPED):
            job_id = self._store.job_id(*ids.from_key(key))
            return f"it waited for job {job_id} to succeed, and that was cancelled"
        return None

    def _is_dead(self, key: str) -> bool:
        status = self._store.find(*ids.from_key(key))
        return status is not None and status.state == "dead"


def _endings(cancelled: Iterable[Pending]) -> dict[str, bytes]:
    return {each.key: ending_of(each.job.outcome) for each in cancelled if each.job.outcome}
