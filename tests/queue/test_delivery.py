"""Handlers that hang or kill their process, and clocks that jump."""

import inspect
import signal

import pytest

import stowq
from rig import faketime
from rig.queues import counts, take, values_of

DAY = 86_400


def test_a_handler_that_never_lets_go_of_the_gil_keeps_its_message(queue, reader, children, path):
    queue.enqueue(1)
    hog = children.python(
        """
        import ctypes, sys, stowq
        with stowq.Queue(sys.argv[1]).reader().recv():
            print("held")
            ctypes.PyDLL(None).getchar()
        """,
        path,
    )
    hog.expect("held")
    assert reader.recv(1) is None
    hog.finish()
    assert counts(queue) == {}


WORKER = """
import ctypes, os, resource, signal, sys, stowq
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
reader = stowq.Queue(sys.argv[1]).reader(retry=stowq.Retry(attempts=int(sys.argv[2]), delay=3600))
while batch := reader.recv_many(10, timeout=0):
    if "segfault" in batch.values:
        ctypes.string_at(0)
    if "out of memory" in batch.values:
        signal.raise_signal(signal.SIGKILL)
    print(*batch.values, sep="\\n")
    batch.ack()
"""


@pytest.mark.parametrize(
    ("poison", "ending", "attempts"),
    [("segfault", signal.SIGSEGV, 4), ("out of memory", signal.SIGKILL, 1)],
)
def test_a_message_that_kills_its_worker_is_dead_and_takes_no_other_along(
    queue, children, path, poison, ending, attempts
):
    queue.enqueue_many(["a", "b", poison, "c"])
    done = []
    for _ in range(attempts + 3):
        worker = children.python(WORKER, path, attempts)
        assert worker.wait() in (0, -ending), worker.stderr
        done += worker.rest()
    assert sorted(done) == ["a", "b", "c"]
    [letter] = queue.dead_letters()
    assert (letter.value, letter.attempts >= attempts) == (poison, True)
    assert all("died" in failure.error for failure in letter.failures)


def test_after_two_deaths_a_message_is_its_processs_only_one(open_queue, children, path):
    queue = open_queue()
    queue.enqueue("segfault")
    for _ in range(2):
        children.python(WORKER, path, 12).wait()
    queue.enqueue("innocent")
    [suspect] = queue.reader().recv_many(10)
    other = open_queue().reader()
    assert (suspect.value, suspect.attempt, other.try_recv()) == ("segfault", 3, None)
    suspect.ack()
    assert take(other).value == "innocent"


@pytest.fixture
def with_a_clock(children, path, tmp_path):
    """Runs code in a process where `step(seconds)` moves the wall clock, and no other."""
    env = faketime.set_through(tmp_path / "clock")
    prelude = """
        import os, sys, time, stowq
        queue = stowq.Queue(sys.argv[1])
        offset = 0
        def step(seconds):
            global offset
            offset += seconds
            before, file = time.time(), os.environ["FAKETIME_TIMESTAMP_FILE"]
            with open(file + ".new", "w") as clock:
                clock.write(f"{offset:+}")
            os.replace(file + ".new", file)
            assert abs(time.time() - before - seconds) < 3600
    """

    def run(code):
        source = inspect.cleandoc(prelude) + "\n" + inspect.cleandoc(code)
        return children.python(source, path, env=env).finish()

    return run


@pytest.mark.parametrize("seconds", [DAY, -DAY])
def test_a_step_of_the_clock_neither_ends_nor_lengthens_a_lease(with_a_clock, seconds):
    printed = with_a_clock(f"""
        queue.enqueue_many(["long", "short"])
        long, short = queue.reader(lease=3600).recv(), queue.reader(lease=0.1).recv()
        step({seconds})
        reader = queue.reader()
        print(reader.recv().value, reader.recv(0.05))
        long.ack()
        queue.enqueue("later")
        print(reader.recv().value)
    """)
    assert printed == ["short None", "later"]


def test_a_delay_follows_the_wall_clock_even_for_a_reader_asleep(with_a_clock):
    printed = with_a_clock(f"""
        import threading
        queue.enqueue("tomorrow", delay={DAY})
        threading.Timer(0.05, step, [{DAY}]).start()
        print(queue.reader().recv().value)
    """)
    assert printed == ["tomorrow"]


def test_nothing_that_was_ready_waits_for_a_clock_that_was_set_back(with_a_clock):
    printed = with_a_clock(f"""
        reader = queue.reader(retry=stowq.Retry(delay=0))
        queue.enqueue_many(["nacked", "released", "fresh"])
        nacked, released = reader.recv(), reader.recv()
        nacked.nack(), released.release()
        step({-DAY})
        print(*reader.recv_many(3, timeout=0).values)
    """)
    assert printed == ["nacked released fresh"]


def test_a_delay_given_after_the_clock_was_set_back_is_neither_skipped_nor_lengthened(with_a_clock):
    printed = with_a_clock(f"""
        reader = queue.reader()
        queue.enqueue("before")
        reader.recv().ack()
        step({-DAY})
        queue.enqueue("in an hour", delay=3600)
        queue.enqueue("soon", delay=0.01)
        print(reader.recv().value, reader.try_recv())
    """)
    assert printed == ["soon None"]


def test_default_retries_outlast_a_service_that_is_down_for_ten_minutes(with_a_clock, path):
    with_a_clock("""
        reader = queue.reader()
        queue.enqueue_many(range(20))
        for second in range(600):
            reader.recv_many(20, timeout=0).nack("the service is down")
            step(1)
    """)
    with stowq.Queue(path) as queue:
        assert values_of(queue.dead_letters()) == []
        assert counts(queue) == {"delayed": 20}
