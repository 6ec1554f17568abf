"""Priorities, tenants and expiry in a directory: the index, disk space, clocks and processes."""

import random
import time
import tracemalloc
from collections import defaultdict
from itertools import chain

import pytest

import stowq
from rig.queues import counts, drain, fill, take, take_several, values_of
from stowq import Item
from stowq._native import Offer

BODY = bytes(200)


def files(path, prefix):
    return sorted(path.glob(f"{prefix}-*.sec"))


def size(path, prefix):
    return sum(file.stat().st_size for file in files(path, prefix))


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(next(counters).split()[1])


@pytest.fixture
def backlog(path):
    """40,000 messages of 100 tenants in a closed queue, and after them an urgent one."""
    with stowq.Queue(path) as queue:
        queue.enqueue_many(Item(BODY, tenant=f"t{n % 100}", key=f"k{n}") for n in range(40_000))
    with stowq.Queue(path) as queue:
        queue.enqueue("urgent", priority=1, key="other")


@pytest.mark.usefixtures("backlog")
def test_an_urgent_message_is_found_without_reading_the_backlog(path, open_queue):
    before = bytes_read()
    reader = open_queue().reader()
    assert take(reader).value == "urgent"
    assert [message.tenant for message in take_several(reader, 3)] == ["t0", "t1", "t2"]
    assert bytes_read() - before < size(path, "items") / 2


@pytest.mark.usefixtures("backlog")
@pytest.mark.parametrize("harm", ["deleted", "overwritten"])
def test_a_lost_index_costs_nothing_but_time(path, open_queue, harm):
    for file in files(path, "index"):
        if harm == "deleted":
            file.unlink()
        else:
            with file.open("r+b") as index:
                index.seek(file.stat().st_size // 2)
                index.write(b"rot")
    queue = open_queue()
    values = drain(queue.reader())
    assert (values[0], len(values), counts(queue)) == ("urgent", 40_001, {})
    queue.sync()
    assert files(path, "index") == []


def test_a_starved_message_pins_no_other_on_disk(path, open_queue):
    queue = open_queue(durability="process")
    reader = queue.reader()
    queue.enqueue("starved", priority=-1)
    for _ in range(40):
        queue.enqueue_many([Item(BODY, tenant="busy")] * 1000)
        reader.recv_many(1000).ack()
    queue.sync()
    assert queue.stats().disk_bytes < 500_000
    assert (counts(queue), drain(open_queue().reader())) == ({"ready": 1}, ["starved"])


def test_finished_tenants_leave_nothing_once_their_period_has_passed(path, queue, reader):
    queue._inner.set_clock(now := time.time())
    queue.limit_tenants(rate="1/h", concurrency=1)
    queue.enqueue_many(Item(b"", tenant=f"host-{n}") for n in range(20_000))
    assert len(drain(reader)) == 20_000
    queue.sync()
    assert size(path, "ledger1") > 200_000
    queue._inner.set_clock(now + 3601)
    queue.sync()
    assert size(path, "ledger1") < 1000


def test_a_limited_backlog_is_not_written_to(path, queue, reader):
    queue.limit_tenants(rate="1/h")
    fill(queue, [Item(n, tenant="slow") for n in range(5000)] + [Item("other", tenant="other")])
    assert drain(reader) == [0, "other"]
    assert size(path, "ledger1") < 1000
    before = size(path, "ledger1")
    assert (reader.recv(0.05), counts(queue)) == (None, {"ready": 4999})
    assert size(path, "ledger1") == before


def test_a_rate_holds_over_days_and_a_clock_that_is_set_back(queue, reader):
    def delivered_at(moment):
        queue._inner.set_clock(moment)
        return len(drain(reader))

    start, day = time.time() // 1, 86_400
    queue.limit_tenants(rate="3/d")
    fill(queue, [Item(n, tenant="ab"[n % 2]) for n in range(100)])
    assert [delivered_at(start + n * day / 2) for n in range(6)] == [6, 0, 6, 0, 6, 0]
    assert [delivered_at(start - 30 * day), delivered_at(start - 29 * day)] == [0, 6]


def test_priority_holds_when_thousands_of_tenants_come_free_at_once(queue, reader):
    queue._inner.set_clock(now := time.time())
    queue.limit_tenants(rate="1/h", concurrency=1)
    for n in range(10):
        queue._inner.set_clock(now + n)
        fill(queue, [Item(n, tenant=f"{n}-{each}") for each in range(1000)] * 2)
        assert len(drain(reader)) == 1000
    queue.enqueue("urgent", tenant="9-999", priority=1)
    assert reader.try_recv() is None
    queue._inner.set_clock(now + 3700)
    values = drain(reader)
    assert (values[0], len(values), counts(queue)) == ("urgent", 10_000, {"ready": 1})


def test_a_dead_holders_place_is_freed_and_its_start_still_counts(path, queue, reader, children):
    queue.limit_tenants(rate="2/h", concurrency=1)
    fill(queue, [Item(n, tenant="a") for n in range(3)])
    holder = children.python(
        "import stowq, sys; m = stowq.Queue(sys.argv[1]).reader().recv(); print('held'); input()",
        path,
    )
    holder.expect("held")
    assert reader.try_recv() is None
    holder.kill()
    with take(reader) as message:
        assert (message.value, message.attempt) == (0, 2)
    assert reader.try_recv() is None


def test_a_message_that_has_had_an_attempt_does_not_expire(queue, reader):
    queue._inner.set_clock(now := time.time())
    fill(queue, [Item(value, expires=60) for value in ("failed", "dead", "released", "waiting")])
    failed, dead, released = take_several(reader, 3)
    failed.nack(delay=0)
    dead.reject()
    released.release()
    queue.retry_dead()
    queue._inner.set_clock(now + 62)
    assert (drain(reader), queue.stats().expired) == (["failed", "dead"], 2)


def test_a_message_that_is_released_after_its_expiry_is_counted_with_no_reader(queue, reader):
    queue._inner.set_clock(now := time.time())
    queue.enqueue("late", expires=10)
    held = take(reader)
    queue._inner.set_clock(now + 20)
    assert counts(queue) == {"in_flight": 1}
    held.release()
    queue._inner.set_clock(now + 21)
    assert (counts(queue), queue.stats().expired) == ({}, 1)


def test_a_large_batch_that_is_held_past_its_expiry_holds_up_no_report(queue, reader, children):
    queue._inner.set_clock(time.time() - 3600)
    queue.enqueue_many([Item(bytes(10_000), expires=60)] * 1000)
    held = reader.recv_many(1000)
    code = "import stowq, sys; print(stowq.Queue(sys.argv[1]).stats().in_flight)"
    assert children.python(code, queue.path).finish() == [str(len(held))]


def test_the_positions_of_a_bulk_load_take_no_memory(queue):
    for _ in range(200_000):
        queue.append(b"")
    tracemalloc.start()
    positions, (_, peak) = queue.commit(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000
    assert (len(positions), positions[-1], positions[5:7]) == (200_000, 199_999, [5, 6])
    assert positions == range(200_000) and positions != [0]


def test_a_tenant_that_waits_for_its_key_keeps_its_place_beside_a_new_process(
    path, queue, reader, children
):
    fill(queue, [Item(f"a{n}", tenant="a", key="k") for n in range(3)])
    fill(queue, [Item(f"{name}{n}", tenant=name) for n in range(4) for name in "bc"])
    first, *_ = take_several(reader, 4)
    first.ack()
    second = take(reader)
    queue.enqueue("urgent", priority=1)
    code = "import stowq, sys; stowq.Queue(sys.argv[1]).reader().recv_many(2).ack()"
    children.python(code, path).finish()
    second.ack()
    assert (second.value, values_of(take_several(reader, 2))) == ("a1", ["b2", "a2"])


def test_a_batch_does_not_linger_on_a_complete_queue(queue, reader, in_thread):
    queue.enqueue("last")
    queue.complete()
    assert in_thread(reader.recv_many, 10, linger=3600).result().values == ["last"]


def test_what_another_handle_has_buffered_is_refused_and_kept(queue, open_queue):
    other = open_queue()
    other.append("late")
    queue.complete()
    with pytest.raises(stowq.Closed, match="complete"):
        other.commit()
    queue.reopen()
    assert list(other.commit()) == [0]


@pytest.mark.parametrize("seed", range(6))
def test_keys_keep_their_order_and_nothing_is_lost_in_a_mixed_load(open_queue, seed):
    chance = random.Random(seed)
    queue = open_queue(section_bytes=4096, durability="process", compression=seed % 2 or None)
    queue._inner.set_clock(now := time.time() // 1)
    readers = [queue.reader(), open_queue().reader(lease=3600)]
    ready_at, done, held = {}, defaultdict(list), []
    for step in range(600):
        if step < 300:
            key, delay = chance.choice([None, "x", "y", "z"]), chance.choice([0, 0, 0, 2.5, 9.5])
            lane = {"priority": chance.randrange(3), "tenant": chance.choice([None, "a", "b"])}
            position = queue.enqueue(
                BODY, key=key, delay=delay, **(lane if step % 100 < 50 else {})
            )
            ready_at[position] = now + delay
        held += chance.choice(readers).recv_many(3, timeout=0) if chance.random() < 0.3 else []
        while held and chance.random() < 0.7:
            message = held.pop(0)
            message.ack()
            done[message.key].append(message.position)
        queue._inner.set_clock(now := now + 1)
        if step % 37 == 0:
            queue.sync()
    assert sorted(chain(*done.values())) == list(ready_at)
    for key in "xyz":
        assert done[key] == sorted(done[key], key=lambda position: (ready_at[position], position))


@pytest.fixture
def asker(queue):
    queue.configure(_kinds=1)
    return queue._inner.reader("default", retry=stowq.Retry(), asks=True)


def job(kind, value=None, **options):
    return Item(value, headers={"task": kind}, **options)


def test_a_reader_that_asks_claims_only_with_leave(queue, asker):
    fill(queue, [job("mail", 1, tenant="a"), job("mail", 2, tenant="b"), job("free", 3)])
    offer = asker._take()
    assert (type(offer), offer.value, counts(queue)) == (Offer, 1, {"ready": 3})
    assert type(asker._take(("mail", "b"))) is Offer
    asker._allow("free")
    asker._pass_over(("mail", "a"), None)
    assert values_of([asker._take(("mail",)), asker._take()]) == [2, 3]
    assert asker._take(("mail",)) is None
    asker._pass_over(("mail", "a"), 0)
    assert asker._take(("mail", "a")).attempt == 1


def test_in_a_queue_with_kinds_expired_messages_wait_to_be_settled(queue, asker):
    positions = fill(queue, [job("mail", expires=0), job("mail", expires=0), job("mail", 3)])
    asker._allow("mail")
    assert asker._take().is_expired and queue.stats().expired == 0
    assert [record.position for record in queue._inner.expired(10)] == positions[:2]
    assert queue._inner.expire(positions[:2]) == queue.stats().expired == 2
    assert (asker._take().value, queue._inner.expired(10)) == (3, [])
