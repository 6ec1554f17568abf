import itertools
import os
import signal
import time

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import current_job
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


def test_a_rate_limited_backlog_does_not_hold_up_other_tasks(app, trail):
    limited = app.task(name="limited", rate_limit="2/h")(lambda: trail.note("limited"))
    free = app.task(name="free")(lambda: trail.note("free"))
    jobs = limited.enqueue_many([()] * 50)
    with app.worker():
        free.enqueue().result(DEADLINE)
    with app.worker():  # the limit outlasts a restart
        limited.enqueue()
        free.enqueue().result(DEADLINE)
    assert trail.notes == ["limited", "limited", "free", "free"]
    assert jobs[-1].state == "scheduled"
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


def test_a_dead_process_frees_its_slot(app):
    @app.task(concurrency=1, retry=stowq.Retry(attempts=2))
    def dies_once() -> int:
        if current_job().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return current_job().attempt

    with app.worker():
        assert dies_once.enqueue().result(DEADLINE) == 2


def test_a_burst_waits_for_the_jobs_that_a_limit_put_off(app):
    jobs = app.task(name="call", rate_limit="4/0.1s")(lambda: None).enqueue_many([()] * 12)
    with app.worker(burst=True):
        pass
    assert {job.state for job in jobs} == {"succeeded"}


def test_a_burst_waits_for_a_job_that_its_last_look_put_off(app, trail, monkeypatch):
    task = app.task(name="limited", concurrency=1)(lambda: trail.note("ran"))
    limits = type(app._store.backend.limits)
    take_slot, is_over = limits.take_slot, executor.Executor._burst_is_over
    refusals, arrivals = [None], [()]
    monkeypatch.setattr(
        limits, "take_slot", lambda *a: refusals.pop() if refusals else take_slot(*a)
    )

    def job_comes():
        while arrivals:
            task.enqueue(*arrivals.pop())

    monkeypatch.setattr(executor, "_BURST_POLLS", 0)
    monkeypatch.setattr(
        executor.Executor, "_burst_is_over", lambda self, _: is_over(self, job_comes)
    )
    with app.worker(burst=True):
        pass
    assert trail.notes == ["ran"]


def test_jobs_that_are_put_off_do_not_starve_others_where_the_store_is_slow(app, monkeypatch):
    def never_free(*args):
        time.sleep(0.01)

    monkeypatch.setattr(type(app._store.backend.limits), "take_slot", never_free)
    app.task(name="limited", concurrency=1)(lambda: None).enqueue_many([()] * 20)
    job = app.task(name="free")(lambda: "ran").enqueue()
    with app.worker():
        assert job.result(DEADLINE) == "ran"
