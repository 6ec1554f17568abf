"""`stowq forward` of a topic that has grown, or grows while it runs."""

import json
import signal

import pytest

import stowq
from rig.growths import KEYS, assert_in_order, grow_through, publish_round
from rig.kafka_mock import read_kafka
from rig.waiting import eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus"


@pytest.fixture
def topic(path):
    with stowq.Bus(path) as bus:
        yield bus.topic("t", partitions=2, codec="json")


def arrived(url):
    """Partition by partition, so that a key which is in two is found out."""
    with stowq.Bus(url) as there:
        topic = there.topic("t", create=False)
        events = [it for n in range(topic.partitions) for it in topic.replay(partition=n)]
    assert len({(event.key, event.partition) for event in events}) == len(KEYS)
    return [(event.key, event.value) for event in events]


def test_a_grown_topic_reaches_nats_in_each_keys_order(topic, path, url, burst):
    rounds = grow_through(topic, [3, 5])
    assert burst(path, url)[:2] == (0, {"forwarded": rounds * len(KEYS), "dead": 0})
    topic.configure(partitions=7)
    publish_round(topic, rounds)
    assert burst(path, url)[0] == 0
    assert_in_order(arrived(url), rounds + 1)


def test_a_grown_topic_reaches_kafka_in_each_keys_order_with_its_tombstones(
    topic, path, kafka, burst
):
    topic.configure(compact=True)
    topic.add_group("forward")
    rounds = grow_through(topic, [3, 5])
    topic.delete("gone")
    assert burst(path, f"kafka://{kafka.hosts}")[0] == 0
    records = [(each.key().decode(), each.value()) for each in read_kafka(kafka.hosts, "t")]
    records.remove(("gone", None))
    assert_in_order([(key, json.loads(value)) for key, value in records], rounds)


def test_it_follows_growths_through_kills_and_an_outage(topic, path, children, own_server):
    server = own_server()
    url, rounds = f"{server.url}/bus", 0
    topic.add_group("forward")

    def more(*counts):
        nonlocal rounds
        rounds = grow_through(topic, counts, rounds)

    def is_drained():
        assert forwarder.alive, forwarder.stderr
        return not topic.stats().lag["forward"]

    forwarder = children.stowq("forward", path, url)
    more()
    eventually(is_drained)
    more(3, 4)
    eventually(is_drained)
    more(5)
    forwarder.kill()
    forwarder = children.stowq("forward", path, url)
    eventually(is_drained)
    server.process.signal(signal.SIGINT)
    server.process.wait()
    more()
    eventually(lambda: "Waiting" in forwarder.stderr)
    more(6, 7)
    server.start()
    eventually(is_drained)
    assert_in_order(arrived(url), rounds)


def test_a_tombstone_is_one_on_nats(topic, path, url, burst):
    topic.configure(compact=True)
    topic.delete("gone")
    assert burst(path, url)[0] == 0
    with stowq.Bus(url) as there:
        assert [(it.key, it.deleted) for it in there.topic("t").replay()] == [("gone", True)]


def test_keys_of_a_partitioner_of_ones_own_are_not_placed_by_guess(path, url, burst):
    with stowq.Bus(path) as bus:
        grow_through(topic := bus.topic("t", partitioner=lambda key, count: count - 1), [2])
        topic.add_group("forward")
        status, _, said = burst(path, url)
        assert (status, topic.stats().lag) == (1, {"forward": 2 * len(KEYS)})
    assert "partitioner of your own" in said


def test_it_waits_for_an_earlier_event_that_another_holds(topic, path, url, children):
    topic.add_group("forward")
    publish_round(topic, 0)
    with stowq.Queue(path / "topics/t/0") as partition, partition.reader("forward") as other:
        other.recv_many(len(KEYS))
        topic.configure(partitions=3)
        publish_round(topic, 1)
        held = partition.stats("forward").in_flight
        forwarder = children.stowq("forward", path, url, "--burst")
        eventually(lambda: topic.stats().lag["forward"] == held + len(KEYS))
    assert forwarder.wait() == 0
    assert_in_order(arrived(url), 2)
