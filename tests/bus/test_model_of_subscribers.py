"""Subscribers that fail, retry and come and go over days, against a model of each key's line."""

import logging
import shutil
import sys
import tempfile
from collections import defaultdict, deque
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import stowq
from rig import models
from rig.waiting import eventually

HOUR = 3600
ATTEMPTS = 3
# The clock moves by whole hours, so no retry is ever near the edge of its delay.
LONG = [1.5 * HOUR, 50.5 * HOUR]
SHORT = [0.001, 0.001]


@dataclass
class Pending:
    number: int
    failures: int
    attempt: int = 1
    due: float = 0


class Subject:
    """A bus, opened `members` times if it is durable, and every call of its handlers."""

    def __init__(self, path, delays, mended):
        self.path, self.delays, self.mended = path, delays, mended
        self.calls = defaultdict(list)
        self.buses = []
        self.open(1)

    def open(self, members):
        self.close()
        self.buses = [stowq.Bus(self.path, durability="process") for _ in range(members)]
        retry = stowq.Retry(delays=self.delays)
        for bus in self.buses:
            self.topic = bus.topic("t", partitions=3)
            self.topic.subscribe("g", concurrency=2, retry=retry)(self.handle)

    def handle(self, event):
        number, failures = event.value
        self.calls[event.key].append((number, event.attempt))
        if event.attempt <= failures and number not in self.mended:
            raise LookupError

    def dead(self):
        return {dead.value[0]: dead for dead in self.topic.dead_letters("g")}

    def close(self):
        for bus in self.buses:
            bus.close()


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        self.subjects = []
        self.now = self.published = 0
        self.lines, self.calls = defaultdict(deque), defaultdict(list)
        self.dead, self.mended = {}, set()

    @initialize(delays=st.sampled_from([LONG, SHORT]))
    def start(self, delays):
        self.delays = delays if delays is LONG else [0, 0]
        # In memory a retry waits by the monotonic clock, which does not move here.
        paths = [self.folder] if delays is LONG else [self.folder, None]
        self.subjects = [Subject(path, delays, self.mended) for path in paths]

    @rule(events=st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 3)), max_size=6))
    def publish(self, events):
        for key, failures in events:
            self.published += 1
            self.lines[key].append(Pending(self.published, failures))
            for each in self.subjects:
                each.topic.publish([self.published, failures], key=key)

    def run_the_model(self):
        for key, line in self.lines.items():
            while line and (first := line[0]).due <= self.now:
                self.calls[key].append((first.number, first.attempt))
                if first.attempt > first.failures:
                    line.popleft()
                elif first.attempt == ATTEMPTS:
                    self.dead[line.popleft().number] = key
                else:
                    first.due = self.now + self.delays[first.attempt - 1]
                    first.attempt += 1

    @rule(hours=st.sampled_from([0, 1, 24, 8 * 24]))
    def wait_and_run(self, hours):
        """All that is due runs, in its key's order, and nothing else does."""
        models.move_clock(hours * HOUR)
        self.now += hours * HOUR
        self.run_the_model()
        count = sum(map(len, self.calls.values()))
        for each in self.subjects:
            with ExitStack() as running:
                for bus in each.buses:
                    running.enter_context(bus.running())
                eventually(lambda each=each: sum(map(len, each.calls.copy().values())) >= count)
            assert each.calls == self.calls

    @rule(which=st.integers(0, 9), again=st.booleans())
    def settle_a_dead_letter(self, which, again):
        numbers = [number for number, key in self.dead.items() if not (again and self.lines[key])]
        if not numbers:
            return
        number = numbers[which % len(numbers)]
        key = self.dead.pop(number)
        if again:
            self.mended.add(number)
            self.lines[key].append(Pending(number, failures=0))
        for each in self.subjects:
            settle = each.topic.retry_dead if again else each.topic.drop_dead
            assert settle("g", [each.dead()[number]]) == 1

    @rule(members=st.integers(1, 2))
    def reopen(self, members):
        self.subjects[0].open(members)

    @invariant()
    def the_lag_and_the_dead_letters_are_the_models(self):
        for each in self.subjects:
            assert each.topic.stats().lag == {"g": sum(map(len, self.lines.values()))}
            assert {number: dead.key for number, dead in each.dead().items()} == self.dead

    def teardown(self):
        try:
            while any(self.lines.values()) and sys.exc_info()[0] is None:
                self.wait_and_run(8 * 24)
                self.the_lag_and_the_dead_letters_are_the_models()
        finally:
            for each in self.subjects:
                each.close()
            shutil.rmtree(self.folder)


def explore(number):
    logging.getLogger("stowq.bus").disabled = True
    models.explore(Machine, number, examples=15, steps=25)


@pytest.mark.parametrize("number", models.SEEDS)
def test_subscribers_follow_the_model(tmp_path, children, number):
    children.python(explore, number, env=models.environment(tmp_path)).finish(170)
