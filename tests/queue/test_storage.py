"""Sections: crossing them, and giving back their space."""

import os

import pytest

import stowq
from rig import directories
from rig.queues import drain, take, values_of
from rig.waiting import eventually

KILOBYTE = os.urandom(1000)


def store_megabytes(queue, count):
    for _ in range(count * 10):
        queue.enqueue_many([KILOBYTE] * 100)


def bulk(path):
    """The directory's size without the room that it keeps for a full disk."""
    return directories.size(path) - (path / "reserve").stat().st_size


def test_an_idle_queue_costs_kilobytes(queue, reader, path):
    queue.enqueue(1)
    take(reader).ack()
    assert directories.size(path) < 500_000


def test_disk_bytes_is_the_size_of_the_directory(queue, path):
    store_megabytes(queue, 2)
    assert queue.stats().disk_bytes == pytest.approx(directories.size(path), rel=0.05)


def test_acking_everything_is_enough_to_shrink_the_directory(queue, reader, path):
    store_megabytes(queue, 20)
    assert len(drain(reader)) == 20_000
    eventually(lambda: directories.size(path) < 2_000_000)


def test_a_worker_that_acks_everything_and_exits_leaves_a_small_directory(open_queue, path):
    with open_queue() as queue:
        store_megabytes(queue, 20)
    with open_queue() as queue:
        drain(queue.reader())
    assert directories.size(path) < 2_000_000


@pytest.mark.parametrize("state", ["dead", "delayed", "held"])
def test_a_few_unsettled_messages_pin_only_their_own_bytes(open_queue, path, state):
    queue = open_queue(section_bytes="1MB")
    reader = queue.reader()
    kept = []
    for n in range(10):
        queue.enqueue(n)
        kept.append(take(reader))
        store_megabytes(queue, 1)
        drain(reader)
    for message in kept:
        if state == "dead":
            message.reject()
        elif state == "delayed":
            message.release(delay=3600)
    eventually(lambda: bulk(path) < 2_000_000)
    queue.close()
    assert [value for value in values_of(open_queue().replay()) if value != KILOBYTE] == [
        *range(10)
    ]


def test_kept_messages_go_when_their_time_is_up(open_queue, path):
    queue = open_queue(keep=0.5)
    store_megabytes(queue, 10)
    drain(queue.reader())
    eventually(lambda: bulk(path) < 2_000_000)


def test_draining_kept_messages_does_not_rewrite_the_manifest_at_each_ack(open_queue, path):
    queue = open_queue(keep=3600, items_per_section=40)
    queue.enqueue_many(range(40))
    queue.enqueue("in the next section")
    manifests = set()
    for message in queue.reader().recv_many(40):
        message.ack()
        queue.sync()
        manifests.add((path / "manifest").read_bytes())
    assert len(manifests) < 6


def test_dead_letters_are_retried_and_dropped_past_one_hold_of_the_lock(queue, reader):
    positions = queue.enqueue_many([b""] * 10_000)
    for message in reader.recv_many(10_000):
        message.reject()
    assert queue.drop_dead(positions[::2]) == 5000
    assert (queue.retry_dead(), queue.stats().ready) == (5000, 5000)


def test_a_page_of_waiting_messages_is_bounded_in_bytes(open_queue):
    queue = open_queue(durability="process")
    queue.enqueue_many([bytes(6 << 20)] * 5)
    assert len(queue._inner.pending("ready", 0, 100)) == 3


def test_a_page_of_waiting_messages_goes_past_damage(path):
    with stowq.Queue(path) as queue:
        queue.enqueue(b"damaged")
        queue.enqueue(b"whole")
    directories.flip(*directories.find(path, b"damaged"))
    with stowq.Queue(path) as queue:
        assert values_of(queue._inner.pending("ready", 0, 1)) == [b"whole"]


def test_the_ledger_does_not_grow_with_the_acks(open_queue, path):
    queue = open_queue(durability="process")
    reader = queue.reader()
    for _ in range(100):
        queue.enqueue_many([b""] * 1000)
        for _ in range(1000):
            reader.recv().ack()
    queue.sync()
    assert sum(file.stat().st_size for file in path.glob("ledger*")) < 2_000_000


def test_an_idle_process_lets_go_of_what_another_has_pruned(open_queue, path, children):
    queue = open_queue(section_bytes="256KiB")
    store_megabytes(queue, 2)
    idle = children.python(
        """
        import sys, stowq
        queue = stowq.Queue(sys.argv[1])
        print(sum(1 for _ in queue.replay()))
        input()
        """,
        path,
    )
    idle.expect("2000")
    drain(queue.reader())
    queue.sync()
    assert len(directories.sections(path)) <= 2
    eventually(lambda: "(deleted)" not in str(directories.open_files(path, idle.pid)))


def test_followers_cross_thousands_of_sections_with_a_writer(memory_path, children, in_thread):
    path = memory_path / "queue"
    queue = stowq.Queue(path, items_per_section=2, durability="process", keep=3600)
    count = 6000
    following, reader = queue.replay(follow=True), queue.reader()
    replayed = in_thread(lambda: [next(following).value for _ in range(count)])
    writer = """
        import sys, stowq
        with stowq.Queue(sys.argv[1], durability="process") as queue:
            for first in range(0, int(sys.argv[2]), 6):
                queue.enqueue(first)
                queue.enqueue_many(range(first + 1, first + 3))
                queue.enqueue_many(range(first + 3, first + 6))
    """
    child = children.python(writer, path, count)
    for n in range(count):
        with take(reader) as message:
            assert (message.position, message.value) == (n, n)
    child.finish()
    assert replayed.result() == list(range(count))
    assert len(directories.sections(path)) >= count // 3
    assert len(directories.open_files(path)) < 100
    queue.close()


def test_opening_reads_no_more_of_a_large_backlog_than_of_a_small_one(tmp_path, children):
    opening = """
        import sys, stowq
        def bytes_read():
            return int(open("/proc/self/io").readline().split()[1])
        before = bytes_read()
        stowq.Queue(sys.argv[1]).reader().recv()
        print(bytes_read() - before)
    """

    def cost(megabytes):
        with stowq.Queue(tmp_path / str(megabytes), section_bytes="1MB") as queue:
            store_megabytes(queue, megabytes)
        return int(*children.python(opening, queue.path).finish())

    assert cost(40) < cost(2) + 1_100_000


@pytest.mark.parametrize("compression", [None, 3])
def test_a_copy_of_a_section_is_a_payload_like_any_other(open_queue, path, compression):
    with open_queue(compression=compression) as queue:
        queue.enqueue(b"first")
    section = directories.sections(path)[-1].read_bytes()
    with open_queue() as queue:
        queue.enqueue_many([section, section[1:]])
    assert drain(open_queue().reader()) == [b"first", section, section[1:]]


def test_a_value_of_the_default_limit_is_stored_and_one_byte_more_is_not(open_queue):
    largest = os.urandom(1 << 20) * 64
    with open_queue() as queue:
        queue.enqueue(largest)
        with pytest.raises(stowq.TooLarge):
            queue.enqueue(largest + b"!")
    intact = drain(open_queue().reader()) == [largest]
    assert intact


def test_closing_gives_back_every_descriptor(path):
    with stowq.Queue(path) as queue:
        reader = queue.reader()
        reader.fileno()
        queue.enqueue(1)
        message = take(reader)
    assert (directories.open_files(path), message.value) == ([], 1)


def test_a_close_frees_what_a_shorter_keep_has_given_up(path):
    with stowq.Queue(path, keep=3600, section_bytes="1MB") as queue:
        for _ in range(8):
            queue.enqueue_many([bytes(1000)] * 1000)
        assert len(drain(queue.reader())) == 8000
    with stowq.Queue(path) as queue:
        assert queue.stats().disk_bytes > 8_000_000
        queue.configure(keep=0)
    assert sum(file.stat().st_size for file in path.iterdir()) < 1_000_000


def test_a_relative_path_that_makes_a_directory_is_logged_in_full(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level("INFO", "stowq"):
        stowq.Queue("data/jobs").close()
        stowq.Queue("data/jobs").close()
    assert caplog.messages == [f"made a new directory for a queue at {tmp_path}/data/jobs"]
