import pytest

import stowq
import stowq.nats
from rig.waiting import DEADLINE, eventually

CENTURY = 36_500 * 86_400
LATER = ["due", "headers", b"bytes", {"json": True}]


@pytest.fixture
def queue(on_nats):
    with stowq.nats.Queue(f"{on_nats[0]}/jobs") as queue:
        yield queue


def take(reader, count):
    """Ack that many messages, and return the value and attempt of each."""
    taken = []
    for _ in range(count):
        with reader.recv(timeout=DEADLINE) as message:
            taken.append((message.value, message.attempt))
    return sorted(taken, key=repr)


def test_the_groups_options_and_records(queue, on_nats):
    assert queue.groups == ["late", "main", "paused"]
    options = {"keep": CENTURY, "dedup_window": CENTURY, "max_dead": 10, "max_items": 100}
    assert options.items() <= queue.options.items()
    positions, records = on_nats[1]["positions"], list(queue.replay())
    assert [record.value for record in records] == [*positions, *LATER[2:]]
    assert [record.position for record in records[:-2]] == list(positions.values())
    assert records[-3].headers == {"a": "b", "é": "ключ"}
    assert [record.codec for record in records[-3:]] == ["msgpack", "bytes", "json"]


def test_a_group_goes_on_where_its_dead_holder_was(queue):
    reader = queue.reader("main")
    expected = [("held", 2), ("mended", 1), ("retry due", 2), *[(value, 1) for value in LATER]]
    assert take(reader, 7) == sorted(expected, key=repr)
    [letter] = queue.dead_letters("main")
    assert (letter.value, [failure.error for failure in letter.failures]) == ("dead", ["rejected"])
    assert queue.retry_dead(group="main") == 1
    queue.enqueue("new")
    assert take(reader, 2) == [("dead", 1), ("new", 1)]

    def counts():
        stats = queue.stats("main")
        return stats.ready, stats.in_flight, stats.delayed, stats.dead

    eventually(lambda: counts() == (0, 0, 2, 0))


def test_a_late_group_and_a_paused_one(queue):
    assert take(queue.reader("late"), 4) == sorted([(value, 1) for value in LATER], key=repr)
    reader = queue.reader("paused")
    assert queue.stats("paused").paused
    assert reader.try_recv() is None
    queue.resume("paused")
    assert take(reader, 1) == [("acked", 1)]


def test_ids_still_count(queue, on_nats):
    assert queue.enqueue("again", dedup_id="acked") == on_nats[1]["positions"]["acked"]


def test_a_limit_goes_on_dropping(on_nats):
    with stowq.nats.Queue(f"{on_nats[0]}/newest") as queue:
        queue.enqueue(6)
        assert take(queue.reader(), 3) == [(4, 1), (5, 1), (6, 1)]
        assert queue.stats().dropped == 4
