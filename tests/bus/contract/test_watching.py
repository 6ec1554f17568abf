"""Word of changed settings reaches other processes with no call of theirs."""

from threading import Event

from rig.topics import publish
from rig.waiting import DEADLINE, eventually
from stowq import Backpressure


def test_a_watcher_hears_of_a_new_topic_until_it_stops(bus, monkeypatch):
    for module in ("stowq.bus._storage.directory", "stowq.nats._bus"):
        monkeypatch.setattr(f"{module}.BACKSTOP", 3600)
    stopped, listening = Event(), Event()
    bus._catalog.watch(stopped.set)()
    stop = bus._catalog.watch(listening.set)
    bus.topic("new")
    assert listening.wait(DEADLINE)
    stop()
    assert not stopped.is_set()


def test_a_member_takes_up_what_another_process_configures(bus, topic, reopen):
    with topic.consumer("idle"):
        policy = Backpressure(lag=2, slow_consumer="advance")
        reopen().topic("orders").configure(backpressure=policy)
        # Publishing reads no settings, and the monitor does not look until it has a policy.
        eventually(lambda: topic._options.backpressure == policy)
        publish(topic, range(10))
        eventually(lambda: topic.stats().lag == {"idle": 2})
