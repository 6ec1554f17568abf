"""A schedule has at most one job waiting. A burst worker on a false clock sees one tick."""

import os
import signal
import time

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import current_job

DAY = 86_400


def jobs_stored(app):
    return app._store.queue("scheduled").stats().enqueued


@pytest.fixture
def on_day(make_app):
    """Makes the application as it is on one day of the last month."""
    first = (time.time() // DAY - 30) * DAY + 60

    def make(day):
        app = make_app()
        app.cron("@daily", name="tick", queue="scheduled")(lambda: None)
        app._store.now = lambda: first + day * DAY
        return app

    return make


def keep_schedule(app, processes=2):
    """Runs a worker that does not serve the schedule's queue."""
    with app.worker(queues=["default"], processes=processes, burst=True):
        pass


def test_ticks_add_no_job_while_one_waits_and_go_on_once_it_has_run(on_day):
    for day in range(4):
        keep_schedule(app := on_day(day))
    assert jobs_stored(app) == 1
    with app.worker(burst=True):
        pass
    assert jobs_stored(app) == 1
    keep_schedule(on_day(4))
    assert jobs_stored(app) == 2


@pytest.mark.linux
@pytest.mark.parametrize("writes", range(1, 5))
def test_a_kill_after_any_write_neither_doubles_a_job_nor_ends_the_schedule(on_day, writes):
    keep_schedule(on_day(0), processes=1)
    dying = on_day(1)

    @dying.on_startup
    def die_after_some_writes():
        marks, done = dying._store.backend.marks, []

        def counted(write):
            def call(*args):
                done.append(write(*args))
                if len(done) == writes:
                    os.kill(os.getpid(), signal.SIGKILL)
                return done[-1]

            return call

        marks.swap, marks.bind = counted(marks.swap), counted(marks.bind)

    with pytest.raises(stowq.tasks.WorkerFailed):
        keep_schedule(dying, processes=1)
    for day in (2, 3):
        keep_schedule(app := on_day(day), processes=1)
    assert jobs_stored(app) == 1
    app._store.queue("scheduled").reader().recv(timeout=DEADLINE).ack()
    keep_schedule(on_day(4), processes=1)
    assert jobs_stored(app) == 2


def test_one_job_waits_behind_a_slow_run(app, trail):
    @app.cron("* * * * * *", concurrency=1, queue="scheduled")
    def slow():
        trail.note("slow")
        trail.wait_at_gate()

    app.cron("* * * * * *", name="clock")(lambda: trail.note("tick"))
    with app.worker(concurrency=2), app.worker(concurrency=2):
        eventually(lambda: jobs_stored(app) >= 2)
        trail.wait_for(len(trail.notes) + 3)
        stored = jobs_stored(app)
        trail.open_gate()
        assert stored == 2
        eventually(lambda: trail.notes.count("slow") >= 3)


@pytest.mark.parametrize("limit", [{}, {"concurrency": 2}], ids=["unlimited", "limited"])
def test_the_next_run_starts_beside_one_that_has_not_ended(app, trail, limit):
    @app.cron("* * * * * *", **limit)
    def slow():
        trail.note(current_job().id)
        trail.wait_at_gate()

    with app.worker(concurrency=2):
        ids = trail.wait_for(2)
        states = [app.job(each).state for each in ids]
        trail.open_gate()
    assert states == ["running", "running"]
