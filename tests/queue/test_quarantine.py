"""The quarantine of a poison message ends, and a real one still dies alone."""

import os
import signal

import pytest

import stowq
import stowq.pure
from rig.queues import take, take_several, values_of

IMPLEMENTATIONS = {"rust": stowq.Queue, "pure": stowq.pure.Queue}


def die_holding(path, count):
    held = take_several(stowq.Queue(path).reader(), count)
    os.kill(os.getpid(), signal.SIGKILL)
    return held


def kill_twice(children, path, count):
    for _ in range(2):
        assert children.python(die_holding, path, count).wait() == -signal.SIGKILL


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_reader_that_settles_in_batches_gets_everything_after_two_kills(
    children, path, caplog, implementation
):
    with stowq.Queue(path, groups=["default", "other"]) as queue:
        queue.enqueue_many(range(200))
    kill_twice(children, path, 50)
    with IMPLEMENTATIONS[implementation](path) as queue:
        reader, other = queue.reader(), queue.reader("other")
        first = take(reader)
        assert other.try_recv() is None
        assert values_of([first, *take_several(reader, 199)]) == list(range(200))
        assert values_of(take_several(other, 200)) == list(range(200))
    assert "poison" in caplog.text


def be_killed_slowly(path):
    """The poison kills only once its process has taken another message."""
    queue = stowq.Queue(path)
    reader, is_poisoned = queue.reader(retry=stowq.Retry(attempts=1)), False
    queue.enqueue("innocent")
    while message := reader.recv(timeout=10 if is_poisoned else 0):
        if is_poisoned:
            os.kill(os.getpid(), signal.SIGKILL)
        is_poisoned = message.value == "poison"
        if not is_poisoned:
            message.ack()


def test_a_message_that_kills_too_slowly_for_quarantine_is_still_the_only_dead_one(children, path):
    with stowq.Queue(path) as queue:
        queue.enqueue("poison")
    deaths = 0
    while children.python(be_killed_slowly, path).wait() == -signal.SIGKILL:
        deaths += 1
        assert deaths < 8
    with stowq.Queue(path) as queue:
        assert values_of(queue.dead_letters()) == ["poison"]
        assert queue.stats().acked == deaths + 1
