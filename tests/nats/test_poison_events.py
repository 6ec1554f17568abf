"""Events that kill their subscribers, where a bus on NATS needs more than the contract asks."""

import os
import signal

import pytest

import stowq
from rig.waiting import DEADLINE

RETRY = stowq.Retry(attempts=3)


@pytest.fixture
def location(url):
    return f"{url}?ack_wait=2"


def survive(location):
    """The attempt at which each event is handled by a subscriber that nothing kills."""
    attempts = {}
    with stowq.Bus(location) as bus:
        topic = bus.topic("t")
        topic.subscribe("g", retry=RETRY)(lambda e: attempts.update({e.value: e.attempt}))
        with bus.running():
            assert bus.wait_idle(DEADLINE)
        return attempts, [dead.value for dead in topic.dead_letters("g")]


def die_at_once(location):
    bus = stowq.Bus(location)
    bus.topic("t").subscribe("g", retry=RETRY)(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    bus.run()


def test_events_that_wait_behind_poison_keep_their_order_and_lose_one_attempt_at_most(
    location, children
):
    with stowq.Bus(location) as bus:
        bus.topic("t").publish_many(["poison", *"abcdefgh"], atomic=False)
    for _ in range(3):
        assert children.python(die_at_once, location).wait() == -9
    attempts, dead = survive(location)
    assert (list(attempts), dead) == (list("abcdefgh"), ["poison"])
    assert max(attempts.values()) <= 2
