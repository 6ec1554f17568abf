"""A consumer's `on_assign` and `on_revoke`."""

import asyncio
import threading

import pytest

import stowq
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually, eventually_async


def receive_until(consumer, condition):
    eventually(lambda: consumer.try_recv() is None and condition())


def test_on_assign_runs_in_the_receiving_call_and_can_seek_before_the_first_event(topic):
    receipts, calls = publish(topic, "abc"), []

    def assigned(partitions):
        calls.append((partitions, threading.current_thread()))
        consumer.seek(receipts[2].offset, partition=partitions[0])

    consumer = topic.consumer("g", on_assign=assigned)
    assert calls == []
    assert consumer.recv_many(9, timeout=DEADLINE).values == ["c"]
    assert_nothing_comes(consumer)
    assert calls == [([0], threading.current_thread())]


def test_on_revoke_can_commit_before_the_partition_moves(bus):
    topic, revoked = bus.topic("t", partitions=2), []

    def commit(consumer, partitions):
        revoked.append((partitions, new.assignment))
        consumer.commit()

    old = bus.consumer("t", "g", auto_commit=False, on_revoke=commit)
    publish(topic, "ab", partition=1)
    receive_values(old, 2)
    assert_nothing_comes(old)
    new = topic.consumer("g")
    assert new.assignment == []
    receive_until(old, lambda: revoked)
    assert revoked == [([("t", 1)], [])]
    topic.publish("c", partition=1)
    assert receive(new).value == "c"


def test_a_waiting_call_hears_of_each_change_once(bus, threads):
    topic, calls = bus.topic("t", partitions=2), []
    consumer = topic.consumer(
        "g",
        on_assign=lambda partitions: calls.append(("+", partitions)),
        on_revoke=lambda partitions: calls.append(("-", partitions)),
    )
    waiting = threads.submit(list, consumer)
    eventually(lambda: calls)
    with topic.consumer("g") as other:
        eventually(lambda: other.assignment == [1])
    eventually(lambda: len(calls) == 3)
    consumer.close()
    assert waiting.result(DEADLINE) == []
    eventually(lambda: len(calls) == 4)
    assert calls == [("+", [0, 1]), ("-", [1]), ("+", [1]), ("-", [0, 1])]


def test_on_revoke_waits_for_what_another_thread_has_in_hand(bus, threads):
    topic, revoked = bus.topic("t", partitions=2), []
    taken, finish = threading.Event(), threading.Event()
    old = topic.consumer("g", on_revoke=revoked.append)
    topic.publish("a", partition=1)
    threads.submit(lambda: (receive(old), taken.set(), finish.wait(DEADLINE)))
    assert taken.wait(DEADLINE)
    new = topic.consumer("g")
    assert_nothing_comes(old)
    assert revoked == []
    finish.set()
    receive_until(old, lambda: new.assignment == [1])
    assert revoked == [[1]]


def test_no_event_is_handed_out_while_a_callback_runs(topic, threads):
    topic.publish("a")
    during = []

    def assigned(partitions):
        during.append(threads.submit(consumer.recv, 0.05).result(DEADLINE))
        with pytest.raises(RuntimeError, match="their own consumer"):
            consumer.recv()

    consumer = topic.consumer("g", on_assign=assigned)
    assert (receive(consumer).value, during) == ("a", [None])


def test_a_revoked_partition_that_comes_back_starts_from_its_committed_offset(bus):
    topic, assigned = bus.topic("t", partitions=2), []

    def undo_the_rebalance(partitions):
        new.close()
        eventually(lambda: old.assignment == [0, 1])

    old = topic.consumer(
        "g", auto_commit=False, on_assign=assigned.append, on_revoke=undo_the_rebalance
    )
    topic.publish("a", partition=1)
    receive(old)
    new = topic.consumer("g")
    assert receive(old).value == "a"
    assert assigned == [[0, 1], [1]]


def test_a_failed_on_assign_raises_and_is_called_again(topic):
    topic.publish("a")
    outcomes = [0, 1]
    consumer = topic.consumer("g", on_assign=lambda partitions: 1 / outcomes.pop(0))
    with pytest.raises(ZeroDivisionError):
        consumer.recv(DEADLINE)
    assert (receive(consumer).value, outcomes) == ("a", [])


def test_a_failed_on_revoke_raises_and_the_partition_moves(bus):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g", on_revoke=lambda partitions: 1 / 0)
    assert_nothing_comes(old)
    new = topic.consumer("g")
    with pytest.raises(ZeroDivisionError):
        old.recv(DEADLINE)
    eventually(lambda: new.assignment == [1])
    with pytest.raises(ZeroDivisionError):
        old.close()
    eventually(lambda: new.assignment == [0, 1])


@pytest.mark.parametrize(("ending", "lag"), [("block", 0), ("close", 1), ("error", 1)])
def test_on_revoke_commits_the_event_in_hand_only_at_the_clean_end_of_a_block(topic, ending, lag):
    publish(topic, "ab")
    consumer = topic.consumer("g", auto_commit=False, on_revoke=lambda it, _: it.commit())
    receive_values(consumer, 2)
    if ending == "close":
        consumer.close()
    elif ending == "error":
        with pytest.raises(KeyError), consumer:
            raise KeyError
    with consumer:
        pass
    assert topic.stats().lag == {"g": lag}
    topic.remove_group("g")


def test_a_callback_may_close_its_consumer(topic):
    revoked = []
    topic.publish("a")
    consumer = topic.consumer("g", on_assign=lambda it, _: it.close(), on_revoke=revoked.append)
    assert (list(consumer), revoked) == ([], [[0]])
    assert receive(topic.consumer("g")).value == "a"


@pytest.mark.anyio
async def test_async_callbacks_are_awaited_and_a_cancelled_one_is_called_again(topic):
    publish(topic, "ab")
    assigned = []

    async def assign(partitions):
        assigned.append(partitions)
        await asyncio.sleep(DEADLINE if len(assigned) == 1 else 0)

    async def revoke(partitions):
        await consumer.commit_async()

    options = {"auto_commit": False, "on_assign": assign, "on_revoke": revoke}
    async with topic.consumer("g", **options) as consumer:
        first = asyncio.ensure_future(consumer.recv_async())
        await eventually_async(lambda: assigned)
        first.cancel()
        assert (await consumer.recv_async(DEADLINE)).value == "a"
    assert (assigned, topic.stats().lag) == ([[0], [0]], {"g": 1})


@pytest.mark.anyio
async def test_a_plain_close_on_a_loop_leaves_an_async_on_revoke_to_a_task(topic):
    publish(topic, "ab")

    async def revoke(consumer, partitions):
        await asyncio.sleep(0.01)
        await consumer.commit_async()

    async with topic.consumer("g", auto_commit=False, on_revoke=revoke) as consumer:
        async for event in consumer:
            if event.value == "b":
                consumer.close()
    assert topic.stats().lag == {"g": 1}
    topic.remove_group("g")


def test_a_callback_that_cannot_be_called_is_refused_before_joining(topic):
    for callback in ("text", lambda: None):
        with pytest.raises(TypeError, match=r"on_assign must|must be a function"):
            topic.consumer("g", on_assign=callback)
    assert topic.groups == []


def test_a_consumer_refuses_calls_once_on_revoke_has_seen_it_out(topic):
    consumer = topic.consumer("g", on_revoke=print)
    consumer.close()
    with pytest.raises(stowq.Closed):
        consumer.commit()
