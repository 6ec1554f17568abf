import time

from rig.waiting import eventually
from stowq.tasks import current_job


def test_each_tick_runs_once_however_many_workers_there_are(app, trail):
    @app.cron("* * * * * *")
    def every_second():
        trail.note(current_job().id)

    begun = time.time()
    with app.worker(processes=2), app.worker(processes=2):
        trail.wait_for(2)
    ids = trail.notes
    assert len(set(ids)) == len(ids) <= int(time.time()) - int(begun)
    assert app.job(ids[0]).state == "succeeded"


def test_a_schedule_that_missed_many_ticks_runs_once(app, trail, monkeypatch):
    app.cron("0 0 1 1 *", name="yearly")(lambda: trail.note("ran"))
    with monkeypatch.context() as years_ago:
        years_ago.setattr(app._store, "now", lambda: time.time() - 5 * 365 * 86_400)
        with app.worker(burst=True):
            pass
    assert trail.notes == []
    for _ in range(2):
        with app.worker(processes=3, burst=True):
            pass
        assert eventually(lambda: trail.notes) == ["ran"]


def test_a_schedule_goes_on_once_a_clock_that_was_years_fast_is_mended(app, trail, monkeypatch):
    app.cron("* * * * * *", name="often")(lambda: trail.note("ran"))
    with monkeypatch.context() as wrong_clock:
        wrong_clock.setattr(app._store, "now", lambda: time.time() + 5 * 365 * 86_400)
        with app.worker(burst=True):
            pass
    with app.worker():
        trail.wait_for(1)
