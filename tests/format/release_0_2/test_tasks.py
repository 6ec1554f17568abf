import pytest

from format.release_0_2 import apps
from rig.waiting import DEADLINE, eventually

in_a_directory = pytest.mark.parametrize("stored", ["directory"], indirect=True)


@pytest.fixture
def shop(stored):
    """The application on the stored tasks. Its `jobs` are found by the ids that 0.2 handed out."""
    location, facts = stored("tasks")
    shop = apps.shop(location)
    shop.jobs = {name: shop.app.job(id) for name, id in facts["jobs"].items()}
    yield shop
    shop.app.close()


def working(shop):
    return shop.app.worker(processes=0, concurrency=1)


def test_jobs_names_and_schedules_are_as_they_were_left(shop):
    app, jobs = shop.app, shop.jobs
    states = {"low": "queued", "far": "scheduled", "blocked": "blocked", "dead": "dead"}
    assert {name: jobs[name].state for name in states} == states
    high = jobs["high"].info()
    assert (high.priority, high.expires_at.year, high.arguments) == (50, 2120, {"text": "high"})
    assert [failure.error for failure in jobs["dead"].failures] == ["GiveUp: no such address"]
    assert app.job(name="first").result(0) == "succeeded"
    assert shop.note.using(job_name="second").enqueue("again") == jobs["named"]
    assert shop.note.using(unique="only one").enqueue("again") == jobs["unique"]
    assert {each.name: (each.every, each.cron, each.tz) for each in app.schedules()} == {
        "daily": (apps.DAY, None, "UTC"),
        "leap": (None, "0 3 29 2 *", "Europe/Berlin"),
    }


def test_work_goes_on_by_priority_and_repeats_no_step(shop):
    jobs, ticks = shop.jobs, {"daily", "leap"}
    assert jobs["dead"].retry()
    with working(shop):
        assert jobs["blocked"].result(DEADLINE) == ["succeeded", "charged once", "low"]
        eventually(lambda: {"alert", *ticks} <= set(shop.calls))
    tenants = ["ada1", "lin1", "ada2"] if "ada1" in jobs else []
    ran = [text for text in shop.calls if text not in {"alert", *ticks}]
    assert ran == ["high", *tenants, "named", "unique", "low"]
    assert (jobs["expired"].state, jobs["far"].state) == ("cancelled", "scheduled")


@in_a_directory
def test_a_job_whose_worker_was_killed_keeps_its_step_and_progress(shop):
    job = shop.jobs["killed"]
    progress = job.info().progress
    assert (progress.done, progress.total, progress.note) == (1, 2, "charged")
    with working(shop):
        assert (job.result(DEADLINE), job.attempts) == ("charged once", 2)


def test_a_rate_limit_still_counts_the_old_starts(shop):
    """Three of its four starts are spent, and in a directory both of ada's."""
    tenants = ["ada", "bo", "cy"] if "ada1" in shop.jobs else [None] * 3
    limited = [shop.rare.using(tenant=tenant).enqueue("rare") for tenant in tenants]
    with working(shop):
        shop.jobs["low"].result(DEADLINE)
    started = [job for job in limited if job.state == "succeeded"]
    assert [job.info().tenant != "ada" for job in started] == [True]
