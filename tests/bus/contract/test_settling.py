"""Committing by offset, rejecting, and unsubscribing."""

import asyncio
import threading

import pytest

import stowq
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


def dead(topic, group):
    return [(each.value, each.attempts, each.error) for each in topic.dead_letters(group)]


def test_a_commit_by_offset_includes_that_offset(bus):
    topic = bus.topic("t", partitions=4)
    first, second, _ = publish(topic, "abc", partition=3)
    with topic.consumer("g", auto_commit=False) as consumer:
        receive_values(consumer, 3)
        consumer.commit(partition=3, offset=second.offset)
    with topic.consumer("g") as consumer:
        consumer.commit(partition=3, offset=first.offset)
        assert receive(consumer).value == "c"


def test_a_commit_by_offset_never_passes_what_was_not_received(topic):
    first, second = publish(topic, "ab")
    consumer = topic.consumer("g", auto_commit=False)
    receive(consumer)
    with pytest.raises(ValueError, match="has not received"):
        consumer.commit(partition=0, offset=second.offset)
    consumer.seek("earliest")
    with pytest.raises(stowq.LeaseLost, match="comes again"):
        consumer.commit(partition=0, offset=first.offset)
    with pytest.raises(ValueError, match="no partition 1"):
        consumer.commit(partition=1, offset=0)
    for wrong in ({"partition": 0}, {"offset": 0}, {"partition": 0, "offset": "0"}):
        with pytest.raises(TypeError):
            consumer.commit(**wrong)
    assert topic.stats().lag == {"g": 2}


@pytest.mark.parametrize("rejecting", ["first", "second"])
@pytest.mark.parametrize("auto_commit", [True, False])
def test_a_consumer_rejects_for_its_own_group_alone(topic, rejecting, auto_commit):
    consumers = {g: topic.consumer(g, auto_commit=auto_commit) for g in ("first", "second")}
    publish(topic, "abcd")
    events = {g: [receive(it), receive(it), receive(it)][-1] for g, it in consumers.items()}
    events[rejecting].reject(KeyError("c"))
    for group, consumer in consumers.items():
        assert dead(topic, group) == [("c", 1, "KeyError: 'c'")] * (group == rejecting)
        consumer.commit(events[group])
        consumer.commit(receive(consumer))
    assert topic.stats().lag == {"first": 0, "second": 0}
    assert topic.retry_dead(rejecting) == 1
    receive(consumers[rejecting]).reject("again")
    assert [error for _, _, error in dead(topic, rejecting)] == ["again"]


def test_rejecting_one_of_a_batch_commits_no_other(topic):
    publish(topic, "abc")
    with topic.consumer("g", auto_commit=False) as consumer:
        events = []
        eventually(lambda: events.extend(consumer.recv_many(3, timeout=0)) or len(events) == 3)
        asyncio.run(events[1].reject_async())
    assert dead(topic, "g") == [("b", 1, "no reason was given")]
    assert receive_values(topic.consumer("g"), 2) == ["a", "c"]


def test_a_rejected_event_does_not_come_again_when_its_holder_fails(topic, threads):
    topic.publish("a")
    consumer = topic.consumer("g")
    failure = threads.submit(lambda: receive(consumer).reject() / 0).exception(DEADLINE)
    assert "NoneType" in str(failure)
    assert_nothing_comes(consumer)


def test_only_an_unsettled_event_of_a_group_can_be_rejected(topic):
    consumer = topic.consumer("g", auto_commit=False)
    publish(topic, "abc")
    first, second, third = (receive(consumer) for _ in range(3))
    consumer.commit(first)
    with pytest.raises(TypeError, match="exception or text"):
        second.reject(7)
    second.reject()
    for settled in (first, second):
        with pytest.raises(ValueError, match="already committed or rejected"):
            settled.reject()
    for stray in (list(topic.replay())[-1], next(topic.dead_letters("g")), stowq.Event("c")):
        with pytest.raises(TypeError, match="no consumer or subscriber"):
            stray.reject()
    consumer.seek(third.offset)
    again = receive(consumer)
    with pytest.raises(stowq.LeaseLost):
        third.reject()
    consumer.close()
    with pytest.raises(stowq.LeaseLost):
        again.reject()
    assert [value for value, _, _ in dead(topic, "g")] == ["b"]


def test_a_consumers_dead_letters_keep_to_max_dead(bus):
    topic = bus.topic("t", partitions=2, max_dead=1)
    consumer = topic.consumer("g")
    for partition in (0, 1):
        topic.publish(partition, partition=partition)
        receive(consumer).reject()
    assert [value for value, _, _ in dead(topic, "g")] == [1]


@pytest.mark.parametrize("then", ["return", "raise", "await"])
def test_a_handler_rejects_with_no_retry_and_its_key_goes_on(bus, topic, then):
    seen = []

    def handle(event):
        seen.append(event.value)
        if event.value == "bad" and then == "await":
            return event.reject_async("no good")
        if event.value == "bad":
            event.reject("no good")
            assert then == "return"
        return None

    topic.subscribe("g")(handle)
    publish(topic, ["bad", "good"], key="k")
    with bus.running():
        assert bus.wait_idle(DEADLINE)
    assert (seen, dead(topic, "g")) == (["bad", "good"], [("bad", 1, "no good")])


def test_only_its_own_decode_error_makes_an_event_a_dead_letter_at_once(reopen):
    publish(reopen().topic("t"), ["text", 1])
    topic = (bus := reopen()).topic("t", type=int)

    @topic.subscribe("g", retry=stowq.Retry(delays=[0.001] * 2))
    def handle(event):
        if event.value:
            return next(topic.replay()).value

    with bus.running():
        assert bus.wait_idle(DEADLINE)
    letters = list(topic.dead_letters("g"))
    assert [(each.attempts, each.error[:11]) for each in letters] == [
        (1, "DecodeError"),
        (3, "DecodeError"),
    ]
    consumer = topic.consumer("pulling")
    with pytest.raises(stowq.DecodeError) as caught:
        _ = (event := receive(consumer)).value
    event.reject(caught.value)
    assert next(topic.dead_letters("pulling")).raw == letters[0].raw


def test_an_unsubscribed_handler_is_not_run(bus, topic):
    gone, stays, elsewhere = [], [], bus.topic("other")
    topic.subscribe("gone")(gone.append), topic.subscribe("stays")(stays.append)
    elsewhere.subscribe("g")(gone.append)
    topic.unsubscribe(gone.append)
    with pytest.raises(ValueError, match="not subscribed to topic 'orders'"):
        topic.unsubscribe(gone.append)
    topic.publish("a"), elsewhere.publish("b")
    with bus.running():
        assert bus.wait_idle(DEADLINE)
    assert ([e.value for e in gone], [e.value for e in stays]) == (["b"], ["a"])
    assert topic.stats().lag == {"gone": 1, "stays": 0}


def test_unsubscribing_waits_for_the_event_in_hand_and_leaves_the_group(bus, topic, threads):
    begun, finish = threading.Event(), threading.Event()

    @topic.subscribe("g")
    def handle(event):
        begun.set()
        finish.wait(DEADLINE)

    topic.publish("a")
    with bus.running():
        assert begun.wait(DEADLINE)
        leaving = threads.submit(topic.unsubscribe, handle)
        with pytest.raises(TimeoutError):
            leaving.result(0.05)
        finish.set()
        leaving.result(DEADLINE)
        topic.publish("b")
        assert bus.wait_idle(DEADLINE)
        with topic.consumer("g") as consumer:
            assert receive(consumer).value == "b"
        topic.subscribe("g")(handle)
        assert bus.wait_idle(DEADLINE)
    assert topic.stats().lag == {"g": 0}


@pytest.mark.parametrize("kind", ["def", "async"])
@pytest.mark.parametrize("group", ["g", None])
def test_a_handler_can_unsubscribe_itself(bus, topic, kind, group):
    seen = []

    def once(event):
        seen.append(event.value)
        topic.unsubscribe(once)

    async def once_async(event):
        seen.append(event.value)
        await topic.unsubscribe_async(once_async)

    topic.subscribe(group, start="earliest")(once if kind == "def" else once_async)
    publish(topic, "abc")
    with bus.running():
        assert bus.wait_idle(DEADLINE)
        assert (seen, topic.stats().lag) == (["a"], {"g": 2} if group else {})


def test_a_topics_utilization_is_that_of_all_its_partitions(bus):
    topic = bus.topic("t", partitions=2, capacity=10)
    publish(topic, range(5), partition=1)
    assert topic.stats().utilization == 0.25
