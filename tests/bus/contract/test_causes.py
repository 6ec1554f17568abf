"""`cause=`: what is published for an event is stored once, however often the event is handled."""

import asyncio
import os
import time

import pytest

import stowq
from rig.topics import kept, publish, receive
from rig.waiting import DEADLINE, eventually
from stowq import Item


@pytest.fixture
def invoices(bus):
    return bus.topic("invoices", partitions=3)


def handle_without_a_commit(topic, handler, group="billing"):
    """Hand the group's next event to `handler`, and leave as a crash would."""
    with topic.consumer(group, auto_commit=False) as consumer:
        return handler(receive(consumer))


@pytest.mark.parametrize("key", [None, "ada"])
def test_each_publish_of_a_repeated_handling_is_stored_once(topic, invoices, key):
    topic.publish("order")

    def bill(count):
        return lambda event: [invoices.publish(n, key=key, cause=event) for n in range(count)]

    cut_short = handle_without_a_commit(topic, bill(2))
    whole = handle_without_a_commit(topic, bill(4))
    assert whole[:2] == cut_short
    assert handle_without_a_commit(topic, bill(4)) == whole
    assert sorted(kept(invoices)) == [0, 1, 2, 3]


def test_a_repeat_with_another_key_and_value_is_still_a_repeat(topic, invoices):
    topic.publish("order")
    receipts = {
        handle_without_a_commit(topic, lambda it, n=n: invoices.publish(n, key=f"k{n}", cause=it))
        for n in range(6)
    }
    assert len(receipts) == 1 and kept(invoices) == [0]


def test_a_batch_counts_as_its_values_one_by_one(topic, invoices):
    topic.publish("order")
    first = handle_without_a_commit(topic, lambda it: publish(invoices, "ab", cause=it))
    batch = ["a", "b", Item("c", key="k"), "d"]
    second = handle_without_a_commit(topic, lambda it: invoices.publish_many(batch, cause=it))
    assert list(second[:2]) == first

    async def again(event):
        one = await invoices.publish_async("a", cause=event)
        return [one, *await invoices.publish_many_async(batch[1:], cause=event)]

    assert handle_without_a_commit(topic, lambda it: asyncio.run(again(it))) == list(second)
    assert sorted(kept(invoices)) == ["a", "b", "c", "d"]


def test_groups_events_and_topics_each_count_for_themselves(bus, topic, invoices):
    publish(topic, "ab")
    mails = bus.topic("mails")
    for group, targets in 2 * [("billing", [invoices, mails]), ("audit", [mails, invoices])]:
        with topic.consumer(group, auto_commit=False) as consumer:
            for event in [receive(consumer), receive(consumer)]:
                for target in targets:
                    target.publish(f"{group} {event.value}", cause=event)
    expected = ["audit a", "audit b", "billing a", "billing b"]
    assert sorted(kept(invoices)) == sorted(kept(mails)) == expected


def test_a_topic_can_feed_itself(topic):
    topic.publish(1)
    for _ in range(2):
        handle_without_a_commit(topic, lambda it: topic.publish(it.value + 1, cause=it))
    assert kept(topic) == [1, 2]


def test_retries_and_a_retried_dead_letter_store_nothing_twice(bus, topic, invoices):
    topic.publish("order")
    ends = []

    @topic.subscribe(group="billing", retry=stowq.Retry(delays=[0, 0]))
    def bill(event):
        try:
            invoices.publish("invoice", cause=event)
        except stowq.Unsupported as error:
            return ends.append(error)
        ends.append("failed")
        if len(ends) <= 3:
            raise LookupError
        invoices.publish("receipt", cause=event)

    with bus.running():
        bus.wait_idle(DEADLINE)
        if isinstance(ends[0], Exception):
            raise ends[0]
        assert topic.retry_dead("billing") == 1
        eventually(lambda: len(kept(invoices)) == 2)
    assert len(ends) == 4 and sorted(kept(invoices)) == ["invoice", "receipt"]


def test_a_repeat_is_known_long_after_the_dedup_window_and_the_retention(bus, topic):
    short = bus.topic("short", dedup_window=0.01, retention=stowq.Retention(count=1))
    topic.publish("order")
    first = handle_without_a_commit(topic, lambda it: short.publish("invoice", cause=it))
    publish(short, range(5))
    time.sleep(0.05)  # The time is what is tested.
    assert handle_without_a_commit(topic, lambda it: short.publish("invoice", cause=it)) == first
    assert kept(short) == [4]


@pytest.mark.parametrize("key", [None, "ada", "lin"])
def test_a_repeat_is_known_after_both_topics_got_partitions(topic, invoices, key):
    topic.publish("order")

    def bill(event):
        return publish(invoices, range(4), key=key, cause=event)

    first = handle_without_a_commit(topic, bill)
    invoices.configure(partitions=7)
    topic.configure(partitions=2)
    assert handle_without_a_commit(topic, bill) == first
    assert len(kept(invoices)) == 4


def test_a_seek_publishes_anew(topic, invoices):
    topic.publish("order")
    with topic.consumer("billing", auto_commit=False) as consumer:
        for _ in range(2):
            invoices.publish("invoice", cause=receive(consumer))
            consumer.seek("earliest")
    assert len(kept(invoices)) == 2


@pytest.mark.parametrize("again", ["group", "source", "target"])
def test_what_is_made_again_publishes_anew(bus, again):
    def bill():
        target = bus.topic("invoices")
        handle_without_a_commit(bus.topic("orders"), lambda it: target.publish("x", cause=it))

    bus.topic("orders").publish("order")
    bill()
    if again == "group":
        bus.topic("orders").remove_group("billing")
    elif again == "source":
        bus.delete_topic("orders")
        bus.topic("orders").publish("order")
    else:
        bus.delete_topic("invoices")
    bill()
    assert len(kept(bus.topic("invoices"))) == (1 if again == "target" else 2)


def test_a_publish_that_was_refused_can_be_tried_again(bus, topic):
    small = bus.topic("small", capacity=1, overflow="reject")
    small.publish("in the way")
    topic.publish("order")

    def try_twice(event):
        with pytest.raises(stowq.Full):
            small.publish("invoice", cause=event)
        small.configure(capacity=10)
        return small.publish("invoice", cause=event)

    first = handle_without_a_commit(topic, try_twice)
    assert handle_without_a_commit(topic, lambda it: small.publish("invoice", cause=it)) == first


def test_a_repeat_needs_no_room(bus, topic):
    small = bus.topic("small", capacity=1, overflow="reject")
    topic.publish("order")
    receipts = [handle_without_a_commit(topic, lambda it: small.publish(1, cause=it)) for _ in "12"]
    assert receipts[0] == receipts[1]


def test_a_publish_that_was_cancelled_can_be_tried_again(bus, topic):
    small = bus.topic("small", capacity=1)
    small.publish("in the way")
    topic.publish("order")

    async def try_twice(event):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(small.publish_async("invoice", cause=event), 0.05)
        small.configure(capacity=10)
        return await small.publish_async("invoice", cause=event)

    first = handle_without_a_commit(topic, lambda it: asyncio.run(try_twice(it)))
    assert handle_without_a_commit(topic, lambda it: small.publish("invoice", cause=it)) == first
    assert kept(small) == ["in the way", "invoice"]


@pytest.mark.parametrize("again", [slice(0, 2), slice(1, 2)], ids=["all", "the rest"])
def test_a_batch_that_was_stored_in_part_can_be_tried_again(bus, topic, again):
    options = {"capacity": 1, "overflow": "reject", "partitioner": lambda key, _: int(key)}
    small = bus.topic("small", partitions=2, **options)
    small.publish("in the way", partition=1)
    topic.publish("order")

    def lines():
        return [Item(["a"], key="0"), Item(["b"], key="1")]

    def try_twice(event):
        with pytest.raises(stowq.Full):
            small.publish_many(lines(), cause=event)
        small.configure(capacity=10)
        small.publish_many(lines()[again], cause=event)
        small.publish("total", cause=event)

    handle_without_a_commit(topic, try_twice)
    handle_without_a_commit(topic, lambda it: small.publish_many([*lines(), "total"], cause=it))
    assert sorted(kept(small), key=str) == [["a"], ["b"], "in the way", "total"]


def test_a_member_that_lost_its_event_stores_nothing_more_for_it(topic, invoices):
    publish(topic, "ab")
    with topic.consumer("billing", auto_commit=False) as consumer:
        a, b = receive(consumer), receive(consumer)
    with topic.consumer("billing") as consumer:
        first = invoices.publish("a", cause=receive(consumer))
        assert invoices.publish("a", cause=a) == first
        with pytest.raises(stowq.LeaseLost, match="Nothing was published"):
            invoices.publish("b", partition=0, cause=b)
        invoices.publish("b", partition=1, cause=receive(consumer))
    assert sorted(kept(invoices)) == ["a", "b"]


def test_an_event_from_before_a_seek_takes_no_later_publishs_place(topic, invoices):
    topic.publish("order")
    with topic.consumer("billing") as consumer:
        before = receive(consumer)
        consumer.seek("earliest")
        with pytest.raises(stowq.LeaseLost):
            invoices.publish("old", cause=before)
        invoices.publish("new", cause=receive(consumer))
    assert kept(invoices) == ["new"]


def test_an_event_of_a_deleted_topic_is_lost(bus, topic, invoices):
    topic.publish("order")
    with bus.consumer("ord*", "billing") as consumer:
        event = receive(consumer)
        bus.delete_topic("orders")
        with pytest.raises(stowq.LeaseLost):
            invoices.publish("invoice", cause=event)


def test_a_partition_does_not_move_while_a_publish_for_its_event_waits(bus, threads):
    orders, small = bus.topic("orders", partitions=2), bus.topic("small", capacity=1)
    orders.publish("order", partition=1)
    handle_without_a_commit(orders, lambda it: small.publish("in the way", cause=it), "audit")
    with orders.consumer("billing", auto_commit=False) as first:
        event = receive(first)
        assert first.try_recv() is None  # So it is no longer in hand.
        waiting = threads.submit(small.publish, "invoice", cause=event)
        eventually(lambda: bus.monitor.blocked_producers("small", 0))
        with orders.consumer("billing") as second:
            assert second.assignment == []
            small.configure(capacity=10)
            assert waiting.result(DEADLINE) == small.publish("invoice", cause=receive(second))


def test_publishes_through_several_buses_are_counted_together(topic, invoices, reopen):
    topic.publish("order")

    def bill(event):
        return [reopen().topic("invoices").publish(line, cause=event) for line in "ab"]

    assert handle_without_a_commit(topic, bill) == handle_without_a_commit(topic, bill)
    assert sorted(kept(invoices)) == ["a", "b"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_cannot_publish_for_its_parents_event(topic, invoices):
    topic.publish("order")

    def bill(event):
        invoices.publish("a", cause=event)
        if not (child := os.fork()):
            try:
                invoices.publish("b", cause=event)
            except ValueError as error:
                os._exit("forked" not in str(error))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    assert handle_without_a_commit(topic, bill) == 0


def test_another_process_knows_the_repeat(topic, invoices, reopen):
    topic.publish("order")
    first = handle_without_a_commit(topic, lambda it: invoices.publish("x", cause=it))
    other = reopen()
    source, target = other.topic("orders"), other.topic("invoices")
    assert handle_without_a_commit(source, lambda it: target.publish("x", cause=it)) == first
