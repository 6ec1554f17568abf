"""stowq.pure spoils nothing of what the bus and the streams keep in a queue."""

import pytest

import stowq
import stowq.pure
from stowq import Item

LARGE = bytes(100_000)


def publish(queue):
    prepared = queue._inner.prepare_many([Item(LARGE, priority=3)], True)
    prepared.set_causes(7, "orders", 5, [0])
    return queue._inner.store(prepared, None)[0]


def test_a_cause_outlasts_its_effects_ack(tmp_path):
    with stowq.Queue(tmp_path, groups=["default"], dedup_window=0) as queue:
        position = publish(queue)
    with stowq.pure.Queue(tmp_path) as queue:
        with queue.reader().recv(0) as message:
            assert (message.value, message.priority, message.dedup_id) == (LARGE, 3, None)
        queue.sync()
    with stowq.Queue(tmp_path) as queue:
        assert publish(queue) == position


def test_a_cause_is_not_taken_for_a_dedup_id(tmp_path):
    with stowq.Queue(tmp_path) as queue:
        position = publish(queue)
    with stowq.pure.Queue(tmp_path) as queue:
        assert queue.enqueue(b"new", dedup_id="None") > position


def test_a_keys_newest_message_outlasts_its_ack(tmp_path):
    with stowq.Queue(tmp_path) as queue:
        queue.configure(_compact=1)
    with stowq.pure.Queue(tmp_path) as queue:
        queue.enqueue(LARGE, key="k")
        queue.reader().recv(0).ack()
        queue.sync()
        assert [record.key for record in queue.replay()] == ["k"]


def test_an_epoch_outlasts_a_snapshot_and_ends_with_a_seek(tmp_path):
    with stowq.Queue(tmp_path, groups=["kept", "sought"]) as queue:
        queue.enqueue(b"work")
        before = {group: queue._inner.epoch(group, 0) for group in queue.groups}
        queue.seek("earliest", group="sought")
    ledgers = set(tmp_path.glob("ledger*"))
    with stowq.pure.Queue(tmp_path) as queue:
        for group in before:
            reader, files = (
                queue.reader(group, retry=stowq.Retry(attempts=None, delay=0)),
                set(tmp_path.iterdir()),
            )
            while set(tmp_path.glob("ledger*")) <= files:
                reader.recv(0).nack("x" * 4000)
    assert not set(tmp_path.glob("ledger*")) <= ledgers
    with stowq.Queue(tmp_path) as queue:
        same = {group for group, epoch in before.items() if queue._inner.epoch(group, 0) == epoch}
        assert same == {"kept"}


def test_a_loan_stays_good(tmp_path):
    with stowq.Queue(tmp_path, groups=["default"]) as queue:
        queue.enqueue(b"lent")
        loan = (
            queue._inner.reader("default", retry=stowq.Retry(), lease=600, lends=True).recv(0)._loan
        )
    with stowq.pure.Queue(tmp_path) as queue:
        assert queue.stats().in_flight == 1
        with pytest.raises(stowq.Unsupported, match="lent messages"):
            queue.reader()
    with stowq.Queue(tmp_path) as queue:
        assert queue._inner.settle_loans("default", [loan], "ack", stowq.Retry(), "continue") == []
