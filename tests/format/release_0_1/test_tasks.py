import os
import runpy
import signal
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest

import stowq
from rig.waiting import DEADLINE, eventually

HERE = Path(__file__).parent
ENDED = {
    "succeeded": "succeeded",
    "second_try": "succeeded",
    "outbox_done": "succeeded",
    "leap-day": "succeeded",
    "leap-second": "succeeded",
    "dead": "dead",
    "given_up": "dead",
    "cancelled": "cancelled",
}
FAR = {"far": "scheduled", "retry_far": "scheduled"}


def load_shop():
    return SimpleNamespace(**runpy.run_path(str(HERE / "shop.py"), run_name="shop"))


@pytest.fixture
def shop(stored, monkeypatch):
    """shop.py on the stored tasks. Its `jobs` are found by the ids that 0.1 handed out."""
    location, facts = stored("tasks")
    monkeypatch.setenv("SHOP_TASKS", location)
    shop = load_shop()
    shop.ids = facts["jobs"]
    shop.jobs = {name: shop.app.job(id) for name, id in shop.ids.items() if name != "kept_a_day"}
    yield shop
    shop.app.close()


@contextmanager
def working(children):
    search = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    worker = children.stowq("worker", "shop:app", env={"PYTHONPATH": search})
    yield
    worker.signal(signal.SIGTERM)
    worker.finish()
    assert "Traceback" not in worker.stderr


def successes():
    """The task and id of each job that has succeeded since the upgrade."""
    log = Path("succeeded.log")
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def states(shop, names):
    return {name: shop.jobs[name].state for name in names}


def errors(job):
    return [failure.error for failure in job.failures]


def test_each_id_finds_its_job_as_it_was_left(shop):
    jobs = shop.jobs
    waiting = dict.fromkeys(["queued", "mail", "outbox_row"], "queued")
    expected = ENDED | FAR | waiting | {"outbox_cancelled": "cancelled"}
    assert states(shop, expected) == expected
    assert jobs["succeeded"].result(0) == shop.Order(17, Decimal("19.80"))
    assert jobs["outbox_done"].result(0) == ["outbox_done", "default", None, None]
    assert jobs["leap-second"].result(0) == "six fields"
    info = jobs["second_try"].info()
    assert (info.task, info.attempts, info.finished_at.year) == ("charge", 2, 2020)
    assert errors(jobs["second_try"]) == ["RetryLater: the bank is busy"]
    assert errors(jobs["dead"]) == ["LookupError: no such card"] * 2
    assert "in charge" in jobs["dead"].failures[0].traceback
    with pytest.raises(stowq.tasks.JobFailed, match="declined"):
        jobs["given_up"].result(0)


def test_a_job_that_ended_under_a_name_is_listed_once(shop):
    listed = Counter(job.task for job in shop.app.jobs(state="succeeded"))
    assert (listed["leap-day"], listed["leap-second"]) == (1, 1)


@pytest.mark.parametrize("stored", ["directory"], indirect=True)
def test_a_result_that_has_passed_its_age_since_has_expired(shop):
    with pytest.raises(stowq.NotFound, match="expired"):
        shop.app.job(shop.ids["kept_a_day"]).info()


def test_all_that_may_run_runs_once_and_nothing_else(shop, children):
    jobs = shop.jobs
    Path("mended").touch()
    assert jobs["dead"].retry()
    jobs["new"] = shop.describe.enqueue("new")
    assert jobs["new"].id not in shop.ids.values()
    keyed = [name for name in jobs if name.startswith("keyed")]
    plain = ["due", "deduplicated", "outbox_moved", "new"]
    expected = {
        **{name: [name, "default", None, None] for name in plain},
        **{name: [name, "default", "account", None] for name in keyed},
        "queued": shop.Order(18, Decimal(1)),
        "mail": ["mail", "mail", None, "ada"],
        "outbox_row": ["outbox_row", "default", None, "lin"],
        "dead": 1,
        "retry_due": 2,
        "running": 2,
        "limited": None,
    }
    # Only a schedule that has its mark knows that it has missed ticks.
    ticks = ["leap-day", "leap-second"]
    with working(children):
        assert {name: jobs[name].result(DEADLINE) for name in expected} == expected
        eventually(lambda: set(ticks) <= dict(successes()).keys())

    names = {job.id: name for name, job in jobs.items()}
    ran = [names.get(id, task) for task, id in successes()]
    assert Counter(ran) == Counter([*expected, *ticks])
    assert not {jobs[tick].id for tick in ticks} & {id for _, id in successes()}
    assert [name for name in ran if name in keyed] == keyed
    unchanged = ENDED | FAR | {"dead": "succeeded"}
    assert states(shop, unchanged) == unchanged
    assert jobs["far"].cancel()
    with closing(sqlite3.connect("shop.db")) as database:
        assert database.execute("SELECT * FROM stowq_outbox").fetchall() == []


def test_a_rate_limit_still_counts_the_old_starts(shop, children):
    """Two of its three starts are spent."""
    limited = [shop.rare.enqueue() for _ in range(3)]
    with working(children):
        eventually(lambda: "rare" in dict(successes()))
        shop.describe.enqueue("behind them").result(DEADLINE)
    assert [job.state for job in limited].count("succeeded") == 1


def find_the_young_jobs(facts):
    os.environ["SHOP_TASKS"] = "tasks"
    shop, ids = load_shop(), facts["jobs"]
    assert shop.app.job(ids["kept_a_day"]).result(0)[0] == "kept_a_day"
    for name in ("due", "retry_due", "outbox_moved"):
        assert shop.app.job(ids[name]).state == "scheduled", name
    assert shop.describe.using(dedup_id="once").enqueue("again").id == ids["deduplicated"]


def test_an_upgrade_keeps_young_results_waits_and_dedup_ids(unpack, a_moment_later):
    a_moment_later(find_the_young_jobs, unpack("tasks"))
