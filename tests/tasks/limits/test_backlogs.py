"""Backlogs behind a limit, mostly over hours and days of the test clock."""

from datetime import UTC, datetime

import pytest

from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from stowq.tasks._store.limits.gate import Gate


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


def test_a_backlog_runs_in_order_and_at_the_very_moment_of_each_turn(app):
    with app.testing(now=datetime(2030, 1, 1, 0, 0, 0, 123_457, UTC)) as test:
        starts, begun = [], test.now

        @app.task(rate_limit="3/0.7s")
        def start(number: int):
            starts.append((number, round((test.now - begun).total_seconds(), 3)))

        start.enqueue_many((number,) for number in range(300))
        test.run_for(70)
    assert starts == [(number, round(number // 3 * 0.7, 3)) for number in range(300)]


def test_a_backlog_is_queued_and_fails_the_health_check(app, location):
    jobs = app.task(name="mail", rate_limit="1/h")(lambda: None).enqueue_many([()] * 500)
    free = app.task(name="free")(lambda: None)
    with app.worker():
        free.enqueue().result(DEADLINE)
        assert {(job.state, job.attempts) for job in jobs[1:]} == {("queued", 0)}
        sh("stats", location, "--check", "--max-depth", "500")
        sh("stats", location, "--check", "--max-depth", "100", status=3)
        sh("stats", location, "--check", "--max-age", "0.001s", status=3)


@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit", "unknown"])
def test_a_backlog_costs_no_write_and_no_question_while_it_waits(app, make_app, limit, monkeypatch):
    owner, options = (make_app(), {}) if limit == "unknown" else (app, {limit: "1/day"})
    owner.task(name="waits", **options)(lambda: None).enqueue_many([()] * 2000)
    free = app.task(name="free")(lambda: None)
    offers, answer = [], Gate._answer
    monkeypatch.setattr(Gate, "_answer", lambda *args: offers.append(1) or answer(*args))
    with app.worker(processes=0):
        for _ in range(20):
            free.enqueue().result(DEADLINE)
    stats = app._store.queue("default").stats()
    assert (stats.ready, stats.delayed) == (2000 - (limit != "unknown"), 0)
    assert len(offers) <= 3


def test_jobs_expire_behind_a_limit_with_nobody_asking_for_them(app):
    with app.testing() as test:
        task = app.task(name="rare", rate_limit="1/day")(lambda: None)
        task.using(expires=60).enqueue_many([()] * 2500)
        last = task.enqueue()
        assert test.run_for(61) == 1
        assert app._store.backend.results.get("default", 2499)
        assert app._store.queue("default").stats().expired == 2499
        assert (test.run_for(86_400), last.state) == (1, "succeeded")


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
    backlog = task.enqueue_many([()] * 2000)
    with app.worker(concurrency=2):
        eventually(lambda: backlog[0].state == "running")
        sh("cancel", location, "--all", "--yes")
        jobs = task.enqueue_many([()] * 5)
        trail.open_gate()
        for job in jobs:
            job.result(DEADLINE)
