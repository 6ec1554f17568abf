"""One consumer over several topics and patterns."""

import asyncio
import gc
from dataclasses import dataclass

import pytest

import stowq
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually
from stowq.bus import TopicPartition


@dataclass
class Order:
    id: int


def test_it_reads_the_topics_that_match_and_no_others(bus):
    names = ["orders", "orders2", "refunds", "refunds.eu", "refunds.us.west", "refundsxeu"]
    for name in names:
        publish(bus.topic(name), [name + "1", name + "2"])
    with bus.consumer(["orders", "refunds.*", "refunds.e?"], "g") as consumer:
        events = [receive(consumer) for _ in range(6)]
        assert_nothing_comes(consumer)
        assert consumer.topics == ["orders", "refunds.eu", "refunds.us.west"]
        for name in consumer.topics:
            assert [e.value for e in events if e.topic == name] == [name + "1", name + "2"]
            assert bus.topic(name).stats().lag == {"g": 0}
    assert bus.topic("refunds").groups == []


def test_it_takes_one_name_or_topics_themselves(bus, topic):
    topic.publish("a")
    for topics in ("orders", topic, [topic], {"orders"}):
        with bus.consumer(topics) as consumer:
            assert (receive(consumer).value, consumer.group) == ("a", None)
            assert consumer.assignment == [TopicPartition("orders", 0)]


@pytest.mark.parametrize(
    ("topics", "error", "says"),
    [
        ([], ValueError, "at least one"),
        (["^refunds\\..*"], ValueError, "nor a pattern"),
        ("../x", ValueError, "nor a pattern"),
        ([7], TypeError, "must be text"),
        (None, TypeError, "a name or a list"),
    ],
)
def test_bad_topics_are_refused(bus, topics, error, says):
    with pytest.raises(error, match=says):
        bus.consumer(topics, "g")


def test_a_named_topic_is_waited_for_and_not_made(bus, threads):
    consumer = bus.consumer("later", "g")
    waiting = threads.submit(consumer.recv)
    assert (bus.topics, consumer.assignment) == ([], [])
    bus.topic("later", partitions=3).publish("a", partition=2)
    assert waiting.result(DEADLINE).value == "a"


def test_start_is_for_the_topics_that_exist_and_later_ones_are_read_whole(bus):
    bus.topic("t.old").publish("old")
    consumer = bus.consumer("t.*", "g", start="latest")
    late = bus.topic("t.new", capacity=2, overflow="reject")
    with late.consumer("quick") as quick:
        publish(late, "ab")
        quick.commit([receive(quick), receive(quick)][-1])
        with pytest.raises(stowq.Full):
            late.publish("c")
    assert receive_values(consumer, 2) == ["a", "b"]
    assert_nothing_comes(consumer)


def make_topics(location):
    with stowq.Bus(location) as bus:
        for number in range(3):
            publish(bus.topic(f"t.{number}", partitions=2), [2 * number, 2 * number + 1])


def test_a_pattern_matches_what_another_process_makes(location, reopen, children):
    consumer = reopen().consumer("t.*", "g", start="latest")
    children.python(make_topics, location)
    assert sorted(receive_values(consumer, 6)) == list(range(6))


def test_a_backlog_in_one_topic_does_not_starve_another(bus):
    bus.topic("busy").publish_many(range(300), atomic=False)
    quiet = bus.topic("quiet")
    consumer = bus.consumer(["busy", "quiet"], "g")
    publish(quiet, "ab")
    assert "quiet" in {receive(consumer).topic for _ in range(40)}


def test_a_batch_spans_topics_and_stays_in_hand_until_it_is_committed(bus):
    one, two = bus.topic("one"), bus.topic("two")
    publish(one, "ab"), publish(two, "cd")
    with bus.consumer(["one", "two"], "g", auto_commit=False) as consumer:
        events = []
        eventually(lambda: events.extend(consumer.recv_many(9, timeout=0)) or len(events) == 4)
        consumer.commit(next(event for event in events if event.value == "c"))
    assert (one.stats().lag, two.stats().lag) == ({"g": 2}, {"g": 1})
    with bus.consumer(["one", "two"], "g", auto_commit=False) as consumer:
        assert sorted(receive_values(consumer, 3)) == ["a", "b", "d"]
        consumer.commit()
    assert (one.stats().lag, two.stats().lag) == ({"g": 0}, {"g": 0})


def test_each_topic_is_shared_among_the_members_that_read_it(bus):
    one, _ = bus.topic("one", partitions=2), bus.topic("two", partitions=2)
    both, single = bus.consumer("*", "g"), one.consumer("g")
    eventually(lambda: single.assignment == [1])
    assert both.assignment == [("one", 0), ("two", 0), ("two", 1)]
    both.close()
    eventually(lambda: single.assignment == [0, 1])


def test_a_partition_is_named_with_its_topic(bus):
    one, two = bus.topic("one"), bus.topic("two")
    consumer = bus.consumer(["one", "two"], "g", auto_commit=False)
    first, second = one.publish("a"), two.publish("b")
    receive_values(consumer, 2)
    with pytest.raises(ValueError, match="say which with topic="):
        consumer.commit(partition=0, offset=first.offset)
    with pytest.raises(ValueError, match="'three' is not from"):
        consumer.seek("earliest", topic="three")
    consumer.commit(topic="two", partition=0, offset=second.offset)
    assert (one.stats().lag, two.stats().lag) == ({"g": 1}, {"g": 0})
    consumer.seek("earliest", partition=TopicPartition("two", 0))
    assert receive(consumer).value == "b"
    assert_nothing_comes(consumer)
    consumer.seek("earliest")
    assert sorted(receive_values(consumer, 2)) == ["a", "b"]


def test_threads_share_it_and_a_failed_ones_event_comes_again(bus, threads):
    bus.topic("one").publish("a")
    consumer = bus.consumer(["one", "two"], "g")
    threads.submit(lambda: receive(consumer).value / 0).exception(DEADLINE)
    bus.topic("two").publish("b")
    assert sorted(receive_values(consumer, 2)) == ["a", "b"]


@pytest.mark.anyio
async def test_it_works_on_a_loop(bus):
    async with bus.consumer("t.*", "g") as consumer:
        waiting = asyncio.ensure_future(anext(consumer))
        await bus.topic("t.1").publish_async("a")
        event = await asyncio.wait_for(waiting, DEADLINE)
        await consumer.commit_async(topic="t.1", partition=0, offset=event.offset)
    assert bus.topic("t.1").stats().lag == {"g": 0}


def test_closing_the_bus_ends_a_consumer_that_has_no_topic_yet(bus, threads):
    consumer = bus.consumer("never")
    waiting = threads.submit(list, consumer)
    bus.close()
    assert (waiting.result(DEADLINE), consumer.closed) == ([], True)


def test_a_forgotten_one_leaves_its_group(bus, topic):
    forgotten = bus.consumer("orders", "g")
    heir = topic.consumer("g")
    del forgotten
    gc.collect()
    eventually(lambda: heir.assignment == [0])


@pytest.mark.parametrize("group", ["g", None])
def test_a_type_can_be_given_after_a_consumer_has_listed_the_topic(reopen, group):
    publish(reopen().topic("orders"), [{"id": 1}, {"id": 2}, {"id": 3}])
    bus = reopen()
    with bus.consumer("ord*", group) as consumer:
        assert receive(consumer).value == {"id": 1}
        orders = bus.topic("orders", type=Order)
        with pytest.raises(TypeError):
            orders.publish("no order")
        orders.publish(Order(4))
        assert consumer.recv_many(1, timeout=DEADLINE).values == [Order(2)]
        receive(consumer).reject()
        assert receive(consumer).value == Order(4)
        consumer.seek("earliest")
        assert receive(consumer).value == Order(1)
    with pytest.raises(ValueError, match="already open with type=Order"):
        bus.topic("orders", type=int)


def test_a_type_that_was_given_before_is_used(bus):
    bus.topic("orders", type=Order).publish(Order(1))
    assert receive(bus.consumer("orders")).value == Order(1)


@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("group", ["g", None])
def test_a_deleted_topic_just_leaves_it_and_may_come_again(bus, location, auto_commit, group):
    other = stowq.Bus(location) if bus.durable else bus
    with other:
        publish(other.topic("t.goes"), "ab")
        stays, revoked = other.topic("t.stays"), []
        consumer = bus.consumer("t.*", group, auto_commit=auto_commit, on_revoke=revoked.append)
        _, old = receive(consumer), receive(consumer)
        other.delete_topic("t.goes")
        stays.publish("c")
        assert receive(consumer).value == "c"
        consumer.commit()
        assert consumer.topics == ["t.stays"]
        publish(other.topic("t.goes"), "de")
        assert receive(consumer).value == "d"
        assert revoked == [[("t.goes", 0)]]
        consumer.commit(old), old.reject()
        assert receive(consumer).value == "e"
        assert other.topic("t.goes").stats().lag == (
            {"g": 1 if auto_commit else 2} if group else {}
        )
