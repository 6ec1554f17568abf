"""Rows 9 and 10: the channel and the bus."""

import asyncio
import os
import queue
import random
import signal
import statistics
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import stowq
from benches.harness import AtMost, Ratio, Row, Trial
from benches.queues.workloads import BATCH, batches

_CAPACITY = 1024
_BOUNDED = f"Each holds at most {_CAPACITY:,} objects."
_PARTITIONS = 4
_DURABLE_EVENTS = 1_200_000
_FEW_PARTITIONS = f"stowq, {_PARTITIONS} partitions"


@contextmanager
def sending(trial: Trial, send: Callable[[bytes], object], sent: list[bytes]) -> Iterator[None]:
    """Times the block, while another thread sends."""

    def produce() -> None:
        for value in sent:
            send(value)

    producer = threading.Thread(target=produce)
    with trial.timed(len(sent)):
        producer.start()
        yield
        producer.join()


def between_threads(trial: Trial, send: Callable[[bytes], object], recv: Callable[[], Any]) -> None:
    sent = trial.messages(trial.scaled(300_000))
    with sending(trial, send, sent):
        received = [recv() for _ in sent]
    trial.check(sent, received)


async def into_the_loop(
    trial: Trial, send: Callable[[bytes], object], recv: Callable[[], Awaitable[bytes]]
) -> None:
    sent = trial.messages(trial.scaled(150_000))
    with sending(trial, send, sent):
        received = [await recv() for _ in sent]
    trial.check(sent, received)


def standard_queue(trial: Trial) -> None:
    objects: queue.Queue[bytes] = queue.Queue(_CAPACITY)
    between_threads(trial, objects.put, objects.get)


threads = Row(
    "9-threads", "`Channel`, thread to thread", targets=[Ratio(1, "queue.Queue")], method=_BOUNDED
)


@threads.contender("stowq")
def channel_between_threads(trial: Trial) -> None:
    channel: stowq.Channel[bytes] = stowq.Channel(_CAPACITY)
    between_threads(trial, channel.send, channel.recv)


threads.contender("queue.Queue")(standard_queue)

loop = Row(
    "9-loop", "`Channel`, thread to event loop", targets=[Ratio(3, "janus")], method=_BOUNDED
)


@loop.contender("stowq")
def channel_into_the_loop(trial: Trial) -> None:
    channel: stowq.Channel[bytes] = stowq.Channel(_CAPACITY)
    asyncio.run(into_the_loop(trial, channel.send, channel.recv_async))


@loop.contender("janus", modules=["janus"])
def janus_into_the_loop(trial: Trial) -> None:
    import janus

    async def run() -> None:
        objects: janus.Queue[bytes] = janus.Queue(_CAPACITY)
        await into_the_loop(trial, objects.sync_q.put, objects.async_q.get)
        await objects.aclose()

    asyncio.run(run())


memory = Row(
    "10-memory",
    "`Bus` in memory, `publish` to `recv` and `.value`, one at a time",
    targets=[Ratio(1, "queue.Queue")],
    method=f"Thread to thread, one partition, and a group that commits each event. {_BOUNDED}",
)


@memory.contender("stowq")
def bus_in_memory(trial: Trial, partitions: int = 1) -> None:
    sent = trial.messages(trial.scaled(300_000))
    with stowq.Bus() as bus:
        topic = bus.topic("orders", partitions=partitions)
        recv: Callable[[], Any] = topic.consumer("billing").recv
        with sending(trial, topic.publish, sent):
            received = [recv().value for _ in sent]
    trial.check(sent, received if partitions == 1 else sorted(received))


memory.contender("queue.Queue")(standard_queue)

spread = Row(
    "10-memory-partitions",
    f"`Bus` in memory, one at a time, on {_PARTITIONS} partitions",
    targets=[Ratio(1, "queue.Queue")],
    method=f"Each partition, and the queue, holds at most {_CAPACITY:,} objects.",
)
spread.contender("stowq")(lambda trial: bus_in_memory(trial, _PARTITIONS))
spread.contender("queue.Queue")(standard_queue)

durable = Row(
    "10-durable",
    "`Bus` on disk, 4 partitions, `publish_many` and `recv_many` of 4,000",
    targets=[Ratio(0.5, "stowq.Queue")],
    method="All is published, and then received by a new handle. The queue does rows 3 and 6.",
)


@durable.contender("stowq")
def bus_on_disk(trial: Trial) -> None:
    size = _PARTITIONS * BATCH
    sent = trial.messages(trial.scaled(_DURABLE_EVENTS, multiple_of=size))
    work = list(batches(sent, size))
    with stowq.Bus(trial.path) as bus:
        topic = bus.topic("orders", partitions=_PARTITIONS)
        with trial.timed(len(sent)):
            for batch in work:
                topic.publish_many(batch)
    received: list[bytes] = []
    with stowq.Bus(trial.path) as bus:
        consumer = bus.topic("orders").consumer("billing")
        with trial.timed(0):
            while len(received) < len(sent):
                received += consumer.recv_many(size).values
            consumer.commit()
    trial.check(sent, sorted(received))


@durable.contender("stowq.Queue", role="baseline")
def queue_on_disk(trial: Trial) -> None:
    sent = trial.messages(trial.scaled(_DURABLE_EVENTS, multiple_of=BATCH))
    work = list(batches(sent))
    with stowq.Queue(trial.path) as jobs, trial.timed(len(sent)):
        for values in work:
            jobs.enqueue_many(values)
    received: list[bytes] = []
    with stowq.Queue(trial.path) as jobs:
        reader = jobs.reader()
        with trial.timed(0):
            while len(received) < len(sent):
                with reader.recv_many(BATCH) as batch:
                    received += batch.values
    trial.check(sent, received)


def spread_over_partitions(partitions: int, trial: Trial, keyed: bool = False) -> None:
    values = trial.messages(trial.scaled(20_000))
    dice = random.Random(1)
    keys = {value: str(dice.randrange(1000)) if keyed else None for value in values}
    with stowq.Bus(trial.path, durability="process") as bus:
        topic = bus.topic("events", partitions=partitions)
        with topic.consumer("readers") as consumer:
            started = time.perf_counter()
            for partition in range(partitions):
                topic.publish(b"", partition=partition)
                next(consumer)
            trial.note("ms for a first event", 1000 * (time.perf_counter() - started) / partitions)
            received = []
            with trial.timed(len(values)):
                for batch in batches(values, 100):
                    for value in batch:
                        topic.publish(value, key=keys[value])
                    received += [event.value for event in islice(consumer, len(batch))]
    trial.check(values, received)


by_key = Row(
    "10-keyed",
    "`Bus` in a directory, by key, one at a time, on 120 partitions",
    targets=[Ratio(0.7, _FEW_PARTITIONS)],
    method='With `durability="process"`, 100 events with keys out of 1,000 are published and then '
    "received, so partitions keep running dry. A partition's first event makes its files, and is "
    "timed apart.",
)
by_key.contender("stowq")(partial(spread_over_partitions, 120, keyed=True))
by_key.contender(_FEW_PARTITIONS, role="baseline")(
    partial(spread_over_partitions, _PARTITIONS, keyed=True)
)

takeover = Row(
    "10-rebalance",
    "From the SIGKILL of a member until another has the event that it held",
    unit="ms",
    targets=[AtMost(250, "the longest, in ms", lambda medians: medians["stowq: longest"])],
    method="The topic has 12 partitions.",
)


@takeover.contender("stowq")
def after_a_kill(trial: Trial) -> float:
    sent, received, waits = trial.messages(trial.scaled(20)), [], []
    with stowq.Bus(trial.path) as bus:
        topic = bus.topic("orders", partitions=12)
        for value in sent:
            topic.publish(value, partition=0)
            with _holder(topic) as pid, topic.consumer("billing") as survivor:
                start = time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                event = next(survivor)
                waits.append(1000 * (time.perf_counter() - start))
                received.append(event.value)
                survivor.commit(event)
    trial.check(sent, received)
    trial.note("longest", max(waits))
    return statistics.median(waits)


@contextmanager
def _holder(topic: stowq.bus.Topic[bytes]) -> Iterator[int]:
    """A process that has the topic's next event in hand, and is to be killed."""
    holding, announce = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            consumer = topic.consumer("billing")
            next(consumer)
            os.write(announce, b"!")
            signal.pause()
        finally:
            os._exit(1)
    os.close(announce)
    with open(holding, "rb") as news:
        if not news.read(1):
            raise AssertionError("the member ended before it had an event")
    yield pid
    os.waitpid(pid, 0)
