from contextlib import closing
from pathlib import Path

import dramatiq

import stowq
from format.release_0_2 import apps
from rig import celery_app
from rig.waiting import DEADLINE, eventually


def assert_one_is_dead_and_one_still_delayed(path, error):
    with stowq.Queue(path, create=False) as queue:
        eventually(lambda: not (stats := queue.stats()).ready and not stats.in_flight)
        assert queue.stats().delayed == 1
        [letter] = queue.dead_letters()
        assert error in letter.failures[-1].error


def test_celery_has_its_results_and_ends_a_half_counted_chord(unpack, children):
    ids, path = unpack("celery")["ids"], Path("celery").absolute()
    with celery_app.make_app(path) as app:
        results = {name: app.AsyncResult(id) for name, id in ids.items()}
        assert results["succeeded"].result == "succeeded"
        assert repr(results["dead"].result) == "KeyError('no such order')"
        celery_app.start_worker(children, path, "--pool=solo")
        expected = {"chord": 10, "high": "high", "low": "low"}
        assert {name: results[name].get(DEADLINE) for name in expected} == expected
        assert results["high"].date_done < results["low"].date_done
        assert results["far"].state == "PENDING"
        assert_one_is_dead_and_one_still_delayed(path / "queues/celery", "no such order")


def test_dramatiq_has_its_results_messages_and_counters(unpack):
    messages, app = unpack("dramatiq")["messages"], apps.actors("dramatiq")

    def result(name):
        message = dramatiq.Message(**messages[name])
        return app.results.get_result(message, block=True, timeout=DEADLINE * 1000)

    with stowq.Queue("dramatiq/queues/default", create=False) as queue:
        urgent = [(each.priority, each.headers["task"]) for each in queue.replay() if each.priority]
        assert urgent == [(50, "note")]
    with closing(app.broker), closing(app.results), closing(app.counters):
        assert result("succeeded") == "succeeded"
        assert app.barrier.wait(block=False)
        app.worker.start()
        try:
            assert [result(name) for name in ("high", "low", "due")] == ["high", "low", "due"]
        finally:
            app.worker.stop()
    assert sorted(app.calls) == ["due", "high", "low"]
    assert_one_is_dead_and_one_still_delayed("dramatiq/queues/default", "no such order")
