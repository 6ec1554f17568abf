"""`stowq worker` under the signals of a deploy."""

import signal

import pytest

from rig import signals
from rig.processes import is_running
from rig.waiting import DEADLINE, eventually

SLOW = """
@app.task(retry=stowq.Retry(attempts=2))
def slow():
    note(os.getpid())
    wait_at_gate()
    return current_job().attempt

@app.task(retry=stowq.Retry(attempts=2))
async def slow_async():
    note(os.getpid())
    await asyncio.to_thread(wait_at_gate)
    return current_job().attempt
"""
NEVER_SAYS_STOP = """
from stowq._os.processes import Channel

send = Channel.send
Channel.send = lambda self, word, detail=None: word == "stop" or send(self, word, detail)
"""


@pytest.mark.parametrize("whom", ["supervisor", pytest.param("all", marks=pytest.mark.posix)])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_running_job_end_and_takes_no_other(project, trail, number, whom):
    running, waiting = project.write(SLOW).slow.enqueue_many([(), ()])
    worker = project.worker()
    [pid] = trail.wait_for(1)
    worker.signal(number)
    if whom == "all":
        signals.send(pid, number)
    eventually(lambda: "stopping" in worker.stderr)
    trail.open_gate()
    assert worker.wait() == 0
    assert (running.result(0), waiting.state) == (1, "queued")


def test_no_job_is_taken_after_stopping_though_the_process_has_yet_to_hear_of_it(project, trail):
    running, waiting = project.write(SLOW).slow.enqueue_many([(), ()])
    with open(project.folder / "jobs.py", "a") as module:
        module.write(NEVER_SAYS_STOP)
    worker = project.worker()
    trail.wait_for(1)
    worker.signal(signal.SIGTERM)
    eventually(lambda: "stopping" in worker.stderr)
    trail.open_gate()
    assert worker.wait() == 0
    assert (running.result(0), waiting.state) == (1, "queued")


@pytest.mark.parametrize("grace", ["0.1", "3600"], ids=["grace ends", "second signal"])
def test_jobs_that_do_not_end_go_back_at_no_cost(project, trail, grace):
    module = project.write(SLOW)
    jobs = [module.slow.enqueue(), module.slow_async.enqueue()]
    worker = project.worker("--concurrency", "2", "--grace", grace)
    trail.wait_for(2)
    worker.signal(signal.SIGTERM)
    if grace == "3600":
        eventually(lambda: "stopping" in worker.stderr)
        worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert all(f"{job.id} is stopped" in worker.stderr for job in jobs)
    trail.open_gate()
    project.burst()
    assert [(job.result(0), job.failures) for job in jobs] == [(1, [])] * 2


def test_a_killed_process_is_replaced_and_its_job_runs_again(project, trail):
    job = project.write(SLOW).slow.enqueue()
    worker = project.worker()
    signals.send(trail.wait_for(1)[0], signals.KILL)
    trail.open_gate()
    assert job.result(DEADLINE) == 2
    assert f"{signals.WAS_KILLED} while running {job.id}" in worker.stderr


def test_processes_die_with_their_supervisor(project, trail):
    jobs = project.write(SLOW).slow.enqueue_many([(), ()])
    worker = project.worker("--processes", "2")
    pids = trail.wait_for(2)
    worker.kill()
    eventually(lambda: not any(map(is_running, pids)))
    trail.open_gate()
    project.worker()
    assert [job.result(DEADLINE) for job in jobs] == [2, 2]


def test_a_killed_workers_job_is_still_found_behind_a_delayed_and_a_finished_one(project, trail):
    module = project.write(SLOW + "quick = app.task(name='quick')(lambda: None)")
    module.slow.using(delay=3600).enqueue()
    finished, job = module.quick.enqueue(), module.slow.enqueue()
    worker = project.worker()
    [pid] = trail.wait_for(1)
    finished.result(DEADLINE)
    worker.kill()
    eventually(lambda: not is_running(pid))
    assert job.state in ("queued", "running")


def test_a_worker_dies_with_the_program_that_started_it(project, trail, children):
    job = project.write(SLOW).slow.enqueue()
    program = children.python(
        "import jobs\nwith jobs.app.worker() as worker: print(worker.pid); input()",
        cwd=project.folder,
    )
    pids = [int(program.line()), *trail.wait_for(1)]
    program.kill()
    eventually(lambda: not any(map(is_running, pids)))
    assert (job.state, job.attempts) == ("queued", 0)
