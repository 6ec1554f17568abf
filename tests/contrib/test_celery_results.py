"""The result back end, with the test in a worker's place."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import celery.exceptions
import celery.signals
import pytest
from celery.app.task import Context

from rig.celery_app import make_app
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def app(tmp_path):
    with make_app(tmp_path) as made:
        yield made


def end_part(app, index, outcome=None):
    body = app.tasks["echo"].s().set(task_id="body")
    request = Context(id=f"part-{index}", group="header", group_index=index, chord=body)
    if outcome is None:
        app.backend.mark_as_done(request.id, index, request)
    else:
        app.backend.mark_as_failure(request.id, outcome, request=request)


def bodies_sent(app):
    """The first argument of each task that is in the queue."""
    with app.connection() as connection:
        get = connection.default_channel.basic_get
        return [each.payload[0][0] for each in iter(lambda: get("celery", no_ack=True), None)]


def test_a_waiter_is_woken_by_each_state_and_does_not_poll(app, monkeypatch):
    monkeypatch.setattr("stowq.contrib.celery._waits._BACKSTOP_SECONDS", 10 * DEADLINE)
    seen, looks, read = [], [], app.backend.mget
    monkeypatch.setattr(app.backend, "mget", lambda keys: (read(keys), looks.append(keys))[0])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(app.AsyncResult("a").get, 2 * DEADLINE, on_message=seen.append)
        eventually(lambda: len(looks) >= 2)
        app.backend.store_result("a", 50, "PROGRESS")
        eventually(lambda: seen)
        app.backend.mark_as_done("a", 100)
        assert waiting.result(DEADLINE) == 100
    assert [each["result"] for each in seen] == [50, 100]
    assert len(looks) < 6


def test_a_wait_times_out_and_can_be_tried_again(app):
    result = app.AsyncResult("a")
    for timeout in (0, 0.01):
        with pytest.raises(celery.exceptions.TimeoutError):
            result.get(timeout)
    app.backend.mark_as_failure("a", KeyError("order"))
    with pytest.raises(KeyError, match="order"):
        result.get(0)


def test_a_late_retry_does_not_hide_how_the_next_run_ended(app):
    app.backend.mark_as_retry("a", KeyError("first"))
    assert app.AsyncResult("a").state == "RETRY"
    app.backend.mark_as_failure("a", KeyError("third"))
    app.backend.mark_as_retry("a", KeyError("second"))
    with pytest.raises(KeyError, match="third"):
        app.AsyncResult("a").get(0)


def test_a_group_can_be_awaited_in_another_thread(app):
    group = app.GroupResult("group", [app.AsyncResult(str(n)) for n in range(50)])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(group.get, DEADLINE)
        for n in reversed(range(50)):
            app.backend.mark_as_done(str(n), n)
        assert waiting.result() == list(range(50))


def test_results_expire_with_no_beat_and_can_be_forgotten(app, tmp_path):
    app.backend.mark_as_done("kept", 1)
    app.backend.mark_as_done("forgotten", 2)
    app.AsyncResult("forgotten").forget()
    make_app(tmp_path, result_expires=0.05).backend.mark_as_done("brief", 3)
    eventually(lambda: app.AsyncResult("brief").state == "PENDING")
    assert [app.AsyncResult(each).state for each in ("kept", "forgotten")] == ["SUCCESS", "PENDING"]


def test_a_back_end_can_be_handed_to_another_process(app):
    app.backend.mark_as_done("a", 1)
    assert pickle.loads(pickle.dumps(app.backend)).get_result("a") == 1


def test_a_chord_counts_each_part_once_and_keeps_their_order(app):
    app.backend.set_chord_size("header", 12)
    for index in [*range(11, 0, -1), 3, 3]:
        end_part(app, index)
    assert bodies_sent(app) == []
    for index in (0, 0, 3):
        end_part(app, index)
    assert bodies_sent(app) == [list(range(12))]


def test_parts_that_end_together_send_one_body(app):
    app.backend.set_chord_size("header", 8)
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: (together.wait(), end_part(app, index)), range(8)))
    assert bodies_sent(app) == [list(range(8))]


def test_a_chord_goes_on_if_its_last_worker_dies_before_it_sends_the_body(app, tmp_path, children):
    app.backend.set_chord_size("header", 2)
    end_part(app, 0)
    assert children.python(die_at_the_body, tmp_path).wait() == 9
    end_part(app, 1)
    assert bodies_sent(app) == [[0, 1]]


def die_at_the_body(path):
    celery.signals.before_task_publish.connect(lambda **_: os._exit(9), weak=False)
    end_part(make_app(path), 1)


def test_a_failed_part_fails_the_body(app):
    app.backend.set_chord_size("header", 2)
    end_part(app, 0, KeyError("order"))
    end_part(app, 1)
    with pytest.raises(celery.exceptions.ChordError, match="part-0 raised KeyError"):
        app.AsyncResult("body").get(0)
    assert bodies_sent(app) == []


def test_a_chord_outlasts_the_results_expiry_while_its_parts_go_on_ending(app, monkeypatch):
    now = [1e9]
    monkeypatch.setattr("time.time", lambda: now[0])
    app.backend.set_chord_size("header", 8)
    for index in range(8):
        now[0] += 0.9 * app.backend.expires
        end_part(app, index)
    assert bodies_sent(app) == [list(range(8))]
