"""What is particular to the bus in memory."""

import gc
import pickle
import sys
import threading
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stowq
from rig.topics import kept, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually
from stowq._os.waiting import FREE_THREADED


class Thing:
    pass


def test_an_object_is_passed_by_reference_and_let_go_when_its_slot_is_needed():
    topic = stowq.Bus().topic("t", type=Thing, capacity=2)
    consumer, thing = topic.consumer(), Thing()
    topic.publish(thing)
    assert receive(consumer).value is thing
    thing = weakref.ref(thing)
    for _ in range(2):
        topic.publish(Thing())
        receive(consumer)
    assert thing() is None


def test_old_objects_are_let_go_in_the_background():
    topic = stowq.Bus().topic("t", retention=stowq.Retention(age=0.05))
    thing = Thing()
    topic.publish(thing)
    thing = weakref.ref(thing)
    eventually(lambda: thing() is None)


def test_the_default_capacity_is_1024_and_a_blocked_publisher_says_why_once(caplog):
    topic = stowq.Bus().topic("t")
    publish(topic, range(1024), timeout=0)
    for _ in range(2):
        with pytest.raises(stowq.Full, match="no group and no consumer yet"):
            topic.publish(0, timeout=0.01)
    assert caplog.text.count("a publisher waits") == 1


def test_a_larger_retention_count_is_not_cut_short_by_the_default_capacity():
    topic = stowq.Bus().topic("t", retention=stowq.Retention(count=10**9))
    publish(topic, range(3000))
    assert kept(topic) == list(range(3000))


def test_events_behind_a_failing_key_do_not_pile_up_where_the_oldest_are_dropped():
    bus = stowq.Bus()
    topic = bus.topic("t", capacity=4, overflow="drop_oldest")
    done = []
    topic.subscribe("g", retry=stowq.Retry(delays=[3600]))(lambda e: done.append(1 / e.value))
    with bus.running():
        for number in range(1, 50):
            topic.publish(0, key="failing")
            topic.publish(1)
            eventually(lambda number=number: len(done) == number)
    group = topic.stats().groups["g"]
    assert group.lag <= 4
    assert group.lag + group.dropped == 49


def test_a_partition_that_wakes_gets_its_turn_beside_a_backlog():
    topic = stowq.Bus().topic("t", partitions=2)
    publish(topic, range(40), partition=0)
    consumer = topic.consumer("g")
    assert receive_values(consumer, 5) == list(range(5))
    topic.publish("rare", partition=1)
    assert "rare" in receive_values(consumer, 17)


def test_partitions_take_turns_and_a_successor_starts_at_the_event_in_hand():
    topic = stowq.Bus().topic("t", partitions=3)
    publish(topic, range(120))
    with topic.consumer("g") as consumer:
        events = [receive(consumer) for _ in range(40)]
    turn = 1 if FREE_THREADED else 16  # Only the GIL lets a consumer take events ahead.
    assert [event.partition for event in events] == [n // turn % 3 for n in range(40)]
    rest = receive_values(topic.consumer("g"), 81)
    assert sorted([event.value for event in events[:-1]] + rest) == list(range(120))


def test_a_handler_that_closes_its_bus_with_async_with_is_not_waited_for(children):
    child = children.python(
        """
        import asyncio, stowq
        bus = stowq.Bus()
        topic = bus.topic("t")

        async def close():
            async with bus:
                pass

        topic.subscribe("g")(lambda event: (asyncio.run(close()), print("closed")))
        topic.publish("a")
        bus.run()
        """
    )
    child.expect("closed")


def test_run_heeds_a_signal_that_did_not_wake_it(children):
    # Like a signal that comes just before the thread sleeps, this one interrupts no system call.
    child = children.python(
        """
        import _thread, threading, stowq
        bus = stowq.Bus()
        topic = bus.topic("t")
        topic.subscribe("g")(lambda event: threading.Timer(0.1, _thread.interrupt_main).start())
        topic.publish("a")
        bus.run()
        """
    )
    child.finish()


def test_no_event_is_lost_or_repeated_while_others_publish_and_look_at_the_lag(threads):
    topic, count = stowq.Bus().topic("t", capacity=100), 3000
    consumer, values = topic.consumer("g"), []
    publish(topic, range(100))
    sending = threads.submit(publish, topic, range(100, count), timeout=DEADLINE)
    while len(values) < count:
        looking = threads.submit(topic.stats)
        values += receive_values(consumer, 10)
        assert 0 <= looking.result(DEADLINE).lag["g"] <= 100
    sending.result(DEADLINE)
    assert values == list(range(count))
    assert topic.stats().lag == {"g": 1}


def test_a_new_topic_costs_the_members_of_others_no_thread(monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda it: (started.append(it), start(it)))
    with stowq.Bus() as bus:
        consumer = bus.consumer("*", "g")
        for number in range(60):
            bus.topic(f"t{number}").publish(number)
            assert consumer.recv(DEADLINE).value == number
    assert len(started) < 60 * 12


def test_it_cannot_be_handed_to_another_process():
    with pytest.raises(TypeError, match=r"Bus\(path\)"):
        pickle.dumps(stowq.Bus())


@pytest.mark.parametrize("ending", ["closed", "forgotten"])
def test_a_bus_leaves_no_thread_behind(ending):
    before = set(threading.enumerate())
    bus = stowq.Bus()
    topic = bus.topic("t", retention=stowq.Retention(age=60))

    @topic.subscribe("g")
    async def handle(event):
        pass

    with bus.running():
        topic.publish(1)
        assert bus.wait_idle(DEADLINE)
    if ending == "closed":
        bus.close()
    del bus, topic
    eventually(lambda: (gc.collect(), set(threading.enumerate()) <= before)[1])


STEPS = st.tuples(
    st.sampled_from(["publish", "publish", "receive", "commit", "rejoin", "resize"]),
    st.integers(1, 6),
)


@settings(max_examples=200)
@given(st.lists(STEPS, max_size=60))
def test_a_ring_behaves_as_a_list_with_a_limit(steps):
    capacity, end, received, committed = 3, 0, 0, 0
    with stowq.Bus() as bus:
        topic = bus.topic("t", capacity=capacity, overflow="reject")
        consumer = topic.consumer("g", auto_commit=False)
        for step, count in steps:
            if step == "publish" and end + count - committed > capacity:
                with pytest.raises((stowq.Full, stowq.TooLarge)):
                    topic.publish_many(range(count)) if count > 1 else topic.publish(0)
            elif step == "publish":
                publish(topic, range(end, end + count))
                end += count
            elif step == "receive":
                expected = list(range(received, min(received + count, end)))
                assert consumer.recv_many(count, timeout=0).values == expected
                received += len(expected)
            elif step == "commit":
                consumer.commit()
                committed = received
            elif step == "rejoin":
                consumer.close()
                consumer, received = topic.consumer("g", auto_commit=False), committed
            else:
                topic.configure(capacity=(capacity := count))
            assert topic.stats().lag == {"g": end - committed}


@pytest.mark.parametrize("module", ["decimal", "numpy"])
def test_a_module_that_another_thread_is_importing_harms_no_handler(children, module):
    program = """
        import importlib.util, sys, threading, stowq

        class Slow:
            def find_spec(self, name, path, target):
                return importlib.util.spec_from_loader(name, self) if name == sys.argv[1] else None

            def create_module(self, spec):
                return None

            def exec_module(self, module):
                has_begun.set()
                threading.Event().wait()

        class Name(str):
            pass

        bus, has_begun = stowq.Bus(), threading.Event()
        topic = bus.topic("t")
        if sys.argv[1] == "numpy":
            topic.subscribe(group="g")(lambda event: print(event.raw.hex()))
        else:
            topic.subscribe(group="g")(lambda event: print("a161"))
        assert sys.argv[1] not in sys.modules
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=__import__, args=[sys.argv[1]], daemon=True).start()
        has_begun.wait()
        with bus.running():
            topic.publish(Name("a"))
            assert bus.wait_idle(timeout=5)
    """
    child = children.python(program, module)
    child.expect("a161")
    child.finish()


def test_taking_over_an_ended_threads_batch_costs_in_step_with_its_size():
    def lines_run_for(count):
        with stowq.Bus() as bus:
            topic = bus.topic("t")
            publish(topic, range(count))
            consumer, lines = topic.consumer("g"), []
            thread = threading.Thread(target=consumer.recv_many, args=[count])
            thread.start()
            thread.join()

            def trace(*_):
                lines.append(None)
                return trace

            earlier = sys.gettrace()
            sys.settrace(trace)
            try:
                halves = [consumer.recv_many(count // 2, timeout=DEADLINE) for _ in range(2)]
            finally:
                sys.settrace(earlier)
            assert halves[0].values + halves[1].values == list(range(count))
            return len(lines)

    assert lines_run_for(800) < 10 * lines_run_for(100)
