import itertools
import os
import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobCancelled, current_job
from stowq.tasks._worker import executor


def test_a_rate_limit_holds_over_all_workers(app, trail):
    task = app.task(name="call", rate_limit="5/0.2s")(lambda: None)
    begun = time.time()
    jobs = task.enqueue_many([()] * 21)
    with app.worker(processes=2, concurrency=2), app.worker():
        for job in jobs:
            job.result(DEADLINE)
    # However late any of them was, the first 5n + 1 cannot all have ended within n periods.
    ends = sorted(job.info().finished_at.timestamp() - begun for job in jobs)
    assert all(ends[5 * n] >= 0.2 * n for n in range(5))
    assert {job.attempts for job in jobs} == {1}


def test_a_rate_limited_backlog_does_not_hold_up_other_tasks(app, trail, backend):
    limited = app.task(name="limited", rate_limit="2/h")(lambda: trail.note("limited"))
    free = app.task(name="free")(lambda: trail.note("free"))
    jobs = limited.enqueue_many([()] * 50)
    with app.worker():
        free.enqueue().result(DEADLINE)
    with app.worker():  # the limit outlasts a restart
        limited.enqueue()
        free.enqueue().result(DEADLINE)
    assert trail.notes == ["limited", "limited", "free", "free"]
    assert jobs[-1].state == ("scheduled" if backend == "nats" else "queued")
    assert jobs[-1].cancel()


def test_a_concurrency_limit_holds_over_all_workers(app, trail):
    @app.task(concurrency=2)
    def limited():
        trail.note(+1)
        trail.wait_at_gate()
        time.sleep(0.01)
        trail.note(-1)

    free = app.task(name="free")(lambda: "free")
    jobs = limited.enqueue_many([()] * 20)
    with app.worker(processes=2, concurrency=3), app.worker():
        trail.wait_for(2)
        assert free.enqueue().result(DEADLINE) == "free"
        trail.open_gate()
        for job in jobs:
            job.result(DEADLINE)
    assert max(itertools.accumulate(trail.notes)) == 2
    assert {job.attempts for job in jobs} == {1}


@pytest.mark.linux
def test_a_dead_process_frees_its_slot(app):
    @app.task(concurrency=1, retry=stowq.Retry(attempts=2))
    def dies_once() -> int:
        if current_job().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return current_job().attempt

    with app.worker():
        assert dies_once.enqueue().result(DEADLINE) == 2


def test_a_burst_waits_for_the_jobs_that_a_limit_holds_back(app):
    jobs = app.task(name="call", rate_limit="4/0.1s")(lambda: None).enqueue_many([()] * 12)
    with app.worker(burst=True):
        pass
    assert {job.state for job in jobs} == {"succeeded"}


def test_a_burst_waits_for_a_job_that_is_refused_at_its_last_look(app, trail, monkeypatch):
    task = app.task(name="limited", rate_limit="1/0.5s")(lambda: trail.note("ran"))
    task.enqueue()
    queue, arrivals = type(app._store.queue("default")), [()]
    stats = queue.stats

    def job_comes(*args, **options):
        before = stats(*args, **options)
        while trail.notes and arrivals:
            task.enqueue(*arrivals.pop())
        return before

    monkeypatch.setattr(executor, "_BURST_POLLS", 0)
    monkeypatch.setattr(queue, "stats", job_comes)
    app.worker(processes=0, burst=True).run()
    assert trail.notes == ["ran", "ran"]


def test_refused_jobs_do_not_starve_others_where_the_store_is_slow(app, monkeypatch):
    def never_free(*args):
        time.sleep(0.01)

    monkeypatch.setattr("stowq.nats._tasks.Limits.take_slot", never_free)
    monkeypatch.setattr("stowq.tasks._store.limits.slots.Slots.take", never_free)
    backlog = app.task(name="limited", concurrency=1)(lambda: None).enqueue_many([()] * 20)
    job = app.task(name="free")(lambda: "ran").enqueue()
    with app.worker():
        assert job.result(DEADLINE) == "ran"
    assert "succeeded" not in {each.state for each in backlog}


def test_a_job_expires_behind_a_limit(app):
    task = app.task(name="rare", rate_limit="1/day")(lambda: None)
    with app.worker():
        task.enqueue().result(DEADLINE)
        with pytest.raises(JobCancelled, match="expired"):
            task.using(expires=0.3).enqueue().result(DEADLINE)
    assert app._store.queue("default").stats().expired == 1


def test_a_job_that_expired_while_no_worker_ran_never_starts(app, trail):
    task = app.task(name="note")(lambda text: trail.note(text))
    expires = datetime.now(UTC) + timedelta(seconds=0.2)
    late = task.using(expires=expires).enqueue_many([("late",)] * 3)
    task.using(expires=3600).enqueue("in time")
    eventually(lambda: datetime.now(UTC) > expires)
    app.worker(processes=0, burst=True).run()
    assert ({job.state for job in late}, trail.notes) == ({"cancelled"}, ["in time"])


@pytest.mark.parametrize("limit", [{"tenant_rate_limit": "1/h"}, {"tenant_concurrency": 1}])
def test_tenants_have_limits_of_their_own(app, trail, limit):
    @app.task(**limit)
    def work():
        trail.note("started")
        trail.wait_at_gate()

    free = app.task(name="free")(lambda: None)
    jobs = [work.using(tenant=tenant).enqueue() for tenant in ("a", "a", "b")]
    with app.worker(processes=2, concurrency=2):
        trail.wait_for(2)
        free.enqueue().result(DEADLINE)
        assert [job.state for job in jobs] == ["running", "queued", "running"]
        trail.open_gate()
