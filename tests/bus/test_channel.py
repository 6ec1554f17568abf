import asyncio
from contextlib import suppress

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq import Channel


def test_objects_come_out_in_order_and_by_reference():
    channel, sent = Channel(), [None, 0, object()]
    for item in sent:
        channel.send(item)
    assert (len(channel), channel.capacity) == (3, None)
    assert [channel.recv(), channel.try_recv(), channel.recv(0)] == sent


def test_calls_that_do_not_wait_or_time_out_say_why():
    channel = Channel(1)
    for call in (channel.try_recv, lambda: channel.recv(0.01)):
        with pytest.raises(stowq.Empty):
            call()
    assert (channel.recv_many(3, timeout=0.01), channel.wait_to_read(timeout=0.01)) == ([], False)
    channel.try_send(1)
    for call in (channel.try_send, lambda item: channel.send(item, timeout=0.01)):
        with pytest.raises(stowq.Full):
            call(2)
    assert len(channel) == 1


@pytest.mark.parametrize("capacity", [0, -1, 1.5, "3"])
def test_a_wrong_capacity_is_refused(capacity):
    with pytest.raises((TypeError, ValueError), match="capacity"):
        Channel(capacity)


def test_a_completed_channel_gives_what_is_left_and_takes_no_more():
    with Channel() as channel:
        channel.send_many("ab")
    with pytest.raises(stowq.Closed):
        channel.send("c")
    assert channel.wait_to_read()
    assert list(channel) == ["a", "b"]
    assert not channel.wait_to_read()
    for call in (channel.try_recv, channel.recv, lambda: channel.recv_many(1)):
        with pytest.raises(stowq.Closed):
            call()


def test_completing_ends_every_wait(threads):
    empty, full = Channel(), Channel(1)
    full.send(0)
    waits = [
        threads.submit(empty.recv),
        threads.submit(full.send, 1),
        threads.submit(full.send_many, [1]),
    ]
    reading = threads.submit(empty.wait_to_read)
    with pytest.raises(TimeoutError):
        reading.result(0.05)
    empty.complete()
    full.complete()
    assert all(isinstance(wait.exception(DEADLINE), stowq.Closed) for wait in waits)
    assert reading.result(DEADLINE) is False


def test_a_batch_goes_in_whole_once_there_is_room(threads):
    channel = Channel(3)
    with pytest.raises(stowq.TooLarge):
        channel.send_many("abcd")
    channel.send_many("ab")
    with pytest.raises(stowq.Full):
        channel.send_many("cd", timeout=0.01)
    sending = threads.submit(channel.send_many, "cd")
    assert channel.recv_many(1) == ["a"]
    sending.result(DEADLINE)
    assert channel.recv_many(10) == ["b", "c", "d"]


def test_one_that_only_waits_to_read_does_not_use_up_a_receivers_turn(threads):
    channel = Channel()
    for _ in range(200):
        peeking, receiving = threads.submit(channel.wait_to_read), threads.submit(channel.recv)
        channel.send(1)
        assert receiving.result(DEADLINE) == 1
        channel.send(2)
        assert peeking.result(DEADLINE)
        channel.recv()


@pytest.mark.anyio
@pytest.mark.parametrize("capacity", [1, 7, None])
async def test_threads_and_tasks_on_both_ends_pass_each_object_once(threads, capacity):
    channel = Channel(capacity)

    def send(start):
        for item in range(start, 2000, 4):
            channel.send(item)

    async def send_async(start):
        for item in range(start, 2000, 4):
            await channel.send_async(item)

    async def receive_async():
        return [item async for item in channel]

    def beside(*call):
        return asyncio.wrap_future(threads.submit(*call))

    receivers = asyncio.gather(*[beside(list, channel) for _ in "12"], receive_async())
    async with asyncio.timeout(DEADLINE):
        async with channel:
            await asyncio.gather(beside(send, 0), beside(send, 1), send_async(2), send_async(3))
        shares = await receivers
    assert sorted(item for share in shares for item in share) == list(range(2000))


@pytest.mark.anyio
async def test_the_batch_and_waiting_calls_have_twins():
    channel = Channel(2)
    assert not await channel.wait_to_read_async(timeout=0.01)
    with pytest.raises(stowq.Empty):
        await channel.recv_async(0.01)
    await channel.send_many_async("ab")
    with pytest.raises(stowq.Full):
        await channel.send_async("c", timeout=0.01)
    assert await channel.wait_to_read_async()
    assert await channel.recv_many_async(5) == ["a", "b"]


@pytest.mark.anyio
async def test_a_receiver_cancelled_as_it_is_woken_passes_its_turn_on():
    channel = Channel()
    first, second = (asyncio.ensure_future(channel.recv_async()) for _ in "12")
    await asyncio.sleep(0)
    channel.send("a")
    first.cancel()
    assert await asyncio.wait_for(second, DEADLINE) == "a"


@pytest.mark.anyio
async def test_receives_that_race_their_timeouts_lose_nothing(threads):
    channel, received = Channel(1), []
    threads.submit(lambda: [channel.send(item) for item in range(2000)])
    async with asyncio.timeout(DEADLINE):
        while len(received) < 2000:
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    received.append(await channel.recv_async())
    assert received == list(range(2000))


def test_it_serves_one_loop_after_another():
    channel = Channel()

    async def wait_then_send(item):
        asyncio.get_running_loop().call_soon(channel.send, item)
        return await channel.recv_async(DEADLINE)

    assert [asyncio.run(wait_then_send(item)) for item in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("overflow", "singly", "in_a_batch"),
    [("drop_oldest", [2, 3, 4], [7, 8, 9]), ("drop_newest", [0, 1, 2], [4, 5, 6])],
)
def test_a_channel_that_drops_never_waits_and_counts_what_it_drops(overflow, singly, in_a_batch):
    channel = stowq.Channel(3, overflow=overflow)
    for number in range(4):
        channel.send(number)
    channel.try_send(4)
    assert (channel.recv_many(9), channel.dropped) == (singly, 2)
    channel.send(4)
    channel.send_many(range(5, 10))
    assert (channel.recv_many(9), channel.dropped) == (in_a_batch, 5)
    channel.complete()
    with pytest.raises(stowq.Closed):
        channel.send(0)


@pytest.mark.parametrize("overflow", ["drop_oldest", "drop_newest"])
def test_every_object_is_received_in_order_or_counted_as_dropped(overflow, threads):
    channel = stowq.Channel(2, overflow=overflow)
    receiving = threads.submit(list, channel)
    with channel:
        for number in range(50_000):
            channel.send(number)
    received = receiving.result(DEADLINE)
    assert received == sorted(set(received))
    assert len(received) + channel.dropped == 50_000


def test_an_unknown_overflow_is_refused():
    with pytest.raises(ValueError, match="drop_newest"):
        stowq.Channel(1, overflow="drop")
