"""Backlogs behind a limit, mostly over hours and days of the test clock."""

import pytest

from rig.shell import sh
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def limited(app):
    """Makes a task with a rate limit. Its `starts` are seconds on the test clock."""
    with app.testing() as test:
        begun = test.now

        def make(rate, queue="default"):
            def start():
                task.starts.append((test.now - begun).total_seconds())

            task = app.task(name="limited", rate_limit=rate, queue=queue)(start)
            task.starts, task.test = [], test
            return task

        yield make


@pytest.mark.parametrize(
    ("rate", "count", "period", "jobs"),
    [
        ("1/2s", 1, 2, 700),
        ("30/m", 30, 60, 900),
        ("1/m", 1, 60, 100),
        ("100/h", 100, 3600, 500),
        ("50/day", 50, 86_400, 300),
    ],
)
def test_a_long_backlog_runs_at_its_limit_and_never_above(limited, rate, count, period, jobs):
    task = limited(rate)
    task.enqueue_many([()] * jobs)
    assert task.test.run_for(jobs / count * period) == jobs
    spans = [late - early for early, late in zip(task.starts, task.starts[count:], strict=False)]
    assert min(spans) >= period


def test_new_jobs_do_not_wait_behind_cancelled_ones(limited):
    task = limited("5/s")
    backlog = task.enqueue_many([()] * 600)
    assert task.test.drain() == 5
    assert sum(job.cancel() for job in backlog) == 595
    task.enqueue_many([()] * 100)
    assert task.test.run_for(20.5) == 100


def test_a_backlog_keeps_its_pace_when_most_of_it_is_cancelled(limited):
    task = limited("1/s")
    backlog = task.enqueue_many([()] * 500)
    task.test.drain()
    for number, job in enumerate(backlog):
        if number % 5:
            job.cancel()
    assert task.test.run_for(102) == 99


def test_a_job_in_another_queue_does_not_wait_for_the_backlog(app, limited):
    task = limited("1/s")
    app.task(name="other", queue="urgent")(lambda: None)
    task.enqueue_many([()] * 500)
    task.test.drain()
    job = task.using(queue="urgent").enqueue()
    task.test.run_for(3)
    assert job.state == "succeeded"


def test_new_jobs_do_not_wait_for_a_slot_behind_cancelled_ones(app, location, trail):
    task = app.task(name="limited", concurrency=1)(lambda: trail.wait_at_gate())
    backlog = task.enqueue_many([()] * 12_000)
    with app.worker(concurrency=2):
        eventually(lambda: backlog[-1].state == "scheduled")
        sh("cancel", location, "--all", "--yes")
        jobs = task.enqueue_many([()] * 5)
        eventually(lambda: jobs[-1].state == "scheduled")
        trail.open_gate()
        for job in jobs:
            job.result(DEADLINE)
