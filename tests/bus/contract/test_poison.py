"""Events that were held at two deaths are tried alone, which must not stall the rest."""

import os
import threading
import time

import pytest

import stowq
from rig import signals
from rig.waiting import DEADLINE

# The promise is five seconds. The rest is for a busy machine, and is less than a second wait.
HELD_UP_AT_MOST = 8.5
LONGER_THAN_QUARANTINE = 6


def commit_in_batches(topic, done, when_called):
    pending = []

    @topic.subscribe("warehouse", auto_commit=False)
    def load(event):
        pending.append(event)
        when_called(len(pending))
        if len(pending) == 10:
            for each in pending:
                each.commit()
            done.extend(each.value for each in pending)
            pending.clear()


def be_killed_from_outside(location):
    bus = stowq.Bus(location)
    commit_in_batches(bus.topic("t"), [], lambda count: count == 9 and print("holding"))
    with bus.running():
        input()


def test_after_two_kills_a_subscriber_that_commits_in_batches_goes_on(
    backend, location, reopen, children, caplog
):
    topic, done, billed, times = (bus := reopen()).topic("t", partitions=3), [], [], []
    topic.publish_many(range(9), atomic=False)
    for _ in range(2):
        child = children.python(be_killed_from_outside, location)
        child.expect("holding")
        child.kill()
    topic.publish_many(range(9, 30), atomic=False)
    commit_in_batches(topic, done, lambda count: times.append(time.monotonic()))

    @topic.subscribe("billing")
    def bill(event):
        billed.append((event.value, time.monotonic()))

    with bus.running():
        assert bus.wait_idle(DEADLINE)
    assert sorted(done) == sorted(value for value, _ in billed) == list(range(30))
    assert max(times[-1], billed[-1][1]) - times[0] < HELD_UP_AT_MOST
    assert ("five seconds" if backend == "directory" else "no more alone") in caplog.text


def die_of_one(location, patience):
    """The innocent event is in hand at each death, unless it is kept away."""
    bus, both = stowq.Bus(location), threading.Barrier(2)

    @bus.topic("t").subscribe("g", concurrency=2, retry=stowq.Retry(delays=[0.001] * 2))
    def handle(event):
        try:
            both.wait(timeout=patience if event.attempt > 2 else DEADLINE)
        except threading.BrokenBarrierError:
            if event.value == "innocent":
                return
        os.kill(os.getpid(), signals.KILL)

    with bus.running():
        assert bus.wait_idle(DEADLINE)


@pytest.mark.parametrize(
    ("partition", "patience"),
    [(0, 0.5), (1, 0.5), (1, LONGER_THAN_QUARANTINE)],
    ids=["same partition", "another partition", "slower than quarantine"],
)
def test_an_event_that_kills_its_subscriber_becomes_a_dead_letter_alone(
    location, reopen, children, partition, patience
):
    topic = reopen().topic("t", partitions=2, ordering="none")
    topic.publish("poison", partition=0)
    topic.publish("innocent", partition=partition)
    ends = [children.python(die_of_one, location, patience).wait() for _ in range(4)]
    assert ends == [signals.KILLED] * 3 + [0]
    assert [dead.value for dead in topic.dead_letters("g")] == ["poison"]


def die_after_a_quick_one(location):
    """At its last attempt the poison sends an event that ends beside it, in its partition."""
    bus, both, met = stowq.Bus(location), threading.Barrier(2), threading.Event()
    topic = bus.topic("t")

    @topic.subscribe("g", concurrency=3, retry=stowq.Retry(delays=[0.001] * 2))
    def handle(event):
        if event.value == "quick":
            return
        if event.attempt <= 2:
            both.wait(DEADLINE)
        elif event.value == "poison":
            topic.publish("quick", partition=event.partition)
            met.wait(LONGER_THAN_QUARANTINE)
        else:
            met.set()
            time.sleep(1)
            return
        os.kill(os.getpid(), signals.KILL)

    with bus.running():
        assert bus.wait_idle(DEADLINE)


def test_an_event_that_ends_beside_poison_does_not_end_its_quarantine(location, reopen, children):
    topic = reopen().topic("t", partitions=2, ordering="none")
    topic.publish("poison", partition=0)
    topic.publish("innocent", partition=1)
    ends = [children.python(die_after_a_quick_one, location).wait() for _ in range(4)]
    assert ends == [signals.KILLED] * 3 + [0]
    assert [dead.value for dead in topic.dead_letters("g")] == ["poison"]


def need_each_other(bus, then):
    both = threading.Barrier(2)

    @bus.topic("t").subscribe("g", concurrency=2, retry=stowq.Retry(delays=[0.001] * 2))
    def handle(event):
        both.wait(DEADLINE)
        then()

    with bus.running():
        assert bus.wait_idle(DEADLINE)


def be_killed_together(location):
    need_each_other(stowq.Bus(location), lambda: os.kill(os.getpid(), signals.KILL))


def test_poison_events_that_need_each_other_go_on_at_their_last_attempt(
    location, reopen, children, monkeypatch, caplog
):
    monkeypatch.setattr("stowq._queue.poison.EXCLUSIVE_SECONDS", LONGER_THAN_QUARANTINE)
    topic, done = (bus := reopen()).topic("t", partitions=2), []
    for partition in range(2):
        topic.publish("half", partition=partition)
    ends = [children.python(be_killed_together, location).wait() for _ in range(2)]
    assert ends == [signals.KILLED] * 2
    need_each_other(bus, lambda: done.append(True))
    assert done == [True, True]
    assert "a minute at most" in caplog.text
