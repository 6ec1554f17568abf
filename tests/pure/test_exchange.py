"""Each implementation reads what the other wrote."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import stowq
from rig.directories import sections
from rig.implementations import IMPLEMENTATIONS, copy, damage, deliveries, fields, totals
from rig.queues import counts, drain, take, values_of
from stowq import Item


@dataclass
class Order:
    number: int


class Upper:
    name = "upper"
    encode = staticmethod(lambda value: value.upper().encode())
    decode = staticmethod(bytes.decode)


@pytest.mark.parametrize("durability", ["disk", "process"])
@pytest.mark.parametrize("compression", [None, 3])
def test_every_way_to_write(writing, reading, path, durability, compression):
    lengths = [0, 126, 127, 16_382, 16_383, 100_000]
    values = [None, "", {"n": [1.5]}, *map(bytes, lengths), *[b""] * 70_000]
    with writing(path, durability=durability, compression=compression, write_buffer=99) as queue:
        positions = [queue.enqueue(value) for value in values[:9]]
        positions += queue.enqueue_many(values)
        for number in range(100):
            queue.append(number)
    expected = [*values[:9], *values, *range(100)]
    assert positions == list(range(len(expected) - 100))
    assert (sections(path)[0].stat().st_size < 100_000) == bool(compression)
    with reading(path) as queue:
        assert drain(queue.reader()) == expected
    assert damage(path) == []


def test_codecs_and_the_options_of_a_message(writing, reading, path):
    due = datetime(9999, 1, 1, tzinfo=UTC)
    with writing(path, codec="json") as queue:
        queue.enqueue(Order(1), key="ключ", headers={"é": "", "b": "c"}, delay=due, dedup_id="d")
    with writing(path, codec=Upper()) as queue:
        queue.enqueue("text")
        written = list(map(fields, queue.replay()))
    with reading(path, type=Order) as queue:
        order, text = queue.replay()
        assert [fields(order), fields(text)] == written
        assert (order.value, order.key, order.due, order.dedup_id) == (Order(1), "ключ", due, "d")
        assert (order.headers, text.codec, text.raw) == ({"é": "", "b": "c"}, "upper", b"TEXT")
        with pytest.raises(stowq.DecodeError, match="upper"):
            _ = text.value


def test_replay_finds_any_position_and_time(writing, reading, path):
    with writing(path, durability="process", items_per_section=150) as queue:
        for number in range(400):
            queue.enqueue(number)
    with reading(path) as queue:
        times = [record.timestamp for record in queue.replay()]
        assert [next(queue.replay(start)).value for start in range(400)] == list(range(400))
        assert next(queue.replay(times[222])).value == times.index(times[222])
        assert list(queue.replay("latest")) == list(queue.replay(10**9)) == []


def test_a_key_waits_for_its_retry_and_a_delay_for_its_time(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many(
            [Item("first", key="k"), Item("second", key="k"), Item("far", delay=3600), "free"]
        )
        take(queue.reader()).nack(delay=3600)
        queue.enqueue("soon", delay=timedelta(milliseconds=50))
    with reading(path) as queue:
        reader = queue.reader()
        assert (take(reader).value, (soon := take(reader)).value) == ("free", "soon")
        assert datetime.now(UTC) >= soon.due
        assert reader.try_recv() is None
        assert counts(queue) == {"ready": 1, "delayed": 2, "in_flight": 2}


def test_a_batch_has_a_run_of_one_key_and_stops_at_its_bytes(writing, reading, path):
    with writing(path) as queue:
        queue.enqueue_many([*[Item(bytes(10), key="k")] * 3, *[bytes(10)] * 5])
    with reading(path) as queue:
        reader = queue.reader()
        batches = [reader.recv_many(9, max_bytes=size) for size in (25, 1, 20, None)]
        assert [list(batch.positions) for batch in batches] == [[0, 1], [3], [4, 5], [6, 7]]
        batches[0][0].release()
        with pytest.raises(stowq.LeaseLost):
            batches[0][1].ack()
        assert [(m.position, m.attempt) for m in reader.recv_many(9)] == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("attempts", "settle", "expected"),
    [
        (2, lambda batch: batch.nack(), [(0, 2), (1, 2), (2, 2)]),
        (2, lambda batch: batch[0].nack(), [(0, 2), (1, 1), (2, 1)]),
        (1, lambda batch: batch[0].nack(), [(1, 1), (2, 1)]),
    ],
    ids=["all", "the first", "the first for the last time"],
)
def test_a_nack_charges_what_it_names_and_gives_back_the_rest_of_the_key(
    writing, reading, path, attempts, settle, expected
):
    with writing(path) as queue:
        queue.enqueue_many([Item(number, key="k") for number in range(3)])
        reader = queue.reader(retry=stowq.Retry(attempts=attempts, delay=0))
        settle(reader.recv_many(3))
        assert queue.stats().in_flight == 0
    with reading(path) as queue:
        assert deliveries(queue.reader()) == expected


def test_an_endless_timeout_and_a_second_ack_by_position_are_allowed(writing, path):
    with writing(path) as queue:
        position, reader = queue.enqueue(1, timeout=float("inf")), queue.reader()
        assert reader.recv(timedelta.max).position == position
        reader.ack(position)
        reader.ack(position)
        assert queue.stats().acked == 1


def test_keep_items_leaves_the_newest_messages(writing, path):
    with stowq.Queue(path, items_per_section=2) as queue:
        queue._inner.configure({"_keep_items": 3})
    with writing(path) as queue:
        for number in range(8):
            queue.enqueue(number)
        drain(queue.reader())
        queue.sync()
        assert values_of(queue.replay()) == [5, 6, 7]


def test_a_dedup_id_counts_after_its_message_is_acked(writing, reading, path):
    with writing(path, items_per_section=1) as queue:
        positions = [queue.enqueue(number, dedup_id=str(number)) for number in range(3)]
        drain(queue.reader())
        queue.sync()
    with reading(path) as queue:
        again = queue.enqueue_many([Item("again", dedup_id=name) for name in "01233"])
        assert list(again) == [*positions, 3, 3]


def test_pruning_deletes_only_what_every_group_has_settled(writing, reading, path):
    with writing(path, groups=["fast", "slow"], items_per_section=10) as queue:
        for number in range(60):
            queue.enqueue(bytes([number]) * 1000)
        drain(queue.reader("fast"))
        slow = queue.reader("slow")
        slow.recv_many(30).ack()
        slow.recv_many(10)
        slow.ack_up_to(35)
        queue.sync()
        assert len(sections(path)) <= 3
    with reading(path) as queue:
        assert [value[0] for value in drain(queue.reader("slow"))] == list(range(35, 60))
        assert queue.stats("slow").enqueued == 60
        with pytest.raises(stowq.NotFound, match="add_group"):
            queue.reader("late")
    assert damage(path) == []


def test_keep_leaves_settled_messages_for_its_time(writing, reading, path):
    with writing(path, keep=3600, items_per_section=1) as queue:
        for number in range(3):
            queue.enqueue(number)
        drain(queue.reader())
        queue.sync()
    with reading(path) as queue:
        queue.reader()
        queue.sync()
        assert values_of(queue.replay()) == [0, 1, 2]


def test_a_snapshot_keeps_the_state_and_the_notes(writing, reading, path):
    with writing(path, durability="process") as queue:
        queue.enqueue_many(
            ["dead", Item(1, key="k"), Item(2, key="k"), Item(3, delay=3600), "held"]
        )
        reader = queue.reader()
        take(reader).reject("the reason")
        take(reader).nack(delay=3600)
        held, [first] = take(reader), path.glob("ledger*")
        while max(path.glob("ledger*")) == first:
            queue.enqueue_many([b""] * 1000)
            for _ in range(1000):
                reader.recv().ack()
        queue.sync()
        before, killed = totals(queue), copy(path, path.with_name("killed"))
    with reading(killed) as queue:
        reader = queue.reader()
        assert totals(queue) == before | {"in_flight": 0, "ready": 2}
        assert [letter.failures[0].error for letter in queue.dead_letters()] == ["the reason"]
        assert deliveries(reader) == [(held.value, 2)]
    assert damage(killed) == []


def test_a_failure_in_with_is_recorded_and_max_dead_holds(writing, reading, path):
    with stowq.Queue(path, max_dead=1) as queue:
        queue.enqueue_many(["evicted", "kept"])
    with writing(path) as queue:
        reader = queue.reader(retry=stowq.Retry(attempts=2, delay=0))
        for _ in range(4):
            with pytest.raises(KeyError), take(reader):
                raise KeyError("why")
    with reading(path) as queue:
        [letter] = queue.dead_letters()
        assert (letter.value, letter.attempts, queue.stats().dropped) == ("kept", 2, 1)
        assert [failure.error for failure in letter.failures] == ["KeyError: 'why'"] * 2
        assert "Traceback" in letter.failures[0].traceback


def test_the_message_that_kills_its_holders_dies_alone(writing, reading, tmp_path):
    path, batches = tmp_path / "0", []
    with writing(path) as queue:
        queue.enqueue_many(["poison", "innocent"])
    for turn, open_queue in enumerate([writing, reading, writing, reading], 1):
        with open_queue(path) as queue:
            batch = queue.reader(retry=stowq.Retry(attempts=3)).recv_many(2)
            batches.append(batch.values)
            path = copy(path, tmp_path / str(turn))
    assert batches == [["poison", "innocent"]] * 2 + [["poison"], ["innocent"]]


@pytest.mark.parametrize(
    ("first", "second"), [("rust", "pure"), ("pure", "rust"), ("pure", "pure")]
)
def test_a_directory_that_is_open_is_refused(path, first, second):
    with IMPLEMENTATIONS[first](path) as queue:
        with pytest.raises(stowq.Unsupported, match="sole use"):
            IMPLEMENTATIONS[second](path)
        queue.enqueue(1)
    with IMPLEMENTATIONS[second](path) as queue:
        assert values_of(queue.replay()) == [1]


def test_threads_share_a_handle(writing, reading, path):
    with writing(path, durability="process") as queue:
        reader, received = queue.reader(), []

        def consume():
            for _ in range(300):
                with take(reader) as message:
                    received.append(message.value)

        def produce(start):
            for number in range(start, start + 300):
                queue.enqueue(number)

        threads = [threading.Thread(target=consume) for _ in range(2)]
        threads += [threading.Thread(target=produce, args=[start]) for start in (0, 300)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert sorted(received) == list(range(600))
    with reading(path) as queue:
        assert (counts(queue), queue.stats().acked) == ({}, 600)
