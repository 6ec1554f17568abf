import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypedDict

import pytest

import stowq
from rig.topics import assert_nothing_comes, kept, publish, receive, receive_values
from rig.waiting import DEADLINE


@dataclass
class Order:
    id: int


@dataclass
class Refund:
    id: int


class Line(TypedDict):
    sku: str


def test_an_event_arrives_with_all_that_was_published(topic):
    before = datetime.now(UTC)
    receipt = topic.publish({"id": 1}, key="ada", headers={"trace": "t1"})
    event = receive(topic.consumer())
    assert (event.value, event.key, event.headers) == ({"id": 1}, "ada", {"trace": "t1"})
    assert (event.topic, event.partition, event.offset) == ("orders", *receipt)
    assert timedelta(seconds=-1) < event.timestamp - before < timedelta(seconds=DEADLINE)


def test_values_that_look_like_nothing_arrive(topic):
    values = [None, 0, "", b"", [], False]
    publish(topic, values)
    assert receive_values(topic.consumer(), len(values)) == values


def test_later_changes_to_the_headers_do_not_reach_the_event(topic):
    headers = {"n": "1"}
    topic.publish("a", headers=headers)
    headers["n"] = "2"
    assert receive(topic.consumer()).headers == {"n": "1"}


def test_offsets_grow_within_a_partition(topic):
    offsets = [receipt.offset for receipt in publish(topic, range(5))]
    assert offsets == sorted(set(offsets))


def test_events_with_no_key_go_round_the_partitions(bus):
    receipts = publish(bus.topic("t", partitions=3), range(7))
    assert Counter(receipt.partition for receipt in receipts[:3]) == {0: 1, 1: 1, 2: 1}
    assert [r.partition for r in receipts[3:]] == [r.partition for r in receipts[:4]]


@pytest.mark.parametrize(("partitioner", "partition"), [("fnv1a", 4), ("murmur2", 6)])
def test_a_key_goes_to_the_partition_of_its_hash(bus, partitioner, partition):
    topic = bus.topic("t", partitions=12, partitioner=partitioner)
    assert topic.publish(1, key="foobar").partition == partition
    assert topic.publish_many([stowq.Item(2, key="foobar")], atomic=False)[0].partition == partition


def test_a_partitioner_may_be_a_function(bus):
    topic = bus.topic("t", partitions=3, partitioner=lambda key, count: len(key) - 1)
    assert topic.publish(1, key="abc").partition == 2
    with pytest.raises(ValueError, match="gave 3, not a partition"):
        topic.publish(2, key="abcd")
    assert kept(topic) == [1]


def test_a_stated_partition_wins_over_the_key(bus):
    topic = bus.topic("t", partitions=2)
    assert [topic.publish(1, key="k", partition=n).partition for n in (0, 1)] == [0, 1]


def test_a_batch_has_a_receipt_for_each_value_in_its_order(bus):
    topic = bus.topic("t", partitions=3)
    plain = topic.publish_many(iter(range(10)), atomic=False)
    mixed = topic.publish_many([stowq.Item(10, key="a", headers={"h": "v"}), 11], atomic=False)
    events = {(event.partition, event.offset): event for event in topic.replay()}
    assert [events[receipt].value for receipt in [*plain, *mixed]] == list(range(12))
    assert (events[mixed[0]].key, events[mixed[0]].headers) == ("a", {"h": "v"})


def test_batches_of_any_size_keep_the_partitions_even(bus):
    topic = bus.topic("t", partitions=4)
    for size in (1, 5, 0, 2, 7, 1):
        assert len(topic.publish_many(range(size), atomic=False)) == size
    assert [partition.count for partition in topic.stats().partitions] == [4, 4, 4, 4]


def test_an_atomic_batch_is_stored(topic):
    topic.publish_many(["a", "b"])
    assert kept(topic) == ["a", "b"]


def test_a_typed_topic_gives_its_type_back(bus):
    topic = bus.topic("t", type=Order)
    topic.publish(Order(1))
    assert receive(topic.consumer()).value == Order(1)


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (Order, Order(1), Refund(1)),
        (Order, Order(1), {"id": 1}),
        (Order | None, None, "text"),
        (float, 1, "1"),
        (list[int], [1], ["1"]),
        (Line, {"sku": "a"}, {"sku": 1}),
    ],
)
def test_a_wrong_type_is_refused_and_nothing_is_stored(bus, kind, right, wrong):
    topic = bus.topic("t", type=kind, partitions=2)
    with pytest.raises(TypeError):
        topic.publish(wrong)
    with pytest.raises(TypeError):
        topic.publish_many([right, right, right, wrong], atomic=False)
    topic.publish(right)
    assert kept(topic) == [right]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"key": "é" * 2049}, ValueError, "4096 bytes"),
        ({"key": "\ud800"}, ValueError, "valid Unicode"),
        ({"partition": 1}, ValueError, "no partition 1"),
        ({"partition": -1}, ValueError, "no partition -1"),
        ({"partition": "0"}, TypeError, "partition"),
        ({"key": 17}, TypeError, "key must be text"),
        ({"headers": {"n": 1}}, TypeError, "headers"),
        ({"timeout": -1}, ValueError, "timeout"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_stored(topic, options, error, cause):
    with pytest.raises(error, match=cause):
        topic.publish("a", **options)
    assert_nothing_comes(topic.consumer())


def test_what_is_no_batch_of_events_is_refused(topic):
    with pytest.raises(TypeError, match="a list of values"):
        topic.publish_many("abc")
    with pytest.raises(ValueError, match="no delay"):
        topic.publish_many([1, stowq.Item(2, delay=5)], atomic=False)
    assert kept(topic) == []


@pytest.mark.parametrize("option", [{"priority": -1}, {"tenant": "acme"}, {"expires": 60}], ids=str)
def test_an_event_has_no_priority_tenant_or_expiry(topic, option):
    with pytest.raises(ValueError, match="no priority, tenant or expires"):
        topic.publish_many([1, stowq.Item(2, **option)], atomic=False)
    with pytest.raises(ValueError, match="no priority, tenant or expires"):
        topic.publish(1, **option)
    with pytest.raises(ValueError, match="no priority, tenant or expires"):
        asyncio.run(topic.publish_async(1, key="k", **option))
    with pytest.raises(TypeError, match="unexpected keyword argument 'kye'"):
        topic.publish(1, kye="k")
    assert kept(topic) == []


def test_publishers_on_many_threads_lose_nothing(bus, threads):
    topic = bus.topic("t", partitions=2)
    batches = [[(n, i) for i in range(50)] for n in range(4)]
    receipts = threads.map(lambda batch: publish(topic, batch), batches)
    assert len({receipt for each in receipts for receipt in each}) == 200
    assert sorted(map(tuple, kept(topic))) == [pair for batch in batches for pair in batch]


def test_only_an_event_that_a_group_received_is_a_cause(bus, topic):
    invoices = bus.topic("invoices")
    topic.publish("order")
    with topic.consumer() as consumer:
        for event in [receive(consumer), next(topic.replay())]:
            with pytest.raises(ValueError, match="no group has received it"):
                invoices.publish("invoice", cause=event)
    with pytest.raises(TypeError, match="cause must be an event, not str"):
        invoices.publish_many(["invoice"], cause="order")
    assert kept(invoices) == []
