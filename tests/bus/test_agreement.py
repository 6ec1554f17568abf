"""The same random calls give the same results in memory and in a directory."""

import random

import pytest

import stowq
from rig.sizes import FULL

SEEDS = range(100 if FULL else 4)


def play(bus, seed):
    """Yields each step with its outcome, and what the topic then reports."""
    topic, dice = bus.topic("t", capacity=8), random.Random(seed)
    consumers, received = {}, {}

    def publish(name, count):
        return [topic.publish(0, timeout=0).offset for _ in range(count)]

    def publish_many(name, count):
        return [receipt.offset for receipt in topic.publish_many([0] * count, timeout=0)]

    def receive(name, count):
        events = list(filter(None, (consumers[name].try_recv() for _ in range(count))))
        received[name] += events
        return [event.offset for event in events]

    def receive_many(name, count):
        events = consumers[name].recv_many(count, timeout=0)
        received[name] += events
        return [event.offset for event in events]

    def commit(name, count):
        consumers[name].commit(received[name][-count] if count <= len(received[name]) else None)

    def seek(name, count):
        consumers[name].seek("latest")
        received[name] = []

    def leave(name, count):
        consumers.pop(name).close()
        if name is not None and count == 1:
            topic.remove_group(name)

    steps = [publish, publish_many, receive, receive_many, commit, seek, leave]
    for _ in range(150):
        (step,) = dice.choices(steps, [5, 2, 6, 2, 2, 0.5, 1.5])
        name, count = dice.choice(["auto", "manual", None]), dice.randint(1, 4)
        if name not in consumers and step not in (publish, publish_many):
            # Not "earliest", since a directory keeps more for replay.
            consumers[name] = topic.consumer(name, start="latest", auto_commit=name != "manual")
            received[name] = []
        try:
            outcome = step(name, count)
        except stowq.Full:
            outcome = "full"
        stats = topic.stats()
        yield step.__name__, name, count, outcome, stats.groups, stats.partitions[0].utilization


@pytest.mark.parametrize("seed", SEEDS)
def test_a_bus_in_memory_and_one_in_a_directory_agree(tmp_path, seed):
    with stowq.Bus() as memory, stowq.Bus(tmp_path, durability="process") as directory:
        for one, other in zip(play(memory, seed), play(directory, seed), strict=True):
            assert one == other
