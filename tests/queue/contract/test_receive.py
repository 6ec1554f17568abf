import select
import time
from datetime import timedelta

import pytest

from rig.queues import counts, fill, take, take_several, values_of
from rig.waiting import DEADLINE

pytestmark = pytest.mark.twins


def test_an_empty_queue_gives_nothing_at_once(reader):
    assert reader.try_recv() is None
    assert reader.recv(timeout=0) is None
    batch = reader.recv_many(10, timeout=0)
    assert (len(batch), bool(batch), list(batch), list(batch.values)) == (0, False, [], [])


@pytest.mark.parametrize("timeout", [0.03, timedelta(milliseconds=30)], ids=["seconds", "delta"])
def test_a_timeout_is_waited_out(reader, timeout):
    start = time.monotonic()
    assert reader.recv(timeout) is None
    assert not reader.recv_many(5, timeout=timeout)
    assert time.monotonic() - start >= 0.055


def test_a_zero_timeout_still_takes_what_is_ready(queue, reader):
    fill(queue, [1, 2, 3])
    assert reader.recv(timeout=0).value == 1
    assert reader.try_recv().value == 2
    assert list(reader.recv_many(5, timeout=0).values) == [3]


def test_a_waiting_reader_gets_a_later_message(queue, reader, in_thread):
    waiting = in_thread(reader.recv)
    assert waiting.keeps_waiting()
    queue.enqueue("late")
    assert waiting.result().value == "late"


def test_a_waiting_reader_gets_a_released_message(queue, reader, in_thread):
    queue.enqueue("shared")
    held = take(reader)
    waiting = in_thread(queue.reader().recv)
    assert waiting.keeps_waiting()
    held.release()
    assert waiting.result().value == "shared"


def test_one_batch_wakes_as_many_readers_as_it_feeds(queue, in_thread):
    waiting = [in_thread(queue.reader().recv) for _ in range(4)]
    assert waiting[-1].keeps_waiting()
    fill(queue, range(4))
    assert sorted(call.result().value for call in waiting) == [0, 1, 2, 3]


def test_threads_sharing_a_reader_get_each_message_once(queue, reader, in_thread):
    def work():
        values = []
        for _ in range(50):
            with take(reader) as message:
                values.append(message.value)
        return values

    workers = [in_thread(work) for _ in range(4)]
    fill(queue, range(200))
    assert sorted(value for call in workers for value in call.result()) == list(range(200))


def test_a_held_message_goes_to_nobody_else(queue, reader):
    fill(queue, ["first", "second"])
    first, second = take(reader), take(queue.reader())
    assert values_of([first, second]) == ["first", "second"]
    assert reader.try_recv() is None
    assert counts(queue) == {"in_flight": 2}


def test_iteration_yields_messages_and_leaves_settling_to_the_caller(queue, reader):
    fill(queue, range(3))
    seen = []
    for message in reader:
        seen.append(message)
        if len(seen) == 3:
            break
    assert values_of(seen) == [0, 1, 2]
    assert counts(queue) == {"in_flight": 3}


def test_recv_many_takes_at_most_max_items(queue, reader):
    fill(queue, range(7))
    batches = [reader.recv_many(3) for _ in range(3)]
    assert [list(batch.values) for batch in batches] == [[0, 1, 2], [3, 4, 5], [6]]


def test_recv_many_stops_at_max_bytes(queue, reader):
    fill(queue, [bytes(400)] * 5)
    batch = reader.recv_many(10, max_bytes="1KB")
    assert len(batch) == 2
    assert counts(queue) == {"ready": 3, "in_flight": 2}


def test_a_message_larger_than_max_bytes_comes_alone(queue, reader):
    fill(queue, [bytes(400), b"small"])
    assert list(reader.recv_many(10, max_bytes=10).values) == [bytes(400)]


def test_linger_waits_for_a_full_batch_and_no_longer(queue, reader, in_thread):
    queue.enqueue(1)
    waiting = in_thread(reader.recv_many, 3, linger=3600)
    assert waiting.keeps_waiting()
    queue.enqueue(2)
    queue.enqueue(3)
    assert list(waiting.result().values) == [1, 2, 3]


def test_linger_ends_with_a_partial_batch(queue, reader):
    queue.enqueue(1)
    start = time.monotonic()
    assert list(reader.recv_many(3, linger=0.05).values) == [1]
    assert time.monotonic() - start >= 0.045


def test_linger_ends_at_the_timeout(queue, reader, in_thread):
    queue.enqueue(1)
    waiting = in_thread(reader.recv_many, 3, linger=3600, timeout=0.5)
    assert list(waiting.result().values) == [1]


def test_linger_does_not_lengthen_an_empty_wait(reader):
    assert not reader.recv_many(3, linger=3600, timeout=0.01)


def readable(reader, timeout=DEADLINE):
    return bool(select.select([reader], [], [], timeout)[0])


def by_select(reader):
    while (message := reader.try_recv()) is None:
        assert readable(reader)
    return message


def test_fileno_turns_readable_for_each_new_message(queue, reader):
    for n in range(3):
        reader.fileno()
        assert reader.try_recv() is None
        queue.enqueue(n)
        assert readable(reader)
        with by_select(reader) as message:
            assert message.value == n


def test_fileno_is_readable_for_a_message_that_came_before_it(queue, reader):
    fill(queue, [1, 2])
    for value in (1, 2):
        assert readable(reader)
        assert by_select(reader).value == value


def test_fileno_goes_quiet_when_there_is_nothing_to_take(queue, reader):
    reader.fileno()
    queue.enqueue(1)
    by_select(reader).ack()
    assert any(reader.try_recv() is None and not readable(reader, 0) for _ in range(5))


def test_fileno_turns_readable_for_a_due_delay(queue, reader):
    reader.fileno()
    queue.enqueue("due", delay=0.05)
    assert by_select(reader).value == "due"


def test_fileno_turns_readable_for_an_ended_lease(queue, reader):
    queue.enqueue("leased")
    held = take_several(queue.reader(lease=0.05), 1)
    assert by_select(reader).position == held[0].position


@pytest.mark.parametrize("timeout", [float("inf"), 1e300, timedelta.max], ids=str)
def test_an_endless_timeout_is_no_timeout(queue, reader, timeout):
    queue.enqueue(1, timeout=timeout)
    assert reader.recv(timeout).value == 1
