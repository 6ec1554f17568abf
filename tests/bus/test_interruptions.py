"""A signal handler or a fork at any moment, and gevent."""

import asyncio
import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

import stowq
from rig import needs
from rig.topics import publish, receive
from rig.waiting import DEADLINE, eventually

DURABLE = pytest.mark.parametrize("durable", [False, True], ids=["memory", "directory"])


def interrupt_at(step, work, handler):
    """Run `work`, with a signal before its `step`th line inside stowq. False if it has fewer."""
    steps, handled = count(), []
    signal.signal(signal.SIGUSR1, lambda *_: (handled.append(True), handler()))

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("stowq"):
            return None
        if event == "line" and next(steps) == step:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    faulthandler.dump_traceback_later(DEADLINE / 2, exit=True)
    sys.settrace(trace)
    try:
        with suppress(stowq.Closed):
            work()
    finally:
        sys.settrace(None)
    return bool(handled)


def interrupt_a_consumer(folder, action):
    def refusing(call):
        with suppress(RuntimeError):
            call()

    for step in count():
        with stowq.Bus(folder and f"{folder}/{step}", durability="process") as bus:
            topic, seen = bus.topic("t", backpressure=stowq.Backpressure(lag=9)), []
            consumer = topic.consumer("g")

            def work(topic=topic, consumer=consumer, seen=seen):
                topic.publish("a")
                seen.append(receive(consumer))
                consumer.commit()

            def use(topic=topic, consumer=consumer):
                refusing(lambda: topic.publish("b"))
                refusing(consumer.commit)
                refusing(topic.stats)

            handler = {"consumer.close": consumer.close, "bus.close": bus.close, "use": use}[action]
            if not interrupt_at(step, work, handler):
                return print(step > 50)
            if action == "use":
                assert seen
            else:
                eventually(lambda consumer=consumer: consumer.closed)
                with pytest.raises(stowq.Closed):
                    consumer.recv(0)
            if action == "consumer.close":
                eventually(lambda heir=topic.consumer("g"): heir.assignment)  # noqa: B008


@DURABLE
@pytest.mark.parametrize("action", ["consumer.close", "bus.close", "use"])
def test_a_handler_may_interrupt_any_line_of_a_publish_receive_and_commit(
    children, memory_path, durable, action
):
    child = children.python(interrupt_a_consumer, memory_path if durable else None, action)
    assert child.finish(5 * DEADLINE) == ["True"]


def interrupt_a_consumer_with_callbacks():
    for step in count():
        with stowq.Bus() as bus:
            topic, calls = bus.topic("t"), []
            consumer = bus.consumer("t*", "g", on_assign=calls.append, on_revoke=calls.append)
            topic.publish("a")
            if not interrupt_at(step, partial(receive, consumer), consumer.close):
                return print(step > 50)
            eventually(lambda heir=topic.consumer("g"): heir.assignment)  # noqa: B008
            assert calls in ([], [[("t", 0)]] * 2), (step, calls)
            assert topic.stats().lag == {"g": 1}


def test_a_handler_may_close_a_consumer_at_any_line_of_its_callbacks(children):
    assert children.python(interrupt_a_consumer_with_callbacks).finish(5 * DEADLINE) == ["True"]


def interrupt_subscribers():
    for step in count():
        bus = stowq.Bus()
        bus.topic("t").subscribe("g")(lambda event: None)
        bus.topic("t").publish("a")
        bus.stop()
        if not interrupt_at(step, bus.run, bus.close):
            return print(step > 50)
        eventually(lambda bus=bus: bus.closed)


def test_a_handler_may_close_the_bus_at_any_line_of_a_run(children):
    assert children.python(interrupt_subscribers).finish(5 * DEADLINE) == ["True"]


def interrupt_a_channel():
    for step in count():
        channel, sent = stowq.Channel(5), []

        def work(channel=channel, sent=sent):
            for item in "ab":
                channel.send(item)
                sent.append(item)

        if not interrupt_at(step, work, channel.complete):
            return print(step > 10)
        assert channel.completed
        assert list(channel) == sent


def test_a_handler_may_complete_a_channel_at_any_line_of_a_send(children):
    assert children.python(interrupt_a_channel).finish() == ["True"]


def commit_while_another_thread_waits_for_the_interrupted_lock():
    """The overwritten value's finalizer runs under the partition's lock, as a handler may."""
    topic = stowq.Bus().topic("t", capacity=1, overflow="drop_oldest")
    consumer = topic.consumer("g")
    other = threading.Thread(target=consumer.try_recv)

    def is_waiting():
        return sys._current_frames()[other.ident].f_code.co_name == "next"

    def handler(*_):
        other.start()
        eventually(is_waiting)
        with pytest.raises(RuntimeError, match="signal handler"):
            consumer.commit()
        print("refused")

    class Signals:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, handler)
    topic.publish(Signals())
    topic.publish("overwrites it")
    other.join()


def test_a_handlers_commit_does_not_wait_for_a_thread_that_waits_for_the_interrupted_call(children):
    child = children.python(commit_while_another_thread_waits_for_the_interrupted_lock)
    assert child.finish() == ["refused"]


def fork_beside_busy_threads(path):
    bus = stowq.Bus(path, durability="process")
    topic = bus.topic("t", partitions=2, capacity=50, overflow="drop_oldest")
    topic.subscribe("subscribed")(lambda event: None)
    channel, stopping, children = stowq.Channel(), threading.Event(), []

    def churn():
        while not stopping.is_set():
            with topic.consumer("g") as consumer:
                publish(topic, "ab")
                consumer.recv(0)
                channel.send(bus.topic("t").stats())

    thread = threading.Thread(target=churn)
    done, tell_done = os.pipe()
    with bus.running():
        thread.start()
        for number in range(15):
            channel.recv(DEADLINE)
            time.sleep(number / 5000)
            if (child := os.fork()) == 0:
                break
            children.append(child)
            os.read(done, 1)
    if child == 0:
        try:
            faulthandler.dump_traceback_later(DEADLINE / 2, exit=True)
            channel.send(1)
            with bus.topic(f"own-{number}").consumer("g") as consumer:
                bus.topic(f"own-{number}").publish(number)
                topic.publish("from a child")
                print(receive(consumer).value == number)
            faulthandler.cancel_dump_traceback_later()
        finally:
            os.write(tell_done, b"x")
            sys.stdin.read()
            os._exit(0)
    stopping.set()
    thread.join()
    heirs = [topic.consumer(group) for group in ("g", "subscribed")]
    eventually(lambda: [heir.assignment for heir in heirs] == [[0, 1]] * 2)
    print("no child has a partition")


@DURABLE
def test_a_fork_at_any_moment_leaves_a_usable_child_with_no_partition(children, tmp_path, durable):
    parent = children.python(fork_beside_busy_threads, tmp_path if durable else None)
    for _ in range(15):
        parent.expect("True")
    parent.expect("no child has a partition")


UNDER_GEVENT = """
import sys
if sys.argv[2] == "after":
    import stowq.bus
from gevent import monkey
monkey.patch_all()
import gevent, stowq

def once_it_waits(call, then):
    waiting = gevent.spawn(call)
    gevent.sleep(0.05)
    assert not waiting.ready(), waiting.get()
    then()
    return waiting.get(timeout=20)

channel = stowq.Channel(1)
assert once_it_waits(channel.recv, lambda: channel.send("a")) == "a"
channel.send("b")
once_it_waits(lambda: channel.send("c"), channel.recv)

with stowq.Bus(sys.argv[1] or None) as bus:
    topic = bus.topic("t", capacity=2)
    with topic.consumer("g") as consumer:
        assert once_it_waits(consumer.recv, lambda: topic.publish("a")).value == "a"
        topic.publish("b")
        once_it_waits(lambda: topic.publish("c"), lambda: consumer.commit(consumer.recv(20)))

    shared = bus.topic("shared")
    shared.publish_many(range(4))
    consumer = shared.consumer("g")
    slow = gevent.spawn(lambda: (consumer.recv(20), gevent.sleep(1000)))
    gevent.sleep(0.05)
    assert [consumer.recv(20).value for _ in range(2)] == [1, 2]
    assert shared.stats().groups["g"].offsets == {0: 0}, "another greenlet's event was committed"

    other = stowq.Bus(sys.argv[1]) if sys.argv[1] else bus
    moving = bus.topic("moving")
    owner, spare = other.topic("moving").consumer("g"), moving.consumer("g")
    moving.publish("a")
    assert once_it_waits(spare.recv, owner.close).value == "a"

    handled, subscribed = [], bus.topic("subscribed")
    subscribed.subscribe("def")(handled.append)

    with bus.running():
        gevent.sleep(0.05)
        subscribed.publish_many(range(20))
        assert bus.wait_idle(20)
    assert len(handled) == 20
print("done")
"""


@DURABLE
@pytest.mark.parametrize("patched", ["before", "after"])
def test_under_gevent_waits_wake_and_let_other_greenlets_run(children, tmp_path, durable, patched):
    needs.module("gevent")
    child = children.python(UNDER_GEVENT, tmp_path if durable else "", patched)
    assert child.finish() == ["done"]


BESIDE_GREENLETS = """
from gevent import monkey; monkey.patch_all()
import os, signal, subprocess, sys, gevent, stowq
bus = stowq.Bus(sys.argv[1])
topic = bus.topic("t", partitions=2)
"""


def test_under_gevent_a_child_runs_no_greenlet_before_its_exec(children, tmp_path):
    needs.module("gevent")
    code = """
members = [topic.consumer("g") for _ in range(2)]
for member in members:
    member.recv(0.01)

def look(parent=os.getpid()):
    while os.getpid() == parent:
        gevent.sleep(0)
    os._exit(7)

gevent.spawn(look)
print(subprocess.run(["true"]).returncode)
"""
    assert children.python(BESIDE_GREENLETS + code, tmp_path).finish() == ["0"]


def test_under_gevent_a_handler_may_close_a_running_bus(children, tmp_path):
    needs.module("gevent")
    code = """
topic.subscribe("g")(print)
signal.signal(signal.SIGUSR1, lambda *_: bus.close())
with bus.running():
    # A callback runs in the hub, as a handler does while every greenlet sleeps.
    gevent.get_hub().loop.run_callback(signal.raise_signal, signal.SIGUSR1)
    while not bus.closed:
        gevent.sleep(0.01)
"""
    child = children.python(BESIDE_GREENLETS + code, tmp_path)
    child.finish()
    assert child.stderr == ""


def complete_while_the_loop_sleeps():
    async def main():
        channel, main_thread = stowq.Channel(1), threading.get_ident()
        signal.signal(signal.SIGUSR1, lambda *_: channel.complete())

        def interrupt():
            while not channel.completed:
                eventually(lambda: sys._current_frames()[main_thread].f_code.co_name == "select")
                signal.pthread_kill(main_thread, signal.SIGUSR1)
                time.sleep(0.01)

        threading.Thread(target=interrupt).start()
        print([item async for item in channel])

    asyncio.run(main())


def test_a_handler_wakes_a_task_whose_loop_sleeps(children):
    assert children.python(complete_while_the_loop_sleeps).finish() == ["[]"]


def receive_after_a_thread_could_not_start(folder):
    with stowq.Bus(folder) as bus:
        topic = bus.topic("t")
        consumer = topic.consumer("g")
        topic.publish("first")
        consumer.commit(receive(consumer))
        threading.stack_size(1 << 50)
        with pytest.raises(RuntimeError, match="thread"):
            consumer.recv(0.01)
        threading.stack_size(0)
        # Through another bus, so that only the watcher can wake the consumer.
        threading.Timer(0.1, stowq.Bus(folder).topic("t").publish, ["second"]).start()
        print(consumer.recv().value)


def test_a_consumer_is_woken_after_its_watcher_once_failed_to_start(children, tmp_path):
    assert children.python(receive_after_a_thread_could_not_start, tmp_path).finish() == ["second"]
