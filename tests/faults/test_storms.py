"""Real processes, killed and stopped at random."""

import sys
import time
from collections import defaultdict

import pytest

import stowq
from faults.crew import Crew
from faults.member import body, number_in
from rig import directories, needs, signals
from rig.queues import counts, drain
from rig.waiting import eventually


@pytest.fixture
def crew(path, tmp_path):
    with Crew(path, tmp_path / "log") as crew:
        yield crew


def choose_victim(crew):
    """Mostly one that is at work, and now and then one that may still be opening the queue."""
    if crew.chance.random() < 0.2:
        return crew.chance.choice(crew.members)
    while not (at_work := [each for each in crew.members if each.name in crew.tally.active]):
        # New members have nothing to do until the producers are let run.
        crew.wait_for_confirmed(1)
    return crew.chance.choice(at_work)


def test_four_producers_and_four_workers_lose_nothing_to_kills(crew, path, scaled):
    messages, kills = scaled((10_000, 30), (200_000, 1000))
    stowq.Queue(path, section_bytes="256KiB").close()
    crew.start("produce", 3)
    crew.start("produce", durability="process")
    crew.start("work", 4)
    crew.wait_for_confirmed(1)
    while len(crew.tally.confirmed) < messages or crew.tally.kills < kills:
        # Now and then nobody survives, and the next open is a cold one.
        victims = crew.members if crew.chance.random() < 0.02 else [choose_victim(crew)]
        crew.wait_for_confirmed(1 + crew.chance.randrange(2 * messages // kills))
        crew.replace(*victims)
    tally = crew.finish()
    print(f"\nkill storm: {tally}")
    tally.assert_whole()
    with stowq.Queue(path) as queue:
        # A cold open finds a write that its producer was killed too soon to announce.
        found = drain(queue.reader())
        assert set(found).isdisjoint(map(body, tally.done["default"]))
        assert counts(queue) == {}
    assert len(directories.sections(path)) <= 2


def test_a_stopped_process_is_never_taken_for_dead(crew, path, scaled):
    stowq.Queue(path, section_bytes="256KiB").close()
    crew.start("produce", 2)
    crew.start("work", 3)
    crew.wait_for_confirmed(1)
    for _ in range(scaled(10, 200)):
        victim = choose_victim(crew)
        crew.wait_for_confirmed(100)
        victim.child.signal(signals.STOP)
        # The length of the fault: some last past the quarter second in which a death is noticed.
        time.sleep(crew.chance.choice([0.001, 0.02, 0.3]))
        victim.child.signal(signals.CONTINUE)
    tally = crew.finish()
    print(f"\nstop storm: {tally}")
    tally.assert_whole()
    assert tally.deliveries == len(set(tally.done["default"]))


def test_each_keys_effects_stay_in_order_through_failures_and_kills(crew, path, scaled):
    messages, keys, kills = scaled((5_000, 100, 15), (50_000, 100, 150))
    key_of = [f"key-{crew.chance.randrange(keys)}" for _ in range(messages)]
    with stowq.Queue(path, section_bytes="256KiB") as queue:
        queue.enqueue_many(stowq.Item(body(n), key=key) for n, key in enumerate(key_of))
    crew.start("work", 3, failures=0.2, attempts=3)
    for kill in range(kills):
        goal = 0.9 * messages * kill / kills
        eventually(lambda goal=goal: len(crew.tally.done["default"]) > goal)
        crew.replace(crew.chance.choice(crew.members))
    tally = crew.finish()

    effects = defaultdict(list)
    for number in tally.done["default"]:
        effects[key_of[number]].append(number)
    assert all(numbers == sorted(numbers) for numbers in effects.values())
    with stowq.Queue(path) as queue:
        dead = {number_in(letter) for letter in queue.dead_letters()}
        stats = queue.stats()
    print(f"\nkeys: {tally.kills} kills, {stats.acked} acked, {stats.dead} dead of {messages}")
    assert dead.union(tally.done["default"]) == set(range(messages))
    assert 0 < len(dead) == stats.dead == messages - stats.acked


@pytest.mark.linux
def test_two_containers_that_both_run_as_pid_1_are_told_apart(path, children):
    needs.root()
    contained = [needs.program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    holder = """if True:
        import os, sys, stowq
        reader = stowq.Queue(sys.argv[1]).reader()
        held = reader.recv()
        print(os.getpid(), held.value)
        for line in sys.stdin:
            message = reader.recv(float(line))
            print(message and (message.value, message.attempt))
    """
    with stowq.Queue(path) as queue:
        queue.enqueue_many(["a", "b"])
    first = children.start(*contained, sys.executable, "-c", holder, path)
    first.expect("1 a")
    second = children.start(*contained, sys.executable, "-c", holder, path)
    second.expect("1 b")
    for each in (first, second):
        each.tell(0.4)
    for each in (first, second):
        each.expect("None")
    first.close()
    second.tell(20)
    second.expect("('a', 2)")
