"""What is particular to the bus in a directory."""

import asyncio
import json
import os
import re
import resource
import shutil
import sys
import threading
import time
from contextlib import suppress

import pytest

import stowq
from rig.shell import sh
from rig.topics import assert_nothing_comes, publish, receive, receive_values
from rig.waiting import DEADLINE, eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "bus"


@pytest.fixture
def filled(path):
    with stowq.Bus(path) as bus:
        topic = bus.topic("t", partitions=2)
        topic.add_group("g")
        publish(topic, "abc", partition=1)
    return path


def test_a_missing_bus_is_not_made_unless_that_is_allowed(path):
    with pytest.raises(stowq.NotFound, match="no bus"):
        stowq.Bus(path, create=False)
    assert not path.exists()


def test_a_queues_directory_is_refused(path):
    stowq.Queue(path).close()
    with pytest.raises(ValueError, match="holds a queue"):
        stowq.Bus(path)


def test_a_newer_format_is_refused_naming_both_versions(filled):
    (filled / "bus.json").write_text('{"format": 3}')
    with pytest.raises(stowq.Unsupported, match=r"version 3.*up to 2"):
        stowq.Bus(filled)


@pytest.mark.parametrize("contents", [None, b"", b"[]", b'{"format": 1', b"\xff\xfe\0"])
def test_lost_settings_are_reported_and_not_replaced(filled, contents):
    marker = filled / "bus.json"
    marker.unlink() if contents is None else marker.write_bytes(contents)
    with pytest.raises(stowq.Corrupt, match=r"bus\.json"):
        stowq.Bus(filled)


def test_a_lost_partition_is_reported_and_not_made_anew(filled):
    shutil.rmtree(filled / "topics/t/1")
    with stowq.Bus(filled) as bus, pytest.raises(stowq.NotFound, match="topics/t/1"):
        bus.topic("t")


def test_transient_files_can_be_deleted(filled):
    shutil.rmtree(filled / "run")
    with stowq.Bus(filled) as bus:
        assert receive_values(bus.topic("t", capacity=5).consumer("g"), 3) == ["a", "b", "c"]


def test_a_type_that_cannot_be_stored_makes_no_topic(path):
    with stowq.Bus(path) as bus:
        with pytest.raises(TypeError):
            bus.topic("t", type=list[int] | set[int])
        assert bus.topics == []


def make_too_many_partitions(path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    with stowq.Bus(path, durability="process") as bus:
        with pytest.raises(OSError, match="open files"):
            bus.topic("t", partitions=100)
        print(bus.topic("t", partitions=2).partitions)


def test_a_topic_that_could_not_be_made_can_be_made_smaller(path, children):
    assert children.python(make_too_many_partitions, path).finish() == ["2"]


def test_a_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stowq.Bus("bus") as bus:
        monkeypatch.chdir(tmp_path / "bus")
        bus.topic("t").publish("a")
    assert (tmp_path / "bus/topics/t/0").is_dir()


def test_the_command_line_shows_topics_partitions_groups_and_lag(filled):
    heading, *rows = (re.split(r"\s\s+", line.lower()) for line in sh("stats", filled).lines)
    columns = [heading.index(name) for name in ("topic", "partition", "group", "lag")]
    shown = [[row[column] for column in columns] for row in rows]
    assert shown == [["t", "0", "g", "0"], ["t", "1", "g", "3"]]


RECEIVES = {
    "try_recv": lambda consumer: consumer.try_recv(),
    "recv": lambda consumer: consumer.recv(0),
    "recv_many": lambda consumer: consumer.recv_many(1, timeout=0),
    "recv_async": lambda consumer: asyncio.run(consumer.recv_async(0)),
    "recv_many_async": lambda consumer: asyncio.run(consumer.recv_many_async(1, timeout=0)),
}


@pytest.mark.parametrize("call", RECEIVES)
def test_a_ready_event_comes_with_no_timeout_though_a_publisher_has_the_lock(
    path, threads, monkeypatch, call
):
    monkeypatch.setattr("stowq.bus._groups.consumer._STALL", DEADLINE)
    with stowq.Bus(path, durability="process") as bus:
        topic = bus.topic("t")
        topic.publish_many(range(5000))
        consumer = topic.consumer("g", auto_commit=False)
        sending = threads.submit(topic.publish, bytes(40 * 2**20))
        for _ in range(5000):
            assert RECEIVES[call](consumer)
            if sending.done():
                break
        sending.result(DEADLINE)


def files_under(folder):
    return set(folder.rglob("*"))


def watch(path):
    with stowq.Bus(path).topic("t").consumer():
        print("watching")
        sys.stdin.read()


@pytest.mark.parametrize("ending", ["finish", "kill"])
def test_a_consumer_with_no_group_leaves_nothing_behind(filled, children, ending):
    with stowq.Bus(filled) as bus:
        bus.topic("t").consumer().close()  # The first member of any group makes the bus's event.
    before = files_under(filled)
    watcher = children.python(watch, filled)
    watcher.expect("watching")
    assert files_under(filled) > before
    getattr(watcher, ending)()
    with stowq.Bus(filled) as bus:
        bus.topic("t").stats()
    assert files_under(filled) == before


def wake_ups():
    total = 0
    for thread in os.scandir("/proc/self/task"):
        # A thread that has ended meanwhile changes the total, as a wake-up does.
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            open(f"{thread.path}/status") as status,
        ):
            total += sum(int(line.split()[1]) for line in status if line.startswith("voluntary"))
    return total


def sleep_on_many_partitions(path):
    consumer = stowq.Bus(path, durability="process").topic("t", partitions=64).consumer("g")

    def is_quiet():
        before = wake_ups()
        consumer.recv(1)
        return wake_ups() - before < 32 and len(os.listdir("/proc/self/task")) <= 5

    print(eventually(is_quiet))
    print(consumer.recv(DEADLINE).partition)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_consumer_of_64_partitions_sleeps_in_one_wait(path, children):
    consumer = children.python(sleep_on_many_partitions, path)
    consumer.expect("True", 3 * DEADLINE)
    with stowq.Bus(path) as bus:
        bus.topic("t").publish("a", partition=41)
    consumer.expect("41")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_gives_back_every_descriptor_and_thread(path):
    def use():
        with stowq.Bus(path) as bus:
            topic = bus.topic("t", partitions=3)
            for consumer in [topic.consumer(group) for group in ("g", "g", None)]:
                assert consumer.recv(0) is None
        with stowq.Bus(path) as bus:
            assert bus.consumer("*", "g", on_revoke=len).recv(0) is None
            bus.topic("t", type=int)

    def in_use():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    stowq.Queue(path.parent / "warm-up").close()
    descriptors, threads = in_use()
    for _ in range(5):
        use()
    eventually(lambda: in_use()[0] <= descriptors and in_use()[1] <= threads)


def fork_while_holding(path):
    topic = stowq.Bus(path).topic("t")
    consumer = topic.consumer("g")
    event = receive(consumer)
    if os.fork() == 0:
        with pytest.raises(stowq.LeaseLost):
            consumer.commit(event)
        consumer.close()
        topic.publish("from the child", partition=1)
        print("forked")
    sys.stdin.read()


def test_a_forked_child_neither_frees_nor_keeps_its_parents_partitions(filled, children):
    parent = children.python(fork_while_holding, filled)
    parent.expect("forked")
    with stowq.Bus(filled) as bus:
        consumer = bus.topic("t").consumer("g")
        assert_nothing_comes(consumer)
        parent.kill()
        assert receive_values(consumer, 4) == ["a", "b", "c", "from the child"]


def read_on_both_sides(path):
    topic = stowq.Bus(path).topic("t")
    consumer = topic.consumer()
    publish(topic, "ab")
    consumer.commit(receive(consumer))
    child = os.fork()
    os.write(1, f"{receive(consumer).value}\n".encode())
    if child:
        os.wait()


@pytest.mark.parametrize("durable", [True, False])
def test_a_consumer_with_no_group_goes_on_in_parent_and_child(path, children, durable):
    assert children.python(read_on_both_sides, path if durable else None).finish() == ["b", "b"]


def follow_topics_in_a_child(path):
    bus = stowq.Bus(path)
    bus.topic("t.1").publish("a")
    consumer = bus.consumer("t.*")
    if os.fork():
        return os.wait()
    print(receive(consumer).value, flush=True)
    (stowq.Bus(path) if path else bus).topic("t.2").publish("b")
    return print(receive(consumer).value, flush=True)


@pytest.mark.parametrize("durable", [True, False])
def test_a_forked_child_goes_on_matching_new_topics(path, children, durable):
    child = children.python(follow_topics_in_a_child, path if durable else None)
    assert child.finish() == ["a", "b"]


def sleep_on_many_topics(path):
    bus = stowq.Bus(path, durability="process")
    for number in range(16):
        bus.topic(f"t.{number}")
    consumer = bus.consumer("t.*", "g", on_assign=len)

    def is_quiet():
        before = wake_ups()
        consumer.recv(1)
        return wake_ups() - before < 32 and len(os.listdir("/proc/self/task")) <= 5

    print(eventually(is_quiet))
    print(consumer.recv(DEADLINE).topic)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_consumer_of_many_topics_sleeps_in_one_wait(path, children):
    consumer = children.python(sleep_on_many_topics, path)
    consumer.expect("True", 3 * DEADLINE)
    with stowq.Bus(path) as bus:
        bus.topic("t.new").publish("a")
    consumer.expect("t.new")


def test_a_topic_that_cannot_be_opened_holds_up_no_other_and_joins_when_it_can(path, caplog):
    with stowq.Bus(path) as maker, stowq.Bus(path) as bus:
        maker.topic("t.bad").publish("a")
        settings = (path / "bus.json").read_text()
        maker.close()
        (path / "topics/t.bad/0").rename(path / "aside")
        with pytest.raises(stowq.Error):
            bus.consumer("t.*", "g")
        # As if the topic were made after the consumer, and damaged at once.
        (path / "bus.json").write_text(json.dumps(json.loads(settings) | {"topics": {}}))
        consumer = bus.consumer("t.*", "g")
        (path / "new").write_text(settings)
        (path / "new").replace(path / "bus.json")
        bus.topic("t.good").publish("b")
        assert receive(consumer).value == "b"
        eventually(lambda: "cannot join 't.bad'" in caplog.text)
        (path / "aside").rename(path / "topics/t.bad/0")
        assert receive(consumer).value == "a"


def own_the_partition(path):
    with stowq.Bus(path).topic("t").consumer("g") as consumer:
        print(receive(consumer).value)
        sys.stdin.read()


def test_a_killed_members_events_move_to_one_that_waits(filled, children):
    owner = children.python(own_the_partition, filled)
    owner.expect("a")
    with stowq.Bus(filled) as bus, bus.topic("t").consumer("g") as heir:
        assert_nothing_comes(heir)
        owner.kill()
        assert receive(heir).value == "a"


def test_the_fifos_that_release_0_1_left_are_no_members(filled):
    stored = json.loads((filled / "bus.json").read_text())
    del stored["topics"]["t"]["id"]
    (filled / "bus.json").write_text(json.dumps(stored))
    (folder := filled / "run/groups/t/g").mkdir(parents=True)
    for suffix in ("member", "joining"):
        os.mkfifo(folder / f"0000000000000001-00-range.{suffix}")
    with stowq.Bus(filled) as bus:
        assert bus.topic("t").consumer("g").assignment == [0, 1]
    assert sorted(os.listdir(folder)) == ["0.owner", "1.owner"]


def test_making_a_directory_logs_where_it_is(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "stowq")
    for _ in range(2):
        with stowq.Bus("here") as bus:
            bus.topic("t").publish(1)
    assert caplog.messages == [f"made a new directory for a bus at {tmp_path / 'here'}"]


def test_a_change_that_nobody_announced_is_found(path, monkeypatch):
    monkeypatch.setattr("stowq.bus._storage.directory.BACKSTOP", 0.01)
    with stowq.Bus(path) as bus, stowq.Bus(path) as dying:
        monkeypatch.setattr(dying._catalog, "_notify", lambda: None)
        stop = bus._catalog.watch((heard := threading.Event()).set)
        dying.topic("t")
        assert heard.wait(DEADLINE)
        stop()


def test_a_publisher_reports_no_damage_to_a_topic_that_another_process_deleted(
    tmp_path, children, caplog
):
    with stowq.Bus(tmp_path, durability="process") as bus:
        bus.topic("orders").publish("x")
        children.stowq("topic", "delete", tmp_path, "orders", "--yes").finish()
        time.sleep(2.5)  # Upkeep runs every second.
        bus.topic("other").publish("y")
    assert caplog.messages == []
