"""Cron schedules. Each has a mark: the moment up to which its ticks have been enqueued."""

from __future__ import annotations

from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from stowq._errors import missing_extra
from stowq.tasks import _ids
from stowq.tasks._storage import NAME_HEADER, TASK_HEADER, Storage

try:
    from cronsim import CronSim, CronSimError
except ModuleNotFoundError as error:
    raise missing_extra("cron", "A cron schedule") from error

if TYPE_CHECKING:
    from stowq.tasks._task import Task

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# A mark that is further ahead comes from a clock that has since been mended, and starts anew.
_CLOCK_SKEW = 3600


class Timetable:
    """A cron line in a time zone."""

    def __init__(self, line: str, tz: str | tzinfo) -> None:
        if not isinstance(line, str):
            raise TypeError("cron needs a line of text, as in @app.cron('0 3 * * *')")
        self._line = " ".join(_NICKNAMES.get(line.strip().lower(), line).split())
        self._zone = _zone(tz)
        try:
            self.after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"{line!r} is not a cron line ({str(error) or 'it never comes'}): give minute, "
                "hour, day of month, month and day of week, as in '0 3 * * *', or such as '@daily'"
            ) from None

    def after(self, moment: float) -> float:
        """The first tick later than `moment`. Both are Unix times."""
        ticks = CronSim(self._line, datetime.fromtimestamp(moment, self._zone))
        # From inside an hour that repeats, cronsim can answer with that hour's first round.
        return next(tick.timestamp() for tick in ticks if tick.timestamp() > moment)

    def __str__(self) -> str:
        return f"{self._line} {self._zone}"


class Schedule:
    def __init__(self, task: Task[..., Any], timetable: Timetable) -> None:
        self.task = task
        self.name = f"cron {task.name} {timetable}"
        self._timetable = timetable

    def fire(self, storage: Storage) -> float:
        """Enqueue one job if any tick has come since the mark, and return when the next comes."""
        marks, now = storage.store.marks, storage.now()
        while True:
            mark = marks.read(self.name)
            if mark is not None and float(mark) < now + _CLOCK_SKEW:
                tick = self._timetable.after(float(mark))
                if tick > now:
                    return tick
                self._enqueue(storage, tick)
            marks.swap(self.name, mark, repr(now))

    def _enqueue(self, storage: Storage, tick: float) -> None:
        # Whoever read the same mark makes the same name, and a name runs once.
        name, task = _ids.name_for(tick, self.name.encode()), self.task
        position = storage.queue(task.queue).enqueue(
            task._signature.encode_call((), {})[0],
            headers={TASK_HEADER: task.name, NAME_HEADER: name},
            dedup_id=name,
        )
        storage.store.marks.bind(task.queue, {name: position})


def _zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    if not isinstance(tz, str):
        raise TypeError(f"tz must be a name such as 'Europe/Berlin', not {tz!r}")
    try:
        return UTC if tz == "UTC" else ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"{tz!r} is not a known time zone: give a name such as 'Europe/Berlin', and where the "
            "system has no zones, pip install tzdata"
        ) from None
