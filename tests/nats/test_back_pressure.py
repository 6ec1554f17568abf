"""A server that has more writes than it will buffer refuses some, with 429."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig import jetstream
from rig.queues import counts, drain, fill, values_of
from rig.waiting import DEADLINE
from stowq import Item, Retry
from stowq.nats._client.connection import Connection

COUNT = 200


@pytest.fixture
def busy(own_server):
    """A server that buffers next to nothing. The test must make it refuse."""
    jetstream.require((2, 11))
    server = own_server(limits="max_buffered_msgs: 2")
    yield server
    assert "Dropping messages" in server.process.stderr


@pytest.mark.parametrize("with_ids", [False, True])
def test_every_producers_messages_are_stored_once_and_in_order(busy, opened, with_ids):
    queues = [opened(f"{busy.url}/jobs") for _ in range(3)]

    def produce(who):
        items = [Item([who, n], dedup_id=f"{who} {n}" if with_ids else None) for n in range(COUNT)]
        return fill(queues[who], items)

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


@pytest.mark.parametrize("with_ids", [False, True])
def test_no_message_overtakes_one_that_was_turned_away(queue, monkeypatch, with_ids):
    jetstream.require((2, 12))
    ask, skipped = Connection.request_once, []

    async def skip_one(connection, requests):
        if skipped or len(requests) < 20:
            return await ask(connection, requests)
        skipped.append(requests[5])
        replies = await ask(connection, [*requests[:5], *requests[6:]])
        return [*replies[:5], None, *replies[5:]]

    monkeypatch.setattr(Connection, "request_once", skip_one)
    fill(queue, [Item(n, dedup_id=str(n) if with_ids else None) for n in range(80)])
    assert skipped
    assert [(each.value, each.headers) for each in queue.replay()] == [(n, {}) for n in range(80)]


def test_repeats_within_a_long_batch_get_their_first_positions(queue):
    early = {n: queue.enqueue(n, dedup_id=str(n)) for n in (3, 40)}
    sent = [*range(60), 5, 59, *range(60, 80)]
    positions = fill(queue, [Item(n, dedup_id=str(n)) for n in sent])
    assert values_of(queue.replay()) == [*early, *(n for n in range(80) if n not in early)]
    stored = {record.position: record.value for record in queue.replay()}
    assert [stored[at] for at in positions] == sent


@pytest.mark.parametrize(("with_ids", "size"), [(False, 19_890), (True, 19_905)])
def test_a_long_batch_may_hold_a_message_of_the_largest_size(
    own_server, opened, caplog, with_ids, size
):
    queue = opened(f"{own_server('max_payload: 20000').url}/jobs")
    sent = [*[b"small"] * 80, bytes(size)]
    fill(queue, [Item(each, dedup_id=str(n) if with_ids else None) for n, each in enumerate(sent)])
    assert values_of(queue.replay()) == sent
    assert "lost the connection" not in caplog.text
