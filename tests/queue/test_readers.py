"""Several readers as one, which the worker and the commands are built on."""

import signal
from contextlib import ExitStack

import pytest

import stowq
from rig import directories
from rig.waiting import eventually
from stowq._os.signals import on_stop_signals
from stowq._queue.readers import Readers


@pytest.fixture
def queues(tmp_path):
    with ExitStack() as stack:
        yield {name: stack.enter_context(stowq.Queue(tmp_path / name)) for name in "abc"}


@pytest.fixture
def damage():
    return []


@pytest.fixture
def readers(damage):
    with Readers(damage.append) as opened:
        yield opened


def receive(name, reader):
    return reader.try_recv()


def drain(readers):
    return "".join(name for name, _ in iter(lambda: readers.take(receive), None))


@pytest.mark.parametrize(("ranks", "order"), [((0, 0, 0), "abcabc"), ((1, 0, 1), "bbacac")])
def test_a_lower_rank_goes_first_and_equals_take_turns(ranks, order, queues, readers):
    for rank, (name, queue) in zip(ranks, queues.items(), strict=True):
        queue.enqueue_many([1, 2])
        readers.add(name, queue.reader(), rank=rank)
    assert drain(readers) == order


def test_among_many_idle_readers_busy_ones_take_turns_and_nothing_is_missed(queues, readers):
    for number in range(100):
        readers.add(f"idle-{number}", queues["c"].reader())
    for name in "ab":
        queues[name].enqueue_many([1, 2, 3])
        readers.add(name, queues[name].reader())
    assert drain(readers) == "ababab"
    queues["a"].enqueue_many([4, 5])
    assert [readers.take(receive)[0], readers.take(receive)[0]] == ["a", "a"]
    queues["b"].enqueue(4)
    assert drain(readers) == "b"
    assert len(readers.by_name()) == 102


def test_a_reader_that_is_always_ready_does_not_starve_many_that_were_idle(queues, readers):
    for name in ["busy", *map(str, range(100))]:
        readers.add(name, queues["a"].reader())
    ready = {"busy"}

    def take():
        return readers.take(lambda name, _: name in ready)[0]

    assert [take(), take()] == ["busy", "busy"]
    ready.add("50")
    eventually(lambda: take() == "50")


def test_a_closed_reader_is_forgotten(queues, readers):
    for name, queue in queues.items():
        queue.enqueue(1)
        readers.add(name, queue.reader())
    queues["a"].close()
    assert (drain(readers), sorted(readers.by_name())) == ("bc", ["b", "c"])


def test_damaged_messages_are_reported_and_the_rest_is_taken(tmp_path, readers, damage):
    with stowq.Queue(tmp_path) as queue:
        for value in ("needle", "after"):
            queue.enqueue(value)
    directories.flip(*directories.find(tmp_path, b"needle"))
    with stowq.Queue(tmp_path) as queue:
        readers.add("a", queue.reader())
        assert readers.take(receive)[1].value == "after"
    assert [list(each.positions) for each in damage] == [[0]]


def test_a_stalled_reader_is_passed_over_and_tried_again(queues, readers):
    def stalling(name, reader):
        if name == "a":
            raise stowq.Stalled

    for name, queue in queues.items():
        queue.enqueue(1)
        readers.add(name, queue.reader())
    assert readers.take(stalling) is None
    assert (drain(readers), list(readers.stalled)) == ("bc", ["a"])
    assert eventually(lambda: drain(readers)) == "a"
    assert not readers.stalled


def test_a_signal_handler_stops_it_in_the_middle_of_a_take(queues, readers):
    readers.add("a", queues["a"].reader())
    with on_stop_signals(lambda _: readers.stop()):
        readers.take(lambda *_: signal.raise_signal(signal.SIGTERM))
    assert readers.stopped
