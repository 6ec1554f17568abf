"""Moves a workflow's job from its records to its queue, or cancels it before it gets there.

The message is stored first, and its position then written to the job's record. A crash or a race in
between can store a second message, and only the one at the recorded position runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from stowq._backend.tasks import ABSENT, NOWHERE, Change
from stowq._errors import DiskFull, Error, Full, TooLarge, Unsupported
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.layout import BACKUP, CALL, JOB, JobRecord, decode_call, encode, moment
from stowq.tasks._store.status import cancellation

_CALLS_AT_ONCE = 200
LOST = "a part of it was lost to damage"


class Pending(NamedTuple):
    """A job's record, as it was read."""

    key: str
    job: JobRecord
    revision: int = ABSENT

    def change(self, store: BaseStore, **fields: object) -> Change:
        body = encode(replace(self.job, **fields))
        return Change((JOB, self.key, ""), body, self.revision, store.next_review())


def read(store: BaseStore, key: str) -> Pending | None:
    found = store.job_record(key)
    return found and Pending(key, *found)


def is_backing_up(store: BaseStore) -> bool:
    return bool(store.backend.records.scan(BACKUP, 0, 1))


def relay(
    store: BaseStore, jobs: Sequence[Pending], timeout: float | None
) -> list[tuple[Pending, str]]:
    """Enqueue these jobs, oldest first. What a queue does not take now is left for the sweep.

    Returns those that never can be, each with why.
    """
    by_queue, refused = defaultdict(list), []
    for each in sorted(jobs, key=lambda each: (each.job.made, each.revision)):
        by_queue[each.key.partition(".")[0]].append(each)
    for queue, listed in by_queue.items():
        try:
            for start in range(0, len(listed), _CALLS_AT_ONCE):
                part = listed[start : start + _CALLS_AT_ONCE]
                try:
                    refused += [(each, LOST) for each in _enqueue(store, queue, part, timeout)]
                except (TooLarge, Unsupported) as error:
                    if len(part) > 1:  # One of them may be the cause.
                        refused += [each for one in part for each in relay(store, [one], timeout)]
                    elif isinstance(error, TooLarge):
                        refused.append((part[0], f"its queue has refused it: {error}"))
                    else:
                        raise
        except (DiskFull, Full):
            pass
        except (Error, OSError) as error:
            store.report(f"move jobs to the queue {queue}", error)
    return refused


def _enqueue(
    store: BaseStore, queue: str, jobs: Sequence[Pending], timeout: float | None
) -> list[Pending]:
    """Returns those with no call. If someone else was quicker, their record has changed too."""
    records = store.backend.records
    calls = records.read([(CALL, each.key, each.job.version) for each in jobs])
    missing = [each for each, call in zip(jobs, calls, strict=True) if not call]
    found = [(each, call) for each, call in zip(jobs, calls, strict=True) if call]
    if not found:
        return missing
    items = [
        decode_call(call.body).item(each.key.partition(".")[2], each.job.version)
        for each, call in found
    ]
    target = store.queue_for(queue, len(items))
    positions = target.enqueue_many(items, atomic=False, timeout=timeout)
    placed = [(each, position) for (each, _), position in zip(found, positions, strict=True)]
    changes = [each.change(store, position=at, is_tentative=False) for each, at in placed]
    for (each, position), revision in zip(placed, records.write(changes), strict=True):
        if revision is None and not bind(store, each.key, each.job.version, position):
            target.cancel(position)
    # The calls are left to the sweep: one may go only once its record has the position.
    store.backend.results.announce(queue, [NOWHERE])
    return missing


def bind(store: BaseStore, key: str, version: str, position: int, *, seal: bool = False) -> bool:
    """Whether the message at `position` is the job's. It becomes that if the job has none.

    After `seal`, the job can no longer be replaced.
    """
    while True:
        # The record is missing if it was lost to damage, and then the message is all there is.
        found = read(store, key) or Pending(key, JobRecord(version=version, made=store.now()))
        job = found.job
        if job.version != version or not (job.is_pending or job.position == position):
            return False
        is_sealed = job.is_sealed or (seal and job.is_replaceable)
        if job.position == position and is_sealed == job.is_sealed:
            return True
        change = found.change(store, position=position, is_tentative=False, is_sealed=is_sealed)
        if store.backend.records.write([change])[0] is not None:
            return True


def drop_replaced(store: BaseStore, key: str, job: JobRecord) -> None:
    """Take the message that a debounce has replaced from its queue. A worker that has it drops it.

    It must go before the job's record does, or `bind` would take it for the job's own.
    """
    if job.replaced is None:
        return
    name, ref = ids.from_key(key)
    progress = store.queue(name)._inner.progress(job.replaced)
    if progress is None or progress.state == "settled":
        return
    # After a restore the position may be another message's.
    message = store.message(name, job.replaced)
    if message and ids.ref_of(message) == ref and message.headers[ids.NONCE_HEADER] != job.version:
        store.backend.with_room(partial(store.queue(name).cancel, job.replaced))


def cancel(
    store: BaseStore, jobs: Sequence[tuple[Pending, str]], *, skipped: bool = False
) -> list[Pending]:
    """Cancel each for its reason, unless its record has changed. Returns those that were."""
    records, now, done = store.backend.records, store.now(), list[Pending]()
    for start in range(0, len(jobs), _CALLS_AT_ONCE):
        part, cancelled = jobs[start : start + _CALLS_AT_ONCE], []
        calls = records.read([(CALL, each.key, each.job.version) for each, _ in part])
        for (each, reason), call in zip(part, calls, strict=True):
            outcome = cancellation(call and decode_call(call.body), reason, now)
            outcome.task, outcome.enqueued = each.job.task, moment(each.job.made)
            outcome.identity, outcome.is_skipped = each.key.partition(".")[2], skipped
            job = replace(each.job, outcome=outcome, until=now + store.keep_results)
            cancelled.append(each._replace(job=job))
        # Their calls are left to the sweep: a record that has changed may still need its own.
        revisions = records.write([each.change(store, is_tentative=False) for each in cancelled])
        done += [each for each, won in zip(cancelled, revisions, strict=True) if won is not None]
    for queue in {ids.from_key(each.key)[0] for each in done}:
        store.backend.results.announce(queue, [NOWHERE])
    return done
