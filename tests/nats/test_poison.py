"""Messages that may kill their holders, and errors that cannot be described."""

import pytest

from rig.queues import counts, fill, take, values_of
from rig.waiting import DEADLINE, eventually
from stowq import Retry


def fall_silent(queue, count, times=2):
    """Readers take the first `count` messages, and neither settle them nor give them back."""
    readers = [queue.reader(lease=0.05) for _ in range(times)]
    for reader in readers:
        held = eventually(lambda reader=reader: reader.recv_many(count, timeout=1))
        while len(held) < count:
            held.release()
            held = reader.recv_many(count, timeout=1)
    return readers


def test_a_reader_that_acks_in_batches_is_held_up_for_a_time_only(queue, caplog):
    queue.enqueue("poison")
    _silent = fall_silent(queue, 1)
    reader = queue.reader()
    held = [take(reader)]
    fill(queue, range(50))
    held += [take(reader) for _ in range(50)]
    assert values_of(held) == ["poison", *range(50)]
    assert "hands them out alone" in caplog.text and "no more alone" in caplog.text


def test_a_poison_message_waits_for_a_time_only_behind_a_long_job(queue):
    queue.enqueue("long")
    reader = queue.reader()
    long = take(reader)
    queue.enqueue("poison")
    _silent = fall_silent(queue, 1)
    assert take(reader).value == "poison"
    long.ack()


def hold_and_die(url, count):
    import os

    import stowq

    reader = stowq.nats.Queue(url).reader(retry=stowq.Retry(attempts=3))
    print(*(message.value for message in [reader.recv() for _ in range(count)]))
    os._exit(1)


def test_a_death_beside_other_poison_condemns_neither_and_one_alone_does(url, opened, children):
    queue = opened(url, ack_wait=2)
    fill(queue, ["a", "b"])
    _silent = fall_silent(queue, 2)
    assert sorted(children.python(hold_and_die, url, 2).line().split()) == ["a", "b"]
    poison = children.python(hold_and_die, url, 1).line()
    reader, survivors = queue.reader(retry=Retry(attempts=3)), []

    def settled():
        if message := reader.recv(0.1):
            survivors.append(message.value)
            message.ack()
        return counts(queue) == {"dead": 1}

    eventually(settled, timeout=DEADLINE)
    assert (values_of(queue.dead_letters()), survivors) == ([poison], [*{"a", "b"} - {poison}])


class Exits(Exception):
    def __str__(self):
        raise SystemExit


class BadNotes(Exception):
    @property
    def __notes__(self):
        raise RuntimeError("no notes")


@pytest.mark.parametrize("kind", [Exits, BadNotes])
def test_an_error_that_misbehaves_when_described_still_fails_its_message(queue, kind):
    queue.enqueue(1)
    take(queue.reader(retry=Retry(attempts=1))).nack(kind())
    [letter] = queue.dead_letters()
    assert kind.__name__ in letter.failures[0].error
