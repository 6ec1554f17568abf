"""Jobs whose task a worker does not have, or has only later."""

import pytest

from rig.waiting import DEADLINE, eventually


def answer():
    return 42


def test_a_burst_leaves_them_queued_for_a_worker_that_has_the_task(app, make_app, caplog):
    newer = make_app()
    jobs = newer.task(answer, name="new").enqueue_many([()] * 3)
    known = app.task(answer, name="old").enqueue()
    app.worker(processes=0, burst=True).run()
    assert known.state == "succeeded"
    assert {(job.state, job.attempts) for job in jobs} == {("queued", 0)}
    assert caplog.text.count("jobs of new wait for a worker that has that task") == 1
    newer.worker(processes=0, burst=True).run()
    assert [job.result(0) for job in jobs] == [42] * 3


def test_a_running_worker_notices_a_task_that_is_defined_later(app, make_app, caplog):
    job = make_app().task(answer, name="new").enqueue()
    with app.worker(processes=0):
        eventually(lambda: "jobs of new wait" in caplog.text)
        app.task(answer, name="new")
        assert job.result(DEADLINE) == 42


def test_a_worker_tries_to_load_a_task_and_keeps_its_limit(app, make_app):
    first, second = make_app().task(answer, name="lazy").enqueue_many([()] * 2)
    free = app.task(answer, name="free")

    def load(name):
        free.enqueue()  # A module may use stowq as it is imported.
        return app.task(answer, name=name, rate_limit="1/day")

    app._registry.load_task = load
    with app.worker(processes=0):
        first.result(DEADLINE)
        free.enqueue().result(DEADLINE)
    assert second.state == "queued"


def test_they_expire_all_the_same(app, make_app):
    job = make_app().task(answer, name="new").using(expires=0.5).enqueue()
    with app.worker(processes=0):
        # Asking for the job's state would end it too.
        eventually(lambda: app._store.backend.results.get("default", 0))
    assert job.state == "cancelled"


@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])
def test_a_task_that_is_defined_again_has_its_new_limit(app, limit):
    with app.testing() as test:
        app.task(answer).enqueue()
        assert test.drain() == 1
        jobs = app.task(answer, **{limit: "1/m"}).enqueue_many([()] * 5)
        assert (test.drain(), test.run_for(60)) == (1, 1)
        assert [(job.state, job.attempts) for job in jobs[2:]] == [("queued", 0)] * 3
        app.task(answer)
        assert test.run_for(60) == 3
