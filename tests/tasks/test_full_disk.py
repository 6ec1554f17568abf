"""A backlog of jobs drains on a full disk, and every result is kept."""

import asyncio
import logging
import sqlite3
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pytest

import stowq
from rig import disks
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from stowq.tasks import GiveUp, JobCancelled, current_job


@pytest.fixture(params=["ext4", "btrfs"])
def disk(request, tmp_path):
    kind, size = (disks.Ext4, 20 << 20) if request.param == "ext4" else (disks.Btrfs, 48 << 20)
    with kind(tmp_path, size) as image:
        yield image.point


@pytest.fixture
def location(disk):
    return str(disk / "tasks")


@pytest.fixture(autouse=True)
def time_to_leave(monkeypatch):
    """A process that waits for room does not leave by itself."""
    monkeypatch.setattr("stowq.tasks._worker.supervisor._LEAVE_SECONDS", 1)


def measure(data: bytes) -> int:
    return len(data)


def fill_with_jobs(task, size):
    jobs = []
    for count in (500, 20, 1):
        with suppress(stowq.DiskFull):
            while True:
                jobs += task.enqueue_many([(bytes(size),)] * count)
    return jobs


def drain(app, **options):
    """Unlike the end of a `with`, this fails if the burst is stuck."""
    worker = app.worker(burst=True, grace=0, **options)
    worker.start()
    try:
        waiter = threading.Thread(target=worker.wait)
        waiter.start()
        waiter.join(2 * DEADLINE)
        counts = None
        while waiter.is_alive():
            earlier, counts = counts, app.stats().queues
            assert counts != earlier, "the backlog has stopped draining"
            waiter.join(DEADLINE)
    finally:
        worker.stop()


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_a_fan_out_drains_on_a_full_disk_and_its_join_runs_once_there_is_room(app, disk):
    jobs = app.task(measure).enqueue_many([(b"xy",)] * 2000)
    add = app.task(name="add")(lambda: sum(job.result(0) for job in current_job().after))
    total = add.using(after=jobs).enqueue()
    stepped = app.task(name="step")(lambda: current_job().step("one", int, "1")).enqueue()
    ballast = disks.fill_up(disk)
    with pytest.raises(stowq.DiskFull):
        while True:
            add.using(after=jobs[:1]).enqueue()
    drain(app)
    assert (stepped.result(0), app.stats().tasks[app.task(measure).name].succeeded) == (1, 2000)
    ballast.unlink()
    drain(app)
    assert total.result(0) == 4000


@pytest.mark.parametrize("size", [1000, 10], ids=["large jobs", "jobs smaller than results"])
def test_a_disk_that_its_own_jobs_have_filled_drains(app, disk, size):
    (disk / "other").write_bytes(
        bytes(disks.free_space(disk) - (12 << 20 if size > 100 else 7 << 20))
    )
    task = app.task(measure)
    jobs = fill_with_jobs(task, size)
    assert len(jobs) > 3000
    app.close()
    drain(app)
    assert {job.result(0) for job in jobs} == {size}


def test_a_disk_that_another_program_has_filled_drains(app, disk):
    plain = app.task(measure)
    limited = app.task(name="limited", rate_limit="1000/s", concurrency=2)(measure)
    app.cron("@daily", name="daily", queue="never-used")(lambda: None)
    jobs = plain.enqueue_many([(bytes(100),)] * 4000) + limited.enqueue_many([(bytes(100),)] * 50)
    app.close()
    disks.fill_up(disk)
    drain(app, processes=2)
    assert {job.result(0) for job in jobs} == {100}


def test_jobs_with_limits_for_each_tenant_drain_on_a_full_disk(app, disk):
    task = app.task(tenant_rate_limit="2/h", tenant_concurrency=1)(measure)
    jobs = [task.using(tenant=f"host-{n // 2}").enqueue(bytes(100)) for n in range(40)]
    app.close()
    disks.fill_up(disk)
    drain(app, processes=2)
    assert {job.result(0) for job in jobs} == {100}


def test_a_running_worker_goes_on_and_its_results_are_waited_for(app, disk, trail):
    @app.task
    def work(number: int) -> int:
        trail.wait_at_gate()
        return number

    with app.worker(grace=0):
        jobs = work.enqueue_many((number,) for number in range(300))
        eventually(lambda: jobs[0].state == "running")
        disks.fill_up(disk)
        trail.open_gate()
        assert [job.result(DEADLINE) for job in jobs] == list(range(300))


def test_a_job_is_shown_cancelled_and_retried_with_no_byte_free(app, disk, location, trail):
    @app.task
    def work() -> str:
        if not trail.gate.exists():
            raise GiveUp("not yet")
        return "done"

    dead = work.enqueue()
    drain(app)
    waiting = work.enqueue()
    app.close()
    for command, job in [("show", dead), ("cancel", waiting), ("retry", dead), ("show", waiting)]:
        job_id = job.id
        app.close()
        disks.fill_up(disk)
        sh("job", command, location, job_id)
    trail.open_gate()
    disks.fill_up(disk)
    drain(app)
    assert dead.result(0) == "done"
    with pytest.raises(JobCancelled):
        waiting.result(0)


@pytest.mark.parametrize("remedy", [{"max_results": 5}, {"keep_results": 0}], ids=str)
def test_results_that_outgrow_the_disk_wait_until_fewer_are_kept(make_app, disk, trail, remedy):
    def application(**options):
        app = make_app(**options)
        return app, app.task(name="large")(lambda n: trail.note(n) or bytes(50_000))

    app, task = application()
    jobs = task.enqueue_many((n,) for n in range(200))
    disks.fill_up(disk)
    log = trail.path.with_name("log")
    app.on_startup(lambda: logging.getLogger("stowq.tasks").addHandler(logging.FileHandler(log)))
    with app.worker(grace=0):
        eventually(lambda: "cannot store results" in log.read_text())
    assert "max_results" in log.read_text()
    states = [job.state for job in jobs]
    assert set(states) == {"succeeded", "queued"}
    app.close()
    drain(application(**remedy)[0])
    assert set(trail.notes) == set(range(200))


def test_the_room_for_a_backlogs_results_is_given_back(app, location):
    app.task(measure).enqueue_many([(b"",)] * 10_000)
    assert size_of(Path(location, "run")) > 5 << 20
    drain(app)
    assert size_of(Path(location, "run")) < 4.5 * 2**20


@pytest.mark.parametrize(
    "enqueue",
    [
        lambda task: task.enqueue(b""),
        lambda task: task.enqueue_many([(b"",)]),
        lambda task: asyncio.run(task.enqueue_async(b"")),
        lambda task: asyncio.run(task.enqueue_many_async([(b"",)])),
    ],
    ids=["one", "many", "one async", "many async"],
)
def test_a_job_is_refused_while_its_result_has_no_room(app, disk, enqueue):
    task = app.task(measure)
    (disk / "other").write_bytes(bytes(disks.free_space(disk) - (4 << 20)))
    with pytest.raises(stowq.DiskFull, match="results of more jobs"):
        enqueue(task)
    (disk / "other").unlink()
    disks.settle(disk)
    enqueue(task)
    assert sh("stats", disk / "tasks", "--json").json["ready"] == 1


def test_rows_wait_in_the_outbox_while_the_disk_is_full(make_app, disk, tmp_path):
    connect = partial(sqlite3.connect, tmp_path / "shop.db")
    app = make_app(outbox=connect)
    task = app.task(measure)
    stored = task.enqueue(b"a")
    with closing(connect()) as database, database:
        waiting = task.using(outbox=database).enqueue(bytes(500_000))
    ballast = disks.fill_up(disk)
    drain(app)
    assert (stored.result(0), waiting.state) == (1, "queued")
    ballast.unlink()
    disks.settle(disk)
    drain(app)
    assert waiting.result(0) == 500_000
