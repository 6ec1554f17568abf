import asyncio
import contextlib
import os
import signal
import threading
import time

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import JobFailed, WorkerFailed, current_job


def test_every_job_of_a_backlog_runs_once(app, trail):
    jobs = app.task(name="note")(trail.note).enqueue_many((n,) for n in range(600))
    with app.worker(processes=2, concurrency=2, burst=True):
        pass
    assert sorted(trail.notes) == list(range(600))
    assert {job.state for job in jobs} == {"succeeded"}


def test_quick_results_are_not_held_back_by_a_slow_job_of_the_same_task(app, trail):
    task = app.task(name="mostly_quick")(lambda slow: trail.wait_at_gate() if slow else None)
    *quick, slow = task.enqueue_many([(False,)] * 150 + [(True,)])
    with app.worker():
        assert quick[-1].result(DEADLINE) is None
        assert slow.state != "succeeded"
        trail.open_gate()


@pytest.mark.linux
def test_concurrency_counts_threads_and_coroutines_together(app, trail):
    @app.task
    def blocking():
        trail.note(os.getpid())
        trail.wait_at_gate()

    @app.task
    async def awaiting():
        trail.note(os.getpid())
        while not trail.gate.exists():
            await asyncio.sleep(0.005)

    jobs = [task.enqueue() for _ in range(4) for task in (blocking, awaiting)]
    with app.worker(processes=2, concurrency=3):
        pids = trail.wait_for(6)
        assert sorted(job.state for job in jobs) == ["queued"] * 2 + ["running"] * 6
        trail.open_gate()
        for job in jobs:
            job.result(DEADLINE)
    assert [pids.count(pid) for pid in set(pids)] == [3, 3]


@pytest.mark.parametrize(
    ("queues", "order"), [(["high", "low"], "hhhlll"), (["low"], "lll"), (None, "lhlhlh")]
)
def test_queues_go_by_priority_if_named_and_else_in_turn(app, trail, queues, order):
    for queue in ("low", "high"):
        task = app.task(name=queue, queue=queue)(lambda letter: trail.note(letter))
        task.enqueue_many([(queue[0],)] * 3)
    with app.worker(queues=queues, burst=True):
        pass
    assert "".join(trail.notes) == order


def test_jobs_in_a_queue_that_their_task_has_left_still_run(make_app):
    job = make_app().task(name="moved", queue="old")(lambda: None).enqueue()
    app = make_app()
    app.task(name="moved", queue="new")(lambda: "ran")
    with app.worker():
        assert job.result(DEADLINE) == "ran"


def test_a_burst_leaves_what_is_not_due(app):
    task = app.task(name="task", retry=stowq.Retry(delays=[3600]))(lambda n: 1 / n)
    jobs = [task.enqueue(1), task.enqueue(0), task.using(delay=3600).enqueue(1)]
    with app.worker(burst=True):
        pass
    assert [job.state for job in jobs] == ["succeeded", "scheduled", "scheduled"]


@pytest.mark.linux
def test_leaving_the_block_gives_back_what_outlasts_the_grace(app, trail):
    @app.task
    def work():
        trail.note("started")
        trail.wait_at_gate()

    running, waiting = work.enqueue_many([(), ()])
    with app.worker(grace=0):
        trail.wait_for(1)
    assert (running.state, running.attempts, waiting.state) == ("queued", 0, "queued")


def test_hooks_run_in_order_in_the_worker(app, trail):
    @app.on_startup
    def in_the_jobs_thread():
        trail.note(["startup", threading.get_ident()])

    @app.on_shutdown
    async def on_the_loop():
        trail.note("shutdown")

    @app.around_job
    @contextlib.contextmanager
    def surround(job):
        trail.note(["around", threading.get_ident()])
        yield

    @app.on_success
    async def success(job, result):
        trail.note(["success", result, (await (await app.job_async(job.id)).info_async()).state])

    app.on_failure(lambda job, error: trail.note(["failure", repr(error), job.is_last_attempt]))
    app.on_dead(lambda job, error: trail.note("dead"))
    app.task(name="invert", retry=stowq.Retry(attempts=1))(lambda n: 1 / n).enqueue_many(
        [(2,), (0,)]
    )
    with app.worker(burst=True):
        pass
    thread = trail.notes[0][1]
    assert trail.notes == [
        ["startup", thread],
        ["around", thread],
        ["success", 0.5, "succeeded"],
        ["around", thread],
        ["failure", "ZeroDivisionError('division by zero')", True],
        "dead",
        "shutdown",
    ]


def test_async_hooks_and_tasks_share_one_loop(app):
    loops = []

    @app.on_startup
    async def remember():
        loops.append(asyncio.get_running_loop())

    @app.task
    async def same_loop() -> bool:
        return loops == [asyncio.get_running_loop()]

    with app.worker():
        assert same_loop.enqueue().result(DEADLINE) is True


def test_a_hook_that_raises_changes_no_job(app):
    app.on_success(lambda job, result: 1 / 0)
    jobs = app.task(name="fine")(lambda: current_job().attempt).enqueue_many([(), ()])
    with app.worker():
        assert [job.result(DEADLINE) for job in jobs] == [1, 1]


def test_a_failed_start_is_raised_and_takes_no_job(app):
    app.on_startup(lambda: os.environ["NO_SUCH_SETTING"])
    job = app.task(name="task")(lambda: None).enqueue()
    with pytest.raises(WorkerFailed, match="KeyError: 'NO_SUCH_SETTING'"), app.worker(processes=2):
        pass
    assert (job.state, job.attempts) == ("queued", 0)


@pytest.mark.linux
def test_a_queue_that_is_made_after_the_start_is_served_and_keeps_time(make_app, forever):
    app, newer = make_app(), make_app(queues=["new"])
    app.task(name="stuck", timeout=0.05, retry=stowq.Retry(attempts=1))(forever)
    stuck = newer.task(name="stuck")(forever)
    with app.worker(), pytest.raises(JobFailed, match="JobTimeout"):
        stuck.using(queue="new").enqueue().result(DEADLINE)


def test_an_idle_process_runs_its_shutdown_hooks_even_with_no_grace(app, trail):
    app.on_shutdown(lambda: (time.sleep(0.02), trail.note("shutdown")))
    with app.worker(grace=0):
        pass
    assert trail.notes == ["shutdown"]


@pytest.mark.linux
def test_a_program_learns_that_its_worker_was_killed(app):
    with pytest.raises(WorkerFailed, match="SIGKILL"), app.worker() as worker:
        os.kill(worker.pid, signal.SIGKILL)


@pytest.mark.linux
def test_a_process_that_keeps_dying_with_no_job_is_not_restarted_in_a_tight_loop(app, trail):
    @app.on_startup
    def doomed():
        trail.note(time.monotonic())
        threading.Thread(
            target=lambda: (trail.wait_at_gate(), time.sleep(0.1), os._exit(1))
        ).start()

    begun = time.monotonic()
    with app.worker():
        trail.open_gate()
        assert trail.wait_for(2)[1] >= begun + 1


@pytest.mark.linux
def test_a_burst_ends_though_a_job_left_a_thread_behind(app, forever, monkeypatch):
    monkeypatch.setattr("stowq.tasks._worker.executor._CANCEL_SECONDS", 0.05)

    @app.task(timeout=0.05, retry=stowq.Retry(attempts=1))
    async def work():
        await asyncio.to_thread(forever)

    job = work.enqueue()
    with app.worker(burst=True):
        pass
    assert job.state == "dead"
