"""What the page's buttons do. Each returns how many things it changed."""

from __future__ import annotations

from starlette.exceptions import HTTPException

from stowq._admin import dead
from stowq._admin.store import Store
from stowq.ui._requests import Edit, OfCause, One, Scope
from stowq.ui._views import first_dead


def pause(store: Store, asked: Scope) -> int:
    lanes = store.lanes(asked.queue, asked.group)
    for lane in lanes:
        lane.queue.pause(lane.group)
    return len(lanes)


def resume(store: Store, asked: Scope) -> int:
    lanes = store.lanes(asked.queue, asked.group)
    for lane in lanes:
        lane.queue.resume(lane.group)
    return len(lanes)


def retry_all(store: Store, asked: Scope) -> int:
    lanes = store.lanes(asked.queue, asked.group)
    return sum(lane.queue.retry_dead(group=lane.group) for lane in lanes)


def retry_cause(store: Store, asked: OfCause) -> int:
    return dead.retry(_of_cause(store, asked))


def drop_cause(store: Store, asked: OfCause) -> int:
    selection = _of_cause(store, asked)
    if (count := sum(map(len, selection.values()))) > asked.count:
        raise HTTPException(409, f"there are now {count:,} of these, so nothing was dropped")
    return dead.drop(selection)


def retry_letter(store: Store, asked: One) -> int:
    return dead.retry(dead.select([_letter(store, asked)]))


def drop_letter(store: Store, asked: One) -> int:
    return dead.drop(dead.select([_letter(store, asked)]))


def edit_letter(store: Store, asked: Edit) -> int:
    dead.replace(store, _letter(store, asked), asked.text.encode())
    return 1


def _letter(store: Store, asked: One) -> dead.Dead:
    return dead.find(store, store.lanes(asked.queue, asked.group), asked.position)


def _of_cause(store: Store, asked: OfCause) -> dead.Selection:
    shown = dead.Filter(cause=asked.cause, until=asked.until)
    return dead.select(filter(shown.admits, first_dead(store, asked)))
