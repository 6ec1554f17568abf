"""Random use of a topic over days, in memory and in a directory, against a plain model of both."""

import logging
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import stowq
from rig import directories, models
from rig.waiting import eventually

HOUR, DAY, MIB = 3600, 86_400, 2**20
REPLAY = 7 * DAY
RING = 1024
PADDING = os.urandom(MIB // 8)
# The files of a drained partition, with its reserve and the space that it prepares.
IDLE_SIZE = 5 * MIB

names = st.sampled_from(["auto", "manual", None])
places = st.sampled_from(["earliest", "latest"]) | st.integers(1, 6)
# The clock moves by whole hours, so no event is ever near the edge of an age.
retentions = st.none() | st.sampled_from(
    [
        stowq.Retention(count=count, age=age)
        for count in (None, 3, 12)
        for age in (None, 1.5 * HOUR, 2 * DAY + HOUR / 2)
        if count or age
    ]
)
capacities = st.sampled_from([None, 4, 8])
overflows = st.sampled_from(["block", "reject", "drop_oldest"])


@dataclass
class Group:
    next: int
    held: list[int] = field(default_factory=list)
    dropped: int = 0


class Model:
    """One partition. An event is its number, counted from 0."""

    def __init__(self, options):
        self.options = options
        self.now = 0
        self.times = []
        self.groups = {}
        self.gone = 0  # A limit has dropped all below this.
        self.sure = 0  # Below this, a bus may have forgotten what everyone had committed.
        self.unclaimed = 0

    tail = property(lambda self: len(self.times))
    count = property(lambda self: getattr(self.options["retention"], "count", None))
    age = property(lambda self: getattr(self.options["retention"], "age", None))

    @property
    def window(self):
        """How many events it keeps, if it drops the oldest for a new one."""
        capacity, count = self.options["capacity"], self.count
        if count and count <= (capacity or count):
            return count
        return capacity if self.options["overflow"] == "drop_oldest" else None

    def lag(self, group):
        return len(group.held) + self.tail - group.next

    def has_room(self, count):
        if self.window or not self.options["capacity"]:
            return True
        waiting = self.tail - max(self.unclaimed, self.gone)
        used = max(map(self.lag, self.groups.values()), default=waiting)
        return used + count <= self.options["capacity"]

    def first_younger_than(self, age):
        return sum(self.now - each > age for each in self.times)

    def apply_limits(self):
        self.gone = max(self.gone, self.tail - (self.window or self.count or self.tail))
        if self.age:
            self.gone = max(self.gone, self.first_younger_than(self.age))
        for group in self.groups.values():
            group.dropped += max(self.gone - group.next, 0)
            group.next = max(group.next, self.gone)
        old = 0 if self.count or self.age else self.first_younger_than(REPLAY)
        overwritten = self.tail - (self.options["capacity"] or RING)
        self.sure = max(self.sure, self.gone, min(self.committed(), max(old, overwritten)))

    def committed(self):
        firsts = [min([group.next, *group.held]) for group in self.groups.values()]
        return min(firsts, default=self.unclaimed)

    def give_back(self, group):
        group.dropped += sum(each < self.gone for each in group.held)
        group.next = min([group.next, *(each for each in group.held if each >= self.gone)])
        group.held = []

    def remove(self, name):
        self.unclaimed = self.groups.pop(name).next


class Subject:
    """One bus, with its consumers and what they have received."""

    def __init__(self, path, options):
        self.path = path
        self.offsets = []
        self.open({name: value for name, value in options.items() if value is not None})

    def open(self, options):
        self.bus = stowq.Bus(self.path, durability="process")
        self.topic = self.bus.topic("t", **options)
        self.consumers, self.events = {}, {}

    def place(self, number):
        if isinstance(number, str):
            return number
        return self.offsets[number] if number < len(self.offsets) else "latest"

    def take(self, name, count):
        consumer = self.consumers[name]
        if count == 1:
            events = list(filter(None, [consumer.try_recv()]))
        else:
            events = consumer.recv_many(count, timeout=0)
        self.events |= {(name, event.value[0]): event for event in events}
        assert all(event.offset == self.offsets[event.value[0]] for event in events)
        return [event.value[0] for event in events]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.subjects, self.reading, self.has_flooded = [], set(), False

    @initialize(capacity=capacities, overflow=overflows, retention=retentions)
    def start(self, **options):
        self.model = Model(options)
        self.subjects = [Subject(path, options) for path in (None, self.folder)]

    def store(self, count, padding):
        model = self.model
        fits = model.has_room(count)
        values = [[model.tail + n, padding] for n in range(count)]
        for each in self.subjects:
            if fits:
                each.offsets += [r.offset for r in each.topic.publish_many(values, timeout=0)]
            else:
                with pytest.raises(stowq.Full):
                    each.topic.publish_many(values, timeout=0)
        model.times += [model.now] * count * fits
        model.apply_limits()

    @rule(counts=st.lists(st.integers(1, 4), min_size=1, max_size=4))
    def publish(self, counts):
        for count in counts:
            self.store(count, b"")

    @precondition(lambda self: not self.has_flooded)
    @precondition(lambda self: self.model.window or not self.model.options["capacity"])
    @rule()
    def flood(self):
        self.has_flooded = True
        for _ in range(40):
            self.store(3, PADDING)
        if window := self.model.window:
            held = sum(len(group.held) for group in self.model.groups.values())
            self.disk_comes_down_to(IDLE_SIZE + (3 * window + held) * len(PADDING))

    def resolve(self, place):
        """Where both buses can go for `place`, which as a number counts back from the end."""
        model = self.model
        if place == "latest":
            return place, model.tail
        number = 0 if place == "earliest" else max(model.tail - place, 0)
        if model.sure > max(model.gone, number):
            return model.sure, model.sure
        return place if place == "earliest" else number, max(number, model.gone)

    @rule(name=st.sampled_from(["auto", "manual"]), start=places)
    def add_group(self, name, start):
        place, number = self.resolve(start)
        self.model.groups.setdefault(name, Group(number))
        for each in self.subjects:
            each.topic.add_group(name, start=each.place(place))

    def join(self, name, start="earliest"):
        if name not in self.reading:
            place, number = self.resolve(start)
            self.reading.add(name)
            self.model.groups.setdefault(name, Group(number))
            for each in self.subjects:
                each.consumers[name] = each.topic.consumer(
                    name, start=each.place(place), auto_commit=name != "manual"
                )
        return self.model.groups[name]

    @rule(name=names, start=places, counts=st.lists(st.integers(1, 5), min_size=1, max_size=4))
    def receive(self, name, start, counts):
        group = self.join(name, start)
        for count in counts:
            due = list(range(group.next, min(group.next + count, self.model.tail)))
            group.held = group.held + due if name == "manual" else due
            group.next += len(due)
            assert [each.take(name, count) for each in self.subjects] == [due, due]

    @rule(name=names, which=st.none() | st.integers(0, 5))
    def commit(self, name, which):
        group = self.join(name)
        last = None if which is None or not group.held else group.held[which % len(group.held)]
        group.held = [] if last is None else [each for each in group.held if each > last]
        for each in self.subjects:
            each.consumers[name].commit(each.events.get((name, last)))

    @rule(name=names, to=places)
    def seek(self, name, to):
        group = self.join(name)
        place, number = self.resolve(to)
        self.model.give_back(group)
        group.next = number
        for each in self.subjects:
            each.consumers[name].seek(each.place(place))

    @rule(name=names, for_good=st.booleans())
    def leave(self, name, for_good):
        if name in self.reading:
            self.reading.remove(name)
            self.model.give_back(self.model.groups[name])
            for each in self.subjects:
                each.consumers.pop(name).close()
        if name in self.model.groups and (for_good or name is None):
            self.model.remove(name)
            for each in self.subjects if name else ():
                each.topic.remove_group(name)

    @rule(
        changes=st.fixed_dictionaries(
            {}, optional={"capacity": capacities, "overflow": overflows, "retention": retentions}
        )
    )
    def configure(self, changes):
        self.model.options |= changes
        self.model.apply_limits()
        for each in self.subjects:
            each.topic.configure(**changes)

    @rule(hours=st.sampled_from([1, 24, 8 * 24]))
    def wait(self, hours):
        models.move_clock(hours * HOUR)
        self.model.now += hours * HOUR
        self.model.apply_limits()
        for each in self.subjects:
            each.topic.stats()  # The background would get to it within a second.

    @rule()
    def reopen(self):
        for name in sorted(self.reading, key=str):
            self.leave(name, False)
        durable = self.subjects[1]
        durable.bus.close()
        durable.open({})

    @invariant()
    def both_keep_and_report_what_the_model_does(self):
        model = self.model
        model.apply_limits()
        for each in self.subjects:
            kept = [event.offset for event in each.topic.replay()]
            assert set(each.offsets[model.sure :]) <= set(kept) <= set(each.offsets[model.gone :])
            reported = {n: (g.lag, g.dropped) for n, g in each.topic.stats().groups.items()}
            expected = {n: (model.lag(g), g.dropped) for n, g in model.groups.items() if n}
            assert reported == expected, (each.path, reported, expected)

    def disk_comes_down_to(self, size, meanwhile=lambda: None):
        partition = self.folder / "topics/t/0"
        eventually(lambda: meanwhile() or directories.size(partition) <= size, timeout=15)

    def drain(self):
        """Whatever has happened, all that is left comes, and then the disk is given back."""
        for name in sorted({"auto", *self.model.groups}, key=str):
            self.receive(name, "earliest", [RING, 2])
            self.commit(name, None)
        self.both_keep_and_report_what_the_model_does()
        if self.has_flooded:
            kept = 3 * (self.model.count or 0) * len(PADDING)
            self.disk_comes_down_to(IDLE_SIZE + kept, lambda: models.move_clock(HOUR * 12))

    def teardown(self):
        try:
            if self.subjects and sys.exc_info()[0] is None:
                self.drain()
        finally:
            for each in self.subjects:
                each.bus.close()
            shutil.rmtree(self.folder)


def explore(number):
    logging.getLogger("stowq").setLevel(logging.ERROR)
    models.explore(Machine, number, examples=30, steps=40)


@pytest.mark.parametrize("number", models.SEEDS)
def test_a_bus_in_memory_and_one_in_a_directory_follow_the_model(tmp_path, children, number):
    children.python(explore, number, env=models.environment(tmp_path)).finish(170)
