import asyncio
import contextlib
import decimal
from contextvars import ContextVar

import pytest

import stowq
from rig.waiting import DEADLINE

tenant = ContextVar("tenant", default=None)
scope = ContextVar("scope")
CLEAN = [None, 28, []]


def look_and_leave_traces():
    """`scope` is made at first use and then changed in place, as an error tracker's is."""
    scope.set(tags := scope.get([]))
    seen = [tenant.get(), decimal.getcontext().prec, list(tags)]
    tenant.set("job")
    decimal.getcontext().prec = 3
    tags.append("job")
    return seen


@pytest.fixture
def tasks(app):
    @app.task
    async def awaited():
        return look_and_leave_traces()

    @app.task
    def hidden():
        return awaited()

    return [app.task(look_and_leave_traces), awaited, hidden] * 3


@pytest.fixture
def callers_own():
    tokens = tenant.set("caller"), scope.set([])
    with decimal.localcontext():
        yield
    tenant.reset(tokens[0])
    scope.reset(tokens[1])


@pytest.mark.usefixtures("callers_own")
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_job_sees_nothing_of_the_jobs_and_hooks_before_it(app, tasks, concurrency):
    app.on_success(lambda job, result: look_and_leave_traces())
    with app.worker(concurrency=concurrency):
        assert [task.enqueue().result(DEADLINE) for task in tasks] == [CLEAN] * 9
        jobs = [task.enqueue() for task in tasks]
        assert [job.result(DEADLINE) for job in jobs] == [CLEAN] * 9


@pytest.mark.usefixtures("callers_own")
@pytest.mark.parametrize(
    "drain", [lambda test: test.drain(), lambda test: asyncio.run(test.drain_async())]
)
def test_under_testing_nothing_passes_between_the_jobs_and_the_test(app, tasks, drain):
    app.on_success(lambda job, result: look_and_leave_traces())
    with app.testing() as test:
        jobs = [task.enqueue() for task in tasks]
        drain(test)
        assert [job.result() for job in jobs] == [CLEAN] * 9
    assert look_and_leave_traces() == ["caller", 28, []]


@pytest.mark.usefixtures("callers_own")
@pytest.mark.parametrize("concurrency", [1, 2])
def test_every_job_has_what_start_up_hooks_set_and_the_decimal_settings(app, tasks, concurrency):
    decimal.getcontext().prec = 50
    app.on_startup(lambda: tenant.set("start-up"))
    with app.worker(concurrency=concurrency):
        assert [task.enqueue().result(DEADLINE) for task in tasks] == [["start-up", 50, []]] * 9


@pytest.mark.parametrize("in_worker", [True, False], ids=["worker", "testing"])
def test_a_jobs_hooks_share_its_context(app, trail, in_worker):
    @app.around_job
    @contextlib.contextmanager
    def enter(job):
        tenant.set(job.headers["tenant"])
        yield

    @app.task(retry=stowq.Retry(attempts=1))
    async def awaited():
        raise ValueError

    plain = app.task(name="plain", retry=stowq.Retry(attempts=1))(lambda: 1 / 0)
    app.on_dead(lambda job, error: trail.note(tenant.get()))
    with app.worker() if in_worker else app.testing() as test:
        plain.using(headers={"tenant": "a"}).enqueue()
        awaited.using(headers={"tenant": "b"}).enqueue()
        assert in_worker or test.drain() == 2
        assert trail.wait_for(2) == ["a", "b"]
