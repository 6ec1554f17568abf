"""What is taken for a job is freed, announced, or given back."""

import os
import signal
import threading
import time

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import current_job
from stowq.tasks._store.limits.limits import Limits, Request, Start


@pytest.mark.parametrize("limit", ["concurrency", "tenant_concurrency"])
@pytest.mark.parametrize("short", [0, DEADLINE], ids=["long job", "short job"])
def test_a_freed_slot_wakes_another_worker(app, trail, monkeypatch, limit, short):
    monkeypatch.setattr("stowq.tasks._store.limits.limits._BACKSTOP_SECONDS", 10 * DEADLINE)
    monkeypatch.setattr("stowq.tasks._store.limits.slots._SHORT_JOB_SECONDS", short)

    @app.task(**{limit: 1})
    def work():
        trail.note("started")
        trail.wait_at_gate()

    free = app.task(name="free", queue="other")(lambda: None)
    work.enqueue()
    with app.worker(queues=["default"]), app.worker(queues=["other"]):
        trail.wait_for(1)
        second = work.using(queue="other").enqueue()
        free.enqueue().result(DEADLINE)
        assert second.state == "queued"
        trail.open_gate()
        second.result(DEADLINE)


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("limit", ["concurrency", "tenant_concurrency"])
def test_short_jobs_go_on_with_no_backstop(app, monkeypatch, limit, processes):
    monkeypatch.setattr("stowq.tasks._store.limits.limits._BACKSTOP_SECONDS", 10 * DEADLINE)

    async def on_the_loop():
        pass

    jobs = app.task(on_the_loop, **{limit: 1}).enqueue_many([()] * 100)
    jobs += app.task(name="in a thread", **{limit: 1})(lambda: None).enqueue_many([()] * 100)
    with app.worker(processes=processes, concurrency=3):
        for job in jobs:
            job.result(DEADLINE)


LIMITS = {
    "rate_limit": "1/h",
    "concurrency": 1,
    "tenant_rate_limit": "1/h",
    "tenant_concurrency": 1,
}


@pytest.mark.parametrize("event", ["cancel", "overtake"])
def test_all_is_given_back_when_the_offered_job_is_not_the_next(app, monkeypatch, event):
    take, ran = Limits.take, []
    with app.testing() as test:
        task = app.task(name="limited", **LIMITS)(lambda text: ran.append(text))
        free = app.task(name="free", priority=1)(lambda: ran.append("free"))
        free.enqueue()
        test.drain()
        first = task.enqueue("first")
        events = [first.cancel if event == "cancel" else free.enqueue]

        def take_and_meddle(*args):
            answer = take(*args)
            while events:
                events.pop()()
            return answer

        monkeypatch.setattr(Limits, "take", take_and_meddle)
        test.drain()
        task.enqueue("second")
        test.drain()
    assert ran == (["free", "second"] if event == "cancel" else ["free", "free", "first"])


@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])
@pytest.mark.parametrize("unused", range(3))
@pytest.mark.parametrize("earlier", range(3))
def test_a_turn_is_given_back_from_among_later_ones(app, limit, unused, earlier):
    with app.testing() as test:
        limits = app._store.backend._limits
        request = Request(app.task(name="t", **{limit: "3/100s"})(lambda: None), "default", 0, "a")

        def take():
            test.advance(1)
            return limits.take(request, ["default"])

        for _ in range(earlier):
            take()
        test.advance(100)
        starts = [take() for _ in range(3)]
        limits.give_back(request, starts.pop(unused))
        starts.append(take())
        assert all(isinstance(start, Start) for start in starts)
        assert take().until == starts[0].time + 100
        test.advance(starts[0].time + 99 - test.now.timestamp())
        assert isinstance(take(), Start)
        assert limits.take(request, ["default"]).until == starts[1].time + 100


def test_a_job_that_is_found_dead_spends_no_turn(app):
    @app.task(rate_limit="2/h", retry=stowq.Retry(attempts=1))
    def work(dies: bool):
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    killer, job = work.enqueue_many([(True,), (False,)])
    with app.worker():
        job.result(DEADLINE)
    assert killer.state == "dead"


def test_a_poison_job_spends_no_turn_while_the_quarantine_keeps_it_out(make_app):
    app, both = make_app(queues=["other"]), threading.Barrier(2)

    @app.task(rate_limit="6/h", concurrency=2, retry=stowq.Retry(attempts=3))
    def work():
        if current_job().attempt <= 2:
            both.wait(DEADLINE)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)

    jobs = [work.enqueue(), work.using(queue="other").enqueue()]
    app.worker(processes=1, concurrency=2, burst=True).run()
    assert [job.state for job in jobs] == ["succeeded"] * 2


def test_a_burst_ends_when_the_jobs_that_it_waits_for_are_cancelled(app):
    first, second = app.task(name="rare", rate_limit="1/day")(lambda: None).enqueue_many([()] * 2)
    burst = threading.Thread(target=app.worker(processes=0, burst=True).run, daemon=True)
    burst.start()
    first.result(DEADLINE)
    assert second.cancel()
    eventually(lambda: not burst.is_alive())


@pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])
def test_a_start_by_a_clock_that_was_fast_costs_one_period(app, limit):
    with app.testing() as test:
        task, backend = app.task(name="call", **{limit: "1/m"})(lambda: None), app._store.backend
        backend.now += 86_400
        backend._limits.take(Request(task, "default", 0, None), ["default"])
        backend.now -= 86_400
        task.enqueue()
        assert (test.run_for(59), test.run_for(1)) == (0, 1)
