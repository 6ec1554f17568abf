import pytest

import stowq
from rig.waiting import DEADLINE, eventually

CENTURY = 36_500 * 86_400


@pytest.fixture
def location_and_facts(stored):
    return stored("bus")


@pytest.fixture
def bus(location_and_facts):
    with stowq.Bus(location_and_facts[0]) as bus:
        yield bus


@pytest.fixture
def orders(location_and_facts):
    """The partition, offset, key and number of each order, as it was published."""
    return [tuple(order) for order in location_and_facts[1]["orders"]]


def take(topic, group, count):
    """Commit that many events, which must be all that the group has."""
    with topic.consumer(group, auto_commit=False) as consumer:
        events = [consumer.recv(timeout=DEADLINE) for _ in range(count)]
        assert None not in events
        consumer.commit()
    eventually(lambda: topic.stats().groups[group].lag == 0)
    return events


def values(topic, count):
    return [event.value for event in take(topic, "unread", count)]


def test_each_group_goes_on_from_its_own_offsets(bus, orders):
    topic = bus.topic("orders")
    assert sorted(topic.groups) == ["billing", "late", "unread"]
    for group, first in {"unread": 0, "billing": 6, "late": 9}.items():
        events = sorted(take(topic, group, 12 - first), key=lambda event: event.value["number"])
        found = [(each.partition, each.offset, each.key, each.value["number"]) for each in events]
        assert found == orders[first:]
        assert [each.headers for each in events] == [{"trace": f"t{n}"} for n in range(first, 12)]


def test_a_new_event_follows_the_old_ones_of_its_key(bus, orders):
    topic = bus.topic("orders")
    for partition, offset, key, _ in orders[-5:]:
        receipt = topic.publish({"number": 99}, key=key)
        assert (receipt.partition, receipt.offset > offset) == (partition, True)
    assert [event.value["number"] for event in take(topic, "late", 8)].count(99) == 5


def test_the_options_of_each_topic(bus):
    pressure = stowq.Backpressure(high=0.9, low=0.1, lag=50, slow_consumer="advance")
    full = {"capacity": 2, "overflow": "reject", "ordering": "partition", "backpressure": pressure}
    for name, options in {
        "orders": {"partitions": 3, "partitioner": "murmur2"},
        "newest": {"capacity": 5, "overflow": "drop_oldest"},
        "counted": {"retention": stowq.Retention(count=3)},
        "lasting": {"retention": stowq.Retention(age=CENTURY)},
        "full": full,
        "refunds": {"ordering": "none", "max_dead": 10},
    }.items():
        stored = bus.topic(name).options
        assert {option: getattr(stored, option) for option in options} == options
        bus.topic(name, **options)
    custom = bus.topic("custom", partitioner=lambda key, count: 1)
    assert [(event.partition, event.value) for event in take(custom, "unread", 1)] == [(1, 0)]


def test_limits_have_kept_the_newest_and_go_on_binding(bus):
    newest, counted, full = map(bus.topic, ("newest", "counted", "full"))
    newest.publish(12)
    assert values(newest, 5) == [8, 9, 10, 11, 12]
    counted.publish(10)
    eventually(lambda: counted.stats().groups["unread"].lag == 3)
    assert values(counted, 3) == [8, 9, 10]
    assert [topic.stats().groups["unread"].dropped for topic in (newest, counted)] == [8, 8]
    with pytest.raises(stowq.Full):
        full.publish(2)
    assert values(full, 2) == [0, 1]
    assert values(bus.topic("lasting"), 3) == [0, 1, 2]


def test_lifting_a_limit_brings_back_nothing_that_it_had_dropped(bus):
    for name, limit, newest in [
        ("newest", "capacity", range(7, 12)),
        ("counted", "retention", [7, 8, 9]),
    ]:
        topic = bus.topic(name)
        topic.configure(**{limit: None})
        assert [event.value for event in topic.replay()] == list(newest)
        assert [event.value for event in take(topic, "new", len(newest))] == list(newest)


def test_retries_and_dead_letters(bus):
    refunds, calls = bus.topic("refunds"), []
    [letter] = refunds.dead_letters("dead")
    assert (letter.value, letter.attempts, letter.error) == ("bad", 2, "LookupError: no such order")
    assert refunds.retry_dead("dead") == 1
    for group in ("dead", "due", "far"):
        refunds.subscribe(group=group)(
            lambda event, group=group: calls.append((group, event.value, event.attempt))
        )
    with bus.running():
        eventually(lambda: len(calls) >= 2)
        refunds.publish("new")
        eventually(lambda: len(calls) >= 5)
    new = [(group, "new", 1) for group in ("dead", "due", "far")]
    assert sorted(calls) == sorted([("dead", "bad", 1), ("due", "bad", 2), *new])
    assert refunds.stats().groups["far"].lag == 1


def test_what_has_passed_its_age_since_is_dropped(unpack):
    unpack("bus")
    with stowq.Bus("bus") as bus:
        daily = bus.topic("daily")
        daily.publish("new")
        assert values(daily, 1) == ["new"]


def find_the_young_events(facts):
    with stowq.Bus("bus") as bus:
        for name in ("daily", "read"):
            assert [event.value for event in bus.topic(name).replay("earliest")] == [0, 1, 2]


def test_an_upgrade_keeps_what_has_not_passed_its_age(unpack, a_moment_later):
    a_moment_later(find_the_young_events, unpack("bus"))
