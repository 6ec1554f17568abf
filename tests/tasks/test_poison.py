"""A job that kills its process dies alone, however long it and the others take."""

import os
import signal
import threading

import pydantic
import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import current_job

LONGER_THAN_QUARANTINE = 6


@pytest.mark.parametrize(("queue", "attempts"), [("default", 3), ("other", 3), ("default", 6)])
def test_a_slow_poison_job_takes_no_slow_job_along(app, queue, attempts):
    both, retry = threading.Barrier(2), stowq.Retry(attempts=attempts)

    def meets_the_other():
        is_quarantined = current_job().attempt > 2
        try:
            both.wait(LONGER_THAN_QUARANTINE if is_quarantined else DEADLINE)
        except threading.BrokenBarrierError:
            return False
        return True

    @app.task(retry=retry)
    def poison():
        if current_job().attempt <= 3:
            meets_the_other()
        os.kill(os.getpid(), signal.SIGKILL)

    @app.task(retry=retry, queue=queue)
    def healthy():
        if meets_the_other():
            threading.Event().wait(DEADLINE)
        return "done"

    killer, job = poison.enqueue(), healthy.enqueue()
    with app.worker(processes=1, concurrency=2):
        assert job.result(DEADLINE) == "done"
        with pytest.raises(stowq.tasks.JobFailed):
            killer.result(DEADLINE)
    assert killer.attempts == attempts
    assert job.attempts <= 4


def test_quarantined_jobs_that_need_each_other_go_on_at_their_last_attempt(app, monkeypatch):
    monkeypatch.setattr("stowq._queue.poison.EXCLUSIVE_SECONDS", LONGER_THAN_QUARANTINE)
    both = threading.Barrier(2)

    @app.task(retry=stowq.Retry(attempts=3))
    def half():
        both.wait(DEADLINE)
        if current_job().attempt <= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    jobs = [half.enqueue(), half.enqueue()]
    with app.worker(processes=1, concurrency=2, grace=0):
        assert [job.result(DEADLINE) for job in jobs] == ["done", "done"]


def test_a_quarantined_job_keeps_its_permit_until_its_result_is_stored(app):
    both, has_begun, retry = threading.Barrier(2), threading.Event(), stowq.Retry(attempts=3)

    class Slow(pydantic.BaseModel):
        number: int

        @pydantic.field_serializer("number")
        def encode(self, number):
            if has_begun.wait(1):
                threading.Event().wait(DEADLINE)
            return number

    def healthy():
        if current_job().attempt <= 2:
            both.wait(DEADLINE)
            threading.Event().wait(DEADLINE)
        return Slow(number=1)

    def poison():
        if current_job().attempt <= 2:
            both.wait(DEADLINE)
        has_begun.set()
        os.kill(os.getpid(), signal.SIGKILL)

    job = app.task(healthy, retry=retry).enqueue()
    app.task(poison, retry=retry, queue="other").enqueue()
    with app.worker(processes=1, concurrency=2, queues=["default", "other"], grace=0):
        assert job.result(DEADLINE) == {"number": 1}
