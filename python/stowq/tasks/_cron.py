"""Schedules. Each has two marks, on which all workers agree.

One is the moment up to which its ticks have been dealt with. The other lists its jobs that have not
ended, so that a tick adds none while one of them waits. A job is listed before it is stored, and
whoever finds it listed but not stored stores it, so no race and no kill loses or doubles a tick.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec

from stowq._errors import missing_extra
from stowq._os.fork import load
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._running import RunningJob
from stowq.tasks._store import ids
from stowq.tasks._store.base import TICKS_MARK
from stowq.tasks._store.ids import NAME_HEADER, TASK_HEADER
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import Call, Declared

# A mark that is further ahead comes from a clock that has since been set right, and starts anew.
_CLOCK_SKEW = 3600
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAY = 86_400
"""No zone changes its clocks twice in this time."""


class Timetable:
    """The ticks of a cron line in a time zone.

    cronsim is only asked about a clock that never changes. Its own rules for zones differ between
    lines of five fields and of six, and hold only for some kinds of `tzinfo`.
    """

    def __init__(self, line: str, tz: str | tzinfo) -> None:
        try:
            self._cronsim = load("cronsim")
        except ModuleNotFoundError as error:
            raise missing_extra("cron", "A cron schedule") from error
        if not isinstance(line, str):
            raise TypeError("cron needs a line of text, as in @app.cron('0 3 * * *')")
        self.line = " ".join(_NICKNAMES.get(line.strip().lower(), line).split())
        self._zone = zone_of(tz)
        self.zone_name = str(self._zone)
        minute_and_hour = self.line.split()[-5:-3]
        self._follows_real_time = any(field.startswith("*") for field in minute_and_hour)
        try:
            self.after(datetime.now(UTC).timestamp())
        except (self._cronsim.CronSimError, StopIteration) as error:
            raise ValueError(
                f"{line!r} is not a cron line ({str(error) or 'it never comes'}): give minute, "
                "hour, day of month, month and day of week, as in '0 3 * * *', or such as '@daily'"
            ) from None

    def after(self, moment: float) -> float:
        """The first tick later than `moment`. Both are Unix times."""
        start, offset = math.floor(moment) + 1, self._offset(math.floor(moment))
        while True:
            before = datetime.fromtimestamp(start + offset - 1, UTC)
            tick = int(next(self._cronsim.CronSim(self.line, before)).timestamp()) - offset
            if (change := self._first_change(start, tick, offset)) is not None:
                jump = self._offset(change) - offset
                if tick < change + jump and not self._follows_real_time:
                    return float(change)  # the clocks skip it
                start, offset = change, offset + jump
            elif self._follows_real_time or not self._is_repeated(tick):
                return float(tick)
            else:
                start = tick + 1

    def __str__(self) -> str:
        zone = str(self._zone)
        if " at 0x" in zone:  # an address, on which no two workers would agree
            seasons = (datetime(2000, month, 1, tzinfo=UTC).timestamp() for month in (1, 7))
            zone = f"{type(self._zone).__name__}{[self._offset(int(each)) for each in seasons]}"
        return f"{self.line} {zone}"

    def _offset(self, moment: int) -> int:
        """The seconds by which the zone's clocks are ahead of UTC."""
        shown = datetime.fromtimestamp(moment, self._zone).replace(tzinfo=UTC)
        return int(shown.timestamp()) - moment

    def _first_change(self, start: int, end: int, offset: int) -> int | None:
        """The first moment from `start` to `end` at which the offset is no longer `offset`."""
        for first in range(start, end + 1, _DAY):
            day = range(first, min(first + _DAY, end + 1))
            if self._offset(day[-1]) != offset:
                return day[bisect_left(day, True, key=lambda each: self._offset(each) != offset)]
        return None

    def _is_repeated(self, moment: int) -> bool:
        """Whether the clocks were set back, and have shown this time already."""
        earlier = self._offset(moment - _DAY)
        set_back = earlier - self._offset(moment)
        return set_back > 0 and self._offset(moment - set_back) == earlier


def zone_of(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    if not isinstance(tz, str):
        raise TypeError(f"tz must be a name such as 'Europe/Berlin', not {tz!r}")
    try:
        return UTC if tz == "UTC" else load("zoneinfo").ZoneInfo(tz)
    except (LookupError, ValueError, OSError):
        raise ValueError(
            f"{tz!r} is not a known time zone: give a name such as 'Europe/Berlin', and where the "
            "system has no zones, pip install tzdata"
        ) from None


class _OpenJob(msgspec.Struct, array_like=True):
    """An entry in a schedule's list."""

    name: str
    position: int | None = None
    """None until it is stored."""
    started: int = 0
    """The last attempt that got past the task's limits."""


class Interval(NamedTuple):
    """A tick `every` so many seconds after `since`."""

    since: float
    every: float

    def after(self, moment: float) -> float:
        tick = self.since + ((moment - self.since) // self.every + 1) * self.every
        return tick if tick > moment else tick + self.every


class Marks(Protocol):
    """Where a schedule's two marks are kept."""

    def read(self, name: str) -> str | None: ...
    def swap(self, name: str, old: str | None, new: str) -> bool: ...


class Ticks:
    """Makes a job of `call()` at each tick."""

    def __init__(
        self, name: str, queue: str, timetable: Timetable | Interval, call: Callable[[], Call]
    ) -> None:
        self.name, self.timetable = name, timetable
        self._queue, self._call = queue, call
        # A job in a queue that the task has left may never run, and must not hold up the others.
        self._list_name = f"{name} in {queue}"
        self._is_limited = False

    def fire(self, store: JobStore, marks: Marks | None = None) -> float:
        """Deal with the ticks that have come since the mark, and return when the next comes."""
        marks, now = marks or store.backend.marks, store.now()
        while True:
            # In this order, so that the list is never of a later tick than the mark leads to.
            listed, mark = marks.read(self._list_name), marks.read(self.name)
            jobs = _decode(listed)
            if mark is None or float(mark) >= now + _CLOCK_SKEW:
                # By a clock that was fast, a listed job's retry may be years away.
                if not jobs or self._replace(marks, listed, []):
                    marks.swap(self.name, mark, repr(now))
            elif jobs and jobs[-1].position is None:
                jobs[-1].position = self._enqueue(store, jobs[-1].name)
                self._replace(marks, listed, jobs)
            elif (tick := self.timetable.after(float(mark))) > now:
                return tick
            elif (with_tick := self._with_job_for(tick, jobs, store)) is not None:
                self._replace(marks, listed, with_tick)
            else:
                marks.swap(self.name, mark, repr(now))

    def _with_job_for(
        self, tick: float, jobs: list[_OpenJob], store: JobStore
    ) -> list[_OpenJob] | None:
        """The list with a new job and without those that have ended, or None if none is needed."""
        # Whoever read the same mark makes the same name, and a name runs once.
        name = ids.name_for(tick, f"{self.name}{tick % 1 or ''}".encode())
        if any(job.name == name for job in jobs):
            return None
        running = []
        for job in jobs:
            assert job.position is not None
            progress = store.queue(self._queue)._inner.progress(job.position)
            if progress is None or progress.state in ("settled", "dead"):
                continue
            if store.ref_at(self._queue, job.position) != job.name:
                continue  # The queue was restored or made anew, and this is another job.
            if progress.state != "held" or (self._is_limited and job.started != progress.attempts):
                return None
            running.append(job)
        return [*running, _OpenJob(name)]

    def _enqueue(self, store: JobStore, name: str) -> int:
        marks = store.backend.marks
        if marks.read(TICKS_MARK) is None:
            marks.swap(TICKS_MARK, None, str(ids.moment_of(name)))
        [position] = store.queue(self._queue).enqueue_many([self._call().item(name)])
        return marks.bind(self._queue, {name: position})[name]

    def _replace(self, marks: Marks, listed: str | None, jobs: list[_OpenJob]) -> bool:
        return marks.swap(self._list_name, listed, msgspec.json.encode(jobs).decode())


class Schedule(Ticks):
    """One that `Tasks.cron` declares."""

    def __init__(self, task: TaskDefinition, timetable: Timetable) -> None:
        name = f"cron {task.name} {timetable}"
        super().__init__(name, task.queue, timetable, partial(call_of, task, (), {}))
        self.task, self._is_limited = task, task.is_limited
        self.declared = Declared(name, task.name, task.queue, timetable.line, timetable.zone_name)

    def note_start(self, job: RunningJob) -> None:
        """A worker also holds a job while it checks its limits, so "held" is not yet "started"."""
        if not self._is_limited:
            return
        store, name = job.store, job.stored_headers.get(NAME_HEADER)
        while name is not None:
            jobs = _decode(listed := store.backend.marks.read(self._list_name))
            if (own := next((each for each in jobs if each.name == name), None)) is None:
                return
            own.started = job.attempt
            if self._replace(store.backend.marks, listed, jobs):
                return


def call_of(task: TaskDefinition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    body, headers = task.signature.encode_call(args, kwargs)
    return Call(headers | {TASK_HEADER: task.name}, None, None, None, body, task.priority)


def _decode(listed: str | None) -> list[_OpenJob]:
    return msgspec.json.decode(listed, type=list[_OpenJob]) if listed else []
