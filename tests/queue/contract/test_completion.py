from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.queues import counts, drain, fill, take, values_of
from rig.waiting import DEADLINE
from stowq import Item


@pytest.mark.twins
def test_a_complete_queue_takes_no_write_until_it_is_reopened(queue, reader):
    queue.append("appended")
    queue.complete()
    assert queue.completed
    for write in (queue.enqueue, queue.append, lambda value: fill(queue, [value])):
        with pytest.raises(stowq.Closed, match="complete"):
            write("refused")
    assert take(reader).value == "appended"
    queue.reopen()
    queue.enqueue("again")
    assert (take(reader).value, queue.completed) == ("again", False)


def test_it_is_stored(open_queue):
    with open_queue() as queue:
        queue.complete()
    with pytest.raises(stowq.Closed, match="complete"):
        open_queue().enqueue(1)


def test_iteration_and_consume_end_with_the_last_message(open_queue):
    queue = open_queue(groups=["loop", "consume"])
    fill(queue, [0, Item(2, delay=0.05), 1])
    queue.complete()
    looped, consumed = [], []
    for message in queue.reader("loop"):
        with message:
            looped.append(message.value)
    queue.reader("consume").consume(lambda message: consumed.append(message.value))
    assert sorted(looped) == sorted(consumed) == [0, 1, 2]


async def test_async_iteration_ends_too(queue, reader):
    fill(queue, range(3))
    await queue.complete_async()
    values = []
    async for message in reader:
        async with message:
            values.append(message.value)
    assert values == [0, 1, 2]


@pytest.mark.twins
def test_a_receive_waits_for_what_another_reader_holds(queue, reader):
    queue.enqueue("last")
    held = take(queue.reader())
    queue.complete()
    assert reader.try_recv() is None
    held.release()
    held = take(reader)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(queue.reader().recv, DEADLINE)
        held.ack()
        with pytest.raises(stowq.Closed, match="complete"):
            waiting.result()


def test_it_ends_a_reader_that_already_waits(queue, reader):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(reader.recv, DEADLINE)
        queue.complete()
        with pytest.raises(stowq.Closed):
            waiting.result()
    assert not reader.closed


def test_a_dead_letter_does_not_keep_it_open_but_can_be_retried(queue, reader):
    queue.enqueue("bad")
    queue.complete()
    take(reader).reject()
    assert list(reader) == []
    queue.retry_dead()
    assert take(reader).value == "bad"


def test_a_following_replay_ends(queue):
    fill(queue, range(2))
    with ThreadPoolExecutor() as threads:
        following = threads.submit(list, queue.replay(follow=True))
        queue.enqueue(2)
        queue.complete()
        assert values_of(following.result(DEADLINE)) == [0, 1, 2]


@pytest.mark.twins
def test_commit_gives_the_positions_of_what_was_appended(open_queue):
    queue = open_queue(write_buffer=200)
    original = queue.enqueue("first", dedup_id="id")
    for n in range(40):
        queue.append(n)
    queue.append("repeat", dedup_id="id")
    positions = list(queue.commit())
    assert positions == [*(record.position for record in queue.replay(original + 1)), original]
    assert list(queue.commit()) == []


def test_floor_next_and_tip(queue, reader):
    def places():
        stats = queue.stats()
        return stats.floor, stats.next, stats.tip

    first, second, third = fill(queue, range(3))
    assert places() == (first, first, third + 1)
    held = take(reader)
    take(reader).ack()
    assert places() == (first, third, third + 1)
    held.ack()
    assert (drain(reader), counts(queue)) == ([2], {})
    assert places() == (third + 1,) * 3
    assert queue.enqueue(3) == third + 1 > second
