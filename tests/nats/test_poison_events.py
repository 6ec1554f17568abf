"""Events that kill their subscribers, where a bus on NATS needs more than the contract asks."""

import os
import signal
import threading

import pytest

import stowq
from rig import jetstream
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


def die_beside_a_long_job(location):
    bus, begun = stowq.Bus(location), threading.Event()

    @bus.topic("t").subscribe("g", concurrency=2, retry=RETRY)
    def handle(event):
        if event.value == "long":
            begun.set()
            threading.Event().wait()
        begun.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    bus.run()


@pytest.mark.parametrize("deaths", [3, 6] if jetstream.FULL else [3])
def test_once_isolation_is_over_a_death_condemns_only_the_later_suspect_and_not_at_first(
    location, children, deaths
):
    with stowq.Bus(location) as bus:
        bus.topic("t", ordering="none").publish_many(["long", "poison"], atomic=False)
    for _ in range(deaths):
        assert children.python(die_beside_a_long_job, location).wait() == -9
    attempts, dead = survive(location)
    assert attempts["long"] == deaths + 1
    assert dead == (["poison"] if deaths == 6 else [])
