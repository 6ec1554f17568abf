"""A compacted topic keeps each key's newest event for ever."""

import asyncio

import pytest

from rig.topics import assert_nothing_comes, kept, receive
from rig.waiting import DEADLINE, eventually
from stowq import Item

KEYS = [f"k{n}" for n in range(10)]


def update(topic, rounds, keys=KEYS):
    """Enough bytes that a directory's files fill up."""
    for number in rounds:
        topic.publish_many([Item([number, "x" * 4000], key=key) for key in keys])


def test_latest_has_each_keys_newest_value_but_the_deleted(bus):
    prices = bus.topic("prices", partitions=3, compact=True)
    assert prices.latest() == {}
    for number in range(3):
        for key in KEYS:
            prices.publish(number, key=key)
    prices.publish(None, key="k0")
    prices.delete("k1")
    asyncio.run(prices.delete_async("k2"))
    prices.delete("k3")
    prices.publish(9, key="k3")
    prices.delete("never there")
    expected = {"k0": None, "k3": 9} | dict.fromkeys(KEYS[4:], 2)
    assert prices.latest() == asyncio.run(prices.latest_async()) == expected


def test_consumers_and_subscribers_see_a_tombstone(bus):
    prices, handled = bus.topic("prices", type=int, compact=True), []
    prices.subscribe(group="s")(lambda event: handled.append((event.value, event.deleted)))
    prices.publish(5, key="tea")
    prices.delete("tea", headers={"by": "ada"})
    with prices.consumer("c") as consumer:
        assert not receive(consumer).deleted
        event = receive(consumer)
    assert (event.deleted, event.key, event.value, event.headers) == (
        True,
        "tea",
        None,
        {"by": "ada"},
    )
    with bus.running():
        bus.wait_idle(DEADLINE)
    assert handled == [(5, False), (None, True)]


def test_every_event_needs_a_key(bus):
    prices = bus.topic("prices", compact=True)
    for call in [
        lambda: prices.publish(1),
        lambda: prices.publish(1, partition=0),
        lambda: prices.publish(1, dedup_id="d"),
        lambda: asyncio.run(prices.publish_async(1)),
        lambda: prices.publish_many([1, 2]),
        lambda: prices.publish_many([Item(1, key="k"), 2]),
    ]:
        with pytest.raises(ValueError, match="needs a key"):
            call()
    assert kept(prices) == []


def test_old_events_go_and_a_key_that_is_never_updated_stays(bus):
    prices = bus.topic("prices", compact=True, keep=0)
    prices.publish("once", key="quiet")
    update(prices, range(1000))
    eventually(lambda: prices.stats().partitions[0].count < 5000)
    newest = {}
    with prices.consumer("late") as consumer:
        while len(newest) < 11 or any(newest[key][0] < 999 for key in KEYS):
            event = receive(consumer)
            newest[event.key] = event.value
        assert_nothing_comes(consumer)
    assert newest == prices.latest() and newest["quiet"] == "once"


def test_a_group_gets_every_event_that_it_has_not_committed(bus):
    prices = bus.topic("prices", compact=True, keep=0, capacity=10_000)
    prices.add_group("slow")
    update(prices, range(500))
    with prices.consumer("slow") as consumer:
        assert [receive(consumer).value[0] for _ in range(5000)] == sorted([*range(500)] * 10)


def test_a_tombstone_goes_after_keep_and_its_key_stays_deleted(bus):
    prices = bus.topic("prices", compact=True, keep=0.2)
    prices.publish("old", key="gone")
    prices.delete("gone")

    def is_forgotten():
        update(prices, range(50))
        assert "gone" not in prices.latest()
        return all(event.key != "gone" for event in prices.replay())

    eventually(is_forgotten)


def test_keys_that_moved_keep_their_newest_value_and_leave_nothing_behind(bus):
    prices = bus.topic("prices", compact=True, keep=0.2)
    update(prices, [0])
    prices.configure(partitions=4)
    update(prices, [1], KEYS[:3])
    for key in KEYS[3:7]:
        prices.delete(key)
    expected = dict.fromkeys(KEYS[:3], 1) | dict.fromkeys(KEYS[7:], 0)

    def is_swept():
        assert {key: value[0] for key, value in prices.latest().items()} == expected
        return all(event.key not in KEYS[3:7] for event in prices.replay())

    eventually(is_swept)
    assert is_swept()


def test_latest_never_misses_a_key_while_it_is_updated(bus, threads):
    prices = bus.topic("prices", compact=True, keep=0)
    update(prices, [0])
    writer, seen = threads.submit(update, prices, range(1, 1000)), dict.fromkeys(KEYS, 0)
    while not writer.done():
        now = {key: value[0] for key, value in prices.latest().items()}
        assert all(now[key] >= seen[key] for key in KEYS)
        seen = now
    writer.result()


def test_a_deletion_for_a_cause_is_stored_once(bus, topic):
    prices = bus.topic("prices", compact=True)
    topic.publish("withdraw")
    for _ in range(2):
        with topic.consumer("g") as consumer:
            prices.delete("tea", cause=receive(consumer))
        prices.publish(5, key="tea")
    assert kept(prices) == [None, 5, 5]


def test_a_key_cannot_go_where_its_tombstone_would_not_reach_it(bus):
    prices = bus.topic("prices", compact=True, partitions=2)
    own = prices.publish(1, key="tea").partition
    prices.publish(2, key="tea", partition=own)
    for options in [{}, {"dedup_id": "d"}]:
        with pytest.raises(ValueError, match="leave partition= out"):
            prices.publish(3, key="tea", partition=1 - own, **options)
    assert kept(prices) == [1, 2]
