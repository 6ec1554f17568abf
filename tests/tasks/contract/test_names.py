"""`job_name`, `unique` and `debounce`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import GiveUp, RetryLater, current_job


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


@pytest.fixture
def echo(app, trail):
    return app.task(name="echo")(lambda value: (trail.note(value), value)[1])


def test_a_name_makes_one_job_while_that_waits_and_while_its_result_is_kept(
    app, make_app, echo, trail
):
    job = echo.using(job_name="invoice-17").enqueue("first")
    other = make_app().task(name="another task")(lambda value: None)
    assert other.using(job_name="invoice-17").enqueue("second") == job
    assert (app.job(name="invoice-17"), job.info().name) == (job, "invoice-17")
    assert "invoice" not in job.id
    burst(app)
    assert echo.using(job_name="invoice-17").enqueue("third").result(0) == "first"
    burst(app)
    assert trail.notes == ["first"]
    with pytest.raises(stowq.NotFound, match="invoice-18"):
        app.job(name="invoice-18")


def test_a_dead_job_keeps_its_name(app):
    @app.task
    def fail() -> None:
        raise GiveUp

    job = fail.using(job_name="n").enqueue()
    burst(app)
    assert (fail.using(job_name="n").enqueue(), job.state) == (job, "dead")


def test_a_name_is_free_once_its_result_has_gone(make_app):
    app = make_app(max_results=1)
    echo = app.task(name="echo")(lambda value: value)
    first = echo.using(job_name="n").enqueue(1)
    echo.enqueue(2)
    burst(app)
    assert echo.using(job_name="n").enqueue(3) != first
    burst(app)
    assert app.job(name="n").result(0) == 3


@pytest.mark.parametrize("option", ["job_name", "unique", "debounce"])
def test_those_who_race_for_a_name_get_one_job(app, echo, trail, option):
    with ThreadPoolExecutor(4) as pool:
        jobs = set(pool.map(lambda n: echo.using(**{option: f"n{n // 4}"}).enqueue(n), range(20)))
    burst(app)
    assert len(jobs) == 5
    assert sorted(each // 4 for each in trail.notes) == [0, 1, 2, 3, 4]


def test_a_parent_makes_each_child_once_although_no_result_is_kept(make_app, trail):
    app = make_app(keep_results=0)
    child = app.task(name="child")(lambda: (trail.note("child"), 7)[1])

    @app.task
    def parent() -> None:
        job = child.using(job_name="only child").enqueue()
        if not trail.gate.exists():
            raise GiveUp
        trail.note(job.result(0))

    job = parent.enqueue()
    burst(app)
    trail.open_gate()
    assert job.retry()
    burst(app)
    assert trail.notes == ["child", 7]
    burst(app)
    with pytest.raises(stowq.NotFound):
        app.job(name="only child")


def test_unique_returns_the_tasks_job_until_that_has_started(app, trail):
    @app.task
    def index(value: int) -> None:
        trail.note(value)
        trail.wait_at_gate()

    first = index.using(unique="doc").enqueue(1)
    assert index.using(unique="doc").enqueue(2) == first
    assert app.task(name="other")(lambda: None).using(unique="doc").enqueue() != first
    with app.worker(processes=0):
        trail.wait_for(1)
        second = index.using(unique="doc").enqueue(3)
        assert index.using(unique="doc").enqueue(4) == second != first
        trail.open_gate()
        second.result(DEADLINE)
    assert trail.notes == [1, 3]


@pytest.mark.parametrize("option", ["unique", "debounce"])
def test_a_job_that_is_retrying_or_cancelled_is_passed_by(app, option):
    @app.task
    def flaky(value: int) -> None:
        raise RetryLater(delay=3600)

    using = flaky.using(**{option: "doc"})
    first = using.enqueue(1)
    burst(app)
    second = using.enqueue(2)
    assert (first.state, first.info().arguments) == ("scheduled", {"value": 1})
    assert second.cancel()
    assert len({first, second, using.enqueue(3)}) == 3


def test_debounce_replaces_the_arguments_and_the_delay_and_the_old_handle_follows(app, echo, trail):
    old = echo.using(debounce="doc", delay=3600).enqueue("old")
    follower = echo.using(after=[old]).enqueue("follower")
    with app.worker(processes=0), ThreadPoolExecutor() as pool:
        waiting = pool.submit(old.result, DEADLINE)
        echo.using(debounce="doc", delay=7200).enqueue("later")
        info = old.info()
        assert info.arguments == {"value": "later"}
        assert (info.due_at - info.enqueued_at).total_seconds() == pytest.approx(7200, abs=1)
        assert [each.id for each in app.jobs(state="scheduled")] == [old.id]
        new = echo.using(debounce="doc").enqueue("new")
        assert waiting.result() == new.result(DEADLINE) == "new"
        follower.result(DEADLINE)
    assert trail.notes == ["new", "follower"]
    assert len(app.jobs()) == 2


def test_debounce_replaces_what_a_job_waits_for_but_closes_no_cycle(app, echo):
    never = echo.using(delay=3600).enqueue("never")
    job = echo.using(debounce="doc", after=[never]).enqueue("old")
    follower = echo.using(after=[job]).enqueue("follower")
    for cycle in (job, follower):
        with pytest.raises(ValueError, match="wait for itself"):
            echo.using(debounce="doc", after=[cycle]).enqueue("cycle")
    echo.using(debounce="doc", after=[echo.enqueue("soon")]).enqueue("new")
    never.cancel()
    burst(app)
    assert (job.result(0), follower.state) == ("new", "succeeded")


def test_the_last_of_many_debounces_runs_beside_a_worker(app, echo, trail):
    with app.worker(processes=0):
        jobs = [echo.using(debounce="doc").enqueue(n) for n in range(30)]
        results = {job.id: job.result(DEADLINE) for job in jobs}
    assert trail.notes == sorted(results.values())
    assert trail.notes[-1] == 29


def test_a_named_job_has_the_same_id_inside(app):
    task = app.task(name="own")(lambda: current_job().id)
    job = task.using(job_name="n").enqueue()
    burst(app)
    assert app.job(job.id).result(0) == job.id


@pytest.mark.parametrize("option", ["job_name", "unique", "debounce"])
@pytest.mark.parametrize("name", ["", "x" * 1025, "a\nb", "\0", "\x9b", "\udc80", 17, b"n"])
def test_a_bad_name_is_refused(echo, option, name):
    with pytest.raises(ValueError if isinstance(name, str) else TypeError, match=option):
        echo.using(**{option: name})


def test_any_text_with_no_control_character_is_a_name(app, echo):
    names = ["a.b *>", "'; DROP TABLE records; --", "../é", "🙂" * 1024, "a", "A", " a"]
    # As in the names of files: other spaces, joiners, and what a later Unicode may assign.
    names += ["9.41\u202fAM.png", "a\xa0b", "a\u3000b", "a\u200cb", "\U0001faff"]
    jobs = [echo.using(job_name=name).enqueue(0) for name in names]
    assert [app.job(name=name) for name in names] == jobs
    assert len(set(jobs)) == len(names)


def test_options_that_exclude_each_other_are_refused(app, echo):
    with pytest.raises(ValueError, match="only one"):
        echo.using(job_name="a", unique="a")
    with pytest.raises(ValueError, match="dedup_id"):
        echo.using(dedup_id="a", debounce="a")
    with pytest.raises(ValueError, match="one job_name cannot serve several"):
        echo.using(job_name="a").enqueue_many([(1,), (2,)])
    with pytest.raises(TypeError, match="either"):
        app.job()
    assert app.jobs() == []
