"""What a durable bus adds: it outlives its processes, and is shared by them."""

import pickle
import random
import signal
import sys
import time
from collections import defaultdict

import pytest

import stowq
from rig import logs, signals
from rig.sizes import FULL
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


def test_events_options_and_committed_offsets_outlive_a_restart(reopen):
    with reopen() as bus:
        topic = bus.topic("t", partitions=2, capacity=9, ordering="partition")
        publish(topic, "abc", partition=1)
        assert receive_values(topic.consumer("g"), 2) == ["a", "b"]
    bus = reopen()
    with pytest.raises(ValueError, match="partitions=2, not 3"):
        bus.topic("t", partitions=3)
    topic = bus.topic("t")
    assert (topic.partitions, topic.options.capacity, topic.options.ordering) == (2, 9, "partition")
    assert receive_values(topic.consumer("g"), 2) == ["b", "c"]
    assert receive_values(topic.consumer("new"), 3) == ["a", "b", "c"]


def test_a_limit_and_its_change_bind_every_process(reopen):
    here = reopen().topic("t", capacity=2, overflow="reject")
    there = reopen().topic("t")
    here.publish("a")
    there.publish("b")
    with pytest.raises(stowq.Full):
        there.publish("c")
    here.configure(capacity=3)
    there.publish("c")
    assert there.options.capacity == 3


def test_a_batch_fits_a_capacity_that_another_process_has_raised(reopen):
    here = reopen().topic("t", capacity=2)
    reopen().topic("t").configure(capacity=20)
    assert len(here.publish_many(range(10))) == 10


def test_a_group_is_not_removed_under_a_member_in_another_process(reopen):
    topic, member = reopen().topic("t"), reopen().topic("t").consumer("g")
    with pytest.raises(ValueError, match="in use"):
        topic.remove_group("g")
    topic.publish("a")
    assert receive(member).value == "a"
    member.close()
    topic.remove_group("g")
    assert topic.groups == []


def test_a_watermark_is_heard_when_another_process_crosses_it(reopen):
    bus, heard = reopen(), []
    bus.topic("t", capacity=2)
    bus.monitor.on_high_watermark(heard.append)
    publish(reopen().topic("t"), "ab")
    assert eventually(lambda: heard)[0].utilization == 1


def test_a_partitioner_of_ones_own_must_be_given_again(reopen):
    reopen().topic("t", partitions=2, partitioner=lambda key, count: 1)
    with pytest.raises(ValueError, match="same partitioner"):
        reopen().topic("t").publish("a", key="k")


def test_programs_that_each_publish_once_use_every_partition(reopen):
    def run():
        with reopen() as bus:
            return bus.topic("t", partitions=3).publish("a").partition

    assert {run() for _ in range(3)} == {0, 1, 2}


def test_an_event_that_cannot_be_decoded_blocks_nothing(reopen):
    publish(reopen().topic("t"), ["text", 1])
    bus, seen = reopen(), []
    topic = bus.topic("t", type=int)
    topic.subscribe("g", retry=stowq.Retry(attempts=1))(lambda event: seen.append(event.value))
    with bus.running():
        assert bus.wait_idle(DEADLINE)
    assert seen == [1]
    assert "DecodeError" in next(topic.dead_letters("g")).error


def test_a_topic_can_be_handed_to_another_process(reopen):
    topic = reopen().topic("t", type=int)
    copy = pickle.loads(pickle.dumps(topic))
    with pytest.raises(TypeError):
        copy.publish("text")
    copy.publish(1)
    assert receive(topic.consumer()).value == 1


def place_keys(location):
    topic = stowq.Bus(location).topic("t", partitions=12)
    print([topic.publish(0, key=key).partition for key in ("foobar", "ada", "zoë")])


def test_processes_with_different_hash_seeds_make_one_topic_and_agree_on_keys(
    reopen, location, children
):
    started = [children.python(place_keys, location, env={"PYTHONHASHSEED": n}) for n in "12"]
    first, second = (child.finish() for child in started)
    assert first == second
    assert reopen().topic("t").stats().count == 6


def hold(location, group, count):
    consumer = stowq.Bus(location).topic("t").consumer(group, auto_commit=False)
    print("".join(receive_values(consumer, count)))
    sys.stdin.read()


def test_a_spare_member_takes_over_from_a_killed_one_in_order(reopen, location, children):
    topic = reopen().topic("t")
    publish(topic, "abcd", key="k")
    owner = children.python(hold, location, "g", 2)
    owner.expect("ab")
    spare = topic.consumer("g")
    assert_nothing_comes(spare)
    owner.kill()
    assert receive_values(spare, 4) == list("abcd")


def test_owners_that_keep_dying_cost_a_consumer_nothing(reopen, location, children):
    topic = reopen().topic("t")
    publish(topic, "abc")
    for _ in range(4):
        owner = children.python(hold, location, "g", 3)
        owner.expect("abc")
        owner.kill()


def test_a_stopped_process_is_not_a_dead_member(reopen, location, children):
    topic = reopen().topic("t")
    publish(topic, "ab")
    owner = children.python(hold, location, "g", 1)
    owner.expect("a")
    # Joining takes the partition's lock, which the owner may be stopped with.
    spare = topic.consumer("g")
    owner.signal(signals.STOP)
    assert spare.recv(1.2) is None


def test_an_idle_member_in_another_process_gives_up_its_share(reopen, location, children):
    topic = reopen().topic("t", partitions=2)
    children.python(hold, location, "g", 0).expect("")
    topic.publish("a", partition=1)
    assert receive(topic.consumer("g")).value == "a"


def test_a_killed_consumer_with_no_group_holds_no_room(reopen, location, children):
    topic = reopen().topic("t", capacity=1)
    group = topic.consumer("g")
    topic.publish("a")
    watcher = children.python(hold, location, None, 1)
    watcher.expect("a")
    group.commit(receive(group))
    with pytest.raises(stowq.Full):
        topic.publish("b", timeout=0)
    watcher.kill()
    topic.publish("b", timeout=DEADLINE)


def serve(location):
    bus = stowq.Bus(location)

    @bus.topic("t").subscribe("g")
    def handle(event):
        print(event.value)
        sys.stdin.readline()

    bus.run()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_run_once_the_event_in_hand_is_done(reopen, location, children, number):
    topic = reopen().topic("t")
    topic.publish("a")
    server = children.python(serve, location)
    server.expect("a")
    server.signal(number)
    server.finish()
    assert topic.stats().lag == {"g": 0}


def test_a_second_signal_ends_run_at_once_and_loses_nothing(reopen, location, children):
    topic = reopen().topic("t")
    topic.publish("a")
    server = children.python(serve, location)
    server.expect("a")
    eventually(lambda: server.signal(signal.SIGTERM) or not server.alive)
    assert receive(topic.consumer("g")).value == "a"


def write_down(location, log, style):
    # One appended write for each delivery, so the file's order is the order of delivery.
    descriptor = logs.open_to_append(log)
    bus = stowq.Bus(location)
    topic = bus.topic("t")

    def handle(event):
        logs.write(descriptor, f"{event.key} {event.value}\n")
        time.sleep(0.001)

    print("starting")
    if style == "consumer":
        for event in topic.consumer("g"):
            handle(event)
    topic.subscribe("g", concurrency=4, retry=stowq.Retry(attempts=None))(handle)
    bus.run()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("style", ["consumer", "subscriber"])
def test_members_killed_at_random_lose_nothing_and_keep_each_keys_order(
    reopen, location, children, tmp_path, style
):
    topic = reopen().topic("t", partitions=12)
    topic.add_group("g")
    log, dice = tmp_path / "deliveries", random.Random(12)
    kills, each_round = (100 if FULL else 6), 500
    members = [children.python(write_down, location, log, style) for _ in range(3)]
    for member in members:
        member.expect("starting")
    for first in range(0, kills * each_round, each_round):
        numbers = range(first, first + each_round)
        topic.publish_many([stowq.Item(n, key=f"k{n % 50}") for n in numbers], atomic=False)
        time.sleep(dice.uniform(0, 0.1))
        members.pop(dice.randrange(3)).kill()
        members.append(children.python(write_down, location, log, style))
        members[-1].expect("starting")
    eventually(lambda: topic.stats().lag == {"g": 0}, timeout=10 * DEADLINE)
    deliveries = log.read_text().splitlines()
    by_key = defaultdict(list)
    for line in dict.fromkeys(deliveries):
        key, number = line.split()
        by_key[key].append(int(number))
    assert by_key == {f"k{n}": list(range(n, kills * each_round, 50)) for n in range(50)}
    print(f"{kills} kills, {kills * each_round} events, {len(deliveries)} deliveries")
