"""Queues that version 2 of the format wrote. Every later release must pass this file unchanged.

make_version_2.py made them. They have all that version 2 adds, as test_completeness.py checks.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import stowq
from rig.implementations import IMPLEMENTATIONS, copy, damage, deliveries, tenant_counts
from rig.queues import counts

QUEUES = Path(__file__).parent / "version-2"
THEN = datetime(2020, 1, 1, tzinfo=UTC)
FAR = datetime(2900, 1, 1, tzinfo=UTC)
PADDING = b"padding" * 200
STOPS = [f"stop {number}" for number in range(4)]


@pytest.fixture(params=IMPLEMENTATIONS.values(), ids=list(IMPLEMENTATIONS))
def open_copy(request, tmp_path):
    def open_copy(name, lose=None):
        path = copy(QUEUES / name, tmp_path / name)
        for file in path.glob(lose) if lose else ():
            file.unlink()
        return request.param(path)

    return open_copy


def values(reader):
    return [value for value, _ in deliveries(reader)]


def test_only_the_frame_that_was_damaged_on_purpose_is(tmp_path):
    found = damage(copy(QUEUES / "gaps", tmp_path / "gaps"))
    assert [(each["first"], each["end"]) for each in found] == [(0, 99)]
    for name in ("lanes", "jobs", "partition"):
        assert damage(copy(QUEUES / name, tmp_path / name)) == []


def test_the_records(open_copy):
    with open_copy("lanes") as queue:
        records = {record.value: record for record in queue.replay()}
    found = {value: (it.priority, it.tenant, it.expires) for value, it in records.items()}
    assert found[PADDING] == (-100, None, None)
    assert found["once"] == (0, "жилец", FAR)
    assert found["late"] == (1, None, THEN + timedelta(seconds=5))
    assert found["stop 3"] == (100, "stop 3", None)
    assert (len(records), records["stop 3"].position > 2**22) == (20, True)


@pytest.mark.parametrize("lose", [None, "index-*"], ids=["with the index", "without"])
def test_a_group_that_has_touched_nothing(open_copy, lose):
    with open_copy("lanes", lose) as queue:
        turns = ["a0", "b0", "once", "a1", "b1", "a2", "b2", "a3", "a4"]
        assert values(queue.reader("fresh")) == [*STOPS, "dead", *turns, "first", "urgent", PADDING]
        assert (counts(queue, "fresh"), queue.stats("fresh").expired) == ({"delayed": 1}, 2)


def test_a_group_with_limits_and_turns_whose_holder_died(open_copy):
    with open_copy("lanes") as queue:
        reader = queue.reader("main")
        stats = queue.stats("main")
        assert (stats.acked, stats.expired, stats.floor, stats.next) == (7, 2, 0, 0)
        assert counts(queue, "main") == {"ready": 9, "delayed": 1, "dead": 1}
        assert tenant_counts(queue, "main") == {None: (3, 1, 0), "a": (3, 0, 0), "b": (3, 0, 0)}

        # It is b's turn, though a has an older message. The concurrency ends the batch.
        batch = reader.recv_many(99)
        assert batch.values == ["b0", "a2", "b1", "a3", "first", "urgent"]
        batch.ack()
        # The rate counts a's two starts from before.
        assert values(reader) == ["b2", PADDING]
        assert counts(queue, "main") == {"ready": 1, "delayed": 1, "dead": 1}


def test_a_group_that_has_passed_damage_in_a_section_with_gaps(open_copy):
    with open_copy("gaps") as queue:
        assert values(queue.reader("late")) == ["kept", "last"]
        assert queue.stats("late").dead_lettered == 2


def test_a_complete_queue_with_kinds_and_a_floor(open_copy):
    with open_copy("jobs") as queue:
        assert queue.completed
        with pytest.raises(stowq.Closed, match="complete"):
            queue.enqueue("refused")
        assert [record.value for record in queue.replay()] == ["late", "resize", "mail"]
        assert (counts(queue), queue.stats().expired) == ({"ready": 3}, 0)
        batch = (reader := queue.reader()).recv_many(9)
        assert (batch.values, queue.stats().expired) == (["mail", "resize"], 1)
        batch.ack()
        assert list(reader) == []


def test_a_compacted_partition_keeps_what_its_groups_have_settled(open_copy, tmp_path):
    expected = [("replaced", "newest"), ("deleted", None), ("both", "effect"), ("plain", "plain")]
    with open_copy("partition") as queue:
        assert [record.dedup_id for record in queue.replay()] == [None, None, "id", None]
        assert values(queue.reader("main")) == ["effect", "plain"]
        queue.remove_group("lent")
        queue.sync()
        assert [(record.key, record.value) for record in queue.replay()] == expected
    with stowq.Queue(tmp_path / "partition") as queue:
        assert queue._inner.sources() == [(7, "orders", [59, 60])]
        assert queue._inner.fence(3) == 63
