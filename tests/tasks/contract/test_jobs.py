import asyncio
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import JobCancelled, JobFailed, _job, current_job
from stowq.tasks._store.jobs import JobStore

ONCE = stowq.Retry(attempts=1)


@dataclass
class Order:
    id: UUID
    total: Decimal
    placed: datetime


def add(a: int, b: int = 1) -> int:
    return a + b


def test_a_job_is_queued_then_running_then_succeeded(app, trail):
    @app.task
    def work() -> str:
        trail.note("started")
        trail.wait_at_gate()
        return "done"

    job = work.enqueue()
    assert (job.state, job.attempts) == ("queued", 0)
    with app.worker():
        trail.wait_for(1)
        assert (job.state, job.attempts) == ("running", 1)
        trail.open_gate()
        assert job.result(DEADLINE) == "done"
    info = job.info()
    assert (info.state, info.attempts, info.failures, info.task) == ("succeeded", 1, [], work.name)
    assert info.enqueued_at <= info.started_at <= info.finished_at


def test_arguments_and_results_arrive_with_their_types(app, trail):
    @app.task
    def echo(order: Order, pair: tuple[int, str], tags: set[str], by_id: dict[int, str]) -> Order:
        trail.note(repr((order, pair, tags, by_id)))
        return order

    india = timezone(timedelta(hours=5, minutes=30))
    order = Order(uuid4(), Decimal("19.90"), datetime(2030, 1, 2, 3, 4, 5, 6, india))
    sent = order, (1, "a"), {"x"}, {7: "seven"}
    with app.worker():
        assert repr(echo.enqueue(*sent).result(DEADLINE)) == repr(order)
    assert trail.notes == [repr(sent)]


@pytest.mark.parametrize("value", [None, 0, "", b"", False, []])
def test_an_empty_result_is_a_result(app, value):
    job = app.task(name="empty")(lambda: value).enqueue()
    with app.worker():
        result = job.result(DEADLINE)
    assert (result, type(result), job.state) == (value, type(value), "succeeded")


def test_result_times_out_and_the_job_stays(app):
    job = app.task(add).enqueue(1)
    for timeout in (0, timedelta(milliseconds=20)):
        with pytest.raises(TimeoutError, match="still queued"):
            job.result(timeout)
    assert job.state == "queued"


def test_a_waiter_does_not_poll(app, monkeypatch):
    job = app.task(add).enqueue(1)
    looks, look_up = [], JobStore.status
    monkeypatch.setattr(JobStore, "status", lambda *a: (look_up(*a), looks.append(1))[0])
    with pytest.raises(TimeoutError):
        job.result(0.3)
    # Before it watches, once it does, and when its time is up.
    assert len(looks) <= 3


@pytest.mark.parametrize("ending", ["succeeded", "dead", "cancelled"])
@pytest.mark.parametrize("way", ["sync", "async"])
def test_a_waiter_is_woken_when_its_job_ends(app, trail, monkeypatch, way, ending):
    @app.task(retry=ONCE)
    def work():
        trail.wait_at_gate()
        assert ending == "succeeded"

    job = work.using(delay=3600 if ending == "cancelled" else None).enqueue()
    looks, look_up, ended = [], JobStore.status, []

    def wait():
        try:
            job.result() if way == "sync" else asyncio.run(job.result_async())
            ended.append("succeeded")
        except (JobFailed, JobCancelled) as error:
            ended.append("dead" if isinstance(error, JobFailed) else "cancelled")

    with app.worker():
        monkeypatch.setattr(_job, "_BACKSTOP", 3600)
        monkeypatch.setattr(JobStore, "status", lambda *a: (look_up(*a), looks.append(1))[0])
        threading.Thread(target=wait, daemon=True).start()
        eventually(lambda: len(looks) >= 2)
        job.cancel() if ending == "cancelled" else trail.open_gate()
        assert eventually(lambda: ended) == [ending]


def test_async_callers_enqueue_and_wait(app):
    @app.task
    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return 2 * n

    async def main():
        async with app, app.worker(concurrency=10):
            jobs = await asyncio.gather(*(double.enqueue_async(n) for n in range(20)))
            jobs += await double.enqueue_many_async([(20,), (21,)])
            jobs[0] = await app.job_async(jobs[0].id)
            return await asyncio.gather(*(job.result_async(DEADLINE) for job in jobs))

    assert asyncio.run(main()) == [2 * n for n in range(22)]


def test_a_cancelled_wait_leaves_the_job_alone(app):
    job = app.task(add).enqueue(1)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(job.result_async(), 0.05))
    with app.worker():
        assert job.result(DEADLINE) == 2


def test_an_id_is_good_in_another_process(app, location, children):
    job = app.task(add).enqueue(20, b=22)
    waiter = children.python(
        "import stowq, sys; print(stowq.Tasks(sys.argv[1]).job(sys.argv[2]).result())",
        location,
        job.id,
    )
    with app.worker():
        assert waiter.finish() == ["42"]


def test_an_id_cannot_be_made_from_its_neighbour(app):
    first, second = app.task(add).enqueue_many([(1,), (2,)])
    assert app.job(f" {first.id}\n") == first != second
    guess = f"{second.id.rpartition('.')[0]}.{first.id.rpartition('.')[2]}"
    for wrong in (guess, "", "../../etc", "é", first.id[:-1], "default.0"):
        with pytest.raises(stowq.NotFound, match="unknown"):
            app.job(wrong)


def test_a_result_expires_by_age(make_app):
    app = make_app(keep_results=0.05)
    job = app.task(add).enqueue(1)

    def expired():
        try:
            app.job(job.id)
        except stowq.NotFound as error:
            return str(error)

    with app.worker():
        assert "expired" in eventually(expired)


def test_a_job_with_no_result_has_expired_though_those_around_it_are_unsettled(make_app, trail):
    app = make_app(keep_results=0)
    task, waiting = app.task(add), app.task(name="wait")(trail.wait_at_gate)
    task.using(delay=3600).enqueue(1)
    finished, running = task.enqueue(1), waiting.enqueue()
    with app.worker():
        with pytest.raises(stowq.NotFound, match="expired"):
            finished.result(DEADLINE)
        eventually(lambda: running.state == "running")
        trail.open_gate()


def test_only_the_newest_results_are_kept(make_app):
    app = make_app(max_results=3)
    jobs = app.task(add).enqueue_many((n,) for n in range(5))
    with app.worker(burst=True):
        pass
    assert [job.result(0) for job in jobs[2:]] == [3, 4, 5]
    with pytest.raises(stowq.NotFound, match="expired"):
        jobs[1].result(0)


def test_a_delayed_job_is_scheduled_until_it_is_due(app):
    task = app.task(add)
    due = datetime.now(UTC) + timedelta(seconds=0.3)
    later, soon = task.using(delay=3600).enqueue(1), task.using(delay=due).enqueue(2)
    with app.worker():
        assert soon.result(DEADLINE) == 3
    assert soon.info().started_at >= due - timedelta(milliseconds=1)
    assert later.state == "scheduled"
    assert later.info().due_at > due + timedelta(minutes=59)


def test_a_cancelled_job_never_runs(app, make_app, trail):
    task = app.task(name="note")(trail.note)
    queued, scheduled = task.enqueue("queued"), task.using(delay=3600).enqueue("scheduled")
    kept = task.enqueue("kept")
    assert make_app().job(queued.id).cancel() and scheduled.cancel()
    assert not queued.cancel() and not queued.retry()
    with app.worker():
        kept.result(DEADLINE)
    assert trail.notes == ["kept"]
    assert (queued.state, scheduled.state) == ("cancelled", "cancelled")
    with pytest.raises(JobCancelled):
        queued.result()


def test_a_running_or_finished_job_cannot_be_cancelled(app, trail):
    job = app.task(name="wait")(trail.wait_at_gate).enqueue()
    with app.worker():
        eventually(lambda: job.state == "running")
        assert not job.cancel()
        trail.open_gate()
        job.result(DEADLINE)
    assert not job.cancel()
    assert job.state == "succeeded"


def test_a_cancel_that_races_a_worker_tells_the_truth(app, trail):
    task = app.task(name="note")(trail.note)
    with app.worker(processes=2):
        jobs = [(job := task.enqueue(n), job.cancel()) for n in range(100)]
        for job, cancelled in jobs:
            if not cancelled:
                job.result(DEADLINE)
    assert sorted(trail.notes) == [n for n, (_, cancelled) in enumerate(jobs) if not cancelled]
    assert all((job.state == "cancelled") == cancelled for job, cancelled in jobs)


def test_a_repeated_dedup_id_gives_the_first_job(app, trail):
    task = app.task(name="note")(trail.note)
    other = app.task(name="other")(lambda value: trail.note(value))
    first = task.using(dedup_id="17").enqueue("first")
    assert task.using(dedup_id="17").enqueue("repeat").id == first.id
    other.using(dedup_id="17").enqueue("another task's")
    with app.worker(burst=True):
        pass
    assert trail.notes == ["first", "another task's"]


def test_a_task_learns_its_job(app):
    @app.task(queue="mail", retry=stowq.Retry(attempts=2))
    def look() -> list:
        job = current_job()
        return [job.id, job.task, job.queue, job.attempt, job.is_last_attempt, job.headers]

    job = look.using(headers={"request": "r1"}).enqueue()
    with app.worker():
        assert job.result(DEADLINE) == [job.id, look.name, "mail", 1, False, {"request": "r1"}]
    assert current_job() is None


def test_a_job_enqueues_another(app):
    @app.task
    def count_down(n: int) -> str:
        return count_down.enqueue(n - 1).id if n else "end"

    with app.worker():
        second = app.job(count_down.enqueue(1).result(DEADLINE))
        assert second.result(DEADLINE) == "end"
