import asyncio
import contextlib
import os
import re
import time

import pytest

import stowq
from rig.processes import is_running
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobFailed, current_job

ONCE = stowq.Retry(attempts=1)
CONVERT = """
# An attempt may time out before its program has started.
@app.task(timeout=0.5, retry=stowq.Retry(attempts=None, delay=0))
def convert():
    if not os.path.exists("started"):
        program = subprocess.Popen([sys.executable, "-SI", "-c", "import time; time.sleep(120)"])
        note(program.pid)
        pathlib.Path("started").touch()
        program.wait()
"""


@pytest.mark.linux
def test_a_sync_task_that_loops_for_ever_is_stopped_each_time(app, trail):
    @app.task(timeout=0.2, retry=stowq.Retry(delays=[0]))
    def spin():
        while True:
            pass

    app.on_failure(lambda job, error: trail.note([job.attempt, type(error).__name__]))
    job = spin.enqueue()
    with app.worker():
        with pytest.raises(JobFailed, match=r"timeout of 0\.2 s"):
            job.result(DEADLINE)
        assert trail.wait_for(2) == [[1, "JobTimeout"], [2, "JobTimeout"]]
    assert job.attempts == 2
    assert ["in spin" in each.traceback for each in job.failures] == [True, True]


@pytest.mark.linux
def test_a_task_that_holds_the_gil_is_stopped(app, monkeypatch):
    monkeypatch.setattr("stowq.tasks._worker.supervisor._LEAVE_SECONDS", 0.1)

    @app.task(timeout=0.1, retry=ONCE)
    def backtrack():
        re.match("(a+)+b", "a" * 100)

    with app.worker(), pytest.raises(JobFailed, match="JobTimeout"):
        backtrack.enqueue().result(DEADLINE)


@pytest.mark.linux
def test_a_healthy_job_starts_once_though_its_neighbour_is_stuck(app, trail, forever):
    @app.task(retry=ONCE)
    def neighbour() -> int:
        trail.note(os.getpid())
        trail.wait_at_gate()
        return current_job().attempt

    stuck = app.task(name="stuck", timeout=0.1, retry=ONCE)(forever)
    pid = app.task(name="pid")(lambda: os.getpid())
    job = neighbour.enqueue()
    with app.worker(concurrency=2, grace=0):
        [first] = trail.wait_for(1)
        timed_out = stuck.enqueue()
        assert pid.enqueue().result(DEADLINE) != first
        assert (job.state, timed_out.state) == ("running", "running")
        trail.open_gate()
        assert job.result(DEADLINE) == 1
        with pytest.raises(JobFailed, match="JobTimeout"):
            timed_out.result(DEADLINE)
    assert (trail.notes, job.failures) == ([first], [])


@pytest.mark.linux
def test_a_neighbour_with_no_timeout_gets_the_grace_and_spends_no_attempt(app, trail, forever):
    @app.task(retry=ONCE, timeout=None)
    def neighbour() -> int:
        trail.note([os.getpid(), time.monotonic()])
        trail.wait_at_gate()
        return current_job().attempt

    stuck = app.task(name="stuck", timeout=0.1, retry=ONCE)(forever)
    job = neighbour.enqueue()
    with app.worker(concurrency=2, grace=2):
        trail.wait_for(1)
        stuck.enqueue()
        first, second = trail.wait_for(2)
        trail.open_gate()
        assert job.result(DEADLINE) == 1
    assert first[0] != second[0]
    assert second[1] > first[1] + 2
    assert job.failures == []


@pytest.mark.linux
def test_a_job_that_can_be_interrupted_ends_alone_and_cleans_up(app, trail, monkeypatch):
    monkeypatch.setattr("stowq.tasks._worker.executor._INTERRUPT_SECONDS", DEADLINE)

    @app.task(timeout=0.1, retry=stowq.Retry(delays=[0]))
    def poll():
        try:
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(0.01)
        finally:
            trail.note(os.getpid())

    with app.worker(concurrency=2), pytest.raises(JobFailed, match="JobTimeout"):
        poll.enqueue().result(DEADLINE)
    first, second = trail.notes
    assert first == second


@pytest.mark.linux
def test_hooks_hear_of_a_job_whose_process_was_killed(app, trail, forever):
    stuck = app.task(name="stuck", timeout=0.05, retry=stowq.Retry(delays=[0]))(forever)
    app.on_failure(lambda job, error: trail.note([job.id, job.attempt, job.key, repr(error)]))
    app.on_dead(lambda job, error: trail.note(job.headers))
    job = stuck.using(headers={"tenant": "a"}).enqueue()
    with app.worker(burst=True):
        pass
    error = "JobTimeout('the job was stopped at its timeout of 0.05 s')"
    assert trail.notes == [[job.id, 1, None, error], [job.id, 2, None, error], {"tenant": "a"}]
    assert "in <lambda>" in job.failures[0].traceback


def test_a_timeout_also_stops_the_programs_that_the_job_started(project, trail):
    job = project.write(CONVERT).convert.enqueue()
    project.worker()
    job.result(DEADLINE)
    eventually(lambda: not any(map(is_running, trail.wait_for(1))))
    assert "JobTimeout" in job.failures[-1].error


def test_an_async_task_is_cancelled_and_its_process_stays(app, trail):
    @app.task(timeout=0.05, retry=stowq.Retry(delays=[0]))
    async def sleepy():
        try:
            await asyncio.sleep(3600)
        finally:
            trail.note(os.getpid())

    job = sleepy.enqueue()
    with app.worker(), pytest.raises(JobFailed, match="JobTimeout"):
        job.result(DEADLINE)
    first, second = trail.notes
    assert first == second
    assert "in sleepy" in job.failures[0].traceback


@pytest.mark.linux
def test_an_async_task_that_blocks_its_loop_is_stopped_too(app, forever, monkeypatch):
    monkeypatch.setattr("stowq.tasks._worker.executor._CANCEL_SECONDS", 0.1)

    @app.task(timeout=0.05, retry=ONCE)
    async def blocking():
        forever()

    with app.worker(), pytest.raises(JobFailed, match="JobTimeout"):
        blocking.enqueue().result(DEADLINE)
