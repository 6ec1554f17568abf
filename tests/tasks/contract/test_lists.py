"""Lists and counts of jobs, workers and schedules."""

import os
import signal
from dataclasses import asdict
from datetime import UTC, datetime

import pytest

from rig.waiting import DEADLINE, eventually
from stowq.tasks import GiveUp, RetryLater
from stowq.tasks._store.jobs import JobStore


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


def nonzero(counts):
    return {name: n for name, n in list(asdict(counts).items())[:7] if n}


@pytest.fixture
def act(app, trail):
    @app.task(name="act")
    def act(what: str) -> None:
        if what == "wait":
            trail.note(os.getpid())
            trail.wait_at_gate()
        elif what != "ok" and not trail.gate.exists():
            raise GiveUp if what == "die" else RetryLater(delay=3600)

    return act


@pytest.mark.parametrize("looks_early", [True, False])
def test_jobs_are_listed_and_counted_in_every_state(app, act, trail, location, looks_early):
    jobs = {"succeeded": act.enqueue("ok"), "dead": act.enqueue("die")}
    jobs |= {"scheduled": act.enqueue("retry"), "cancelled": act.enqueue("ok")}
    jobs["running"] = act.enqueue("wait")
    jobs["blocked"] = act.using(after=[jobs["running"]]).enqueue("ok")
    jobs["queued"] = act.using(job_name="last").enqueue("ok")
    if looks_early:
        assert nonzero(app.stats().tasks["act"]) == {"queued": 6, "blocked": 1}
    jobs["cancelled"].cancel()
    with app.worker(processes=0), JobStore(location, create=False) as without_tasks:
        trail.wait_for(1)
        for view in (app, without_tasks):
            listed = {state: [each.id for each in view.jobs(state=state)] for state in jobs}
            assert listed == {state: [job.id] for state, job in jobs.items()}
            stats = view.stats()
            assert nonzero(stats.tasks["act"]) == dict.fromkeys(jobs, 1)
            assert nonzero(stats.queues["default"]) == dict.fromkeys(jobs, 1)
        assert app.jobs() == [job.info() for job in reversed(jobs.values())]
        trail.open_gate()
        jobs["dead"].retry()
        for state in ("dead", "blocked", "queued"):
            jobs[state].result(DEADLINE)
    stats = app.stats().tasks["act"]
    assert nonzero(stats) == {"succeeded": 5, "scheduled": 1, "cancelled": 1}
    assert (stats.successes, stats.failures, stats.durations[float("inf")]) == (5, 2, 5)
    assert stats.seconds > 0


def test_pages_follow_one_another_through_every_filter(app, act):
    other = app.task(name="other", queue="slow")(lambda n: n)
    jobs = [(other if n % 3 else act).enqueue(str(n)) for n in range(12)]
    pages = [app.jobs(limit=5)]
    jobs.append(act.enqueue("newer"))
    while pages[-1]:
        pages.append(app.jobs(limit=5, before=pages[-1][-1]))
    assert [[each.id for each in page] for page in pages[:3]] == [
        [job.id for job in jobs[-2::-1][start : start + 5]] for start in (0, 5, 10)
    ]
    assert [each.id for each in app.jobs(task=act, before=jobs[6].id)] == [jobs[3].id, jobs[0].id]
    assert app.jobs(queue="slow") == app.jobs(task="other", state="queued") != []
    assert app.jobs(before=datetime(2000, 1, 1, tzinfo=UTC)) == app.jobs(task="'") == []
    for bad in ({"state": "done"}, {"limit": -1}, {"limit": 10**9}, {"task": 3}, {"before": 3}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            app.jobs(**bad)


def test_jobs_whose_results_have_gone_leave_the_lists(make_app):
    for limit, left in [({"max_results": 2}, 2), ({"keep_results": 0}, 2)]:
        app = make_app(**limit)
        app.task(name="one")(lambda: 1).enqueue_many([()] * 5)
        assert app.stats().tasks["one"].queued == 5
        burst(app)
        assert nonzero(app.stats().tasks["one"]) == {"succeeded": left}
        assert len(app.jobs()) == left


def test_a_job_shows_its_arguments_and_once_it_has_succeeded_a_short_text(app):
    task = app.task(name="task", priority=2)(lambda number, text: None)
    small = task.using(headers={"a": "b"}).enqueue(17, "x")
    large = task.enqueue(18, "secret" * 10_000)
    assert small.info().arguments == {"number": 17, "text": "x"}
    assert large.info().arguments["text"] == "secret" * 10_000
    assert app.jobs()[0].arguments == "number=18, text=<60,003 bytes>"
    burst(app)
    info = small.info()
    assert (info.arguments, info.headers) == ("number=17, text='x'", {"a": "b"})
    assert (info.priority, info.queue, info.worker) == (2, "default", os.getpid())
    assert large.info().arguments == "number=18, text=<60,003 bytes>"


def test_a_jobs_graph_outlasts_the_wait(app, act):
    first, second = act.enqueue_many([("ok",), ("ok",)])
    join = act.using(after=[first, second], when="ended").enqueue("ok")
    last = act.using(after=[join]).enqueue("ok")
    for _ in range(3):
        graph = app._store.graph(*app._store.parse_id(join.id), limit=1)
        assert (graph.when, graph.after_count, graph.dependant_count) == ("ended", 2, 1)
        assert (graph.after, graph.dependants) == ([first.info()], [last.info()])
        burst(app)


def test_all_the_jobs_of_a_task_are_cancelled_without_setting_any_off(app, act, trail):
    running = act.enqueue("wait")
    with app.worker(processes=0, burst=True):
        trail.wait_for(1)
        jobs = [act.enqueue("ok"), act.using(delay=60, unique="u").enqueue("ok")]
        jobs.append(act.using(after=jobs, when="failed").enqueue("ok"))
        spared = app.task(name="other")(lambda: 1).enqueue()
        assert app._store.cancel_task("act") == 3
        assert app._store.cancel_task("act", running=True) == 1
        eventually(lambda: (datetime.now(UTC) - running.info().started_at).total_seconds() > 0.02)
        trail.open_gate()
    assert {job.state for job in [running, *jobs]} == {"cancelled"}
    assert spared.result(0) == 1


@pytest.mark.linux
def test_live_workers_are_listed_with_their_jobs(app, act, trail):
    app.cron("@daily", name="daily")(lambda: None)
    assert app.workers() == []
    job = act.enqueue("wait")
    with app.worker(processes=2, concurrency=3):
        [pid] = trail.wait_for(1)
        workers = eventually(lambda: any(w.running for w in app.workers()) and app.workers())
        assert {w.pid == pid: w.running for w in workers} == {True: [job.id], False: []}
        assert {(*w.queues, w.concurrency) for w in workers} == {("default", 3)}
        assert job.info().worker == pid
        trail.open_gate()
        job.result(DEADLINE)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: (now := [w.pid for w in app.workers()]) and pid not in now)
    eventually(lambda: not app.workers())


def test_a_stored_schedule_binds_running_workers_and_each_tick_makes_one_job(app, make_app, trail):
    def declare(app):
        return app.task(name="note")(lambda text, more=0: trail.note([text, more]))

    declare(app)
    editor = make_app()
    note = declare(editor)
    with app.worker(processes=2):
        editor.schedule("often", note, every=0.05, args=("a",), kwargs={"more": 1})
        assert trail.wait_for(2)[:2] == [["a", 1]] * 2
        editor.schedule("often", "note", every=0.05, args=("b",))
        eventually(lambda: ["b", 0] in trail.notes)
        assert (editor.unschedule("often"), editor.unschedule("often")) == (True, False)
    assert (app.schedules(), app.stats().tasks["note"].successes) == ([], len(trail.notes))


def test_schedules_are_listed_with_their_next_tick(app, make_app, act):
    app.cron("@yearly", name="declared")(lambda: None)
    app.schedule("report", act, cron="0 3 1 1 *", tz="Europe/Berlin", args=["ok"])
    elsewhere = make_app()
    [stored] = elsewhere.schedules()
    assert (stored.task, stored.arguments, stored.next_at.hour) == ("act", {"what": "ok"}, 2)
    with app.worker(processes=0):
        assert elsewhere.schedules() == app.schedules()
        assert [(each.task, each.is_stored) for each in app.schedules()] == [
            ("declared", False),
            ("act", True),
        ]


def test_a_bad_schedule_is_refused_and_stores_nothing(app, make_app, act):
    foreign = make_app().task(name="foreign")(lambda what: None)
    for name, task, options, why in [
        ("", act, {"every": 1}, "name"),
        ("n", "unknown", {"every": 1}, "not a task"),
        ("n", foreign, {"every": 1}, "not a task"),
        ("n", act, {}, "either"),
        ("n", act, {"every": 1, "cron": "@daily"}, "either"),
        ("n", act, {"every": 0}, "at least"),
        ("n", act, {"cron": "soon"}, "not a cron line"),
        ("n", act, {"cron": "@daily", "tz": "Mars/Olympus"}, "time zone"),
        ("n", act, {"every": 1, "args": (1,)}, "wrong arguments"),
        ("n", act, {"every": 1, "args": "ok"}, "tuple"),
    ]:
        with pytest.raises((TypeError, ValueError), match=why):
            app.schedule(name, task, **{"args": ("ok",)} | options)
    assert app.schedules() == []


@pytest.mark.parametrize("look", ["jobs", "stats"])
def test_expired_jobs_are_cancelled_in_lists_and_counts_with_no_worker(app, look, monkeypatch):
    monkeypatch.setattr("stowq.tasks._store.jobs._EXPIRED_AT_A_LOOK", 2)
    task = app.task(name="task")(lambda: None)
    task.using(expires=datetime(2020, 1, 1, tzinfo=UTC)).enqueue_many([()] * 5)
    task.using(expires=3600).enqueue()
    if look == "jobs":
        assert [each.state for each in app.jobs()] == ["queued"] + ["cancelled"] * 5
    else:
        counts = app.stats().queues["default"]
        assert (counts.queued, counts.cancelled) == (1, 5)


def test_a_debounced_job_is_listed_by_its_latest_enqueue(app, act):
    first, second = act.using(debounce="doc").enqueue("ok"), act.enqueue("ok")
    assert [each.id for each in app.jobs()] == [second.id, first.id]
    act.using(debounce="doc").enqueue("ok")
    assert [each.id for each in app.jobs()] == [first.id, second.id]


def test_tasks_and_queues_with_no_job_yet_count_zero(app, act):
    app.task(name="idle", queue="unused")(lambda: None)
    act.enqueue("ok")
    stats = app.stats()
    assert {name: nonzero(each) for name, each in stats.tasks.items()} == {
        "act": {"queued": 1},
        "idle": {},
    }
    assert stats.tasks["idle"].durations == stats.tasks["act"].durations
    assert nonzero(stats.queues["unused"]) == {}


def test_a_schedule_says_what_is_wrong_with_its_task_or_its_kwargs(app, act):
    with pytest.raises(TypeError, match="takes the task itself"):
        app.schedule("s", act.using(priority=1), every=60, args=("ok",))
    with pytest.raises(TypeError, match="kwargs must be a dict"):
        app.schedule("s", act, every=60, kwargs=["ok"])
    assert app.schedules() == []
