import json
import os
import random
import resource
import signal
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import dramatiq
import pytest
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits import Barrier, ConcurrentRateLimiter, WindowRateLimiter
from dramatiq.results import ResultFailure, ResultMissing, Results, ResultTimeout

import stowq
from rig import directories, disks, users
from rig.tracing import SYNCS, Tracer
from rig.waiting import DEADLINE, eventually
from stowq.contrib.dramatiq import Broker, RateLimiterBackend, ResultBackend

PATIENCE = DEADLINE * 1000
HOUR = 3_600_000
KILLS = 50


@pytest.fixture
def results(tmp_path):
    with closing(ResultBackend(tmp_path / "broker")) as backend:
        yield backend


@pytest.fixture
def counters(tmp_path):
    with closing(RateLimiterBackend(tmp_path / "broker")) as backend:
        yield backend


@pytest.fixture
def broker(tmp_path, results):
    with closing(Broker(tmp_path / "broker")) as opened:
        opened.add_middleware(Results(backend=results, store_results=True))
        dramatiq.set_broker(opened)
        yield opened


@pytest.fixture
def queue(broker):
    """The queue under Dramatiq's "default"."""
    broker.flush("default")
    with stowq.Queue(Path(broker.path, "queues/default"), create=False) as opened:
        yield opened


@contextmanager
def working(broker, threads=2):
    worker = dramatiq.Worker(broker, worker_timeout=20, worker_threads=threads)
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()


def drain(broker):
    with working(broker):
        broker.join("default", timeout=PATIENCE)


def actor(function, **options):
    return dramatiq.actor(function, actor_name=options.pop("name", "work"), **options)


def test_a_pipeline_passes_each_result_on_across_queues(broker):
    add, negate = actor(lambda a, b: a + b), actor(lambda a: -a, name="neg", queue_name="_o.ther")
    with working(broker):
        pipe = (add.message(1, 2) | add.message(10) | negate.message()).run()
        assert list(pipe.get_results(block=True, timeout=PATIENCE)) == [3, 13, -13]


def test_a_group_calls_back_when_all_have_run(broker, counters):
    broker.add_middleware(GroupCallbacks(counters))
    ran, reports = [], []
    work, report = actor(lambda n: ran.append(n)), actor(lambda: reports.append(len(ran)), name="r")
    group = dramatiq.group(work.message(n) for n in range(20))
    group.add_completion_callback(report.message())
    group.run()
    drain(broker)
    assert reports == [20]


def test_a_delay_waits_on_disk_and_join_waits_for_it(broker, queue):
    ran = []
    work = actor(lambda: ran.append(time.time() * 1000))
    with working(broker):
        sent = work.send_with_options(delay=200)
        broker.join("default", timeout=PATIENCE)
        assert ran[0] >= sent.options["eta"] >= sent.message_timestamp + 200
        later = work.send_with_options(delay=HOUR)
        broker.enqueue(later)  # Its eta still holds.
        with pytest.raises(dramatiq.QueueJoinTimeout):
            broker.join("default", timeout=100)
        assert (queue.stats().delayed, queue.stats().in_flight, len(ran)) == (2, 0, 1)


def test_a_higher_broker_priority_goes_first(broker):
    work = actor(lambda n: None)
    for priority in (0, -5, 255, 7):
        work.send_with_options(args=(priority,), broker_priority=priority)
    with closing(broker.consume("default", prefetch=4)) as consumer:
        assert [next(consumer).args[0] for _ in range(4)] == [255, 7, 0, -5]


def test_retries_end_in_a_dead_letter_which_can_be_run_again(broker, queue):
    runs = []

    def flaky():
        runs.append(None)
        return "mended" if len(runs) > 3 else {}["missing"]

    sent = actor(flaky, max_retries=2, min_backoff=1, max_backoff=5).send()
    drain(broker)
    [letter] = queue.dead_letters()
    assert (len(runs), letter.headers) == (3, {"task": "work"})
    assert letter.failures[-1].error == "KeyError: 'missing'"
    assert "in flaky" in letter.failures[-1].traceback
    with pytest.raises(ResultFailure, match="KeyError"):
        sent.get_result()
    queue.retry_dead()
    drain(broker)
    assert sent.get_result() == "mended"


def test_what_cannot_be_run_is_dead_and_the_rest_goes_on(broker, queue):
    work = actor(lambda: "done")
    queue.enqueue_many([b"\x80\x04no JSON", {"in": "MessagePack"}])
    broker.enqueue(work.message().copy(actor_name="gone"))
    queue.enqueue((moved := work.message()).copy(queue_name="elsewhere").encode())
    drain(broker)
    errors = [each.failures[-1].error for each in queue.dead_letters()]
    assert ["cannot decode" in each for each in errors] == [True, True, False]
    assert "ActorNotFound: gone" in errors[2]
    assert moved.get_result() == "done"


@pytest.mark.parametrize("overflow", ["reject", "block"])
@pytest.mark.parametrize("follower", ["retry", "pipeline"])
def test_a_message_is_kept_if_what_follows_it_cannot_be_stored(broker, queue, follower, overflow):
    runs = []

    def first():
        runs.append("first")
        if follower == "retry" and len(runs) == 1:
            raise dramatiq.Retry(delay=1)

    then = actor(lambda _: runs.append("then"), name="then")
    (actor(first).message() | then.message()).run()
    queue.configure(max_items=1, overflow=overflow)
    with working(broker):
        eventually(lambda: queue.stats().delayed or len(runs) > 1)
        queue.configure(max_items=None)
        broker.join("default", timeout=PATIENCE)
    assert runs[-2:] == ["first", "then"]


def test_a_result_that_can_never_be_stored_makes_a_dead_letter(broker, queue):
    sent = actor(lambda: "x" * (64 << 20)).send()
    drain(broker)
    [letter] = queue.dead_letters()
    assert "over the limit" in letter.failures[-1].error
    with pytest.raises(ResultFailure, match="over the limit"):
        sent.get_result()


@pytest.mark.parametrize("follower", ["result", "pipeline", "priority"])
def test_a_message_fails_if_what_follows_it_cannot_be_encoded(broker, queue, follower):
    work = actor(
        lambda: 1 if follower == "priority" else {1, 2}, store_results=follower == "result"
    )
    then = actor(lambda _: None, name="then").message_with_options(broker_priority=0)
    if follower == "priority":
        then.options["broker_priority"] = "3"
    sent = work.send() if follower == "result" else (work.message() | then).run()
    drain(broker)
    [letter] = queue.dead_letters()
    assert ("priority" if follower == "priority" else "serializable") in letter.failures[-1].error
    if follower == "result":
        with pytest.raises(ResultFailure, match="serializable"):
            sent.get_result()


def test_a_message_with_a_field_of_the_wrong_type_is_dead(broker, queue):
    work = actor(lambda: "done")
    faults = [{"options": 5}, {"actor_name": []}, {"kwargs": 1}, {"options": {"retries": "2"}}]
    queue.enqueue_many([json.dumps(work.message().asdict() | each).encode() for each in faults])
    sent = work.send()
    drain(broker)
    named = [each.failures[-1].error.split("'")[1] for each in queue.dead_letters()]
    assert (named, sent.get_result()) == (["options", "actor_name", "kwargs", "retries"], "done")


def test_an_error_in_throws_is_a_dead_letter_with_no_retry(broker, queue):
    actor(lambda: {}["missing"], throws=KeyError).send()
    drain(broker)
    assert (queue.stats().enqueued, queue.stats().dead) == (1, 1)


def test_a_priority_that_is_no_integer_is_refused_by_name(broker):
    with pytest.raises(TypeError, match="broker_priority must be an integer"):
        actor(lambda: None).send_with_options(broker_priority="3")


def test_join_refuses_a_queue_that_nobody_has_declared_or_used(broker):
    with pytest.raises(dramatiq.QueueNotFound, match="defalt"):
        broker.join("defalt")
    assert not Path(broker.path, "queues/defalt").exists()


def test_a_worker_holds_only_its_prefetch_and_gives_it_back_at_no_cost(broker, queue):
    may_end = threading.Event()
    work = actor(lambda: may_end.wait(DEADLINE))
    for _ in range(10):
        work.send()
    with working(broker, threads=1) as worker:
        eventually(lambda: worker.work_queue.qsize() == 1)
        assert (queue.stats().in_flight, queue.stats().ready) == (2, 8)
        worker.workers[0].stop()
        may_end.set()
    assert [each.attempt for each in queue.reader().recv_many(10)] == [1] * 9


def test_a_closed_consumer_keeps_what_is_running_until_it_is_settled(broker, queue):
    work = actor(lambda: None)
    work.send(), work.send()
    first = broker.consume("default", prefetch=2)
    running = next(first)
    first.close()
    assert (queue.stats().in_flight, queue.stats().ready) == (1, 1)
    with closing(broker.consume("default")) as second:
        second.ack(running)
    assert (queue.stats().acked, queue.stats().ready) == (1, 1)


def test_an_ack_that_cannot_be_written_raises_the_error_that_a_worker_retries(broker, queue):
    actor(lambda: None).send()
    with closing(broker.consume("default")) as consumer:
        message, limits = next(consumer), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            with pytest.raises(dramatiq.ConnectionFailed):
                consumer.ack(message)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        consumer.ack(message)
    assert queue.stats().acked == 1


def send_each_line(path):
    echo = dramatiq.actor(print, broker=Broker(path), actor_name="echo")
    for line in sys.stdin:
        try:
            print(echo.send(line.strip()).args[0])
        except stowq.Error as error:
            print(type(error).__name__)


def test_sending_goes_on_after_a_failed_sync(broker, children):
    sender = children.python(send_each_line, broker.path)
    sender.tell("first"), sender.expect("first")
    tracer = Tracer(children, sender, SYNCS, "error=EIO")
    sender.tell("second"), sender.expect("Poisoned")
    tracer.detach()
    sender.tell("third"), sender.expect("third")


def test_a_damaged_message_is_dead_and_the_rest_run(broker):
    echo = actor(lambda text: text)
    before, _, after = map(echo.send, ["before", "needle", "after"])
    broker.close()
    directories.flip(*directories.find(folder := Path(broker.path, "queues/default"), b"needle"))
    drain(broker)
    assert (before.get_result(), after.get_result()) == ("before", "after")
    with stowq.Queue(folder) as queue:
        assert queue.stats().dead == 1


def test_flush_drops_what_waits_or_is_dead(broker, queue):
    work = actor(lambda: "done")
    work.send(), work.send(), work.send_with_options(delay=HOUR)
    work.send_with_options(broker_priority=-1)
    queue.reader().recv().reject()
    broker.flush_all()
    broker.join("default", timeout=0)
    assert list(queue.dead_letters()) == []
    sent = work.send()
    drain(broker)
    assert (sent.get_result(), queue.stats().acked) == ("done", 1)


def test_a_result_is_missing_until_it_is_stored_and_after_it_expires(broker, results):
    message = actor(lambda: None).message()
    with pytest.raises(ResultMissing):
        message.get_result()
    with pytest.raises(ResultTimeout):
        message.get_result(block=True, timeout=10)
    results.store_result(message, None, HOUR)
    assert message.get_result() is None
    results.store_result(message, 1, 0)
    with pytest.raises(ResultMissing):
        message.get_result()


def test_the_first_result_is_stored_even_if_the_disk_has_filled_since_the_start(tmp_path):
    message = dramatiq.Message("default", "work", (), {}, {})
    with (
        disks.tmpfs(tmp_path / "disk", 16 << 20) as point,
        closing(ResultBackend(point / "broker")) as results,
    ):
        disks.fill_up(point)
        results.store_result(message, "kept", HOUR)
        assert results.get_result(message) == "kept"


def test_limiters_and_barriers_count_for_every_handle(tmp_path, counters):
    with closing(RateLimiterBackend(tmp_path / "broker")) as other:
        ours, theirs = (ConcurrentRateLimiter(each, "lock", limit=1) for each in (counters, other))
        with ours.acquire(), theirs.acquire(raise_on_failure=False) as is_acquired:
            assert not is_acquired
        with theirs.acquire():
            pass
        windows = [WindowRateLimiter(each, "w", limit=3, window=600) for each in (counters, other)]
        assert [each._acquire() for each in windows * 2] == [True, True, True, False]
        assert Barrier(counters, "gate").create(2) and not Barrier(other, "gate").create(2)
        assert not Barrier(counters, "gate").wait(timeout=10)
        assert Barrier(other, "gate").wait() and counters.wait("gate@events", PATIENCE)


def test_a_wrong_place_is_refused_at_the_start(tmp_path):
    stowq.Queue(tmp_path / "queue").close()
    (tmp_path / "file").touch()
    for path, kind, text in [
        ("redis://127.0.0.1:1", ValueError, "must name a directory"),
        ("stowq:///srv/data", ValueError, "not a URL"),
        ("", ValueError, "must name a directory"),
        (tmp_path / "queue", ValueError, "holds a queue"),
        (tmp_path / "file/below", stowq.StorageError, "cannot keep a broker in"),
    ]:
        for make in (Broker, ResultBackend, RateLimiterBackend):
            with pytest.raises(kind, match=text):
                make(path)


def test_a_directory_that_may_not_be_written_is_refused_at_the_start(children):
    with users.folder(mode=0o755) as folder:
        Broker(folder)
        code = "import sys, stowq.contrib.dramatiq as it; it.Broker(sys.argv[1])"
        child = users.User(12345).children(children).python(code, folder)
        assert child.wait() == 1
        assert f"StorageError: user 12345 cannot keep a broker in {folder}" in child.stderr
        assert f"{folder} belongs to user {os.geteuid()}" in child.stderr


APP = """
import os, time
import dramatiq
from dramatiq.results import Results
from stowq.contrib.dramatiq import Broker, ResultBackend

dramatiq.set_broker(broker := Broker("broker"))
broker.add_middleware(Results(backend=ResultBackend("broker"), store_results=True))
broker.add_middleware(dramatiq.middleware.CurrentMessage())

@dramatiq.actor(min_backoff=1, max_backoff=20)
def double(number):
    print("running", flush=True)
    time.sleep(0.01)
    options = dramatiq.middleware.CurrentMessage.get_current_message().options
    if number % 5 == 0 and not options.get("retries"):
        raise dramatiq.Retry()
    return 2 * number

@dramatiq.actor
def crash():
    os._exit(1)

def supervise():
    '''Starts a worker for each line of input, and tells of its birth and death.'''
    while input():
        if not (pid := os.fork()):
            print(os.getpid(), flush=True)
            dramatiq.Worker(broker, worker_threads=4).start()
            time.sleep(600)
        os.waitpid(pid, 0)
        print("dead", flush=True)
"""


class Supervised:
    """A worker process that is soon replaced, since it is forked after the imports."""

    def __init__(self, children, folder):
        (folder / "app.py").write_text(APP)
        self._child = children.python("import app; app.supervise()", cwd=folder)

    def start(self):
        self._child.tell("start")
        self.pid = int(self._child.line())

    def until(self, text):
        while text not in self._child.line():
            pass


def test_nothing_is_lost_through_fifty_kills(broker, queue, tmp_path, children):
    double, chance, pipes = actor(lambda n: None, name="double"), random.Random(0), []
    worker, held = Supervised(children, tmp_path), 0
    for _ in range(KILLS):
        for number in range(len(pipes), len(pipes) + 6):
            first = double.message(number)
            pipes.append((first | double.message()).run(delay=chance.choice([None, None, 30])))
        worker.start()
        for _ in range(chance.randint(1, 16)):
            if not queue.stats().ready:
                break
            worker.until("running")
        held += queue.stats().in_flight
        os.kill(worker.pid, signal.SIGKILL)
        worker.until("dead")
    assert held
    command = children.start(sys.executable, "-m", "dramatiq", "app", "-p", 2, cwd=tmp_path)
    found = [pipe.get_result(block=True, timeout=PATIENCE) for pipe in pipes]
    assert found == [4 * number for number in range(len(pipes))]
    broker.join("default", timeout=PATIENCE)
    assert queue.stats().dead == 0
    command.signal(signal.SIGTERM)
    assert command.wait() == 0


def test_a_message_that_kills_its_workers_ends_dead_and_the_others_run(
    broker, queue, tmp_path, children
):
    crash = actor(lambda: None, name="crash").send()
    double = actor(lambda n: None, name="double")
    sent = [double.send(number) for number in range(1, 5)]
    worker = Supervised(children, tmp_path)
    worker.start()
    while not queue.stats().dead:
        eventually(lambda: queue.stats().dead or not Path(f"/proc/{worker.pid}").exists())
        if not queue.stats().dead:
            worker.until("dead")
            worker.start()
    Supervised(children, tmp_path).start()
    assert [each.get_result(block=True, timeout=PATIENCE) for each in sent] == [2, 4, 6, 8]
    broker.join("default", timeout=PATIENCE)
    assert [each.headers["task"] for each in queue.dead_letters()] == ["crash"]
    with pytest.raises(ResultFailure, match="died"):
        crash.get_result(block=True, timeout=PATIENCE)
