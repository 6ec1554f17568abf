"""Schedules that are made at run time, and the list of all schedules.

Such a schedule is one record, which also holds its two marks. So a worker that has not yet seen it
changed or deleted can add no tick: its compare-and-swap fails.
"""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from itertools import chain
from math import inf
from typing import Any

import msgspec
from msgspec.structs import replace

from stowq._backend.tasks import ABSENT, Change, Entry
from stowq._errors import Error
from stowq._native import seconds
from stowq._units import Duration
from stowq.tasks._cron import Interval, Schedule, Ticks, Timetable, call_of, zone_of
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._store import ids
from stowq.tasks._store.flows.submit import check
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import SCHEDULE, Call, Declared, encode, moment
from stowq.tasks._store.reports import ScheduleInfo
from stowq.tasks._store.status import arguments_of

_POLL_SECONDS = 0.5
_SHORTEST_INTERVAL = 0.01
_AFTER_AN_ERROR = 60
_PAGE = 200


class Stored(msgspec.Struct, array_like=True):
    queue: str
    call: Call
    cron: str | None
    every: float | None
    tz: str
    since: float = 0
    token: str = ""
    """Tells it from an earlier schedule of the same name."""
    marks: dict[str, str] = {}

    def timetable(self) -> Timetable | Interval:
        if self.every is None:
            return Timetable(self.cron or "", self.tz)
        return Interval(self.since, self.every)


_decode = msgspec.msgpack.Decoder(Stored).decode


def put_schedule(
    store: JobStore,
    name: str,
    task: TaskDefinition,
    cron: str | None,
    every: Duration | None,
    tz: str | tzinfo,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    name, now = ids.checked_name("a schedule's name", name), store.now()
    if (cron is None) == (every is None):
        raise ValueError("give a schedule either cron, such as '0 3 * * *', or every, such as 60")
    period = None if every is None else seconds("every", every)
    if period is not None and period < _SHORTEST_INTERVAL:
        raise ValueError(f"every must be at least {_SHORTEST_INTERVAL} s, not {period:g}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as ({args!r},)")
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    zone = str(zone_of(tz))
    zone_of(zone)  # Only a zone's name is stored, and not every tzinfo has one.
    new = Stored(task.queue, call_of(task, tuple(args), dict(kwargs)), cron, period, zone)
    new.timetable()
    check(store, task.queue, [(ids.new_name(now), new.call)])
    key, token = (SCHEDULE, name, ""), os.urandom(8).hex()
    body = encode(replace(new, since=now, token=token, marks={token: repr(now)}))
    while True:
        entry = store.read(key)
        old = entry and replace(_decode(entry.body), since=0, token="", marks={})
        # A program that sets its schedules at each start must not put off their ticks.
        if encode(old) == encode(new):
            return
        if store.backend.records.write([Change(key, body, entry.revision if entry else ABSENT)])[0]:
            return


def delete_schedule(store: JobStore, name: str) -> bool:
    key = SCHEDULE, ids.checked_name("a schedule's name", name), ""
    while entry := store.read(key):
        if store.backend.records.write([Change(key, None, entry.revision)]) != [None]:
            return True
    return False


def list_schedules(store: JobStore, own: Iterable[Schedule] = ()) -> list[ScheduleInfo]:
    """The stored ones, those that live workers declare, and the caller's `own`, by name."""
    now, found = store.now(), {}
    for each in (declared for member in store.members() for declared in member.schedules):
        found[False, each.name] = _info(each, _next(now, partial(Timetable, each.cron, each.tz)))
    for schedule in own:
        found[False, schedule.name] = _info(schedule.declared, schedule.timetable.after(now))
    for entry in _since(store, 0):
        name, it = entry.key[1], _decode(entry.body)
        found[True, name] = ScheduleInfo(
            name=name,
            task=it.call.task,
            queue=it.queue,
            cron=it.cron,
            every=it.every,
            tz=it.tz,
            arguments=arguments_of(it.call.arguments),
            next_at=moment(_next(now, it.timetable)),
            is_stored=True,
        )
    return sorted(found.values(), key=lambda each: each.name)


class StoredSchedules:
    """Keeps the stored schedules in one worker process. One thread uses it."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._revision = 0
        self._tokens: dict[str, str] = {}
        self._due: list[tuple[float, str, str]] = []
        """A heap of each schedule's next tick, name and token."""
        self._last_look = 0.0

    def fire(self) -> float:
        """Deal with the ticks that have come, and return when to look again."""
        return min(self.fire_due(), self._store.now() + _POLL_SECONDS)

    def fire_due(self) -> float:
        """The same, but it returns the next tick."""
        now = self._store.now()
        if now < self._last_look:  # The clock was set back, so the ticks are worked out anew.
            self._revision, self._tokens, self._due = 0, {}, []
        self._last_look = now
        for entry in _since(self._store, self._revision):
            name, token = entry.key[1], _decode(entry.body).token
            if self._tokens.get(name) != token:
                self._tokens[name] = token
                heapq.heappush(self._due, (0, name, token))
            self._revision = entry.revision
        while self._due and self._due[0][0] <= now:
            _, name, token = heapq.heappop(self._due)
            tick: float | None = now + _AFTER_AN_ERROR
            try:
                tick = self._fire(name, token)
            except (Error, OSError):
                tick = now + _POLL_SECONDS
                raise
            finally:
                if tick is not None:
                    heapq.heappush(self._due, (tick, name, token))
                elif self._tokens.get(name) == token:
                    del self._tokens[name]
        return self._due[0][0] if self._due else inf

    def _fire(self, name: str, token: str) -> float | None:
        """None if it has been changed or deleted."""
        with suppress(_Gone):
            marks = _Marks(self._store, name, token)
            stored = marks.current()[0]
            ticks = Ticks(token, stored.queue, stored.timetable(), lambda: stored.call)
            return ticks.fire(self._store, marks)
        return None


class _Gone(Exception):
    pass


class _Marks:
    """`read` and `swap` of `Marks`, inside a schedule's record."""

    def __init__(self, store: JobStore, name: str, token: str) -> None:
        self._store, self._key, self._token = store, (SCHEDULE, name, ""), token

    def current(self) -> tuple[Stored, int]:
        entry = self._store.read(self._key)
        if entry is None or (stored := _decode(entry.body)).token != self._token:
            raise _Gone
        return stored, entry.revision

    def read(self, name: str) -> str | None:
        return self.current()[0].marks.get(name)

    def swap(self, name: str, old: str | None, new: str) -> bool:
        stored, revision = self.current()
        if stored.marks.get(name) != old:
            return False
        body = encode(replace(stored, marks=stored.marks | {name: new}))
        return self._store.backend.records.write([Change(self._key, body, revision)]) != [None]


def _since(store: JobStore, revision: int) -> Iterator[Entry]:
    return chain.from_iterable(store.pages(SCHEDULE, _PAGE, revision))


def _next(now: float, timetable: Callable[[], Timetable | Interval]) -> float | None:
    with suppress(ValueError, ImportError):
        return timetable().after(now)
    return None


def _info(each: Declared, tick: float | None) -> ScheduleInfo:
    facts = msgspec.structs.asdict(each)
    return ScheduleInfo(**facts, every=None, arguments={}, next_at=moment(tick), is_stored=False)
