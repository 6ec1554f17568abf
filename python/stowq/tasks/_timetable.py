"""The ticks of a cron line in a time zone.

cronsim is only asked about a clock that never changes. Its own rules for zones differ between lines
of five fields and of six, and hold only for some kinds of `tzinfo`.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from stowq._errors import missing_extra

try:
    from cronsim import CronSim, CronSimError
except ModuleNotFoundError as error:
    raise missing_extra("cron", "A cron schedule") from error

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
    """A cron line in a time zone."""

    def __init__(self, line: str, tz: str | tzinfo) -> None:
        if not isinstance(line, str):
            raise TypeError("cron needs a line of text, as in @app.cron('0 3 * * *')")
        self._line = " ".join(_NICKNAMES.get(line.strip().lower(), line).split())
        self._zone = _zone(tz)
        minute_and_hour = self._line.split()[-5:-3]
        self._follows_real_time = any(field.startswith("*") for field in minute_and_hour)
        try:
            self.after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"{line!r} is not a cron line ({str(error) or 'it never comes'}): give minute, "
                "hour, day of month, month and day of week, as in '0 3 * * *', or such as '@daily'"
            ) from None

    def after(self, moment: float) -> float:
        """The first tick later than `moment`. Both are Unix times."""
        start, offset = math.floor(moment) + 1, self._offset(math.floor(moment))
        while True:
            before = datetime.fromtimestamp(start + offset - 1, UTC)
            tick = int(next(CronSim(self._line, before)).timestamp()) - offset
            if (change := self._first_change(start, tick, offset)) is not None:
                jump = self._offset(change) - offset
                if tick < change + jump and not self._follows_real_time:
                    return float(change)  # the clocks skip it
                start, offset = change, offset + jump
            elif self._follows_real_time or not self._is_second_round(tick):
                return float(tick)
            else:
                start = tick + 1

    def __str__(self) -> str:
        zone = str(self._zone)
        if " at 0x" in zone:  # an address, on which no two workers would agree
            seasons = (datetime(2000, month, 1, tzinfo=UTC).timestamp() for month in (1, 7))
            zone = f"{type(self._zone).__name__}{[self._offset(int(each)) for each in seasons]}"
        return f"{self._line} {zone}"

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

    def _is_second_round(self, moment: int) -> bool:
        """Whether the clocks were set back, and have shown this time already."""
        earlier = self._offset(moment - _DAY)
        set_back = earlier - self._offset(moment)
        return set_back > 0 and self._offset(moment - set_back) == earlier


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
