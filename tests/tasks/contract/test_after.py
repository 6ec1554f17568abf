"""Jobs that wait for other jobs."""

import asyncio
import time

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import GiveUp, JobCancelled, RetryLater, current_job


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


def declare(app, trail):
    @app.task(name="work")
    def work(value: int) -> int:
        if value < 0 and not trail.gate.exists():
            raise GiveUp("negative")
        return value

    @app.task(name="join")
    def join() -> list:
        after = current_job().after
        trail.note("join")
        return [job.result(0) if job.state == "succeeded" else job.state for job in after]

    return work, join


def test_a_job_is_blocked_until_all_have_succeeded_and_gets_them_in_order(app, trail):
    work, join = declare(app, trail)
    first = work.enqueue(1)
    burst(app)
    late = work.using(debounce="late", delay=3600).enqueue(0)
    others = work.enqueue_many([(3,), (4,)])
    job = join.using(after=[others[1], late, first.id, others[0], late]).enqueue()
    burst(app)
    assert (job.state, job.info().task, trail.notes) == ("blocked", "join", [])
    with app.worker():
        work.using(debounce="late").enqueue(2)
        assert job.result(DEADLINE) == [4, 2, 1, 3, 2]
    assert trail.notes == ["join"]


def test_a_job_whose_condition_holds_already_is_queued_at_once(app, trail):
    work, join = declare(app, trail)
    done = work.enqueue(1)
    burst(app)
    jobs = [join.using(after=after).enqueue() for after in ([done], [])]
    assert [job.state for job in jobs] == ["queued", "queued"]


ENDS = ["succeeded", "dead", "cancelled", "skipped"]
VERDICTS = {
    "succeeded": ["succeeded", "blocked", "cancelled", "cancelled"],
    "ended": ["succeeded"] * 4,
    "failed": ["cancelled", "succeeded", "succeeded", "cancelled"],
}


@pytest.mark.parametrize("is_early", [True, False])
def test_each_condition_meets_each_end(app, trail, is_early):
    work, join = declare(app, trail)
    good, cause = work.enqueue(1), work.enqueue(0)
    ends = [
        work.enqueue(1),
        work.enqueue(-1),
        work.enqueue(0),
        work.using(after=[cause]).enqueue(0),
    ]

    def waiters():
        return {
            when: [join.using(after=[good, job], when=when).enqueue() for job in ends]
            for when in VERDICTS
        }

    jobs = waiters() if is_early else None
    assert ends[2].cancel()
    assert cause.cancel()
    burst(app)
    jobs = jobs or waiters()
    burst(app)
    assert {when: [job.state for job in jobs[when]] for when in jobs} == VERDICTS
    assert jobs["ended"][1].result(0) == [1, "dead"]
    with pytest.raises(JobCancelled, match=f"waited for job {ends[2].id} to succeed"):
        jobs["succeeded"][2].result(0)
    assert "none of the jobs" in jobs["failed"][0].info().reason


def test_a_dead_job_that_is_retried_releases_its_waiter_and_no_condition_fires_twice(app, trail):
    work, join = declare(app, trail)
    job = work.enqueue(-1)
    waiters = [join.using(after=[job], when=when).enqueue() for when in VERDICTS]
    for _ in range(2):
        burst(app)
        assert job.retry()
    trail.open_gate()
    burst(app)
    assert [each.result(0) for each in waiters] == [[-1], ["dead"], ["dead"]]
    assert len(trail.notes) == 3


def test_a_job_that_was_dead_and_is_retried_has_not_ended(app, make_app, trail):
    work, join = declare(make_app(queues=["other"]), trail)
    declare(app, trail)
    first, dying = work.using(delay=3600).enqueue(0), work.using(queue="other").enqueue(-1)
    job = join.using(after=[first, dying], when="ended").enqueue()
    burst(app)
    assert app.job(dying.id).retry()
    assert app.job(first.id).cancel()
    assert job.state == "blocked"
    burst(app)
    assert job.result(0) == ["cancelled", "dead"]


def test_a_cancel_runs_down_a_chain(app, trail):
    work, _ = declare(app, trail)
    chain = [work.enqueue(0)]
    for number in range(50):
        chain.append(work.using(after=[chain[-1]]).enqueue(number))
    assert chain[10].cancel()
    assert not chain[10].cancel()
    burst(app)
    assert [job.state for job in chain] == ["succeeded"] * 10 + ["cancelled"] * 41


def test_many_jobs_can_wait_for_one_and_start_in_the_order_of_their_enqueueing(app, trail):
    work = app.task(name="work")(lambda n: (trail.note(n), n)[1])
    jobs = work.using(after=[work.enqueue(0)]).enqueue_many((n,) for n in range(30))
    burst(app)
    assert [job.result(0) for job in jobs] == trail.notes[1:] == list(range(30))


@pytest.mark.parametrize("limit", [{"max_results": 1}, {"keep_results": 0}])
def test_a_blocked_job_keeps_the_results_that_it_needs(make_app, trail, limit):
    app = make_app(**limit)
    work, _ = declare(app, trail)
    note = app.task(name="note")(lambda: trail.note([j.result(0) for j in current_job().after]))
    jobs = work.enqueue_many((n,) for n in range(20))
    note.using(after=jobs).enqueue()
    burst(app)
    assert trail.notes == [list(range(20))]
    burst(app)
    with pytest.raises(stowq.NotFound):
        jobs[0].result(0)


def test_a_dead_job_that_max_dead_drops_is_cancelled_and_its_waiter_hears(make_app, trail):
    app = make_app(max_dead=1)
    work, join = declare(app, trail)
    first, second = work.enqueue_many([(-1,), (-2,)])
    waiters = [join.using(after=[job]).enqueue() for job in (first, second)]
    burst(app)
    assert [job.state for job in (first, second)] == ["cancelled", "dead"]
    assert "max_dead" in first.info().reason
    assert [job.state for job in waiters] == ["cancelled", "blocked"]


def test_a_waiter_hears_of_a_job_that_was_taken_from_its_queue_by_hand(app, trail):
    work, join = declare(app, trail)
    job = work.using(delay=3600).enqueue(0)
    waiter = join.using(after=[job], when="failed").enqueue()
    with app.worker(processes=0):
        queue = app._store.queue("default")
        queue.cancel(next(iter(queue.replay())).position)
        assert waiter.result(DEADLINE) == ["cancelled"]


def test_a_job_that_expires_is_cancelled_and_its_waiters_hear(app, trail):
    work, join = declare(app, trail)
    queued = work.using(expires=0.001, delay=0.01).enqueue(0)
    blocked = work.using(expires=0.001, after=[work.using(delay=3600).enqueue(0)]).enqueue(0)
    waiter = join.using(after=[queued, blocked], when="ended").enqueue()
    with app.worker(processes=0):
        assert waiter.result(DEADLINE) == ["cancelled", "cancelled"]
    assert all("expired" in job.info().reason for job in (queued, blocked))


def test_a_dead_job_that_is_retried_past_its_expiry_runs(app, trail, monkeypatch):
    work, _ = declare(app, trail)
    job = work.using(expires=3600).enqueue(-1)
    burst(app)
    assert job.retry()
    monkeypatch.setattr(app._store, "now", lambda: time.time() + 7200)
    assert job.state == "queued"


def test_a_job_can_wait_for_the_one_that_makes_it_and_goes_when_that_is_cancelled(app, trail):
    work, _ = declare(app, trail)

    @app.task
    def parent() -> None:
        work.using(after=[current_job()], job_name="child").enqueue(1)
        raise RetryLater(delay=3600)

    job = parent.enqueue()
    burst(app)
    child = app.job(name="child")
    assert (child.state, child.after, job.after) == ("blocked", [job], [])
    assert job.cancel()
    assert child.state == "cancelled"


def test_a_long_list_is_checked_as_a_short_one_is(make_app, trail):
    app = make_app()
    work, join = declare(app, trail)
    gone = work.enqueue(0)
    burst(app)
    app._store.backend.prune(time.time() + 2 * 86_400)
    waiting = work.using(delay=3600).enqueue_many([(0,)] * 30)
    with pytest.raises(stowq.NotFound, match=gone.id):
        join.using(after=[*waiting, gone]).enqueue()
    dead = work.enqueue(-1)
    burst(app)
    assert join.using(after=[*waiting, dead], when="failed").enqueue().state == "queued"


def test_a_blocked_job_keeps_its_options(app, trail):
    @app.task(priority=3)
    def show() -> list:
        me = current_job()
        return [me.headers, me.priority, me.is_last_attempt]

    options = {"headers": {"a": "b"}, "retry": stowq.Retry(attempts=1)}
    first = show.enqueue()
    job = show.using(after=[first], **options).enqueue()
    later = show.using(after=[first], delay=3600, priority=-1).enqueue()
    assert (job.info().headers, later.info().priority) == ({"a": "b"}, -1)
    burst(app)
    assert (job.result(0), later.state) == ([{"a": "b"}, 3, True], "scheduled")


def test_it_works_without_blocking_a_loop(app, trail):
    work, join = declare(app, trail)

    async def main():
        jobs = await work.enqueue_many_async([(1,), (2,)])
        job = await join.using(after=jobs, job_name="sum").enqueue_async()
        assert await app.job_async(name="sum") == job
        async with app.worker(processes=0):
            return await job.result_async(DEADLINE)

    assert asyncio.run(main()) == [1, 2]


def test_what_cannot_be_waited_for_is_refused_and_stores_nothing(make_app, trail, tmp_path):
    app = make_app(max_results=1)
    work, join = declare(app, trail)
    expired, kept = work.enqueue_many([(1,), (2,)])
    burst(app)
    with pytest.raises(stowq.NotFound, match=f"{expired.id} cannot be waited for"):
        join.using(after=[kept, expired], job_name="n").enqueue()
    with stowq.Tasks(tmp_path / "another") as another:
        foreign = declare(another, trail)[0].enqueue(1)
        with pytest.raises(ValueError, match="its own application"):
            join.using(after=[foreign]).enqueue()
        with pytest.raises(stowq.NotFound, match="unknown job id"):
            join.using(after=[foreign.id])
    for after in (kept, kept.id, [work], 3):
        with pytest.raises(TypeError, match="after"):
            join.using(after=after)
    for options in ({"when": "ended"}, {"when": "done", "after": [kept]}):
        with pytest.raises(ValueError, match="when"):
            join.using(**options)
    assert [each.id for each in app.jobs()] == [kept.id]
    assert join.using(after=[kept], job_name="n").enqueue().state == "queued"
