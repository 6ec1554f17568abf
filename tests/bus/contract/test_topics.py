import pytest

import stowq
from rig.topics import kept, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/b", "_a", "a b", "a\n", "é", "x" * 101])
def test_a_name_that_is_no_safe_file_name_is_refused(bus, name):
    with pytest.raises(ValueError, match="cannot name a topic"):
        bus.topic(name)
    assert bus.topics == []
    with pytest.raises(ValueError, match="cannot name a group"):
        bus.topic("t").consumer(name)


@pytest.mark.posix
def test_the_longest_names_with_every_allowed_character_work(bus):
    name = "Orders.eu-west_1".ljust(100, "x")
    topic = bus.topic(name)
    topic.publish("a")
    assert receive(topic.consumer(name)).value == "a"
    assert (bus.topics, topic.groups) == ([name], [name])


def test_names_that_differ_only_in_case_are_refused(bus, topic):
    with pytest.raises(ValueError, match="only in case"):
        bus.topic("Orders")


def test_asking_again_gives_the_same_topic(bus):
    topic = bus.topic("t", type=int, partitions=3, capacity=5)
    assert bus.topic("t") is topic is bus.topic("t", type=int, partitions=3)
    with pytest.raises(ValueError, match="type=int"):
        bus.topic("t", type=str)


@pytest.mark.parametrize("change", [{"partitions": 1}, {"partitioner": "murmur2"}])
def test_what_places_keys_is_fixed(bus, change):
    topic = bus.topic("t", partitions=3)
    with pytest.raises(ValueError, match="make a new topic"):
        bus.topic("t", **change)
    with pytest.raises(ValueError, match="make a new topic"):
        topic.configure(**change)
    assert (topic.options.partitions, topic.options.partitioner) == (3, "fnv1a")


@pytest.mark.parametrize(
    "options",
    [
        {"partitions": 0},
        {"partitions": 10**6},
        {"partitions": "2"},
        {"capacity": 0},
        {"overflow": "drop"},
        {"ordering": "fifo"},
        {"partitioner": "md5"},
        {"retention": 5},
        {"codec": "pickle"},
    ],
)
def test_a_wrong_option_is_named_and_makes_no_topic(bus, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        bus.topic("t", **options)
    assert bus.topics == []


def test_only_configure_changes_a_stored_option(bus):
    topic = bus.topic("t", capacity=1, overflow="reject")
    with pytest.raises(ValueError, match="configure"):
        bus.topic("t", capacity=2)
    topic.configure(capacity=2)
    publish(topic, "ab")
    with pytest.raises(stowq.Full):
        topic.publish("c")
    topic.configure(capacity=None)
    topic.publish("c")
    assert kept(topic) == ["a", "b", "c"]


def test_a_smaller_capacity_loses_nothing(bus):
    topic = bus.topic("t", capacity=8, overflow="reject")
    consumer = topic.consumer("g")
    publish(topic, range(6))
    topic.configure(capacity=2)
    with pytest.raises(stowq.Full):
        topic.publish(6)
    assert receive_values(consumer, 6) == list(range(6))
    topic.publish(6)
    assert receive(consumer).value == 6


def test_an_option_that_drops_is_not_set_in_passing_on_a_topic_with_events(bus, topic):
    publish(topic, "abc")
    with pytest.raises(ValueError, match="configure"):
        bus.topic("orders", retention=stowq.Retention(count=1))
    assert kept(topic) == ["a", "b", "c"]


def test_statistics_show_each_partition_and_each_groups_lag(bus):
    topic = bus.topic("t", partitions=2, capacity=10)
    first = publish(topic, range(4), partition=0)
    topic.publish(4, partition=1)
    topic.add_group("idle")
    consumer = topic.consumer("busy", auto_commit=False)
    events = [receive(consumer) for _ in range(5)]
    consumer.commit(next(event for event in events if event.value == 2))
    topic.consumer()
    stats = topic.stats()
    zero = stats.partitions[0]
    assert (zero.head, zero.tail) == (first[0].offset, first[-1].offset + 1)
    assert [(p.count, p.utilization) for p in stats.partitions] == [(4, 0.4), (1, 0.1)]
    assert (stats.count, stats.lag) == (5, {"busy": 2, "idle": 5})
    assert stats.groups["busy"].lags == {0: 1, 1: 1}
    assert stats.groups["busy"].offsets[0] == first[3].offset


def test_closing_ends_every_wait_and_refuses_more(bus, threads):
    full, empty = bus.topic("full", capacity=1), bus.topic("empty")
    full.publish(0)
    consumer = empty.consumer("g")
    waits = [threads.submit(full.publish, 1), threads.submit(consumer.recv)]
    loop = threads.submit(list, empty.consumer())
    eventually(lambda: bus.monitor.blocked_producers("full", 0))
    bus.close()
    for wait in waits:
        assert isinstance(wait.exception(DEADLINE), stowq.Closed)
    assert loop.result(DEADLINE) == []
    for call in (lambda: empty.publish(1), empty.consumer, empty.stats, lambda: bus.topic("new")):
        with pytest.raises(stowq.Closed):
            call()


@pytest.mark.parametrize("count", [1, 0, 1025])
def test_a_bad_count_of_partitions_changes_nothing(bus, count):
    topic = bus.topic("orders", partitions=2)
    with pytest.raises(ValueError, match="partitions"):
        topic.configure(partitions=count, capacity=5)
    topic.configure(partitions=2)
    assert (topic.partitions, topic.options.capacity) == (2, None)


def test_what_would_lose_a_compacted_key_is_refused(bus, topic):
    for limit in [
        {"retention": stowq.Retention(age=60)},
        {"capacity": 5, "overflow": "drop_oldest"},
        {"backpressure": stowq.Backpressure(lag=2, slow_consumer="advance")},
    ]:
        with pytest.raises(ValueError, match="for ever"):
            bus.topic("prices", compact=True, **limit)
    with pytest.raises(ValueError, match="not compacted"):
        topic.delete("k")
    assert bus.topics == ["orders"]


def test_latest_of_a_plain_topic_is_of_its_kept_events(topic):
    topic.publish("no key")
    publish(topic, "ab", key="k")
    assert topic.latest() == {"k": "b"}
