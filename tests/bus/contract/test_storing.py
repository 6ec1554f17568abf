"""`keep`, `max_bytes` and `compression`."""

import os

import pytest

import stowq
from rig.topics import kept, publish, receive
from rig.waiting import DEADLINE, eventually

BLOB = os.urandom(10_000)


def test_they_are_stored_and_changed_like_other_options(bus):
    topic = bus.topic("t", keep=60, max_bytes="1MB")
    assert (topic.options.keep, topic.options.max_bytes) == (60, 1_000_000)
    with pytest.raises(ValueError, match="configure"):
        bus.topic("t", keep=61)
    topic.configure(keep=0, max_bytes=None)
    assert (topic.options.keep, topic.options.max_bytes) == (0, None)
    topic.publish("a")
    assert receive(topic.consumer("g")).value == "a"


@pytest.mark.parametrize("bad", [{"keep": -1}, {"max_bytes": "1KB"}, {"compression": 23}])
def test_a_bad_value_is_refused_before_anything_is_stored(bus, topic, bad):
    before = topic.options
    for call in (lambda: bus.topic("t", **bad), lambda: topic.configure(**bad)):
        with pytest.raises(ValueError, match=next(iter(bad))):
            call()
    assert (bus.topics, topic.options) == (["orders"], before)


@pytest.mark.parametrize("limit", [{"keep": 1}, {"max_bytes": "1MB"}])
def test_opening_a_topic_that_holds_events_cannot_give_it_such_a_limit(bus, topic, limit):
    topic.publish("a")
    with pytest.raises(ValueError, match="could drop"):
        bus.topic("orders", **limit)


def test_compressed_events_come_back_as_they_were(bus, topic):
    topic.publish("a" * 1000)
    try:
        topic.configure(compression=3)
    finally:
        topic.publish("b" * 1000)
        assert kept(topic) == ["a" * 1000, "b" * 1000]
    assert bus.topic("t", compression=1).options.compression == 1


def test_max_bytes_binds_each_partition_until_its_events_are_committed(reopen):
    topic = reopen().topic("t", partitions=2, max_bytes="200KB", overflow="reject")
    consumer = topic.consumer("g")
    for partition in (0, 1):
        publish(topic, [BLOB] * 10, partition=partition)
        with pytest.raises(stowq.Full):
            publish(topic, [BLOB] * 11, partition=partition)
    topic.configure(overflow="block")
    for _ in range(60):
        while consumer.recv_many(100, timeout=0):
            pass
        topic.publish(BLOB, partition=0, timeout=DEADLINE)


def test_a_publisher_that_waits_for_bytes_counts_as_blocked(reopen, threads):
    bus = reopen()
    topic = bus.topic("t", max_bytes="100KB")
    publisher = threads.submit(publish, topic, [BLOB] * 20)
    eventually(lambda: bus.monitor.blocked_producers(topic, 0) == 1)
    topic.configure(max_bytes=None)
    assert len(publisher.result(DEADLINE)) == 20
