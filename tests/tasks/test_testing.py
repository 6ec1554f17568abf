import asyncio
import contextlib
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import stowq
from stowq.tasks import current_job


def test_retries_follow_the_clock_to_the_second(app):
    task = app.task(name="bad", retry=stowq.Retry(delays=[60, 600]))(lambda: 1 / 0)
    with app.testing() as test:
        job = task.enqueue()
        assert (test.drain(), job.state) == (1, "scheduled")
        test.advance(59)
        assert test.drain() == 0
        test.advance(1)
        assert (job.state, test.drain()) == ("queued", 1)
        test.advance(timedelta(minutes=10))
        assert (test.drain(), job.state, job.attempts) == (1, "dead", 3)


def test_the_default_policy_outlasts_ten_minutes_of_outage(app):
    task = app.task(name="bad")(lambda: 1 / 0)
    with app.testing() as test:
        job = task.enqueue()
        test.run_for(600)
        assert job.state == "scheduled"
        test.run_for(timedelta(days=1))
        assert (job.state, job.attempts) == ("dead", 12)


def test_the_real_location_is_left_alone(app, tmp_path):
    task = app.task(name="task")(lambda: None)
    with app.testing() as test:
        task.enqueue()
        assert test.drain() == 1
    assert list(tmp_path.iterdir()) == []
    real = task.enqueue()
    with app.testing() as test:
        assert test.drain() == 0
    assert real.state == "queued"


def test_delays_keys_and_dedup_are_the_real_ones(app):
    seen, start = [], datetime(2020, 1, 1, tzinfo=UTC)
    task = app.task(name="task")(lambda value: seen.append((value, test.now - start)))
    with app.testing(now=start) as test:
        late = task.using(key="k", delay=start + timedelta(hours=1)).enqueue("late")
        first = task.using(key="k", dedup_id="d").enqueue("first")
        assert task.using(dedup_id="d").enqueue("repeat") == first
        assert test.pending() == [late, first]
        test.run_for(7200)
        assert task.using(dedup_id="d").enqueue("after the window") != first
    assert seen == [("first", timedelta(0)), ("late", timedelta(hours=1))]


@pytest.mark.parametrize(
    ("rate", "count", "period"),
    [("3/s", 3, 1), ("2 per Minute", 2, 60), (" 5 / 10s ", 5, 10), ("0.5/h", 1, 7200)],
)
def test_no_period_holds_more_starts_than_the_rate_allows(app, rate, count, period):
    starts = []
    task = app.task(name="task", rate_limit=rate)(lambda: starts.append(test.now.timestamp()))
    with app.testing() as test:
        task.enqueue_many([()] * (6 * count))
        assert test.drain() == count
        test.run_for(7 * period)
    assert len(starts) == 6 * count
    assert min(b - a for a, b in zip(starts, starts[count:], strict=False)) >= period


def test_results_expire_on_the_clock(app):
    with app.testing() as test:
        job = app.task(name="task")(lambda: 1).enqueue()
        test.drain()
        test.advance(86_399)
        assert job.result() == 1
        test.advance(1)
        with pytest.raises(stowq.NotFound, match="expired"):
            job.result()


def test_waiting_for_a_job_that_nothing_will_run_fails_at_once(app):
    with app.testing():
        with pytest.raises(TimeoutError, match=r"drain\(\)"):
            app.task(name="task")(lambda: 1).enqueue().result()
        with pytest.raises(RuntimeError, match=r"drain\(\)"):
            app.worker().run()
        with pytest.raises(RuntimeError, match=r"drain\(\)"):
            app.worker(burst=True).start()


def test_a_lifespan_that_starts_a_worker_and_closes_the_application_leaves_the_jobs_to_the_test(
    app, location
):
    double = app.task(name="double")(lambda n: 2 * n)

    @asynccontextmanager
    async def lifespan(_):
        async with app, app.worker(processes=2):
            yield

    api = FastAPI(lifespan=lifespan)
    api.post("/")(lambda: double.enqueue(21).id)
    with app.testing() as test:
        for _ in range(2):
            with TestClient(api) as client:
                job = app.job(client.post("/").json())
                assert (job.state, app.workers()) == ("queued", [])
            assert (test.drain(), job.result()) == (1, 42)
    assert not Path(location).exists()


def test_async_tests_run_async_tasks_on_their_own_loop(app):
    loops = []

    @app.task
    async def task():
        loops.append(asyncio.get_running_loop())

    @app.on_success
    async def hook(job, result):
        loops.append(asyncio.get_running_loop())

    async def main():
        async with app.testing() as test:
            await task.enqueue_async()
            assert await test.drain_async() == 1
        assert loops == [asyncio.get_running_loop()] * 2

    asyncio.run(main())


def test_a_job_that_enqueues_itself_for_ever_is_an_error(app, monkeypatch):
    monkeypatch.setattr("stowq.tasks._testing._MAX_ATTEMPTS_PER_DRAIN", 10)
    task = app.task(name="again")(lambda: task.enqueue().id)
    with app.testing() as test, pytest.raises(RuntimeError, match="enqueue itself"):
        task.enqueue()
        test.drain()


def test_hooks_carry_context_from_the_caller_to_the_job(app):
    @app.around_enqueue
    @contextlib.contextmanager
    def stamp(outgoing):
        outgoing.headers["request"] = f"for {outgoing.task}"
        yield

    with app.testing() as test:
        job = app.task(name="look")(lambda: current_job().headers).enqueue()
        test.drain()
        assert job.result() == {"request": "for look"}


def traced(location):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    app = stowq.Tasks(location)
    task = app.task(name="t")(lambda: hex(trace.get_current_span().get_span_context().trace_id))
    with trace.get_tracer("shop").start_as_current_span("request") as span:
        job = task.enqueue()
    with app.worker():
        assert job.result() == hex(span.get_span_context().trace_id)


def test_a_job_runs_in_the_trace_that_enqueued_it(children, location):
    children.python(traced, location).finish()


@pytest.mark.parametrize("looks_early", [True, False])
def test_jobs_are_listed_newest_first_although_the_clock_stands_still(app, looks_early):
    here = app.task(name="here")(lambda: None)
    there = app.task(name="there", queue="other")(lambda: None)
    with app.testing() as test:
        jobs = [*here.enqueue_many([(), (), ()]), there.enqueue(), here.enqueue()]
        for task in (there, here):
            for when in ("ended", "failed", "succeeded"):
                jobs.append(task.using(after=[jobs[0]], when=when).enqueue())
        jobs += [asyncio.run(there.enqueue_async()), here.using(job_name="n").enqueue()]
        jobs.append(there.enqueue())
        newest_first = [job.id for job in reversed(jobs)]
        if looks_early:
            assert [each.id for each in app.jobs()] == newest_first
        test.drain()
        assert [each.id for each in app.jobs()] == newest_first
        assert [each.id for each in app.jobs(before=jobs[6])] == newest_first[-6:]
