"""One consumer among several threads or tasks, and commits that a rebalance has overtaken."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue

import anyio.to_thread
import pytest

import stowq
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def new_thread():
    """Makes live threads, each as a function that runs a call on it and returns the result."""

    def serve(calls, results):
        for call, args in iter(calls.get, None):
            try:
                results.put((call(*args), None))
            except Exception as error:
                results.put((None, error))

    def start():
        calls, results = SimpleQueue(), SimpleQueue()
        threading.Thread(target=serve, args=[calls, results], daemon=True).start()
        ending.callback(calls.put, None)

        def run(call, *args):
            calls.put((call, args))
            result, error = results.get(timeout=2 * DEADLINE)
            if error:
                raise error
            return result

        return run

    with ExitStack() as ending:
        yield start


def left_after(consumer, topic):
    """What the group gets again if `consumer` ends here."""
    consumer.close()
    with topic.consumer("g", auto_commit=False) as heir:
        return receive_values(heir, topic.stats().lag["g"])


def receive_batch(consumer, count):
    batch = consumer.recv_many(count, timeout=DEADLINE)
    assert len(batch) == count
    return batch


def test_a_thread_commits_its_own_events_and_not_what_another_has_in_hand(topic, new_thread):
    publish(topic, range(8))
    consumer, other = topic.consumer("g"), new_thread()
    assert other(receive_values, consumer, 3) == [0, 1, 2]
    assert receive_values(consumer, 3) == [3, 4, 5]
    assert left_after(consumer, topic) == [2, 5, 6, 7]


def test_what_was_passed_over_is_committed_at_its_own_threads_next_call(topic, new_thread):
    publish(topic, range(6))
    consumer, other = topic.consumer("g"), new_thread()
    other(receive_batch, consumer, 2)
    receive_batch(consumer, 2)
    receive_values(consumer, 2)
    assert_nothing_comes(consumer)
    assert topic.stats().lag == {"g": 2}
    other(assert_nothing_comes, consumer)
    assert topic.stats().lag == {"g": 0}


@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("by_event", [True, False])
def test_a_commit_leaves_out_what_another_thread_has_in_hand(
    topic, new_thread, auto_commit, by_event
):
    publish(topic, "abcd")
    consumer, other = topic.consumer("g", auto_commit=auto_commit), new_thread()
    other(receive_values, consumer, 2)
    event = receive(consumer)
    consumer.commit(event if by_event else None)
    assert left_after(consumer, topic) == ["b", "d"]


def test_an_event_that_is_passed_to_another_thread_can_be_committed_there(topic, new_thread):
    publish(topic, "abcd")
    consumer = topic.consumer("g", auto_commit=False)
    batch = new_thread()(receive_batch, consumer, 3)
    consumer.commit(batch[1])
    assert left_after(consumer, topic) == ["c", "d"]


def test_a_partition_stays_while_any_thread_has_its_event_in_hand(bus, new_thread):
    topic = bus.topic("t", partitions=2)
    publish(topic, "abc", partition=1)
    old, other = topic.consumer("g"), new_thread()
    other(receive, old)
    receive(old)
    new = topic.consumer("g")
    assert_nothing_comes(old)
    assert_nothing_comes(new)
    assert old.assignment == [0, 1]
    other(assert_nothing_comes, old)
    assert receive(new).value == "c"


def test_after_a_seek_a_thread_commits_nothing_that_another_has_received_again(topic, new_thread):
    publish(topic, "ab")
    consumer, other = topic.consumer("g"), new_thread()
    before = other(receive, consumer)
    consumer.seek("earliest")
    assert receive(consumer).value == "a"
    with pytest.raises(stowq.LeaseLost):
        other(consumer.commit, before)
    assert other(receive, consumer).value == "b"
    assert left_after(consumer, topic) == ["a", "b"]


def in_a_thread_that_ends(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


def in_a_task_that_fails(call):
    async def fail():
        call()
        raise LookupError

    with suppress(LookupError):
        asyncio.run(fail())


def in_a_job_that_fails(call):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (call(), 1 / 0))


@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("run", [in_a_thread_that_ends, in_a_task_that_fails, in_a_job_that_fails])
def test_what_an_ended_thread_or_a_failed_task_had_in_hand_comes_again(topic, run, auto_commit):
    publish(topic, "abcd")
    consumer = topic.consumer("g", auto_commit=auto_commit)
    run(lambda: receive_values(consumer, 3))
    consumer.commit()
    assert receive_values(consumer, 2) == ["c", "d"]
    consumer.commit()
    assert topic.stats().lag == {"g": 0}


@pytest.mark.parametrize("waiter", ["thread", "member"])
def test_one_that_waits_gets_the_event_of_a_thread_that_ends(bus, threads, waiter):
    topic = bus.topic("t", partitions=2)
    topic.publish("a", partition=1)
    consumer, waiting = topic.consumer("g"), []

    def work():
        receive(consumer)
        heir = consumer if waiter == "thread" else topic.consumer("g")
        waiting.append(threads.submit(receive, heir))

    in_a_thread_that_ends(work)
    assert waiting[0].result(DEADLINE).value == "a"


def test_an_event_can_still_be_committed_after_the_thread_that_received_it_has_ended(topic):
    publish(topic, "ab")
    consumer, events = topic.consumer("g", auto_commit=False), []
    in_a_thread_that_ends(lambda: events.append(receive(consumer)))
    consumer.commit(events[0])
    assert receive(consumer).value == "b"


async def in_a_coroutine(consumer):
    return await consumer.recv_async(DEADLINE)


DIRECT = {
    "await": lambda consumer: consumer.recv_async(DEADLINE),
    "wait_for": lambda consumer: asyncio.wait_for(consumer.recv_async(), DEADLINE),
    "anext": lambda consumer: asyncio.wait_for(anext(consumer), DEADLINE),
    "create_task": lambda consumer: asyncio.create_task(consumer.recv_async(DEADLINE)),
    "to_thread": lambda consumer: asyncio.to_thread(consumer.recv, DEADLINE),
    "executor": lambda c: asyncio.get_running_loop().run_in_executor(None, c.recv, DEADLINE),
    "anyio": lambda consumer: anyio.to_thread.run_sync(consumer.recv, DEADLINE),
}
WRAPPED = {
    "wrapped wait_for": lambda consumer: asyncio.wait_for(in_a_coroutine(consumer), DEADLINE),
    "wrapped to_thread": lambda consumer: asyncio.to_thread(receive, consumer),
    "wrapped anyio": lambda consumer: anyio.to_thread.run_sync(receive, consumer),
}


@pytest.mark.anyio
@pytest.mark.parametrize("way", DIRECT)
async def test_a_task_does_not_commit_what_another_has_in_hand(topic, way):
    publish(topic, range(5))
    consumer, has_one = topic.consumer("g"), asyncio.Event()

    async def slow():
        await DIRECT[way](consumer)
        has_one.set()
        await asyncio.Future()

    task = asyncio.create_task(slow())
    await asyncio.wait_for(has_one.wait(), DEADLINE)
    assert [(await DIRECT[way](consumer)).value for _ in range(3)] == [1, 2, 3]
    await consumer.commit_async()
    assert left_after(consumer, topic) == [0, 4]
    task.cancel()


class NewThreadEachTime(ThreadPoolExecutor):
    def __init__(self):
        super().__init__()
        self._pools = []

    def submit(self, *args):
        self._pools.append(ThreadPoolExecutor(1))
        return self._pools[-1].submit(*args)


@pytest.mark.anyio
@pytest.mark.parametrize("way", DIRECT | WRAPPED)
async def test_one_loop_commits_as_it_goes_whatever_makes_its_calls(topic, way):
    asyncio.get_running_loop().set_default_executor(NewThreadEachTime())
    publish(topic, range(5))
    consumer = topic.consumer("g")
    for value in range(5):
        assert (await (DIRECT | WRAPPED)[way](consumer)).value == value
        assert topic.stats().lag == {"g": 5 - value}
    await asyncio.to_thread(consumer.commit)
    assert topic.stats().lag == {"g": 0}


@pytest.mark.anyio
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_an_event_that_a_thread_takes_for_a_task_that_gave_up_comes_again(topic, is_wrapped):
    consumer, loop = topic.consumer("g"), asyncio.get_running_loop()
    recv, has_begun = partial(receive, consumer) if is_wrapped else consumer.recv, asyncio.Event()

    def wait():
        loop.call_soon_threadsafe(has_begun.set)
        recv()

    with ThreadPoolExecutor(1) as pool:
        waiting = loop.run_in_executor(pool, wait)
        await has_begun.wait()
        waiting.cancel()  # as `wait_for` does at its timeout
        publish(topic, "ab")
    assert receive_values(consumer, 2) == ["a", "b"]


@pytest.mark.anyio
@pytest.mark.parametrize("run", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_an_event_that_reaches_a_task_together_with_its_timeout_comes_again(topic, run):
    consumer, loop = topic.consumer("g"), asyncio.get_running_loop()
    publish(topic, "ab")
    recv, has_begun = consumer.recv, asyncio.Event()

    def wait():
        loop.call_soon_threadsafe(has_begun.set)
        assert may_go.wait(DEADLINE)
        return recv(DEADLINE)

    may_go = threading.Event()
    task = asyncio.create_task(run(wait))
    await has_begun.wait()
    # The future that the task waits for gets its result, and then the task is cancelled.
    awaited = task._fut_waiter
    may_go.set()
    while not awaited.done():
        await asyncio.sleep(0)
    assert task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert receive_values(consumer, 2) == ["a", "b"]


@pytest.mark.anyio
async def test_receives_that_are_begun_together_do_not_commit_each_others_events(topic):
    publish(topic, "abc")
    consumer = topic.consumer("g")
    await asyncio.gather(consumer.recv_async(DEADLINE), consumer.recv_async(DEADLINE))
    assert topic.stats().lag == {"g": 3}
    await consumer.recv_async(DEADLINE)
    assert topic.stats().lag == {"g": 1}


def test_busy_threads_commit_everything_and_nothing_early(bus, threads):
    topic = bus.topic("t", partitions=2)
    topic.publish_many(range(120), atomic=False)
    consumer, handled = topic.consumer("g"), []

    def work():
        for event in consumer:
            assert topic.stats().groups["g"].offsets[event.partition] <= event.offset
            handled.append(event.value)

    workers = [threads.submit(work) for _ in range(4)]
    eventually(lambda: any(w.done() for w in workers) or topic.stats().lag == {"g": 0})
    consumer.close()
    for worker in workers:
        worker.result(DEADLINE)
    assert sorted(handled) == list(range(120))


def test_a_commit_after_a_rebalance_commits_what_stays_and_reports_what_went(bus):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g", auto_commit=False)
    publish(topic, "ab", partition=0)
    publish(topic, "cd", partition=1)
    receive_values(old, 4)
    assert_nothing_comes(old)
    new = topic.consumer("g", auto_commit=False)
    assert receive_values(new, 2) == ["c", "d"]
    with pytest.raises(stowq.LeaseLost, match=r"partitions \[1\] of topic 't'"):
        old.commit()
    assert topic.stats().groups["g"].lags == {0: 0, 1: 2}
    topic.publish("e", partition=0)
    receive(old)
    old.commit()
    assert topic.stats().groups["g"].lags == {0: 0, 1: 2}


@pytest.mark.parametrize("by_event", [True, False])
def test_a_rebalance_that_takes_nothing_uncommitted_fails_no_commit(bus, by_event):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g", auto_commit=False)
    topic.publish("a", partition=1)
    event = receive(old)
    assert_nothing_comes(old)
    old.commit(event if by_event else None)
    new = topic.consumer("g")
    eventually(lambda: new.assignment == [1])
    old.commit()
    assert_nothing_comes(new)
