"""Windows renames and deletes a file only if whoever has it open allows that."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.queues import drain
from rig.waiting import DEADLINE

HOLDS_A_TOPIC = """
    import sys, stowq
    with stowq.Bus(sys.argv[1]) as bus:
        topic = bus.topic("orders")
        topic.publish("old")
        print("open")
        input()
        try:
            topic.publish("late")
        except stowq.Closed:
            print("refused")
"""


def test_a_closed_queue_can_be_deleted_while_its_objects_live(tmp_path):
    queue = stowq.Queue(tmp_path / "queue")
    queue.enqueue_many(range(3))
    reader = queue.reader()
    reader.fileno()
    message = reader.recv()
    queue.close()
    shutil.rmtree(tmp_path / "queue")
    with stowq.Queue(tmp_path / "queue") as fresh:
        assert fresh.enqueue(message.value) == 0


def test_threads_that_use_a_queue_meet_its_close_as_closed(tmp_path):
    def use(queue, started):
        with pytest.raises(stowq.Closed):
            reader = queue.reader()
            while True:
                started.set()
                reader.try_recv()

    with ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            with stowq.Queue(tmp_path / "queue") as queue:
                started = threading.Event()
                users = [pool.submit(use, queue, started) for _ in range(3)]
                assert started.wait(DEADLINE)
            for each in users:
                each.result(DEADLINE)


@pytest.mark.windows
def test_a_change_waits_for_a_scanner_and_fails_cleanly_if_that_stays(tmp_path):
    with stowq.Queue(tmp_path / "queue") as queue:
        queue.enqueue("kept")
        with open(tmp_path / "queue" / "manifest", "rb") as scanner:
            with pytest.raises(stowq.StorageError, match="manifest"):
                queue.add_group("refused")
            threading.Timer(0.05, scanner.close).start()
            queue.add_group("late")
        assert "refused" not in queue.groups
        assert drain(queue.reader("late")) == ["kept"]


@pytest.mark.windows
def test_settings_wait_for_a_scanner(tmp_path):
    with stowq.Bus(tmp_path) as bus, open(tmp_path / "bus.json", "rb") as scanner:
        threading.Timer(0.05, scanner.close).start()
        bus.topic("orders")
        assert list(bus.topics) == ["orders"]


@pytest.mark.windows
def test_a_deleted_topics_name_is_free_once_every_process_has_let_go(tmp_path, children):
    holder = children.python(HOLDS_A_TOPIC, tmp_path)
    holder.expect("open")
    with stowq.Bus(tmp_path) as bus:
        bus.delete_topic("orders")
        bus.topic("other").publish("goes on")
        with pytest.raises(stowq.Unsupported, match="still open"):
            bus.topic("orders")
        with pytest.raises(stowq.NotFound):
            bus.delete_topic("orders")
        holder.tell()
        assert holder.finish() == ["refused"]
        assert bus.topic("orders").publish("new").offset == 0
    assert sorted(each.name for each in (tmp_path / "topics").iterdir()) == ["orders", "other"]
