"""What an export says of a workflow's jobs, and how an import makes them again under new ids."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stowq._backend.tasks import Change
from stowq.tasks._store import ids
from stowq.tasks._store.base import BaseStore
from stowq.tasks._store.flows import conditions, relay, submit
from stowq.tasks._store.flows.conditions import DEAD, after_of
from stowq.tasks._store.layout import (
    CALL,
    EDGE,
    STEP,
    Call,
    Flow,
    decode_call,
    decode_outcome,
    decode_step,
)
from stowq.tasks._store.reports import When
from stowq.tasks._store.status import cancellation

_PAGE = 500
_LONGEST_CLAIM = 8192
_LEFT_OUT = "it was not among the jobs that were imported"


class Links(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """All that ties a job to others, by the keys that they had."""

    job: str
    claim: str | None = None
    when: When | None = None
    """Only while it is blocked."""
    after: list[str] = []
    ended: dict[str, bytes] = {}
    """The endings of those in `after` that have succeeded or were cancelled."""
    steps: dict[str, bytes] = {}


class Imported(NamedTuple):
    queue: str
    call: Call
    links: Links


def unmoved(store: BaseStore) -> Iterator[tuple[str, Call]]:
    """The jobs that are in no queue yet, by key."""
    for page in store.pages(CALL, _PAGE):
        for (_, key, version), body, _ in page:
            job = found.job if (found := relay.read(store, key)) else None
            if job and job.version == version and job.is_pending and not job.is_tentative:
                yield key, decode_call(body)


def links_of(store: BaseStore, keys: Sequence[str]) -> list[Links | None]:
    """None for a job that stands alone."""
    records, steps = store.backend.records, defaultdict[str, dict[str, bytes]](dict)
    for (_, key, name), body, _ in records.under(STEP, keys):
        steps[key][name] = body
    awaited, found = {each.key[1] for each in records.under(EDGE, keys)}, list[Links | None]()
    for key in keys:
        links = Links(key, steps=steps[key])
        if ids.has_record(ids.from_key(key)[1]) and (own := relay.read(store, key)):
            job = own.job
            links.claim = None if job.is_sealed else job.claim
            links.when = job.when if job.is_pending else None
            for each in after_of(store, key, job):
                status = store.find(*ids.from_key(each))
                links.after.append(each := status.key if status else each)
                if (ending := status and conditions.ending_in(status)) and ending != DEAD:
                    links.ended[each] = ending
        found.append(links if key in awaited or links != Links(key) else None)
    return found


def check(links: Links) -> None:
    """Raise now what a worker would raise on reading them."""
    if links.claim is not None and not 0 < len(links.claim.encode()) < _LONGEST_CLAIM:
        raise ValueError("its claim is empty or too long")
    for name, body in links.steps.items():
        ids.checked_name("a step's name", name)
        decode_step(body)
    for key, ending in links.ended.items():
        links.ended[key] = conditions.ending_of(decode_outcome(ending[1:]))


def in_order(jobs: Sequence[Imported]) -> list[Imported]:
    """Each behind those that it waits for. Raises `ValueError` if there is no such order."""
    by_key = {each.links.job: each for each in jobs}
    if len(by_key) < len(jobs):
        raise ValueError("two lines are of the same job of a workflow")
    first = [each for each in jobs if not each.links.after]
    graph = {key: by_key.keys() & it.links.after for key, it in by_key.items() if it.links.after}
    try:
        return first + [
            by_key[key] for key in TopologicalSorter(graph).static_order() if key in graph
        ]
    except CycleError:
        raise ValueError("jobs of these lines wait for each other in a cycle") from None


def load(store: BaseStore, jobs: Sequence[Imported]) -> int:
    """Make jobs that are `in_order`. Returns how many were new, and not a name's earlier job."""
    keys, new = dict[str, str](), 0

    def kind(each: Imported) -> object:
        links = each.links
        return links.job if links.after or links.claim or links.when else each.queue

    for _, run in groupby(jobs, kind):
        batch, now = list(run), store.now()
        queue, links = batch[0].queue, batch[0].links
        _add_ended(store, queue, links, keys)
        flow = Flow(links.claim, when=links.when, after=[keys[each] for each in links.after])
        named = [(ids.new_name(now, "w"), replace(e.call, flow=flow, made=now)) for e in batch]
        own = [ids.key_of(queue, name) for name, _ in named]
        steps = [
            Change((STEP, key, name), body, None, store.next_review())
            for key, each in zip(own, batch, strict=True)
            for name, body in each.links.steps.items()
        ]
        store.backend.records.write(steps)
        made = submit.submit_named(store, queue, named)
        keys.update(zip((each.links.job for each in batch), made, strict=True))
        new += len(made) * (made == own)
    return new


def _add_ended(store: BaseStore, queue: str, links: Links, keys: dict[str, str]) -> None:
    """Those in `after` that are not imported become copies, which is all that a waiter needs."""
    now, endings = store.now(), {}
    left_out = conditions.ending_of(cancellation(None, _LEFT_OUT, now))
    for old in links.after:
        if old not in keys:
            keys[old] = ids.key_of(queue, ids.new_name(now, "w"))
            endings[keys[old]] = links.ended.get(old, left_out)
    store.backend.records.write(conditions.copies(store, endings))
