"""Each implementation goes on from the other's priorities, turns, limits, expiry and completion."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import stowq
import stowq.pure
from rig.directories import sections
from rig.implementations import copy, damage, deliveries, places, tenant_counts
from rig.queues import counts, drain, take, take_several, values_of
from rig.waiting import DEADLINE, eventually
from stowq import Item

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)
FAR = datetime(2900, 1, 1, 0, 0, 0, 17, tzinfo=UTC)


def of(tenant, count, **options):
    return [Item(f"{tenant or '-'}{n}", tenant=tenant, **options) for n in range(count)]


def test_a_record_has_its_priority_tenant_and_expiry(writing, reading, path):
    given = [(-100, None, None), (100, "é" * 512, FAR), (0, "t", None), (0, None, FAR)]
    with writing(path) as queue:
        queue.enqueue_many(
            Item(1, priority=priority, tenant=tenant, expires=expires, dedup_id=str(number))
            for number, (priority, tenant, expires) in enumerate(given)
        )
        assert list(queue.enqueue_many([Item(2, expires=FAR), Item(3, dedup_id="1")])) == [4, 1]
    with reading(path) as queue:
        found = [(each.priority, each.tenant, each.expires) for each in queue.replay()]
        assert found == [*given, (0, None, FAR)]
    assert damage(path) == []


def test_higher_goes_first_and_what_went_early_stays_settled(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many([Item(n, priority=n % 3 - 1) for n in range(9)])
        batch = queue.reader().recv_many(4)
        assert batch.values == [2, 5, 8, 1]
        batch[0].ack()
        batch[3].ack()
    with reading(path) as queue:
        assert (counts(queue), places(queue)) == ({"ready": 7}, (0, 0, 9))
        assert drain(queue.reader()) == [5, 8, 4, 7, 0, 3, 6]
        assert places(queue) == (9, 9, 9)


def test_a_keys_order_beats_priority(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many(["a", Item("first", key="k"), "b", Item("urgent", key="k", priority=9)])
        with take(queue.reader()) as message:
            assert message.value == "a"
    with reading(path) as queue:
        assert deliveries(queue.reader()) == [("first", 1), ("urgent", 1), ("b", 1)]


def test_tenants_take_turns_while_the_implementations_do(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many(of("a", 4) + of("b", 1) + of(None, 2))
    order = []
    for open_queue in [reading, writing] * 3 + [reading]:
        with open_queue(path) as queue, take(queue.reader()) as message:
            order.append(message.value)
    assert order == ["a0", "b0", "-0", "a1", "-1", "a2", "a3"]


def test_a_late_tenant_waits_for_one_turn_at_most(writing, path):
    with writing(path) as queue:
        queue.enqueue_many(of("a", 20) + of("b", 20))
        reader = queue.reader()
        take_several(reader, 4)
        queue.enqueue_many(of("late", 1))
        assert reader.recv_many(4).values == ["a2", "b2", "late0", "a3"]


def test_a_concurrency_is_stored_and_counts_what_is_held(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many(of("a", 4) + of("b", 1) + of("c", 1, delay=FAR))
        reader = queue.reader()
        take(reader)
        queue.limit_tenants(concurrency=2)
        assert reader.recv_many(9).values == ["b0", "a1"]
        killed = copy(path, path.with_name("killed"))
    with reading(killed) as queue:
        reader = queue.reader()
        held = {message.value: message for message in reader.recv_many(9)}
        assert (held.keys(), reader.try_recv()) == ({"a0", "a1", "b0"}, None)
        assert tenant_counts(queue) == {"a": (2, 0, 2), "b": (0, 0, 1), "c": (0, 1, 0)}
        held["a0"].nack(delay=FAR)
        assert reader.recv_many(9).values == ["a2"]
        queue.limit_tenants()
        assert take(reader).value == "a3"


def test_a_rate_counts_the_others_starts(writing, reading, path):
    with writing(path) as queue:
        queue.limit_tenants(rate="2/d")
        queue.enqueue_many(of("ключ", 3) + of(None, 3))
        queue.reader().recv_many(3).ack()
    with reading(path) as queue:
        assert (drain(queue.reader()), counts(queue)) == (["-1"], {"ready": 2})


def test_a_waiting_reader_goes_on_as_the_rate_allows(writing, reading, path):
    with writing(path) as queue:
        queue.limit_tenants(rate="1/0.05s")
        queue.enqueue_many(of("a", 3))
    with reading(path) as queue:
        start = datetime.now(UTC)
        assert values_of(take_several(queue.reader(), 3)) == ["a0", "a1", "a2"]
        assert (datetime.now(UTC) - start).total_seconds() >= 0.1


def test_a_poison_message_obeys_its_tenants_rate(writing, reading, tmp_path):
    path = tmp_path / "0"
    for turn in (1, 2):
        with writing(path) as queue:
            queue.limit_tenants(rate="2/d")
            queue.enqueue("poison", tenant="a", dedup_id="once")
            held = take(queue.reader())
            path = copy(path, tmp_path / str(turn))
    with reading(path) as queue:
        queue.enqueue("other", tenant="b")
        assert deliveries(queue.reader()) == [("other", 1)]
        queue.limit_tenants()
        assert deliveries(queue.reader()) == [(held.value, 3)]


def test_a_snapshot_keeps_what_is_ahead_and_the_tenants(writing, reading, path):
    with writing(path, durability="process") as queue:
        queue.limit_tenants(rate="2/d", concurrency=5)
        queue.enqueue_many([*of("a", 3), *of("b", 3), Item("late", expires=LONG_AGO)])
        reader, [first] = queue.reader(), path.glob("ledger*")
        reader.recv_many(3).ack()
        assert queue.stats().expired == 1
        while max(path.glob("ledger*")) == first:
            # Each failure's text adds to the ledger, and each tenant is too new to be limited.
            queue.enqueue("churn", priority=1, tenant=str(queue.stats().tip))
            take(reader).reject("x" * 4000)
        queue.sync()
        killed = copy(path, path.with_name("killed"))
    with reading(copy(killed, path.with_name("unlimited"))) as queue:
        queue.limit_tenants()
        assert drain(queue.reader()) == ["b1", "a2", "b2"]
    with reading(killed) as queue:
        assert (queue.stats().ready, queue.stats().expired) == (3, 1)
        assert drain(queue.reader()) == ["b1"]
    assert damage(killed) == []


def test_only_a_message_that_has_had_no_attempt_expires(writing, reading, path):
    with stowq.Queue(path) as queue:
        queue._inner.set_clock(LONG_AGO.timestamp())
        queue.enqueue_many([Item(name, expires=60) for name in ("tried", "revived", "released")])
        tried, revived, _ = take_several(queue.reader(retry=stowq.Retry(delay=0)), 3)
        tried.nack()
        revived.reject()
        queue.retry_dead()
    with writing(path) as queue:
        queue.enqueue_many(
            [Item("late", expires=0), Item("in time", expires=FAR), Item(0, delay=FAR, expires=0)]
        )
    with reading(path) as queue:
        assert drain(queue.reader()) == ["tried", "revived", "in time"]
        assert (queue.stats().expired, counts(queue)) == (3, {})
    with writing(path) as queue:
        assert queue.stats().expired == 3


def test_expiry_is_counted_with_no_reader_unless_there_are_kinds(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many(["plain", Item("late", expires=0)])
    with stowq.Queue(with_kinds := copy(path, path.with_name("kinds"))) as queue:
        queue.configure(_kinds=1)
    for each, expected in [(path, (1, 1)), (with_kinds, (2, 0))]:
        with reading(each) as queue:
            assert (queue.stats().ready, queue.stats().expired) == expected


def test_completion_is_stored_and_ends_a_reader(writing, reading, path):
    with writing(path) as queue:
        queue.append("last")
        queue.append("never", delay=FAR, expires=0)
        queue.complete()
    with reading(path) as queue, ThreadPoolExecutor() as threads:
        for write in (queue.enqueue, queue.append, lambda v: queue.enqueue(v, dedup_id="id")):
            with pytest.raises(stowq.Closed, match="complete"):
                write("refused")
        held, reader = take(queue.reader()), queue.reader()
        assert (queue.completed, held.value, reader.try_recv()) == (True, "last", None)
        waiting = threads.submit(reader.recv, DEADLINE)
        held.ack()
        with pytest.raises(stowq.Closed, match="complete"):
            waiting.result()
        assert (list(reader), reader.closed) == ([], False)
        queue.reopen()
    with writing(path) as queue:
        queue.enqueue("again")
        assert (queue.completed, drain(queue.reader())) == (False, ["again"])


def test_commit_gives_the_positions_of_what_was_appended(writing, path):
    with writing(path, write_buffer=50) as queue:
        queue.append("before an enqueue")
        original = queue.enqueue("first", dedup_id="id")
        for number in range(40):
            queue.append(number)
        queue.append("repeat", dedup_id="id")
        queue.append("last")
        assert list(queue.commit()) == [*range(2, 42), original, 42]
        queue.append(b"")
        queue.enqueue(b"")
        assert list(queue.commit()) == []


def test_a_starved_message_holds_no_settled_section(writing, reading, path):
    with writing(path, items_per_section=10) as queue:
        queue.enqueue("starved")
        for _ in range(6):
            queue.enqueue_many([Item(bytes(1000), priority=1)] * 10)
        queue.reader().recv_many(60).ack()
        queue.sync()
        assert len(sections(path)) <= 2
    with reading(path) as queue:
        queue.enqueue("new")
        assert (counts(queue), places(queue)) == ({"ready": 2}, (0, 0, 62))
        assert drain(queue.reader()) == ["starved", "new"]
    assert damage(path) == []


def test_damage_ahead_of_the_cursor_is_reported_once_and_costs_nothing_else(writing, reading, path):
    with writing(path) as queue:
        for value, priority in [(b"low", -1), (b"to be damaged", 0), (b"high", 1), (b"plain", 0)]:
            queue.enqueue(value, priority=priority)
    [file] = sections(path)
    file.write_bytes(file.read_bytes().replace(b"to be", b"TO BE"))
    with reading(path) as queue:
        reader = queue.reader()
        take(reader).ack()
        with pytest.raises(stowq.Corrupt):
            reader.recv(0)
    with writing(path) as queue:
        assert deliveries(queue.reader()) == [(b"plain", 1), (b"low", 1)]
        assert [letter.position for letter in queue.dead_letters()] == [1]


def test_the_cores_index_stays_true_while_pure_changes_the_queue(path):
    with stowq.Queue(path, section_bytes="1KiB") as queue:
        for _ in range(5):
            queue.enqueue_many([Item(bytes(100), priority=n % 2) for n in range(20)])
        eventually(lambda: list(path.glob("index-*")), what="the index")
    with stowq.pure.Queue(path) as queue:
        queue.reader().recv_many(70).ack()
        queue.enqueue("urgent", priority=1)
    assert list(path.glob("index-*"))
    with stowq.Queue(path) as queue:
        assert list(queue.reader().recv_many(99).positions) == [100, *range(40, 100, 2)]
    assert damage(path) == []


def delay_ahead_of_the_cursor(queue, key):
    """Set the clock back, store a delayed message, and pass over the kind that is before it."""
    queue._inner.set_clock(LONG_AGO.timestamp())
    queue.enqueue("delayed", key=key, headers={"task": "other"}, delay=1)
    asker = queue._inner.reader("default", retry=stowq.Retry(), asks=True)
    asker._take()
    asker._pass_over(("passed",), None)
    assert asker._take() is None


def test_a_clock_that_was_set_back_lets_no_delayed_message_pass_an_older_one(writing, path):
    with stowq.Queue(path) as queue:
        queue.configure(_kinds=1)
        queue.enqueue("older", key="k", headers={"task": "passed"})
        delay_ahead_of_the_cursor(queue, key="k")
    with writing(path) as queue:
        assert drain(queue.reader()) == ["older", "delayed"]


def test_a_delay_ahead_of_the_cursor_hides_no_other_that_is_due(writing, path):
    with stowq.Queue(path) as queue:
        queue.configure(_kinds=1)
        queue._inner.set_clock(LONG_AGO.timestamp() + 100)
        queue.enqueue("due first", key="k", headers={"task": "other"}, delay=1)
        assert queue.reader().recv(0) is None
        queue._inner.set_clock(LONG_AGO.timestamp() + 200)
        queue.enqueue("stored later", key="k", headers={"task": "passed"})
        delay_ahead_of_the_cursor(queue, key="another")
    with writing(path) as queue:
        assert drain(queue.reader()) == ["due first", "stored later", "delayed"]
