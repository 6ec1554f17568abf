"""Servers and accounts on which an operator has set limits."""

import pytest

import stowq
from rig.jetstream import ACK_WAIT
from rig.queues import counts, drain, fill, take, values_of
from rig.waiting import DEADLINE, eventually
from stowq import Item, Retry


def account(limits):
    return (
        f"accounts {{ A {{ jetstream {{ {limits} }}, users: [{{ user: a }}] }} }}\nno_auth_user: a"
    )


def test_max_request_batch_shortens_no_batch_and_no_replay(own_server, opened):
    queue = opened(f"{own_server(limits='limits { max_request_batch: 16 }').url}/jobs")
    fill(queue, range(300))
    assert values_of(queue.replay()) == list(range(300))
    assert queue.reader().recv_many(1000, timeout=DEADLINE).values == list(range(300))


def test_limits_on_a_consumers_pulls_are_kept(queue, server, stream):
    queue.add_group("default")
    [consumer] = server.consumers(stream)
    config = consumer["config"] | {"max_batch": 2, "max_expires": 100_000_000}
    body = {"stream_name": stream, "config": config}
    assert "error" not in server.api(f"CONSUMER.DURABLE.CREATE.{stream}.{consumer['name']}", body)
    reader = queue.reader()
    reader.fileno()
    assert reader.try_recv() is None
    eventually(lambda: server.consumers(stream)[0]["num_waiting"], what="a pull that waits")
    fill(queue, range(9))
    assert reader.recv_many(9, linger=DEADLINE).values == list(range(9))


def test_max_ack_pending_starves_nothing_behind_delayed_messages(own_server, opened):
    server = own_server(account("max_ack_pending: 10"), limits="limits { max_ack_pending: 10 }")
    queue = opened(f"{server.url}/jobs")
    fill(queue, [*[Item("later", delay=3600)] * 30, *range(30)])
    assert queue.reader().recv_many(30, linger=DEADLINE).values == list(range(30))


@pytest.fixture
def short_memory(own_server):
    return own_server(limits='limits { duplicate_window: "20s" }')


def test_the_default_dedup_window_gives_way_to_the_servers_and_says_so(
    short_memory, opened, caplog
):
    queue = opened(f"{short_memory.url}/jobs")
    assert "at most 20 s" in caplog.text
    assert opened(queue.path).options["dedup_window"] == 20
    assert queue.enqueue(1, dedup_id="id") == queue.enqueue(2, dedup_id="id")
    queue.configure(dedup_window=0)
    queue.configure(dedup_window=None)
    assert queue.options["dedup_window"] == 20


def test_a_dedup_window_that_the_server_cannot_keep_is_refused(short_memory, opened):
    url = f"{short_memory.url}/jobs"
    with pytest.raises(stowq.Unsupported, match=r"at most 20 s.*duplicate_window"):
        opened(url, dedup_window=21)
    queue = opened(url, dedup_window=5)
    with pytest.raises(stowq.Unsupported, match="at most 20 s"):
        queue.configure(dedup_window=3600)
    assert queue.options["dedup_window"] == 5
    assert short_memory.api("STREAM.INFO.stowq_jobs")["config"]["duplicate_window"] == 5 * 10**9


@pytest.mark.parametrize("storage", ["", "max_file: 200M", "disk_max_stream_bytes: 3M"])
def test_many_streams_open_where_each_must_have_max_bytes(own_server, storage):
    server = own_server(account(f"max_bytes_required: true\n{storage}"), limits="max_file: 8G")
    with stowq.Bus(f"{server.url}/bus?ack_wait={ACK_WAIT}") as bus:
        topic = bus.topic("orders", partitions=20)
        topic.publish("first")
        assert topic.consumer("billing").recv(DEADLINE).value == "first"


@pytest.fixture
def small_streams(own_server):
    return own_server(account("max_bytes_required: true, disk_max_stream_bytes: 200K"))


def test_a_stream_at_its_max_bytes_refuses_and_loses_nothing(small_streams, opened):
    queue = opened(f"{small_streams.url}/jobs", dedup_window=0)
    sent = [bytes([n]) * 5000 for n in range(60)]
    with pytest.raises(stowq.DiskFull, match="max_bytes"):
        fill(queue, sent)
    received = drain(queue.reader())
    assert len(received) > 30 and received == sent[: len(received)]
    queue.sync()
    fill(queue, sent[:30])


def test_a_bucket_at_its_max_bytes_refuses_and_loses_nothing(small_streams, opened):
    queue = opened(f"{small_streams.url}/jobs", dedup_window=0, max_items=7)
    reader, dead = queue.reader(retry=Retry(attempts=1)), 0
    with pytest.raises(stowq.DiskFull):
        for _ in range(10):
            queue.enqueue(bytes(60_000))
            take(reader).nack()
            dead += 1
            queue.sync()
    assert len(values_of(queue.dead_letters())) == dead > 0
    assert opened(queue.path).options["max_items"] == 7


def double(n: int) -> int:
    return 2 * n


def test_only_the_newest_results_are_kept_where_streams_must_have_max_bytes(small_streams):
    with stowq.Tasks(f"{small_streams.url}/tasks", max_results=3) as app:
        jobs = app.task(double).enqueue_many((n,) for n in range(8))
        with app.worker(burst=True):
            pass
        assert jobs[-1].result(DEADLINE) == 14
    assert small_streams.api("STREAM.INFO.KV_stowq-results_tasks")["state"]["messages"] == 3


def test_a_server_with_no_byte_free_drains_and_has_room_again(own_server, opened):
    server = own_server(account("max_file: 100K"))
    queue = opened(f"{server.url}/jobs", dedup_window=0)
    reader, stored = queue.reader(), 0
    for size in (5000, 0):
        with pytest.raises(stowq.DiskFull):
            while True:
                queue.enqueue(bytes(size))
                stored += 1
    with pytest.raises(stowq.DiskFull):
        queue.add_group("g" * 40)
    later = opened(queue.path)
    assert (later.groups, later.options["dedup_window"]) == (["default"], 0)
    assert len(drain(reader)) == stored
    queue.sync()
    queue.enqueue(bytes(50_000))
    assert counts(queue) == {"ready": 1}
