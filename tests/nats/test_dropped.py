"""What a limit has dropped is gone, though the server still stores it to remember its id."""

import stowq
from rig.queues import drain, fill, take, values_of
from rig.waiting import DEADLINE, eventually


def test_what_was_dropped_for_room_reaches_no_new_group_when_the_limit_is_lifted(url, opened):
    queue = opened(url, groups=["default"], max_items=3, overflow="drop_oldest")
    first = queue.enqueue(0, dedup_id="first")
    for n in range(1, 6):
        queue.enqueue(n)
    queue.configure(max_items=None)
    queue.add_group("late")
    queue.seek("earliest")
    assert values_of(queue.replay()) == drain(queue.reader("late")) == [3, 4, 5]
    assert drain(queue.reader()) == [3, 4, 5]
    assert queue.enqueue(0, dedup_id="first") == first


def test_what_has_expired_stays_gone_when_max_age_is_lifted(url, opened):
    queue = opened(url, groups=["default"], max_age=0.05)
    fill(queue, range(3))
    eventually(lambda: queue.stats().dropped == 3)
    queue.configure(max_age=None)
    queue.enqueue("new")
    queue.add_group("late")
    assert values_of(queue.replay()) == drain(queue.reader("late")) == ["new"]


def test_events_past_a_topics_count_stay_gone_when_it_is_lifted(url):
    with stowq.Bus(url) as bus:
        topic = bus.topic("orders", retention=stowq.Retention(count=3))
        consumer = topic.consumer("billing")
        for n in range(6):
            topic.publish(n)
            assert consumer.recv(DEADLINE).value == n
            consumer.commit()
        topic.configure(retention=None)
        assert values_of(topic.replay()) == [3, 4, 5]


def test_a_topic_that_drops_its_oldest_gives_their_space_back(url, opened, server, stream):
    with stowq.Bus(url) as bus:
        topic = bus.topic("readings", capacity=3, overflow="drop_oldest")
        topic.add_group("slow")
        for n in range(8):
            topic.publish(n)
        assert values_of(topic.replay()) == [5, 6, 7]
    partition = opened(f"{url}/topics/readings/0")
    partition.configure(dedup_window=0)
    partition.sync()
    assert server.api(f"STREAM.INFO.{stream}~topics~readings~0")["state"]["messages"] == 3


def test_a_queue_that_only_short_scripts_write_to_frees_what_it_drops(
    url, server, stream, monkeypatch
):
    monkeypatch.setattr("stowq.nats._queue.gc._CLOSING_SECONDS", DEADLINE)
    limits = {"max_items": 3, "overflow": "drop_oldest", "dedup_window": 0}
    with stowq.nats.Queue(url, groups=["default"], **limits) as queue:
        for n in range(8):
            queue.enqueue(n)
    assert server.api(f"STREAM.INFO.{stream}")["state"]["messages"] == 3


def test_a_message_that_waits_for_a_retry_does_not_keep_much_that_is_settled(
    url, opened, server, stream, monkeypatch
):
    monkeypatch.setattr("stowq.nats._queue.gc._WORTH_A_DELAY", 50_000)
    queue = opened(url, dedup_window=0)
    reader = queue.reader()
    fill(queue, [bytes(10_000)] * 10)
    drain(reader)
    queue.enqueue(b"again")
    take(reader).release()
    queue.sync()
    assert server.api(f"STREAM.INFO.{stream}")["state"]["messages"] == 1
