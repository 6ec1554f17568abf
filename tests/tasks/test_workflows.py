"""Workflows over days of the test clock, with the outbox, in backups, and at size."""

import json
import os
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest

import stowq
from rig.shell import sh
from rig.waiting import DEADLINE
from stowq import _native
from stowq._admin import backups
from stowq.tasks import GiveUp, JobCancelled, current_job
from stowq.tasks._store import database

HOUR, DAY = 3600, 86_400


def declare(app):
    echo = app.task(name="echo")(lambda value: value)
    return echo, app.task(name="add")(lambda: sum(job.result(0) for job in current_job().after))


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


def records(app):
    with closing(sqlite3.connect(Path(app._store.location, "jobs.sqlite3"))) as connection:
        return connection.execute("SELECT count(*) FROM records").fetchone()[0]


def test_a_job_that_is_blocked_for_a_week_still_gets_its_results_and_then_all_goes(app):
    echo, add = declare(app)
    with app.testing() as test:
        early = echo.enqueue(1)
        total = add.using(after=[early, echo.using(delay=7 * DAY).enqueue(2)]).enqueue()
        test.run_for(6 * DAY)
        assert (total.state, early.result()) == ("blocked", 1)
        test.run_for(DAY)
        assert total.result() == 3
        with pytest.raises(stowq.NotFound):
            early.result()
        test.run_for(3 * DAY)
        assert (records(app), app.jobs()) == (0, [])


def test_a_result_that_only_a_waiter_keeps_is_neither_listed_nor_counted_again(app):
    echo, add = declare(app)
    with app.testing() as test:
        early = echo.using(job_name="early").enqueue(1)
        add.using(after=[early, add.using(delay=7 * DAY).enqueue()]).enqueue()
        test.drain()
        assert len(app.jobs(task=echo)) == 1
        for _ in range(3):
            test.run_for(DAY)
            assert (app.jobs(task=echo), app.stats().tasks["echo"].successes) == ([], 1)


def test_a_chain_that_never_ends_keeps_a_bounded_number_of_records(app):
    @app.task
    def link() -> None:
        me = current_job()
        me.progress(me.step("one", int, "1"))
        link.using(after=[me.id], delay=3 * HOUR, job_name=f"after {me.id}").enqueue()

    with app.testing() as test:
        link.enqueue()
        test.run_for(4 * DAY)
        early = records(app)
        assert test.run_for(4 * DAY) == 32
        assert 0 < records(app) <= early


def test_a_blocked_job_expires_on_time_and_its_waiter_hears(app):
    echo, _ = declare(app)
    with app.testing() as test:
        job = echo.using(after=[echo.using(delay=DAY).enqueue(0)], expires=HOUR).enqueue(0)
        alarm = echo.using(after=[job], when="failed").enqueue(0)
        test.run_for(2 * HOUR)
        assert (alarm.info().finished_at - job.info().enqueued_at).total_seconds() == HOUR
        with pytest.raises(JobCancelled, match="expired"):
            job.result()


def test_a_job_that_has_expired_reads_cancelled_before_any_worker_has_seen_it(app):
    echo, _ = declare(app)
    with app.testing() as test:
        queued = echo.using(expires=HOUR).enqueue(0)
        blocked = echo.using(expires=HOUR, after=[echo.enqueue(0)]).enqueue(0)
        test.advance(HOUR - 1)
        assert (queued.state, blocked.state) == ("queued", "blocked")
        test.advance(2)
        assert (queued.state, blocked.state) == ("cancelled", "cancelled")
        assert test.drain() == 1


@pytest.mark.parametrize("limit", [{"max_age": 60}, {"max_items": 1, "overflow": "drop_oldest"}])
def test_a_job_that_its_queues_limit_drops_is_cancelled_and_an_expired_one_is_not(app, limit):
    echo, _ = declare(app)
    with app.testing() as test:
        old = echo.enqueue(0)
        test.run_for(2 * DAY)
        app._store.queue("default").configure(**limit)
        dropped = echo.enqueue(1)
        test.advance(61)
        echo.enqueue(2)
        test.drain()
        assert (dropped.state, "limit" in dropped.info().reason) == ("cancelled", True)
        with pytest.raises(stowq.NotFound):
            old.result()


def test_a_stored_schedule_obeys_the_rules_of_cron(app):
    ticks = []
    tick = app.task(name="tick", priority=5)(
        lambda: ticks.append((test.now.hour, current_job().priority))
    )
    with app.testing(now=datetime(2030, 1, 1, tzinfo=UTC)) as test:
        app.schedule("s", tick, every=2 * HOUR)
        test.run_for(3 * HOUR)
        app.schedule("s", tick, every=2 * HOUR)
        test.run_for(HOUR)
        for _ in range(3):  # Ticks that are missed, or come while its job waits, make one job.
            test.advance(3 * HOUR)
            assert len(test.pending()) == 1
        app.schedule("s", tick, cron="0 16 * * *", tz="Europe/Berlin")
        test.run_for(DAY)
        app.unschedule("s")
        test.run_for(DAY)
        assert ticks == [(2, 5), (4, 5), (13, 5), (15, 5)]
        assert records(app) == 0


def test_a_schedules_jobs_go_with_their_results_and_so_do_their_steps(app):
    ids = []
    tick = app.task(name="tick")(
        lambda: ids.append(current_job().step("id", str, current_job().id))
    )
    with app.testing() as test:
        app.schedule("s", tick, every=6 * HOUR)
        test.run_for(3 * DAY)
        early = records(app)
        test.run_for(3 * DAY)
        assert 0 < records(app) <= early
        with pytest.raises(stowq.NotFound):
            app.job(ids[0])


def test_a_tasks_rate_and_durations_are_counted_once(app):
    @app.task(name="slow")
    def slow(seconds: float) -> None:
        test.advance(seconds)

    with app.testing() as test:
        slow.enqueue_many([(100,), (2,), (0,)])
        test.drain()
        assert app.stats() == app.stats()
        stats = app.stats().tasks["slow"]
        assert (stats.rate, stats.seconds) == (3 / 60, 102)
        assert [stats.durations[bound] for bound in (0.001, 1, 5, 60, 300)] == [1, 1, 2, 2, 3]
        test.run_for(2 * DAY)
        slow.enqueue(0)
        test.run_for(HOUR)
        stats = app.stats().tasks["slow"]
        assert (stats.rate, stats.succeeded, stats.successes) == (0, 1, 4)


def test_jobs_are_listed_by_tenant_before_and_after_they_run(app):
    echo, _ = declare(app)
    with app.testing() as test:
        jobs = [echo.using(tenant="ab"[n % 2], key="k").enqueue(n) for n in range(4)]
        jobs.append(echo.using(tenant="a", after=jobs).enqueue(4))
        for _ in range(2):
            listed = app.jobs(tenant="a")
            assert [each.id for each in listed] == [job.id for job in jobs[::-2]]
            assert (listed[-1].tenant, listed[-1].key) == ("a", "k")
            test.drain()


def test_the_index_can_be_deleted_or_damaged(app, location):
    job = declare(app)[0].enqueue(0)
    for harm in (Path.unlink, lambda path: path.write_bytes(b"?" * 5000)):
        assert [each.id for each in app.jobs()] == [job.id]
        app.close()
        harm(Path(location, "run/index.sqlite3"))
    assert app.stats().tasks["echo"].queued == 1


# The outbox


@pytest.fixture
def with_outbox(make_app, tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "app.db")

    app = make_app(outbox=connect)
    with closing(connect()) as db, app.testing() as test:
        yield app, db, test


def test_names_are_resolved_when_their_rows_are_relayed(with_outbox):
    app, db, test = with_outbox
    echo, add = declare(app)
    first = echo.using(job_name="n").enqueue(1)
    echo.using(outbox=db, job_name="rolled back").enqueue(0)
    db.rollback()
    with db:
        jobs = [echo.using(outbox=db, job_name="n").enqueue(0)]
        jobs += [echo.using(outbox=db, unique="u").enqueue(n) for n in (20, 0)]
        jobs += [echo.using(outbox=db, debounce="d").enqueue(n) for n in (0, 300)]
        jobs.append(echo.using(outbox=db).enqueue(4000))
        total = add.using(outbox=db, after=jobs).enqueue()
    assert test.drain() == 5
    assert (total.result(), app.job(name="n")) == (4641, first)
    assert echo.using(job_name="rolled back").enqueue(5).info().arguments == {"value": 5}
    for _ in range(4):
        test.run_for(DAY)
    assert records(app) == 0


def test_a_job_that_is_cancelled_in_the_outbox_never_runs_and_takes_no_name(with_outbox):
    app, db, test = with_outbox
    echo, add = declare(app)
    with db:
        jobs = [echo.using(outbox=db, **own).enqueue(0) for own in ({"job_name": "n"}, {})]
    waiters = [add.using(after=[job]).enqueue() for job in jobs]
    assert all(job.cancel() for job in jobs)
    assert [job.state for job in jobs + waiters] == ["cancelled"] * 4
    assert test.drain() == 0
    assert echo.using(job_name="n").enqueue(1).state == "queued"


def test_a_row_that_would_close_a_cycle_is_cancelled(with_outbox):
    app, db, test = with_outbox
    echo, _ = declare(app)
    with db:
        row = echo.using(outbox=db, unique="u").enqueue(0)
    holder = echo.using(unique="u", after=[row], when="ended").enqueue(1)
    test.drain()
    assert ("itself" in row.info().reason, holder.result()) == (True, 1)


def test_a_rows_priority_tenant_expiry_and_retries_reach_its_job(with_outbox):
    app, db, test = with_outbox
    task = app.task(name="fail")(lambda: 1 / 0)
    options = {"outbox": db, "priority": 7, "tenant": "t", "retry": stowq.Retry(attempts=1)}
    with db:
        job = task.using(expires=61, **options).enqueue()
    test.advance(60)
    test.drain()
    info = job.info()
    assert (info.state, info.priority, info.tenant) == ("dead", 7, "t")
    assert (info.expires_at - test.now).total_seconds() == 1


# Backups


def back_up_around(happening, location, copy, monkeypatch):
    """`happening` comes after the copy of the queue, and before that of the records."""
    copy_queue = _native.backup
    monkeypatch.setattr(_native, "backup", lambda *args: (copy_queue(*args), happening()))
    backups.backup(location, copy, lambda *progress: None)


def test_a_backup_has_the_blocked_jobs_the_names_and_the_schedules(app, location, tmp_path):
    echo, add = declare(app)
    total = add.using(after=echo.enqueue_many([(1,), (2,)]), job_name="total").enqueue()
    app.schedule("s", echo, every=DAY, args=(0,))
    app.jobs()
    sh("backup", location, tmp_path / "copy")
    assert not (tmp_path / "copy/run").exists()
    with stowq.Tasks(tmp_path / "copy") as restored:
        declare(restored)
        burst(restored)
        assert (restored.job(name="total").result(0), total.state) == (3, "blocked")
        assert restored.schedules() == app.schedules()


def test_workflows_that_go_on_during_a_backup_are_whole_in_the_copy(
    app, location, tmp_path, monkeypatch
):
    def with_parent(app):
        echo, add = declare(app)

        @app.task(name="parent")
        def parent() -> None:
            jobs = [echo.enqueue(10), echo.using(job_name="child").enqueue(20)]
            add.using(after=jobs, job_name="during").enqueue()

        return echo, add, parent

    echo, add, parent = with_parent(app)
    first = add.using(after=[echo.enqueue(1)]).enqueue()
    add.using(after=[first], job_name="before").enqueue()
    parent.enqueue()
    back_up_around(lambda: (burst(app), burst(app)), location, tmp_path / "copy", monkeypatch)
    assert app.job(name="during").result(0) == 30
    with stowq.Tasks(tmp_path / "copy") as restored:
        with_parent(restored)
        burst(restored)
        assert [restored.job(name=name).result(0) for name in ("before", "during")] == [1, 30]


def test_a_parent_that_was_running_at_a_backup_makes_its_children_in_the_copy(
    app, location, tmp_path, monkeypatch, trail
):
    def with_parent(app):
        echo, add = declare(app)

        @app.task(name="parent", retry=stowq.Retry(delays=[0]))
        def parent() -> None:
            trail.note("started")
            trail.wait_at_gate()
            add.using(after=[echo.enqueue(7)], job_name="total").enqueue()

        return parent

    def finish():
        trail.open_gate()
        job.result(DEADLINE)

    job = with_parent(app).using(job_name="parent").enqueue()
    with app.worker(processes=0):
        trail.wait_for(1)
        back_up_around(finish, location, tmp_path / "copy", monkeypatch)
    with stowq.Tasks(tmp_path / "copy") as restored:
        with_parent(restored)
        burst(restored)
        assert restored.job(name="total").result(0) == 7


def test_a_blocked_job_that_runs_and_is_forgotten_during_a_backup_is_in_the_copy(
    app, location, tmp_path, monkeypatch
):
    def run_and_forget():
        burst(app)
        later = app._store.now() + 2 * HOUR
        monkeypatch.setattr(app._store, "now", lambda: later)
        app._store.prune()

    monkeypatch.setattr(app._store, "keep_results", HOUR)
    echo, add = declare(app)
    total = add.using(after=[echo.enqueue(1)]).enqueue().id
    back_up_around(run_and_forget, location, tmp_path / "copy", monkeypatch)
    with stowq.Tasks(tmp_path / "copy") as restored:
        declare(restored)
        burst(restored)
        assert restored.job(total).result(0) == 1


def test_a_call_that_is_replaced_during_a_backup_does_not_wait_in_the_copy(
    app, location, tmp_path, monkeypatch
):
    later = declare(app)[0].using(debounce="doc", delay=7 * DAY)
    later.enqueue("old")
    back_up_around(lambda: later.enqueue("new"), location, tmp_path / "copy", monkeypatch)
    with stowq.Tasks(tmp_path / "copy") as restored:
        restored._store.sweep()
        assert restored._store.queue("default").stats().delayed == 1


def test_an_export_carries_blocked_jobs_names_steps_and_the_results_that_they_need(
    app, location, tmp_path
):
    def with_order(app):
        def order():
            charged = current_job().step("charge", os.getppid)
            if app is original:
                raise GiveUp
            return int(charged == -1)

        return *declare(app), app.task(name="order")(order)

    echo, add, order = with_order(original := app)
    done, dead = echo.enqueue(10), order.enqueue()
    with patch.object(os, "getppid", lambda: -1):
        burst(app)
    released = add.using(after=[done]).enqueue()
    middle = add.using(after=[released, dead, echo.enqueue(100)], key="k").enqueue()
    add.using(after=[middle, done], job_name="total").enqueue()
    echo.enqueue(0)
    lines = sh("export", location).lines
    with stowq.Tasks(tmp_path / "new") as new:
        with_order(new)[0].using(delay=DAY).enqueue(0)
        assert (
            sh("import", tmp_path / "new", "--json", input="\n".join(lines[::-1])).json["imported"]
            == 6
        )
        assert new.job(name="total").state == "blocked"
        burst(new)
        assert new.job(name="total").result(0) == 121
        assert "a job has" in sh("import", tmp_path / "new", input="\n".join(lines)).out
    assert "only into tasks" in sh("import", tmp_path / "q", input="\n".join(lines), status=1).err


def test_an_import_never_runs_a_job_without_those_that_it_waits_for(app, location):
    echo, add = declare(app)
    add.using(after=[echo.enqueue(1)]).enqueue()
    first, waiter = sh("export", location).json_lines
    app._store.cancel_task("echo")
    cycle = first | {"workflow": first["workflow"] | {"after": [waiter["workflow"]["job"]]}}
    broken = waiter | {"workflow": waiter["workflow"] | {"steps": {"a": "AAAA"}}}
    for lines, why in [([cycle, waiter], "cycle"), ([first, first], "same"), ([broken], "line 1")]:
        assert why in sh("import", location, input="\n".join(map(json.dumps, lines)), status=1).err
    assert len(app.jobs()) == 2
    sh("import", location, input=json.dumps(waiter))
    del waiter["workflow"]
    sh("import", location, input=json.dumps(waiter))
    burst(app)
    assert [each.state for each in app.jobs(limit=2)] == ["dead", "cancelled"]


def test_a_repair_keeps_the_records_that_can_be_read(app, location):
    echo, add = declare(app)
    total = add.using(after=echo.enqueue_many([(1,), (2,)])).enqueue()
    large = echo.using(after=[total], job_name="large").enqueue(bytes(200_000))
    app.jobs()
    app.close()
    with closing(sqlite3.connect(Path(location, "jobs.sqlite3"))) as lossy, lossy:
        lossy.execute("DELETE FROM records WHERE kind IN ('edge', 'name')")
    with Path(location, "jobs.sqlite3").open("r+b") as file:
        file.seek(25 * 4096)
        file.write(b"\xff" * 4096)
    sh("verify", location, status=3)
    sh("repair", location, "--yes")
    burst(app)
    assert total.result(0) == 3
    assert (app.job(name="large"), "damage" in large.info().reason) == (large, True)
    assert app.jobs(state="blocked") == []


# Size


@pytest.fixture
def steps(monkeypatch):
    """Counts the work that SQLite does, which unlike time is the same on a loaded machine."""
    done, connect = count(), database.Connection._connect

    def counting(self):
        connection = connect(self)
        connection.set_progress_handler(lambda: next(done) < 0, 100)
        return connection

    monkeypatch.setattr(database.Connection, "_connect", counting)

    def measure(work):
        before = next(done)
        work()
        return next(done) - before

    return measure


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "in reverse"])
def test_a_fan_in_takes_linear_work(app, steps, order):
    echo, add = declare(app)

    def fan_in(size):
        with app.testing() as test:
            total = add.using(after=echo.enqueue_many([(1,)] * size)[::order]).enqueue()
            test.drain()
            assert total.result() == size

    size = int(os.environ.get("STOWQ_FAN_IN", "2000"))
    assert steps(lambda: fan_in(size)) < 12 * steps(lambda: fan_in(size // 10))


def test_a_page_of_jobs_takes_no_more_work_among_more(app, steps):
    echo, add = declare(app)
    add.using(tenant="rare").enqueue()

    def pages():
        for options in ({}, {"task": add}, {"tenant": "rare"}, {"state": "dead"}):
            app.jobs(limit=20, **options)
        app.jobs(limit=20, before=middle)

    work = []
    for size in (200, 20_000):
        middle = echo.using(tenant="usual").enqueue_many([(0,)] * size)[size // 2]
        pages()
        work.append(steps(pages))
    assert work[1] < 1.5 * work[0]
