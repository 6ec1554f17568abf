"""Which job of a limited task gets the next turn or slot."""

from pathlib import Path

import pytest

from rig.waiting import DEADLINE, eventually


@pytest.fixture
def app(make_app):
    return make_app(queues=["other"])


@pytest.mark.parametrize("queue", ["default", "other"])
@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])
def test_an_urgent_job_gets_the_next_turn(app, queue, limit):
    ran = []
    with app.testing() as test:
        task = app.task(name="call", **{limit: "1/m"})(lambda text: ran.append(text))
        task.enqueue_many([("bulk",)] * 10)
        task.using(queue=queue, priority=1).enqueue_many([("urgent",)] * 3)
        test.run_for(200)
        task.using(queue=queue, priority=1).enqueue_many([("urgent",)] * 2)
        test.run_for(180)
    assert ran == ["urgent"] * 3 + ["bulk"] + ["urgent"] * 2 + ["bulk"]


def test_it_does_so_from_behind_other_tasks_jobs(app):
    ran = []
    with app.testing() as test:
        task = app.task(name="call", rate_limit="1/h")(lambda text: ran.append(text))
        free = app.task(name="free", queue="other", priority=9)(lambda: None)
        free.enqueue_many([()] * 5)
        task.enqueue("bulk")
        task.using(queue="other", priority=1).enqueue("urgent")
        assert test.drain() == 6
    assert ran == ["urgent"]


def test_equal_queues_take_turns(app):
    ran = []
    with app.testing() as test:
        task = app.task(name="call", rate_limit="1/s")(lambda text: ran.append(text))
        free = app.task(name="free", queue="other")(lambda: None)
        for queue in ("default", "other"):
            task.using(queue=queue).enqueue_many([(queue,)] * 5)
        for _ in range(10):
            free.enqueue()
            test.drain()
            test.advance(1)
    assert ran == ran[:2] * 5


def test_it_gets_the_next_slot_from_a_worker_of_another_queue(app, location, trail, monkeypatch):
    monkeypatch.setattr("stowq.tasks._store.limits.line.GRACE_SECONDS", DEADLINE)

    @app.task(concurrency=1)
    def work(text: str):
        trail.note(text)
        trail.wait_at_gate()

    def both_wait():
        [line] = [path.read_text() for path in Path(location).glob("run/limits/*.line")]
        return "default" in line and "other" in line

    bulk = work.enqueue_many([("bulk",)] * 3)
    with app.worker(queues=["default"], concurrency=2), app.worker(queues=["other"]):
        trail.wait_for(1)
        work.using(queue="other", priority=5).enqueue_many([("urgent",)] * 3)
        eventually(both_wait)
        trail.open_gate()
        bulk[-1].result(DEADLINE)
    assert trail.notes == ["bulk", "urgent", "urgent", "urgent", "bulk", "bulk"]


def test_a_worker_that_has_left_keeps_no_turn_from_the_others(app, trail):
    @app.task(concurrency=1)
    def work():
        trail.note("started")
        trail.wait_at_gate()

    free = app.task(name="free", queue="other")(lambda: None)
    bulk = work.enqueue_many([()] * 3)
    with app.worker(queues=["default"]):
        trail.wait_for(1)
        urgent = work.using(queue="other", priority=5).enqueue()
        with app.worker(queues=["other"]):
            free.enqueue().result(DEADLINE)
        trail.open_gate()
        bulk[-1].result(DEADLINE)
    assert urgent.state == "queued"
