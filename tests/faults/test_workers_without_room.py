"""Workers on a disk that has no room even for an ack, since its reserve has been taken."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig import disks
from rig.queues import counts, take
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def point(tmp_path):
    with disks.tmpfs(tmp_path / "small", 4 << 20) as point:
        yield point


@pytest.fixture
def queue(point):
    with stowq.Queue(point / "queue", groups=["default"]) as queue:
        yield queue


def use_up(point, messages):
    """Take the reserves, and ack `messages` until the ledger's last block is full."""
    for reserve in point.rglob("reserve"):
        os.truncate(reserve, 0)
    disks.fill_up(point)
    with pytest.raises(stowq.DiskFull):
        for message in messages:
            message.ack()


@pytest.fixture
def use_up_all_room(point, queue):
    queue.enqueue_many([0] * 5000)
    others = queue.reader().recv_many(5000)
    queue.enqueue_many([stowq.Item(value, key="k") for value in ("first", "second")])
    return lambda: use_up(point, others)


@pytest.fixture(params=["consume", "consume_async"])
def consume(request):
    if request.param == "consume":
        return lambda reader, handler: reader.consume(handler)
    return lambda reader, handler: asyncio.run(reader.consume_async(handler))


@pytest.mark.parametrize("refused", ["claim", "ack", "nack"])
def test_consume_waits_for_room_and_goes_on(
    point, queue, use_up_all_room, consume, caplog, refused
):
    handled = []

    def handle(message):
        handled.append(message.value)
        if message.value == "first" and refused != "claim":
            use_up_all_room()
            if refused == "nack":
                raise KeyError("no good")

    with ThreadPoolExecutor() as pool, queue.reader(retry=stowq.Retry(attempts=1)) as reader:
        if refused == "claim":
            take(reader).release()  # With no room a new message would not even be tried.
            use_up_all_room()
        running = pool.submit(consume, reader, handle)
        eventually(lambda: "the reader waits" in caplog.text or running.done())
        assert handled == ([] if refused == "claim" else ["first"])
        (point / "ballast").unlink()
        eventually(lambda: len(handled) == 2 or running.done())
    running.result(DEADLINE)
    assert handled == ["first", "second"]
    dead = [letter.value for letter in queue.dead_letters()]
    assert dead == (["first"] if refused == "nack" else [])


def test_an_interrupted_handler_ends_consume_and_acks_nothing(
    point, queue, use_up_all_room, consume
):
    def handle(message):
        use_up_all_room()
        raise SystemExit

    with queue.reader() as reader:
        with pytest.raises((SystemExit, stowq.DiskFull)):
            consume(reader, handle)
        (point / "ballast").unlink()
    assert counts(queue)["ready"] == 2


@pytest.mark.parametrize("ordering", ["key", "partition"])
@pytest.mark.parametrize("refused", ["ack", "nack"])
def test_a_subscriber_waits_for_room_and_keeps_the_order(point, caplog, ordering, refused):
    handled = []
    with ThreadPoolExecutor() as pool, stowq.Bus(point / "bus") as bus:
        topic = bus.topic("t", ordering=ordering)
        topic.publish_many([stowq.Item("first", key="k"), *[0] * 5000, stowq.Item("last", key="k")])

        @topic.subscribe(group="g", retry=stowq.Retry(delay=0))
        def handle(event):
            if not handled:
                use_up(point, others.recv_many(5000))
            handled.append(event.value)
            if len(handled) == 1 and refused == "nack":
                raise KeyError("no good")

        with stowq.Queue(point / "bus/topics/t/0") as partition, partition.reader("g") as others:
            running = pool.submit(bus.run)
            eventually(lambda: "could not settle" in caplog.text)
            assert handled == ["first"]
            (point / "ballast").unlink()
            eventually(lambda: "last" in handled)
    running.result(DEADLINE)
    assert handled[:3] == ["first", "first", "last"]
