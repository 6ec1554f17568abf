import random

import pytest

import stowq
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


def settles(consumers, expected):
    eventually(lambda: [consumer.assignment for consumer in consumers] == expected, what=expected)


@pytest.mark.parametrize(
    ("assignor", "expected"), [("range", [[0, 1], [2]]), ("round_robin", [[0, 2], [1]])]
)
def test_two_members_share_three_partitions(bus, assignor, expected):
    topic = bus.topic("t", partitions=3)
    members = [topic.consumer("g", assignor=assignor) for _ in range(2)]
    settles(members, expected)
    for partition in range(3):
        topic.publish(partition, partition=partition)
    assert [sorted(receive_values(m, len(m.assignment))) for m in members] == expected


def test_the_oldest_members_assignor_decides(bus):
    topic = bus.topic("t", partitions=4)
    members = [topic.consumer("g", assignor=name) for name in ("round_robin", "range")]
    settles(members, [[0, 2], [1, 3]])


def test_a_member_that_leaves_hands_over_from_its_committed_offset(bus):
    topic = bus.topic("t", partitions=2)
    stays, leaves = topic.consumer("g"), topic.consumer("g")
    settles([stays, leaves], [[0], [1]])
    publish(topic, "abc", partition=1)
    assert receive_values(leaves, 2) == ["a", "b"]
    leaves.close()
    assert receive_values(stays, 2) == ["b", "c"]


def test_spare_members_wait_and_take_over(topic, threads):
    owner, spare = topic.consumer("g"), topic.consumer("g")
    settles([owner, spare], [[0], []])
    topic.publish("a")
    assert_nothing_comes(spare)
    waiting = threads.submit(spare.recv)
    owner.close()
    assert waiting.result(DEADLINE).value == "a"


def test_a_slow_member_keeps_the_partition_in_hand_and_only_that(bus):
    topic = bus.topic("t", partitions=4)
    slow = topic.consumer("g")
    publish(topic, "ab", partition=3)
    assert receive(slow).value == "a"
    joiner = topic.consumer("g")
    topic.publish("moved", partition=2)
    assert receive(joiner).value == "moved"
    assert_nothing_comes(joiner)
    settles([slow, joiner], [[0, 1, 3], [2]])
    topic.publish("stayed", partition=0)
    assert receive(slow).value == "stayed"
    assert receive(joiner).value == "b"


def test_a_partition_moves_in_the_middle_of_a_backlog(bus):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g")
    publish(topic, range(9), partition=1)
    assert receive_values(old, 4) == [0, 1, 2, 3]
    new = topic.consumer("g")
    assert_nothing_comes(old)
    assert receive_values(new, 5) == [4, 5, 6, 7, 8]


def test_a_commit_for_a_lost_partition_is_refused_and_the_new_owners_offset_stands(bus):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g", auto_commit=False)
    receipts = publish(topic, "abc", partition=1)
    last = [receive(old) for _ in range(3)][-1]
    assert old.recv(0) is None
    new = topic.consumer("g", auto_commit=False)
    new.commit(receive(new))
    with pytest.raises(stowq.LeaseLost, match="does not own partition 1"):
        old.commit(last)
    with pytest.raises(stowq.LeaseLost):
        old.seek("latest", partition=1)
    assert topic.stats().groups["g"].offsets[1] == receipts[1].offset


def test_committing_the_event_in_hand_lets_its_partition_move(bus):
    topic = bus.topic("t", partitions=2)
    old = topic.consumer("g", auto_commit=False)
    publish(topic, "ab", partition=1)
    event = receive(old)
    new = topic.consumer("g")
    old.commit(event)
    assert receive(new).value == "b"


def test_members_that_come_and_go_quickly_end_in_a_settled_assignment(bus):
    topic = bus.topic("t", partitions=6)
    dice, members = random.Random(5), []
    for _ in range(30):
        if members and dice.random() < 0.45:
            members.pop(dice.randrange(len(members))).close()
        else:
            members.append(topic.consumer("g"))
    members += [topic.consumer("g") for _ in range(3)]
    while len(members) > 3:
        members.pop(0).close()
    settles(members, [[0, 1], [2, 3], [4, 5]])
    for partition in range(6):
        topic.publish(partition, partition=partition)
    assert [sorted(receive_values(member, 2)) for member in members] == [[0, 1], [2, 3], [4, 5]]


def test_a_partition_never_has_two_owners_while_threads_come_and_go(bus, threads):
    topic = bus.topic("t", partitions=4)
    topic.publish_many(range(400), atomic=False)
    working, handled = {}, []

    def member():
        while len(handled) < 400:
            with topic.consumer("g") as consumer:
                for _ in range(25):
                    if (event := consumer.recv(0.01)) is None:
                        continue
                    assert working.setdefault(event.partition, consumer) is consumer
                    handled.append(event.value)
                    topic.stats()
                    del working[event.partition]
                consumer.commit()

    for thread in [threads.submit(member) for _ in range(3)]:
        thread.result(3 * DEADLINE)
    assert sorted(handled, key=lambda n: n % 4) == sorted(range(400), key=lambda n: n % 4)


def test_a_group_can_be_made_ahead_and_removed(bus):
    topic = bus.topic("t", capacity=1, overflow="reject")
    topic.add_group("later")
    consumer = topic.consumer("now")
    topic.publish("a")
    consumer.commit(receive(consumer))
    with pytest.raises(stowq.Full) as full:
        topic.publish("b")
    assert "max_items" not in str(full.value)
    with pytest.raises(ValueError, match="in use"):
        topic.remove_group("now")
    topic.remove_group("later")
    topic.publish("b")
    with pytest.raises(stowq.NotFound, match="it has now"):
        topic.remove_group("later")
