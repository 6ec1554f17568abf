"""What a running job can do, and what can be done to it: steps, progress, a cancel, its options."""

import asyncio
import os
import threading
import time
from dataclasses import dataclass
from decimal import Decimal

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import GiveUp, JobCancelled, JobFailed, JobProgress, RetryLater, current_job


@dataclass
class Charge:
    amount: Decimal


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


def test_a_step_runs_once_to_success_and_every_attempt_gets_the_same_value(app, trail):
    def charge(amount, *, name) -> Charge:
        trail.note(name)
        return Charge(Decimal(amount))

    def mail():
        trail.note("mail")
        if not trail.gate.exists():
            raise RetryLater
        return 1, 2

    @app.task(retry=stowq.Retry(attempts=2))
    def order() -> list:
        me = current_job()
        assert me.step("charge", charge, "9.90", name="charge") == Charge(Decimal("9.90"))
        assert me.step("mail", mail) == me.step("mail", mail) == [1, 2]
        return me.step("sorted", sorted, "ba")

    job = order.enqueue()
    burst(app)
    trail.open_gate()
    assert job.retry()
    burst(app)
    assert (job.result(0), trail.notes) == (["a", "b"], ["charge", "mail", "mail", "mail"])
    steps = app._store.steps(*app._store.parse_id(job.id))
    assert [(each.name, each.result) for each in steps][1:] == [
        ("mail", "[1, 2]"),
        ("sorted", "['a', 'b']"),
    ]
    order.enqueue()
    burst(app)
    assert trail.notes[4:] == ["charge", "mail"]


def test_an_async_task_has_steps_of_both_kinds(app, trail):
    async def fetch() -> Decimal:
        trail.note("fetch")
        return Decimal(1)

    @app.task
    async def job() -> bool:
        me = current_job()
        values = await me.step_async("a", fetch), await me.step_async("b", threading.get_ident)
        await me.progress_async(1)
        if me.attempt == 1:
            raise RetryLater
        return values[0] == Decimal(1) and values[1] != threading.get_ident()

    handle = job.enqueue()
    burst(app)
    assert (handle.result(0), trail.notes, handle.info().progress.done) == (True, ["fetch"], 1)


async def a_coroutine():
    pass


def wrongly_typed() -> int:
    return "text"


@pytest.mark.parametrize(
    ("function", "why"),
    [(object, "object"), (a_coroutine, "step_async"), (wrongly_typed, "Expected `int`")],
)
def test_a_step_whose_result_cannot_be_stored_is_not_run_again(app, function, why):
    job = app.task(name="job")(lambda: current_job().step("odd", function)).enqueue()
    burst(app)
    with pytest.raises(JobFailed, match=f"the step 'odd' ran, but .* cannot be stored: .*{why}"):
        job.result(0)
    assert job.attempts == 1


def test_the_last_progress_is_seen_while_the_job_runs_and_afterwards(app, trail):
    @app.task
    def count() -> None:
        me = current_job()
        for number in range(1, 5001):
            me.progress(number, 10_000, note="<b>\x1b\udc80")
        trail.wait_at_gate()
        for number in range(5001, 10_001):
            me.progress(number)
        for bad in [("1",), (-1,), (float("nan"),), (1, True), (1, 2, 3)]:
            with pytest.raises((TypeError, ValueError)):
                me.progress(*bad)

    job = count.enqueue()
    assert job.info().progress is None
    with app.worker(processes=0):
        eventually(lambda: job.info().progress == JobProgress(5000, 10_000, "<b>\x1b\\udc80"))
        assert (job.info().worker, job.info().state) == (os.getpid(), "running")
        trail.open_gate()
        job.result(DEADLINE)
    assert app.jobs()[0].progress == JobProgress(10_000)


@pytest.mark.parametrize(
    "kind", ["async", *(pytest.param(kind, marks=pytest.mark.linux) for kind in ("sync", "stuck"))]
)
def test_a_running_job_is_stopped_and_not_retried_and_its_waiter_hears(app, trail, kind):
    def sync():
        try:
            trail.note("started")
            while True:
                time.sleep(0.01 if kind == "sync" else 10 * DEADLINE)
        finally:
            trail.note("finally")

    async def coroutine():
        try:
            trail.note("started")
            await asyncio.sleep(10 * DEADLINE)
        finally:
            trail.note("finally")

    app.on_failure(lambda job, error: trail.note("hook"))
    job = app.task(name="long", timeout=None)(coroutine if kind == "async" else sync).enqueue()
    waiter = app.task(name="next")(lambda: 1).using(after=[job], when="failed").enqueue()
    with app.worker():
        trail.wait_for(1)
        assert not job.cancel()
        assert job.cancel(running=True)
        with pytest.raises(JobCancelled):
            job.result(DEADLINE)
        assert waiter.result(DEADLINE) == 1
    assert trail.notes == ["started"] + ["finally"] * (kind != "stuck")
    assert (job.attempts, job.failures, job.cancel(running=True)) == (1, [], False)


@pytest.mark.parametrize("end", ["return", "raise", "look"])
def test_a_cancelled_job_that_ends_by_itself_is_cancelled_all_the_same(app, trail, end):
    @app.task
    def work() -> None:
        time.sleep(0.02)
        trail.note(end == "look" and current_job().cancelled)
        trail.wait_at_gate()
        if end == "raise":
            raise GiveUp
        time.sleep(0.02 * (end == "look"))
        trail.note(end != "look" or current_job().cancelled)

    app.on_success(lambda job, result: trail.note("hook"))
    job = work.enqueue()
    with app.worker(processes=0, burst=True):
        trail.wait_for(1)
        assert job.cancel(running=True)
        trail.open_gate()
    assert (job.state, trail.notes) == ("cancelled", [False, True][: 1 + (end != "raise")])


def test_a_job_can_have_a_timeout_and_a_retry_policy_of_its_own(app):
    @app.task(timeout=0.001, retry=stowq.Retry(attempts=1))
    async def nap(seconds: float) -> None:
        await asyncio.sleep(seconds)

    twice = nap.using(timeout=0.01, retry=stowq.Retry(delays=[0])).enqueue(3600)
    endless, usual = nap.using(timeout=None).enqueue(0.05), nap.enqueue(3600)
    burst(app)
    assert [(job.state, job.attempts) for job in (twice, endless, usual)] == [
        ("dead", 2),
        ("succeeded", 1),
        ("dead", 1),
    ]
    assert "0.01 s" in twice.failures[0].error
    assert endless.info().headers == {}
    for options in ({"timeout": 0}, {"timeout": "1"}, {"retry": 3}, {"priority": 101}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            nap.using(**options)
