"""Where JetStream's own ways differ from a queue's promises."""

import asyncio
import itertools
import signal

import pytest

import stowq
from rig import needs
from rig.jetstream import ACK_WAIT
from rig.queues import counts, drain, fill, take, take_several, values_of
from rig.waiting import DEADLINE, eventually
from stowq import Item, Retry
from stowq.nats._client import pulls
from stowq.nats._queue import admin, deliveries


def stored(server, stream):
    return server.api(f"STREAM.INFO.{stream}")["state"]["messages"]


def with_nats_py(server, work):
    async def connected():
        async with await needs.module("nats").connect(server.url) as client:
            return await work(client.jetstream())

    return asyncio.run(connected())


def test_naks_that_are_no_failures_spend_no_attempt(queue, server, stream):
    reader = queue.reader(retry=Retry(attempts=2, delay=0))
    queue.enqueue(1, delay=0.05)
    for _ in range(5):
        take(reader).release()
    take(reader).nack()
    assert take(reader).attempt == 2
    [consumer] = server.consumers(stream)
    assert consumer["delivered"]["consumer_seq"] >= 7


def test_a_holder_that_was_stopped_cannot_ack_though_the_server_would_let_it(url, opened, children):
    queue = opened(url, ack_wait=ACK_WAIT)
    queue.enqueue(1)
    holder = children.python(
        """
        import sys, stowq
        message = stowq.nats.Queue(sys.argv[1]).reader().recv()
        print("held")
        input()
        try:
            message.ack()
        except stowq.LeaseLost:
            print("lost")
        """,
        url,
    )
    holder.expect("held")
    holder.signal(signal.SIGSTOP)
    second = take(queue.reader())
    holder.signal(signal.SIGCONT)
    holder.tell()
    holder.expect("lost")
    assert (second.attempt, counts(queue)) == (2, {"in_flight": 1})


def test_a_long_job_is_not_delivered_twice(url, opened):
    queue = opened(url, ack_wait=ACK_WAIT)
    queue.enqueue(1)
    held = take(queue.reader())
    assert queue.reader().recv(ACK_WAIT + 1) is None
    held.ack()
    assert (queue.stats().acked, counts(queue)) == (1, {})


def test_a_message_that_is_slow_to_arrive_is_not_taken_for_none(queue, monkeypatch):
    arrive = pulls.Inbox._on_message

    async def arrive_late(inbox, message):
        await asyncio.sleep(0.3)
        await arrive(inbox, message)

    monkeypatch.setattr(pulls.Inbox, "_on_message", arrive_late)
    monkeypatch.setattr(pulls, "_LATENESS", DEADLINE)
    queue.enqueue("late")
    assert queue.reader().try_recv().value == "late"


def test_the_servers_clock_is_read_over_a_slow_link_too(url, monkeypatch):
    seconds = itertools.count(step=2)
    monkeypatch.setattr("stowq.nats._client.bucket.monotonic", lambda: next(seconds))
    with stowq.Tasks(url) as app:
        assert app._store.backend.limits.take_turn("task", 1, 3600) == 0


def test_a_slot_that_is_held_when_its_store_closes_runs_out(url):
    url += f"?ack_wait={ACK_WAIT}"
    with stowq.Tasks(url) as app:
        limits = app._store.backend.limits
        with stowq.Tasks(url) as holder:
            assert holder._store.backend.limits.take_slot("task", 1)
        free = eventually(lambda: limits.take_slot("task", 1))
        free()


def test_more_delayed_messages_than_the_servers_default_bound_starve_nothing(queue):
    fill(queue, [*[Item("later", delay=3600)] * 1100, *range(300)])
    first = take(queue.reader())
    eventually(lambda: counts(queue) == {"delayed": 1100, "in_flight": 1, "ready": 299})
    rest = queue.reader().recv_many(299, linger=DEADLINE)
    assert [(m.value, m.attempt) for m in (first, *rest)] == [(n, 1) for n in range(300)]


def test_an_id_outlives_an_ack_a_prune_and_a_restart_of_the_server(own_server, opened):
    server = own_server()
    queue = opened(f"{server.url}/jobs")
    position = queue.enqueue("first", dedup_id="id")
    drain(queue.reader())
    queue.sync()
    server.process.signal(signal.SIGINT)
    server.process.wait()
    server.start()
    assert queue.enqueue("repeat", dedup_id="id") == position
    assert server.api("STREAM.INFO.stowq_jobs")["config"]["duplicate_window"] == 300 * 10**9


def test_what_every_group_has_settled_is_purged(url, opened, server, stream):
    queue = opened(url, groups=["fast", "slow"], dedup_window=0)
    fill(queue, range(10))
    drain(queue.reader("fast"))
    queue.reader("slow").recv_many(4, linger=DEADLINE).ack()
    queue.sync()
    assert stored(server, stream) == 6
    assert drain(queue.reader("slow")) == list(range(4, 10))


def test_a_queue_that_only_a_short_script_reads_shrinks_too(url, server, stream, monkeypatch):
    monkeypatch.setattr("stowq.nats._queue.gc._CLOSING_SECONDS", DEADLINE)
    with stowq.nats.Queue(url, dedup_window=0) as queue:
        fill(queue, range(10))
        queue.reader().recv_many(4, linger=DEADLINE).ack()
    assert stored(server, stream) == 6


def test_a_purge_leaves_alone_what_is_held_given_back_delayed_or_dead(url, opened, server, stream):
    queue = opened(url, dedup_window=0)
    reader = queue.reader()
    fill(queue, ["acked", "dead", "held", "released", "put off"])
    acked, dead, held, released, put_off = take_several(reader, 5)
    acked.ack()
    dead.reject()
    released.release()
    put_off.release(delay=3600)
    queue.sync()
    assert drain(reader) == ["released"]
    queue.sync()
    assert stored(server, stream) == 3
    assert counts(queue) == {"dead": 1, "in_flight": 1, "delayed": 1}
    held.release()
    queue.retry_dead()
    assert [(m.value, m.position) for m in take_several(reader, 2)] == [("held", 3), ("dead", 2)]


def test_a_retried_dead_letter_is_no_new_message_to_anyone(url, opened):
    queue = opened(url, groups=["default", "audit"])
    queue.enqueue("a")
    take(queue.reader()).reject()
    queue.retry_dead()
    queue.enqueue("b")
    assert (counts(queue), counts(queue, "audit")) == ({"ready": 2}, {"ready": 2})
    assert values_of(queue.replay()) == drain(queue.reader("audit")) == ["a", "b"]
    assert drain(queue.reader()) == ["a", "b"]
    for stats in (queue.stats(), queue.stats("audit")):
        assert (stats.enqueued, stats.acked) == (2, 2)


def test_a_seek_leaves_one_consumer_and_the_dead_letters_before_it(url, opened, server, stream):
    queue = opened(url, keep=3600)
    reader = queue.reader()
    positions = fill(queue, ["early", "late"])
    for message in take_several(reader, 2):
        message.reject()
    queue.seek(positions[1])
    assert len(server.consumers(stream)) == 1
    assert (values_of(queue.dead_letters()), drain(reader)) == (["early"], ["late"])


def test_the_size_limit_is_the_servers_own_and_a_dead_letter_of_that_size_fits(own_server, opened):
    queue = opened(f"{own_server('max_payload: 20000').url}/jobs")
    for too_large in (Item(bytes(20_000)), Item(bytes(15_000), headers={"h": "v" * 6000})):
        with pytest.raises(stowq.TooLarge, match=r"max_payload.*20,000"):
            fill(queue, [b"small", too_large])
    queue.enqueue(bytes(19_800))
    take(queue.reader()).reject(OSError("é" * 100_000))
    assert values_of(queue.dead_letters()) == [bytes(19_800)]
    assert counts(queue) == {"dead": 1}


def test_a_full_server_is_disk_full_and_the_handle_stays_usable(own_server, opened):
    server = own_server(
        "accounts { A: { jetstream: { max_file: 200K }, users: [{ user: a }] } }\nno_auth_user: a"
    )
    queue = opened(f"{server.url}/jobs")
    with pytest.raises(stowq.DiskFull):
        for _ in range(10):
            queue.enqueue(bytes(60_000))
    assert drain(queue.reader()) == [bytes(60_000)] * 3


def test_an_atomic_batch_or_a_key_is_refused_and_nothing_is_stored(queue):
    with pytest.raises(stowq.Unsupported, match="atomic=False"):
        queue.enqueue_many([1, 2])
    with pytest.raises(stowq.Unsupported, match="topic"):
        fill(queue, [1, Item(2, key="k")])
    assert counts(queue) == {}


def test_headers_that_the_server_would_act_on_stay_data(queue):
    sent = [
        {"Nats-Msg-Id": "same"},
        {"Nats-Msg-Id": "same"},
        {"note": "Nats-Expected-Last-Sequence: 99"},
        {"Stowq-Due": "9" * 17},
        {"Status": "503"},
    ]
    fill(queue, [Item(b"", headers=headers) for headers in sent])
    queue.enqueue(b"", dedup_id="Nats-Rollup: all")
    assert [m.headers for m in take_several(queue.reader(), 6)] == [*sent, {}]


def test_other_nats_clients_can_write_and_read(queue, server, stream):
    subject = f"stowq.{stream.removeprefix('stowq_')}.now"
    with_nats_py(server, lambda js: js.publish(subject, b"theirs", headers={"From": "go"}))
    position = queue.enqueue(b"ours", headers={"From": "stowq"})
    message = take(queue.reader())
    assert (message.value, message.headers) == (b"theirs", {"From": "go"})
    ours = with_nats_py(server, lambda js: js.get_msg(stream, position))
    assert (ours.data, ours.headers["From"]) == (b"ours", "stowq")


def test_a_deleted_queue_is_not_found_and_a_new_one_starts_afresh(url, opened, server, stream):
    old = stowq.nats.Queue(url, max_items=5)
    old.enqueue(1)
    with old.reader() as reader:
        take(reader).reject()
    server.api(f"STREAM.DELETE.{stream}")
    with pytest.raises(stowq.NotFound, match="deleted"):
        old.enqueue(2)
    old.close()
    new = opened(url)
    new.enqueue(3)
    assert (new.options["max_items"], counts(new), drain(new.reader())) == (None, {"ready": 1}, [3])


def test_a_long_replay_and_many_dead_letters_leave_no_consumer_behind(queue, server, stream):
    fill(queue, range(2500))
    assert values_of(queue.replay()) == list(range(2500))
    queue.reader(retry=Retry(attempts=1)).recv_many(1200, linger=DEADLINE).nack("no good")
    assert values_of(queue.dead_letters()) == list(range(1200))
    eventually(lambda: len(server.consumers(stream)) + len(server.consumers(f"KV_{stream}")) == 1)


def test_a_delayed_message_can_be_cancelled_while_a_reader_is_looking_at_it(queue, monkeypatch):
    looking, sort, cancel_undelivered = [], deliveries._Triage.sort, admin._cancel_undelivered
    cancel_has_looked = asyncio.Event()

    async def slow_sort(*arguments):
        looking.append(True)
        await cancel_has_looked.wait()
        await sort(*arguments)

    async def noted(*arguments):
        try:
            return await cancel_undelivered(*arguments)
        finally:
            cancel_has_looked.set()

    monkeypatch.setattr(deliveries._Triage, "sort", slow_sort)
    monkeypatch.setattr(admin, "_cancel_undelivered", noted)
    position, reader = queue.enqueue(1, delay=3600), queue.reader()
    eventually(lambda: reader._poll(1) or looking)
    state = queue._inner.progress(position).state
    assert (queue.cancel(position), state, counts(queue)) == (True, "delayed", {})
