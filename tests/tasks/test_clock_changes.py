from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

import pytest

NEW_YORK = ZoneInfo("America/New_York")
SPRING = datetime(2027, 3, 13, tzinfo=UTC)  # on the 14th, 02:00 becomes 03:00, at 07:00 UTC
AUTUMN = datetime(2027, 11, 6, tzinfo=UTC)  # on the 7th, 02:00 becomes 01:00, at 06:00 UTC


class OneOffset(tzinfo):
    """New York as pytz has it: each instance has one offset, and only `fromutc` picks another."""

    def __init__(self, offset=timedelta(hours=-5)):
        self._offset = offset

    def utcoffset(self, moment):
        return self._offset

    def fromutc(self, moment):
        offset = moment.replace(tzinfo=UTC).astimezone(NEW_YORK).utcoffset()
        return (moment + offset).replace(tzinfo=OneOffset(offset))


def ticks(app, line, tz, start, hours):
    found = []
    app.cron(line, tz=tz, name="tick")(lambda: found.append(f"{test.now:%d %H:%M:%S}"))
    with app.testing(now=start) as test:
        test.run_for(timedelta(hours=hours))
    return [tick.removesuffix(":00") for tick in found]


@pytest.mark.parametrize("tz", ["America/New_York", NEW_YORK, OneOffset()], ids=type)
@pytest.mark.parametrize(
    ("line", "start", "expected"),
    [
        ("30 1 * * *", AUTUMN, ["06 05:30", "07 05:30", "08 06:30"]),
        ("0 30 1 * * *", AUTUMN, ["06 05:30", "07 05:30", "08 06:30"]),
        ("*/30 30 1 7 * *", AUTUMN, ["07 05:30", "07 05:30:30"]),
        ("30 2 * * *", SPRING, ["13 07:30", "14 07:00", "15 06:30"]),
        ("15 30 2 * * *", SPRING, ["13 07:30:15", "14 07:00", "15 06:30:15"]),
        ("0 0,30 2,3 14 * *", SPRING, ["14 07:00", "14 07:30"]),
        ("0 */30 1 7 * *", AUTUMN, ["07 05:00", "07 05:30", "07 06:00", "07 06:30"]),
        ("0 */30 1-3 14 * *", SPRING, ["14 06:00", "14 06:30", "14 07:00", "14 07:30"]),
        ("@daily", SPRING, ["13 05:00", "14 05:00", "15 04:00"]),
    ],
)
def test_the_rules_hold_however_the_line_and_the_zone_are_given(app, tz, line, start, expected):
    assert ticks(app, line, tz, start, 72) == expected


@pytest.mark.parametrize(
    ("line", "tz", "day", "expected"),
    [
        # Here the clocks skip midnight, from 00:00 to 01:00.
        ("0 0 0 * * *", "America/Havana", (2027, 3, 13), ["13 05:00", "14 05:00"]),
        # Here they skip half an hour, from 02:00 to 02:30.
        ("0 15 2 * * *", "Australia/Lord_Howe", (2027, 10, 2), ["02 15:30", "03 15:15"]),
        ("*/30 3 3 * *", "Australia/Lord_Howe", (2027, 10, 2), ["02 16:00", "02 16:30"]),
    ],
)
def test_unusual_changes_follow_the_same_rules(app, line, tz, day, expected):
    assert ticks(app, line, tz, datetime(*day, tzinfo=UTC), 48) == expected


def test_workers_agree_on_a_zone_that_has_no_name(app):
    task = app.task(name="tick")(lambda: None)
    for zone in [OneOffset(), OneOffset()]:
        app.cron("@daily", tz=zone)(task)
    with app.testing(now=SPRING) as test:
        assert test.run_for(timedelta(days=1)) == 1
