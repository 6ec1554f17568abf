"""A pipeline with `cause=` loses, repeats and reorders nothing, through kills and power cuts."""

import asyncio
import os
import random
import signal
import time
from collections import Counter, defaultdict

import pytest

import stowq
from rig.disks import Ext4
from rig.waiting import eventually
from stowq import Item

TOPICS = ["orders", "checked", "lines", "shipped", "audit"]
KEYS = [f"customer-{n}" for n in range(40)]
WINDOW = 0.2
# Each death spends an attempt.
PATIENT = stowq.Retry(delays=[0] * 1000)


def die_now_and_then():
    """Between a publish and its commit, which is where a duplicate comes from."""
    if random.random() < 0.002:
        os.kill(os.getpid(), signal.SIGKILL)


def check(path, mortal):
    bus = stowq.Bus(path)
    with bus.topic("orders").consumer("check") as consumer:
        print("ready")
        while True:
            for event in consumer.recv_many(5):
                bus.topic("checked").publish(event.value, key=event.key, cause=event)
                bus.topic("audit").publish(event.value, cause=event)
                if mortal:
                    die_now_and_then()


def split(path, mortal):
    bus = stowq.Bus(path)

    @bus.topic("checked").subscribe(group="split", concurrency=3, retry=PATIENT)
    def into_lines(event):
        lines = [Item(2 * event.value + n, key=event.key) for n in range(2)]
        bus.topic("lines").publish_many(lines, cause=event)
        if mortal:
            die_now_and_then()

    print("ready")
    bus.run()


def ship(path, mortal):
    bus = stowq.Bus(path)

    @bus.topic("lines").subscribe(group="ship", concurrency=3, retry=PATIENT)
    async def send(event):
        await bus.topic("shipped").publish_async(event.value, key=event.key, cause=event)
        await asyncio.sleep(0)
        if mortal:
            die_now_and_then()

    print("ready")
    bus.run()


def grow(path, name):
    topic = stowq.Bus(path).topic(name)
    print("ready")
    topic.configure(partitions=topic.partitions + 1)


class Pipeline:
    """Two processes for each stage, and the test as the producer."""

    def __init__(self, path, children, rng):
        self.path, self.children, self.rng = path, children, rng
        self.sent = []
        self.crew = []
        with stowq.Bus(path) as bus:
            for name in TOPICS:
                bus.topic(name, partitions=2, dedup_window=WINDOW)

    def start(self, mortal=True):
        stages = [check, split, ship] * 2
        self.crew = [(stage, self.children.python(stage, self.path, mortal)) for stage in stages]
        for _, child in self.crew:
            child.expect("ready")
        self.bus = stowq.Bus(self.path)

    def send(self, count):
        for _ in range(count):
            key = self.rng.choice(KEYS)
            self.bus.topic("orders").publish(len(self.sent), key=key)
            self.sent.append(key)

    def kill_one(self):
        self.send(self.rng.randrange(1, 30))
        stage, child = self.crew.pop(self.rng.randrange(len(self.crew)))
        child.kill()
        for index, (other_stage, other) in enumerate([*self.crew, (stage, child)]):
            if not other.alive:
                assert other.wait() == -signal.SIGKILL, other.stderr
                new = self.children.python(other_stage, self.path, True)
                new.expect("ready")
                self.crew[index : index + 1] = [(other_stage, new)]

    def add_a_partition(self, name, *, cut_short):
        grower = self.children.python(grow, self.path, name)
        grower.expect("ready")
        self.send(self.rng.randrange(10))
        grower.kill() if cut_short else grower.finish()

    def kill_all(self):
        self.send(50)
        for _, child in self.crew:
            child.kill()
        self.bus.close()

    def values_by_key(self, name):
        values = defaultdict(list)
        with self.bus.topic(name).consumer() as consumer:
            for _ in range(sum(each.count for each in self.bus.topic(name).stats().partitions)):
                event = consumer.recv(30)
                values[event.key].append(event.value)
        return values


@pytest.fixture
def disk(tmp_path, scaled):
    with Ext4(tmp_path, scaled(256, 1024) << 20) as mounted:
        yield mounted


def test_three_stages_handle_each_event_once_and_in_its_keys_order(disk, children, scaled):
    pipeline = Pipeline(disk.point / "bus", children, random.Random(1))
    for mishap in ["power cut", "pause", "power cut"]:
        pipeline.start()
        for name in TOPICS:
            for _ in range(scaled(2, 34)):
                pipeline.kill_one()
            pipeline.add_a_partition(name, cut_short=mishap == "pause")
        pipeline.kill_all()
        disk.cut_power() if mishap == "power cut" else time.sleep(2 * WINDOW)

    pipeline.start(mortal=False)
    pipeline.send(100)
    with pipeline.bus as bus:
        for name, group in [("orders", "check"), ("checked", "split"), ("lines", "ship")]:
            topic = bus.topic(name)
            eventually(lambda t=topic, g=group: t.stats().lag[g] == 0, timeout=scaled(60, 600))
            assert topic.partitions >= 4 and not list(topic.dead_letters(group))

        expected = defaultdict(list)
        for number, key in enumerate(pipeline.sent):
            expected[key] += [2 * number, 2 * number + 1]
        assert pipeline.values_by_key("shipped") == expected
        assert Counter(pipeline.values_by_key("audit")[None]) == Counter(range(len(pipeline.sent)))
    for _, child in pipeline.crew:
        child.kill()
