"""Many threads on one object lose nothing and repeat nothing. Without the GIL they run at once."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import pytest

import stowq
from rig.waiting import DEADLINE, eventually

THREADS = 4


def together(*calls):
    """Start the calls at one moment, each on its own thread, and return their results."""
    start = threading.Barrier(len(calls))
    pool = ThreadPoolExecutor(len(calls))
    futures = [pool.submit(lambda call=call: (start.wait(), call())[1]) for call in calls]
    pool.shutdown(wait=False)
    return [future.result(4 * DEADLINE) for future in futures]


def share_out(call, count):
    """Calls that between them pass each number below `count` to `call` once."""
    return [partial(lambda n: list(map(call, range(n, count, THREADS))), n) for n in range(THREADS)]


@pytest.fixture(params=["memory", "directory"])
def bus(request, memory_path):
    with stowq.Bus(memory_path if request.param == "directory" else None) as bus:
        yield bus


@pytest.fixture
def count(request, bus):
    return 20_000 if request.node.callspec.params["bus"] == "memory" else 2_000


def test_of_many_waiting_threads_each_gets_a_message_or_its_timeout_or_the_close(memory_path):
    with ThreadPoolExecutor(40) as pool, stowq.Queue(memory_path) as queue:
        waiting = [pool.submit(queue.reader().recv) for _ in range(40)]
        # It comes last, and so finds the others in its way.
        assert queue.reader().recv(0.3) is None
        queue.enqueue_many(range(20))
        eventually(lambda: sum(each.done() for each in waiting) == 20)
        assert sorted(each.result().value for each in waiting if each.done()) == [*range(20)]
        left = [each for each in waiting if not each.done()]
    assert [type(each.exception()) for each in left] == [stowq.Closed] * 20


@pytest.mark.parametrize("write", ["enqueue", "append"])
def test_writers_and_readers_of_one_queue_pass_each_message_once(memory_path, write):
    count, seen = 4_000, []
    with stowq.Queue(memory_path, durability="process") as queue:
        reader = queue.reader()

        def fill():
            together(*share_out(getattr(queue, write), count))
            queue.commit()
            queue.complete()

        def one_by_one():
            for message in reader:
                with message:
                    seen.append(message.value)

        def in_batches():
            with suppress(stowq.Closed):
                while True:
                    with reader.recv_many(7) as batch:
                        seen.extend(batch.values)

        together(fill, one_by_one, one_by_one, in_batches, in_batches)
        assert sorted(seen) == list(range(count))
        assert (queue.stats().ready, queue.stats().in_flight) == (0, 0)


def test_threads_that_share_a_batch_get_the_same_messages_and_values(memory_path):
    with stowq.Queue(memory_path) as queue:
        queue.enqueue_many([n] for n in range(2_000))
        batch = queue.reader().recv_many(2_000)
        first, *others = together(*[lambda: [(it, it.value) for it in batch]] * THREADS)
        assert [value for _, value in first] == [[n] for n in range(2_000)]
        for other in others:
            assert all(a[0] is b[0] and a[1] is b[1] for a, b in zip(first, other, strict=True))


def test_a_small_channel_passes_each_object_once():
    channel, count = stowq.Channel(8), 4_000

    def fill():
        with channel:
            together(*share_out(channel.send, count))

    _, *received = together(fill, *[partial(list, channel)] * THREADS)
    assert sorted(n for each in received for n in each) == list(range(count))


def test_publishers_with_no_key_fill_the_partitions_evenly(bus, count):
    topic = bus.topic("t", partitions=5, capacity=count)
    together(*share_out(topic.publish, count))
    events = list(topic.replay())
    assert sorted(event.value for event in events) == list(range(count))
    assert Counter(event.partition for event in events) == dict.fromkeys(range(5), count // 5)


def test_a_consumer_gets_each_event_once_while_others_look_at_its_lag(bus, count):
    topic, done = bus.topic("t", capacity=count), threading.Event()
    consumer = topic.consumer("g")
    topic.publish_many(range(count))

    def receive():
        try:
            return [event.value for event in iter(consumer.try_recv, None)]
        finally:
            done.set()

    def look():
        while not done.is_set():
            assert 0 <= bus.monitor.lag("t", 0, "g") <= count

    assert together(receive, look)[0] == list(range(count))


def test_threads_that_share_a_consumer_of_a_small_topic_get_each_event_once(bus, count):
    topic, seen = bus.topic("t", partitions=3, capacity=200), []
    consumer = topic.consumer("g")

    def receive():
        for event in consumer:
            seen.append(event.value)
            if len(seen) >= count:
                consumer.close()

    together(*share_out(topic.publish, count), *[receive] * THREADS)
    assert sorted(seen) == list(range(count))


def test_subscribers_get_each_event_once_and_each_key_in_order(bus, count):
    topic, seen = bus.topic("t", partitions=3, capacity=200), []
    topic.subscribe("g", concurrency=THREADS)(lambda event: seen.append(event.value))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(bus.run)
        try:
            together(*share_out(lambda n: topic.publish(n, key=str(n % THREADS)), count))
            eventually(lambda: len(seen) >= count)
        finally:
            bus.stop()
        running.result(DEADLINE)
    for key in range(THREADS):
        assert [n for n in seen if n % THREADS == key] == list(range(key, count, THREADS))


def test_a_worker_in_threads_runs_each_job_once(memory_path):
    count, ran = 1_000, []
    with stowq.Tasks(memory_path) as app, ThreadPoolExecutor(1) as pool:

        @app.task
        def double(n):
            ran.append(n)
            return 2 * n

        worker = app.worker(processes=0, concurrency=THREADS)
        running = pool.submit(worker.run)
        try:
            results = together(*share_out(double.enqueue, count))
            doubles = [job.result(DEADLINE) for jobs in results for job in jobs]
        finally:
            worker.stop()
        running.result(DEADLINE)
    assert sorted(ran) == list(range(count))
    assert sorted(doubles) == list(range(0, 2 * count, 2))


def test_a_background_thread_inherits_no_context_from_the_call_that_starts_it(memory_path, caplog):
    request, seen = ContextVar("request", default=None), []

    def note(record):
        if "its threads cannot be stopped" in record.getMessage():
            seen.append(request.get())

    caplog.handler.addFilter(note)
    with stowq.Tasks(memory_path) as app:
        app.task(name="slow", timeout=0.01)(lambda: eventually(lambda: seen)).enqueue()
        request.set("the first")
        app.worker(processes=0, burst=True).run()
    caplog.handler.removeFilter(note)
    assert seen[0] is None
