"""A job that kills its process dies alone, however long it and the others take."""

import os
import signal
import threading

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import current_job

LONGER_THAN_ISOLATION = 6


@pytest.mark.parametrize(("queue", "attempts"), [("default", 3), ("other", 3), ("default", 6)])
def test_a_slow_poison_job_takes_no_slow_job_along(app, queue, attempts):
    both, retry = threading.Barrier(2), stowq.Retry(attempts=attempts)

    def meets_the_other():
        is_suspect = current_job().attempt > 2
        try:
            both.wait(LONGER_THAN_ISOLATION if is_suspect else DEADLINE)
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
