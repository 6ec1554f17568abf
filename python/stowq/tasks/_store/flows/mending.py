"""Makes the records whole again, in a backup and after a repair."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from stowq._backend.queue import Record
from stowq._backend.tasks import ABSENT, NOWHERE, Change, Entry, Key
from stowq._queue.paging import paged
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows.conditions import Conditions, after_of
from stowq.tasks._store.flows.relay import LOST, Pending, bind
from stowq.tasks._store.layout import (
    BACKUP,
    CALL,
    EDGE,
    JOB,
    JOB_NAME,
    KEPT,
    NAME,
    Edge,
    decode_job,
    encode,
)

_PAGE = 500


def mend_copy(store: BaseStore) -> set[tuple[str, int]]:
    """Make a backup's records agree with its queues, which were copied a little earlier.

    A job that reached its queue in between goes back to its call, which the backup has kept from
    being deleted. A job that waits for one that the copy lacks was made in between too, and is left
    out. Returns the queue and position of the parents that have to make those again.
    """
    records = store.backend.records
    tips = {name: store.queue(name)._inner.locate("latest") for name in store.backend.queue_names()}

    def is_later(key: str, position: int | None = None) -> bool:
        queue, ref = ids.from_key(key)
        position = ref.position if isinstance(ref, ids.Stamped) else position
        return position is not None and position >= tips.get(queue, 0)

    changes = {each.key: Change(each.key, None) for each in _all(store, BACKUP)}
    lost = []
    for entry in _all(store, JOB):
        found = Pending(key := entry.key[1], decode_job(entry.body), entry.revision)
        if is_moved := is_later(key, found.job.position):
            changes[entry.key] = found.change(store, position=None, is_sealed=False)
            changes[KEPT, key, ""] = Change((KEPT, key, ""), None)
        if is_moved or found.job.is_pending:
            has_call = store.read((CALL, key, found.job.version)) is not None
            if not has_call or any(map(is_later, after_of(store, key, found.job))):
                lost.append(key)
    left_out, parents = set[str](), set[str]()
    while lost := [key for key in set(lost) if key not in left_out]:
        left_out.update(lost)
        edges = records.under(EDGE, lost)
        changes |= {(k, key, ""): Change((k, key, ""), None) for key in lost for k in (JOB, KEPT)}
        changes |= {each.key: Change(each.key, None) for each in edges}
        lost = [each.key[2].partition(" ")[0] for each in edges if not each.key[2].endswith(" ")]
        parents |= {each.key[2].rstrip() for each in edges if each.key[2].endswith(" ")}
    records.write(list(changes.values()))
    for name in tips:
        _bind_messages(store, name, _waiting(store, name, "delayed"))
    return {place for key in parents if (place := _unsettled_place(store, key))}


def _unsettled_place(store: BaseStore, key: str) -> tuple[str, int] | None:
    """From the ledger alone, since a backup has no results yet."""
    queue, ref = ids.from_key(key)
    position: int | None
    if not isinstance(ref, str):
        position = ref.position if isinstance(ref, ids.Stamped) else ref
    elif ids.has_record(ref):
        position = found[0].position if (found := store.job_record(key)) else None
    else:
        position = store.backend.marks.bound(queue, ref)
    if position is None or position == NOWHERE or queue not in store.backend.queue_names():
        return None
    progress = store.queue(queue)._inner.progress(position)
    return (queue, position) if progress and progress.state != "settled" else None


def mend_losses(store: BaseStore) -> None:
    """Write again the edges and names that can be worked out, and cancel the jobs that are lost."""
    for name in store.backend.queue_names():
        waiting = (_waiting(store, name, state) for state in ("ready", "delayed"))
        _bind_messages(store, name, chain(*waiting, store.queue(name).dead_letters()))
    records, lost = store.backend.records, []
    for (_, key, _), body, revision in _all(store, JOB):
        job, changes = decode_job(body), dict[Key, tuple[bytes, float | None]]()
        if job.is_tentative:
            continue
        if job.claim and job.claim.startswith(JOB_NAME) and store.find(*ids.from_key(key)):
            changes[NAME, job.claim, ""] = key.encode(), store.next_review()
        if job.is_pending:
            after, edge = list(after_of(store, key, job)), encode(Edge(job.version, job.made))
            changes |= {(EDGE, each, f"{key} {job.version}"): (edge, None) for each in after}
            if len(after) != job.needs or store.read((CALL, key, job.version)) is None:
                lost.append((Pending(key, job, revision), LOST))
        records.write([Change(at, body, ABSENT, review) for at, (body, review) in changes.items()])
    store.part(Conditions).cancel(lost)


def _waiting(store: BaseStore, name: str, state: Any) -> Iterator[Record[Any]]:
    return paged(partial(store.queue(name)._inner.pending, state))


def _bind_messages(store: BaseStore, name: str, messages: Iterable[Record[Any]]) -> None:
    """Give a record to each job that lacks one, and cancel the messages that are no job's own.

    A job with no record would seem gone, and set its dependants off. A replaced message that
    outlived its job's record would run.
    """
    for message in messages:
        if ids.has_record(ref := ids.ref_of(message)):
            version = message.headers.get(ids.NONCE_HEADER, "")
            if not bind(store, ids.key_of(name, ref), version, message.position):
                store.queue(name).cancel(message.position)


def _all(store: BaseStore, kind: str) -> Iterator[Entry]:
    return chain.from_iterable(store.pages(kind, _PAGE))
