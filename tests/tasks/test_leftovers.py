"""An attempt's threads and programs have ended before the next attempt begins."""

import asyncio
import fcntl
import inspect
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.processes import is_running
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobFailed, current_job

TWICE = stowq.Retry(delays=[0])
SLEEP = ["sleep", str(4 * DEADLINE)]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("stowq.tasks._worker.executor._CANCEL_SECONDS", 1)
    monkeypatch.setattr("stowq.tasks._worker.executor._LINGER_SECONDS", 1)


class Lock:
    """A lock on a file, held for as long as the thread or the program that has its descriptor."""

    def __init__(self, path):
        self._path = path

    def take(self):
        descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def hold(self, work):
        descriptor = self.take()
        try:
            work(descriptor)
        finally:
            os.close(descriptor)

    def is_free(self):
        descriptor = self.take()
        return descriptor is not None and not os.close(descriptor)


def run_program(descriptor):
    subprocess.run(SLEEP, pass_fds=[descriptor])


def run_through_a_shell(descriptor):
    subprocess.run(f"{' '.join(SLEEP)} & wait", shell=True, pass_fds=[descriptor])


def start_untracked_program(descriptor):
    os.set_inheritable(descriptor, True)
    os.system(f"{' '.join(SLEEP)} &")
    poll(descriptor)


def poll(descriptor):
    while True:
        time.sleep(0.01)


def block(descriptor):
    time.sleep(4 * DEADLINE)


@pytest.fixture
def lock(tmp_path):
    return Lock(tmp_path / "lock")


def second_attempt_runs_alone(app, first_attempt, lock, *, timeout=None, **options):
    """Its first failure, too. The second attempt takes no time, so it meets no timeout."""

    async def awaited():
        return await first_attempt() if current_job().attempt == 1 else lock.is_free()

    def called():
        return first_attempt() if current_job().attempt == 1 else lock.is_free()

    function = awaited if inspect.iscoroutinefunction(first_attempt) else called
    job = app.task(function, retry=TWICE, timeout=timeout).enqueue()
    with app.worker(concurrency=2, **options):
        assert job.result(DEADLINE) is True
    [failure] = job.failures
    return failure.error


@pytest.mark.parametrize(
    "work", [run_program, run_through_a_shell, start_untracked_program, poll, block]
)
@pytest.mark.parametrize("where", ["job", "to_thread", "pool", "thread"])
def test_after_a_timeout(app, lock, where, work):
    async def to_thread():
        await asyncio.to_thread(lock.hold, work)

    def in_pool():
        ThreadPoolExecutor(1).submit(lock.hold, work)
        poll(None)

    def in_thread():
        threading.Thread(target=lock.hold, args=[work], daemon=True).start()
        poll(None)

    first = {"to_thread": to_thread, "pool": in_pool, "thread": in_thread}.get(
        where, lambda: lock.hold(work)
    )
    assert "JobTimeout" in second_attempt_runs_alone(app, first, lock, timeout=0.5)


@pytest.mark.parametrize("processes", [1, 0])
@pytest.mark.parametrize("ending", ["JobTimeout", "CancelledError", "KeyError"])
def test_an_async_jobs_program_ends_with_its_attempt(app, lock, ending, processes):
    async def first():
        program = await asyncio.create_subprocess_exec(*SLEEP, pass_fds=[held := lock.take()])
        os.close(held)
        if ending == "KeyError":
            raise KeyError
        if ending == "CancelledError":
            asyncio.current_task().cancel()
        await program.wait()

    timeout = 1 if ending == "JobTimeout" else None
    assert ending in second_attempt_runs_alone(
        app, first, lock, timeout=timeout, processes=processes
    )


@pytest.mark.parametrize("processes", [1, 0])
def test_a_failed_attempt_waits_for_its_threads_and_keeps_its_error(app, lock, processes):
    async def first():
        held = lock.take()
        asyncio.get_running_loop().run_in_executor(None, lambda: (time.sleep(0.2), os.close(held)))
        raise KeyError

    assert second_attempt_runs_alone(app, first, lock, processes=processes) == "KeyError"


def test_a_thread_that_a_failed_attempt_leaves_for_good_ends_with_the_process(app, lock):
    def first():
        threading.Thread(target=block, args=[lock.take()]).start()
        raise KeyError

    error = second_attempt_runs_alone(app, first, lock)
    assert "failed with KeyError, and its threads did not end" in error


def test_a_neighbours_program_and_a_detached_one_live_on(app, trail):
    @app.task
    def neighbour() -> bool:
        with subprocess.Popen(SLEEP) as program:
            trail.note(program.pid)
            trail.wait_at_gate()
            was_running = program.poll() is None
            program.kill()
        return was_running

    @app.task(retry=stowq.Retry(attempts=1))
    def fails():
        trail.note(subprocess.Popen(SLEEP).pid)
        trail.note(subprocess.Popen(SLEEP, start_new_session=True).pid)
        raise KeyError

    job = neighbour.enqueue()
    with app.worker(concurrency=2):
        trail.wait_for(1)
        with pytest.raises(JobFailed):
            fails.enqueue().result(DEADLINE)
        _, attached, detached = trail.notes
        eventually(lambda: not is_running(attached))
        trail.open_gate()
        assert job.result(DEADLINE) is True
    assert is_running(detached)
    os.kill(detached, signal.SIGKILL)


def start_process(method):
    multiprocessing.get_context(method).Process(target=time.sleep, args=[4 * DEADLINE]).start()


@pytest.mark.parametrize("own_program", [False, True])
@pytest.mark.parametrize("how", ["multiprocessing", "os.system"])
def test_a_neighbours_program_does_not_make_a_timed_out_job_stuck(app, trail, how, own_program):
    @app.task(timeout=None)
    def neighbour() -> int:
        trail.wait_for(1)
        if how == "os.system":
            os.system(f"until [ -e {trail.gate} ]; do sleep 0.05; done")
        else:
            (
                process := multiprocessing.get_context("fork").Process(target=trail.wait_at_gate)
            ).start()
            process.join()
        return os.getpid()

    @app.task(timeout=1, retry=stowq.Retry(attempts=1))
    def spins():
        if own_program:
            subprocess.run(["true"])
        trail.note(os.getpid())
        poll(None)

    healthy, late = neighbour.enqueue(), spins.enqueue()
    with app.worker(concurrency=2, grace=0):
        with pytest.raises(JobFailed, match="JobTimeout"):
            late.result(DEADLINE)
        trail.open_gate()
        assert [healthy.result(DEADLINE)] == trail.notes


@pytest.mark.parametrize("how", ["fork", "spawn", "os.fork", "posix_spawn", "os.system", "orphan"])
def test_a_job_that_its_own_program_makes_stuck_keeps_its_traceback(app, trail, how):
    @app.task(timeout=1, retry=stowq.Retry(attempts=1))
    def spins():
        trail.note(os.getpid())
        if how == "os.system":
            os.system(f"{' '.join(SLEEP)} &")
        elif how == "os.fork":
            os.fork() or os.execvp("sleep", SLEEP)
        elif how == "posix_spawn":
            os.posix_spawnp("sleep", SLEEP, os.environ)
        elif how == "orphan":
            subprocess.run(f"{' '.join(SLEEP)} &", shell=True)
        else:
            start_process(how)
        poll(None)

    job = spins.enqueue()
    with app.worker():
        with pytest.raises(JobFailed, match="JobTimeout"):
            job.result(DEADLINE)
        assert not is_running(trail.notes[0])
    assert "in poll" in job.failures[0].traceback
    assert "_end_leftovers" not in job.failures[0].traceback


def test_a_pool_that_a_failed_job_started_serves_the_next(app):
    pool = ThreadPoolExecutor(1)

    @app.task(retry=TWICE)
    def work() -> int:
        pid = pool.submit(os.getpid).result()
        if current_job().attempt == 1:
            raise KeyError(pid)
        return pid

    job = work.enqueue()
    with app.worker():
        pid = job.result(DEADLINE)
    assert job.failures[0].error == f"KeyError: {pid}"


CONVERT = f"""
@app.task
def convert():
    program = subprocess.Popen({SLEEP})
    note([os.getpid(), program.pid])
    program.wait()
"""


@pytest.mark.parametrize("whom", ["process", "supervisor", "both", "nobody"])
def test_programs_end_however_the_worker_does(project, trail, whom):
    job = project.write(CONVERT).convert.enqueue()
    worker = project.worker("--grace", "0")
    [[process, program]] = trail.wait_for(1)
    if whom == "nobody":
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
        assert (job.state, job.attempts) == ("queued", 0)
    if whom in ("process", "both"):
        worker.signal(signal.SIGSTOP)  # so that it is not the supervisor that ends the program
        os.kill(process, signal.SIGKILL)
    if whom in ("supervisor", "both"):
        worker.kill()
    eventually(lambda: not is_running(program))


def test_a_job_whose_program_was_killed_by_a_stop_has_not_succeeded(app, trail):
    @app.task
    def convert():
        with subprocess.Popen(SLEEP):
            trail.note("started")

    job = convert.enqueue()
    with app.worker(processes=0, grace=0):
        trail.wait_for(1)
    eventually(lambda: job.state != "running")
    assert (job.state, job.attempts) == ("queued", 0)
