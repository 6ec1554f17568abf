"""Reading messages without taking them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import merge
from itertools import islice, takewhile
from typing import Any, Literal, TypeAlias, TypeVar

from stowq._admin.payloads import body_fields
from stowq._admin.store import Group
from stowq._backend.queue import Queue, Record
from stowq._errors import Corrupt
from stowq._queue.paging import paged
from stowq._queue.readers import OnDamage, report_or_raise
from stowq._reports import Holding

State: TypeAlias = Literal["ready", "delayed", "held", "dead"]
R = TypeVar("R", bound=Record[Any])

ALL_HOLDINGS = 2**31


@dataclass(frozen=True)
class Located:
    """A message, and where it stood in one group when it was read."""

    group: Group
    record: Record[Any]
    state: State
    holding: Holding | None = None


def skip_damage(replay: Iterator[R], on_damage: OnDamage) -> Iterator[R]:
    """The records of `replay`, past any damaged messages, which go to `on_damage`."""
    while True:
        try:
            yield from replay
            return
        except Corrupt as damage:
            report_or_raise(damage, on_damage)


def stored(queue: Queue[Any], start: int, end: int, on_damage: OnDamage) -> Iterator[Record[Any]]:
    """The stored records from position `start` to just before `end`, whether settled or not."""
    with queue.replay(start or "earliest") as replay:
        yield from takewhile(lambda each: each.position < end, skip_damage(replay, on_damage))


def in_states(group: Group, states: Sequence[State], start: int = 0) -> Iterator[Located]:
    """The group's messages in any of `states`, by position from `start` on."""
    streams = [_in_state(group, state, start) for state in dict.fromkeys(states)]
    return merge(*streams, key=lambda each: each.record.position)


def oldest_first(
    groups: Sequence[Group], states: Sequence[State], start: int, limit: int
) -> list[Located]:
    """The first `limit` messages of several groups together."""
    first: list[Located] = []
    # One group at a time, so that one queue at a time is open.
    for group in groups:
        with group.if_available():
            found = merge(first, in_states(group, states, start), key=lambda s: s.record.timestamp)
            first = list(islice(found, limit))
    return first


def waiting_before(group: Group, end: int) -> int:
    """At most how many of the group's ready and delayed messages lie before position `end`."""
    first = next(in_states(group, ("ready", "delayed")), None)
    if first is None or first.record.position >= end:
        return 0
    stats = group.stats()
    return min(group.queue._inner.count(first.record.position, end), stats.ready + stats.delayed)


def _in_state(group: Group, state: State, start: int) -> Iterator[Located]:
    if state == "held":
        return _held(group, start)
    read: Callable[[int, int], Sequence[Record[Any]]]
    if state == "dead":
        read = partial(group.queue._inner.dead_letters, group.name)
    else:
        read = partial(group.queue._inner.pending, state, group=group.name)
    return (Located(group, record, state) for record in paged(read, start))


def _held(group: Group, start: int) -> Iterator[Located]:
    holdings = group.queue._inner.holdings(ALL_HOLDINGS, group.name)
    for holding in sorted(holdings, key=lambda each: each.position):
        for position in range(max(start, holding.position), holding.position + holding.count):
            if (record := group.queue._inner.record(position, group.name)) is not None:
                yield Located(group, record, "held", holding)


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
        "priority": record.priority or None,
        "tenant": record.tenant,
        "expires": record.expires,
    }
    return {field: value for field, value in fields.items() if value is not None} | body
