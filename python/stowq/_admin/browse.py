"""Reading messages without taking them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import merge
from itertools import islice
from typing import Any, Literal, TypeAlias, TypeVar

from stowq._admin.payloads import body_fields
from stowq._admin.store import Lane
from stowq._backend.queue import Record
from stowq._errors import Corrupt
from stowq._queue.paging import paged
from stowq._reports import Holding

State: TypeAlias = Literal["ready", "delayed", "held", "dead"]
OnDamage: TypeAlias = Callable[[str], object]
R = TypeVar("R", bound=Record[Any])

_ALL_HOLDINGS = 2**31


@dataclass(frozen=True)
class Sighting:
    """A message, and where it stood in one group when it was read."""

    lane: Lane
    record: Record[Any]
    state: State
    holding: Holding | None = None


def legible(replay: Iterator[R], on_damage: OnDamage) -> Iterator[R]:
    """The records of `replay`, past any damage, which is told to `on_damage`."""
    while True:
        try:
            yield from replay
            return
        except Corrupt as error:
            # A replay goes on after damaged messages, but not after a damaged manifest.
            if not error.positions:
                raise
            on_damage(str(error))


def sightings(lane: Lane, states: Sequence[State], start: int = 0) -> Iterator[Sighting]:
    """The lane's messages in any of `states`, by position from `start` on."""
    streams = [_in_state(lane, state, start) for state in dict.fromkeys(states)]
    return merge(*streams, key=lambda sighting: sighting.record.position)


def oldest_first(
    lanes: Sequence[Lane], states: Sequence[State], start: int, limit: int
) -> list[Sighting]:
    """The first `limit` sightings of several lanes together."""
    first: list[Sighting] = []
    # One lane at a time, so that one queue at a time is open.
    for lane in lanes:
        with lane.unless_deleted():
            found = merge(first, sightings(lane, states, start), key=lambda s: s.record.timestamp)
            first = list(islice(found, limit))
    return first


def waiting_before(lane: Lane, end: int) -> int:
    """At most how many of the lane's ready and delayed messages lie before position `end`."""
    first = next(sightings(lane, ("ready", "delayed")), None)
    if first is None or first.record.position >= end:
        return 0
    stats = lane.queue.stats(lane.group)
    return min(lane.queue._inner.count(first.record.position, end), stats.ready + stats.delayed)


def _in_state(lane: Lane, state: State, start: int) -> Iterator[Sighting]:
    if state == "held":
        return _held(lane, start)
    read: Callable[[int, int], Sequence[Record[Any]]]
    if state == "dead":
        read = partial(lane.queue._inner.dead_letters, lane.group)
    else:
        read = partial(lane.queue._inner.pending, state, group=lane.group)
    return (Sighting(lane, record, state) for record in paged(read, start))


def _held(lane: Lane, start: int) -> Iterator[Sighting]:
    holdings = lane.queue._inner.holdings(_ALL_HOLDINGS, lane.group)
    for holding in sorted(holdings, key=lambda each: each.position):
        for position in range(max(start, holding.position), holding.position + holding.count):
            if (record := lane.queue._inner.record(position, lane.group)) is not None:
                yield Sighting(lane, record, "held", holding)


def record_fields(name: str, record: Record[Any]) -> dict[str, Any]:
    """A record of the queue `name` as a line of an export. What it lacks is left out."""
    try:
        body = {"codec": record.codec, **body_fields(record)}
    except Corrupt as error:
        body = {"damaged": str(error)}
    fields = {
        "queue": name or None,
        "position": record.position,
        "timestamp": record.timestamp,
        "key": record.key,
        "headers": record.headers or None,
        "due": record.due,
    }
    return {field: value for field, value in fields.items() if value is not None} | body
