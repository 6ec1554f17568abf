"""What only tasks in a directory have: files, and the faults that befall them."""

import json
import logging
import multiprocessing
import os
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

import stowq
from rig import disks
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobFailed
from stowq.tasks._store.tables import Marks, Results


def one():
    return 1


def rows(path, table):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_a_newer_format_is_refused_with_both_versions(app, make_app, location):
    app.task(one).enqueue()
    marker = Path(location, "tasks.json")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 3}))
    with pytest.raises(stowq.Unsupported, match=r"version 3.*up to 2"):
        make_app().task(one).enqueue()


def test_a_damaged_marker_is_named_and_deleting_it_loses_no_job(app, make_app, location, trail):
    app.task(name="note")(trail.note).enqueue("kept")
    marker = Path(location, "tasks.json")
    marker.write_text("")
    again = make_app()
    again.task(name="note")(trail.note)
    with pytest.raises(stowq.Corrupt, match=r"tasks\.json is damaged"):
        again.worker().start()
    marker.unlink()
    with again.worker(burst=True):
        pass
    assert trail.notes == ["kept"]


def test_a_queues_directory_is_not_taken_over(app, location):
    stowq.Queue(location).close()
    with pytest.raises(ValueError, match="holds a queue"):
        app.task(one).enqueue()


def test_a_relative_path_is_fixed_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stowq.Tasks("here") as app:
        monkeypatch.chdir(tmp_path.parent)
        app.task(one).enqueue()
    assert (tmp_path / "here/tasks.json").exists()


def test_the_run_folder_of_a_closed_directory_is_not_needed(app, location):
    job = app.task(rate_limit="1/s", concurrency=1)(one).enqueue()
    app.close()
    shutil.rmtree(Path(location, "run"))
    with app.worker():
        assert job.result(DEADLINE) == 1


def test_an_application_in_use_works_on_both_sides_of_a_fork(app):
    task = app.task(one)
    with app.worker():
        task.enqueue().result(DEADLINE)
        context = multiprocessing.get_context("fork")
        child = context.Process(target=lambda: task.enqueue().result(DEADLINE))
        child.start()
        assert task.enqueue().result(DEADLINE) == 1
        child.join(DEADLINE)
    assert child.exitcode == 0


def test_a_task_can_use_and_end_processes_of_its_own(app):
    @app.task
    def fan_out() -> int:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    with app.worker():
        assert fan_out.enqueue().result(DEADLINE) == -signal.SIGTERM


def test_a_message_that_is_no_job_is_dead_and_blocks_nothing(app, location):
    task = app.task(one)
    task.enqueue()
    with stowq.Queue(Path(location, "queues/default")) as queue, app.worker():
        queue.enqueue(b"stray")
        assert task.enqueue().result(DEADLINE) == 1
        assert "not a job" in next(queue.dead_letters()).failures[0].error


def test_a_dead_job_whose_arguments_are_edited_keeps_its_id(app, location):
    job = app.task(name="invert", retry=stowq.Retry(attempts=1))(lambda n: 1 / n).enqueue(0)
    with stowq.Queue(Path(location, "queues/default")) as queue, app.worker():
        with pytest.raises(JobFailed):
            job.result(DEADLINE)
        queue.replace_dead(next(queue.dead_letters()).position, {"n": 4})
        assert job.result(DEADLINE) == 0.25


def test_a_death_between_the_result_and_the_ack_does_not_run_the_job_again(
    app, trail, location, monkeypatch
):
    put = Results.put
    monkeypatch.setattr(Results, "put", lambda *a, **k: (put(*a, **k), os._exit(1)))
    app.task(name="note")(trail.note).enqueue("once")
    with stowq.Queue(Path(location, "queues/default")) as queue, app.worker():
        eventually(lambda: queue.stats().acked)
    assert trail.notes == ["once"]


def test_a_tick_that_is_stored_twice_runs_once(app, monkeypatch):
    app.cron("@daily")(one)
    with app.testing(now=datetime(2030, 1, 1, 12, tzinfo=UTC)) as test:
        test.advance(86_400)
        with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
            crash.setattr(Marks, "bind", lambda *_: 1 / 0)
            test.drain()
        test.advance(600)  # past the queue's own dedup window
        assert len(test.pending()) == 2
        assert (test.drain(), test.pending()) == (1, [])


def test_expired_results_and_bindings_leave_the_disk(make_app, location):
    app = make_app(keep_results=3600)
    jobs = app.task(name="large")(lambda: bytes(100_000)).enqueue_many([()] * 50)
    app.cron("* * * * * *")(one)
    results, marks = Path(location, "results.sqlite3"), Path(location, "marks.sqlite3")
    with app.worker():
        jobs[-1].result(DEADLINE)
        eventually(lambda: rows(results, "results") > 50)
    with app.worker(burst=True):
        pass
    app.close()
    assert results.stat().st_size > 5_000_000
    assert rows(marks, "bindings") > 0
    app._store.backend.prune(time.time() + 2 * 86_400)
    app.close()
    assert (rows(results, "results"), rows(marks, "bindings")) == (0, 0)
    assert results.stat().st_size < 100_000


def test_a_process_that_no_longer_waits_stops_listening_to_a_busy_worker(app):
    def is_listening():
        return any(thread.name == "stowq-events" for thread in threading.enumerate())

    task = app.task(one)
    with app.worker():
        eventually(lambda: task.enqueue().result(DEADLINE) and is_listening())
        eventually(lambda: task.enqueue() and not is_listening())


def test_a_result_that_is_larger_than_the_reserve_waits_for_room(tmp_path, trail):
    with disks.tmpfs(tmp_path / "disk", "16m") as disk, stowq.Tasks(disk / "tasks") as app:

        @app.task
        def work() -> bytes:
            trail.note("ran")
            trail.wait_at_gate()
            return bytes(5_000_000)

        job = work.enqueue()
        app.on_startup(lambda: log_to(tmp_path / "log"))
        with app.worker():
            assert job.state in ("queued", "running")
            trail.wait_for(1)
            ballast = disks.fill_up(disk)
            trail.open_gate()
            eventually(lambda: "cannot store results" in (tmp_path / "log").read_text())
            ballast.unlink()
            assert job.result(DEADLINE) == bytes(5_000_000)
    assert trail.notes == ["ran"]


def log_to(path):
    logging.getLogger("stowq.tasks").addHandler(logging.FileHandler(path))


def works_until_killed(location):
    app = stowq.Tasks(location)
    jobs = app.task(name="square")(lambda n: n * n).enqueue_many((n,) for n in range(2000))
    with app.worker(burst=True):
        pass
    stowq.Queue(Path(location, "queues/default")).sync()
    print(*(job.id for job in jobs))
    input()


def test_after_a_power_cut_no_acked_job_lacks_its_result(tmp_path, children):
    with disks.Ext4(tmp_path, 64 * 2**20) as disk:
        program = children.python(works_until_killed, disk.point / "tasks")
        ids = program.line().split()
        program.kill()
        disk.cut_power()
        with stowq.Tasks(disk.point / "tasks") as app:
            assert [app.job(each).result(0) for each in ids] == [n * n for n in range(2000)]


def test_a_queue_may_be_named_like_the_directorys_own_files(make_app):
    names = ["results", "reserve", "run", "queues", "limits", "watchers", "manifest"]
    app = make_app(queues=names)
    task = app.task(name="one")(lambda: 1)
    jobs = [task.using(queue=name).enqueue() for name in names]
    with app.worker(burst=True):
        pass
    assert [job.result(0) for job in jobs] == [1] * len(names)


def test_closing_ends_the_thread_that_woke_waiters(app, monkeypatch):
    monkeypatch.setattr("stowq._os.events._LINGER", 10 * DEADLINE)
    earlier = set(threading.enumerate())
    with pytest.raises(TimeoutError):
        app.task(name="task")(lambda: None).enqueue().result(0.2)
    app.close()
    eventually(lambda: set(threading.enumerate()) <= earlier)


def test_making_a_directory_logs_where_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "stowq")
    for _ in range(2):
        with stowq.Tasks("here") as app:
            app.task(one).enqueue()
    assert caplog.messages == [f"made a new directory for tasks at {tmp_path / 'here'}"]


def test_a_worker_starts_though_a_file_appears_while_it_checks_its_rights(app, monkeypatch):
    access, late = os.access, []

    def look_just_before_another_process_makes_it(path, rights, **options):
        is_allowed = access(path, rights, **options)
        if Path(path).name == "results.sqlite3" and not is_allowed:
            sqlite3.connect(path).close()
            late.append(path)
        return is_allowed

    job = app.task(name="one")(lambda: 1).enqueue()
    monkeypatch.setattr(os, "access", look_just_before_another_process_makes_it)
    app.worker(processes=0, burst=True).run()
    assert (job.result(0), len(late)) == (1, 1)
