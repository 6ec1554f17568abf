"""`bus.delete_topic`. `deleter` is the bus itself in memory, and otherwise another bus object."""

import asyncio
import logging
import os
import pickle
from threading import Event

import pytest

import stowq
from rig.topics import assert_nothing_comes, kept, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def deleter(bus, location):
    with bus if location is None else stowq.Bus(location) as deleter:
        yield deleter


def deleted():
    return pytest.raises(stowq.NotFound, match="topic 'orders' has been deleted")


def test_create_false_makes_nothing(bus, topic):
    with pytest.raises(stowq.NotFound, match="no topic 'typo'; it has orders"):
        bus.topic("typo", create=False, partitions=3)
    assert bus.topics == ["orders"]
    assert bus.topic("orders", create=False) is topic
    assert bus.topic("typo").partitions == 1


def test_a_deleted_topic_is_gone_and_the_others_stay(bus, topic, deleter):
    publish(topic, "ab")
    publish(other := bus.topic("orders.eu"), "cd")
    asyncio.run(deleter.delete_topic_async("orders"))
    assert bus.topics == deleter.topics == ["orders.eu"]
    with pytest.raises(stowq.NotFound, match="no topic 'orders'"):
        deleter.delete_topic("orders")
    with pytest.raises(stowq.NotFound, match="no topic 'orders'"):
        bus.topic("orders", create=False)
    with pytest.raises(ValueError, match="cannot name a topic"):
        deleter.delete_topic("..")
    other.publish("e")
    assert kept(other) == ["c", "d", "e"]


_CALLS = {
    "publish": lambda topic: topic.publish("x"),
    "publish_async": lambda topic: asyncio.run(topic.publish_async("x")),
    "publish_many": lambda topic: topic.publish_many(["x"], atomic=False),
    "consumer": lambda topic: topic.consumer("g"),
    "configure": lambda topic: topic.configure(capacity=1),
    "groups": lambda topic: topic.groups,
}


@pytest.mark.posix
@pytest.mark.parametrize("first", _CALLS)
def test_an_old_handle_says_so_and_never_reaches_a_new_topic(topic, deleter, first):
    topic.publish("old")
    deleter.delete_topic("orders")
    new = deleter.topic("orders")
    for call in (_CALLS[first], *_CALLS.values(), type(topic).stats, kept):
        with deleted():
            call(topic)
    assert (kept(new), new.groups, new.options.capacity) == ([], [], None)


def test_a_topic_that_is_made_again_has_nothing_of_the_old_one(bus, deleter):
    old = bus.topic("orders", type=str, partitions=2, capacity=9)
    publish(old, "abc")
    member = old.consumer("g")
    member.commit(receive(member))
    deleter.delete_topic("orders")
    new = bus.topic("orders", type=int, partitions=3)
    assert (new.groups, new.options.capacity, new.stats().count) == ([], None, 0)
    with new.consumer("g") as consumer:
        assert consumer.assignment == [0, 1, 2]
        new.publish(1)
        assert receive(consumer).value == 1
        assert_nothing_comes(consumer)
    with deleted():
        member.recv(DEADLINE)


def test_waiting_calls_end(bus, deleter, threads):
    topic = bus.topic("orders", partitions=2, capacity=1)
    topic.add_group("idle")
    topic.publish("a", partition=0)
    waiting, looping = topic.consumer(start="latest"), topic.consumer("g", start="latest")
    calls = [threads.submit(topic.publish, "b", partition=0), threads.submit(waiting.recv)]
    loop = threads.submit(list, looping)
    eventually(lambda: bus.monitor.blocked_producers(topic, 0))
    deleter.delete_topic("orders")
    for call in calls:
        with deleted():
            call.result(DEADLINE)
    assert loop.result(DEADLINE) == []
    eventually(lambda: waiting.closed and looping.closed)


def test_its_subscribers_stop_with_one_log_line_and_the_others_go_on(bus, topic, deleter, caplog):
    began, may_end, seen = Event(), Event(), []
    other = bus.topic("other")
    other.subscribe("g")(lambda event: seen.append(event.value))

    @topic.subscribe("g")
    def handle(event):
        seen.append(event.value)
        began.set()
        assert may_end.wait(DEADLINE)

    with caplog.at_level(logging.WARNING):
        with bus.running():
            publish(topic, "abc")
            assert began.wait(DEADLINE)
            deleter.delete_topic("orders")
            may_end.set()
            assert bus.wait_idle(DEADLINE)
            deleter.topic("orders").publish("new")
            other.publish("d")
            assert bus.wait_idle(DEADLINE)
        with bus.running():
            other.publish("e")
            assert bus.wait_idle(DEADLINE)
    assert seen == ["a", "d", "e"]
    assert caplog.messages == [
        "topic 'orders' has been deleted: its consumers and subscribers stop"
    ]


def test_a_handler_can_delete_its_own_topic(bus, topic):
    topic.subscribe("g")(lambda event: bus.delete_topic("orders"))
    with bus.running():
        topic.publish("a")
        eventually(lambda: bus.topics == [])
        assert bus.wait_idle(DEADLINE)


def test_no_publish_that_begins_after_the_deletion_is_confirmed(bus, deleter, threads):
    topic, is_deleted, began = (
        bus.topic("orders", partitions=3, overflow="drop_oldest"),
        [],
        Event(),
    )

    def keep_publishing():
        while True:
            is_late = bool(is_deleted)
            topic.publish("x")
            assert not is_late
            began.set()

    publishers = [threads.submit(keep_publishing) for _ in range(2)]
    assert began.wait(DEADLINE)
    deleter.delete_topic("orders")
    is_deleted.append(True)
    for publisher in publishers:
        with deleted():
            publisher.result(DEADLINE)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_handle_that_goes_to_a_child_does_not_reach_a_new_topic(topic, reopen):
    pickled, other = pickle.dumps(topic), reopen()
    other.delete_topic("orders")
    with pytest.raises(stowq.NotFound):
        pickle.loads(pickled)
    assert other.topics == []
    new = other.topic("orders")
    with deleted():
        pickle.loads(pickled)
    if not (child := os.fork()):
        try:
            with deleted():
                topic.publish("x")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    new.publish("a")
    assert receive_values(new.consumer("g"), 1) == kept(new) == ["a"]
