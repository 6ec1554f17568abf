"""What a limit has dropped is gone for good."""

import pytest

import stowq
from rig.topics import assert_nothing_comes, kept, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually
from stowq import Retention

NEWEST_THREE = pytest.mark.parametrize(
    "limit",
    [{"capacity": 3, "overflow": "drop_oldest"}, {"retention": Retention(count=3)}],
    ids=["drop_oldest", "count"],
)


@NEWEST_THREE
@pytest.mark.parametrize("groups", [[], ["idle"]])
def test_a_new_group_gets_nothing_that_was_dropped(bus, limit, groups):
    topic = bus.topic("t", **limit)
    for group in groups:
        topic.add_group(group)
    publish(topic, range(6))
    assert kept(topic) == [3, 4, 5]
    assert receive_values(topic.consumer("new"), 3) == [3, 4, 5]


@NEWEST_THREE
def test_lifting_a_count_brings_nothing_back(bus, limit):
    topic = bus.topic("t", **limit)
    slow = topic.consumer("slow", auto_commit=False)
    topic.publish(0)
    receive(slow)
    publish(topic, range(1, 6))
    topic.configure(**dict.fromkeys(limit))
    topic.publish(6)
    assert kept(topic) == [3, 4, 5, 6]
    assert topic.stats().count == 4
    assert receive_values(slow, 4) == [3, 4, 5, 6]
    slow.seek(0)
    assert receive(slow).value == receive(topic.consumer("new")).value == 3


@pytest.mark.parametrize("then", [None, Retention(age=3600)])
def test_lifting_an_age_brings_nothing_back(bus, then):
    topic = bus.topic("t", retention=Retention(age=0.2))
    topic.add_group("idle")
    publish(topic, "ab")
    eventually(lambda: not kept(topic))
    topic.configure(retention=then)
    topic.publish("c")
    assert kept(topic) == ["c"]
    assert [receive(topic.consumer(group)).value for group in ("idle", "new")] == ["c", "c"]
    assert topic.stats().groups["idle"].dropped == 2


@NEWEST_THREE
def test_a_new_limit_applies_to_a_backlog_at_once(bus, limit):
    topic = bus.topic("t")
    consumer = topic.consumer("g")
    publish(topic, range(6))
    topic.configure(**limit)
    assert (receive_values(consumer, 3), consumer.missed) == ([3, 4, 5], 3)


def test_a_count_above_the_capacity_still_cuts_a_backlog(bus):
    topic = bus.topic("t")
    consumer = topic.consumer("g")
    publish(topic, range(6))
    topic.configure(retention=Retention(count=3), capacity=2)
    assert kept(topic) == receive_values(consumer, 3) == [3, 4, 5]
    assert consumer.missed == 3


@NEWEST_THREE
@pytest.mark.parametrize("is_lifted", [False, True])
def test_an_event_that_was_passed_while_in_hand_is_counted_if_it_is_given_back(
    bus, limit, is_lifted
):
    topic = bus.topic("t", **limit)
    with topic.consumer("g", auto_commit=False) as consumer:
        publish(topic, "ab")
        first, _ = receive(consumer), receive(consumer)
        publish(topic, "cde")
        consumer.commit(first)
        assert topic.stats().lag == {"g": 4}
        if is_lifted:
            topic.configure(**dict.fromkeys(limit))
    consumer = topic.consumer("g")
    assert (receive_values(consumer, 3), consumer.missed) == (list("cde"), 1)
    assert_nothing_comes(consumer)


@NEWEST_THREE
def test_a_dead_letter_outlives_the_events_around_it(bus, limit):
    topic, handled = bus.topic("t", **limit), []

    @topic.subscribe("g", retry=stowq.Retry(attempts=1))
    def handle(event):
        handled.append(event.value)
        assert len(handled) > 1

    with bus.running():
        for value in range(6):
            topic.publish(value)
            assert bus.wait_idle(DEADLINE)
        assert [dead.value for dead in topic.dead_letters("g")] == [0]
        assert topic.retry_dead("g") == 1
        eventually(lambda: handled == [*range(6), 0])
