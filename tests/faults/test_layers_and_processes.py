"""Each layer in processes that are stopped, fork, handle signals or run on gevent."""

import random
import signal

import pytest

from rig import needs
from rig.shell import STOWQ
from rig.stalls import stall


@pytest.fixture
def layer(tmp_path, new_layer):
    return new_layer(tmp_path / "store")


def work_through(layer, uses):
    """Send batches until the mishap has struck `uses` times, and have them handled."""
    while layer.uses()[1] < uses:
        layer.send(20)
        layer.wait_for(layer.has_tried_all, "the batch to be handled")


def test_a_process_stopped_in_a_lock_is_named_and_then_work_goes_on(layer):
    layer.start_producer()
    worker = layer.start_worker()
    layer.send(100)
    layer.assert_drains()
    holder = stall(layer, layer.path / layer.one_queue_folder)
    check = layer.start(STOWQ, "stats", layer.path, "--check")
    assert check.wait() != 0
    assert f"process {holder.pid} " in "".join(check.rest()) + check.stderr
    layer.eventually(lambda: f"process {holder.pid} " in worker.stderr, "the worker to log it")
    holder.signal(signal.SIGCONT)
    layer.send(100)
    holder.kill()
    layer.assert_recovers()


def test_stops_at_any_moment_lose_nothing(layer, scaled):
    layer.start_producer()
    layer.start_worker()
    layer.start_worker()
    chance = random.Random(1)
    for _ in range(scaled(4, 100)):
        layer.send(200)
        goal = min(len(layer.done) + chance.randrange(100), len(layer.confirmed) * 9 // 10)
        layer.wait_for(lambda goal=goal: len(layer.done) >= goal, "some messages to be done")
        with layer.frozen():
            stats = layer.start(STOWQ, "stats", layer.path)
            assert stats.wait() == 0 or "not letting go" in "".join(stats.rest()) + stats.stderr
    layer.assert_recovers()


def test_a_child_forked_at_any_moment_can_work_and_keeps_nothing_of_its_parents(layer, scaled):
    layer.mishap = "forks"
    layer.start_producer()
    layer.start_worker()
    work_through(layer, scaled(40, 2000))
    layer.stop_forking()
    layer.eventually(lambda: len(set(layer.uses())) == 1, "every child to finish its call")
    layer.send(300)
    layer.kill_all_but_the_forks()
    layer.mishap = ""
    layer.start_producer()
    layer.start_worker()
    layer.send(50)
    layer.assert_recovers()


def test_calls_in_a_signal_handler_work_or_raise_and_a_stop_there_ends_the_work(layer, scaled):
    layer.mishap = "signals"
    layer.start_producer()
    layer.start_worker()
    work_through(layer, scaled(500, 20_000))
    layer.stop()
    layer.mishap = ""
    layer.start_producer()
    layer.start_worker()
    layer.assert_recovers()


# The streams' server is an ASGI application, and gevent hosts none.
@pytest.mark.parametrize("new_layer", ["queue", "bus", "tasks"], indirect=True)
def test_waits_yield_to_gevent(layer):
    needs.module("gevent")

    def under_gevent(python, *command):
        return python, "-m", "gevent.monkey", *command

    layer.start_producer(under_gevent)
    layer.mishap = "greenlets"
    layer.start_embedded_worker(under_gevent)
    layer.send(100)
    layer.wait_for(layer.has_tried_all, "the messages to be handled")
    goal = layer.uses()[1] + 20
    layer.eventually(lambda: layer.uses()[1] > goal, "a greenlet to run beside the waits")
    layer.send(100)
    layer.wait_for(layer.has_tried_all, "the worker to wake")
    layer.kill()
    layer.mishap = ""
    layer.start_producer()
    layer.start_worker()
    layer.assert_recovers()
