"""The commands for jobs, workers and schedules, and what the other commands do to jobs."""

import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

import stowq
from rig import directories
from rig.mishaps import ESCAPES
from rig.shell import on_terminal, sh
from rig.waiting import DEADLINE, eventually
from stowq.tasks import current_job

DAY = 86_400


def declare(app):
    def upload(name):
        me = current_job()
        me.step("store", lambda: "stored")
        me.progress(1, 4, ESCAPES)
        raise ValueError(ESCAPES)

    def wait():
        eventually(lambda: current_job().cancelled)

    return SimpleNamespace(
        echo=app.task(name="shop.echo")(lambda value: value),
        mail=app.task(name="shop.mail", queue="mail")(lambda: "sent"),
        upload=app.task(name="shop.upload", retry=stowq.Retry(attempts=1))(upload),
        wait=app.task(name="shop.wait")(wait),
    )


def burst(app):
    with app.worker(processes=0, burst=True):
        pass


def run_worker(path):
    app = stowq.Tasks(path)
    declare(app)
    with app.worker(processes=0, queues=["default"]):
        threading.Event().wait()


@pytest.fixture
def app(path):
    with stowq.Tasks(path) as opened:
        yield opened


@pytest.fixture
def tasks(app):
    return declare(app)


def test_jobs_are_listed_newest_first_and_by_filters(app, tasks, path):
    done = tasks.echo.using(tenant="acme").enqueue(b"\xff")
    burst(app)
    queued = tasks.echo.using(tenant="acme", priority=3).enqueue(b"\xfe")
    blocked = tasks.mail.using(after=[queued], job_name="receipt").enqueue()

    def listed(*filters):
        return [each["id"] for each in sh("job", "list", path, "--json", *filters).json_lines]

    assert listed() == [blocked.id, queued.id, done.id]
    assert listed("--state", "blocked") == listed("--queue", "mail") == [blocked.id]
    assert listed("--task", "echo", "--tenant", "acme") == [queued.id, done.id]
    assert listed("--tenant", "other") == []
    table = sh("job", "list", path, "-n", 2)
    assert [line.split()[:3] for line in table.lines[1:]] == [
        [blocked.id, "shop.mail", "blocked"],
        [queued.id, "shop.echo", "queued"],
    ]
    assert 'value={"$bytes": "/g=="}' in table.out and "more" in table.err
    assert "there are shop.echo, shop.mail" in sh("job", "list", path, "--task", "ecko").err
    assert queued.id in sh("peek", path).out
    assert sh("peek", path / "queues/default", "--json").json["job"] == queued.id


def test_a_list_for_programs_has_every_job_once(tasks, path):
    jobs = tasks.echo.enqueue_many([(n,) for n in range(1100)])
    listed = [each["id"] for each in sh("job", "list", path, "--json").json_lines]
    assert listed == [job.id for job in jobs][::-1]


def test_a_job_is_shown_with_progress_steps_and_neighbours_all_as_text(app, tasks, path):
    dead = tasks.upload.using(tenant=ESCAPES, headers={"h": ESCAPES}).enqueue(ESCAPES)
    waiter = tasks.mail.using(after=[dead]).enqueue()
    app.schedule("nightly", tasks.echo, cron="0 3 * * *", args=(ESCAPES,))
    burst(app)
    shown = sh("job", "show", path, dead.id, "--json").json
    assert shown["progress"] == {"done": 1, "total": 4, "note": ESCAPES}
    assert (shown["arguments"], shown["tenant"]) == ({"name": ESCAPES}, ESCAPES)
    assert [step["name"] for step in shown["steps"]] == ["store"]
    assert shown["dependants"] == [{"id": waiter.id, "task": "shop.mail", "state": "blocked"}]
    waiting = sh("job", "show", path, waiter.id).out
    assert "Waits for 1 job, until all have succeeded" in waiting and dead.id in waiting
    for command in (["job", "show", path, dead.id], ["job", "list", path], ["schedules", path]):
        text = on_terminal(*command).replace("\x1b[1m", "").replace("\x1b[0m", "")
        assert "\x1b" not in text and "\a" not in text and "1b" in text
    assert "1 of 4" in sh("job", "show", path, dead.id).out


def test_a_tasks_waiting_jobs_are_cancelled_and_a_terminal_is_asked_first(tasks, path):
    other = tasks.mail.enqueue()
    usings = [{}, {"delay": DAY}, {"after": [other]}]
    jobs = [tasks.echo.using(**each).enqueue(1) for each in usings]
    sh("job", "cancel", path, status=2)
    sh("job", "cancel", path, other.id, "--task", "echo", status=2)
    sh("job", "cancel", path, "--task", "", status=2)
    assert "cancels 3 jobs" in on_terminal("job", "cancel", path, "--task", "echo", typed=b"n\n")
    assert sh("job", "cancel", path, "--task", "shop.echo").out == "Cancelled 3 jobs.\n"
    assert ({job.state for job in jobs}, other.state) == ({"cancelled"}, "queued")


def test_workers_are_listed_and_checked_and_a_running_job_is_stopped(tasks, path, children):
    job, _ = tasks.wait.enqueue(), tasks.mail.enqueue()
    assert "No worker" in sh("workers", path).err
    lack = sh("stats", path, "--check", "--min-workers", 1, status=3).out
    assert lack == "FAIL 0 live workers, fewer than 1\n"
    child = children.python(run_worker, path)
    eventually(lambda: job.state == "running")
    worker = sh("workers", path, "--json").json
    assert (worker["pid"], worker["queues"], worker["running"]) == (
        child.pid,
        ["default"],
        [job.id],
    )
    assert job.id in sh("workers", path).lines[1]
    assert sh("stats", path, "--min-workers", 1).out == "OK\n"
    assert "mail: 0 live" in sh("stats", path, "--min-workers", 1, "-q", "mail", status=3).out
    assert "--running stops it" in sh("job", "cancel", path, job.id, status=1).err
    sh("job", "cancel", path, job.id, "--running")
    eventually(lambda: job.state == "cancelled")
    child.kill()
    assert sh("stats", path, "--json").json["workers"] == 0


def test_only_tasks_have_jobs_and_workers(queue, path):
    assert "has no jobs" in sh("stats", path, "--min-workers", 1, status=1).err
    assert "not a tasks directory" in sh("workers", path, status=1).err


def test_schedules_are_listed_with_their_next_ticks(app, tasks, path):
    app.schedule("daily", tasks.echo, every=DAY, args=(b"\xff",))
    app.schedule("new year", tasks.mail, cron="0 0 1 1 *")
    daily, yearly = sh("schedules", path, "--json").json_lines
    assert (daily["every"], daily["arguments"]) == (DAY, {"value": {"$bytes": "/w=="}})
    assert datetime.fromisoformat(yearly["next_at"]) > datetime.now(UTC)
    assert "0 0 1 1 * (UTC)" in sh("schedules", path).lines[2]


def test_jobs_that_wait_for_a_limit_fail_a_check(app, path):
    slow = app.task(name="slow", rate_limit="1/h")(lambda: None)
    first, *_ = slow.enqueue_many([()] * 4)
    with app.worker(processes=0):
        first.result(DEADLINE)
        depth, age = sh("stats", path, "--max-depth", 2, "--max-age", "1ms", status=3).lines
    assert "3 messages ready" in depth and "has waited" in age


# Commands that remove jobs


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("cancel DIR POSITION -q default", "stowq cancel"),
        ("cancel DIR/queues/default POSITION", "stowq cancel"),
        ("cancel DIR --all", "stowq cancel"),
        ("seek DIR latest", "stowq seek"),
        ("configure DIR --max-age 1ms -q default", "stowq configure"),
    ],
)
def test_a_removed_job_says_why_and_its_dependants_hear_at_once(command, reason, tasks, path):
    job = tasks.echo.enqueue(1)
    follower, callback = (
        tasks.mail.using(after=[job], when=when).enqueue() for when in ("succeeded", "failed")
    )
    sh(*command.replace("DIR", str(path)).replace("POSITION", job.id.split(".")[1]).split(), "-y")
    assert (job.state, follower.state, callback.state) == ("cancelled", "cancelled", "queued")
    assert reason in job.info().reason


@pytest.mark.parametrize("command", ["dead drop DIR --all", "configure DIR --max-dead 0"])
def test_a_dead_job_that_is_dropped_unblocks_nothing_for_ever(command, app, tasks, path):
    job = tasks.upload.enqueue("a")
    follower = tasks.mail.using(after=[job]).enqueue()
    burst(app)
    assert (job.state, follower.state) == ("dead", "blocked")
    sh(*command.replace("DIR", str(path)).split(), "-y")
    assert (job.state, follower.state) == ("cancelled", "cancelled")
    assert "dropped" in job.info().reason and job.info().failures


def test_a_seek_cancels_only_what_it_skips_however_many(app, tasks, path):
    *skipped, kept = tasks.echo.enqueue_many([(n,) for n in range(1200)])
    sh("seek", path, kept.id.split(".")[1], "-q", "default", "-y")
    burst(app)
    assert ({job.state for job in skipped}, kept.result(0)) == ({"cancelled"}, 1199)


# The job store's files


def make_workflows(path, count):
    """Named jobs, each blocked behind a named job that is queued, and a schedule."""
    with stowq.Tasks(path) as app:
        tasks, pairs = declare(app), []
        for n in range(count):
            first = tasks.echo.using(job_name=f"first-{n}").enqueue(n)
            second = tasks.echo.using(job_name=f"second-{n}", after=[first])
            pairs.append((first.id, second.enqueue(f"needle-{n}-" + "x" * 300).id))
        app.schedule("daily", tasks.echo, every=DAY, args=(0,))
        app.stats()
    return pairs


def test_a_backup_verifies_and_goes_on_with_its_workflows(path, tmp_path):
    [(_, second)] = make_workflows(path, 1)
    sh("backup", path, copy := tmp_path / "copy")
    assert sh("schedules", copy, "--json").json["name"] == "daily"
    assert sh("job", "list", copy, "--state", "blocked", "--json").json["name"] == "second-0"
    with stowq.Tasks(copy) as app:
        assert declare(app).echo.using(job_name="second-0").enqueue(0).id == second
        burst(app)
        assert app.job(second).state == "succeeded"


def test_an_export_keeps_the_priority_tenant_and_expiry_of_queued_and_blocked_jobs(
    tasks, path, tmp_path
):
    options = {"priority": 5, "tenant": "acme", "expires": datetime(2999, 1, 1, tzinfo=UTC)}
    first = tasks.echo.using(**options).enqueue(1)
    tasks.echo.using(after=[first], job_name="second", **options).enqueue(2)
    with stowq.Tasks(tmp_path / "new") as new:
        declare(new).echo.enqueue(0).cancel()
        sh("import", tmp_path / "new", input=sh("export", path).raw)
        found = {(j.state, j.priority, j.tenant, j.expires_at) for j in new.jobs(tenant="acme")}
        assert found == {(state, *options.values()) for state in ("queued", "blocked")}
        burst(new)
        assert new.job(name="second").result(0) == 2


def test_after_the_records_are_repaired_no_job_is_blocked_for_ever_or_starts_early(path):
    pairs, database = make_workflows(path, 40), path / "jobs.sqlite3"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for needle in (b"needle-10-", b"needle-20-", b"needle-30-"):
        page = database.read_bytes().index(needle) // 4096 * 4096
        directories.overwrite(database, page, bytes(4096))
    assert sh("verify", path, "--json", status=3).json["damage"][0]["file"] == database.name
    assert "rows of records" in sh("repair", path).out
    sh("verify", path)
    with stowq.Tasks(path) as app:
        tasks = declare(app)
        assert {app.job(first).state for first, _ in pairs} == {"queued"}
        assert sh("stats", path, "--json").json["ready"] == len(pairs)
        fresh = tasks.mail.using(after=[app.job(pairs[0][0])]).enqueue()
        assert app.jobs(limit=1)[0].id == fresh.id
        burst(app)
        assert {app.job(first).state for first, _ in pairs} == {"succeeded"}
        states = app.stats().tasks["shop.echo"]
        assert states.blocked == 0 and len(pairs) < states.succeeded < 2 * len(pairs)
        assert [each.name for each in app.schedules()] == ["daily"]


def test_a_damaged_index_is_named_and_deleted_and_nothing_is_lost(path):
    [pair] = make_workflows(path, 1)
    directories.overwrite(path / "run/index.sqlite3", 0, b"rubbish" * 100)
    assert sh("verify", path, "--json", status=3).json["damage"][0]["file"] == "run/index.sqlite3"
    assert "no job is lost" in sh("repair", path).out
    sh("verify", path)
    listed = sh("job", "list", path, "--json")
    assert ({each["id"] for each in listed.json_lines}, listed.err) == (set(pair), "")
