"""`dedup_id`: a repeat within the topic's `dedup_window` is not stored."""

import asyncio

import pytest

from rig.topics import kept
from rig.waiting import eventually
from stowq import Item


@pytest.mark.parametrize("key", [None, "ada"])
def test_a_repeat_gets_the_receipt_of_the_original(bus, key):
    topic = bus.topic("orders", partitions=4)
    first = topic.publish("first", key=key, dedup_id="o-1")
    assert topic.publish("again", key=key, dedup_id="o-1") == first
    assert asyncio.run(topic.publish_async("again", key=key, dedup_id="o-1")) == first
    batch = [Item(name, key=key, dedup_id=name) for name in ["o-1", "o-2", "o-2"]]
    receipts = topic.publish_many(batch, atomic=False)
    assert receipts[0] == first and receipts[1] == receipts[2] != first
    assert sorted(kept(topic)) == ["first", "o-2"]


def test_an_id_is_free_again_after_the_window(bus):
    topic = bus.topic("orders", dedup_window=0.2)
    first = topic.publish("x", dedup_id="o-1")
    eventually(lambda: topic.publish("x", dedup_id="o-1") != first)
    assert kept(topic) == ["x", "x"]


@pytest.mark.parametrize("keyed", [False, True])
def test_a_repeat_is_known_after_partitions_were_added(bus, keyed):
    topic = bus.topic("orders", partitions=2)
    batch = [Item(n, key=f"k{n}" if keyed else None, dedup_id=f"o-{n}") for n in range(20)]
    first = list(topic.publish_many(batch[:10], atomic=False))
    topic.configure(partitions=3)
    first += topic.publish_many(batch[10:])
    topic.configure(partitions=7)
    assert list(topic.publish_many(batch)) == first
    assert sorted(kept(topic)) == list(range(20))


@pytest.mark.parametrize(
    ("bad", "error"), [("", ValueError), (7, TypeError), ("x" * 5000, ValueError)]
)
def test_a_bad_id_stores_nothing(topic, bad, error):
    with pytest.raises(error, match="dedup_id"):
        topic.publish("x", dedup_id=bad)
    assert kept(topic) == []
