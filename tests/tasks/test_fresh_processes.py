"""What a worker's processes do, on fresh interpreters. The contract shows the same on forks."""

import pytest

from rig import signals
from rig.processes import is_running
from rig.systems import LINUX
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobFailed, WorkerFailed

JOBS = """
import re

supervisor._LEAVE_SECONDS = 0.1

@app.task
def pid():
    return os.getpid()

@app.task(timeout=0.1, retry=stowq.Retry(attempts=1))
def backtrack():
    re.match("(a+)+b", "a" * 100)

@app.task(concurrency=1, retry=stowq.Retry(attempts=2, delay=0))
def poison():
    os._exit(1)

@app.task
def hoard():
    global kept
    kept = b"x" * 300_000_000
    return os.getpid()

@app.task
def leave_a_program():
    note(subprocess.Popen([sys.executable, "-SI", "-c", "import time; time.sleep(120)"]).pid)
    re.match("(a+)+b", "a" * 100)  # Its process can run no code of its own any more.

@app.task
def spin():
    try:
        note("started")
        while True:
            time.sleep(0.01)
    finally:
        note("finally")

@app.task(retry=stowq.Retry(attempts=1))
def tick():
    print("\\u2713")

@app.on_dead
def tell(job, error):
    note([type(error).__name__, job.attempt])
"""


@pytest.fixture
def jobs(project):
    return project.write(JOBS)


def test_a_job_that_holds_the_gil_past_its_timeout_costs_only_its_process(project, jobs, trail):
    project.worker()
    first = jobs.pid.enqueue().result(DEADLINE)
    with pytest.raises(JobFailed, match="JobTimeout"):
        jobs.backtrack.enqueue().result(DEADLINE)
    assert jobs.pid.enqueue().result(DEADLINE) != first
    assert trail.wait_for(1) == [["JobTimeout", 1]]
    eventually(lambda: not is_running(first))


def test_a_running_job_is_interrupted_by_its_cancellation(project, jobs, trail):
    job = jobs.spin.enqueue()
    project.worker()
    trail.wait_for(1)
    assert job.cancel(running=True)
    assert trail.wait_for(2) == ["started", "finally"]
    eventually(lambda: job.state == "cancelled")


def test_a_job_that_ends_its_process_frees_its_slot_and_dies_alone(project, jobs, trail):
    _, after = jobs.poison.enqueue(), jobs.pid.enqueue()
    project.worker()
    assert trail.wait_for(1) == [["WorkerDied", 2]]
    after.result(DEADLINE)
    assert after.attempts == 1


def test_a_process_is_replaced_after_its_jobs_and_for_its_memory(project, jobs):
    project.worker("--max-jobs", "2", "--max-memory", "250MB")
    tasks = [jobs.pid, jobs.pid, jobs.hoard, jobs.pid]
    pids = [task.enqueue().result(DEADLINE) for task in tasks]
    assert pids[0] == pids[1] != pids[2] != pids[3]


def test_a_jobs_programs_end_with_a_killed_worker(project, jobs, trail):
    jobs.leave_a_program.enqueue()
    worker = project.worker()
    [program] = trail.wait_for(1)
    assert is_running(program)
    worker.kill()
    eventually(lambda: not is_running(program))


def test_workers_are_listed_until_they_die(project, jobs):
    project.worker("--processes", "2")
    first, second = (each.pid for each in jobs.app.workers())
    signals.send(first, signals.KILL)
    eventually(lambda: first not in [each.pid for each in jobs.app.workers()])
    assert second in [each.pid for each in jobs.app.workers()]


def test_a_worker_takes_the_whole_path_of_a_file(project, jobs, children):
    job = jobs.pid.enqueue()
    children.stowq("worker", f"{project.folder / 'jobs.py'}:app", "--burst").finish()
    assert job.state == "succeeded"


def test_a_job_may_print_any_text(project, jobs):
    jobs.tick.enqueue()
    assert project.stowq("worker", "jobs:app", "--burst").finish() == ["✓"]


def test_a_worker_reloads_changed_code(project, jobs):
    project.worker("--reload")
    jobs.pid.enqueue().result(DEADLINE)
    project.write(JOBS.replace("def pid():\n    return os.getpid()", "def pid():\n    return 0"))
    eventually(lambda: jobs.pid.enqueue().result(DEADLINE) == 0)


@pytest.mark.skipif(LINUX, reason="a fork has the test's functions")
def test_tasks_that_cannot_be_imported_are_refused_with_the_way_out(app):
    app.task(name="local")(lambda: None)
    with pytest.raises(WorkerFailed, match="or use processes=0"):
        app.worker().start()
