import itertools
import os
import random
import signal
from collections import defaultdict
from pathlib import Path

import pytest

import stowq
from rig.waiting import DEADLINE, eventually
from stowq.tasks import current_job


@pytest.mark.parametrize("option", ["rate_limit", "tenant_rate_limit"])
@pytest.mark.parametrize(
    "text", ["", "5", "0/s", "5/0s", "-1/s", "1./s", "5/week", "9" * 400 + "/s"]
)
def test_a_bad_rate_is_refused_by_its_name(app, option, text):
    with pytest.raises(ValueError, match=f"^{option} "):
        app.task(name="task", **{option: text})(lambda: None)


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("tenant_concurrency", 0, ValueError),
        ("tenant_concurrency", "2", TypeError),
        ("tenant_rate_limit", 5, TypeError),
        ("priority", 101, ValueError),
        ("priority", -101, ValueError),
        ("priority", 1.5, TypeError),
    ],
)
def test_a_bad_option_is_refused_by_its_name(app, option, value, error):
    with pytest.raises(error, match=f"^{option} "):
        app.task(name="task", **{option: value})(lambda: None)


def test_each_tenant_runs_at_its_own_rate_over_all_queues(make_app):
    app, starts = make_app(queues=["other"]), defaultdict(list)
    with app.testing() as test:
        begun = test.now

        @app.task(tenant_rate_limit="2/m")
        def call(tenant: str | None):
            starts[tenant].append((test.now - begun).total_seconds())

        for tenant, queue in itertools.product(["a", "b", None], ["default", "other"]):
            call.using(tenant=tenant, queue=queue).enqueue_many([(tenant,)] * 3)
        test.run_for(30)
        call.using(tenant="late").enqueue_many([("late",)] * 3)
        test.run_for(3600)
    assert starts.pop("late") == [30, 30, 90]
    assert starts == {tenant: [0, 0, 60, 60, 120, 120] for tenant in ["a", "b", None]}


@pytest.mark.parametrize("seed", range(5))
def test_both_rates_hold_together_and_no_turn_goes_unused(make_app, seed):
    app, draw = make_app(queues=["other"]), random.Random(seed)
    starts, waiting = [], defaultdict(int)

    def is_allowed(tenant, now):
        recent = [each for each, moment in starts if moment + 10 > now]
        own = [each for each, moment in starts if each == tenant and moment + 25 > now]
        return len(recent) < 4 and len(own) < 2

    with app.testing() as test:

        @app.task(rate_limit="4/10s", tenant_rate_limit="2/25s", retry=stowq.Retry(attempts=1))
        def call(tenant: str):
            assert is_allowed(tenant, test.now.timestamp())
            starts.append((tenant, test.now.timestamp()))
            waiting[tenant] -= 1

        jobs = []
        for _ in range(150):
            for tenant in draw.choices("aaabcdef", k=draw.choice([0, 0, 0, 1, 5])):
                queue, priority = draw.choice(["default", "other"]), draw.choice([0, 0, 5])
                jobs.append(
                    call.using(tenant=tenant, queue=queue, priority=priority).enqueue(tenant)
                )
                waiting[tenant] += 1
            test.run_for(draw.choice([1, 2, 7]))
            now = test.now.timestamp()
            assert not [tenant for tenant in waiting if waiting[tenant] and is_allowed(tenant, now)]
        test.run_for(3600)
        assert {job.state for job in jobs} == {"succeeded"}


def test_finished_tenants_cost_nothing_once_the_period_has_passed(app):
    with app.testing() as test:
        task = app.task(name="call", tenant_rate_limit="1/h", tenant_concurrency=2)(lambda: None)
        for number in range(5000):
            task.using(tenant=f"host-{number}").enqueue()
        assert test.drain() == 5000
        folder = Path(app._store.path, "run/limits")
        assert len(list(folder.iterdir())) < 10
        task.using(tenant="host-0").enqueue()
        assert (test.run_for(3599), test.run_for(1)) == (0, 1)
        test.advance(3600)
        kept = [file for file in folder.iterdir() if not file.name.endswith(("-wal", "-shm"))]
        assert sum(file.stat().st_size for file in kept) < 50_000


def test_tenant_concurrency_holds_over_all_workers_and_queues(make_app, trail):
    app = make_app(queues=["other"])

    @app.task(tenant_concurrency=2)
    def work(tenant: str):
        trail.note([tenant, +1])
        trail.wait_at_gate()
        trail.note([tenant, -1])

    jobs = []
    for tenant, queue in itertools.product("abc", ["default", "other"]):
        jobs += work.using(tenant=tenant, queue=queue).enqueue_many([(tenant,)] * 25)
    with app.worker(processes=2, concurrency=4), app.worker(processes=0, concurrency=2):
        trail.wait_for(6)
        trail.open_gate()
        for job in jobs:
            job.result(DEADLINE)
    for tenant in "abc":
        assert max(itertools.accumulate(step for each, step in trail.notes if each == tenant)) == 2


def test_a_kill_frees_a_tenants_slot_and_keeps_its_turns_spent(app):
    @app.task(tenant_concurrency=1, tenant_rate_limit="3/day", retry=stowq.Retry(attempts=2))
    def work(dies: bool):
        if dies and current_job().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with app.worker(processes=2):
        work.using(tenant="a").enqueue(True).result(DEADLINE)
    third, fourth = work.using(tenant="a").enqueue_many([(False,)] * 2)
    with app.worker():
        third.result(DEADLINE)
        work.using(tenant="b", priority=-1).enqueue(False).result(DEADLINE)
    assert fourth.state == "queued"


def test_damaged_counts_of_tenants_hold_up_only_their_task(app, location, caplog):
    limited = app.task(name="limited", tenant_rate_limit="1/s")(lambda: None).enqueue()
    free = app.task(name="free")(lambda: None).enqueue()
    (counts := Path(location, "run/limits/starts.sqlite3")).write_bytes(b"damage" * 1000)
    with app.worker(processes=0):
        free.result(DEADLINE)
        eventually(lambda: "starts.sqlite3 is damaged" in caplog.text)
        assert limited.state == "queued"
        counts.unlink()
        limited.result(DEADLINE)


@pytest.mark.parametrize("option", [{"tenant": ""}, {"tenant": "x" * 1025}, {"expires": -1}])
def test_using_refuses_a_bad_tenant_or_expiry_at_once(app, option):
    task = app.task(name="task")(lambda: None)
    with pytest.raises(ValueError, match=next(iter(option))):
        task.using(**option)
