"""Finishes what crashes have cut short, and deletes the records that nothing needs any more.

It is also how a waiter hears of a job that a queue's own limit has dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from stowq._backend.tasks import Change, Entry
from stowq._errors import DiskFull, Error, Stalled
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows import relay, submit
from stowq.tasks._store.flows.conditions import SUCCEEDED, Conditions
from stowq.tasks._store.flows.relay import Pending
from stowq.tasks._store.layout import (
    AFTER,
    BACKUP,
    CALL,
    EDGE,
    JOB,
    KEPT,
    MAKING_SECONDS,
    NAME,
    decode_call,
    decode_edge,
    decode_job,
)
from stowq.tasks._store.status import DROPPED, Status, cancellation

_EDGES_AT_ONCE, _CALLS_AT_ONCE = 200, 50
_LONGEST_REVIEW = 86_400


class Sweep:
    """Goes round the edges and the calls, a page at a time. One thread uses it."""

    def __init__(self, store: BaseStore) -> None:
        self._store, self._records = store, store.backend.records
        self._conditions = store.part(Conditions)
        self._round: Iterator[bool] | None = None
        self.next_expiry = inf

    def run(self, seconds: float = inf) -> None:
        """Go on to the end of the round, or until `seconds` have been spent on finding nothing."""
        pages, self._round = self._round or self._pages(), None
        started = monotonic()
        for has_worked in pages:
            now = monotonic()
            seconds, started = seconds - (0 if has_worked else now - started), now
            if seconds <= 0:
                self._round = pages
                return

    def _pages(self) -> Iterator[bool]:
        freed, self.next_expiry = set[str](), inf
        for page in self._store.pages(EDGE, _EDGES_AT_ONCE):
            yield self._try(partial(self._edges, freed=freed), page)
        # Only now, so that a job with many waiters is not looked at for each page of them.
        keys = list(freed)
        for start in range(0, len(keys), _EDGES_AT_ONCE):
            self._drop_copies(keys[start : start + _EDGES_AT_ONCE])
        for page in self._store.pages(CALL, _CALLS_AT_ONCE):
            yield self._try(self._calls, page)

    def _try(self, step: Callable[[list[Entry]], bool], page: list[Entry]) -> bool:
        """A record that always fails, as its queue is damaged, must not hold up the others."""
        try:
            return step(page)
        except DiskFull:  # The later pages may give room back.
            return False
        except (Error, OSError) as error:
            self._store.report("release blocked jobs", error)
            if len(page) == 1 or isinstance(error, Stalled):
                return False
        return sum(self._try(step, [each]) for each in page) > 0

    def _edges(self, page: list[Entry], freed: set[str]) -> bool:
        states = {each: self._waiter_state(*each) for each in {(e.key[2], e.body) for e in page}}
        spent = [each for each in page if states[each.key[2], each.body] == "over"]
        live = [each for each in page if states[each.key[2], each.body] == "live"]
        keys = list({each.key[1] for each in live})
        marks = dict(zip(keys, self._conditions.marks(keys), strict=True))
        # A pin is written before its job is made, so that job may not be gone but yet to come.
        unmade = [
            each
            for each in live
            if marks[each.key[1]] is None
            and each.key[2].endswith(" ")
            and not _is_made(self._store, relay.read(self._store, each.key[1]))
        ]
        spent += [each for each in unmade if self._is_old(decode_edge(each.body).made)]
        unheard = {key for key in keys if marks[key] is None and not self._is_waiting(key)}
        unheard -= {each.key[1] for each in unmade}
        dropped = cancellation(None, DROPPED, self._store.now())
        self._conditions.hear_of(dict.fromkeys(unheard, dropped), live)
        failed = {key: mark for key, mark in marks.items() if mark and mark != SUCCEEDED}
        edges = [each for each in live if each.key[1] in failed]
        self._conditions.decide(self._conditions.waiters(edges, failed))
        if not self._delete(spent):
            return False
        freed.update(each.key[1] for each in spent)
        return True

    def _is_waiting(self, key: str) -> bool:
        """The usual case, which a plain job's ledger tells at a tenth of the cost of its status."""
        queue, ref = ids.from_key(key)
        if not isinstance(ref, ids.Stamped):
            return False
        progress = self._store.queue(queue)._inner.progress(ref.position)
        return progress is not None and progress.state in ("ready", "delayed")

    def _waiter_state(self, item: str, body: bytes) -> str:
        """Whether the waiter can still run, is "over", or may be in the "making"."""
        key, edge = item.partition(" ")[0], decode_edge(body)
        if edge.version:
            found = relay.read(self._store, key)
            if not (found and found.job.version == edge.version and _is_made(self._store, found)):
                return "over" if self._is_old(edge.made) else "making"
        status = self._store.find(*ids.from_key(key))
        return "over" if status is None or status.state in ("succeeded", "cancelled") else "live"

    def _drop_copies(self, keys: Sequence[str]) -> None:
        # The copies first: a new waiter writes its edge, and then the copy again.
        kept = [e for e in self._records.read([(KEPT, key, "") for key in keys], head=1) if e]
        needed = {each.key[1] for each in self._records.under(EDGE, [e.key[1] for e in kept])}
        with suppress(DiskFull):
            self._delete([each for each in kept if each.key[1] not in needed])

    def _calls(self, page: list[Entry]) -> bool:
        spent, pending, now = [], [], self._store.now()
        entries = self._records.read([(JOB, each.key[1], "") for each in page])
        for call, entry in zip(page, entries, strict=True):
            found = entry and Pending(call.key[1], decode_job(entry.body), entry.revision)
            if not (found and found.job.version == call.key[2] and _is_made(self._store, found)):
                if self._is_old(decode_call(call.body).made):
                    is_own = entry and found and found.job.version == call.key[2]
                    spent += [call, entry] if entry and is_own else [call]
            elif not found.job.is_pending:
                spent.append(call)
            else:
                pending.append(found)
                if (found.job.expires or 0) > now:
                    self.next_expiry = min(self.next_expiry, found.job.expires or inf)
        submit.advance(self._store, pending)
        return self._delete(spent)

    def _is_old(self, made: float) -> bool:
        return abs(self._store.now() - made) > MAKING_SECONDS

    def _delete(self, entries: Sequence[Entry]) -> bool:
        if not entries or relay.is_backing_up(self._store):
            return False
        self._records.write([Change(each.key, None, each.revision) for each in entries])
        return True


def _is_made(store: BaseStore, found: Pending | None) -> bool:
    if found is None or not found.job.is_tentative:
        return found is not None
    named = store.read((NAME, found.job.claim or "", ""))
    return named is not None and named.body.decode() == found.key


def review(store: BaseStore, now: float) -> None:
    """Delete the records whose job is gone, and look at the others again later."""
    records = store.backend.records
    for page in records.due(now):
        kept = [each.key[1] for each in page if each.key[0] == KEPT]
        awaited = {each.key[1] for each in records.under(EDGE, kept)}
        changes, is_backing_up = [], relay.is_backing_up(store)
        for each in page:
            stays, status = each.key[0] != BACKUP, None
            try:
                # A backup's queues may be from before the job's end, so it needs all the records.
                if stays and not is_backing_up:
                    stays, status = _look_at(store, each, awaited, now)
            except Stalled:
                raise
            except (Error, OSError) as error:  # A damaged queue must not hold up the others.
                store.report("delete the records of old jobs", error)
            body, later = each.body if stays else None, _next_review(store, status, now)
            changes.append(Change(each.key, body, each.revision, later))
        # Deletes first, since on a full disk they make the room.
        records.write([each for each in changes if each.body is None])
        records.write([each for each in changes if each.body is not None])


def _look_at(
    store: BaseStore, entry: Entry, awaited: set[str], now: float
) -> tuple[bool, Status | None]:
    """Whether a record is still needed, and the status of its job."""
    kind = entry.key[0]
    key = entry.body.decode() if kind == NAME else entry.key[1]
    if kind == JOB:
        relay.drop_replaced(store, key, decode_job(entry.body))
    status = store.find(*ids.from_key(key))
    return key in awaited if kind == KEPT else _is_needed(store, entry, key, status, now), status


def _is_needed(store: BaseStore, entry: Entry, key: str, status: Status | None, now: float) -> bool:
    kind, name = entry.key[0], ids.from_key(key)[1]
    if status is not None:
        return not (kind == NAME and status.job and status.job.is_sealed)
    if not isinstance(name, str):
        return False
    if kind == JOB:  # Without its record, a job from the outbox would seem to be in there still.
        return name.startswith("v") and store.may_be_in_outbox(name)
    return kind == AFTER and now < ids.moment_of(name) + MAKING_SECONDS


def _next_review(store: BaseStore, status: Status | None, now: float) -> float | None:
    if status is None or status.until <= now:
        return now + max(min(store.keep_results, _LONGEST_REVIEW), MAKING_SECONDS)
    if status.until == inf and store.max_results is None:
        return None
    return status.until if store.max_results is None else min(status.until, now + _LONGEST_REVIEW)
