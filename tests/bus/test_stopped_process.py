"""A process that is stopped with a lock: timeouts hold, name it, and the loop runs on."""

import asyncio
import fcntl
import signal
import sys
import threading
import time
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

import stowq
from rig.stalls import stall
from rig.topics import publish, receive, receive_values
from rig.waiting import DEADLINE, eventually, eventually_async

# A wait for a stalled lock takes three seconds at least.
LONGEST_PAUSE = 2


@pytest.fixture
def bus(tmp_path):
    with stowq.Bus(tmp_path, durability="process") as bus:
        yield bus


@pytest.fixture
def stall_partition(bus, tmp_path, children):
    """Stops a process inside the lock of partition 0, and kills it before the bus closes."""
    holders = []
    yield lambda: holders.append(stall(children, tmp_path / "topics/t/0")) or holders[-1]
    for holder in holders:
        holder.kill()


@asynccontextmanager
async def loop_runs_on():
    beats = [time.monotonic()]

    async def beat():
        while True:
            await asyncio.sleep(0.01)
            beats.append(time.monotonic())

    beating = asyncio.create_task(beat())
    yield
    beating.cancel()
    beats.append(time.monotonic())
    assert max(b - a for a, b in pairwise(beats)) < LONGEST_PAUSE


def test_calls_with_a_timeout_name_the_holder_and_lose_nothing(bus, stall_partition, threads):
    topic = bus.topic("t", backpressure=stowq.Backpressure(lag=100))
    publish(topic, "abc")
    busy, idle = topic.consumer("busy"), topic.consumer("idle")
    threads.submit(receive, busy).result(DEADLINE)
    topic.subscribe("subscribed")(lambda event: None)
    with bus.running():
        holder = stall_partition()
        calls = [
            threads.submit(busy.recv, 0.1),
            threads.submit(busy.recv_many, 5, timeout=0.1),
            threads.submit(idle.recv, 0.1),
            threads.submit(idle.try_recv),
            threads.submit(topic.publish, "d", timeout=0.1),
            threads.submit(topic.publish_many, ["d"], timeout=0.1),
            threads.submit(bus.wait_idle, 0.1),
        ]
        try:
            errors = [call.exception(DEADLINE) for call in calls]
        finally:
            holder.signal(signal.SIGCONT)
    assert [type(error) for error in errors] == [stowq.Stalled] * len(calls)
    assert all(f"process {holder.pid}" in str(error) for error in errors)
    assert receive_values(busy, 2) == ["b", "c"]
    assert receive_values(idle, 3) == ["a", "b", "c"]


def test_a_commit_waits_the_stall_out_and_a_close_does_not(bus, stall_partition, threads):
    topic = bus.topic("t")
    topic.publish("a")
    committer, closer = topic.consumer("g", auto_commit=False), topic.consumer()
    event = receive(committer)
    receive(closer)
    holder = stall_partition()
    committing = threads.submit(committer.commit, event)
    threads.submit(closer.close).result(DEADLINE)
    assert isinstance(threads.submit(committer.recv, 0.1).exception(DEADLINE), stowq.Stalled)
    assert not committing.done()
    holder.kill()
    committing.result(DEADLINE)
    assert topic.stats().lag == {"g": 0}


@pytest.mark.anyio
async def test_async_calls_keep_their_timeouts_and_the_loop_runs_on(bus, stall_partition):
    topic = bus.topic("t")
    publish(topic, "abc")
    busy, idle = topic.consumer("busy"), topic.consumer("idle")
    await busy.recv_async(DEADLINE)
    holder = stall_partition()
    async with loop_runs_on():
        committing = asyncio.ensure_future(busy.commit_async())
        errors = await asyncio.gather(
            busy.recv_async(0.1),
            busy.recv_many_async(5, timeout=0.1),
            idle.recv_async(0.1),
            topic.publish_async("d", timeout=0.1),
            return_exceptions=True,
        )
    assert [type(error) for error in errors] == [stowq.Stalled] * 4
    assert all(f"process {holder.pid}" in str(error) for error in errors)
    assert not committing.done()
    holder.kill()
    await committing
    assert topic.stats().lag == {"busy": 2, "idle": 3}


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["return", "raise", "commit"])
async def test_an_async_subscriber_settles_later_and_its_other_partition_flows(
    bus, stall_partition, ending
):
    topic, seen, may_end = bus.topic("t", partitions=2, ordering="partition"), [], asyncio.Event()

    @topic.subscribe("g", concurrency=2, retry=stowq.Retry(attempts=1))
    async def handle(event):
        seen.append(event.value)
        if event.value == "stalled":
            await may_end.wait()
            if ending == "commit":
                await event.commit_async()
            assert ending != "raise"

    topic.publish("stalled", partition=0)
    async with bus.running():
        await eventually_async(lambda: seen)
        holder = stall_partition()
        try:
            async with loop_runs_on():
                may_end.set()
                await topic.publish_async("free", partition=1)
                await eventually_async(lambda: "free" in seen)
                with pytest.raises(stowq.Stalled):
                    await bus.wait_idle_async(0.1)
        finally:
            holder.kill()
        assert await bus.wait_idle_async(DEADLINE)
    assert seen == ["stalled", "free"]


@pytest.mark.anyio
async def test_handlers_that_wait_to_commit_leave_threads_for_other_calls(bus, stall_partition):
    topic, seen, may_commit = bus.topic("t", ordering="none"), [], asyncio.Event()
    count = 20  # More than there are threads for async calls.

    @topic.subscribe("g", concurrency=count)
    async def handle(event):
        seen.append(event.value)
        await may_commit.wait()
        await event.commit_async()

    publish(topic, range(count))
    async with bus.running():
        await eventually_async(lambda: len(seen) == count)
        holder = stall_partition()
        try:
            may_commit.set()
            await asyncio.sleep(0)  # Each handler begins its commit.
            with pytest.raises(stowq.Stalled):
                await asyncio.wait_for(bus.wait_idle_async(0.1), DEADLINE)
        finally:
            holder.kill()
        assert await bus.wait_idle_async(DEADLINE)


def test_opening_a_stalled_topic_holds_up_neither_open_ones_nor_the_close(
    bus, stall_partition, tmp_path, threads
):
    is_opening = threading.Event()

    class Codec:
        encode = decode = staticmethod(bytes)

        @property
        def name(self):
            is_opening.set()
            return "plain"

    with stowq.Bus(tmp_path) as first:
        first.topic("t")
    other = bus.topic("other")
    holder = stall_partition()
    opening = threads.submit(bus.topic, "t", codec=Codec())
    try:
        assert is_opening.wait(DEADLINE)
        assert threads.submit(bus.topic, "other").result(DEADLINE) is other
        threads.submit(bus.close).result(DEADLINE)
    finally:
        holder.kill()
    assert isinstance(opening.exception(DEADLINE), stowq.Closed)


def test_a_stalled_partition_holds_up_no_other_topics_rebalance(bus, stall_partition, tmp_path):
    stalled, other = bus.topic("t"), bus.topic("other")
    with stowq.Bus(tmp_path) as first:
        owners = [first.topic(name).consumer("g") for name in ("t", "other")]
        spares = [stalled.consumer("g"), other.consumer("g")]
        holder = stall_partition()
        for owner in owners:
            owner.close()
        other.publish("a")
        try:
            assert receive(spares[1]).value == "a"
        finally:
            holder.kill()
    eventually(lambda: spares[0].assignment == [0])


def hold_the_settings(path):
    with open(f"{path}/run/settings.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print("locked")
        sys.stdin.read()


def use_the_bus(path):
    with stowq.Bus(path) as bus:
        bus.topic("t").publish("a", timeout=1)
        print(receive(bus.topic("t").consumer("g")).value)


def test_a_bus_opens_and_flows_while_a_stopped_writer_has_the_settings(bus, tmp_path, children):
    bus.topic("t")
    children.python(hold_the_settings, tmp_path).expect("locked")
    (tmp_path / "bus.json.copy").unlink()  # as a writer does first
    assert children.python(use_the_bus, tmp_path).finish() == ["a"]
