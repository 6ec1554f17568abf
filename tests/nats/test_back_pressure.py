"""A server that has more writes than it will buffer refuses some, with 429."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig import jetstream
from rig.queues import counts, drain, fill, values_of
from rig.waiting import DEADLINE
from stowq import Item, Retry

COUNT = 200


@pytest.fixture
def busy(own_server):
    """A server that buffers next to nothing. The test must make it refuse."""
    jetstream.require((2, 11))
    server = own_server(limits="max_buffered_msgs: 2")
    yield server
    assert "Dropping messages" in server.process.stderr


def test_every_producers_messages_are_stored_once_and_in_order(busy, opened):
    queues = [opened(f"{busy.url}/jobs") for _ in range(3)]

    def produce(who):
        return fill(queues[who], [[who, n] for n in range(COUNT)])

    with ThreadPoolExecutor(3) as threads:
        positions = list(threads.map(produce, range(3)))
    stored = {record.position: record.value for record in queues[0].replay()}
    assert len(stored) == 3 * COUNT
    for who, own in enumerate(positions):
        assert own == sorted(own)
        assert [stored[at] for at in own] == [[who, n] for n in range(COUNT)]


def test_a_commit_waits_too(busy, opened):
    queue = opened(f"{busy.url}/jobs")
    for n in range(COUNT):
        queue.append(n)
    queue.commit()
    assert values_of(queue.replay()) == list(range(COUNT))


def test_failures_and_dead_letters_are_all_recorded_and_retried_in_order(busy, opened):
    queue = opened(f"{busy.url}/jobs")
    for n in range(COUNT):
        queue.enqueue(n)
    reader = queue.reader(retry=Retry(attempts=1))
    reader.recv_many(COUNT, linger=DEADLINE).nack("no good")
    assert counts(queue) == {"dead": COUNT}
    assert queue.retry_dead() == COUNT
    assert drain(reader) == list(range(COUNT))


def test_a_topic_keeps_its_order(busy):
    with stowq.Bus(f"{busy.url}/bus") as bus:
        topic = bus.topic("orders")
        topic.publish_many([Item(n, key=f"k{n % 70}") for n in range(COUNT)], atomic=False)
        assert values_of(topic.replay()) == list(range(COUNT))


def test_repeats_within_a_long_batch_get_their_first_positions(queue):
    early = {n: queue.enqueue(n, dedup_id=str(n)) for n in (3, 40)}
    sent = [*range(60), 5, 59, *range(60, 80)]
    positions = fill(queue, [Item(n, dedup_id=str(n)) for n in sent])
    assert values_of(queue.replay()) == [*early, *(n for n in range(80) if n not in early)]
    stored = {record.position: record.value for record in queue.replay()}
    assert [stored[at] for at in positions] == sent


def test_a_long_batch_may_hold_a_message_of_the_largest_size(own_server, opened):
    queue = opened(f"{own_server('max_payload: 20000').url}/jobs")
    sent = [*[b"small"] * 10, bytes(19_890), *[b"small"] * 10]
    fill(queue, sent)
    assert values_of(queue.replay()) == sent
