"""What the `_async` twins promise beyond the contract: races, threads and loops."""

import asyncio
import os
import random
import threading
from contextlib import suppress

import pytest

import stowq
from rig import tracing
from rig.queues import counts, drain
from rig.waiting import DEADLINE


def threads():
    return len(os.listdir("/proc/self/task"))


async def test_a_timeout_that_races_the_message_loses_and_charges_nothing(open_queue):
    queue = open_queue(durability="process")
    loop, chance = asyncio.get_running_loop(), random.Random(0)
    outcomes = {"received": 0, "timed out": 0}

    async def race(reader, rounds):
        seen = []
        for n in rounds:
            loop.call_later(chance.random() / 500, queue.enqueue, n)
            try:
                message = await asyncio.wait_for(reader.recv_async(), chance.random() / 500)
                outcomes["received"] += 1
            except TimeoutError:
                message = await reader.recv_async(DEADLINE)
                outcomes["timed out"] += 1
            seen.append((message.value, message.attempt))
            message.ack()
        return seen

    runs = await asyncio.gather(*(race(queue.reader(), range(n, 10_000, 4)) for n in range(4)))
    assert sorted(each for run in runs for each in run) == [(n, 1) for n in range(10_000)]
    assert counts(queue) == {}
    assert all(outcomes.values())


@pytest.mark.linux
async def test_waiting_calls_take_no_thread_each_and_leave_none_when_cancelled(open_queue):
    queue = open_queue(max_items=1, groups=["default", "idle"])
    queue.pause("idle")
    reader = queue.reader("idle")
    await queue.enqueue_async("first")
    before = threads()
    calls = [call() for call in (reader.recv_async, lambda: queue.enqueue_async(0)) * 100]
    tasks = [asyncio.ensure_future(call) for call in calls]
    done, _ = await asyncio.wait(tasks, timeout=0.1)
    assert not done
    # Upkeep's threads come and go, and a loop's pool has a few.
    assert threads() < before + len(tasks) / 4
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await queue.commit_async()  # A try that was under way must end while there is still no room.
    queue.configure(max_items=None)
    queue.resume("idle")
    await queue.enqueue_async("last")
    assert drain(queue.reader("idle")) == ["first", "last"]


async def echo(queue, reader, value):
    receive = asyncio.ensure_future(reader.recv_async(DEADLINE))
    await asyncio.sleep(0)
    await queue.enqueue_async(value)
    with await receive as message:
        return message.value


async def test_a_write_that_fits_passes_many_that_wait_for_room(open_queue):
    queue = open_queue(max_items=3, durability="process")
    queue.enqueue_many(["a", "b"])
    pairs = asyncio.gather(*(queue.enqueue_many_async([n, n]) for n in range(200)))
    await asyncio.sleep(0)
    await asyncio.wait_for(queue.commit_async(), DEADLINE)  # It ends once they have all been tried.
    await asyncio.wait_for(queue.enqueue_async("c"), DEADLINE)
    with pytest.raises(stowq.Full):
        await queue.enqueue_async("hasty", timeout=0.01)
    reader = queue.reader()
    received = []
    for _ in range(403):
        with await reader.recv_async(DEADLINE) as message:
            received.append(message.value)
    await pairs
    assert (received[:3], sorted(received[3:])) == (["a", "b", "c"], sorted([*range(200)] * 2))


@pytest.mark.parametrize("calls", ["asyncio", "uvloop"])
def test_one_queue_serves_loops_in_turn(queue, reader, new_loop):
    for n in range(3):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            assert runner.run(echo(queue, reader, n)) == n
            # A loop may end with calls under way.
            with suppress(TimeoutError):
                runner.run(asyncio.wait_for(reader.recv_async(), 0.001))


@pytest.mark.parametrize("calls", ["asyncio", "uvloop"])
def test_one_queue_and_one_reader_serve_loops_in_two_threads(queue, reader, new_loop, in_thread):
    def run(values):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return [runner.run(echo(queue, reader, value)) for value in values]

    evens, odds = (in_thread(run, range(first, 200, 2)) for first in (0, 1))
    assert sorted(evens.result() + odds.result()) == list(range(200))


@pytest.fixture
def program(children, path):
    """Starts a coroutine's body in a process that waits to be told to run it."""

    def start(*lines):
        child = children.python(
            "import asyncio, sys, time, stowq\n"
            "queue = stowq.Queue(sys.argv[1]); reader = queue.reader()\n"
            "async def main():\n " + "\n ".join(lines) + "\n"
            "print('ready'); input(); asyncio.run(main()); print('done'); input()",
            path,
        )
        child.expect("ready")
        return child

    return start


@pytest.mark.linux
def test_a_thousand_concurrent_enqueues_share_their_syncs(program, children):
    child = program("await asyncio.gather(*map(queue.enqueue_async, range(1000)))")
    tracer = tracing.Tracer(children, child, tracing.SYNCS)
    child.tell()
    child.expect("done")
    assert 1 <= tracer.detach().total() <= 50


@pytest.mark.linux
def test_the_loops_thread_never_syncs(program, children):
    child = program(
        "for n in range(200):",
        " await queue.enqueue_many_async([bytes(1000)] * 100)",
        " for _ in range(100): (await reader.recv_async()).ack()",
        "queue.append(1); await queue.commit_async(); await queue.sync_async()",
    )
    tracer = tracing.Tracer(children, child, tracing.SYNCS, only_main_thread=True)
    child.tell()
    child.expect("done", 120)
    assert not tracer.detach()


async def test_a_timeout_of_zero_finds_the_message_behind_many_delayed_ones(queue, reader):
    queue.enqueue_many(stowq.Item(n, delay=3600) for n in range(50_000))
    queue.enqueue("ready")
    assert (await reader.recv_async(0)).value == "ready"


def enqueue_with_no_thread_to_be_had(path):
    async def main():
        with stowq.Queue(path) as queue:
            queue.enqueue("first")
            threading.stack_size(1 << 50)
            await queue.enqueue_async("second")
            threading.stack_size(0)
            await queue.enqueue_async("third")
            await queue.sync_async()
            print(*(message.value for message in queue.reader().recv_many(9)))

    asyncio.run(main())


def test_a_write_is_stored_once_when_no_thread_can_start(children, path):
    child = children.python(enqueue_with_no_thread_to_be_had, path)
    assert child.finish() == ["first second third"]
