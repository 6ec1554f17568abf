"""A queue on a disk that is really full."""

import mmap
import os
import select
import signal
import subprocess
from contextlib import contextmanager

import pytest

import stowq
from rig import disks
from rig.queues import counts, drain, take
from rig.shell import STOWQ
from rig.waiting import DEADLINE, eventually

SIZE = 8 << 20


@pytest.fixture
def point(tmp_path):
    with disks.tmpfs(tmp_path / "small", SIZE) as point:
        yield point


@pytest.fixture
def path(point):
    return point / "queue"


def write_until_full(queue, size=5000):
    stored = []
    with pytest.raises(stowq.DiskFull):
        while len(stored) * size < SIZE:
            value = os.urandom(size)
            queue.enqueue(value)
            stored.append(value)
    return stored


def free_space(point):
    status = os.statvfs(point)
    return status.f_bavail * status.f_frsize


def test_a_refused_write_stores_nothing_and_the_handle_goes_on(point, path):
    with stowq.Queue(path) as queue:
        ballast = disks.fill_up(point)
        stored = write_until_full(queue)
        with pytest.raises(stowq.DiskFull):
            queue.enqueue_many([b"small", bytes(1 << 20)])
        ballast.unlink()
        queue.enqueue(b"after")
    with stowq.Queue(path) as queue:
        assert drain(queue.reader()) == [*stored, b"after"]


@pytest.mark.parametrize("groups", [(), ("default",)], ids=["no group yet", "with a group"])
def test_a_full_queue_opens_delivers_acks_and_frees_space_again_and_again(point, path, groups):
    for _ in range(3):
        with stowq.Queue(path, groups=groups) as queue:
            stored = write_until_full(queue)
        assert len(stored) * 5000 > SIZE / 2
        ballast = disks.fill_up(point)
        with stowq.Queue(path) as queue:
            reader = queue.reader()
            for value in stored:
                with take(reader) as message:
                    assert message.value == value
            eventually(lambda: free_space(point) > SIZE / 2)
        ballast.unlink()


def test_a_disk_full_of_small_messages_can_be_emptied_one_by_one(point, path):
    # Claims and acks then take more room than the messages that they are about.
    with stowq.Queue(path, durability="process") as queue:
        stored = 0
        with pytest.raises(stowq.DiskFull):
            while stored < SIZE:
                stored += len(queue.enqueue_many([bytes(50)] * 100))
        disks.fill_up(point)
        reader = queue.reader()
        for _ in range(stored):
            take(reader).ack()
        eventually(lambda: free_space(point) > SIZE / 2)


def test_a_queue_recovers_from_a_kill_on_a_full_disk(point, path, children):
    child = children.python(
        """
        import sys, stowq
        queue = stowq.Queue(sys.argv[1])
        queue.enqueue_many(range(100))
        held = queue.reader().recv_many(10)
        print("held")
        input()
        """,
        path,
    )
    child.expect("held")
    child.kill()
    disks.fill_up(point)
    with stowq.Queue(path) as queue:
        reader = queue.reader()
        take(reader).reject("no good")
        assert len(drain(reader)) == 99
        assert counts(queue) == {"dead": 1}


def test_a_queue_that_could_not_be_made_can_be_made_later(point, path):
    ballast = disks.fill_up(point)
    with pytest.raises(stowq.DiskFull):
        stowq.Queue(path)
    ballast.unlink()
    with stowq.Queue(path) as queue:
        queue.enqueue(1)
        assert drain(queue.reader()) == [1]


@pytest.fixture(params=["ext4", "btrfs"])
def real_point(request, tmp_path):
    kind, size = {"ext4": (disks.Ext4, 16 << 20), "btrfs": (disks.Btrfs, 48 << 20)}[request.param]
    with kind(tmp_path, size) as disk:
        yield disk.point


def fill_the_disk(queue, point, item):
    """Returns how many messages it took."""
    stored = 0
    with pytest.raises(stowq.DiskFull):
        while True:
            stored += len(queue.enqueue_many([item] * 200))
    disks.fill_up(point)
    return stored


def fail_all_that_comes(reader, settle):
    """Returns how many came. Each failure has a text of its own, and a long one."""
    failed = 0
    while batch := reader.recv_many(10, timeout=0):
        for message in batch:
            settle(message, ConnectionError(f"{message.position} " * 200))
        failed += len(batch)
    return failed


def ack_all(queue, count):
    reader = queue.reader()
    while count:
        batch = reader.recv_many(100, timeout=DEADLINE)
        assert batch, f"{count} messages never came"
        batch.ack()
        count -= len(batch)


def assert_space_comes_back(queue, point):
    queue.sync()
    assert disks.free_space(point) > 4 << 20
    queue.enqueue("new")
    assert drain(queue.reader()) == ["new"]


def test_a_reader_that_was_asleep_when_the_disk_stopped_it_says_so(point, path, caplog, children):
    with stowq.Queue(path, groups=["default"]) as queue:
        fill_the_disk(queue, point, bytes(500))
        fail_all_that_comes(queue.reader(), stowq.Message.reject)
        queue.pause()
    disks.fill_up(point)
    caplog.clear()
    with stowq.Queue(path) as queue:
        reader = queue.reader()
        descriptor = reader.fileno()
        assert reader.try_recv() is None
        children.start(STOWQ, "resume", path).finish()
        assert select.select([descriptor], [], [], DEADLINE)[0]
        assert reader.try_recv() is None
    assert "too full" in caplog.text


@pytest.mark.parametrize("remedy", ["ack", "seek", "drop"])
def test_a_full_queue_drains_however_many_of_its_messages_have_failed(real_point, caplog, remedy):
    path = real_point / "queue"
    with stowq.Queue(path, groups=["default"]) as queue:
        stored = fill_the_disk(queue, real_point, bytes(500))
        failed = fail_all_that_comes(queue.reader(), stowq.Message.reject)
    assert 500 < failed < stored
    assert "too full" in caplog.text
    disks.fill_up(real_point)
    with stowq.Queue(path) as queue:
        assert counts(queue) == {"ready": stored - failed, "dead": failed}
        assert next(queue.dead_letters()).failures[0].error.startswith("ConnectionError: 0 0")
        if remedy == "ack":
            assert queue.retry_dead() == failed
            ack_all(queue, stored)
        elif remedy == "seek":
            queue.seek("latest")
            assert queue.drop_dead() == failed
        else:
            assert queue.drop_dead() == failed
            ack_all(queue, stored - failed)
        assert_space_comes_back(queue, real_point)


@pytest.mark.parametrize(
    "item",
    [
        stowq.Item(bytes(100), delay=1),
        stowq.Item(bytes(500), delay=1, key="k"),
        stowq.Item(bytes(100), key="k"),
    ],
    ids=["delayed", "delayed with a key", "one key"],
)
def test_a_full_queue_of_messages_that_wait_their_turn_drains(real_point, item):
    with stowq.Queue(real_point / "queue", groups=["default"]) as queue:
        stored = fill_the_disk(queue, real_point, item)
        # While one is held, the next search passes all those behind it.
        with queue.reader() as holder:
            held = take(holder)
            queue.reader().try_recv()
            held.ack()
        ack_all(queue, stored - queue.stats().acked)
        assert_space_comes_back(queue, real_point)


def test_ready_messages_flow_behind_a_full_disk_of_long_delays(real_point):
    with stowq.Queue(real_point / "queue", groups=["default"]) as queue:
        for _ in range(75):
            queue.enqueue_many([stowq.Item(bytes(500), delay=86_400)] * 200)
        queue.enqueue("ready")
        disks.fill_up(real_point)
        assert drain(queue.reader()) == ["ready"]


def test_a_backlog_of_long_tracebacks_drains_once_another_program_has_filled_the_disk(real_point):
    path = real_point / "queue"
    with stowq.Queue(path, groups=["default"]) as queue:
        queue.enqueue_many([bytes(500)] * 2000)
        fail_all_that_comes(queue.reader(), stowq.Message.reject)
        queue.enqueue_many([bytes(500)] * 10_000)
    disks.fill_up(real_point)
    with stowq.Queue(path) as queue:
        reader = queue.reader()
        for _ in range(10_000):
            take(reader).ack()
        assert len(next(queue.dead_letters()).failures[0].error) > 400
        assert queue.drop_dead() == 2000
        assert_space_comes_back(queue, real_point)


@pytest.mark.parametrize(("count", "size"), [(600, 10_000), (20_000, 400)])
def test_a_drained_queue_frees_a_full_disk_while_its_dedup_ids_count(real_point, count, size):
    items = [stowq.Item(bytes(size), dedup_id=f"order-{n:020}") for n in range(count)]
    with stowq.Queue(real_point / "queue", groups=["default"]) as queue:
        positions = [
            p for n in range(0, count, 200) for p in queue.enqueue_many(items[n : n + 200])
        ]
        disks.fill_up(real_point)
        ack_all(queue, count)
        assert_space_comes_back(queue, real_point)
        assert queue.enqueue("again", dedup_id=items[0].dedup_id) == positions[0]


def hold_a_large_batch(path):
    held = stowq.Queue(path).reader().recv_many(1_000_000)
    print(len(held))
    input()


def test_a_large_batch_comes_back_from_a_dead_holder_on_a_full_disk(real_point, children):
    path = real_point / "queue"
    with stowq.Queue(path, groups=["default"]) as queue:
        stored = fill_the_disk(queue, real_point, bytes(100))
    holder = children.python(hold_a_large_batch, path)
    assert int(holder.line()) > 1000
    holder.kill()
    disks.fill_up(real_point)
    with stowq.Queue(path) as queue:
        ack_all(queue, stored)
        assert_space_comes_back(queue, real_point)


def work_when_told(path):
    with stowq.Queue(path) as queue:
        reader = queue.reader()
        queue.enqueue_many([bytes(1000)] * 6000)
        print("open")
        input()
        with pytest.raises(stowq.DiskFull):
            queue.enqueue(bytes(50 << 20))
        print(len(drain(reader)))


@pytest.fixture
def btrfs(tmp_path):
    with disks.Btrfs(tmp_path) as disk:
        yield disk.point


@pytest.fixture
def worker(btrfs, children):
    worker = children.python(work_when_told, btrfs / "queue")
    worker.expect("open")
    return worker


@contextmanager
def stopped(child):
    """A store that it made meanwhile would find room, and leave the page ready for the next."""
    child.signal(signal.SIGSTOP)
    yield
    child.signal(signal.SIGCONT)


def test_a_full_btrfs_disk_kills_no_process_that_has_the_queue_open(btrfs, worker):
    disks.fill_up(btrfs)
    worker.tell()
    assert worker.finish() == ["6000"]


def test_the_reserve_pays_for_a_store_to_shared_memory_that_needs_space(btrfs, worker):
    control, copy = btrfs / "queue" / "control", btrfs / "copy"
    copy.touch()
    subprocess.run(
        ["chattr", "+C", copy], check=True
    )  # Only files that agree in this share blocks.
    with stopped(worker):
        subprocess.run(["cp", "--reflink=always", control, copy], check=True)
        disks.fill_up(btrfs)
    worker.tell()
    assert worker.finish() == ["6000"]


def test_a_process_waits_for_space_when_a_snapshot_has_pinned_the_reserve(btrfs, worker):
    with stopped(worker):
        subprocess.run(["btrfs", "subvolume", "snapshot", btrfs, btrfs / "then"], check=True)
        ballast = disks.fill_up(btrfs)
    worker.tell()
    eventually(lambda: "waits until space is freed" in worker.stderr)
    ballast.unlink()
    disks.settle(btrfs)
    assert worker.finish() == ["6000"]


def touch_a_file_that_was_cut(path):
    with stowq.Queue(f"{path}/queue"), open(f"{path}/other", "w+b") as file:
        file.truncate(4096)
        mapping = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        mapping[0] = 1


def test_a_bus_error_elsewhere_still_ends_the_process(btrfs, children):
    assert children.python(touch_a_file_that_was_cut, btrfs).wait() == -signal.SIGBUS
