"""A process that is stopped inside a lock is named, and no call outwaits its timeout for it."""

import asyncio
import signal
import threading
import time
from pathlib import Path

import pytest

import stowq
from rig import disks
from rig.stalls import stall
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobCancelled

# What a worker does with each kind of lock, up to the moment at which it is stopped.
TAKE_LOCK = """
import sys
from stowq._os.locks import NamedLock
with NamedLock(sys.argv[1]):
    print("held"); input()
"""
TAKE_DATABASE = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.executescript(sys.argv[2])
print("held"); input()
"""
AS_A_WRITER = "BEGIN IMMEDIATE"
AS_THE_LAST_TO_CLOSE = "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE"
# A stall is reported after three seconds. The rest is for a busy machine.
SOON = 10


@pytest.fixture
def stopped(children):
    def stopped(code, *args):
        holder = children.python(code, *args)
        holder.expect("held")
        holder.signal(signal.SIGSTOP)
        return holder

    return stopped


@pytest.fixture(params=["sync", "async"])
def result(request):
    if request.param == "sync":
        return stowq.Job.result
    return lambda job, timeout: asyncio.run(job.result_async(timeout))


def one():
    return 1


def assert_stalls(call, holder):
    started = time.monotonic()
    with pytest.raises(stowq.Stalled, match=f"process {holder.pid} holds"):
        call()
    assert time.monotonic() - started < SOON


@pytest.mark.parametrize("lock", ["run/results.lock", "results.sqlite3"])
def test_a_worker_names_the_stopped_holder_and_goes_on_after_it(project, location, stopped, lock):
    jobs = project.write("one = app.task(name='one', rate_limit='1000/s')(lambda: 1)")
    worker = project.worker()
    jobs.one.enqueue().result(DEADLINE)
    [path] = Path(location).glob(lock)
    is_sqlite = path.suffix == ".sqlite3"
    holder = stopped(TAKE_DATABASE, path, AS_A_WRITER) if is_sqlite else stopped(TAKE_LOCK, path)
    job = jobs.one.enqueue()
    eventually(lambda: f"process {holder.pid} holds" in worker.stderr, timeout=SOON)
    assert path.name in worker.stderr
    with pytest.raises(TimeoutError, match="still running"):
        job.result(0)
    holder.kill()
    assert job.result(DEADLINE) == 1


def test_a_stopped_holder_of_a_limit_holds_up_only_that_task(project, location, stopped):
    jobs = project.write("""
        limited = app.task(name='limited', rate_limit='1000/s')(lambda: 1)
        free = app.task(name='free')(lambda: 2)
    """)
    worker = project.worker()
    jobs.limited.enqueue().result(DEADLINE)
    [path] = Path(location).glob("run/limits/*.line")
    holder = stopped(TAKE_LOCK, path)
    job = jobs.limited.enqueue()
    assert jobs.free.enqueue().result(DEADLINE) == 2
    assert f"process {holder.pid} holds" in worker.stderr
    assert job.state == "queued"
    holder.kill()
    assert job.result(DEADLINE) == 1


def test_a_result_keeps_its_timeout_while_its_queue_is_stalled(app, location, children, result):
    job = app.task(one).enqueue()
    holder = stall(children, Path(location, "queues/default"))
    assert_stalls(lambda: result(job, 1), holder)


def test_a_result_keeps_its_timeout_while_sqlite_is_stalled(app, location, stopped, result):
    job = app.task(one).enqueue()
    job.cancel()
    app.close()
    holder = stopped(TAKE_DATABASE, Path(location, "results.sqlite3"), AS_THE_LAST_TO_CLOSE)
    assert_stalls(lambda: result(job, 1), holder)
    holder.kill()
    with pytest.raises(JobCancelled):
        result(job, DEADLINE)


def test_a_result_keeps_its_timeout_while_the_reserves_are_stalled(tmp_path, stopped):
    with disks.tmpfs(tmp_path / "disk", "16m") as disk, stowq.Tasks(disk / "tasks") as app:
        job = app.task(one).enqueue()
        disks.fill_up(disk)
        holder = stopped(TAKE_LOCK, disk / "tasks")
        try:
            assert_stalls(lambda: job.result(1), holder)
        finally:
            holder.kill()


def test_a_call_that_waits_for_a_stopped_writer_holds_up_no_other_thread(
    app, location, stopped, caplog
):
    job = app.task(one).enqueue()
    holder = stopped(TAKE_LOCK, Path(location, "run/results.lock"))
    (cancelling := threading.Thread(target=job.cancel, daemon=True)).start()
    eventually(lambda: f"process {holder.pid} holds" in caplog.text, timeout=SOON)
    assert job.state == "queued"
    app.close()
    holder.kill()
    cancelling.join(DEADLINE)
    assert job.state == "cancelled"


def test_many_waiters_on_a_stalled_queue_keep_their_timeouts_and_leave_the_loop_free(
    make_app, location, children
):
    task = make_app(queues=["other"]).task(one)
    jobs = task.enqueue_many([()] * 200)
    holder = stall(children, Path(location, "queues/default"))

    async def main():
        patient = [asyncio.create_task(job.result_async()) for job in jobs[100:]]
        async with asyncio.timeout(SOON):
            waits = (job.result_async(1) for job in jobs[:100])
            errors = await asyncio.gather(*waits, return_exceptions=True)
            await task.using(queue="other").enqueue_async()
        assert {type(error) for error in errors} == {stowq.Stalled}
        holder.signal(signal.SIGCONT)
        for job in jobs[100:]:
            job.cancel()
        errors = await asyncio.gather(*patient, return_exceptions=True)
        assert {type(error) for error in errors} == {JobCancelled}

    asyncio.run(main())


def test_a_stopped_holder_of_the_tenants_counts_holds_up_only_their_tasks(
    app, location, stopped, caplog
):
    limited = app.task(one, name="limited", tenant_rate_limit="5/s").enqueue()
    free = app.task(one, name="free")
    holder = stopped(TAKE_LOCK, Path(location, "run/limits/starts.lock"))
    with app.worker(processes=0):
        try:
            assert free.enqueue().result(DEADLINE) == 1
            assert f"cannot be kept: timed out: process {holder.pid} holds" in caplog.text
            assert limited.state == "queued"
        finally:
            holder.kill()
        assert limited.result(DEADLINE) == 1
