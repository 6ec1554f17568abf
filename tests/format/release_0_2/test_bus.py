import pytest

import stowq
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def facts(unpack):
    return unpack("bus")


@pytest.fixture
def bus(facts):
    with stowq.Bus("bus") as bus:
        yield bus


def test_a_grown_topic_keeps_its_order_and_each_groups_commits(bus, facts):
    orders = bus.topic("orders")
    assert orders.partitions == 5
    for group, first in {"unread": 0, "billing": 6}.items():
        with orders.consumer(group) as consumer:
            events = [consumer.recv(timeout=DEADLINE) for _ in range(first, 12)]
            consumer.commit()
        found = {each.value: [each.partition, each.offset] for each in events}
        assert found == dict(list(enumerate(facts["orders"]))[first:])
        assert all(each.value >= 6 for each in events[-6:])
    eventually(lambda: not any(group.lag for group in orders.stats().groups.values()))


def test_dedup_ids_from_before_and_after_the_growth_still_count(bus, facts):
    for number, place in enumerate(facts["orders"]):
        key, dedup_id = f"customer-{number % 6}", f"order-{number}"
        receipt = bus.topic("orders").publish("again", key=key, dedup_id=dedup_id)
        assert [receipt.partition, receipt.offset] == place


def test_a_compacted_topic_has_its_newest_values_and_its_tombstone(bus):
    prices = bus.topic("prices")
    found = [(event.key, event.value, event.deleted) for event in prices.replay()]
    assert found == [("rice", 90, False), ("tea", 320, False), ("milk", None, True)]
    prices.publish(95, key="rice")
    assert prices.options.compact
    assert prices.latest() == {"rice": 95, "tea": 320}


def test_an_uncommitted_event_and_a_dead_letter_cause_nothing_twice(bus):
    payments, invoices = bus.topic("payments"), bus.topic("invoices")
    [letter] = payments.dead_letters("billing")
    assert (letter.value, letter.error) == ("dead", "no such card")
    assert payments.retry_dead("billing") == 1
    payments.publish("new")
    with payments.consumer("billing", auto_commit=False) as consumer:
        events = [consumer.recv(timeout=DEADLINE) for _ in range(3)]
        for event in events:
            invoices.publish(event.value, cause=event)
    assert sorted(event.value for event in events) == ["dead", "in hand", "new"]
    assert [event.value for event in invoices.replay()] == ["committed", "dead", "in hand", "new"]


def test_a_deleted_topic_stays_deleted(bus):
    assert sorted(bus.topics) == ["invoices", "orders", "payments", "prices"]
    again = bus.topic("deleted")
    assert (again.partitions, again.groups, list(again.replay())) == (1, [], [])
