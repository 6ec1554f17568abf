"""Adding partitions keeps each key's order for every group."""

import asyncio
from collections import defaultdict

import pytest

import stowq
from rig.topics import assert_nothing_comes, kept, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually
from stowq import Item

KEYS = [f"k{n}" for n in range(12)]


def publish_round(topic, number):
    return topic.publish_many([Item(number, key=key) for key in KEYS], atomic=False)


def by_key(events):
    values = defaultdict(list)
    for event in events:
        values[event.key].append(event.value)
    return values


def in_order(rounds):
    return {key: list(range(rounds)) for key in KEYS}


def grow_with_a_backlog(topic):
    for number in range(60):
        publish_round(topic, number)
        if number in (19, 39):
            topic.configure(partitions=topic.partitions + 2)


@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("group", ["old", "new", None])
def test_a_consumer_gets_each_key_in_order(topic, group, auto_commit):
    topic.add_group("old")
    grow_with_a_backlog(topic)
    with topic.consumer(group, auto_commit=auto_commit) as consumer:
        for _ in range(2):
            assert by_key(receive(consumer) for _ in range(60 * len(KEYS))) == in_order(60)
            assert sorted(consumer.assignment) == [0, 1, 2, 3, 4]
            assert_nothing_comes(consumer)
            consumer.seek("earliest")


def test_replay_gives_each_key_in_order(topic):
    grow_with_a_backlog(topic)
    assert by_key(topic.replay()) == in_order(60)
    assert {event.partition for event in topic.replay()} == {0, 1, 2, 3, 4}


def test_live_publishers_and_subscribers_lose_no_order(bus, location, threads):
    topic, handled = bus.topic("orders", partitions=2, capacity=100_000), []
    for _ in range(2):
        topic.subscribe(group="g", concurrency=3)(lambda event: handled.append(event))

    def keep_publishing(keys, how):
        for number in range(150):
            for key in keys:
                how(number, key)

    ways = [
        lambda n, key: topic.publish(n, key=key),
        lambda n, key: asyncio.run(topic.publish_async(n, key=key)),
        lambda n, key: topic.publish_many([Item(n, key=key)], atomic=False),
    ]
    with bus if location is None else stowq.Bus(location) as other, bus.running():
        publishers = [
            threads.submit(keep_publishing, KEYS[n::3], way) for n, way in enumerate(ways)
        ]
        for count in (3, 5, 8):
            eventually(lambda count=count: len(handled) > 50 * count)
            other.topic("orders").configure(partitions=count)
        for publisher in publishers:
            publisher.result(DEADLINE)
        bus.wait_idle(DEADLINE)
    assert by_key(handled) == in_order(150)


def test_a_later_event_waits_for_an_earlier_one_in_another_members_hand(topic):
    publish_round(topic, 0)
    with topic.consumer("g") as slow, topic.consumer("g") as quick:
        receive_values(slow, len(KEYS))
        topic.configure(partitions=2)
        moved = [receipt for receipt in publish_round(topic, 1) if receipt.partition == 1]
        eventually(lambda: list(quick.assignment) == [1])
        assert_nothing_comes(quick)
        slow.commit()
        assert receive_values(quick, len(moved)) == [1] * len(moved)


def test_a_later_event_waits_for_an_earlier_ones_retry(bus, topic):
    publish_round(topic, 0)
    topic.configure(partitions=4)
    publish_round(topic, 1)
    handled = []

    @topic.subscribe(group="g", concurrency=4, retry=stowq.Retry(delays=[0.1]))
    def fail_once(event):
        if (event.value, event.attempt) == (0, 1):
            raise LookupError
        handled.append(event)

    with bus.running():
        bus.wait_idle(DEADLINE)
    assert by_key(handled) == in_order(2)


def test_one_groups_backlog_holds_up_no_other(topic):
    topic.add_group("absent")
    publish(topic, "ab")
    topic.configure(partitions=3)
    publish(topic, "cde")
    with topic.consumer("present") as consumer:
        assert sorted(receive_values(consumer, 5)) == list("abcde")
    assert topic.stats().lag["absent"] == 5


def test_a_group_that_began_at_the_end_gets_all_of_a_new_partition(topic):
    topic.publish("before")
    topic.add_group("g", start="latest")
    topic.configure(partitions=2)
    topic.publish("after", partition=1)
    with topic.consumer("g", start="latest") as consumer:
        assert receive(consumer).value == "after"
        assert_nothing_comes(consumer)


def test_a_waiting_consumer_and_a_blocked_publisher_go_on(bus, threads):
    topic = bus.topic("orders", capacity=1)
    with topic.consumer("g") as consumer:
        waiting = threads.submit(lambda: (receive(consumer).value, consumer.commit())[0])
        topic.configure(partitions=2)
        topic.publish("new", partition=1)
        assert waiting.result(DEADLINE) == "new"
        topic.publish("first", partition=0)
        blocked = threads.submit(topic.publish, "second", partition=0)
        eventually(lambda: bus.monitor.blocked_producers("orders", 0))
        topic.configure(partitions=3)
        assert receive_values(consumer, 2) == ["first", "second"]
        assert blocked.result(DEADLINE).partition == 0


def test_a_program_that_states_the_old_count_still_starts(bus):
    bus.topic("orders", partitions=2).configure(partitions=6)
    assert bus.topic("orders", partitions=2).partitions == 6
    with pytest.raises(ValueError, match=r"configure\(partitions=9\)"):
        bus.topic("orders", partitions=9)


def test_another_process_follows_at_its_next_publish(topic, reopen):
    publish_round(topic, 0)
    reopen().topic("orders").configure(partitions=5)
    assert {topic.publish(1, key=key).partition for key in KEYS} == {0, 1, 2, 3, 4}
    assert len(kept(reopen().topic("orders"))) == 2 * len(KEYS)


def test_members_that_start_together_at_the_end_get_no_old_event(topic, reopen, threads):
    topic.configure(partitions=8)
    topic.publish_many(range(16))
    first, second = reopen().topic("orders"), reopen().topic("orders")
    making = threads.submit(first.add_group, "late", start="latest")
    while "late" not in second.groups and not making.done():
        pass
    second.add_group("late", start="latest")
    making.result(DEADLINE)
    assert topic.stats().lag == {"late": 0}
