"""Three servers. STOWQ_FULL=1 kills more leaders."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import stowq
from rig import jetstream, pages
from rig.queues import counts, drain, fill
from rig.sizes import FULL
from rig.waiting import eventually
from stowq import Item

KILLS = 6 if FULL else 1
RECOVERY = 90


@pytest.fixture
def cluster(request):
    return jetstream.shared(request.config, jetstream.Cluster)


@pytest.fixture
def url(cluster):
    return f"{cluster.url}/{jetstream.new_name()}"


def test_messages_groups_and_state_have_three_replicas_unless_told(
    cluster, url, queue, stream, opened
):
    queue.add_group("mail")
    [consumer] = eventually(lambda: cluster.api(f"CONSUMER.NAMES.{stream}"))["consumers"]
    asked = [f"STREAM.INFO.{name}" for name in (stream, f"KV_{stream}")]
    for subject in (*asked, f"CONSUMER.INFO.{stream}.{consumer}"):
        assert len(eventually(partial(cluster.api, subject))["cluster"]["replicas"]) + 1 == 3
    assert (queue.replicas, opened(f"{url}-one", replicas=1).replicas) == (3, 1)


def test_racing_changes_to_the_manifest_are_all_kept(url, queue, children):
    code = """
        import sys, stowq
        queue = stowq.nats.Queue(sys.argv[1])
        print("ready")
        input()
        for n in range(1, 41):
            queue.configure(**{sys.argv[2]: n})
            assert queue.options[sys.argv[2]] == n
    """
    racers = [children.python(code, url, name) for name in ("keep", "max_dead", "max_items")]
    for racer in racers:
        racer.expect("ready")
    for racer in racers:
        racer.tell()
    for racer in racers:
        racer.finish()
    assert [queue.options[name] for name in ("keep", "max_dead", "max_items")] == [40, 40, 40]


def test_an_id_is_confirmed_only_with_a_stored_message(url, opened):
    queue = opened(url, max_items=3, overflow="reject")
    fill(queue, list("abc"))
    for _ in range(2):
        with pytest.raises(stowq.Full):
            queue.enqueue("d", dedup_id="d")
    reader = queue.reader()
    drain(reader)
    assert queue.enqueue("d", dedup_id="d") == queue.enqueue("repeat", dedup_id="d") == 4
    queue.configure(max_items=None)
    assert fill(queue, [Item(n, dedup_id=str(n % 2)) for n in range(6)]) == [5, 6] * 3
    assert drain(reader) == ["d", 0, 1]


def test_retries_dead_letters_and_pruning_work_through_every_server(cluster, url, opened):
    name = url.rpartition("/")[2]
    one, two, three = (opened(f"{each.url}/{name}", dedup_window=0) for each in cluster.servers)
    fill(one, range(50))
    two.reader(retry=stowq.Retry(attempts=1)).recv_many(50, linger=30).nack("no good")
    eventually(lambda: counts(three) == {"dead": 50})
    one.sync()
    assert three.retry_dead() == 50
    with one.reader().recv_many(50, linger=30) as batch:
        assert batch.values == list(range(50))
    eventually(lambda: counts(two) == {})


def test_the_example_in_the_docs_runs(cluster, url, tmp_path):
    printed = pages.run(
        "docs/scaling.md",
        tmp_path,
        run_by="tests/nats/test_cluster.py",
        replace={"nats://host:4222/jobs": url},
    )
    assert printed == ["17.png", "18.png", "19.png"]


def test_the_bus_example_runs_with_only_its_location_changed(url, children):
    example = pages.blocks("docs/bus.md")[0].code
    assert example.count('"data/bus"') == 1
    printed = children.python(example.replace("data/bus", url)).finish(RECOVERY)
    assert printed == ["billed 1830 reserved [1, 2, 3]"]


def produce(url, name):
    queue, n = stowq.nats.Queue(url), 0
    with ThreadPoolExecutor() as pool:
        told_to_stop = pool.submit(input)
        while not told_to_stop.done():
            values = [f"{name}{n + offset}" for offset in range(5)]
            queue.enqueue_many(values, atomic=False) if n % 2 else list(map(queue.enqueue, values))
            print(*values, sep="\n")
            n += len(values)


def work(url, log):
    with stowq.nats.Queue(url) as queue, open(log, "a", buffering=1) as lines:
        queue.reader().consume(lambda message: lines.write(f"{message.value}\n"))


def work_in_batches(url, log):
    """Faster than the producers, so that no backlog builds up."""
    with stowq.nats.Queue(url) as queue, open(log, "a", buffering=1) as lines:
        reader = queue.reader()
        while True:
            with suppress(stowq.LeaseLost), reader.recv_many(500) as batch:
                lines.write("".join(f"{value}\n" for value in batch.values))


@pytest.mark.timeout(60 + RECOVERY * KILLS * 2)
def test_no_confirmed_message_is_lost_when_the_leader_is_killed(
    cluster, url, stream, opened, children, tmp_path
):
    queue, log = opened(url, groups=["default"], keep=3600), tmp_path / "handled"
    log.touch()
    producers = [children.python(produce, url, name) for name in "ab"]
    workers = [children.python(each, url, log) for each in (work, work_in_batches)]

    marks = []

    def goes_on():
        """Until a message enqueued from now on is handled. Only a write outwaits every election."""
        marks.append(f"mark{len(marks)}")
        enqueued = queue.enqueue(marks[-1])

        def further():
            for child in producers + workers:
                assert child.alive, child.stderr
            return log.read_bytes().count(b"\n") > enqueued + 100

        eventually(further, timeout=RECOVERY)

    for _ in range(KILLS):
        goes_on()
        leader = cluster.leader(stream)
        leader.kill()
        goes_on()
        leader.start()
        cluster.wait_until_current(stream)
    cluster.wait_until_whole()  # for the tests that share it
    goes_on()
    for producer in producers:
        producer.tell()
    confirmed = marks + [line for producer in producers for line in producer.finish(RECOVERY)]
    eventually(lambda: set(log.read_text().split()) >= set(confirmed), timeout=RECOVERY)
    handled, stored = log.read_text().split(), [record.value for record in queue.replay()]
    print(f"{KILLS} kills: {len(confirmed)} confirmed, {len(handled) - len(confirmed)} repeated")
    assert sorted(stored) == sorted(confirmed)
    assert set(handled) == set(confirmed)
