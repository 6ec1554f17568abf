import asyncio
import os
import signal
import sys
import threading

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import GiveUp, JobCancelled, JobFailed, RetryLater, current_job


def quick(attempts):
    return stowq.Retry(delays=[0.01] * (attempts - 1)) if attempts > 1 else stowq.Retry(attempts=1)


def wait_until_dead(job):
    with pytest.raises(JobFailed) as caught:
        job.result(DEADLINE)
    return caught.value


def test_a_failed_job_is_retried_and_keeps_its_history(app):
    @app.task(retry=quick(5))
    def flaky() -> int:
        if (attempt := current_job().attempt) < 3:
            raise ConnectionError(f"try {attempt}")
        return attempt

    job = flaky.enqueue()
    with app.worker():
        assert job.result(DEADLINE) == job.attempts == 3
    assert [each.error for each in job.failures] == [f"ConnectionError: try {n}" for n in (1, 2)]


def test_a_dead_job_has_every_traceback_and_can_be_retried(app, make_app, trail):
    @app.task(retry=quick(3))
    def needs_the_gate() -> str:
        if not trail.gate.exists():
            raise KeyError(current_job().attempt)
        return "through"

    job = needs_the_gate.enqueue()
    with app.worker():
        error = wait_until_dead(job)
        assert "KeyError: 3" in str(error)
        assert (job.state, job.attempts, error.failures) == ("dead", 3, job.failures)
        assert ["in needs_the_gate" in each.traceback for each in job.failures] == [True] * 3
        trail.open_gate()
        assert make_app().job(job.id).retry()
        assert job.result(DEADLINE) == "through"
    assert not job.retry()


def test_tasks_in_one_queue_keep_their_own_policies(app):
    jobs = [app.task(name=f"t{n}", retry=quick(n))(lambda: 1 / 0).enqueue() for n in (1, 4)]
    with app.worker():
        assert [len(wait_until_dead(job).failures) for job in jobs] == [1, 4]


def test_a_task_gives_up_with_attempts_left(app):
    @app.task
    def hopeless():
        raise GiveUp("no such user")

    job = hopeless.enqueue()
    with app.worker():
        assert "no such user" in str(wait_until_dead(job))
    assert job.attempts == 1


def test_a_task_chooses_its_next_wait(app):
    @app.task(retry=stowq.Retry(delays=[3600]))
    def throttled():
        if current_job().attempt == 1:
            raise RetryLater("429", delay=0.01)

    with app.worker():
        assert throttled.enqueue().result(DEADLINE) is None


@pytest.mark.parametrize("value", [threading.Lock(), 2**70], ids=["lock", "huge"])
def test_a_result_that_cannot_be_stored_makes_the_job_dead_at_once(app, value):
    job = app.task(name="odd")(lambda: value).enqueue()
    with app.worker():
        assert "ran, but its result cannot be stored" in str(wait_until_dead(job))
    assert job.attempts == 1


def test_exiting_or_cancelling_in_a_task_fails_only_that_job(app):
    async def exits():
        sys.exit(3)

    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(DEADLINE)

    async def times_out_by_itself():
        raise TimeoutError("mine")

    functions = [lambda: sys.exit(3), exits, cancels_itself, times_out_by_itself]
    tasks = [app.task(name=str(n), retry=quick(1))(each) for n, each in enumerate(functions)]
    pid = app.task(name="pid")(lambda: os.getpid())
    with app.worker():
        before = pid.enqueue().result(DEADLINE)
        errors = [wait_until_dead(task.enqueue()).failures[0].error for task in tasks]
        assert pid.enqueue().result(DEADLINE) == before
    assert errors == ["SystemExit: 3", "SystemExit: 3", "CancelledError", "TimeoutError: mine"]


@pytest.mark.linux
def test_a_job_that_kills_its_worker_dies_alone(app, trail):
    @app.task(retry=quick(2))
    def poison():
        trail.note("poison")
        os.kill(os.getpid(), signal.SIGKILL)

    @app.on_dead
    def tell(job, error):
        trail.note([type(error).__name__, job.attempt])

    note = app.task(name="note")(trail.note)
    before, job, after = note.enqueue("before"), poison.enqueue(), note.enqueue("after")
    with app.worker():
        wait_until_dead(job)
        after.result(DEADLINE)
    assert (job.attempts, before.attempts, after.attempts) == (2, 1, 1)
    assert sorted(map(str, trail.notes)) == [
        "['WorkerDied', 2]",
        "after",
        "before",
        "poison",
        "poison",
    ]


def test_a_job_of_an_unknown_task_waits_for_a_worker_that_knows_it(make_app):
    old, new = make_app(), make_app()
    known = old.task(name="known")(lambda: "old")
    job = new.task(name="added", retry=quick(1))(lambda: "new").enqueue()
    with old.worker():
        assert known.enqueue().result(DEADLINE) == "old"
    assert job.state in ("scheduled", "queued")
    with new.worker():
        assert job.result(DEADLINE) == "new"
    assert (job.attempts, job.failures) == (1, [])


def test_an_argument_that_the_worker_does_not_know_is_never_dropped(make_app, trail):
    old, new = make_app(), make_app()
    old.task(name="mail", retry=quick(1))(lambda to: trail.note(to))
    job = new.task(name="mail")(lambda to, dry_run=False: None).enqueue("a", dry_run=True)
    with old.worker():
        assert "unknown field `dry_run`" in str(wait_until_dead(job))
    assert trail.notes == []


def test_only_the_newest_dead_jobs_are_kept(make_app):
    app = make_app(max_dead=2)
    jobs = app.task(name="bad", retry=quick(1))(lambda: 1 / 0).enqueue_many([()] * 3)
    with app.worker():
        eventually(lambda: jobs[2].state == "dead")
    assert jobs[1].state == "dead"
    with pytest.raises(JobCancelled, match="max_dead dropped"):
        jobs[0].result(0)


def test_an_exception_that_is_falsy_still_fails_the_job(app):
    class Problems(Exception):
        def __len__(self):
            return 0

    @app.task(retry=quick(1))
    def validate():
        raise Problems

    with app.worker():
        assert "Problems" in str(wait_until_dead(validate.enqueue()))


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_crash_never_takes_the_last_attempt_of_a_job_that_had_ended(app, kind):
    def work(fatal):
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    async def work_async(fatal):
        work(fatal)

    task = app.task(retry=quick(1))(work if kind == "sync" else work_async)
    *ended, poison = task.enqueue_many([(False,)] * 150 + [(True,)])
    with app.worker():
        wait_until_dead(poison)
    assert {job.state for job in ended} == {"succeeded"}
