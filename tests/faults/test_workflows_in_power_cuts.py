"""A power cut can undo the latest acks and deaths, but not one that other jobs have acted on."""

import os

import pytest

import stowq
from stowq.tasks import GiveUp, current_job


def end_a_job_and_die(location, how):
    """Runs in a process of its own, which dies as soon as the waiter starts."""
    app = stowq.Tasks(location)

    @app.task
    def first() -> None:
        if how == "cancelled":
            app.job(current_job().id).cancel(running=True)
        raise GiveUp

    waiter = app.task(name="waiter")(lambda: os._exit(0))
    waiter.using(after=[first.using(job_name="first").enqueue()], when="ended").enqueue()
    with app.worker(processes=0, burst=True, concurrency=1):
        pass
    os._exit(1)


@pytest.mark.parametrize("how", ["dead", "cancelled"])
def test_the_end_that_released_a_waiter_outlives_a_power_cut(disk, children, how):
    children.python(end_a_job_and_die, disk.point / "tasks", how).finish()
    disk.cut_power()
    with stowq.Tasks(disk.point / "tasks") as app:
        assert app.job(name="first").state == how
