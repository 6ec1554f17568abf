from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import stowq

BERLIN = ZoneInfo("Europe/Berlin")
SPRING = datetime(2030, 3, 30, 12, tzinfo=UTC)  # the next night skips 02:00 to 03:00
AUTUMN = datetime(2030, 10, 26, 12, tzinfo=UTC)  # the next night has 02:00 to 03:00 twice


def ticks(app, line, start, hours, tz="Europe/Berlin"):
    found = []
    app.cron(line, tz=tz, name="tick")(lambda: found.append(test.now.astimezone(BERLIN)))
    with app.testing(now=start) as test:
        test.run_for(timedelta(hours=hours))
    return [f"{tick:%d %H:%M %Z}" for tick in found]


def test_a_time_that_the_clocks_skip_runs_right_after_the_gap(app):
    assert ticks(app, "30 2 * * *", SPRING, 48) == ["31 03:00 CEST", "01 02:30 CEST"]


def test_a_time_that_the_clocks_repeat_runs_once(app):
    assert ticks(app, "30 2 * * *", AUTUMN, 48) == ["27 02:30 CEST", "28 02:30 CET"]


def test_a_start_inside_the_repeated_hour_does_not_run_its_first_round(app):
    inside = datetime(2030, 10, 27, 2, 10, fold=1, tzinfo=BERLIN)
    assert ticks(app, "30 2 * * *", inside, 25) == ["28 02:30 CET"]


@pytest.mark.parametrize("start", [SPRING, AUTUMN])
def test_an_hourly_schedule_runs_each_real_hour(app, start):
    found = ticks(app, "@hourly", start, 24)
    assert len(found) == len(set(found)) == 24


def test_the_default_zone_is_utc_and_nicknames_work(app):
    assert ticks(app, " @Daily ", SPRING, 24, tz="UTC") == ["31 01:00 CET"]


def test_a_jump_of_the_clock_runs_a_schedule_once(app):
    runs = []
    app.cron("*/5 * * * *", name="often")(lambda: runs.append(test.now))
    with app.testing(now=SPRING) as test:
        assert test.drain() == 0
        test.advance(timedelta(days=3, seconds=1))
        assert (test.drain(), test.drain()) == (1, 0)
        test.advance(299)
        assert test.drain() == 1
    assert runs[-1] == SPRING + timedelta(days=3, minutes=5)


def test_a_limited_schedule_has_one_job_waiting_and_runs_at_its_limit_for_days(app):
    app.cron("*/10 * * * *", name="often", rate_limit="1/h")(lambda: None)
    with app.testing(now=SPRING) as test:
        for _ in range(3):
            assert test.run_for(timedelta(days=1)) == 24
            assert len(test.pending()) == 1


def test_a_failing_schedule_has_one_job_waiting_and_goes_on_after_the_outage(app):
    runs = []

    @app.cron("*/10 * * * *", retry=stowq.Retry(delays=[3600, 3600]))
    def poll():
        if test.now < SPRING + timedelta(days=1):
            raise ConnectionError
        runs.append(test.now)

    with app.testing(now=SPRING) as test:
        for _ in range(26):
            test.run_for(3600)
            assert len(test.pending()) <= 1
        runs.clear()
        test.run_for(timedelta(days=1))
    assert len(runs) == 24 * 6


def test_a_schedule_goes_on_after_its_waiting_job_is_cancelled(app):
    app.cron("@hourly", name="hourly")(lambda: None)
    with app.testing(now=SPRING) as test:
        for _ in range(3):
            test.advance(3600)
            [job] = test.pending()
        assert job.cancel()
        assert test.run_for(7200) == 2


def test_schedules_stack_and_the_task_can_still_be_enqueued(app):
    @app.cron("0 13 * * *")
    @app.cron("0 14 * * *", queue="reports")
    def report():
        pass

    with app.testing(now=SPRING) as test:
        assert report.enqueue().queue == "reports"
        assert test.run_for(timedelta(days=1)) == 3


@pytest.mark.parametrize("line", ["", "* * *", "61 * * * *", "0 0 30 2 *", "@reboot", "daily"])
def test_a_bad_line_is_refused_with_an_example(app, line):
    with pytest.raises(ValueError, match=r"is not a cron line.*'0 3 \* \* \*'"):
        app.cron(line)


@pytest.mark.parametrize("tz", ["Europe/Berln", "", "Europe", "../etc/passwd"])
def test_a_bad_zone_is_refused(app, tz):
    with pytest.raises(ValueError, match="not a known time zone"):
        app.cron("@daily", tz=tz)


def test_a_function_that_needs_arguments_is_refused(app):
    with pytest.raises(TypeError, match="cron gives report no arguments"):
        app.cron("@daily", name="report")(lambda day: None)


def test_a_missing_library_names_the_extra(children):
    child = children.python(
        "import sys, stowq; sys.modules['cronsim'] = None; stowq.Tasks('t').cron('@daily')"
    )
    assert child.wait() == 1
    assert "the 'cron' extra: pip install " in child.stderr
