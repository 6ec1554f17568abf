"""`stowq forward` while its broker, or its directory, changes under it."""

import json
import shutil
import signal
import socket
import struct
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

import stowq
from rig import needs
from rig.kafka_mock import read_kafka
from rig.queues import counts, fill, take, values_of
from rig.waiting import eventually
from stowq import Item
from streams.servers import Server


def write_through_an_outage(tmp_path, children, url, stop_broker, start_broker):
    """Sensors write 0, then 1 to 5 as the broker goes, and 6 to 8, to a queue with room for 5."""
    with stowq.Queue(tmp_path / "q", codec="json", max_items=5, overflow="drop_oldest") as queue:
        forwarder = children.stowq("forward", queue.path, url)
        queue.enqueue(0)
        eventually(lambda: queue.stats().acked)
        stop_broker()
        fill(queue, [Item(n, key="k") for n in range(1, 6)])
        eventually(lambda: "Waiting" in forwarder.stderr)
        assert counts(queue) == {"ready": 5}
        for n in range(6, 9):
            queue.enqueue(n, key="k", timeout=0)
        start_broker()
        eventually(lambda: counts(queue) == {"dropped": 3})


def assert_newest_arrived_once(values):
    """What was on its way when the broker went may arrive too."""
    assert values == sorted(set(values)) and values[-5:] == [4, 5, 6, 7, 8]


def test_nothing_is_held_while_nats_is_away_and_nothing_arrives_twice(
    tmp_path, children, own_server, opened
):
    server = own_server()
    url = f"{server.url}/readings"

    def stop():
        server.process.signal(signal.SIGINT)
        server.process.wait()

    write_through_an_outage(tmp_path, children, url, stop, server.start)
    assert_newest_arrived_once(values_of(opened(url).replay()))


def test_nothing_is_held_while_kafka_is_away_and_nothing_arrives_twice(tmp_path, children, kafka):
    write_through_an_outage(
        tmp_path,
        children,
        f"kafka://{kafka.hosts}/readings",
        lambda: kafka.signal(signal.SIGSTOP),
        lambda: kafka.signal(signal.SIGCONT),
    )
    keyed = [each for each in read_kafka(kafka.hosts, "readings") if each.key()]
    assert_newest_arrived_once([json.loads(each.value()) for each in keyed])


def test_a_queue_that_drops_its_oldest_is_never_full_beside_a_silent_broker(
    tmp_path, children, kafka
):
    with stowq.Queue(tmp_path / "q", max_items=6, overflow="drop_oldest") as queue:
        forwarder = children.stowq("forward", queue.path, f"kafka://{kafka.hosts}/readings")
        queue.enqueue(0)
        eventually(lambda: queue.stats().acked)
        kafka.signal(signal.SIGSTOP)
        fill(queue, range(6))
        eventually(lambda: queue.enqueue(0, timeout=0) and "Waiting" in forwarder.stderr)
        assert queue.stats().ready == 6


def test_what_an_outage_kept_waiting_is_sent_and_acked_once(local, children, kafka):
    forwarder = children.stowq("forward", local.path, f"kafka://{kafka.hosts}/jobs")
    local.enqueue(0, key="k")
    eventually(lambda: local.stats().acked)
    kafka.signal(signal.SIGSTOP)
    fill(local, [Item(n, key="k") for n in range(1, 4)])
    eventually(lambda: "Waiting" in forwarder.stderr)
    local.enqueue(4, key="k")
    assert counts(local) == {"ready": 4}
    kafka.signal(signal.SIGCONT)
    eventually(lambda: local.stats().acked == 5)
    assert values_in(kafka) == list(range(5))


def forwarded(topic):
    eventually(lambda: topic.stats().lag.get("forward") == 0, what=f"{topic.name} to be forwarded")


def test_topics_that_are_made_later_are_forwarded(tmp_path, url, children):
    with stowq.Bus(tmp_path / "bus") as bus:
        bus.topic("heat").publish(1)
        children.stowq("forward", bus.path, url)
        forwarded(bus.topic("heat"))
        bus.topic("damp", partitions=2).publish(2)
        forwarded(bus.topic("damp"))
    with stowq.Bus(url) as bus:
        assert {name: values_of(bus.topic(name).replay()) for name in bus.topics} == {
            "heat": [1],
            "damp": [2],
        }


def test_a_stream_is_followed_when_it_is_made_again_and_no_other_joins_it(
    tmp_path, url, opened, children
):
    server = Server(children, tmp_path / "streams")
    server.create("first").send(b'{"n":1}')
    forwarder = children.stowq("forward", tmp_path / "streams", url)
    eventually(lambda: "only the stream first" in forwarder.stderr)
    reader = opened(url).reader()
    assert take(reader).raw == b'{"n":1}'
    server.create("another").send(b'{"n":2}')
    server.admin.delete("/admin/streams/first").raise_for_status()
    server.create("first").send(b'{"n":3}')
    assert take(reader).raw == b'{"n":3}'
    assert forwarder.alive, forwarder.stderr


@pytest.mark.parametrize("kind", ["queue", "bus"])
def test_a_broker_that_comes_back_empty_gets_its_streams_again(
    tmp_path, children, own_server, opened, kind
):
    server = own_server()
    url = f"{server.url}/there"
    with (stowq.Queue if kind == "queue" else stowq.Bus)(tmp_path / "here") as here:
        topic = None if kind == "queue" else here.topic("heat", partitions=2)

        def send(value):
            if topic:
                topic.publish(value, key="k")
                return forwarded(topic)
            here.enqueue(value)
            return eventually(lambda: counts(here) == {})

        children.stowq("forward", here.path, url)
        send("lost with the broker")
        server.kill()
        shutil.rmtree(server.store)
        server.start()
        send("after")
    if topic:
        with stowq.Bus(url) as bus:
            assert bus.topic("heat").options.partitions == 2
            assert values_of(bus.topic("heat").replay()) == ["after"]
    else:
        assert values_of(opened(url).replay()) == ["after"]


def test_a_message_keeps_its_time_on_nats_as_a_dead_letter_too(local, url, opened, burst):
    local.enqueue(21.5)
    [sent] = local.replay()
    assert burst(local.path, url)[0] == 0
    queue = opened(url)
    message = take(queue.reader())
    message.reject()
    for each in (message, *queue.replay(), *queue.dead_letters()):
        assert (each.timestamp, each.headers) == (sent.timestamp, {})


def test_a_message_keeps_its_time_on_kafka(local, kafka, burst):
    local.enqueue(21.5)
    [sent] = local.replay()
    assert burst(local.path, f"kafka://{kafka.hosts}/readings")[0] == 0
    [record] = read_kafka(kafka.hosts, "readings")
    off = timedelta(seconds=sent.timestamp.timestamp() - record.timestamp()[1] / 1000)
    assert abs(off) <= timedelta(milliseconds=1)


def refuse(kafka, times):
    for _ in range(times):
        kafka.tell()
        kafka.expect("will refuse")


def values_in(kafka):
    return [json.loads(each.value()) for each in read_kafka(kafka.hosts, "jobs")]


def test_a_batch_that_kafka_calls_too_large_is_sent_in_parts_and_in_order(local, kafka, burst):
    fill(local, [Item(n, key="k") for n in range(300)])
    refuse(kafka, 1)
    url = f"kafka://{kafka.hosts}/jobs?batch.num.messages=40"
    assert burst(local.path, url)[:2] == (0, {"forwarded": 300, "dead": 0})
    assert values_in(kafka) == list(range(300))


def test_only_a_message_that_kafka_refuses_alone_is_dead(local, kafka, burst):
    fill(local, [Item(n, key="k") for n in range(4)])
    refuse(kafka, 3)  # four, two and one
    url = f"kafka://{kafka.hosts}/jobs"
    assert burst(local.path, url)[:2] == (3, {"forwarded": 3, "dead": 1})
    assert (values_of(local.dead_letters()), values_in(kafka)) == ([0], [1, 2, 3])


def test_a_size_is_for_kafka_to_judge(local, kafka, burst):
    local.enqueue(bytes(1_020_000))
    assert burst(local.path, f"kafka://{kafka.hosts}/jobs")[:2] == (0, {"forwarded": 1, "dead": 0})


def test_a_full_buffer_in_kafkas_client_is_waited_for(local, kafka, burst):
    fill(local, [Item(n, key="k") for n in range(100)])
    url = f"kafka://{kafka.hosts}/jobs?queue.buffering.max.messages=10"
    assert burst(local.path, url)[:2] == (0, {"forwarded": 100, "dead": 0})
    assert values_in(kafka) == list(range(100))


API_VERSIONS, SASL_HANDSHAKE, SASL_AUTHENTICATE = 18, 17, 36


def answer_to(key):
    """The least that a broker says to a client that signs in with a wrong password."""
    if key == API_VERSIONS:
        known = [(3, 7), (SASL_HANDSHAKE, 1), (API_VERSIONS, 3), (22, 1), (SASL_AUTHENTICATE, 0)]
        entries = b"".join(struct.pack(">hhhB", each, 0, newest, 0) for each, newest in known)
        return struct.pack(">hB", 0, len(known) + 1) + entries + bytes(5)
    if key == SASL_HANDSHAKE:
        return struct.pack(">hih5s", 0, 1, 5, b"PLAIN")
    return struct.pack(">hh12si", 58, 12, b"bad password", 0)


@pytest.fixture
def doorman():
    """Starts a mock broker that hangs up at one kind of request, and returns its URL."""
    needs.module("confluent_kafka")

    def serve(hangs_up_at):
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with suppress(OSError), connection, connection.makefile("rb") as requests:
                while (size := requests.read(4)) and size[0] == 0:  # not TLS
                    key, _, id = struct.unpack_from(">hh4s", requests.read(int.from_bytes(size)))
                    if key == hangs_up_at:
                        break
                    body = id + answer_to(key)
                    connection.sendall(len(body).to_bytes(4) + body)

    def start(hangs_up_at, protocol="SASL_PLAINTEXT"):
        threading.Thread(target=serve, args=[hangs_up_at], daemon=True).start()
        return f"kafka://u:p@127.0.0.1:{listener.getsockname()[1]}/t?security.protocol={protocol}"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield start
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "moment", [(SASL_HANDSHAKE,), (SASL_AUTHENTICATE,), (None, "SASL_SSL")], ids=str
)
def test_a_kafka_broker_that_hangs_up_during_the_sign_in_is_waited_for(
    local, children, doorman, moment
):
    forwarder = children.stowq("forward", local.path, doorman(*moment))
    eventually(lambda: "Waiting" in forwarder.stderr or not forwarder.alive)
    forwarder.signal(signal.SIGTERM)
    assert forwarder.wait() == 0, forwarder.stderr


def test_a_password_that_kafka_refuses_ends_it(local, children, doorman):
    forwarder = children.stowq("forward", local.path, doorman(None))
    assert forwarder.wait() == 1
    assert "bad password" in forwarder.stderr
