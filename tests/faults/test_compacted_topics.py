"""A compacted topic takes updates without end in bounded disk, through kills."""

import random

import stowq
from rig import directories
from rig.waiting import eventually
from stowq import Item

KEYS = [f"sensor-{n}" for n in range(1000)]


def update(path, first):
    """Each round gives every key its number, but deletes one. It is printed once it is stored."""
    topic = stowq.Bus(path).topic("readings")
    for number in range(first, 1 << 30):
        topic.publish_many([Item([number, "x" * 80], key=key) for key in KEYS[1:]])
        topic.publish([number], key=KEYS[0]) if number % 2 else topic.delete(KEYS[0])
        print(number)


def follow(path):
    with stowq.Bus(path).topic("readings").consumer("cache") as consumer:
        while True:
            consumer.recv_many(5000)


def size_of(path):
    return sum(directories.size(path / "topics" / "readings" / partition) for partition in "01")


def test_updates_take_bounded_disk_and_latest_is_right_after_kills(tmp_path, children, scaled):
    path, rng, rounds = tmp_path / "bus", random.Random(2), scaled(800, 10_000)
    with stowq.Bus(path) as bus:
        topic = bus.topic("readings", partitions=2, compact=True, capacity=20_000)
        topic.publish("once", key="quiet")
        topic.add_group("cache")

    confirmed, sizes = -1, []
    while confirmed < rounds:
        crew = [children.python(update, path, confirmed + 1), children.python(follow, path)]
        lines = [crew[0].line() for _ in range(rng.randrange(1, 300))]
        for child in rng.sample(crew, 2):
            child.kill()
        confirmed = int([*lines, *crew[0].rest()][-1])
        sizes.append(size_of(path))

        with stowq.Bus(path) as bus:
            latest = dict(bus.topic("readings").latest())
            # The group's backlog may hold two files of 8 MiB in each partition.
            # Uncompacted, the quick size would take about 90 MiB, and the full size 1,100.
            eventually(lambda: size_of(path) < 40 << 20)
            assert bus.topic("readings").latest() == latest
        assert latest.pop("quiet") == "once"
        first = latest.pop(KEYS[0], None)
        assert latest.keys() == set(KEYS[1:])
        numbers = {value[0] for value in latest.values()}
        assert numbers <= {confirmed, confirmed + 1}
        if numbers == {confirmed}:
            assert first == ([confirmed] if confirmed % 2 else None)

    print(f"{confirmed * len(KEYS):,} updates, {len(sizes)} kills, {max(sizes) >> 20} MiB at most")
    children.python(follow, path)
    with stowq.Bus(path) as bus:
        eventually(lambda: bus.topic("readings").stats().lag["cache"] <= 5000)
