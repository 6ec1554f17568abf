"""Tenants share a task's own limit, whatever other jobs they have."""

from collections import Counter

import pytest

import stowq


@pytest.mark.parametrize("minutes_alone", [0, 5])
def test_a_tenant_with_other_jobs_gets_its_turn(app, minutes_alone):
    ran = []
    with app.testing() as test:
        mail = app.task(name="mail", rate_limit="1/m")(lambda text: ran.append(text))
        free = app.task(name="free")(lambda: None)
        mail.using(tenant="large").enqueue_many([("large",)] * 20)
        test.run_for(60 * minutes_alone)
        ran.clear()
        mail.using(tenant="small").enqueue_many([("small",)] * 3)
        for _ in range(14):
            free.using(tenant="small").enqueue()
            test.run_for(30)
    assert ran == ["large", "small"] * 3 + ["large"]


@pytest.mark.parametrize("tenants", [("a", "b"), (None, "a"), ("a", None, "b", "c")])
def test_two_limited_tasks_do_not_divide_the_tenants_between_them(app, tenants):
    ran = Counter()

    def send(how, tenant):
        ran[how, tenant] += 1

    with app.testing() as test:
        for how in ("mail", "text"):
            task = app.task(name=how, rate_limit="1/s")(send)
            for tenant in tenants:
                task.using(tenant=tenant).enqueue_many([(how, tenant)] * 20)
        test.run_for(5 * len(tenants) - 1)
    assert ran == {(how, tenant): 5 for how in ("mail", "text") for tenant in tenants}


def test_new_tenants_and_urgent_jobs_keep_no_tenant_from_its_turn(app):
    ran = []
    with app.testing() as test:
        mail = app.task(name="mail", rate_limit="1/m")(lambda text: ran.append(text))
        free = app.task(name="free")(lambda: None)
        for tenant in ("large", "small"):
            mail.using(tenant=tenant).enqueue_many([(tenant,)] * 20)
        for number in range(12):
            mail.using(tenant=f"new {number}").enqueue("new")
            mail.using(tenant="large", priority=1).enqueue("urgent")
            for _ in range(4):
                free.using(tenant="small").enqueue()
                test.run_for(30)
    assert ran.count("urgent") == 12
    assert ran.count("small") == ran.count("large") > 1


def test_a_tenant_at_its_own_limit_holds_up_no_round(app):
    ran = []
    with app.testing() as test:
        limits = {"rate_limit": "1/s", "tenant_rate_limit": "3/h"}
        mail = app.task(name="mail", **limits)(lambda text: ran.append(text))
        mail.using(tenant="spent").enqueue_many([("spent",)] * 5)
        test.run_for(10)
        for tenant in "ab":
            mail.using(tenant=tenant).enqueue_many([(tenant,)] * 3)
        test.run_for(5)
    assert ran == ["spent"] * 3 + ["a", "b"] * 3


def test_a_burst_waits_for_the_limits_that_a_queue_has_for_tenants(app, location):
    with stowq.Tasks(location) as another:
        another.task(name="unknown")(lambda: None).using(key="k").enqueue()
    task = app.task(name="free")(lambda: None)
    behind = task.using(key="k").enqueue()
    jobs = task.using(tenant="a").enqueue_many([()] * 2)
    app._store.queue("default").limit_tenants(rate="1/s")
    app.worker(processes=0, burst=True).run()
    assert [job.state for job in (*jobs, behind)] == ["succeeded", "succeeded", "queued"]
