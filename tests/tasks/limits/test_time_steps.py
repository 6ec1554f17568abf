"""A rate, when time does not simply pass: the clock is set back, or a claim has to wait."""

import pytest

from stowq.tasks._store.limits.limits import Limits, Request

pytestmark = pytest.mark.parametrize("limit", ["rate_limit", "tenant_rate_limit"])


def test_a_clock_that_is_set_back_costs_one_period_however_many_had_started(app, limit):
    with app.testing() as test:
        task, backend = app.task(name="call", **{limit: "20/m"})(lambda: None), app._store.backend
        backend.now += 3600
        for _ in range(20):
            backend._limits.take(Request(task, "default", 0, None), ["default"])
        backend.now -= 3600
        task.enqueue_many([()] * 100)
        assert [test.run_for(seconds) for seconds in (59, 2, 60)] == [0, 20, 20]


def test_a_start_counts_from_the_end_of_a_claim_that_had_to_wait(app, limit, monkeypatch):
    take, waits = Limits.take, [45]

    def take_and_wait(*args):
        answer = take(*args)
        test.advance(waits.pop() if waits else 0)
        return answer

    monkeypatch.setattr(Limits, "take", take_and_wait)
    with app.testing() as test:
        app.task(name="call", **{limit: "1/m"})(lambda: None).enqueue_many([()] * 2)
        assert (test.drain(), test.run_for(59), test.run_for(2)) == (1, 0, 1)
