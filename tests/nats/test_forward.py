"""`stowq forward`, to a real NATS server and to librdkafka's mock of a Kafka cluster.

STOWQ_FULL=1 forwards more, and kills more often.
"""

import json
import random
import signal
import time
from unittest.mock import Mock

import pytest

import stowq
from rig import directories, needs
from rig.kafka_mock import read_kafka
from rig.processes import free_port
from rig.queues import counts, drain, fill, take
from rig.sizes import FULL
from rig.waiting import DEADLINE, eventually
from stowq import Item

KILLS, OUTAGE = (40, 45) if FULL else (4, 0)
ROUND = 1500


def numbered(start, count):
    return [Item(n, key=f"k{n % 50}", headers={"n": str(n)}) for n in range(start, start + count)]


def by_key(pairs):
    keys = {}
    for key, value in pairs:
        keys.setdefault(key, []).append(value)
    return keys


def forward_through_trouble(local, children, url, stop_broker, start_broker):
    """Kills the forwarder again and again, and its broker once. Returns how many were enqueued."""
    chance, total = random.Random(1), 0

    def more():
        nonlocal total
        fill(local, numbered(total, ROUND))
        total += ROUND

    for _ in range(KILLS):
        more()
        acked, forwarder = local.stats().acked, children.stowq("forward", local.path, url)
        eventually(lambda acked=acked: (s := local.stats()).in_flight or s.acked > acked)
        time.sleep(chance.uniform(0, 0.03))  # so that the kill falls anywhere in a batch
        forwarder.kill()
        eventually(lambda: not local.stats().in_flight)
    forwarder = children.stowq("forward", local.path, url)
    eventually(lambda: counts(local) == {})
    stop_broker()
    more()
    eventually(lambda: "Waiting" in forwarder.stderr)
    time.sleep(OUTAGE)  # longer than any one call goes on trying
    assert sum(counts(local).values()) == ROUND
    start_broker()
    eventually(lambda: counts(local) == {})
    forwarder.signal(signal.SIGTERM)
    assert forwarder.wait() == 0
    assert local.stats().dead_lettered == 0
    return total


@pytest.mark.timeout(600)
def test_each_message_reaches_nats_once_and_in_its_keys_order(local, children, own_server, opened):
    server = own_server()
    url = f"{server.url}/jobs"

    def stop():
        server.process.signal(signal.SIGINT)
        server.process.wait()

    total = forward_through_trouble(local, children, url, stop, server.start)
    records = list(opened(url).replay())
    print(f"{KILLS} kills: {total} enqueued, {len(records)} stored")
    assert by_key((r.key, r.value) for r in records) == by_key(
        (item.key, item.value) for item in numbered(0, total)
    )
    assert all(record.headers == {"n": str(record.value)} for record in records)


def test_equal_messages_of_two_directories_both_arrive(tmp_path, url, opened, burst):
    for name in ("one", "two"):
        with stowq.Queue(tmp_path / name) as queue:
            fill(queue, ["same", "same", b"raw"])
        assert burst(tmp_path / name, url)[:2] == (0, {"forwarded": 3, "dead": 0})
    assert drain(opened(url).reader()) == ["same", "same", b"raw"] * 2


def test_what_the_broker_can_never_take_is_a_dead_letter_and_the_rest_goes_on(
    local, url, opened, burst
):
    fill(local, [Item(value, key="k") for value in (b"before", bytes(2 << 20), b"after")])
    status, totals, said = burst(local.path, url)
    assert (status, totals) == (3, {"forwarded": 2, "dead": 1})
    [letter] = local.dead_letters()
    assert "max_payload" in said and "max_payload" in letter.failures[0].error
    assert drain(opened(url).reader()) == [b"before", b"after"]


def test_a_damaged_ledger_ends_it_with_the_way_out(tmp_path, url, burst):
    with stowq.Queue(path := tmp_path / "damaged") as queue, queue.reader() as reader:
        queue.enqueue_many(range(2))
        take(reader).reject("needle")
        take(reader).ack()
    [ledger] = path.glob("ledger*")
    directories.flip(ledger, ledger.read_bytes().index(b"needle"))
    status, _, said = burst(path, url)
    assert (status, said.count("stowq repair")) == (1, 1)


def test_a_full_destination_is_waited_for(local, url, opened, children):
    reader = opened(url, max_items=2, overflow="reject").reader()
    fill(local, range(5))
    forwarder, received = children.stowq("forward", local.path, url, "--burst"), []
    eventually(lambda: "max_items" in forwarder.stderr)
    eventually(lambda: received.extend(drain(reader)) or len(received) == 5)
    assert (forwarder.wait(), received, counts(local)) == (0, list(range(5)), {})


def test_a_topic_keeps_its_partitions_and_its_own_groups_lose_nothing(tmp_path, url, burst):
    with stowq.Bus(tmp_path / "bus") as bus:
        orders = bus.topic("orders", partitions=3, partitioner="murmur2")
        billing = orders.consumer("billing")
        sent = {n: orders.publish(n, key=f"k{n % 7}").partition for n in range(30)}
        assert burst(bus.path, url)[:2] == (0, {"forwarded": 30, "dead": 0})
        assert billing.recv(DEADLINE) is not None
    with stowq.Bus(url) as bus:
        orders = bus.topic("orders")
        consumer = orders.consumer("new")
        events = [consumer.recv(DEADLINE) for _ in sent]
        assert {event.value: event.partition for event in events} == sent
        assert [orders.publish(n, key=f"k{n}").partition for n in range(7)] == [
            sent[n] for n in range(7)
        ]


@pytest.mark.parametrize("scheme", ["nats", "kafka"])
def test_a_broker_that_is_away_at_the_start_fails_a_burst_and_is_otherwise_waited_for(
    local, children, burst, scheme
):
    local.enqueue(1)
    url = f"{scheme}://app:s3cret@127.0.0.1:{free_port()}/jobs"
    forwarder = children.stowq("forward", local.path, url)
    status, _, said = burst(local.path, url)
    eventually(lambda: "Waiting" in forwarder.stderr)
    forwarder.signal(signal.SIGINT)
    assert (status, forwarder.wait(), counts(local)) == (1, 0, {"ready": 1})
    assert "127.0.0.1" in said and "s3cret" not in said + forwarder.stderr


def test_wrong_credentials_end_it(local, children, own_server):
    server = own_server("authorization { token: right }")
    forwarder = children.stowq(
        "forward", local.path, f"{server.url.replace('//', '//wrong@')}/jobs"
    )
    assert forwarder.wait() == 1
    assert "refused the credentials" in forwarder.stderr


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("amqp://127.0.0.1:{port}/x", "nats://, tls:// or kafka://"),
        ("kafka://127.0.0.1:{port}", "names no topic"),
        ("kafka://127.0.0.1:{port}/x?acks=1", "acks cannot be set"),
        ("kafka://127.0.0.1:{port}/x?linger=1", "linger"),
    ],
)
def test_a_wrong_destination_is_explained_and_nothing_changes(local, burst, url, said):
    status, _, error = burst(local.path, url.format(port=free_port()))
    assert (status, local.groups) == (1, [])
    assert said in error


def test_a_kafka_broker_that_is_only_slow_gets_more_tries():
    kafka = needs.module("confluent_kafka")
    from stowq._admin.kafka_sink import KafkaSink

    sink = KafkaSink(f"kafka://127.0.0.1:{free_port()}/jobs", needs_topic=True)
    silence = kafka.KafkaException(kafka.KafkaError(kafka.KafkaError._TIMED_OUT))
    sink.producer = Mock(list_topics=Mock(side_effect=[silence, silence, None]))
    sink.connect([""])
    assert sink.producer.list_topics.call_count == 3


@pytest.mark.timeout(600)
def test_each_message_reaches_kafka_in_its_keys_order(local, children, kafka):
    total = forward_through_trouble(
        local,
        children,
        f"kafka://{kafka.hosts}/jobs",
        lambda: kafka.signal(signal.SIGSTOP),
        lambda: kafka.signal(signal.SIGCONT),
    )
    records = read_kafka(kafka.hosts, "jobs")
    print(f"{KILLS} kills: {total} enqueued, {len(records)} stored")
    firsts = {}
    for record in records:
        firsts.setdefault(dict(record.headers())["stowq-id"], record)
    assert by_key((r.key().decode(), json.loads(r.value())) for r in firsts.values()) == by_key(
        (item.key, item.value) for item in numbered(0, total)
    )
    assert all(dict(record.headers())["n"] == record.value() for record in records)


def test_a_topic_goes_to_kafka_under_its_own_name_but_for_what_is_too_large(tmp_path, kafka, burst):
    with stowq.Bus(tmp_path / "bus") as bus:
        orders = bus.topic("orders", partitions=2)
        for value in (b"first", bytes(2 << 20), b"last"):
            orders.publish(value, key="k")
    url = f"kafka://{kafka.hosts}?message.max.bytes=1000000"
    assert burst(tmp_path / "bus", url)[:2] == (3, {"forwarded": 2, "dead": 1})
    records = read_kafka(kafka.hosts, "orders")
    assert [(r.value(), dict(r.headers())["stowq-codec"]) for r in records] == [
        (b"first", b"bytes"),
        (b"last", b"bytes"),
    ]
