from datetime import UTC, datetime, timedelta

import pytest

from rig.queues import counts, drain, fill, take
from rig.waiting import eventually
from stowq import Item

LONG_AGO = datetime(2001, 1, 1, tzinfo=UTC)


@pytest.mark.twins
def test_an_expired_message_is_never_delivered_and_is_counted(queue, reader):
    queue.enqueue("late", expires=LONG_AGO)
    queue.enqueue("in time", expires=3600)
    queue.enqueue("at once", expires=0)
    assert drain(reader) == ["in time"]
    stats = queue.stats()
    assert (stats.expired, stats.acked, stats.dropped, counts(queue)) == (2, 1, 0, {})


def test_it_is_counted_with_no_reader(queue):
    fill(queue, ["plain", Item("soon", expires=timedelta(milliseconds=50)), "plain"])
    eventually(lambda: queue.stats().expired == 1)
    assert counts(queue) == {"ready": 2}


def test_a_record_says_when_it_expires(queue, reader):
    moment = datetime(2200, 1, 1, 0, 0, 0, 17, tzinfo=UTC)
    fill(queue, [Item(1, expires=moment), 2])
    assert [take(reader).expires, take(reader).expires] == [moment, None]


def test_a_delay_can_outlast_it(queue, reader):
    queue.enqueue("never", delay=3600, expires=0.05)
    assert reader.try_recv() is None
    eventually(lambda: queue.stats().expired == 1)
    assert counts(queue) == {}


def test_the_rest_of_its_key_goes_on(queue, reader):
    fill(queue, [Item(0, key="k"), Item(1, key="k", expires=0), Item(2, key="k")])
    assert drain(reader) == [0, 2]


def test_it_gives_its_room_back(open_queue):
    queue = open_queue(max_items=1, overflow="reject")
    queue.enqueue("late", expires=0)
    queue.enqueue("next")
    assert drain(queue.reader()) == ["next"]


@pytest.mark.parametrize(
    ("expires", "error"), [(-1, ValueError), (datetime(2200, 1, 1), ValueError), ("1h", TypeError)]
)
def test_a_bad_expiry_stores_nothing(queue, expires, error):
    with pytest.raises(error, match="expires"):
        queue.enqueue("x", expires=expires)
    assert counts(queue) == {}
